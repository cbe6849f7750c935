//! The translator against `wasmi`, on generated modules. `WARPGUARD_SEEDS` sets how many.

mod generate;

use warpguard_cpu::CpuDevice;
use warpguard_ctest::{Batch, DeviceEngine, Ending, Limits, Settings};
use warpguard_cuda::CudaDevice;
use warpguard_device::Device;
use warpguard_wasm::{Build, Program};
use wasmi::{Caller, Engine, Linker, Module, Store, TrapCode};

const CASES: u64 = 32;

#[derive(Default)]
struct Streams {
    stdin: Vec<u8>,
    stdout: Vec<u8>,
}

/// Generated modules read and write one buffer at a time.
fn transfer<const WRITE: bool>(
    mut caller: Caller<Streams>,
    _: i32,
    list: i32,
    _: i32,
    done: i32,
) -> i32 {
    let memory = caller.get_export("memory").unwrap().into_memory().unwrap();
    let (bytes, streams) = memory.data_and_store_mut(&mut caller);
    let word = |at: i32| u32::from_le_bytes(bytes[at as usize..][..4].try_into().unwrap()) as usize;
    let (at, len) = (word(list), word(list + 4));
    if WRITE {
        streams.stdout.extend(&bytes[at..at + len]);
    } else {
        bytes[at..at + len].copy_from_slice(&streams.stdin);
    }
    bytes[done as usize..][..4].copy_from_slice(&(len as u32).to_le_bytes());
    0
}

/// The output, and the words that the reason for a crash must start with.
fn interpret(module: &Module, stdin: &[u8]) -> (Vec<u8>, Option<&'static str>) {
    let mut store =
        Store::new(module.engine(), Streams { stdin: stdin.into(), ..Streams::default() });
    let mut linker = Linker::new(module.engine());
    linker.func_wrap("wasi_snapshot_preview1", "fd_read", transfer::<false>).unwrap();
    linker.func_wrap("wasi_snapshot_preview1", "fd_write", transfer::<true>).unwrap();
    let instance = linker.instantiate_and_start(&mut store, module).unwrap();
    let ran = instance.get_typed_func::<(), ()>(&store, "_start").unwrap().call(&mut store, ());
    let reason = ran.err().map(|error| match error.as_trap_code().unwrap() {
        TrapCode::MemoryOutOfBounds => "an access",
        TrapCode::IntegerDivisionByZero => "division by zero",
        TrapCode::IntegerOverflow => "the lowest integer|a float",
        TrapCode::BadConversionToInteger => "a float",
        TrapCode::UnreachableCodeReached => "a trap",
        TrapCode::TableOutOfBounds | TrapCode::IndirectCallToNull | TrapCode::BadSignature => {
            "a call"
        }
        other => panic!("{other:?}"),
    });
    (store.into_data().stdout, reason)
}

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("WARPGUARD_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

fn agrees(open: impl Fn() -> Box<dyn Device>, seeds: std::ops::Range<u64>) {
    let (mut exits, mut crashes) = (0, 0);
    for seed in seeds {
        let bytes = wat::parse_str(generate::module(seed)).unwrap();
        let (module, program) = (
            Module::new(&Engine::default(), &bytes)
                .unwrap_or_else(|error| panic!("seed {seed}: {error}")),
            Program::load(&bytes).unwrap(),
        );
        let inputs: Vec<_> = (0..CASES).map(|case| generate::input(seed * CASES + case)).collect();
        let mut batch = Batch::default();
        inputs.iter().for_each(|stdin| batch.push(String::new(), &[], stdin));
        let limits =
            Limits { steps: if seed % 4 == 3 { 1 << 32 } else { 1 << 28 }, ..Limits::default() };
        let device = open();
        let mut engine =
            DeviceEngine::new(&*device, &program, Settings { limits, ..Settings::default() })
                .unwrap();
        for (case, outcome) in engine.outcomes(batch).unwrap().into_iter().enumerate() {
            let (stdout, reason) = interpret(&module, &inputs[case]);
            let place =
                format!("seed {seed}, case {case}: {:?} against {reason:?}", outcome.ending);
            match (&outcome.ending, reason) {
                (Ending::Exited(0), None) => exits += 1,
                (Ending::Crashed(reason), Some(starts))
                    if starts.split('|').any(|start| reason.starts_with(start)) =>
                {
                    crashes += 1
                }
                _ => panic!("{place}"),
            }
            assert_eq!(outcome.stdout.len(), stdout.len(), "{place}");
            assert_eq!(
                outcome.stdout.iter().zip(&stdout).position(|(a, b)| a != b),
                None,
                "{place}"
            );
        }
    }
    assert!(exits > crashes && crashes * 50 > exits, "{exits} exits, and {crashes} crashes");
}

#[test]
fn the_cpu_device_agrees_with_wasmi() {
    agrees(|| Box::new(CpuDevice::new(1).unwrap()), seeds(150));
}

/// The same modules have been through the CPU device, which checks every address.
#[test]
#[ignore = "needs a GPU"]
fn a_gpu_agrees_with_wasmi() {
    agrees(|| Box::new(CudaDevice::open().unwrap()), seeds(24));
}

#[test]
fn ptxas_takes_every_build() {
    for seed in 0..6 {
        let bytes = wat::parse_str(generate::module(seed)).unwrap();
        let program = Program::load(&bytes).unwrap();
        let local = program.layout.fitted.then(|| program.first_room());
        let build =
            Build { local, bytewise: seed % 3 == 0, wide_steps: seed % 3 == 1, image: 1 << 40 };
        let architecture = if seed < 3 { "sm_75" } else { "sm_90" };
        warpguard_testkit::assemble(&program.kernel(build).to_string(), architecture)
            .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}

#[test]
fn a_damaged_module_is_refused_or_runs_within_its_limits() {
    let (whole, mut loaded) = (wat::parse_str(generate::module(1)).unwrap(), 0);
    for at in (0..whole.len()).step_by(whole.len() / 400).chain(8..300) {
        let mut bytes = whole.clone();
        bytes[at] ^= 1 << (at % 7);
        let Ok(program) = Program::load(&bytes) else { continue };
        let (device, mut batch) = (CpuDevice::new(1).unwrap(), Batch::default());
        batch.push(String::new(), &[], &generate::input(0));
        let limits = Limits { steps: 100_000, ..Limits::default() };
        let mut engine =
            DeviceEngine::new(&device, &program, Settings { limits, ..Settings::default() })
                .unwrap();
        assert_eq!(
            engine.outcomes(batch).unwrap_or_else(|error| panic!("byte {at}: {error}")).len(),
            1
        );
        loaded += 1;
    }
    assert!((50..600).contains(&loaded), "{loaded}");
}

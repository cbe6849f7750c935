//! Launches that aren't covered, with closures in the place of a driver.

use std::cell::Cell;
use std::sync::{Arc, Mutex, PoisonError};
use warpguard_cpu::CpuDevice;
use warpguard_device::layout::{GRANULE, PAGE};
use warpguard_device::{Device, Dim3, KernelId, LaunchShape};
use warpguard_recording::{Header, Memory, Op, Recording};
use warpguard_runtime::image::{Image, Target};
use warpguard_runtime::{Error, Extent, Kernel, Kind, Obstacle, Platform, Recorder, Region};
use warpguard_runtime::{LaunchRequest, OwnBuild, Runtime, Side};

const FOREIGN: u64 = 0x7000_0000_0000;
const PAGEABLE: u64 = 0x5500_0000_0000;
/// Where a program that isn't position-independent lies.
const LOW: u64 = 0x40_0000;
const SHAPE: LaunchShape = LaunchShape::new(Dim3::new(1, 1, 1), Dim3::new(1, 1, 1));
const MODULE: &str = "
    .version 8.0
    .target sm_75
    .address_size 64
    .global .u32 shared_state;
    .extern .global .u32 elsewhere;
    .visible .entry stateless(.param .u64 p) { ret; }
    .visible .entry loads(.param .u64 p) { .reg .b64 %p; ld.param.u64 %p, [p]; ret; }
    .visible .entry stateful(.param .u64 p) { st.global.u32 [shared_state], 1; ret; }
    .visible .entry refused(.param .u64 p) {
        st.global.u32 [shared_state], 2;
        st.global.u32 [elsewhere], 2;
        ret;
    }";

const IDLE: &str =
    ".version 8.0 .target sm_75 .address_size 64 .visible .entry idle(.param .u64 p) { ret; }";

struct Cpu(CpuDevice);

impl Platform for Cpu {
    fn device(&self) -> &dyn Device {
        &self.0
    }

    fn is_foreign(&self, address: u64) -> bool {
        address == FOREIGN
    }

    fn is_pageable(&self, address: u64) -> bool {
        [PAGEABLE, LOW].contains(&address)
    }
}

fn record(program: impl FnOnce(&mut Runtime, &CpuDevice)) -> Recording {
    static ADDRESS_SPACE: Mutex<()> = Mutex::new(());
    let _alone = ADDRESS_SPACE.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = tempfile::tempdir().unwrap();
    let (path, cpu) =
        (folder.path().join("recording"), Arc::new(Cpu(CpuDevice::in_place(1).unwrap())));
    let recorder = Recorder::create(&path, &Header::default()).unwrap();
    let mut runtime = Runtime::new(cpu.clone(), Some(Box::new(recorder))).unwrap();
    program(&mut runtime, &cpu.0);
    runtime.finish().unwrap();
    warpguard_recording::seal(&path).unwrap();
    Recording::open(&path).unwrap()
}

/// Replays a recording whose covered launches do nothing, and gives a letter for each operation.
fn replay(recording: &Recording) -> String {
    let device = CpuDevice::new(1).unwrap();
    let mut memory = Memory::replayed(&device).unwrap();
    let letter = |op: Op<&[u8]>| {
        memory.apply(&device, &op).unwrap();
        match op {
            Op::Opaque(opaque) => opaque.digest.map_or("o", |digest| {
                assert_eq!(digest, memory.digest(&device).unwrap());
                "O"
            }),
            Op::Read { address, len, data, .. } => {
                let mut bytes = vec![0; len as usize];
                device.read(address, &mut bytes).unwrap();
                assert_eq!(Some(&bytes[..]), data);
                "R"
            }
            Op::Effect { .. } => "E",
            Op::Write { .. } => "W",
            _ => "",
        }
    };
    recording.ops().map(letter).collect()
}

fn opaque(runtime: &mut Runtime, device: &CpuDevice, address: u64, value: u8) {
    runtime.opaque("k", "a test", || Ok(device.write(address, &[value]).map(|()| 1)?)).unwrap();
}

#[test]
fn only_the_effects_that_the_host_reads_are_recorded() {
    let recording = record(|runtime, device| {
        let data = runtime.allocate(4 * PAGE, Kind::Device).unwrap();
        for page in [0, 1, 3] {
            opaque(runtime, device, data + page * PAGE, 7);
        }
        let mut seen = 0u8;
        let (to, from) =
            (Region::linear(Side::Any, &raw mut seen as u64), Region::linear(Side::Device, data));
        // SAFETY: the host's end is a byte of ours.
        unsafe { runtime.copy(to, from, Extent::linear(1)) }.unwrap();
        opaque(runtime, device, data, 8);
    });
    assert_eq!(replay(&recording), "OooERo");
}

#[test]
fn what_the_host_does_to_pinned_and_managed_memory_is_no_effect() {
    let recording = record(|runtime, device| {
        let pinned = runtime.allocate(100, Kind::Pinned).unwrap();
        device.write(pinned, &[1; 100]).unwrap();
        opaque(runtime, device, pinned, 2);
        runtime.free(pinned).unwrap();
        let managed = runtime.allocate(50, Kind::Managed).unwrap();
        opaque(runtime, device, managed, 3);
        runtime.synchronize().unwrap();
        device.write(managed + 1, &[4]).unwrap();
        opaque(runtime, device, managed, 3);
        device.write(managed + 2, &[5]).unwrap();
    });
    assert_eq!(replay(&recording), "OoERWoER");
}

/// Opaque launches and the host write few different bytes, so that pages often get their earlier
/// contents back. `replay` checks each read.
#[test]
fn a_covered_launch_has_all_effects_whatever_the_host_did_meanwhile() {
    const SIZE: u64 = 4 * PAGE;
    let image = image();
    for seed in 0..30 {
        let mut draws = (0..).map(|index| warpguard_device::pages::mix(index, seed));
        let mut below = |limit: u64| draws.next().unwrap() % limit;
        let recording = record(|runtime, device| {
            let data = runtime.allocate(SIZE, Kind::Device).unwrap();
            let (mut host, place) =
                (vec![0u8; SIZE as usize], |at| Region::linear(Side::Device, data + at));
            let host = Region::linear(Side::Any, host.as_mut_ptr() as u64);
            // SAFETY: no copy is longer than the host's buffer.
            let copy = |runtime: &mut Runtime, to, from, len| unsafe {
                runtime.copy(to, from, Extent::linear(len)).unwrap()
            };
            copy(runtime, host, place(0), 1);
            for _ in 0..40 {
                let (at, from, len) = (
                    below(4) * PAGE / 2,
                    below(4) * PAGE / 2,
                    [1, PAGE, 2 * PAGE][below(3) as usize],
                );
                match below(8) {
                    0 => runtime.fill(place(at), Extent::linear(len), 0).unwrap(),
                    1 if at.abs_diff(from) >= len => copy(runtime, place(at), place(from), len),
                    2 => copy(runtime, place(at), host, len),
                    3 => copy(runtime, host, place(at), len),
                    4 => {
                        launch((runtime, device), &image, "stateless", 0, None).unwrap();
                        copy(runtime, host, place(0), SIZE);
                    }
                    _ => opaque(runtime, device, data + at, below(2) as u8),
                }
            }
        });
        assert!(replay(&recording).contains('R'));
    }
}

#[test]
fn no_host_buffer_lies_across_two_mappings() {
    record(|runtime, _| {
        let size = GRANULE * 3 / 4;
        let [_, second] = [(); 2].map(|()| runtime.allocate(size, Kind::Pinned).unwrap());
        assert_eq!((second + size) % GRANULE, 0);
    });
}

/// The program's own build of every kernel, which does nothing.
struct Driver<'a> {
    device: &'a CpuDevice,
    was_used: Cell<bool>,
}

impl OwnBuild for Driver<'_> {
    fn adopt(&self) -> Result<KernelId, Error> {
        self.was_used.set(true);
        let module = warpguard_ptx::parse(IDLE);
        Ok(self.device.native().compile(&module.unwrap(), "idle")?)
    }

    fn variable(&self, _name: &str) -> Option<(u64, u64)> {
        None
    }

    fn run(&self) -> Result<u64, Error> {
        unreachable!("there is only one context")
    }
}

/// Returns whether the launch has taken the program's own build.
fn launch(
    (runtime, device): (&mut Runtime, &CpuDevice),
    image: &Arc<Image>,
    name: &str,
    pointer: u64,
    obstacle: Option<Obstacle>,
) -> Result<bool, Error> {
    let driver = Driver { device, was_used: Cell::new(false) };
    let (kernel, params) = (&Kernel::new(image.clone(), name.into()), &pointer.to_le_bytes());
    let request = LaunchRequest {
        kernel,
        stream: Default::default(),
        shape: SHAPE,
        params,
        obstacle,
        cluster: None,
        own_build: Some(&driver),
    };
    runtime.launch(&request).map(|()| driver.was_used.get())
}

fn image() -> Arc<Image> {
    Arc::new(Image::new(MODULE.as_bytes(), Target { architecture: 90, driver: None }))
}

fn reasons(recording: &Recording) -> Vec<String> {
    let reason = |op| if let Op::Opaque(opaque) = op { Some(opaque.reason) } else { None };
    recording.ops().filter_map(reason).collect()
}

#[test]
fn the_prepared_build_stands_in_only_where_variables_have_moved() {
    let image = image();
    let recording = record(|runtime, device| {
        let mut launch =
            |name, pointer, obstacle| launch((runtime, device), &image, name, pointer, obstacle);
        assert_eq!(launch("stateful", 0, None), Ok(false));
        assert_eq!(launch("stateless", FOREIGN, None), Ok(true));
        assert_eq!(launch("stateful", 0, Some(Obstacle::Cluster)), Ok(false));
        let Err(Error::Device(error)) = launch("refused", 0, None) else { panic!("it ran") };
        assert!(error.to_string().contains("moved `shared_state`"), "{error}");
    });
    assert_eq!(reasons(&recording), [Obstacle::ForeignMemory.reason(), Obstacle::Cluster.reason()]);
}

#[test]
fn only_the_programs_own_build_has_its_cluster_attribute() {
    record(|runtime, device| {
        let result =
            launch((runtime, device), &image(), "stateful", 0, Some(Obstacle::ClusterAttribute));
        assert_eq!(result, Ok(true));
    });
}

#[test]
fn a_kernel_that_loads_a_pointer_into_the_hosts_heap_is_not_covered() {
    let image = image();
    let recording = record(|runtime, device| {
        assert_eq!(launch((runtime, device), &image, "stateless", PAGEABLE, None), Ok(false));
        assert_eq!(launch((runtime, device), &image, "loads", LOW, None), Ok(false));
        assert_eq!(launch((runtime, device), &image, "loads", PAGEABLE, None), Ok(true));
    });
    assert_eq!(reasons(&recording), [Obstacle::ForeignMemory.reason()]);
}

//! Checks each instruction form against results that were recorded on a GPU.
//!
//! The test that needs a GPU checks that GPU in the same way. With `WARPGUARD_RECORD=256` it instead
//! records that many cases of each form. For a longer comparison than the repository has room for,
//! set `WARPGUARD_VECTORS` to another file.

mod forms;
mod inputs;

use forms::{BLOCK, Form, stored_bytes};
use std::collections::HashMap;
use std::path::PathBuf;
use std::{env, fs};
use warpguard_cpu::CpuDevice;
use warpguard_device::layout::{GRANULE, ORIGIN};
use warpguard_device::pages::hash;
use warpguard_device::{Backing, Device, Dim3, LaunchShape};
use warpguard_ptx::Type;

const FORMS_PER_KERNEL: usize = 48;

/// The file has a line with the card's name and one with the number of cases. Then comes, for each
/// form, the hash of its text, the length of its results, and the results of case after case.
fn vectors_path() -> PathBuf {
    let usual = || warpguard_testkit::root().join("crates/devices/cpu/tests/hardware/vectors.bin");
    env::var_os("WARPGUARD_VECTORS").map_or_else(usual, PathBuf::from)
}

/// The results of each form, as the file holds them.
fn run(device: &dyn Device, forms: &[Form], cases: usize) -> Vec<Vec<u8>> {
    let mut data = Vec::new();
    for case in 0..cases {
        data.push(0);
        for form in forms {
            data.extend(inputs::generate(&form.text, &form.inputs, case as u64));
            data.extend(form.results.iter().map(|_| 0));
        }
    }
    let mut bytes: Vec<u8> = data.iter().flat_map(|word| word.to_le_bytes()).collect();
    let module = warpguard_ptx::parse(&forms::kernel(forms)).unwrap();
    let kernel = device.compile(&module, "check").unwrap();
    let shape = LaunchShape::new(Dim3::new(cases as u32 / BLOCK, 1, 1), Dim3::new(BLOCK, 1, 1));
    device.write(ORIGIN, &bytes).unwrap();
    device.launch(kernel, &shape, &ORIGIN.to_le_bytes()).unwrap();
    device.read(ORIGIN, &mut bytes).unwrap();

    let mut results = vec![Vec::new(); forms.len()];
    for case in bytes.chunks(8 * forms::words(forms)) {
        let mut words = case.chunks(8).skip(1);
        for (form, results) in forms.iter().zip(&mut results) {
            for (&ty, word) in form.results.iter().zip(words.by_ref().skip(form.inputs.len())) {
                results.extend(&word[..stored_bytes(ty)]);
            }
        }
    }
    results
}

fn run_all(device: &dyn Device, forms: &[Form], cases: usize) -> Vec<Vec<u8>> {
    assert!(cases.is_multiple_of(BLOCK as usize), "the cases must fill blocks of {BLOCK}");
    let words = forms.chunks(FORMS_PER_KERNEL).map(forms::words).max().unwrap();
    let size = (8 * (words * cases) as u64).next_multiple_of(GRANULE);
    device.map(ORIGIN..ORIGIN + size, Backing::Device).unwrap();
    forms.chunks(FORMS_PER_KERNEL).flat_map(|batch| run(device, batch, cases)).collect()
}

fn record(device: &dyn Device, cases: usize) {
    let forms = forms::all();
    let mut file = format!("{}\n{cases}\n", device.info().name).into_bytes();
    for (form, results) in forms.iter().zip(run_all(device, &forms, cases)) {
        file.extend(hash(form.text.as_bytes()).to_le_bytes());
        file.extend((results.len() as u32).to_le_bytes());
        file.extend(results);
    }
    fs::write(vectors_path(), file).unwrap();
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// A NaN must be the same NaN.
fn is_close(ty: Type, ours: u64, theirs: u64, (places, absolute): (u64, f64)) -> bool {
    let (exponent, fraction) = inputs::float_layout(ty).unwrap();
    let bits = 1 + exponent + fraction;
    (0..ty.bits()).step_by(bits as usize).all(|shift| {
        let [a, b] = [ours, theirs].map(|x| x >> shift & u64::MAX >> (64 - bits));
        let nan = |x: u64| x & !(1 << (bits - 1)) > ((1 << exponent) - 1) << fraction;
        let distance = (f32::from_bits(a as u32) - f32::from_bits(b as u32)).abs();
        let near = a.abs_diff(b) <= places || (ty == Type::F32 && f64::from(distance) < absolute);
        a == b || (near && !nan(a) && !nan(b))
    })
}

/// A line for each case that differs.
fn differences(form: &Form, mut ours: &[u8], mut theirs: &[u8], cases: usize) -> Vec<String> {
    let next = |bytes: &mut &[u8]| -> Vec<u64> {
        let take = |&ty| number(bytes.split_off(..stored_bytes(ty)).unwrap());
        form.results.iter().map(take).collect()
    };
    let describe = |case| {
        let (ours, theirs) = (next(&mut ours), next(&mut theirs));
        let close = |tolerance| is_close(form.results[0], ours[0], theirs[0], tolerance);
        (ours != theirs && !form.tolerance.is_some_and(close)).then(|| {
            let inputs = inputs::generate(&form.text, &form.inputs, case);
            format!("    {inputs:x?} gives {ours:x?}, not {theirs:x?}")
        })
    };
    (0..cases as u64).filter_map(describe).collect()
}

fn check(device: &dyn Device) {
    let file = fs::read(vectors_path()).unwrap();
    let [card, cases, mut rest] = file.splitn(3, |byte| *byte == b'\n').collect::<Vec<_>>()[..]
    else {
        panic!("the recording has no header")
    };
    let cases = str::from_utf8(cases).unwrap().parse().unwrap();
    let mut recorded = HashMap::new();
    while let Some(head) = rest.split_off(..12) {
        recorded.insert(number(&head[..8]), rest.split_off(..number(&head[8..]) as usize).unwrap());
    }
    let forms = forms::all();
    let mut report = Vec::new();
    for (form, ours) in forms.iter().zip(run_all(device, &forms, cases)) {
        let Some(theirs) = recorded.get(&hash(form.text.as_bytes())) else {
            report.push(format!("{}: not recorded", form.text));
            continue;
        };
        let lines = differences(form, &ours, theirs, cases);
        if !lines.is_empty() {
            let shown = lines[..lines.len().min(4)].join("\n");
            report.push(format!("{}: {} of {cases}\n{shown}", form.text, lines.len()));
        }
    }
    let (card, count) = (String::from_utf8_lossy(card), forms.len());
    assert!(
        report.is_empty(),
        "{} of {count} forms differ from {card}:\n{}",
        report.len(),
        report.join("\n")
    );
}

#[test]
fn vector_code_gives_the_recorded_results() {
    check(&CpuDevice::new(1).unwrap());
}

#[test]
fn baseline_code_gives_the_recorded_results() {
    check(&CpuDevice::new(1).unwrap().without_extensions());
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_gives_the_recorded_results() {
    let device = warpguard_cuda::CudaDevice::open().unwrap();
    match env::var("WARPGUARD_RECORD") {
        Ok(cases) => record(&device, cases.parse().unwrap()),
        Err(_) => check(&device),
    }
}

#[test]
fn every_form_is_valid_ptx() {
    let kernels = forms::all().chunks(FORMS_PER_KERNEL).map(forms::kernel).collect::<Vec<_>>();
    let errors: Vec<_> =
        kernels.iter().filter_map(|ptx| warpguard_testkit::assemble(ptx, "sm_90").err()).collect();
    assert!(errors.is_empty(), "{}", errors.join("\n"));
}

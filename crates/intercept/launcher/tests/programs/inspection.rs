//! What can be told from a program's file, and from damaged images.

use crate::harness::{NO_PTX, build, scale_image, source};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use warpguard_device::DeviceKind::{Cpu, Cuda};
use warpguard_launcher::{CudaRuntime, InspectedKernel, Inspection};
use warpguard_runtime::Kernel;
use warpguard_runtime::image::{Image, Target};
use warpguard_testkit as testkit;

const GPU: Target = Target { architecture: 90, driver: Some(13000) };

fn inspect(path: impl AsRef<Path>) -> Inspection {
    warpguard_launcher::inspect(path.as_ref().as_os_str()).unwrap()
}

#[test]
fn the_runtime_and_the_kernels_are_found() {
    let add = InspectedKernel { name: "_Z3addPii".into(), ptx: vec![75], uncovered: None };
    for (device, runtime) in [(Cuda, CudaRuntime::Static), (Cpu, CudaRuntime::Shared { major: 13 })]
    {
        let found = inspect(build(device, "streams.cu", &[]));
        assert_eq!((found.runtime, found.kernels), (runtime, vec![add.clone()]));
    }
    let shell = inspect("sh");
    assert_eq!(
        (shell.runtime, shell.kernels, shell.path.is_absolute()),
        (CudaRuntime::Absent, vec![], true)
    );
}

#[test]
fn a_kernel_without_ptx_is_listed_with_its_remedy() {
    let relocatable = [NO_PTX, &["-rdc=true"]].concat();
    for (flags, remedy) in [(NO_PTX, "code=compute_XX"), (&relocatable, "an input")] {
        let kernels = inspect(build(Cpu, "streams.cu", flags)).kernels;
        let add = kernels.iter().find(|kernel| kernel.name == "_Z3addPii").unwrap();
        assert!(add.ptx.is_empty() && add.uncovered.as_ref().unwrap().contains(remedy), "{add:?}");
    }
}

#[test]
fn relocatable_code_is_listed_with_the_ptx_of_its_inputs() {
    let kernels = inspect(build(Cpu, "streams.cu", &["-rdc=true"])).kernels;
    let add = kernels.iter().find(|kernel| kernel.name == "_Z3addPii").unwrap();
    assert_eq!((add.ptx.len(), &add.uncovered), (1, &None));
}

#[test]
fn the_newest_ptx_that_the_device_takes_is_chosen() {
    let codes = ["80", "90a", "100"]
        .map(|arch| format!("-gencode=arch=compute_{arch},code=compute_{arch}"));
    let bytes = std::fs::read(scale_image(&["-fatbin", &codes[0], &codes[1], &codes[2]])).unwrap();
    let chosen = |architecture, driver| {
        let image = Image::new(&bytes, Target { architecture, driver });
        image.ptx().map(|ptx| ptx.module.architecture().unwrap()).map_err(str::to_owned)
    };
    assert_eq!([89, 90, 91, 120].map(|ours| chosen(ours, Some(13000)).unwrap()), [80, 90, 80, 100]);
    assert!(chosen(75, Some(13000)).unwrap_err().contains("code=compute_75"));
    assert!(chosen(90, Some(12080)).unwrap_err().contains("upgrade the driver"));
    assert_eq!(chosen(75, None), Ok(80));
}

#[test]
fn machine_code_is_replaced_only_by_the_ptx_that_it_was_made_from() {
    let target_of = |codes: &[(&str, &str)], architecture| {
        let flag =
            |(arch, code): &(&str, &str)| format!("-gencode=arch=compute_{arch},code={code}");
        let flags: Vec<String> = codes.iter().map(flag).collect();
        let flags: Vec<&str> = flags.iter().map(String::as_str).chain(["-fatbin"]).collect();
        let image = Image::new(
            &std::fs::read(scale_image(&flags)).unwrap(),
            Target { architecture, ..GPU },
        );
        image.ptx().map(|ptx| ptx.module.target[0].clone()).map_err(str::to_owned)
    };
    let (specific, fallback) = (("90a", "compute_90a"), ("90", "compute_90"));
    for both in [[specific, fallback], [fallback, specific]] {
        assert_eq!([90, 100].map(|ours| target_of(&both, ours).unwrap()), ["sm_90a", "sm_90"]);
    }
    let only_fallback = [("90a", "sm_90a"), fallback];
    assert!(target_of(&only_fallback, 90).unwrap_err().contains("code=compute_90a"));
    assert_eq!(target_of(&only_fallback, 100).unwrap(), "sm_90");

    // Machine code runs on later GPUs of its major version, and comes before newer PTX.
    let older = [("75", "[sm_80,compute_75]"), ("86", "compute_86")];
    let chosen = [75, 80, 89, 90].map(|ours| target_of(&older, ours).unwrap());
    assert_eq!(chosen, ["sm_75", "sm_75", "sm_75", "sm_86"]);
    let family = [("100f", "[sm_100f,compute_100f]"), ("100", "compute_100")];
    assert_eq!([103, 120].map(|ours| target_of(&family, ours).unwrap()), ["sm_100f", "sm_100"]);
}

#[test]
fn the_options_of_a_build_are_found_wherever_they_are_noted() {
    let rounds = |flags: &[&str], jit_options: &str| {
        let bytes = std::fs::read(testkit::program("tests/programs/builds.cu", flags)).unwrap();
        let image = Image::new(&bytes, GPU).with_jit_options(jit_options.into());
        !warpguard_passes::may_contract(&image.ptx().unwrap().module)
    };
    assert!(rounds(&["-cubin", "-lineinfo", "-arch=sm_90", "--fmad=false"], ""));
    assert!(rounds(&["-fatbin", "-G", "-arch=sm_90"], ""));
    // The driver's options count only where it compiles.
    assert!(rounds(&["-fatbin", "-arch=compute_90"], "-O0"));
    assert!(!rounds(&["-fatbin", "-arch=compute_90"], ""));
    assert!(!rounds(&["-fatbin", "-arch=sm_90"], "-O0"));
}

#[test]
fn a_cubin_from_triton_holds_its_ptx() {
    let script = source("triton_cubin.py");
    let cubin = testkit::cached("triton.cubin", &[&script], &[], |output| {
        let mut command = Command::new(testkit::root().join(".toolchain/python/bin/python"));
        command.arg(&script).arg(output).env("TRITON_CACHE_DIR", output.with_file_name("cache"));
        command
    });
    let image = Arc::new(Image::new(&std::fs::read(cubin).unwrap(), GPU));
    let kernel = Kernel::new(image, "negate".into());
    assert_eq!(kernel.uncovered(), None);
    assert_eq!(kernel.signature().unwrap().params[..2], [(0, 8), (8, 4)]);
}

#[test]
fn a_cut_image_has_no_ptx_and_no_damage_panics() {
    let forms: [&[&str]; 3] = [
        &["-fatbin"],
        &["-fatbin", "--compress-mode=speed"],
        &["-cubin", "-lineinfo", "-arch=sm_90"],
    ];
    for flags in forms {
        let whole = std::fs::read(scale_image(flags)).unwrap();
        assert!(Image::new(&whole, GPU).ptx().is_ok());
        for at in 0..whole.len() {
            let cut = Image::new(&whole[..at], GPU);
            assert!(at > whole.len() / 2 || cut.ptx().is_err(), "{flags:?} cut at {at}");
            let mut damaged = whole.clone();
            damaged[at] ^= 0xFF;
            let _ = Image::new(&damaged, GPU).ptx();
        }
    }
}

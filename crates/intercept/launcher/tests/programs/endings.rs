//! Programs that end badly, and what the report says then.

use crate::harness::{Program, build, driver_folder, source};
use std::process::Command;
use warpguard_device::DeviceKind::{Cpu, Cuda};
use warpguard_launcher::Report;
use warpguard_testkit as testkit;

fn shell(script: &str) -> Program {
    Program::at(Cpu, "sh").arg("-c").arg(script).arg(build(Cpu, "streams.cu", &[]))
}

#[test]
fn a_failed_assertion_is_a_sticky_fault() {
    let run = Program::new(Cpu, "printing.cu", &[]).arg("fail").run(true);
    assert_eq!(run.stdout(), "before\ncudaErrorAssert: device-side assert triggered\n");
    assert_eq!(run.output.status.code(), Some(9));
    assert!(run.report.device_fault.is_some() && run.report.failure.is_none());
    assert_eq!(run.report.launches, 1);
}

#[test]
fn the_checkpoint_library_saves_no_device_memory_after_a_fault() {
    let (source, library) =
        (source("fti_fault.c"), warpguard_launcher::checkpoint_library().unwrap());
    let path = testkit::cached("fti_fault", &[&source], &[library.to_str().unwrap()], |output| {
        let mut command = Command::new(testkit::tool(&["mpicc"]));
        command.arg(&source).arg("-o").arg(output);
        command.arg("-I").arg(&library).arg("-I").arg(testkit::cuda_libraries().join("../include"));
        command.arg("-L").arg(&library).arg("-L").arg(driver_folder());
        command.args(["-lwarpguard_fti", "-lcuda", "-ldl", "-lpthread", "-lm"]);
        command
    });
    // One rank needs no network and no daemon.
    let alone = Program::at(Cpu, path).env("OMPI_MCA_ess_singleton_isolated", "1");
    let run = alone.env("OMPI_MCA_pml", "ob1").env("OMPI_MCA_btl", "self").run(false);
    let errors = String::from_utf8_lossy(&run.output.stderr);
    assert!(
        run.stdout().ends_with("ok\n") && errors.contains("error 719"),
        "{}{errors}",
        run.stdout()
    );
}

#[test]
fn a_static_runtime_is_told_to_be_shared() {
    let run = Program::at(Cpu, build(Cuda, "streams.cu", &[])).run(false);
    assert!(run.report.unsupported.unwrap().contains("`-cudart shared`"));
}

#[test]
fn a_call_that_the_cpu_device_lacks_is_named() {
    let run = Program::new(Cpu, "surface.cu", &[]).run(false);
    assert!(run.report.unsupported.unwrap().contains("`cudaMallocMipmappedArray`"));
    assert_eq!((run.report.launches, run.output.status.code()), (0, Some(3)));
}

#[test]
fn a_program_that_never_calls_cuda_is_not_reached() {
    let run = shell("true").run(true);
    assert!(run.output.status.success());
    assert_eq!(run.report, Report::default());
}

#[test]
fn a_second_process_is_counted_but_not_recorded() {
    let twice = shell("$0 && $0");
    assert_eq!(twice.succeed(false).report.launches, 6);
    assert!(twice.run(true).report.failure.unwrap().contains("a second process"));
}

#[test]
fn the_programs_heap_is_left_alone() {
    Program::new(Cpu, "fresh_heap.cu", &[]).check_covered(1);
}

#[test]
fn a_killed_program_keeps_its_count() {
    let run = Program::new(Cpu, "fresh_heap.cu", &[]).arg("kill").run(true);
    assert_eq!((run.output.status.code(), run.report.launches), (None, 1));
}

#[test]
fn a_missing_program_is_an_error() {
    let error = warpguard_launcher::inspect("no-such-program".as_ref()).unwrap_err();
    assert!(matches!(error, warpguard_launcher::Error::NoProgram(_)));
}

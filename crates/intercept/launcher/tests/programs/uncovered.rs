//! Launches that run but aren't covered.

use crate::harness::{NO_PTX, Program, Run, source};
use warpguard_device::DeviceKind::{Cpu, Cuda};
use warpguard_launcher::Report;
use warpguard_recording::Op;

/// Each is the start of a plain name, a part of the reason, and the number of launches.
fn assert_uncovered(report: &Report, expected: &[(&str, &str, u64)]) {
    let listed = |&(name, reason, launches): &(&str, &str, u64)| {
        let mut all = report
            .uncovered
            .iter()
            .filter(|u| warpguard_ptx::plain_name(&u.name).starts_with(name));
        all.any(|uncovered| uncovered.reason.contains(reason) && uncovered.launches == launches)
    };
    assert!(report.uncovered.len() == expected.len() && expected.iter().all(listed), "{report:#?}");
}

/// Whether each opaque launch has a digest.
fn digests(run: &Run) -> Vec<bool> {
    let digest =
        |op| if let Op::Opaque(opaque) = op { Some(opaque.digest.is_some()) } else { None };
    run.recording().ops().filter_map(digest).collect()
}

#[test]
fn a_kernel_with_no_ptx_cannot_run_on_the_cpu_device() {
    let run = Program::new(Cpu, "streams.cu", NO_PTX).run(false);
    let message = run.report.unsupported.unwrap();
    assert!(message.contains("_Z3addPii") && message.contains("no PTX"), "{message}");
    assert_eq!(run.output.status.code(), Some(3));
}

#[test]
fn relocatable_code_needs_the_ptx_of_its_inputs() {
    let run = Program::new(Cpu, "streams.cu", &[NO_PTX, &["-rdc=true"]].concat()).run(false);
    let message = run.report.unsupported.unwrap();
    assert!(message.contains("an input") && message.contains("no PTX"), "{message}");
}

#[test]
fn clusters_that_a_launch_does_not_name_cannot_run_on_the_cpu_device() {
    let program = Program::new(Cpu, "clusters.cu", &["-arch=sm_90"]);
    for (program, name) in [(program.clone(), "by_attribute"), (program.arg("size"), "by_size")] {
        let run = program.run(false);
        let message = run.report.unsupported.clone().unwrap_or_else(|| run.stdout());
        assert!(message.contains(name) && message.contains("clusters"), "{message}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn clusters_that_a_launch_does_not_name_are_listed() {
    let program = Program::new(Cuda, "clusters.cu", &["-arch=sm_90"]);
    for (program, name) in [(program.clone(), "by_attribute"), (program.arg("size"), "by_size")] {
        let (plain, run) = program.check();
        assert_uncovered(&plain, &[(name, "clusters", 1)]);
        assert_eq!(run.report, plain);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_with_no_ptx_leave_their_effects() {
    let newest = [NO_PTX, &["-gencode=arch=compute_121,code=compute_121"]].concat();
    let relocatable = [NO_PTX, &["-rdc=true"]].concat();
    let programs =
        [NO_PTX, &newest, &relocatable].map(|flags| Program::new(Cuda, "streams.cu", flags));
    for (program, reason) in programs.into_iter().zip(["no PTX", "too new", "an input"]) {
        let (plain, run) = program.check();
        assert_uncovered(&plain, &[("add", reason, 3)]);
        assert_eq!(run.report, plain);
        let expected =
            "write 4096, opaque add x2, effect, read 4096, opaque add, effect, read 4096";
        assert_eq!(run.summary(), expected);
        assert_eq!(digests(&run), [true, false, false]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_with_no_ptx_keep_their_variables_and_host_memory() {
    let programs = ["variables.cu", "host_memory.cu"].map(|name| Program::new(Cuda, name, NO_PTX));
    for (program, launches) in programs.into_iter().zip([3, 5]) {
        let (plain, run) = program.check();
        assert_eq!(plain.uncovered.iter().map(|u| u.launches).sum::<u64>(), launches);
        assert_eq!(run.report, plain);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_is_one_opaque_launch_only_in_a_plain_run() {
    let program = Program::new(Cuda, "graph.cu", &[]);
    let [plain, recorded] = [false, true].map(|is_recorded| program.run(is_recorded));
    assert_eq!([plain.stdout(), recorded.stdout()], ["ok\n"; 2]);
    assert_uncovered(&plain.report, &[("cuGraphLaunch", "graph", 3)]);
    assert_uncovered(&recorded.report, &[]);
    assert_eq!(recorded.report.launches, 5);
}

#[test]
#[ignore = "needs a GPU"]
fn each_obstacle_is_named() {
    let (plain, run) = Program::new(Cuda, "unmodelled.cu", &["-lcuda", "-arch=sm_90"]).check();
    let kernels = [("add", "doesn't model", 1), ("clustered", "clusters", 1), ("add", "second", 1)];
    assert_uncovered(&plain, &kernels);
    let supervised = [
        ("fetch", "mipmaps", 1),
        ("cuMemcpyDtoD", "copies between", 1),
        ("cuMemcpy3D", "copies between", 1),
    ];
    assert_uncovered(&run.report, &[&kernels[..], &supervised].concat());
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_surface_reference_writes_reaches_covered_kernels() {
    let program = Program::new(Cuda, "driver_arrays.c", &["-lcuda", "-cudart", "none"]);
    assert_uncovered(&program.arg("reference").check().1.report, &[("put", "reference", 1)]);
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_that_python_libraries_compile_are_covered() {
    let cache = tempfile::tempdir().unwrap();
    let script = warpguard_testkit::root().join(source("python_libraries.py"));
    let flags = "--xla_gpu_generate_line_info --xla_gpu_enable_command_buffer= \
                 --xla_gpu_autotune_level=0";
    for library in ["numba", "cupy", "jax"] {
        let program = (Program::at(Cuda, "python3").arg(&script).arg(library))
            .env("CUPY_COMPILE_WITH_PTX", "1")
            .env("CUPY_CACHE_DIR", cache.path())
            .env("XLA_FLAGS", flags)
            .env("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
            .env("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
        let (plain, run) = program.check();
        assert!(plain.launches > 0, "{library}");
        assert_uncovered(&run.report, &[]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tritons_kernels_are_covered_under_pytorch() {
    let cache = tempfile::tempdir().unwrap();
    let script = warpguard_testkit::root().join(source("torch_triton.py"));
    let (plain, run) =
        Program::at(Cuda, "python3").arg(script).env("TRITON_CACHE_DIR", cache.path()).check();
    let summary = run.summary();
    assert!(summary.contains("opaque "), "{summary}");
    for kernel in ["scale_add_relu", "row_softmax"] {
        assert!(summary.contains(&format!(", {kernel}, read 65536")), "{summary}\n{plain:#?}");
    }
    let has_lines = |ptx: &[u8]| ptx.windows(5).any(|word| word == b".loc\t");
    assert!(run.recording().ops().any(|op| matches!(op, Op::Module { ptx, .. } if has_lines(ptx))));
    assert_eq!(run.report.launches, plain.launches);
}

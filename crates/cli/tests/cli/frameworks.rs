//! The programs of `examples/frameworks`, against their own results without warpguard. They need
//! PyTorch with torchvision, JAX and cuBLAS.

use crate::black_boxes::assert_protected;
use crate::support::{CommandOutput, TestFolder, command_like, in_parallel, path_string, words};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use warpguard_testkit::{program, root};

/// A folder for programs that give the same bits in every run. XLA otherwise times its choices.
fn folder() -> TestFolder {
    TestFolder::new("cuda").with(&[
        ("XLA_FLAGS", "--xla_gpu_autotune_level=0"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    ])
}

fn networks(args: &str) -> Vec<String> {
    let script = path_string(root().join("examples/frameworks/networks.py"));
    [&["python3", &script], &words(args)[..]].concat().into_iter().map(String::from).collect()
}

fn target(program: &[String]) -> Vec<&str> {
    ["--"].into_iter().chain(program.iter().map(String::as_str)).collect()
}

fn native_output(folder: &TestFolder, program: &[String]) -> String {
    let mut command = command_like(&folder.command(&["run"]), &program[0]);
    CommandOutput::of(command.args(&program[1..])).success().stdout
}

#[test]
#[ignore = "needs a GPU"]
fn each_is_protected_whole_and_gives_the_native_bits() {
    let names = words("resnet-1 mobilenet transformer training compiled graph jax");
    let batched = vec![path_string(program("examples/frameworks/batched.cu", &["-lcublas"]))];
    let programs = names.iter().map(|name| networks(&format!("{name} --steps 4"))).chain([batched]);
    in_parallel(programs, |program| {
        let folder = folder();
        let native = native_output(&folder, &program);
        for protect in ["dmr --plant 1:0,5:1", "tmr --plant 1:0,5:2"] {
            let (output, summary) =
                folder.run(&format!("--strict --protect {protect}"), &target(&program));
            assert_eq!(output.success().stdout, native, "{protect}");
            assert_protected(&summary, 2);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn training_ends_with_the_same_weights_after_two_stops() {
    let settings: [&[_]; 2] = [&[], &[("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")]];
    in_parallel(settings.into_iter(), |settings| {
        let (folder, program) =
            (TestFolder::new("cuda").with(settings), networks("training --steps 300 --progress"));
        let run = [&words("run --checkpoint saved")[..], &target(&program)].concat();
        for step in ["step 40", "step 150"] {
            let mut child = folder.command(&run).stdout(Stdio::piped()).spawn().unwrap();
            let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
            assert!(lines.any(|line| line.unwrap() == step));
            // SAFETY: it only sends a signal, to a child that has not been waited for.
            unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
            assert_eq!(child.wait().unwrap().code(), Some(75));
        }
        let last = folder.warpguard(&run);
        last.assert_exit(0, &["Resumed"]);
        assert_eq!(last.stdout, native_output(&folder, &program));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_recording_runs_the_libraries_kernels_again() {
    let (folder, program) = (folder(), networks("resnet-1 transformer graph --steps 2"));
    folder.warpguard(&[&words("record --out r.wgr")[..], &target(&program)].concat()).success();
    let (output, summary) = folder.run("", &["r.wgr"]);
    assert!(!output.success().stderr.contains("differ"));
    assert_eq!(summary["black_boxes_replayed"], summary["launches"]);
}

#[test]
#[ignore = "needs a GPU"]
fn slow_a_quarter_of_the_card_is_protected_and_a_half_is_refused_with_the_sizes() {
    let (folder, program) = (folder(), networks("quarter --steps 2"));
    let (output, summary) = folder.run("--protect dmr", &target(&program));
    assert_eq!(output.success().stdout, native_output(&folder, &program));
    assert_protected(&summary, 0);
    let (output, _) = folder.run("--protect dmr", &target(&networks("half --steps 2")));
    output.assert_exit(3, &["MiB"]);
}

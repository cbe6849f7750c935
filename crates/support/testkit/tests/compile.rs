//! The helpers that build programs and PTX for other tests.

use std::process::Command;
use std::thread;

use warpguard_testkit::{assemble, program, ptx};

#[test]
fn threads_that_ask_for_one_program_get_the_same_working_file() {
    let threads = [(); 3].map(|()| thread::spawn(|| program("examples/relu.cu", &[])));
    let paths = threads.map(|thread| thread.join().unwrap());
    assert!(paths.iter().all(|path| *path == paths[0]));
    let output = Command::new(&paths[0]).arg("many").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).starts_with("usage:"));
}

#[test]
fn equal_ptx_assembles_to_equal_bytes() {
    let text = ptx("examples/relu.cu", &[]);
    assert_eq!(assemble(&text, "sm_90").unwrap(), assemble(&text, "sm_90").unwrap());
}

#[test]
fn broken_ptx_gives_the_message_of_ptxas() {
    let text = ptx("examples/relu.cu", &[]).replace("max.f32", "most.f32");
    let message = assemble(&text, "sm_90").unwrap_err();
    assert!(message.contains("most"), "{message}");
}

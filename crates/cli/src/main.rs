//! The `warpguard` program: arguments, progress and printing.

mod args;
mod campaign_args;
mod checkpoint;
mod commands;
mod common_args;
mod fault_args;
mod outcome_args;
mod output;
mod print;
mod print_costs;
mod protection;
mod ptx;
mod ranks;
mod shutdown;
mod suite;
mod terminal;
mod values;

use clap::Parser;
use std::process::ExitCode;
use warpguard_campaign::process::relayed_signal;
use warpguard_workflow::Error;

/// Makes glibc return large freed buffers to the system. By default it keeps each thread's largest
/// ones, and a long campaign's memory creeps up.
fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

fn main() -> ExitCode {
    return_large_buffers();
    let mut cli = args::Cli::parse_from(suite::mark_compiler_flags(std::env::args_os()));
    let result = ranks::adapt(&mut cli.command).and_then(|()| commands::execute(cli.command));
    // A signal that was sent to warpguard and passed on has ended the program. End by the same
    // signal.
    if let Some(signal) =
        relayed_signal().filter(|signal| result.as_ref().map_or(true, |code| *code == 128 + signal))
    {
        if result.is_err() {
            terminal::say("Interrupted; nothing was saved.");
        }
        shutdown::die_of(signal);
    }
    match result {
        Ok(code) => ExitCode::from(code as u8),
        Err(error) => {
            terminal::say(&format!("error: {error}"));
            ExitCode::from(if matches!(error, Error::Input(_)) { 2 } else { 3 })
        }
    }
}

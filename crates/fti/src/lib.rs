//! The C library behind `fti.h` and `cuda_backup.h`. It links to neither MPI nor CUDA: the header brings the
//! first, and the second is used only if the program has loaded it.

mod api;
mod arguments;
mod backup;
mod config;
mod heads;
mod memory;
mod mpi;
mod schedule;
mod session;
mod slices;
mod turn;
mod variables;

use std::io::Write;

/// The exit code where going on would give wrong results.
const REFUSED: i32 = 3;

/// One line on standard error, in one piece.
fn say(message: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("warpguard: {message}\n").as_bytes());
}

//! Runs a program so that its changes to files are private or can be undone, or notes which files it uses.
//!
//! A seccomp filter stops the program at each system call that names a file, and we trace it with
//! `ptrace`. There are three uses:
//!
//! - [`observe`] notes which files the program uses.
//! - [`journal`] saves each file's earlier state, so that the changes can be undone.
//! - A [`FileIsolation`] isolates the program. A file is copied into a private folder before it is
//!   changed, and calls that name it are given the copy's path. The program sees its usual paths.
//!
//! This needs no privilege, and serves static programs and raw system calls too. An overlay in a
//! mount namespace is refused by most containers and many clusters. Landlock can forbid a write, but
//! can't redirect it, so a faulty run would take another course than it does outside.
//!
//! It contains accidents, and not attacks: a program can still ask a server to change a file.

mod calls;
mod inherited;
mod isolation;
pub mod journal;
mod listing;
mod observe;
mod redirect;
mod resolve;
mod tracee;
mod tracer;
mod view;

pub use isolation::{FileIsolation, Limits, Run};
pub use observe::{Accesses, observe};
pub use tracer::Root;
pub use view::{Change, Shared};

use std::io;

/// A failure to trace a program. A failure of the program itself is its exit status, and no error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system doesn't let us trace the program, which has not run.
    #[error("this system doesn't allow ptrace or seccomp ({0})")]
    Forbidden(io::Error),
    /// The program's file can't be executed.
    #[error("{0}")]
    Start(io::Error),
    /// The private folder failed, as when it is full.
    #[error("{0}")]
    Folder(io::Error),
    /// The program did something that would get round the tracer. The text says what.
    #[error("the program {0}")]
    Unsupported(&'static str),
    #[error("the program is given a pipe as /dev/fd/{0}, and only its first run can read that")]
    UsedPipe(std::os::fd::RawFd),
}

pub type Result<T> = std::result::Result<T, Error>;

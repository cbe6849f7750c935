//! Why a command can't go on. The kind of the error decides the exit code, and none is ever counted
//! as the outcome of a trial.
//!
//! Crates with an error type of their own convert it to this one.

use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::path::Path;

/// How the names of warpguard's temporary folders start.
pub const SCRATCH: &str = "warpguard-";

/// Why a command has failed, as a message for the user.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// An argument or a file is wrong.
    #[error("{0}")]
    Input(String),
    /// The target can't be handled, or fails without any fault.
    #[error("{0}")]
    Target(String),
    /// warpguard, the device or the machine failed.
    #[error("{0}")]
    Tool(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Converts an I/O error on a file that warpguard itself makes. That is the tool's failure.
    pub fn io(path: &Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| {
            Error::if_full(path, &cause)
                .unwrap_or_else(|| Error::Tool(format!("{}: {cause}", path.display())))
        }
    }

    /// Converts an I/O error on a file or folder that the user named. That is an input error.
    pub fn input(path: &Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| {
            Error::if_full(path, &cause)
                .unwrap_or_else(|| Error::Input(format!("{}: {cause}", path.display())))
        }
    }

    /// The error for a full disk or quota, or `None` for any other cause. A lack of room is the
    /// machine's failure, whoever named the file.
    fn if_full(path: &Path, cause: &std::io::Error) -> Option<Error> {
        let temporary = std::env::temp_dir();
        let is_scratch = |rest: &Path| rest.to_string_lossy().starts_with(SCRATCH);
        matches!(cause.kind(), StorageFull | QuotaExceeded).then(|| {
            Error::Tool(match path.strip_prefix(&temporary).is_ok_and(is_scratch) {
                true => format!(
                    "the temporary folder {} is full: {cause}. Make room there, or set TMPDIR to another folder",
                    temporary.display()
                ),
                false => format!("{}: {cause}; make room there", path.display()),
            })
        })
    }

    /// The same error, with `context` in front.
    pub fn within(self, context: &str) -> Error {
        match self {
            Error::Input(text) => Error::Input(format!("{context}: {text}")),
            Error::Target(text) => Error::Target(format!("{context}: {text}")),
            Error::Tool(text) => Error::Tool(format!("{context}: {text}")),
        }
    }
}

//! Why a campaign can't go on. None of these is ever counted as an outcome.

use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::path::Path;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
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
    /// For a file that warpguard itself makes.
    pub fn io(path: &Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| {
            Error::if_full(path, &cause)
                .unwrap_or_else(|| Error::Tool(format!("{}: {cause}", path.display())))
        }
    }

    /// For a file or folder that the user named.
    pub fn input(path: &Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| {
            Error::if_full(path, &cause)
                .unwrap_or_else(|| Error::Input(format!("{}: {cause}", path.display())))
        }
    }

    /// A lack of room is the machine's failure, whoever named the file.
    fn if_full(path: &Path, cause: &std::io::Error) -> Option<Error> {
        let temporary = std::env::temp_dir();
        let is_scratch = |rest: &Path| rest.to_string_lossy().starts_with(warpguard_files::SCRATCH);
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

impl From<warpguard_device::Error> for Error {
    fn from(error: warpguard_device::Error) -> Error {
        match error {
            warpguard_device::Error::Failed(_) => Error::Tool(error.to_string()),
            _ => Error::Target(error.to_string()),
        }
    }
}

impl From<warpguard_protect::Error> for Error {
    fn from(error: warpguard_protect::Error) -> Error {
        match error {
            warpguard_protect::Error::Device(error) => error.into(),
            _ => Error::Target(error.to_string()),
        }
    }
}

impl From<warpguard_recording::Error> for Error {
    fn from(error: warpguard_recording::Error) -> Error {
        match error {
            warpguard_recording::Error::Io { path, cause } => Error::input(&path)(cause),
            _ => Error::Input(error.to_string()),
        }
    }
}

impl From<warpguard_host::Error> for Error {
    fn from(error: warpguard_host::Error) -> Error {
        match error {
            warpguard_host::Error::NoProgram(_) => Error::Input(error.to_string()),
            warpguard_host::Error::Device(error) => error.into(),
            warpguard_host::Error::Io { path, cause } => Error::io(&path)(cause),
            _ => Error::Tool(error.to_string()),
        }
    }
}

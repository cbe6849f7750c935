//! What can be wrong with a recording's file.

use std::path::PathBuf;

/// Why a recording can't be read or written. `at` is an offset in the file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("{} is not a recording; make one with `warpguard record --out FILE -- PROGRAM`", .0.display())]
    NotARecording(PathBuf),
    #[error(
        "{} has format version {found}, and this warpguard reads up to {}; upgrade warpguard",
        path.display(), crate::VERSION
    )]
    TooNew { path: PathBuf, found: u32 },
    #[error(
        "the recording {} is cut short at byte {at}; copy the whole file, or record the program again",
        path.display()
    )]
    Cut { path: PathBuf, at: u64 },
    #[error(
        "the recording {} is damaged at byte {at} ({problem}); copy it again, or record the program again",
        path.display()
    )]
    Damaged { path: PathBuf, at: u64, problem: String },
}

impl Error {
    pub(crate) fn io(path: &std::path::Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| Error::Io { path: path.to_owned(), cause }
    }
}

impl From<Error> for warpguard_error::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io { path, cause } => Self::input(&path)(cause),
            _ => Self::Input(error.to_string()),
        }
    }
}

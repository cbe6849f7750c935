//! Why a protected program can't go on.

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A fault was detected and not corrected, a launch was late, or a guarantee was broken.
    #[error("{0}")]
    Detected(String),
    /// The program can't be protected as asked. The message names the remedy.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Device(#[from] warpguard_device::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<Error> for warpguard_error::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Device(error) => error.into(),
            _ => Self::Target(error.to_string()),
        }
    }
}

//! Why a call of the program failed.

use crate::Stop;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The program passed a pointer or a size that CUDA refuses too. Nothing was done.
    #[error("an invalid pointer or size")]
    InvalidValue,
    #[error("the host memory is registered already")]
    AlreadyRegistered,
    #[error("the host memory is not registered")]
    NotRegistered,
    /// The code with which the driver refused a forwarded call.
    #[error("the driver gave error {0}")]
    Driver(i32),
    #[error(transparent)]
    Device(#[from] warpguard_device::Error),
    #[error("the supervisor stopped the program")]
    Stop(Stop),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Stop> for Error {
    fn from(stop: Stop) -> Error {
        match stop {
            Stop::Device(error) => Error::Device(error),
            stop => Error::Stop(stop),
        }
    }
}

impl Error {
    /// An error that ends the program, since going on would give wrong results.
    pub(crate) fn unsupported(message: String) -> Error {
        Error::Device(warpguard_device::Error::Unsupported(message))
    }
}

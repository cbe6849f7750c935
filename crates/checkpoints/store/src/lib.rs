//! Durable checkpoints on four [levels](Level). This crate knows neither MPI nor devices.
//!
//! Each rank writes an [`Image`]. The checkpoint's level adds copies or parity on other nodes. Once
//! all of that is synced everywhere, a [`Manifest`] with every file's checksum commits the
//! checkpoint. Only then is an older one removed, so a kill at any moment leaves the old checkpoint
//! or the new.

mod disk;
mod erasure;
mod folder;
mod image;
mod inspect;
mod manifest;
mod pace;

mod store;
mod team;
mod topology;
mod transfer;

pub use disk::{Checksum, make_folder, replace};
pub use folder::Folder;
pub use image::{CHUNK, Image, Variable};
pub use inspect::{Condition, Found, PLACES, inspect};
pub use manifest::{LOG, Level, Manifest, utc};
pub use pace::Pace;
pub use store::{Draft, KeptCheckpoint, Store, StoreFolders};
pub use team::{Alone, Team};
pub use topology::Topology;

use serde::{Deserialize, Serialize};
use std::path::Path;

/// A failure, as a message for the user. It is plain text because ranks send it to each other.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn io(path: &Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| Error(format!("{}: {cause}", path.display()))
    }

    fn damaged(path: &Path) -> Error {
        Error(format!("{} is damaged", path.display()))
    }
}

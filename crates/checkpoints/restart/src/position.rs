//! What a checkpoint stores besides memory: where in the run it was taken.

use serde::{Deserialize, Serialize};

/// The [state](warpguard_store::Image::state) of a checkpoint's image. The field names are the
/// stored format.
#[derive(Serialize, Deserialize)]
pub struct Position {
    /// The number of finished blocks of the launch in which the log ends.
    pub blocks: u64,
    #[serde(flatten)]
    pub conventions: Conventions,
}

/// The rules by which the runtime turns the program's calls into logged ones. A log that version 1
/// began keeps that version's rules.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Conventions {
    /// See [`Supervisor::registered_alignment`].
    #[serde(default = "alignment_of_version_1")]
    pub alignment: Option<u64>,
    /// See [`Supervisor::takes_whole_words`].
    #[serde(default)]
    pub whole_words: bool,
    /// Whether the fingerprint of an opaque launch has more than its name.
    #[serde(default)]
    pub opaque_details: bool,
    /// See [`Supervisor::covers_links_and_textures`].
    #[serde(default)]
    pub links_and_textures: bool,
}

impl Conventions {
    pub const CURRENT: Conventions = Conventions {
        alignment: None,
        whole_words: true,
        opaque_details: true,
        links_and_textures: true,
    };
}

fn alignment_of_version_1() -> Option<u64> {
    Some(256)
}

impl Position {
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::to_value(self).expect("it has only plain fields")
    }
}

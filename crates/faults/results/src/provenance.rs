//! What a report needs besides the trials, kept with them so that it can be made on any machine.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Some lines of a text, by their numbers.
pub type Lines = BTreeMap<u32, String>;

/// The versions and the command that made some results, and the lines that their faults hit.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    /// The version of warpguard.
    pub version: String,
    /// The version of CUDA that the driver serves.
    pub driver: Option<String>,
    /// The words of the command that last ran trials.
    pub command: Vec<String>,
    /// The source lines that faults hit, by file, where that could be read.
    pub sources: BTreeMap<String, Lines>,
    /// The PTX lines that faults hit, by the kernel's mangled name.
    pub ptx: BTreeMap<String, Lines>,
}

impl Provenance {
    /// Adds the provenance of another shard.
    pub fn add(&mut self, other: Provenance) {
        for (known, texts) in [(&mut self.sources, other.sources), (&mut self.ptx, other.ptx)] {
            texts
                .into_iter()
                .for_each(|(name, lines)| known.entry(name).or_default().extend(lines));
        }
        if self.command.is_empty() {
            (self.version, self.driver, self.command) =
                (other.version, other.driver, other.command);
        }
    }
}

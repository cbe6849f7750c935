//! What a report needs besides the trials, kept with them so that it can be made on any machine.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Some lines of a text, by their numbers.
pub type Lines = BTreeMap<u32, String>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    /// Of warpguard, and of CUDA as the driver serves it.
    pub version: String,
    pub driver: Option<String>,
    /// The words of the command that last ran trials.
    pub command: Vec<String>,
    /// The lines that faults hit: by source file where it could be read, and by mangled kernel.
    pub sources: BTreeMap<String, Lines>,
    pub ptx: BTreeMap<String, Lines>,
}

impl Provenance {
    /// Takes in that of another shard.
    pub fn add(&mut self, other: Provenance) {
        for (own, texts) in [(&mut self.sources, other.sources), (&mut self.ptx, other.ptx)] {
            texts.into_iter().for_each(|(name, lines)| own.entry(name).or_default().extend(lines));
        }
        if self.command.is_empty() {
            (self.version, self.driver, self.command) =
                (other.version, other.driver, other.command);
        }
    }
}

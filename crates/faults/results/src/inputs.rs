//! The files on which a campaign's outcomes depend, by their hashes.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use twox_hash::XxHash3_64;

/// A larger file is identified by its length and modification time, since a program may read only a
/// part of it.
const LARGEST_HASHED: u64 = 2 << 30;
/// The name under which standard input is listed.
pub const STANDARD_INPUT: &str = "/dev/stdin";

/// What a file is to a campaign's program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InputRole {
    Program,
    Library,
    Data,
    /// `--check` executes or reads it.
    Check,
    /// The program wrote it. It may be a cache, which a later run reads.
    Output,
}

/// The role and the hash of each file, by its name. The name of a file below the working folder is
/// relative, so that the folder can move.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs(pub BTreeMap<String, (InputRole, u64)>);

/// One hash for each role. It depends on the contents of the files, and not on their names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputHashes {
    /// All that was executed: scripts, their interpreters, and the programs that they start.
    pub program: String,
    pub libraries: String,
    /// Every other file that was read, and standard input.
    pub data: String,
    pub check: Option<String>,
}

/// A hash of the file's contents; or of its length and time, if it is very large.
pub fn hash_file(path: &Path) -> io::Result<u64> {
    let (file, mut hasher) = (File::open(path)?, XxHash3_64::new());
    let data = file.metadata()?;
    if data.len() > LARGEST_HASHED {
        let stamp = [data.len() as i64, data.mtime(), data.mtime_nsec()];
        return Ok(XxHash3_64::oneshot(stamp.map(i64::to_le_bytes).as_flattened()));
    }
    let mut reader = BufReader::with_capacity(1 << 17, file);
    while let part @ [_, ..] = reader.fill_buf()? {
        hasher.write(part);
        let len = part.len();
        reader.consume(len);
    }
    Ok(hasher.finish())
}

impl Inputs {
    pub fn hashes(&self) -> InputHashes {
        let of = |wanted: InputRole| {
            let hashes = self.0.values().filter(|(role, _)| *role == wanted);
            hashes.map(|(_, hash)| hash.to_le_bytes()).collect::<BTreeSet<_>>()
        };
        let text = |all: BTreeSet<[u8; 8]>| {
            format!("{:016x}", XxHash3_64::oneshot(Vec::from_iter(all).as_flattened()))
        };
        InputHashes {
            program: text(of(InputRole::Program)),
            libraries: text(of(InputRole::Library)),
            data: text(of(InputRole::Data)),
            check: Some(of(InputRole::Check)).filter(|all| !all.is_empty()).map(text),
        }
    }

    /// The names and hashes of all files that are not outputs.
    fn read(&self) -> impl Iterator<Item = (&String, u64)> {
        let read = self.0.iter().filter(|(_, (role, _))| *role != InputRole::Output);
        read.map(|(name, (_, hash))| (name, *hash))
    }

    /// Whether this file is among the inputs: under the same name, or moved.
    fn has(&self, name: &str, hash: u64) -> bool {
        match self.0.get(name) {
            Some((_, known)) => *known == hash,
            None => self.read().any(|(_, known)| known == hash),
        }
    }

    /// Describes a file by which the `later` run differs from this one, for a message; `None` if
    /// there is none.
    ///
    /// A run that finds a cache doesn't read the cache's sources. So a file that only this run has
    /// read is looked up as it is now.
    pub fn changed_in(&self, later: &Inputs) -> Option<String> {
        let is_as_it_was = |name: &str, hash| {
            name != STANDARD_INPUT && hash_file(name.as_ref()).is_ok_and(|now| now == hash)
        };
        let mut new = later.read().filter(|(name, hash)| !self.has(name, *hash));
        let mut old = self.read().filter(|(name, hash)| !later.has(name, *hash));
        let changed = new.next().or_else(|| old.find(|(name, hash)| !is_as_it_was(name, *hash)));
        changed.map(|(name, _)| match self.0.contains_key(name) {
            true => format!("another version of {name}"),
            false => format!("a program that didn't read {name}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_and_a_move_are_no_change_but_the_caches_source_is() {
        let source = tempfile::NamedTempFile::new().unwrap();
        let (name, content) = (source.path().to_str().unwrap(), hash_file(source.path()).unwrap());
        let of = |files: &[(&str, InputRole, u64)]| {
            Inputs(files.iter().map(|&(name, role, hash)| (name.into(), (role, hash))).collect())
        };
        let cold = of(&[
            ("app", InputRole::Program, 1),
            (name, InputRole::Data, content),
            ("pyc", InputRole::Output, 2),
        ]);
        let warm = |app, pyc| of(&[(app, InputRole::Program, 1), ("pyc", InputRole::Data, pyc)]);
        assert_eq!(cold.changed_in(&warm("app", 2)), None);
        assert_eq!(cold.changed_in(&warm("moved/app", 2)), None);
        assert_eq!(cold.changed_in(&warm("app", 3)), Some("another version of pyc".into()));
        let other = of(&[("other", InputRole::Program, 4)]);
        assert_eq!(cold.changed_in(&other), Some("a program that didn't read other".into()));
        std::fs::write(&source, "edited").unwrap();
        assert_eq!(cold.changed_in(&warm("app", 2)), Some(format!("another version of {name}")));
    }
}

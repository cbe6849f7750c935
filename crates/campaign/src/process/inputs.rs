//! The files on which a campaign's outcomes depend, by their hashes.

use super::Program;
use super::first_run::is_input;
use super::judge::run_check;
use super::private::PrivateRun;
use crate::{Error, Judge, Result};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use twox_hash::XxHash3_64;

/// A program may read only a part of a larger file, which is therefore known by its length and time.
const LARGEST_HASHED: u64 = 2 << 30;
const STANDARD_INPUT: &str = "/dev/stdin";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    Program,
    Library,
    Data,
    /// `--check` executes or reads it.
    Check,
    /// The program wrote it. It may be a cache, which a later run reads.
    Output,
}

/// By name: relative for a file below the working folder, so that the folder can move.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs(BTreeMap<String, (Role, u64)>);

/// Each is of the contents of its files, whatever their names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputHashes {
    /// All that was executed: scripts, their interpreters, and the programs that they start.
    pub program: String,
    pub libraries: String,
    /// Every other file that was read, and standard input.
    pub data: String,
    pub check: Option<String>,
}

fn hash(path: &Path) -> io::Result<u64> {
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

fn is_elf(path: &Path) -> bool {
    let mut start = [0; 4];
    File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok()
        && start == *b"\x7fELF"
}

/// The files that `check` reads when it judges the first run, and any others that it names.
fn files_of_check(check: &str, stdout: &Path, scratch: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut run = PrivateRun::new(scratch, &BTreeSet::new())?;
    for name in ["stdout", "stderr"] {
        let (from, to) = (stdout.with_file_name(name), run.folder().join(name));
        std::fs::copy(from, &to).map_err(Error::io(&to))?;
    }
    let mut files = run_check(check, &mut run)?.read;
    let words = check.split(|own: char| own.is_whitespace() || "'\";|&<>()=".contains(own));
    files.extend(words.filter_map(|word| Path::new(word).canonicalize().ok()));
    files.retain(|path| is_input(path));
    Ok(files)
}

impl Program {
    /// For a program that has been recorded. The first call's answer stands.
    pub fn inputs(&self, judge: &Judge, scratch: &Path) -> Result<Inputs> {
        self.inputs.get_or_init(|| self.hash_inputs(judge, scratch)).clone()
    }

    fn hash_inputs(&self, judge: &Judge, scratch: &Path) -> Result<Inputs> {
        let first = self.first_run();
        let (accesses, mut roles) = (&first.accesses, BTreeMap::new());
        if let Judge::Program { check: Some(check), .. } = judge {
            let files = files_of_check(check, &first.stdout, scratch)?;
            roles.extend(files.into_iter().map(|path| (path, Role::Check)));
        }
        let kind = |path: &Path| if is_elf(path) { Role::Library } else { Role::Data };
        roles.extend(accesses.read.iter().map(|path| (path.clone(), kind(path))));
        roles.extend(accesses.executed.iter().map(|path| (path.clone(), Role::Program)));
        let files = accesses.written.iter().filter(|path| path.is_file());
        roles.extend(files.map(|path| (path.clone(), Role::Output)));

        let here = std::env::current_dir().map_err(Error::input(Path::new(".")))?;
        let mut inputs = BTreeMap::new();
        for (path, role) in roles {
            let role = if first.wrote(&path) { Role::Output } else { role };
            let name = path.strip_prefix(&here).unwrap_or(&path).to_string_lossy().into_owned();
            // The program couldn't read such a file either, or could only execute it.
            inputs.insert(name, (role, hash(&path).unwrap_or(0)));
        }
        let is_given = |path: &&PathBuf| path.metadata().is_ok_and(|data| data.len() > 0);
        if let Some(path) = self.input.as_ref().filter(is_given)
            && accesses.read_standard_input
        {
            inputs
                .insert(STANDARD_INPUT.into(), (Role::Data, hash(path).map_err(Error::io(path))?));
        }
        Ok(Inputs(inputs))
    }
}

impl Inputs {
    pub fn hashes(&self) -> InputHashes {
        let of = |wanted: Role| {
            let hashes = self.0.values().filter(|(role, _)| *role == wanted);
            hashes.map(|(_, hash)| hash.to_le_bytes()).collect::<BTreeSet<_>>()
        };
        let text = |all: BTreeSet<[u8; 8]>| {
            format!("{:016x}", XxHash3_64::oneshot(Vec::from_iter(all).as_flattened()))
        };
        InputHashes {
            program: text(of(Role::Program)),
            libraries: text(of(Role::Library)),
            data: text(of(Role::Data)),
            check: Some(of(Role::Check)).filter(|all| !all.is_empty()).map(text),
        }
    }

    fn read(&self) -> impl Iterator<Item = (&String, u64)> {
        let read = self.0.iter().filter(|(_, (role, _))| *role != Role::Output);
        read.map(|(name, (_, hash))| (name, *hash))
    }

    /// Whether it has this file: under its name, or moved.
    fn has(&self, name: &str, hash: u64) -> bool {
        match self.0.get(name) {
            Some((_, own)) => *own == hash,
            None => self.read().any(|(_, own)| own == hash),
        }
    }

    /// What this run has had that a later one hasn't.
    ///
    /// A run that finds a cache doesn't read the cache's sources. So a file that only this run has
    /// read is looked up as it is now.
    pub fn changed_in(&self, later: &Inputs) -> Option<String> {
        let is_as_it_was = |name: &str, own| {
            name != STANDARD_INPUT && hash(name.as_ref()).is_ok_and(|now| now == own)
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
        let (name, content) = (source.path().to_str().unwrap(), hash(source.path()).unwrap());
        let of = |files: &[(&str, Role, u64)]| {
            Inputs(files.iter().map(|&(name, role, hash)| (name.into(), (role, hash))).collect())
        };
        let cold =
            of(&[("app", Role::Program, 1), (name, Role::Data, content), ("pyc", Role::Output, 2)]);
        let warm = |app, pyc| of(&[(app, Role::Program, 1), ("pyc", Role::Data, pyc)]);
        assert_eq!(cold.changed_in(&warm("app", 2)), None);
        assert_eq!(cold.changed_in(&warm("moved/app", 2)), None);
        assert_eq!(cold.changed_in(&warm("app", 3)), Some("another version of pyc".into()));
        let other = of(&[("other", Role::Program, 4)]);
        assert_eq!(cold.changed_in(&other), Some("a program that didn't read other".into()));
        std::fs::write(&source, "edited").unwrap();
        assert_eq!(cold.changed_in(&warm("app", 2)), Some(format!("another version of {name}")));
    }
}

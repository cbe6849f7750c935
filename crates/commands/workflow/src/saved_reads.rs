//! The files in which `run --out` saves what the host reads.

use crate::output::{make_folder, not_ours, replace};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;
use warpguard_error::{Error, Result};
use warpguard_replay::Script;

/// The name of a file with the hash of each file that was saved in its folder. Raw data has no
/// signature, so only this list shows that warpguard wrote a file.
const HASHES: &str = ".warpguard-saved";

pub struct SavedReads<'a> {
    folder: &'a Path,
    /// The file stem for each buffer whose name can't be a file's.
    stems: BTreeMap<String, String>,
    hashes: BTreeSet<String>,
}

fn hash(data: &[u8]) -> String {
    format!("{:016x}", twox_hash::XxHash3_64::oneshot(data))
}

/// Chooses file stems for the names that need them. A `/` becomes `_`, and if that gives another
/// buffer's file, a number follows.
fn stems(names: BTreeSet<&str>) -> BTreeMap<String, String> {
    let mut taken: BTreeSet<String> = names.iter().map(|name| name.to_string()).collect();
    let stem = |name: &str| {
        let flat = name.replace(['/', '\0'], "_");
        let numbered = (2..).map(|number| format!("{flat}-{number}"));
        let free = [flat.clone()]
            .into_iter()
            .chain(numbered)
            .find(|candidate| taken.insert(candidate.clone()));
        (name.to_owned(), free.expect("some number is free"))
    };
    names.into_iter().filter(|name| name.contains(['/', '\0'])).map(stem).collect()
}

impl<'a> SavedReads<'a> {
    pub fn new(folder: &'a Path, script: &Script) -> SavedReads<'a> {
        let names = script.reads.iter().filter_map(|read| read.name.as_deref()).collect();
        let hashes = std::fs::read_to_string(folder.join(HASHES)).unwrap_or_default();
        SavedReads { folder, stems: stems(names), hashes: hashes.lines().map(Into::into).collect() }
    }

    /// Saves one buffer. Returns a note for the user if the file isn't named as the buffer is.
    pub fn save(&mut self, name: &str, data: &[u8]) -> Result<Option<String>> {
        let stem = self.stems.get(name);
        let path = self.folder.join(format!("{}.bin", stem.map_or(name, String::as_str)));
        make_folder(self.folder)?;
        if path.exists() {
            let old = path.is_file().then(|| std::fs::read(&path).ok()).flatten();
            let is_ours = |old: Vec<u8>| old == data || self.hashes.contains(&hash(&old));
            old.is_some_and(is_ours).then_some(()).ok_or_else(|| not_ours(&path))?;
        }
        let note = stem.map(|_| format!("`{name}` is saved as {}", path.display()));
        let (new, list) = (hash(data), self.folder.join(HASHES));
        if self.hashes.insert(new.clone()) {
            let file = std::fs::File::options().append(true).create(true).open(&list);
            let added = file.and_then(|mut file| file.write_all((new + "\n").as_bytes()));
            added.map_err(Error::input(&list))?;
        }
        replace(&path, |draft| std::fs::write(draft, data)).map(|()| note)
    }
}

//! Lists and verifies the checkpoints in some folders, from outside the program.

use crate::manifest::{self, Piece, StoredManifest};
use crate::{Error, Image, Manifest, Result, disk};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// How many levels of folders are searched. That reaches from a job's folder to a node's
/// checkpoints, with a little to spare.
const DEPTH: u32 = 6;
/// The names of the folders that lie between an execution's folder and its checkpoints.
pub const PLACES: [&str; 3] = ["local", "global", "meta"];

/// What is known about a checkpoint's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    /// It has a manifest, and its files have not been verified.
    Committed,
    /// Every file has been verified.
    Whole,
    /// Some files are missing or damaged, and a restart can rebuild them.
    Repairable,
    /// It can't be restored.
    Broken,
}

/// A checkpoint that [`inspect`] has found.
pub struct Found {
    /// The library's ID of the execution, or the folder of a lone process.
    pub execution: String,
    pub number: u64,
    /// `None` if every copy of the manifest is damaged.
    pub manifest: Option<Manifest>,
    pub condition: Condition,
    pub problems: Vec<String>,
}

/// Each committed checkpoint in or below `folders`, oldest first. With `verify`, it reads every byte of them.
pub fn inspect(folders: &[PathBuf], verify: bool) -> Result<Vec<Found>> {
    let (mut roots, mut unread) = (BTreeMap::new(), Vec::new());
    for folder in folders {
        let folder = folder.canonicalize().map_err(Error::io(folder))?;
        disk::names(&folder)?;
        walk(&folder, DEPTH, &mut roots, &mut unread);
    }
    let mut all = Vec::new();
    for ((execution, number), roots) in roots {
        let (mut manifest, mut problems) = (None::<Manifest>, Vec::new());
        for root in &roots {
            match Manifest::read(&manifest::folder(root, number))? {
                StoredManifest::Whole(candidate)
                    if manifest.as_ref().is_none_or(|known| known.level < candidate.level) =>
                {
                    manifest = Some(candidate)
                }
                StoredManifest::Damaged(error) => problems.push(error.0),
                _ => {}
            }
        }
        let condition = match &manifest {
            None if problems.is_empty() => continue,
            None => Condition::Broken,
            Some(manifest) if verify => check(manifest, &roots, &mut problems),
            Some(_) => Condition::Committed,
        };
        if matches!(condition, Condition::Repairable | Condition::Broken) {
            problems.extend(
                unread.iter().map(|error| format!("{error}; what it lacks may be in that folder")),
            );
        }
        all.push(Found { execution, number, manifest, condition, problems });
    }
    Ok(all)
}

/// Finds the folders that hold checkpoints, by execution and number. Folders that can't be listed
/// go into `unread`.
fn walk(
    folder: &Path,
    depth: u32,
    roots: &mut BTreeMap<(String, u64), Vec<PathBuf>>,
    unread: &mut Vec<Error>,
) {
    let names = disk::names(folder).map_err(|error| unread.push(error)).unwrap_or_default();
    for name in names.into_iter().filter(|name| folder.join(name).is_dir()) {
        if let Some(number) = manifest::number_of(&name) {
            let named = folder
                .parent()
                .and_then(Path::file_name)
                .filter(|_| PLACES.iter().any(|place| folder.ends_with(place)));
            let known = roots
                .entry((named.unwrap_or(folder.as_os_str()).to_string_lossy().into_owned(), number))
                .or_default();
            if !known.iter().any(|root| root == folder) {
                known.push(folder.to_owned());
            }
        } else if depth > 0 {
            walk(&folder.join(name), depth - 1, roots, unread);
        }
    }
}

fn check(manifest: &Manifest, roots: &[PathBuf], problems: &mut Vec<String>) -> Condition {
    let mut missing = Vec::new();
    for (piece, _, sum) in manifest.pieces() {
        let path = |root: &Path| piece.within(&manifest::folder(root, manifest.number));
        let check = |root: &PathBuf| {
            disk::check(&path(root), sum)?;
            manifest.check_log(root)?;
            match piece {
                Piece::Data(rank) => Image::open(root, manifest.number, rank)?.check_bases(),
                _ => Ok(()),
            }
        };
        let absent = Err(Error(format!(
            "{} is in none of the folders",
            piece.within(Path::new("")).display()
        )));
        let found = roots
            .iter()
            .filter(|root| path(root).exists())
            .fold(absent, |so_far, root| so_far.or_else(|_| check(root)));
        if let Err(error) = found {
            missing.push(piece);
            problems.push(error.0);
        }
    }
    match () {
        () if !manifest.lost(|piece| missing.contains(&piece)).is_empty() => Condition::Broken,
        () if problems.is_empty() => Condition::Whole,
        () => Condition::Repairable,
    }
}

//! What a checkpoint consists of. The field names here are the stored format.

use crate::{Checksum, Error, Result, disk};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use twox_hash::XxHash3_64;

pub const VERSION: u32 = 2;
pub const MANIFEST: &str = "manifest";
/// The log of a program's calls, which lies beside the checkpoints. Each checkpoint includes a
/// prefix of it.
pub const LOG: &str = "warpguard-calls.log";
const FOLDER: &str = "checkpoint-";
/// The largest manifest, which has room for more than a million ranks.
const MAX_SIZE: u64 = 256 << 20;

/// Where a checkpoint is kept, which decides the failures that it survives. The numbers are FTI's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Each rank's file is on its own node.
    Local = 1,
    /// A rank on another node also has a copy.
    Partner,
    /// Each group of ranks also has Reed-Solomon parity.
    Parity,
    /// The files are in a folder that all nodes share.
    Global,
}

/// Lists a checkpoint's files with their checksums. Writing it commits the checkpoint.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    /// Counts the checkpoints of one execution from 1.
    pub number: u64,
    /// The ID that the program has given to the checkpoint.
    pub id: i64,
    pub level: Level,
    /// In seconds since 1970.
    pub time: u64,
    /// The earlier checkpoints in whose files its unchanged pages lie.
    pub bases: Vec<u64>,
    pub ranks: Vec<Rank>,
    /// The groups of ranks whose files are Reed-Solomon coded together.
    pub groups: Vec<Vec<usize>>,
    /// The prefix of [`LOG`] that belongs to the checkpoint, if it has one.
    pub log: Option<Checksum>,
}

/// The checksums of one rank's files.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub data: Checksum,
    /// The rank that holds a copy.
    pub partner: Option<usize>,
    pub parity: Option<Checksum>,
}

/// One file of a checkpoint. The number is the rank whose data or parity it holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Piece {
    Data(usize),
    Copy(usize),
    Parity(usize),
}

impl Piece {
    /// The file's path in a checkpoint's folder.
    pub fn within(self, folder: &Path) -> PathBuf {
        folder.join(match self {
            Piece::Data(rank) => format!("rank-{rank}.data"),
            Piece::Copy(rank) => format!("rank-{rank}.copy"),
            Piece::Parity(rank) => format!("rank-{rank}.parity"),
        })
    }
}

pub fn folder(root: &Path, number: u64) -> PathBuf {
    root.join(format!("{FOLDER}{number}"))
}

/// The number of the checkpoint whose folder has this name. `None` for any other name.
pub fn number_of(folder: &str) -> Option<u64> {
    folder.strip_prefix(FOLDER)?.parse().ok().filter(|number| *number < 1 << 62)
}

/// Whether a file in a checkpoint's folder is one that the store makes.
pub fn is_ours(name: &str) -> bool {
    name.starts_with("rank-") || name.starts_with(MANIFEST)
}

/// What a checkpoint's folder holds as its manifest.
pub enum StoredManifest {
    None,
    Damaged(Error),
    Whole(Manifest),
}

fn first_line(json: &[u8]) -> String {
    format!("warpguard checkpoint {:016x}\n", XxHash3_64::oneshot(json))
}

impl Manifest {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("it has only plain fields");
        [first_line(&json).into_bytes(), json].concat()
    }

    /// Reads the manifest in a checkpoint's folder. One of a later format version is an error, so
    /// that it isn't mistaken for a damaged one.
    pub(crate) fn read(folder: &Path) -> Result<StoredManifest> {
        let path = folder.join(MANIFEST);
        let bytes = match warpguard_input::read(&path, MAX_SIZE) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Ok(StoredManifest::None);
            }
            Err(error) => return Ok(StoredManifest::Damaged(Error::io(&path)(error))),
        };
        let parts = bytes.split_at_checked(first_line(&[]).len());
        let json = parts.filter(|(line, json)| *line == first_line(json).as_bytes());
        let json: serde_json::Value =
            json.and_then(|(_, json)| serde_json::from_slice(json).ok()).unwrap_or_default();
        if let Some(version) = json["version"].as_u64().filter(|version| *version > VERSION.into())
        {
            let path = path.display();
            return Err(Error(format!(
                "{path} has version {version}, and this release reads up to {VERSION}; use a newer warpguard"
            )));
        }
        let manifest = serde_json::from_value(json).ok().filter(Manifest::is_sound);
        Ok(manifest.map_or(StoredManifest::Damaged(Error::damaged(&path)), StoredManifest::Whole))
    }

    /// Whether every partner and every member of a group is a rank with the files that it needs.
    fn is_sound(&self) -> bool {
        let coded = |rank: &usize| self.ranks.get(*rank).is_some_and(|rank| rank.parity.is_some());
        self.ranks.iter().flat_map(|rank| rank.partner).all(|partner| partner < self.ranks.len())
            && self.groups.iter().all(|group| group.len() > 1 && group.iter().all(coded))
    }

    /// Each file, with the rank on whose node it belongs.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (Piece, usize, Checksum)> {
        self.ranks.iter().enumerate().flat_map(|(rank, files)| {
            let copy = files.partner.map(|partner| (Piece::Copy(rank), partner, files.data));
            let parity = files.parity.map(|sum| (Piece::Parity(rank), rank, sum));
            [(Piece::Data(rank), rank, files.data)].into_iter().chain(copy).chain(parity)
        })
    }

    /// The ranks whose data can't be rebuilt if these pieces are `missing`.
    pub(crate) fn lost(&self, missing: impl Fn(Piece) -> bool) -> Vec<usize> {
        let mut lost: Vec<bool> = (self.ranks.iter().enumerate())
            .map(|(rank, files)| {
                missing(Piece::Data(rank))
                    && (files.partner.is_none() || missing(Piece::Copy(rank)))
            })
            .collect();
        for group in &self.groups {
            let shards = group.iter().flat_map(|rank| [Piece::Data(*rank), Piece::Parity(*rank)]);
            if shards.filter(|piece| missing(*piece)).count() <= group.len() {
                group.iter().for_each(|rank| lost[*rank] = false);
            }
        }
        (0..lost.len()).filter(|rank| lost[*rank]).collect()
    }

    /// Fails if the checkpoint's part of the log is damaged. `root` holds the log and the folders
    /// of the checkpoints.
    pub fn check_log(&self, root: &Path) -> Result<()> {
        self.log.map_or(Ok(()), |sum| disk::check_start(&root.join(LOG), sum.len, sum))
    }

    /// The size of the checkpoint's files in bytes, without the earlier files that it refers to.
    pub fn stored(&self) -> u64 {
        self.pieces().fold(0, |sum, piece| sum.saturating_add(piece.2.len))
    }
}

/// Formats seconds since 1970 as `2026-01-31 23:59:59`.
pub fn utc(seconds: u64) -> String {
    // SAFETY: all-zero is a valid `tm`, and `gmtime_r` writes only to it.
    let at = unsafe {
        let mut at: libc::tm = std::mem::zeroed();
        libc::gmtime_r(&(seconds.min(1 << 40) as _), &mut at);
        at
    };
    let date = format!("{}-{:02}-{:02}", at.tm_year + 1900, at.tm_mon + 1, at.tm_mday);
    format!("{date} {:02}:{:02}:{:02}", at.tm_hour, at.tm_min, at.tm_sec)
}

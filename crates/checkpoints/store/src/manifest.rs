//! What a checkpoint consists of. The field names here are the stored format.

use crate::{Error, Result, Sum, disk};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use twox_hash::XxHash3_64;

pub const VERSION: u32 = 2;
pub const MANIFEST: &str = "manifest";
/// The file beside the checkpoints whose start belongs to them.
pub const LOG: &str = "warpguard-calls.log";
const FOLDER: &str = "checkpoint-";
/// Room for more than a million ranks.
const MAX_SIZE: u64 = 256 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Local = 1,
    Partner,
    Parity,
    Global,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    /// Counts the checkpoints of one execution from 1.
    pub number: u64,
    /// The program's own name for it.
    pub id: i64,
    pub level: Level,
    /// In seconds since 1970.
    pub time: u64,
    /// The earlier checkpoints in whose files its unchanged pages lie.
    pub bases: Vec<u64>,
    pub ranks: Vec<Rank>,
    /// The ranks whose files form one code.
    pub groups: Vec<Vec<usize>>,
    pub log: Option<Sum>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub data: Sum,
    /// The rank that holds a copy.
    pub partner: Option<usize>,
    pub parity: Option<Sum>,
}

/// One file, by the rank that it is named for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Piece {
    Data(usize),
    Copy(usize),
    Parity(usize),
}

impl Piece {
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

pub fn number_of(folder: &str) -> Option<u64> {
    folder.strip_prefix(FOLDER)?.parse().ok().filter(|own| *own < 1 << 62)
}

/// Whether a file in a checkpoint's folder is one that the store makes.
pub fn is_ours(name: &str) -> bool {
    name.starts_with("rank-") || name.starts_with(MANIFEST)
}

pub enum Stored {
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

    /// Fails for one of a later release, which must not pass for a damaged one.
    pub(crate) fn read(folder: &Path) -> Result<Stored> {
        let path = folder.join(MANIFEST);
        let bytes = match warpguard_input::read(&path, MAX_SIZE) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Stored::None),
            Err(error) => return Ok(Stored::Damaged(Error::io(&path)(error))),
        };
        let parts = bytes.split_at_checked(first_line(&[]).len());
        let json = parts.filter(|(line, json)| *line == first_line(json).as_bytes());
        let json: serde_json::Value =
            json.and_then(|own| serde_json::from_slice(own.1).ok()).unwrap_or_default();
        if let Some(version) = json["version"].as_u64().filter(|own| *own > VERSION.into()) {
            let path = path.display();
            return Err(Error(format!(
                "{path} has version {version}, and this release reads up to {VERSION}; use a newer warpguard"
            )));
        }
        let manifest = serde_json::from_value(json).ok().filter(Manifest::is_sound);
        Ok(manifest.map_or(Stored::Damaged(Error::damaged(&path)), Stored::Whole))
    }

    fn is_sound(&self) -> bool {
        let coded = |rank: &usize| self.ranks.get(*rank).is_some_and(|own| own.parity.is_some());
        self.ranks.iter().flat_map(|own| own.partner).all(|own| own < self.ranks.len())
            && self.groups.iter().all(|group| group.len() > 1 && group.iter().all(coded))
    }

    /// Each file, with the rank on whose node it belongs.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (Piece, usize, Sum)> {
        self.ranks.iter().enumerate().flat_map(|(rank, own)| {
            let copy = own.partner.map(|partner| (Piece::Copy(rank), partner, own.data));
            let parity = own.parity.map(|sum| (Piece::Parity(rank), rank, sum));
            [(Piece::Data(rank), rank, own.data)].into_iter().chain(copy).chain(parity)
        })
    }

    /// The ranks whose data can't be had without the pieces that are `missing`.
    pub(crate) fn lost(&self, missing: impl Fn(Piece) -> bool) -> Vec<usize> {
        let mut lost: Vec<bool> = (self.ranks.iter().enumerate())
            .map(|(rank, own)| {
                missing(Piece::Data(rank)) && (own.partner.is_none() || missing(Piece::Copy(rank)))
            })
            .collect();
        for group in &self.groups {
            let shards = group.iter().flat_map(|rank| [Piece::Data(*rank), Piece::Parity(*rank)]);
            if shards.filter(|own| missing(*own)).count() <= group.len() {
                group.iter().for_each(|rank| lost[*rank] = false);
            }
        }
        (0..lost.len()).filter(|rank| lost[*rank]).collect()
    }

    /// `root` holds the folders of the checkpoints.
    pub fn check_log(&self, root: &Path) -> Result<()> {
        self.log.map_or(Ok(()), |own| disk::check_start(&root.join(LOG), own.len, own))
    }

    /// The bytes of its own files.
    pub fn stored(&self) -> u64 {
        self.pieces().fold(0, |sum, piece| sum.saturating_add(piece.2.len))
    }
}

/// As `2026-01-31 23:59:59`.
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

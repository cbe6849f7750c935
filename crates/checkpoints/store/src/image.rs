//! An image is one rank's file: its pages, a table that says where each page lies, and an index of
//! its variables.
//!
//! A differential image holds only the pages whose hashes have changed. Its table is complete, and
//! points into earlier files for the other pages. So reading it takes one pass, however long the
//! chain of earlier files is.

use crate::disk::{NewFile, Unsynced};
use crate::manifest::{self, Piece, VERSION};
use crate::{Checksum, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use twox_hash::XxHash3_64;

const MAGIC: &[u8; 8] = b"WGCKP\0\r\n";
/// Variables are read and written in parts of this size, so memory use doesn't grow with them.
pub const CHUNK: usize = 2 << 20;
/// The page size is chosen so that a table has no more than about this many entries.
const MAX_PAGES: u64 = 1 << 20;
/// The most bytes of table and index, so that a damaged length can't exhaust memory.
const MAX_INDEX: u64 = 1 << 30;
const OFFSET_BITS: u32 = 48;
/// The most earlier files that an image refers to.
const MAX_CHAIN: usize = 32;

/// A range of bytes in an image. The field names are the stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variable {
    pub id: i64,
    pub name: Option<String>,
    pub len: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Index {
    page: usize,
    variables: Vec<Variable>,
    /// The numbers of the checkpoints whose files hold the image's pages. The first is the image's
    /// own checkpoint.
    files: Vec<u64>,
    state: Value,
}

/// An entry of the table. `file` is an index into [`Index::files`].
#[derive(Clone, Copy)]
struct Page {
    hash: u64,
    file: u16,
    offset: u64,
}

/// One rank's part of a checkpoint, open for reading.
pub struct Image {
    root: PathBuf,
    rank: usize,
    index: Index,
    table: Vec<Page>,
    /// By each variable's ID: its place in the index, and its first page in the table.
    starts: HashMap<i64, (usize, usize)>,
}

fn page_size(total: u64) -> usize {
    (total / MAX_PAGES).next_power_of_two().clamp(4096, CHUNK as u64) as usize
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

impl Image {
    /// `root` holds the folders of the checkpoints.
    pub(crate) fn open(root: &Path, number: u64, rank: usize) -> Result<Image> {
        let path = Piece::Data(rank).within(&manifest::folder(root, number));
        let file = File::open(&path).map_err(Error::io(&path))?;
        let read = || {
            let (end, mut trailer) = (file.metadata().ok()?.len().checked_sub(24)?, [0; 24]);
            file.read_exact_at(&mut trailer, end).ok()?;
            let [table, json, hash] = words(&trailer).collect::<Vec<_>>().try_into().ok()?;
            let start =
                end.checked_sub(table.checked_add(json).filter(|len| *len <= MAX_INDEX)?)?;
            let mut bytes = vec![0; (end - start) as usize];
            file.read_exact_at(&mut bytes, start)
                .ok()
                .filter(|()| XxHash3_64::oneshot(&bytes) == hash)?;
            let (table, json) = bytes.split_at(table as usize);
            let page = |entry: &[u8; 16]| {
                let entry = u128::from_le_bytes(*entry);
                let offset = (entry >> 64) as u64 % (1 << OFFSET_BITS);
                Page { hash: entry as u64, file: (entry >> (64 + OFFSET_BITS)) as u16, offset }
            };
            let table: Vec<Page> = table.as_chunks().0.iter().map(page).collect();
            let index: Index = serde_json::from_slice(json).ok()?;
            let fits = index.page > 0 && CHUNK.is_multiple_of(index.page);
            let known = table.iter().all(|page| usize::from(page.file) < index.files.len());
            let (mut starts, mut pages) = (HashMap::new(), 0usize);
            for (at, variable) in index.variables.iter().enumerate().filter(|_| fits) {
                starts.insert(variable.id, (at, pages));
                pages = pages.checked_add((variable.len as usize).div_ceil(index.page))?;
            }
            (fits && known && pages == table.len()).then(|| Image {
                root: root.to_owned(),
                rank,
                index,
                table,
                starts,
            })
        };
        read().ok_or_else(|| Error::damaged(&path))
    }

    pub fn variables(&self) -> &[Variable] {
        &self.index.variables
    }

    pub fn variable(&self, id: i64) -> Option<&Variable> {
        self.starts.get(&id).map(|&(position, _)| &self.index.variables[position])
    }

    /// What the writer gave to [`Store::commit`](crate::Store::commit).
    pub fn state(&self) -> &Value {
        &self.index.state
    }

    fn path(&self, file: usize) -> PathBuf {
        Piece::Data(self.rank).within(&manifest::folder(&self.root, self.index.files[file]))
    }

    fn pages(&self, id: i64) -> &[Page] {
        let pages = |&(at, start): &(usize, usize)| {
            &self.table[start..]
                [..(self.index.variables[at].len as usize).div_ceil(self.index.page)]
        };
        self.starts.get(&id).map(pages).unwrap_or_default()
    }

    /// Calls `take` with the offset and the bytes of each part of a variable, after checking that
    /// part's hashes.
    pub fn read<E: From<Error>>(
        &self,
        id: i64,
        mut take: impl FnMut(u64, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (len, page) =
            (self.variable(id).map_or(0, |variable| variable.len as usize), self.index.page);
        let (mut buffer, mut files) = (vec![0; len.min(CHUNK)], HashMap::new());
        for (pages, start) in self.pages(id).chunks(CHUNK / page).zip((0..).step_by(CHUNK)) {
            let part = &mut buffer[..CHUNK.min(len - start)];
            let mut rest = &mut *part;
            for run in pages.chunk_by(|a, b| a.file == b.file && a.offset + page as u64 == b.offset)
            {
                let path = self.path(run[0].file.into());
                let file = files
                    .entry(run[0].file)
                    .or_insert_with(|| File::open(&path).map_err(Error::io(&path)));
                let bytes;
                (bytes, rest) = rest.split_at_mut(rest.len().min(run.len() * page));
                let read = file.as_ref().map_err(Error::clone)?.read_exact_at(bytes, run[0].offset);
                if read.is_err()
                    || bytes
                        .chunks(page)
                        .zip(run)
                        .any(|(data, at)| XxHash3_64::oneshot(data) != at.hash)
                {
                    return Err(Error::damaged(&path).into());
                }
            }
            take(start as u64, part)?;
        }
        Ok(())
    }

    /// Checks the pages of an image that refers to earlier files. The manifest's checksum covers
    /// only the image's own file.
    pub(crate) fn check_bases(&self) -> Result<()> {
        if self.index.files.len() > 1 { self.check_pages() } else { Ok(()) }
    }

    fn check_pages(&self) -> Result<()> {
        self.variables().iter().try_for_each(|variable| self.read(variable.id, |_, _| Ok(())))
    }

    /// Whether a new image of `total` bytes may refer to this one. A chain of files ends when it
    /// takes twice the room of a full image, or has a page that is lost or damaged.
    fn serves_as_base(&self, total: u64) -> bool {
        let mut ends = vec![0; self.index.files.len()];
        self.table.iter().for_each(|page| {
            ends[usize::from(page.file)] = page.offset.max(ends[usize::from(page.file)])
        });
        let len = |(file, end): (usize, u64)| {
            Some(self.path(file).metadata().ok()?.len()).filter(|len| *len > end)
        };
        let taken: Option<u64> = ends.into_iter().enumerate().map(len).sum();
        self.index.page == page_size(total)
            && self.index.files.len() <= MAX_CHAIN
            && taken.is_some_and(|taken| taken <= 2 * total)
            && self.check_pages().is_ok()
    }
}

/// Writes an image. With a `base`, pages that are unchanged from it are only referred to.
pub struct ImageWriter {
    file: NewFile,
    index: Index,
    table: Vec<u8>,
    base: Option<Image>,
    buffer: Vec<u8>,
}

impl ImageWriter {
    /// `total` is roughly the size of all variables, from which the page size is chosen.
    pub fn create(
        root: &Path,
        number: u64,
        rank: usize,
        total: u64,
        base: Option<Image>,
    ) -> ImageWriter {
        let mut file =
            NewFile::create(&Piece::Data(rank).within(&manifest::folder(root, number)), rank);
        file.write(&[&MAGIC[..], &VERSION.to_le_bytes()].concat());
        let index = Index {
            page: page_size(total),
            variables: Vec::new(),
            files: vec![number],
            state: Value::Null,
        };
        let base = base.filter(|base| base.serves_as_base(total));
        ImageWriter { file, index, table: Vec::new(), base, buffer: Vec::new() }
    }

    pub fn fail(&mut self, error: Error) {
        self.file.fail(error);
    }

    pub fn has(&self, id: i64) -> bool {
        self.index.variables.iter().any(|variable| variable.id == id)
    }

    /// Appends a variable. `fetch` is called to fill each part of it, given the part's offset.
    pub fn add<E>(
        &mut self,
        variable: Variable,
        mut fetch: impl FnMut(u64, &mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let ImageWriter { file, index, table, base, buffer } = self;
        let (len, page) = (variable.len as usize, index.page);
        let mut earlier = base.iter().flat_map(|base| {
            base.pages(variable.id)
                .iter()
                .map(|entry| (entry, base.index.files[usize::from(entry.file)]))
        });
        for start in (0..len).step_by(CHUNK) {
            buffer.resize(CHUNK.min(len - start), 0);
            fetch(start as u64, buffer)?;
            let mut unwritten = 0..0;
            for bytes in buffer.chunks(page) {
                let hash = XxHash3_64::oneshot(bytes);
                let (number, offset) = match earlier.next().filter(|(entry, _)| entry.hash == hash)
                {
                    Some((same, number)) => {
                        if !unwritten.is_empty() {
                            file.write(&buffer[unwritten.clone()]);
                        }
                        unwritten.start = unwritten.end + bytes.len();
                        (number, same.offset)
                    }
                    None => (index.files[0], file.position() + unwritten.len() as u64),
                };
                unwritten.end += bytes.len();
                let at = index.files.iter().position(|file| *file == number).unwrap_or_else(|| {
                    index.files.push(number);
                    index.files.len() - 1
                });
                table.extend(
                    [hash, (at as u64) << OFFSET_BITS | offset]
                        .map(u64::to_le_bytes)
                        .as_flattened(),
                );
            }
            file.write(&buffer[unwritten]);
        }
        index.variables.push(variable);
        Ok(())
    }

    /// Returns the file's checksum, the earlier checkpoints that it refers to, and the file for the
    /// caller to sync.
    pub fn finish(mut self, state: Value) -> Result<((Checksum, Vec<u64>), Unsynced)> {
        self.index.state = state;
        let json = serde_json::to_vec(&self.index).expect("it has only plain fields");
        let lens = [self.table.len(), json.len()].map(|len| len as u64);
        self.table.extend(json);
        if self.table.len() as u64 > MAX_INDEX {
            return Err(Error("the checkpoint's index is over 1 GiB; join small variables".into()));
        }
        let trailer = [lens[0], lens[1], XxHash3_64::oneshot(&self.table)];
        self.table.extend(trailer.map(u64::to_le_bytes).as_flattened());
        self.file.write(&self.table);
        let (sum, file) = self.file.finish_unsynced()?;
        Ok(((sum, self.index.files.split_off(1)), file))
    }
}

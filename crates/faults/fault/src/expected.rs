//! Keeps what the host reads in the baseline, and compares a trial's reads with it.
//!
//! The data can be larger than the host's memory, so it is kept in a file, the [`Reference`].
//!
//! A read is only bytes, but a tolerance applies to numbers. Their types come from the *type map*:
//! device memory with a one-byte *tag* for each two bytes of the arena, in which the baseline's
//! kernels note the type that they last stored there. Data that no kernel has stored has the tag 0.

use crate::{Contents, Delta, Difference, Tolerance};
use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use warpguard_device::layout::{PAGE, type_byte};
use warpguard_device::{Device, ElementType, Error, Result, pages};

/// Data moves between the device and the file in pieces of at most this size.
const PIECE: u64 = 4 << 20;
/// Up to this size, fetching the data is as quick as fetching its hashes.
const SMALL_READ: u64 = 32 << 10;
/// The size of the largest element.
const WIDEST_ELEMENT: u64 = 8;
/// About the most pages of one read that are searched for NaNs and infinities.
const SEARCHED_PAGES: u64 = 256;

/// One read of the host, and where the [`Reference`] keeps its fault-free data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expected {
    pub address: u64,
    pub len: u64,
    /// The element type, if all of the data has the same.
    pub dtype: Option<ElementType>,
    /// The offset in the file of this read's tags. They are kept only if they are not all equal.
    #[serde(rename = "tags")]
    tags_offset: Option<u64>,
    /// Kernels may only have copied the data, so that `dtype` is uncertain.
    copied: bool,
    /// A kernel stored some of it with a type that isn't clear.
    pub unclear: bool,
    /// The elements in each row of scores; 0 if it has no such rows.
    pub classes: u64,
    /// The offset in the file of this read's bytes. The hash of each page follows them.
    offset: u64,
}

impl Expected {
    /// The type and the number of the scores in each row, if the read is judged by its classes.
    pub fn scores(&self, tolerance: &Tolerance) -> Option<(ElementType, usize)> {
        let ty = tolerance.top_k.and(tolerance.dtype.or(self.dtype)).filter(|ty| ty.is_float())?;
        let classes = self.classes;
        let is_whole = classes > 0 && self.len.is_multiple_of(classes * ty.size() as u64);
        is_whole.then_some((ty, classes as usize))
    }

    /// Widens a part of the read to whole rows of scores. `None` if it isn't judged by those.
    fn rows(&self, (start, end): (u64, u64), tolerance: &Tolerance) -> Option<(u64, u64)> {
        let row = self.scores(tolerance).map(|(ty, classes)| (ty.size() * classes) as u64)?;
        Some((start / row * row, end.next_multiple_of(row)))
    }

    /// Splits a part of the read into pieces that can each be compared alone.
    fn pieces(&self, part: (u64, u64), tolerance: &Tolerance) -> Vec<(u64, usize)> {
        match self.rows(part, tolerance) {
            Some((start, end)) => vec![(start, (end - start) as usize)],
            None => pieces(part.0, part.1).collect(),
        }
    }
}

/// The file with the fault-free data of every read, against which trials are compared.
pub struct Reference {
    file: File,
    len: u64,
    /// The offset of the data that is already in the file, by its length and hash. Equal reads
    /// share one copy.
    known: HashMap<(u64, u64), u64>,
    /// The file as a memory map, for the many small reads of block replay.
    mapped: OnceLock<Option<Mmap>>,
}

fn failed(error: std::io::Error) -> Error {
    Error::Failed(format!(
        "the file of fault-free results failed: {error}; is the temporary folder full?"
    ))
}

/// Splits a range into pieces of at most [`PIECE`] bytes, and gives the start and size of each.
fn pieces(start: u64, end: u64) -> impl Iterator<Item = (u64, usize)> {
    (start..end).step_by(PIECE as usize).map(move |at| (at, (end - at).min(PIECE) as usize))
}

/// The number of tags that describe a range. `len` must not be 0.
fn tag_count(address: u64, len: u64) -> usize {
    (type_byte(address + len - 1) - type_byte(address) + 1) as usize
}

impl Reference {
    pub fn create(path: &Path) -> Result<Reference> {
        File::create_new(path).map(Reference::of).map_err(failed)
    }

    /// Opens an existing file, to compare with it only.
    pub fn open(path: &Path) -> Result<Reference> {
        File::open(path).map(Reference::of).map_err(failed)
    }

    fn of(file: File) -> Reference {
        Reference { file, len: 0, known: HashMap::new(), mapped: OnceLock::new() }
    }

    /// Keeps what the device now holds at `address`. Without a `dtype`, the type map gives the types.
    ///
    /// `has_halves` says that the program computes 16-bit floats. Kernels often copy those as
    /// `float4`, so the type of wider floats that were only copied is then unclear.
    pub fn keep(
        &mut self,
        device: &dyn Device,
        address: u64,
        len: u64,
        dtype: Option<ElementType>,
        has_halves: bool,
    ) -> Result<Expected> {
        let hashes = device.hash_pages(address, len)?;
        let offset = *self.known.entry((len, pages::combine(&hashes))).or_insert(self.len);
        if offset == self.len {
            for (at, size) in pieces(0, len) {
                let mut data = vec![0; size];
                device.read(address + at, &mut data)?;
                self.file.write_all_at(&data, offset + at).map_err(failed)?;
            }
            let hashes: Vec<u8> = hashes.iter().flat_map(|hash| hash.to_le_bytes()).collect();
            self.file.write_all_at(&hashes, offset + len).map_err(failed)?;
            self.len += len + hashes.len() as u64;
        }
        let mut expected = Expected {
            address,
            len,
            dtype,
            tags_offset: None,
            copied: false,
            unclear: false,
            classes: 0,
            offset,
        };
        if dtype.is_none() && len > 0 {
            let mut tags = vec![0; tag_count(address, len)];
            device.read(type_byte(address), &mut tags)?;
            let is_wide_copy = |tag: u8| {
                tag & ElementType::COPIED != 0
                    && ElementType::from_tag(tag).is_some_and(|ty| ty.size() > 2)
            };
            for tag in tags.iter_mut().filter(|tag| has_halves && is_wide_copy(**tag)) {
                *tag = ElementType::UNCLEAR;
            }
            expected.unclear = tags.contains(&ElementType::UNCLEAR);
            if tags.iter().all(|tag| *tag == tags[0]) {
                expected.dtype = ElementType::from_tag(tags[0])
                    .filter(|ty| address.is_multiple_of(ty.size() as u64));
                expected.copied = tags[0] & ElementType::COPIED != 0;
            } else {
                self.file.write_all_at(&tags, self.len).map_err(failed)?;
                expected.tags_offset = Some(self.len);
                self.len += tags.len() as u64;
            }
        }
        Ok(expected)
    }

    /// Counts the bytes of a read that kernels have stored, and those of them that are NaNs or
    /// infinities, and adds the counts to `total`. A gate refuses a baseline whose results are
    /// mostly such values, since they would hide faults.
    ///
    /// The counts of a large read are estimated from pages that are spread over it.
    pub fn add_contents(
        total: &mut Contents,
        device: &dyn Device,
        (address, len, dtype): (u64, u64, Option<ElementType>),
        tolerance: &Tolerance,
    ) -> Result<()> {
        // Every `step`-th page is searched. An odd step doesn't stay in the same columns of a
        // matrix.
        let step = len.div_ceil(SEARCHED_PAGES * PAGE) | 1;
        let piece = if step == 1 { len.max(1) } else { PAGE };
        for at in (address..address + len).step_by((step * piece) as usize) {
            let size = piece.min(address + len - at);
            let (mut data, mut tags) = (vec![0; size as usize], vec![0; tag_count(at, size)]);
            device.read(at, &mut data)?;
            device.read(type_byte(at), &mut tags)?;
            let Contents { stored, nan, infinite } = tolerance.contents(&data, at, &tags, dtype);
            total.stored += step * stored;
            total.nan += step * nan;
            total.infinite += step * infinite;
        }
        Ok(())
    }

    /// Compares `found` with the expected bytes from `at` on. It must not start or end within an
    /// element, or within a row of scores.
    pub fn compare_piece(
        &self,
        found: &[u8],
        at: u64,
        expected: &Expected,
        tolerance: &Tolerance,
    ) -> Result<Difference> {
        self.compare_typed(
            found,
            &self.bytes(expected.offset + at, found.len())?,
            at,
            expected,
            tolerance,
        )
    }

    /// Compares `found` with `right`, which both start `at` bytes into the read, by their element
    /// types.
    fn compare_typed(
        &self,
        found: &[u8],
        right: &[u8],
        at: u64,
        expected: &Expected,
        tolerance: &Tolerance,
    ) -> Result<Difference> {
        if let Some((scores, k)) = expected.scores(tolerance).zip(tolerance.top_k) {
            return Ok(Tolerance::compare_classes(found, right, scores, k as usize));
        }
        let Some(tags_offset) = expected.tags_offset.filter(|_| found != right) else {
            return Ok(tolerance.compare_stored(found, right, expected.dtype, expected.copied));
        };
        let address = expected.address + at;
        let tags = self.bytes(tags_offset + at / 2, tag_count(address, found.len() as u64))?;
        Ok(tolerance.compare_tagged(found, right, address, &tags))
    }

    /// Compares memory that differs from the expected data by `delta`, the corrupted bytes that
    /// block replay keeps for a trial. Returns `None` if it can't tell, because the data has
    /// several types and an element may cross the end of a corrupted range.
    pub fn compare_delta(
        &self,
        delta: &Delta,
        expected: &Expected,
        tolerance: &Tolerance,
    ) -> Result<Option<Difference>> {
        let (&Expected { address, len, .. }, mut total) = (expected, Difference::default());
        if expected.scores(tolerance).is_some() {
            let hull = delta.runs(&(address..address + len)).reduce(|all, run| all.start..run.end);
            let part =
                hull.map(|run| (run.start.saturating_sub(address), len.min(run.end - address)));
            let (start, end) =
                part.and_then(|part| expected.rows(part, tolerance)).unwrap_or_default();
            let mut found = self.data(expected, start, (end - start) as usize)?.into_owned();
            delta.apply(address + start, &mut found);
            return self.compare_piece(&found, start, expected, tolerance).map(Some);
        }
        for run in delta.runs(&(address..address + len)) {
            if expected.tags_offset.is_some() && !address.is_multiple_of(WIDEST_ELEMENT) {
                return Ok(None);
            }
            // Widen the corrupted range to whole elements.
            let start = run.start.saturating_sub(address) / WIDEST_ELEMENT * WIDEST_ELEMENT;
            let end = (run.end - address).next_multiple_of(WIDEST_ELEMENT).min(len);
            let right = self.bytes(expected.offset + start, (end - start) as usize)?;
            let mut found = right.to_vec();
            delta.apply(address + start, &mut found);
            total.add(&self.compare_typed(&found, &right, start, expected, tolerance)?);
        }
        Ok(Some(total))
    }

    /// The tags by which a read is compared: one for each two bytes, or one for all.
    pub(crate) fn tags(&self, expected: &Expected, tolerance: &Tolerance) -> Result<Cow<'_, [u8]>> {
        let copied = if expected.copied { ElementType::COPIED } else { 0 };
        let known = expected.dtype.map_or(0, |ty| ty.tag() | copied);
        match expected.tags_offset.filter(|_| tolerance.dtype.is_none()) {
            Some(offset) => self.bytes(offset, tag_count(expected.address, expected.len)),
            None => Ok(vec![tolerance.dtype.map_or(known, ElementType::tag)].into()),
        }
    }

    /// A part of a read's fault-free data.
    pub fn data(&self, expected: &Expected, at: u64, size: usize) -> Result<Cow<'_, [u8]>> {
        self.bytes(expected.offset + at, size)
    }

    /// Reads from the file, through the memory map if the read is small.
    fn bytes(&self, offset: u64, size: usize) -> Result<Cow<'_, [u8]>> {
        // SAFETY: the file is in a private folder, and what is in it never changes.
        let map = || unsafe { Mmap::map(&self.file) }.ok();
        let mapped = (size as u64 <= PAGE).then(|| self.mapped.get_or_init(map).as_ref()).flatten();
        if let Some(data) = mapped.and_then(|all| all.get(offset as usize..offset as usize + size))
        {
            return Ok(data.into());
        }
        let mut data = vec![0; size];
        self.file.read_exact_at(&mut data, offset).map_err(failed)?;
        Ok(data.into())
    }

    /// Compares `data`, which has the expected length.
    pub fn compare(
        &self,
        data: &[u8],
        expected: &Expected,
        tolerance: &Tolerance,
    ) -> Result<Difference> {
        let mut total = Difference::default();
        for (at, size) in expected.pieces((0, expected.len), tolerance) {
            total.add(&self.compare_piece(
                &data[at as usize..][..size],
                at,
                expected,
                tolerance,
            )?);
        }
        Ok(total)
    }

    /// As [`compare`](Self::compare), but leaves out the bytes whose address `is_excused`.
    pub fn compare_except(
        &self,
        data: &[u8],
        expected: &Expected,
        tolerance: &Tolerance,
        is_excused: impl Fn(u64) -> bool,
    ) -> Result<Difference> {
        let mut total = Difference::default();
        for (at, size) in expected.pieces((0, expected.len), tolerance) {
            let right = self.bytes(expected.offset + at, size)?;
            let mut found = data[at as usize..][..size].to_vec();
            for ((found, right), address) in
                found.iter_mut().zip(&*right).zip(expected.address + at..)
            {
                if found != right && is_excused(address) {
                    *found = *right;
                }
            }
            total.add(&self.compare_typed(&found, &right, at, expected, tolerance)?);
        }
        Ok(total)
    }

    /// Compares what the device holds. Only pages whose hash differs are fetched.
    pub fn compare_device(
        &self,
        device: &dyn Device,
        expected: &Expected,
        tolerance: &Tolerance,
    ) -> Result<Difference> {
        let mut total = Difference::default();
        let mut suspects = self.suspect_ranges(device, expected)?;
        if expected.scores(tolerance).is_some() {
            suspects =
                suspects.into_iter().reduce(|all, next| (all.0, next.1)).into_iter().collect();
        }
        for part in suspects {
            for (at, size) in expected.pieces(part, tolerance) {
                let mut found = vec![0; size];
                device.read(expected.address + at, &mut found)?;
                total.add(&self.compare_piece(&found, at, expected, tolerance)?);
            }
        }
        Ok(total)
    }

    /// The parts of a read that may differ on the device, as offsets from its start.
    fn suspect_ranges(&self, device: &dyn Device, expected: &Expected) -> Result<Vec<(u64, u64)>> {
        if expected.len <= SMALL_READ {
            return Ok(vec![(0, expected.len)]);
        }
        let found = device.hash_pages(expected.address, expected.len)?;
        let right = self.bytes(expected.offset + expected.len, 8 * found.len())?;
        let mut ranges: Vec<(u64, u64)> = Vec::new();
        for ((found, right), start) in
            found.iter().zip(right.as_chunks().0).zip((0..).step_by(PAGE as usize))
        {
            let end = expected.len.min(start + PAGE);
            match ranges.last_mut() {
                _ if *found == u64::from_le_bytes(*right) => {}
                // Fetching a small gap too is quicker than another transfer.
                Some(last) if start - last.1 <= SMALL_READ => last.1 = end,
                _ => ranges.push((start, end)),
            }
        }
        Ok(ranges)
    }
}

//! Finds what the latest launch has written. The machine's snapshot must be from just before it.

use super::buffers::Buffers;
use std::ops::Range;
use warpguard_device::layout::{PAGE, SNAPSHOT_OFFSET, dirty_byte, type_byte};
use warpguard_device::{Device, ElementType, Result};

/// Memory that a launch has written, within one buffer.
#[derive(Clone)]
pub struct Written {
    pub range: Range<u64>,
    pub buffer: usize,
    /// The type of the stores, if it is clear.
    pub dtype: Option<ElementType>,
    /// The kernel may only have copied the data, which may then be of any type.
    pub is_copy: bool,
}

/// The runs of pages from `start` on for which `marks` is true.
fn runs(start: u64, marks: impl Iterator<Item = bool>) -> Vec<Range<u64>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for (page, _) in (start..).step_by(PAGE as usize).zip(marks).filter(|(_, is_marked)| *is_marked)
    {
        match runs.last_mut() {
            Some(last) if last.end == page => last.end += PAGE,
            _ => runs.push(page..page + PAGE),
        }
    }
    runs
}

/// The stores of a kernel in the sandbox, as it has noted them in the type map. That is erased again.
pub fn by_stores(
    device: &dyn Device,
    extent: &Range<u64>,
    buffers: &Buffers,
) -> Result<Vec<Written>> {
    let mut marks = vec![0; (dirty_byte(extent.end) - dirty_byte(extent.start)) as usize];
    device.read(dirty_byte(extent.start), &mut marks)?;
    let mut written = Vec::new();
    for Range { mut start, end } in runs(extent.start, marks.iter().map(|mark| *mark != 0)) {
        let mut tags = vec![0; (end - start) as usize / 2];
        device.read(type_byte(start), &mut tags)?;
        device.fill(type_byte(start), tags.len() as u64, 0)?;
        for run in tags.chunk_by(u8::eq) {
            let (range, tag) = (start..start + 2 * run.len() as u64, run[0]);
            start = range.end;
            let (dtype, is_copy) = (ElementType::from_tag(tag), tag & ElementType::COPIED != 0);
            let parts = if tag == 0 { Vec::new() } else { buffers.split(range) };
            written.extend(parts.into_iter().map(|(range, buffer)| Written {
                range,
                buffer,
                dtype,
                is_copy,
            }));
        }
    }
    Ok(written)
}

/// The runs of pages that differ from the snapshot.
pub fn changed_pages(device: &dyn Device, extent: &Range<u64>) -> Result<Vec<Range<u64>>> {
    let hashes = |offset| device.hash_pages(extent.start + offset, extent.end - extent.start);
    let (now, before) = (hashes(0)?, hashes(SNAPSHOT_OFFSET)?);
    Ok(runs(extent.start, now.iter().zip(&before).map(|(now, before)| now != before)))
}

/// What a black box has written, as far as that shows: in each buffer and each run of changed `pages`,
/// all from the first byte that has changed to the last.
pub fn by_changes(
    device: &dyn Device,
    pages: &[Range<u64>],
    buffers: &Buffers,
) -> Result<Vec<Written>> {
    // Every page has a change, so one lies within this many bytes of each end of a longer part.
    const REACH: u64 = 2 * PAGE;
    let changes = |range: Range<u64>| -> Result<Option<Range<u64>>> {
        let (mut now, mut before) =
            [0; 2].map(|_| vec![0; (range.end - range.start) as usize]).into();
        device.read(range.start, &mut now)?;
        device.read(range.start + SNAPSHOT_OFFSET, &mut before)?;
        let differs = |at: &usize| now[*at] != before[*at];
        let ends = (0..now.len()).find(differs).zip((0..now.len()).rfind(differs));
        Ok(ends.map(|(first, last)| range.start + first as u64..range.start + last as u64 + 1))
    };
    let mut written = Vec::new();
    for (Range { start, end }, buffer) in pages.iter().flat_map(|run| buffers.split(run.clone())) {
        let head = changes(start..end.min(start + REACH))?;
        let tail = if end - start > REACH { changes(end - REACH..end)? } else { head.clone() };
        let range = head.zip(tail).map(|(head, tail)| head.start..tail.end);
        written.extend(range.map(|range| Written { range, buffer, dtype: None, is_copy: false }));
    }
    Ok(written)
}

//! Keeps the log and all copies of shared host memory in step.
//!
//! No call tells when the host reads or writes such memory. So each buffer that kernels can reach
//! has a shadow, which holds what the log says it holds. What differs from the shadow was written by
//! the host, and after a synchronisation the host is taken to have read everything.

use crate::journal::Journal;
use crate::view::View;
use crate::{Kind, Result, Stop};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use warpguard_device::Device;
use warpguard_device::layout::PAGE;
use warpguard_recording::Op;

/// Memory is compared in pieces of this size, and byte by byte only in those that differ.
const BLOCK: usize = 256;

/// The shadows of all host buffers that kernels can reach.
#[derive(Default)]
pub struct Shadows {
    /// By the buffer's address in the arena.
    buffers: BTreeMap<u64, Shadow>,
    /// The addresses of the pinned and registered buffers, which the host may poll for a kernel's
    /// results.
    pollable: BTreeSet<u64>,
    /// The number of launches so far. After each one, every buffer needs a new read in the log,
    /// since the launch may have written it.
    launches: u64,
}

struct Shadow {
    /// Where the program has the buffer: outside the arena if it is registered.
    host: u64,
    bytes: Vec<u8>,
    /// The value of [`Shadows::launches`] when the host last read the buffer; `None` if a copy or a
    /// fill came since.
    read_at: Option<u64>,
}

/// Which of a buffer's copies the device has written. For most buffers they are all the same memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Written {
    /// The program's own memory, which its own build of a kernel writes.
    Host,
    Arena,
    /// The one that the supervisor sees.
    View,
}

/// # Safety
/// The memory must be readable for as long as the slice is used.
unsafe fn bytes<'a>(address: u64, len: usize) -> &'a [u8] {
    // SAFETY: the caller vouches for it.
    unsafe { std::slice::from_raw_parts(address as *const u8, len) }
}

/// The ranges in which `now` differs from `before`. Ranges with at most `gap` equal bytes between
/// them are joined. Given a changed byte's offset, `unit` returns the range that counts as changed
/// with it.
pub fn changes(
    now: &[u8],
    before: &[u8],
    gap: usize,
    unit: impl Fn(usize) -> Range<usize>,
) -> Vec<Range<usize>> {
    let len = now.len();
    let mut runs: Vec<Range<usize>> = Vec::new();
    let blocks = now.chunks(BLOCK).zip(before.chunks(BLOCK)).zip((0..).step_by(BLOCK));
    for ((now, before), start) in blocks.filter(|((now, before), _)| now != before) {
        for at in (0..now.len()).filter(|&at| now[at] != before[at]).map(|at| start + at) {
            let Range { start, end } = unit(at);
            match runs.last_mut() {
                Some(run) if start <= run.end + gap => run.end = end.min(len),
                _ => runs.push(start..end.min(len)),
            }
        }
    }
    runs
}

/// Writes to `host` the bytes in which `now` differs from `before`, and no others: threads of the
/// program may be writing those. The error is the offset of a byte that both have changed.
///
/// # Safety
/// The pages of these bytes at `host` must be writable wherever the two differ.
pub unsafe fn merge(host: u64, now: &[u8], before: &[u8]) -> std::result::Result<(), usize> {
    let mut at = 0;
    while at < now.len() {
        let skew = (host as usize + at) % 8;
        let part = at..now.len().min(at + 8 - skew);
        let [new, old] = [now, before].map(|source| {
            let mut word = [0; 8];
            match source[at..].first_chunk().filter(|_| skew == 0) {
                Some(whole) => word = *whole,
                None => word[skew..skew + part.len()].copy_from_slice(&source[part.clone()]),
            }
            word
        });
        if new != old {
            let mask =
                u64::from_ne_bytes(std::array::from_fn(|i| 0xff * u8::from(new[i] != old[i])));
            let [new, old] = [new, old].map(|word| u64::from_ne_bytes(word) & mask);
            // SAFETY: the word is aligned, so it lies in the page of the bytes that differ.
            let word = unsafe { AtomicU64::from_ptr((host as usize + at - skew) as *mut u64) };
            let update = |current| (current & mask == old).then_some(current & !mask | new);
            word.fetch_update(Relaxed, Relaxed, update).or(Err(at))?;
        }
        at = part.end;
    }
    Ok(())
}

impl Shadows {
    pub fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    /// Adds a shadow of zeros, which is what the log holds for a newly shared buffer.
    pub fn add(&mut self, address: u64, host: u64, len: u64, kind: Kind) {
        self.pollable.extend((kind != Kind::Managed).then_some(address));
        let shadow = Shadow { host, bytes: vec![0; len as usize], read_at: Some(self.launches) };
        self.buffers.insert(address, shadow);
    }

    /// Removes a buffer's shadow and returns its bytes, or `None` if kernels couldn't reach the
    /// buffer.
    pub fn remove(&mut self, address: u64) -> Option<Vec<u8>> {
        self.pollable.remove(&address);
        self.buffers.remove(&address).map(|shadow| shadow.bytes)
    }

    /// The start of the buffer that holds `address`.
    pub fn containing(&self, address: u64) -> Option<u64> {
        let (&start, shadow) = self.buffers.range(..=address).next_back()?;
        (address - start < shadow.bytes.len() as u64).then_some(start)
    }

    /// The first buffer from `address` on that the host has written.
    pub fn next_changed(&self, address: u64) -> Option<Range<u64>> {
        // SAFETY: each is a live allocation or registration.
        let is_changed =
            |shadow: &Shadow| unsafe { bytes(shadow.host, shadow.bytes.len()) } != shadow.bytes;
        let (&start, shadow) =
            self.buffers.range(address..).find(|(_, shadow)| is_changed(shadow))?;
        Some(start..start + shadow.bytes.len() as u64)
    }

    /// Logs what the host has written in a part of one buffer. Any other range is left alone. `scan`
    /// gets the address and the bytes of each write, with enough around it to hold whole pointers.
    pub fn log_writes(
        &mut self,
        journal: &mut Journal,
        range: Range<u64>,
        mut scan: impl FnMut(u64, &[u8]),
    ) -> Result<()> {
        let Some(start) = self.containing(range.start) else { return Ok(()) };
        let Some(shadow) = self.buffers.get_mut(&start) else { return Ok(()) };
        let offset = range.start - start;
        let before = &mut shadow.bytes[offset as usize..(range.end - start) as usize];
        // SAFETY: the range is in a live allocation or registration. Other threads may write it
        // meanwhile, so only the copy in the shadow is logged.
        let now = unsafe { bytes(shadow.host + offset, before.len()) };
        // Logging bytes that the host left alone would, in a replay, overwrite a fault that the
        // host has not seen yet. Once it has read them, fewer and longer writes do no harm.
        let gap = if shadow.read_at == Some(self.launches) { PAGE as usize } else { 3 };
        let size = if journal.with_supervisor(|supervisor, _| Ok(supervisor.takes_whole_words()))? {
            8
        } else {
            1
        };
        let unit = |at: usize| {
            let end = at + size - (range.start as usize + at) % size;
            end.saturating_sub(size)..end
        };
        for run in changes(now, before, gap, unit) {
            before[run.clone()].copy_from_slice(&now[run.clone()]);
            let (address, data) = (range.start + run.start as u64, &before[run.clone()]);
            journal.before()?;
            update_copies(&journal.view, address, data, shadow.host != start, Written::Host)?;
            journal.observe(&Op::Write { address, data })?;
            let around = run.start.saturating_sub(7)..(run.end + 7).min(before.len());
            scan(range.start + around.start as u64, &before[around]);
        }
        Ok(())
    }

    /// Updates the shadows after a launch that has written at most these ranges. None of them may
    /// span two buffers.
    pub fn launched(&mut self, view: &View, ranges: &[Range<u64>], copy: Written) -> Result<()> {
        self.launches += 1;
        ranges.iter().try_for_each(|range| self.apply_device_writes(view, range, copy))
    }

    /// Updates the shadow after a finished copy or fill. A range outside the buffers is ignored.
    pub fn stored(&mut self, view: &View, range: &Range<u64>) -> Result<()> {
        let start = self.containing(range.start);
        if let Some(shadow) = start.and_then(|start| self.buffers.get_mut(&start)) {
            shadow.read_at = None;
        }
        self.apply_device_writes(view, range, Written::View)
    }

    /// Updates the shadow and the buffer's other copies from the copy that the device has written.
    fn apply_device_writes(
        &mut self,
        view: &View,
        range: &Range<u64>,
        written: Written,
    ) -> Result<()> {
        let last = self.buffers.range_mut(..range.end).next_back();
        let Some((&start, shadow)) = last else { return Ok(()) };
        let (address, end) =
            (range.start.max(start), range.end.min(start + shadow.bytes.len() as u64));
        if address >= end {
            return Ok(());
        }
        let before = &mut shadow.bytes[(address - start) as usize..(end - start) as usize];
        let (host, mut private) = (shadow.host + (address - start), Vec::new());
        let now = match written {
            Written::View if view.is_private() => {
                private.resize(before.len(), 0);
                view.read(address, &mut private).map(|()| &private[..])?
            }
            // SAFETY: the range is in a live allocation or registration, and the device is done with it.
            _ => unsafe {
                bytes(if written == Written::Host { host } else { address }, before.len())
            },
        };
        if now == before {
            return Ok(());
        } else if now.as_ptr() as u64 != host {
            // SAFETY: the buffer is live, and kernels may write it.
            unsafe { merge(host, now, before) }.map_err(|at| both_wrote(host + at as u64))?;
        }
        before.copy_from_slice(now);
        update_copies(view, address, before, host != address, written)
    }

    /// Logs a read of each buffer that the device may have written since its last read.
    pub fn log_reads(&mut self, journal: &mut Journal) -> Result<()> {
        let mut all = self.buffers.iter_mut();
        all.try_for_each(|(&address, shadow)| shadow.log_read(journal, address, self.launches))
    }

    /// As [`log_reads`](Self::log_reads), but only for the buffers that the host may poll.
    pub fn log_polls(&mut self, journal: &mut Journal) -> Result<()> {
        for address in &self.pollable {
            if let Some(shadow) = self.buffers.get_mut(address) {
                shadow.log_read(journal, *address, self.launches)?;
            }
        }
        Ok(())
    }
}

impl Shadow {
    fn log_read(&mut self, journal: &mut Journal, address: u64, launches: u64) -> Result<()> {
        let is_read = self.read_at.replace(launches) == Some(launches);
        if is_read { Ok(()) } else { journal.log_read(address, &self.bytes) }
    }
}

/// Writes `data` to the buffer's copies other than the host's own and the one that is already
/// `written`.
fn update_copies(
    view: &View,
    address: u64,
    data: &[u8],
    registered: bool,
    written: Written,
) -> Result<()> {
    let device = view.platform.device();
    let in_arena = written == Written::Arena || written == Written::View && !view.is_private();
    if registered && !in_arena {
        device.write(address, data)?;
    }
    if view.is_private() && written != Written::View {
        device.write(view.locate(address), data)?;
    }
    Ok(())
}

pub fn both_wrote(address: u64) -> Stop {
    Stop::Refused(format!(
        "a host thread and a kernel wrote the host memory at {address:#x} at the same time, and one \
         write would be lost; have the host wait for the kernel, or leave the kernel out with --kernel"
    ))
}

#[cfg(test)]
mod tests {
    use super::{changes, merge};

    #[test]
    fn changes_are_joined_over_small_gaps_only() {
        let mut now = vec![0; 1000];
        [3, 255, 256, 260, 999].into_iter().for_each(|at| now[at] = 1);
        assert_eq!(
            changes(&now, &[0; 1000], 0, |at| at..at + 1),
            [3..4, 255..257, 260..261, 999..1000]
        );
        assert_eq!(changes(&now, &[0; 1000], 3, |at| at..at + 1), [3..4, 255..261, 999..1000]);
        assert_eq!(
            changes(&now, &[0; 1000], 3, |at| at & !7..(at | 7) + 1),
            [0..8, 248..264, 992..1000]
        );
    }

    #[test]
    fn a_merge_keeps_the_bytes_that_the_host_wrote_and_finds_those_that_both_did() {
        for skew in 0..8 {
            let mut words = [0u64; 4];
            let host = words.as_mut_ptr() as u64 + skew;
            // SAFETY: the 20 bytes from `host` on lie in `words`.
            let merged = |now: &[u8; 20]| unsafe {
                merge(host, now, &[0; 20]).map(|()| *(host as *const [u8; 20]))
            };
            let odd = std::array::from_fn(|at| (at % 2) as u8);
            let even = std::array::from_fn(|at| 2 * (1 - at % 2) as u8);
            assert_eq!(merged(&odd), Ok(odd));
            assert_eq!(merged(&even), Ok(std::array::from_fn(|at| odd[at] + even[at])));
            assert!(merged(&odd).is_err());
        }
    }
}

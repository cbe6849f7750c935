//! Global memory: one reservation of the whole layout, of which parts are mapped.

use std::io;
use std::ops::Range;
use std::{ptr, slice};
use warpguard_device::layout::{self, BASE, GRANULE, PAGE, PROGRAM_END, SNAPSHOT_OFFSET};
use warpguard_device::pages::{self, Reconcile};
use warpguard_device::{Error, Result};

/// Where the layout lies among the process's addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    Anywhere,
    /// At the layout's own addresses, so that the host can use device pointers.
    InPlace,
}

pub struct Memory {
    /// Where [`BASE`] lies in this process.
    base: *mut u8,
    /// The end of the layout's addresses that are reserved.
    end: u64,
    /// The mapped ranges, in order. No two touch.
    mapped: Vec<Range<u64>>,
}

// SAFETY: the reservation belongs to this value, and to no thread in particular.
unsafe impl Send for Memory {}
// SAFETY: methods that take `&self` change no field, and give out only raw pointers.
unsafe impl Sync for Memory {}

/// The size of this machine's memory, in bytes.
pub fn installed() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    let [pages, size] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|n| unsafe { libc::sysconf(n) });
    pages.max(0) as u64 * size.max(0) as u64
}

impl Memory {
    pub fn reserve(placement: Placement, end: u64) -> Result<Memory> {
        let size = (end - BASE) as usize;
        let (wanted, fixed) = match placement {
            Placement::Anywhere => (ptr::null_mut(), 0),
            Placement::InPlace => (BASE as *mut libc::c_void, libc::MAP_FIXED_NOREPLACE),
        };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | fixed;
        // SAFETY: without `MAP_FIXED`, a new mapping replaces nothing.
        let base = unsafe { libc::mmap(wanted, size, libc::PROT_NONE, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            let error = io::Error::last_os_error();
            return Err(Error::Unavailable(format!(
                "the CPU device can't reserve {} GiB of addresses: {error}. Check `ulimit -v`, and \
                 that the system has addresses of 46 bits; or use fewer devices in one process.",
                size >> 30
            )));
        }
        let memory = Memory { base: base.cast(), end, mapped: Vec::new() };
        // Kernels before Linux 4.17 take the address as a hint.
        if placement == Placement::InPlace && base != wanted {
            return Err(Error::Unavailable(format!("the addresses from {BASE:#x} on are in use")));
        }
        Ok(memory)
    }

    pub fn map(&mut self, range: Range<u64>) -> Result<()> {
        let Range { start, end } = range;
        if start < BASE || end > self.end || start > end || !(start | end).is_multiple_of(GRANULE) {
            return Err(Error::Failed(format!("{range:#x?} isn't whole granules of the layout")));
        }
        if start == end {
            return Ok(());
        }
        let (at, len) = (self.host(start).cast(), (end - start) as usize);
        // SAFETY: the range lies in our reservation.
        if unsafe { libc::mprotect(at, len, libc::PROT_READ | libc::PROT_WRITE) } != 0 {
            return Err(Error::OutOfMemory(format!("{len} bytes: {}", io::Error::last_os_error())));
        }
        self.mapped.push(range);
        self.mapped.sort_by_key(|range| range.start);
        self.mapped.dedup_by(|next, merged| {
            let touches = next.start <= merged.end;
            if touches {
                merged.end = merged.end.max(next.end);
            }
            touches
        });
        Ok(())
    }

    /// The longest mapped range that holds `address`.
    #[inline(always)]
    pub fn around(&self, address: u64) -> Option<&Range<u64>> {
        self.mapped.iter().find(|range| address < range.end).filter(|range| range.start <= address)
    }

    /// Where an address of the layout lies in this process.
    #[inline(always)]
    pub fn host(&self, address: u64) -> *mut u8 {
        self.base.wrapping_add(address.wrapping_sub(BASE) as usize)
    }

    /// [`host`](Self::host), if `len` bytes are mapped there.
    fn checked(&self, address: u64, len: u64) -> Result<*mut u8> {
        if len == 0 {
            return Ok(self.base);
        }
        match self.around(address) {
            Some(range) if len <= range.end - address => Ok(self.host(address)),
            _ => Err(Error::Failed(format!("the {len} bytes at {address:#x} aren't all mapped"))),
        }
    }

    fn bytes(&mut self, address: u64, len: u64) -> Result<&mut [u8]> {
        let at = self.checked(address, len)?;
        // SAFETY: the bytes are mapped, and no kernel runs while `self` is borrowed mutably.
        Ok(unsafe { slice::from_raw_parts_mut(at, len as usize) })
    }

    pub fn write(&mut self, address: u64, data: &[u8]) -> Result<()> {
        let to = self.checked(address, data.len() as u64)?;
        // SAFETY: both sides are valid. They may overlap, when the device is in place.
        unsafe { ptr::copy(data.as_ptr(), to, data.len()) };
        Ok(())
    }

    pub fn read(&mut self, address: u64, data: &mut [u8]) -> Result<()> {
        let from = self.checked(address, data.len() as u64)?;
        // SAFETY: both sides are valid. They may overlap, when the device is in place.
        unsafe { ptr::copy(from, data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    pub fn fill(&mut self, address: u64, len: u64, pattern: u32) -> Result<()> {
        let pattern = pattern.to_le_bytes();
        let (words, rest) = self.bytes(address, len)?.as_chunks_mut::<4>();
        words.fill(pattern);
        rest.copy_from_slice(&pattern[..rest.len()]);
        Ok(())
    }

    pub fn copy(&mut self, to: u64, from: u64, len: u64) -> Result<()> {
        let (to, from) = (self.checked(to, len)?, self.checked(from, len)?);
        // SAFETY: both sides are mapped, and `copy` lets them overlap.
        unsafe { ptr::copy(from, to, len as usize) };
        Ok(())
    }

    pub fn hash_pages(&mut self, address: u64, len: u64) -> Result<Vec<u64>> {
        Ok(self.bytes(address, len)?.chunks(PAGE as usize).map(pages::hash).collect())
    }

    pub fn reconcile(&mut self, range: Range<u64>, action: Reconcile) -> Result<()> {
        let Range { start, end } = range;
        let within = |offset| start >= BASE + offset && end <= PROGRAM_END + offset;
        let of_program = (0..layout::MIRRORS).map(layout::mirror).any(within);
        if !of_program || start > end || !(start | end).is_multiple_of(PAGE) {
            return Err(Error::Failed(format!("{range:#x?} isn't whole pages of the program")));
        }
        let count = (end - start) / PAGE;
        let marks = self.checked(layout::dirty_byte(start), count)?;
        // SAFETY: the marks are mapped. They lie apart from the program's memory and its
        // snapshot, so the pages that are borrowed below don't overlap them.
        let marks = unsafe { slice::from_raw_parts_mut(marks, count as usize) };
        let mut total = 0u64;
        let mut next = 0;
        while let Some(skipped) = first_mark(&marks[next..]) {
            let index = next + skipped;
            total = total.wrapping_add(self.reconcile_page(start + index as u64 * PAGE, action)?);
            if !matches!(action, Reconcile::Measure { .. }) {
                marks[index] = 0;
            }
            next = index + 1;
        }
        if let Reconcile::Measure { sum } | Reconcile::Commit { sum } = action {
            let mut before = [0; 8];
            self.read(sum, &mut before)?;
            self.write(sum, &u64::from_le_bytes(before).wrapping_add(total).to_le_bytes())?;
        }
        Ok(())
    }

    /// Gives the page's difference from its snapshot, if the action measures it.
    fn reconcile_page(&mut self, address: u64, action: Reconcile) -> Result<u64> {
        type Page = [u8; PAGE as usize];
        let page = self.checked(address, PAGE)?.cast::<Page>();
        let snapshot = self.checked(address + SNAPSHOT_OFFSET, PAGE)?.cast::<Page>();
        // SAFETY: both are mapped, they lie apart, and no kernel runs.
        let (page, snapshot) = unsafe { (&mut *page, &mut *snapshot) };
        if action == Reconcile::Restore {
            *page = *snapshot;
            return Ok(0);
        }
        if page == snapshot {
            return Ok(0);
        }
        let difference = pages::difference(address, page, snapshot);
        if matches!(action, Reconcile::Commit { .. }) {
            *snapshot = *page;
        }
        Ok(difference)
    }
}

/// The position of the first byte that isn't zero.
fn first_mark(marks: &[u8]) -> Option<usize> {
    let clean = marks.as_chunks::<16>().0.iter().take_while(|word| **word == [0; 16]).count() * 16;
    marks[clean..].iter().position(|mark| *mark != 0).map(|at| clean + at)
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `reserve` made, and nothing borrows it any more.
        unsafe { libc::munmap(self.base.cast(), (self.end - BASE) as usize) };
    }
}

//! Memory that the program maps itself, through CUDA's virtual memory API.
//!
//! Its reservations come from [`RESERVATIONS`], and each mapping is an allocation at the address
//! that the program has chosen. A *physical allocation* is only a size, and the contents that it
//! keeps while it is mapped nowhere.

use crate::{Error, Kind, Result, Runtime};
use std::collections::{BTreeMap, HashMap};
use warpguard_device as device;
use warpguard_device::layout::{GRANULE, RESERVATIONS};
use warpguard_recording::Op;

/// A large reservation starts at an odd multiple of this, so that the upper half of its addresses
/// is no round number.
const UPPER_HALF: u64 = 1 << 32;

struct Physical {
    size: u64,
    /// The program's references to it, which don't include a mapping.
    references: u32,
    /// The allocation that has its contents: its mapping, or a hidden one. `None` before its first
    /// mapping.
    contents: Option<u64>,
}

#[derive(Default)]
pub struct Reservations {
    /// The end of each, by its start.
    reserved: BTreeMap<u64, u64>,
    physical: HashMap<u64, Physical>,
    last_handle: u64,
    /// The handle of the physical allocation that is mapped at each address.
    mapped: BTreeMap<u64, u64>,
}

impl Reservations {
    pub fn has_mappings(&self) -> bool {
        !self.mapped.is_empty()
    }

    /// The mappings that make up exactly this range; `None` if there are no such.
    fn covering(&self, address: u64, len: u64) -> Option<Vec<u64>> {
        let (mut starts, mut next, end) = (Vec::new(), address, address.checked_add(len)?);
        while next < end {
            starts.push(next);
            next += self.physical[self.mapped.get(&next)?].size;
        }
        (next == end).then_some(starts)
    }

    /// Whether mappings hold all of these bytes.
    pub fn holds(&self, address: u64, len: u64) -> bool {
        let mut next = address;
        while let Some((start, handle)) = self.mapped.range(..=next).next_back()
            && next < start + self.physical[handle].size
        {
            next = start + self.physical[handle].size;
            if next - address >= len {
                return true;
            }
        }
        false
    }
}

impl Runtime {
    /// Reserves addresses, at `wanted` if that is possible.
    pub fn reserve(&mut self, len: u64, alignment: u64, wanted: u64) -> Result<u64> {
        if len == 0 || !len.is_multiple_of(GRANULE) || !alignment.max(1).is_power_of_two() {
            return Err(Error::InvalidValue);
        }
        let reserved = &mut self.reservations.reserved;
        let is_free = |&start: &u64| {
            let end = start.saturating_add(len);
            RESERVATIONS.start <= start
                && end <= RESERVATIONS.end
                && reserved.range(..end).next_back().is_none_or(|(_, &taken)| taken <= start)
        };
        let align = |start: u64| match len >= UPPER_HALF && alignment <= UPPER_HALF {
            true => start.next_multiple_of(UPPER_HALF) | UPPER_HALF,
            false => start.next_multiple_of(alignment.max(GRANULE)),
        };
        let gaps = [RESERVATIONS.start + UPPER_HALF].into_iter().chain(reserved.values().copied());
        let wanted = Some(wanted).filter(|wanted| wanted.is_multiple_of(alignment.max(GRANULE)));
        let start = wanted.into_iter().chain(gaps.map(align)).find(is_free).ok_or_else(|| {
            Error::unsupported(format!(
                "the program reserves more than {} GiB of addresses for mappings of its own; \
                 with PyTorch, use fewer streams or leave out `expandable_segments`",
                (RESERVATIONS.end - RESERVATIONS.start) >> 30
            ))
        })?;
        reserved.insert(start, start + len);
        Ok(start)
    }

    pub fn free_reservation(&mut self, address: u64, len: u64) -> Result<()> {
        let Reservations { reserved, mapped, .. } = &mut self.reservations;
        let end = address.saturating_add(len);
        if reserved.get(&address) != Some(&end) || mapped.range(address..end).next().is_some() {
            return Err(Error::InvalidValue);
        }
        reserved.remove(&address);
        Ok(())
    }

    /// Makes a physical allocation, and returns its handle. Handles are odd, so that none equals one
    /// of the driver's.
    pub fn create_physical(&mut self, size: u64) -> Result<u64> {
        let Reservations { physical, last_handle, .. } = &mut self.reservations;
        let unmapped = physical.values().filter(|found| found.contents.is_none());
        let promised = self.used[0] + unmapped.map(|found| found.size).sum::<u64>();
        if size == 0 || !size.is_multiple_of(GRANULE) {
            return Err(Error::InvalidValue);
        } else if size > self.journal.device().info().memory.saturating_sub(promised) {
            return Err(device::Error::OutOfMemory(format!("no room for {size} bytes")).into());
        }
        *last_handle = (*last_handle + 2) | 1;
        physical.insert(*last_handle, Physical { size, references: 1, contents: None });
        Ok(*last_handle)
    }

    pub fn is_physical(&self, handle: u64) -> bool {
        self.reservations.physical.contains_key(&handle)
    }

    /// Adds a reference to the physical allocation that is mapped at `address`, and returns its
    /// handle.
    pub fn retain_physical(&mut self, address: u64) -> Result<u64> {
        let start = self.pointer(address).ok_or(Error::InvalidValue)?.start;
        let handle = *self.reservations.mapped.get(&start).ok_or(Error::InvalidValue)?;
        self.physical(handle)?.references += 1;
        Ok(handle)
    }

    pub fn release_physical(&mut self, handle: u64) -> Result<()> {
        let physical = self.physical(handle)?;
        physical.references = physical.references.checked_sub(1).ok_or(Error::InvalidValue)?;
        let contents = physical.contents;
        if physical.references > 0 || contents.is_some_and(|at| RESERVATIONS.contains(&at)) {
            return Ok(());
        }
        self.reservations.physical.remove(&handle);
        contents.map_or(Ok(()), |hidden| self.release(hidden))
    }

    fn physical(&mut self, handle: u64) -> Result<&mut Physical> {
        self.reservations.physical.get_mut(&handle).ok_or(Error::InvalidValue)
    }

    pub fn map(&mut self, address: u64, len: u64, handle: u64) -> Result<()> {
        let &mut Physical { size, contents, .. } = self.physical(handle)?;
        let Reservations { reserved, mapped, physical, .. } = &self.reservations;
        let end = address.saturating_add(len);
        let is_reserved = reserved.range(..=address).next_back().is_some_and(|(_, &to)| end <= to);
        let before = mapped.range(..end).next_back();
        let overlaps = before.is_some_and(|(start, other)| start + physical[other].size > address);
        if len != size || !address.is_multiple_of(GRANULE) || !is_reserved || overlaps {
            return Err(Error::InvalidValue);
        } else if contents.is_some_and(|at| RESERVATIONS.contains(&at)) {
            return Err(Error::unsupported(
                "the program maps the same memory at two addresses at once, and warpguard's copies \
                 of it would come apart; map it once"
                    .into(),
            ));
        }
        self.claim_at(address, len, Kind::Device)?;
        self.reservations.mapped.insert(address, handle);
        self.physical(handle)?.contents = Some(address);
        self.generation += 1;
        contents.map_or(Ok(()), |hidden| self.move_contents(address, hidden, len))
    }

    pub fn unmap(&mut self, address: u64, len: u64) -> Result<()> {
        for start in self.reservations.covering(address, len).ok_or(Error::InvalidValue)? {
            let handle = self.reservations.mapped.remove(&start).ok_or(Error::InvalidValue)?;
            let &mut Physical { size, references, .. } = self.physical(handle)?;
            if references == 0 {
                self.reservations.physical.remove(&handle);
                self.release(start)?;
                continue;
            }
            let hidden = self.claim(size, Kind::Device)?;
            self.physical(handle)?.contents = Some(hidden);
            self.move_contents(hidden, start, size)?;
        }
        Ok(())
    }

    /// Copies one allocation to another, and frees the first.
    fn move_contents(&mut self, to: u64, from: u64, len: u64) -> Result<()> {
        self.store(&Op::Copy { to, from, len })?;
        self.release(from)
    }

    /// Whether the program's own mappings hold all of these bytes.
    pub fn is_mapped(&self, address: u64, len: u64) -> bool {
        self.reservations.holds(address, len)
    }
}

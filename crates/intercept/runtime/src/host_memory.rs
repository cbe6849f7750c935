//! Memory that the host and the device both use directly: managed, pinned and registered.
//!
//! Kernels can reach managed memory from the start. A pinned buffer is hidden from the log, and a
//! registration has no copy in the arena, until there is [a hint that kernels use
//! it](crate::reach).

use crate::journal::Journal;
use crate::shadows::Shadows;
use crate::{Error, Kind, Pointer, Result, Stop};
use std::collections::BTreeMap;
use std::ops::Range;
use warpguard_device::layout::PAGE;
use warpguard_device::{self as device, Alias};

#[derive(Default)]
pub struct HostMemory {
    /// The host buffers in the arena, by the start of their allocation.
    buffers: BTreeMap<u64, Buffer>,
    /// The registered ranges, by their address in the program.
    registered: BTreeMap<u64, Registration>,
    pub shadows: Shadows,
}

/// Whether the program asked for memory to be mapped for the device when it registered it. Kernels can
/// use it either way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mapping {
    Requested,
    NotRequested,
}

struct Registration {
    len: u64,
    mapping: Mapping,
    /// The start of the arena's allocation that kernels access in place of the program's memory.
    copy: Option<u64>,
}

struct Buffer {
    kind: Kind,
    /// Where the data starts. Only in the copy of a registration is that past the start of the
    /// allocation.
    address: u64,
    len: u64,
}

impl HostMemory {
    /// Takes note of a new, zero-filled allocation. One for a registration is shared later, by
    /// [`Self::set_copy`].
    pub fn add(&mut self, journal: &mut Journal, address: u64, len: u64, kind: Kind) -> Result<()> {
        self.buffers.insert(address, Buffer { kind, address, len });
        journal.view.add(address)?;
        match kind {
            // With no log to keep, the device simply uses the host's memory.
            _ if !journal.is_supervised() => {}
            Kind::Pinned => {
                journal.view.hidden.insert(address, (address + len).next_multiple_of(PAGE));
            }
            Kind::Managed => self.share(journal, address, address)?,
            Kind::Registered | Kind::Device => {}
        }
        Ok(())
    }

    /// From now on kernels can reach the allocation at `start`, which the program has at `host`.
    fn share(&mut self, journal: &mut Journal, start: u64, host: u64) -> Result<()> {
        let Buffer { address, len, kind } = self.buffers[&start];
        journal.view.share(start..address + len).map_err(|error| match error {
            device::Error::OutOfMemory(_) => Stop::Refused(format!(
                "protection doesn't fit: the device has no room for a copy of a host buffer of {len} \
                 bytes that kernels use"
            )),
            other => other.into(),
        })?;
        self.shadows.add(address, host, len, kind);
        journal.exposed.push(start);
        Ok(())
    }

    /// Lets kernels reach the pinned buffer that holds `address`, if there is one.
    pub fn expose(&mut self, journal: &mut Journal, address: u64) -> Result<()> {
        match self.buffer(address) {
            Some((start, _)) if journal.view.hidden.remove(&start).is_some() => {
                self.share(journal, start, start)
            }
            _ => Ok(()),
        }
    }

    /// Forgets an allocation that is about to be freed. Its bytes are set to what a replay of the
    /// log has there.
    pub fn remove(&mut self, journal: &mut Journal, start: u64) -> Result<()> {
        let Some(buffer) = self.buffers.remove(&start) else { return Ok(()) };
        journal.view.shared.remove(&start);
        journal.view.aliases.retain(|alias| alias.copy != buffer.address);
        match (self.shadows.remove(buffer.address), journal.view.hidden.remove(&start)) {
            (Some(logged), _) => journal.device().write(buffer.address, &logged)?,
            (None, end) => journal.device().fill(start, end.unwrap_or(start) - start, 0)?,
        }
        Ok(())
    }

    pub fn register(&mut self, address: u64, len: u64, mapping: Mapping) -> Result<()> {
        let before = self.registered.range(..address + len).next_back();
        if before.is_some_and(|(start, registration)| start + registration.len > address) {
            return Err(Error::AlreadyRegistered);
        }
        self.registered.insert(address, Registration { len, mapping, copy: None });
        Ok(())
    }

    /// Forgets a registration. If it has a copy, this returns that allocation for the caller to
    /// free.
    pub fn unregister(&mut self, address: u64) -> Result<Option<u64>> {
        Ok(self.registered.remove(&address).ok_or(Error::NotRegistered)?.copy)
    }

    pub fn registrations(&self) -> Vec<u64> {
        self.registered.keys().copied().collect()
    }

    pub fn has_registrations(&self) -> bool {
        !self.registered.is_empty()
    }

    /// The registrations that have no copy in the arena, in order.
    pub fn without_copies(&self) -> impl DoubleEndedIterator<Item = Range<u64>> {
        let all = self.registered.iter().filter(|(_, registration)| registration.copy.is_none());
        all.map(|(&start, registration)| start..start + registration.len)
    }

    pub fn mapping(&self, start: u64) -> Option<Mapping> {
        self.registered.get(&start).map(|registration| registration.mapping)
    }

    /// Detaches the copy of the registration at `start`, if it has one, and returns that allocation
    /// for the caller to free.
    pub fn take_copy(&mut self, start: u64) -> Option<u64> {
        self.registered.get_mut(&start)?.copy.take()
    }

    /// Makes the end of the allocation at `start` the copy of a registration.
    pub fn set_copy(
        &mut self,
        journal: &mut Journal,
        original: Range<u64>,
        start: u64,
    ) -> Result<()> {
        let found = self.registered.get_mut(&original.start).zip(self.buffers.get_mut(&start));
        let Some((registration, buffer)) = found else { return Ok(()) };
        registration.copy = Some(start);
        let len = original.end - original.start;
        (buffer.address, buffer.len) = (start + buffer.len - len, len);
        let alias = Alias { host: original.start, len, copy: buffer.address };
        journal.view.aliases.push(alias);
        self.share(journal, start, original.start)
    }

    /// Where the arena has the copy of a registered address, if it has one.
    pub fn copy_of(&self, address: u64) -> Option<u64> {
        let (start, registration) = self.registered.range(..=address).next_back()?;
        let buffer = self.buffers.get(&registration.copy?)?;
        (address - start < registration.len).then(|| buffer.address + (address - start))
    }

    /// The buffer that holds `address`, with the start of its allocation.
    fn buffer(&self, address: u64) -> Option<(u64, &Buffer)> {
        let (&start, buffer) = self.buffers.range(..=address).next_back()?;
        (address.wrapping_sub(buffer.address) < buffer.len).then_some((start, buffer))
    }

    pub fn pointer(&self, address: u64) -> Option<Pointer> {
        if let Some((_, buffer)) = self.buffer(address) {
            return Some(Pointer { kind: buffer.kind, start: buffer.address, len: buffer.len });
        }
        let (&start, &Registration { len, .. }) = self.registered.range(..=address).next_back()?;
        (address - start < len).then_some(Pointer { kind: Kind::Registered, start, len })
    }
}

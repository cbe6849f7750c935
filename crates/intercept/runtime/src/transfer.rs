//! Copies and fills, of up to three dimensions.
//!
//! After a fault the host may pass anything, so each range is checked before a byte moves.

use crate::{Error, Result, Runtime};
use warpguard_device::layout::{NATIVE_VARIABLES, ORIGIN};
use warpguard_recording::Op;

/// Where the program says that a pointer points.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Device,
    /// The address decides, as it does with unified addressing when the program says "host".
    Any,
}

/// One end of a copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Region {
    pub side: Side,
    pub address: u64,
    /// Bytes from one row to the next, and from one slice to the next.
    pub strides: [u64; 2],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    /// In bytes.
    pub width: u64,
    pub height: u64,
    pub depth: u64,
}

impl Region {
    pub fn linear(side: Side, address: u64) -> Region {
        Region { side, address, strides: [0; 2] }
    }

    /// The number of bytes from the region's first to its last; `None` if rows or slices overlap,
    /// or the size overflows.
    fn span(&self, Extent { width, height, depth }: Extent) -> Option<u64> {
        let repeat = |len: u64, count: u64, stride: u64| match count {
            1 => Some(len),
            _ => stride.checked_mul(count - 1)?.checked_add(len).filter(|_| stride >= len),
        };
        let span = repeat(repeat(width, height, self.strides[0])?, depth, self.strides[1])?;
        (self.address.checked_add(span)? <= isize::MAX as u64).then_some(span)
    }

    fn offset(&self, [row, slice]: [u64; 2]) -> u64 {
        row * self.strides[0] + slice * self.strides[1]
    }
}

impl Extent {
    pub fn linear(len: u64) -> Extent {
        Extent { width: len, height: 1, depth: 1 }
    }

    fn is_empty(self) -> bool {
        self.width == 0 || self.height == 0 || self.depth == 0
    }

    /// Splits the extent into contiguous runs. Returns their common length, and the row and slice
    /// where each starts. Rows with no gap between them are one run.
    fn runs(mut self, regions: &[Region]) -> (u64, impl Iterator<Item = [u64; 2]> + use<>) {
        if regions.iter().all(|region| region.strides[0] == self.width) {
            (self.width, self.height) = (self.width * self.height, 1);
        }
        if self.height == 1 && regions.iter().all(|region| region.strides[1] == self.width) {
            (self.width, self.depth) = (self.width * self.depth, 1);
        }
        let rows = move |slice| (0..self.height).map(move |row| [row, slice]);
        (self.width, (0..self.depth).flat_map(rows))
    }
}

/// Where one end of a copy really lies.
#[derive(Clone, Copy)]
enum Place {
    /// In memory that the log knows.
    Arena(u64),
    Host(u64),
}

impl Runtime {
    /// Whether the log must know of an access to this address.
    pub fn is_logged(&self, address: u64) -> bool {
        let address = self.host.copy_of(address).unwrap_or(address);
        self.is_variable(address)
            || Runtime::is_ours(address)
                && (address >= ORIGIN || self.host.shadows.containing(address).is_some())
    }

    fn locate(&self, region: Region, extent: Extent) -> Result<Place> {
        let (address, len) = (region.address, region.span(extent).ok_or(Error::InvalidValue)?);
        if let Some((_, variable)) = self.journal.variables.containing(address) {
            let offset = address - variable.native;
            let inside = len <= variable.len - offset;
            return inside
                .then_some(Place::Arena(variable.copy + offset))
                .ok_or(Error::InvalidValue);
        }
        let inside = self.pointer(address).is_some_and(|p| address + len <= p.start + p.len)
            || self.is_mapped(address, len);
        if inside && self.is_logged(address) {
            return Ok(Place::Arena(self.host.copy_of(address).unwrap_or(address)));
        }
        // The CPU device has these variables in this process's memory.
        let inside = inside
            || self.journal.variables.looked_up.values().flat_map(|all| all.values()).any(
                |variable| {
                    NATIVE_VARIABLES.contains(&address)
                        && variable.start <= address
                        && address + len <= variable.end
                },
            );
        let plain = region.side == Side::Any && address != 0 && !Runtime::is_ours(address);
        (inside || plain).then_some(Place::Host(address)).ok_or(Error::InvalidValue)
    }

    /// Checks one end of a copy that the caller does by other means.
    pub fn check(&self, region: Region, extent: Extent) -> Result<()> {
        if extent.is_empty() { Ok(()) } else { self.locate(region, extent).map(drop) }
    }

    /// Copies between any two regions. A copy to the host counts as a synchronisation.
    ///
    /// # Safety
    /// An end outside the layout must be memory of this process that may be accessed.
    pub unsafe fn copy(&mut self, to: Region, from: Region, extent: Extent) -> Result<()> {
        if extent.is_empty() {
            return Ok(());
        }
        let (target, source) = (self.locate(to, extent)?, self.locate(from, extent)?);
        let (len, runs) = extent.runs(&[to, from]);
        [from, to].iter().try_for_each(|end| self.fetch_flag_at(end.address))?;
        let read_variables = self.open_variables(from.address)?;
        let written_variables = self.open_variables(to.address)?;
        if matches!(target, Place::Host(_))
            || read_variables.is_some()
            || written_variables.is_some()
        {
            self.graph_is_not_capturable();
        }
        if let (Place::Host(_), Place::Host(_)) = (target, source) {
            // An upload may still be reading pinned memory.
            self.drain()?;
        }
        for run in runs {
            let (to, from) = (to.offset(run), from.offset(run));
            match (target, source) {
                (Place::Arena(target), Place::Arena(source)) => {
                    self.log_host_writes_in(source + from..source + from + len)?;
                    self.store(&Op::Copy { to: target + to, from: source + from, len })?;
                }
                (Place::Arena(target), Place::Host(source)) => {
                    // SAFETY: the caller vouches for the host's end.
                    let data =
                        unsafe { std::slice::from_raw_parts((source + from) as _, len as _) };
                    self.store(&Op::Write { address: target + to, data })?;
                }
                (Place::Host(target), Place::Arena(source)) => {
                    // SAFETY: the caller vouches for the host's end.
                    let data =
                        unsafe { std::slice::from_raw_parts_mut((target + to) as _, len as _) };
                    self.log_host_writes_in(source + from..source + from + len)?;
                    self.journal.read(source + from, data)?;
                    self.require_no_flag_copy_in(source + from, data)?;
                }
                // SAFETY: the caller vouches for both ends.
                (Place::Host(target), Place::Host(source)) => unsafe {
                    std::ptr::copy((source + from) as *const u8, (target + to) as _, len as _);
                },
            }
        }
        written_variables
            .map_or(Ok(()), |variables| variables.distribute(self.journal.device()))?;
        if matches!(target, Place::Host(_)) { self.synchronize() } else { Ok(()) }
    }

    /// Sets byte `i` of each row to byte `i % 4` of the little-endian `pattern`.
    pub fn fill(&mut self, to: Region, extent: Extent, pattern: u32) -> Result<()> {
        if extent.is_empty() {
            return Ok(());
        }
        let target = self.locate(Region { side: Side::Device, ..to }, extent)?;
        let (len, runs) = extent.runs(&[to]);
        self.fetch_flag_at(to.address)?;
        let variables = self.open_variables(to.address)?;
        if matches!(target, Place::Host(_)) || variables.is_some() {
            self.graph_is_not_capturable();
            self.drain()?;
        }
        for offset in runs.map(|run| to.offset(run)) {
            match target {
                Place::Arena(start) => {
                    self.store(&Op::Fill { address: start + offset, len, pattern })?
                }
                Place::Host(start) => {
                    // SAFETY: it lies in a pinned allocation or a registration.
                    let row = unsafe {
                        std::slice::from_raw_parts_mut((start + offset) as *mut u8, len as _)
                    };
                    row.iter_mut()
                        .zip(pattern.to_le_bytes().iter().cycle())
                        .for_each(|(to, from)| *to = *from);
                }
            }
        }
        Ok(variables.map_or(Ok(()), |variables| variables.distribute(self.journal.device()))?)
    }

    /// Does a write, a fill or a copy within one allocation, or within adjoining mappings.
    pub(crate) fn store(&mut self, op: &Op<&[u8]>) -> Result<()> {
        let Some((address, len)) = op.written() else { return Ok(()) };
        if let Op::Write { data, .. } = op {
            self.follow_data(address, data)?;
            let known = self.journal.variables.in_memory.len();
            self.journal.variables.follow_data(address, data);
            self.generation += u64::from(self.journal.variables.in_memory.len() != known);
            // The device reads pinned memory only when the copy's turn comes.
            self.journal.busy |= Runtime::is_ours(data.as_ptr() as u64);
        }
        self.note_graph_change(op);
        self.log_host_writes_in(address..address + len)?;
        self.journal.apply(op)?;
        self.textures.note_write(address);
        if address < ORIGIN {
            self.journal.device().synchronize()?;
            self.host.shadows.stored(&self.journal.view, &(address..address + len))?;
        }
        Ok(())
    }
}

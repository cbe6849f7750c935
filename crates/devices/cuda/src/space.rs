//! Reserves and maps the layout's addresses on a GPU.
//!
//! The driver can't register host memory inside a range that it has reserved. So the layout is cut
//! into zones, and the first mapping in a zone decides who reserves it: the driver for device
//! memory, or Linux for host memory.

use crate::driver::Driver;
use cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationType, CUmemLocation, CUmemLocationType,
};
use std::collections::BTreeMap;
use std::ops::Range;
use warpguard_device::layout::{
    ADDRESSES_END, BASE, CONTROL, COUNTS, DIRTY_MAP, END, GRANULE, MIRRORS_END, ORIGIN,
    RESERVATIONS, mirror,
};
use warpguard_device::{Backing, Error, Result};

/// The addresses at which zones start and end.
const BORDERS: [u64; 14] = [
    BASE,
    ORIGIN,
    CONTROL,
    DIRTY_MAP,
    COUNTS,
    END,
    BASE + mirror(1),
    END + mirror(1),
    BASE + mirror(2),
    MIRRORS_END,
    RESERVATIONS.start,
    RESERVATIONS.end,
    RESERVATIONS.end + mirror(1),
    ADDRESSES_END,
];

/// The bytes that all mappings of one range of [filler](Backing::Filler) share.
const FILLER: u64 = 256 << 20;

/// The reserved and mapped parts of the layout. All methods need a context of the GPU to be
/// current.
pub struct AddressSpace {
    /// The GPU that holds the memory, then the others that may access it.
    gpus: Vec<i32>,
    /// The kind of memory that each zone is reserved for. `None` until it is reserved.
    zones: [Option<Backing>; BORDERS.len() - 1],
    /// Start and end of each mapping. None crosses a border.
    mappings: BTreeMap<u64, u64>,
    /// The same addresses, with neighbours joined.
    joined: BTreeMap<u64, u64>,
}

fn zone_of(address: u64) -> usize {
    BORDERS.partition_point(|&border| border <= address) - 1
}

/// The parts of a range of the layout that lie in one zone each.
fn split(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let parts =
        BORDERS.windows(2).map(move |zone| zone[0].max(range.start)..zone[1].min(range.end));
    parts.filter(|part| !part.is_empty())
}

fn location_of(gpu: i32) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: gpu }
}

/// The properties of plain device memory on this GPU.
fn memory_of(gpu: i32) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: location_of(gpu),
        win32HandleMetaData: std::ptr::null_mut(),
        // SAFETY: the flags are integers, and zero is the default of each.
        allocFlags: unsafe { std::mem::zeroed() },
    }
}

fn addresses_in_use(range: &Range<u64>) -> Error {
    Error::Failed(format!(
        "the addresses {:#x}..{:#x} are in use, or beyond this machine's; a process can have one \
         CUDA device at a time, and needs addresses of 46 bits",
        range.start, range.end
    ))
}

impl AddressSpace {
    pub fn new(driver: &Driver, gpu: i32) -> Result<AddressSpace> {
        let mut unit = 0;
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as i32;
        // SAFETY: it only writes the result.
        unsafe { driver.cuMemGetAllocationGranularity(&mut unit, &memory_of(gpu), minimum) }?;
        if !GRANULE.is_multiple_of(unit) {
            return Err(Error::Unavailable(format!(
                "this GPU maps memory in units of {unit} bytes, and warpguard in units of \
                 {GRANULE}; use `--device cpu`"
            )));
        }
        let (mappings, joined) = Default::default();
        let mut space =
            AddressSpace { gpus: vec![gpu], zones: Default::default(), mappings, joined };
        space.reserve(driver, zone_of(ORIGIN), Backing::Device)?;
        Ok(space)
    }

    fn reserve(&mut self, driver: &Driver, zone: usize, backing: Backing) -> Result<()> {
        let range = BORDERS[zone]..BORDERS[zone + 1];
        let len = range.end - range.start;
        match self.zones[zone] {
            Some(reserved) if reserved == backing => return Ok(()),
            Some(_) => {
                return Err(Error::Failed(format!("{range:#x?} can't mix host and device memory")));
            }
            // SAFETY: a reservation touches no memory, and one at another address is given back.
            None if backing == Backing::Device => unsafe {
                let mut address = 0;
                driver.cuMemAddressReserve(&mut address, len, GRANULE, range.start, 0)?;
                if address != range.start {
                    driver.cuMemAddressFree(address, len)?;
                    return Err(addresses_in_use(&range));
                }
            },
            // SAFETY: without `MAP_FIXED`, the address is a hint and no mapping is replaced.
            None => unsafe {
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
                let address = libc::mmap(range.start as _, len as _, libc::PROT_NONE, flags, -1, 0);
                if address as u64 != range.start {
                    libc::munmap(address, len as usize);
                    return Err(addresses_in_use(&range));
                }
            },
        }
        self.zones[zone] = Some(backing);
        Ok(())
    }

    /// Maps whole granules. Host memory is zero afterwards, and device memory is undefined.
    pub fn map(&mut self, driver: &Driver, range: Range<u64>, backing: Backing) -> Result<()> {
        let aligned = range.start.is_multiple_of(GRANULE) && range.end.is_multiple_of(GRANULE);
        let before = self.joined.range(..range.end).next_back();
        let overlaps = before.is_some_and(|(_, &end)| end > range.start && !range.is_empty());
        if !aligned || overlaps || range.start < BASE || range.end > ADDRESSES_END {
            return Err(Error::Failed(format!("{range:x?} are no free granules of the layout")));
        }
        for part in split(range) {
            let kind = if backing == Backing::Filler { Backing::Device } else { backing };
            self.reserve(driver, zone_of(part.start), kind)?;
            let len = part.end - part.start;
            match backing {
                Backing::Device => self.map_device(driver, &part, len)?,
                Backing::Filler => self.map_device(driver, &part, len.min(FILLER))?,
                Backing::Host => map_host(driver, &part)?,
            }
            self.mappings.insert(part.start, part.end);
            let end = self.joined.remove(&part.end).unwrap_or(part.end);
            let before = self.joined.range(..part.start).next_back();
            let start = before.filter(|(_, end)| **end == part.start).map(|(start, _)| *start);
            self.joined.insert(start.unwrap_or(part.start), end);
        }
        Ok(())
    }

    /// Maps `size` bytes of new memory, as often as it takes to fill the range.
    fn map_device(&self, driver: &Driver, range: &Range<u64>, size: u64) -> Result<()> {
        let (len, mut memory) = (range.end - range.start, 0);
        // SAFETY: the range is reserved and unmapped. The mapping keeps the released memory alive.
        unsafe {
            driver.cuMemCreate(&mut memory, size, &memory_of(self.gpus[0]), 0)?;
            let mapped = range.clone().step_by(size as usize).try_for_each(|start| {
                match range.end - start {
                    // The driver maps only whole allocations.
                    rest if rest < size => self.map_device(driver, &(start..range.end), rest),
                    _ => Ok(driver.cuMemMap(start, size, 0, memory, 0)?),
                }
            });
            driver.cuMemRelease(memory)?;
            mapped?;
            self.grant_access(driver, range)
                .inspect_err(|_| drop(driver.cuMemUnmap(range.start, len)))
        }
    }

    fn grant_access(&self, driver: &Driver, range: &Range<u64>) -> Result<()> {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = |&gpu| CUmemAccessDesc { location: location_of(gpu), flags };
        let access: Vec<CUmemAccessDesc> = self.gpus.iter().map(access).collect();
        let len = range.end - range.start;
        // SAFETY: the count is that of the list.
        Ok(unsafe { driver.cuMemSetAccess(range.start, len, access.as_ptr(), access.len()) }?)
    }

    /// Lets another GPU access the device memory, mapped now or later.
    pub fn share(&mut self, driver: &Driver, gpu: i32) -> Result<()> {
        if !self.gpus.contains(&gpu) {
            self.gpus.push(gpu);
        }
        self.backed_by(Backing::Device).try_for_each(|range| self.grant_access(driver, &range))
    }

    fn backed_by(&self, backing: Backing) -> impl Iterator<Item = Range<u64>> {
        let ranges = self.mappings.iter().map(|(&start, &end)| start..end);
        ranges.filter(move |range| self.zones[zone_of(range.start)] == Some(backing))
    }

    /// The parts of a range, each with one backing; an error unless all of it is mapped.
    pub fn parts(
        &self,
        address: u64,
        len: u64,
    ) -> Result<impl Iterator<Item = (Range<u64>, Backing)> + use<>> {
        let end = address.saturating_add(len);
        if len > 0 && self.joined.range(..=address).next_back().is_none_or(|(_, &e)| e < end) {
            return Err(Error::Failed(format!("{len} bytes at {address:#x} are not mapped")));
        }
        let zones = self.zones;
        Ok(split(address..end)
            .filter_map(move |part| Some((part.clone(), zones[zone_of(part.start)]?))))
    }

    /// Whether these bytes lie within one mapping of host memory.
    pub fn is_one_host_mapping(&self, address: u64, len: u64) -> bool {
        let mapping = self.mappings.range(..=address).next_back();
        mapping.is_some_and(|(_, &end)| address + len <= end)
            && self.zones[zone_of(address)] == Some(Backing::Host)
    }

    /// Registers the host memory again in a new context, since registrations end with their
    /// context.
    pub fn register_host(&self, driver: &Driver) -> Result<()> {
        self.backed_by(Backing::Host).try_for_each(|range| register(driver, &range))
    }

    pub fn unregister_host(&self, driver: &Driver) {
        for range in self.backed_by(Backing::Host) {
            // SAFETY: no work is in flight. A failure means that the registration is gone already.
            let _ = unsafe { driver.cuMemHostUnregister(range.start) };
        }
    }

    /// Unmaps all memory and frees the reservations. The host memory must be unregistered first.
    pub fn release(&mut self, driver: &Driver) {
        // SAFETY: no work is in flight, and these are the ranges that were mapped and reserved.
        unsafe {
            for range in self.backed_by(Backing::Device) {
                let _ = driver.cuMemUnmap(range.start, range.end - range.start);
            }
            for (zone, backing) in BORDERS.windows(2).zip(std::mem::take(&mut self.zones)) {
                match backing {
                    Some(Backing::Device | Backing::Filler) => {
                        drop(driver.cuMemAddressFree(zone[0], zone[1] - zone[0]))
                    }
                    Some(Backing::Host) => {
                        libc::munmap(zone[0] as _, (zone[1] - zone[0]) as _);
                    }
                    None => {}
                }
            }
        }
        self.mappings.clear();
        self.joined.clear();
    }
}

fn map_host(driver: &Driver, range: &Range<u64>) -> Result<()> {
    let (start, len) = (range.start as *mut libc::c_void, (range.end - range.start) as usize);
    // SAFETY: the range lies in our own reservation, and nothing uses it yet.
    if unsafe { libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE) } != 0 {
        return Err(Error::OutOfMemory(format!("the host has no {len} bytes to map")));
    }
    // SAFETY: it is only advice. Huge pages take half the time to pin.
    unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
    register(driver, range)
}

/// Pins host memory, and checks that the GPU sees it at the same addresses.
fn register(driver: &Driver, range: &Range<u64>) -> Result<()> {
    let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    let mut seen_at = 0;
    // SAFETY: the range is mapped, and stays so until it is unregistered.
    unsafe {
        driver.cuMemHostRegister_v2(range.start, range.end - range.start, flags)?;
        let seen = driver.cuMemHostGetDevicePointer_v2(&mut seen_at, range.start, 0);
        if seen.is_err() || seen_at != range.start {
            driver.cuMemHostUnregister(range.start)?;
            seen?;
            return Err(Error::Unsupported(
                "this GPU can't see host memory at the host's addresses, which pinned and managed \
                 memory need here; record with `--device cpu`"
                    .into(),
            ));
        }
    }
    Ok(())
}

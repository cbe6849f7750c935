//! The operations on a GPU's memory, which need the device to be locked.
//!
//! The processor reads and writes host-backed memory itself, after waiting for the GPU, because the
//! driver refuses a copy that spans two registrations.

use crate::driver::{Driver, Handle};
use crate::kernel::Kernel;
use crate::kernels::Kernels;
use crate::pages::{Builtin, BuiltinLaunch};
use crate::session::{STAGING, Session};
use crate::space::AddressSpace;
use std::ops::Range;
use warpguard_device::layout::mirror_of;
use warpguard_device::native::is_capturable;
use warpguard_device::{Backing, DeviceInfo, Result};

/// Less data than this is staged even if it is pinned.
const LEAST_UNSTAGED: u64 = 64 << 10;

/// The device, locked and with its context current.
pub struct LockedDevice<'a> {
    pub driver: &'a Driver,
    pub info: &'a DeviceInfo,
    pub session: &'a mut Session,
    pub space: &'a mut AddressSpace,
    pub kernels: &'a mut Kernels,
    pub builtins: &'a mut [Option<Kernel>; 4],
}

impl LockedDevice<'_> {
    /// The stream for an operation on these ranges, each an address and a length. If they are all
    /// device memory of one mirror, that mirror's stream takes it, so that the others needn't wait.
    fn stream_for(&mut self, ranges: &[(u64, u64)]) -> Result<Handle> {
        let mirror = mirror_of(ranges[0].0);
        let is_in_mirror = |&(address, len): &(u64, u64)| {
            let parts = self.space.parts(address, len);
            mirror_of(address) == mirror
                && parts.is_ok_and(|mut parts| parts.all(|(_, backing)| backing != Backing::Host))
        };
        let forked = self.session.sets.forked(mirror).filter(|_| ranges.iter().all(is_in_mirror));
        forked.map_or_else(|| self.main_stream(), Ok)
    }

    /// The main stream, which now comes after all earlier operations.
    pub fn main_stream(&mut self) -> Result<Handle> {
        self.session.sets.join(self.driver, self.session.stream)?;
        Ok(self.session.stream)
    }

    /// Data that lies in host-backed memory is not staged, so it must stay as it is until the
    /// device has been waited for.
    pub fn write(&mut self, address: u64, data: &[u8]) -> Result<()> {
        for (part, backing) in self.space.parts(address, data.len() as u64)? {
            let data = &data[(part.start - address) as usize..(part.end - address) as usize];
            if backing == Backing::Host {
                self.session.wait(self.driver)?;
                // SAFETY: the part is mapped in this process, and the GPU is done with it.
                unsafe { std::ptr::copy(data.as_ptr(), part.start as *mut u8, data.len()) };
                continue;
            }
            let (source, len) = (data.as_ptr() as u64, data.len() as u64);
            if len >= LEAST_UNSTAGED && self.space.is_one_host_mapping(source, len) {
                // SAFETY: both ends are mapped, and the source is pinned.
                unsafe {
                    self.driver.cuMemcpyHtoDAsync_v2(part.start, source, len, self.session.stream)
                }?;
                continue;
            }
            for (chunk, to) in data.chunks(STAGING as usize).zip(part.step_by(STAGING as usize)) {
                let len = chunk.len() as u64;
                let staged = self.session.stage(self.driver, len)?;
                // SAFETY: `stage` gave room for the chunk, and the target is mapped.
                unsafe {
                    std::ptr::copy_nonoverlapping(chunk.as_ptr(), staged as *mut u8, chunk.len());
                    self.driver.cuMemcpyHtoDAsync_v2(to, staged, len, self.session.stream)?;
                }
            }
        }
        Ok(())
    }

    pub fn read(&mut self, address: u64, data: &mut [u8]) -> Result<()> {
        for (part, backing) in self.space.parts(address, data.len() as u64)? {
            let data = &mut data[(part.start - address) as usize..(part.end - address) as usize];
            for (chunk, at) in data.chunks_mut(STAGING as usize).zip(part.step_by(STAGING as usize))
            {
                let (mut from, len) = (at, chunk.len() as u64);
                // SAFETY: the source is mapped, `stage` gave room for it, and the wait ends the
                // copy.
                unsafe {
                    if backing == Backing::Device {
                        from = self.session.stage(self.driver, len)?;
                        self.driver.cuMemcpyDtoHAsync_v2(from, at, len, self.session.stream)?;
                    }
                    self.session.wait(self.driver)?;
                    std::ptr::copy(from as *const u8, chunk.as_mut_ptr(), chunk.len());
                }
            }
        }
        Ok(())
    }

    pub fn fill(&mut self, address: u64, len: u64, pattern: u32) -> Result<()> {
        let from = |at: u64| pattern.rotate_right(8 * ((at - address) % 4) as u32);
        let stream = match is_capturable(address, len, pattern) {
            true => self.stream_for(&[(address, len)])?,
            false => self.main_stream()?,
        };
        let driver = self.driver;
        for (Range { start, end }, backing) in self.space.parts(address, len)? {
            if backing == Backing::Host {
                self.session.wait(driver)?;
                // SAFETY: the part is mapped in this process, and the GPU is done with it.
                let bytes = unsafe {
                    std::slice::from_raw_parts_mut(start as *mut u8, (end - start) as usize)
                };
                let (word, (words, rest)) = (from(start).to_le_bytes(), bytes.as_chunks_mut());
                words.fill(word);
                rest.copy_from_slice(&word[..rest.len()]);
            } else if pattern == pattern.rotate_right(8) {
                // SAFETY: the part is mapped.
                unsafe { driver.cuMemsetD8Async(start, pattern as u8, end - start, stream) }?;
            } else {
                let first = start.next_multiple_of(4).min(end);
                let last = (end / 4 * 4).max(first);
                self.write(start, &from(start).to_le_bytes()[..(first - start) as usize])?;
                self.write(last, &from(last).to_le_bytes()[..(end - last) as usize])?;
                if first < last {
                    // SAFETY: the words are aligned and mapped.
                    unsafe {
                        driver.cuMemsetD32Async(first, from(first), (last - first) / 4, stream)
                    }?;
                }
            }
        }
        Ok(())
    }

    pub fn copy(&mut self, to: u64, from: u64, len: u64) -> Result<()> {
        let targets = self.space.parts(to, len)?;
        let stream = self.stream_for(&[(to, len), (from, len)])?;
        if to.abs_diff(from) < len {
            self.main_stream()?;
            // The driver leaves an overlapping copy undefined, and a replay must not vary.
            let mut bytes = vec![0; len as usize];
            self.read(from, &mut bytes)?;
            return self.write(to, &bytes);
        }
        for (target, target_backing) in targets {
            let source = from.saturating_add(target.start - to);
            for (part, backing) in self.space.parts(source, target.end - target.start)? {
                let (at, len) = (to + (part.start - from), part.end - part.start);
                // SAFETY: both are mapped and apart, and host memory is used only after a wait.
                unsafe {
                    if target_backing == Backing::Host {
                        self.read(part.start, std::slice::from_raw_parts_mut(at as _, len as _))?;
                    } else if backing == Backing::Host {
                        self.session.wait(self.driver)?;
                        self.write(at, std::slice::from_raw_parts(part.start as _, len as _))?;
                        self.session.wait(self.driver)?;
                    } else {
                        self.driver.cuMemcpyDtoDAsync_v2(at, part.start, len, stream)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Launches a built-in kernel. `touched` has the address and length of each range that the
    /// kernel accesses, and all of them must be mapped.
    pub fn run_builtin(&mut self, launch: BuiltinLaunch, touched: &[(u64, u64)]) -> Result<()> {
        touched.iter().try_for_each(|&(address, len)| self.space.parts(address, len).map(drop))?;
        let (driver, info, stream) = (self.driver, self.info, self.session.stream);
        self.builtin(launch.kernel)?.start(driver, info, stream, &launch.shape, &launch.params)
    }

    /// A built-in kernel, which is compiled at its first use.
    pub fn builtin(&mut self, kernel: Builtin) -> Result<&mut Kernel> {
        Ok(match &mut self.builtins[kernel as usize] {
            Some(kernel) => kernel,
            empty => {
                let (module, name) = kernel.source();
                empty.insert(Kernel::compile(self.driver, &module, name, None)?)
            }
        })
    }
}

//! The CPU device on which the scheme `cpu` runs its copies.
//!
//! That device has memory of its own. A replica's mirror is copied there before a launch and back
//! afterwards, so that votes find all mirrors on the program's device.

use crate::context::Context;
use crate::memory::Mirrors;
use crate::{OpenCpu, Result};
use std::ops::Range;
use warpguard_device::Device;
use warpguard_device::layout::{PAGE, mirror};

/// The most pages that move at once.
const MOST_PAGES: usize = 1024;

pub struct CpuReplicas {
    pub device: Box<dyn Device>,
    pub mirrors: Mirrors,
}

impl CpuReplicas {
    pub fn open(open: &OpenCpu, mirrors: u32) -> Result<CpuReplicas> {
        Ok(CpuReplicas { device: open()?, mirrors: Mirrors::new(0..mirrors) })
    }

    /// Gives the CPU device a replica's memory.
    pub fn load(&self, context: &Context, replica: u32, ranges: &[Range<u64>]) -> Result<()> {
        for pages in self.differing(context.device, replica, ranges)? {
            self.device.write(pages.start, &context.read(&pages)?)?;
        }
        Ok(())
    }

    /// Brings back what the replica has changed.
    pub fn store(&self, context: &mut Context, replica: u32, ranges: &[Range<u64>]) -> Result<()> {
        for pages in self.differing(context.device, replica, ranges)? {
            let mut bytes = vec![0; (pages.end - pages.start) as usize];
            self.device.read(pages.start, &mut bytes)?;
            context.write(pages.start, &bytes)?;
        }
        Ok(())
    }

    /// The ranges of pages that differ between the two devices. Only hashes cross the bus for the
    /// other pages.
    fn differing(
        &self,
        other: &dyn Device,
        replica: u32,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Range<u64>>> {
        let mut found = Vec::new();
        for range in ranges {
            let (start, end) = (range.start + mirror(replica), range.end + mirror(replica));
            let (ours, theirs) = (
                self.device.hash_pages(start, end - start)?,
                other.hash_pages(start, end - start)?,
            );
            let pages = (start..).step_by(PAGE as usize).zip(ours.iter().zip(theirs));
            let pages: Vec<u64> = pages.filter(|(_, (a, b))| *a != b).map(|(at, _)| at).collect();
            let runs = pages.chunk_by(|a, b| a + PAGE == *b).flat_map(|run| run.chunks(MOST_PAGES));
            found.extend(runs.map(|run| run[0]..end.min(run[run.len() - 1] + PAGE)));
        }
        Ok(found)
    }
}

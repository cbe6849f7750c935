//! The number of fault sites that each thread of a launch has executed.
//!
//! A large launch has far more threads than trials. So the device adds the counts up in chunks, and the
//! host fetches only the chunks that hold a drawn site.

use crate::blocks::gather;
use warpguard_device::layout::COUNTS;
use warpguard_device::{Device, Dim3, GrowingArea, KernelId, LaunchShape, Result};

/// The threads of a chunk.
const CHUNK: u64 = 128;

pub struct SiteCounts {
    area: GrowingArea,
    kernel: Option<KernelId>,
    chunks: u64,
}

impl Default for SiteCounts {
    fn default() -> Self {
        SiteCounts { area: GrowingArea::at(COUNTS), kernel: None, chunks: 0 }
    }
}

impl SiteCounts {
    /// Sets the counts of this many threads to zero.
    pub fn clear(&mut self, device: &dyn Device, threads: u64) -> Result<()> {
        self.chunks = threads.div_ceil(CHUNK);
        self.area.clear(device, 8 * (CHUNK + 1) * self.chunks)
    }

    /// Finds `sites`, which are in ascending order and count over all these threads. Gives the thread of each and
    /// its index within that, up to the first that lies beyond them; and the number of all sites.
    pub fn find(
        &mut self,
        device: &dyn Device,
        sites: impl Iterator<Item = u64>,
    ) -> Result<(Vec<(u64, u64)>, u64)> {
        let module =
            || warpguard_ptx::parse(include_str!("counts.ptx")).expect("the tests parse it");
        let kernel = self.kernel.map_or_else(|| device.compile(&module(), "add_counts"), Ok)?;
        self.kernel = Some(kernel);
        let (sums_at, mut sums) =
            (COUNTS + 8 * CHUNK * self.chunks, vec![[0; 8]; self.chunks as usize]);
        let shape =
            LaunchShape::new(Dim3::new(self.chunks.div_ceil(32) as u32, 1, 1), Dim3::new(32, 1, 1));
        let params = [COUNTS, CHUNK, sums_at, self.chunks].map(u64::to_le_bytes);
        device.launch(kernel, &shape, params.as_flattened())?;
        device.read(sums_at, sums.as_flattened_mut())?;

        let ends = running_sums(&sums);
        let in_chunks: Vec<(u64, u64)> = sites.map_while(|site| locate(&ends, site)).collect();
        let groups = || in_chunks.chunk_by(|a, b| a.0 == b.0);
        let counts = gather::<{ 8 * CHUNK as usize }>(
            device,
            groups().map(|group| COUNTS + 8 * CHUNK * group[0].0),
        )?;
        let mut found = Vec::with_capacity(in_chunks.len());
        for (group, counts) in groups().zip(counts) {
            let ends = running_sums(counts.as_chunks().0);
            found.extend(group.iter().filter_map(|&(chunk, site)| {
                locate(&ends, site).map(|(thread, index)| (chunk * CHUNK + thread, index))
            }));
        }
        Ok((found, ends.last().copied().unwrap_or(0)))
    }
}

fn running_sums(counts: &[[u8; 8]]) -> Vec<u64> {
    let add = |sum: &mut u64, count: &[u8; 8]| {
        *sum += u64::from_le_bytes(*count);
        Some(*sum)
    };
    counts.iter().scan(0, add).collect()
}

/// The part that holds a site, given where each part ends, and the site's index within it.
fn locate(ends: &[u64], site: u64) -> Option<(u64, u64)> {
    let part = ends.partition_point(|end| *end <= site);
    (part < ends.len())
        .then(|| (part as u64, site - part.checked_sub(1).map_or(0, |before| ends[before])))
}

#[cfg(test)]
mod tests {
    #[test]
    fn ptxas_takes_the_kernel() {
        warpguard_testkit::assemble(include_str!("counts.ptx"), "sm_75").unwrap();
    }
}

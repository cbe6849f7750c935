//! The device memory of the views, and the kernels of `kernels.cu` that work on it.

use crate::Difference;
use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::layout::{self, SNAPSHOT_OFFSET, VIEW_HEADER, VIEWS};
use warpguard_device::{Device, Dim3, GrowingArea, KernelId, LaunchShape, Result};
use warpguard_passes::block_replay::{LINE, ViewHeader, ViewRecord};

pub const KERNELS: &str = include_str!("kernels.ptx");
const THREADS: u64 = 128;
/// A launch has about so many blocks for each SM at most. Their threads loop over the rest.
const BLOCKS_PER_SM: u64 = 32;
/// The most jobs of one launch in sparse views.
pub const MOST_JOBS: u64 = 1 << 24;
/// The numbers of views that a kernel has a row of blocks for lie before those jobs.
pub const ROWS: u64 = layout::VIEW_JOBS;
pub const JOBS: u64 = ROWS + (1 << 20);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Kernel {
    SelectBlocks,
    ListWritten,
    PrepareJobs,
    FinishJobs,
    MakeWhole,
    FindCorrupted,
    ListPrivate,
    FollowWrite,
    Compare,
}

/// View 0 has no memory, and its record says that it has halted. So its jobs do nothing.
pub struct ViewMemory {
    pub extent: Range<u64>,
    /// The host's copy of what lies at [`VIEW_HEADER`].
    pub header: ViewHeader,
    pub records: Vec<ViewRecord>,
    /// The list of private lines, and the room for the next one.
    lists: [GrowingArea; 2],
    views: GrowingArea,
    private_bits: GrowingArea,
    state: GrowingArea,
    jobs: GrowingArea,
    has_job: GrowingArea,
    first_written: GrowingArea,
    next_written: GrowingArea,
    tags: GrowingArea,
    totals: GrowingArea,
    compiled: HashMap<Kernel, KernelId>,
}

impl ViewMemory {
    pub fn new(extent: Range<u64>) -> ViewMemory {
        let view_size = extent.end - extent.start;
        ViewMemory {
            extent,
            header: ViewHeader { view_size, ..ViewHeader::default() },
            records: vec![ViewRecord { halt: 1, is_whole: 1, ..ViewRecord::default() }],
            lists: layout::VIEW_LINES.map(GrowingArea::at),
            views: GrowingArea::at(VIEWS.start + view_size),
            private_bits: GrowingArea::at(layout::VIEW_PRIVATE_BITS),
            state: GrowingArea::at(VIEW_HEADER),
            jobs: GrowingArea::at(ROWS),
            has_job: GrowingArea::at(layout::VIEW_HAS_JOB),
            first_written: GrowingArea::at(layout::VIEW_FIRST_WRITTEN),
            next_written: GrowingArea::at(layout::VIEW_NEXT_WRITTEN),
            tags: GrowingArea::at(layout::VIEW_TAGS),
            totals: GrowingArea::at(layout::VIEW_TOTALS),
            compiled: HashMap::new(),
        }
    }

    /// The lines of one view.
    pub fn lines(&self) -> u64 {
        self.header.view_size / LINE
    }

    /// Where a view has its copy of an address.
    pub fn address(&self, view: usize, address: u64) -> u64 {
        VIEWS.start + view as u64 * self.header.view_size + (address - self.extent.start)
    }

    /// Maps the memory of the views up to this one.
    pub fn reserve(&mut self, device: &dyn Device, last: usize) -> Result<()> {
        let (size, lines) = (self.header.view_size, (last as u64 + 1) * self.lines());
        self.next_written.reserve(device, size)?;
        self.private_bits.reserve(device, lines / 8)?;
        self.lists.iter_mut().try_for_each(|list| list.reserve(device, 4 * lines))?;
        self.views.reserve(device, last as u64 * size)
    }

    /// Makes room for the jobs of a launch with this many blocks. Returns the most that it may have.
    pub fn clear_jobs(&mut self, device: &dyn Device, blocks: u64) -> Result<u64> {
        let all = self.records.len() as u64 * blocks;
        self.jobs.reserve(device, JOBS - ROWS + 8 * all.min(MOST_JOBS))?;
        self.has_job.clear(device, all.div_ceil(32) * 4)?;
        self.first_written.clear(device, 4 * blocks).map(|()| all.min(MOST_JOBS))
    }

    /// The lines that were kept become the list.
    pub fn swap_lists(&mut self) {
        self.lists.swap(0, 1);
        self.header.line_count = std::mem::take(&mut self.header.kept_count);
    }

    pub fn upload(&mut self, device: &dyn Device) -> Result<()> {
        let mut bytes = self.header.to_bytes();
        self.records.iter().for_each(|record| record.write(&mut bytes));
        self.state.write(device, &bytes)
    }

    pub fn download(&mut self, device: &dyn Device) -> Result<()> {
        let mut bytes = vec![0; ViewHeader::SIZE + self.records.len() * ViewRecord::SIZE];
        device.read(VIEW_HEADER, &mut bytes)?;
        let (header, records) = bytes.split_first_chunk().expect("it starts with the header");
        self.header = ViewHeader::from_bytes(header);
        self.records = records.as_chunks().0.iter().map(ViewRecord::from_bytes).collect();
        Ok(())
    }

    /// Says which views the rows of the next launches stand for.
    pub fn set_rows(&mut self, device: &dyn Device, views: &[usize]) -> Result<()> {
        let jobs: Vec<u8> = views.iter().flat_map(|&view| (view as u64).to_le_bytes()).collect();
        self.jobs.write(device, &jobs)
    }

    /// Launches a kernel that loops over about `count` items.
    pub fn run(
        &mut self,
        device: &dyn Device,
        kernel: Kernel,
        count: u64,
        params: &[u64],
    ) -> Result<()> {
        self.launch(device, kernel, (JOBS, 1), count, params)
    }

    /// The same, for `count` items in each of these views.
    pub fn run_in(
        &mut self,
        device: &dyn Device,
        views: &[usize],
        (kernel, count): (Kernel, u64),
        params: &[u64],
    ) -> Result<()> {
        if views.is_empty() {
            return Ok(());
        }
        self.set_rows(device, views)?;
        self.launch(device, kernel, (ROWS, views.len() as u64), count, params)
    }

    fn launch(
        &mut self,
        device: &dyn Device,
        kernel: Kernel,
        (jobs, rows): (u64, u64),
        count: u64,
        params: &[u64],
    ) -> Result<()> {
        let id = match self.compiled.get(&kernel) {
            Some(id) => *id,
            None => {
                let module = warpguard_ptx::parse(KERNELS).expect("the tests parse it");
                *self
                    .compiled
                    .entry(kernel)
                    .or_insert(device.compile(&module, &kernel.to_string())?)
            }
        };
        let memory = [
            self.extent.start,
            self.extent.start + SNAPSHOT_OFFSET,
            self.lines(),
            VIEWS.start,
            layout::VIEW_PRIVATE_BITS,
            VIEW_HEADER,
            VIEW_HEADER + ViewHeader::SIZE as u64,
            self.lists[0].start(),
            self.lists[1].start(),
            jobs,
            MOST_JOBS,
            layout::VIEW_HAS_JOB,
            layout::VIEW_FIRST_WRITTEN,
            layout::VIEW_NEXT_WRITTEN,
            layout::OWNERS.start,
            layout::BOUNDS,
            layout::SHARES_MEMORY,
        ];
        let params: Vec<u8> =
            memory.iter().chain(params).flat_map(|word| word.to_le_bytes()).collect();
        let most = (BLOCKS_PER_SM * u64::from(device.info().sm_count)).div_ceil(rows);
        let grid = Dim3::new(count.div_ceil(THREADS).clamp(1, most) as u32, rows as u32, 1);
        device.launch(id, &LaunchShape::new(grid, Dim3::new(THREADS as u32, 1, 1)), &params)
    }

    /// Compares the words of a range in each view with the arena. `tags` has one for each two bytes, or one
    /// for all. `limits` has the absolute and relative tolerance of floats, and then of integers.
    /// A view gets `None` if only the host can compare its data.
    pub fn compare(
        &mut self,
        device: &dyn Device,
        views: &[usize],
        (address, len): (u64, u64),
        tags: &[u8],
        limits: [f64; 4],
    ) -> Result<Vec<Option<Difference>>> {
        self.tags.reserve(device, len / 2)?;
        match *tags {
            [tag] => device.fill(layout::VIEW_TAGS, len / 2, u32::from_le_bytes([tag; 4]))?,
            _ => device.write(layout::VIEW_TAGS, tags)?,
        }
        let mut totals = vec![[[0; 8]; 6]; views.len()];
        self.totals.clear(device, size_of_val(&totals[..]) as u64)?;
        let range = [address - self.extent.start, len / 4, layout::VIEW_TAGS];
        let params = [&range[..], &limits.map(f64::to_bits), &[layout::VIEW_TOTALS]].concat();
        self.run_in(device, views, (Kernel::Compare, len / 4), &params)?;
        device.read(layout::VIEW_TOTALS, totals.as_flattened_mut().as_flattened_mut())?;
        let difference = |words: [[u8; 8]; 6]| {
            let [elements, intolerable, not_float, max_abs, max_rel, needs_host] =
                words.map(u64::from_le_bytes);
            let [max_abs, max_rel] = [max_abs, max_rel].map(f64::from_bits);
            (needs_host == 0).then_some(Difference {
                elements,
                intolerable,
                not_float,
                max_abs,
                max_rel,
            })
        };
        Ok(totals.into_iter().map(difference).collect())
    }
}

//! Runs a launch without a fault, and reads from the access map which blocks accessed which words.

use super::delta::{Delta, Line};
use super::memory::{PIECE, gather, words};
use crate::{Injector, LaunchMode, SandboxedLaunch};
use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::layout::{self, CONTROL, PAGE, dirty_byte, mirror};
use warpguard_device::pages::Reconcile;
use warpguard_device::{Device, Dim3, GrowingArea, Result};
use warpguard_passes::block_replay::{AccessMap, Cell, LINE};
use warpguard_passes::instrument::BuildKind;
use warpguard_passes::replicate::Prologue;
use warpguard_passes::sandbox::{ControlField, KernelParams};

/// The most blocks of a launch that can be traced.
pub const MOST_BLOCKS: u64 = 1 << 24;
/// The most private lines of one trial.
pub const MOST_PRIVATE: usize = 4096;
/// The most lines in the footprints of all blocks together.
const MOST_KNOWN: usize = 1 << 21;
/// With more fuel than this, a block may loop for so long that the CPU device starts others beside it.
const LONG_BLOCK_FUEL: u64 = 1 << 21;

/// Owns the device memory in which launches trace their accesses.
pub struct TraceRecorder {
    pub access_map: AccessMap,
    /// The program's memory in each mirror.
    mirrors: Vec<Range<u64>>,
    /// The number that the next launch's block 0 has in the map. Lower numbers are of earlier
    /// launches, so the map seldom needs clearing.
    epoch: u32,
    cells: GrowingArea,
    bounds: GrowingArea,
    conflicts: GrowingArea,
    block_numbers: GrowingArea,
}

/// The accesses of one launch. While it is in use, the arena holds memory as the launch left it,
/// and the snapshot as the launch found it.
pub struct AccessTrace<'a> {
    pub device: &'a dyn Device,
    pub access_map: AccessMap,
    pub epoch: u32,
    pub grid: Dim3,
    /// Whether the CPU device runs the blocks one after another, in the order of their numbers.
    pub in_turn: bool,
    /// The pages that the launch wrote, in ascending order.
    pub pages: Vec<u64>,
    /// For each block, not 0 if it shares a written word with another block.
    conflicts: Vec<u8>,
}

/// The access map's entries for some lines: for each word the first block that accessed it, and for
/// each line the bounds of the blocks that shared it.
pub struct LineAccesses {
    lines: Vec<u64>,
    cells: Vec<Line>,
    bounds: Vec<[u8; 16]>,
}

/// The lines that a block writes, in ascending order, each with a bit for each written word.
pub type Footprint = Vec<(u64, u16)>;

impl TraceRecorder {
    pub fn new(
        device: &dyn Device,
        access_map: AccessMap,
        extent: &Range<u64>,
        mirrors: u32,
    ) -> Result<Self> {
        let mirrors =
            (0..mirrors).map(mirror).map(|offset| extent.start + offset..extent.end + offset);
        let [mut cells, mut bounds, conflicts, block_numbers] =
            [layout::OWNERS.start, layout::BOUNDS, layout::SHARES_MEMORY, layout::BLOCK_POSITIONS]
                .map(GrowingArea::at);
        cells.reserve(device, access_map.size)?;
        bounds.reserve(device, access_map.size / 4)?;
        Ok(TraceRecorder {
            access_map,
            mirrors: mirrors.collect(),
            epoch: 1,
            cells,
            bounds,
            conflicts,
            block_numbers,
        })
    }

    /// Runs the launch and traces it. `logical_blocks` is the most logical blocks that it may
    /// number.
    pub fn record<'a>(
        &mut self,
        device: &'a dyn Device,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        logical_blocks: u64,
    ) -> Result<AccessTrace<'a>> {
        let (grid, access_map) = (launch.grid(), self.access_map);
        let blocks = grid.count() as u32;
        if self.epoch + blocks >= Cell::NUMBERS {
            self.cells.clear(device, access_map.size)?;
            self.bounds.clear(device, access_map.size / 4)?;
            self.epoch = 1;
        }
        let epoch = self.epoch;
        self.epoch += blocks;
        let commit = Reconcile::Commit { sum: CONTROL + ControlField::Digest.offset() };
        self.mirrors.iter().try_for_each(|range| device.reconcile(range.clone(), commit))?;
        self.conflicts.clear(device, blocks.into())?;
        self.block_numbers.clear(device, 4 * logical_blocks)?;
        let in_turn = launch.limits.fuel <= LONG_BLOCK_FUEL
            && !launch.role.prologue.is_some_and(Prologue::claims);
        let mut trace = AccessTrace {
            device,
            access_map,
            epoch,
            grid,
            in_turn,
            pages: Vec::new(),
            conflicts: Vec::new(),
        };
        injector.launch(
            device,
            &launch.with_build(BuildKind::AccessTrace),
            LaunchMode::BlockReplay(trace.params()),
        )?;

        trace.conflicts.resize(blocks as usize, 0);
        device.read(layout::SHARES_MEMORY, &mut trace.conflicts)?;
        for Range { start, end } in self.mirrors.iter().cloned() {
            let mut marks = vec![0; ((end - start) / PAGE) as usize];
            device.read(dirty_byte(start), &mut marks)?;
            let pages = (start..).step_by(PAGE as usize).zip(marks);
            trace.pages.extend(pages.filter(|(_, mark)| *mark != 0).map(|(page, _)| page));
        }
        Ok(trace)
    }
}

impl AccessTrace<'_> {
    fn height(&self) -> u32 {
        self.grid.y * self.grid.z
    }

    /// The parameters with which a kernel finds the access map.
    pub fn params(&self) -> KernelParams {
        KernelParams {
            origin: self.access_map.origin,
            stride: self.access_map.stride,
            epoch: self.epoch.into(),
            width: self.grid.x.into(),
            height: self.height().into(),
            ..KernelParams::default()
        }
    }

    /// For each of these logical blocks, which are in ascending order, the block of the real grid
    /// that ran it; `None` if none did.
    pub fn physical_blocks(&self, logical: impl Iterator<Item = u64>) -> Result<Vec<Option<u32>>> {
        let entries =
            gather(self.device, logical.map(|block| layout::BLOCK_POSITIONS + 4 * block))?;
        Ok(entries.into_iter().map(|entry| u32::from_le_bytes(entry).checked_sub(1)).collect())
    }

    /// Reads the access map's entries for every line that one of the deltas has.
    pub fn accesses<'d>(&self, deltas: impl Iterator<Item = &'d Delta>) -> Result<LineAccesses> {
        let mut lines: Vec<u64> = deltas.flat_map(Delta::lines).map(|(line, _)| *line).collect();
        lines.sort_unstable();
        lines.dedup();
        let cells = gather(self.device, lines.iter().map(|line| self.access_map.cell(*line)))?;
        let bounds = gather(self.device, lines.iter().map(|line| self.access_map.bounds(*line)))?;
        Ok(LineAccesses { lines, cells, bounds })
    }

    /// The blocks that may access a corrupted word, in ascending order; `None` if there are more
    /// than `most`.
    pub fn affected(
        &self,
        accesses: &LineAccesses,
        delta: &Delta,
        most: usize,
    ) -> Option<Vec<u32>> {
        let (mut blocks, mut seen) = (Vec::new(), Vec::new());
        for (line, bits) in delta.lines() {
            let at = accesses.lines.binary_search(line).ok()?;
            let cells = words(&accesses.cells[at]).zip(words(bits)).filter(|(_, bits)| *bits != 0);
            let mut shared = false;
            for (cell, first) in
                cells.filter_map(|(cell, _)| Some((Cell(cell), Cell(cell).first(self.epoch)?)))
            {
                blocks.extend(Some(first).filter(|block| blocks.last() != Some(block)));
                shared |= cell.is_shared();
            }
            let bounds = &accesses.bounds[at];
            if shared && !seen.contains(bounds) {
                seen.push(*bounds);
                let (columns, rows) = self.rectangle(bounds)?;
                (columns.len() * rows.len() <= most).then_some(())?;
                blocks.extend(
                    rows.flat_map(|row| {
                        columns.clone().map(move |column| row * self.grid.x + column)
                    }),
                );
            }
        }
        blocks.sort_unstable();
        blocks.dedup();
        (blocks.len() <= most).then_some(blocks)
    }

    /// The columns and rows of the grid that hold all blocks which shared a line.
    fn rectangle(&self, bounds: &[u8; 16]) -> Option<(Range<u32>, Range<u32>)> {
        let mut sides = words(bounds).map(|side| side.checked_sub(self.epoch));
        let mut range = |size: u32| {
            let (last, from_end) = (sides.next()??, sides.next()??);
            Some(size - 1 - from_end..last + 1)
        };
        range(self.grid.x).zip(range(self.height()))
    }

    /// The footprints of those `blocks` that can be replayed alone: they share no written word, and
    /// write few enough lines.
    pub fn footprints(&self, blocks: impl Iterator<Item = u32>) -> Result<HashMap<u32, Footprint>> {
        let free = blocks.filter(|block| self.conflicts[*block as usize] == 0);
        let mut all: HashMap<u32, Footprint> = free.map(|block| (block, Vec::new())).collect();
        let (mut known, mut piece) = (0, Vec::new());
        for run in self.pages.chunk_by(|a, b| a + PAGE == *b && !b.is_multiple_of(PIECE)) {
            if all.is_empty() {
                break;
            }
            piece.resize(run.len() * PAGE as usize, 0);
            self.device.read(self.access_map.cell(run[0]), &mut piece)?;
            for (line, cells) in (run[0]..).step_by(LINE as usize).zip(piece.chunks(LINE as usize))
            {
                let mut word = 0;
                for same in cells.as_chunks::<4>().0.chunk_by(|a, b| a == b) {
                    let mask = (((1u32 << same.len()) - 1) << word) as u16;
                    word += same.len();
                    let Some(block) = Cell(u32::from_le_bytes(same[0])).owner(self.epoch) else {
                        continue;
                    };
                    let Some(footprint) = all.get_mut(&block) else { continue };
                    if let Some((_, words)) = footprint.last_mut().filter(|(last, _)| *last == line)
                    {
                        *words |= mask;
                    } else if footprint.len() < MOST_PRIVATE && known < MOST_KNOWN {
                        footprint.push((line, mask));
                        known += 1;
                    } else {
                        known -= footprint.len();
                        all.remove(&block);
                    }
                }
            }
        }
        Ok(all)
    }
}

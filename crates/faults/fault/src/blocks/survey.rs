//! Runs a launch without a fault, and reads from the atlas what its blocks have touched.

use super::delta::{Delta, Line};
use super::memory::{PIECE, Room, gather, words};
use crate::{Injector, LaunchMode, SandboxedLaunch};
use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::layout::{self, CONTROL, PAGE, dirty_byte, mirror};
use warpguard_device::pages::Reconcile;
use warpguard_device::{Device, Dim3, Result};
use warpguard_passes::block_replay::{AccessMap, Cell, LINE};
use warpguard_passes::instrument::BuildKind;
use warpguard_passes::replicate::Prologue;
use warpguard_passes::sandbox::{ControlField, KernelParams};

/// The most blocks of a launch.
pub const MOST_BLOCKS: u64 = 1 << 24;
/// The most lines that one trial has to itself, and that are known of all blocks together.
pub const MOST_PRIVATE: usize = 4096;
const MOST_KNOWN: usize = 1 << 21;
/// With more fuel than this, a block may loop for so long that the CPU device starts others beside it.
const LONG: u64 = 1 << 21;

pub struct Surveyor {
    pub atlas: AccessMap,
    /// The program's memory in each mirror.
    mirrors: Vec<Range<u64>>,
    epoch: u32,
    cells: Room,
    bounds: Room,
    tangled: Room,
    seats: Room,
}

/// The arena holds what the launch has left, and the snapshot what it found.
pub struct Survey<'a> {
    pub device: &'a dyn Device,
    pub atlas: AccessMap,
    pub epoch: u32,
    pub grid: Dim3,
    /// The CPU device runs its blocks one after another, in the order of their numbers.
    pub in_turn: bool,
    /// The pages that it has written, in order.
    pub pages: Vec<u64>,
    tangled: Vec<u8>,
}

/// Who has touched some lines.
pub struct Touchers {
    lines: Vec<u64>,
    cells: Vec<Line>,
    bounds: Vec<[u8; 16]>,
}

/// The lines that a block writes, in order, with a bit for each word.
pub type Footprint = Vec<(u64, u16)>;

impl Surveyor {
    pub fn new(
        device: &dyn Device,
        atlas: AccessMap,
        extent: &Range<u64>,
        mirrors: u32,
    ) -> Result<Self> {
        let mirrors = (0..mirrors).map(mirror).map(|own| extent.start + own..extent.end + own);
        let [mut cells, mut bounds, tangled, seats] =
            [layout::OWNERS.start, layout::BOUNDS, layout::TANGLED, layout::SEATS].map(Room::at);
        cells.reserve(device, atlas.size)?;
        bounds.reserve(device, atlas.size / 4)?;
        Ok(Surveyor { atlas, mirrors: mirrors.collect(), epoch: 1, cells, bounds, tangled, seats })
    }

    /// `seats` is the most logical blocks that the launch may number.
    pub fn survey<'a>(
        &mut self,
        device: &'a dyn Device,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        seats: u64,
    ) -> Result<Survey<'a>> {
        let (grid, atlas) = (launch.grid(), self.atlas);
        let blocks = grid.count() as u32;
        if self.epoch + blocks >= Cell::NUMBERS {
            self.cells.clear(device, atlas.size)?;
            self.bounds.clear(device, atlas.size / 4)?;
            self.epoch = 1;
        }
        let epoch = self.epoch;
        self.epoch += blocks;
        let commit = Reconcile::Commit { sum: CONTROL + ControlField::Digest.offset() };
        self.mirrors.iter().try_for_each(|own| device.reconcile(own.clone(), commit))?;
        self.tangled.clear(device, blocks.into())?;
        self.seats.clear(device, 4 * seats)?;
        let in_turn =
            launch.limits.fuel <= LONG && !launch.role.prologue.is_some_and(Prologue::claims);
        let mut survey =
            Survey { device, atlas, epoch, grid, in_turn, pages: Vec::new(), tangled: Vec::new() };
        injector.launch(
            device,
            &launch.with_build(BuildKind::AccessTrace),
            LaunchMode::BlockReplay(survey.params()),
        )?;

        survey.tangled.resize(blocks as usize, 0);
        device.read(layout::TANGLED, &mut survey.tangled)?;
        for Range { start, end } in self.mirrors.iter().cloned() {
            let mut marks = vec![0; ((end - start) / PAGE) as usize];
            device.read(dirty_byte(start), &mut marks)?;
            let pages = (start..).step_by(PAGE as usize).zip(marks);
            survey.pages.extend(pages.filter(|(_, mark)| *mark != 0).map(|(page, _)| page));
        }
        Ok(survey)
    }
}

impl Survey<'_> {
    fn height(&self) -> u32 {
        self.grid.y * self.grid.z
    }

    pub fn params(&self) -> KernelParams {
        KernelParams {
            origin: self.atlas.origin,
            stride: self.atlas.stride,
            epoch: self.epoch.into(),
            width: self.grid.x.into(),
            height: self.height().into(),
            ..KernelParams::default()
        }
    }

    /// The block of the grid that each of these logical ones, which are in order, has run in.
    pub fn seats(&self, logical: impl Iterator<Item = u64>) -> Result<Vec<Option<u32>>> {
        let seats = gather(self.device, logical.map(|own| layout::SEATS + 4 * own))?;
        Ok(seats.into_iter().map(|own| u32::from_le_bytes(own).checked_sub(1)).collect())
    }

    pub fn touchers<'d>(&self, deltas: impl Iterator<Item = &'d Delta>) -> Result<Touchers> {
        let mut lines: Vec<u64> = deltas.flat_map(Delta::lines).map(|(line, _)| *line).collect();
        lines.sort_unstable();
        lines.dedup();
        let cells = gather(self.device, lines.iter().map(|line| self.atlas.cell(*line)))?;
        let bounds = gather(self.device, lines.iter().map(|line| self.atlas.bounds(*line)))?;
        Ok(Touchers { lines, cells, bounds })
    }

    /// The blocks, in order, that may touch a word which differs; `None` if there are more than `most`.
    pub fn affected(&self, touchers: &Touchers, delta: &Delta, most: usize) -> Option<Vec<u32>> {
        let (mut blocks, mut seen) = (Vec::new(), Vec::new());
        for (line, bits) in delta.lines() {
            let at = touchers.lines.binary_search(line).ok()?;
            let cells = words(&touchers.cells[at]).zip(words(bits)).filter(|(_, bits)| *bits != 0);
            let mut shared = false;
            for (cell, first) in
                cells.filter_map(|(own, _)| Some((Cell(own), Cell(own).first(self.epoch)?)))
            {
                blocks.extend(Some(first).filter(|own| blocks.last() != Some(own)));
                shared |= cell.is_shared();
            }
            let bounds = &touchers.bounds[at];
            if shared && !seen.contains(bounds) {
                seen.push(*bounds);
                let (columns, rows) = self.rectangle(bounds)?;
                (columns.len() * rows.len() <= most).then_some(())?;
                blocks.extend(
                    rows.flat_map(|row| columns.clone().map(move |own| row * self.grid.x + own)),
                );
            }
        }
        blocks.sort_unstable();
        blocks.dedup();
        (blocks.len() <= most).then_some(blocks)
    }

    fn rectangle(&self, bounds: &[u8; 16]) -> Option<(Range<u32>, Range<u32>)> {
        let mut sides = words(bounds).map(|own| own.checked_sub(self.epoch));
        let mut range = |size: u32| {
            let (last, from_end) = (sides.next()??, sides.next()??);
            Some(size - 1 - from_end..last + 1)
        };
        range(self.grid.x).zip(range(self.height()))
    }

    /// For those of the blocks that can be replayed: they share no written word, and write few enough.
    pub fn footprints(&self, blocks: impl Iterator<Item = u32>) -> Result<HashMap<u32, Footprint>> {
        let free = blocks.filter(|own| self.tangled[*own as usize] == 0);
        let mut all: HashMap<u32, Footprint> = free.map(|own| (own, Vec::new())).collect();
        let (mut known, mut piece) = (0, Vec::new());
        for run in self.pages.chunk_by(|a, b| a + PAGE == *b && !b.is_multiple_of(PIECE)) {
            if all.is_empty() {
                break;
            }
            piece.resize(run.len() * PAGE as usize, 0);
            self.device.read(self.atlas.cell(run[0]), &mut piece)?;
            for (line, cells) in (run[0]..).step_by(LINE as usize).zip(piece.chunks(LINE as usize))
            {
                let mut word = 0;
                for same in cells.as_chunks::<4>().0.chunk_by(|a, b| a == b) {
                    let mask = (((1u32 << same.len()) - 1) << word) as u16;
                    word += same.len();
                    let Some(block) = Cell(u32::from_le_bytes(same[0])).owner(self.epoch) else {
                        continue;
                    };
                    let Some(own) = all.get_mut(&block) else { continue };
                    if let Some((_, words)) = own.last_mut().filter(|(last, _)| *last == line) {
                        *words |= mask;
                    } else if own.len() < MOST_PRIVATE && known < MOST_KNOWN {
                        own.push((line, mask));
                        known += 1;
                    } else {
                        known -= own.len();
                        all.remove(&block);
                    }
                }
            }
        }
        Ok(all)
    }
}

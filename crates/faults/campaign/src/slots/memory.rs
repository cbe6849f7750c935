//! The slots themselves: copies of the program's memory, and the graphs that run in them.
//!
//! A run starts by copying what the tail writes from the machine's own memory. The rest, such as a
//! network's weights, is copied only once, and is [compared](SlotMemory::is_intact) now and then.

use super::tail::{Site, Tail};
use std::ops::Range;
use warpguard_device::layout::{GRANULE, PAGE, SLOT_DATA, SLOTS};
use warpguard_device::native::{Call, GraphId, Place};
use warpguard_device::{self as device, Backing, Device, Dim3, KernelId, LaunchShape, RangeSet};
use warpguard_error::Result;
use warpguard_fault::Limits;
use warpguard_replay::{BlackBoxes, Machine};

const FEWEST: u64 = 4;
const MOST: u64 = 32;
/// There are about enough slots for one launch in each to take this long together.
const BUSY_NANOS: u64 = 250_000;
/// All memory of a campaign stays within this share of the device's, in percent. Four copies belong
/// to its two machines.
const MEMORY_PERCENT: u64 = 70;
/// Written ranges that lie closer than this are copied as one.
const GAP: u64 = 256 << 10;
/// Slots lie a multiple of this apart, so that a pointer's lower half stays the same.
const SPACING: u64 = 1 << 32;

pub struct Slot {
    pub offset: u64,
    results: u64,
    black_boxes: BlackBoxes,
    /// The graph that starts a run, and that of each segment.
    pub reset: Option<GraphId>,
    pub segments: Vec<GraphId>,
}

impl Slot {
    pub fn site(&self) -> Site<'_> {
        Site { offset: self.offset, results: self.results, black_boxes: &self.black_boxes }
    }
}

pub struct SlotMemory<'s> {
    pub tail: Tail<'s>,
    pub slots: Vec<Slot>,
    /// Whole pages that hold all that the tail is known to write.
    pub written: RangeSet,
    /// The hash of each other page.
    others: Vec<u64>,
    /// The digest at each of the tail's borders, without a fault.
    pub digests: Vec<u64>,
    /// Where the slots have their digests, and their results. Each lies right after the one before.
    sums: u64,
    pub results: u64,
    digest: KernelId,
}

impl<'s> SlotMemory<'s> {
    /// `None` if there is no room for two slots.
    pub fn new(
        machine: &mut Machine<'s>,
        tail: Tail<'s>,
        written: RangeSet,
        limits: Limits,
    ) -> Result<Option<Self>> {
        let (script, Machine { device, black_boxes, .. }) = (tail.script, &mut *machine);
        let (Range { start, end }, launches) =
            (script.extent.clone(), &script.launches[tail.first_launch..]);
        let mean = launches.iter().map(|launch| launch.nanos).sum::<u64>() / launches.len() as u64;
        let base = start / SPACING * SPACING;
        let stride = (end - base).next_multiple_of(SPACING);
        let room =
            (device.info().memory / 100 * MEMORY_PERCENT).saturating_sub(4 * script.memory());
        let count = (BUSY_NANOS / mean.max(1))
            .clamp(FEWEST, MOST)
            .min(room / (script.memory() + tail.results));
        let count = count.min((SLOTS.end - SLOTS.start) / stride);
        let sums = SLOT_DATA + tail.uploaded;
        let results = sums + 8 * MOST;
        let map = |range| match device.map(range, Backing::Device) {
            Err(device::Error::OutOfMemory(_)) => Ok(false),
            other => other.map(|()| true),
        };
        let (mut slots, has_data) = (
            Vec::new(),
            map(SLOT_DATA..(results + count * tail.results).next_multiple_of(GRANULE))?,
        );
        for number in (0..count).filter(|_| has_data) {
            let offset = SLOTS.start + number * stride - base;
            if !map(start + offset..end + offset)? {
                break;
            }
            slots.push(Slot {
                offset,
                results: results + number * tail.results,
                black_boxes: black_boxes.duplicate(&**device, script)?,
                reset: None,
                segments: Vec::new(),
            });
        }
        if slots.len() < 2 {
            return Ok(None);
        }
        tail.upload(&**device)?;
        for slot in &mut slots {
            for steps in tail.borders.windows(2) {
                let work = &mut || {
                    (steps[0]..steps[1])
                        .try_for_each(|step| tail.start(&**device, slot.site(), step))
                };
                let graph = device.native().capture(work)?;
                slot.segments.push(graph);
            }
        }
        let module = warpguard_ptx::parse(include_str!("digest.ptx")).expect("the tests parse it");
        let (digest, others, digests) =
            (device.compile(&module, "digest")?, Vec::new(), Vec::new());
        let mut memory =
            SlotMemory { tail, slots, written, others, digests, sums, results, digest };
        memory.refresh(machine, limits).map(|()| Some(memory))
    }

    /// Copies all memory to the slots, and learns what runs without a fault give.
    pub fn refresh(&mut self, machine: &mut Machine<'s>, limits: Limits) -> Result<()> {
        let (script, mut written) = (self.tail.script, RangeSet::default());
        self.written.insert(script.variable_copies.clone());
        for range in self.written.ranges() {
            let previous =
                written.ranges().last().map(|last| last.end).filter(|end| range.start < end + GAP);
            written.insert(
                previous.unwrap_or(range.start / PAGE * PAGE)..range.end.next_multiple_of(PAGE),
            );
        }
        self.written = written;
        machine.seek(self.tail.first_launch, limits)?;
        let device = machine.device.native();
        self.others = self.hash_others(device, 0)?;
        for slot in &mut self.slots {
            device.copy(script.extent.start + slot.offset, script.extent.start, script.memory())?;
            let reset = device.capture(&mut || {
                let copy = |range: &Range<u64>| {
                    device.copy(range.start + slot.offset, range.start, range.end - range.start)
                };
                self.written.ranges().iter().try_for_each(copy)?;
                slot.black_boxes.distribute_state(device)
            })?;
            slot.reset.replace(reset).inspect(|old| device.free_graph(*old));
        }
        self.digests.clear();
        for steps in self.tail.borders.windows(2) {
            self.start_digest(&*machine.device, 0, &machine.black_boxes, self.sums)?;
            self.digests.push(self.read_digests(&*machine.device)?[0]);
            script.steps[steps[0]..steps[1]]
                .iter()
                .try_for_each(|step| machine.step(step, limits))?;
        }
        Ok(())
    }

    fn hash_others(&self, device: &dyn Device, offset: u64) -> device::Result<Vec<u64>> {
        let hash =
            |range: Range<u64>| device.hash_pages(range.start + offset, range.end - range.start);
        let hashes = self.written.missing(&self.tail.script.extent).into_iter().map(hash);
        Ok(hashes.collect::<device::Result<Vec<_>>>()?.concat())
    }

    /// Whether runs have left all other pages alone. If not, those count as written from now on, and
    /// the slots need a [refresh](Self::refresh).
    pub fn is_intact(&mut self, device: &dyn Device) -> Result<bool> {
        let (others, mut changed) = (self.written.missing(&self.tail.script.extent), Vec::new());
        for slot in &self.slots {
            let pages = others.iter().flat_map(|range| range.clone().step_by(PAGE as usize));
            let hashes = self.hash_others(device, slot.offset)?.into_iter().zip(&self.others);
            changed.extend(
                pages.zip(hashes).filter(|(_, (now, before))| now != *before).map(|(page, _)| page),
            );
        }
        changed.iter().for_each(|&page| self.written.insert(page..page + PAGE));
        Ok(changed.is_empty())
    }

    /// Starts to sum up a slot's memory and variables, for [`read_digests`](Self::read_digests).
    pub fn start_slot_digest(&self, device: &dyn Device, number: usize) -> device::Result<()> {
        let slot = &self.slots[number];
        self.start_digest(device, slot.offset, &slot.black_boxes, self.sums + 8 * number as u64)
    }

    fn start_digest(
        &self,
        device: &dyn Device,
        offset: u64,
        black_boxes: &BlackBoxes,
        sum: u64,
    ) -> device::Result<()> {
        const THREADS: u64 = 256;
        device.fill(sum, 8, 0)?;
        black_boxes.collect(device, offset)?;
        for &Range { start, end } in self.written.ranges() {
            let count = (end - start) / 8;
            let blocks = count.div_ceil(8 * THREADS).min(8 * u64::from(device.info().sm_count));
            let shape =
                LaunchShape::new(Dim3::new(blocks as u32, 1, 1), Dim3::new(THREADS as u32, 1, 1));
            let params = [start + offset, count, start, sum].map(u64::to_le_bytes);
            device.native().call(
                &Call { kernel: self.digest, shape, cluster: None, params: params.as_flattened() },
                Place::Anywhere,
            )?;
        }
        Ok(())
    }

    pub fn read_digests(&self, device: &dyn Device) -> device::Result<[u64; MOST as usize]> {
        let mut sums = [[0; 8]; MOST as usize];
        device.read(self.sums, sums.as_flattened_mut()).map(|()| sums.map(u64::from_le_bytes))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn ptxas_takes_the_digest() {
        warpguard_testkit::assemble(include_str!("digest.ptx"), "sm_75").unwrap();
    }
}

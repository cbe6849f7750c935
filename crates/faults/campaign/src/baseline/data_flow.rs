//! Which launches read the results of which, and which of them the host's reads depend on.
//!
//! One replay runs kernels that [note](warpguard_passes::writers) which launch last wrote each
//! word, and whose words each launch loads. Where that leaves a dependence unknown, it is assumed.

use super::Baseline;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use warpguard_device::layout::{COUNTS, SNAPSHOT_OFFSET};
use warpguard_device::{Device, Error, KernelId};
use warpguard_error::Result;
use warpguard_fault::LaunchMode;
use warpguard_passes::writers::{self, Record, WORD};
use warpguard_recording::Op;
use warpguard_replay::{Call, Kernel, Machine, Read, Script, Step};

/// The most bytes that are fetched at once.
const PIECE: u64 = 4 << 20;
/// A launch that can't be traced may read anything. Searching all memory for the writers that it
/// can still see is worth its cost only after a kernel has run this often.
const WORTH_A_SEARCH: u32 = 4;

/// The flow of data in one replay without a fault.
pub(super) struct DataFlow {
    /// For each launch, the later launches that used its words.
    records: Vec<Record>,
    trace: Trace,
}

impl DataFlow {
    /// Uses the machine's snapshot as the map of writers, and leaves the machine rewound. The
    /// writer of each word is kept only for the reads in `kept`.
    pub fn trace(
        machine: &mut Machine,
        baseline: &Baseline,
        kept: &BTreeSet<usize>,
    ) -> Result<DataFlow> {
        let script = machine.script;
        let builds = compile(&*machine.device, script);
        let table = Record::SIZE * (script.launch_count() + 1);
        machine.rewind()?;
        machine.clear()?;
        machine.injector.counts.clear(&*machine.device, table.div_ceil(8))?;
        let mut trace = Trace { read: vec![false; script.launches.len()], ..Trace::default() };
        for step in &script.steps {
            let device = &*machine.device;
            match *step {
                Step::Change(ref op) => trace.change(device, op)?,
                Step::Read(index) => {
                    let read = &script.reads[index];
                    let mut runs = Vec::new();
                    let is_kept = kept.contains(&index);
                    trace.mark_read(device, read.address..read.address + read.len, |run| {
                        runs.extend(is_kept.then_some(run))
                    })?;
                    trace.runs_of_reads.push(runs);
                }
                Step::Launch(index) => {
                    let call = script.launches[index].call();
                    if call.map_or(Ok(false), |call| launch(device, &builds, call, index))? {
                        trace.traced.end = index + 1;
                        continue;
                    }
                    trace.untraced_launch(device, script, index)?;
                    if let Some(call) = call {
                        trace.untraced_calls.insert(index);
                        machine.launch(call, baseline.limits(script, index), LaunchMode::Plain)?;
                    }
                }
            }
        }
        let mut bytes = vec![0; table as usize];
        machine.device.read(COUNTS, &mut bytes)?;
        machine.rewind()?;
        let records = bytes.chunks(Record::SIZE as usize).skip(1).map(Record::from_bytes).collect();
        Ok(DataFlow { records, trace })
    }

    /// For each launch, whether nothing reads its results, as with all but the last launch of a
    /// timing loop. A launch counts as read if the host reads a word that it wrote, or a launch
    /// that is itself read does.
    pub fn unread(&self, script: &Script, baseline: &Baseline) -> Vec<bool> {
        let kernel = |launch: usize| script.launches[launch].kernel();
        let state = |launch: usize| (kernel(launch), baseline.launches[launch].digest);
        let mut read = self.trace.read.clone();
        for (launch, record) in self.records.iter().enumerate().rev() {
            // A launch that stores nothing may be a check, which stores only when it finds something.
            let is_live = !record.wrote
                || record.incomplete
                || kernel(launch).is_some_and(|kernel| script.kernels[kernel].prints)
                || record.readers.iter().any(|reader| read[*reader])
                // A launch that writes part of a word passes the rest of it on to its own readers,
                // unless it merely repeats this launch.
                || record.partial_writers.iter().any(|writer| read[*writer] && state(*writer) != state(launch));
            read[launch] |= is_live;
        }
        read.into_iter().map(|read| !read).collect()
    }

    /// The launches of each kernel for which `is_source` is true, and all launches that may depend on
    /// their results.
    pub fn dependents<'a>(&'a self, script: &'a Script, is_source: &[bool]) -> Dependents<'a> {
        let mut depends = vec![false; self.records.len()];
        let mut any_so_far = false;
        // The launch after which the data of a source may be anywhere.
        let mut lost_at = usize::MAX;
        for (launch, record) in self.records.iter().enumerate() {
            depends[launch] |=
                script.launches[launch].kernel().is_some_and(|kernel| is_source[kernel]);
            any_so_far |= depends[launch];
            let has_unknown_readers = record.incomplete || self.trace.copied.contains(&launch);
            if depends[launch] && has_unknown_readers
                || any_so_far && self.trace.untraced_calls.contains(&launch)
            {
                lost_at = launch;
                break;
            }
            for user in record.readers.iter().chain(&record.partial_writers) {
                depends[*user] |= depends[launch];
            }
        }
        Dependents { depends, lost_at, reads: &script.reads, runs: &self.trace.runs_of_reads }
    }
}

/// A set of launches, which tells which data of the kept reads comes from them.
pub(super) struct Dependents<'a> {
    /// For each launch, whether it is in the set.
    depends: Vec<bool>,
    /// After this launch, all data counts as coming from the set.
    lost_at: usize,
    reads: &'a [Read<'a>],
    runs: &'a [Vec<Run>],
}

impl Dependents<'_> {
    /// Whether one of the launches may have written what this read got at `address`.
    pub fn wrote(&self, read: usize, address: u64) -> bool {
        let runs = &self.runs[read];
        let run = runs.get(runs.partition_point(|run| run.addresses.end <= address));
        self.reads[read].after > self.lost_at
            || run.is_some_and(|run| run.addresses.contains(&address) && self.depends[run.writer])
    }

    /// Whether one of the launches is known to have written any of this read's data.
    pub fn wrote_any(&self, read: usize) -> bool {
        self.runs[read].iter().any(|run| self.depends[run.writer])
    }
}

/// Neighbouring words that one launch was the last to write.
struct Run {
    addresses: Range<u64>,
    writer: usize,
}

/// Compiles each kernel's tracing build, on all cores. A kernel that can't be traced gets `None`.
fn compile(device: &dyn Device, script: &Script) -> Vec<Option<KernelId>> {
    let layout = writers::Layout {
        memory: script.extent.clone(),
        map_offset: SNAPSHOT_OFFSET,
        table: COUNTS,
        loads: script.launches.len() > 1,
    };
    let build = |kernel: &Kernel| {
        let silent =
            warpguard_passes::silence((!kernel.uses_wgmma).then(|| kernel.prepared.clone())?);
        device.compile(&writers::trace_writers(silent, &layout).to_ptx(), &kernel.name).ok()
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    warpguard_fault::in_parallel(cores, &script.kernels, build)
}

/// Launches the tracing build, and returns whether that was possible. It may need more registers
/// than the launch's shape allows.
fn launch(
    device: &dyn Device,
    builds: &[Option<KernelId>],
    call: &Call,
    index: usize,
) -> Result<bool> {
    let Some(build) = builds[call.kernel as usize] else { return Ok(false) };
    device.fill(COUNTS, WORD, index as u32 + 1)?;
    device.reserve_stack(call.stack_limit)?;
    match device.launch(build, &call.shape, &call.params) {
        Err(Error::InvalidLaunch(_) | Error::Unsupported(_)) => Ok(false),
        launched => Ok(launched.map(|()| true)?),
    }
}

/// The host's side of the replay that traces writers.
#[derive(Default)]
struct Trace {
    /// For each launch, whether the host or a launch that isn't traced reads it.
    read: Vec<bool>,
    /// The launches since the latest that wasn't traced.
    traced: Range<usize>,
    /// For each of the host's reads, the writers of its words; empty unless the read is kept.
    runs_of_reads: Vec<Vec<Run>>,
    /// The launches that ran, but with a build that notes neither loads nor stores.
    untraced_calls: BTreeSet<usize>,
    /// The launches whose words were moved by an unaligned copy, which the map can't follow.
    copied: BTreeSet<usize>,
}

impl Trace {
    /// Applies the host's change to memory and to the map of writers.
    fn change(&mut self, device: &dyn Device, op: &Op<&[u8]>) -> Result<()> {
        op.store(device)?;
        let Some((address, len)) = op.written().filter(|_| self.traced.end > 0) else {
            return Ok(());
        };
        match *op {
            Op::Copy { to, from, len } if (to | from | len) % WORD == 0 => {
                return Ok(device.copy(to + SNAPSHOT_OFFSET, from + SNAPSHOT_OFFSET, len)?);
            }
            Op::Copy { from, len, .. } => {
                let mut writers = BTreeSet::new();
                self.mark_read(device, from..from + len, |run| _ = writers.insert(run.writer))?;
                self.copied.extend(writers);
            }
            _ => {}
        }
        let (start, end) = (address.next_multiple_of(WORD), (address + len) / WORD * WORD);
        if start < end {
            device.fill(start + SNAPSHOT_OFFSET, end - start, 0)?;
        }
        Ok(())
    }

    /// Marks the last writer of each word in `range` as read. `visit` gets those words, in order.
    fn mark_read(
        &mut self,
        device: &dyn Device,
        range: Range<u64>,
        mut visit: impl FnMut(Run),
    ) -> Result<()> {
        let (start, end) = (range.start / WORD * WORD, range.end.next_multiple_of(WORD));
        let mut writers = Vec::new();
        for piece in (start..end).step_by(PIECE as usize) {
            writers.resize(((end - piece).min(PIECE) / WORD) as usize, [0; WORD as usize]);
            device.read(piece + SNAPSHOT_OFFSET, writers.as_flattened_mut())?;
            let mut addresses = piece..piece;
            for same in writers.chunk_by(|a, b| a == b) {
                addresses = addresses.end..addresses.end + WORD * same.len() as u64;
                let writer = (u32::from_le_bytes(same[0]) as usize).checked_sub(1);
                if let Some(writer) = writer.filter(|writer| *writer < self.read.len()) {
                    self.read[writer] = true;
                    visit(Run { addresses: addresses.clone(), writer });
                }
            }
        }
        Ok(())
    }

    /// Marks a launch that isn't traced as read, with all launches whose results it may see.
    fn untraced_launch(
        &mut self,
        device: &dyn Device,
        script: &Script,
        index: usize,
    ) -> Result<()> {
        let since = std::mem::replace(&mut self.traced, index + 1..index + 1);
        let mut runs = HashMap::<u32, u32>::new();
        let calls = script.launches[since.clone()].iter().filter_map(|launch| launch.call());
        calls.for_each(|call| *runs.entry(call.kernel).or_default() += 1);
        self.read[index] = true;
        if runs.values().any(|count| *count >= WORTH_A_SEARCH) {
            return self.mark_read(device, script.extent.clone(), drop);
        }
        self.read[since].fill(true);
        Ok(())
    }
}

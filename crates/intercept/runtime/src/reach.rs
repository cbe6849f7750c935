//! Finds the host memory that a launch reaches, before it runs.
//!
//! Most pinned and registered memory only serves copies, and tracking it would cost a comparison of
//! all of it at each launch. So a buffer joins the log only when there is a hint that kernels use
//! it: a pointer into it in a launch's parameters or in data for the device, or an access in a dry
//! run. If a kernel reaches a buffer without any hint, the [view](crate::view) detects that and
//! ends the program.
//!
//! A kernel gets a dry run for each new pointer into or between pinned buffers, and at its first
//! launch if the snapshot is small. Where no dry run is possible, a pointer between buffers makes
//! all pinned buffers join the log.

use crate::view::Accessed;
use crate::{Kernel, Kind, Reach, Result, Runtime};
use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use warpguard_device::layout::{BASE, ORIGIN, PROGRAM_END, SNAPSHOT_OFFSET};
use warpguard_device::{self as device, Backing, KernelId, LaunchShape, RangeSet};
use warpguard_ir::analysis::Scheduling;
use warpguard_passes::Watch;

/// With no hint that a kernel uses pinned memory, it gets a dry run only if the snapshot for that
/// has at most this many bytes.
const CHEAP_COPY: u64 = 256 << 20;
/// A pointer this near a pinned buffer may be meant for it, as one for indices that start at 1 is.
pub const NEAR: u64 = 2048;

/// What the runtime knows about which host memory kernels may use.
///
/// A hint is the start of a pinned buffer that a pointer has led into, or a pointer that lies among
/// the host's buffers but in none of them.
#[derive(Default)]
pub struct ReachHints {
    /// The hints from data that the host has given to the device.
    in_memory: BTreeSet<u64>,
    /// The part of the dry runs' snapshot that is mapped, in the arena's addresses.
    snapshot: RangeSet,
    /// The user has said that kernels may reach all pinned and registered memory.
    pub everything: bool,
    /// Black boxes are supervised. They have no dry run and nothing watches their accesses, so packed
    /// pointers count too, and those to a buffer's end or just before its start.
    pub has_black_boxes: bool,
}

/// The dry runs of one kernel.
#[derive(Default)]
pub struct DryRuns {
    /// For each dry run so far, the hints in its parameters and the number of hints in memory.
    done: BTreeSet<(Vec<u64>, usize)>,
    /// Whether a dry run has found a hidden buffer. The kernel's pointers then don't tell what it
    /// reaches, so every launch gets a dry run.
    found_any: bool,
}

/// The aligned 64-bit words of data that lies at `address`.
pub fn words(address: u64, data: &[u8]) -> impl Iterator<Item = u64> {
    let aligned = data.get((address.wrapping_neg() % 8) as usize..).unwrap_or_default();
    aligned.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

impl Runtime {
    /// From now on, every kernel is taken to reach all pinned and registered memory.
    pub fn share_all_pinned_memory(&mut self) {
        self.hints.everything = true;
    }

    /// Gives a function that finds, in data at an address, the words that may lead to host memory
    /// which kernels can't reach yet.
    fn scanner(&self) -> impl Fn(u64, &[u8]) -> Vec<u64> + use<> {
        let pinned = (!self.journal.view.hidden.is_empty()).then_some(BASE..=ORIGIN);
        let spans = [pinned, self.span_of_registrations()];
        let has_black_boxes = self.hints.has_black_boxes;
        move |address, data| {
            let packed = if has_black_boxes { data } else { &[] };
            let in_span = |span| {
                let all = words(address, data).chain(words(address + 4, packed));
                all.filter(move |word| RangeInclusive::contains(span, word))
            };
            spans.iter().flatten().flat_map(in_span).collect()
        }
    }

    /// Lets kernels reach the pinned buffer that holds `address`, if there is one.
    pub(crate) fn expose(&mut self, address: u64) -> Result<()> {
        self.fetch_flag_at(address)?;
        self.host.expose(&mut self.journal, address)
    }

    /// Lets kernels reach the buffers that these pointers point into, and returns the hints among
    /// them.
    fn follow(&mut self, pointers: Vec<u64>) -> Result<Vec<u64>> {
        let mut hints = Vec::new();
        for pointer in pointers {
            if !Runtime::is_ours(pointer) {
                self.copy_registrations_at(pointer)?;
                continue;
            }
            self.expose(pointer)?;
            if self.hints.has_black_boxes {
                let ahead = self.journal.view.hidden.range(pointer..pointer + NEAR).next();
                let ahead = ahead.map(|(&start, _)| start);
                ahead.into_iter().chain([pointer - 1]).try_for_each(|near| self.expose(near))?;
            }
            match self.host.pointer(pointer) {
                Some(buffer) => hints.extend((buffer.kind == Kind::Pinned).then_some(buffer.start)),
                None => hints.push(pointer),
            }
        }
        Ok(hints)
    }

    /// Follows the pointers in a launch's parameters, and returns the hints among them.
    pub(crate) fn follow_parameters(&mut self, params: &[u8]) -> Result<Vec<u64>> {
        self.review_registrations()?;
        self.follow(self.scanner()(0, params))
    }

    /// Follows the pointers in data that kernels see at `address`.
    pub(crate) fn follow_data(&mut self, address: u64, data: &[u8]) -> Result<()> {
        let hints = self.follow(self.scanner()(address, data))?;
        self.hints.in_memory.extend(hints);
        Ok(())
    }

    /// Logs what the host has written to any buffer that kernels can reach.
    pub(crate) fn log_host_writes(&mut self) -> Result<()> {
        loop {
            let (reachable, mut next) = (self.journal.view.shared.len(), 0);
            while let Some(buffer) = self.host.shadows.next_changed(next) {
                next = buffer.end;
                self.log_host_writes_in(buffer)?;
            }
            // What was written may point to further buffers.
            if self.journal.view.shared.len() == reachable {
                return Ok(());
            }
        }
    }

    /// Logs what the host has written in a part of one such buffer. Any other range is ignored.
    pub(crate) fn log_host_writes_in(&mut self, range: Range<u64>) -> Result<()> {
        if range.start >= ORIGIN {
            return Ok(());
        }
        let (scan, mut pointers) = (self.scanner(), Vec::new());
        let collect = |address, data: &[u8]| pointers.extend(scan(address, data));
        self.host.shadows.log_writes(&mut self.journal, range, collect)?;
        let hints = self.follow(pointers)?;
        self.hints.in_memory.extend(hints);
        Ok(())
    }

    /// Lets a launch reach the pinned buffers that it uses without a plain pointer to them. `hints`
    /// are those from its parameters.
    pub(crate) fn expose_reached(
        &mut self,
        kernel: &Kernel,
        shape: &LaunchShape,
        params: &[u8],
        hints: Vec<u64>,
    ) -> Result<()> {
        if self.journal.view.hidden.is_empty() {
            return Ok(());
        }
        let reached = match self.journal.with_supervisor(|supervisor, _| Ok(supervisor.reach()))? {
            Reach::Recorded(buffers) => buffers,
            Reach::Everything => self.hidden_buffers(),
            _ if self.hints.everything => self.hidden_buffers(),
            Reach::Pointers => self.reached_by_pointers(&hints),
            Reach::DryRun => self.reached_in_dry_run(kernel, shape, params, hints)?,
        };
        for &buffer in &reached {
            self.expose(buffer)?;
        }
        if reached.is_empty() { Ok(()) } else { self.log_host_writes() }
    }

    pub(crate) fn hidden_buffers(&self) -> Vec<u64> {
        self.journal.view.hidden.keys().copied().collect()
    }

    /// All hidden buffers if some pointer lies between buffers, since an offset may take it into
    /// any. Otherwise none.
    fn reached_by_pointers(&self, hints: &[u64]) -> Vec<u64> {
        let mut all = hints.iter().chain(&self.hints.in_memory);
        let is_between_buffers = all.any(|hint| self.host.pointer(*hint).is_none());
        if is_between_buffers { self.hidden_buffers() } else { Vec::new() }
    }

    /// The hidden buffers that the launch accesses in a dry run, if one is needed and possible.
    fn reached_in_dry_run(
        &mut self,
        kernel: &Kernel,
        shape: &LaunchShape,
        params: &[u8],
        hints: Vec<u64>,
    ) -> Result<Vec<u64>> {
        let (ranges, in_memory) = (self.dry_run_ranges(), self.hints.in_memory.len());
        let size: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let is_worth_it = size <= CHEAP_COPY || hints.len() + in_memory > 0;
        let Some(build) = self.build(kernel).filter(|_| is_worth_it) else { return Ok(Vec::new()) };
        let id = build.id;
        if !build.dry_runs.done.insert((hints.clone(), in_memory)) && !build.dry_runs.found_any {
            return Ok(Vec::new());
        }
        // A kernel that polls may wait for a host thread, whose write would never reach the
        // snapshot.
        if Scheduling::of(&build.module).polls {
            return Ok(self.reached_by_pointers(&hints));
        }
        let accessed = match self.dry_run(id, shape, params) {
            Ok(accessed) => accessed,
            // The real launch meets the same error, unless there is only no room for the copy.
            Err(
                device::Error::OutOfMemory(_)
                | device::Error::InvalidLaunch(_)
                | device::Error::Unsupported(_),
            ) => return Ok(self.reached_by_pointers(&hints)),
            Err(other) => return Err(other.into()),
        };
        let hidden = accessed.iter().filter_map(|access| self.journal.view.hidden_on(access.page));
        let mut reached: Vec<u64> = hidden.collect();
        reached.dedup();
        if let Some(build) = self.build(kernel) {
            build.dry_runs.found_any |= !reached.is_empty();
        }
        Ok(reached)
    }

    /// The memory that a covered kernel can reach.
    fn dry_run_ranges(&self) -> Vec<Range<u64>> {
        let arena = self.journal.memory.arena();
        let distant = arena.areas().iter().filter(|area| area.end <= PROGRAM_END).cloned();
        distant.chain([arena.extent()]).collect()
    }

    /// Runs a launch on a snapshot of all memory, so that it changes nothing, and prints nothing.
    fn dry_run(
        &mut self,
        kernel: KernelId,
        shape: &LaunchShape,
        params: &[u8],
    ) -> device::Result<Vec<Accessed>> {
        let (device, view) = (self.journal.platform.device(), &self.journal.view);
        for range in self.dry_run_ranges() {
            for part in self.hints.snapshot.missing(&range) {
                let moved = part.start + SNAPSHOT_OFFSET..part.end + SNAPSHOT_OFFSET;
                device.map(moved, Backing::Device)?;
                self.hints.snapshot.insert(part);
            }
            device.copy(range.start + SNAPSHOT_OFFSET, range.start, range.end - range.start)?;
        }
        let how = Some(Watch::PagesOfSnapshot);
        view.begin_launch(how)?;
        device.launch(view.build(kernel, how)?, shape, params)?;
        view.accessed()
    }
}

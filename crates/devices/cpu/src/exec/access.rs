//! Checked loads, stores and atomics.
//!
//! There are three paths. If each run of eight lanes has one address or consecutive ones, it is
//! checked and moved as one. If all lanes are in one region, they are checked against it at once.
//! Anything else, faults included, goes a lane at a time.
//!
//! Blocks on different threads may race on plain accesses, as they may on a GPU. These go through
//! [`racy`], and no value that is read ever decides what the host may touch without a check.

use super::context::{Context, ExecResult, Fault, Region};
use super::extensions::{Extensions, RUN};
use super::racy;
use super::registers::{Bits, Lane, blend, each_lane};
use super::vector::Handler;
use crate::machine::{
    LANES, LOCAL_WINDOW, PARAM_START, PARAM_WINDOW, SHARED_WINDOW, WINDOW_BITS, WORKSPACE,
    first_lane, lanes,
};
use crate::program::{Access, AddressSpace, Atomic, Class, Op};
use std::hint::black_box;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};
use warpguard_device::FaultKind;

/// With no more active lanes than this, going a lane at a time is faster.
const FEW_LANES: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// Which element the next lane of a run takes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Same,
    Next,
}

/// The handler that loads a `T` from the address in the first input, which is an `A`.
pub fn load<A: Bits, T: Lane>(extensions: Extensions) -> Handler {
    extensions.handler(
        #[inline(always)]
        |extensions, context, op, on| {
            if let Some((starts, step)) = context.runs::<A, T>(extensions, op, on, Direction::Read)
            {
                let mut runs = [[T::from_lane(Default::default()); RUN]; LANES / RUN];
                // SAFETY: `runs` has checked the range of each run.
                unsafe {
                    match step {
                        Step::Same => {
                            for (run, start) in runs.iter_mut().zip(starts) {
                                *run = racy::read_repeated(extensions, start);
                            }
                        }
                        Step::Next => {
                            for (run, start) in runs.iter_mut().zip(starts) {
                                *run = racy::read_run(extensions, start);
                            }
                        }
                    }
                }
                let values = each_lane(|lane| runs[lane / RUN][lane % RUN].to_lane());
                context.registers.set_row(op.outputs[0], values, u32::MAX);
                return Ok(());
            }
            let Some((host, offsets)) = context.locate::<A, T>(extensions, op, on, Direction::Read)
            else {
                return load_lanes::<T>(context, op, on);
            };
            // Offsets are cheaper to read from memory than to extract from vectors.
            let offsets = black_box(&offsets);
            // SAFETY: `locate` has checked the range and the alignment of every offset.
            let values = unsafe { racy::gather::<A, T>(extensions, host, offsets) };
            context.registers.set_row(op.outputs[0], values, on);
            Ok(())
        },
    )
}

/// The handler that stores the second input as a `T`. Of lanes with the same address, the highest
/// wins.
pub fn store<A: Bits, T: Lane>(extensions: Extensions) -> Handler {
    extensions.handler(
        #[inline(always)]
        |extensions, context, op, on| {
            let values = context.registers.row(op.inputs[1]);
            if let Some((starts, step)) = context.runs::<A, T>(extensions, op, on, Direction::Write)
            {
                for (start, values) in starts.into_iter().zip(values.as_chunks::<RUN>().0) {
                    // SAFETY: `runs` has checked the range and the alignment of each run.
                    unsafe {
                        match step {
                            Step::Same => racy::write(start, 0, T::from_lane(values[RUN - 1])),
                            Step::Next => {
                                racy::write_run(extensions, start, values.map(T::from_lane))
                            }
                        }
                    }
                }
                return Ok(());
            }
            let Some((host, offsets)) =
                context.locate::<A, T>(extensions, op, on, Direction::Write)
            else {
                return store_lanes::<T>(context, op, on);
            };
            for lane in lanes(on) {
                let value = T::from_lane(values[lane]);
                // SAFETY: `locate` has checked the range and the alignment of every offset.
                unsafe { racy::write(host, offsets[lane].into() as usize, value) }
            }
            Ok(())
        },
    )
}

#[inline(never)]
fn load_lanes<T: Lane>(context: &mut Context, op: &Op, on: u32) -> ExecResult {
    for lane in lanes(on) {
        let (at, _) = context.operand(op, lane, size_of::<T>() as u64, Direction::Read)?;
        // SAFETY: `operand` has checked the range and the alignment.
        let value = unsafe { racy::read::<T>(at, 0) };
        context.registers.set(op.outputs[0], lane, value.to_lane().into());
    }
    Ok(())
}

#[inline(never)]
fn store_lanes<T: Lane>(context: &mut Context, op: &Op, on: u32) -> ExecResult {
    for lane in lanes(on) {
        let (at, _) = context.operand(op, lane, size_of::<T>() as u64, Direction::Write)?;
        let value = T::from_lane(context.registers.row(op.inputs[1])[lane]);
        // SAFETY: `operand` has checked the range and the alignment.
        unsafe { racy::write(at, 0, value) };
    }
    Ok(())
}

impl Context<'_> {
    /// The region that `address` would lie in, and its state space.
    #[inline(always)]
    fn region(
        &self,
        space: AddressSpace,
        address: u64,
        direction: Direction,
    ) -> (Region, AddressSpace) {
        let params = if direction == Direction::Read { self.launch.params } else { Region::EMPTY };
        let within = |window: u64| address >> WINDOW_BITS == window >> WINDOW_BITS;
        let through = |window, region: Region| Region { start: region.start + window, ..region };
        match space {
            AddressSpace::Shared => return (self.shared, space),
            AddressSpace::Param if address >= PARAM_START.into() => return (params, space),
            AddressSpace::Local | AddressSpace::Param => return (self.local, AddressSpace::Local),
            AddressSpace::Global | AddressSpace::Generic => {}
        }
        if let Some(range) = self.launch.memory.around(address) {
            let host = self.launch.memory.host(range.start).cast();
            (Region::over(host, range.start, range.end - range.start), AddressSpace::Global)
        } else if space == AddressSpace::Generic && within(SHARED_WINDOW) {
            (through(SHARED_WINDOW, self.shared), AddressSpace::Shared)
        } else if space == AddressSpace::Generic && within(LOCAL_WINDOW) {
            (through(LOCAL_WINDOW, self.local), AddressSpace::Local)
        } else if within(PARAM_WINDOW) {
            (through(PARAM_WINDOW, params), AddressSpace::Param)
        } else if within(WORKSPACE) {
            (self.launch.workspace, AddressSpace::Global)
        } else {
            (Region::EMPTY, AddressSpace::Global)
        }
    }

    /// The fastest path: the host address at which each run of lanes starts. `None` unless all
    /// lanes make a valid access in one pattern.
    #[inline(always)]
    fn runs<A: Bits, T>(
        &self,
        extensions: Extensions,
        op: &Op,
        on: u32,
        direction: Direction,
    ) -> Option<([*mut u8; LANES / RUN], Step)> {
        if on != u32::MAX {
            return None;
        }
        let bases = self.registers.row::<A>(op.inputs[0]);
        let size = size_of::<T>() as u64;
        let (step, bytes) = if bases[0] == bases[1] { (Step::Same, 0) } else { (Step::Next, size) };
        let Access { offset, space, align } = Access::unpack(op.immediate);
        let misaligned = u64::from(align) - 1;
        let regular = match step {
            Step::Same => extensions.is_regular(bases, 0),
            Step::Next => size & misaligned == 0 && extensions.is_regular(bases, size),
        };
        if !regular {
            return None;
        }
        let address =
            |lane: usize| A::truncate(bases[lane].into().wrapping_add(offset as u64)).into();
        let (region, _) = self.region(space, address(0), direction);
        let last = region.len.checked_sub(size + bytes * (RUN as u64 - 1))?;
        let mut starts = [std::ptr::null_mut(); LANES / RUN];
        for (run, start) in starts.iter_mut().enumerate() {
            let offset = address(run * RUN).wrapping_sub(region.start);
            if offset > last || offset & misaligned != 0 {
                return None;
            }
            *start = region.host.wrapping_add(offset as usize);
        }
        (region.stride == 0).then_some((starts, step))
    }

    /// The second path: a host pointer and each lane's offset from it. `None` unless all active
    /// lanes make a valid access to one region. Inactive lanes get valid offsets too.
    #[inline(always)]
    fn locate<A: Bits, T>(
        &self,
        extensions: Extensions,
        op: &Op,
        on: u32,
        direction: Direction,
    ) -> Option<(*mut u8, [A; LANES])> {
        if on.count_ones() <= FEW_LANES {
            return None;
        }
        let Access { offset, space, align } = Access::unpack(op.immediate);
        let add = |a: A, b: u64| A::truncate(a.into().wrapping_add(b));
        let bases = self.registers.row::<A>(op.inputs[0]);
        let first = bases[first_lane(on)];
        let (region, _) = self.region(space, add(first, offset as u64).into(), direction);
        let last = region.len.checked_sub(size_of::<T>() as u64)?;
        let bias = (offset as u64).wrapping_sub(region.start);
        let mut offsets = each_lane(|lane| add(bases[lane], bias));
        if on != u32::MAX {
            offsets = blend(on, &offsets, &[add(first, bias); LANES]);
        }
        // An offset is in range if neither it nor its distance from the last one is negative.
        let sign = A::truncate(1 << (8 * size_of::<A>() - 1));
        let misaligned = A::truncate(u64::from(align) - 1);
        let wrong = each_lane(|lane| {
            let distance = A::truncate(last.wrapping_sub(offsets[lane].into()));
            offsets[lane] & (sign | misaligned) | distance & sign
        });
        if !extensions.is_zero(&wrong) {
            return None;
        }
        if region.stride != 0 {
            let stride = region.stride as u32;
            offsets = each_lane(|lane| add(offsets[lane], (lane as u32 * stride).into()));
        }
        Some((region.host, offsets))
    }

    /// The slowest path: checks one lane's address operand, and returns its host address and state
    /// space.
    #[inline]
    fn operand(
        &self,
        op: &Op,
        lane: usize,
        size: u64,
        direction: Direction,
    ) -> ExecResult<(*mut u8, AddressSpace)> {
        let access = Access::unpack(op.immediate);
        let mut address = self.registers.get(op.inputs[0], lane).wrapping_add(access.offset as u64);
        // The small state spaces have addresses of 32 bits, in a register of any size.
        let small = !matches!(access.space, AddressSpace::Global | AddressSpace::Generic);
        if small || op.inputs[0].class() == Class::Word {
            address &= u64::from(u32::MAX);
        }
        let lane_access =
            LaneAccess { space: access.space, address, size, align: access.align.into() };
        self.check(op, lane, lane_access, direction)
    }

    #[inline]
    fn check(
        &self,
        op: &Op,
        lane: usize,
        lane_access: LaneAccess,
        direction: Direction,
    ) -> ExecResult<(*mut u8, AddressSpace)> {
        let (region, space) = self.region(lane_access.space, lane_access.address, direction);
        let offset = lane_access.address.wrapping_sub(region.start);
        let inside = offset < region.len && lane_access.size <= region.len - offset;
        if !inside || lane_access.address & (lane_access.align - 1) != 0 {
            return Err(self.bad_access(
                op,
                lane,
                LaneAccess { space, ..lane_access },
                direction,
                inside,
            ));
        }
        Ok((region.host.wrapping_add((offset + lane as u64 * region.stride) as usize), space))
    }

    #[cold]
    fn bad_access(
        &self,
        op: &Op,
        lane: usize,
        lane_access: LaneAccess,
        direction: Direction,
        inside: bool,
    ) -> Box<Fault> {
        let (kind, problem) = match lane_access.space {
            _ if inside => (FaultKind::MisalignedAddress, "is misaligned"),
            AddressSpace::Shared => {
                (FaultKind::IllegalAddress, "is outside the block's shared memory")
            }
            AddressSpace::Local => {
                (FaultKind::IllegalAddress, "is outside the thread's local memory")
            }
            AddressSpace::Param if direction == Direction::Write => {
                (FaultKind::IllegalAddress, "is to the kernel's parameters")
            }
            AddressSpace::Param => {
                (FaultKind::IllegalAddress, "is outside the kernel's parameters")
            }
            _ => (FaultKind::IllegalAddress, "is to memory that isn't mapped"),
        };
        let verb = if direction == Direction::Read { "read" } else { "write" };
        let what = format!(
            "a {verb} of {} bytes at {:#x} {problem}",
            lane_access.align, lane_access.address
        );
        self.fault(kind, op, lane, what)
    }

    /// Reads an integer of 1, 4 or 8 bytes at a generic address.
    pub fn read_generic(&self, op: &Op, lane: usize, address: u64, size: u64) -> ExecResult<u64> {
        let lane_access = LaneAccess { space: AddressSpace::Generic, address, size, align: size };
        let (at, _) = self.check(op, lane, lane_access, Direction::Read)?;
        // SAFETY: `check` has checked the range.
        let byte = |offset| u64::from(unsafe { racy::read::<u8>(at, offset) });
        Ok((0..size as usize).rev().fold(0, |value, offset| value << 8 | byte(offset)))
    }

    /// Runs an atomic operation a lane at a time, from the lowest lane on.
    pub fn atomic(&mut self, atomic: &Atomic, op: &Op, on: u32) -> ExecResult {
        for lane in lanes(on) {
            let (at, space) = self.operand(op, lane, atomic.size.into(), Direction::Write)?;
            let operands = [1, 2].map(|index| self.registers.get(op.inputs[index], lane));
            let update = |old: u64| (atomic.update)(old, operands, space == AddressSpace::Global);
            macro_rules! apply {
                ($atomic:ty) => {{
                    // SAFETY: `operand` has checked the range and the alignment.
                    let cell = unsafe { <$atomic>::from_ptr(at.cast()) };
                    let (Ok(old) | Err(old)) =
                        cell.fetch_update(SeqCst, SeqCst, |old| Some(update(old as u64) as _));
                    old as u64
                }};
            }
            let old = match atomic.size {
                2 => apply!(AtomicU16),
                4 => apply!(AtomicU32),
                _ => apply!(AtomicU64),
            };
            if self.block.only_waits {
                let unused = 64 - 8 * atomic.size;
                self.block.only_waits = (update(old) ^ old) << unused == 0;
            }
            self.registers.set(op.outputs[0], lane, old);
        }
        Ok(())
    }
}

/// One lane's access to memory.
#[derive(Clone, Copy)]
struct LaneAccess {
    space: AddressSpace,
    address: u64,
    size: u64,
    align: u64,
}

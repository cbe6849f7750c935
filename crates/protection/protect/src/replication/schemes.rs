//! Turns one of the program's launches into the real launches of its replicas, for each [`Scheme`].
//!
//! The result is a list of *rounds*, which run one after another, and an [`Arrangement`], which
//! tells the `replicate` pass how the real blocks map to the program's. A scheme that can't protect
//! a launch refuses it, and names one that can.
//!
//! Under `half` and `srrs`, the SMs are divided into *sets*, and each real block *claims* work that
//! is meant for its set. Under `reshape`, the program's blocks are cut into *pieces*, of which a
//! real block may do several. [`warpguard_passes::replicate`] describes both.

use super::launch::{ReplicatedLaunch, Round};
use super::suspicion::set_size;
use super::tolerance::BufferTolerance;
use crate::builds::Builds;
use crate::kernel::Kernel;
use crate::{Build, Choice, Class, CpuCopies, Error, Policy, Reshaping, Result, Scheme};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::mirror;
use warpguard_device::{Device, DeviceInfo, Dim3, LaunchShape};
use warpguard_passes::Prepared;
use warpguard_passes::replicate::{
    Arrangement, Axis, KernelTraits, Options, ReplicaParams, placement, replicate, roots,
};
use warpguard_runtime::PtxLaunch;

/// The most that an SM of any GPU holds.
const REGISTERS_PER_SM: u64 = 65536;
const THREADS_PER_SM: u64 = 2048;
const BLOCKS_PER_SM: u64 = 32;
const WARP: u64 = 32;
const MAX_THREADS: u64 = 1024;
/// Claimed and reshaped blocks are numbered in 32 bits, with room for those to spare.
const MAX_BLOCKS: u64 = 1 << 29;

/// What was decided, for the summary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Decision {
    pub scheme: Scheme,
    pub class: Option<Class>,
    pub reshaping: Option<Reshaping>,
    pub note: Option<&'static str>,
}

/// The replica of each of the program's kernels, by its ID and the way in which it was rewritten.
pub type ReplicaBuilds = HashMap<(u32, Options), Arc<Build>>;

pub struct Planner<'a> {
    pub device: &'a dyn Device,
    pub builds: &'a mut Builds,
    pub replicas: &'a mut ReplicaBuilds,
    pub policy: &'a Policy,
    pub kernel: &'a Kernel,
    pub launch: PtxLaunch<'a>,
    pub choice: Choice,
    pub outputs: Option<Vec<Range<u64>>>,
    /// The SMs on which `half` and `srrs` place no blocks.
    pub avoided: Vec<u32>,
    /// By how many SMs `half` shifts its sets.
    pub rotation: u64,
}

impl Class {
    /// Of a launch of which an SM holds `resident` blocks.
    pub fn of(
        device: &DeviceInfo,
        shape: &LaunchShape,
        resident: u32,
        copies: u32,
        traits: &KernelTraits,
    ) -> Class {
        let (blocks, sms) = (shape.grid.count(), u64::from(device.sm_count));
        match () {
            () if blocks * u64::from(copies) > u64::from(resident) * sms => Class::Heavy,
            () if blocks <= sms && !traits.loops => Class::Short,
            () => Class::Friendly,
        }
    }
}

impl Choice {
    /// How a kernel is rewritten if all its 64-bit parameters are pointers, for people to read.
    pub fn typical_build(&self, prepared: &Prepared) -> Options {
        let traits = KernelTraits::of(prepared);
        let arrangement = match self.scheme {
            Scheme::Serial | Scheme::Streams | Scheme::Cpu => Arrangement::Whole,
            Scheme::Auto | Scheme::Half | Scheme::Srrs => Arrangement::Claimed,
            Scheme::RmtBlockX => Arrangement::Blocks(Axis::X),
            Scheme::RmtBlockY => Arrangement::Blocks(Axis::Y),
            Scheme::RmtThreadX => Arrangement::Threads(Axis::X),
            Scheme::RmtThreadY => Arrangement::Threads(Axis::Y),
            Scheme::Reshape => {
                Arrangement::Reshaped { looped: traits.can_loop(), divided: traits.can_divide() }
            }
        };
        let count = roots(prepared.kernel()).len();
        let pointers = (0..count).map(|bit| 1 << bit).sum();
        Options {
            arrangement,
            copies: self.protect.copies(),
            cooperative: false,
            pointers,
            outputs: None,
        }
    }
}

impl Planner<'_> {
    pub fn plan(
        mut self,
        tolerance: Option<BufferTolerance>,
    ) -> Result<(ReplicatedLaunch, Decision)> {
        let mut decision = self.decide()?;
        let (copies, mut blocks) = (self.copies(), self.launch.shape.grid.count());
        let mut threads = self.launch.shape.block.count();
        let (arrangement, rounds) = match decision.scheme {
            Scheme::Serial | Scheme::Auto => (Arrangement::Whole, self.one_by_one(|_| false)),
            Scheme::Streams => {
                (Arrangement::Whole, vec![self.side_by_side(self.launch.shape, self.base_params())])
            }
            Scheme::Cpu => (Arrangement::Whole, self.on_cpu()?),
            Scheme::Half => (Arrangement::Claimed, self.half()?),
            Scheme::Srrs => (Arrangement::Claimed, self.srrs()?),
            Scheme::RmtBlockX => self.by_block(Axis::X)?,
            Scheme::RmtBlockY => self.by_block(Axis::Y)?,
            Scheme::RmtThreadX => self.by_thread(Axis::X)?,
            Scheme::RmtThreadY => self.by_thread(Axis::Y)?,
            Scheme::Reshape => {
                let (arrangement, rounds, factors) = self.reshape()?;
                let (shape, params) = rounds[0].launches[0];
                (decision.reshaping, blocks, threads) =
                    (Some(factors), params.blocks, shape.block.count());
                (arrangement, rounds)
            }
        };
        if !self.avoided.is_empty() && arrangement != Arrangement::Claimed {
            decision.note = Some("its blocks aren't placed, so they may run on a suspect SM");
        }
        let traits = &self.kernel.traits;
        let launch = ReplicatedLaunch {
            name: self.kernel.name.as_str().into(),
            copies,
            build: self.build(arrangement)?,
            params: self.launch.params.to_vec(),
            rounds: rounds.into(),
            blocks,
            threads,
            first_block: 0,
            guarantees_diversity: arrangement == Arrangement::Claimed,
            traces_mismatch_to_sms: decision.scheme == Scheme::Half && self.policy.sample.is_some(),
            outputs: self.outputs,
            tolerance,
            prints: traits.prints,
            polls: traits.scheduling.polls,
        };
        Ok((launch, decision))
    }

    fn copies(&self) -> u32 {
        self.choice.protect.copies()
    }

    fn build(&mut self, arrangement: Arrangement) -> Result<Arc<Build>> {
        let options = Options {
            arrangement,
            copies: self.copies(),
            cooperative: self.launch.shape.cooperative,
            pointers: self.kernel.pointers(self.launch.params),
            outputs: self.outputs.as_ref().map(|outputs| outputs.len() as u32),
        };
        let code = self.launch.code;
        if let Some(build) = self.replicas.get(&(code.id, options)) {
            return Ok(build.clone());
        }
        let replica = replicate(code.prepared, &options).map_err(|refusal| {
            let name = &self.kernel.name;
            Error::Refused(format!(
                "`{name}` can't be replicated so: {refusal}; try `--scheme serial`"
            ))
        })?;
        let build = self.builds.add_replica(replica, options.outputs.is_some());
        self.replicas.insert((code.id, options), build.clone());
        Ok(build)
    }

    fn refuse<T>(&self, reason: impl std::fmt::Display, instead: Scheme) -> Result<T> {
        let (scheme, name) = (self.choice.scheme, &self.kernel.name);
        Err(Error::Refused(format!(
            "`{scheme}` can't protect `{name}`: {reason}. `--scheme {instead}` can"
        )))
    }

    /// Resolves `auto` to a scheme, and refuses a scheme under which the launch could hang.
    fn decide(&mut self) -> Result<Decision> {
        let plain = |scheme| Decision { scheme, class: None, reshaping: None, note: None };
        let (shape, scheme) = (self.launch.shape, self.choice.scheme);
        if shape.cooperative && !matches!(scheme, Scheme::Auto | Scheme::Serial | Scheme::Cpu) {
            return self
                .refuse("it is cooperative, so each copy needs the whole device", Scheme::Serial);
        }
        let in_turn = matches!(scheme, Scheme::Auto | Scheme::Serial | Scheme::Srrs | Scheme::Cpu);
        if !in_turn && self.may_starve()? {
            let reason = "its blocks may wait for each other, and the device can't hold all its copies at once";
            return self.refuse(reason, Scheme::Auto);
        } else if scheme != Scheme::Auto {
            return Ok(plain(scheme));
        }
        let cooperative = "it is cooperative, so its copies run in turn and may use the same SMs";
        if let Some(note) = shape.cooperative.then_some(cooperative).or(self.why_no_claims()) {
            return Ok(Decision { note: Some(note), ..plain(Scheme::Serial) });
        }
        let build = self.build(Arrangement::Claimed)?;
        let resident = self.builds.resources(self.device, &build, shape)?.resident;
        let class =
            Class::of(self.device.info(), &shape, resident, self.copies(), &self.kernel.traits);
        // Where all copies fit, one launch runs them at once. Where they don't, each may as well
        // have the whole device and its caches. But only `half` shows which SM is broken.
        let scheme =
            if class == Class::Heavy && (self.policy.sample.is_none() || self.may_starve()?) {
                Scheme::Srrs
            } else {
                Scheme::Half
            };
        Ok(Decision { class: Some(class), ..plain(scheme) })
    }

    /// Whether running the replicas at once could deadlock. That is so if the kernel may rely on
    /// all its blocks running together, as a barrier of its own making does, and its replicas don't
    /// all fit on the device. A grid that would never fit can't rely on that.
    fn may_starve(&mut self) -> Result<bool> {
        let (info, shape, traits) = (self.device.info(), self.launch.shape, &self.kernel.traits);
        let fits_alone = shape.grid.count() <= u64::from(info.sm_count) * most_resident(&shape);
        if !(fits_alone && traits.scheduling.polls && traits.loops) {
            return Ok(false);
        }
        let build = self.build(Arrangement::Whole)?;
        let resident = self.builds.resources(self.device, &build, shape)?.resident;
        Ok(Class::of(info, &shape, resident, self.copies(), traits) == Class::Heavy)
    }

    /// Why the blocks of this launch can't claim their work, if they can't.
    fn why_no_claims(&self) -> Option<&'static str> {
        let (info, shape) = (self.device.info(), self.launch.shape);
        let shared =
            self.kernel.traits.shared.map_or(0, |(bytes, _)| bytes).saturating_add(shape.shared);
        let most_sms =
            (placement::COUNTERS_SIZE - placement::FIRST_TICKET) / placement::TICKET_SIZE;
        match () {
            () if info.sm_count < self.copies() => {
                Some("the device has fewer SMs than there are copies, so they share some")
            }
            () if u64::from(info.sm_count) > most_sms => {
                Some("the device has too many SMs to place blocks on, so its copies may share some")
            }
            () if shape.grid.count() > MAX_BLOCKS => {
                Some("it has too many blocks to place, so its copies may use the same SMs")
            }
            () if shared.next_multiple_of(16) + 16 > info.max_shared => Some(
                "it leaves no shared memory for placing its blocks, so its copies may use the same SMs",
            ),
            () => None,
        }
    }

    fn base_params(&self) -> ReplicaParams {
        let LaunchShape { grid, block, shared, .. } = self.launch.shape;
        let [grid_x, grid_y, grid_z, block_x, block_y, block_z, shared] =
            [grid.x, grid.y, grid.z, block.x, block.y, block.z, shared].map(u64::from);
        let blocks = grid.count();
        ReplicaParams {
            grid_x,
            grid_y,
            grid_z,
            block_x,
            block_y,
            block_z,
            shared,
            blocks,
            ..ReplicaParams::default()
        }
    }

    fn each_replica(&self, common: ReplicaParams) -> impl Iterator<Item = ReplicaParams> + use<> {
        (0..self.copies()).map(move |replica| ReplicaParams {
            replica: replica.into(),
            offset: mirror(replica),
            witness: mirror(replica),
            ..common
        })
    }

    fn side_by_side(&self, shape: LaunchShape, common: ReplicaParams) -> Round {
        Round {
            launches: self.each_replica(common).map(|replica| (shape, replica)).collect(),
            on_cpu: false,
        }
    }

    fn one_by_one(&self, on_cpu: impl Fn(u64) -> bool) -> Vec<Round> {
        let round = |replica: ReplicaParams| Round {
            on_cpu: on_cpu(replica.replica),
            ..single_launch(self.launch.shape, replica)
        };
        self.each_replica(self.base_params()).map(round).collect()
    }

    fn on_cpu(&self) -> Result<Vec<Round>> {
        if let Some(reason) = &self.kernel.traits.approximate {
            return self.refuse(reason, Scheme::Auto);
        }
        let all = self.policy.cpu_copies == CpuCopies::All;
        let mut rounds = self.one_by_one(|replica| all || replica == 1);
        // The device's copies start first, so that they run while the processor does its own.
        rounds.sort_by_key(|round| round.on_cpu);
        Ok(rounds)
    }

    /// The launch for so many sets of SMs, which do `copies` copies of each block between them.
    fn claimed(&self, sets: u64, copies: u64) -> Result<(LaunchShape, ReplicaParams)> {
        if let Some(reason) = self.why_no_claims() {
            return self.refuse(reason.split(", so ").next().unwrap_or(reason), Scheme::Serial);
        }
        let (info, shape) = (self.device.info(), self.launch.shape);
        let (sms, blocks) = (u64::from(info.sm_count), shape.grid.count());
        let set_size = set_size(self.trusted(), sets);
        // This many blocks give each SM its share, if the device assigns them round-robin.
        let even = (copies * blocks).div_ceil(sets * set_size) * sms;
        let device_capacity = sms * most_resident(&shape);
        let launched = if info.round_robin { even } else { copies * blocks + device_capacity };
        // Two readings of the clock can be up to a tick further apart than the moments were.
        let tick = if info.architecture >= 90 { 32 } else { 1024 };
        let stagger = self.policy.stagger.as_nanos() as u64 + tick;
        let params = ReplicaParams {
            sms: self.trusted(),
            avoided: ReplicaParams::avoiding(&self.avoided),
            set_size,
            last_set: sets - 1,
            stagger,
            eager: if even < device_capacity { even } else { launched },
            ..self.base_params()
        };
        Ok((LaunchShape { grid: Dim3::new(launched as u32, 1, 1), ..shape }, params))
    }

    /// The number of SMs that are not avoided as suspects.
    fn trusted(&self) -> u64 {
        u64::from(self.device.info().sm_count) - self.avoided.len() as u64
    }

    /// One launch for all replicas, with a set of SMs for each.
    fn half(&self) -> Result<Vec<Round>> {
        let sets = u64::from(self.copies());
        let (shape, common) = self.claimed(sets, sets)?;
        Ok(vec![single_launch(
            shape,
            ReplicaParams {
                step: 1,
                set_replica: 1,
                busy_sets: sets,
                rotation: self.rotation,
                ..common
            },
        )])
    }

    /// A launch for each replica, in which each SM is a set. Each replica deals its blocks out from
    /// another SM on, so no block meets the same SM twice.
    fn srrs(&self) -> Result<Vec<Round>> {
        let sms = self.trusted();
        let (shape, common) = self.claimed(sms, 1)?;
        let common =
            ReplicaParams { step: sms, set_block: 1, busy_sets: sms.min(common.blocks), ..common };
        let apart = sms / u64::from(self.copies());
        let round = |replica: ReplicaParams| {
            single_launch(
                shape,
                ReplicaParams { rotation: sms - replica.replica * apart, ..replica },
            )
        };
        Ok(self.each_replica(common).map(round).collect())
    }

    fn by_block(&self, axis: Axis) -> Result<(Arrangement, Vec<Round>)> {
        let shape =
            LaunchShape { grid: self.stretch(self.launch.shape.grid, axis), ..self.launch.shape };
        if shape.validate().is_err() {
            let instead = if axis == Axis::Y { Scheme::RmtBlockX } else { Scheme::Serial };
            return self.refuse(
                format!("its grid would have {} blocks, more than CUDA allows", shape.grid),
                instead,
            );
        }
        Ok((
            Arrangement::Blocks(axis),
            vec![single_launch(shape, self.along(self.launch.shape.grid, axis))],
        ))
    }

    /// The parameters for replicas that lie along `axis`, each with this `size`.
    fn along(&self, size: Dim3, axis: Axis) -> ReplicaParams {
        ReplicaParams { witness: [size.x, size.y][axis as usize].into(), ..self.base_params() }
    }

    /// `size`, made long enough on `axis` for all replicas.
    fn stretch(&self, size: Dim3, axis: Axis) -> Dim3 {
        match axis {
            Axis::X => Dim3 { x: size.x.saturating_mul(self.copies()), ..size },
            Axis::Y => Dim3 { y: size.y.saturating_mul(self.copies()), ..size },
        }
    }

    fn by_thread(&self, axis: Axis) -> Result<(Arrangement, Vec<Round>)> {
        let (original, traits) = (self.launch.shape, &self.kernel.traits);
        let block = self.stretch(original.block, axis);
        let stride = traits
            .shared
            .map_or(0, |(fixed, align)| (fixed + original.shared).next_multiple_of(align));
        let (shared, most) = (stride * self.copies(), self.device.info().max_shared);
        // A replica has this many consecutive threads. Its warps stay whole only if that is a
        // multiple of the warp size.
        let consecutive =
            u64::from(original.block.x) * if axis == Axis::Y { original.block.y.into() } else { 1 };
        let of_warps = traits.warps.as_ref().filter(|_| !consecutive.is_multiple_of(WARP));
        let reason = match of_warps.or(traits.partial_barrier.as_ref()) {
            _ if block.count() > MAX_THREADS => format!(
                "its blocks would have {} threads, and {MAX_THREADS} is the most",
                block.count()
            ),
            _ if shared > most => format!(
                "its blocks would have {shared} bytes of shared memory, and {most} is the most"
            ),
            Some(refusal) => refusal.to_string(),
            None => {
                let params = ReplicaParams {
                    shared_stride: stride.into(),
                    ..self.along(original.block, axis)
                };
                return Ok((
                    Arrangement::Threads(axis),
                    vec![single_launch(LaunchShape { block, shared, ..original }, params)],
                ));
            }
        };
        self.refuse(reason, Scheme::RmtBlockX)
    }

    /// Makes the replicas small enough to run side by side. It divides blocks until an SM can hold
    /// one of each replica. It then gives each real block several pieces of work (*coarsening*),
    /// until each replica takes only its share of the blocks that the device holds.
    fn reshape(&mut self) -> Result<(Arrangement, Vec<Round>, Reshaping)> {
        let (mut shape, copies) = (self.launch.shape, u64::from(self.copies()));
        let (looped, threads) = (self.kernel.traits.can_loop(), shape.block.count());
        let whole = self.build(Arrangement::Reshaped { looped, divided: false })?;
        let registers = u64::from(self.builds.resources(self.device, &whole, shape)?.registers);
        let wanted = (copies * threads * registers)
            .div_ceil(REGISTERS_PER_SM)
            .max((copies * threads).div_ceil(THREADS_PER_SM));
        let size = threads.div_ceil(wanted).next_multiple_of(WARP);
        let pieces = if self.kernel.traits.can_divide() { threads.div_ceil(size) } else { 1 };
        if pieces > 1 {
            shape.block = Dim3::new(size as u32, 1, 1);
        }
        let arrangement = Arrangement::Reshaped { looped, divided: pieces > 1 };
        let build = self.build(arrangement)?;
        let resident = self.builds.resources(self.device, &build, shape)?.resident;
        let share = (u64::from(resident * self.device.info().sm_count) / copies).max(1);
        let end = shape.grid.count().saturating_mul(pieces);
        if end > MAX_BLOCKS {
            return self.refuse("it has too many blocks", Scheme::Streams);
        }
        let coarsening = end.div_ceil(share);
        let width = end.div_ceil(coarsening);
        let blocks = if looped { width } else { end };
        let round = |first: u64| {
            let grid = Dim3::new(width.min(blocks - first) as u32, 1, 1);
            let common = ReplicaParams { blocks, pieces, first, end, ..self.base_params() };
            self.side_by_side(LaunchShape { grid, ..shape }, common)
        };
        let rounds = (0..blocks).step_by(width as usize).map(round).collect();
        Ok((
            arrangement,
            rounds,
            Reshaping { coarsening: coarsening as u32, division: pieces as u32, looped },
        ))
    }
}

/// The blocks that an SM holds if only their threads limit it.
fn most_resident(shape: &LaunchShape) -> u64 {
    (THREADS_PER_SM / shape.block.count().next_multiple_of(WARP)).min(BLOCKS_PER_SM)
}

fn single_launch(shape: LaunchShape, params: ReplicaParams) -> Round {
    Round { launches: vec![(shape, params)], on_cpu: false }
}

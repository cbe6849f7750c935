//! A recording made ready for replay: its kernels prepared, and its operations as steps.

mod build;
mod hashes;

use crate::{Kernel, Labels, Uncovered};
use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use warpguard_device::{Arena, DeviceInfo, ElementType, LaunchShape};
use warpguard_error::{Error, Result};
use warpguard_passes::Placement;
use warpguard_protect::{Event, Protector};
use warpguard_ptx::{Module, plain_name};
use warpguard_recording::{NativeCall, Op, Recording};
use warpguard_runtime::image::native::Storage;
use warpguard_runtime::{Ptx, PtxLaunch};

/// The most bytes of a flag, rounded up as protection rounds allocations.
const FLAG_BYTES: u64 = 16;

/// A recording as a list of steps, which refer to its launches and reads.
pub struct Script<'r> {
    pub recording: &'r Recording,
    pub modules: Vec<(Module, Placement)>,
    pub kernels: Vec<Kernel>,
    /// The code of each module that runs as it is.
    pub native_modules: Vec<NativeModule<'r>>,
    pub steps: Vec<Step<'r>>,
    pub launches: Vec<ScriptLaunch<'r>>,
    pub reads: Vec<Read<'r>>,
    pub labels: Labels,
    /// What a campaign does with the black boxes that have a [call](ScriptLaunch::native).
    pub black_box_role: BlackBoxRole,
    /// All the memory that the program ever has, and then the copies of the black boxes' variables.
    pub extent: Range<u64>,
    pub variable_copies: Range<u64>,
    /// The largest call stack that the program asks for, if it does.
    pub stack_limit: Option<u32>,
    /// A hash of the kernels and the launches' shapes.
    pub code_hash: u32,
    /// A hash of all operations with their data.
    pub data_hash: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlackBoxRole {
    /// Their results are taken from the recording.
    Skipped,
    /// They run again on corrupted data.
    Followed,
    /// As `Followed`, and they take faults.
    Target,
}

pub enum Step<'r> {
    /// The host, or an opaque launch, changes or frees memory.
    Change(Op<&'r [u8]>),
    /// An index into the script's launches.
    Launch(usize),
    /// An index into the script's reads.
    Read(usize),
}

pub struct ScriptLaunch<'r> {
    /// The index of its step.
    pub step: usize,
    /// The time that it took when it was recorded.
    pub nanos: u64,
    pub work: Work<'r>,
    /// Present if it is opaque, and the device that recorded it can run it again.
    pub native: Option<NativeCall<&'r [u8]>>,
}

pub struct NativeModule<'r> {
    pub code: &'r [u8],
    /// The compute capability and the SMs of the device that recorded it.
    pub device: (u32, u32),
    /// Its variables, each with the addresses of its copy.
    pub variables: Vec<(String, Storage, Range<u64>)>,
}

/// What a launch runs.
pub enum Work<'r> {
    Kernel(Call<'r>),
    /// A launch that was recorded only by what it did to memory.
    Opaque(warpguard_recording::Opaque),
}

/// A launch of one of the script's kernels.
pub struct Call<'r> {
    pub kernel: u32,
    pub shape: LaunchShape,
    pub params: Cow<'r, [u8]>,
    /// The program's memory at that time.
    pub extent: Range<u64>,
    pub stack_limit: u32,
}

/// A read of device memory by the host.
pub struct Read<'r> {
    pub address: u64,
    pub len: u64,
    /// The data that the host got, if the recording has it.
    pub recorded: Option<&'r [u8]>,
    pub dtype: Option<ElementType>,
    pub name: Option<String>,
    /// The name of the buffer that holds it, if the program has given one.
    pub buffer: Option<String>,
    /// The shape of its buffer, if the program has named that and the read is of whole rows.
    pub shape: Vec<u64>,
    /// The number of launches before it.
    pub after: usize,
    /// Whether it only stands for a final buffer, in a program that reads no results.
    pub implied: bool,
}

impl<'r> ScriptLaunch<'r> {
    /// `None` if the launch is opaque.
    pub fn call(&self) -> Option<&Call<'r>> {
        match &self.work {
            Work::Kernel(call) => Some(call),
            Work::Opaque(_) => None,
        }
    }

    /// Its parameters, if the recording has them.
    pub fn params(&self) -> &[u8] {
        let native = self.native.as_ref().map(|call| call.params);
        self.call().map(|call| &*call.params).or(native).unwrap_or_default()
    }

    /// The index of its kernel among the script's; `None` if it is opaque.
    pub fn kernel(&self) -> Option<usize> {
        self.call().map(|call| call.kernel as usize)
    }
}

impl<'r> Script<'r> {
    /// Whether the host has looked up a variable that black boxes may write. A replay sets it to its
    /// recorded value before each launch, which would erase an error.
    pub fn host_shares_variables(&self) -> bool {
        self.launches.iter().filter_map(|launch| launch.native.as_ref()).any(|call| {
            let mut variables = self.native_modules[call.module as usize].variables.iter();
            !call.variables.is_empty()
                && variables.any(|(name, storage, _)| {
                    *storage != Storage::Constant && call.variables.contains_key(name)
                })
        })
    }

    /// The host buffers that kernels come to reach: the number of launches before that, and the
    /// address.
    pub fn exposures(&self) -> Vec<(u64, u64)> {
        let exposure = |(index, step): (usize, &Step)| {
            let Step::Change(Op::Expose { address }) = step else { return None };
            Some((self.launches.partition_point(|launch| launch.step < index) as u64, *address))
        };
        self.steps.iter().enumerate().filter_map(exposure).collect()
    }

    /// Tells a protector the ranges of a launch that it is about to be fed. Returns `false` if it must not
    /// be fed this event.
    pub fn prepare_protector(&self, protector: &mut Protector, event: &Event) -> bool {
        match *event {
            Event::Launch(_) => {
                protector.set_ranges(&self.labels.ranges[protector.launches() as usize])
            }
            // As in the program itself, a library's mapped flag is no reason to vote after each launch.
            Event::Changed(&Op::Expose { address })
                if self.black_box_role == BlackBoxRole::Target =>
            {
                return protector.allocation_size(address) > Some(FLAG_BYTES);
            }
            _ => {}
        }
        true
    }

    /// Whether faults can hit this launch.
    pub fn is_covered(&self, launch: &ScriptLaunch) -> bool {
        launch.call().is_some()
            || self.black_box_role == BlackBoxRole::Target && launch.native.is_some()
    }

    /// The mangled name of a launch's kernel.
    pub fn kernel_name(&self, launch: usize) -> &str {
        match &self.launches[launch].work {
            Work::Kernel(call) => &self.kernels[call.kernel as usize].name,
            Work::Opaque(opaque) => &opaque.name,
        }
    }

    /// The shortest of a kernel's plain name, signature and mangled name that no other kernel has.
    pub fn display_name(&self, kernel: usize) -> String {
        let (names, all) =
            (&self.kernels[kernel].spellings, self.kernels.iter().map(|other| &other.spellings));
        let is_unique =
            |form: &usize| all.clone().all(|other| other == names || other[*form] != names[*form]);
        names[(0..2).find(is_unique).unwrap_or(2)].clone()
    }

    /// The launch, as protection and the sandbox take it.
    pub fn ptx_launch<'a>(&'a self, call: &'a Call) -> PtxLaunch<'a> {
        let code = Ptx::new(call.kernel, &self.kernels[call.kernel as usize].prepared);
        PtxLaunch {
            stack_limit: call.stack_limit,
            ..PtxLaunch::new(code, call.shape, &call.params)
        }
    }

    /// Whether a kernel runs outside the sandbox, since it uses `wgmma`.
    pub fn has_wgmma_kernel(&self) -> bool {
        self.kernels.iter().any(|kernel| kernel.uses_wgmma)
    }

    /// Whether the host launches a kernel after it has read results. It may then decide by any
    /// read, even its last, whether to launch more, as a loop does that runs until it converges.
    pub fn launches_after_reading(&self) -> bool {
        let first = self.reads.iter().find(|read| read.after > self.labels.start);
        !self.labels.has_ended && first.is_some_and(|read| read.after < self.launches.len())
    }

    pub fn launch_count(&self) -> u64 {
        self.launches.len() as u64
    }

    /// The index of the first launch that is not opaque. A lasting fault begins there.
    pub fn first_covered(&self) -> Option<usize> {
        self.launches.iter().position(|launch| launch.call().is_some())
    }

    /// The device memory that the program takes, in bytes.
    pub fn memory(&self) -> u64 {
        self.extent.end - self.extent.start
    }

    /// The mangled names of the kernels that are covered.
    pub fn covered_kernels(&self) -> Vec<&str> {
        let (covered, mut seen) = (self.launches.iter().enumerate(), HashSet::new());
        let covered = covered.filter(|(_, launch)| self.is_covered(launch));
        covered
            .map(|(index, _)| self.kernel_name(index))
            .filter(|name| seen.insert(*name))
            .collect()
    }

    /// The opaque launches, by kernel and reason.
    pub fn uncovered(&self) -> Vec<Uncovered> {
        self.uncovered_except(&|_| false)
    }

    /// As [`uncovered`](Self::uncovered), without the kernels whose mangled name is `allowed`.
    pub fn uncovered_except(&self, allowed: &dyn Fn(&str) -> bool) -> Vec<Uncovered> {
        let mut launches: BTreeMap<(&str, &str), u64> = BTreeMap::new();
        for launch in self.launches.iter().filter(|launch| !self.is_covered(launch)) {
            if let Work::Opaque(opaque) = &launch.work {
                *launches.entry((&opaque.name, &opaque.reason)).or_default() += 1;
            }
        }
        let entry = |((name, reason), launches): ((&str, &str), u64)| Uncovered {
            name: plain_name(name),
            reason: reason.into(),
            launches,
        };
        launches.into_iter().filter(|((name, _), _)| !allowed(name)).map(entry).collect()
    }

    /// The share of device time in launches that are covered. It is 1 only if all are.
    pub fn covered(&self) -> f64 {
        let time = |launch: &ScriptLaunch| launch.nanos.max(1) as f64;
        let covered: f64 = self
            .launches
            .iter()
            .filter(|launch| self.is_covered(launch))
            .map(time)
            .fold(0.0, |sum, time| sum + time);
        if self.launches.is_empty() {
            1.0
        } else {
            covered / self.launches.iter().map(time).sum::<f64>()
        }
    }

    /// Whether it has black boxes that this device can run again.
    pub fn has_black_boxes_for(&self, device: &DeviceInfo) -> bool {
        let is_its_own =
            |module: &NativeModule| module.device == (device.architecture, device.sm_count);
        self.recording.header().device == Some(device.kind)
            && self.native_modules.first().is_some_and(is_its_own)
    }

    /// Fails unless there is a launch that can take faults.
    pub fn require_covered_launch(&self) -> Result<()> {
        match self.uncovered().first() {
            _ if self.launches.iter().any(|launch| self.is_covered(launch)) => Ok(()),
            Some(first) if self.black_box_role == BlackBoxRole::Followed => {
                Err(Error::Target(format!(
                    "no kernel takes faults in its instructions. `{}`: {}. Faults in what kernels write \
                 need no PTX: give --group output",
                    first.name, first.reason
                )))
            }
            Some(first) => Err(Error::Target(format!(
                "no kernel is covered. `{}`: {}",
                first.name, first.reason
            ))),
            None => Err(Error::Target(
                "it launches no kernel; give it arguments that make it use the GPU".into(),
            )),
        }
    }
}

/// Applies an allocation or a release to `arena`. The recording has been checked, so neither fails.
pub fn follow(arena: &mut Arena, op: &Op<&[u8]>) {
    match *op {
        Op::Alloc { address, size } => _ = arena.claim(address, size),
        Op::Free { address } => _ = arena.release(address),
        _ => {}
    }
}

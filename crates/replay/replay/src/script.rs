//! A recording made ready for replay: its kernels prepared, and its operations as steps.

use crate::Uncovered;
use crate::wgmma::WgmmaSelector;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::Hasher;
use std::ops::Range;
use twox_hash::XxHash3_64;
use warpguard_device::layout::ORIGIN;
use warpguard_device::{Alias, Allocation, Arena, ElementType, LaunchShape};
use warpguard_error::{Error, Result};
use warpguard_ir::analysis::{Scheduling, used_parameters};
use warpguard_passes::block_replay::runs_by_block;
use warpguard_passes::sandbox::DEFAULT_STACK_LIMIT;
use warpguard_passes::{Placement, Prepared, alias, prepare};
use warpguard_ptx::{Function, Module, plain_name, spellings};
use warpguard_recording::{Op, Recording};
use warpguard_runtime::{Ptx, PtxLaunch};

pub struct Script<'r> {
    pub recording: &'r Recording,
    pub modules: Vec<(Module, Placement)>,
    pub kernels: Vec<Kernel>,
    pub steps: Vec<Step<'r>>,
    pub launches: Vec<ScriptLaunch<'r>>,
    pub reads: Vec<Read<'r>>,
    /// All the memory that the program ever has.
    pub extent: Range<u64>,
    /// A hash of the kernels and the launches' shapes, and one of all operations with their data.
    pub code_hash: u32,
    pub data_hash: u64,
}

pub struct Kernel {
    pub name: String,
    spellings: [String; 3],
    pub module: usize,
    pub prepared: Prepared,
    pub scheduling: Scheduling,
    pub prints: bool,
    pub runs_by_block: bool,
    /// It uses `wgmma`, and has no guard.
    pub confined: bool,
    /// The bytes of its parameters that it can read. Padding holds anything.
    used_params: Vec<Range<usize>>,
}

pub enum Step<'r> {
    /// The host, or an opaque launch, changes or frees memory.
    Change(Op<&'r [u8]>),
    /// By their index.
    Launch(usize),
    Read(usize),
}

pub struct ScriptLaunch<'r> {
    pub step: usize,
    pub nanos: u64,
    pub work: Work<'r>,
}

pub enum Work<'r> {
    Kernel(Call<'r>),
    Opaque(warpguard_recording::Opaque),
}

pub struct Call<'r> {
    pub kernel: u32,
    pub shape: LaunchShape,
    pub params: Cow<'r, [u8]>,
    pub extent: Range<u64>,
    pub stack_limit: u32,
}

pub struct Read<'r> {
    pub address: u64,
    pub len: u64,
    pub recorded: Option<&'r [u8]>,
    pub dtype: Option<ElementType>,
    pub name: Option<String>,
    /// The launches before it.
    pub after: usize,
    /// The program doesn't make this read; it stands for a final buffer.
    pub implied: bool,
}

impl Kernel {
    pub(crate) fn new(name: String, module: usize, prepared: Prepared, confined: bool) -> Kernel {
        let prints = prepared.instructions().any(|instruction| instruction.calls_printf());
        Kernel {
            spellings: spellings(&name),
            name,
            module,
            scheduling: Scheduling::of(&prepared),
            runs_by_block: runs_by_block(&prepared),
            confined,
            used_params: used_parameters(prepared.kernel()),
            prepared,
            prints,
        }
    }
}

impl<'r> ScriptLaunch<'r> {
    pub fn call(&self) -> Option<&Call<'r>> {
        match &self.work {
            Work::Kernel(call) => Some(call),
            Work::Opaque(_) => None,
        }
    }
}

impl<'r> Script<'r> {
    pub fn new(recording: &'r Recording) -> Result<Script<'r>> {
        Script::with_wgmma(recording, &|_| false)
    }

    /// Kernels that use `wgmma` run if they are `wanted`.
    pub fn with_wgmma(
        recording: &'r Recording,
        wanted: &dyn Fn(&str) -> bool,
    ) -> Result<Script<'r>> {
        let mut script = Script {
            recording,
            modules: Vec::new(),
            kernels: Vec::new(),
            steps: Vec::new(),
            launches: Vec::new(),
            reads: Vec::new(),
            extent: Arena::default().extent(),
            code_hash: 0,
            data_hash: 0,
        };
        let launches = recording.ops().filter(Op::is_launch).count();
        let reads_results = recording
            .ops()
            .skip_while(|op| !op.is_launch())
            .any(|op| matches!(op, Op::Read { .. }));
        let mut arena = Arena::default();
        let mut stack_limit = DEFAULT_STACK_LIMIT;
        let (mut ends, mut selector) = (false, WgmmaSelector::new(recording, wanted));
        for op in recording.ops() {
            if !matches!(op, Op::Effect { .. }) && std::mem::take(&mut ends) {
                script.add_final_buffers(&arena);
            }
            ends |= op.is_launch() && script.launches.len() + 1 == launches && !reads_results;
            match op {
                Op::Module { id, ptx, variables } => {
                    let module =
                        warpguard_ptx::parse(&String::from_utf8_lossy(ptx)).map_err(|error| {
                            Error::Input(format!("the PTX of module {id}, {error}"))
                        })?;
                    script.modules.push((module, Placement { module: id, variables }));
                }
                Op::Kernel { module, name, aliases, .. } => {
                    script.add_kernel(module as usize, name, &aliases)?
                }
                Op::StackLimit { bytes } => stack_limit = bytes,
                Op::Launch(warpguard_recording::RecordedLaunch {
                    kernel,
                    shape,
                    params,
                    nanos,
                }) => {
                    let params = params.into();
                    let call = Call { kernel, shape, params, extent: arena.extent(), stack_limit };
                    script.add_launch(nanos, Work::Kernel(call));
                }
                Op::Opaque(opaque) => {
                    let call = opaque.repeat.as_ref().and_then(|own| {
                        let (kernel, params) = (
                            selector.kernel(&script, &opaque.name, own)?,
                            own.params.clone().into(),
                        );
                        Some(Call {
                            kernel,
                            shape: own.shape,
                            params,
                            extent: arena.extent(),
                            stack_limit,
                        })
                    });
                    script
                        .add_launch(opaque.nanos, call.map_or(Work::Opaque(opaque), Work::Kernel));
                }
                // That launch makes its effects itself.
                Op::Effect { .. }
                    if script.launches.last().is_some_and(|own| own.call().is_some()) => {}
                Op::Read { address, len, data, dtype, name } => {
                    let after = script.launches.len();
                    script.add_read(Read {
                        address,
                        len,
                        recorded: data,
                        dtype,
                        name,
                        after,
                        implied: false,
                    });
                }
                change => {
                    follow(&mut arena, &change);
                    script.steps.push(Step::Change(change));
                }
            }
        }
        if ends {
            script.add_final_buffers(&arena);
        }
        script.kernels.extend(selector.kernels);
        script.extent = arena.extent();
        (script.code_hash, script.data_hash) = script.hashes();
        Ok(script)
    }

    fn add_kernel(&mut self, module: usize, name: String, aliases: &[Alias]) -> Result<()> {
        let (whole, placement) = &self.modules[module];
        let refused = |refusal| {
            Error::Target(format!("the kernel `{}` can't be handled: {refusal}", plain_name(&name)))
        };
        let prepared = alias(prepare(whole, &name, placement).map_err(refused)?, aliases);
        self.kernels.push(Kernel::new(name, module, prepared, false));
        Ok(())
    }

    fn add_launch(&mut self, nanos: u64, work: Work<'r>) {
        self.launches.push(ScriptLaunch { step: self.steps.len(), nanos, work });
        self.steps.push(Step::Launch(self.launches.len() - 1));
    }

    fn add_read(&mut self, read: Read<'r>) {
        self.steps.push(Step::Read(self.reads.len()));
        self.reads.push(read);
    }

    fn add_final_buffers(&mut self, arena: &Arena) {
        for Allocation { address, size: len } in arena.allocations().filter(|a| a.address >= ORIGIN)
        {
            let (dtype, after) = (None, self.launches.len());
            self.add_read(Read {
                address,
                len,
                recorded: None,
                dtype,
                name: None,
                after,
                implied: true,
            });
        }
    }

    /// Fault IDs hold the first, so it is fixed. Names are left out of it: nvcc puts a number that
    /// changes with each build into those of unnamed namespaces.
    fn hashes(&self) -> (u32, u64) {
        let (mut code, mut data) = (XxHash3_64::new(), XxHash3_64::new());
        let mut aliases_by_kernel = Vec::new();
        for op in self.recording.ops() {
            match &op {
                Op::Kernel { module, name, aliases, .. } => {
                    aliases_by_kernel.push(aliases.clone());
                    let kernel = self.modules[*module as usize].0.function(name);
                    kernel
                        .into_iter()
                        .flat_map(Function::instructions)
                        .for_each(|i| code.write(i.mnemonic().as_bytes()));
                }
                Op::Launch(launch) => {
                    let LaunchShape { grid: g, block: b, shared, .. } = launch.shape;
                    [launch.kernel, g.x, g.y, g.z, b.x, b.y, b.z, shared]
                        .iter()
                        .for_each(|n| code.write(&n.to_le_bytes()));
                    let kernel = &self.kernels[launch.kernel as usize];
                    let aliases = &aliases_by_kernel[launch.kernel as usize];
                    let params = Alias::with_arena_addresses(aliases, launch.params);
                    let used =
                        kernel.used_params.iter().filter_map(|range| params.get(range.clone()));
                    used.for_each(|bytes| data.write(bytes));
                }
                Op::Opaque(opaque) => {
                    code.write(b"opaque");
                    opaque.repeat.as_ref().inspect(|own| {
                        code.write(
                            &[own.shape.grid.count(), own.shape.block.count()]
                                .map(u64::to_le_bytes)
                                .concat(),
                        )
                    });
                }
                Op::Module { ptx: bytes, .. } | Op::Write { data: bytes, .. } => data.write(bytes),
                Op::Fill { pattern, .. } => data.write(&pattern.to_le_bytes()),
                Op::Read { address, len, .. } | Op::Copy { from: address, len, .. } => {
                    data.write(&[address.to_le_bytes(), len.to_le_bytes()].concat());
                }
                _ => {}
            }
            if let Some((address, len)) = op.written().filter(|_| !matches!(op, Op::Effect { .. }))
            {
                data.write(&[address.to_le_bytes(), len.to_le_bytes()].concat());
            }
        }
        (code.finish() as u32, data.finish() ^ code.finish())
    }

    /// The address of each host buffer that kernels come to reach, after the number of launches before that.
    pub fn exposures(&self) -> Vec<(u64, u64)> {
        let exposure = |(index, step): (usize, &Step)| {
            let Step::Change(Op::Expose { address }) = step else { return None };
            Some((self.launches.partition_point(|launch| launch.step < index) as u64, *address))
        };
        self.steps.iter().enumerate().filter_map(exposure).collect()
    }

    /// The shortest of a kernel's plain name, signature and mangled name that no other kernel has.
    pub fn display_name(&self, kernel: usize) -> String {
        let (own, all) =
            (&self.kernels[kernel].spellings, self.kernels.iter().map(|other| &other.spellings));
        let is_unique =
            |form: &usize| all.clone().all(|other| other == own || other[*form] != own[*form]);
        own[(0..2).find(is_unique).unwrap_or(2)].clone()
    }

    /// The launch, as protection and the sandbox take it.
    pub fn record<'a>(&'a self, call: &'a Call) -> PtxLaunch<'a> {
        let code = Ptx { id: call.kernel, prepared: &self.kernels[call.kernel as usize].prepared };
        PtxLaunch {
            stack_limit: call.stack_limit,
            ..PtxLaunch::new(code, call.shape, &call.params)
        }
    }

    /// Whether a kernel runs outside the sandbox, since it uses `wgmma`.
    pub fn has_confined(&self) -> bool {
        self.kernels.iter().any(|kernel| kernel.confined)
    }

    pub fn launch_count(&self) -> u64 {
        self.launches.len() as u64
    }

    /// The launch at which a fault that lasts begins.
    pub fn first_covered(&self) -> Option<usize> {
        self.launches.iter().position(|own| own.call().is_some())
    }

    /// The device memory that the program takes, in bytes.
    pub fn memory(&self) -> u64 {
        self.extent.end - self.extent.start
    }

    /// The mangled names of the kernels that are covered.
    pub fn covered_kernels(&self) -> Vec<&str> {
        let mut launched = vec![false; self.kernels.len()];
        self.launches
            .iter()
            .filter_map(ScriptLaunch::call)
            .for_each(|call| launched[call.kernel as usize] = true);
        self.kernels
            .iter()
            .zip(launched)
            .filter(|(_, launched)| *launched)
            .map(|(k, _)| k.name.as_str())
            .collect()
    }

    pub fn uncovered(&self) -> Vec<Uncovered> {
        self.uncovered_except(&|_| false)
    }

    /// `allowed` is given mangled names.
    pub fn uncovered_except(&self, allowed: &dyn Fn(&str) -> bool) -> Vec<Uncovered> {
        let mut launches: BTreeMap<(&str, &str), u64> = BTreeMap::new();
        for launch in &self.launches {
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
        let covered: f64 =
            self.launches.iter().filter(|launch| launch.call().is_some()).map(time).sum();
        if self.launches.is_empty() {
            1.0
        } else {
            covered / self.launches.iter().map(time).sum::<f64>()
        }
    }

    /// Fails unless there is a launch that can take faults.
    pub fn require_covered_launch(&self) -> Result<()> {
        match self.uncovered().first() {
            _ if self.first_covered().is_some() => Ok(()),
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

/// Keeps `arena` in step with a checked recording.
pub fn follow(arena: &mut Arena, op: &Op<&[u8]>) {
    match *op {
        Op::Alloc { address, size } => _ = arena.claim(address, size),
        Op::Free { address } => _ = arena.release(address),
        _ => {}
    }
}

//! Makes a script of a recording's operations.

use super::{BlackBoxRole, Call, NativeModule, Read, Script, ScriptLaunch, Step, Work, follow};
use crate::wgmma::WgmmaSelector;
use crate::{Kernel, Labels};
use warpguard_device::layout::{GRANULE, ORIGIN, PROGRAM_END};
use warpguard_device::{Alias, Allocation, Arena};
use warpguard_error::{Error, Result};
use warpguard_passes::sandbox::DEFAULT_STACK_LIMIT;
use warpguard_passes::{Placement, alias, prepare};
use warpguard_ptx::plain_name;
use warpguard_recording::{NativeCall, Op, Recording};
use warpguard_runtime::image::native::Symbols;

impl<'r> Script<'r> {
    pub fn new(recording: &'r Recording) -> Result<Script<'r>> {
        Script::with_wgmma(recording, &|_| false)
    }

    /// As [`new`](Self::new), but kernels that use `wgmma` run if `wanted` accepts their mangled
    /// name. Others stay opaque.
    pub fn with_wgmma(
        recording: &'r Recording,
        wanted: &dyn Fn(&str) -> bool,
    ) -> Result<Script<'r>> {
        let mut script = Script {
            recording,
            modules: Vec::new(),
            kernels: Vec::new(),
            native_modules: Vec::new(),
            steps: Vec::new(),
            launches: Vec::new(),
            reads: Vec::new(),
            labels: Labels::default(),
            black_box_role: BlackBoxRole::Skipped,
            extent: Arena::default().extent(),
            variable_copies: 0..0,
            stack_limit: None,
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
        let (mut needs_final_buffers, mut selector) =
            (false, WgmmaSelector::new(recording, wanted));
        let mut native = None;
        for op in recording.ops() {
            if !matches!(op, Op::Effect { .. } | Op::Label(_))
                && std::mem::take(&mut needs_final_buffers)
            {
                script.add_final_buffers(&arena);
            }
            needs_final_buffers |=
                op.is_launch() && script.launches.len() + 1 == launches && !reads_results;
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
                Op::NativeModule { code, architecture, sms, .. } => {
                    script.native_modules.push(NativeModule {
                        code,
                        device: (architecture, sms),
                        variables: Vec::new(),
                    })
                }
                Op::NativeCall(call) => native = Some(call),
                Op::StackLimit { bytes } => {
                    (stack_limit, script.stack_limit) = (bytes, script.stack_limit.max(Some(bytes)))
                }
                Op::Launch(warpguard_recording::RecordedLaunch {
                    kernel,
                    shape,
                    params,
                    nanos,
                }) => {
                    let params = params.into();
                    let call = Call { kernel, shape, params, extent: arena.extent(), stack_limit };
                    script.add_launch(nanos, Work::Kernel(call), None);
                }
                Op::Opaque(opaque) => {
                    let call = opaque.repeat.as_ref().and_then(|repeat| {
                        let (kernel, params) = (
                            selector.kernel(&script.modules, &opaque.name, repeat)?,
                            repeat.params.clone().into(),
                        );
                        Some(Call {
                            kernel,
                            shape: repeat.shape,
                            params,
                            extent: arena.extent(),
                            stack_limit,
                        })
                    });
                    let (nanos, native) = (opaque.nanos, native.take().filter(|_| call.is_none()));
                    script.add_launch(
                        nanos,
                        call.map_or(Work::Opaque(opaque), Work::Kernel),
                        native,
                    );
                }
                // A launch that is replayed after all has its effects by itself.
                Op::Effect { .. }
                    if script.launches.last().is_some_and(|launch| launch.call().is_some()) => {}
                Op::Read { address, len, data, dtype, name } => {
                    let after = script.launches.len();
                    script.add_read(Read {
                        address,
                        len,
                        recorded: data,
                        dtype,
                        name,
                        buffer: None,
                        shape: Vec::new(),
                        after,
                        implied: false,
                    });
                }
                Op::Label(label) => script.labels.add(label),
                change => {
                    match (&change, change.written()) {
                        (Op::Effect { .. }, _) => {}
                        (_, Some((address, len))) => {
                            script.labels.add_write(address..address + len)
                        }
                        (&Op::Free { address }, _) => {
                            let size = arena.containing(address).map_or(0, |freed| freed.size);
                            script.labels.end_names(&(address..address + size))
                        }
                        _ => {}
                    }
                    follow(&mut arena, &change);
                    script.steps.push(Step::Change(change));
                }
            }
        }
        if needs_final_buffers {
            script.add_final_buffers(&arena);
        }
        script.kernels.extend(selector.kernels);
        script.extent = arena.extent();
        script.place_variables()?;
        (script.code_hash, script.data_hash) = script.hashes();
        Ok(script)
    }

    /// Makes room for a copy of each variable of the black boxes.
    fn place_variables(&mut self) -> Result<()> {
        let mut copies = self.extent.end..self.extent.end;
        for module in &mut self.native_modules {
            for (name, storage, len) in Symbols::of(module.code).unwrap_or_default().variables {
                let end = copies.end.saturating_add(len);
                if end > PROGRAM_END {
                    return Err(Error::Input(format!("the variable `{name}` is too large")));
                }
                module.variables.push((name, storage, copies.end..end));
                copies.end = end.next_multiple_of(16);
            }
        }
        self.extent.end = copies.end.next_multiple_of(GRANULE);
        self.variable_copies = copies;
        Ok(())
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

    fn add_launch(&mut self, nanos: u64, work: Work<'r>, native: Option<NativeCall<&'r [u8]>>) {
        self.labels.add_launch();
        self.launches.push(ScriptLaunch { step: self.steps.len(), nanos, work, native });
        self.steps.push(Step::Launch(self.launches.len() - 1));
    }

    fn add_read(&mut self, mut read: Read<'r>) {
        if let Some(buffer) = self.labels.holder(&(read.address..read.address + read.len)) {
            let (size, offset) = (buffer.dtype.size() as u64, read.address - buffer.address);
            let row = buffer.shape.last().unwrap_or(&1) * size;
            read.dtype = read.dtype.or(offset.is_multiple_of(size).then_some(buffer.dtype));
            read.buffer = Some(buffer.name.clone());
            if buffer.range() == (read.address..read.address + read.len) {
                read.shape = buffer.shape.clone();
            } else if offset.is_multiple_of(row) && read.len.is_multiple_of(row) {
                read.shape = vec![read.len / row, row / size];
            }
        }
        self.steps.push(Step::Read(self.reads.len()));
        self.reads.push(read);
    }

    /// Adds an implied read of each buffer in device memory.
    fn add_final_buffers(&mut self, arena: &Arena) {
        for Allocation { address, size: len } in
            arena.allocations().filter(|buffer| buffer.address >= ORIGIN)
        {
            let (dtype, after) = (None, self.launches.len());
            self.add_read(Read {
                address,
                len,
                recorded: None,
                dtype,
                name: None,
                buffer: None,
                shape: Vec::new(),
                after,
                implied: true,
            });
        }
    }
}

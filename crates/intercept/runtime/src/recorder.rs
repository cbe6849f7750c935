//! The supervisor that writes a recording.
//!
//! A replay on another device skips the opaque launches, and takes their *effects* from the recording.
//! A network overwrites hundreds of megabytes in each step, so effects are written only where such a
//! replay needs them: all before a covered launch, and before a read only those that are read.

use crate::effects::SkippingReplay;
use crate::{
    BlackBoxUse, HostAccess, Launched, NativeLaunch, PtxLaunch, Reach, State, Stop, Supervisor,
};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use warpguard_recording::{Header, Label, NativeCall, Op, Opaque, Writer};

/// The most bytes in an [`Op::Effect`] of whole pages.
const EFFECT_BYTES: u64 = 16 << 20;

/// Writes each operation to a recording.
pub struct Recorder {
    writer: Writer,
    /// Present while the effects of some opaque launches are still to be written.
    skipping: Option<SkippingReplay>,
    /// Whether those launches can be run again. Either all can, or none.
    can_replay_skipped: bool,
    /// The digest of memory before the first of them, until that launch is written.
    digest: Option<u64>,
    has_launched: bool,
    /// Some launch can take faults.
    has_covered_launch: bool,
    /// The host has read memory after a launch.
    has_read_results: bool,
    /// The ID of each image that has been written as a native module.
    native_modules: HashMap<u64, u32>,
    /// The images whose variables a launch may have changed that a replay can't run.
    diverged: HashSet<u64>,
    /// A call has held the address of a black box's variable, which lies elsewhere in a replay.
    has_seen_variable_address: bool,
    /// The ranges of the next launch, if they have changed since the latest.
    ranges: Option<Label>,
}

fn failed(error: impl std::fmt::Display) -> Stop {
    Stop::Failed(format!("recording failed: {error}"))
}

impl Recorder {
    /// Creates the recording, and fails if the file exists. The process that started the program
    /// seals it afterwards.
    pub fn create(path: &Path, header: &Header) -> Result<Recorder, warpguard_recording::Error> {
        Ok(Recorder {
            writer: Writer::create(path, header)?,
            skipping: None,
            can_replay_skipped: false,
            digest: None,
            has_launched: false,
            has_covered_launch: false,
            has_read_results: false,
            native_modules: HashMap::new(),
            diverged: HashSet::new(),
            has_seen_variable_address: false,
            ranges: None,
        })
    }

    fn append(&mut self, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.writer.append(op).map_err(failed)
    }

    fn follow_pointers(&mut self, state: State, address: u64, data: &[u8]) {
        self.has_seen_variable_address |=
            state.variables.pointers_in(address, data).next().is_some();
    }

    /// Writes all effects that are still to be written.
    fn write_effects(&mut self, state: State) -> Result<(), Stop> {
        let Some(skipping) = self.skipping.take() else { return Ok(()) };
        let mut data = Vec::new();
        for range in skipping.differences(state).map_err(failed)? {
            for address in range.clone().step_by(EFFECT_BYTES as usize) {
                data.resize(EFFECT_BYTES.min(range.end - address) as usize, 0);
                state.device.read(address, &mut data).map_err(failed)?;
                self.follow_pointers(state, address, &data);
                self.append(&Op::Effect { address, data: &data })?;
            }
        }
        Ok(())
    }

    /// If a program reads no results, a campaign judges all its memory after the last launch. That
    /// launch may be the latest one.
    fn write_effects_if_final(&mut self, state: State) -> Result<(), Stop> {
        if self.has_covered_launch && !self.has_read_results {
            self.write_effects(state)
        } else {
            Ok(())
        }
    }

    /// The ID of the launch's module, if the launch can be run again. The module is written at its
    /// first use.
    fn native_module(
        &mut self,
        state: State,
        usage: BlackBoxUse,
        params: &[u8],
    ) -> Result<Option<u32>, Stop> {
        let (image, id) = (&usage.kernel.image, self.native_modules.len() as u32);
        self.follow_pointers(state, 0, params);
        if !usage.can_be_replayed
            || self.has_seen_variable_address
            || self.diverged.contains(&image.id())
        {
            self.diverged.extend(usage.kernel.has_variables.then(|| image.id()));
            return Ok(None);
        } else if !self.native_modules.contains_key(&image.id())
            && let Some(code) = image.native_code()
        {
            let (architecture, sms) =
                (state.device.info().architecture, state.device.info().sm_count);
            self.append(&Op::NativeModule { id, code: &code, architecture, sms })?;
            self.native_modules.insert(image.id(), id);
        }
        Ok(self.native_modules.get(&image.id()).copied())
    }

    fn write_call(
        &mut self,
        state: State,
        launch: &NativeLaunch,
        usage: BlackBoxUse,
        module: u32,
    ) -> Result<(), Stop> {
        let mut values = BTreeMap::new();
        for (name, range) in
            state.variables.looked_up.get(&usage.kernel.image.id()).into_iter().flatten()
        {
            let mut value = vec![0; (range.end - range.start) as usize];
            state.device.native().read_variable(range.start, &mut value).map_err(failed)?;
            values.insert(name, value);
        }
        let variables = values.iter().map(|(&name, value)| (name.clone(), &value[..])).collect();
        let (shape, cluster, params) = (launch.shape, usage.cluster, launch.params);
        self.append(&Op::NativeCall(NativeCall { module, shape, cluster, params, variables }))
    }
}

impl Supervisor for Recorder {
    fn host_access(&self) -> HostAccess {
        HostAccess::Watched
    }

    fn reach(&self) -> Reach {
        Reach::DryRun
    }

    fn label(&mut self, state: State, label: Label) -> Result<(), Stop> {
        match &label {
            Label::Ranges(_) => return Ok(_ = self.ranges.replace(label)),
            Label::Buffer(buffer) | Label::Output(buffer) => {
                let (range, size) = (buffer.range(), buffer.dtype.size() as u64);
                let holder = state.memory.arena().containing(range.start);
                let is_inside = holder.is_some_and(|found| range.end <= found.address + found.size);
                if range.is_empty() {
                    return Ok(());
                } else if !is_inside || !range.start.is_multiple_of(size) {
                    return Err(Stop::Refused(format!(
                        "the buffer `{}` is not an aligned array within one allocation from cudaMalloc; \
                         check the address, type and shape in its mark",
                        buffer.name
                    )));
                }
            }
            Label::Start | Label::End => {}
        }
        self.append(&Op::Label(label))
    }

    fn observe(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        if let Some(ranges) = self.ranges.take_if(|_| op.is_launch()) {
            self.append(&Op::Label(ranges))?;
        }
        self.has_launched |= op.is_launch();
        if let Op::Write { address, data } = *op {
            self.follow_pointers(state, address, data);
        }
        let effect = match *op {
            Op::Opaque(ref opaque) => {
                self.has_covered_launch |= opaque.repeat.is_some();
                let opaque = Opaque { digest: self.digest.take(), ..opaque.clone() };
                return self.append(&Op::Opaque(opaque));
            }
            Op::Read { address, data: Some(data), .. } => {
                self.has_read_results |= self.has_launched;
                self.skipping.is_some().then_some(Op::Effect { address, data })
            }
            _ => None,
        };
        if let Some(skipping) = &mut self.skipping {
            skipping.follow(state, effect.as_ref().unwrap_or(op)).map_err(failed)?;
        }
        effect.iter().chain([op]).try_for_each(|op| self.append(op))
    }

    fn before(&mut self, state: State) -> Result<(), Stop> {
        self.write_effects_if_final(state)
    }

    fn isolate_effects(&mut self, state: State) -> Result<(), Stop> {
        self.write_effects(state)
    }

    fn launch(&mut self, state: State, _launch: &PtxLaunch) -> Result<Launched, Stop> {
        self.has_covered_launch = true;
        self.write_effects(state).map(|()| Launched::LeftToRuntime)
    }

    fn before_opaque(&mut self, state: State, launch: &NativeLaunch) -> Result<Launched, Stop> {
        let usage = launch.code.black_box;
        let module =
            usage.map_or(Ok(None), |usage| self.native_module(state, usage, launch.params))?;
        if module.is_some() != self.can_replay_skipped {
            self.write_effects(state)?;
        }
        let module = module.filter(|_| !self.has_seen_variable_address);
        self.can_replay_skipped = module.is_some();
        if self.skipping.is_none() {
            let skipping = self.skipping.insert(SkippingReplay::new(state).map_err(failed)?);
            self.digest = Some(skipping.first_digest());
        }
        let write = |(usage, module)| self.write_call(state, launch, usage, module);
        usage.zip(module).map_or(Ok(()), write).map(|()| Launched::LeftToRuntime)
    }

    fn finish(&mut self, state: State) -> Result<(), Stop> {
        self.write_effects_if_final(state)
    }
}

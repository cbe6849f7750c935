//! What a checkpointed run does at each of the program's device calls.

use crate::fingerprint::Fingerprint;
use crate::log::Record;
use crate::replay::CallInput;
use crate::{Checkpointer, Result, failed};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use warpguard_device::layout::ORIGIN;
use warpguard_device::{self as device, DeviceKind, capture_output};
use warpguard_protect::LiveProtection;
use warpguard_protocol::{Note, Word};
use warpguard_ptx::plain_name;
use warpguard_recording::{Label, Op};
use warpguard_runtime::{
    Graph, HostAccess, Launch, Launched, NativeLaunch, OpaqueDetails, PtxLaunch, Reach, State,
    Stop, Supervisor, Variables,
};

const UNKNOWN_WORK: &str = "warpguard can't see what it uses";

fn may_print(launch: &NativeLaunch) -> bool {
    launch.code.black_box.is_none_or(|usage| usage.kernel.prints)
}

impl Checkpointer {
    /// Saves and stops now if a stop was requested. A program that gets the signal itself starts to
    /// clean up, and those calls must not get into the log.
    fn stop_if_asked(&mut self, state: State) -> Result<()> {
        if self.board.get(Word::Stop) > 0 { self.between_calls(state) } else { Ok(()) }
    }

    /// In a plain run, the CPU device prints at the end of each launch.
    fn print_after_launch(&mut self, state: State) -> Result<()> {
        let is_due =
            self.prints && self.protection.is_none() && state.device.info().kind == DeviceKind::Cpu;
        if is_due { self.release_printed() } else { Ok(()) }
    }

    fn skip_launch(&mut self, state: State, launch: Launch) -> Result<()> {
        self.launches += 1;
        self.board.add(Word::LaunchesSkipped, 1);
        self.print_after_launch(state)?;
        self.with_protection(|protection| protection.skip_launch(state, launch))
    }
}

impl Supervisor for Checkpointer {
    /// The slices of a launch that protection leaves out don't run in mirrors.
    fn host_access(&self) -> HostAccess {
        if self.protection.is_some() { HostAccess::Private } else { HostAccess::Watched }
    }

    /// A restart skips launches, so it couldn't repeat a dry run.
    fn reach(&self) -> Reach {
        let wanted = self.protection.as_ref().map(LiveProtection::reach);
        wanted.filter(|reach| *reach != Reach::DryRun).unwrap_or(Reach::Pointers)
    }

    fn registered_alignment(&self) -> Option<u64> {
        self.conventions.alignment
    }

    fn takes_whole_words(&self) -> bool {
        self.conventions.whole_words
    }

    fn covers_links_and_textures(&self) -> bool {
        self.conventions.native_state
    }

    fn wants_distant_memory(&self) -> bool {
        self.conventions.distant_memory
    }

    fn takes_native_state(&self) -> bool {
        self.conventions.native_state
    }

    fn keeps_graphs_whole(&self) -> bool {
        !self.conventions.native_state
    }

    fn lets_launches_run(&self) -> bool {
        true
    }

    fn settle(&mut self, state: State) -> Result<()> {
        self.with_protection(|protection| protection.settle(state))
    }

    fn note_variables(&mut self, variables: &Arc<Variables>) {
        self.protection.iter_mut().for_each(|protection| protection.note_variables(variables));
    }

    fn set_in_graph(&mut self, is_in_graph: bool) {
        self.protection.iter_mut().for_each(|protection| protection.set_in_graph(is_in_graph));
    }

    fn launch_graph(&mut self, state: State, graph: &Arc<Graph>) -> Result<Option<Launched>> {
        self.before(state)?;
        self.checkpoint_if_due(state, 0)?;
        self.launch_whole_graph(state, graph)
    }

    fn expect_outside_writes(&mut self) {
        self.protection.iter_mut().for_each(LiveProtection::expect_outside_writes);
    }

    fn before(&mut self, state: State) -> Result<()> {
        self.load_if_log_ended(state)?;
        self.stop_if_asked(state).map(|()| self.without_context = None)
    }

    fn before_change(&mut self, state: State, op: &Op<&[u8]>) -> Result<()> {
        self.with_protection(|protection| protection.before_change(state, op))
    }

    fn label(&mut self, state: State, label: Label) -> Result<()> {
        self.with_protection(|protection| protection.label(state, label))
    }

    fn observe(&mut self, state: State, op: &Op<&[u8]>) -> Result<()> {
        self.with_protection(|protection| protection.observe(state, op))?;
        let input = match *op {
            Op::Write { address, data } => CallInput { data, address: Some(address) },
            _ => CallInput::default(),
        };
        let logged = (self.fingerprints.of_operation(op, state.aliases()))
            .map(|(call, what)| self.replay_or_log(state, call, input, what))
            .transpose()?;
        match *op {
            Op::Module { ptx, .. } => self.prints |= ptx.windows(7).any(|word| word == b"vprintf"),
            Op::Expose { address } => {
                let buffer = state.memory.arena().containing(address);
                self.shared
                    .extend(buffer.map(|buffer| (buffer.address, (buffer.size, Vec::new()))));
            }
            Op::Free { address } => _ = self.shared.remove(&address),
            Op::Copy { to, .. } if to < ORIGIN && logged == Some(true) => {
                _ = self.repeat_effects(state)?
            }
            Op::Copy { to, len, .. } if to < ORIGIN => {
                self.log_effect(state, to, len).and_then(|()| self.end_call())?
            }
            Op::Opaque(_) if self.replay.is_none() => {
                for (address, len) in self.changed_shared_pages(state)? {
                    self.log_effect(state, address, len)?;
                }
                self.end_launch()?;
                self.print_after_launch(state)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn read(&mut self, state: State, address: u64, data: &mut [u8]) -> Result<()> {
        self.stop_if_asked(state)?;
        let call = Fingerprint::of("read", &[address, data.len() as u64], &[]);
        if self.replay_or_log(state, call, CallInput::default(), "a copy to the host")? {
            self.repeat_read(address, data)?;
        } else {
            self.read_agreed(state, address, data)?;
            self.log.append_data(address, data).map_err(failed)?;
        }
        self.require_no_lost_pointer(address, data)
    }

    fn launch(&mut self, state: State, launch: &PtxLaunch) -> Result<Launched> {
        self.checkpoint_if_due(state, 0)?;
        let kernel = match self.slicer.kernel(state.device, launch.code) {
            // The runtime will get the same error, and knows what else to try.
            Err(device::Error::Unsupported(_)) => return Ok(Launched::LeftToRuntime),
            other => other?,
        };
        let (name, shape, total) = (kernel.name.clone(), launch.shape, launch.shape.grid.count());
        let params = kernel.significant(launch.params);
        let call = self.fingerprints.of_launch(launch.code.id, &shape, &params, state.aliases());
        let mut done = 0;
        if self.replay_or_log(
            state,
            call,
            CallInput { data: &params, address: None },
            "a launch",
        )? {
            let is_over = self.repeat_effects(state)?;
            done = self
                .replay
                .as_ref()
                .filter(|_| !is_over)
                .map_or(total, |replay| replay.position.blocks.min(total));
            self.board.add(Word::BlocksSkipped, done);
            if is_over {
                return self.skip_launch(state, (*launch).into()).map(|()| Launched::BySupervisor);
            }
            self.load_if_log_ended(state)?;
        }
        let (first, mut unprotected) = (done, None);
        while done < total {
            if done > first {
                self.checkpoint_if_due(state, done)
                    .inspect_err(|_| self.board.add(Word::CutShort, 1))?;
                self.protection.iter_mut().for_each(LiveProtection::continue_launch);
            }
            let is_due = self.due();
            // What a kernel prints or writes to the host's memory is logged with its launch.
            self.slicer.may_leave_running = !self.prints && !state.shares_host_memory();
            let result = self.capturing(|Checkpointer { slicer, protection, .. }| {
                slicer.run(state, protection.as_mut(), launch, done, is_due)
            });
            let result = match result {
                // The program gets the error of a refused launch, and may go on.
                Err(error @ Stop::Device(device::Error::InvalidLaunch(_))) if done == 0 => {
                    return self.log.append(Record::Refused).map_err(failed).and(Err(error));
                }
                Err(Stop::Device(
                    error @ (device::Error::OutOfMemory(_) | device::Error::InvalidLaunch(_)),
                )) => {
                    return Err(Stop::Refused(format!(
                        "`{}` can't run: {error}",
                        plain_name(&name)
                    )));
                }
                other => other?,
            };
            self.board.add(Word::Slices, result.slices);
            self.board
                .word(Word::LongestSliceNs)
                .fetch_max(result.longest.as_nanos() as u64, Relaxed);
            if let Some(reason) = result.whole.filter(|_| self.noted.insert(launch.code.id)) {
                (self.note)(Note::Uninterrupted { name: name.clone(), reason });
            }
            (done, unprotected) = (result.end, unprotected.or(result.unprotected));
        }
        self.log_effects(state)?;
        self.end_launch()?;
        self.print_after_launch(state)?;
        Ok(unprotected.map_or(Launched::BySupervisor, Launched::Unprotected))
    }

    fn replaces_opaque(
        &mut self,
        state: State,
        launch: &NativeLaunch,
        details: &OpaqueDetails,
    ) -> Result<Option<Launched>> {
        let (name, usage) = (launch.code.name, launch.code.black_box);
        let hidden_state = usage.map_or(Some(UNKNOWN_WORK), |usage| usage.unmodelled);
        if let Some(why) = hidden_state
            && !self.stateless.as_ref().is_some_and(|matches| matches(name))
        {
            return Err(Stop::Refused(format!(
                "`{}` may keep state where a checkpoint can't see it: {why}. If it keeps none, say so with --stateless",
                plain_name(name)
            )));
        }
        self.before(state)?;
        self.checkpoint_if_due(state, 0)?;
        self.prints |= may_print(launch);
        let (call, what) = if self.conventions.opaque_details {
            let params = details.kernel.map(|kernel| kernel.stable_params(launch.params));
            let call =
                self.fingerprints.of_opaque(launch, details.cluster, &params.unwrap_or_default());
            (call, "a launch that isn't covered, which also needs the same command line")
        } else {
            (Fingerprint::of("opaque", &[], name.as_bytes()), "a launch")
        };
        if !self.replay_or_log(state, call, CallInput::default(), what)? {
            return Ok(None);
        }
        self.repeat_effects(state)?;
        self.skip_launch(state, (*launch).into())?;
        // The summary has the rows of the skipped launches, and says which couldn't be protected.
        let is_left_to_protection = usage.is_some() && self.protection.is_some();
        Ok(Some(if is_left_to_protection { Launched::LeftOut } else { Launched::LeftToRuntime }))
    }

    fn admit_opaque(&mut self, name: &str, reason: &str) -> Result<()> {
        self.with_protection(|protection| protection.admit_opaque(name, reason))
    }

    fn before_opaque(&mut self, state: State, launch: &NativeLaunch) -> Result<Launched> {
        self.changed_shared_pages(state)?;
        let launched =
            self.with_protection(|protection| protection.before_opaque(state, launch))?;
        if may_print(launch) {
            capture_output::begin_capture();
        }
        Ok(launched)
    }

    fn after_opaque(&mut self, error: Option<&device::Error>) -> Result<()> {
        self.printed.text.extend(capture_output::end_capture());
        match error {
            Some(device::Error::InvalidLaunch(_)) => {
                self.log.append(Record::Refused).map_err(failed)
            }
            _ => Ok(()),
        }
    }

    fn between_calls(&mut self, state: State) -> Result<()> {
        if self.finished { Ok(()) } else { self.checkpoint_if_due(state, 0) }
    }

    fn synchronized(&mut self, state: State) -> Result<()> {
        self.with_protection(|protection| protection.synchronized(state))?;
        self.release_printed()
    }

    fn context_ends(&mut self, state: State) -> Result<()> {
        self.keep_buffers_on_host(state)?;
        self.with_protection(|protection| protection.context_ends(state))
    }

    /// If the program ends before the log does, the process that started it notices that nothing
    /// was resumed.
    fn finish(&mut self, state: State) -> Result<()> {
        self.stop_if_asked(state)?;
        self.finished = true;
        self.read_attachments()?;
        match self.replay {
            Some(_) if !self.log.has_past() => self.board.add(Word::Resumed, 1),
            None if self.is_rehearsal => self.save(state, 0, &[])?,
            _ => {}
        }
        self.with_protection(|protection| protection.finish(state))?;
        self.release_printed()
    }
}

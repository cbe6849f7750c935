//! Logs what the device has given the host, and takes checkpoints.

use crate::checkpointer::LastSave;
use crate::log::Record;
use crate::position::Position;
use crate::{Checkpointer, Result, failed};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use warpguard_device::layout::{ORIGIN, PAGE};
use warpguard_protocol::Word;
use warpguard_runtime::{State, Stop, Supervisor};
use warpguard_store::{CHUNK, Variable};

/// The address and size of each buffer in device memory. Host memory is left out: a restart makes it as the program did.
fn device_buffers(state: State) -> Vec<(u64, u64)> {
    let all = state.memory.arena().allocations().map(|buffer| (buffer.address, buffer.size));
    all.filter(|(address, _)| *address >= ORIGIN).collect()
}

impl Checkpointer {
    /// Logs the present contents of memory that the host can see.
    pub(crate) fn log_effect(&mut self, state: State, address: u64, len: u64) -> Result<()> {
        for at in (0..len).step_by(CHUNK) {
            let mut data = vec![0; CHUNK.min((len - at) as usize)];
            state.device.read(address + at, &mut data)?;
            self.log.append_data(address + at, &data).map_err(failed)?;
        }
        Ok(())
    }

    /// Gives the runs of shared pages that have changed since the last call, as addresses and lengths.
    pub(crate) fn changed_shared_pages(&mut self, state: State) -> Result<Vec<(u64, u64)>> {
        let mut runs = Vec::new();
        for (&start, (len, hashes)) in &mut self.shared {
            let before = std::mem::replace(hashes, state.device.hash_pages(start, *len)?);
            let pages = (0..).step_by(PAGE as usize).zip(before.iter().zip(&*hashes));
            let changed: Vec<u64> =
                pages.filter(|(_, (a, b))| a != b).map(|(offset, _)| offset).collect();
            let joined = changed.chunk_by(|a, b| a + PAGE == *b);
            runs.extend(
                joined.map(|run| (start + run[0], (run.len() as u64 * PAGE).min(*len - run[0]))),
            );
        }
        Ok(runs)
    }

    /// Logs what the running launch, which is covered, has written to the host's memory.
    pub(crate) fn log_effects(&mut self, state: State) -> Result<()> {
        let mut written = state.host_memory_written()?.into_iter();
        written.try_for_each(|range| self.log_effect(state, range.start, range.end - range.start))
    }

    pub(crate) fn end_call(&mut self) -> Result<()> {
        self.log.append(Record::End).map_err(failed)
    }

    pub(crate) fn end_launch(&mut self) -> Result<()> {
        self.launches += 1;
        self.end_call()
    }

    /// A function that says whether a checkpoint or a stop is wanted by the time it is called.
    pub(crate) fn due(&self) -> impl Fn() -> bool + use<> {
        let (board, every, saved) = (self.board, self.every, self.last_save.time);
        move || {
            board.get(Word::Stop) > 0
                || board.get(Word::Save) > 0
                || every.is_some_and(|every| saved.elapsed() >= every)
        }
    }

    /// Takes a checkpoint if one is due, and stops the program if that was requested. `blocks` is
    /// the number of finished blocks of the running launch, or 0 between launches.
    pub(crate) fn checkpoint_if_due(&mut self, state: State, blocks: u64) -> Result<()> {
        let stops = self.board.get(Word::Stop) > 0;
        let is_requested = self.board.word(Word::Save).swap(0, Relaxed) > 0;
        if (is_requested || self.due()())
            && self.replay.is_none()
            && (self.last_save.log_len, self.last_save.blocks) != (self.log.position(), blocks)
        {
            if blocks > 0 {
                self.log_effects(state)?;
            }
            self.save(state, blocks, &device_buffers(state))?;
        }
        if stops { Err(Stop::Suspended) } else { Ok(()) }
    }

    /// Copies the device's buffers before the context ends. Memory from a pool outlives the
    /// context, but can't be read until the program makes another.
    pub(crate) fn keep_buffers_on_host(&mut self, state: State) -> Result<()> {
        let buffers = if self.replay.is_some() { Vec::new() } else { device_buffers(state) };
        let copy = |(address, size)| {
            let mut data = vec![0; size as usize];
            self.read_agreed(state, address, &mut data).map(|()| (address, data))
        };
        self.without_context = Some(buffers.into_iter().map(copy).collect::<Result<_>>()?);
        Ok(())
    }

    /// Takes a checkpoint of `buffers`, each given as its address and size.
    pub(crate) fn save(&mut self, state: State, blocks: u64, buffers: &[(u64, u64)]) -> Result<()> {
        if let Some(why) = (self.obstacle)() {
            return Err(Stop::Refused(format!(
                "a checkpoint of this program could not be resumed: {why}"
            )));
        }
        state.require_no_missed_buffer()?;
        if self.without_context.is_none() && state.variables().next().is_some() {
            self.with_protection(|protection| protection.settle(state))?;
            state.variables().try_for_each(|variables| variables.collect(state.device))?;
        }
        // Protection holds back what kernels have printed until it has voted.
        self.with_protection(|protection| protection.synchronized(state))?;
        self.log_printed()?;
        self.host_inputs.add_to(&mut self.log).map_err(failed)?;
        let mut draft = self.store.begin_differential(buffers.iter().map(|(_, size)| size).sum());
        for &(address, size) in buffers {
            let fetch = |at: u64, data: &mut [u8]| match self
                .without_context
                .as_ref()
                .and_then(|kept| kept.get(&address))
            {
                Some(kept) => {
                    data.copy_from_slice(&kept[at as usize..][..data.len()]);
                    Ok(())
                }
                None => self.read_agreed(state, address + at, data),
            };
            draft.add(Variable { id: address as i64, name: None, len: size }, fetch)?;
        }
        draft.log = Some(self.log.sync().map_err(failed)?);
        let position = Position { blocks, conventions: self.conventions };
        self.store.commit(draft, self.launches, position.to_json()).map_err(failed)?;
        self.last_save = LastSave { time: Instant::now(), log_len: self.log.position(), blocks };
        self.board.add(Word::Checkpoints, 1);
        self.board.add(Word::MidKernel, (blocks > 0).into());
        Ok(())
    }
}

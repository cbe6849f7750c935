//! Logs what the device has given the host, and takes checkpoints.

use crate::log::Record;
use crate::{Checkpointer, Result, failed};
use serde::{Deserialize, Serialize};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use warpguard_device::layout::{ORIGIN, PAGE};
use warpguard_protocol::Word;
use warpguard_runtime::{State, Stop, Supervisor};
use warpguard_store::{CHUNK, Variable};

/// The state of an image. The field names are the stored format.
#[derive(Serialize, Deserialize)]
pub struct Position {
    /// Those that are done of the launch in which the log ends.
    pub blocks: u64,
    #[serde(flatten)]
    pub conventions: Conventions,
}

/// How the runtime made the log's calls of the program's. A log that version 1 began keeps that version's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Conventions {
    /// See [`Supervisor::registered_alignment`].
    #[serde(default = "first_alignment")]
    pub alignment: Option<u64>,
    /// See [`Supervisor::takes_whole_words`].
    #[serde(default)]
    pub whole_words: bool,
}

impl Conventions {
    pub const CURRENT: Conventions = Conventions { alignment: None, whole_words: true };
}

fn first_alignment() -> Option<u64> {
    Some(256)
}

impl Position {
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::to_value(self).expect("it has only plain fields")
    }
}

/// The address and size of each buffer in device memory. Host memory is left out: a restart makes it as the program did.
fn device_buffers(state: State) -> Vec<(u64, u64)> {
    let all = state.memory.arena().allocations().map(|buffer| (buffer.address, buffer.size));
    all.filter(|(address, _)| *address >= ORIGIN).collect()
}

impl Checkpointer {
    pub(crate) fn log_effect(&mut self, state: State, address: u64, len: u64) -> Result<()> {
        for at in (0..len).step_by(CHUNK) {
            let mut data = vec![0; CHUNK.min((len - at) as usize)];
            state.device.read(address + at, &mut data)?;
            self.log.append_data(address + at, &data).map_err(failed)?;
        }
        Ok(())
    }

    /// Gives the runs of shared pages that have changed since the last call, as addresses and lengths.
    pub(crate) fn look_at_shared(&mut self, state: State) -> Result<Vec<(u64, u64)>> {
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

    /// Whether a checkpoint or a stop is wanted by now.
    pub(crate) fn due(&self) -> impl Fn() -> bool + use<> {
        let (board, every, saved) = (self.board, self.every, self.saved.0);
        move || {
            board.get(Word::Stop) > 0
                || board.get(Word::Save) > 0
                || every.is_some_and(|every| saved.elapsed() >= every)
        }
    }

    /// Saves and stops as asked. `blocks` are done of a launch that isn't.
    pub(crate) fn attend(&mut self, state: State, blocks: u64) -> Result<()> {
        let stops = self.board.get(Word::Stop) > 0;
        let asked = self.board.word(Word::Save).swap(0, Relaxed) > 0;
        if (asked || self.due()())
            && self.replay.is_none()
            && (self.saved.1, self.saved.2) != (self.log.position(), blocks)
        {
            if blocks > 0 {
                self.log_effects(state)?;
            }
            self.save(state, blocks, &device_buffers(state))?;
        }
        if stops { Err(Stop::Suspended) } else { Ok(()) }
    }

    /// Memory from a pool outlives the context, and can't be read until the program makes another.
    pub(crate) fn keep_buffers_on_host(&mut self, state: State) -> Result<()> {
        let buffers = if self.replay.is_some() { Vec::new() } else { device_buffers(state) };
        let copy = |(address, size)| {
            let mut data = vec![0; size as usize];
            self.read_agreed(state, address, &mut data).map(|()| (address, data))
        };
        self.without_context = Some(buffers.into_iter().map(copy).collect::<Result<_>>()?);
        Ok(())
    }

    pub(crate) fn save(&mut self, state: State, blocks: u64, buffers: &[(u64, u64)]) -> Result<()> {
        if let Some(why) = (self.obstacle)() {
            return Err(Stop::Refused(format!(
                "a checkpoint of this program could not be resumed: {why}"
            )));
        }
        // Protection holds back what kernels have printed until it has voted.
        self.tell_protection(|protection| protection.synchronized(state))?;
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
        self.saved = (Instant::now(), self.log.position(), blocks);
        self.board.add(Word::Checkpoints, 1);
        self.board.add(Word::MidKernel, (blocks > 0).into());
        Ok(())
    }
}

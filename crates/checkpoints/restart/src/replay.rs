//! Compares each call of a restart with the log. Where the log ends, it loads the checkpoint, and
//! from then on calls are logged.

use crate::checkpointer::Replay;
use crate::fingerprint::Fingerprint;
use crate::log::{Attachment, Record};
use crate::moved;
use crate::{Checkpointer, Failure, Result, failed};

use std::time::Instant;
use warpguard_device as device;
use warpguard_protocol::Word;
use warpguard_recording::Op;
use warpguard_runtime::{State, Stop, Supervisor};

/// The data that a call gives to the device, which may hold host pointers.
#[derive(Clone, Copy, Default)]
pub struct CallInput<'a> {
    pub data: &'a [u8],
    /// The device address that the data goes to. `None` for a launch's parameters.
    pub address: Option<u64>,
}

impl Checkpointer {
    /// The error for a restart that makes another call than the log has. `what` describes the call.
    fn differs(&self, what: &str) -> Stop {
        Stop::Refused(format!(
            "the program doesn't repeat the run that {} is a checkpoint of: they differ at device call {}, {what}. The \
             checkpoint is kept; give the program the same input, or use another folder",
            self.folder.display(),
            self.board.get(Word::Calls)
        ))
    }

    /// Takes in the attachments that come next in the log.
    pub(crate) fn read_attachments(&mut self) -> Result<()> {
        let Some(replay) = &mut self.replay else { return Ok(()) };
        while let Some((kind, data)) = self.log.next_attachment().map_err(failed)? {
            match kind {
                Attachment::Printed => {
                    self.printed.text.extend(data);
                    self.printed.logged = self.printed.text.len();
                }
                Attachment::HostInputs => self.host_inputs.note(&data),
                Attachment::Pointers => replay.pointers = data,
                Attachment::Moved => replay.moves.follow(&data),
            }
        }
        Ok(())
    }

    /// Checks a call against the log, or logs it. Returns `true` if the call is being replayed, so
    /// that its results must come from the log.
    pub(crate) fn replay_or_log(
        &mut self,
        state: State,
        call: Fingerprint,
        input: CallInput,
        what: &str,
    ) -> Result<bool> {
        self.board.add(Word::Calls, 1);
        self.load_if_log_ended(state)?;
        let Some(replay) = &mut self.replay else {
            // Log the host pointers in the call's data. The fingerprint's two hashes differ if it has any, except
            // for pointers to registered memory, which are hashed as arena addresses. So with aliases, always look.
            if call.exact != call.movable || !state.aliases().is_empty() {
                self.log
                    .attach(Attachment::Pointers, &moved::given_in(input.data))
                    .map_err(failed)?;
            }
            return self.log.append(Record::Call(call)).map(|()| false).map_err(failed);
        };
        let earlier = match self.log.next().map_err(failed)? {
            Record::Call(earlier) if earlier.matches(call) => earlier,
            _ => return Err(self.differs(what)),
        };
        let pointers = std::mem::take(&mut replay.pointers);
        replay.moves.learn(&pointers, input.data);
        if let Some(address) =
            // The data may hold host pointers that have moved, whose earlier values a log of version 1 lacks.
            // Note where they go, so that reading them back is refused.
            input.address.filter(|_| earlier.exact != call.exact && pointers.is_empty())
        {
            let pointer = |index: usize| u64::from_le_bytes(input.data.as_chunks().0[index]);
            let found = moved::host_pointers(input.data);
            self.lost_pointers
                .extend(found.map(|(index, _)| (address + 8 * index as u64, pointer(index))));
        }
        Ok(true)
    }

    /// Loads the checkpoint, if the whole log has now been replayed.
    pub(crate) fn load_if_log_ended(&mut self, state: State) -> Result<()> {
        self.read_attachments()?;
        let Some(Replay { image, moves, .. }) = self.replay.take_if(|_| !self.log.has_past())
        else {
            return Ok(());
        };
        // Each buffer is stored as a variable whose ID is its address.
        for variable in image.variables() {
            let load = |at, data: &[u8]| {
                let (address, mut data) = (variable.id as u64 + at, data.to_vec());
                moves
                    .update(address, &mut data)
                    .and_then(|()| self.restore_memory(state, address, &data))
                    .map_err(Failure)
            };
            image.read(variable.id, load).map_err(|failure| failure.0)?;
        }
        state.variables().try_for_each(|variables| variables.distribute(state.device))?;
        self.log.attach(Attachment::Moved, &moves.into_record()).map_err(failed)?;
        self.board.add(Word::Resumed, 1);
        (self.last_save.time, self.last_save.log_len) = (Instant::now(), self.log.position());
        Ok(())
    }

    /// Writes data of the earlier run to memory, and to its replicas.
    fn restore_memory(&mut self, state: State, address: u64, data: &[u8]) -> Result<()> {
        let buffer = state.memory.arena().containing(address);
        if buffer.is_none_or(|buffer| address + data.len() as u64 > buffer.address + buffer.size) {
            return Err(self.differs("where it lacks a buffer"));
        }
        let op = Op::Write { address, data };
        self.with_protection(|protection| protection.before_change(state, &op))?;
        op.store(state.device)?;
        self.with_protection(|protection| protection.observe(state, &op))
    }

    /// Reads the bytes of a record of data.
    fn read_data(&mut self, address: u64, data: &mut [u8]) -> Result<()> {
        self.log.read(data).map_err(failed)?;
        self.replay.as_ref().map_or(Ok(()), |replay| replay.moves.update(address, data))
    }

    /// Gives the host what a logged read gave it.
    pub(crate) fn repeat_read(&mut self, address: u64, data: &mut [u8]) -> Result<()> {
        self.read_attachments()?;
        match self.log.next().map_err(failed)? {
            Record::Data { len, .. } if len == data.len() as u64 => self.read_data(address, data),
            _ => Err(failed(self.log.damaged())),
        }
    }

    /// Repeats what a logged call wrote to the host's memory. Returns `false` if the log ends
    /// before the call does, because the checkpoint was taken during it.
    pub(crate) fn repeat_effects(&mut self, state: State) -> Result<bool> {
        loop {
            self.read_attachments()?;
            if !self.log.has_past() {
                return Ok(false);
            }
            let (address, len) = match self.log.next().map_err(failed)? {
                Record::Data { address, len } => (address, len),
                Record::Refused => {
                    return Err(device::Error::InvalidLaunch("as in the earlier run".into()).into());
                }
                _ => return Ok(true),
            };
            let mut data = vec![0; len as usize];
            self.read_data(address, &mut data)?;
            self.require_no_lost_pointer(address, &data)?;
            self.restore_memory(state, address, &data)?;
        }
    }

    /// Fails if the host is about to read a pointer of an earlier run, which a log of version 1 can't update.
    pub(crate) fn require_no_lost_pointer(&self, address: u64, data: &[u8]) -> Result<()> {
        let is_lost = |(place, pointer): (&u64, &u64)| {
            let word =
                data[(place - address) as usize..].first_chunk().copied().map(u64::from_le_bytes);
            // A word from 2^46 up to 2^47 looks like a host address on x86-64.
            word.is_some_and(|word| word != *pointer && word >> 46 == 1)
        };
        if self.lost_pointers.range(address..address + data.len() as u64).any(is_lost) {
            return Err(Stop::Refused(format!(
                "the program reads its own pointers back from the device, and the release that began {} didn't note \
                 them. The checkpoint is kept; use another folder",
                self.folder.display()
            )));
        }
        Ok(())
    }
}

//! Holds each call against the log until that ends, and then loads the checkpoint and logs the calls.

use crate::fingerprint::Fingerprint;
use crate::log::{Attachment, Record};
use crate::moved::{self, Moves};
use crate::save::Position;
use crate::{Checkpointer, Failure, Result, failed};
use serde::Deserialize;
use std::time::Instant;
use warpguard_device as device;
use warpguard_protocol::Word;
use warpguard_recording::Op;
use warpguard_runtime::{State, Stop, Supervisor};
use warpguard_store::{Image, Manifest, Store};

pub struct Replay {
    image: Image,
    pub position: Position,
    moves: Moves,
    /// The pointers that the log has for the next call.
    pointers: Vec<u8>,
}

impl Replay {
    pub fn of(store: &Store, manifest: &Manifest) -> std::result::Result<Replay, String> {
        let image = store.open(manifest).map_err(|error| error.0)?;
        let position = Position::deserialize(image.state()).ok().filter(|_| manifest.log.is_some());
        let position = position.ok_or("it is a checkpoint of the library")?;
        Ok(Replay { image, position, moves: Moves::default(), pointers: Vec::new() })
    }
}

/// What a call gives to the device, if that may hold pointers of the host.
#[derive(Clone, Copy, Default)]
pub struct Given<'a> {
    pub data: &'a [u8],
    /// Where it goes, unless it is a launch's parameters.
    pub address: Option<u64>,
}

impl Checkpointer {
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
                    self.printed.0.extend(data);
                    self.printed.1 = self.printed.0.len();
                }
                Attachment::HostInputs => self.host_inputs.note(&data),
                Attachment::Pointers => replay.pointers = data,
                Attachment::Moved => replay.moves.follow(&data),
            }
        }
        Ok(())
    }

    /// Gives whether the log has had this call already.
    pub(crate) fn call(
        &mut self,
        state: State,
        call: Fingerprint,
        given: Given,
        what: &str,
    ) -> Result<bool> {
        self.board.add(Word::Calls, 1);
        self.catch_up(state)?;
        let Some(replay) = &mut self.replay else {
            // The fingerprint has registered memory by its place in the arena.
            if call.exact != call.movable || !state.aliases().is_empty() {
                self.log
                    .attach(Attachment::Pointers, &moved::given_in(given.data))
                    .map_err(failed)?;
            }
            return self.log.append(Record::Call(call)).map(|()| false).map_err(failed);
        };
        let earlier = match self.log.next().map_err(failed)? {
            Record::Call(earlier) if earlier.matches(call) => earlier,
            _ => return Err(self.differs(what)),
        };
        let pointers = std::mem::take(&mut replay.pointers);
        replay.moves.learn(&pointers, given.data);
        if let Some(address) =
            given.address.filter(|_| earlier.exact != call.exact && pointers.is_empty())
        {
            let pointer = |index: usize| u64::from_le_bytes(given.data.as_chunks().0[index]);
            let found = moved::host_pointers(given.data);
            self.lost_pointers
                .extend(found.map(|(index, _)| (address + 8 * index as u64, pointer(index))));
        }
        Ok(true)
    }

    /// Loads the checkpoint, if the log has come to it.
    pub(crate) fn catch_up(&mut self, state: State) -> Result<()> {
        self.read_attachments()?;
        let Some(Replay { image, moves, .. }) = self.replay.take_if(|_| !self.log.has_past())
        else {
            return Ok(());
        };
        for variable in image.variables() {
            let load = |at, data: &[u8]| {
                let (address, mut data) = (variable.id as u64 + at, data.to_vec());
                moves
                    .update(address, &mut data)
                    .and_then(|()| self.put(state, address, &data))
                    .map_err(Failure)
            };
            image.read(variable.id, load).map_err(|failure| failure.0)?;
        }
        self.log.attach(Attachment::Moved, &moves.into_record()).map_err(failed)?;
        self.board.add(Word::Resumed, 1);
        (self.saved.0, self.saved.1) = (Instant::now(), self.log.position());
        Ok(())
    }

    fn put(&mut self, state: State, address: u64, data: &[u8]) -> Result<()> {
        let buffer = state.memory.arena().containing(address);
        if buffer.is_none_or(|buffer| address + data.len() as u64 > buffer.address + buffer.size) {
            return Err(self.differs("where it lacks a buffer"));
        }
        let op = Op::Write { address, data };
        self.tell_protection(|protection| protection.before_change(state, &op))?;
        op.store(state.device)?;
        self.tell_protection(|protection| protection.observe(state, &op))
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

    /// Gives the host what a logged call gave it. The log may end before that call does, which gives `false`.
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
            self.put(state, address, &data)?;
        }
    }

    /// Fails if the host is about to read a pointer of an earlier run, which a log of version 1 can't update.
    pub(crate) fn require_no_lost_pointer(&self, address: u64, data: &[u8]) -> Result<()> {
        let is_lost = |(place, pointer): (&u64, &u64)| {
            let word =
                data[(place - address) as usize..].first_chunk().copied().map(u64::from_le_bytes);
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

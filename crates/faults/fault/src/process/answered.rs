//! The part of a trial in the real program that gives it [`Answers`](crate::Answers) in place of a device.

use super::{ProcessTrial, failed};
use crate::{ExpectedCall, NEEDS_DEVICE, hash_of_change, hash_of_launch, hash_of_read};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use warpguard_ir::analysis::used_parameters;
use warpguard_recording::Op;
use warpguard_runtime::{PtxLaunch, Stop};

/// How far the program has come through the recorded calls.
#[derive(Default)]
pub struct Progress {
    /// The changes, launches and reads so far.
    calls: usize,
    /// The reads that have been answered, and those that the program has made.
    answered: usize,
    reads: usize,
    /// For each kernel's ID, the bytes of its parameters that it reads.
    used_params: HashMap<u32, Vec<Range<usize>>>,
}

impl ProcessTrial {
    pub(super) fn is_answered(&self) -> bool {
        self.config.answered_calls.is_some()
    }

    fn require_call(&mut self, hash: u64) -> Result<(), Stop> {
        let recorded =
            self.config.answered_calls.as_ref().and_then(|all| all.get(self.progress.calls));
        self.progress.calls += 1;
        // After a crash, nothing that the program does reaches the device.
        if recorded == Some(&hash) || self.crash().is_some() {
            Ok(())
        } else {
            Err(failed(NEEDS_DEVICE))
        }
    }

    /// Fails if answers don't hold after this operation, or it is a read that got none.
    pub(super) fn require_answered(&mut self, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.progress.reads += usize::from(matches!(op, Op::Read { .. }));
        let is_unanswered = self.progress.reads > self.progress.answered
            || matches!(op, Op::Expose { .. } | Op::Opaque(_));
        match hash_of_change(op) {
            _ if !self.is_answered() => Ok(()),
            _ if is_unanswered => Err(failed(NEEDS_DEVICE)),
            hash => hash.map_or(Ok(()), |hash| self.require_call(hash)),
        }
    }

    /// Stands in for the latest launch.
    pub(super) fn answer_launch(&mut self, launch: &PtxLaunch) -> Result<(), Stop> {
        let used = self.progress.used_params.entry(launch.code.id);
        let used = used.or_insert_with(|| used_parameters(launch.code.prepared.kernel()));
        let hash = hash_of_launch(&launch.shape, launch.params, used);
        self.require_call(hash)?;
        if let Some(answers) = self.request.answers.as_ref().filter(|_| self.started) {
            let halted = answers.halted.filter(|(launch, _)| *launch < self.launches);
            (self.evidence.fired, self.evidence.halted) =
                (answers.fired.clone(), halted.map(|(_, why)| why));
        }
        self.next = self.next.filter(|_| self.crash().is_none());
        self.save_evidence()
    }

    pub(super) fn answer_read(&mut self, address: u64, data: &mut [u8]) -> Result<(), Stop> {
        self.require_call(hash_of_read(address, data.len() as u64))?;
        let expected = match self.next.and_then(|next| self.config.events.get(next)) {
            Some(ExpectedCall::Read(expected))
                if (expected.address, expected.len) == (address, data.len() as u64) =>
            {
                expected
            }
            _ => return Err(failed(NEEDS_DEVICE)),
        };
        let answers = self.request.answers.as_ref();
        match answers
            .and_then(|answers| Some((&answers.file, answers.reads.get(&self.progress.answered)?)))
        {
            Some((path, offset)) => File::open(path)
                .and_then(|file| file.read_exact_at(data, *offset))
                .map_err(failed)?,
            None => data.copy_from_slice(&self.reference.data(expected, 0, data.len())?),
        }
        self.progress.answered += 1;
        Ok(())
    }
}

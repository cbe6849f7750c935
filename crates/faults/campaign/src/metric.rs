//! The user's own judge of what the host reads: a command that runs as long as the campaign.
//!
//! `docs/networks.md` has the protocol. The command first gets all fault-free results, and then for
//! each trial only the parts that differ.

use crate::baseline::Baseline;
use serde_json::json;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use warpguard_error::{Error, Result};
use warpguard_replay::Script;

/// A part of a read in which a trial differs.
pub struct Change {
    pub read: usize,
    pub offset: u64,
    pub data: Vec<u8>,
}

pub struct Metric {
    command: String,
    /// The index of the first read that it judges. Those before come before any fault.
    first_read: usize,
    process: Mutex<(Child, BufReader<ChildStdout>)>,
}

impl Metric {
    /// Starts the command, and fails unless it accepts the fault-free results.
    pub fn start(command: &str, script: &Script, baseline: &Baseline) -> Result<Metric> {
        let mut child = Command::new("sh")
            .args(["-c", command])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| Error::Input(format!("--metric `{command}`: {error}")))?;
        let answers = BufReader::new(child.stdout.take().expect("it is piped"));
        let first_read = script.reads.partition_point(|read| read.after <= script.labels.start);
        let metric =
            Metric { command: command.into(), first_read, process: Mutex::new((child, answers)) };
        let (mut heads, mut data) = (Vec::new(), Vec::new());
        for (read, expected) in script.reads.iter().zip(&baseline.reads).skip(first_read) {
            heads.push(json!({"name": read.buffer, "dtype": expected.dtype, "shape": read.shape, "bytes": read.len}));
            data.push(baseline.reference.data(expected, 0, read.len as usize)?);
        }
        match metric.ask(json!({"reads": heads}), data.iter().map(|bytes| &**bytes))? {
            true => Ok(metric),
            false => {
                Err(Error::Input("the metric calls the results without any fault wrong".into()))
            }
        }
    }

    /// Whether the results are still right with these changes.
    pub fn accepts(&self, changes: &[Change]) -> Result<bool> {
        let head = |change: &Change| json!({"read": change.read - self.first_read, "offset": change.offset, "bytes": change.data.len()});
        let heads: Vec<_> = changes.iter().map(head).collect();
        self.ask(json!({"changes": heads}), changes.iter().map(|change| &*change.data))
    }

    fn ask<'a>(
        &self,
        head: serde_json::Value,
        mut data: impl Iterator<Item = &'a [u8]>,
    ) -> Result<bool> {
        let (child, answers) = &mut *self.process.lock().unwrap_or_else(PoisonError::into_inner);
        let (input, mut answer) = (child.stdin.as_mut().expect("it is piped"), String::new());
        let sent = input.write_all(format!("{head}\n").as_bytes());
        // A command that has failed gives no answer, which the message below says.
        _ = sent
            .and_then(|()| data.try_for_each(|bytes| input.write_all(bytes)))
            .and_then(|()| answers.read_line(&mut answer));
        match answer.trim() {
            "right" => Ok(true),
            "wrong" => Ok(false),
            "" => Err(Error::Input(format!(
                "--metric `{}` has ended without an answer",
                self.command
            ))),
            other => Err(Error::Input(format!(
                "--metric must answer `right` or `wrong`, and not `{other}`"
            ))),
        }
    }
}

impl Drop for Metric {
    /// Waiting closes its input, which tells it to end.
    fn drop(&mut self) {
        _ = self.process.get_mut().map(|(child, _)| child.wait());
    }
}

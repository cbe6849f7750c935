//! Adds trials to the results.

use super::integrity::Checksum;
use super::{Row, Store};
use crate::Trial;
use rusqlite::{CachedStatement, params};
use std::borrow::Cow;
use std::fmt::Write;
use std::time::UNIX_EPOCH;
use warpguard_error::Result;
use warpguard_fault::Place;

/// Inserts rows into one store.
pub(super) struct Inserter<'a> {
    store: &'a Store,
    statement: CachedStatement<'a>,
    checksum: Checksum,
}

impl Inserter<'_> {
    pub fn insert(&mut self, row: &Row) -> Result<()> {
        let values = params![
            row.trial,
            row.id,
            row.outcome.name(),
            row.kernel,
            row.launch,
            row.block,
            row.thread,
            row.fired,
            row.ptx_line,
            row.instruction,
            row.source_file,
            row.source_line,
            row.width,
            row.value_before,
            row.value_after,
            row.elements,
            row.max_abs_error,
            row.max_rel_error,
            row.reason,
            row.path.name(),
            self.checksum.of_row(row),
            row.layer,
            row.buffer,
            row.element,
            row.wrong_samples,
        ];
        self.statement.execute(values).map(drop).map_err(|error| self.store.failed()(error))
    }
}

impl Store {
    /// Stores all that `work` inserts and sets, or none of it.
    pub(super) fn in_transaction(
        &self,
        work: impl FnOnce(&mut Inserter) -> Result<()>,
    ) -> Result<()> {
        self.require_no_other_writer()?;
        self.upgrade()?;
        let transaction = self.connection.unchecked_transaction().map_err(self.failed())?;
        let statement = format!("INSERT INTO trials VALUES (?{})", ", ?".repeat(24));
        let statement = self.connection.prepare_cached(&statement).map_err(self.failed())?;
        work(&mut Inserter { store: self, statement, checksum: Checksum::default() })?;
        transaction.commit().map_err(self.failed())
    }

    /// Stores these trials or none, and the seconds that all trials have taken so far.
    pub fn insert(&self, trials: &[(u64, Trial)], seconds: f64) -> Result<()> {
        self.in_transaction(|inserter| {
            let mut buffers = Default::default();
            for (number, trial) in trials {
                inserter.insert(&as_row(*number, trial, &mut buffers))?;
            }
            self.set("seconds", &seconds)?;
            self.set("ended", &UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64())
        })
    }
}

/// The row of a trial. Its texts are written into the three buffers.
fn as_row<'a>(number: u64, trial: &'a Trial, [id, before, after]: &'a mut [String; 3]) -> Row<'a> {
    let Trial { fault, kernel, layer, buffer, wrong_samples, outcome, evidence, path } = trial;
    let (block, thread) = match fault.place {
        Place::Thread { block, thread, .. } => (Some(block), Some(thread.into())),
        _ => (None, None),
    };
    let fired = evidence.fired.as_ref();
    let instruction = fired.and_then(|fired| fired.instruction.as_ref());
    let source = fired.and_then(|fired| fired.source.as_ref());
    let difference = &evidence.difference;
    let measured = difference.max_abs > 0.0 || difference.not_float == 0;
    let size =
        |error: f64| measured.then_some(if error == f64::MAX { f64::INFINITY } else { error });
    Row {
        trial: number,
        id: rewritten(id, format_args!("{fault}")),
        outcome: *outcome,
        kernel: kernel.into(),
        launch: crate::trial::launch_of(fault, evidence),
        block,
        thread,
        fired: fired.is_some(),
        ptx_line: instruction.map(|(line, _)| *line),
        instruction: instruction.map(|(_, mnemonic)| mnemonic.into()),
        source_file: source.map(|(file, _)| file.into()),
        source_line: source.map(|(_, line)| *line),
        width: fired.map(|fired| fired.width),
        value_before: fired.map(|fired| rewritten(before, format_args!("{:#x}", fired.before))),
        value_after: fired.map(|fired| rewritten(after, format_args!("{:#x}", fired.after))),
        elements: difference.elements,
        max_abs_error: size(difference.max_abs),
        max_rel_error: size(difference.max_rel),
        reason: evidence.reason().map(Cow::Owned),
        path: *path,
        layer: layer.as_deref().map(Cow::Borrowed),
        buffer: buffer.as_ref().map(|(name, _)| name.into()),
        element: buffer.as_ref().map(|(_, index)| *index),
        wrong_samples: *wrong_samples,
    }
}

/// Replaces the buffer's text. A new string for each trial would take a third of the time of
/// storing it.
fn rewritten<'a>(buffer: &'a mut String, text: std::fmt::Arguments) -> Cow<'a, str> {
    buffer.clear();
    buffer.write_fmt(text).expect("a string takes any text");
    Cow::Borrowed(buffer)
}

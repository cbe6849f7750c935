//! Adds trials to the results.
//!
//! Only one thread can write to SQLite, so other threads turn the trials into plain values for it.

use super::integrity::Checksum;
use super::{Row, Store};
use crate::Trial;
use rusqlite::types::{ToSqlOutput, ValueRef};
use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;
use std::time::UNIX_EPOCH;
use warpguard_error::Result;
use warpguard_fault::{Place, TRIALS_PER_THREAD, in_parallel};

/// The trials of a batch come in any order, and their pages should be at hand.
const CACHE_KIB: i32 = 16 << 10;
const COLUMNS: usize = 25;
/// Starting a statement costs as much as inserting a row.
const ROWS_PER_STATEMENT: usize = 32;

enum Value {
    Null,
    Integer(i64),
    Real(f64),
    Text(Range<u32>),
}

/// Rows with their checksums, ready to be inserted.
#[derive(Default)]
pub(super) struct NewRows {
    values: Vec<Value>,
    text: String,
    checksum: Checksum,
}

impl NewRows {
    pub fn is_full(&self) -> bool {
        self.values.len() >= COLUMNS * TRIALS_PER_THREAD
    }

    pub fn push(&mut self, row: &Row) {
        let mut text = |text: Option<&str>| {
            text.map_or(Value::Null, |text| {
                let start = self.text.len() as u32;
                self.text.push_str(text);
                Value::Text(start..self.text.len() as u32)
            })
        };
        let integer =
            |value: Option<u64>| value.map_or(Value::Null, |value| Value::Integer(value as i64));
        let real = |value: Option<f64>| value.map_or(Value::Null, Value::Real);
        let values: [Value; COLUMNS] = [
            integer(Some(row.trial)),
            text(Some(&row.id)),
            text(Some(row.outcome.name())),
            text(Some(&row.kernel)),
            integer(Some(row.launch)),
            integer(row.block),
            integer(row.thread),
            integer(Some(row.fired.into())),
            integer(row.ptx_line.map(u64::from)),
            text(row.instruction.as_deref()),
            text(row.source_file.as_deref()),
            integer(row.source_line.map(u64::from)),
            integer(row.width.map(u64::from)),
            text(row.value_before.as_deref()),
            text(row.value_after.as_deref()),
            integer(Some(row.elements)),
            real(row.max_abs_error),
            real(row.max_rel_error),
            text(row.reason.as_deref()),
            text(Some(row.path.name())),
            Value::Integer(self.checksum.of_row(row)),
            text(row.layer.as_deref()),
            text(row.buffer.as_deref()),
            integer(row.element),
            integer(row.wrong_samples),
        ];
        self.values.extend(values);
    }
}

impl Store {
    /// Stores all that `work` inserts and sets, or none of it.
    pub(super) fn in_transaction(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.require_no_other_writer()?;
        self.upgrade()?;
        self.connection.pragma_update(None, "cache_size", -CACHE_KIB).map_err(self.failed())?;
        let transaction = self.connection.unchecked_transaction().map_err(self.failed())?;
        work()?;
        transaction.commit().map_err(self.failed())
    }

    pub(super) fn insert_rows(&self, NewRows { values, text, .. }: &NewRows) -> Result<()> {
        let insert = |values: &[Value], rows: usize| {
            let row = format!("(?{})", ",?".repeat(COLUMNS - 1));
            // `OR FAIL` spares SQLite a journal for the statement. An error undoes the whole transaction anyway.
            let statement =
                format!("INSERT OR FAIL INTO trials VALUES {}", vec![row; rows].join(","));
            let mut statement = self.connection.prepare_cached(&statement)?;
            let borrowed = |value: &Value| match *value {
                Value::Null => ValueRef::Null,
                Value::Integer(number) => ValueRef::Integer(number),
                Value::Real(number) => ValueRef::Real(number),
                Value::Text(Range { start, end }) => {
                    ValueRef::Text(&text.as_bytes()[start as usize..end as usize])
                }
            };
            let mut bound: &[Value] = &[];
            values.chunks(rows * COLUMNS).try_for_each(|values| {
                // A parameter keeps its value, and half of the columns seldom change.
                for (at, value) in values.iter().map(borrowed).enumerate() {
                    if bound.get(at).map(borrowed) != Some(value) {
                        statement.raw_bind_parameter(at + 1, ToSqlOutput::Borrowed(value))?;
                    }
                }
                bound = values;
                statement.raw_execute().map(drop)
            })
        };
        let (most, rest) =
            values.split_at(values.len() - values.len() % (ROWS_PER_STATEMENT * COLUMNS));
        insert(most, ROWS_PER_STATEMENT).and_then(|()| insert(rest, 1)).map_err(self.failed())
    }

    /// Stores these trials or none, and the seconds that all trials have taken so far. It may use `threads`.
    pub fn insert<'a>(
        &self,
        trials: impl Iterator<Item = &'a (u64, Trial)>,
        seconds: f64,
        threads: usize,
    ) -> Result<()> {
        let mut trials = Vec::from_iter(trials.map(|(number, trial)| (*number, trial)));
        trials.sort_unstable_by_key(|(number, _)| *number);
        let encoded = in_parallel(threads, trials.chunks(TRIALS_PER_THREAD), |chunk| {
            let values = Vec::with_capacity(chunk.len() * COLUMNS);
            let (mut rows, mut buffers) =
                (NewRows { values, ..NewRows::default() }, Default::default());
            chunk
                .iter()
                .for_each(|(number, trial)| rows.push(&as_row(*number, trial, &mut buffers)));
            rows
        });
        self.in_transaction(|| {
            encoded.iter().try_for_each(|rows| self.insert_rows(rows))?;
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

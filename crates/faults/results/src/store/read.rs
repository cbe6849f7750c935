//! Finished results, as reports and exports read them.

use super::Store;
use super::integrity::Checksum;
use crate::Isolation;
use rusqlite::types::FromSqlError;
use serde::Serialize;
use std::borrow::Cow;
use std::ops::Range;
use warpguard_error::Result;
use warpguard_fault::Outcome;

/// A trial as it is stored. `docs/formats.md` describes the columns.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Row<'a> {
    pub trial: u64,
    pub id: Cow<'a, str>,
    pub outcome: Outcome,
    pub kernel: Cow<'a, str>,
    pub launch: u64,
    pub block: Option<u64>,
    pub thread: Option<u64>,
    pub fired: bool,
    pub ptx_line: Option<u32>,
    pub instruction: Option<Cow<'a, str>>,
    pub source_file: Option<Cow<'a, str>>,
    pub source_line: Option<u32>,
    pub width: Option<u32>,
    pub value_before: Option<Cow<'a, str>>,
    pub value_after: Option<Cow<'a, str>>,
    pub elements: u64,
    pub max_abs_error: Option<f64>,
    pub max_rel_error: Option<f64>,
    pub reason: Option<Cow<'a, str>>,
    pub path: Isolation,
    pub layer: Option<Cow<'a, str>>,
    pub buffer: Option<Cow<'a, str>>,
    pub element: Option<u64>,
    pub wrong_samples: Option<u64>,
}

impl Store {
    /// The trials with a number below this are those of the summary. A larger campaign may have
    /// left more.
    pub fn end(&self) -> Result<u64> {
        let trials = self.summary()?.map_or(0, |summary| summary.trials);
        Ok(self.get("end")?.unwrap_or(trials))
    }

    /// Calls `visit` with each trial of the summary, in order.
    pub fn rows(&self, visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        self.rows_of(&(0..self.end()?), visit)
    }

    /// The IDs of the first `most` trials that had this outcome in the real program.
    pub fn faults_in_program(&self, outcome: Outcome, most: u32) -> Result<Vec<String>> {
        let query =
            "SELECT id FROM trials WHERE path = ?1 AND outcome = ?2 ORDER BY trial LIMIT ?3";
        let mut query = self.connection.prepare(query).map_err(self.failed())?;
        let ids =
            query.query_map((Isolation::Process.name(), outcome.name(), most), |row| row.get(0));
        ids.and_then(Iterator::collect).map_err(self.failed())
    }

    /// As [`rows`](Self::rows), for the stored trials with these numbers.
    pub fn rows_of(
        &self,
        trials: &Range<u64>,
        mut visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        // The query has no upper limit, so that a damaged number can't pass for the end.
        let query = "SELECT * FROM trials WHERE trial >= ?1 ORDER BY trial";
        let (mut query, failed) =
            (self.connection.prepare(query).map_err(self.failed())?, self.failed());
        let mut rows = query.query([trials.start]).map_err(&failed)?;
        let (mut next, mut checksum) = (trials.start, Checksum::default());
        while let Some(stored) = rows.next().map_err(&failed)? {
            let row = read_row(stored, self.version.get()).map_err(&failed)?;
            let is_whole = !self.has_checksums() || stored.get(20) == Ok(checksum.of_row(&row));
            if !is_whole || row.trial < next {
                return Err(self.damaged(format!("trial {} is not what was stored", row.trial)));
            } else if row.trial >= trials.end {
                break;
            }
            next = row.trial + 1;
            visit(row)?;
        }
        Ok(())
    }
}

fn read_row<'a>(row: &'a rusqlite::Row, version: u32) -> rusqlite::Result<Row<'a>> {
    let optional = |column: usize| {
        Ok::<_, rusqlite::Error>(row.get_ref(column)?.as_str_or_null()?.map(Cow::Borrowed))
    };
    let text = |column| optional(column).map(Option::unwrap_or_default);
    let (outcome, path): (Cow<str>, Cow<str>) = (text(2)?, text(19)?);
    let unknown =
        |name: &str| FromSqlError::Other(format!("`{name}` is no outcome or path").into());
    Ok(Row {
        trial: row.get(0)?,
        id: text(1)?,
        outcome: outcome.parse().map_err(|_| unknown(&outcome))?,
        kernel: text(3)?,
        launch: row.get(4)?,
        block: row.get(5)?,
        thread: row.get(6)?,
        fired: row.get(7)?,
        ptx_line: row.get(8)?,
        instruction: optional(9)?,
        source_file: optional(10)?,
        source_line: row.get(11)?,
        width: row.get(12)?,
        value_before: optional(13)?,
        value_after: optional(14)?,
        elements: row.get(15)?,
        max_abs_error: row.get(16)?,
        max_rel_error: row.get(17)?,
        reason: optional(18)?,
        path: path.parse().map_err(|_| unknown(&path))?,
        layer: if version >= 3 { optional(21)? } else { None },
        buffer: if version >= 3 { optional(22)? } else { None },
        element: if version >= 3 { row.get(23)? } else { None },
        wrong_samples: if version >= 3 { row.get(24)? } else { None },
    })
}

impl Row<'_> {
    /// Whether its fault was in a comparison or a vote.
    pub fn hit_voter(&self) -> bool {
        self.id.get(8..10) == Some(".v")
    }
}

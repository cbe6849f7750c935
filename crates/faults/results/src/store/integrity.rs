//! Finds damage in stored results, and gives those of version 1 their checksums.
//!
//! SQLite checks the structure of its file but no value, and a flipped bit can turn one outcome into
//! another. So each row has a checksum, which is verified whenever the row is read.

use super::{FORMAT_VERSION, Row, Store};
use crate::Counts;
use rusqlite::params;
use twox_hash::XxHash3_64;
use warpguard_error::{Error, Result};

/// The bytes of a row, as they are hashed. Each value is a 0 if it is `NULL`, and else a 1 and its
/// bytes, as `docs/formats.md` says.
#[derive(Default)]
pub(super) struct Checksum(Vec<u8>);

impl Checksum {
    fn number(&mut self, value: Option<impl Into<u64>>) {
        self.0.push(value.is_some().into());
        value.into_iter().for_each(|number| self.0.extend_from_slice(&number.into().to_le_bytes()));
    }

    fn text(&mut self, value: Option<&str>) {
        self.number(value.map(|text| text.len() as u64));
        self.0.extend_from_slice(value.unwrap_or_default().as_bytes());
    }

    /// SQLite stores a NaN as `NULL`, and -0 as 0.
    fn real(&mut self, value: Option<f64>) {
        self.number(value.filter(|real| !real.is_nan()).map(|real| (real + 0.0).to_bits()));
    }

    fn finish(&mut self) -> i64 {
        let checksum = XxHash3_64::oneshot(&self.0);
        self.0.clear();
        checksum as i64
    }

    pub fn of_entry(key: &str, value: &str) -> i64 {
        let mut checksum = Checksum::default();
        checksum.text(Some(key));
        checksum.text(Some(value));
        checksum.finish()
    }

    pub fn of_row(&mut self, row: &Row) -> i64 {
        self.number(Some(row.trial));
        self.text(Some(&row.id));
        self.text(Some(row.outcome.name()));
        self.text(Some(&row.kernel));
        self.number(Some(row.launch));
        self.number(row.block);
        self.number(row.thread);
        self.number(Some(row.fired));
        self.number(row.ptx_line);
        self.text(row.instruction.as_deref());
        self.text(row.source_file.as_deref());
        self.number(row.source_line);
        self.number(row.width);
        self.text(row.value_before.as_deref());
        self.text(row.value_after.as_deref());
        self.number(Some(row.elements));
        self.real(row.max_abs_error);
        self.real(row.max_rel_error);
        self.text(row.reason.as_deref());
        self.text(Some(row.path.name()));
        // A row without these has the checksum that it had in version 2.
        if row.layer.is_some()
            || row.buffer.is_some()
            || row.element.or(row.wrong_samples).is_some()
        {
            self.text(row.layer.as_deref());
            self.text(row.buffer.as_deref());
            self.number(row.element);
            self.number(row.wrong_samples);
        }
        self.finish()
    }
}

impl Store {
    pub(super) fn has_checksums(&self) -> bool {
        self.version.get() >= 2
    }

    pub(super) fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::Input(format!(
            "{} is damaged ({problem}); restore it from a copy, or remove its folder and run the campaign again",
            self.path.display()
        ))
    }

    fn verify_structure(&self, pragma: &str) -> Result<()> {
        let found = self.connection.query_row(pragma, [], |row| row.get::<_, String>(0));
        match found.map_err(self.failed())? {
            text if text == "ok" => Ok(()),
            text => Err(self.damaged(text.lines().last().unwrap_or_default())),
        }
    }

    /// The rows of the table `campaign`, with their checksums if they have any.
    fn entries(&self) -> Result<Vec<(String, String, Option<i64>)>> {
        let entry = |row: &rusqlite::Row| {
            let checksum = self.has_checksums().then(|| row.get(2)).transpose()?;
            Ok((row.get(0)?, row.get(1)?, checksum))
        };
        let read =
            || self.connection.prepare("SELECT * FROM campaign")?.query_map([], entry)?.collect();
        rusqlite::Result::map_err(read(), self.failed())
    }

    /// Checks the entries and not the trials, which is quick.
    pub(super) fn verify_entries(&self) -> Result<()> {
        self.verify_structure("PRAGMA integrity_check(campaign)")?;
        for (key, value, checksum) in self.entries()? {
            if checksum.is_some_and(|stored| stored != Checksum::of_entry(&key, &value)) {
                return Err(self.damaged(format!("its `{key}` is not what was stored")));
            }
        }
        Ok(())
    }

    /// Reads all trials, and fails unless they are the ones that were stored.
    pub fn verify(&self) -> Result<()> {
        // Another command may be adding trials.
        let _snapshot = self.connection.unchecked_transaction().map_err(self.failed())?;
        self.verify_structure("PRAGMA integrity_check(1)")?;
        if self.identity()?.is_none() && !self.is_empty()? {
            return Err(self.damaged("it has trials, but no settings"));
        }
        let (end, mut counts) = (self.end()?, Counts::default());
        self.rows_of(&(0..u64::MAX), |row| {
            counts[row.outcome] += u64::from(row.trial < end);
            Ok(())
        })?;
        match self.summary()? {
            Some(summary) if summary.outcomes != counts => {
                Err(self.damaged("it doesn't hold the trials of its summary"))
            }
            _ => Ok(()),
        }
    }

    /// Brings older results to the present version, all at once or not at all.
    pub(super) fn upgrade(&self) -> Result<()> {
        if self.version.get() == FORMAT_VERSION {
            return Ok(());
        }
        let transaction = self.connection.unchecked_transaction().map_err(self.failed())?;
        if !self.has_checksums() {
            self.add_checksums()?;
        }
        let added = transaction.execute_batch(&format!(
            "ALTER TABLE trials ADD layer TEXT;
             ALTER TABLE trials ADD buffer TEXT;
             ALTER TABLE trials ADD element INTEGER;
             ALTER TABLE trials ADD wrong_samples INTEGER;
             PRAGMA user_version = {FORMAT_VERSION};"
        ));
        added
            .and_then(|()| transaction.commit())
            .map(|()| self.version.set(FORMAT_VERSION))
            .map_err(self.failed())
    }

    fn add_checksums(&self) -> Result<()> {
        let (entries, mut trials, mut checksum) =
            (self.entries()?, Vec::new(), Checksum::default());
        self.rows_of(&(0..u64::MAX), |row| {
            trials.push((row.trial, checksum.of_row(&row)));
            Ok(())
        })?;
        let add = || {
            self.connection.execute_batch(
                "ALTER TABLE campaign ADD checksum INTEGER NOT NULL DEFAULT 0;
                 ALTER TABLE trials ADD checksum INTEGER NOT NULL DEFAULT 0;",
            )?;
            for (key, value, _) in entries {
                let values = params![key, Checksum::of_entry(&key, &value)];
                self.connection
                    .execute("UPDATE campaign SET checksum = ?2 WHERE key = ?1", values)?;
            }
            let update = "UPDATE trials SET checksum = ?2 WHERE trial = ?1";
            trials.into_iter().try_for_each(|trial| {
                self.connection.prepare_cached(update)?.execute(trial).map(drop)
            })
        };
        add().map_err(self.failed())
    }
}

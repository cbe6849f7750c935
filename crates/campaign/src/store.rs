//! A campaign's results, in SQLite.
//!
//! A trial's number is its key, and rows are added in transactions, so a campaign that is killed at
//! any moment resumes with each trial counted once.

mod merge;
mod read;

pub use read::Row;

use crate::{Error, Inputs, Result, Settings, Shard, Trial};
use rusqlite::{Connection, OptionalExtension, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use warpguard_device::{DeviceKind, TensorCores};
use warpguard_fault::{Outcome, Place};

/// The format version that this release writes.
pub const FORMAT_VERSION: u32 = 1;
/// "WGRS"
const APPLICATION_ID: u32 = 0x5747_5253;
const CACHE_KIB: i32 = 16 << 10;

/// What makes two commands the same campaign.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub settings: Settings,
    pub device: DeviceKind,
    #[serde(default)]
    pub tensor_cores: TensorCores,
    pub command: Vec<String>,
    /// Of the program's file, where the target is a program.
    pub program_hash: Option<u64>,
    /// The files of the program; results of version 1 lack them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<Inputs>,
    pub code_hash: u32,
    pub data_hash: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
}

pub struct Store {
    path: PathBuf,
    connection: Connection,
}

impl Store {
    /// Its name in a campaign's folder.
    pub const FILE: &str = "results.sqlite";

    /// Opens the file, or creates it.
    pub fn open(path: &Path) -> Result<Store> {
        Store::open_or(path, "choose another --out")
    }

    /// As [`open`](Self::open), for a file that is a command's input.
    pub fn read(path: &Path) -> Result<Store> {
        Store::open_or(path, "remove its folder, and run its campaign again")
    }

    fn open_or(path: &Path, remedy: &str) -> Result<Store> {
        let unreadable = |error| Error::Input(format!("{}: {error}; {remedy}", path.display()));
        // A path that starts with `file:` would be taken for a URI.
        let absolute = std::path::absolute(path).map_err(Error::input(path))?;
        let connection = Connection::open(absolute).map_err(unreadable)?;
        let number =
            |query| connection.query_row(query, [], |row| row.get::<_, u32>(0)).map_err(unreadable);
        let (id, version) = (number("PRAGMA application_id")?, number("PRAGMA user_version")?);
        if number("SELECT count(*) FROM sqlite_schema")? == 0 {
            let marks = format!(
                "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};"
            );
            let schema = include_str!("schema.sql");
            connection
                .execute_batch(&format!("BEGIN; {marks} {schema} COMMIT;"))
                .map_err(unreadable)?;
        } else if id != APPLICATION_ID {
            return Err(Error::Input(format!(
                "{} holds no results of warpguard; {remedy}",
                path.display()
            )));
        } else if version > FORMAT_VERSION {
            return Err(Error::Input(format!(
                "{} has format version {version}, and this warpguard reads up to {FORMAT_VERSION}; upgrade warpguard",
                path.display()
            )));
        }
        connection.busy_timeout(std::time::Duration::from_secs(60)).map_err(unreadable)?;
        // The trials of a batch come in any order, and their pages should be at hand.
        connection.pragma_update(None, "cache_size", -CACHE_KIB).map_err(unreadable)?;
        Ok(Store { path: path.to_owned(), connection })
    }

    fn failed<E: std::fmt::Display>(&self) -> impl Fn(E) -> Error + use<E> {
        let path = self.path.clone();
        move |error| {
            Error::Tool(format!("{}: {error}; the trials stored so far are kept", path.display()))
        }
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let query =
            self.connection.query_row("SELECT value FROM campaign WHERE key = ?1", [key], |row| {
                row.get::<_, String>(0)
            });
        let text = query.optional().map_err(self.failed())?;
        text.map(|text| serde_json::from_str(&text)).transpose().map_err(self.failed())
    }

    pub(crate) fn set(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(value).map_err(self.failed())?;
        self.connection
            .execute("INSERT OR REPLACE INTO campaign VALUES (?1, ?2)", [key, &text])
            .map_err(self.failed())?;
        Ok(())
    }

    /// Makes a store with no trials the one of this campaign.
    pub fn begin(&self, identity: &Identity) -> Result<()> {
        self.connection.execute("DELETE FROM campaign", []).map_err(self.failed())?;
        self.set("identity", identity)
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        self.get("identity")
    }

    /// Stores these trials or none, and the seconds that all trials have taken so far.
    pub(crate) fn insert(&self, trials: &[(u64, Trial)], seconds: f64) -> Result<()> {
        let transaction = self.connection.unchecked_transaction().map_err(self.failed())?;
        let statement = format!("INSERT INTO trials VALUES (?{})", ", ?".repeat(19));
        let mut insert = transaction.prepare_cached(&statement).map_err(self.failed())?;
        let [mut id, mut before, mut after] = [const { String::new() }; 3];
        for (number, Trial { fault, kernel, outcome, evidence, path }) in trials {
            let (block, thread) = match fault.place {
                Place::Thread { block, thread, .. } => (Some(block), Some(thread)),
                Place::Memory { .. } | Place::Lane { .. } => (None, None),
            };
            let fired = evidence.fired.as_ref();
            let instruction = fired.and_then(|fired| fired.instruction.as_ref());
            let source = fired.and_then(|fired| fired.source.as_ref());
            let difference = &evidence.difference;
            let measured = difference.max_abs > 0.0 || difference.not_float == 0;
            let size = |error: f64| {
                measured.then_some(if error == f64::MAX { f64::INFINITY } else { error })
            };
            insert
                .execute(params![
                    number,
                    rewritten(&mut id, format_args!("{fault}")),
                    outcome.name(),
                    kernel,
                    crate::trial::launch_of(fault, evidence),
                    block,
                    thread,
                    fired.is_some(),
                    instruction.map(|(line, _)| line),
                    instruction.map(|(_, mnemonic)| mnemonic),
                    source.map(|(file, _)| file),
                    source.map(|(_, line)| line),
                    fired.map(|fired| fired.width),
                    fired.map(|fired| rewritten(&mut before, format_args!("{:#x}", fired.before))),
                    fired.map(|fired| rewritten(&mut after, format_args!("{:#x}", fired.after))),
                    difference.elements,
                    size(difference.max_abs),
                    size(difference.max_rel),
                    evidence.reason(),
                    path.name(),
                ])
                .map_err(self.failed())?;
        }
        drop(insert);
        self.set("seconds", &seconds)?;
        self.set("ended", &UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64())?;
        transaction.commit().map_err(self.failed())
    }

    /// The number of trials stored.
    pub fn len(&self) -> Result<u64> {
        self.connection
            .query_row("SELECT count(*) FROM trials", [], |row| row.get(0))
            .map_err(self.failed())
    }

    pub fn is_empty(&self) -> Result<bool> {
        let query = "SELECT NOT EXISTS (SELECT 1 FROM trials)";
        self.connection.query_row(query, [], |row| row.get(0)).map_err(self.failed())
    }

    /// The IDs of a few trials with this outcome.
    pub fn examples(&self, outcome: Outcome, count: u32) -> Result<Vec<String>> {
        let read = || {
            let mut query = self
                .connection
                .prepare("SELECT id FROM trials WHERE outcome = ?1 ORDER BY trial LIMIT ?2")?;
            query
                .query_map(params![outcome.name(), count], |row| row.get(0))?
                .collect::<rusqlite::Result<_>>()
        };
        read().map_err(self.failed())
    }
}

/// A new string for each trial would take a third of the time of storing it.
fn rewritten<'a>(buffer: &'a mut String, text: std::fmt::Arguments) -> &'a str {
    buffer.clear();
    buffer.write_fmt(text).expect("a string takes any text");
    buffer
}

//! A campaign's results, in SQLite.
//!
//! A trial's number is its key, and rows are added in transactions, so a campaign that is killed at
//! any moment resumes with each trial counted once.

mod entries;
mod integrity;
mod merge;
mod read;
mod write;

pub use read::Row;

use crate::Identity;
use integrity::Checksum;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::cell::Cell;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_fault::Outcome;

/// The format version that this release writes.
pub const FORMAT_VERSION: u32 = 3;
/// SQLite's mark of the file's format: "WGRS".
const APPLICATION_ID: u32 = 0x5747_5253;
/// SQLite writes each page with a system call of its own.
const PAGE_BYTES: u32 = 16 << 10;

/// An open file of results: the trials, and entries of JSON about the campaign.
pub struct Store {
    path: PathBuf,
    connection: Connection,
    /// The file's format version. A file of an older one is read as it is, and upgraded by the
    /// first change.
    version: Cell<u32>,
    /// Whether the file system has locks.
    has_locks: bool,
}

impl Store {
    /// The file's name in a campaign's folder.
    pub const FILE: &str = "results.sqlite";

    /// Opens the file, or creates it.
    pub fn open(path: &Path) -> Result<Store> {
        Store::open_or(path, "choose another --out")
    }

    /// As [`open`](Self::open), for a file that is a command's input.
    pub fn read(path: &Path) -> Result<Store> {
        Store::open_or(path, "remove its folder, and run its campaign again")
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn open_or(path: &Path, remedy: &str) -> Result<Store> {
        // A path that starts with `file:` would be taken for a URI.
        let absolute = std::path::absolute(path).map_err(Error::input(path))?;
        if !path.exists() {
            let created = std::fs::File::options().append(true).create(true).open(path);
            created.map_err(Error::input(path))?;
        }
        let has_locks = warpguard_input::has_locks(path).map_err(Error::input(path))?;
        let unreadable = |error| Error::Input(format!("{}: {error}; {remedy}", path.display()));
        let vfs = if has_locks { c"unix" } else { c"unix-none" };
        let connection = Connection::open_with_flags_and_vfs(absolute, OpenFlags::default(), vfs);
        let (connection, version) = (connection.map_err(unreadable)?, Cell::new(FORMAT_VERSION));
        let store = Store { path: path.to_owned(), connection, version, has_locks };
        store.require_no_other_writer()?;
        let connection = &store.connection;
        connection.busy_timeout(std::time::Duration::from_secs(60)).map_err(unreadable)?;
        let number =
            |query| connection.query_row(query, [], |row| row.get::<_, u32>(0)).map_err(unreadable);
        match (number("PRAGMA application_id")?, number("PRAGMA user_version")?) {
            (0, 0) if number("SELECT count(*) FROM sqlite_schema")? == 0 => {
                let marks = format!(
                    "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};"
                );
                let schema = include_str!("schema.sql");
                let created = connection.execute_batch(&format!(
                    "PRAGMA page_size = {PAGE_BYTES}; BEGIN; {marks} {schema} COMMIT;"
                ));
                created.map_err(store.failed())?;
            }
            (APPLICATION_ID, version @ 1..=FORMAT_VERSION) => store.version.set(version),
            (APPLICATION_ID, version @ 1..) => {
                return Err(Error::Input(format!(
                    "{} has format version {version}, and this warpguard reads up to {FORMAT_VERSION}; upgrade warpguard",
                    path.display()
                )));
            }
            _ => {
                return Err(Error::Input(format!(
                    "{} holds no results of warpguard; {remedy}",
                    path.display()
                )));
            }
        }
        store.verify_entries().map(|()| store)
    }

    /// Fails if there are no locks and another command is using the folder. Without locks, even a
    /// reader would undo that command's transaction, taking it for one that was cut off.
    fn require_no_other_writer(&self) -> Result<()> {
        let folder = self.path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
        if self.has_locks || !warpguard_input::is_marked_by_another(folder) {
            return Ok(());
        }
        Err(Error::Input(format!("another command is using {}; wait for it", folder.display())))
    }

    /// Turns SQLite's error into a message.
    fn failed(&self) -> impl Fn(rusqlite::Error) -> Error {
        move |error| match error.sqlite_error_code() {
            // The first two are values of the wrong type, and columns that are missing.
            None | Some(ErrorCode::Unknown | ErrorCode::DatabaseCorrupt) => self.damaged(error),
            _ => Error::Tool(format!(
                "{}: {error}; the trials stored so far are kept",
                self.path.display()
            )),
        }
    }

    /// The entry with this key; `None` if there is none.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let query =
            self.connection.query_row("SELECT value FROM campaign WHERE key = ?1", [key], |row| {
                row.get::<_, String>(0)
            });
        let text = query.optional().map_err(self.failed())?;
        let value = text.map(|text| serde_json::from_str(&text)).transpose();
        value.map_err(|error| self.damaged(format!("its `{key}`: {error}")))
    }

    pub fn set(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.upgrade()?;
        let text = serde_json::to_string(value)
            .map_err(|error| Error::Tool(format!("`{key}` can't be stored: {error}")))?;
        let values = params![key, text, Checksum::of_entry(key, &text)];
        let set =
            self.connection.execute("INSERT OR REPLACE INTO campaign VALUES (?1, ?2, ?3)", values);
        set.map(drop).map_err(self.failed())
    }

    /// Replaces all entries by the identity of a new campaign. The store must have no trials.
    pub fn begin(&self, identity: &Identity) -> Result<()> {
        self.in_transaction(|| {
            self.connection.execute("DELETE FROM campaign", []).map_err(self.failed())?;
            self.set("identity", identity)
        })
    }

    /// Adds the program's inputs to a stored identity that has none. Trials that are added from
    /// here on may depend on the program, so later commands must have the same one. Trials of a
    /// recording alone have depended on none.
    pub fn note_program(&self, identity: &Identity) -> Result<()> {
        match self.identity()? {
            Some(stored) if stored.inputs.is_none() && identity.inputs.is_some() => {
                self.set("identity", identity)
            }
            _ => Ok(()),
        }
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        self.get("identity")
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

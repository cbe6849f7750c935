//! The program's files over the runs of a checkpointed job: each run begins by undoing what the one before did.

use super::ranks::Ranks;
use crate::Session;
use std::io;
use std::path::Path;
use warpguard_campaign::process::Program;
use warpguard_error::{Error, Result};
use warpguard_store::{Folder, Manifest};
use warpguard_tracer::journal::{self, IfChanged, Journal, Stored, Undone};

pub struct Files {
    pub journal: Journal,
    command: Vec<String>,
    undone: Undone,
    /// Output that an earlier restart had set aside was still there.
    has_older_output: bool,
}

/// `None` if the folder has no journal, and needs none for its checkpoint.
pub fn read_journal(folder: &Path, checkpoint: Option<&Manifest>) -> io::Result<Option<Stored>> {
    let is_needed =
        checkpoint.is_some_and(|manifest| manifest.version > 1 && manifest.log.is_some());
    (is_needed || Stored::exists(folder)).then(|| Stored::read(folder)).transpose()
}

fn failed(error: io::Error) -> Error {
    Error::Tool(format!("checkpointing failed: {error}"))
}

impl Files {
    /// Puts the files back as they were when the job began. `has_past` says whether there is work to resume.
    pub fn restore(
        session: &Session,
        program: &Program,
        folder: &Path,
        (checkpoint, has_past): (Option<&Manifest>, bool),
        ranks: &Ranks,
    ) -> Result<Files> {
        let refused = |error| {
            Error::Target(format!(
                "{error}. The checkpoint is kept; to start afresh, remove {}",
                folder.display()
            ))
        };
        let (command, stored) =
            (program.words(), read_journal(folder, checkpoint).map_err(refused)?);
        if has_past && stored.is_none() {
            session.observer.note(
                "an earlier release began this checkpoint, and didn't note the program's files; what the program had \
                 appended to them is appended again",
            );
        }
        let has_older_output = Undone::place(folder).is_some();
        let mut undone = Undone::default();
        // Without a checkpoint, another command is another job.
        if let Some(stored) =
            stored.filter(|stored| !stored.is_empty() && (has_past || stored.command == command))
        {
            // Ranks may share files. One that has its folder has been through this step already.
            let others = ranks.other_folders().filter(|other| Stored::exists(other));
            let others: Vec<Folder> =
                others.filter_map(|other| Folder::take(&other).ok()?).collect();
            let mut journals = vec![stored];
            for other in &others {
                journals.push(Stored::read(&other.path).map_err(refused)?);
            }
            let if_changed = if has_past { IfChanged::Refuse } else { IfChanged::Leave };
            undone = journal::undo(&journals, folder, if_changed).map_err(refused)?;
            undone.notes.iter().for_each(|note| session.observer.note(note));
        }
        let mut journal = Journal::begin(folder, &command).map_err(failed)?;
        journal.follow_launcher().map_err(failed)?;
        Ok(Files { journal, command, undone, has_older_output })
    }

    /// The restart has made the earlier runs' output again.
    pub fn forget_earlier_output(folder: &Path) {
        Undone::forget(folder);
    }

    /// A restart that `fell_short` of its checkpoint may be asked to leave the files as it found them.
    pub fn close(
        self,
        session: &Session,
        folder: &Path,
        fell_short: bool,
        puts_back: bool,
    ) -> Result<()> {
        self.journal.close().map_err(failed)?;
        if fell_short && puts_back {
            let put_back = || {
                journal::undo(&[Stored::read(folder)?], folder, IfChanged::Leave)?;
                let mut journal = Journal::begin(folder, &self.command)?;
                self.undone.put_back(&mut journal).and_then(|()| journal.close())
            };
            put_back().map_err(failed)?;
        }
        if !fell_short || puts_back && !self.has_older_output {
            Undone::forget(folder);
        }
        if let Some(place) = Undone::place(folder) {
            let place = place.display();
            session.observer.note(&format!(
                "until a restart has written it again, the job's earlier output is in {place}"
            ));
        }
        Ok(())
    }

    /// The job is over, and its files stay as they are.
    pub fn discard(folder: &Path) -> Result<()> {
        journal::discard(folder).map_err(failed)
    }
}

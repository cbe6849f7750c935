//! Keeps the program's files right across the runs of a checkpointed job. A restart runs the
//! program's host code again from its start, so each run begins by undoing the previous run's
//! changes to files.

use super::ranks::Ranks;
use crate::Session;
use std::io;
use std::path::Path;
use warpguard_campaign::process::Program;
use warpguard_error::{Error, Result};
use warpguard_store::{Folder, Manifest};
use warpguard_tracer::journal::{self, IfChanged, Journal, Stored, Undone};

/// The journal of this run's changes to files, and the previous run's output that was set aside.
pub struct JobFiles {
    pub journal: Journal,
    command: Vec<String>,
    undone: Undone,
    /// Whether output that an earlier restart had set aside was still there when this run began.
    has_older_output: bool,
}

/// Reads the folder's journal. Returns `None` if there is none and `checkpoint` needs none.
pub fn read_journal(folder: &Path, checkpoint: Option<&Manifest>) -> io::Result<Option<Stored>> {
    let is_needed =
        checkpoint.is_some_and(|manifest| manifest.version > 1 && manifest.log.is_some());
    (is_needed || Stored::exists(folder)).then(|| Stored::read(folder)).transpose()
}

fn failed(error: io::Error) -> Error {
    Error::Tool(format!("checkpointing failed: {error}"))
}

impl JobFiles {
    /// Puts the files back as they were when the job began, and starts a new journal.
    /// `has_progress` says whether the folder has a checkpoint with work to resume.
    pub fn restore(
        session: &Session,
        program: &Program,
        folder: &Path,
        (checkpoint, has_progress): (Option<&Manifest>, bool),
        ranks: &Ranks,
    ) -> Result<JobFiles> {
        let refused = |error| {
            Error::Target(format!(
                "{error}. The checkpoint is kept; to start afresh, remove {}",
                folder.display()
            ))
        };
        let (command, stored) =
            (program.words(), read_journal(folder, checkpoint).map_err(refused)?);
        if has_progress && stored.is_none() {
            session.observer.note(
                "an earlier release began this checkpoint, and didn't note the program's files; what the program had \
                 appended to them is appended again",
            );
        }
        let has_older_output = Undone::place(folder).is_some();
        let mut undone = Undone::default();
        // Without a checkpoint, a different command is a different job, whose files are left alone.
        if let Some(stored) = stored
            .filter(|stored| !stored.is_empty() && (has_progress || stored.command == command))
        {
            // Ranks may share files, so their journals are undone together. A rank that has locked
            // its folder has done this step already.
            let others = ranks.other_folders().filter(|other| Stored::exists(other));
            let others: Vec<Folder> =
                others.filter_map(|other| Folder::take(&other).ok()?).collect();
            let mut journals = vec![stored];
            for other in &others {
                journals.push(Stored::read(&other.path).map_err(refused)?);
            }
            let if_changed = if has_progress { IfChanged::Refuse } else { IfChanged::Leave };
            undone = journal::undo(&journals, folder, if_changed).map_err(refused)?;
            undone.notes.iter().for_each(|note| session.observer.note(note));
        }
        let mut journal = Journal::begin(folder, &command).map_err(failed)?;
        journal.follow_launcher().map_err(failed)?;
        Ok(JobFiles { journal, command, undone, has_older_output })
    }

    /// Deletes the earlier runs' output that was set aside, once the restart has written it again.
    pub fn forget_earlier_output(folder: &Path) {
        Undone::forget(folder);
    }

    /// Closes the journal. `fell_short` means that a restart ended before it reached its
    /// checkpoint. If `puts_back` is set too, the files are left as that restart found them.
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

    /// Deletes the journal of a job that is over. Its files stay as they are.
    pub fn discard(folder: &Path) -> Result<()> {
        journal::discard(folder).map_err(failed)
    }
}

//! One run of a checkpointed job, from outside the program.

use super::files::Files;
use super::ranks::{Ranks, State};
use crate::Session;
use serde::Serialize;
use std::path::Path;
use std::time::{Duration, Instant};
use warpguard_campaign::process::{Finish, Program};
use warpguard_error::{Error, Result};
use warpguard_launcher::{Board, Checkpointing, Mode, Word};
use warpguard_protect::kernel_filter;
use warpguard_ptx::plain_name;
use warpguard_restart::{prepare_run, save_start};
use warpguard_store::Folder;
use warpguard_tracer::Root;

/// The exit code of a process that SIGTERM has ended.
const TERMINATED: i32 = 143;
/// How long the processes that a script has left running may go on after it.
const GRACE: Duration = Duration::from_secs(10);

/// The field names are its JSON.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Checkpointed {
    pub checkpoints: u64,
    pub resumed: bool,
    pub blocks_skipped: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpointing: Option<CheckpointDetails>,
}

#[derive(Debug, Clone, Serialize)]
pub struct CheckpointDetails {
    pub mid_kernel: u64,
    pub launches_skipped: u64,
    pub slices: u64,
    pub longest_slice_ns: u64,
    /// It stopped on request.
    pub suspended: bool,
    pub uninterrupted: Vec<Uninterrupted>,
}

/// A kernel that is saved only at its end.
#[derive(Debug, Clone, Serialize)]
pub struct Uninterrupted {
    pub name: String,
    pub reason: String,
}

struct Job<'a> {
    session: &'a Session<'a>,
    board: &'a Board,
    folder: Folder,
    files: Files,
    ranks: Ranks<'a>,
    /// The folder had a checkpoint with device calls in it.
    has_past: bool,
}

/// From here on, SIGTERM and SIGUSR1 are requests to the program. The folder's name may have `%r` in it.
pub(crate) fn run(
    session: &Session,
    program: &Program,
    asked: &Checkpointing,
    policy: Option<String>,
) -> Result<(Finish, Checkpointed)> {
    let _ = kernel_filter(asked.stateless.as_deref())
        .map_err(|error| Error::Input(format!("--stateless: {error}")))?;
    let exchange = session.folder()?;
    let board: &Board = Box::leak(Box::new(Board::open(&exchange).map_err(Error::io(&exchange))?));
    board.hear_signals();
    Board::release_signals();
    let mut job = Job::begin(session, program, &asked.folder, (&exchange, board))?;
    let asked = Checkpointing { folder: job.folder.path.clone(), ..asked.clone() };
    let ran = job.run(program, Mode::Checkpoint { asked, policy }, &exchange);
    job.end(ran)
}

impl<'a> Job<'a> {
    fn begin(
        session: &'a Session,
        program: &Program,
        pattern: &Path,
        (exchange, board): (&Path, &'a Board),
    ) -> Result<Job<'a>> {
        let ranks = Ranks::join(pattern, board)?;
        let (path, turn) = (ranks.own_folder(), ranks.take_turn()?);
        let folder = Folder::claim(&path).map_err(super::input)?;
        let latest = prepare_run(&path, exchange).map_err(|error| {
            Error::Target(format!("{error}; to start afresh, remove {}", path.display()))
        })?;
        // One whose manifest is damaged counts too.
        let has_past = folder.has_checkpoint().map_err(super::input)?
            && latest.as_ref().is_none_or(|manifest| manifest.log.is_none_or(|log| log.len > 0));
        let files = Files::restore(session, program, &path, (latest.as_ref(), has_past), &ranks)?;
        drop(turn);
        Ok(Job { session, board, folder, files, ranks, has_past })
    }

    fn run(&mut self, program: &Program, mode: Mode, exchange: &Path) -> Result<Finish> {
        let Job { session, board, folder, files, ranks, .. } = self;
        let ours =
            [session.scratch(), &folder.path].map(|path| path.canonicalize().unwrap_or_default());
        let unjournaled = |path: &Path| {
            path.starts_with(&ours[0]) || Folder::is_ours(&ours[1], path) || is_of_mpi(path)
        };
        let (mut ended, mut is_cut_short, mut has_caught_up) = (None, false, false);
        let must_end = |root| {
            ranks.stay_in_touch();
            if !has_caught_up && board.get(Word::Resumed) + board.get(Word::Checkpoints) > 0 {
                has_caught_up = true;
                Files::forget_earlier_output(&folder.path);
            }
            let uses_device =
                Path::new(&format!("/proc/{}/exe", board.get(Word::DeviceProcess))).exists();
            if board.get(Word::Stopped) > 0 || board.get(Word::Stop) > 0 && !uses_device {
                return ranks.reach(State::Saved);
            }
            // The program of a script that has ended may still be saving or working.
            is_cut_short = root == Root::Ended
                && !uses_device
                && ended.get_or_insert_with(Instant::now).elapsed() > GRACE;
            is_cut_short
        };
        let mut finish = program.run_journaled(
            mode,
            (exchange, board),
            (&mut files.journal, &unjournaled),
            must_end,
        )?;
        if is_cut_short {
            session
                .observer
                .note("processes that the command had left running were ended 10 s after it");
        }
        finish.report.launches += board.get(Word::CutShort);
        finish.require_handled()?;
        finish.report.remarks.iter().for_each(|remark| session.observer.note(remark));
        Ok(finish)
    }

    fn end(mut self, ran: Result<Finish>) -> Result<(Finish, Checkpointed)> {
        let (board, path) = (self.board, self.folder.path.clone());
        let resumed = board.get(Word::Resumed) > 0;
        // An exit with 0 after the signal may be that of a program that has waited for the signal, and proves nothing.
        let is_stopped = |finish: &Finish| {
            let has_obeyed = finish.status.is_none() || [0, TERMINATED].contains(&finish.code());
            board.get(Word::Stopped) > 0 || board.get(Word::Stop) > 0 && has_obeyed
        };
        let ran = ran.and_then(|finish| match is_stopped(&finish) {
            true => self.require_checkpoint().map(|()| (finish, State::Suspended)),
            false if finish.code() != 0 || finish.report.detected.is_some() => Ok((finish, State::Failed)),
            false if self.has_past && !resumed => Err(Error::Target(format!(
                "the program ended before it came to the checkpoint in {}, which is of another run and is kept; \
                 use another folder",
                path.display()
            ))),
            false if self.ranks.is_alone() => Ok((finish, State::Succeeded)),
            // Another rank may yet be stopped, and then the launcher kills this one without waiting.
            false => self.require_checkpoint().map(|()| (finish, State::Succeeded)),
        });
        let mut state = ran.as_ref().map_or(State::Failed, |(_, state)| *state);
        let others = self.ranks.finish(state);
        // The other ranks' restart needs this rank's.
        if state == State::Succeeded && others == State::Suspended {
            state = State::Suspended;
        }
        let Job { session, folder, files, ranks, has_past, .. } = self;
        // What a program says when it fails by itself must stay in its files.
        let puts_back = ranks.is_alone() && (ran.is_err() || state == State::Suspended);
        files.close(session, &path, has_past && !resumed, puts_back)?;
        let (finish, _) = ran?;
        let has_saved = has_past || board.get(Word::Checkpoints) > 0;
        let is_over = match state {
            State::Succeeded if others != State::Succeeded => {
                session.observer.note("another rank has failed, so this one's checkpoint is kept");
                false
            }
            State::Succeeded if has_saved && board.get(Word::Succeeded) == 0 => {
                session.observer.note("the process that used the device did not exit with 0, so its checkpoint is kept");
                false
            }
            State::Succeeded => true,
            // It has given up by itself, and nothing is saved from which it could go on.
            State::Failed => !has_saved && finish.code() < 128 && ranks.is_alone(),
            _ => false,
        };
        if is_over {
            // A journal without a checkpoint is still undone, and a checkpoint without one is refused.
            folder.clear();
            Files::discard(&path)?;
        }
        let checkpointed = summarise(board, &finish, state == State::Suspended);
        Ok((finish, checkpointed))
    }

    /// A job that has stopped before its first checkpoint gets one of its start.
    fn require_checkpoint(&self) -> Result<()> {
        let save = |has_one| if has_one { Ok(()) } else { save_start(&self.folder.path) };
        self.folder
            .has_checkpoint()
            .and_then(save)
            .map_err(|error| Error::Tool(format!("checkpointing failed: {error}")))
    }
}

/// MPI's launcher makes these folders anew for each run, and its ranks share the files in them.
fn is_of_mpi(path: &Path) -> bool {
    let is_session = |name: &str| {
        ["ompi.", "prte.", "prterun.", "spmix_appdir_"].iter().any(|start| name.starts_with(start))
    };
    path.parent()
        .is_some_and(|folder| folder.iter().filter_map(|name| name.to_str()).any(is_session))
}

fn summarise(board: &Board, finish: &Finish, suspended: bool) -> Checkpointed {
    let whole = finish.report.uninterrupted.iter();
    let details = CheckpointDetails {
        mid_kernel: board.get(Word::MidKernel),
        launches_skipped: board.get(Word::LaunchesSkipped),
        slices: board.get(Word::Slices),
        longest_slice_ns: board.get(Word::LongestSliceNs),
        suspended,
        uninterrupted: whole
            .map(|(name, reason)| Uninterrupted { name: plain_name(name), reason: reason.clone() })
            .collect(),
    };
    Checkpointed {
        checkpoints: board.get(Word::Checkpoints),
        resumed: board.get(Word::Resumed) > 0,
        blocks_skipped: board.get(Word::BlocksSkipped),
        checkpointing: Some(details),
    }
}

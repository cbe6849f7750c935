//! One run of a checkpointed job, from outside the program.

use super::files::JobFiles;
use super::ranks::{Ranks, State};
use crate::Session;
use serde::Serialize;
use std::path::Path;
use std::time::{Duration, Instant};
use warpguard_campaign::process::{Program, ProgramExit};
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

/// The part of a run's summary that is about checkpoints. The field names are its JSON keys.
#[derive(Debug, Clone, Default, Serialize)]
pub struct CheckpointSummary {
    pub checkpoints: u64,
    pub resumed: bool,
    pub blocks_skipped: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpointing: Option<CheckpointDetails>,
}

#[derive(Debug, Clone, Serialize)]
pub struct CheckpointDetails {
    /// The checkpoints that were taken inside a kernel.
    pub mid_kernel: u64,
    pub launches_skipped: u64,
    pub slices: u64,
    pub longest_slice_ns: u64,
    /// Whether the run stopped on request.
    pub suspended: bool,
    pub uninterrupted: Vec<UninterruptedKernel>,
}

/// A kernel that is saved only at its end.
#[derive(Debug, Clone, Serialize)]
pub struct UninterruptedKernel {
    pub name: String,
    pub reason: String,
}

struct Job<'a> {
    session: &'a Session<'a>,
    board: &'a Board,
    folder: Folder,
    files: JobFiles,
    ranks: Ranks<'a>,
    /// Whether the folder had a checkpoint with device calls in it when this run began.
    has_progress: bool,
}

/// Runs the program with checkpoints. From here on, SIGTERM and SIGUSR1 are passed to it as
/// requests. The folder's name may have `%r` in it, and `policy` is the protection as JSON.
pub(crate) fn run(
    session: &Session,
    program: &Program,
    options: &Checkpointing,
    policy: Option<String>,
) -> Result<(ProgramExit, CheckpointSummary)> {
    let _ = kernel_filter(options.stateless.as_deref())
        .map_err(|error| Error::Input(format!("--stateless: {error}")))?;
    let exchange = session.new_folder()?;
    let board: &Board = Box::leak(Box::new(Board::open(&exchange).map_err(Error::io(&exchange))?));
    board.install_signal_handlers();
    Board::release_signals();
    let mut job = Job::begin(session, program, &options.folder, (&exchange, board))?;
    let options = Checkpointing {
        folder: job.folder.path.clone(),
        command: program.words(),
        ..options.clone()
    };
    let result = job.run(program, Mode::Checkpoint { asked: options, policy }, &exchange);
    job.end(result)
}

impl<'a> Job<'a> {
    fn begin(
        session: &'a Session,
        program: &Program,
        pattern: &Path,
        (exchange, board): (&Path, &'a Board),
    ) -> Result<Job<'a>> {
        let ranks = Ranks::join(pattern, board)?;
        let (path, lock) = (ranks.folder(), ranks.lock()?);
        let folder = Folder::claim(&path).map_err(super::input)?;
        let latest = prepare_run(&path, exchange).map_err(|error| {
            Error::Target(format!("{error}; to start afresh, remove {}", path.display()))
        })?;
        // A checkpoint whose manifest is damaged counts as progress too.
        let has_progress = folder.has_checkpoint().map_err(super::input)?
            && latest.as_ref().is_none_or(|manifest| manifest.log.is_none_or(|log| log.len > 0));
        let files =
            JobFiles::restore(session, program, &path, (latest.as_ref(), has_progress), &ranks)?;
        drop(lock);
        Ok(Job { session, board, folder, files, ranks, has_progress })
    }

    fn run(&mut self, program: &Program, mode: Mode, exchange: &Path) -> Result<ProgramExit> {
        let Job { session, board, folder, files, ranks, .. } = self;
        let ours =
            [session.scratch(), &folder.path].map(|path| path.canonicalize().unwrap_or_default());
        let unjournaled = |path: &Path| {
            path.starts_with(&ours[0])
                || Folder::is_ours(&ours[1], path)
                || is_mpi_session_file(path)
        };
        let (mut ended, mut is_cut_short, mut has_caught_up) = (None, false, false);
        let must_end = |root| {
            ranks.poll();
            if !has_caught_up && board.get(Word::Resumed) + board.get(Word::Checkpoints) > 0 {
                has_caught_up = true;
                JobFiles::forget_earlier_output(&folder.path);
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

    /// Decides the job's state together with the other ranks, and removes the checkpoint if the job
    /// is over.
    fn end(mut self, result: Result<ProgramExit>) -> Result<(ProgramExit, CheckpointSummary)> {
        let (board, path) = (self.board, self.folder.path.clone());
        let resumed = board.get(Word::Resumed) > 0;
        // After a request to stop, an exit with 0 doesn't prove that the work is done: the program
        // may only have been waiting for the signal.
        let is_stopped = |finish: &ProgramExit| {
            let has_obeyed = finish.status.is_none() || [0, TERMINATED].contains(&finish.code());
            board.get(Word::Stopped) > 0 || board.get(Word::Stop) > 0 && has_obeyed
        };
        let result = result.and_then(|finish| match is_stopped(&finish) {
            true => self.require_checkpoint().map(|()| (finish, State::Suspended)),
            false if finish.code() != 0 || finish.report.detected.is_some() => Ok((finish, State::Failed)),
            false if self.has_progress && !resumed => Err(Error::Target(format!(
                "the program ended before it came to the checkpoint in {}, which is of another run and is kept; \
                 use another folder",
                path.display()
            ))),
            false if self.ranks.is_alone() => Ok((finish, State::Succeeded)),
            // Another rank may yet be stopped, and then the launcher kills this one without waiting.
            false => self.require_checkpoint().map(|()| (finish, State::Succeeded)),
        });
        let mut state = result.as_ref().map_or(State::Failed, |(_, state)| *state);
        let others = self.ranks.finish(state);
        // If other ranks are suspended, this one must restart with them.
        if state == State::Succeeded && others == State::Suspended {
            state = State::Suspended;
        }
        let Job { session, folder, files, ranks, has_progress, .. } = self;
        // If a program fails by itself, the messages that it wrote must stay in its files.
        let puts_back = ranks.is_alone() && (result.is_err() || state == State::Suspended);
        files.close(session, &path, has_progress && !resumed, puts_back)?;
        let (finish, _) = result?;
        let has_saved = has_progress || board.get(Word::Checkpoints) > 0;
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
            // The program gave up by itself, and there is no checkpoint from which it could go on.
            State::Failed => !has_saved && finish.code() < 128 && ranks.is_alone(),
            _ => false,
        };
        if is_over {
            // The checkpoint goes first. If warpguard dies in between, a journal without a
            // checkpoint is still undone, whereas a checkpoint without a journal would be refused.
            folder.clear();
            JobFiles::discard(&path)?;
        }
        let checkpointed = summarise(board, &finish, state == State::Suspended);
        Ok((finish, checkpointed))
    }

    /// Saves a checkpoint of the job's start, if the job has none yet.
    fn require_checkpoint(&self) -> Result<()> {
        let save = |has_one| if has_one { Ok(()) } else { save_start(&self.folder.path) };
        self.folder
            .has_checkpoint()
            .and_then(save)
            .map_err(|error| Error::Tool(format!("checkpointing failed: {error}")))
    }
}

/// Whether `path` is in one of the folders that MPI's launcher makes anew for each run. The ranks
/// share those files, so they are not journaled.
fn is_mpi_session_file(path: &Path) -> bool {
    let is_session = |name: &str| {
        ["ompi.", "prte.", "prterun.", "spmix_appdir_"].iter().any(|start| name.starts_with(start))
    };
    path.parent()
        .is_some_and(|folder| folder.iter().filter_map(|name| name.to_str()).any(is_session))
}

fn summarise(board: &Board, finish: &ProgramExit, suspended: bool) -> CheckpointSummary {
    let unsliced = finish.report.uninterrupted.iter();
    let details = CheckpointDetails {
        mid_kernel: board.get(Word::MidKernel),
        launches_skipped: board.get(Word::LaunchesSkipped),
        slices: board.get(Word::Slices),
        longest_slice_ns: board.get(Word::LongestSliceNs),
        suspended,
        uninterrupted: unsliced
            .map(|(name, reason)| UninterruptedKernel {
                name: plain_name(name),
                reason: reason.clone(),
            })
            .collect(),
    };
    CheckpointSummary {
        checkpoints: board.get(Word::Checkpoints),
        resumed: board.get(Word::Resumed) > 0,
        blocks_skipped: board.get(Word::BlocksSkipped),
        checkpointing: Some(details),
    }
}

//! `run --checkpoint`, from outside the program; and `checkpoint list` and `verify`.

use crate::Session;
use serde::Serialize;
use std::path::PathBuf;
use std::time::Duration;
use warpguard_campaign::process::{Finish, Program};
use warpguard_campaign::{Error, Result};
use warpguard_checkpoint::{Condition, Folder, Found, utc};
use warpguard_host::{Board, Checkpointing, Mode, Word};
use warpguard_protect::kernel_filter;
use warpguard_ptx::plain_name;

/// The exit code of a process that SIGTERM has ended.
const TERMINATED: i32 = 143;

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

fn input(error: warpguard_checkpoint::Error) -> Error {
    Error::Input(error.0)
}

/// From here on, SIGTERM and SIGUSR1 are requests to the program.
pub(crate) fn run(
    session: &Session,
    program: &Program,
    asked: &Checkpointing,
    policy: Option<String>,
) -> Result<(Finish, Checkpointed)> {
    let _ = kernel_filter(asked.stateless.as_deref())
        .map_err(|error| Error::Input(format!("--stateless: {error}")))?;
    let (path, exchange) = (&asked.folder, session.folder()?);
    let had_one = Folder::claim(path).and_then(|own| own.has_checkpoint()).map_err(input)?;
    let board: &Board = Box::leak(Box::new(Board::open(&exchange).map_err(Error::io(&exchange))?));
    board.hear_signals();
    // While no process of the program has the folder, none has anything to save.
    let has_nothing_to_save =
        || board.get(Word::Stop) > 0 && matches!(Folder::take(path), Ok(Some(_)));
    let mode = Mode::Checkpoint { asked: asked.clone(), policy };
    let mut finish = program.run_until(mode, &exchange, has_nothing_to_save)?;
    let stops = board.get(Word::Stop) > 0;
    // The signal may have ended a script, whose program is still saving.
    while stops && matches!(Folder::take(path), Ok(None)) {
        std::thread::sleep(Duration::from_millis(2));
    }
    finish.report = warpguard_host::report(&exchange)?;
    finish.report.launches += board.get(Word::CutShort);
    finish.require_handled()?;
    finish.report.remarks.iter().for_each(|own| session.observer.note(own));

    // An exit with 0 after the signal may be that of the program's handler, and proves nothing.
    let obeyed = stops && (finish.status.is_none() || [0, TERMINATED].contains(&finish.code()));
    let (suspended, resumed) =
        (board.get(Word::Stopped) > 0 || obeyed, board.get(Word::Resumed) > 0);
    if !suspended && finish.code() == 0 && finish.report.detected.is_none() {
        if had_one && !resumed {
            return Err(Error::Target(format!(
                "the program ended before it came to the checkpoint in {}, which is of another run and is kept; \
                 use another folder",
                path.display()
            )));
        }
        match board.get(Word::Succeeded) > 0 || !had_one && board.get(Word::Checkpoints) == 0 {
            true => Folder::take(path).map_err(input)?.into_iter().for_each(Folder::clear),
            false => session.observer.note(
                "the process that used the device did not exit with 0, so its checkpoint is kept",
            ),
        }
    }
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
    let [checkpoints, blocks_skipped] =
        [Word::Checkpoints, Word::BlocksSkipped].map(|own| board.get(own));
    Ok((
        finish,
        Checkpointed { checkpoints, resumed, blocks_skipped, checkpointing: Some(details) },
    ))
}

/// The field names are its JSON. Those that may be `None` are where no manifest is whole.
#[derive(Debug, Clone, Serialize)]
pub struct Listed {
    pub execution: String,
    pub number: u64,
    pub id: Option<i64>,
    pub level: Option<u8>,
    pub ranks: Option<usize>,
    pub bytes: Option<u64>,
    pub differential: Option<bool>,
    pub time: Option<String>,
    pub condition: Condition,
    pub problems: Vec<String>,
}

/// With `verify`, it reads every byte of them.
pub fn checkpoints(folders: &[PathBuf], verify: bool) -> Result<Vec<Listed>> {
    let listed = |Found { execution, number, manifest, condition, problems }| {
        let manifest = manifest.as_ref();
        Listed {
            execution,
            number,
            id: manifest.map(|own| own.id),
            level: manifest.map(|own| own.level as u8),
            ranks: manifest.map(|own| own.ranks.len()),
            bytes: manifest.map(|own| own.stored()),
            differential: manifest.map(|own| !own.bases.is_empty()),
            time: manifest.map(|own| utc(own.time)),
            condition,
            problems,
        }
    };
    Ok(warpguard_checkpoint::inspect(folders, verify)
        .map_err(input)?
        .into_iter()
        .map(listed)
        .collect())
}

/// The compiler's flags for the C library: for compiling, and for linking.
pub fn library_flags() -> Result<(String, String)> {
    let folder = warpguard_host::checkpoint_library()?;
    Ok((
        format!("-I{}", folder.display()),
        format!("-L{} -lwarpguard_fti -ldl -lpthread -lm", folder.display()),
    ))
}

//! For `doctor`: finds out whether a program can be resumed, by trying that on private copies of its files.

use crate::Session;
use std::path::Path;
use std::time::Duration;
use warpguard_campaign::process::{Output, Program};
use warpguard_error::{Error, Result};
use warpguard_launcher::{Board, Checkpointing, Mode, Word};
use warpguard_restart::prepare_run;

const SAVED: &str = "saved";

/// Runs the program to its end with a log, and then again from that log. Returns `None` if the
/// program can be resumed.
pub(crate) fn why_not_resumable(session: &Session, program: &Program) -> Result<Option<String>> {
    let [first, second] = [session.new_folder()?, session.new_folder()?];
    std::fs::create_dir(first.join(SAVED)).map_err(Error::io(&first))?;
    let tried = run(program, &first).and_then(|_| {
        std::fs::rename(first.join(SAVED), second.join(SAVED)).map_err(Error::io(&second))?;
        run(program, &second)
    });
    Ok(match tried {
        Ok((saved, resumed)) if saved && !resumed => Some(NOT_REPEATED.into()),
        Ok(_) => None,
        Err(Error::Target(why)) if why.starts_with("the program doesn't repeat") => {
            Some(NOT_REPEATED.into())
        }
        Err(Error::Target(why) | Error::Tool(why)) => Some(why),
        Err(other) => return Err(other),
    })
}

const NOT_REPEATED: &str = "a second run makes other device calls, although it gets the same times and random numbers. \
    Look for threads that race, uploads of uninitialised memory, and seeds from the processor or the network";

/// Runs the program once. Returns whether the folder had a checkpoint, and whether the run reached
/// it.
fn run(program: &Program, folder: &Path) -> Result<(bool, bool)> {
    let (saved, exchange) = (folder.join(SAVED), folder.join("exchange"));
    let latest = prepare_run(&saved, &exchange).map_err(|error| Error::Tool(error.0))?;
    let board = Board::open(&exchange).map_err(Error::io(&exchange))?;
    let options = Checkpointing {
        folder: saved,
        every: None,
        quantum: Duration::from_secs(1),
        stateless: None,
        is_rehearsal: true,
        command: program.words(),
    };
    let finish = program.run_privately(
        Mode::Checkpoint { asked: options, policy: None },
        &exchange,
        folder,
    )?;
    finish.require_success(Output::Captured(folder))?;
    Ok((latest.is_some(), board.get(Word::Resumed) > 0))
}

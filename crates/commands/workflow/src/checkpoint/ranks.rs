//! Keeps the ranks of one launch in step, through files in a folder that they share.
//!
//! A launcher kills all ranks as soon as one exits with a code other than 0, so none may exit before all have
//! saved. And a restart needs the checkpoints of all, so none may remove its own before all have succeeded.

use crate::cluster::{Place, with_rank};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};
use warpguard_error::{Error, Result};
use warpguard_input::Claim;
use warpguard_launcher::{Board, Word};
use warpguard_results::Shard;
use warpguard_store::make_folder;

/// It takes the place of `%r` in the name of the shared folder.
const SHARED: &str = "all";
/// A rank that is asked to stop changes this file's content.
const STOP: &str = "stop";
const LOOK_EVERY: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A rank whose file stays the same for so long has died, or has its folder on another node.
const PATIENCE: Duration = Duration::from_secs(60);

/// In the order in which a rank goes through them; the last three are its ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Running,
    /// It has been asked to stop, and has nothing more to save.
    Saved,
    Succeeded,
    Failed,
    Suspended,
}

impl State {
    fn parse(text: &str) -> State {
        let all = [State::Saved, State::Succeeded, State::Failed, State::Suspended];
        all.into_iter()
            .find(|state| text.starts_with(&format!("{state:?} ")))
            .unwrap_or(State::Running)
    }
}

struct Other {
    rank: u32,
    state: State,
    /// Its file's content, and when that last changed; `None` for no file.
    seen: (Option<String>, Instant),
}

pub struct Ranks<'a> {
    pattern: PathBuf,
    rank: Shard,
    board: &'a Board,
    state: State,
    others: Vec<Other>,
    /// The content of [`STOP`] at our start; `None` once we know of a request.
    earlier_stop: Option<Vec<u8>>,
    looked: Instant,
    written: Instant,
}

impl<'a> Ranks<'a> {
    /// `pattern` is the name of the checkpoints' folder, with `%r` for the rank.
    pub fn join(pattern: &Path, board: &'a Board) -> Result<Ranks<'a>> {
        let (rank, now) = (Place::of_this_process().rank, Instant::now());
        let others = (0..rank.count).filter(|other| *other != rank.index);
        let others =
            others.map(|rank| Other { rank, state: State::Running, seen: (None, now) }).collect();
        let (pattern, state) = (pattern.to_owned(), State::Running);
        let mut ranks = Ranks {
            pattern,
            rank,
            board,
            state,
            others,
            earlier_stop: None,
            looked: now,
            written: now,
        };
        if !ranks.is_alone() {
            let (shared, stop) = (ranks.shared(), ranks.shared().join(STOP));
            make_folder(&shared).map_err(super::input)?;
            // A network file system may remember for a minute that a file is absent.
            File::options().append(true).create(true).open(&stop).map_err(Error::input(&stop))?;
            ranks.earlier_stop = Some(fs::read(&stop).map_err(Error::input(&stop))?);
            ranks.publish();
        }
        Ok(ranks)
    }

    pub fn is_alone(&self) -> bool {
        self.rank.count == 1
    }

    pub fn own_folder(&self) -> PathBuf {
        with_rank(&self.pattern, self.rank.index)
    }

    pub fn other_folders(&self) -> impl Iterator<Item = PathBuf> {
        self.others.iter().map(|other| with_rank(&self.pattern, other.rank))
    }

    fn shared(&self) -> PathBuf {
        with_rank(&self.pattern, SHARED)
    }

    /// No other rank has its turn until the result is dropped.
    pub fn take_turn(&self) -> Result<Option<Claim>> {
        let shared = self.shared();
        while !self.is_alone() {
            match warpguard_input::claim(&shared).map_err(Error::input(&shared))? {
                Some(claim) => return Ok(Some(claim)),
                // Without locks, two that ask at once both fail, so they must not keep asking at once.
                None => {
                    std::thread::sleep(Duration::from_millis(5 + u64::from(self.rank.index % 50)))
                }
            }
        }
        Ok(None)
    }

    /// If this fails, the others stop waiting for us after a while.
    fn publish(&mut self) {
        _ = fs::write(
            self.shared().join(format!("rank-{}", self.rank.index)),
            format!("{:?} {}", self.state, unique()),
        );
        self.written = Instant::now();
    }

    /// Shows that this rank is alive, and passes on a request to stop in either direction.
    pub fn stay_in_touch(&mut self) {
        if self.is_alone() {
            return;
        }
        let is_asked = self.board.get(Word::Stop) > 0;
        if is_asked && self.earlier_stop.take().is_some() {
            _ = fs::write(self.shared().join(STOP), unique());
        }
        if self.looked.elapsed() >= LOOK_EVERY {
            self.look_for_stop();
        }
        if self.written.elapsed() >= HEARTBEAT {
            self.publish();
        }
    }

    fn look_for_stop(&mut self) {
        let stop = self.shared().join(STOP);
        if self
            .earlier_stop
            .take_if(|earlier| fs::read(stop).is_ok_and(|now| now != *earlier))
            .is_some()
        {
            self.board.add(Word::Stop, 1);
        }
        self.looked = Instant::now();
    }

    /// Tells the others that this rank has come to `state`, and gives whether all have come as far.
    pub fn reach(&mut self, state: State) -> bool {
        if !self.is_alone() && std::mem::replace(&mut self.state, state) != state {
            self.publish();
            self.others.iter_mut().for_each(|other| other.seen.1 = Instant::now());
        }
        let (shared, wanted, stops) =
            (self.shared(), state.min(State::Succeeded), self.board.get(Word::Stop) > 0);
        self.others.iter_mut().filter(|other| other.state < wanted).all(|other| {
            let text = fs::read_to_string(shared.join(format!("rank-{}", other.rank))).ok();
            other.state = text.as_deref().map_or(State::Running, State::parse);
            if other.seen.0 != text {
                other.seen = (text, Instant::now());
            }
            let is_silent = other.seen.1.elapsed() > PATIENCE;
            if other.state < wanted && (is_silent || other.seen.0.is_none() && !stops) {
                other.state = if other.seen.0.is_some() { State::Failed } else { State::Succeeded };
            }
            other.state >= wanted
        })
    }

    /// Waits for the others' ends, and gives the one that matters most. A rank that has failed waits only
    /// if the job is stopping, since the others may be waiting for its messages.
    pub fn finish(&mut self, end: State) -> State {
        self.stay_in_touch();
        while !self.reach(end) && (end != State::Failed || self.board.get(Word::Stop) > 0) {
            std::thread::sleep(LOOK_EVERY / 5);
            self.stay_in_touch();
        }
        self.look_for_stop();
        match self.others.iter().map(|other| other.state).max() {
            // Its file is from an earlier launch.
            Some(State::Suspended) if self.board.get(Word::Stop) == 0 => State::Failed,
            state => state.unwrap_or(State::Succeeded),
        }
    }
}

fn unique() -> String {
    format!("{} {}\n", std::process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos())
}

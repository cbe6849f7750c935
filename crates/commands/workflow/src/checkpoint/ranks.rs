//! Keeps the ranks of one launch in step, through files in a folder that they share.
//!
//! A launcher kills all ranks as soon as one exits with a code other than 0, so none may exit before all have
//! saved. And a restart needs the checkpoints of all, so none may remove its own before all have succeeded.

use crate::cluster::{JobPosition, with_rank};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};
use strum::{Display, EnumString};
use warpguard_error::{Error, Result};
use warpguard_input::Claim;
use warpguard_launcher::{Board, Word};
use warpguard_results::Shard;
use warpguard_store::make_folder;

/// Replaces `%r` in the name of the folder that the ranks share.
const SHARED: &str = "all";
/// A rank that is asked to stop changes this file's content.
const STOP: &str = "stop";
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A rank whose file stays the same for so long has died, or has its folder on another node.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

/// The states of a rank, in the order in which it goes through them. The last three are final. The
/// names are written to the rank's file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
pub enum State {
    Running,
    /// It has been asked to stop, and has nothing more to save.
    Saved,
    Succeeded,
    Failed,
    Suspended,
}

impl State {
    /// Reads the first word of a rank's file. Anything unknown or half written means `Running`.
    fn parse(text: &str) -> State {
        text.split_once(' ').and_then(|(name, _)| name.parse().ok()).unwrap_or(State::Running)
    }
}

/// What this rank knows about another one.
struct Peer {
    rank: u32,
    state: State,
    /// The content of its file when it was last read; `None` if there was no file.
    content: Option<String>,
    /// When `content` last changed, or this rank began to wait for it.
    changed_at: Instant,
}

/// This rank's link to the other ranks of its launch.
pub struct Ranks<'a> {
    pattern: PathBuf,
    rank: Shard,
    board: &'a Board,
    state: State,
    others: Vec<Peer>,
    /// The content of [`STOP`] when this rank started. It becomes `None` once this rank knows of a
    /// request to stop.
    earlier_stop: Option<Vec<u8>>,
    last_poll: Instant,
    last_heartbeat: Instant,
}

impl<'a> Ranks<'a> {
    /// `pattern` is the name of the checkpoints' folder, with `%r` for the rank.
    pub fn join(pattern: &Path, board: &'a Board) -> Result<Ranks<'a>> {
        let (rank, now) = (JobPosition::of_this_process().rank, Instant::now());
        let others = (0..rank.count).filter(|other| *other != rank.index);
        let others = others
            .map(|rank| Peer { rank, state: State::Running, content: None, changed_at: now })
            .collect();
        let (pattern, state) = (pattern.to_owned(), State::Running);
        let mut ranks = Ranks {
            pattern,
            rank,
            board,
            state,
            others,
            earlier_stop: None,
            last_poll: now,
            last_heartbeat: now,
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

    pub fn folder(&self) -> PathBuf {
        with_rank(&self.pattern, self.rank.index)
    }

    pub fn other_folders(&self) -> impl Iterator<Item = PathBuf> {
        self.others.iter().map(|other| with_rank(&self.pattern, other.rank))
    }

    fn shared(&self) -> PathBuf {
        with_rank(&self.pattern, SHARED)
    }

    /// Waits for a lock that excludes the other ranks until it is dropped. A single rank needs
    /// none, and gets `None`.
    pub fn lock(&self) -> Result<Option<Claim>> {
        let shared = self.shared();
        while !self.is_alone() {
            match warpguard_input::claim(&shared).map_err(Error::input(&shared))? {
                Some(claim) => return Ok(Some(claim)),
                // On a file system without locks, two ranks that ask at once both fail. So each
                // rank waits for a different time.
                None => {
                    std::thread::sleep(Duration::from_millis(5 + u64::from(self.rank.index % 50)))
                }
            }
        }
        Ok(None)
    }

    /// Writes this rank's state to its file. A failure is ignored, since the other ranks then stop
    /// waiting for this one after a timeout.
    fn publish(&mut self) {
        _ = fs::write(
            self.shared().join(format!("rank-{}", self.rank.index)),
            format!("{} {}", self.state, unique_token()),
        );
        self.last_heartbeat = Instant::now();
    }

    /// Shows that this rank is alive, and passes on a request to stop in either direction.
    pub fn poll(&mut self) {
        if self.is_alone() {
            return;
        }
        let stop_requested = self.board.get(Word::Stop) > 0;
        if stop_requested && self.earlier_stop.take().is_some() {
            _ = fs::write(self.shared().join(STOP), unique_token());
        }
        if self.last_poll.elapsed() >= POLL_INTERVAL {
            self.poll_stop_file();
        }
        if self.last_heartbeat.elapsed() >= HEARTBEAT {
            self.publish();
        }
    }

    fn poll_stop_file(&mut self) {
        let stop = self.shared().join(STOP);
        if self
            .earlier_stop
            .take_if(|earlier| fs::read(stop).is_ok_and(|now| now != *earlier))
            .is_some()
        {
            self.board.add(Word::Stop, 1);
        }
        self.last_poll = Instant::now();
    }

    /// Tells the other ranks that this one has reached `state`. Returns whether all have come as
    /// far.
    pub fn reach(&mut self, state: State) -> bool {
        if !self.is_alone() && std::mem::replace(&mut self.state, state) != state {
            self.publish();
            self.others.iter_mut().for_each(|other| other.changed_at = Instant::now());
        }
        let (shared, wanted, is_stopping) =
            (self.shared(), state.min(State::Succeeded), self.board.get(Word::Stop) > 0);
        self.others.iter_mut().filter(|other| other.state < wanted).all(|other| {
            let text = fs::read_to_string(shared.join(format!("rank-{}", other.rank))).ok();
            other.state = text.as_deref().map_or(State::Running, State::parse);
            if other.content != text {
                (other.content, other.changed_at) = (text, Instant::now());
            }
            let is_silent = other.changed_at.elapsed() > PEER_TIMEOUT;
            if other.state < wanted && (is_silent || other.content.is_none() && !is_stopping) {
                other.state =
                    if other.content.is_some() { State::Failed } else { State::Succeeded };
            }
            other.state >= wanted
        })
    }

    /// Reports this rank's final state and waits for the others'. Returns the greatest of theirs,
    /// in the order of [`State`]. A rank that has failed waits only if the job is stopping, since
    /// the others may be waiting for its messages.
    pub fn finish(&mut self, end: State) -> State {
        self.poll();
        while !self.reach(end) && (end != State::Failed || self.board.get(Word::Stop) > 0) {
            std::thread::sleep(POLL_INTERVAL / 5);
            self.poll();
        }
        self.poll_stop_file();
        match self.others.iter().map(|other| other.state).max() {
            // Nobody asked this launch to stop, so that rank's file is from an earlier launch.
            Some(State::Suspended) if self.board.get(Word::Stop) == 0 => State::Failed,
            state => state.unwrap_or(State::Succeeded),
        }
    }
}

/// Text that differs at each call, so that the content of a file changes.
fn unique_token() -> String {
    format!("{} {}\n", std::process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos())
}

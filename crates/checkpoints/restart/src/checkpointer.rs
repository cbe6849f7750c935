//! The state of a checkpointed run, inside the program.

use crate::fingerprint::Fingerprints;
use crate::host_inputs::HostInputs;
use crate::log::{Attachment, Log};
use crate::moved::Moves;
use crate::position::{Conventions, Position};
use crate::slices::Slicer;
use crate::{Result, failed};
use serde::Deserialize;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use warpguard_device::{capture_output, printf};
use warpguard_protect::{LiveProtection, kernel_filter};
use warpguard_protocol::{Board, Checkpointing, Note};
use warpguard_runtime::{State, Supervisor};
use warpguard_store::{Image, Manifest, Store};

type Filter = Box<dyn Fn(&str) -> bool + Send>;

/// What the checkpointer needs from the process that it runs in.
#[derive(Clone, Copy)]
pub struct ProcessContext<'a> {
    /// The folder through which the program and the `warpguard` command exchange files.
    pub exchange: &'a Path,
    pub board: &'static Board,
    /// The number of threads of the CPU device.
    pub threads: usize,
    /// Sends a message to the `warpguard` command.
    pub note: fn(Note),
    /// Says why a checkpoint that is taken now could not be resumed, or returns `None` if it could.
    pub obstacle: fn() -> Option<&'static str>,
}

/// When and where the latest checkpoint was taken.
pub(crate) struct LastSave {
    /// When it was finished.
    pub time: Instant,
    pub log_len: u64,
    /// The finished blocks of the launch in which it was taken, or 0 between launches.
    pub blocks: u64,
}

/// What kernels have printed since the program last waited for them.
#[derive(Default)]
pub(crate) struct PendingOutput {
    pub text: Vec<u8>,
    /// How many bytes of `text` the log already has.
    pub logged: usize,
}

/// Supervises a program's device calls: logs them and takes checkpoints, or replays them in a restart.
pub struct Checkpointer {
    pub(crate) folder: PathBuf,
    pub(crate) store: Store,
    pub(crate) log: Log,
    pub(crate) fingerprints: Fingerprints,
    pub(crate) host_inputs: HostInputs,
    pub(crate) conventions: Conventions,
    /// `Some` during a restart, until the log has ended and the checkpoint is loaded.
    pub(crate) replay: Option<Replay>,
    /// Host pointers that have moved since the earlier run, by the device address that holds each.
    /// Only a log of version 1 has such: it lacks their earlier values.
    pub(crate) lost_pointers: BTreeMap<u64, u64>,
    pub(crate) protection: Option<LiveProtection>,
    pub(crate) slicer: Slicer,
    pub(crate) board: &'static Board,
    pub(crate) note: fn(Note),
    pub(crate) obstacle: fn() -> Option<&'static str>,
    /// The kernels of which the user has been told that they can't be interrupted.
    pub(crate) noted: HashSet<u32>,
    pub(crate) every: Option<Duration>,
    /// Matches the names of opaque kernels that the user has declared to keep no hidden state.
    pub(crate) stateless: Option<Filter>,
    pub(crate) is_rehearsal: bool,
    pub(crate) last_save: LastSave,
    /// The host buffers that kernels can reach, by address. Each has its length, and the hashes of
    /// its pages before the running launch if that is opaque.
    pub(crate) shared: BTreeMap<u64, (u64, Vec<u64>)>,
    pub(crate) launches: i64,
    /// Whether any of the program's kernels may print.
    pub(crate) prints: bool,
    pub(crate) printed: PendingOutput,
    /// Copies of the buffers that outlive a context. It is `Some` while the program has no context,
    /// and the device can't be read.
    pub(crate) without_context: Option<BTreeMap<u64, Vec<u8>>>,
    pub(crate) finished: bool,
}

impl Checkpointer {
    /// Starts a run, or a restart if the folder has a checkpoint. The process that started the
    /// program holds the folder's lock.
    pub fn new(
        settings: &Checkpointing,
        protection: Option<LiveProtection>,
        ProcessContext { exchange, board, threads, note, obstacle }: ProcessContext,
    ) -> std::result::Result<Checkpointer, String> {
        let folder = settings.folder.clone();
        let mut store = Store::alone(&folder);
        let afresh = |problem| format!("{problem}; to start afresh, remove {}", folder.display());
        let manifest = store.recover(|remark| note(Note::Remark(remark.into())));
        let manifest = manifest.map_err(|error| afresh(error.0))?;
        let replay = manifest.as_ref().map(|manifest| Replay::of(&store, manifest));
        let replay = replay.transpose().map_err(afresh)?;
        let len = manifest.and_then(|manifest| manifest.log).map_or(0, |log| log.len);
        let log = Log::open(&folder, len).map_err(|error| error.0)?;
        let stateless = settings.stateless.as_deref().map(|pattern| kernel_filter(Some(pattern)));
        let stateless = stateless.transpose().map_err(|error| error.to_string())?;
        let distant_memory = protection.as_ref().is_some_and(Supervisor::wants_distant_memory);
        let conventions = match &replay {
            Some(replay) if len > 0 => replay.position.conventions,
            _ => Conventions { distant_memory, ..Conventions::CURRENT },
        };
        Ok(Checkpointer {
            last_save: LastSave {
                time: Instant::now(),
                log_len: len,
                blocks: replay.as_ref().map_or(0, |replay| replay.position.blocks),
            },
            slicer: Slicer::new(settings.quantum, threads),
            every: settings.every,
            stateless: stateless.map(|filter| Box::new(filter) as Filter),
            is_rehearsal: settings.is_rehearsal,
            noted: HashSet::new(),
            fingerprints: Fingerprints::new(&settings.command),
            host_inputs: HostInputs::new(exchange),
            conventions,
            lost_pointers: BTreeMap::new(),
            shared: BTreeMap::new(),
            launches: 0,
            prints: false,
            printed: PendingOutput::default(),
            without_context: None,
            finished: false,
            folder,
            store,
            log,
            replay,
            protection,
            board,
            note,
            obstacle,
        })
    }

    /// Collects what kernels print during `work`. An error may end the program, so the text is then
    /// printed at once.
    pub(crate) fn capturing<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.prints {
            capture_output::begin_capture();
        }
        let result = work(self);
        self.printed.text.extend(capture_output::end_capture());
        result.or_else(|error| self.release_printed().and(Err(error)))
    }

    /// Adds the kernels' text to the log, as far as that doesn't have it yet.
    pub(crate) fn log_printed(&mut self) -> Result<()> {
        let PendingOutput { text, logged } = &mut self.printed;
        text.extend(capture_output::end_capture());
        self.log
            .attach(Attachment::Printed, &text[std::mem::replace(logged, text.len())..])
            .map_err(failed)
    }

    /// Prints the kernels' text. As in CUDA, this happens when the program waits for them.
    pub(crate) fn release_printed(&mut self) -> Result<()> {
        self.read_attachments()?;
        self.log_printed()?;
        printf::write_stdout(&std::mem::take(&mut self.printed).text);
        Ok(())
    }

    /// Calls `call` if the run is protected, and otherwise returns the default value.
    pub(crate) fn with_protection<T: Default>(
        &mut self,
        call: impl FnOnce(&mut LiveProtection) -> Result<T>,
    ) -> Result<T> {
        if self.protection.is_none() {
            return Ok(T::default());
        }
        self.capturing(|checkpointer| {
            checkpointer.protection.as_mut().map_or(Ok(T::default()), call)
        })
    }

    /// Reads device memory. Under protection, it returns only data that the replicas agree on.
    pub(crate) fn read_agreed(
        &mut self,
        state: State,
        address: u64,
        data: &mut [u8],
    ) -> Result<()> {
        match self.protection {
            Some(_) => self.with_protection(|protection| protection.read(state, address, data)),
            None => Ok(state.device.read(address, data)?),
        }
    }
}

/// The checkpoint that a restart will load when it has replayed the log.
pub struct Replay {
    pub image: Image,
    pub position: Position,
    pub moves: Moves,
    /// The pointers that the log has for the next call.
    pub pointers: Vec<u8>,
}

impl Replay {
    pub fn of(store: &Store, manifest: &Manifest) -> std::result::Result<Replay, String> {
        let image = store.open(manifest).map_err(|error| error.0)?;
        let position = Position::deserialize(image.state()).ok().filter(|_| manifest.log.is_some());
        let position = position.ok_or("it is a checkpoint of the library")?;
        Ok(Replay { image, position, moves: Moves::default(), pointers: Vec::new() })
    }
}

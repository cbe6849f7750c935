//! The state of a checkpointed run, inside the program.

use crate::fingerprint::Fingerprints;
use crate::host_inputs::HostInputs;
use crate::log::{Attachment, Log};
use crate::replay::Replay;
use crate::save::Conventions;
use crate::slices::Slicer;
use crate::{Result, failed, printed};
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use warpguard_device::printf;
use warpguard_protect::{LiveProtection, kernel_filter};
use warpguard_protocol::{Board, Checkpointing, Note};
use warpguard_runtime::{State, Supervisor};
use warpguard_store::Store;

type Filter = Box<dyn Fn(&str) -> bool + Send>;

/// What the process around the checkpointer gives it.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub exchange: &'a Path,
    pub board: &'static Board,
    /// Those of the CPU device.
    pub threads: usize,
    pub note: fn(Note),
    /// Why a checkpoint that is taken now could not be resumed.
    pub obstacle: fn() -> Option<&'static str>,
}

pub struct Checkpointer {
    pub(crate) folder: PathBuf,
    pub(crate) store: Store,
    pub(crate) log: Log,
    pub(crate) fingerprints: Fingerprints,
    pub(crate) host_inputs: HostInputs,
    pub(crate) conventions: Conventions,
    /// Until the checkpoint is loaded.
    pub(crate) replay: Option<Replay>,
    /// The device addresses of pointers that have moved, whose earlier values a log of version 1 lacks.
    pub(crate) lost_pointers: BTreeMap<u64, u64>,
    pub(crate) protection: Option<LiveProtection>,
    pub(crate) slicer: Slicer,
    pub(crate) board: &'static Board,
    pub(crate) note: fn(Note),
    pub(crate) obstacle: fn() -> Option<&'static str>,
    pub(crate) noted: HashSet<u32>,
    pub(crate) every: Option<Duration>,
    pub(crate) stateless: Option<Filter>,
    pub(crate) is_rehearsal: bool,
    /// When the latest checkpoint was finished, and how far it goes in the log and in its launch.
    pub(crate) saved: (Instant, u64, u64),
    /// Each host buffer that kernels can reach: its length, and its pages' hashes before the
    /// running launch, if that is opaque.
    pub(crate) shared: BTreeMap<u64, (u64, Vec<u64>)>,
    pub(crate) launches: i64,
    /// One of the program's kernels may print.
    pub(crate) prints: bool,
    /// What kernels have printed since the program last waited for them, and how much of that the log has.
    pub(crate) printed: (Vec<u8>, usize),
    /// While the program has no context, the device is out of reach. These are the buffers that outlive one.
    pub(crate) without_context: Option<BTreeMap<u64, Vec<u8>>>,
    pub(crate) finished: bool,
}

impl Checkpointer {
    /// Whoever has started the program holds the folder's lock.
    pub fn new(
        asked: &Checkpointing,
        protection: Option<LiveProtection>,
        Surroundings { exchange, board, threads, note, obstacle }: Surroundings,
    ) -> std::result::Result<Checkpointer, String> {
        let folder = asked.folder.clone();
        let mut store = Store::alone(&folder);
        let afresh = |problem| format!("{problem}; to start afresh, remove {}", folder.display());
        let manifest = store.recover(|remark| note(Note::Remark(remark.into())));
        let manifest = manifest.map_err(|error| afresh(error.0))?;
        let replay = manifest.as_ref().map(|manifest| Replay::of(&store, manifest));
        let replay = replay.transpose().map_err(afresh)?;
        let len = manifest.and_then(|manifest| manifest.log).map_or(0, |log| log.len);
        let log = Log::open(&folder, len).map_err(|error| error.0)?;
        let stateless = asked.stateless.as_deref().map(|pattern| kernel_filter(Some(pattern)));
        let stateless = stateless.transpose().map_err(|error| error.to_string())?;
        Ok(Checkpointer {
            saved: (
                Instant::now(),
                len,
                replay.as_ref().map_or(0, |replay| replay.position.blocks),
            ),
            slicer: Slicer::new(asked.quantum, threads),
            every: asked.every,
            stateless: stateless.map(|filter| Box::new(filter) as Filter),
            is_rehearsal: asked.is_rehearsal,
            noted: HashSet::new(),
            fingerprints: Fingerprints::default(),
            host_inputs: HostInputs::new(exchange),
            conventions: replay
                .as_ref()
                .map_or(Conventions::CURRENT, |replay| replay.position.conventions),
            lost_pointers: BTreeMap::new(),
            shared: BTreeMap::new(),
            launches: 0,
            prints: false,
            printed: (Vec::new(), 0),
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

    /// Keeps what kernels print during `work`. After an error, which may end the program, it is let out.
    pub(crate) fn capturing<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.prints {
            printed::begin_capture();
        }
        let result = work(self);
        self.printed.0.extend(printed::end_capture());
        result.or_else(|error| self.release_printed().and(Err(error)))
    }

    pub(crate) fn log_printed(&mut self) -> Result<()> {
        let (text, logged) = &mut self.printed;
        text.extend(printed::end_capture());
        self.log
            .attach(Attachment::Printed, &text[std::mem::replace(logged, text.len())..])
            .map_err(failed)
    }

    /// As in CUDA, the text of kernels appears when the program waits for them.
    pub(crate) fn release_printed(&mut self) -> Result<()> {
        self.read_attachments()?;
        self.log_printed()?;
        printf::write_stdout(&std::mem::take(&mut self.printed).0);
        Ok(())
    }

    pub(crate) fn tell_protection<T: Default>(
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

    /// Under protection, it gives only what the replicas agree on.
    pub(crate) fn read_agreed(
        &mut self,
        state: State,
        address: u64,
        data: &mut [u8],
    ) -> Result<()> {
        match self.protection {
            Some(_) => self.tell_protection(|protection| protection.read(state, address, data)),
            None => Ok(state.device.read(address, data)?),
        }
    }
}

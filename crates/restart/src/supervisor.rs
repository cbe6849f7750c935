//! Follows the program through the log, and then adds to it.

use crate::fingerprint::{Fingerprint, Fingerprints};
use crate::log::{Log, Record};
use crate::moved::GivenPointers;
use crate::slices::Slicer;
use crate::{Failure, failed};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use warpguard_checkpoint::{CHUNK, Folder, Image, Store, Variable};
use warpguard_device::layout::{ORIGIN, PAGE};
use warpguard_device::{self as device, Alias};
use warpguard_job::{Board, Checkpointing, Note, Word};
use warpguard_protect::{Protection, kernel_filter};
use warpguard_ptx::{Module, plain_name};
use warpguard_recording::{Launch, Op};
use warpguard_runtime::{HostAccess, Launched, Reach, State, Stop, Supervisor};

type Result<T> = std::result::Result<T, Stop>;
type Filter = Box<dyn Fn(&str) -> bool + Send>;

/// The state of an image. The field names are the stored format.
#[derive(Serialize, Deserialize)]
struct Position {
    /// Those that are done of the launch in which the log ends.
    blocks: u64,
    /// The registered memory that kernels could reach, and so may have kept pointers to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    aliases: Vec<Alias>,
    /// See [`Supervisor::registered_alignment`]. A state without the key has 256.
    #[serde(default = "first_alignment")]
    alignment: Option<u64>,
}

fn first_alignment() -> Option<u64> {
    Some(256)
}

pub struct Checkpointer {
    folder: Folder,
    store: Store,
    log: Log,
    fingerprints: Fingerprints,
    given: GivenPointers,
    alignment: Option<u64>,
    /// The checkpoint that is yet to be loaded.
    pending: Option<(Image, Position)>,
    protection: Option<Protection>,
    slicer: Slicer,
    board: &'static Board,
    note: fn(Note),
    noted: HashSet<u32>,
    every: Option<Duration>,
    stateless: Option<Filter>,
    /// When the latest checkpoint was finished, and how far it goes in the log and in its launch.
    saved: (Instant, u64, u64),
    /// Each host buffer that kernels can reach: its length, and its pages' hashes before the
    /// running launch, if that is opaque.
    shared: BTreeMap<u64, (u64, Vec<u64>)>,
    calls: u64,
    launches: i64,
    /// The program has ended its context, and with it all that the device held.
    detached: bool,
    finished: bool,
}

impl Checkpointer {
    /// `threads` are those of the CPU device.
    pub fn new(
        asked: &Checkpointing,
        threads: usize,
        protection: Option<Protection>,
        board: &'static Board,
        note: fn(Note),
    ) -> std::result::Result<Checkpointer, String> {
        let path = &asked.folder;
        let folder = Folder::claim(path).map_err(|own| own.0)?;
        let mut store = Store::alone(path);
        let afresh = |own| format!("{own}; to start afresh, remove {}", path.display());
        let manifest =
            store.recover(|own| note(Note::Remark(own.into()))).map_err(|own| afresh(own.0))?;
        let open = |manifest| {
            let image = store.open(manifest).map_err(|own| own.0)?;
            let position =
                Position::deserialize(image.state()).ok().filter(|_| manifest.log.is_some());
            Ok((image, position.ok_or("it is a checkpoint of the library".to_owned())?))
        };
        let pending: Option<(Image, Position)> =
            manifest.as_ref().map(open).transpose().map_err(afresh)?;
        let log = Log::open(path, manifest.and_then(|own| own.log).map_or(0, |own| own.len))
            .map_err(|own| own.0)?;
        let stateless = asked
            .stateless
            .as_deref()
            .map(|own| kernel_filter(Some(own)))
            .transpose()
            .map_err(|own| own.to_string())?;
        Ok(Checkpointer {
            saved: (Instant::now(), log.position(), pending.as_ref().map_or(0, |own| own.1.blocks)),
            slicer: Slicer::new(asked.quantum, threads),
            every: asked.every,
            stateless: stateless.map(|own| Box::new(own) as Filter),
            noted: HashSet::new(),
            fingerprints: Fingerprints::default(),
            given: GivenPointers::default(),
            alignment: pending.as_ref().and_then(|(_, position)| position.alignment),
            shared: BTreeMap::new(),
            calls: 0,
            launches: 0,
            detached: false,
            finished: false,
            folder,
            store,
            log,
            pending,
            protection,
            board,
            note,
        })
    }

    fn inner<T: Default>(&mut self, call: impl FnOnce(&mut Protection) -> Result<T>) -> Result<T> {
        self.protection.as_mut().map_or(Ok(T::default()), call)
    }

    /// Under protection, it gives only what the replicas agree on.
    fn read_agreed(&mut self, state: State, address: u64, data: &mut [u8]) -> Result<()> {
        match &mut self.protection {
            Some(own) => own.read(state, address, data),
            None => Ok(state.device.read(address, data)?),
        }
    }

    fn differs(&self, what: &str) -> Stop {
        Stop::Refused(format!(
            "the program doesn't repeat the run that {} is a checkpoint of: they differ at device call {}, {what}. The \
             checkpoint is kept; give the program the same input and a fixed seed, or use another folder",
            self.folder.path.display(),
            self.calls
        ))
    }

    /// Gives whether the log has had this call already.
    fn call(&mut self, state: State, own: Fingerprint, what: &str) -> Result<bool> {
        self.calls += 1;
        self.catch_up(state)?;
        if self.pending.is_none() {
            return self.log.append(Record::Call(own)).map(|()| false).map_err(failed);
        }
        match self.log.next().map_err(failed)? {
            Record::Call(earlier) if earlier.matches(own) => Ok(true),
            _ => Err(self.differs(what)),
        }
    }

    /// Loads the checkpoint, if the log has come to it.
    fn catch_up(&mut self, state: State) -> Result<()> {
        let Some((image, position)) = self.pending.take_if(|_| !self.log.has_past()) else {
            return Ok(());
        };
        for variable in image.variables() {
            let load = |at, data: &[u8]| {
                let data = self.given.update(&position.aliases, state.aliases(), data);
                data.and_then(|data| self.put(state, variable.id as u64 + at, &data))
                    .map_err(Failure)
            };
            image.read(variable.id, load).map_err(|own| own.0)?;
        }
        self.board.add(Word::Resumed, 1);
        self.saved.0 = Instant::now();
        Ok(())
    }

    fn put(&mut self, state: State, address: u64, data: &[u8]) -> Result<()> {
        let buffer = state.memory.arena().containing(address);
        if buffer.is_none_or(|own| address + data.len() as u64 > own.address + own.size) {
            return Err(self.differs("where it lacks a buffer"));
        }
        let op = Op::Write { address, data };
        self.inner(|own| own.before_change(state, &op))?;
        op.store(state.device)?;
        self.inner(|own| own.observe(state, &op))
    }

    /// Gives the host what a logged call gave it. The log may end before that call does, which gives `false`.
    fn repeat_effects(&mut self, state: State) -> Result<bool> {
        while self.log.has_past() {
            let (address, len) = match self.log.next().map_err(failed)? {
                Record::Data { address, len } => (address, len),
                Record::Refused => {
                    return Err(device::Error::InvalidLaunch("as in the earlier run".into()).into());
                }
                _ => return Ok(true),
            };
            let mut data = vec![0; len as usize];
            self.log.read(&mut data).map_err(failed)?;
            self.put(state, address, &data)?;
        }
        Ok(false)
    }

    fn log_effect(&mut self, state: State, address: u64, len: u64) -> Result<()> {
        for at in (0..len).step_by(CHUNK) {
            let mut data = vec![0; CHUNK.min((len - at) as usize)];
            state.device.read(address + at, &mut data)?;
            self.log.append_data(address + at, &data).map_err(failed)?;
        }
        Ok(())
    }

    /// Gives the runs of shared pages that have changed since the last call, as addresses and lengths.
    fn look_at_shared(&mut self, state: State) -> Result<Vec<(u64, u64)>> {
        let mut runs = Vec::new();
        for (&start, (len, hashes)) in &mut self.shared {
            let before = std::mem::replace(hashes, state.device.hash_pages(start, *len)?);
            let pages = (0..).step_by(PAGE as usize).zip(before.iter().zip(&*hashes));
            let changed: Vec<u64> = pages.filter(|(_, (a, b))| a != b).map(|own| own.0).collect();
            let joined = changed.chunk_by(|a, b| a + PAGE == *b);
            runs.extend(
                joined.map(|run| (start + run[0], (run.len() as u64 * PAGE).min(*len - run[0]))),
            );
        }
        Ok(runs)
    }

    /// Logs what the running launch, which is covered, has written to the host's memory.
    fn log_effects(&mut self, state: State) -> Result<()> {
        let mut written = state.host_memory_written()?.into_iter();
        written.try_for_each(|range| self.log_effect(state, range.start, range.end - range.start))
    }

    fn end_call(&mut self) -> Result<()> {
        self.log.append(Record::End).map_err(failed)
    }

    fn end_launch(&mut self) -> Result<()> {
        self.launches += 1;
        self.end_call()
    }

    /// Whether a checkpoint or a stop is wanted by now.
    fn due(&self) -> impl Fn() -> bool + use<> {
        let (board, every, saved) = (self.board, self.every, self.saved.0);
        move || {
            board.get(Word::Stop) > 0
                || board.get(Word::Save) > 0
                || every.is_some_and(|own| saved.elapsed() >= own)
        }
    }

    /// Saves and stops as asked. `blocks` are done of a launch that isn't.
    fn attend(&mut self, state: State, blocks: u64) -> Result<()> {
        let stops = self.board.get(Word::Stop) > 0;
        let asked = self.board.word(Word::Save).swap(0, Relaxed) > 0;
        if (asked || self.due()())
            && self.pending.is_none()
            && (self.saved.1, self.saved.2) != (self.log.position(), blocks)
        {
            if blocks > 0 {
                self.log_effects(state)?;
            }
            self.save(state, blocks)?;
        }
        if stops { Err(Stop::Suspended) } else { Ok(()) }
    }

    /// A program that hears of the stop itself must not get its cleaning up into the log.
    fn stop_if_asked(&mut self, state: State) -> Result<()> {
        if self.board.get(Word::Stop) > 0 { self.between_calls(state) } else { Ok(()) }
    }

    /// Host memory is left out: a restart makes it as the program did.
    fn save(&mut self, state: State, blocks: u64) -> Result<()> {
        // Protection holds back what kernels have printed, and a restart won't print it again.
        self.synchronized(state)?;
        let buffers = state
            .memory
            .arena()
            .allocations()
            .filter(|own| own.address >= ORIGIN && !self.detached);
        let buffers: Vec<_> = buffers.collect();
        let mut draft = self.store.begin_differential(buffers.iter().map(|own| own.size).sum());
        for buffer in buffers {
            let variable = Variable { id: buffer.address as i64, name: None, len: buffer.size };
            draft.add(variable, |at, data| self.read_agreed(state, buffer.address + at, data))?;
        }
        draft.log = Some(self.log.sync().map_err(failed)?);
        let position =
            Position { blocks, aliases: state.aliases().to_vec(), alignment: self.alignment };
        let position = serde_json::to_value(position).expect("it has only plain fields");
        self.store.commit(draft, self.launches, position).map_err(failed)?;
        self.saved = (Instant::now(), self.log.position(), blocks);
        self.board.add(Word::Checkpoints, 1);
        self.board.add(Word::MidKernel, (blocks > 0).into());
        Ok(())
    }

    /// `covered` is the launch, unless it is opaque.
    fn skip_launch(
        &mut self,
        state: State,
        covered: Option<(&Module, &Launch<&[u8]>)>,
    ) -> Result<()> {
        self.launches += 1;
        self.board.add(Word::LaunchesSkipped, 1);
        self.inner(|own| own.skip_launch(state, covered))
    }
}

impl Supervisor for Checkpointer {
    /// The slices of a launch that protection leaves out don't run in mirrors.
    fn host_access(&self) -> HostAccess {
        if self.protection.is_some() { HostAccess::Private } else { HostAccess::Watched }
    }

    /// A restart skips launches, so it couldn't repeat a dry run.
    fn reach(&self) -> Reach {
        let asked = self.protection.as_ref().map(Protection::reach);
        asked.filter(|reach| *reach != Reach::DryRun).unwrap_or(Reach::Pointers)
    }

    fn registered_alignment(&self) -> Option<u64> {
        self.alignment
    }

    fn expect_outside_writes(&mut self) {
        self.protection.iter_mut().for_each(Protection::expect_outside_writes);
    }

    fn before(&mut self, state: State) -> Result<()> {
        self.catch_up(state)?;
        self.stop_if_asked(state).map(|()| self.detached = false)
    }

    fn before_change(&mut self, state: State, op: &Op<&[u8]>) -> Result<()> {
        self.inner(|own| own.before_change(state, op))
    }

    fn observe(&mut self, state: State, op: &Op<&[u8]>) -> Result<()> {
        self.inner(|own| own.observe(state, op))?;
        if let Op::Write { data, .. } = op {
            self.given.note(state.aliases(), data);
        }
        let logged = (self.fingerprints.of_operation(op, state.aliases()))
            .map(|(own, what)| self.call(state, own, what))
            .transpose()?;
        match *op {
            Op::Expose { address } => {
                let buffer = state.memory.arena().containing(address);
                self.shared.extend(buffer.map(|own| (own.address, (own.size, Vec::new()))));
            }
            Op::Free { address } => _ = self.shared.remove(&address),
            Op::Copy { to, .. } if to < ORIGIN && logged == Some(true) => {
                _ = self.repeat_effects(state)?
            }
            Op::Copy { to, len, .. } if to < ORIGIN => {
                self.log_effect(state, to, len).and_then(|()| self.end_call())?
            }
            Op::Opaque(_) if self.pending.is_none() => {
                for (address, len) in self.look_at_shared(state)? {
                    self.log_effect(state, address, len)?;
                }
                self.end_launch()?;
            }
            _ => {}
        }
        Ok(())
    }

    fn read(&mut self, state: State, address: u64, data: &mut [u8]) -> Result<()> {
        self.stop_if_asked(state)?;
        let len = data.len() as u64;
        if self.call(state, Fingerprint::of("read", &[address, len], &[]), "a copy to the host")? {
            return self.log.next().and_then(|_| self.log.read(data)).map_err(failed);
        }
        self.read_agreed(state, address, data)?;
        self.log.append_data(address, data).map_err(failed)
    }

    fn launch(
        &mut self,
        state: State,
        prepared: &Module,
        launch: &Launch<&[u8]>,
    ) -> Result<Launched> {
        self.attend(state, 0)?;
        let kernel = match self.slicer.kernel(state.device, launch.kernel, prepared) {
            // The runtime meets the same error, and knows what else to try.
            Err(device::Error::Unsupported(_)) => return Ok(Launched::No),
            other => other?,
        };
        let (name, shape, total) = (kernel.name.clone(), launch.shape, launch.shape.grid.count());
        let params = kernel.significant(launch.params);
        self.given.note(state.aliases(), &params);
        let own = self.fingerprints.of_launch(launch.kernel, &shape, &params, state.aliases());
        let mut done = 0;
        if self.call(state, own, "a launch")? {
            let is_over = self.repeat_effects(state)?;
            done = self
                .pending
                .as_ref()
                .filter(|_| !is_over)
                .map_or(total, |own| own.1.blocks.min(total));
            self.board.add(Word::BlocksSkipped, done);
            if is_over {
                return self.skip_launch(state, Some((prepared, launch))).map(|()| Launched::Yes);
            }
            self.catch_up(state)?;
        }
        let (first, mut unprotected) = (done, None);
        while done < total {
            if done > first {
                self.attend(state, done).inspect_err(|_| self.board.add(Word::CutShort, 1))?;
                self.protection.iter_mut().for_each(Protection::continue_launch);
            }
            let (is_due, protection) = (self.due(), self.protection.as_mut());
            let ran = match self.slicer.run(state, protection, prepared, launch, done, is_due) {
                // The program hears of a launch that is refused, and may go on.
                Err(error @ Stop::Device(device::Error::InvalidLaunch(_))) if done == 0 => {
                    return self.log.append(Record::Refused).map_err(failed).and(Err(error));
                }
                Err(Stop::Device(
                    error @ (device::Error::OutOfMemory(_) | device::Error::InvalidLaunch(_)),
                )) => {
                    return Err(Stop::Refused(format!(
                        "`{}` can't run: {error}",
                        plain_name(&name)
                    )));
                }
                other => other?,
            };
            self.board.add(Word::Slices, ran.slices);
            self.board.word(Word::LongestSliceNs).fetch_max(ran.longest.as_nanos() as u64, Relaxed);
            if let Some(reason) = ran.whole.filter(|_| self.noted.insert(launch.kernel)) {
                (self.note)(Note::Uninterrupted { name: name.clone(), reason });
            }
            (done, unprotected) = (ran.end, unprotected.or(ran.unprotected));
        }
        self.log_effects(state)?;
        self.end_launch()?;
        Ok(unprotected.map_or(Launched::Yes, Launched::Unprotected))
    }

    fn replaces_opaque(&mut self, state: State, name: &str, contained: bool) -> Result<bool> {
        if !contained && !self.stateless.as_ref().is_some_and(|own| own(name)) {
            return Err(Stop::Refused(format!(
                "`{}` may keep state where a checkpoint can't see it, in variables of a module without PTX or in \
                 memory that warpguard doesn't model; if it keeps none, say so with --stateless",
                plain_name(name)
            )));
        }
        let logged =
            self.call(state, Fingerprint::of("opaque", &[], name.as_bytes()), "a launch")?;
        if logged {
            self.repeat_effects(state)?;
            self.skip_launch(state, None)?;
        }
        Ok(logged)
    }

    fn admit_opaque(&mut self, name: &str, reason: &str) -> Result<()> {
        self.inner(|own| own.admit_opaque(name, reason))
    }

    fn before_opaque(&mut self, state: State, name: &str) -> Result<()> {
        self.inner(|own| own.before_opaque(state, name))?;
        self.look_at_shared(state).map(drop)
    }

    fn between_calls(&mut self, state: State) -> Result<()> {
        if self.finished { Ok(()) } else { self.attend(state, 0) }
    }

    fn synchronized(&mut self, state: State) -> Result<()> {
        self.inner(|own| own.synchronized(state))
    }

    fn context_ends(&mut self, state: State) -> Result<()> {
        self.detached = true;
        self.inner(|own| own.context_ends(state))
    }

    /// Whoever started the program finds out if it ends before the log does.
    fn finish(&mut self, state: State) -> Result<()> {
        self.stop_if_asked(state)?;
        self.finished = true;
        if self.pending.is_some() && !self.log.has_past() {
            self.board.add(Word::Resumed, 1);
        }
        self.inner(|own| own.finish(state))
    }
}

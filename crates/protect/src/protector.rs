//! Follows a program's device calls, and keeps the mirrors in step with them.
//!
//! The mirrors are voted on when data leaves them. All that happened since they last agreed as a
//! whole is an epoch, which `dmr` runs again after a mismatch. Its length is bounded, so that the
//! log stays small and no error lies in a replica for long.

mod choose;

use crate::audit::Auditor;
use crate::builds::Builds;
use crate::helper::Helper;
use crate::leads::Lead;
use crate::memory::{self, Layout, Mapped, vectors};
use crate::placement::Placement;
use crate::plan::{Call, Kernel};
use crate::range::Learned;
use crate::schemes::Decision;
use crate::suspicion::Suspicion;
use crate::work::{Launch, Work};
use crate::{Error, Kernels, On, OpenCpu, Policy, Result, Summary, Vote};
use choose::Planned;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use warpguard_device::Device;
use warpguard_device::layout::ORIGIN;
use warpguard_passes::RangeReport;
use warpguard_passes::Prepared;
use warpguard_recording::Op;

/// The most calls in an epoch, and the most bytes that it may upload.
const EPOCH_CALLS: usize = 1024;
const EPOCH_BYTES: u64 = 64 << 20;

/// What became of a launch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// Its replicas have been launched, and may still be running.
    Protected,
    /// The caller is to run it: it is left out on purpose, or can't be protected for this reason.
    LeftOut,
    Uncovered(String),
}

/// What a protector knows of the mirrors' contents. A campaign keeps it with its snapshot of them.
#[derive(Clone, Default)]
pub struct State {
    pub(crate) memory: Layout,
    /// Something outside has written to the arena, so the other mirrors are out of date.
    pub(crate) stale: bool,
    /// The replicas of the latest protected launch; 0 before the first.
    pub(crate) copies: u32,
    pub(crate) epoch: Vec<Event>,
    pub(crate) uploaded: u64,
    /// Nothing has been voted on since the latest protected launch.
    pub(crate) unvoted: bool,
    pub(crate) stack_limit: Option<u32>,
    /// For `range`, by kernel.
    pub(crate) learned: HashMap<u32, Learned>,
    /// What its report holds, and the launch that may count on that.
    pub(crate) standing_orders: Option<(u64, [u8; RangeReport::SIZE])>,
    pub(crate) suspicion: Suspicion,
    /// Each kernel's first launch. A sample always has it, so that an obstacle shows at once.
    firsts: HashMap<u32, u64>,
    pub(crate) launches: u64,
}

#[derive(Clone)]
pub enum Event {
    Change(Op<Arc<[u8]>>),
    /// With its number.
    Launch(u64, Arc<Work>),
}

pub struct Protector {
    pub(crate) policy: Policy,
    pub(crate) state: State,
    pub(crate) summary: Summary,
    pub(crate) mirrors: u32,
    pub(crate) mapped: Mapped,
    pub(crate) builds: Builds,
    pub(crate) placement: Placement,
    pub(crate) auditor: Auditor,
    pub(crate) open_cpu: OpenCpu,
    pub(crate) helper: Option<Helper>,
    /// The text of each `printf` that the replicas have agreed on.
    pub(crate) output: Vec<Vec<u8>>,
    /// The memory of the latest round's launches, for the next.
    pub(crate) spare_launches: Vec<Launch>,
    /// The summary's row of the latest launch.
    pub(crate) latest_row: usize,
    /// How often `range` has changed a row in more than its launches.
    pub(crate) range_news: u64,
    /// The mismatches of the vote that is under way.
    pub(crate) leads: Vec<Lead>,
    pub(crate) self_tested: Option<Instant>,
    pub(crate) has_launched: bool,
    /// Something may write the first replica's device memory without a call.
    pub(crate) expects_outside_writes: bool,
    /// The next launch is a further part of the latest, and doesn't count as another.
    continues: bool,
    /// Where the next launch begins in the program's grid.
    first_block: u64,
    kernels: BTreeMap<u32, Kernel>,
    /// The summary's row for each way in which a kernel has been protected.
    rows: HashMap<(u32, Decision, bool), usize>,
    /// Told when the clock of a launch starts, with what to say if it is late; and when it stops.
    timer: Box<dyn FnMut(Option<String>) + Send>,
}

fn fresh(policy: &Policy) -> (State, Summary) {
    let state = State { stale: !policy.mirrors_everything(), ..State::default() };
    (state, Summary { audit: policy.audit.then(Default::default), ..Summary::default() })
}

impl Protector {
    /// For a program whose memory is still empty.
    pub fn new(policy: Policy, open_cpu: OpenCpu) -> Result<Protector> {
        policy.validate().map_err(Error::Refused)?;
        let mirrors = policy.mirrors();
        let (state, summary) = fresh(&policy);
        Ok(Protector {
            state,
            summary,
            mapped: Mapped::new(1..mirrors),
            builds: Builds::default(),
            placement: Placement::default(),
            auditor: Auditor::default(),
            helper: None,
            output: Vec::new(),
            spare_launches: Vec::new(),
            latest_row: 0,
            range_news: 0,
            leads: Vec::new(),
            self_tested: None,
            has_launched: false,
            expects_outside_writes: false,
            continues: false,
            first_block: 0,
            kernels: BTreeMap::new(),
            rows: HashMap::new(),
            timer: Box::new(|_| {}),
            policy,
            mirrors,
            open_cpu,
        })
    }

    /// Starts anew on memory that is all zeros, and keeps what it has planned and mapped. The other
    /// choice of kernels must need no more mirrors than the first.
    pub fn replan(&mut self, kernels: Kernels) {
        let mut rows = std::mem::take(&mut self.summary.kernels);
        if kernels != self.policy.kernels {
            self.policy.kernels = kernels;
            self.kernels.clear();
            self.rows.clear();
            rows.clear();
        }
        (self.state, self.summary) = fresh(&self.policy);
        self.summary.kernels = rows.iter().map(|row| row.uncounted()).collect();
        self.output.clear();
    }

    /// A launch that hangs never returns, so only another thread can hold it to a deadline. `timer`
    /// gets the message for a late launch when its time starts, and `None` when it has ended.
    pub fn set_timer(&mut self, timer: impl FnMut(Option<String>) + Send + 'static) {
        self.timer = Box::new(timer);
    }

    /// For device memory that the host or another device may write directly. Such a write reaches only
    /// the first replica, and looks like a fault in it. So the run ends where that replica would be mended.
    pub fn expect_outside_writes(&mut self) {
        self.expects_outside_writes = true;
    }

    /// The first replica has a copy of the host's buffers, whose pages hold nothing else. So
    /// neighbours can be voted on as one range.
    pub(crate) fn own_host_pages(&mut self) {
        self.state.memory.whole_pages = true;
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn mirrors(&self) -> u32 {
        self.mirrors
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// The mirrors must hold what they held in that state.
    pub fn restore(&mut self, state: State) {
        self.summary.suspects.clone_from(&state.suspicion.suspects);
        self.state = state;
        self.output.clear();
    }

    /// The text of each `printf` that was agreed on since the last call.
    pub fn take_output(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.output)
    }

    /// Maps the mirrors of these addresses now.
    pub fn reserve(&mut self, device: &dyn Device, extent: &Range<u64>) -> Result<()> {
        self.mapped.cover(device, extent)
    }

    /// Comes before an operation is done in the arena.
    pub fn before(&mut self, on: &mut On, op: &Op<&[u8]>) -> Result<()> {
        let full = match op {
            Op::Write { data, .. } => self.state.uploaded + data.len() as u64 > EPOCH_BYTES,
            _ => false,
        };
        if full || self.state.epoch.len() >= EPOCH_CALLS { self.settle(on) } else { Ok(()) }
    }

    /// Comes after an operation, and repeats in the mirrors what it did to the arena.
    pub fn after(&mut self, on: &mut On, op: &Op<&[u8]>) -> Result<()> {
        match *op {
            Op::StackLimit { bytes } => self.state.stack_limit = Some(bytes),
            // From here on the host may look at any time, so each launch is settled at once.
            Op::Expose { .. } => self.settle(on)?,
            Op::Free { .. } => {}
            _ if op.written().is_none() => return Ok(()),
            _ => {}
        }
        self.state.memory.follow(op);
        if !self.state.stale || self.policy.mirrors_everything() {
            self.mapped.cover(on.device, &self.state.memory.extent())?;
        }
        if self.state.stale {
            return Ok(());
        }
        if let Op::Expose { address } = *op {
            let Range { start, end } = self.state.memory.shared_buffer(address);
            return memory::repeat(
                on,
                &Op::Fill { address: start, len: end - start, pattern: 0 },
                1..self.mirrors,
            );
        }
        let Some((address, len)) = op.written().filter(|own| self.state.memory.holds(own.0)) else {
            return Ok(());
        };
        let open = !self.state.epoch.is_empty();
        let mirrors = 1..if open { self.state.copies } else { self.mirrors };
        match op {
            // Data crosses the bus once, unless the host is to trust nothing on the device.
            Op::Write { .. } if address >= ORIGIN && self.policy.vote == Vote::Device => {
                memory::spread(on, std::slice::from_ref(&(address..address + len)), 0, mirrors)?
            }
            _ => memory::repeat(on, op, mirrors)?,
        }
        if open && self.state.copies < self.mirrors {
            let Ok(owned) = op.try_map(|data| Ok::<_, Infallible>(Arc::from(*data)));
            self.state.uploaded += if matches!(op, Op::Write { .. }) { len } else { 0 };
            self.state.epoch.push(Event::Change(owned));
        }
        Ok(())
    }

    /// Comes before the host reads the arena. With `data`, it also does the read.
    pub fn release(
        &mut self,
        on: &mut On,
        address: u64,
        len: u64,
        mut data: Option<&mut [u8]>,
    ) -> Result<()> {
        let voted = !self.state.stale && self.state.copies > 0 && self.state.memory.holds(address);
        // What the host shares with kernels has been settled, and is the host's to change.
        if voted && len > 0 && address >= ORIGIN {
            let mut kept = 0;
            let mut keep = |start: u64, bytes: &[u8]| {
                let (from, to) =
                    (start.max(address), (start + bytes.len() as u64).min(address + len));
                if let Some(data) = data.as_deref_mut().filter(|_| from < to) {
                    let part = &bytes[(from - start) as usize..(to - start) as usize];
                    data[(from - address) as usize..][..part.len()].copy_from_slice(part);
                    kept = to - address;
                }
            };
            self.agree(on, &[vectors(address, len)], &mut keep)?;
            if self.policy.vote == Vote::Host && kept == len {
                return Ok(());
            }
        }
        Ok(data.map_or(Ok(()), |data| on.device.read(address, data))?)
    }

    /// Comes before a launch that the protector isn't given, since it has no PTX.
    pub fn opaque(&mut self, on: &mut On) -> Result<()> {
        self.state.launches += 1;
        self.leave(on)
    }

    /// A kernel outside the replicas may read and write anything.
    pub fn leave(&mut self, on: &mut On) -> Result<()> {
        self.settle(on)?;
        self.state.stale = true;
        Ok(())
    }

    /// After [`leave`](Self::leave), does now the copying that the next protected launch would.
    pub fn enter(&mut self, on: &mut On) -> Result<()> {
        self.mapped.cover(on.device, &self.state.memory.extent())?;
        memory::spread(on, &self.scope(None), 0, 1..self.mirrors)?;
        self.state.stale = false;
        Ok(())
    }

    /// Whether nothing has been voted on since the latest protected launch.
    pub fn is_unvoted(&self) -> bool {
        self.state.unvoted
    }

    /// The program ends. If it never looked at its last results, they are voted on now.
    pub fn finish(&mut self, on: &mut On) -> Result<()> {
        if self.state.unvoted { self.settle(on) } else { Ok(()) }
    }

    /// The next launch runs more blocks of the latest.
    pub fn continue_launch(&mut self) {
        self.state.launches -= 1;
        self.continues = true;
    }

    /// The call's kernel is a pass's version of `original`, whose code is the one that a plan knows.
    /// It runs the program's blocks from `first_block` on.
    pub fn introduce(&mut self, call: &Call, original: &Prepared, first_block: u64) {
        self.first_block = first_block;
        self.kernels.entry(call.kernel).or_insert_with(|| {
            let mut own = Kernel::new(call.prepared, &self.policy);
            own.changed = Kernel::new(original, &self.policy).changed;
            own
        });
    }

    pub fn launch(&mut self, on: &mut On, call: &Call) -> Result<Verdict> {
        self.self_test_if_due(on)?;
        let number = self.state.launches;
        self.state.launches += 1;
        let first_block = std::mem::take(&mut self.first_block);
        let mut work = match self.plan(on.device, call, number)? {
            Planned::Replicas(work) => work,
            Planned::Checked(own) => {
                return self.run_checked(on, call, &own, number).map(|()| Verdict::Protected);
            }
            Planned::Plain(verdict) => return self.leave(on).map(|()| verdict),
        };
        if first_block > 0 && self.policy.audit_log.is_some() {
            // A scheme may divide blocks.
            Arc::make_mut(&mut work).first_block =
                first_block.saturating_mul(work.blocks) / call.shape.grid.count();
        }
        let shares_inputs = work.outputs.is_some();
        if work.copies != self.state.copies
            || shares_inputs
            || self.state.epoch.len() >= EPOCH_CALLS
        {
            self.settle(on)?;
        }
        let Policy { eager, guard, deadline, .. } = self.policy;
        let timed = eager || guard || deadline.is_some();
        let at_once = timed
            || work.traced
            || shares_inputs
            || work.prints
            || work.leeway.is_some()
            || self.state.memory.has_shared();
        self.make_ready(on, &work, number, timed)?;
        if !at_once {
            return self.begin(on, work, number).map(|()| Verdict::Protected);
        }

        let started = Instant::now();
        let late = deadline.map(|limit| {
            format!("launch {number} of `{}` missed its deadline of {limit:?}", work.name)
        });
        late.as_ref().inspect(|late| (self.timer)(Some((*late).clone())));
        let outcome = self.begin(on, work, number).and_then(|()| self.settle(on));
        late.as_ref().inspect(|_| (self.timer)(None));
        let took = started.elapsed();
        if timed {
            self.summary.worst_launch_ns =
                self.summary.worst_launch_ns.max(Some(took.as_nanos() as u64));
        }
        outcome?;
        match late.filter(|_| Some(took) > deadline) {
            Some(late) => Err(Error::Detected(format!("{late}: it took {took:?}"))),
            None => Ok(Verdict::Protected),
        }
    }

    /// Brings the mirrors up to date, and launches the replicas.
    pub(crate) fn begin(&mut self, on: &mut On, work: Arc<Work>, number: u64) -> Result<()> {
        if self.state.stale || work.outputs.is_some() {
            memory::spread(on, &self.scope(Some(&work)), 0, 1..self.mirrors)?;
        }
        (self.state.stale, self.state.copies) = (work.outputs.is_some(), work.copies);
        self.state.unvoted = true;
        self.state.epoch.push(Event::Launch(number, work.clone()));
        self.run(on, &work, number, false)
    }

    /// The memory that the replicas of this launch have copies of.
    pub(crate) fn scope(&self, work: Option<&Work>) -> Vec<Range<u64>> {
        work.and_then(|work| work.outputs.clone()).unwrap_or_else(|| self.state.memory.all())
    }
}

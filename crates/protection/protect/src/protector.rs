//! The [`Protector`]: takes a program's device calls, and owns all that protecting them needs.

use crate::builds::Builds;
use crate::context::{Context, Host, Program, Report};
use crate::dispatcher::Dispatcher;
use crate::memory::Mirrors;
use crate::method::MethodState;
use crate::{Error, KernelProtection, Kernels, Launcher, OpenCpu, Policy};
use crate::{Result, Summary, Suspect};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::Device;
use warpguard_passes::Prepared;
use warpguard_passes::sandbox::DEFAULT_STACK_LIMIT;
use warpguard_recording::Op;
use warpguard_runtime::{Graph, Launch, PtxLaunch};

/// One step of a program, as a [`Protector`] is told of it.
pub enum Event<'a> {
    /// The host is about to do this to the program's memory.
    WillChange(&'a Op<&'a [u8]>),
    /// The host has done it. Operations that don't concern memory are ignored.
    Changed(&'a Op<&'a [u8]>),
    /// The host is about to read memory. With `data`, the protector also does the read.
    Read {
        address: u64,
        len: u64,
        data: Option<&'a mut [u8]>,
    },
    Launch(Launch<'a>),
    Slice(Slice<'a>),
    Graph(&'a Arc<Graph>),
    /// A launch that an earlier run has done. The summary notes how this run would have protected it.
    Skipped(Launch<'a>),
    /// Does the work that comes before an unprotected kernel, so that a profile can time it.
    Suspend,
    /// Does the work that comes before the first protected kernel after an unprotected one.
    Resume,
    /// The same, for a black box.
    ResumeBlackBoxes,
    /// Tests the device, and fails as [`Error::Detected`] if it is broken. The policy must have
    /// replicas, and the arena's first granule must be mapped.
    SelfTest,
    /// The program or its context ends. If it never read its last results, they are checked now.
    End,
}

/// Some blocks of a launch, which a checkpointed run starts by themselves.
pub struct Slice<'a> {
    /// Its code is the sliced build, which has a kernel ID of its own.
    pub launch: PtxLaunch<'a>,
    /// The program's kernel, whose code is the one that a plan knows.
    pub original: &'a Prepared,
    /// The block of the program's grid at which it starts.
    pub first_block: u64,
}

/// What the caller has left to do about an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Handled {
    /// Nothing. The kernels of a protected launch may still be running.
    Fully,
    /// It is to run the launch or the graph, which the policy leaves out or which is no kernel's.
    LeftOut,
    /// It is to feed the graph's steps one by one.
    StepByStep,
    /// It is to run the launch or refuse it, since that can't be protected for this reason.
    Uncovered(String),
}

/// What a protector knows about the mirrors' contents. A campaign keeps it with its copy of them.
#[derive(Clone)]
pub struct Snapshot {
    program: Program,
    first_launches: HashMap<u32, u64>,
    methods: Vec<MethodState>,
    suspects: Vec<Suspect>,
}

pub struct Protector {
    policy: Policy,
    program: Program,
    mirrors: Mirrors,
    builds: Builds,
    host: Host,
    pub(crate) report: Report,
    dispatcher: Dispatcher,
}

fn empty_summary(policy: &Policy) -> Summary {
    Summary { audit: policy.audit.then(Default::default), ..Summary::default() }
}

fn empty_program() -> Program {
    Program { stack_limit: DEFAULT_STACK_LIMIT, ..Program::default() }
}

impl Protector {
    /// For a program whose memory is still empty.
    pub fn new(policy: Policy, open_cpu: OpenCpu) -> Result<Protector> {
        policy.validate().map_err(Error::Refused)?;
        Ok(Protector {
            program: empty_program(),
            mirrors: Mirrors::new(1..policy.mirrors()),
            builds: Builds::default(),
            host: Host { open_cpu, timer: Box::new(|_| {}), expects_outside_writes: false },
            report: Report { summary: empty_summary(&policy), ..Report::default() },
            dispatcher: Dispatcher::new(&policy),
            policy,
        })
    }

    /// The number of replicas of the latest launch that was protected.
    pub fn latest_replicas(&self) -> u32 {
        let row = self.report.summary.kernels.get(self.report.latest_row);
        row.and_then(|row| row.protect).map_or(1, |protect| protect.copies())
    }

    pub fn feed(
        &mut self,
        device: &dyn Device,
        launcher: &mut dyn Launcher,
        event: Event,
    ) -> Result<Handled> {
        let Protector { policy, program, mirrors, builds, host, report, dispatcher } = self;
        dispatcher.feed(
            &mut Context { device, launcher, policy, program, mirrors, builds, host, report },
            event,
        )
    }

    /// Takes note of the variables of a module that runs as it is.
    pub fn note_variables(&mut self, variables: &std::sync::Arc<warpguard_runtime::Variables>) {
        self.dispatcher.note_variables(variables);
    }

    /// Starts anew on memory that is all zeros, and keeps what it has built and mapped. The other
    /// choice of kernels must need no more mirrors than the first.
    pub fn start_over(&mut self, kernels: Kernels) {
        let mut rows = std::mem::take(&mut self.report.summary.kernels);
        if kernels != self.policy.kernels {
            self.policy.kernels = kernels;
            self.dispatcher.forget_kernels();
            self.set_ranges(&[]);
            rows.clear();
        }
        self.report.summary = empty_summary(&self.policy);
        self.report.summary.kernels = rows.iter().map(KernelProtection::uncounted).collect();
        self.restore(&Snapshot {
            program: empty_program(),
            first_launches: HashMap::new(),
            methods: Dispatcher::new(&self.policy).save(),
            suspects: Vec::new(),
        });
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            program: self.program.clone(),
            first_launches: self.dispatcher.first_launches.clone(),
            methods: self.dispatcher.save(),
            suspects: self.report.summary.suspects.clone(),
        }
    }

    /// The mirrors must hold what they held when the snapshot was taken. No black boxes may have been
    /// [active](Self::has_active_black_boxes) then.
    pub fn restore(&mut self, snapshot: &Snapshot) {
        self.program.clone_from(&snapshot.program);
        self.dispatcher.first_launches.clone_from(&snapshot.first_launches);
        self.dispatcher.restore(&snapshot.methods);
        self.report.summary.suspects.clone_from(&snapshot.suspects);
        self.report.output.clear();
    }

    /// A launch that hangs never returns, so only another thread can hold it to a deadline. `timer`
    /// gets the message for a late launch when its time starts, and `None` when it has ended.
    pub fn set_timer(&mut self, timer: impl FnMut(Option<String>) + Send + 'static) {
        self.host.timer = Box::new(timer);
    }

    /// Says that the host or another device may write device memory directly. Such a write reaches only
    /// the first replica, and looks like a fault in it. So the run ends where that replica would be corrected.
    pub fn expect_outside_writes(&mut self) {
        self.host.expects_outside_writes = true;
    }

    /// Says that the first replica works on a copy of the host's buffers, whose pages hold nothing
    /// else. Neighbouring buffers can then be compared as one range.
    pub(crate) fn take_whole_host_pages(&mut self) {
        self.program.memory.whole_pages = true;
    }

    /// Says in which NVTX ranges the next launches lie, from the outermost to the innermost.
    pub fn set_ranges(&mut self, ranges: &[String]) {
        self.dispatcher.layer = self.policy.layer_of(ranges);
    }

    /// Maps all the mirrors that black boxes need.
    pub fn expect_black_boxes(&mut self, device: &dyn Device) -> Result<()> {
        self.mirrors.use_all(device)
    }

    /// Whether the mirrors are in use for black boxes.
    pub fn has_active_black_boxes(&self) -> bool {
        self.dispatcher.has_active_black_boxes()
    }

    /// The bytes of the allocation that holds an address.
    pub fn allocation_size(&self, address: u64) -> Option<u64> {
        self.program.memory.buffer(address).map(|buffer| buffer.end - buffer.start)
    }

    /// Says whether the launches that follow are the steps of a graph.
    pub fn set_in_graph(&mut self, is_in_graph: bool) {
        self.dispatcher.is_in_graph = is_in_graph;
    }

    /// Says that the next launch runs more blocks of the latest.
    pub fn continue_launch(&mut self) {
        self.program.launches -= 1;
        self.report.continues_launch = true;
    }

    /// Maps the mirrors of these addresses now.
    pub fn reserve(&mut self, device: &dyn Device, extent: &Range<u64>) -> Result<()> {
        self.mirrors.map(device, extent)
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The copies of the program's memory, counting the program's own.
    pub fn mirrors(&self) -> u32 {
        self.mirrors.count()
    }

    /// How many launches it has been told of.
    pub fn launches(&self) -> u64 {
        self.program.launches
    }

    pub fn summary(&self) -> &Summary {
        &self.report.summary
    }

    /// Whether nothing has been checked since the latest protected launch.
    pub fn has_unchecked_launch(&self) -> bool {
        self.dispatcher.has_unchecked_launch()
    }

    /// The text of each `printf` that has been checked since the last call.
    pub fn take_output(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.report.output)
    }
}

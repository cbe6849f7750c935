//! Takes a program's device calls, and hands each launch to the method that the policy chooses.
//!
//! A [`Method`] carries out one kind of protection, such as replication. Only one is active at a
//! time: before a launch, all others are *suspended*, which makes them check what their own
//! launches have written.

use crate::builds::Builds;
use crate::context::{Context, Host, Program, Report};
use crate::kernel::{Kernel, differs_from_plan};
use crate::memory::Mirrors;
use crate::method::{Method, MethodState, Request};
use crate::{Choice, Error, KernelProtection, Kernels, Launcher, OpenCpu, Policy, Redundancy};
use crate::{Result, Summary, Suspect};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Instant;
use warpguard_device::Device;
use warpguard_passes::Prepared;
use warpguard_passes::sandbox::DEFAULT_STACK_LIMIT;
use warpguard_recording::Op;
use warpguard_runtime::{Code, Launch, PtxLaunch};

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
    /// A launch that an earlier run has done. The summary notes how this run would have protected it.
    Skipped(Launch<'a>),
    /// Does the work that comes before an unprotected kernel, so that a profile can time it.
    Suspend,
    /// Does the work that comes before the first protected kernel after an unprotected one.
    Resume,
    /// Tests the device, and fails as [`Error::Detected`] if it is broken. The policy must have
    /// replicas, and the arena's first granule must be mapped.
    SelfTest,
    /// The program ends. If it never read its last results, they are checked now.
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
    /// It is to run the launch, which has no PTX or which the policy leaves out.
    LeftOut,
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

/// The methods, and all that decides which of them gets a launch.
struct Dispatcher {
    methods: Vec<(&'static str, Box<dyn Method>)>,
    kernels: BTreeMap<u32, Kernel>,
    /// The number of each kernel's first launch. A sample always has it, so that an obstacle shows at once.
    first_launches: HashMap<u32, u64>,
    latest_self_test: Option<Instant>,
}

fn start_methods(policy: &Policy) -> Vec<(&'static str, Box<dyn Method>)> {
    let mut methods: Vec<(&str, _)> = Vec::new();
    for kind in Redundancy::ALL.iter().map(|protect| protect.kind()) {
        if !methods.iter().any(|(name, _)| *name == kind.method) {
            methods.push((kind.method, (kind.start)(policy)));
        }
    }
    methods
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
            dispatcher: Dispatcher {
                methods: start_methods(&policy),
                kernels: BTreeMap::new(),
                first_launches: HashMap::new(),
                latest_self_test: None,
            },
            policy,
        })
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

    /// Starts anew on memory that is all zeros, and keeps what it has built and mapped. The other
    /// choice of kernels must need no more mirrors than the first.
    pub fn start_over(&mut self, kernels: Kernels) {
        let mut rows = std::mem::take(&mut self.report.summary.kernels);
        if kernels != self.policy.kernels {
            self.policy.kernels = kernels;
            self.dispatcher.kernels.clear();
            self.dispatcher.methods.iter_mut().for_each(|(_, method)| method.forget_plans());
            rows.clear();
        }
        self.report.summary = empty_summary(&self.policy);
        self.report.summary.kernels = rows.iter().map(KernelProtection::uncounted).collect();
        self.restore(&Snapshot {
            program: empty_program(),
            first_launches: HashMap::new(),
            methods: start_methods(&self.policy).iter().map(|(_, method)| method.save()).collect(),
            suspects: Vec::new(),
        });
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            program: self.program.clone(),
            first_launches: self.dispatcher.first_launches.clone(),
            methods: self.dispatcher.methods.iter().map(|(_, method)| method.save()).collect(),
            suspects: self.report.summary.suspects.clone(),
        }
    }

    /// The mirrors must hold what they held when the snapshot was taken.
    pub fn restore(&mut self, snapshot: &Snapshot) {
        self.program.clone_from(&snapshot.program);
        self.dispatcher.first_launches.clone_from(&snapshot.first_launches);
        for ((_, method), state) in self.dispatcher.methods.iter_mut().zip(&snapshot.methods) {
            method.restore(state);
        }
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
        self.dispatcher.methods.iter().any(|(_, method)| method.has_unchecked_launch())
    }

    /// The text of each `printf` that has been checked since the last call.
    pub fn take_output(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.report.output)
    }
}

impl Dispatcher {
    fn each(&mut self, mut call: impl FnMut(&mut dyn Method) -> Result<()>) -> Result<()> {
        self.methods.iter_mut().try_for_each(|(_, method)| call(&mut **method))
    }

    fn feed(&mut self, context: &mut Context, event: Event) -> Result<Handled> {
        match event {
            Event::WillChange(op) => self.each(|method| method.before_change(context, op))?,
            Event::Changed(op) => self.after_change(context, op)?,
            Event::Read { address, len, mut data } => {
                let mut is_read = false;
                for (_, method) in &mut self.methods {
                    is_read |= method.before_read(context, address, len, data.as_deref_mut())?;
                }
                if let Some(data) = data.filter(|_| !is_read) {
                    context.device.read(address, data)?;
                }
            }
            Event::Launch(launch) => match launch.code {
                Code::Ptx(code) => return self.launch(context, launch.with_code(code), 0),
                Code::Native(_) => {
                    context.program.launches += 1;
                    return self.each(|method| method.suspend(context)).map(|()| Handled::LeftOut);
                }
            },
            Event::Slice(Slice { launch, original, first_block }) => {
                self.kernels.entry(launch.code.id).or_insert_with(|| Kernel {
                    changed: differs_from_plan(original, context.policy),
                    ..Kernel::new(launch.code.prepared, context.policy)
                });
                return self.launch(context, launch, first_block);
            }
            Event::Skipped(launch) => self.note_skipped(context, launch),
            Event::Suspend => self.each(|method| method.suspend(context))?,
            Event::Resume => self.each(|method| method.resume(context))?,
            Event::SelfTest => self.each(|method| method.self_test(context))?,
            Event::End => self.each(|method| match method.has_unchecked_launch() {
                true => method.check_all(context),
                false => Ok(()),
            })?,
        }
        Ok(Handled::Fully)
    }

    fn after_change(&mut self, context: &mut Context, op: &Op<&[u8]>) -> Result<()> {
        match op {
            // From here on, the host may read this buffer at any time.
            Op::Expose { .. } => self.each(|method| method.check_all(context))?,
            Op::Free { .. } => {}
            _ if op.written().is_none() => return Ok(()),
            _ => {}
        }
        context.program.memory.follow(op);
        self.each(|method| method.after_change(context, op))
    }

    fn self_test_if_due(&mut self, context: &mut Context) -> Result<()> {
        let Some(interval) = context.policy.self_test else { return Ok(()) };
        if self.latest_self_test.is_none_or(|latest| latest.elapsed() >= interval) {
            self.each(|method| method.self_test(context))?;
            self.latest_self_test = Some(Instant::now());
        }
        Ok(())
    }

    fn launch(
        &mut self,
        context: &mut Context,
        launch: PtxLaunch,
        first_block: u64,
    ) -> Result<Handled> {
        context.program.stack_limit = launch.stack_limit;
        self.self_test_if_due(context)?;
        let (policy, number, id) = (context.policy, context.program.launches, launch.code.id);
        context.program.launches += 1;
        let kernel =
            self.kernels.entry(id).or_insert_with(|| Kernel::new(launch.code.prepared, policy));
        if kernel.changed && policy.strict {
            return Err(Error::Refused(format!(
                "the plan was made for other code of `{}`; run `harden` again",
                kernel.name
            )));
        }
        let is_wanted = policy.wants(number);
        let is_sampled = policy.sample.is_none_or(|sample| {
            is_wanted && *self.first_launches.entry(id).or_insert(number) == number
                || sample.takes(number)
        });
        let left_out = |by: &str| KernelProtection {
            note: Some(format!("{by} leaves it out")),
            ..kernel.row()
        };
        let row = match kernel.choice.clone() {
            _ if !is_wanted => left_out("--launch"),
            Ok(Some(_)) if !is_sampled => left_out("--sample"),
            Ok(None) if matches!(policy.kernels, Kernels::Plan(_)) => left_out("the plan"),
            Ok(None) => left_out("--kernel"),
            Err(obstacle) => KernelProtection { uncovered: Some(obstacle), ..kernel.row() },
            Ok(Some(choice)) => {
                let mut request = Request { launch, kernel, choice, number, first_block };
                let chosen = index_of_method(&self.methods, choice);
                let Some(obstacle) = self.methods[chosen].1.obstacle(context, &mut request) else {
                    let mut others =
                        self.methods.iter_mut().enumerate().filter(|(at, _)| *at != chosen);
                    others.try_for_each(|(_, (_, method))| method.suspend(context))?;
                    return self.methods[chosen]
                        .1
                        .launch(context, request)
                        .map(|()| Handled::Fully);
                };
                KernelProtection { uncovered: Some(obstacle), ..request.kernel.row() }
            }
        };
        let handled = row.uncovered.clone().map_or(Handled::LeftOut, Handled::Uncovered);
        let row = context.report.summary.row(row);
        context.report.count_launch(row);
        self.each(|method| method.suspend(context)).map(|()| handled)
    }

    fn note_skipped(&mut self, context: &mut Context, launch: Launch) {
        let (policy, number) = (context.policy, context.program.launches);
        context.program.launches += 1;
        let Code::Ptx(code) = launch.code else { return };
        let kernel =
            self.kernels.entry(code.id).or_insert_with(|| Kernel::new(code.prepared, policy));
        let mut row = kernel.row();
        match kernel.choice.clone() {
            _ if !policy.wants(number) => {}
            Ok(None) => {}
            Err(obstacle) => row.uncovered = Some(obstacle),
            Ok(Some(choice)) => {
                let request = &mut Request {
                    launch: launch.with_code(code),
                    kernel,
                    choice,
                    number,
                    first_block: 0,
                };
                let chosen = index_of_method(&self.methods, choice);
                row.uncovered = self.methods[chosen].1.obstacle(context, request);
                row.protect = row.uncovered.is_none().then_some(choice.protect);
            }
        }
        let skipped = &mut context.report.summary.skipped;
        if !skipped.contains(&row) {
            skipped.push(row);
        }
    }
}

fn index_of_method(methods: &[(&str, Box<dyn Method>)], choice: Choice) -> usize {
    let wanted = choice.protect.kind().method;
    methods.iter().position(|(name, _)| *name == wanted).expect("every kind's method is started")
}

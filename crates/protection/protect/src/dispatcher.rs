//! Hands each launch to the method that the policy chooses, or to the protection of black boxes.
//!
//! Only one of them is active at a time: before a launch, all others are *suspended*, which makes them
//! check what their own launches have written. That costs a vote on all memory and a copy of it. So a
//! kernel with PTX that comes among black boxes, or in a graph, runs as a black box too if it can.

mod choose;

use crate::black_box::{BlackBoxes, SampledRuns};
use crate::context::Context;
use crate::kernel::{Kernel, differs_from_plan};
use crate::method::{Method, MethodState, Request};
use crate::{Choice, Error, Event, Handled, KernelProtection, Kernels, Policy, Redundancy};
use crate::{Result, Slice};
use choose::{can_be_black_box, choice_in_layer, kernel_of, key_of, left_out_row, obstacle_of};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;
use warpguard_recording::Op;
use warpguard_runtime::{Code, Graph, Launch, Variables};

/// A kernel with PTX is among black boxes for so many launches after one.
const AMONG_BLACK_BOXES: u64 = 1024;
const SHARED_IN_REPLAY: &str =
    "a replay can't protect it, since it may reach managed or mapped host memory";

/// The methods, and all that decides which of them gets a launch.
#[derive(Default)]
pub struct Dispatcher {
    methods: Vec<(&'static str, Box<dyn Method>)>,
    black_boxes: BlackBoxes,
    /// By their keys.
    kernels: HashMap<u32, Kernel>,
    /// The number of each kernel's first launch. A sample always has it, so that an obstacle shows at once.
    pub first_launches: HashMap<u32, u64>,
    latest_self_test: Option<Instant>,
    /// The number of the latest launch that was a black box's or part of a graph.
    latest_black_box: Option<u64>,
    sampled_runs: SampledRuns,
    pub is_in_graph: bool,
    /// The index of the plan's entry for the layer of the next launch, if it has one.
    pub layer: Option<usize>,
}

impl Dispatcher {
    pub fn new(policy: &Policy) -> Dispatcher {
        let mut methods: Vec<(&str, _)> = Vec::new();
        for kind in Redundancy::ALL.iter().map(|protect| protect.kind()) {
            if !methods.iter().any(|(name, _)| *name == kind.method) {
                methods.push((kind.method, (kind.start)(policy)));
            }
        }
        Dispatcher { methods, layer: policy.layer_of(&[]), ..Dispatcher::default() }
    }

    /// The policy now chooses other kernels, and the summary has lost its rows.
    pub fn forget_kernels(&mut self) {
        self.kernels.clear();
        self.black_boxes.forget_rows();
        self.methods.iter_mut().for_each(|(_, method)| method.forget_plans());
    }

    /// The state of each method.
    pub fn save(&self) -> Vec<MethodState> {
        self.methods.iter().map(|(_, method)| method.save()).collect()
    }

    pub fn has_active_black_boxes(&self) -> bool {
        self.black_boxes.is_active()
    }

    pub fn restore(&mut self, states: &[MethodState]) {
        self.black_boxes.abandon();
        self.methods.iter_mut().zip(states).for_each(|((_, method), state)| method.restore(state));
    }

    pub fn note_variables(&mut self, variables: &Arc<Variables>) {
        self.black_boxes.note_variables(variables);
    }

    pub fn has_unchecked_launch(&self) -> bool {
        self.methods.iter().any(|(_, method)| method.has_unchecked_launch())
            || self.black_boxes.has_unchecked_launch()
    }

    fn each(&mut self, mut call: impl FnMut(&mut dyn Method) -> Result<()>) -> Result<()> {
        self.methods.iter_mut().try_for_each(|(_, method)| call(&mut **method))
    }

    fn suspend_all(&mut self, context: &mut Context) -> Result<()> {
        self.black_boxes.suspend(context)?;
        self.each(|method| method.suspend(context))
    }

    pub fn feed(&mut self, context: &mut Context, event: Event) -> Result<Handled> {
        match event {
            Event::WillChange(op) => {
                self.black_boxes.before_change(context, op)?;
                self.each(|method| method.before_change(context, op))?
            }
            Event::Changed(op) => self.after_change(context, op)?,
            Event::Read { address, len, mut data } => {
                // A retry of black boxes must know what was read, even if the caller doesn't ask.
                let is_unasked = data.is_none() && self.black_boxes.is_active();
                let mut unasked = vec![0; if is_unasked { len as usize } else { 0 }];
                let bytes = data.as_deref_mut().unwrap_or(&mut unasked);
                let mut is_read = self.black_boxes.before_read(context, address, bytes)?;
                for (_, method) in &mut self.methods {
                    is_read |= method.before_read(context, address, len, data.as_deref_mut())?;
                }
                if let Some(data) = data.filter(|_| !is_read) {
                    context.device.read(address, data)?;
                }
            }
            Event::Launch(launch) => return self.launch(context, launch, 0),
            Event::Slice(Slice { launch, original, first_block }) => {
                self.kernels.entry(launch.code.id).or_insert_with(|| Kernel {
                    changed: differs_from_plan(original, context.policy),
                    is_slice: true,
                    ..Kernel::new(launch.code.prepared, context.policy)
                });
                return self.launch(context, launch.into(), first_block);
            }
            Event::Graph(graph) => return self.launch_graph(context, graph),
            Event::Skipped(launch) => self.note_skipped(context, launch),
            Event::Suspend => self.suspend_all(context)?,
            Event::Resume
                if self
                    .latest_black_box
                    .is_some_and(|latest| latest + 1 == context.program.launches) =>
            {
                self.black_boxes.activate(context)?
            }
            Event::ResumeBlackBoxes if self.black_boxes.is_active() => {}
            Event::ResumeBlackBoxes => {
                self.suspend_all(context)?;
                self.black_boxes.activate(context)?
            }
            Event::Resume => self.each(|method| method.resume(context))?,
            Event::SelfTest => self.each(|method| method.self_test(context))?,
            Event::End => {
                self.black_boxes.suspend(context)?;
                self.black_boxes.forget_context();
                self.each(|method| match method.has_unchecked_launch() {
                    true => method.check_all(context),
                    false => Ok(()),
                })?
            }
        }
        Ok(Handled::Fully)
    }

    fn after_change(&mut self, context: &mut Context, op: &Op<&[u8]>) -> Result<()> {
        match op {
            // From here on, the host may read this buffer at any time. Data that was uploaded before
            // may point into it, so black boxes start anew.
            Op::Expose { .. } => {
                self.black_boxes.suspend(context)?;
                self.each(|method| method.check_all(context))?
            }
            Op::Free { .. } => {}
            _ if op.written().is_none() => return Ok(()),
            _ => {}
        }
        context.program.memory.follow(op);
        self.black_boxes.after_change(context, op)?;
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

    /// Whether `--sample` has the launch with this number, apart from being a kernel's first.
    fn is_sampled(&mut self, context: &Context, number: u64) -> bool {
        context.policy.sample.is_none_or(|sample| match self.latest_black_box {
            Some(_) => self.sampled_runs.takes(sample, number, &context.program.memory),
            None => sample.takes(number),
        })
    }

    fn launch(
        &mut self,
        context: &mut Context,
        launch: Launch,
        first_block: u64,
    ) -> Result<Handled> {
        let Some((key, usage)) = key_of(&launch) else {
            context.program.launches += 1;
            return self.suspend_all(context).map(|()| Handled::LeftOut);
        };
        context.program.stack_limit = launch.stack_limit;
        self.self_test_if_due(context)?;
        let (policy, number) = (context.policy, context.program.launches);
        context.program.launches += 1;
        if usage.is_some() || self.is_in_graph {
            self.latest_black_box = Some(number);
        }
        let is_wanted = policy.wants(number);
        let is_first = policy.sample.is_some()
            && is_wanted
            && *self.first_launches.entry(key).or_insert(number) == number;
        let is_sampled = self.is_sampled(context, number) || is_first;
        let kernel = kernel_of(&mut self.kernels, key, &launch, policy);
        if kernel.changed && policy.strict {
            return Err(Error::Refused(format!(
                "the plan was made for other code of `{}`; run `harden` again",
                kernel.name
            )));
        }
        let flag = match choice_in_layer(context, kernel, self.layer) {
            _ if !is_wanted => "--launch",
            Ok(Some(_)) if !is_sampled => "--sample",
            Ok(None) if matches!(policy.kernels, Kernels::Plan(_)) => "the plan",
            Ok(None) => "--kernel",
            Err(obstacle) => return self.leave_uncovered(context, key, obstacle),
            Ok(Some(choice)) => {
                return match self.protect(context, key, launch, choice, first_block)? {
                    Handled::Uncovered(obstacle) => self.leave_uncovered(context, key, obstacle),
                    handled => Ok(handled),
                };
            }
        };
        let row = left_out_row(context, kernel, flag);
        context.report.count_launch(row);
        self.suspend_all(context).map(|()| Handled::LeftOut)
    }

    fn leave_uncovered(
        &mut self,
        context: &mut Context,
        key: u32,
        obstacle: String,
    ) -> Result<Handled> {
        let row =
            KernelProtection { uncovered: Some(obstacle.clone()), ..self.kernels[&key].row() };
        let row = context.report.summary.row(row);
        context.report.count_launch(row);
        self.suspend_all(context).map(|()| Handled::Uncovered(obstacle))
    }

    /// Protects the latest launch as `choice` says, unless it meets an obstacle.
    fn protect(
        &mut self,
        context: &mut Context,
        key: u32,
        launch: Launch,
        choice: Choice,
        first_block: u64,
    ) -> Result<Handled> {
        let number = context.program.launches - 1;
        let kernel = kernel_of(&mut self.kernels, key, &launch, context.policy);
        let is_recent = |latest: u64| number <= latest + AMONG_BLACK_BOXES;
        let is_among_black_boxes = self.is_in_graph
            || self.black_boxes.is_active() && self.latest_black_box.is_some_and(is_recent);
        match launch.code {
            Code::Ptx(code)
                if !is_among_black_boxes || !can_be_black_box(context, code, kernel, choice) =>
            {
                let launch = launch.with_code(code);
                let mut request = Request { launch, kernel, choice, number, first_block };
                let chosen = index_of_method(&self.methods, choice);
                if let Some(obstacle) = self.methods[chosen].1.obstacle(context, &mut request) {
                    return Ok(Handled::Uncovered(obstacle));
                }
                self.black_boxes.suspend(context)?;
                let mut others =
                    self.methods.iter_mut().enumerate().filter(|(at, _)| *at != chosen);
                others.try_for_each(|(_, (_, method))| method.suspend(context))?;
                self.methods[chosen].1.launch(context, request).map(|()| Handled::Fully)
            }
            _ => {
                let memory = &context.program.memory;
                if memory.has_shared() && !memory.whole_pages {
                    return Ok(Handled::Uncovered(SHARED_IN_REPLAY.into()));
                } else if let Some(obstacle) =
                    key_of(&launch).and_then(|(_, usage)| obstacle_of(&usage?))
                {
                    return Ok(Handled::Uncovered(obstacle));
                }
                self.methods.iter_mut().try_for_each(|(_, method)| method.suspend(context))?;
                let described = self.black_boxes.describe(context, key, kernel, &launch, number)?;
                self.black_boxes.launch(context, described, kernel, choice)
            }
        }
    }

    /// Protects a graph as a whole or leaves it out as a whole, if all its launches allow that. Each of
    /// them has been fed by itself before.
    fn launch_graph(&mut self, context: &mut Context, graph: &Arc<Graph>) -> Result<Handled> {
        let (policy, first) = (context.policy, context.program.launches);
        let last = first + (graph.launches().count() as u64).saturating_sub(1);
        let choice_of = |kernels: &HashMap<u32, Kernel>, launch: &Launch| {
            let (key, _) = key_of(launch)?;
            Some((key, *kernels.get(&key)?.choice.as_ref().ok()?.as_ref()?))
        };
        let chosen = graph.launches().next().and_then(|launch| choice_of(&self.kernels, &launch));
        let is_plain = policy.wants(first)
            && policy.wants(last)
            && !policy.eager
            && policy.deadline.is_none()
            && policy.layers().is_empty();
        let Some((_, choice)) = chosen.filter(|_| is_plain) else { return Ok(Handled::StepByStep) };
        self.self_test_if_due(context)?;
        self.latest_black_box = Some(last);
        if !self.is_sampled(context, first) {
            let mut rows = Vec::new();
            for launch in graph.launches() {
                let Some((key, _)) = choice_of(&self.kernels, &launch) else {
                    return Ok(Handled::StepByStep);
                };
                rows.push(left_out_row(
                    context,
                    kernel_of(&mut self.kernels, key, &launch, policy),
                    "--sample",
                ));
            }
            context.count_launches(&rows);
            return self.suspend_all(context).map(|()| Handled::LeftOut);
        }
        let kernels = &self.kernels;
        let is_eligible = |context: &Context, launch: &Launch| {
            choice_of(kernels, launch).is_some_and(|(key, choice)| match launch.code {
                Code::Ptx(code) => can_be_black_box(context, code, &kernels[&key], choice),
                Code::Native(_) => true,
            })
        };
        if !self.black_boxes.has_graph(graph)
            && !graph.launches().all(|launch| is_eligible(context, &launch))
        {
            return Ok(Handled::StepByStep);
        }
        self.methods.iter_mut().try_for_each(|(_, method)| method.suspend(context))?;
        let choose = |launch: &Launch| {
            choice_of(kernels, launch).map(|(key, choice)| (key, &kernels[&key], choice))
        };
        let is_launched =
            self.black_boxes.launch_graph(context, graph, choice.protect.copies(), &choose)?;
        Ok(if is_launched { Handled::Fully } else { Handled::StepByStep })
    }

    fn note_skipped(&mut self, context: &mut Context, launch: Launch) {
        let (policy, number) = (context.policy, context.program.launches);
        context.program.launches += 1;
        let Some((key, usage)) = key_of(&launch) else { return };
        let kernel = kernel_of(&mut self.kernels, key, &launch, policy);
        let (mut protect, mut uncovered) = (None, None);
        match (choice_in_layer(context, kernel, self.layer), launch.code) {
            _ if !policy.wants(number) => {}
            (Ok(None), _) => {}
            (Err(obstacle), _) => uncovered = Some(obstacle),
            (Ok(Some(choice)), code) => {
                uncovered = match code {
                    Code::Native(_) => usage.as_ref().and_then(obstacle_of),
                    Code::Ptx(code) => {
                        let launch = launch.with_code(code);
                        let request =
                            &mut Request { launch, kernel, choice, number, first_block: 0 };
                        let chosen = index_of_method(&self.methods, choice);
                        self.methods[chosen].1.obstacle(context, request)
                    }
                };
                protect = uncovered.is_none().then_some(choice.protect);
            }
        }
        let skipped = &mut context.report.summary.skipped;
        let is_same = |row: &KernelProtection| {
            (&row.mangled, row.protect, &row.uncovered) == (&kernel.mangled, protect, &uncovered)
        };
        if !skipped.iter().any(is_same) {
            skipped.push(KernelProtection { protect, uncovered, ..kernel.row() });
        }
    }
}

fn index_of_method(methods: &[(&str, Box<dyn Method>)], choice: Choice) -> usize {
    let wanted = choice.protect.kind().method;
    methods.iter().position(|(name, _)| *name == wanted).expect("every kind's method is started")
}

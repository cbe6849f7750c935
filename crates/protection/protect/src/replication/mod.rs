//! The kinds of protection `dmr` and `tmr`: a kernel runs as two or three replicas.
//!
//! Each replica has a *mirror*, which is a copy of the program's memory. The mirrors are compared in a
//! *vote* when data leaves them. All that has happened since they last agreed as a whole is an
//! *epoch*, which `dmr` runs again after a mismatch. An epoch's length is bounded, so that its log stays
//! small and no error stays in a replica for long.
//!
//! `tmr` outvotes a wrong replica with its third. With retries, `dmr` uses a third mirror to keep
//! the memory from the epoch's start, and logs the epoch's *steps*: its launches, and the host's
//! changes to memory.
//! The mirrors are *stale* when only mirror 0, the program's own memory, is up to date.
//!
//! For each launch, `planning.rs` and `schemes.rs` decide how its replicas are started. (That decision
//! is called a plan here; it is not the user's `plan.toml`.) `runner.rs` starts them, and `agree.rs`
//! and `vote.rs` later vote on them.

mod agree;
mod audit;
mod cpu_replicas;
mod launch;
mod mismatches;
mod placement;
mod planning;
mod printed;
mod runner;
mod schemes;
mod self_test;
mod suspicion;
mod tolerance;
mod vote;

pub use agree::OUTSIDE_WRITE;
pub use suspicion::Suspicion;

use crate::context::Context;
use crate::memory::vectors;
use crate::method::{Kind, Method, MethodState, Request};
use crate::{Policy, Result, Vote};
use agree::{Epoch, Step};
use launch::ReplicatedLaunch;
use planning::Plans;
use runner::Runner;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::ORIGIN;
use warpguard_recording::Op;

/// The third mirror holds the state from which a retry starts.
pub const DMR: Kind =
    Kind { copies: 2, mirrors: |policy| 2 + u32::from(policy.retries > 0), ..TMR };
pub const TMR: Kind = Kind {
    copies: 3,
    mirrors: |_| 3,
    takes_bound: false,
    obstacle: tolerance::order_dependence,
    method: "replication",
    start: |policy| Box::new(Replication::new(policy)),
};

/// The most steps in an epoch, and the most bytes that it may upload.
const EPOCH_STEPS: usize = 1024;
pub const EPOCH_BYTES: u64 = 64 << 20;

struct Replication {
    epoch: Epoch,
    plans: Plans,
    runner: Runner,
}

impl Replication {
    fn new(policy: &Policy) -> Replication {
        let epoch = Epoch { is_stale: !policy.mirrors_everything(), ..Epoch::default() };
        Replication { epoch, plans: Plans::default(), runner: Runner::default() }
    }

    /// Brings the mirrors up to date, and starts the replicas.
    fn start(
        &mut self,
        context: &mut Context,
        launch: Arc<ReplicatedLaunch>,
        number: u64,
    ) -> Result<()> {
        let (epoch, shares_inputs) = (&mut self.epoch, launch.outputs.is_some());
        if epoch.is_stale || shares_inputs {
            context.copy_mirror(
                &launch.scope(&context.program.memory),
                0,
                1..context.mirrors.count(),
            )?;
        }
        (epoch.is_stale, epoch.copies, epoch.is_unvoted) = (shares_inputs, launch.copies, true);
        epoch.steps.push(Step::Launch(number, launch.clone()));
        self.runner.run(context, &launch, number, false)
    }
}

impl Method for Replication {
    fn obstacle(&mut self, context: &mut Context, request: &mut Request) -> Option<String> {
        tolerance::for_launch(context, request).err()
    }

    fn launch(&mut self, context: &mut Context, mut request: Request) -> Result<()> {
        let mut launch = self.plans.plan(context, &mut request, &self.epoch.suspicion)?;
        let Request { number, first_block, .. } = request;
        if first_block > 0 && context.policy.audit_log.is_some() {
            // The log counts the scheme's blocks, which may be parts of the program's.
            Arc::make_mut(&mut launch).first_block =
                first_block.saturating_mul(launch.blocks) / request.launch.shape.grid.count();
        }
        let shares_inputs = launch.outputs.is_some();
        // A vote with a tolerance would also excuse errors from before its launch, so an exact one
        // comes first. `check_all` does nothing in an empty epoch, but a stored value may still have
        // been corrupted. So the buffers that have the tolerance are then voted on.
        if self.epoch.steps.is_empty() {
            for (buffer, _) in launch.tolerance.iter().flat_map(|tolerance| &tolerance.buffers) {
                self.before_read(context, buffer.start, buffer.end - buffer.start, None)?;
            }
        }
        if launch.copies != self.epoch.copies
            || shares_inputs
            || launch.tolerance.is_some()
            || self.epoch.steps.len() >= EPOCH_STEPS
        {
            self.check_all(context)?;
        }
        let Policy { eager, guard, deadline, .. } = *context.policy;
        let is_timed = eager || guard || deadline.is_some();
        // A vote normally waits until the host reads data. These launches can't wait.
        let votes_at_once = is_timed
            // With `--sample` under `half`, a mismatch is traced to the SMs of this very launch.
            || launch.traces_mismatch_to_sms
            // Only the outputs have copies, and the next launch may have other outputs.
            || shares_inputs
            // What it prints must be agreed on before it is shown.
            || launch.prints
            // The replicas must be equal again before a launch that is compared exactly.
            || launch.tolerance.is_some()
            // The host can read such memory at any time.
            || context.program.memory.has_shared();
        self.runner.make_ready(context, &launch, number, is_timed)?;
        match votes_at_once {
            true => context.within_deadline(number, &launch.name.clone(), is_timed, |context| {
                self.start(context, launch, number).and_then(|()| self.check_all(context))
            }),
            false => self.start(context, launch, number),
        }
    }

    fn before_change(&mut self, context: &mut Context, op: &Op<&[u8]>) -> Result<()> {
        let is_full = matches!(op, Op::Write { data, .. } if self.epoch.uploaded + data.len() as u64 > EPOCH_BYTES);
        if is_full || self.epoch.steps.len() >= EPOCH_STEPS {
            self.check_all(context)
        } else {
            Ok(())
        }
    }

    /// Repeats the change in the other mirrors.
    fn after_change(&mut self, context: &mut Context, op: &Op<&[u8]>) -> Result<()> {
        let (epoch, all_mirrors) = (&mut self.epoch, context.mirrors.count());
        if !epoch.is_stale || context.policy.mirrors_everything() {
            context.map_mirrors()?;
        }
        if epoch.is_stale {
            return Ok(());
        }
        let memory = &context.program.memory;
        // A newly exposed buffer starts as zeros, so the other mirrors' copies are cleared.
        if let Op::Expose { address } = *op {
            let Range { start, end } = memory.shared_buffer(address);
            let clear = Op::Fill { address: start, len: end - start, pattern: 0 };
            return Ok(context.repeat_in_mirrors(&clear, 1..all_mirrors)?);
        }
        let Some((_, len)) = op.written().filter(|(address, _)| memory.holds(*address)) else {
            return Ok(());
        };
        // During an epoch, the mirror from which a retry starts stays as it is.
        let is_open = !epoch.steps.is_empty();
        let mirrors = 1..if is_open { epoch.copies } else { all_mirrors };
        context.repeat_change(op, mirrors)?;
        if is_open && epoch.copies < all_mirrors {
            let owned = op.owned();
            epoch.uploaded += if matches!(op, Op::Write { .. }) { len } else { 0 };
            epoch.steps.push(Step::Change(owned));
        }
        Ok(())
    }

    /// A vote on the host reads the data anyway, and so fills `data`.
    fn before_read(
        &mut self,
        context: &mut Context,
        address: u64,
        len: u64,
        mut data: Option<&mut [u8]>,
    ) -> Result<bool> {
        // Memory below `ORIGIN` is host-visible. It was voted on after its launch, and the host may
        // have changed it since.
        if self.epoch.is_stale || self.epoch.copies == 0 || len == 0 || address < ORIGIN {
            return Ok(false);
        }
        let mut filled = 0;
        let mut receive = |start: u64, bytes: &[u8]| {
            let (from, to) = (start.max(address), (start + bytes.len() as u64).min(address + len));
            if let Some(data) = data.as_deref_mut().filter(|_| from < to) {
                let part = &bytes[(from - start) as usize..(to - start) as usize];
                data[(from - address) as usize..][..part.len()].copy_from_slice(part);
                filled = to - address;
            }
        };
        self.epoch.agree(context, &mut self.runner, &[vectors(address, len)], &mut receive)?;
        Ok(context.policy.vote == Vote::Host && filled == len)
    }

    fn has_unchecked_launch(&self) -> bool {
        self.epoch.is_unvoted
    }

    fn check_all(&mut self, context: &mut Context) -> Result<()> {
        self.epoch.end(context, &mut self.runner)
    }

    fn suspend(&mut self, context: &mut Context) -> Result<()> {
        self.check_all(context).map(|()| self.epoch.is_stale = true)
    }

    fn resume(&mut self, context: &mut Context) -> Result<()> {
        context.map_mirrors()?;
        context.copy_mirror(&context.program.memory.all(), 0, 1..context.mirrors.count())?;
        self.epoch.is_stale = false;
        Ok(())
    }

    fn self_test(&mut self, context: &mut Context) -> Result<()> {
        self_test::run(
            context,
            &mut self.plans.replicas,
            &mut self.runner,
            &self.epoch.suspicion.avoided(),
        )
    }

    fn forget_plans(&mut self) {
        self.plans.forget();
    }

    fn save(&self) -> MethodState {
        Arc::new(self.epoch.clone())
    }

    fn restore(&mut self, state: &MethodState) {
        self.epoch.clone_from(state.downcast_ref().expect("it comes from `save`"));
    }
}

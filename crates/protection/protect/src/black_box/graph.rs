//! Protects a graph as a whole. The replicas of all its launches are captured in one graph of the
//! device, with a branch for each mirror.

use super::BlackBoxes;
use super::epoch::Step;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::{Choice, Error, Result};
use std::sync::Arc;
use warpguard_device::native::GraphId;
use warpguard_recording::Op;
use warpguard_runtime::{Graph, GraphStep, Launch};

/// Gives the key, the kernel and the choice for a launch, if it may be protected as a black box.
pub type Chooser<'a> = &'a dyn Fn(&Launch) -> Option<(u32, &'a Kernel, Choice)>;

pub struct ProtectedGraph {
    id: GraphId,
    steps: Arc<[Step]>,
    /// The summary's row of each launch.
    rows: Vec<usize>,
    copies: u32,
    /// The [version](BlackBoxes::version) for which it was made.
    version: u64,
}

impl BlackBoxes {
    /// Whether it has launched this graph as a whole before.
    pub fn has_graph(&self, graph: &Arc<Graph>) -> bool {
        self.graphs.get(graph).is_some()
    }

    /// Launches a graph's replicas, and counts them. Returns `false` if some launch has to be handled
    /// by itself, because it is repeated or hasn't been checked. All other methods have been suspended.
    pub fn launch_graph(
        &mut self,
        context: &mut Context,
        graph: &Arc<Graph>,
        copies: u32,
        choose: Chooser,
    ) -> Result<bool> {
        let first = context.program.launches;
        if self.is_planting(context, first + graph.steps.len() as u64) {
            return Ok(false);
        } else if self.epoch.is_repeated() {
            self.end_epoch(context)?;
        }
        self.begin_step(context, copies)?;
        let is_current =
            |known: &&Arc<ProtectedGraph>| (known.version, known.copies) == (self.version, copies);
        let protected = match self.graphs.get(graph).filter(is_current) {
            Some(known) => known.clone(),
            None => {
                let Some(new) = self.capture(context, graph, copies, choose)? else {
                    return Ok(false);
                };
                let obsolete = self.graphs.insert(graph, new.clone());
                obsolete.iter().for_each(|old| context.device.native().free_graph(old.id));
                new
            }
        };
        self.save_start(context)?;
        context.device.native().launch_graph(protected.id)?;
        self.epoch.push(Step::Graph(protected.steps.clone()));
        context.count_launches(&protected.rows);
        context.report.summary.protected_graphs += 1;
        Ok(true)
    }

    fn capture(
        &mut self,
        context: &mut Context,
        graph: &Graph,
        copies: u32,
        choose: Chooser,
    ) -> Result<Option<Arc<ProtectedGraph>>> {
        let (mut steps, mut rows) = (Vec::new(), Vec::new());
        for step in &graph.steps {
            let launch = match step {
                GraphStep::Launch(stored) => stored.launch(),
                GraphStep::Change(Op::Copy { from, .. }) if self.tables.holds(*from) => {
                    return Ok(None);
                }
                GraphStep::Change(op) => {
                    steps.push(Step::Change(op.owned()));
                    continue;
                }
            };
            let chosen = choose(&launch).filter(|(.., choice)| choice.protect.copies() == copies);
            let Some((key, kernel, choice)) = chosen else { return Ok(None) };
            let number = context.program.launches + rows.len() as u64;
            let mut launch = self.describe(context, key, kernel, &launch, number)?;
            let Some(needs_all_sms) = self.known_need_for_sms(&launch, choice) else {
                return Ok(None);
            };
            if launch.why_repeated(&self.tables).is_some() || self.needs_check(&launch, false) {
                return Ok(None);
            }
            launch.needs_all_sms = needs_all_sms;
            rows.push(self.row(context, key, kernel, choice, (None, needs_all_sms)));
            steps.push(Step::Launch(Arc::new(launch)));
        }
        let (device, mut failure) = (context.device.native(), None);
        let id = device.capture(&mut || {
            failure = steps.iter().try_for_each(|step| self.epoch.run(context, step, 0)).err();
            Ok(())
        });
        failure.map_or(Ok(()), Err::<(), Error>)?;
        Ok(Some(Arc::new(ProtectedGraph {
            id: id?,
            steps: steps.into(),
            rows,
            copies,
            version: self.version,
        })))
    }
}

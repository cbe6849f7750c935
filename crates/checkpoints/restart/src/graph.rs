//! Logs the launch of a whole graph. The log gets the records of its steps, so it is the same whether
//! the graph runs as a whole or, as in a restart, step by step.

use crate::fingerprint::Fingerprint;
use crate::log::Record;
use crate::{Checkpointer, Result, failed};
use std::sync::Arc;
use warpguard_protocol::Word;
use warpguard_runtime::{Code, Graph, GraphStep, Launched, State, Supervisor};

impl Checkpointer {
    /// As [`Supervisor::launch_graph`].
    pub(crate) fn launch_whole_graph(
        &mut self,
        state: State,
        graph: &Arc<Graph>,
    ) -> Result<Option<Launched>> {
        if self.replay.is_some() {
            return Ok(None);
        }
        let calls = graph.steps.iter().map(|step| self.fingerprint_of_step(step));
        let Some(calls) = calls.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let launched = match self.protection {
            Some(_) => self.with_protection(|protection| protection.launch_graph(state, graph))?,
            None => Some(Launched::LeftToRuntime),
        };
        if launched.is_none() {
            return Ok(None);
        }
        self.board.add(Word::Calls, calls.len() as u64);
        for (step, call) in graph.steps.iter().zip(calls) {
            self.log.append(Record::Call(call)).map_err(failed)?;
            if let GraphStep::Launch(_) = step {
                self.end_launch()?;
            }
        }
        Ok(launched)
    }

    /// `None` if the step must run by itself, because it may have to be sliced or has more to log.
    fn fingerprint_of_step(&mut self, step: &GraphStep) -> Option<Fingerprint> {
        let launch = match step {
            GraphStep::Change(op) => return Some(self.fingerprints.of_operation(op, &[])?.0),
            GraphStep::Launch(stored) => stored.launch(),
        };
        match launch.code {
            // With PTX, some of a black box's parameters count, and only the runtime knows which.
            Code::Native(native) => {
                let usage = native.black_box.filter(|usage| usage.kernel.image.ptx().is_err())?;
                Some(self.fingerprints.of_opaque(&launch.with_code(native), usage.cluster, &[]))
            }
            Code::Ptx(code) => {
                let kernel = self
                    .slicer
                    .known_to_be_short(code.id, &launch.shape)
                    .filter(|_| !self.prints)?;
                let params = kernel.significant(launch.params);
                let call = self.fingerprints.of_launch(code.id, &launch.shape, &params, &[]);
                (call.exact == call.movable).then_some(call)
            }
        }
    }
}

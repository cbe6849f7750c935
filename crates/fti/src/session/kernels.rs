//! `FTI_Protect_Kernel`: checkpoints between the slices of a launch, and the way back there.

use super::{Restart, Session};
use crate::slices::{Slice, Step};

impl Session {
    /// Gives whether the kernel is to run. A restart passes over all up to the one that it was saved in. There it
    /// loads every variable, which undoes what the host code on the way has done to them.
    pub fn begin_kernel(&mut self, id: i32) -> bool {
        let resumed = match self.restart {
            Restart::InKernel { progress, .. } if progress.kernel != i64::from(id) => return false,
            Restart::InKernel { progress, .. } => Some(progress),
            _ => None,
        };
        if let Some(own) = resumed {
            self.load(true).unwrap_or_else(|error| {
                self.abort(format!("kernel {id} can't be resumed: {error}"))
            });
            self.tell(format!("kernel {id} goes on from block {} of {}", own.done, own.blocks));
            self.restart = Restart::None;
        }
        self.slices.begin(id.into(), id.into(), resumed);
        true
    }

    /// `None` once the kernel has ended on every rank. One that ends early joins the others' checkpoints.
    pub fn next_slice(&mut self, step: Step) -> Option<Slice> {
        let mut meets = self.slices.arrive(step).unwrap_or_else(|error| self.abort(error));
        while meets {
            let progress = self.slices.progress();
            let may_save = matches!(self.restart, Restart::None)
                && self.incremental.is_none()
                && !self.slices.failed;
            let id = u64::from(progress.kernel as u32);
            let mut all = [
                (!self.slices.is_over()).into(),
                self.schedule.due(),
                (!may_save).into(),
                self.slices.failed.into(),
                id,
                (1 << 32) - id,
            ];
            self.store.team().largest(&mut all);
            let [unfinished, due, barred, failed, highest, lowest] = all;
            if highest + lowest != 1 << 32 {
                self.abort("the ranks are in different protected kernels; all must launch the same IDs in one order");
            }
            if barred == 0 {
                let state = serde_json::to_value(progress).expect("it has only plain fields");
                self.checkpoint_if(due, state)
                    .inspect_err(|error| {
                        self.warn(format!(
                            "error: a checkpoint failed, and the earlier ones are kept: {error}"
                        ))
                    })
                    .ok();
            } else if failed > 0 && due > 0 {
                self.warn(format!(
                    "no checkpoint is taken in kernel {}, since CUDA has reported an error",
                    progress.kernel
                ));
                self.schedule.taken(due);
            }
            if unfinished == 0 {
                return None;
            }
            meets = self.slices.is_over();
        }
        Some(self.slices.next(step))
    }
}

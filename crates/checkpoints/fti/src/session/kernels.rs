//! `FTI_Protect_Kernel`: takes checkpoints between the slices of a launch, and resumes a launch
//! from one.

use super::{Session, State};
use crate::arguments::Arguments;
use crate::call_path::CallPath;
use crate::launch::Slicer;
use crate::reach::{Fingerprint, Reach};
use crate::rotation::Rotation;
use crate::slices::{Progress, Slice, Slices, Step};
use crate::writes::Writes;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::CStr;
use warpguard_store::{Error, Result};

/// The launch in which a checkpoint was taken. The field names are the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedLaunch {
    line: i32,
    /// A hash of the call path, if the program has come to this ID by more than one.
    call_path: Option<u64>,
    fingerprint: Fingerprint,
    /// By each kernel's ID.
    rotations: BTreeMap<i64, Rotation>,
}

impl SavedLaunch {
    /// Whether a launch that has the saved ID is the saved one. In another build, lines and
    /// addresses have moved, so the first such launch counts.
    fn is_at(&self, file: &'static CStr, line: i32, path: &CallPath) -> bool {
        !self.fingerprint.is_of_build(file)
            || self.line == line && self.call_path.is_none_or(|hash| hash == path.stable_hash())
    }
}

/// The call paths by which the program has come to one ID.
struct Callers {
    latest: CallPath,
    are_several: bool,
}

/// What a session knows about its protected launches.
#[derive(Default)]
pub struct Kernels {
    slices: Slices,
    writes: Writes,
    /// The launch that a restart has yet to come to. Version 1 has only the progress.
    pub awaited: Option<(Progress, Option<SavedLaunch>)>,
    /// Whether the restart has skipped any launch.
    pub has_skipped: bool,
    /// The awaited launch, from the time that its variables are loaded until its arguments are
    /// checked.
    resumed: Option<(Progress, Option<SavedLaunch>)>,
    /// The hash of the host's protected variables when the latest launch ended.
    counters: u64,
    /// The ID and line of each launch since the host last changed those.
    launched: HashSet<(i64, i32)>,
    /// This and `rotations` are indexed by kernel ID.
    callers: HashMap<i64, Callers>,
    rotations: BTreeMap<i64, Rotation>,
}

impl Session {
    /// Returns whether the kernel is to run. A restart skips all launches before the one that it
    /// was saved in. There it loads every variable, which undoes what the host code has done to
    /// them on the way.
    pub fn begin_kernel(&mut self, id: i32, file: &'static CStr, line: i32) -> bool {
        let path = CallPath::here();
        self.kernels.resumed = self.kernels.awaited.take_if(|(progress, launch)| {
            progress.kernel == i64::from(id)
                && launch.as_ref().is_none_or(|launch| launch.is_at(file, line, &path))
        });
        let earlier = self.kernels.callers.remove(&id.into());
        let are_several =
            earlier.is_some_and(|callers| callers.are_several || callers.latest != path);
        self.kernels.callers.insert(id.into(), Callers { latest: path, are_several });
        if self.kernels.awaited.is_some() {
            self.kernels.has_skipped = true;
            return false;
        }
        let resumed = self.kernels.resumed.as_ref().map(|(progress, _)| *progress);
        if resumed.is_some() {
            self.load_all().unwrap_or_else(|error| {
                self.abort(format!("kernel {id} can't be resumed: {error}"))
            });
            self.restart = None;
        }
        self.require_no_failed_load();
        self.kernels.slices.begin(id.into(), id.into(), resumed);
        true
    }

    /// Why the results are wrong, if the program ends now.
    pub fn missed_kernel(&self) -> Option<String> {
        let (progress, _) = self.kernels.awaited.as_ref()?;
        let has_loaded =
            self.restart.as_ref().zip(self.stored.as_ref()).is_some_and(|(restart, stored)| {
                restart.unloaded.len() < stored.image.variables().len()
            });
        (self.kernels.has_skipped || has_loaded).then(|| {
            format!(
                "the restart never came to kernel {}, so the results are wrong",
                progress.kernel
            )
        })
    }

    fn reach(&self, arguments: &Arguments) -> Result<Reach> {
        Reach::of(arguments, self.variables.regions())?.read()
    }

    /// Whether this launch is checked for being resumable. Without intervals no checkpoint is taken
    /// in a kernel, so what it writes needs no protection.
    fn checks_launch(&self) -> bool {
        self.schedule.has_intervals() && !self.kernels.slices.failed
    }

    /// Fails if a launch is repeated with no change to a protected variable. A restart resumes the
    /// first launch with the saved ID and line, so only such a variable can bring it to the right
    /// round of a loop.
    fn require_new_round(&mut self, arguments: &Arguments) -> Result<()> {
        if self.variables.hash_of_counters()? != self.kernels.counters {
            self.kernels.launched.clear();
        }
        if self.kernels.launched.contains(&(self.kernels.slices.progress().kernel, arguments.line))
        {
            return Err(Error(format!(
                "{arguments} is launched again, and the host has changed no protected variable, so a restart couldn't tell the launches apart; protect the counter of each loop around it, in host memory"
            )));
        }
        Ok(())
    }

    fn require_same_rotation(&mut self, arguments: &Arguments, pointers: u64) -> Result<()> {
        let kernel = self.kernels.slices.progress().kernel;
        let Some(rotation) = self.kernels.rotations.get_mut(&kernel) else {
            self.kernels.rotations.insert(kernel, Rotation::new(pointers));
            return Ok(());
        };
        if rotation.advance(pointers) {
            return Ok(());
        }
        Err(Error(format!(
            "{arguments} had swapped its buffers at every launch, and the restart has them in another order; choose them by a protected variable, or protect them again after each swap"
        )))
    }

    /// Fails unless this launch is the saved one, with the same arguments and input.
    fn require_same_launch(&self, arguments: &Arguments, saved: &SavedLaunch) -> Result<()> {
        let has_moved =
            saved.call_path.is_some() && !saved.fingerprint.is_of_build(arguments.kernel);
        let difference = if has_moved {
            Some("the program is another build, and launches this ID from several places".into())
        } else {
            self.reach(arguments)?.difference_from(&saved.fingerprint)
        };
        difference.map_or(Ok(()), |difference| {
            Err(Error(format!(
                "{arguments} can't be resumed, since it is not launched as it was saved: {difference}. All that decides its arguments and its input must be protected, or be the same in each run"
            )))
        })
    }

    fn end_launch(&mut self, arguments: &Arguments) -> Result<()> {
        if self.checks_launch() {
            self.kernels.writes.check_launch(arguments)?;
            self.kernels.counters = self.variables.hash_of_counters()?;
            self.kernels.launched.insert((self.kernels.slices.progress().kernel, arguments.line));
        }
        Ok(())
    }

    /// Takes a checkpoint between two slices. An error means that the launch could not be resumed.
    /// A failure to write the files is only printed.
    fn checkpoint_launch(&mut self, arguments: &Arguments, due: u64) -> Result<()> {
        self.kernels.writes.check_launch(arguments)?;
        self.kernels.writes.check_earlier_launches(arguments, self.variables.regions())?;
        let reach = self.reach(arguments)?;
        reach.require_all_state(arguments)?;
        let callers = self.kernels.callers.get(&self.kernels.slices.progress().kernel);
        let launch = SavedLaunch {
            line: arguments.line,
            call_path: callers
                .filter(|callers| callers.are_several)
                .map(|callers| callers.latest.stable_hash()),
            fingerprint: reach.fingerprint,
            rotations: self.kernels.rotations.clone(),
        };
        let state = State {
            progress: Some(self.kernels.slices.progress()),
            launch: Some(launch),
            ..State::default()
        };
        if let Err(error) = self.checkpoint_if(due, state) {
            self.warn(format!(
                "error: a checkpoint failed, and the earlier ones are kept: {error}"
            ));
        }
        Ok(())
    }
}

impl Slicer for Session {
    fn start(&mut self, arguments: &Arguments, step: Step) -> Result<()> {
        self.kernels.slices.failed = step.failed;
        let is_resumed = self.kernels.resumed.is_some();
        if let Some((Progress { kernel, done, blocks }, launch)) = self.kernels.resumed.take() {
            if let Some(launch) = launch {
                self.require_same_launch(arguments, &launch)?;
                self.kernels.rotations = launch.rotations;
            }
            self.inform(format!("kernel {kernel} goes on from block {done} of {blocks}"));
        }
        if self.checks_launch() {
            let reach = Reach::of(arguments, self.variables.regions())?;
            if !is_resumed {
                self.require_same_rotation(arguments, reach.fingerprint.pointers)?;
            }
            self.require_new_round(arguments)?;
            self.kernels.writes.begin_launch(arguments, reach)?;
        }
        Ok(())
    }

    /// Returns `None` once the kernel has ended on every rank. A rank that ends early keeps joining
    /// the others' checkpoints.
    fn next(&mut self, arguments: &Arguments, step: Step) -> Result<Option<Slice>> {
        let mut synchronizes = self.kernels.slices.finish_slice(step)?;
        while synchronizes {
            let (slices, kernel) = (&self.kernels.slices, self.kernels.slices.progress().kernel);
            let id = u64::from(kernel as u32);
            let mut all = [
                (!slices.is_over()).into(),
                self.schedule.due(),
                self.incremental.is_some().into(),
                slices.failed.into(),
                (!self.has_loaded_all()).into(),
                id,
                (1 << 32) - id,
            ];
            self.store.team().all_reduce_max(&mut all);
            let [unfinished, due, is_open, failed, unloaded, highest, lowest] = all;
            if highest + lowest != 1 << 32 {
                return Err(Error("the ranks are in different protected kernels; all must launch the same IDs in one order".into()));
            }
            if due > 0 && failed + unloaded > 0 {
                let cause = if failed > 0 {
                    "its launch has failed"
                } else {
                    "the restart has yet to load its variables"
                };
                self.warn(format!("no checkpoint is taken in kernel {kernel}, since {cause}"));
                self.schedule.taken(due);
            } else if due > 0 && is_open == 0 {
                self.checkpoint_launch(arguments, due)?;
            }
            if unfinished == 0 {
                return self.end_launch(arguments).map(|()| None);
            }
            synchronizes = self.kernels.slices.is_over();
        }
        Ok(Some(self.kernels.slices.next(step)))
    }
}

//! Protection for a live program.

use crate::{Audit, Call, Error, Launcher, On, Policy, Protector, Summary, Verdict};
use crate::{CpuCopies, Redundancy, uncovered_message};
use std::collections::HashSet;
use warpguard_device::printf;
use warpguard_passes::Prepared;
use warpguard_recording::{Launch, Op};
use warpguard_runtime::{HostAccess, Launched, Reach, State, Stop, Supervisor};

/// A tally keeps at least so many rows.
const TALLIED_ROWS: usize = 1024;

/// The supervisor of a protected run.
pub struct Protection {
    protector: Protector,
    launcher: Box<dyn Launcher + Send>,
    report: Box<dyn FnMut(&Summary) + Send>,
    tally: Box<dyn FnMut(usize, u64) + Send>,
    tallied_rows: usize,
    /// What was last reported, but for the numbers of launches.
    reported: ([u64; 4], usize, Option<u64>, Option<Audit>),
    /// Some launch is neither reported nor tallied.
    launched: bool,
    /// The kernels that can't be protected, and that the policy lets run.
    admitted: HashSet<String>,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Stop {
        match error {
            Error::Detected(message) => Stop::Detected(message),
            Error::Refused(message) => Stop::Refused(message),
            Error::Device(error) => Stop::Device(error),
        }
    }
}

impl From<Verdict> for Launched {
    fn from(verdict: Verdict) -> Launched {
        match verdict {
            Verdict::Protected => Launched::Yes,
            Verdict::LeftOut => Launched::No,
            Verdict::Uncovered(reason) => Launched::Uncovered(reason),
        }
    }
}

impl Protection {
    /// `report` gets the summary whenever there is news, at a synchronisation, and at the end.
    pub fn new(
        mut protector: Protector,
        launcher: Box<dyn Launcher + Send>,
        report: impl FnMut(&Summary) + Send + 'static,
    ) -> Protection {
        protector.own_host_pages();
        Protection {
            protector,
            launcher,
            report: Box::new(report),
            tally: Box::new(|_, _| {}),
            tallied_rows: 0,
            reported: Default::default(),
            launched: false,
            admitted: HashSet::new(),
        }
    }

    /// `tally` gets the summary's row and its launches after every launch, for a program that may end
    /// at any moment. What it has got is no reason for a report.
    pub fn with_tally(self, tally: impl FnMut(usize, u64) + Send + 'static) -> Protection {
        Protection { tally: Box::new(tally), tallied_rows: TALLIED_ROWS, ..self }
    }

    pub fn policy(&self) -> &Policy {
        self.protector.policy()
    }

    pub fn is_unvoted(&self) -> bool {
        self.protector.is_unvoted()
    }

    /// An earlier run has done the next launch, which is `covered` unless it is opaque.
    pub fn skip_launch(
        &mut self,
        state: State,
        covered: Option<(&Prepared, &Launch<&[u8]>)>,
    ) -> Result<(), Stop> {
        let call = covered.map(|(prepared, launch)| call(prepared, launch));
        self.with(state, |protector, _| {
            protector.skip_launch(call.as_ref());
            Ok(())
        })
    }

    pub fn continue_launch(&mut self) {
        self.protector.continue_launch();
    }

    /// Runs some blocks of `original`, from `first_block` on, through `sliced`, which has a kernel ID of its own.
    pub fn launch_part(
        &mut self,
        state: State,
        original: &Prepared,
        sliced: &Prepared,
        launch: &Launch<&[u8]>,
        first_block: u64,
    ) -> Result<Launched, Stop> {
        self.protector.introduce(&call(sliced, launch), original, first_block);
        self.launch(state, sliced, launch)
    }

    fn with<T>(
        &mut self,
        state: State,
        work: impl FnOnce(&mut Protector, &mut On) -> crate::Result<T>,
    ) -> Result<T, Stop> {
        let outcome = work(
            &mut self.protector,
            &mut On { device: state.device, launcher: &mut *self.launcher },
        );
        let summary @ Summary { detected, corrected, worst_launch_ns, audit, .. } =
            self.protector.summary();
        let news = (
            [*detected, *corrected, summary.self_tests, self.protector.range_news],
            summary.kernels.len() + summary.skipped.len(),
            *worst_launch_ns,
            *audit,
        );
        if std::mem::replace(&mut self.reported, news) != news || outcome.is_err() {
            (self.report)(summary);
        }
        outcome.inspect_err(|_| self.print()).map_err(Stop::from)
    }

    /// Fails unless the policy lets this kernel run unprotected.
    fn admit(&mut self, kernel: &str, reason: &str) -> Result<(), Stop> {
        if !self.admitted.contains(kernel) {
            if !self.policy().admits_uncovered(kernel) {
                return Err(Stop::Refused(uncovered_message(kernel, reason)));
            }
            self.admitted.insert(kernel.to_owned());
        }
        Ok(())
    }

    fn print(&mut self) {
        printf::write_stdout(&self.protector.take_output().concat());
    }
}

fn call<'a>(prepared: &'a Prepared, launch: &Launch<&'a [u8]>) -> Call<'a> {
    Call { kernel: launch.kernel, prepared, shape: launch.shape, params: launch.params }
}

impl Supervisor for Protection {
    fn host_access(&self) -> HostAccess {
        let choices = self.policy().choices();
        // Under `range`, a kernel runs in the arena alone.
        let is_mirrored = choices.iter().all(|choice| choice.protect != Redundancy::Range);
        if is_mirrored { HostAccess::PrivateAndMirrored } else { HostAccess::Private }
    }

    fn reach(&self) -> Reach {
        let policy = self.policy();
        if policy.cpu_copies == CpuCopies::All {
            // No copy runs where it could be watched.
            Reach::Everything
        } else if policy.guard || policy.deadline.is_some() {
            // A dry run that hangs or crashes would be outside both.
            Reach::Pointers
        } else {
            Reach::DryRun
        }
    }

    fn expect_outside_writes(&mut self) {
        self.protector.expect_outside_writes();
    }

    fn before_change(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.with(state, |protector, on| protector.before(on, op))
    }

    fn observe(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.with(state, |protector, on| protector.after(on, op))
    }

    fn read(&mut self, state: State, address: u64, data: &mut [u8]) -> Result<(), Stop> {
        self.with(state, |protector, on| {
            protector.release(on, address, data.len() as u64, Some(data))
        })
    }

    fn launch(
        &mut self,
        state: State,
        prepared: &Prepared,
        launch: &Launch<&[u8]>,
    ) -> Result<Launched, Stop> {
        let call = call(prepared, launch);
        let verdict = self.with(state, |protector, on| protector.launch(on, &call));
        let row = self.protector.latest_row;
        self.launched |= row >= self.tallied_rows;
        self.protector.summary().kernels.get(row).inspect(|own| (self.tally)(row, own.launches));
        let verdict = verdict?;
        if verdict != Verdict::Protected {
            self.print();
        }
        if let (Verdict::Uncovered(reason), Some(kernel)) = (&verdict, prepared.kernels().next()) {
            self.admit(&kernel.name, reason)?;
        }
        Ok(verdict.into())
    }

    fn lets_launches_run(&self) -> bool {
        true
    }

    fn admit_opaque(&mut self, name: &str, reason: &str) -> Result<(), Stop> {
        let is_wanted = self.policy().wants(self.protector.state().launches);
        if is_wanted { self.admit(name, reason) } else { Ok(()) }
    }

    fn before_opaque(&mut self, state: State, _name: &str) -> Result<(), Stop> {
        self.with(state, Protector::opaque).inspect(|()| self.print())
    }

    fn synchronized(&mut self, _state: State) -> Result<(), Stop> {
        self.print();
        if std::mem::take(&mut self.launched) {
            (self.report)(self.protector.summary());
        }
        Ok(())
    }

    fn context_ends(&mut self, state: State) -> Result<(), Stop> {
        self.finish(state)
    }

    fn finish(&mut self, state: State) -> Result<(), Stop> {
        self.with(state, Protector::finish)?;
        self.launched |= !self.protector.summary().kernels.is_empty();
        self.synchronized(state)
    }
}

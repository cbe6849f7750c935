//! Feeds the device calls of a running program to a protector.
//!
//! [`LiveProtection`] is the supervisor of a protected run. It tells warpguard what it has done in
//! two ways. A *report* is the whole summary, and is sent only now and then. A *tally* is one row's
//! number of launches, which is cheap enough to give after every launch.

use crate::uncovered_message;
use crate::{Audit, CpuCopies, Error, Event, Handled, Launcher, Policy, Protector, Slice, Summary};
use std::collections::HashSet;
use std::sync::Arc;
use warpguard_device::printf;
use warpguard_recording::{Label, Op};
use warpguard_runtime::{
    Graph, HostAccess, Launch, Launched, NativeLaunch, PtxLaunch, Reach, State, Stop, Supervisor,
    Variables,
};

/// The number of the summary's rows that a tally surely has room for. Launches of later rows need a
/// report.
const TALLIED_ROWS: usize = 1024;

/// The supervisor of a protected run.
pub struct LiveProtection {
    protector: Protector,
    launcher: Box<dyn Launcher + Send>,
    report: Box<dyn FnMut(&Summary) + Send>,
    tally: Box<dyn FnMut(usize, u64) + Send>,
    tallied_rows: usize,
    /// The parts of the summary whose change calls for a new report, as they were last reported.
    reported: ([u64; 4], usize, Option<u64>, Option<Audit>),
    /// Some launch is neither reported nor tallied.
    has_unreported_launch: bool,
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

impl From<Handled> for Launched {
    fn from(handled: Handled) -> Launched {
        match handled {
            Handled::Fully => Launched::BySupervisor,
            Handled::LeftOut | Handled::StepByStep => Launched::LeftOut,
            Handled::Uncovered(reason) => Launched::Uncovered(reason),
        }
    }
}

impl LiveProtection {
    /// `report` gets the summary whenever there is news, at a synchronisation, and at the end.
    pub fn new(
        mut protector: Protector,
        launcher: Box<dyn Launcher + Send>,
        report: impl FnMut(&Summary) + Send + 'static,
    ) -> LiveProtection {
        protector.take_whole_host_pages();
        LiveProtection {
            protector,
            launcher,
            report: Box::new(report),
            tally: Box::new(|_, _| {}),
            tallied_rows: 0,
            reported: Default::default(),
            has_unreported_launch: false,
            admitted: HashSet::new(),
        }
    }

    /// `tally` gets the summary's row and its launches after every launch, for a program that may end
    /// at any moment. What it has got is no reason for a report.
    pub fn with_tally(self, tally: impl FnMut(usize, u64) + Send + 'static) -> LiveProtection {
        LiveProtection { tally: Box::new(tally), tallied_rows: TALLIED_ROWS, ..self }
    }

    pub fn policy(&self) -> &Policy {
        self.protector.policy()
    }

    pub fn has_unchecked_launch(&self) -> bool {
        self.protector.has_unchecked_launch()
    }

    /// Takes note of a launch that an earlier run has done.
    pub fn skip_launch(&mut self, state: State, launch: Launch) -> Result<(), Stop> {
        self.feed(state, Event::Skipped(launch)).map(drop)
    }

    /// As [`Protector::continue_launch`].
    pub fn continue_launch(&mut self) {
        self.protector.continue_launch();
    }

    pub fn launch_slice(&mut self, state: State, slice: Slice) -> Result<Launched, Stop> {
        self.feed_launch(state, slice.launch.code.prepared.name(), Event::Slice(slice))
    }

    fn feed_launch(&mut self, state: State, kernel: &str, event: Event) -> Result<Launched, Stop> {
        let handled = self.feed(state, event);
        self.tally_row(self.protector.report.latest_row);
        let handled = handled?;
        if handled != Handled::Fully {
            self.print();
        }
        if let Handled::Uncovered(reason) = &handled {
            self.admit(kernel, reason)?;
        }
        Ok(handled.into())
    }

    fn tally_row(&mut self, row: usize) {
        self.has_unreported_launch |= row >= self.tallied_rows;
        let kernels = &self.protector.summary().kernels;
        kernels.get(row).inspect(|kernel| (self.tally)(row, kernel.launches));
    }

    /// Also reports the summary, if it has changed in more than its numbers of launches.
    fn feed(&mut self, state: State, event: Event) -> Result<Handled, Stop> {
        let outcome = self.protector.feed(state.device, &mut *self.launcher, event);
        let summary @ Summary { detected, corrected, worst_launch_ns, audit, .. } =
            self.protector.summary();
        let news = (
            [*detected, *corrected, summary.self_tests, self.protector.report.row_changes],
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

impl Supervisor for LiveProtection {
    fn host_access(&self) -> HostAccess {
        let choices = self.policy().choices();
        // Without replicas, a kernel runs in the arena alone.
        let is_mirrored = choices.iter().all(|choice| choice.protect.has_replicas());
        if is_mirrored { HostAccess::PrivateAndMirrored } else { HostAccess::Private }
    }

    fn reach(&self) -> Reach {
        let policy = self.policy();
        if policy.cpu_copies == CpuCopies::All {
            // No replica runs on the GPU, where its accesses to host buffers could be watched.
            Reach::Everything
        } else if policy.guard || policy.deadline.is_some() {
            // A dry run, which finds the host buffers that a kernel uses, has no sandbox or
            // deadline, so it could hang or crash.
            Reach::Pointers
        } else {
            Reach::DryRun
        }
    }

    fn wants_distant_memory(&self) -> bool {
        self.policy().takes_black_boxes()
    }

    fn takes_native_state(&self) -> bool {
        true
    }

    /// A pointer that the host stores in shared memory must be seen whole, to be recognised.
    fn takes_whole_words(&self) -> bool {
        self.policy().takes_black_boxes()
    }

    fn label(&mut self, _state: State, label: Label) -> Result<(), Stop> {
        if let Label::Ranges(ranges) = label {
            self.protector.set_ranges(&ranges);
        }
        Ok(())
    }

    fn expect_outside_writes(&mut self) {
        self.protector.expect_outside_writes();
    }

    fn before_change(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.feed(state, Event::WillChange(op)).map(drop)
    }

    fn observe(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.feed(state, Event::Changed(op)).map(drop)
    }

    fn read(&mut self, state: State, address: u64, data: &mut [u8]) -> Result<(), Stop> {
        self.feed(state, Event::Read { address, len: data.len() as u64, data: Some(data) })
            .map(drop)
    }

    fn launch(&mut self, state: State, launch: &PtxLaunch) -> Result<Launched, Stop> {
        self.feed_launch(state, launch.code.prepared.name(), Event::Launch((*launch).into()))
    }

    fn lets_launches_run(&self) -> bool {
        true
    }

    fn admit_opaque(&mut self, name: &str, reason: &str) -> Result<(), Stop> {
        let is_wanted = self.policy().wants(self.protector.launches());
        if is_wanted { self.admit(name, reason) } else { Ok(()) }
    }

    fn before_opaque(&mut self, state: State, launch: &NativeLaunch) -> Result<Launched, Stop> {
        let event = Event::Launch((*launch).into());
        let launched = match launch.code.black_box {
            Some(_) => self.feed_launch(state, launch.code.name, event)?,
            None => self.feed(state, event).map(|_| Launched::LeftToRuntime)?,
        };
        self.print();
        Ok(launched)
    }

    fn launch_graph(&mut self, state: State, graph: &Arc<Graph>) -> Result<Option<Launched>, Stop> {
        let handled = self.feed(state, Event::Graph(graph))?;
        if handled == Handled::StepByStep {
            return Ok(None);
        }
        (0..self.protector.summary().kernels.len()).for_each(|row| self.tally_row(row));
        Ok(Some(handled.into()))
    }

    fn note_variables(&mut self, variables: &Arc<Variables>) {
        self.protector.note_variables(variables);
    }

    fn set_in_graph(&mut self, is_in_graph: bool) {
        self.protector.set_in_graph(is_in_graph);
    }

    fn settle(&mut self, state: State) -> Result<(), Stop> {
        self.feed(state, Event::Suspend).map(drop)
    }

    fn synchronized(&mut self, _state: State) -> Result<(), Stop> {
        self.print();
        if std::mem::take(&mut self.has_unreported_launch) {
            (self.report)(self.protector.summary());
        }
        Ok(())
    }

    fn context_ends(&mut self, state: State) -> Result<(), Stop> {
        self.finish(state)
    }

    fn finish(&mut self, state: State) -> Result<(), Stop> {
        self.feed(state, Event::End)?;
        self.has_unreported_launch |= !self.protector.summary().kernels.is_empty();
        self.synchronized(state)
    }
}

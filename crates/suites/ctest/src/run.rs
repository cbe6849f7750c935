//! Builds a suite's program, and streams the cases through it.

use crate::batch::Expected;
use crate::cases::Reader;
use crate::config::Config;
use crate::cross_check::Reference;
use crate::engine::Engine;
use crate::expected::ExpectedReader;
use crate::junit::Junit;
use crate::tally::Tally;
use crate::{Batch, DeviceEngine, Error, Event, Format, Result, Runner, Suite, Summary, Toolchain};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Instant;
use warpguard_wasm::Program;

/// The most memory in one batch. That holds a wave of an H100 at 1 KiB a case.
const BATCH_BYTES: usize = 104 << 20;
const MAX_MODULE: u64 = 256 << 20;

impl Suite {
    /// Builds the program and runs the cases. After an error, any JUnit file reports that the suite
    /// was not run.
    pub fn run(&self, runner: &Runner, observe: &dyn Fn(Event)) -> Result<Summary> {
        self.validate(runner)?;
        self.build_and_run(runner, observe).inspect_err(|error| {
            if let Some(path) = &self.junit {
                _ = Junit::create(path, &self.name(), runner.folder)
                    .and_then(|file| file.fail(error));
            }
        })
    }

    fn build_and_run(&self, runner: &Runner, observe: &dyn Fn(Event)) -> Result<Summary> {
        let (started, Runner { device, threads, folder, cache }) = (Instant::now(), *runner);
        observe(Event::Stage("Compiling"));
        let (interface, units) = match &self.config {
            Some(path) => Config::read(path)?
                .apply(&self.sources.units(), folder)
                .map(|(interface, units)| (Some(interface), units))?,
            None => (None, self.sources.units()),
        };
        let (interface, expected) = (interface.as_ref(), self.expected_path());
        let reader = Reader::open(&self.cases, interface)?;
        let is_saved = !self.bless && (self.expected.is_some() || expected.exists());
        let mut saved = is_saved.then(|| ExpectedReader::open(&expected)).transpose()?;
        if let Some((saved, interface)) = saved.as_mut().zip(interface) {
            saved.results = interface.result_names().into_iter().map(Into::into).collect();
        }
        if is_saved && self.expected.is_none() {
            observe(Event::Note(&format!("expecting the results in {}", expected.display())));
        }
        if !is_saved && matches!(self.cases.format, Format::Records(_) | Format::Partecl) {
            // Such cases can't expect anything themselves, so there is no need to run them first.
            self.allow_no_expectations()?;
        }
        let mut tally = Tally::new(self, interface, folder)?;
        tally.drafts().for_each(|path| observe(Event::Draft(path)));

        let limits = self.settings.limits;
        let reference =
            Reference { sources: &self.sources, units: &units, interface, folder, threads, limits };
        let warn = |warnings: &str| {
            if !warnings.is_empty() {
                observe(Event::Warnings(warnings));
            }
        };
        let (module, program);
        let mut engine: Box<dyn Engine> = match device {
            None => Box::new(reference.start(&[]).inspect(|(_, warnings)| warn(warnings))?.0),
            Some(device) => {
                module = match self.sources.module() {
                    Some(path) => {
                        warpguard_input::read(path, MAX_MODULE).map_err(Error::file(path))?
                    }
                    None => {
                        let built =
                            Toolchain::clang()?.module(&self.sources, &units, folder, cache)?;
                        warn(&built.warnings);
                        tally.summary.cached = built.is_cached;
                        built.bytes
                    }
                };
                let refuse =
                    |why| Error::Input(format!("{}: {why}", self.sources.files[0].display()));
                program = Program::load(&module).map_err(refuse)?;
                tally.summary.checks = program.layout.checked;
                self.require_chosen_checks(&program)?;
                // SAFETY: the caller of `Runner::on` has promised it.
                Box::new(unsafe { DeviceEngine::new(device, &program, self.settings)?.pipelined() })
            }
        };
        let native = self.cross_check.map(|_| reference.start(&[])).transpose()?;
        tally.summary.device =
            device.map_or("native".into(), |device| device.info().kind.to_string());
        tally.summary.seconds.compile = started.elapsed().as_secs_f64();

        observe(Event::Stage("Running the first cases"));
        self.stream(reader, saved, &mut *engine, &mut tally, observe)?;
        engine.describe(&mut tally.summary);
        if let Some((sample, (native, _))) = tally.sample.take().zip(native) {
            observe(Event::Stage("Running the sample natively"));
            tally.summary.cross_check = Some(sample.check(native, &reference)?);
        }
        observe(Event::Stage(""));
        tally.summary.seconds.total = started.elapsed().as_secs_f64();
        tally.finish()
    }

    /// Reads, runs and judges the cases in three threads. A stage that fails closes its channel,
    /// which ends the others.
    fn stream(
        &self,
        reader: Reader,
        saved: Option<ExpectedReader>,
        engine: &mut dyn Engine,
        tally: &mut Tally,
        observe: &dyn Fn(Event),
    ) -> Result<()> {
        let size = &AtomicUsize::new(engine.batch_size());
        let total = self.cases.path.metadata().map_or(0, |file| file.len());
        let ((batches_in, batches), (outcomes_in, outcomes)) = (sync_channel(0), sync_channel(0));
        std::thread::scope(|scope| {
            let reading = scope.spawn(move || self.read(reader, saved, size, batches_in));
            let running = scope.spawn(move || {
                let gone = |_| Error::Target("the results have no reader".into());
                engine.run(&mut batches.into_iter(), size, &mut |finished| {
                    outcomes_in.send(finished).map_err(gone)
                })
            });
            let judged = outcomes.into_iter().try_for_each(|finished| {
                tally.add(&finished)?;
                let Summary { cases, passed, .. } = tally.summary;
                let share = (total > 0).then(|| finished.batch.position as f64 / total as f64);
                observe(Event::Progress { cases, failures: cases - passed, share });
                Ok(())
            });
            let [finished, read] =
                [running, reading].map(|thread| thread.join().expect("it doesn't panic"));
            judged.and(finished).and(read)
        })
    }

    /// Reads the cases with their expectations, and sends them on in batches of `size`.
    fn read(
        &self,
        mut reader: Reader,
        mut saved: Option<ExpectedReader>,
        size: &AtomicUsize,
        to: SyncSender<Batch>,
    ) -> Result<()> {
        let (mut batch, mut missing, mut is_empty) = (Batch::default(), self.only.clone(), true);
        let mut has_expectations = false;
        while let Some((id, draft)) = reader.next()? {
            is_empty = false;
            let fingerprint = if self.bless || saved.is_some() { draft.fingerprint() } else { 0 };
            if let Some(saved) = &mut saved {
                saved.complete(&id, fingerprint, &mut draft.expected)?;
            }
            has_expectations = has_expectations || draft.expected != Expected::default();
            if !self.only.is_empty() && !self.only.contains(&id) {
                continue;
            }
            missing.retain(|wanted| *wanted != id);
            batch.push(id, &draft.args, &draft.stdin);
            batch.describe(draft.line, std::mem::take(&mut draft.expected), fingerprint);
            batch.label(std::mem::take(&mut draft.labels));
            if batch.cases.len() >= size.load(Ordering::Relaxed) || batch.bytes() >= BATCH_BYTES {
                reader.mark(&mut batch);
                let next = Batch::like(&batch);
                if to.send(std::mem::replace(&mut batch, next)).is_err() {
                    return Ok(());
                }
            }
        }
        let path = self.cases.path.display();
        if is_empty {
            return Err(Error::Input(format!("{path} has no cases")));
        } else if let Some(id) = missing.first() {
            return Err(Error::Input(format!("{path} has no case `{id}`")));
        } else if !has_expectations {
            self.allow_no_expectations()?;
        }
        saved.as_mut().map(ExpectedReader::finish).transpose()?;
        reader.mark(&mut batch);
        if !batch.cases.is_empty() {
            _ = to.send(batch);
        }
        Ok(())
    }
}

//! Builds the program, and streams the cases through it.

use crate::batch::Expected;
use crate::cases::Reader;
use crate::config::Config;
use crate::cross_check::Reference;
use crate::expected::Saved;
use crate::junit::Junit;
use crate::outcome::Engine;
use crate::tally::Tally;
use crate::{
    Batch, CaseFile, Checks, Error, Format, Limits, Machine, Result, Settings, Sources, Summary,
    Toolchain,
};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Instant;
use warpguard_device::Device;
use warpguard_wasm::Program;

/// It holds a wave of an H100 with 1 KiB a case.
const BATCH_BYTES: usize = 104 << 20;
const MAX_MODULE: u64 = 256 << 20;

#[derive(Debug, Clone)]
pub struct Suite {
    pub sources: Sources,
    pub cases: CaseFile,
    /// ParTeCL's configuration.
    pub config: Option<PathBuf>,
    /// Run only the cases with these IDs, if there are any.
    pub only: Vec<String>,
    /// The saved run. By default it lies beside the cases, and counts if it exists.
    pub expected: Option<PathBuf>,
    pub bless: bool,
    pub results: Option<PathBuf>,
    pub junit: Option<PathBuf>,
    pub cross_check: Option<usize>,
    pub seed: u64,
    pub settings: Settings,
    /// The words that run this suite again, to which `--case` is added.
    pub command: Vec<String>,
}

/// What runs the cases, and where.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    device: Option<&'a dyn Device>,
    threads: usize,
    folder: &'a Path,
    /// Where modules are kept.
    pub cache: Option<&'a Path>,
}

impl<'a> Runner<'a> {
    /// The host compiler's build. `folder` is a private one, for this run.
    pub fn native(threads: usize, folder: &'a Path) -> Runner<'a> {
        Runner { device: None, threads, folder, cache: None }
    }

    /// # Safety
    /// The device's host-backed memory must lie at the same addresses in this process.
    pub unsafe fn on(self, device: &'a dyn Device) -> Runner<'a> {
        Runner { device: Some(device), ..self }
    }
}

pub enum Event<'a> {
    Stage(&'a str),
    Note(&'a str),
    /// What the compiler has said of sources that it could build.
    Warnings(&'a str),
    /// A file that should go if the process is killed.
    Draft(&'a Path),
    /// `share` is that of the file, where it has a size.
    Progress {
        cases: u64,
        failures: u64,
        share: Option<f64>,
    },
}

impl Suite {
    pub(crate) fn name(&self) -> String {
        self.sources.files[0].file_stem().unwrap_or_default().to_string_lossy().into()
    }

    pub(crate) fn expected_path(&self) -> PathBuf {
        self.expected.clone().unwrap_or_else(|| self.cases.path.with_added_extension("expected"))
    }

    pub(crate) fn rerun(&self, id: &str) -> String {
        let mut case = if id.starts_with('-') {
            vec![format!("--case={id}")]
        } else {
            vec!["--case".into(), id.into()]
        };
        // A suite that expects nothing runs only if its results are asked for.
        case.extend(self.results.as_ref().map(|_| "--results=/dev/null".into()));
        let end = self.command.iter().position(|word| word == "--").unwrap_or(self.command.len());
        let words = self.command[..end].iter().chain(&case).chain(&self.command[end..]);
        shlex::Quoter::new()
            .allow_nul(true)
            .join(words.map(String::as_str))
            .expect("zeros are allowed")
    }

    fn validate(&self, runner: &Runner) -> Result<()> {
        let refuse = |problem: &str| Err(Error::Input(problem.into()));
        let files = &self.sources.files;
        if files.is_empty() {
            return refuse("there are no sources");
        }
        for file in files {
            std::fs::File::open(file).map_err(Error::file(file))?;
        }
        if self.sources.module().is_some() {
            let needs_c =
                self.config.is_some() || self.cross_check.is_some() || runner.device.is_none();
            if needs_c || files.len() > 1 || !self.sources.flags.is_empty() {
                return refuse(
                    "a .wasm file stands alone: other sources, compiler flags, --config, --cross-check and --device native need C",
                );
            }
        } else if let Some(other) = files
            .iter()
            .find(|file| file.extension().is_none_or(|end| !end.eq_ignore_ascii_case("c")))
        {
            return refuse(&format!(
                "{}: sources are .c files or one .wasm; cases go after --cases",
                other.display()
            ));
        }
        let (limits, usual) = (self.settings.limits, Limits::default());
        if runner.device.is_none() && (limits.heap, limits.stack) != (usual.heap, usual.stack) {
            return refuse(
                "the native build has the host's limits on memory; leave out --max-memory and --max-stack",
            );
        }
        let steps = ["-c", "-S", "-E", "-o"];
        if let Some(flag) =
            steps.into_iter().find(|step| self.sources.flags.iter().any(|flag| flag == step))
        {
            return refuse(&format!(
                "warpguard chooses the compiler's output itself; leave out {flag}, and see --save-module"
            ));
        }
        if self.cross_check.is_some() && runner.device.is_none() {
            return refuse(
                "--cross-check compares a device with the native build; choose --device cpu or cuda",
            );
        }
        let (expected, mut taken) = (self.expected_path(), Vec::new());
        let place =
            |path: &PathBuf| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        taken.extend(files.iter().chain(&self.config).chain([&self.cases.path]).map(place));
        for path in [&expected].into_iter().chain(&self.results).chain(&self.junit) {
            if taken.contains(&place(path)) && !path.starts_with("/dev") {
                return refuse(&format!(
                    "{} is given for two things, and would be overwritten; choose another name",
                    path.display()
                ));
            }
            taken.push(place(path));
        }
        Ok(())
    }

    /// A suite that expects nothing can't fail, so it must not pass as a test.
    fn allow_no_expectations(&self) -> Result<()> {
        if self.bless || self.results.is_some() {
            return Ok(());
        }
        Err(Error::Input(format!(
            "no case of {} expects anything, and no results are saved in {}; give cases `stdout` or `exit`, \
             save a good run with --bless, or ask only for the results with --results FILE",
            self.cases.path.display(),
            self.expected_path().display()
        )))
    }

    /// Checks can't be added to a ready module, or taken out of it.
    fn require_chosen_checks(&self, program: &Program) -> Result<()> {
        let Some(path) = self.sources.module() else { return Ok(()) };
        let problem = match (self.sources.checks, program.layout.checked) {
            (Checks::On, false) => {
                "has no run-time checks; build it with --save-module, or run it with --no-checks"
            }
            (Checks::Off, true) => "was built with checks; give --no-checks to --save-module",
            _ => return Ok(()),
        };
        Err(Error::Input(format!("{} {problem}", path.display())))
    }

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
        let mut saved = is_saved.then(|| Saved::open(&expected)).transpose()?;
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
                // SAFETY: the runner's maker has promised it.
                Box::new(unsafe { Machine::new(device, &program, self.settings)?.pipelined() })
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

    /// A stage that fails hangs up, which ends the others.
    fn stream(
        &self,
        reader: Reader,
        saved: Option<Saved>,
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
                engine.run(&mut batches.into_iter(), size, &mut |ran| {
                    outcomes_in.send(ran).map_err(gone)
                })
            });
            let judged = outcomes.into_iter().try_for_each(|ran| {
                tally.add(&ran)?;
                let Summary { cases, passed, .. } = tally.summary;
                let share = (total > 0).then(|| ran.batch.position as f64 / total as f64);
                observe(Event::Progress { cases, failures: cases - passed, share });
                Ok(())
            });
            let [ran, read] =
                [running, reading].map(|thread| thread.join().expect("it doesn't panic"));
            judged.and(ran).and(read)
        })
    }

    fn read(
        &self,
        mut reader: Reader,
        mut saved: Option<Saved>,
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
        saved.as_mut().map(Saved::finish).transpose()?;
        reader.mark(&mut batch);
        if !batch.cases.is_empty() {
            _ = to.send(batch);
        }
        Ok(())
    }
}

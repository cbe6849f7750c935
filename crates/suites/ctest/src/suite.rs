//! A suite's options, and the checks that they make sense together.

use crate::{CaseFile, Checks, Error, Limits, Result, Settings, Sources};
use std::path::{Path, PathBuf};
use warpguard_device::Device;
use warpguard_wasm::Program;

/// A program, its cases, and what to do with the results.
#[derive(Debug, Clone)]
pub struct Suite {
    pub sources: Sources,
    pub cases: CaseFile,
    /// ParTeCL's configuration.
    pub config: Option<PathBuf>,
    /// Run only the cases with these IDs, if there are any.
    pub only: Vec<String>,
    /// The file with the saved expectations. By default it lies beside the cases, and is used if it
    /// exists.
    pub expected: Option<PathBuf>,
    /// Save this run's results as the expectations of later runs.
    pub bless: bool,
    pub results: Option<PathBuf>,
    pub junit: Option<PathBuf>,
    /// How many cases to compare with the native build.
    pub cross_check: Option<usize>,
    pub seed: u64,
    pub settings: Settings,
    /// The words that run this suite again, to which `--case` is added.
    pub command: Vec<String>,
}

/// What runs the cases, and where.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub(crate) device: Option<&'a dyn Device>,
    pub(crate) threads: usize,
    pub(crate) folder: &'a Path,
    /// The folder in which compiled modules are cached.
    pub cache: Option<&'a Path>,
}

impl<'a> Runner<'a> {
    /// A runner that uses the host compiler's build. `folder` is a private folder for this run.
    pub fn native(threads: usize, folder: &'a Path) -> Runner<'a> {
        Runner { device: None, threads, folder, cache: None }
    }

    /// # Safety
    /// The device's host-backed memory must lie at the same addresses in this process.
    pub unsafe fn on(self, device: &'a dyn Device) -> Runner<'a> {
        Runner { device: Some(device), ..self }
    }
}

/// What a running suite reports to its caller.
pub enum Event<'a> {
    Stage(&'a str),
    Note(&'a str),
    /// The compiler's warnings.
    Warnings(&'a str),
    /// An unfinished file, which the caller should remove if the process is killed.
    Draft(&'a Path),
    /// `share` is the part of the case file that has been run, if that file has a known size.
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

    /// The shell command that runs only the case `id`.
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

    pub(crate) fn validate(&self, runner: &Runner) -> Result<()> {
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
        let expected = self.expected_path();
        let inputs = files.iter().chain(&self.config).chain([&self.cases.path]);
        let outputs = [&expected].into_iter().chain(&self.results).chain(&self.junit);
        warpguard_input::require_distinct(inputs, outputs).map_err(Error::Input)
    }

    /// For a suite that expects nothing. Such a suite can't fail, so this is an error unless its
    /// results are being saved.
    pub(crate) fn allow_no_expectations(&self) -> Result<()> {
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

    /// Fails if a prebuilt module doesn't match the choice of checks, which can't be added or
    /// removed afterwards.
    pub(crate) fn require_chosen_checks(&self, program: &Program) -> Result<()> {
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
}

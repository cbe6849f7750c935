//! A user's program, and one run of it under the shim.

use super::child;
use super::first_run::FirstRun;
use super::private::{failed, is_driver_cache};
use super::relay::Relay;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_launcher::{Board, Job, Mode, Report};
use warpguard_results::Inputs;
use warpguard_tracer::journal::{self, Journal, Unjournaled};
use warpguard_tracer::{self as tracer, Accesses, FileIsolation, Limits, Root};

/// A folder that can't take this many bytes more counts as full.
const LEAST_ROOM: usize = 128 << 10;

/// A program with its arguments, and the device that it is to run on.
#[derive(Debug, Clone)]
pub struct Program {
    pub name: OsString,
    pub args: Vec<OsString>,
    pub device: DeviceKind,
    /// The threads of the CPU device, when the program has the machine to itself.
    pub threads: usize,
    /// The file that is its standard input in a run whose output is captured; empty input if
    /// `None`.
    pub input: Option<PathBuf>,
    /// The first run whose output was captured.
    first_run: OnceLock<FirstRun>,
    pub(super) inputs: OnceLock<Result<Inputs>>,
}

/// Where a run's output goes.
#[derive(Debug, Clone, Copy)]
pub enum Output<'a> {
    /// It shares the caller's standard streams.
    Shown,
    /// To the files `stdout` and `stderr` of this folder.
    Captured(&'a Path),
}

/// How a run ended.
#[derive(Debug, Clone)]
pub struct ProgramExit {
    /// `None` if it ran out of time.
    pub status: Option<ExitStatus>,
    pub report: Report,
    pub took: Duration,
    /// What the tracer saw, if the run had private files.
    pub(super) traced: Option<tracer::Run>,
}

impl Program {
    /// A program that has not run yet.
    pub fn new(name: &OsString, args: &[OsString], device: DeviceKind, threads: usize) -> Program {
        let (name, args, (input, first_run, inputs)) =
            (name.clone(), args.into(), Default::default());
        Program { name, args, device, threads, input, first_run, inputs }
    }

    /// Whether its first captured run has read standard input.
    pub fn has_read_standard_input(&self) -> bool {
        self.first_run().accesses.read_standard_input
    }

    pub(super) fn first_run(&self) -> &FirstRun {
        self.first_run.get_or_init(FirstRun::default)
    }

    /// The program's name and its arguments.
    pub fn words(&self) -> Vec<String> {
        std::iter::once(&self.name)
            .chain(&self.args)
            .map(|word| word.to_string_lossy().into_owned())
            .collect()
    }

    /// Runs the program in the current folder: on the user's real files, or with `private` ones
    /// under the tracer. `exchange` is the folder through which the shim gets its job and reports.
    pub fn run(
        &self,
        mode: Mode,
        exchange: &Path,
        output: Output,
        private: Option<(&mut FileIsolation, Limits)>,
    ) -> Result<ProgramExit> {
        self.run_on(self.device, mode, exchange, output, private)
    }

    pub(super) fn run_on(
        &self,
        device: DeviceKind,
        mode: Mode,
        exchange: &Path,
        output: Output,
        private: Option<(&mut FileIsolation, Limits)>,
    ) -> Result<ProgramExit> {
        // Trials run side by side, one on each core.
        let threads = if private.is_some() { 1 } else { self.threads };
        let job = Job { device, threads, mode };
        let mut command = warpguard_launcher::command(&self.name, &self.args, &job, exchange)?;
        if let Output::Captured(folder) = output {
            let create = |name: &str| File::create(folder.join(name)).map_err(Error::io(folder));
            let input = self
                .input
                .as_deref()
                .map(|path| File::open(path).map_err(Error::io(path)))
                .transpose()?;
            command
                .stdin(input.map_or(Stdio::null(), Stdio::from))
                .stdout(create("stdout")?)
                .stderr(create("stderr")?);
        }
        let (started, mut traced, name) = (Instant::now(), None, Path::new(&self.name));
        let status = match (output, private) {
            (_, Some((tracer, limits))) => {
                let run = tracer.run(&mut command, limits).map_err(failed(exchange, name))?;
                traced.insert(run).status
            }
            (Output::Shown, None) => {
                let status = child::run_in_foreground(&mut command).map_err(Error::input(name))?;
                if !status.success() {
                    require_room(exchange)?;
                }
                Some(status)
            }
            (Output::Captured(folder), None) => {
                let (status, accesses) = self.observe(&mut command, exchange)?;
                require_room(folder)?;
                let ours = [folder, exchange];
                self.first_run
                    .get_or_init(|| FirstRun::new(accesses, &ours, folder.join("stdout")));
                status
            }
        };
        let (took, report) = (started.elapsed(), warpguard_launcher::report(exchange)?);
        Ok(ProgramExit { status, took, report, traced })
    }

    /// Runs the command and notes which files it uses. Where tracing is forbidden, only the
    /// executable is known. No trial can run in the program there, so no outcome depends on the
    /// other files.
    fn observe(
        &self,
        command: &mut Command,
        exchange: &Path,
    ) -> Result<(Option<ExitStatus>, Accesses)> {
        let name = Path::new(&self.name);
        match tracer::observe(command) {
            Err(tracer::Error::Forbidden(_)) => {
                let status = child::run(command).map_err(Error::input(name))?;
                let executed =
                    Path::new(command.get_program()).canonicalize().into_iter().collect();
                Ok((Some(status), Accesses { executed, ..Accesses::default() }))
            }
            observed => observed.map_err(failed(exchange, name)),
        }
    }

    /// Runs the program in the current folder with the caller's standard streams, and notes in
    /// `journal` how it changes files. All its processes are killed once `must_end` says so.
    /// SIGTERM and SIGUSR1 go to `board`.
    pub fn run_journaled(
        &self,
        mode: Mode,
        (exchange, board): (&Path, &Board),
        (journal, unjournaled): (&mut Journal, Unjournaled),
        mut must_end: impl FnMut(Root) -> bool,
    ) -> Result<ProgramExit> {
        let job = Job { device: self.device, threads: self.threads, mode };
        let mut command = warpguard_launcher::command(&self.name, &self.args, &job, exchange)?;
        let (started, mut relay) =
            (Instant::now(), Some(Relay::new(&mut command, &[libc::SIGUSR2])));
        let is_unjournaled = |path: &Path| is_driver_cache(path) || unjournaled(path);
        let watch = |root| {
            match root {
                Root::Running(pid) => relay.iter().for_each(|relay| relay.to(pid)),
                Root::Ended => relay = None,
                Root::Starting => {}
            }
            must_end(root)
        };
        let status = journal::follow(
            &mut command,
            journal,
            &is_unjournaled,
            &|signal| board.post_signal(signal),
            watch,
        );
        let status = status.map_err(|error| match error {
            tracer::Error::Start(cause) => Error::input(Path::new(&self.name))(cause),
            tracer::Error::Folder(cause) => Error::Tool(format!(
                "checkpointing failed: {cause}. Any earlier checkpoint is kept, and the same command resumes from it"
            )),
            other => Error::Target(format!(
                "{other}, so a restart couldn't put its files right. Start warpguard inside any container and outside \
                 any debugger, with kernel.yama.ptrace_scope at most 1"
            )),
        })?;
        let (took, report) = (started.elapsed(), warpguard_launcher::report(exchange)?);
        Ok(ProgramExit { status, took, report, traced: None })
    }

    /// Runs the program without changing a file outside `folder`, in which its output ends up.
    pub fn run_privately(&self, mode: Mode, exchange: &Path, folder: &Path) -> Result<ProgramExit> {
        let tracer = FileIsolation::new(folder, is_driver_cache, &Default::default());
        let mut tracer = tracer.map_err(failed(folder, Path::new(&self.name)))?;
        self.run(mode, exchange, Output::Captured(folder), Some((&mut tracer, Limits::NONE)))
    }
}

/// Fails if the folder is full. Neither the shim nor the program's output could then say what went
/// wrong.
fn require_room(folder: &Path) -> Result<()> {
    let probe = tempfile::tempfile_in(folder);
    probe.and_then(|mut file| file.write_all(&vec![1; LEAST_ROOM])).map_err(Error::io(folder))
}

impl ProgramExit {
    /// The exit code as a shell gives it.
    pub fn code(&self) -> i32 {
        self.status
            .and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)))
            .unwrap_or(137)
    }

    /// Fails if the shim had to end the program.
    pub fn require_handled(&self) -> Result<()> {
        match &self.report {
            Report { unsupported: Some(what), .. } => Err(Error::Target(what.clone())),
            Report { failure: Some(what), .. } => Err(Error::Tool(what.clone())),
            _ => Ok(()),
        }
    }

    /// Fails unless this run, which had no fault, ended well.
    pub fn require_success(&self, output: Output) -> Result<()> {
        self.require_handled()?;
        let how = match (&self.report.device_fault, self.status) {
            (Some(fault), _) => format!("a kernel faults ({fault})"),
            (None, Some(status)) if status.success() => return Ok(()),
            (None, Some(status)) => format!("it ends with {status}"),
            (None, None) => "it doesn't end".to_owned(),
        };
        let last_output = match output {
            Output::Captured(folder) => {
                ["stdout", "stderr"].map(|name| last_lines(&folder.join(name))).concat()
            }
            Output::Shown => String::new(),
        };
        Err(Error::Target(format!(
            "the program fails without any fault: {how}; mend it or its arguments first{last_output}"
        )))
    }
}

/// The end of a file of output, to follow a message.
pub(super) fn last_lines(file: &Path) -> String {
    let text = String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned();
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(8)..].iter().map(|line| format!("\n  | {line:.200}")).collect()
}

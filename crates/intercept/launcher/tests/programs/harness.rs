//! Builds the test programs, and runs them natively, plainly and recorded.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use tempfile::TempDir;
use warpguard_device::DeviceKind;
use warpguard_launcher::{Job, Mode, Report};
use warpguard_recording::{Op, Recording};
use warpguard_testkit as testkit;

/// Machine code for every GPU that the toolkit knows, and no PTX.
pub const NO_PTX: &[&str] = &[
    "-gencode=arch=compute_75,code=sm_75",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=sm_90",
    "-gencode=arch=compute_100,code=sm_100",
    "-gencode=arch=compute_120,code=sm_120",
];

pub fn source(name: &str) -> PathBuf {
    Path::new("tests/programs").join(name)
}

/// With nvcc's defaults for a GPU, and the shared runtime for the CPU device.
pub fn build(device: DeviceKind, name: &str, flags: &[&str]) -> PathBuf {
    let runtime: &[&str] = if device == DeviceKind::Cpu { &["-cudart", "shared"] } else { &[] };
    let (source, flags) = (source(name), [flags, runtime].concat());
    if !flags.contains(&"-lcuda") {
        return testkit::program(source, &flags);
    }
    testkit::cached("program", &[&source], &flags, |output| {
        let mut command = Command::new(testkit::nvcc());
        command.arg(&source).args(&flags).arg("-o").arg(output);
        command.arg("-L").arg(testkit::cuda_libraries()).arg("-L").arg(driver_folder());
        command
    })
}

/// The toolkit's wheels have no driver to link with, so ours serves.
pub fn driver_folder() -> PathBuf {
    let exchange = tempfile::tempdir().unwrap();
    let job = Job { device: DeviceKind::Cpu, threads: 1, mode: Mode::Plain };
    let command = warpguard_launcher::command("sh".as_ref(), &[], &job, exchange.path()).unwrap();
    let (_, path) = command.get_envs().find(|(name, _)| *name == "LD_LIBRARY_PATH").unwrap();
    std::env::split_paths(path.unwrap()).next().unwrap()
}

/// `scale.cu` in the form that `flags` ask for.
pub fn scale_image(flags: &[&str]) -> PathBuf {
    let source = source("scale.cu");
    testkit::cached("scale.image", &[&source], flags, |output| {
        let mut command = Command::new(testkit::nvcc());
        command.arg(&source).args(flags).arg("-o").arg(output);
        command
    })
}

#[derive(Clone)]
pub struct Program {
    pub device: DeviceKind,
    pub path: PathBuf,
    pub args: Vec<OsString>,
    pub variables: Vec<(&'static str, OsString)>,
}

pub struct Run {
    pub output: Output,
    pub report: Report,
    folder: TempDir,
}

impl Program {
    pub fn new(device: DeviceKind, name: &str, flags: &[&str]) -> Program {
        Program::at(device, build(device, name, flags))
    }

    pub fn at(device: DeviceKind, path: impl Into<PathBuf>) -> Program {
        Program { device, path: path.into(), args: Vec::new(), variables: Vec::new() }
    }

    pub fn arg(mut self, arg: impl Into<OsString>) -> Program {
        self.args.push(arg.into());
        self
    }

    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Program {
        self.variables.push((name, value.into()));
        self
    }

    pub fn run(&self, records: bool) -> Run {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("recording");
        let mode = if records { Mode::Record { path } } else { Mode::Plain };
        let job = Job { device: self.device, threads: 2, mode };
        let mut command =
            warpguard_launcher::command(self.path.as_ref(), &self.args, &job, folder.path())
                .unwrap();
        let output =
            command.envs(self.variables.clone()).current_dir(folder.path()).output().unwrap();
        Run { output, report: warpguard_launcher::report(folder.path()).unwrap(), folder }
    }

    /// A run that ends well. One that doesn't is repeated, to show its last calls.
    pub fn succeed(&self, records: bool) -> Run {
        let run = self.run(records);
        let Report { reached, device_fault, unsupported, failure, .. } = &run.report;
        let problem = device_fault.is_some() || unsupported.is_some() || failure.is_some();
        if problem || !reached || !run.output.status.success() || !run.stdout().ends_with("ok\n") {
            let traced = (device_fault.is_none() || self.device == DeviceKind::Cpu)
                .then(|| self.clone().env("WARPGUARD_TRACE", "1").run(records));
            let trace = String::from_utf8_lossy(&traced.as_ref().unwrap_or(&run).output.stderr);
            let lines: Vec<&str> = trace.lines().collect();
            let last = lines[lines.len().saturating_sub(25)..].join("\n");
            let (status, stdout, report) = (run.output.status, run.stdout(), &run.report);
            panic!("recording: {records}, {status}\n{stdout}{report:?}\n{last}");
        }
        run
    }

    /// Checks that a plain and a recorded run print the same, which on a GPU is what a native run
    /// prints, and that the recording replays. Gives the plain run's report, and the recorded run.
    pub fn check(&self) -> (Report, Run) {
        let (plain, recorded) = (self.succeed(false), self.succeed(true));
        assert_eq!(plain.stdout(), recorded.stdout());
        if self.device == DeviceKind::Cuda {
            let mut native = Command::new(&self.path);
            let native = native.args(&self.args).envs(self.variables.clone()).output().unwrap();
            assert_eq!(plain.stdout(), String::from_utf8_lossy(&native.stdout));
        }
        warpguard_recording::seal(&recorded.folder.path().join("recording")).unwrap();
        let recording = recorded.recording();
        assert_eq!(recorded.report.launches, recording.ops().filter(Op::is_launch).count() as u64);
        crate::replay::check(&recording, self.device);
        (plain.report, recorded)
    }

    /// [`check`](Self::check)s a program all of whose launches are covered.
    pub fn check_covered(&self, launches: u64) -> Run {
        let (plain, recorded) = self.check();
        assert_eq!(plain, Report { launches, reached: true, ..Report::default() });
        // Only a recording notes the launches that CUDA refuses.
        assert_eq!(Report { refused: Default::default(), ..recorded.report.clone() }, plain);
        recorded
    }
}

impl Run {
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.output.stdout).into_owned()
    }

    pub fn recording(&self) -> Recording {
        Recording::open(&self.folder.path().join("recording")).unwrap()
    }

    /// The launches, and the operations that move data, with their sizes. Repeats are counted.
    pub fn summary(&self) -> String {
        let mut kernels = Vec::new();
        let recording = self.recording();
        let words = recording.ops().filter_map(|op| match op {
            Op::Kernel { name, .. } => {
                kernels.push(warpguard_ptx::plain_name(&name));
                None
            }
            Op::Write { data, .. } => Some(format!("write {}", data.len())),
            Op::Fill { len, .. } => Some(format!("fill {len}")),
            Op::Copy { len, .. } => Some(format!("copy {len}")),
            Op::Read { len, .. } => Some(format!("read {len}")),
            Op::StackLimit { bytes } => Some(format!("stack {bytes}")),
            Op::Launch(launch) => Some(kernels[launch.kernel as usize].clone()),
            Op::NativeModule { .. } | Op::NativeCall(_) | Op::Label(_) => None,
            Op::Opaque(opaque) => {
                Some(format!("opaque {}", warpguard_ptx::plain_name(&opaque.name)))
            }
            Op::Effect { .. } => Some("effect".to_owned()),
            Op::Module { .. } | Op::Alloc { .. } | Op::Free { .. } | Op::Expose { .. } => None,
        });
        let words: Vec<String> = words.collect();
        let counted = words.chunk_by(|a, b| a == b).map(|run| match run.len() {
            1 => run[0].clone(),
            count => format!("{} x{count}", run[0]),
        });
        counted.collect::<Vec<_>>().join(", ")
    }
}

//! What a command works on, and how each kind becomes a recording.

use crate::Session;
use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use warpguard_campaign::process::{Output, Program, ProgramExit};
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_launcher::{CudaRuntime, Mode};
use warpguard_recording::{Header, Recording, Refused, Writer};

#[derive(Debug, Clone)]
pub enum Target {
    Program {
        name: OsString,
        args: Vec<OsString>,
    },
    /// A recording or a workload.
    File(PathBuf),
}

/// A target as a recording, with the program that was just recorded, if there is one.
pub struct LoadedTarget {
    pub recording: Recording,
    pub program: Option<Program>,
}

impl Target {
    /// Its file's name, without folders or extension.
    pub fn short_name(&self) -> String {
        let path = match self {
            Target::Program { name, .. } => Path::new(name),
            Target::File(path) => path,
        };
        path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }
}

impl Session<'_> {
    /// Describes the program to run. Fails if it plainly can't run on this device.
    pub(crate) fn program(&self, name: &OsString, args: &[OsString]) -> Result<Program> {
        if self.device.kind == DeviceKind::Cpu {
            let problem = match warpguard_launcher::inspect(name)?.runtime {
                CudaRuntime::Static => Some("has the CUDA runtime linked statically, which needs a GPU. To run it on the CPU device, link it with `nvcc -cudart shared`".to_owned()),
                CudaRuntime::Shared { major } if !matches!(major, 12 | 13) => {
                    Some(format!("uses the CUDA {major} runtime. For the CPU device, build it with CUDA 12 or 13"))
                }
                _ => None,
            };
            if let Some(problem) = problem {
                return Err(Error::Target(format!("{} {problem}", name.display())));
            }
        }
        Ok(Program::new(name, args, self.device.kind, self.threads))
    }

    /// Makes a recording of the target, or opens the one that it is.
    pub(crate) fn load(&self, target: &Target) -> Result<LoadedTarget> {
        let folder = self.new_folder()?;
        let path = folder.join("recording.wgr");
        match target {
            Target::Program { name, args } => {
                self.observer.stage("recording the program");
                let mut program = self.program(name, args)?;
                let input = ProgramInput::of_this_process(&folder)?;
                program.input = input.first.clone();
                self.record_to(&program, &path, Output::Captured(&folder))?;
                program.input = input.later.clone();
                Ok(LoadedTarget { recording: Recording::open(&path)?, program: Some(program) })
            }
            Target::File(file) if is_workload(file)? => {
                self.write_workload(file, &path)?;
                Ok(LoadedTarget { recording: Recording::open(&path)?, program: None })
            }
            Target::File(file) => {
                Ok(LoadedTarget { recording: Recording::open(file)?, program: None })
            }
        }
    }

    /// Runs the program, and leaves a whole recording at `path`, which must not exist.
    pub(crate) fn record_to(&self, program: &Program, path: &Path, output: Output) -> Result<()> {
        let finish = program.run(
            Mode::Record { path: path.to_owned() },
            &self.new_folder()?,
            output,
            None,
        )?;
        finish.require_success(output).map_err(|error| self.with_hint(error, &finish))?;
        self.require_launch(&finish)?;
        let refused = finish.report.refused.into_iter();
        let refused = refused.map(|(name, launches)| Refused { name, launches });
        Ok(warpguard_recording::seal_with(path, refused.collect())?)
    }

    /// Fails if the program launched no kernel.
    pub(crate) fn require_launch(&self, finish: &ProgramExit) -> Result<()> {
        if finish.report.launches > 0 {
            return Ok(());
        }
        if let Some(name) = finish.report.refused.keys().next() {
            return Err(Error::Target(format!(
                "CUDA refused every launch, such as that of `{}`; check its grid, block and shared memory",
                warpguard_ptx::plain_name(name)
            )));
        }
        let none = "the program launched no kernel; give it arguments that make it use the GPU";
        Err(self.with_hint(Error::Target(none.into()), finish))
    }

    /// Adds advice on linking if no CUDA call reached the shim. A program that a script starts may
    /// have the static runtime, and warpguard never gets to inspect its file.
    fn with_hint(&self, error: Error, finish: &ProgramExit) -> Error {
        match error {
            Error::Target(text)
                if self.device.kind == DeviceKind::Cpu && !finish.report.reached =>
            {
                Error::Target(format!(
                    "{text}\nIt made no CUDA call that reached warpguard. Without a GPU, CUDA programs must be linked with `nvcc -cudart shared`"
                ))
            }
            other => other,
        }
    }

    fn write_workload(&self, file: &Path, recording: &Path) -> Result<()> {
        let workload = warpguard_workload::load(file)?;
        if workload.memory() > self.device.memory {
            return Err(Error::Input(format!(
                "{}: its buffers take {} MiB, and the device has {} MiB; make them smaller",
                file.display(),
                workload.memory() >> 20,
                self.device.memory >> 20
            )));
        }
        let mut writer = Writer::create(
            recording,
            &Header { command: vec![file.display().to_string()], device: None },
        )?;
        workload.write(&mut writer)?;
        Ok(writer.finish()?)
    }
}

/// Whether the file is a workload, and not a recording. For programs and PTX files, the error says
/// what to do.
fn is_workload(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(4).read_to_end(&mut start));
    let shown = path.display();
    read.map_err(|error| {
        Error::Input(format!(
            "{shown}: {error}; give a recording, a workload.toml, or `-- PROGRAM ARGS...`"
        ))
    })?;
    let named = |extension: &str| {
        path.extension().is_some_and(|actual| actual.eq_ignore_ascii_case(extension))
    };
    if start == b"\x7fELF" || start.starts_with(b"#!/") {
        Err(Error::Input(format!("{shown} is a program; put `--` before it")))
    } else if named("ptx") {
        Err(Error::Input(format!(
            "{shown} has kernels but no data or launches; name it in a workload.toml, and give that"
        )))
    } else {
        Ok(named("toml") && !warpguard_recording::has_magic(path).map_err(Error::input(path))?)
    }
}

/// warpguard's standard input, as a file that each run of the program can open.
#[derive(Default)]
struct ProgramInput {
    /// The path for the first run, which is recorded.
    first: Option<PathBuf>,
    /// The path for later runs, which get the same bytes.
    later: Option<PathBuf>,
    _pipe: Option<std::io::PipeReader>,
}

impl ProgramInput {
    fn of_this_process(folder: &Path) -> Result<ProgramInput> {
        let stdin = Path::new("/proc/self/fd/0");
        match stdin.metadata().map(|data| data.file_type()) {
            Ok(kind) if kind.is_file() => Ok(ProgramInput {
                first: Some(stdin.into()),
                later: Some(stdin.into()),
                _pipe: None,
            }),
            // A pipe may never end, so it is copied only as fast as the first run takes it.
            Ok(kind) if kind.is_fifo() => {
                let later = folder.join("stdin");
                let mut copy = std::fs::File::create_new(&later).map_err(Error::io(&later))?;
                let (reader, mut writer) = std::io::pipe().map_err(Error::io(stdin))?;
                std::thread::spawn(move || -> std::io::Result<()> {
                    let mut buffer = [0; 1 << 14];
                    while let count @ 1.. = std::io::stdin().read(&mut buffer)? {
                        copy.write_all(&buffer[..count])?;
                        writer.write_all(&buffer[..count])?;
                    }
                    Ok(())
                });
                let first = format!("/proc/self/fd/{}", reader.as_raw_fd()).into();
                Ok(ProgramInput { first: Some(first), later: Some(later), _pipe: Some(reader) })
            }
            _ => Ok(ProgramInput::default()),
        }
    }
}

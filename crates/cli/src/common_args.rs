//! The flags that most commands share: the target, the device and the form of the summary.

use crate::values;
use clap::{Args, ValueEnum, value_parser};
use std::ffi::OsString;
use std::path::PathBuf;
use warpguard_device::{DeviceKind, TensorCores};
use warpguard_workflow::{Error, Result, Target};

#[derive(Args)]
pub struct Common {
    /// Where kernels run; auto takes a GPU if there is one
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// Host threads for the CPU device [default: all cores]
    #[arg(long, short = 'j', value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Whose tensor cores the CPU device rounds like [default: hopper]
    #[arg(long, value_name = "GPU", value_parser = values::one_of(&TensorCores::ALL))]
    pub tensor_cores: Option<TensorCores>,
    /// Exit 3 for what is otherwise only noted: a launch that is not covered, a plan that is out of date
    #[arg(long)]
    pub strict: bool,
    /// Print the summary as JSON, alone on standard output
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceChoice {
    Auto,
    Cuda,
    Cpu,
}

impl DeviceChoice {
    /// `None` leaves the choice to the session.
    pub fn kind(self) -> Option<DeviceKind> {
        match self {
            DeviceChoice::Auto => None,
            DeviceChoice::Cuda => Some(DeviceKind::Cuda),
            DeviceChoice::Cpu => Some(DeviceKind::Cpu),
        }
    }
}

#[derive(Args)]
pub struct TargetArgs {
    /// A recording or a workload.toml
    #[arg(value_name = "FILE", conflicts_with = "command")]
    pub file: Option<PathBuf>,
    /// A program and its arguments
    #[arg(last = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl TargetArgs {
    pub fn optional(&self) -> Option<Target> {
        let program = self
            .command
            .split_first()
            .map(|(name, args)| Target::Program { name: name.clone(), args: args.to_vec() });
        self.file.clone().map(Target::File).or(program)
    }

    pub fn required(&self) -> Result<Target> {
        self.optional().ok_or_else(|| {
            Error::Input(
                "no target; give `-- PROGRAM ARGS...`, a recording, or a workload.toml".into(),
            )
        })
    }
}

//! The flags that say how a trial runs and is judged.

use crate::values;
use clap::{Args, ValueEnum, value_parser};
use warpguard_device::ElementType;
use warpguard_fault::Tolerance;
use warpguard_results::{Isolation, Judge, Settings};
use warpguard_workflow::{Error, Result};

#[derive(Args)]
#[command(next_help_heading = "Outcomes")]
pub struct OutcomeFlags {
    /// Differences within atol + rtol * |right value| are tolerable
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = values::tolerance)]
    rtol: f64,
    /// See --rtol
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = values::tolerance)]
    atol: f64,
    /// The type of all data that the host reads [default: as the kernels store it]
    #[arg(long, value_parser = values::one_of(&ElementType::ALL))]
    dtype: Option<ElementType>,
    /// A row of scores is tolerable if it has the same K highest classes
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..))]
    top_k: Option<u32>,
    /// The length of a row of scores [default: that of the buffer's shape]
    #[arg(long, value_name = "N", requires = "top_k", value_parser = value_parser!(u32).range(2..))]
    classes: Option<u32>,
    /// A shell command that is sent the results of each trial, and answers whether they are right
    #[arg(long, value_name = "CMD")]
    metric: Option<String>,
    /// What counts as wrong: the data that the host reads, or the program's output [default: device]
    #[arg(long)]
    judge: Option<JudgeChoice>,
    /// A shell command that exits 0 for a right result. It runs in the current folder, with the
    /// program's output on its standard input
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// The files to compare besides standard output and error [default: all that the program writes]
    #[arg(long = "file", value_name = "GLOB")]
    files: Vec<String>,
    /// Lines to leave out of that comparison, such as timings
    #[arg(long, value_name = "REGEX")]
    ignore_lines: Vec<String>,
    /// How a trial runs: in the quickest way that is exact, side by side, by whole launches, or in the real program
    #[arg(long, default_value = "auto")]
    isolate: IsolateChoice,
    /// Let any corrupted data reach kernels that have no sandbox, at the risk of faulting the GPU
    #[arg(long)]
    unguarded: bool,
    /// About how many instructions a thread may run in one launch without a fault
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_steps, value_parser = value_parser!(u64).range(1..))]
    max_steps: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum JudgeChoice {
    Device,
    Program,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum IsolateChoice {
    Auto,
    Parallel,
    Launch,
    Process,
}

impl OutcomeFlags {
    /// The settings that these flags decide. The others have their defaults.
    pub fn settings(&self) -> Result<Settings> {
        let patterns: Vec<String> =
            self.ignore_lines.iter().map(|pattern| format!("(?:{pattern})")).collect();
        let program = Judge::Program {
            check: self.check.clone(),
            files: self.files.clone(),
            ignore_lines: (!patterns.is_empty()).then(|| patterns.join("|")),
        };
        let judge = match self.judge {
            Some(JudgeChoice::Program) => program,
            _ if self.check.is_none() && self.files.is_empty() && patterns.is_empty() => Judge::Device,
            _ => return Err(Error::Input("--check, --file and --ignore-lines judge the program's output; add --judge program".into())),
        };
        Ok(Settings {
            tolerance: Tolerance {
                rtol: self.rtol,
                atol: self.atol,
                dtype: self.dtype,
                top_k: self.top_k,
            },
            classes: self.classes.map(u64::from),
            metric: self.metric.clone(),
            judge,
            isolation: match self.isolate {
                IsolateChoice::Auto => Isolation::Block,
                IsolateChoice::Parallel => Isolation::Parallel,
                IsolateChoice::Launch => Isolation::Launch,
                IsolateChoice::Process => Isolation::Process,
            },
            unguarded: self.unguarded,
            max_steps: self.max_steps,
            ..Settings::default()
        })
    }
}

//! `warpguard test`: its flags, and what it prints.

use crate::output::{GATE_FAILED, Stdout};
use crate::terminal::{Terminal, say, span};
use crate::{shutdown, values};
use clap::{Args, ValueEnum, value_parser};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use warpguard_ctest::{
    CaseFile, Checks, CrossCheck, Event, Failure, Format, Limits, Settings, Sources, Suite, Summary,
};
use warpguard_device::DeviceKind;
use warpguard_workflow::{self as workflow, Error, Observer, Result, Session};

#[derive(Args)]
pub struct Test {
    /// C files, or one .wasm
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// JSON Lines, CSV, binary records or ParTeCL's test file
    #[arg(long, value_name = "FILE", required_unless_present = "save_module")]
    pub cases: Option<PathBuf>,
    /// Only build the .wasm, for a machine that has no clang
    #[arg(long, value_name = "FILE", conflicts_with_all = ["cases", "config"])]
    save_module: Option<PathBuf>,
    /// The format of the cases [default: by the file's name; with --config, partecl]
    #[arg(long, conflicts_with = "record_size")]
    format: Option<FormatChoice>,
    /// The cases are records of this size, each a standard input
    #[arg(long, value_name = "BYTES", value_parser = values::size)]
    record_size: Option<u32>,
    /// ParTeCL's configuration: inputs, and results from variables and calls
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Run only this case; may be repeated
    #[arg(long = "case", value_name = "ID", conflicts_with = "bless")]
    only: Vec<String>,
    /// Save this run's results as the expected ones
    #[arg(long)]
    bless: bool,
    /// Where they are saved [default: the cases' file, with .expected added]
    #[arg(long, value_name = "FILE")]
    pub expected: Option<PathBuf>,
    /// Write a JSON line for each case
    #[arg(long, value_name = "FILE")]
    pub results: Option<PathBuf>,
    /// Write JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Print the summary as JSON, alone on standard output
    #[arg(long)]
    json: bool,
    /// Where cases run; auto takes a GPU if there is one, and native is the host compiler's build
    #[arg(long, default_value = "auto")]
    device: Runner,
    /// Host threads [default: all cores]
    #[arg(long, short = 'j', value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Compare a sample of this many cases with the host compiler's build
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cross_check: Option<u32>,
    /// Chooses that sample
    #[arg(long, default_value = "1")]
    seed: u64,
    /// A flag for the compiler; so is all that follows --
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    cflag: Vec<OsString>,
    #[arg(last = true, hide = true)]
    rest: Vec<OsString>,

    /// A case times out after this many WebAssembly instructions [default: 2e8]
    #[arg(long, value_name = "N", value_parser = values::steps, help_heading = "Limits")]
    max_steps: Option<u64>,
    /// The most heap of a case [default: 64M]
    #[arg(long, value_name = "BYTES", value_parser = values::size, help_heading = "Limits")]
    max_memory: Option<u32>,
    /// The most stack of a case [default: 8M]
    #[arg(long, value_name = "BYTES", value_parser = values::size, help_heading = "Limits")]
    max_stack: Option<u32>,
    /// The most output of a case [default: 4M]
    #[arg(long, value_name = "BYTES", value_parser = values::size, help_heading = "Limits")]
    max_output: Option<u32>,

    /// Leave out the run-time checks on memory and arithmetic
    #[arg(long, help_heading = "Speed")]
    no_checks: bool,
    /// The heap and the stack of a case's first run; one that needs more runs again
    #[arg(long, value_name = "BYTES", value_parser = values::size, help_heading = "Speed")]
    memory: Option<u32>,
    /// Threads in a block [default: the fastest that is measured]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=256), help_heading = "Speed")]
    block_size: Option<u32>,
    /// Let transfers and kernels take turns, and time each
    #[arg(long, help_heading = "Speed")]
    no_overlap: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatChoice {
    Jsonl,
    Csv,
    Partecl,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Runner {
    Auto,
    Cuda,
    Cpu,
    Native,
}

/// Rewrites each compiler flag of a `test` command as `--cflag=FLAG`, so that clap accepts them as
/// they are and keeps their order. Other commands' words are unchanged.
pub fn mark_compiler_flags(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let (mut words, mut marked) = (words.fuse(), Vec::new());
    marked.extend(words.by_ref().take(2));
    while let Some(word) =
        marked.get(1).filter(|command| *command == "test").and_then(|_| words.next())
    {
        let flag = |parts: &[&OsString]| {
            parts.iter().fold(OsString::from("--cflag="), |mut all, part| {
                all.push(part);
                all
            })
        };
        match word.as_encoded_bytes() {
            b"--" => return marked.into_iter().chain([word]).chain(words).collect(),
            b"--cflag" => marked.extend([word].into_iter().chain(words.next())),
            b"-I" | b"-D" | b"-U" | b"-L" | b"-l" | b"-include" | b"-isystem" | b"-iquote" => {
                marked.push(flag(&[&word, &words.next().unwrap_or_default()]));
            }
            [b'-', letter, ..] if letter.is_ascii_alphabetic() && !b"jh".contains(letter) => {
                marked.push(flag(&[&word]))
            }
            _ => marked.push(word),
        }
    }
    marked.into_iter().chain(words).collect()
}

/// This process's command line, without the flags that choose cases or write files. The command
/// that reruns a failed case starts with it.
fn rerun_command() -> Vec<String> {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        match word.split('=').next().unwrap_or_default() {
            "--bless" | "--json" => {}
            "--case" | "--results" | "--junit" | "--cross-check" if word.contains('=') => {}
            "--case" | "--results" | "--junit" | "--cross-check" => _ = words.next(),
            _ => kept.push(word),
        }
    }
    kept
}

impl Test {
    /// The format of the cases: by the flags, or else by the file's extension.
    fn format(&self, cases: &Path) -> Result<Format> {
        let extension = cases.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(match (self.record_size, self.format, extension.as_str()) {
            (Some(size), ..) => Format::Records(size as usize),
            (_, Some(FormatChoice::Jsonl), _) | (_, None, "jsonl" | "ndjson" | "json") => {
                Format::JsonLines
            }
            (_, Some(FormatChoice::Csv), _) | (_, None, "csv" | "tsv") => Format::Csv,
            (_, Some(FormatChoice::Partecl), _) => Format::Partecl,
            (_, None, "bin") => {
                return Err(Error::Input(format!(
                    "{}: give the size of its records with --record-size",
                    cases.display()
                )));
            }
            _ if self.config.is_some() => Format::Partecl,
            _ => Format::JsonLines,
        })
    }

    fn sources(&self) -> Sources {
        Sources {
            files: self.sources.clone(),
            flags: [&self.cflag[..], &self.rest].concat(),
            checks: if self.no_checks { Checks::Off } else { Checks::On },
        }
    }

    fn suite(&self) -> Result<Suite> {
        let cases = self.cases.clone().expect("the parser requires it");
        let default = Limits::default();
        let limits = Limits {
            steps: self.max_steps.unwrap_or(default.steps),
            heap: self.max_memory.unwrap_or(default.heap),
            stack: self.max_stack.unwrap_or(default.stack),
            output: self.max_output.unwrap_or(default.output),
        };
        Ok(Suite {
            sources: self.sources(),
            cases: CaseFile { format: self.format(&cases)?, path: cases },
            config: self.config.clone(),
            only: self.only.clone(),
            expected: self.expected.clone(),
            bless: self.bless,
            results: self.results.clone(),
            junit: self.junit.clone(),
            cross_check: self.cross_check.map(|count| count as usize),
            seed: self.seed,
            settings: Settings {
                limits,
                first_room: self.memory,
                block_size: self.block_size,
                no_overlap: self.no_overlap,
            },
            command: rerun_command(),
        })
    }
}

pub fn test(args: &Test) -> Result<i32> {
    let (stdout, terminal) = (Stdout::take(false)?, Terminal::default());
    if let Some(path) = &args.save_module {
        let session = Session::new(Some(DeviceKind::Cpu), None, false, &terminal)?;
        warn(&terminal, &workflow::save_module(&session, &args.sources(), path)?);
        return Ok(0);
    }
    let suite = args.suite()?;
    let device = match args.device {
        Runner::Auto => None,
        Runner::Cuda => Some(DeviceKind::Cuda),
        Runner::Cpu | Runner::Native => Some(DeviceKind::Cpu),
    };
    let session = Session::new(device, args.threads.map(Into::into), false, &terminal)?;
    shutdown::remove_at_end(session.scratch());
    shutdown::say_on_interrupt(
        "The suite has no verdict, and its files are written only at its end.",
    );
    let summary =
        workflow::test(&session, &suite, args.device == Runner::Native, &|event| match event {
            Event::Stage(text) => terminal.stage(text),
            Event::Note(text) => terminal.note(text),
            Event::Warnings(text) => warn(&terminal, text),
            Event::Draft(path) => shutdown::remove_at_end(path),
            Event::Progress { cases, failures, share } => {
                terminal.advance((share.unwrap_or(0.0) * 1e3) as u64, 1000, |seconds| {
                    let left = share.filter(|_| seconds > 1.0).map(|done| {
                        format!(", {} left", span(seconds * (1.0 - done).max(0.0) / done))
                    });
                    format!("{cases} cases, {failures} not passed{}", left.unwrap_or_default())
                })
            }
        })?;
    summary.notes.iter().for_each(|note| say(&format!("note: {note}")));
    stdout.write_summary(args.json, &summary, |summary| describe(summary, &suite))?;
    Ok(if summary.is_success() { 0 } else { GATE_FAILED })
}

fn warn(terminal: &Terminal, warnings: &str) {
    if !warnings.is_empty() {
        terminal.note(&format!("the compiler warns:\n{}", warnings.trim_end()));
    }
}

fn indented(lines: &[String]) -> String {
    lines.iter().map(|line| format!("    {line}\n")).collect()
}

fn describe(summary: &Summary, suite: &Suite) -> String {
    let Summary { cases, passed, failed, crashed, timeout, device, seconds, failures, .. } =
        summary;
    let (mut text, file) = (String::new(), suite.cases.path.display());
    for Failure { id, line, status, reason, details, rerun } in failures {
        text += &format!(
            "{status}: case {id} ({file}:{line}): {reason}\n{}    again: {rerun}\n\n",
            indented(details)
        );
    }
    if let more @ 1.. = cases - passed - failures.len() as u64 {
        text += &format!("And {more} more; --results lists them all.\n\n");
    }
    if let Some(CrossCheck { compared, differing, differences, explanation, suspects, .. }) =
        &summary.cross_check
    {
        text += &format!("The native build differs on {differing} of {compared} sampled cases.\n");
        for difference in differences {
            text += &format!(
                "  case {}, with the native result as the expected one: {}\n{}",
                difference.id,
                difference.reason,
                indented(&difference.details)
            );
        }
        text += &explanation.as_ref().map_or(String::new(), |explanation| {
            format!("{explanation}\n{}\n", indented(suspects))
        });
    }
    let noun = if *cases == 1 { "case" } else { "cases" };
    text + &format!(
        "{cases} {noun}: {passed} passed, {failed} failed, {crashed} crashed, {timeout} timed out ({device}, {:.2} s, of which {:.2} s compiling)\n",
        seconds.total, seconds.compile
    )
}

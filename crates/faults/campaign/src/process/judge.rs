//! Judges a run by the program's own output: its streams, its files, and the user's check.

use super::first_run::FirstRun;
use super::private::{PrivateRun, failed};
use super::program::last_lines;
use glob::{MatchOptions, Pattern};
use regex::bytes::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use warpguard_error::{Error, Result};
use warpguard_tracer::{Change, Limits, Run};

const CHECK_LIMITS: Limits = Limits { time: Duration::from_secs(600), written: u64::MAX };
/// The file in a run's folder that has all that `--check` printed.
const CHECK_OUTPUT: &str = "check";
const STREAMS: [(&str, &str); 2] = [("standard output", "stdout"), ("standard error", "stderr")];

/// The judge of `--judge program`.
pub(super) struct ProgramJudge<'s> {
    check: Option<String>,
    files: Vec<String>,
    ignored: Option<Regex>,
    first: &'s FirstRun,
}

/// A run's output, less the lines that are ignored: its streams by name, and files by absolute path.
/// A file that it has removed is `None`.
pub type Outputs = BTreeMap<PathBuf, Option<Vec<u8>>>;

/// The answer of `--check`, and the real files that it read.
pub(super) struct CheckResult {
    pub passed: bool,
    pub read: BTreeSet<PathBuf>,
}

/// Runs `check` on the files that the run has left.
pub(super) fn run_check(check: &str, run: &mut PrivateRun) -> Result<CheckResult> {
    let folder = std::path::absolute(run.folder()).map_err(Error::io(run.folder()))?;
    let output = File::create(folder.join(CHECK_OUTPUT)).map_err(Error::io(&folder))?;
    let mut command = Command::new("sh");
    command.arg("-c").arg(check);
    command.env("WARPGUARD_STDOUT", folder.join("stdout"));
    command.env("WARPGUARD_STDERR", folder.join("stderr"));
    command.stdin(File::open(folder.join("stdout")).map_err(Error::io(&folder))?);
    command.stdout(output.try_clone().map_err(Error::io(&folder))?).stderr(output);
    let result = run.tracer.run(&mut command, CHECK_LIMITS);
    let Run { status, was_killed, read, .. } = result.map_err(failed(&folder, Path::new("sh")))?;
    match status.map(|status| status.code()) {
        None => Err(Error::Tool(format!(
            "--check ran for {} s without an answer",
            CHECK_LIMITS.time.as_secs()
        ))),
        Some(Some(126 | 127)) => Err(Error::Input(format!(
            "--check: the shell can't run `{check}`; give its path, and make it executable"
        ))),
        Some(None | Some(129..)) if was_killed => {
            Err(Error::Tool("--check was killed before it gave an answer; is memory short?".into()))
        }
        Some(code) => Ok(CheckResult { passed: code == Some(0), read }),
    }
}

/// Gives a test for the paths that one `--file` pattern names. The tracer's paths have no symbolic
/// links, so links in the pattern are resolved.
fn matcher(pattern: &str, run: &PrivateRun) -> Result<impl Fn(&Path) -> bool + use<>> {
    let bad = |error: glob::PatternError| Error::Input(format!("--file {pattern}: {}", error.msg));
    let existing = glob::glob(pattern).map_err(bad)?.flatten();
    let existing: BTreeSet<PathBuf> =
        existing.filter_map(|path| run.tracer.resolve(&path).ok()).collect();
    let wildcard = pattern.find(['*', '?', '[']);
    let plain =
        wildcard.map_or(pattern.len(), |at| pattern[..at].rfind('/').map_or(0, |at| at + 1));
    let (start, rest) = pattern.split_at(plain);
    let start = run.tracer.resolve(&Path::new(".").join(start)).ok();
    let rest = Pattern::new(rest).map_err(bad)?;
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    Ok(move |path: &Path| {
        let below = start.as_ref().and_then(|start| path.strip_prefix(start).ok());
        existing.contains(path)
            || below.is_some_and(|below| rest.matches_with(&below.to_string_lossy(), options))
    })
}

impl<'s> ProgramJudge<'s> {
    pub fn new(
        check: &Option<String>,
        files: &[String],
        ignore_lines: &Option<String>,
        first: &'s FirstRun,
    ) -> Result<Self> {
        let ignored = ignore_lines.as_deref().map(Regex::new).transpose();
        let ignored = ignored.map_err(|error| Error::Input(format!("--ignore-lines: {error}")))?;
        Ok(ProgramJudge { check: check.clone(), files: files.to_vec(), ignored, first })
    }

    pub fn has_check(&self) -> bool {
        self.check.is_some()
    }

    /// Reads a file, less the lines that are ignored.
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let bytes = std::fs::read(path).map_err(Error::io(path))?;
        let Some(ignored) = &self.ignored else { return Ok(bytes) };
        let kept = |line: &&[u8]| !ignored.is_match(line.trim_ascii_end());
        Ok(bytes.split_inclusive(|&byte| byte == b'\n').filter(kept).flatten().copied().collect())
    }

    /// Collects a run's outputs. With no `--file`, every file that the run wrote or removed is one.
    pub fn outputs(&self, run: &PrivateRun) -> Result<Outputs> {
        let mut outputs = Outputs::new();
        for (name, file) in STREAMS {
            outputs.insert(name.into(), Some(self.read(&run.folder().join(file))?));
        }
        let chosen = self.files.iter().map(|pattern| matcher(pattern, run));
        let chosen = chosen.collect::<Result<Vec<_>>>()?;
        let changes = run.tracer.changes().map_err(failed(run.folder(), Path::new("")))?;
        for (path, change) in changes {
            let content = match change {
                _ if !chosen.is_empty() && !chosen.iter().any(|names| names(&path)) => continue,
                // Fortran and HDF5 open their inputs for writing.
                Change::Opened(_) if !self.first.wrote(&path) => continue,
                Change::Written(file) | Change::Opened(file) => Some(self.read(&file)?),
                Change::Linked(target) => Some(target.into_os_string().into_vec()),
                Change::Removed => None,
            };
            outputs.insert(path, content);
        }
        Ok(outputs)
    }

    /// Fails unless a run without a fault wrote the files, and passes the check. Gives its outputs, and
    /// the files that the check read.
    pub fn require_right(&self, run: &mut PrivateRun) -> Result<(Outputs, BTreeSet<PathBuf>)> {
        let outputs = self.outputs(run)?;
        for pattern in &self.files {
            let names = matcher(pattern, run)?;
            if !outputs.keys().any(|path| names(path)) {
                return Err(Error::Input(format!(
                    "--file {pattern} matches no file that the program writes; give its path from the current folder"
                )));
            }
        }
        match self.check(run)? {
            Some(CheckResult { passed: false, .. }) => Err(Error::Target(format!(
                "--check fails without any fault. It sees the files that the run has written, gets the program's output on its standard input, and must exit 0 for a right result{}",
                last_lines(&run.folder().join(CHECK_OUTPUT))
            ))),
            checked => Ok((outputs, checked.map(|checked| checked.read).unwrap_or_default())),
        }
    }

    /// Runs the check on a run's files; `None` if there is no check.
    pub fn check(&self, run: &mut PrivateRun) -> Result<Option<CheckResult>> {
        self.check.as_ref().map(|check| run_check(check, run)).transpose()
    }
}

/// Fails if two runs without a fault put out different things.
pub fn require_steady(first: &Outputs, second: &Outputs) -> Result<()> {
    let Some(name) =
        first.keys().chain(second.keys()).find(|name| first.get(*name) != second.get(*name))
    else {
        return Ok(());
    };
    let lines = |outputs: &Outputs| {
        let content = outputs.get(name).and_then(Option::as_deref);
        String::from_utf8_lossy(content.unwrap_or_default()).into_owned()
    };
    let (one, other) = (lines(first), lines(second));
    let shown = match one.lines().zip(other.lines()).find(|(a, b)| a != b) {
        Some((one, other)) => format!("\n  | {one:.200}\n  | {other:.200}"),
        None => String::new(),
    };
    let place = name.strip_prefix(std::env::current_dir().unwrap_or_default()).unwrap_or(name);
    Err(Error::Target(format!(
        "{} varies without any fault; leave such lines out with --ignore-lines REGEX, choose files with --file GLOB, or judge with --check CMD{shown}",
        place.display()
    )))
}

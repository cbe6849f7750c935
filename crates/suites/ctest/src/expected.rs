//! The file in which `--bless` saves a run's results, as the expectations of later runs.
//!
//! It is JSON Lines: a header, and then a line for each case, in the order of the cases.

use crate::batch::{Expected, Results};
use crate::cases::data;
use crate::files::{Output, Printed};
use crate::lines::Lines;
use crate::verdict::Verdict;
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

const VERSION: u32 = 1;
const REMEDY: &str = "run with --bless to save the expectations again";

#[derive(Serialize, Deserialize)]
struct Header {
    warpguard_expected: u32,
}

#[derive(Serialize)]
struct Written<'a> {
    id: &'a str,
    input: String,
    #[serde(flatten)]
    stdout: Option<Printed<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    results: Option<&'a Results>,
}

#[derive(Deserialize)]
struct Entry {
    id: String,
    input: String,
    stdout: Option<String>,
    stdout_hex: Option<String>,
    exit: Option<u8>,
    results: Option<Results>,
}

/// Writes the file of expectations.
pub(crate) struct ExpectedWriter(pub Output);

impl ExpectedWriter {
    pub fn create(path: &Path) -> Result<ExpectedWriter> {
        if path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
            ExpectedReader::open(path)
                .map_err(|error| Error::Input(format!("--bless won't replace it: {error}")))?;
        }
        let mut output = Output::create(path)?;
        output.json(&Header { warpguard_expected: VERSION }).map(|()| ExpectedWriter(output))
    }

    /// Saves a case's result. A crash is never the expected result, so only the ID and input of
    /// such a case are saved.
    pub fn add(&mut self, id: &str, input: u64, verdict: &Verdict) -> Result<()> {
        let (exit, results) = (verdict.exit(), verdict.results.as_ref());
        let stdout = exit.map(|_| Printed::exact(&verdict.outcome.stdout));
        self.0.json(&Written { id, input: format!("{input:016x}"), stdout, exit, results })
    }
}

/// Reads the file of expectations, in step with the cases.
pub(crate) struct ExpectedReader {
    path: PathBuf,
    lines: Lines,
    /// The names of the results that cases now have.
    pub results: BTreeSet<String>,
}

impl ExpectedReader {
    pub fn open(path: &Path) -> Result<ExpectedReader> {
        let mut lines = Lines::new(std::fs::File::open(path).map_err(Error::file(path))?);
        let header = lines
            .next()
            .ok()
            .flatten()
            .and_then(|line| serde_json::from_slice::<Header>(line).ok());
        match header.map(|header| header.warpguard_expected) {
            Some(VERSION) => {
                Ok(ExpectedReader { path: path.into(), lines, results: BTreeSet::new() })
            }
            Some(other) => Err(Error::at(
                path,
                1,
                format!("it has version {other}; use the newer warpguard that wrote it"),
            )),
            None => Err(Error::at(
                path,
                1,
                "it is not a file that --bless wrote; name another with --expected",
            )),
        }
    }

    /// Reads the next case's entry, and fills in the expectations that the case doesn't state
    /// itself.
    pub fn complete(&mut self, id: &str, input: u64, expected: &mut Expected) -> Result<()> {
        let mut read = || {
            let line = self.lines.next()?.ok_or_else(|| format!("it ends before case `{id}`"))?;
            let entry: Entry =
                serde_json::from_slice(line).map_err(|cause| format!("it is damaged ({cause})"))?;
            if entry.id != id {
                return Err(format!("it has case `{}` where the cases have `{id}`", entry.id));
            } else if entry.input != format!("{input:016x}") {
                return Err(format!("case `{id}` had another input when it was saved"));
            } else if entry.exit.is_some()
                && self.results
                    != entry.results.iter().flat_map(|results| results.keys().cloned()).collect()
            {
                return Err("it was saved with other results than the configuration names".into());
            }
            let stdout = data(
                "stdout",
                entry.stdout.map(Into::into),
                entry.stdout_hex.as_deref().map(str::as_bytes),
            )?;
            expected.stdout = expected.stdout.take().or(stdout);
            expected.exit = expected.exit.or(entry.exit);
            for (name, value) in entry.results.into_iter().flatten() {
                expected.results.get_or_insert_default().entry(name).or_insert(value);
            }
            Ok(())
        };
        read().map_err(|problem| {
            Error::at(&self.path, self.lines.number, format!("{problem}; {REMEDY}"))
        })
    }

    /// Fails if the file has more cases than the suite, so that missing cases don't go unnoticed.
    pub fn finish(&mut self) -> Result<()> {
        match self.lines.next() {
            Ok(None) => Ok(()),
            _ => Err(Error::at(
                &self.path,
                self.lines.number,
                format!("it has more cases than the suite; {REMEDY}"),
            )),
        }
    }
}

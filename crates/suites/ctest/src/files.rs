//! The files that a suite writes as it goes, and the lines of its results.

use crate::batch::{Case, Labels, Results};
use crate::verdict::{Status, Verdict};
use crate::{Error, Result};
use serde::{Serialize, Serializer};
use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use warpguard_input::Draft;

/// A file that gets its name only when it is complete, so that a failed run leaves the old one.
pub(crate) struct Output {
    pub path: PathBuf,
    pub writer: BufWriter<File>,
    /// `None` for a pipe or a terminal, which is written directly.
    draft: Option<Draft>,
}

impl Output {
    pub fn create(path: &Path) -> Result<Output> {
        let open = || {
            // If standard output is redirected to a file, opening it again would write from the
            // file's start.
            if path == Path::new("/dev/stdout") {
                return Ok((
                    path.to_owned(),
                    io::stdout().as_fd().try_clone_to_owned()?.into(),
                    None,
                ));
            } else if path.starts_with("/dev/fd")
                || path.metadata().is_ok_and(|file| !file.is_file())
            {
                return Ok((path.to_owned(), File::options().append(true).open(path)?, None));
            }
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let (draft, file) = Draft::create(&path).map_err(|cause| match cause.kind() {
                io::ErrorKind::NotFound => io::Error::other("its folder doesn't exist"),
                _ => cause,
            })?;

            Ok((path, file, Some(draft)))
        };
        let (path, file, draft) = open().map_err(Error::file(path))?;
        Ok(Output { path, writer: BufWriter::with_capacity(1 << 16, file), draft })
    }

    pub fn draft(&self) -> Option<&Path> {
        self.draft.as_ref().map(Draft::path)
    }

    pub fn json(&mut self, line: &impl Serialize) -> Result<()> {
        let written = serde_json::to_writer(&mut self.writer, line).map_err(io::Error::from);
        written.and_then(|()| self.writer.write_all(b"\n")).map_err(Error::file(&self.path))
    }

    pub fn finish(mut self) -> Result<()> {
        self.writer
            .flush()
            .and_then(|()| self.draft.map_or(Ok(()), Draft::commit))
            .map_err(Error::file(&self.path))
    }
}

/// Standard output: as text if it is UTF-8, and in hexadecimal if not.
#[derive(Serialize)]
pub(crate) struct Printed<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_hex: Option<String>,
}

impl Printed<'_> {
    pub fn exact(bytes: &[u8]) -> Printed<'_> {
        let stdout = std::str::from_utf8(bytes).ok().map(Cow::from);
        Printed { stdout_hex: stdout.is_none().then(|| hex::encode(bytes)), stdout }
    }
}

/// A line of the file that `--results` writes.
#[derive(Serialize)]
pub(crate) struct ResultLine<'a> {
    id: &'a str,
    status: Status,
    #[serde(flatten)]
    stdout: Printed<'a>,
    exit: Option<u8>,
    #[serde(skip_serializing_if = "str::is_empty")]
    stderr: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    results: Option<&'a Results>,
    #[serde(flatten, serialize_with = "beside_our_keys")]
    labels: &'a Labels,
}

/// A label that has the name of a key of the result gets `case.` before it.
fn beside_our_keys<S: Serializer>(
    labels: &Labels,
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_map(labels.iter().map(|(name, value)| match name.as_str() {
        "status" | "reason" => (Cow::from(format!("case.{name}")), value),
        _ => (Cow::from(name), value),
    }))
}

impl<'a> ResultLine<'a> {
    pub fn of(case: &'a Case, verdict: &'a Verdict) -> ResultLine<'a> {
        let Verdict { status, reason, outcome, results, .. } = verdict;
        let mut stdout = Printed::exact(&outcome.stdout);
        stdout.stdout.get_or_insert_with(|| String::from_utf8_lossy(&outcome.stdout));
        let stderr = String::from_utf8_lossy(&outcome.stderr);
        ResultLine {
            id: &case.id,
            labels: &case.labels,
            status: *status,
            stdout,
            exit: verdict.exit(),
            stderr,
            reason: reason.as_deref(),
            results: results.as_ref(),
        }
    }
}

//! The files that a suite writes as it goes: results, and JUnit XML.

use crate::batch::Results;
use crate::verdict::{Status, Verdict};
use crate::{Error, Failure, Result, Summary};
use serde::Serialize;
use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// A file that takes its name only when it is whole, so that a failed run leaves the old one.
pub(crate) struct Output {
    path: PathBuf,
    writer: BufWriter<File>,
    /// None for a pipe or a terminal.
    draft: Option<TempPath>,
}

impl Output {
    pub fn create(path: &Path) -> Result<Output> {
        let open = || {
            // Opened anew, a redirected one would be written from its start.
            if path == Path::new("/dev/stdout") {
                return Ok((
                    path.to_owned(),
                    io::stdout().as_fd().try_clone_to_owned()?.into(),
                    None,
                ));
            } else if path.starts_with("/dev/fd") || path.metadata().is_ok_and(|own| !own.is_file())
            {
                return Ok((path.to_owned(), File::options().append(true).open(path)?, None));
            }
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let file = warpguard_files::draft_for(&path).map_err(|own| match own.kind() {
                io::ErrorKind::NotFound => io::Error::other("its folder doesn't exist"),
                _ => own,
            })?;
            let (file, draft) = file.into_parts();
            Ok((path, file, Some(draft)))
        };
        let (path, file, draft) = open().map_err(Error::file(path))?;
        Ok(Output { path, writer: BufWriter::with_capacity(1 << 16, file), draft })
    }

    pub fn draft(&self) -> Option<&Path> {
        self.draft.as_deref()
    }

    pub fn json(&mut self, line: &impl Serialize) -> Result<()> {
        let written = serde_json::to_writer(&mut self.writer, line).map_err(io::Error::from);
        written.and_then(|()| self.writer.write_all(b"\n")).map_err(Error::file(&self.path))
    }

    pub fn finish(mut self) -> Result<()> {
        let rename = |draft: TempPath| draft.persist(&self.path).map_err(|own| own.error);
        self.writer
            .flush()
            .and_then(|()| self.draft.map_or(Ok(()), rename))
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
}

impl<'a> ResultLine<'a> {
    pub fn of(id: &'a str, verdict: &'a Verdict) -> ResultLine<'a> {
        let Verdict { status, reason, outcome, results, .. } = verdict;
        let mut stdout = Printed::exact(&outcome.stdout);
        stdout.stdout.get_or_insert_with(|| String::from_utf8_lossy(&outcome.stdout));
        let stderr = String::from_utf8_lossy(&outcome.stderr);
        ResultLine {
            id,
            status: *status,
            stdout,
            exit: verdict.exit(),
            stderr,
            reason: reason.as_deref(),
            results: results.as_ref(),
        }
    }
}

/// The counts come first in the file, so the cases wait in another.
pub(crate) struct Junit {
    pub output: Output,
    cases: BufWriter<File>,
    suite: String,
}

/// XML has no way to write most control characters.
fn xml(text: &str) -> String {
    let forbidden =
        |own: char| own < ' ' && !"\t\n".contains(own) || matches!(own, '\u{fffe}' | '\u{ffff}');
    quick_xml::escape::escape(text.replace(forbidden, "\u{fffd}")).into_owned()
}

impl Junit {
    pub fn create(path: &Path, suite: &str, folder: &Path) -> Result<Junit> {
        let cases = BufWriter::new(tempfile::tempfile_in(folder).map_err(Error::file(folder))?);
        Ok(Junit { output: Output::create(path)?, cases, suite: xml(suite) })
    }

    pub fn add(&mut self, id: &str, failure: Option<&Failure>) -> Result<()> {
        let start = format!("    <testcase classname=\"{}\" name=\"{}\"", self.suite, xml(id));
        let written = match failure {
            None => writeln!(self.cases, "{start}/>"),
            Some(Failure { status, reason, details, rerun, .. }) => {
                let tag = if *status == Status::Failed { "failure" } else { "error" };
                let (reason, text) = (
                    xml(reason),
                    xml([details.join("\n"), format!("again: {rerun}")].join("\n").trim_start()),
                );
                writeln!(
                    self.cases,
                    "{start}><{tag} type=\"{status}\" message=\"{reason}\">{text}</{tag}></testcase>"
                )
            }
        };
        written.map_err(Error::file(&self.output.path))
    }

    pub fn finish(self, summary: &Summary) -> Result<()> {
        let Junit { mut output, cases, suite } = self;
        let (errors, time) = (summary.crashed + summary.timeout, summary.seconds.total);
        let counts = format!(
            "name=\"{suite}\" tests=\"{}\" failures=\"{}\" errors=\"{errors}\" time=\"{time:.3}\"",
            summary.cases, summary.failed
        );
        let write = |to: &mut BufWriter<File>| {
            writeln!(
                to,
                "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n  <testsuite {counts}>"
            )?;
            let mut cases = cases.into_inner()?;
            cases.rewind()?;
            io::copy(&mut cases, to)?;
            writeln!(to, "  </testsuite>\n</testsuites>")
        };
        write(&mut output.writer).map_err(Error::file(&output.path))?;
        output.finish()
    }
}

//! Writes a suite's results as JUnit XML.

use crate::batch::Case;
use crate::files::Output;
use crate::{CrossCheck, Error, Failure, Outcome, Result, Status, Summary};
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

/// Of a longer stream, this many bytes of its start and of its end are kept.
const KEPT_BYTES: usize = 32 << 10;

/// A JUnit file that is being written. Its counts come before its cases, so the cases wait in a
/// temporary file.
pub(crate) struct Junit {
    pub output: Output,
    cases: BufWriter<File>,
    suite: String,
}

/// Escapes text. Most control characters can't be written in XML, and are replaced.
fn text(text: &str) -> String {
    let forbidden = |letter: char| {
        letter < ' ' && !"\t\n\r".contains(letter) || matches!(letter, '\u{fffe}' | '\u{ffff}')
    };
    quick_xml::escape::escape(text.replace(forbidden, "\u{fffd}")).replace('\r', "&#13;")
}

/// Escapes an attribute's value, in which a parser would turn line breaks and tabs into spaces.
fn attribute(value: &str) -> String {
    text(value).replace('\n', "&#10;").replace('\t', "&#9;")
}

fn problem(tag: &str, kind: &str, message: &str, lines: &[String]) -> String {
    format!(
        "<{tag} type=\"{kind}\" message=\"{}\">{}</{tag}>",
        attribute(message),
        text(&lines.join("\n"))
    )
}

fn stream(tag: &str, bytes: &[u8]) -> String {
    let kept = match bytes.len().saturating_sub(2 * KEPT_BYTES) {
        _ if bytes.is_empty() => return String::new(),
        0 => bytes.to_vec(),
        cut => {
            let gap = format!("\n({cut} more bytes)\n");
            [&bytes[..KEPT_BYTES], gap.as_bytes(), &bytes[KEPT_BYTES + cut..]].concat()
        }
    };
    format!("<{tag}>{}</{tag}>", text(&String::from_utf8_lossy(&kept)))
}

impl Junit {
    pub fn create(path: &Path, suite: &str, folder: &Path) -> Result<Junit> {
        let cases = BufWriter::new(tempfile::tempfile_in(folder).map_err(Error::file(folder))?);
        Ok(Junit { output: Output::create(path)?, cases, suite: attribute(suite) })
    }

    fn write_case(&mut self, name: &str, contents: &str) -> Result<()> {
        let start =
            format!("    <testcase classname=\"{}\" name=\"{}\"", self.suite, attribute(name));
        let written = match contents {
            "" => writeln!(self.cases, "{start}/>"),
            _ => writeln!(self.cases, "{start}>{contents}</testcase>"),
        };
        written.map_err(Error::file(&self.output.path))
    }

    pub fn add(&mut self, case: &Case, outcome: &Outcome, failure: Option<&Failure>) -> Result<()> {
        let mut contents = String::new();
        for (name, value) in &case.labels {
            let value = value.as_str().map_or_else(|| value.to_string(), Into::into);
            contents += &format!(
                "<property name=\"{}\" value=\"{}\"/>",
                attribute(name),
                attribute(&value)
            );
        }
        if !contents.is_empty() {
            contents = format!("<properties>{contents}</properties>");
        }
        if let Some(Failure { status, reason, details, rerun, .. }) = failure {
            let tag = if *status == Status::Failed { "failure" } else { "error" };
            let lines = [details, &[format!("again: {rerun}")][..]].concat();
            contents += &problem(tag, &status.to_string(), reason, &lines);
            contents +=
                &(stream("system-out", &outcome.stdout) + &stream("system-err", &outcome.stderr));
        }
        self.write_case(&case.id, &contents)
    }

    /// The comparison with the native build is a test of its own.
    fn add_cross_check(&mut self, check: &CrossCheck) -> Result<()> {
        let mut lines = Vec::new();
        for difference in &check.differences {
            lines.push(format!("case {}: {}", difference.id, difference.reason));
            lines.extend(difference.details.iter().cloned());
        }
        lines.extend(check.explanation.clone());
        let message = format!(
            "the native build differs on {} of {} sampled cases",
            check.differing, check.compared
        );
        let failure = (!check.is_success()).then(|| problem("failure", "failed", &message, &lines));
        self.write_case("--cross-check", &failure.unwrap_or_default())
    }

    /// Reports that the suite could not be run. Otherwise the file of an earlier run would be taken
    /// for this one's.
    pub fn fail(mut self, error: &Error) -> Result<()> {
        self.write_case("the suite", &problem("error", "not run", &error.to_string(), &[]))?;
        self.finish(&Summary { cases: 1, crashed: 1, ..Summary::default() })
    }

    pub fn finish(mut self, summary: &Summary) -> Result<()> {
        let (mut tests, mut failures) = (summary.cases, summary.failed);
        if let Some(check) = &summary.cross_check {
            self.add_cross_check(check)?;
            (tests, failures) = (tests + 1, failures + u64::from(!check.is_success()));
        }
        let Junit { mut output, cases, suite } = self;
        let (errors, time) = (summary.crashed + summary.timeout, summary.seconds.total);
        let counts = format!(
            "name=\"{suite}\" tests=\"{tests}\" failures=\"{failures}\" errors=\"{errors}\" time=\"{time:.3}\""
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

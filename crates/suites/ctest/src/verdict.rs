//! Compares an outcome with what its case expects, and describes the differences.

use crate::batch::{Expected, Results};
use crate::outcome::{Ending, Outcome};
use serde::Serialize;
use serde_json::Value;

const SHOWN_LINES: usize = 4;
/// Of the output of a case that has no diff: its first lines, and its last.
const SHOWN_OUTPUT: [usize; 2] = [5, 15];
const SHOWN_LETTERS: usize = 100;

/// The verdict on a case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Crashed,
    Timeout,
}

/// An outcome, judged against its case's expectations.
pub(crate) struct Verdict<'a> {
    pub status: Status,
    /// Why the case didn't pass. `None` if it did.
    pub reason: Option<String>,
    pub outcome: &'a Outcome,
    /// The decoded results, if the case exited and there is a configuration.
    pub results: Option<Results>,
    /// The expected output, if the case printed something else.
    unmet_stdout: Option<&'a [u8]>,
}

impl<'a> Verdict<'a> {
    /// `usual_exit` is the code that is expected of a case that names none.
    pub fn of(
        outcome: &'a Outcome,
        results: Option<Results>,
        expected: Option<&'a Expected>,
        usual_exit: Option<u8>,
    ) -> Self {
        let verdict = |status, reason: &str| Verdict {
            status,
            reason: Some(reason.into()),
            outcome,
            results: None,
            unmet_stdout: None,
        };
        let code = match &outcome.ending {
            Ending::Exited(code) => *code,
            Ending::Crashed(reason) => {
                // `watch.c` says why it aborts.
                let stderr = String::from_utf8_lossy(&outcome.stderr);
                let cause = stderr.lines().last().and_then(|line| line.strip_prefix("warpguard: "));
                return verdict(Status::Crashed, cause.unwrap_or(reason));
            }
            Ending::TimedOut(reason) => return verdict(Status::Timeout, reason),
        };
        let (mut reasons, mut unmet_stdout) = (Vec::new(), None);
        let wanted_code = expected.and_then(|expected| expected.exit).or(usual_exit);
        if let Some(expected) = expected {
            unmet_stdout = expected.stdout.as_deref().filter(|stdout| *stdout != outcome.stdout);
            reasons.extend(unmet_stdout.map(|_| "the output differs".into()));
        }
        let wrong_code = wanted_code.filter(|wanted| *wanted != code);
        reasons.extend(wrong_code.map(|wanted| format!("the exit code is {code}, not {wanted}")));
        if let Some(expected) = expected {
            for (name, wanted) in expected.results.iter().flatten() {
                reasons.extend(mismatch(
                    name,
                    results.as_ref().and_then(|results| results.get(name)).unwrap_or(&Value::Null),
                    wanted,
                ));
            }
        }
        let status = if reasons.is_empty() { Status::Passed } else { Status::Failed };
        Verdict {
            status,
            reason: (!reasons.is_empty()).then(|| reasons.join("; ")),
            outcome,
            results,
            unmet_stdout,
        }
    }

    /// The exit code, or `None` if the case crashed or timed out.
    pub fn exit(&self) -> Option<u8> {
        if let Ending::Exited(code) = self.outcome.ending { Some(code) } else { None }
    }

    /// A few lines on how the output differs.
    pub fn differences(&self) -> Vec<String> {
        let Some(expected) = self.unmet_stdout else { return Vec::new() };
        let mut lines = diff(expected, &self.outcome.stdout);
        if self.outcome.stdout.strip_suffix(b"\n") == Some(expected) {
            lines.push("only the last line break is missing from the case; in a spreadsheet's cell, Alt+Enter types it".into());
        }
        lines
    }

    /// What the case has printed: standard output, as a diff if it differs, and standard error.
    pub fn details(&self) -> Vec<String> {
        let stdout = match self.unmet_stdout {
            Some(_) => self.differences(),
            None => excerpt("stdout", &self.outcome.stdout),
        };
        [stdout, excerpt("stderr", &self.outcome.stderr)].concat()
    }
}

fn excerpt(stream: &str, bytes: &[u8]) -> Vec<String> {
    let (text, [first, last]) = (String::from_utf8_lossy(bytes), SHOWN_OUTPUT);
    let lines: Vec<&str> = text.lines().collect();
    let left_out = first..lines.len().saturating_sub(last).max(first);
    let show = |(at, line): (usize, &&str)| match left_out.contains(&at) {
        false => Some(format!("{stream}: {}", shorten(line, 2 * SHOWN_LETTERS))),
        true => (at == first).then(|| format!("({} more lines)", left_out.len())),
    };
    lines.iter().enumerate().filter_map(show).collect()
}

fn shorten(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or(text.into(), |(end, _)| format!("{}…", &text[..end]))
}

/// Describes the first place where two values differ, or returns `None` if they are equal. 2 and
/// 2.0 are equal.
fn mismatch(name: &str, found: &Value, wanted: &Value) -> Option<String> {
    match (found, wanted) {
        (Value::Number(a), Value::Number(b))
            if (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64() =>
        {
            None
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            let differing = a.iter().zip(b).enumerate().filter(|(_, (a, b))| a != b);
            differing.filter_map(|(at, (a, b))| mismatch(&format!("{name}[{at}]"), a, b)).next()
        }
        (Value::Object(a), Value::Object(b)) if a.keys().eq(b.keys()) => {
            a.iter().find_map(|(key, member)| mismatch(&format!("{name}.{key}"), member, &b[key]))
        }
        _ if found == wanted => None,
        (Value::Null, _) => Some(format!("`{name}` was never reached")),
        _ => {
            let [found, wanted] =
                [found, wanted].map(|value| shorten(&value.to_string(), SHOWN_LETTERS));
            Some(format!("`{name}` is {found}, not {wanted}"))
        }
    }
}

fn diff(expected: &[u8], found: &[u8]) -> Vec<String> {
    let same = expected.iter().zip(found).take_while(|(a, b)| a == b).count();
    let text = |bytes| std::str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let Some((old, new)) = text(expected).zip(text(found)) else {
        let window = |sign, bytes: &[u8]| {
            let digits: String =
                bytes[same..].iter().take(16).map(|byte| format!(" {byte:02x}")).collect();
            format!("{sign}{digits} ({} bytes in all)", bytes.len())
        };
        return vec![
            format!("from byte {same}, - expected, + found:"),
            window('-', expected),
            window('+', found),
        ];
    };
    let start = expected[..same].iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
    let [mut old, mut new] =
        [old, new].map(|text| text[start..].split_inclusive('\n').collect::<Vec<_>>());
    while !old.is_empty() && old.last() == new.last() {
        _ = (old.pop(), new.pop());
    }
    let line = 1 + expected[..start].iter().filter(|byte| **byte == b'\n').count();
    let mut lines = vec![format!("from line {line}, - expected, + found:")];
    for (sign, all) in [('-', old), ('+', new)] {
        for (at, text) in all.iter().take(SHOWN_LINES).enumerate() {
            // Of a long line, the part around the difference.
            let skip = if at == 0 {
                text.floor_char_boundary((same - start).saturating_sub(SHOWN_LETTERS / 2))
            } else {
                0
            };
            lines.push(format!(
                "{sign} {}{:?}",
                if skip > 0 { "…" } else { "" },
                shorten(&text[skip..], SHOWN_LETTERS)
            ));
        }
        lines.extend(
            (all.len() > SHOWN_LINES)
                .then(|| format!("{sign} and {} more lines", all.len() - SHOWN_LINES)),
        );
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_diff_shows_only_what_differs() {
        assert_eq!(
            diff(b"a\nb\nc\n", b"a\nB \nc\n"),
            ["from line 2, - expected, + found:", r#"- "b\n""#, r#"+ "B \n""#]
        );
        assert_eq!(diff(b"a\n", b"a\nb")[1..], [r#"+ "b""#]);
        assert_eq!(
            diff(b"\0\x01", b"\0\x02\x03")[1..],
            ["- 01 (2 bytes in all)", "+ 02 03 (3 bytes in all)"]
        );
    }

    #[test]
    fn a_mismatch_names_its_member() {
        let found = json!([{"x": 2.0, "y": 1}, {"x": 3.0, "y": 1}]);
        assert_eq!(mismatch("p", &found, &json!([{"x": 2, "y": 1}, {"x": 3, "y": 1}])), None);
        assert_eq!(
            mismatch("p", &found, &json!([{"x": 2, "y": 1}, {"x": 3, "y": 4}])).unwrap(),
            "`p[1].y` is 1, not 4"
        );
        assert!(mismatch("n", &json!(u64::MAX), &json!(u64::MAX - 1)).is_some());
    }
}

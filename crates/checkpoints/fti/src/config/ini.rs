//! The syntax of FTI's configuration file. It is read by hand, since it is also rewritten with its comments in place.

use std::ops::Range;

pub enum Content {
    /// The key is in lower case.
    Assignment {
        key: String,
        value: String,
    },
    Other(String),
}

/// A line with content: blank lines, comments and section headers are skipped. A backslash at its
/// end joins the next one to it.
pub struct Line {
    pub number: usize,
    /// The name of the line's section, in lower case. Empty before the first section.
    pub section: String,
    pub content: Content,
    bytes: Range<usize>,
}

fn content(line: &str) -> Content {
    let Some((key, value)) = line.split_once('=') else { return Content::Other(line.into()) };
    let value = value.trim();
    let quoted = ['"', '\'']
        .into_iter()
        .find_map(|quote| Some(value.strip_prefix(quote)?.split_once(quote)?.0));
    let value = quoted.or(value.split(['#', ';']).next()).unwrap_or_default();
    Content::Assignment { key: key.trim().to_lowercase(), value: value.trim().into() }
}

pub fn lines(text: &[u8]) -> Vec<Line> {
    let (mut lines, mut section, mut joined) = (Vec::new(), String::new(), String::new());
    let (mut start, mut end) = (0, 0);
    let physical = text.split_inclusive(|byte| *byte == b'\n').flat_map(|line| {
        let has_crlf = line.ends_with(b"\r\n");
        line.split_inclusive(move |byte| *byte == b'\r' && !has_crlf)
    });
    for (bytes, number) in physical.zip(1..) {
        end += bytes.len();
        joined += String::from_utf8_lossy(bytes).trim_end();
        if joined.ends_with('\\') && end < text.len() {
            joined.pop();
            continue;
        }
        let line = joined.trim_start_matches('\u{feff}').trim();
        if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            section = name.trim().to_lowercase();
        } else if !line.is_empty() && !line.starts_with(['#', ';']) {
            lines.push(Line {
                number,
                section: section.clone(),
                content: content(line),
                bytes: start..end,
            });
        }
        (start, joined) = (end, String::new());
    }
    lines
}

/// The integer at the start of a value, and the rest. It is read as by C's `strtol` with base 0,
/// except that 08 and 09 are decimal.
pub fn integer(text: &str) -> Option<(i64, &str)> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', digit, ..] if digit.is_ascii_hexdigit() => (16, &unsigned[2..]),
        [b'0', b'0'..=b'7', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let (digits, rest) =
        digits.split_at(digits.find(|digit: char| !digit.is_digit(radix)).unwrap_or(digits.len()));
    let value = i64::from_str_radix(digits, radix).ok()?;
    Some((if text.starts_with('-') { -value } else { value }, rest))
}

/// As [`integer`], but it may have a fraction or an exponent.
pub fn number(text: &str) -> Option<(f64, &str)> {
    let len = text
        .find(|letter: char| !letter.is_ascii_digit() && !"+-.eE".contains(letter))
        .unwrap_or(text.len());
    let decimal =
        (1..=len.min(64)).rev().find_map(|len| Some((text[..len].parse().ok()?, &text[len..])));
    match integer(text) {
        Some((value, rest))
            if decimal.is_none_or(|(_, after): (f64, &str)| after.len() >= rest.len()) =>
        {
            Some((value as f64, rest))
        }
        _ => decimal,
    }
}

/// Reads a boolean: 0, or text that starts with 1, `on`, `off`, or the first letter of yes, no, true
/// or false.
pub fn truth(text: &str) -> Option<bool> {
    match (integer(text), text.to_lowercase().as_bytes()) {
        (Some((value @ 0..=1, _)), _) => Some(value == 1),
        (_, [b'1' | b'y' | b't', ..] | [b'o', b'n', ..]) => Some(true),
        (_, [b'n' | b'f', ..] | [b'o', b'f', b'f', ..]) => Some(false),
        _ => None,
    }
}

/// Sets these values in one section, and leaves all other bytes as they are. Missing keys are added
/// at the end.
pub fn with_values(text: &[u8], section: &str, values: &[(&str, &str)]) -> Vec<u8> {
    let (mut out, mut copied, mut missing) = (Vec::new(), 0, values.to_vec());
    for line in lines(text).into_iter().filter(|line| line.section.eq_ignore_ascii_case(section)) {
        let Content::Assignment { key, value: old } = &line.content else { continue };
        let Some((_, new)) = values.iter().find(|(wanted, _)| wanted == key) else { continue };
        let bytes = &text[line.bytes.clone()];
        let rest = bytes.splitn(2, |byte| *byte == b'=').last().unwrap_or_default();
        let start = rest.iter().take_while(|byte| b" \t\"'".contains(byte)).count();
        let end = if rest[start..].starts_with(old.as_bytes()) {
            start + old.len()
        } else {
            rest.trim_ascii_end().len().max(start)
        };
        let offset = line.bytes.end - rest.len();
        out.extend([&text[copied..offset + start], new.as_bytes()].concat());
        copied = offset + end;
        missing.retain(|(wanted, _)| wanted != key);
    }
    out.extend(&text[copied..]);
    if !missing.is_empty() {
        out.extend(format!("\n[{section}]\n").bytes());
        missing.iter().for_each(|(key, value)| out.extend(format!("{key} = {value}\n").bytes()));
    }
    out
}

//! Cases as CSV with a header.

use super::quotes::{StrictQuotes, refused_line};
use super::{CaseDraft, Lines, MAX_LINE, Problem, Source, data, exit_code, labels, require_utf8};
use serde_json::Value;
use std::io::{Read, Take};

const NAMES: [&str; 9] =
    ["id", "args", "arg1", "stdin", "stdin_hex", "stdout", "stdout_hex", "exit", "result.NAME"];
/// The header must be among the first this many lines that aren't blank. Lines above it are titles,
/// and are ignored.
const MAX_HEADER_LINE: usize = 20;
/// A row that is appended to the file. If a quote is never closed, this row ends up inside its
/// cell, which shows the mistake.
const END_MARKER: &[u8] = b"\n\0end\n";

#[derive(PartialEq)]
enum Column {
    Id,
    /// Split as a shell would.
    Args,
    Arg(usize),
    Stdin {
        hex: bool,
    },
    Stdout {
        hex: bool,
    },
    Exit,
    Result(String),
    Label(String),
    Unnamed,
}

fn column(name: &str) -> Option<Column> {
    let (name, lower) = (name.trim(), name.trim().to_ascii_lowercase());
    Some(match lower.as_str() {
        "" => Column::Unnamed,
        "id" => Column::Id,
        "args" => Column::Args,
        "stdin" | "stdin_hex" => Column::Stdin { hex: lower.ends_with("hex") },
        "stdout" | "stdout_hex" => Column::Stdout { hex: lower.ends_with("hex") },
        "exit" => Column::Exit,
        _ if lower.starts_with("result.") => Column::Result(name["result.".len()..].into()),
        _ => Column::Arg(
            lower.strip_prefix("arg")?.parse().ok().filter(|number| (1..=4096).contains(number))?,
        ),
    })
}

pub(super) struct Rows {
    reader: csv::Reader<Take<Box<dyn Read + Send>>>,
    row: csv::ByteRecord,
    columns: Vec<Column>,
    header_line: u64,
    /// Whether the lines end in CRLF. Line breaks inside cells then do too.
    crlf: bool,
    /// Whether the header has a space after each separator. If so, the first space of each cell is
    /// dropped.
    spaced: bool,
}

fn builder(delimiter: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

fn cells(line: &[u8], delimiter: u8) -> Option<Vec<String>> {
    let row = builder(delimiter).from_reader(line).byte_records().next()?.ok()?;
    Some(row.iter().map(|cell| String::from_utf8_lossy(cell).into()).collect())
}

impl Rows {
    pub fn new(mut lines: Lines) -> Result<Rows, (u64, Problem)> {
        let mut titles = Vec::new();
        for _ in 0..MAX_HEADER_LINE {
            let line = lines.next().map(|line| line.map(<[u8]>::to_vec));
            let Some(line) = line.map_err(|problem| (lines.number, problem))? else { break };
            let split = |delimiter| {
                let names = cells(&line, delimiter)?;
                let known = names
                    .iter()
                    .filter(|name| column(name).is_some_and(|column| column != Column::Unnamed));
                Some((known.count(), delimiter, names))
            };
            let best = [b'|', b'\t', b';', b',']
                .into_iter()
                .filter_map(split)
                .max_by_key(|candidate| candidate.0);
            let Some((1.., delimiter, names)) = best else {
                titles.push((lines.number, line));
                continue;
            };
            let is_filled = |cell: &&String| !cell.trim().is_empty();
            let is_row = |row: Vec<String>| {
                row.len() == names.len() && row.iter().filter(is_filled).count() > 1
            };
            if let Some((number, _)) =
                titles.iter().find(|(_, title)| cells(title, delimiter).is_some_and(is_row))
            {
                return Err((*number, "this row has the cells of a case, but stands above the header; move it, or delete it".into()));
            }
            let (mut columns, header_line) = (Vec::new(), lines.number);
            let at_header = |problem| (header_line, problem);
            std::io::copy(&mut StrictQuotes::new(&line[..], delimiter), &mut std::io::sink())
                .map_err(|cause| at_header(cause.to_string()))?;
            for name in &names {
                let label = || {
                    labels::check("column", name, &NAMES)
                        .map(|()| Column::Label(name.trim().into()))
                };
                let column = column(name).map_or_else(label, Ok).map_err(at_header)?;
                if column != Column::Unnamed && columns.contains(&column) {
                    return Err(at_header(format!("there are two columns `{name}`; keep one")));
                }
                columns.push(column);
            }
            if columns.contains(&Column::Args)
                && columns.iter().any(|column| matches!(column, Column::Arg(_)))
            {
                return Err((
                    header_line,
                    "give arguments either in `args` or in `arg1`, `arg2` and so on".into(),
                ));
            }
            let (crlf, reader) = (
                lines.line.ends_with(b"\r\n"),
                builder(delimiter).from_reader(
                    (Box::new(StrictQuotes::new(lines.reader.chain(END_MARKER), delimiter))
                        as Box<dyn Read + Send>)
                        .take(0),
                ),
            );
            let spaced = names.len() > 1 && names[1..].iter().all(|name| name.starts_with(' '));
            return Ok(Rows {
                reader,
                row: csv::ByteRecord::new(),
                columns,
                header_line,
                crlf,
                spaced,
            });
        }
        Err((1, format!("there is no header; it names columns such as {}", NAMES.join(", "))))
    }

    /// Reads a row into `self.row`, and sets `draft.line`. Returns `false` at the end.
    fn next_row(&mut self, draft: &mut CaseDraft) -> Result<bool, Problem> {
        self.reader.get_mut().set_limit(MAX_LINE as u64);
        let more = self.reader.read_byte_record(&mut self.row);
        // The reader stands behind the row, or just before the LF of its CRLF.
        let inside = self.row.as_slice().iter().filter(|byte| **byte == b'\n').count() as u64;
        let start = self.row.position().map_or(1, csv::Position::line);
        let is_open = self.row.as_slice().ends_with(END_MARKER);
        let from_end =
            (self.reader.position().line() + u64::from(self.crlf)).saturating_sub(inside + 1);
        let refused = more.as_ref().err().and_then(refused_line);
        draft.line = self.header_line + refused.unwrap_or(start.max(from_end));
        if self.reader.get_ref().limit() == 0 {
            return Err(format!("a row can have {} MiB; is a quote missing?", MAX_LINE >> 20));
        }
        if is_open {
            return Err("a quote isn't closed".into());
        }
        Ok(more.map_err(|cause| cause.to_string())?
            && self.row.as_slice() != END_MARKER.trim_ascii())
    }

    /// A cell's bytes, with the file's line breaks turned into LF.
    fn text(&self, cell: &[u8]) -> Vec<u8> {
        let kept = |at: &usize| !(self.crlf && cell[*at..].starts_with(b"\r\n"));
        (0..cell.len()).filter(kept).map(|at| cell[at]).collect()
    }
}

impl Source for Rows {
    fn read(&mut self, draft: &mut CaseDraft) -> Result<bool, Problem> {
        loop {
            if !self.next_row(draft)? {
                return Ok(false);
            }
            // Spreadsheets leave empty rows. Where rows have no IDs, such a row may as well be a case.
            if !self.row.as_slice().trim_ascii().is_empty() {
                break;
            } else if !self.columns.contains(&Column::Id) {
                return Err("all its cells are empty; delete the row, or if it is a case, add a column `id`".into());
            }
        }
        require_utf8(self.row.as_slice())?;
        let named = self
            .columns
            .iter()
            .rposition(|column| *column != Column::Unnamed)
            .map_or(0, |last| last + 1);
        if self.row.len() < named {
            return Err(format!("it has {} cells, and the header has {named}", self.row.len()));
        }
        let (mut arguments, mut stdin, mut stdout) = (Vec::new(), [None; 2], [None; 2]);
        for (at, cell) in self.row.iter().enumerate() {
            let cell = match cell.strip_prefix(b" ").filter(|_| self.spaced && at > 0) {
                Some([b'"', ..]) => {
                    return Err(format!(
                        "cell {} has a space before its quote, which makes that text; remove the space",
                        at + 1
                    ));
                }
                rest => rest.unwrap_or(cell),
            };
            let trimmed = String::from_utf8_lossy(cell.trim_ascii());
            match self.columns.get(at).unwrap_or(&Column::Unnamed) {
                Column::Stdin { hex } => stdin[usize::from(*hex)] = Some(cell),
                Column::Stdout { hex } => stdout[usize::from(*hex)] = Some(cell),
                Column::Arg(number) if !cell.is_empty() => {
                    arguments.resize(arguments.len().max(*number), Vec::new());
                    arguments[number - 1] = self.text(cell);
                }
                _ if trimmed.is_empty() => {}
                Column::Arg(_) => {}
                Column::Id => draft.id = Some(trimmed.into()),
                Column::Args => {
                    arguments = shlex::bytes::split(&escape_comments(&self.text(cell)))
                        .ok_or("a quote in `args` isn't closed")?
                }
                Column::Exit => {
                    let code = trimmed
                        .parse()
                        .map_err(|_| format!("`exit` is `{trimmed}`, not a whole number"))?;
                    draft.expected.exit = Some(exit_code(code)?);
                }
                Column::Result(name) => {
                    let value =
                        serde_json::from_str(&trimmed).unwrap_or(Value::String(trimmed.into()));
                    draft.expected.results.get_or_insert_default().insert(name.clone(), value);
                }
                Column::Label(name) => {
                    let text = String::from_utf8_lossy(&self.text(cell.trim_ascii())).into();
                    draft.labels.push((name.clone(), Value::String(text)));
                }
                Column::Unnamed => {
                    return Err(format!(
                        "cell {} has no name in the header; quote a cell that holds the separator",
                        at + 1
                    ));
                }
            }
        }
        arguments.iter().try_for_each(|argument| draft.argument(argument))?;
        // Of two columns for one thing, the empty one doesn't count.
        let either = |name, [text, hex]: [Option<&[u8]>; 2]| {
            let hex =
                hex.map(<[u8]>::trim_ascii).filter(|digits| !digits.is_empty() || text.is_none());
            data(
                name,
                text.filter(|cell| !cell.is_empty() || hex.is_none()).map(|cell| self.text(cell)),
                hex,
            )
        };
        draft.stdin = either("stdin", stdin)?.unwrap_or_default();
        draft.expected.stdout = either("stdout", stdout)?;
        Ok(true)
    }
}

/// Keeps a word that starts with `#` from being taken for a shell comment, by putting empty quotes
/// before it.
fn escape_comments(text: &[u8]) -> Vec<u8> {
    let (mut out, mut quote) = (Vec::new(), None);
    for (at, &byte) in text.iter().enumerate() {
        let before = at.checked_sub(1).map(|at| text[at]);
        match (byte, quote) {
            (b'#', None) if before.is_none_or(|previous| previous.is_ascii_whitespace()) => {
                out.extend(b"''")
            }
            (b'"' | b'\'', None) if before != Some(b'\\') => quote = Some(byte),
            (_, Some(open)) if byte == open && (open == b'\'' || before != Some(b'\\')) => {
                quote = None
            }
            _ => {}
        }
        out.push(byte);
    }
    out
}

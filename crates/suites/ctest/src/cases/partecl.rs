//! ParTeCL's test file: an ID, a column for each value, and `<` before each piece of standard input.

use super::{CaseDraft, Lines, Problem, Source};
use crate::batch::MAX_INPUT;
use crate::config::Interface;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub(super) struct Tests<'a> {
    pub lines: Lines,
    pub interface: &'a Interface,
    /// Files are named from here.
    pub folder: PathBuf,
}

/// Takes the next column off `rest`, and says whether it was quoted.
fn column(rest: &mut &[u8]) -> Result<(Vec<u8>, bool), Problem> {
    let Some(inside) = rest.strip_prefix(b"\"") else {
        let (word, after) =
            rest.split_at(rest.iter().position(u8::is_ascii_whitespace).unwrap_or(rest.len()));
        *rest = after.trim_ascii_start();
        return Ok((word.to_vec(), false));
    };
    let mut text = Vec::new();
    *rest = inside;
    loop {
        match *rest {
            [] => return Err("a quote isn't closed".into()),
            [b'"', next, ..] if !next.is_ascii_whitespace() && *next != b'<' => {
                return Err(
                    "text follows a closing quote; a quote inside a string is written \\\"".into(),
                );
            }
            [b'"', after @ ..] => {
                *rest = after.trim_ascii_start();
                return Ok((text, true));
            }
            [b'\\', byte @ (b'"' | b'\\'), after @ ..] | [byte, after @ ..] => {
                text.push(*byte);
                *rest = after;
            }
        }
    }
}

impl Tests<'_> {
    fn parse(&self, line: &[u8], draft: &mut CaseDraft) -> Result<(), Problem> {
        let (mut rest, mut columns, mut stdin) = (line.trim_ascii(), Vec::new(), Vec::new());
        draft.id = Some(String::from_utf8_lossy(&column(&mut rest)?.0).into());
        while !rest.is_empty() {
            let Some(after) = rest.strip_prefix(b"<") else {
                columns.push(column(&mut rest)?.0);
                continue;
            };
            rest = after.trim_ascii_start();
            let (mut piece, quoted) = column(&mut rest)?;
            if !quoted {
                let path = self.folder.join(OsStr::from_bytes(&std::mem::take(&mut piece)));
                let read = std::fs::File::open(&path)
                    .and_then(|file| file.take(MAX_INPUT as u64 + 1).read_to_end(&mut piece));
                read.map_err(|cause| {
                    format!("{}: {cause}; text after `<` needs quotes", path.display())
                })?;
            }
            if !quoted && self.interface.files_hold_values() {
                let mut values = piece.trim_ascii();
                while !values.is_empty() {
                    columns.push(column(&mut values)?.0);
                }
                continue;
            }
            // The program reads one stream, in which a string is a line and a file is its bytes.
            stdin.extend(piece.iter().chain(quoted.then_some(&b'\n')));
        }
        let (arguments, values) = self.interface.arrange(&columns)?;
        arguments.iter().try_for_each(|argument| draft.argument(argument))?;
        let words =
            || columns.iter().flat_map(|column| column.iter().chain(&[0])).copied().collect();
        draft.values = (!values.is_empty()).then(|| (values.len(), words()));
        draft.stdin = [values, stdin].concat();
        Ok(())
    }
}

impl Source for Tests<'_> {
    fn read(&mut self, draft: &mut CaseDraft) -> Result<bool, Problem> {
        loop {
            let line = self.lines.next().map(|line| line.map(<[u8]>::to_vec));
            draft.line = self.lines.number;
            match line? {
                None => return Ok(false),
                Some(line) if line.trim_ascii_start().starts_with(b"#") => {}
                Some(line) => return self.parse(&line, draft).map(|()| true),
            }
        }
    }
}

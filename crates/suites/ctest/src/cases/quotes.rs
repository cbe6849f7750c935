//! Refuses text after a closing quote in CSV.
//!
//! The `csv` crate adds such text to the cell. A forgotten quote would then join the rows up to the
//! next one, and their cases would vanish.

use std::io::{self, Read};

#[derive(Debug, thiserror::Error)]
#[error(
    "text follows a closing quote; is a quote missing in this row? A quote inside a quoted cell is written twice"
)]
struct StrayText {
    /// Where the cell's quote opens, counted from 1.
    line: u64,
}

/// The line of the cell that [`StrictQuotes`] has refused, if that is the cause of this error.
pub(super) fn refused_line(error: &csv::Error) -> Option<u64> {
    let csv::ErrorKind::Io(cause) = error.kind() else { return None };
    Some(cause.get_ref()?.downcast_ref::<StrayText>()?.line)
}

#[derive(Clone, Copy)]
enum QuoteState {
    CellStart,
    PlainCell,
    QuotedCell,
    /// After a quote in a quoted cell, which either closes it or is the first of two.
    Quote,
    Error,
}

/// A reader that fails at text after a closing quote. It first returns the bytes before that text,
/// so the error is reported for the right row.
pub(super) struct StrictQuotes<R> {
    reader: R,
    delimiter: u8,
    state: QuoteState,
    line: u64,
    /// The line on which the last quoted cell starts.
    opened: u64,
}

impl<R: Read> StrictQuotes<R> {
    pub fn new(reader: R, delimiter: u8) -> StrictQuotes<R> {
        StrictQuotes { reader, delimiter, state: QuoteState::CellStart, line: 1, opened: 1 }
    }

    fn refusal(&self) -> io::Error {
        io::Error::other(StrayText { line: self.opened })
    }
}

impl<R: Read> Read for StrictQuotes<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if matches!(self.state, QuoteState::Error) {
            return Err(self.refusal());
        }
        let len = self.reader.read(buffer)?;
        for (at, &byte) in buffer[..len].iter().enumerate() {
            self.line += u64::from(byte == b'\n');
            self.state = match (self.state, byte) {
                (QuoteState::QuotedCell, b'"') => QuoteState::Quote,
                (QuoteState::QuotedCell, _) | (QuoteState::Quote, b'"') => QuoteState::QuotedCell,
                (QuoteState::CellStart, b'"') => {
                    self.opened = self.line;
                    QuoteState::QuotedCell
                }
                _ if [self.delimiter, b'\n', b'\r'].contains(&byte) => QuoteState::CellStart,
                (QuoteState::Quote, _) => {
                    self.state = QuoteState::Error;
                    return if at > 0 { Ok(at) } else { Err(self.refusal()) };
                }
                _ => QuoteState::PlainCell,
            };
        }
        Ok(len)
    }
}

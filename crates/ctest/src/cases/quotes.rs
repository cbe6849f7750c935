//! Refuses text after a closing quote in CSV.
//!
//! The `csv` crate adds such text to the cell. A forgotten quote would then join the rows up to the
//! next one, and their cases would vanish.

use std::io::{self, Read};

pub(super) const PROBLEM: &str = "text follows a closing quote; is a quote missing in this row? A quote inside a quoted cell is written twice";

#[derive(Clone, Copy)]
enum Within {
    Nothing,
    PlainCell,
    QuotedCell,
    /// After a quote in a quoted cell, which either closes it or is the first of two.
    Quote,
    Error,
}

/// Gives the bytes before the misplaced text, and then fails. So the error comes with its own row.
pub(super) struct Strict<R> {
    reader: R,
    delimiter: u8,
    within: Within,
}

impl<R: Read> Strict<R> {
    pub fn new(reader: R, delimiter: u8) -> Strict<R> {
        Strict { reader, delimiter, within: Within::Nothing }
    }
}

impl<R: Read> Read for Strict<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if matches!(self.within, Within::Error) {
            return Err(io::Error::other(PROBLEM));
        }
        let len = self.reader.read(buffer)?;
        for (at, &byte) in buffer[..len].iter().enumerate() {
            self.within = match (self.within, byte) {
                (Within::QuotedCell, b'"') => Within::Quote,
                (Within::QuotedCell, _) | (Within::Nothing | Within::Quote, b'"') => {
                    Within::QuotedCell
                }
                _ if [self.delimiter, b'\n', b'\r'].contains(&byte) => Within::Nothing,
                (Within::Quote, _) => {
                    self.within = Within::Error;
                    return if at > 0 { Ok(at) } else { Err(io::Error::other(PROBLEM)) };
                }
                _ => Within::PlainCell,
            };
        }
        Ok(len)
    }
}

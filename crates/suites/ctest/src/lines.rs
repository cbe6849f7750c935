//! Reads a text file line by line, without holding it in memory.

use crate::batch::MAX_INPUT;
use std::io::{BufRead, BufReader, Read};

/// The longest line. It has room for a case's input and its expected output in hexadecimal.
pub(crate) const MAX_LINE: usize = 4 * MAX_INPUT;

/// The lines of a text in UTF-8, or in UTF-16 if a byte-order mark says so. A file of cases may be
/// larger than memory, so it is decoded as a stream.
pub(crate) struct Lines {
    pub reader: Box<dyn BufRead + Send>,
    /// The latest line, with its line ending.
    pub line: Vec<u8>,
    /// The number of the latest line, from 1.
    pub number: u64,
}

impl Lines {
    pub fn new(bytes: impl Read + Send + 'static) -> Lines {
        let text = encoding_rs_io::DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes);
        Lines {
            reader: Box::new(BufReader::with_capacity(1 << 16, text)),
            line: Vec::new(),
            number: 0,
        }
    }

    /// The next line that isn't blank, without trailing white space. `None` at the end.
    pub fn next(&mut self) -> Result<Option<&[u8]>, String> {
        loop {
            self.line.clear();
            self.number += 1;
            match self.reader.by_ref().take(MAX_LINE as u64).read_until(b'\n', &mut self.line) {
                Err(cause) => return Err(cause.to_string()),
                Ok(0) => return Ok(None),
                Ok(MAX_LINE) => return Err(format!("a line can have {} MiB", MAX_LINE >> 20)),
                Ok(_) if self.line.trim_ascii().is_empty() => {}
                Ok(_) if self.number == 1 && self.line.trim_ascii_end().contains(&b'\r') => {
                    return Err("its lines end in CR alone; save it with LF or CRLF".into());
                }
                Ok(_) => return Ok(Some(self.line.trim_ascii_end())),
            }
        }
    }
}

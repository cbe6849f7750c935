//! Writing a recording as the program runs.

use crate::op::Ending;
use crate::{Error, Header, Op, Refused, Span, frame};
use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use twox_hash::XxHash3_128;

/// Appends operations to a new file. The file can't be opened until it is [sealed](seal).
pub struct Writer {
    path: PathBuf,
    out: BufWriter<File>,
    len: u64,
    /// Where each piece of data was written, by its hash. Equal data is stored only once.
    spans_by_hash: HashMap<u128, Span>,
}

impl Writer {
    /// Starts a recording. Fails if the file exists.
    pub fn create(path: &Path, header: &Header) -> Result<Writer, Error> {
        let start = || {
            let mut out = BufWriter::new(File::create_new(path)?);
            out.write_all(frame::MAGIC)?;
            out.write_all(&frame::VERSION.to_le_bytes())?;
            let len = frame::PREAMBLE as u64;
            let mut writer =
                Writer { path: path.to_owned(), out, len, spans_by_hash: HashMap::new() };
            writer.frame(frame::HEADER, &serde_json::to_vec(header)?)?;
            writer.out.flush()?;
            Ok(writer)
        };
        start().map_err(Error::io(path))
    }

    /// Appends an operation and flushes it, so that it survives however the program ends.
    pub fn append(&mut self, op: &Op<&[u8]>) -> Result<(), Error> {
        let mut append = || {
            let stored = op.try_map(|data| self.data(data))?;
            self.frame(frame::OP, &serde_json::to_vec(&stored)?)?;
            self.out.flush()
        };
        append().map_err(Error::io(&self.path))
    }

    /// Closes the file and seals it.
    pub fn finish(self) -> Result<(), Error> {
        seal(&self.path)
    }

    fn data(&mut self, data: &[u8]) -> io::Result<Span> {
        let hash = XxHash3_128::oneshot(data);
        if let Some(span) = self.spans_by_hash.get(&hash) {
            return Ok(*span);
        }
        let span = Span { at: self.len + frame::HEAD as u64, len: data.len() as u64 };
        self.frame(frame::DATA, data)?;
        self.spans_by_hash.insert(hash, span);
        Ok(span)
    }

    fn frame(&mut self, kind: u8, payload: &[u8]) -> io::Result<()> {
        self.len += (frame::HEAD + payload.len()) as u64;
        frame::write(&mut self.out, kind, payload)
    }
}

/// Marks the file as complete. The process that started the program calls this, once the program
/// has ended successfully.
pub fn seal(path: &Path) -> Result<(), Error> {
    seal_with(path, Vec::new())
}

/// Like [`seal`], and also stores the launches that CUDA has refused.
pub fn seal_with(path: &Path, refused: Vec<Refused>) -> Result<(), Error> {
    let seal = || {
        let ending =
            if refused.is_empty() { Vec::new() } else { serde_json::to_vec(&Ending { refused })? };
        frame::write(&mut OpenOptions::new().append(true).open(path)?, frame::END, &ending)
    };
    seal().map_err(Error::io(path))
}

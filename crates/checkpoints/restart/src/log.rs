//! The log of a program's calls, and of what the device gave it. A manifest has its length and checksum.

use crate::fingerprint::Fingerprint;
use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Take, Write};
use std::path::{Path, PathBuf};
use twox_hash::XxHash3_64;
use warpguard_store::{Checksum, Error, LOG, Result};

/// The tracer stops the program at each write to a file, so the log is written in large pieces.
const BUFFER: usize = 4 << 20;

/// An entry of the log, which is stored as a kind byte and two 64-bit words.
#[derive(Debug, Clone, Copy)]
pub enum Record {
    Call(Fingerprint),
    /// Data that the preceding call has made visible to the host. The bytes follow the record.
    Data {
        address: u64,
        len: u64,
    },
    /// The preceding call has ended.
    End,
    /// The preceding call was a launch which the device refused.
    Refused,
    /// Extra data of this many bytes, which follow the record. It may stand between any two other
    /// records.
    Attachment(Attachment, u64),
}

/// The kinds of extra data. Each value is the kind byte of its record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Attachment {
    /// What kernels have printed.
    Printed = b'K',
    /// New values of one stream of the host's inputs.
    HostInputs = b'H',
    /// The host's pointers in the call that follows.
    Pointers = b'P',
    /// A restart has resumed here, with some of those pointers at other addresses.
    Moved = b'M',
}

/// The log's file. A restart first reads the part that its checkpoint includes, and then appends.
pub struct Log {
    path: PathBuf,
    /// Reads the part of the log that belongs to the checkpoint.
    past: BufReader<Take<File>>,
    /// The bytes of `past` that have not been read.
    left: u64,
    out: BufWriter<File>,
    /// The hash of all that has been read or written. Nothing is written until all of `past` is
    /// read.
    hasher: XxHash3_64,
    len: u64,
}

impl Log {
    /// Opens the log and truncates it to `len` bytes, which are the part to replay.
    pub fn open(folder: &Path, len: u64) -> Result<Log> {
        let path = folder.join(LOG);
        let open = || {
            let mut out = File::options().write(true).create(true).truncate(false).open(&path)?;
            out.set_len(len)?;
            out.seek(SeekFrom::End(0))?;
            Ok((
                BufReader::new(File::open(&path)?.take(len)),
                BufWriter::with_capacity(BUFFER, out),
            ))
        };
        let (past, out) = open().map_err(Error::io(&path))?;
        Ok(Log { hasher: XxHash3_64::new(), path, past, left: len, out, len })
    }

    /// Whether records of the earlier run are left to read.
    pub fn has_past(&self) -> bool {
        self.left > 0
    }

    /// The log's length in bytes.
    pub fn position(&self) -> u64 {
        self.len
    }

    pub fn read(&mut self, data: &mut [u8]) -> Result<()> {
        self.left = self.left.saturating_sub(data.len() as u64);
        self.past.read_exact(data).map_err(Error::io(&self.path))?;
        self.hasher.write(data);
        Ok(())
    }

    pub fn next(&mut self) -> Result<Record> {
        let (mut kind, mut words) = ([0], [[0; 8]; 2]);
        self.read(&mut kind)?;
        self.read(words.as_flattened_mut())?;
        match (&kind, words.map(u64::from_le_bytes)) {
            (b"C", [exact, movable]) => Ok(Record::Call(Fingerprint { exact, movable })),
            (b"D", [address, len]) if len <= self.left => Ok(Record::Data { address, len }),
            (b"E", _) => Ok(Record::End),
            (b"R", _) => Ok(Record::Refused),
            (_, [_, len])
                if let Some(kind) = Attachment::from_repr(kind[0]).filter(|_| len <= self.left) =>
            {
                Ok(Record::Attachment(kind, len))
            }
            _ => Err(self.damaged()),
        }
    }

    pub fn damaged(&self) -> Error {
        Error::io(&self.path)(io::ErrorKind::InvalidData.into())
    }

    /// The next record and its bytes, if it is an attachment.
    pub fn next_attachment(&mut self) -> Result<Option<(Attachment, Vec<u8>)>> {
        let ahead = self.past.fill_buf().map_err(Error::io(&self.path))?;
        if ahead.first().copied().and_then(Attachment::from_repr).is_none() {
            return Ok(None);
        }
        let Record::Attachment(kind, len) = self.next()? else { return Err(self.damaged()) };
        let mut data = vec![0; len as usize];
        self.read(&mut data).map(|()| Some((kind, data)))
    }

    /// Passes over the next record, and any data of it.
    pub fn skip(&mut self) -> Result<()> {
        if let Record::Data { len, .. } = self.next()? {
            let skipped = io::copy(&mut (&mut self.past).take(len), &mut io::sink());
            self.left -= skipped.map_err(Error::io(&self.path))?;
        }
        Ok(())
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        self.hasher.write(data);
        self.len += data.len() as u64;
        self.out.write_all(data).map_err(Error::io(&self.path))
    }

    pub fn append(&mut self, record: Record) -> Result<()> {
        let (kind, words) = match record {
            Record::Call(call) => (b"C", [call.exact, call.movable]),
            Record::Data { address, len } => (b"D", [address, len]),
            Record::End => (b"E", [0, 0]),
            Record::Refused => (b"R", [0, 0]),
            Record::Attachment(kind, len) => (&[kind as u8], [0, len]),
        };
        self.write(kind)?;
        self.write(words.map(u64::to_le_bytes).as_flattened())
    }

    pub fn append_data(&mut self, address: u64, data: &[u8]) -> Result<()> {
        self.append(Record::Data { address, len: data.len() as u64 })?;
        self.write(data)
    }

    /// Appends an attachment, unless `data` is empty.
    pub fn attach(&mut self, kind: Attachment, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        self.append(Record::Attachment(kind, data.len() as u64))?;
        self.write(data)
    }

    /// Makes the log durable, and returns its checksum for a manifest.
    pub fn sync(&mut self) -> Result<Checksum> {
        self.out
            .flush()
            .and_then(|()| self.out.get_ref().sync_data())
            .map_err(Error::io(&self.path))?;
        Ok(Checksum { len: self.len, hash: self.hasher.finish() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only a GPU refuses a launch this late, so the committed checkpoint has no such record.
    const VERSION_1: &[u8] = b"C\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\
        R\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
        D\0\x01\0\0\0\0\0\0\x03\0\0\0\0\0\0\0abc\
        E\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

    #[test]
    fn every_record_of_version_1_is_read() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(LOG), VERSION_1).unwrap();
        let (mut log, mut data) =
            (Log::open(folder.path(), VERSION_1.len() as u64).unwrap(), [0; 3]);
        assert!(matches!(log.next(), Ok(Record::Call(Fingerprint { exact: 1, movable: 2 }))));
        assert!(matches!(log.next(), Ok(Record::Refused)));
        assert!(matches!(log.next(), Ok(Record::Data { address: 256, len: 3 })));
        log.read(&mut data).unwrap();
        assert!(matches!(log.next(), Ok(Record::End)));
        assert_eq!((&data, log.has_past()), (b"abc", false));
    }
}

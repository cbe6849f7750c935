//! The framing of the file: a magic number, a version, and checksummed frames.

use std::io::{self, Read, Write};
use std::path::Path;
use twox_hash::XxHash3_64;

pub const MAGIC: &[u8; 8] = b"WGREC\0\r\n";
/// The format version that this release writes.
pub const VERSION: u32 = 2;
/// The size of the magic number and the version, after which the first frame starts.
pub const PREAMBLE: usize = MAGIC.len() + 4;
/// The size of a frame's head: a kind byte, the payload's length and the payload's checksum.
pub const HEAD: usize = 17;

/// The most bytes in a header or an operation. Data has no limit.
pub const MAX_JSON: usize = 256 << 20;

// The kinds of frames.
pub const HEADER: u8 = b'H';
pub const DATA: u8 = b'D';
pub const OP: u8 = b'O';
pub const END: u8 = b'E';

/// Whether the file starts with the magic number, or with as much of it as the file is long. The
/// rest of the file is not checked.
pub fn has_magic(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    std::fs::File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    Ok(!start.is_empty() && MAGIC.starts_with(&start))
}

fn checksum(kind: u8, payload: &[u8]) -> [u8; 8] {
    XxHash3_64::oneshot_with_seed(kind.into(), payload).to_le_bytes()
}

pub fn write(out: &mut impl Write, kind: u8, payload: &[u8]) -> io::Result<()> {
    out.write_all(&[kind])?;
    out.write_all(&(payload.len() as u64).to_le_bytes())?;
    out.write_all(&checksum(kind, payload))?;
    out.write_all(payload)
}

/// The result of reading one frame.
pub enum Frame<'a> {
    Whole {
        kind: u8,
        payload: &'a [u8],
    },
    /// The bytes end before the frame does.
    Cut,
    /// The checksum is wrong.
    Damaged,
}

/// The frame at the start of `bytes`.
pub fn read(bytes: &[u8]) -> Frame<'_> {
    let parts = || {
        let (&kind, rest) = bytes.split_first()?;
        let (len, rest) = rest.split_first_chunk()?;
        let (sum, rest) = rest.split_first_chunk::<8>()?;
        Some((kind, sum, rest.get(..usize::try_from(u64::from_le_bytes(*len)).ok()?)?))
    };
    match parts() {
        Some((kind, sum, payload)) if *sum == checksum(kind, payload) => {
            Frame::Whole { kind, payload }
        }
        Some(_) => Frame::Damaged,
        None => Frame::Cut,
    }
}

//! Helpers for working with users' files: reads with a size limit, text decoding, atomic writes,
//! folder locks, and suggestions for misspelt names.

mod drafts;
mod locks;
mod names;
mod process_tag;
#[cfg(feature = "formats")]
mod text;
#[cfg(feature = "formats")]
pub mod toml;

pub use drafts::{Draft, scratch_in, write_atomically};
pub use locks::{Claim, LOCK, claim, has_locks, is_marked_by_another, lock};
pub use names::{closest, list, suggest};
#[cfg(feature = "formats")]
pub use text::{InvalidBytes, decode_ptx, decode_text, read_text};

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

/// Reads a whole file of at most `limit` bytes, which must be a whole number of MiB. A larger file
/// is refused without being read. A pipe is refused as soon as it has exceeded the limit.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    if file.metadata()?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
    {
        let problem = format!("it is over the limit of {} MiB; is it the right file?", limit >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
    }
    Ok(bytes)
}

/// Whether two files have the same bytes. Neither is held in memory as a whole.
pub fn have_same_content(one: &Path, other: &Path) -> io::Result<bool> {
    let open = |path| File::open(path).map(|file| BufReader::with_capacity(1 << 16, file));
    let (mut one, mut other) = (open(one)?, open(other)?);
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let len = left.len().min(right.len());
        if len == 0 || left[..len] != right[..len] {
            return Ok(left.is_empty() && right.is_empty());
        }
        one.consume(len);
        other.consume(len);
    }
}

/// Fails if one of a command's `outputs` is also an input or another output. Devices such as
/// `/dev/stdout` may be given more than once.
pub fn require_distinct<P: AsRef<Path>>(
    inputs: impl IntoIterator<Item = P>,
    outputs: impl IntoIterator<Item = P>,
) -> Result<(), String> {
    let place = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    let mut taken: Vec<_> = inputs.into_iter().map(|path| place(path.as_ref())).collect();
    for path in outputs {
        let path = path.as_ref();
        if taken.contains(&place(path)) && !path.starts_with("/dev") {
            return Err(format!(
                "{} is given for two things, and would be overwritten; choose another name",
                path.display()
            ));
        }
        taken.push(place(path));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_stops_at_its_limit() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        assert_eq!(read(file.path(), 1 << 20).unwrap().len(), 1 << 20);
        file.as_file().set_len((1 << 20) + 1).unwrap();
        for path in [file.path(), Path::new("/dev/zero")] {
            assert!(read(path, 1 << 20).unwrap_err().to_string().contains("limit of 1 MiB"));
        }
    }
}

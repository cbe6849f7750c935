//! Turns the bytes of a user's file into text.

use std::io;
use std::path::Path;

const MAX_TEXT: u64 = 64 << 20;

/// UTF-8, or what a byte-order mark says; and whether it has bytes that are neither.
fn decode(bytes: &[u8]) -> io::Result<(String, bool)> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if text.trim_end_matches('\0').contains('\0') {
        return Err(not_text());
    }
    Ok((text.into_owned(), is_damaged))
}

fn not_text() -> io::Error {
    io::Error::other("it is not UTF-8 text; if it is text, save it again as UTF-8")
}

/// Reads a text file, such as a plan or a workload.
pub fn read_text(path: &Path) -> io::Result<String> {
    let (text, is_damaged) = decode(&crate::read(path, MAX_TEXT)?)?;
    if is_damaged { Err(not_text()) } else { Ok(text) }
}

/// Only comments and the names of sources can be more than ASCII, so any encoding of those serves.
pub fn decode_ptx(bytes: &[u8]) -> io::Result<String> {
    decode(bytes).map(|(text, _)| text)
}

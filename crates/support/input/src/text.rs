//! Turns the bytes of a user's file into text.

use std::io;
use std::path::Path;

const MAX_TEXT: u64 = 64 << 20;

/// What [`decode_text`] does with bytes that are not valid in the text's encoding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InvalidBytes {
    Refuse,
    /// They become U+FFFD, the replacement character.
    Replace,
}

/// Decodes UTF-8, or UTF-16 if a byte-order mark says so. The mark is removed.
///
/// A zero before the end of the text is always refused: the file is binary, or is UTF-16 with no mark.
pub fn decode_text(bytes: &[u8], invalid: InvalidBytes) -> io::Result<String> {
    let (text, _, has_invalid_bytes) = encoding_rs::UTF_8.decode(bytes);
    let is_binary = text.trim_end_matches('\0').contains('\0');
    if is_binary || has_invalid_bytes && invalid == InvalidBytes::Refuse {
        return Err(io::Error::other(
            "it is not UTF-8 text; if it is text, save it again as UTF-8",
        ));
    }
    Ok(text.into_owned())
}

/// Reads a text file, such as a plan or a workload.
pub fn read_text(path: &Path) -> io::Result<String> {
    decode_text(&crate::read(path, MAX_TEXT)?, InvalidBytes::Refuse)
}

/// Decodes PTX. Only its comments and the names of its sources can be other than ASCII, so invalid
/// bytes do no harm.
pub fn decode_ptx(bytes: &[u8]) -> io::Result<String> {
    decode_text(bytes, InvalidBytes::Replace)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str) -> Vec<u8> {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    #[test]
    fn a_byte_order_mark_chooses_the_encoding() {
        for bytes in ["né".into(), "\u{feff}né".into(), utf16("\u{feff}né")] {
            assert_eq!(decode_text(&bytes, InvalidBytes::Refuse).unwrap(), "né");
        }
        assert!(decode_text(&utf16("no mark"), InvalidBytes::Replace).is_err());
    }

    #[test]
    fn invalid_bytes_are_refused_or_replaced() {
        assert!(decode_text(b"n\xe9", InvalidBytes::Refuse).is_err());
        assert_eq!(decode_text(b"n\xe9", InvalidBytes::Replace).unwrap(), "n\u{fffd}");
    }
}

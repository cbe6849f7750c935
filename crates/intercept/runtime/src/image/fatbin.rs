//! Fat binaries: a header, then entries that each hold PTX or machine code for one architecture.

use super::field;
use std::borrow::Cow;
use std::io::Read;

pub const MAGIC: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();
pub const HEADER: usize = 16;
const ENTRY_HEADER: usize = 64;
const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
const SPECIFIC: u64 = 0x10_0000;
const FAMILY: u64 = 0x20_0000;
/// An entry that claims to unpack to more than this is damaged.
const LARGEST: u64 = 1 << 31;

/// What an entry holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Ptx,
    Machine,
    Other,
}

/// Whether code uses features that later GPUs may lack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Features {
    Baseline,
    /// It is for `sm_100f` or the like, and runs within that major version.
    Family,
    /// It is for `sm_90a` or the like, and runs on that architecture alone.
    Specific,
}

impl Features {
    /// The letter after the number in an architecture's name.
    pub fn suffix(self) -> &'static str {
        ["", "f", "a"][self as usize]
    }
}

#[derive(Debug, Clone)]
pub struct Entry<'a> {
    pub code: Code,
    /// 90 for `sm_90`.
    pub architecture: u32,
    /// For PTX, its ISA version.
    pub version: (u32, u32),
    /// For PTX, the options of `ptxas` that the driver is to compile it with.
    pub options: String,
    flags: u64,
    /// The size of the payload after decompression.
    unpacked: u64,
    payload: Cow<'a, [u8]>,
}

/// The size of the whole fat binary, from its header.
pub fn size(header: &[u8]) -> Option<u64> {
    let size = field(header, 6, 2)?.checked_add(field(header, 8, 8)?)?;
    (header.starts_with(&MAGIC) && size >= HEADER as u64).then_some(size)
}

/// The entries of the fat binary at the start of `bytes`; `None` if it is damaged.
pub fn entries(bytes: &[u8]) -> Option<Vec<Entry<'_>>> {
    let mut rest = bytes.get(field(bytes, 6, 2)? as usize..size(bytes)? as usize)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let (header, body) = rest.split_at_checked(field(rest, 4, 4)? as usize)?;
        let (payload, after) = body.split_at_checked(field(header, 8, 8)? as usize)?;
        let flags = field(header.get(..ENTRY_HEADER)?, 40, 8)?;
        let packed = flags & (LZ4 | ZSTD) != 0;
        let code = match field(header, 0, 2)? {
            1 => Code::Ptx,
            2 => Code::Machine,
            _ => Code::Other,
        };
        entries.push(Entry {
            code,
            options: if code == Code::Ptx { options(header)? } else { String::new() },
            architecture: field(header, 28, 4)? as u32,
            version: (field(header, 26, 2)? as u32, field(header, 24, 2)? as u32),
            flags,
            unpacked: field(header, 56, 8)?,
            payload: if packed { payload.get(..field(header, 16, 4)? as usize)? } else { payload }
                .into(),
        });
        rest = after;
    }
    Some(entries)
}

/// The options of `ptxas` in an entry's header. A field there points to their offset and length.
fn options(header: &[u8]) -> Option<String> {
    let at = field(header, 20, 4)? as usize;
    if at == 0 {
        return Some(String::new());
    }
    let (start, len) = (field(header, at, 4)? as usize, field(header, at + 4, 4)? as usize);
    Some(String::from_utf8_lossy(header.get(start..)?.get(..len)?).replace('\0', " "))
}

/// The fat binaries that lie one after another in a section of a program.
pub fn all_in(mut section: &[u8]) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while let Some(start) = section.windows(MAGIC.len()).position(|bytes| bytes == MAGIC) {
        let rest = &section[start..];
        let Some(parts) = size(rest).and_then(|size| rest.split_at_checked(size as usize)) else {
            break;
        };
        found.push(parts.0);
        section = parts.1;
    }
    found
}

impl Entry<'_> {
    pub fn features(&self) -> Features {
        match self.flags {
            flags if flags & SPECIFIC != 0 => Features::Specific,
            flags if flags & FAMILY != 0 => Features::Family,
            _ => Features::Baseline,
        }
    }

    /// Whether PTX for this entry's architecture compiles for a device of the given one.
    pub fn compiles_for(&self, architecture: u32) -> bool {
        let within = match self.features() {
            Features::Specific => self.architecture == architecture,
            Features::Family => self.architecture / 10 == architecture / 10,
            Features::Baseline => true,
        };
        within && self.architecture <= architecture
    }

    /// Whether machine code for this entry's architecture runs on a device of the given one.
    pub fn runs_on(&self, architecture: u32) -> bool {
        self.compiles_for(architecture) && self.architecture / 10 == architecture / 10
    }

    /// Copies the payload, so that the entry outlives the program's buffer.
    pub fn into_owned(self) -> Entry<'static> {
        Entry { payload: Cow::Owned(self.payload.into_owned()), ..self }
    }

    /// The decompressed payload, or `None` if it is damaged.
    pub fn unpack(&self) -> Option<Vec<u8>> {
        if self.flags & (LZ4 | ZSTD) == 0 {
            return Some(self.payload.to_vec());
        }
        if self.unpacked > LARGEST {
            return None;
        }
        if self.flags & LZ4 != 0 {
            // The decoder allocates the whole size that it is given. No byte of LZ4 stands for more
            // than 255, so a damaged size can be capped.
            let most = (self.unpacked as usize).min(255 * self.payload.len());
            return lz4_flex::block::decompress(&self.payload, most).ok();
        }
        let mut bytes = Vec::new();
        let decoder = ruzstd::decoding::StreamingDecoder::new(&self.payload[..]).ok()?;
        decoder.take(self.unpacked).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    /// The payload up to its first zero.
    pub fn text(&self) -> Option<String> {
        let bytes = self.unpack()?;
        Some(String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?).into_owned())
    }
}

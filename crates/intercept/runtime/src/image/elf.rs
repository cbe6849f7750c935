//! The sections of a little-endian ELF64 file: a cubin or a host program. Nothing is trusted.

use super::field;

pub const MAGIC: &[u8; 4] = b"\x7fELF";
pub const HEADER: usize = 64;
const NO_BITS: u64 = 8;

#[derive(Debug, Clone, Copy)]
pub struct Section<'a> {
    pub name: &'a str,
    pub data: &'a [u8],
}

/// Where the file's two tables end, from its header alone. In a cubin nothing comes after them.
pub fn tables_end(header: &[u8]) -> Option<u64> {
    let end = |start, entry, count| {
        field(header, start, 8)?.checked_add(field(header, entry, 2)? * field(header, count, 2)?)
    };
    Some(end(32, 54, 56)?.max(end(40, 58, 60)?))
}

/// `None` if it is no such file, or is damaged.
pub fn sections(file: &[u8]) -> Option<Vec<Section<'_>>> {
    if !file.starts_with(MAGIC) || file.get(4..6)? != [2, 1] {
        return None;
    }
    let table = file.get(field(file, 40, 8)? as usize..)?;
    let entry = |index: u64| table.get((index * field(file, 58, 2)?) as usize..);
    let data = |entry: &[u8]| match field(entry, 4, 4)? {
        NO_BITS => Some(&[][..]),
        _ => file.get(field(entry, 24, 8)? as usize..)?.get(..field(entry, 32, 8)? as usize),
    };
    let section = |index| {
        let names = data(entry(field(file, 62, 2)?)?)?;
        let name = string(names, field(entry(index)?, 0, 4)?)?;
        Some(Section { name, data: data(entry(index)?).unwrap_or_default() })
    };
    (0..field(file, 60, 2)?).map(section).collect()
}

/// The string that starts at `offset` in a string table.
pub fn string(table: &[u8], offset: u64) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(table.get(offset as usize..)?).ok()?.to_str().ok()
}

/// The names of the functions that a cubin has code for.
pub fn functions<'a>(sections: &[Section<'a>]) -> Vec<&'a str> {
    sections.iter().filter_map(|section| section.name.strip_prefix(".text.")).collect()
}

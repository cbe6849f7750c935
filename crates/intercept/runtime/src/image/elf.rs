//! Reads little-endian ELF64 files, which are cubins or host programs. Any may be damaged.

use object::LittleEndian;
use object::elf::{DT_NEEDED, ELFMAG, FileHeader64};
use object::read::elf::{Dyn, FileHeader, NoteIterator, SectionHeader, SectionTable};

type Header = FileHeader64<LittleEndian>;

pub const MAGIC: &[u8; 4] = &ELFMAG;
/// The size of the file's header.
pub const HEADER: usize = size_of::<Header>();

#[derive(Debug, Clone, Copy)]
pub struct Section<'a> {
    pub name: &'a str,
    /// Empty if the section takes no room in the file, or lies outside it.
    pub data: &'a [u8],
}

/// The start of a file as a header, unchecked. `None` if it is too short.
pub(super) fn header(file: &[u8]) -> Option<&Header> {
    Some(object::from_bytes(file).ok()?.0)
}

/// Where the tables of segments and of sections end, from the file's header alone. In a cubin
/// nothing comes after them.
pub fn tables_end(file: &[u8]) -> Option<u64> {
    let (header, endian) = (header(file)?, LittleEndian);
    let end = |start: u64, entry_size: u16, count: u16| {
        start.checked_add(u64::from(entry_size) * u64::from(count))
    };
    let segments = end(header.e_phoff(endian), header.e_phentsize(endian), header.e_phnum(endian));
    let sections = end(header.e_shoff(endian), header.e_shentsize(endian), header.e_shnum(endian));
    Some(segments?.max(sections?))
}

fn section_table(file: &[u8]) -> Option<SectionTable<'_, Header>> {
    let header = Header::parse(file).ok()?;
    header.sections(header.endian().ok()?, file).ok()
}

/// The file's sections, or `None` if it is no little-endian ELF64 file or is damaged.
pub fn sections(file: &[u8]) -> Option<Vec<Section<'_>>> {
    let table = section_table(file)?;
    let section = |header| {
        let name = str::from_utf8(table.section_name(LittleEndian, header).ok()?).ok()?;
        Some(Section { name, data: header.data(LittleEndian, file).unwrap_or_default() })
    };
    table.iter().map(section).collect()
}

/// The shared libraries that a program names, or `None` if it has no readable dynamic section.
pub fn needed_libraries(file: &[u8]) -> Option<Vec<&str>> {
    let table = section_table(file)?;
    let (entries, strings_index) = table.dynamic(LittleEndian, file).ok()??;
    let strings = table.strings(LittleEndian, file, strings_index).ok()?;
    let needed = entries.iter().filter(|entry| entry.tag32(LittleEndian) == Some(DT_NEEDED));
    let names = needed.filter_map(|entry| entry.string(LittleEndian, strings).ok());
    Some(names.filter_map(|name| str::from_utf8(name).ok()).collect())
}

/// The contents of the notes in the first section that has one of these names.
pub(super) fn notes<'a>(file: &'a [u8], names: &[&str]) -> Vec<&'a [u8]> {
    const ALIGNMENT: u64 = 4;
    let section = sections(file).into_iter().flatten().find(|found| names.contains(&found.name));
    let data = section.map_or(&[][..], |section| section.data);
    let mut notes = NoteIterator::<Header>::new(LittleEndian, ALIGNMENT, data).ok();
    std::iter::from_fn(|| Some(notes.as_mut()?.next().ok()??.desc())).collect()
}

/// The string that starts at `offset` in a string table.
pub(super) fn string(table: &[u8], offset: u64) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(table.get(offset as usize..)?).ok()?.to_str().ok()
}

/// The cubin at an address, or `None` if something else is there.
///
/// # Safety
/// `start` must point to a whole cubin, or to other data that is at least as long as a C string.
pub unsafe fn cubin_at<'a>(start: *const u8) -> Option<&'a [u8]> {
    // SAFETY: the magic number is compared a byte at a time, and the header tells the length.
    unsafe {
        let is_cubin = (0..MAGIC.len()).all(|at| *start.add(at) == MAGIC[at]);
        let len = tables_end(is_cubin.then(|| std::slice::from_raw_parts(start, HEADER))?)?;
        (len < isize::MAX as u64).then(|| std::slice::from_raw_parts(start, len as usize))
    }
}

/// The names of the functions that a cubin has code for.
pub fn functions<'a>(sections: &[Section<'a>]) -> Vec<&'a str> {
    sections.iter().filter_map(|section| section.name.strip_prefix(".text.")).collect()
}

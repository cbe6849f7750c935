//! Numbers the source lines that checks can name.

use super::text::number_after;
use std::collections::HashMap;
use warpguard_wasm::shadow::SECTION;

/// The lines of all of a module's sources.
#[derive(Default)]
pub(crate) struct Places {
    numbers: HashMap<Vec<u8>, usize>,
    /// Each as `file:line`, ended by a zero.
    list: Vec<u8>,
}

impl Places {
    /// The custom section that tells the translator of the checks, to be added to the module.
    pub fn section(&self) -> Vec<u8> {
        let contents = [&[SECTION.len() as u8], SECTION.as_bytes(), &self.list].concat();
        // The size is in LEB128, with all five bytes.
        let size =
            (0..5).map(|at| (contents.len() >> (7 * at)) as u8 & 0x7f | u8::from(at < 4) << 7);
        [0].into_iter().chain(size).chain(contents.iter().copied()).collect()
    }

    /// The number of the line that an instruction comes from, counted from 1.
    pub(super) fn number(&mut self, instruction: &str, metadata: &Metadata) -> Option<usize> {
        let (place, next) = (metadata.place(instruction)?, self.numbers.len() + 1);
        Some(*self.numbers.entry(place).or_insert_with_key(|place| {
            self.list.extend(place.iter().chain(&[0]));
            next
        }))
    }
}

/// The debug information of one source: the text of each node, by its number.
pub(super) struct Metadata<'a>(HashMap<u32, &'a str>);

impl<'a> Metadata<'a> {
    pub fn of(ir: &'a str) -> Metadata<'a> {
        let node = |line: &'a str| {
            let (number, text) = line.strip_prefix('!')?.split_once(" = ")?;
            Some((number.parse().ok()?, text))
        };
        Metadata(ir.lines().filter_map(node).collect())
    }

    fn place(&self, instruction: &str) -> Option<Vec<u8>> {
        let follow = |text: &str, key| self.0.get(&number_after(text, key)?).copied();
        let location = follow(instruction, "!dbg !")?;
        let line = number_after(location, "line: ").filter(|line| *line > 0)?;
        let file = follow(follow(location, "scope: !")?, "file: !")?;
        Some([unescape(file.split('"').nth(1)?), format!(":{line}").into()].concat())
    }
}

fn unescape(text: &str) -> Vec<u8> {
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
    while let Some(byte) = rest.split_off_first() {
        match (byte, rest.get(..2).and_then(|digits| hex::decode(digits).ok())) {
            (b'\\', Some(decoded)) => {
                bytes.extend(decoded);
                rest = &rest[2..];
            }
            (b'\\', None) => bytes.extend(rest.split_off_first()),
            _ => bytes.push(*byte),
        }
    }
    bytes
}

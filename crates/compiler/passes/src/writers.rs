//! Makes a kernel note which launch last wrote each word of memory, and whose words it reads. From
//! this, a campaign finds the unread launches.
//!
//! Launches are numbered from 1. A map beside the memory has the number of each word's writer, or 0
//! if no launch wrote it. A table has a [`Record`] for each launch, with an *entry* for each later
//! launch that used its words. In place of a record for 0, the table has the number of the running
//! launch.

use crate::Prepared;
use crate::global_accesses::{self, AccessPass};
use std::ops::Range;
use warpguard_ir::{
    Access, Address, Base, Builder, Instruction, Label, Reg, Type, at, op, unless, when,
};

/// The bytes that have one writer, and the size of that writer's number.
pub const WORD: u64 = 4;

/// A record starts with the latest launch of each [`Use`], 4 bytes each. These are the offsets of
/// the rest: whether the launch stored anything, how many entries were made, and the entries.
const WROTE: i64 = 8;
const COUNT: i64 = 12;
const ENTRIES: i64 = 16;
const MOST_ENTRIES: u32 = (Record::SIZE as u32 - ENTRIES as u32) / 4;

/// The number of the running launch, and the address of its record.
const RUNNING: Reg = Reg::reserved("writer_running", Type::B32);
const RUNNING_RECORD: Reg = Reg::reserved("writer_record", Type::B64);

/// Where the traced memory, the map and the table lie.
pub struct Layout {
    /// Accesses outside it are left alone.
    pub memory: Range<u64>,
    /// How far the map lies above the memory.
    pub map_offset: u64,
    pub table: u64,
    /// Whether loads are traced, which a single launch doesn't need.
    pub loads: bool,
}

/// What a later launch does with a word. An entry has this in its highest bit.
#[derive(Clone, Copy)]
enum Use {
    Reads,
    WritesPart,
}

/// What became of one launch's stores. Launches are counted from 0 here.
pub struct Record {
    pub wrote: bool,
    pub readers: Vec<usize>,
    /// The launches that wrote only a part of one of its words.
    pub partial_writers: Vec<usize>,
    /// There were more of both than it has room for.
    pub incomplete: bool,
}

impl Record {
    pub const SIZE: u64 = 64;

    pub fn from_bytes(bytes: &[u8]) -> Record {
        let word = |offset: i64| u32::from_le_bytes(bytes.as_chunks().0[offset as usize / 4]);
        let entries = |kind: Use| {
            let all = (0..word(COUNT).min(MOST_ENTRIES))
                .map(|index| word(ENTRIES + 4 * i64::from(index)));
            let of_kind = all.filter(|entry| entry >> 31 == kind as u32);
            of_kind.filter_map(|entry| ((entry << 1 >> 1) as usize).checked_sub(1)).collect()
        };
        Record {
            wrote: word(WROTE) != 0,
            readers: entries(Use::Reads),
            partial_writers: entries(Use::WritesPart),
            incomplete: word(COUNT) > MOST_ENTRIES,
        }
    }
}

/// Adds the tracing. The kernel must be one that the sandbox accepts, so that all its accesses are
/// known.
pub fn trace_writers(prepared: Prepared, layout: &Layout) -> Prepared {
    Prepared::new(global_accesses::apply(layout, prepared.into_module()))
}

impl AccessPass for Layout {
    const NAME: &'static str = "writer";

    fn enter(&self, code: &mut Builder) {
        let table = code.compute(op!(Mov.U64, self.table));
        code.push(op!(Ld.Global.U32, RUNNING, at(table, 0)));
        code.push(op!(Mad.Wide.U32, RUNNING_RECORD, RUNNING, Record::SIZE, self.table));
    }

    fn access(
        &self,
        code: &mut Builder,
        instruction: &Instruction,
        access: &Access,
    ) -> Option<Reg> {
        // A narrow register holds an address in shared or local memory.
        let is_narrow = matches!(access.address.base, Base::Reg(base) if base.bits() != 64);
        let bytes = access.bytes.filter(|_| !is_narrow && (access.writes() || self.loads))?;
        let done = code.label();
        if let Some(predicate) = instruction.predicate {
            code.push_if(!predicate, op!(Bra, done));
        }
        trace(code, access, bytes.into(), self, done);
        code.place(done);
        None
    }
}

/// Notes one access, or goes to `done` if it lies outside the traced memory.
fn trace(code: &mut Builder, access: &Access, bytes: u64, layout: &Layout, done: Label) {
    let start = access.address.offset.wrapping_sub(layout.memory.start as i64);
    let within = match access.address.base {
        Base::Zero => code.compute(op!(Mov.U64, start)),
        base => code.compute(op!(Add.S64, base, start)),
    };
    let size = layout.memory.end - layout.memory.start;
    let inside = code.compute(op!(Setp.Lt.U64, within, size));
    code.push_if(unless(inside), op!(Bra, done));
    let first = code.compute(op!(And.B64, within, -(bytes.max(WORD) as i64)));
    code.push(op!(Add.S64, first, first, layout.memory.start + layout.map_offset));
    for offset in (0..bytes as i64).step_by(WORD as usize) {
        let writer_address = at(first, offset);
        if access.reads() {
            note_use(code, writer_address, Use::Reads, layout);
        } else if bytes < WORD {
            note_use(code, writer_address, Use::WritesPart, layout);
        }
        if access.writes() {
            code.push(op!(St.Global.U32, writer_address, RUNNING));
        }
    }
    if access.writes() {
        code.push(op!(St.Global.U32, at(RUNNING_RECORD, WROTE), 1));
    }
}

/// Enters the running launch in the record of the word's writer, once.
fn note_use(code: &mut Builder, writer_address: Address, kind: Use, layout: &Layout) {
    let done = code.label();
    let skip_if_running = |code: &mut Builder, launch: Reg| {
        let same = code.compute(op!(Setp.Eq.U32, launch, RUNNING));
        code.push_if(when(same), op!(Bra, done));
    };
    let writer = code.compute(op!(Ld.Global.U32, writer_address));
    // A word that no launch has written needs no entry, like one that this launch wrote.
    let by_host = code.compute(op!(Setp.Eq.U32, writer, 0));
    code.push(op!(Selp.B32, writer, RUNNING, writer, by_host));
    skip_if_running(code, writer);
    let record = code.compute(op!(Mad.Wide.U32, writer, Record::SIZE, layout.table));
    let latest = at(record, 4 * kind as i64);
    // Most threads find the entry made, and need no atomic.
    let seen = code.compute(op!(Ld.Global.U32, latest));
    skip_if_running(code, seen);
    code.push(op!(Atom.Global.Exch.B32, seen, latest, RUNNING));
    skip_if_running(code, seen);
    let index = code.compute(op!(Atom.Global.Add.U32, at(record, COUNT), 1));
    code.push(op!(Min.U32, index, index, MOST_ENTRIES - 1));
    code.push(op!(Mad.Wide.U32, record, index, 4, record));
    let entry = code.compute(op!(Or.B32, RUNNING, (kind as u32) << 31));
    code.push(op!(St.Global.U32, at(record, ENTRIES), entry));
    code.place(done);
}

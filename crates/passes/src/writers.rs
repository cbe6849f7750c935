//! Makes a kernel note which launch last wrote each word of memory, and whose words it reads.
//!
//! Launches are numbered from 1. A map beside the memory has the number of each word's writer, or 0. A
//! table has a [`Record`] for each launch; in place of one for 0, it has the number of the running launch.

use crate::build::{Code, op, unless, when};
use crate::extract::definitions_mut;
use std::ops::Range;
use warpguard_ptx::analysis::Declarations;
use warpguard_ptx::{Guard, Instruction, Module, Opcode, Operand, Space, Statement, Type};

/// The bytes that have one writer, and the size of that writer's number.
pub const WORD: u64 = 4;

/// The offsets in a record, after the latest launch of each [`Use`]: whether the launch stored anything,
/// how many entries were made, and the entries.
const WROTE: i64 = 8;
const COUNT: i64 = 12;
const ENTRIES: i64 = 16;
const MOST_ENTRIES: u32 = (Record::SIZE as u32 - ENTRIES as u32) / 4;

const RUNNING: &str = "%wg_running";
const OWN_RECORD: &str = "%wg_own_record";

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
    pub amenders: Vec<usize>,
    /// There were more of both than it has room for.
    pub incomplete: bool,
}

impl Record {
    pub const SIZE: u64 = 64;

    pub fn from_bytes(bytes: &[u8]) -> Record {
        let word = |offset: i64| u32::from_le_bytes(bytes.as_chunks().0[offset as usize / 4]);
        let entries = |kind: Use| {
            let all =
                (0..word(COUNT).min(MOST_ENTRIES)).map(|at| word(ENTRIES + 4 * i64::from(at)));
            let own = all.filter(|entry| entry >> 31 == kind as u32);
            own.filter_map(|entry| ((entry << 1 >> 1) as usize).checked_sub(1)).collect()
        };
        Record {
            wrote: word(WROTE) != 0,
            readers: entries(Use::Reads),
            amenders: entries(Use::WritesPart),
            incomplete: word(COUNT) > MOST_ENTRIES,
        }
    }
}

/// The module must be prepared and guardable, so that it has no other ways to reach memory.
pub fn trace_writers(module: &mut Module, layout: &Layout) {
    for function in definitions_mut(module) {
        let (names, mut code) = (Declarations::of(function), Code::new("writer"));
        code.declare(Type::B32, RUNNING);
        code.declare(Type::B64, OWN_RECORD);
        let table = code.value(Type::B64, op!("mov.u64", layout.table));
        code.push(op!("ld.global.u32", RUNNING, Operand::address(&table, 0)));
        code.push(op!("mad.wide.u32", OWN_RECORD, RUNNING, Record::SIZE, layout.table));
        for statement in function.body.iter().flatten() {
            if let Statement::Instruction(own) = statement
                && let Some(access) =
                    Access::of(own, &names).filter(|own| own.stores || layout.loads)
            {
                access.trace(&mut code, layout);
            }
            code.statement(statement.clone());
        }
        function.body = Some(code.finish());
    }
}

/// An instruction that may reach global memory.
struct Access<'a> {
    guard: &'a Option<Guard>,
    base: Option<&'a str>,
    offset: i64,
    bytes: u64,
    loads: bool,
    stores: bool,
}

impl<'a> Access<'a> {
    fn of(instruction: &'a Instruction, names: &Declarations) -> Option<Access<'a>> {
        use Opcode::*;
        let is_global = matches!(instruction.space(), None | Some(Space::Global));
        let opcode = instruction.opcode();
        let ((base, offset), bytes) = match (opcode, &instruction.operands[..]) {
            (Cp, [_, Operand::Address { base, offset }, Operand::Int(size), ..]) => {
                ((base.as_deref(), *offset), *size as u64)
            }
            (Ld | Ldu | St | Atom | Red, _) if is_global => (
                instruction.address()?,
                u64::from(instruction.ty()?.bytes() * instruction.vector()),
            ),
            _ => return None,
        };
        // A variable or a narrow register is an address in shared or local memory.
        let is_wide =
            base.is_none_or(|name| names.register(name).is_some_and(|ty| ty.bits() == 64));
        let (loads, stores) = (opcode != St, matches!(opcode, St | Atom | Red));
        is_wide.then_some(Access { guard: &instruction.guard, base, offset, bytes, loads, stores })
    }

    fn trace(&self, code: &mut Code, layout: &Layout) {
        let done = code.label();
        if let Some(guard) = self.guard {
            code.guarded(
                Some(Guard { negated: !guard.negated, ..guard.clone() }),
                op!("bra", done),
            );
        }
        let start = self.offset.wrapping_sub(layout.memory.start as i64);
        let within = match self.base {
            Some(base) => code.value(Type::B64, op!("add.s64", base, start)),
            None => code.value(Type::B64, op!("mov.u64", start)),
        };
        let size = layout.memory.end - layout.memory.start;
        let inside = code.value(Type::Pred, op!("setp.lt.u64", within, size));
        code.guarded(unless(&inside), op!("bra", done));
        let first = code.value(Type::B64, op!("and.b64", within, -(self.bytes.max(WORD) as i64)));
        code.push(op!("add.s64", first, first, layout.memory.start + layout.map_offset));
        for offset in (0..self.bytes as i64).step_by(WORD as usize) {
            let cell = Operand::address(&first, offset);
            if self.loads {
                note_use(code, &cell, Use::Reads, layout);
            } else if self.bytes < WORD {
                note_use(code, &cell, Use::WritesPart, layout);
            }
            if self.stores {
                code.push(op!("st.global.u32", cell, RUNNING));
            }
        }
        if self.stores {
            code.push(op!("st.global.u32", Operand::address(OWN_RECORD, WROTE), 1));
        }
        code.place(&done);
    }
}

/// Enters the running launch in the record of the word's writer, once.
fn note_use(code: &mut Code, cell: &Operand, kind: Use, layout: &Layout) {
    let done = code.label();
    let skip_if_running = |code: &mut Code, launch: &str| {
        let same = code.value(Type::Pred, op!("setp.eq.u32", launch, RUNNING));
        code.guarded(when(&same), op!("bra", done));
    };
    let writer = code.value(Type::B32, op!("ld.global.u32", cell));
    let by_host = code.value(Type::Pred, op!("setp.eq.u32", writer, 0));
    code.push(op!("selp.b32", writer, RUNNING, writer, by_host));
    skip_if_running(code, &writer);
    let record = code.value(Type::B64, op!("mad.wide.u32", writer, Record::SIZE, layout.table));
    let latest = Operand::address(&record, 4 * kind as i64);
    // Most threads find the entry made, and need no atomic.
    let seen = code.value(Type::B32, op!("ld.global.u32", latest));
    skip_if_running(code, &seen);
    code.push(op!("atom.global.exch.b32", seen, latest, RUNNING));
    skip_if_running(code, &seen);
    let index =
        code.value(Type::B32, op!("atom.global.add.u32", Operand::address(&record, COUNT), 1));
    code.push(op!("min.u32", index, index, MOST_ENTRIES - 1));
    code.push(op!("mad.wide.u32", record, index, 4, record));
    let entry = code.value(Type::B32, op!("or.b32", RUNNING, (kind as u32) << 31));
    code.push(op!("st.global.u32", Operand::address(&record, ENTRIES), entry));
    code.place(&done);
}

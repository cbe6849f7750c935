//! The run-time checks: tests of accesses against [shadow memory](crate::shadow), updates of it,
//! and tracking of the current source line.

use super::memory::{AccessSize, Location, Region, advance};
use super::value::{Value, signed};
use super::{Emitter, LAST_ACCESS, MEMORY_END, OK};
use crate::abi::Stop;
use crate::calls::Group;
use crate::program::{Intrinsic, Program};
use crate::shadow::{POISON, State};
use warpguard_ir::Type::{B32, B64};
use warpguard_ir::{Address, Operand, Predicate, Reg, ToOperand, Type, at, op, when};
use wasmparser::{MemArg, Operator};

/// The shadow bits that made an access fail, or 0.
const VIOLATION: Reg = Reg::reserved("wasm_violation", B32);
/// The number of the current source line. Only instrumented functions have it.
const PLACE: Reg = Reg::reserved("wasm_place", B32);
/// The source line that was current when the function was called.
const CALLER_PLACE: Reg = Reg::reserved("wasm_caller_place", B32);
/// The distance from a byte to its shadow. Only builds with global memory use it; for others it is a constant.
const DISTANCE: Reg = Reg::reserved("wasm_shadow_distance", B64);

/// Repeats a shadow byte for each byte of the widest access.
const EACH_BYTE: u64 = u64::MAX / 0xff;
/// The states in which a byte has no value.
const WITHOUT_VALUE: u64 = State::Unset as u64 | State::Returned as u64;
/// The shadow bits that forbid any access.
const FORBIDDEN: u64 = !(WITHOUT_VALUE * EACH_BYTE);
/// Those that forbid an access of the source's.
const FORBIDDEN_TO_SOURCE: u64 = FORBIDDEN | (State::Returned as u64 * EACH_BYTE);
/// Functions of the library that don't need the values that they read, and never read more than they
/// are asked to.
const COPIERS: [&str; 3] = ["memcpy", "memmove", "memory.copy"];
/// Those that search a string by the word.
const SCANNERS: [&str; 7] =
    ["strlen", "strlcpy", "memchr", "memccpy", "__strchrnul", "__stpcpy", "__stpncpy"];
/// Up to this many bytes are filled without a loop.
const MAX_UNROLLED: i64 = 64;

/// Whether a function reports its source lines. Those of the C library don't.
pub(super) fn has_places(program: &Program, function: u32) -> bool {
    program.functions[function as usize].code.iter().any(|operator| {
        matches!(operator, Operator::Call { function_index } if matches!(
            program.functions[*function_index as usize].intrinsic,
            Some(Intrinsic::Place | Intrinsic::PlaceOfAccess)
        ))
    })
}

fn aligned_access(bytes: u32) -> MemArg {
    let align = bytes.ilog2() as u8;
    MemArg { align, max_align: align, offset: 0, target: Default::default(), ordering: None }
}

impl Emitter<'_> {
    /// Sets the registers that the checks use, at the start of a group's function.
    pub(super) fn begin_checks(&mut self, group: &Group) {
        if !self.program.layout.checked {
            return;
        }
        self.assign(VIOLATION, 0);
        self.tracks_place = group.members.iter().any(|member| has_places(self.program, *member));
        if self.tracks_place {
            let place = self.state("$place");
            self.assign(PLACE, place);
            self.assign(CALLER_PLACE, place);
        }
        self.load_shadow_distance();
    }

    pub(super) fn load_shadow_distance(&mut self) {
        if self.program.layout.checked && self.build.local.is_none() {
            let end = self.state("$calls_end");
            let distance = self.code.compute(op!(Sub.S32, end, self.program.layout.globals_size));
            self.code.push(op!(Cvt.U64.U32, DISTANCE, distance));
        }
    }

    /// Stores the current source line before a call, so that the callee can report it.
    pub(super) fn publish_place(&mut self) {
        if self.tracks_place {
            self.set_state("$place", PLACE);
        }
    }

    /// Stores the caller's source line again before a return. A caller in the C library, such as
    /// `qsort`, would not do so itself.
    pub(super) fn restore_place(&mut self) {
        if self.tracks_place {
            self.set_state("$place", CALLER_PLACE);
        }
    }

    pub(super) fn set_place(&mut self, arguments: &[Value]) {
        if self.tracks_place {
            self.code.push_if(when(OK), op!(Mov.B32, PLACE, arguments[0]));
        }
        self.needed_bytes = arguments.get(1).map(|bytes| bytes.as_constant().unwrap_or(0) as u8);
        // The checks have added this call and its arguments, so they don't count as the program's steps.
        self.pending_steps = self.pending_steps.saturating_sub(1 + arguments.len() as u32);
    }

    /// Adds the source line and any violation to the first two words of a header.
    pub(super) fn describe_stop(&mut self, reason: Reg, detail: Reg) {
        if !self.program.layout.checked {
            return;
        }
        let violated = when(self.code.compute(op!(Setp.Ne.B32, VIOLATION, 0)));
        self.code.push_if(violated, op!(Mov.B32, reason, Stop::Shadow as u32));
        self.code.push_if(violated, op!(Mov.B32, detail, VIOLATION));
        let place = if self.tracks_place { PLACE } else { self.state("$place") };
        self.code.push(op!(Mad.Lo.U32, reason, place, 256, reason));
    }

    /// The address of the shadow of a byte in the workspace.
    pub(super) fn shadow_of(&mut self, address: Address) -> Address {
        match self.build.local {
            Some(room) => advance(address, self.program.layout.shadow_distance(room)),
            None => at(self.code.compute(op!(Add.S64, address.base, DISTANCE)), address.offset),
        }
    }

    fn shadow_location(&mut self, location: Location) -> Location {
        let address = match location.region {
            Region::Workspace => self.shadow_of(location.address),
            Region::Image => advance(location.address, self.program.layout.initialised),
        };
        Location { address, ..location }
    }

    /// Clears [`OK`] if the shadow has a bit of `mask`.
    fn test_shadow(&mut self, shadows: &[Location], size: AccessSize, mask: u64) {
        let size = AccessSize { piece: size.piece.min(4), ..size };
        for offset in size.piece_offsets() {
            let states = self.code.register(B32);
            if shadows[0].predicate.is_some() {
                self.assign(states, 0);
            }
            self.load_piece(states, size.piece_type(), shadows, offset);
            let mask = (mask >> (8 * offset)) as u32;
            self.code.push_if(when(OK), op!(And.B32, VIOLATION, states, mask));
            self.code.push(op!(Setp.Eq.And.B32, OK, VIOLATION, 0, OK));
        }
    }

    /// The shadow bits that stop a load of the C library.
    fn library_mask(&self, bytes: u32) -> u64 {
        let name = self.program.function_name(self.function);
        match bytes {
            _ if COPIERS.contains(&name) => FORBIDDEN,
            1 => FORBIDDEN | WITHOUT_VALUE,
            // It may read up to three bytes past the end of a string.
            4 if SCANNERS.contains(&name) => 0xff,
            4 => FORBIDDEN & 0xff,
            _ => FORBIDDEN,
        }
    }

    pub(super) fn check_load(&mut self, locations: &[Location], size: AccessSize) {
        let needed = self.needed_bytes.take();
        // Where the C library's access needs no bounds check, it is to one of the library's own variables.
        let is_library_variable = !self.is_instrumented && locations[0].predicate.is_none();
        if !self.program.layout.checked || is_library_variable {
            return;
        }
        let mask = match needed {
            Some(needed) => {
                let unset = std::array::from_fn(|at| (needed >> at & 1) * State::Unset as u8);
                FORBIDDEN_TO_SOURCE | u64::from_le_bytes(unset)
            }
            None if self.is_instrumented => FORBIDDEN,
            None => self.library_mask(size.bytes),
        };
        let shadows: Vec<_> =
            locations.iter().map(|location| self.shadow_location(*location)).collect();
        self.test_shadow(&shadows, size, mask);
    }

    /// Tests a store against the shadow, and marks its bytes as set.
    pub(super) fn check_store(&mut self, location: Location, size: AccessSize) {
        let mask = self.needed_bytes.take().map_or(FORBIDDEN, |_| FORBIDDEN_TO_SOURCE);
        if !self.program.layout.checked {
            return;
        }
        let shadow = self.shadow_location(location);
        if self.is_instrumented || location.predicate.is_some() {
            self.test_shadow(&[shadow], size, mask);
        }
        let zero = self.code.compute(op!(Mov[size.register_type()], 0));
        for offset in size.piece_offsets() {
            let address = advance(shadow.address, offset);
            self.code.push_if(when(OK), op!(St[self.space()][size.piece_type()], address, zero));
        }
    }

    /// Pushes the shadow of the aligned word in which `address` lies.
    pub(super) fn push_state(&mut self, address: Value) {
        let states = self.code.compute(op!(Mov.B32, 0));
        if self.program.layout.checked {
            let word = self.compute(op!(And.B32, address, -4));
            let locations = self.locate_load(word, aligned_access(4));
            let shadows: Vec<_> =
                locations.into_iter().map(|location| self.shadow_location(location)).collect();
            self.load_piece(states, Type::U32, &shadows, 0);
        }
        self.stack.push(states.into());
    }

    /// Marks one byte as unset.
    pub(super) fn unset(&mut self, address: Value) {
        if self.program.layout.checked {
            let location =
                self.check_bounds(address, aligned_access(1), self.program.layout.writable);
            let (shadow, state) = (
                self.shadow_of(location.address),
                self.code.compute(op!(Mov.B32, State::Unset as u32)),
            );
            self.code.push_if(when(OK), op!(St[self.space()].U8, shadow, state));
        }
    }

    /// Sets the shadow of `len` bytes to `state`. Without a state, it marks them as unset and fills
    /// them with [`POISON`]. A range that is misaligned or not writable counts as a failed access.
    pub(super) fn paint(&mut self, address: Value, len: Value, state: Option<Value>) {
        let layout = &self.program.layout;
        if !layout.checked {
            return;
        }
        let unrolled_len = len.as_constant().filter(|len| (0..=MAX_UNROLLED).contains(len));
        if unrolled_len.is_none() {
            self.check_fuel_and_accesses();
        }
        let start = self.copy(address);
        let end = match self.build.local {
            Some(room) => layout.capacity(room).to_operand(),
            None => MEMORY_END.to_operand(),
        };
        self.code.push_if(when(OK), op!(Sub.S32, LAST_ACCESS, start, layout.readable));
        let low_bits = self.code.compute(op!(And.B32, start, 15));
        let available = self.code.compute(op!(Sub.S32, end, start));
        self.code.push(op!(Setp.Eq.And.B32, OK, low_bits, 0, OK));
        self.code.push(op!(Setp.Ge.And.U32, OK, start, layout.writable, OK));
        self.code.push(op!(Setp.Le.And.U32, OK, start, end, OK));
        self.code.push(op!(Setp.Ge.And.U32, OK, available, len, OK));

        let data = at(self.workspace_address(start), layout.workspace_offset(0));
        let shadow_byte = state.unwrap_or(Value::constant(B32, State::Unset as i64));
        let mut fills = vec![(self.shadow_of(data), shadow_byte)];
        fills.extend(state.is_none().then(|| (data, Value::constant(B32, POISON.into()))));
        for (to, byte) in fills {
            let word = self.code.compute(match byte.as_constant() {
                Some(byte) => op!(Mov.B32, u32::from(byte as u8) * 0x0101_0101),
                None => op!(Mul.Lo.U32, byte, 0x0101_0101),
            });
            match unrolled_len {
                Some(len) => self.fill_unrolled(to, len, word),
                None => self.fill_in_loop(to, len, word),
            }
        }
    }

    /// Stores 1, 2, 4, 8 or 16 bytes at once. All four bytes of `word` are the same.
    fn store_repeated(&mut self, predicate: Option<Predicate>, to: Address, bytes: u32, word: Reg) {
        let store = match bytes {
            16 => op!(St[self.space()].V4.B32, to, Operand::vector([word; 4])),
            8 => op!(St[self.space()].V2.B32, to, Operand::vector([word; 2])),
            _ => op!(St[self.space()][Type::unsigned(8 * bytes)], to, word),
        };
        self.code.push_if(predicate, store);
    }

    fn fill_unrolled(&mut self, to: Address, len: i64, word: Reg) {
        let mut filled = 0;
        while filled < len {
            let bytes = 1 << (len - filled).min(16).ilog2();
            self.store_repeated(Some(when(OK)), advance(to, filled), bytes, word);
            filled += i64::from(bytes);
        }
    }

    /// The loop costs the case one step for each 16 bytes.
    fn fill_in_loop(&mut self, to: Address, len: Value, word: Reg) {
        let (cursor, remaining) = (self.code.compute(op!(Mov.B64, to.base)), self.copy(len));
        let done = self.code.skip_unless(when(OK));
        let steps = self.compute(op!(Shr.U32, remaining, 4));
        let steps = self.resize(steps, self.fuel.ty);
        self.code.push(op!(Sub[signed(steps.ty)], self.fuel, self.fuel, steps));
        for bytes in [16, 1] {
            let (repeat, next) = (self.code.label(), self.code.label());
            self.code.place(repeat);
            let is_too_short = self.code.compute(op!(Setp.Lt.U32, remaining, bytes));
            self.code.push_if(when(is_too_short), op!(Bra, next));
            self.store_repeated(None, at(cursor, to.offset), bytes, word);
            self.code.push(op!(Add.S64, cursor, cursor, bytes));
            self.code.push(op!(Sub.S32, remaining, remaining, bytes));
            self.code.push(op!(Bra, repeat));
            self.code.place(next);
        }
        self.code.place(done);
    }
}

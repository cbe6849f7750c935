//! The run-time checks: accesses against the shadow, changes to it, and the current source line.

use super::memory::{Route, at};
use super::{AT, END, Emitter, FUEL, OK, Value, sized};
use crate::calls::Group;
use crate::program::{Intrinsic, Program};
use crate::shadow::{POISON, State};
use warpguard_passes::build::{Arg, unless, when};
use warpguard_passes::op;
use warpguard_ptx::Type::{B32, B64, Pred};
use warpguard_ptx::{Guard, Operand};
use wasmparser::{MemArg, Operator};

/// The shadow bits that made an access fail, or 0.
const VIOLATION: &str = "%violation";
/// The number of the current source line, in functions of the program's own.
const PLACE: &str = "%place";
const CALLER_PLACE: &str = "%caller_place";
/// From a byte to its shadow, in a build that doesn't know the distance.
const DISTANCE: &str = "%distance";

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
/// Up to this many bytes are painted without a loop.
const UNROLLED: i64 = 64;

/// Whether a function names its source lines. Those of the C library don't.
pub(super) fn has_places(program: &Program, function: u32) -> bool {
    program.functions[function as usize].code.iter().any(|operator| {
        matches!(operator, Operator::Call { function_index } if matches!(
            program.functions[*function_index as usize].intrinsic,
            Some(Intrinsic::Place | Intrinsic::PlaceOfAccess)
        ))
    })
}

impl Emitter<'_> {
    pub(super) fn begin_checks(&mut self, group: &Group) {
        if !self.program.layout.checked {
            return;
        }
        self.code.declare(B32, VIOLATION);
        self.code.push(op!("mov.b32", VIOLATION, 0));
        self.tracks_place = group.members.iter().any(|member| has_places(self.program, *member));
        if self.tracks_place {
            let place = self.state("$place");
            for name in [PLACE, CALLER_PLACE] {
                self.code.declare(B32, name);
                self.assign(&Value::new(B32, name), &place);
            }
        }
        self.load_shadow_distance();
    }

    pub(super) fn load_shadow_distance(&mut self) {
        if self.program.layout.checked && self.build.local.is_none() {
            let end = self.state("$calls_end");
            let distance =
                self.code.value(B32, op!("sub.s32", end.operand, self.program.layout.state));
            self.code.declare(B64, DISTANCE);
            self.code.push(op!("cvt.u64.u32", DISTANCE, distance));
        }
    }

    /// Lets a function that is about to be called report this line.
    pub(super) fn publish_place(&mut self) {
        if self.tracks_place {
            self.set_state("$place", PLACE);
        }
    }

    /// Before a return, since the caller may be the C library, as `qsort` is.
    pub(super) fn restore_place(&mut self) {
        if self.tracks_place {
            self.set_state("$place", CALLER_PLACE);
        }
    }

    pub(super) fn set_place(&mut self, arguments: &[Value]) {
        if self.tracks_place {
            self.code.guarded(when(OK), op!("mov.b32", PLACE, arguments[0].operand));
        }
        self.needed_bytes = arguments.get(1).map(|bytes| bytes.constant().unwrap_or(0) as u8);
        // The call and its arguments are no work of the program's.
        self.unpaid = self.unpaid.saturating_sub(1 + arguments.len() as u32);
    }

    /// Adds the line and any violation to the first two words of a header.
    pub(super) fn describe_stop(&mut self, why: &str, detail: &str) {
        if !self.program.layout.checked {
            return;
        }
        let violated = self.code.value(Pred, op!("setp.ne.b32", VIOLATION, 0));
        self.code.guarded(when(&violated), op!("mov.b32", why, crate::abi::Stop::Shadow as u32));
        self.code.guarded(when(&violated), op!("mov.b32", detail, VIOLATION));
        let place = if self.tracks_place { PLACE.operand() } else { self.state("$place").operand };
        self.code.push(op!("mad.lo.u32", why, place, 256, why));
    }

    /// The register and the offset of the shadow of a place among the thread's bytes.
    pub(super) fn shadow_of(&mut self, register: &Operand, offset: i64) -> (Operand, i64) {
        match self.build.local {
            Some(room) => (register.clone(), offset + self.program.layout.shadow_distance(room)),
            None => (self.compute(B64, op!("add.s64", register, DISTANCE)).operand, offset),
        }
    }

    fn shadow_route(&mut self, route: &Route) -> Route {
        let (register, offset) = match route.space {
            "global.nc" => {
                (route.register.clone(), route.offset + i64::from(self.program.layout.initialised))
            }
            _ => self.shadow_of(&route.register, route.offset),
        };
        Route { guard: route.guard.clone(), space: route.space, register, offset }
    }

    fn load_shadow(&mut self, shadows: &[Route], offset: u32, bytes: u32) -> String {
        let found = self.code.register(B32);
        if shadows[0].guard.is_some() {
            self.code.push(op!("mov.b32", found, 0));
        }
        for Route { guard, space, register, offset: start } in shadows {
            let place = at(register, start + i64::from(offset));
            self.code
                .guarded(guard.clone(), op!(format!("ld.{space}.u{}", 8 * bytes), found, place));
        }
        found
    }

    /// Clears [`OK`] if the shadow has a bit of `mask`.
    fn test_shadow(&mut self, shadows: &[Route], (bytes, piece): (u32, u32), mask: u64) {
        let piece = piece.min(4);
        for offset in (0..bytes).step_by(piece as usize) {
            let found = self.load_shadow(shadows, offset, piece);
            let mask = (mask >> (8 * offset)) as u32;
            self.code.guarded(when(OK), op!("and.b32", VIOLATION, found, mask));
            self.code.push(op!("setp.eq.and.b32", OK, VIOLATION, 0, OK));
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

    pub(super) fn check_load(&mut self, routes: &[Route], sizes: (u32, u32)) {
        let needed = self.needed_bytes.take();
        // The library reaches nothing but its own variables by a fixed address.
        if !self.program.layout.checked || !self.is_instrumented && routes[0].guard.is_none() {
            return;
        }
        let mask = match needed {
            Some(needed) => {
                let unset = std::array::from_fn(|at| (needed >> at & 1) * State::Unset as u8);
                FORBIDDEN_TO_SOURCE | u64::from_le_bytes(unset)
            }
            None if self.is_instrumented => FORBIDDEN,
            None => self.library_mask(sizes.0),
        };
        let shadows: Vec<Route> = routes.iter().map(|route| self.shadow_route(route)).collect();
        self.test_shadow(&shadows, sizes, mask);
    }

    pub(super) fn check_store(&mut self, route: &Route, (bytes, piece): (u32, u32)) {
        let mask = self.needed_bytes.take().map_or(FORBIDDEN, |_| FORBIDDEN_TO_SOURCE);
        if !self.program.layout.checked {
            return;
        }
        let shadow = [self.shadow_route(route)];
        if self.is_instrumented || route.guard.is_some() {
            self.test_shadow(&shadow, (bytes, piece), mask);
        }
        let [Route { space, register, offset: start, .. }] = shadow;
        let ty = if piece == 8 { B64 } else { B32 };
        let zero = self.copy(&Value::new(ty, 0)).operand;
        for offset in (0..bytes).step_by(piece as usize) {
            let place = at(&register, start + i64::from(offset));
            self.code.guarded(when(OK), op!(format!("st.{space}.u{}", 8 * piece), place, zero));
        }
    }

    /// The routes to the shadow of an aligned access of `1 << align` bytes.
    fn shadow_routes(&mut self, address: &Value, align: u8, write: bool) -> Vec<Route> {
        let address = self.compute(B32, op!("and.b32", address.operand, -1 << align));
        let routes = self.routes(
            &address,
            MemArg {
                align,
                max_align: align,
                offset: 0,
                target: Default::default(),
                ordering: None,
            },
            write,
        );
        routes.iter().map(|route| self.shadow_route(route)).collect()
    }

    pub(super) fn push_state(&mut self, address: &Value) {
        let mut state = Value::new(B32, 0);
        if self.program.layout.checked {
            let shadows = self.shadow_routes(address, 2, false);
            state = Value::new(B32, self.load_shadow(&shadows, 0, 4));
        }
        let state = self.copy(&state);
        self.stack.push(state);
    }

    pub(super) fn unset(&mut self, address: &Value) {
        if self.program.layout.checked {
            let Route { space, register, offset, .. } = &self.shadow_routes(address, 0, true)[0];
            let state = self.copy(&Value::new(B32, State::Unset as u32)).operand;
            self.code
                .guarded(when(OK), op!(format!("st.{space}.u8"), at(register, *offset), state));
        }
    }

    /// Gives bytes a state, or with none, poisons them.
    pub(super) fn paint(&mut self, address: &Value, len: &Value, state: Option<&Value>) {
        let layout = &self.program.layout;
        if !layout.checked {
            return;
        }
        let unrolled = len.constant().filter(|len| (0..=UNROLLED).contains(len));
        if unrolled.is_none() {
            self.check();
        }
        let start = self.copy(address).operand;
        let end = self.build.local.map_or(END.operand(), |room| layout.capacity(room).operand());
        self.code.guarded(when(OK), op!("sub.s32", AT, start, layout.readable));
        let (low, left) = (op!("and.b32", start, 15), op!("sub.s32", end, start));
        let (low, left) = (self.code.value(B32, low), self.code.value(B32, left));
        self.code.push(op!("setp.eq.and.b32", OK, low, 0, OK));
        self.code.push(op!("setp.ge.and.u32", OK, start, layout.writable, OK));
        self.code.push(op!("setp.le.and.u32", OK, start, end, OK));
        self.code.push(op!("setp.ge.and.u32", OK, left, len.operand, OK));

        let data = (self.in_thread(&start), layout.place(0));
        let shadow = self.shadow_of(&data.0, data.1);
        let mut fills = vec![(
            shadow,
            state.map_or((State::Unset as u32).operand(), |state| state.operand.clone()),
        )];
        fills.extend(state.is_none().then(|| (data, u32::from(POISON).operand())));
        for ((register, offset), byte) in fills {
            let word = match byte {
                Operand::Int(byte) => op!("mov.b32", u32::from(byte as u8) * 0x0101_0101),
                byte => op!("mul.lo.u32", byte, 0x0101_0101),
            };
            let word = self.compute(B32, word).operand;
            match unrolled {
                Some(len) => self.fill_unrolled(&register, offset, len, &word),
                None => self.fill_in_loop(&register, offset, len, &word),
            }
        }
    }

    fn store_repeated(&mut self, guard: Option<Guard>, place: Operand, bytes: i64, word: &Operand) {
        let (form, value) = match bytes {
            8.. => (
                format!("v{}.b32", bytes / 4),
                Operand::Vector(vec![word.clone(); bytes as usize / 4]),
            ),
            _ => (format!("u{}", 8 * bytes), word.clone()),
        };
        self.code.guarded(guard, op!(format!("st.{}.{form}", self.space()), place, value));
    }

    fn fill_unrolled(&mut self, register: &Operand, offset: i64, len: i64, word: &Operand) {
        let mut done = 0;
        while done < len {
            let bytes = 1 << (len - done).min(16).ilog2();
            self.store_repeated(when(OK), at(register, offset + done), bytes, word);
            done += bytes;
        }
    }

    /// It spends a step on each 16 bytes.
    fn fill_in_loop(&mut self, register: &Operand, offset: i64, len: &Value, word: &Operand) {
        let (cursor, left) =
            (self.compute(B64, op!("mov.b64", register)).operand, self.copy(len).operand);
        let done = self.code.label();
        self.code.guarded(unless(OK), op!("bra", done));
        let steps = self.compute(B32, op!("shr.u32", left, 4));
        let steps = self.resize(&steps, self.fuel_type());
        self.code.push(op!(sized("sub.s", steps.ty), FUEL, FUEL, steps.operand));
        for bytes in [16, 1] {
            let (again, next) = (self.code.label(), self.code.label());
            self.code.place(&again);
            let is_short = self.code.value(Pred, op!("setp.lt.u32", left, bytes));
            self.code.guarded(when(&is_short), op!("bra", next));
            self.store_repeated(None, at(&cursor, offset), bytes, word);
            self.code.push(op!("add.s64", cursor, cursor, bytes));
            self.code.push(op!("sub.s32", left, left, bytes));
            self.code.push(op!("bra", again));
            self.code.place(&next);
        }
        self.code.place(&done);
    }
}

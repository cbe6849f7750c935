//! Checked accesses, globals and the stack pointer.

use super::{AT, BASE, END, Emitter, Known, OK, Value};
use crate::MAX_MEMORY;
use crate::abi::Stop;
use warpguard_passes::build::{Arg, when};
use warpguard_passes::op;
use warpguard_ptx::{Guard, Operand, Type};
use wasmparser::{MemArg, Operator};

pub(super) fn at(register: &Operand, offset: i64) -> Operand {
    Operand::address(register.as_name().expect("addresses are in registers"), offset)
}

/// A short loop fetches this many bytes ahead of its loads, and local memory has as many to spare.
pub(super) const AHEAD: u32 = 16;
/// A loop with more loads than this has enough of them under way at once.
const FEW_LOADS: usize = 8;

/// Whether the loop whose body starts this code has few loads, and neither a loop nor a call in it.
pub(super) fn is_short(code: &[Operator]) -> bool {
    use Operator::*;
    let (mut depth, mut loads) = (0, 0);
    for operator in code {
        match operator {
            Loop { .. } | Call { .. } => return false,
            Block { .. } | If { .. } => depth += 1,
            End if depth == 0 => break,
            End => depth -= 1,
            _ => loads += usize::from(loaded(operator).is_some()),
        }
    }
    loads <= FEW_LOADS
}

/// For a load: its access, the width of its result, and whether it extends a sign.
fn loaded(operator: &Operator) -> Option<(MemArg, Type, bool)> {
    use Operator::*;
    let (narrow, wide) = (Type::B32, Type::B64);
    Some(match *operator {
        I32Load { memarg } | F32Load { memarg } => (memarg, narrow, false),
        I64Load { memarg } | F64Load { memarg } => (memarg, wide, false),
        I32Load8U { memarg } | I32Load16U { memarg } => (memarg, narrow, false),
        I32Load8S { memarg } | I32Load16S { memarg } => (memarg, narrow, true),
        I64Load8U { memarg } | I64Load16U { memarg } | I64Load32U { memarg } => {
            (memarg, wide, false)
        }
        I64Load8S { memarg } | I64Load16S { memarg } | I64Load32S { memarg } => {
            (memarg, wide, true)
        }
        _ => return None,
    })
}

/// One way to reach the bytes of an access.
pub(super) struct Route {
    pub guard: Option<Guard>,
    pub space: &'static str,
    pub register: Operand,
    pub offset: i64,
}

impl Emitter<'_> {
    pub(super) fn global(&mut self, index: u32) -> Value {
        let global = &self.program.globals[index as usize];
        let Some(offset) = global.offset else { return Value::new(global.ty, global.initial) };
        let load = format!("ld.{}.b{}", self.space(), global.ty.bits());
        let value = self.compute(global.ty, op!(load, Operand::address(BASE, offset.into())));
        let is_pointer = Some(index) == self.program.stack_pointer;
        Value { known: if is_pointer { Known::StackPointer } else { Known::Nothing }, ..value }
    }

    pub(super) fn set_global(&mut self, index: u32, value: impl Arg) {
        let global = &self.program.globals[index as usize];
        let place = Operand::address(BASE, global.offset.expect("it is mutable").into());
        self.code.push(op!(format!("st.{}.b{}", self.space(), global.ty.bits()), place, value));
    }

    /// One of the globals of `support.wat`.
    pub(super) fn state(&mut self, name: &str) -> Value {
        self.global(self.program.support[name])
    }

    pub(super) fn set_state(&mut self, name: &str, value: impl Arg) {
        self.set_global(self.program.support[name], value);
    }

    pub(super) fn load_end(&mut self) {
        if self.build.local.is_none() {
            let end = self.state("$end");
            self.assign(&Value::new(Type::B32, END), &end);
        }
    }

    /// The address that lies a signed `offset` from the start of the thread's bytes.
    pub(super) fn in_thread(&mut self, offset: impl Arg) -> Operand {
        let wide = self.code.value(Type::B64, op!("cvt.s64.s32", offset));
        self.code.value(Type::B64, op!("add.s64", BASE, wide)).operand()
    }

    /// The stack pointer less `size`, if that is how a frame is made. Its accesses need no checks.
    pub(super) fn frame(&mut self, pointer: &Value, size: &Value) -> Option<Value> {
        let fits = |size: &i64| (0..i64::from(MAX_MEMORY)).contains(size) && size % 16 == 0;
        let size = size.constant().filter(fits).filter(|_| pointer.known == Known::StackPointer)?;
        let frame = self.compute(Type::B32, op!("sub.s32", pointer.operand, size));
        self.stop_if(op!("setp.lt.s32", frame.operand, self.program.layout.stack.0), Stop::Stack);
        Some(Value { known: Known::Frame(size as u32), ..frame })
    }

    pub(super) fn check_stack_pointer(&mut self, value: &Value) {
        if !matches!(value.known, Known::StackPointer | Known::Frame(_)) {
            let (top, value) = (self.state("$stack_top"), &value.operand);
            let low = self.code.value(Type::B32, op!("and.b32", value, 15));
            let bad = self.code.value(Type::Pred, op!("setp.ne.b32", low, 0));
            let bad = self.code.value(Type::Pred, op!("setp.gt.or.u32", value, top.operand, bad));
            self.stop_if(
                op!("setp.lt.or.u32", value, self.program.layout.stack.0, bad),
                Stop::Stack,
            );
        }
    }

    pub(super) fn access(&mut self, operator: &Operator) -> bool {
        use Operator::*;
        match *operator {
            I32Store { memarg }
            | I64Store { memarg }
            | F32Store { memarg }
            | F64Store { memarg }
            | I32Store8 { memarg }
            | I32Store16 { memarg }
            | I64Store8 { memarg }
            | I64Store16 { memarg }
            | I64Store32 { memarg } => self.store(memarg),
            _ => {
                let Some((access, ty, signed)) = loaded(operator) else { return false };
                self.load(access, ty, signed);
            }
        }
        true
    }

    /// The bytes of the access, and of each of its pieces.
    fn sizes(&self, access: MemArg) -> (u32, u32) {
        (1 << access.max_align, if self.build.bytewise { 1 } else { 1 << access.align })
    }

    /// Checks an access. Of the routes that it gives, at most one is open.
    pub(super) fn routes(&mut self, address: &Value, access: MemArg, write: bool) -> Vec<Route> {
        let (layout, (bytes, piece), space) =
            (&self.program.layout, self.sizes(access), self.space());
        let offset = access.offset.min(MAX_MEMORY.into()) as u32;
        if let Some(place) = address.constant().map(|base| u64::from(base as u32) + access.offset)
            && place >= MAX_MEMORY.into()
        {
            // As of a peripheral's register. The message should name it exactly.
            let place = (place.min(u32::MAX.into()) as u32).wrapping_sub(layout.readable);
            self.code.guarded(when(OK), op!("mov.b32", AT, place));
            self.code.push(op!("setp.ne.b32", OK, AT, AT));
            return vec![Route { guard: when(OK), space, register: BASE.operand(), offset: 0 }];
        }
        let direct = |register, offset| vec![Route { guard: None, space, register, offset }];
        if let Known::Frame(size) = address.known
            && offset + bytes <= size
            && offset.is_multiple_of(piece)
        {
            return direct(self.in_thread(&address.operand), layout.place(offset));
        }
        if let Some(place) = address.constant().and_then(|base| (base as u32).checked_add(offset))
            && (layout.writable..=layout.fixed_end.saturating_sub(bytes)).contains(&place)
            && place + bytes <= layout.fixed_end
            && place.is_multiple_of(piece)
        {
            return direct(BASE.operand(), layout.place(place));
        }

        let is_variable = write || offset >= layout.writable;
        let floor = if is_variable { layout.writable } else { layout.readable };
        let mut start = address.operand.clone();
        if offset > floor {
            // The sum must not wrap around into memory.
            start = self.code.value(Type::B32, op!("min.u32", start, 1u32 << 31)).operand();
        }
        let shift = i64::from(offset) - i64::from(layout.readable);
        self.code.guarded(when(OK), op!("add.s32", AT, start, shift));
        let mut index = AT.to_owned();
        if floor != layout.readable {
            index = self.code.value(Type::B32, op!("sub.s32", AT, floor - layout.readable));
        }
        // Rotated, a misaligned address is a very large one, so one comparison finds both.
        let bits = piece.trailing_zeros();
        if bits > 0 {
            index = self.code.value(Type::B32, op!("shf.r.wrap.b32", index, index, bits));
        }
        let short = floor + bytes - piece;
        let count = match self.build.local {
            Some(room) => (layout.capacity(room).saturating_sub(short.into()) >> bits).operand(),
            None => {
                let end = self.code.value(Type::B32, op!("max.u32", END, short));
                let span = self.code.value(Type::B32, op!("sub.s32", end, short));
                self.code.value(Type::B32, op!("shr.u32", span, bits)).operand()
            }
        };
        self.code.push(op!("setp.lt.and.u32", OK, index, count, OK));

        let register = self.in_thread(AT);
        let private =
            Route { guard: when(OK), space, register, offset: layout.place(layout.readable) };
        // Threads look a table up at different places, so one copy of it is faster than their own.
        let is_table = address.known == Known::Table || offset >= layout.readable;
        let shared_end = (layout.writable - layout.readable) / 16 * 16;
        if is_variable || shared_end <= 16 || layout.private == layout.readable && !is_table {
            return vec![private];
        }
        let [is_private, is_shared] = [(); 2].map(|()| self.code.register(Type::Pred));
        let both = Operand::Pair(is_private.operand().into(), is_shared.operand().into());
        self.code.push(op!("setp.ge.and.u32", both, AT, shared_end - 16, OK));
        let register =
            self.code.value(Type::B64, op!("mad.wide.u32", AT, 1, self.build.image)).operand();
        let shared = Route { guard: when(&is_shared), space: "global.nc", register, offset: 0 };
        vec![Route { guard: when(&is_private), ..private }, shared]
    }

    /// The cases of an SM outgrow its cache, and a short loop would wait for memory in each turn.
    fn fetch_ahead(&mut self, address: &Value, Route { guard, register, offset, .. }: &Route) {
        let may_walk = guard.is_some() && !matches!(address.known, Known::Table | Known::Derived);
        if may_walk
            && self.build.local.is_some()
            && self.blocks.iter().any(|block| block.is_short_loop)
        {
            let place = at(register, offset + i64::from(AHEAD));
            self.code.guarded(guard.clone(), op!("prefetch.local.L1", place));
        }
    }

    fn load(&mut self, access: MemArg, ty: Type, signed: bool) {
        let (address, (bytes, piece)) = (self.pop(), self.sizes(access));
        let routes = self.routes(&address, access, false);
        self.check_load(&routes, (bytes, piece));
        self.fetch_ahead(&address, &routes[0]);
        let mut words: Vec<Value> = Vec::new();
        for offset in (0..bytes).step_by(piece as usize) {
            let ty = if piece == 8 { Type::B64 } else { Type::B32 };
            let part = self.compute(ty, op!(super::sized("mov.b", ty), 0));
            for Route { guard, space, register, offset: start } in &routes {
                let place = at(register, start + i64::from(offset));
                self.code.guarded(
                    guard.clone(),
                    op!(format!("ld.{space}.u{}", 8 * piece), part.operand, place),
                );
            }
            match words.pop_if(|_| offset % 4 != 0) {
                Some(low) => words.push(self.compute(
                    ty,
                    op!("mad.lo.u32", part.operand, 1 << (offset % 4 * 8), low.operand),
                )),
                None => words.push(part),
            }
        }
        let value = match &words[..] {
            [low, high] => self.compute(
                ty,
                op!("mov.b64", Operand::Vector(vec![low.operand.clone(), high.operand.clone()])),
            ),
            [word] if signed => {
                self.compute(ty, op!(format!("cvt.s{}.s{}", ty.bits(), 8 * bytes), word.operand))
            }
            _ => self.resize(&words[0], ty),
        };
        self.stack.push(value);
    }

    fn store(&mut self, access: MemArg) {
        let (value, address, (bytes, piece)) = (self.pop(), self.pop(), self.sizes(access));
        let route = self.routes(&address, access, true).remove(0);
        self.check_store(&route, (bytes, piece));
        let Route { guard, space, register, offset: start } = route;
        for offset in (0..bytes).step_by(piece as usize) {
            let mut part = value.clone();
            if offset > 0 {
                part = self.compute(
                    part.ty,
                    op!(super::sized("shr.u", part.ty), part.operand, 8 * offset),
                );
            }
            if piece < 8 {
                part = self.resize(&part, Type::B32);
            }
            if part.constant().is_some() {
                part = self.copy(&part);
            }
            let place = at(&register, start + i64::from(offset));
            self.code.guarded(
                guard.clone(),
                op!(format!("st.{space}.u{}", 8 * piece), place, part.operand),
            );
        }
    }
}

//! Loads and stores with their bounds checks, globals, and the stack pointer.

use super::value::{Known, Value, signed, unsigned};
use super::{BASE, Emitter, LAST_ACCESS, MEMORY_END, OK};
use crate::MAX_MEMORY;
use crate::abi::Stop;
use warpguard_ir::Type::{B32, B64, Pred};
use warpguard_ir::{Address, Operand, Predicate, Reg, ToOperand, Type, at, op, when};
use wasmparser::{MemArg, Operator};

/// A short loop prefetches this many bytes ahead of its loads. A workspace in local memory is
/// longer by as many, so that no prefetch goes past its end.
pub(super) const PREFETCH_DISTANCE: u32 = 16;
/// A loop with more loads than this has enough of them in flight without prefetching.
const FEW_LOADS: usize = 8;

/// Whether a loop has few loads, and contains neither a loop nor a call. `code` starts with its body.
pub(super) fn is_short_loop(code: &[Operator]) -> bool {
    use Operator::*;
    let (mut depth, mut loads) = (0, 0);
    for operator in code {
        match operator {
            Loop { .. } | Call { .. } => return false,
            Block { .. } | If { .. } => depth += 1,
            End if depth == 0 => break,
            End => depth -= 1,
            _ => loads += usize::from(decode_load(operator).is_some()),
        }
    }
    loads <= FEW_LOADS
}

/// How a load widens its bytes to its result.
#[derive(Clone, Copy, PartialEq)]
enum Extension {
    Zero,
    Sign,
}

/// For a load: its access, the type of its result, and its extension.
fn decode_load(operator: &Operator) -> Option<(MemArg, Type, Extension)> {
    use Extension::{Sign, Zero};
    use Operator::*;
    Some(match *operator {
        I32Load { memarg } | F32Load { memarg } => (memarg, B32, Zero),
        I64Load { memarg } | F64Load { memarg } => (memarg, B64, Zero),
        I32Load8U { memarg } | I32Load16U { memarg } => (memarg, B32, Zero),
        I32Load8S { memarg } | I32Load16S { memarg } => (memarg, B32, Sign),
        I64Load8U { memarg } | I64Load16U { memarg } | I64Load32U { memarg } => (memarg, B64, Zero),
        I64Load8S { memarg } | I64Load16S { memarg } | I64Load32S { memarg } => (memarg, B64, Sign),
        _ => return None,
    })
}

/// The address that lies `bytes` after `address`.
pub(super) fn advance(address: Address, bytes: impl Into<i64>) -> Address {
    at(address.base, address.offset + bytes.into())
}

/// An access is split into pieces that are no larger than its alignment.
#[derive(Clone, Copy)]
pub(super) struct AccessSize {
    pub bytes: u32,
    /// The bytes of each piece.
    pub piece: u32,
}

impl AccessSize {
    pub fn piece_offsets(self) -> impl Iterator<Item = u32> {
        (0..self.bytes).step_by(self.piece as usize)
    }

    /// The type with which a piece is loaded or stored.
    pub fn piece_type(self) -> Type {
        Type::unsigned(8 * self.piece)
    }

    /// The type of a register that holds a piece.
    pub fn register_type(self) -> Type {
        if self.piece == 8 { B64 } else { B32 }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Region {
    /// The thread's own memory.
    Workspace,
    /// The read-only [image](crate::Layout::image) in global memory, which all threads share.
    Image,
}

/// Where on the device the bytes of an access may be.
#[derive(Clone, Copy)]
pub(super) struct Location {
    /// Holds if the access is valid and its bytes are here. `None` if that is known at translation.
    pub predicate: Option<Predicate>,
    pub region: Region,
    pub address: Address,
}

impl Location {
    fn in_workspace(predicate: Option<Predicate>, base: Reg, offset: i64) -> Location {
        Location { predicate, region: Region::Workspace, address: at(base, offset) }
    }
}

impl Emitter<'_> {
    pub(super) fn global(&mut self, index: u32) -> Value {
        let global = &self.program.globals[index as usize];
        let Some(offset) = global.offset else { return Value::constant(global.ty, global.initial) };
        let value = self.compute(op!(Ld[self.space()][global.ty], at(BASE, offset.into())));
        let is_pointer = Some(index) == self.program.stack_pointer;
        Value { known: if is_pointer { Known::StackPointer } else { Known::Nothing }, ..value }
    }

    pub(super) fn set_global(&mut self, index: u32, value: impl ToOperand) {
        let global = &self.program.globals[index as usize];
        let address = at(BASE, global.offset.expect("it is mutable").into());
        self.code.push(op!(St[self.space()][global.ty], address, value));
    }

    /// Loads a global that `support.wat` exports. All of these are mutable.
    pub(super) fn state(&mut self, name: &str) -> Reg {
        self.global(self.program.support[name]).register()
    }

    pub(super) fn set_state(&mut self, name: &str, value: impl ToOperand) {
        self.set_global(self.program.support[name], value);
    }

    pub(super) fn load_memory_end(&mut self) {
        if self.build.local.is_none() {
            let end = self.state("$end");
            self.assign(MEMORY_END, end);
        }
    }

    /// The device address at a signed 32-bit offset from the start of the workspace.
    pub(super) fn workspace_address(&mut self, offset: impl ToOperand) -> Reg {
        let offset = self.code.compute(op!(Cvt.S64.S32, offset));
        self.code.compute(op!(Add.S64, BASE, offset))
    }

    /// Emits `pointer - size` if this subtraction allocates a stack frame. The whole frame is
    /// checked here, so accesses to it need no bounds checks.
    pub(super) fn allocate_frame(&mut self, pointer: Value, size: Value) -> Option<Value> {
        let fits = |size: &i64| (0..i64::from(MAX_MEMORY)).contains(size) && size % 16 == 0;
        let size =
            size.as_constant().filter(fits).filter(|_| pointer.known == Known::StackPointer)?;
        let frame = self.compute(op!(Sub.S32, pointer, size));
        self.stop_if(op!(Setp.Lt.S32, frame, self.program.layout.stack.0), Stop::Stack);
        Some(Value { known: Known::Frame(size as u32), ..frame })
    }

    /// Stops the thread if a new stack pointer is misaligned or outside the stack.
    pub(super) fn check_stack_pointer(&mut self, pointer: Value) {
        if !matches!(pointer.known, Known::StackPointer | Known::Frame(_)) {
            let (top, bottom) = (self.state("$stack_top"), self.program.layout.stack.0);
            let low_bits = self.code.compute(op!(And.B32, pointer, 15));
            let is_bad = self.code.compute(op!(Setp.Ne.B32, low_bits, 0));
            let is_bad = self.code.compute(op!(Setp.Gt.Or.U32, pointer, top, is_bad));
            self.stop_if(op!(Setp.Lt.Or.U32, pointer, bottom, is_bad), Stop::Stack);
        }
    }

    /// Translates a load or a store. Returns false for any other operator.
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
                let Some((access, ty, extension)) = decode_load(operator) else { return false };
                self.load(access, ty, extension);
            }
        }
        true
    }

    fn access_size(&self, access: MemArg) -> AccessSize {
        let piece = if self.build.bytewise { 1 } else { 1 << access.align };
        AccessSize { bytes: 1 << access.max_align, piece }
    }

    /// The location of an access that is known at translation to be valid, or known to be invalid.
    fn locate_statically(&mut self, address: Value, access: MemArg) -> Option<Location> {
        let (layout, AccessSize { bytes, piece }) =
            (&self.program.layout, self.access_size(access));
        if let Known::Frame(size) = address.known
            && access.offset + u64::from(bytes) <= size.into()
            && access.offset.is_multiple_of(piece.into())
        {
            let (frame, offset) = (self.workspace_address(address), access.offset as u32);
            return Some(Location::in_workspace(None, frame, layout.workspace_offset(offset)));
        }
        let target = u64::from(address.as_constant()? as u32) + access.offset;
        let target = u32::try_from(target).unwrap_or(u32::MAX);
        if target >= MAX_MEMORY {
            // Embedded code reaches peripherals at such addresses, so the exact one is reported.
            let relative = target.wrapping_sub(layout.readable);
            self.code.push_if(when(OK), op!(Mov.B32, LAST_ACCESS, relative));
            self.code.push(op!(Setp.Ne.B32, OK, LAST_ACCESS, LAST_ACCESS));
            return Some(Location::in_workspace(Some(when(OK)), BASE, 0));
        }
        let is_valid = target >= layout.writable
            && target + bytes <= layout.fixed_end
            && target.is_multiple_of(piece);
        is_valid.then(|| Location::in_workspace(None, BASE, layout.workspace_offset(target)))
    }

    /// Clears [`OK`] unless an access is aligned and lies between `floor` and the end of memory.
    /// Returns the access's location in the workspace.
    pub(super) fn check_bounds(&mut self, address: Value, access: MemArg, floor: u32) -> Location {
        let (layout, AccessSize { bytes, piece }) =
            (&self.program.layout, self.access_size(access));
        let offset = access.offset.min(MAX_MEMORY.into()) as u32;
        let mut start = address;
        if offset > floor {
            // Adding the offset to a large address must not wrap around to a valid one.
            start = self.compute(op!(Min.U32, start, 1u32 << 31));
        }
        let shift = i64::from(offset) - i64::from(layout.readable);
        self.code.push_if(when(OK), op!(Add.S32, LAST_ACCESS, start, shift));
        let mut index = LAST_ACCESS;
        if floor != layout.readable {
            index = self.code.compute(op!(Sub.S32, LAST_ACCESS, floor - layout.readable));
        }
        // Rotating right makes a misaligned address very large, so one comparison checks both the
        // alignment and the bounds.
        let bits = piece.trailing_zeros();
        if bits > 0 {
            index = self.code.compute(op!(Shf.R.Wrap.B32, index, index, bits));
        }
        // No access can start below the floor, or so late that its further pieces pass the end.
        let excluded = floor + bytes - piece;
        let valid_indices = match self.build.local {
            Some(room) => {
                (layout.capacity(room).saturating_sub(excluded.into()) >> bits).to_operand()
            }
            None => {
                let end = self.code.compute(op!(Max.U32, MEMORY_END, excluded));
                let span = self.code.compute(op!(Sub.S32, end, excluded));
                self.code.compute(op!(Shr.U32, span, bits)).to_operand()
            }
        };
        self.code.push(op!(Setp.Lt.And.U32, OK, index, valid_indices, OK));
        let base = self.workspace_address(LAST_ACCESS);
        Location::in_workspace(Some(when(OK)), base, layout.workspace_offset(layout.readable))
    }

    /// Checks a load, and returns where it may read. At most one location's predicate holds, and
    /// the first location is in the workspace.
    pub(super) fn locate_load(&mut self, address: Value, access: MemArg) -> Vec<Location> {
        let layout = &self.program.layout;
        if let Some(location) = self.locate_statically(address, access) {
            return vec![location];
        }
        if access.offset >= layout.writable.into() {
            return vec![self.check_bounds(address, access, layout.writable)];
        }
        let private = self.check_bounds(address, access, layout.readable);
        // Threads read a table at different indices, and for that one shared copy is faster than
        // a copy in each workspace.
        let is_table = address.known == Known::Table || access.offset >= layout.readable.into();
        let shared_end = (layout.writable - layout.readable) / 16 * 16;
        if shared_end <= 16 || layout.private == layout.readable && !is_table {
            return vec![private];
        }
        let [is_private, is_shared] = [(); 2].map(|()| self.code.register(Pred));
        let both = Operand::Pair(Box::new([is_private, is_shared].map(Operand::Reg)));
        self.code.push(op!(Setp.Ge.And.U32, both, LAST_ACCESS, shared_end - 16, OK));
        let address = at(self.code.compute(op!(Mad.Wide.U32, LAST_ACCESS, 1, self.build.image)), 0);
        vec![
            Location { predicate: Some(when(is_private)), ..private },
            Location { predicate: Some(when(is_shared)), region: Region::Image, address },
        ]
    }

    /// Prefetches for a load in a short loop. The cases on an SM together exceed its cache, so
    /// such a loop would otherwise wait for memory in each iteration.
    fn prefetch(&mut self, address: Value, location: Location) {
        let may_be_sequential =
            location.predicate.is_some() && !matches!(address.known, Known::Table | Known::Derived);
        if may_be_sequential
            && self.build.local.is_some()
            && self.blocks.iter().any(|block| block.is_short_loop)
        {
            let ahead = advance(location.address, PREFETCH_DISTANCE);
            self.code.push_if(location.predicate, op!(Prefetch.Local.L1, ahead));
        }
    }

    /// Loads the piece at `offset` from the location whose predicate holds. If none does, `to` is unchanged.
    pub(super) fn load_piece(&mut self, to: Reg, ty: Type, locations: &[Location], offset: u32) {
        for location in locations {
            let address = advance(location.address, offset);
            let load = match location.region {
                Region::Workspace => op!(Ld[self.space()][ty], to, address),
                Region::Image => op!(Ld.Global.Nc[ty], to, address),
            };
            self.code.push_if(location.predicate, load);
        }
    }

    fn load(&mut self, access: MemArg, ty: Type, extension: Extension) {
        let (address, size) = (self.pop(), self.access_size(access));
        let locations = self.locate_load(address, access);
        self.check_load(&locations, size);
        self.prefetch(address, locations[0]);
        let mut words: Vec<Reg> = Vec::new();
        for offset in size.piece_offsets() {
            let piece = self.code.compute(op!(Mov[size.register_type()], 0));
            self.load_piece(piece, size.piece_type(), &locations, offset);
            let word = match words.pop_if(|_| offset % 4 != 0) {
                Some(low) => self.code.compute(op!(Mad.Lo.U32, piece, 1 << (offset % 4 * 8), low)),
                None => piece,
            };
            words.push(word);
        }
        let value = match words[..] {
            [low, high] => self.compute(op!(Mov.B64, Operand::vector([low, high]))),
            [word] if extension == Extension::Sign => {
                self.compute(op!(Cvt[signed(ty)][Type::signed(8 * size.bytes)], word))
            }
            _ => self.resize(words[0].into(), ty),
        };
        self.stack.push(value);
    }

    fn store(&mut self, access: MemArg) {
        let (value, address, size) = (self.pop(), self.pop(), self.access_size(access));
        let location = (self.locate_statically(address, access))
            .unwrap_or_else(|| self.check_bounds(address, access, self.program.layout.writable));
        self.check_store(location, size);
        for offset in size.piece_offsets() {
            let mut piece = value;
            if offset > 0 {
                piece = self.compute(op!(Shr[unsigned(piece.ty)], piece, 8 * offset));
            }
            piece = self.resize(piece, size.register_type());
            if piece.as_constant().is_some() {
                piece = self.copy(piece);
            }
            let address = advance(location.address, offset);
            let store = op!(St[self.space()][size.piece_type()], address, piece);
            self.code.push_if(location.predicate, store);
        }
    }
}

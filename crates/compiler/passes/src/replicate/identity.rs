//! Gives each thread of a replica the place in the launch that the program expects.
//!
//! The kernel's first instructions find the thread's replica, and from that the offset of its
//! mirror. They also set the *stand-ins*: registers that replace `%ctaid`, `%tid` and the like
//! where the real launch has another shape than the program's. The [parent module](super) defines
//! pieces and turns.

use super::abi::Field;
use super::rewriter::{OFFSET, Rewriter, Turns};
use super::{Arrangement, Options, position};
use crate::specials::{BLOCK, GRID, check_single_axes, grid_barrier_in_arena, substitute};
use warpguard_device::layout::mirror;
use warpguard_ir::Coordinates::{self, BlockIndex, BlockSize, GridSize, ThreadIndex};
use warpguard_ir::{Builder, Instruction, Operand, Refusal, Reg, Special, ToOperand, op, when};

/// A block or thread index on an axis along which the replicas lie one after another, split into
/// the replica and the index within it.
pub struct Split {
    /// The index within the replica.
    pub index: Reg,
    /// For each replica but the first, whether the thread is in it or a later one.
    beyond: Vec<Reg>,
}

impl Split {
    pub fn new(
        code: &mut Builder,
        index: impl ToOperand,
        size: impl ToOperand,
        copies: u32,
    ) -> Split {
        let (index, mut beyond) = (code.compute(op!(Mov.U32, index)), Vec::new());
        for _ in 1..copies {
            let later = code.compute(op!(Setp.Ge.U32, index, size));
            code.push_if(when(later), op!(Sub.U32, index, index, size));
            beyond.push(later);
        }
        Split { index, beyond }
    }

    /// Returns the replica's number times `unit`.
    pub fn times(&self, code: &mut Builder, unit: impl ToOperand) -> Reg {
        let sum = code.compute(op!(Mov.B32, 0));
        self.beyond
            .iter()
            .for_each(|later| code.push_if(when(*later), op!(Add.U32, sum, sum, unit)));
        sum
    }
}

/// The coordinates of a 32-bit linear index.
pub fn coordinates(code: &mut Builder, index: Reg, size: [Field; 3]) -> [Reg; 3] {
    let mut rest = index;
    let [x, y] = [size[0], size[1]].map(|field| {
        let size = field.word(code);
        let within = code.compute(op!(Rem.U32, rest, size));
        rest = code.compute(op!(Div.U32, rest, size));
        within
    });
    [x, y, rest]
}

impl Rewriter<'_, '_> {
    /// Sets the stand-in of a special register, if the module reads that.
    fn set(&mut self, special: Special, value: impl FnOnce(&mut Builder) -> Reg) {
        if let Some(stand_in) = self.stand_in(special) {
            let value = value(&mut self.code);
            self.code.push(op!(Mov.B32, stand_in, value));
        }
    }

    fn set_all(&mut self, vector: Coordinates, values: [Reg; 3]) {
        vector.axes().into_iter().zip(values).for_each(|(axis, value)| self.set(axis, |_| value));
    }

    /// Sets the mirror's offset, and ends the thread unless `witness` is the same. That is the
    /// offset computed a second time, so that one fault can't send a thread to another mirror.
    ///
    /// A vote could miss such a thread. It would leave an update out of one mirror and do it twice
    /// in the other, and for a negation in place these two agree. A thread in the mirror from which
    /// `dmr` retries would spoil the retry.
    fn enter_mirror(&mut self, offset: Reg, witness: Reg) {
        self.code.push(op!(Mov.B64, OFFSET, offset));
        let offsets_differ = self.code.compute(op!(Setp.Ne.U64, OFFSET, witness));
        self.code.push_if(when(offsets_differ), op!(Exit));
    }

    fn offset_of(&mut self, replica: Reg) -> Reg {
        let wide = self.code.compute(op!(Cvt.U64.U32, replica));
        self.code.compute(op!(Mul.Lo.U64, wide, mirror(1)))
    }

    /// Emits the kernel's first instructions, which set the mirror's offset and the stand-ins.
    pub fn identify(&mut self) {
        let Options { arrangement, copies, .. } = *self.context.options;
        for (special, fields) in [(GridSize, Field::GRID), (BlockSize, Field::BLOCK)] {
            for (axis, field) in special.axes().into_iter().zip(fields) {
                self.set(axis, |code| field.word(code));
            }
        }
        self.set(Special::DynamicSmemSize, |code| Field::Shared.word(code));
        let (special, fields, axis) = match arrangement {
            Arrangement::Blocks(axis) => (BlockIndex, Field::GRID, axis as usize),
            Arrangement::Threads(axis) => (ThreadIndex, Field::BLOCK, axis as usize),
            Arrangement::Claimed => {
                let [offset, witness] = [position::REPLICA, position::REPLICA_AGAIN]
                    .map(|replica| self.offset_of(replica));
                self.enter_mirror(offset, witness);
                return self.set_all(BlockIndex, position::CLAIMED);
            }
            Arrangement::Whole | Arrangement::Reshaped { .. } => {
                let [offset, witness] =
                    [Field::Offset, Field::Witness].map(|field| field.wide(&mut self.code));
                return self.enter_mirror(offset, witness);
            }
        };
        // The special register is read only once. `ptxas` would merge two reads, so a second one
        // would seem to protect against a fault that it doesn't.
        let special = special.axes()[axis];
        let index = self.code.compute(op!(Mov.U32, special));
        let [(split, offset), (_, witness)] = [fields[axis], Field::Witness].map(|size| {
            let size = size.word(&mut self.code);
            let split = Split::new(&mut self.code, index, size, copies);
            let replica = split.times(&mut self.code, 1);
            (split, self.offset_of(replica))
        });
        self.enter_mirror(offset, witness);
        let size = fields[axis].word(&mut self.code);
        // Only a fault can give an index beyond the last replica.
        let beyond = self.code.compute(op!(Setp.Ge.U32, split.index, size));
        self.code.push_if(when(beyond), op!(Exit));
        self.find_part_of_block(&split);
        self.set(special, |_| split.index);
    }

    /// In a reshaped kernel, emits the start of one piece of work.
    pub fn begin_turn(&mut self) {
        let Arrangement::Reshaped { looped, divided } = self.context.options.arrangement else {
            return;
        };
        let code = &mut self.code;
        let (first, launched) =
            (Field::First.word(code), code.compute(op!(Mov.U32, BlockIndex.x())));
        let piece = code.compute(op!(Add.U32, first, launched));
        let turns = Turns { piece, start: code.label(), next: code.label() };
        code.place(turns.start);
        let mut block = piece;
        if divided {
            let pieces = Field::Pieces.word(code);
            block = code.compute(op!(Div.U32, piece, pieces));
            let part = code.compute(op!(Rem.U32, piece, pieces));
            let [launched, size] =
                [ThreadIndex.x(), BlockSize.x()].map(|special| code.compute(op!(Mov.U32, special)));
            let thread = code.compute(op!(Mad.Lo.U32, part, size, launched));
            let (thread, depth) =
                (coordinates(code, thread, Field::BLOCK), Field::BlockZ.word(code));
            // The last piece of a block may have more threads than the block has left.
            let spare = code.compute(op!(Setp.Ge.U32, thread[2], depth));
            code.push_if(when(spare), if looped { op!(Bra, turns.next) } else { op!(Exit) });
            self.set_all(ThreadIndex, thread);
        }
        let block = coordinates(&mut self.code, block, Field::GRID);
        self.set_all(BlockIndex, block);
        self.turns = looped.then_some(turns);
    }

    /// In a kernel whose blocks do several pieces of work, emits the step from one to the next.
    pub fn end_turn(&mut self) {
        let Some(Turns { piece, start, next }) = self.turns.take() else { return };
        self.code.place(next);
        self.wait_for_the_block();
        let code = &mut self.code;
        let (step, end) = (code.compute(op!(Mov.U32, GridSize.x())), Field::End.word(code));
        code.push(op!(Add.U32, piece, piece, step));
        let more = code.compute(op!(Setp.Lt.U32, piece, end));
        code.push_if(when(more), op!(Bra, start));
        code.push(op!(Ret));
    }

    pub fn replace_specials(&mut self, instruction: &mut Instruction) -> Result<(), Refusal> {
        let Options { arrangement, cooperative, .. } = *self.context.options;
        if arrangement != Arrangement::Whole {
            check_single_axes(instruction, &[GRID, BLOCK].concat())?;
        }
        substitute(instruction, |special| {
            // Each replica needs a grid barrier of its own, so the driver's can't serve.
            let grid_barrier = grid_barrier_in_arena(special).filter(|_| cooperative);
            grid_barrier.or(self.stand_in(special).map(Operand::Reg))
        });
        Ok(())
    }
}

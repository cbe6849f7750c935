//! A barrier that counts threads, as `__syncthreads_count` does, and that is safe when the lanes of
//! a warp reach it from different places in the code.
//!
//! For Hopper, `ptxas` 13 runs such lanes through the code of one of those places, so the count
//! goes to the wrong register for the others. The barrier is therefore put into a function, which
//! has only one place, and which `ptxas` doesn't inline.

use warpguard_ir::{Builder, Function, FunctionId, Instruction, Operand, Predicate, Qualifier};
use warpguard_ir::{Reg, ToOperand, Type, at, lower_library, op};

/// The function's name. Each pass has its own, since a later pass rewrites the functions of an earlier one.
#[derive(Clone, Copy)]
pub struct CountingBarrier(pub &'static str);

impl CountingBarrier {
    /// The function that the module needs, if it has any such barrier.
    pub fn function(self) -> Function {
        let mut function = lower_library(include_str!("counting_barrier.ptx")).remove(0);
        function.id = FunctionId::added(self.0);
        function
    }

    /// Waits for the block, and returns the number of its threads whose `counted` is not 0.
    pub fn emit(
        self,
        code: &mut Builder,
        predicate: Option<Predicate>,
        counted: impl ToOperand,
    ) -> Reg {
        let counted = code.argument(Type::B32, counted);
        let count = code.call_for_word(predicate, FunctionId::added(self.0), &[counted]);
        code.compute(op!(Ld.Param.B32, at(count, 0)))
    }
}

/// The predicate in the `input` of a reducing barrier, and whether to count the threads in which it
/// is false. A barrier that asks whether its input holds in all threads counts those in which it doesn't.
pub fn counted_predicate(barrier: &Instruction, input: &Operand) -> (Operand, bool) {
    let negated = matches!(input, Operand::Not(_)) != barrier.has(Qualifier::And);
    (input.register().map_or(input.clone(), Operand::Reg), negated)
}

/// The instruction that sets the barrier's `result` from the `count` of [those threads](counted_predicate).
pub fn result_from_count(barrier: &Instruction, result: &Operand, count: Reg) -> Instruction {
    match () {
        () if barrier.has(Qualifier::And) => op!(Setp.Eq.U32, result, count, 0),
        () if barrier.has(Qualifier::Or) => op!(Setp.Ne.U32, result, count, 0),
        () => op!(Mov.B32, result, count),
    }
}

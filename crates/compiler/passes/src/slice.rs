//! Makes a kernel run any range of its blocks, so that a launch can stop between two of them.
//!
//! The host chooses each range. A flag that blocks look at would cost every block a load and a barrier,
//! and the replicas of a protected launch would see it at different blocks.

use crate::Prepared;
use crate::replicate::KernelTraits;
use crate::specials::{GRID, check_single_axes, substitute};
use std::ops::Range;
use warpguard_device::{Dim3, LaunchShape};
use warpguard_ir::{
    Builder, Coordinates, Function, FunctionId, Instruction, Operand, Refusal, Reg,
};
use warpguard_ir::{Scope, Statement, Type, at, op, unless};

/// Makes the build that runs a slice, which [`slice_of`] launches. It refuses a kernel whose blocks
/// may wait for each other, since those of later slices aren't running yet.
pub fn slice(prepared: &Prepared) -> Result<Prepared, Refusal> {
    let traits = KernelTraits::of(prepared);
    let is_wide_fence = |found: &Instruction| found.effects().fence == Some(Scope::BeyondBlock);
    if traits.loops && (traits.scheduling.polls || prepared.instructions().any(is_wide_fence)) {
        return Err(Refusal::new("its blocks may wait for each other"));
    }
    let mut module = prepared.clone().into_module();
    module.functions.iter_mut().try_for_each(rewrite)?;
    Ok(Prepared::new(module))
}

/// The launch of a [sliced](slice) kernel that runs these blocks of `shape`: fewer than 2³¹, by linear index.
pub fn slice_of(shape: &LaunchShape, params: &[u8], blocks: &Range<u64>) -> (LaunchShape, Vec<u8>) {
    let mut all = params.to_vec();
    all.resize(params.len().next_multiple_of(4), 0);
    for Dim3 { x, y, z } in [shape.grid.coordinates(blocks.start), shape.grid] {
        all.extend([x, y, z].map(u32::to_le_bytes).as_flattened());
    }
    (LaunchShape { grid: Dim3::new((blocks.end - blocks.start) as u32, 1, 1), ..*shape }, all)
}

/// Every function gains six parameters, for the block's index and the grid's size that the program expects.
/// The kernel is given the index of the slice's first block there.
fn rewrite(function: &mut Function) -> Result<(), Refusal> {
    let mut code = Builder::new("slice", function);
    let specials = GRID.map(Coordinates::axes).concat();
    let receive = |_| {
        let param = code.parameter(Type::B32);
        let value = code.compute(op!(Ld.Param.B32, at(param.var, 0)));
        function.params.push(param);
        value
    };
    let registers: [Reg; 6] = std::array::from_fn(receive);
    if function.is_kernel {
        add_index_in_slice(&mut code, registers);
    }
    for mut statement in std::mem::take(&mut function.body) {
        if let Statement::Instruction(instruction) = &mut statement {
            check_single_axes(instruction, &GRID)?;
            substitute(instruction, |special| {
                let index = specials.iter().position(|replaced| *replaced == special)?;
                Some(Operand::Reg(registers[index]))
            });
            if let Some(callee) = instruction.callee().cloned()
                && !matches!(callee, FunctionId::External(_))
            {
                let arguments = registers.map(|value| code.argument(Type::B32, value));
                instruction.redirect_call(callee, arguments);
            }
        }
        code.keep(statement);
    }
    code.finish(function);
    Ok(())
}

/// Adds the block's index in the slice to the coordinates of the slice's first block.
fn add_index_in_slice(code: &mut Builder, [x, y, z, width, height, _]: [Reg; 6]) {
    let index_in_slice = code.compute(op!(Mov.U32, Coordinates::BlockIndex.x()));
    code.push(op!(Add.U32, x, x, index_in_slice));
    let is_in_row = code.compute(op!(Setp.Lt.U32, x, width));
    let done = code.skip_unless(unless(is_in_row));
    for (index, size, next) in [(x, width, y), (y, height, z)] {
        let carry = code.compute(op!(Div.U32, index, size));
        code.push(op!(Rem.U32, index, index, size));
        code.push(op!(Add.U32, next, next, carry));
    }
    code.place(done);
}

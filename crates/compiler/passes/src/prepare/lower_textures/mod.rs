//! Writes instructions on textures and surfaces out as plain loads, stores and arithmetic.
//!
//! The objects' memory and their [descriptors](crate::texture_table) lie in the arena, so every
//! later pass treats these accesses like any other. The results have the bits that Hopper's texture
//! unit gives. An instruction in any other [form](form::Form) stays as it is, and the sandbox then
//! refuses its kernel.
//!
//! All of this code counts as added, except the moves that deliver an instruction's results. So a
//! fault hits what it would hit in the original: a result, and nothing inside the texture unit.
//!
//! A *texel* is one element of a texture, and has up to four *channels*.

mod coordinates;
mod filter;
mod form;
mod object;
mod sample;
mod surface;

use crate::texture_table::{Access, Geometry, Usage, offset};
use form::{Form, Operation};
use object::Object;
use sample::Sampler;
use std::collections::HashSet;
use warpguard_ir::{Builder, Function, Instruction, Module, Operand, Reg, Statement, Type};
use warpguard_ir::{Variable, op};

const PASS: &str = "texture";

/// `table` is the address of the table of descriptors.
pub fn lower_textures(module: &mut Module, table: u64) {
    let mut samplers = Vec::new();
    let uses_objects = |found: &Instruction| Usage::of_opcode(found.opcode) != Usage::None;
    for function in &mut module.functions {
        if function.instructions().any(uses_objects) {
            lower_function(function, table, &mut samplers);
        }
    }
    module.functions.extend(samplers.iter().map(Sampler::function));
}

fn lower_function(function: &mut Function, table: u64, samplers: &mut Vec<Sampler>) {
    let returned = function.returns.iter().filter_map(Variable::as_register);
    let used = function.instructions().flat_map(Instruction::reads).chain(returned).collect();
    let mut lowering = Lowering { code: Builder::new(PASS, function), table, used, samplers };
    for statement in std::mem::take(&mut function.body) {
        if let Statement::Instruction(original) = &statement
            && let Some(form) = Form::of(original)
        {
            let skip = original.predicate.map(|predicate| lowering.code.skip_unless(predicate));
            lowering.lower(original, &form);
            skip.inspect(|skip| lowering.code.place(*skip));
        } else {
            lowering.code.keep(statement);
        }
    }
    lowering.code.finish(function);
}

struct Lowering<'a> {
    code: Builder,
    table: u64,
    /// The registers that the function reads. A texture instruction always has four results, and
    /// `ptxas` drops those that nothing reads, so they must take no faults.
    used: HashSet<Reg>,
    /// The functions that the lowered code calls.
    samplers: &'a mut Vec<Sampler>,
}

impl Lowering<'_> {
    fn lower(&mut self, original: &Instruction, form: &Form) {
        let code = &mut self.code;
        let object = Object::find(code, self.table, form.handle, form.access, original.origin);
        let is_used =
            |index: &usize| form.data[*index].as_reg().is_some_and(|reg| self.used.contains(&reg));
        let wanted: Vec<usize> = (0..form.data.len()).filter(is_used).collect();
        let mut sample = |geometry| {
            let sampler = Sampler::new(geometry, form.operation, &wanted);
            let values = sampler.call(code, object, form);
            if !self.samplers.contains(&sampler) {
                self.samplers.push(sampler);
            }
            values
        };
        let values = match (form.operation, form.access) {
            (Operation::Read, Access::Sample(geometry)) => sample(geometry),
            (Operation::Read, _) => sample::fetch(code, object, &form.coordinates[0], &wanted),
            (Operation::Gather(_), _) => sample(Geometry::Plane),
            (Operation::Query(axis), _) => {
                let field = [offset::SIZE, offset::REPORTED, offset::REPORTED + 4][axis];
                vec![object.word(code, field)]
            }
            (Operation::Load(transfer), _) => {
                let loaded = surface::load(code, object, form, transfer, original.origin);
                wanted.iter().map(|index| loaded[*index]).collect()
            }
            (Operation::Store(transfer), _) => {
                return surface::store(code, object, form, transfer, original.origin);
            }
        };
        for (index, value) in wanted.into_iter().zip(values) {
            deliver(code, original, &form.data[index], value);
        }
    }
}

/// Moves a value to a result of the original, whose faults the move takes.
fn deliver(code: &mut Builder, original: &Instruction, result: &Operand, value: Reg) {
    let is_float = original.ty() == Some(Type::F32);
    let ty = if is_float { Type::F32 } else { Type::untyped(value.bits()) };
    let stands_for = Some(original.mnemonic().into());
    code.push(Instruction { origin: original.origin, stands_for, ..op!(Mov[ty], result, value) });
}

//! Loads and stores of surfaces. Their first coordinate counts bytes, and they convert nothing.

use super::form::{Form, Outside, Transfer};
use super::object::{Object, trap_if};
use warpguard_ir::{Builder, Instruction, Modifier, Operand, Origin, Predicate, Qualifier, Reg};
use warpguard_ir::{ToOperand, Type, at, op, when};

/// Returns the loaded elements.
pub fn load(
    code: &mut Builder,
    object: Object,
    form: &Form,
    transfer: Transfer,
    origin: Origin,
) -> Vec<Reg> {
    let (address, is_made) = locate(code, object, form, transfer, origin);
    let register_type = Type::untyped(transfer.ty.bits().max(16));
    let values: Vec<_> =
        form.data.iter().map(|_| code.compute(op!(Mov[register_type], 0))).collect();
    let ty = Type::unsigned(transfer.ty.bits());
    let access = op!(Ld.Global[ty], elements(&values), at(address, 0));
    code.push_if(is_made, with_modifiers(access, transfer, values.len()));
    values
}

pub fn store(code: &mut Builder, object: Object, form: &Form, transfer: Transfer, origin: Origin) {
    let (address, is_made) = locate(code, object, form, transfer, origin);
    let access = op!(St.Global[transfer.ty], at(address, 0), elements(form.data));
    code.push_if(is_made, with_modifiers(access, transfer, form.data.len()));
}

fn elements(values: &[impl ToOperand]) -> Operand {
    if let [single] = values { single.to_operand() } else { Operand::vector(values) }
}

/// Puts the cache operator and the vector's size between an access's space and its type.
fn with_modifiers(mut access: Instruction, transfer: Transfer, count: usize) -> Instruction {
    let vector = [(2, Qualifier::V2), (4, Qualifier::V4)].into_iter().find(|(n, _)| *n == count);
    let added = transfer.cache_operator.into_iter().chain(vector.map(|(_, size)| size));
    access.modifiers.splice(1..1, added.map(Modifier::from));
    access
}

/// Returns the access's address, and the condition on which it is made. The thread traps if the
/// access is misaligned, or lies outside and must trap.
fn locate(
    code: &mut Builder,
    object: Object,
    form: &Form,
    transfer: Transfer,
    origin: Origin,
) -> (Reg, Option<Predicate>) {
    let bytes = transfer.ty.bytes() * form.data.len() as u32;
    let texels = object.texels(code);
    let is_outside = code.compute(op!(Mov.Pred, 0));
    // Clamps a coordinate to the places before `end` where an element of this size fits.
    let clamp = |code: &mut Builder, coordinate: Reg, end: Reg, size: u32| {
        let last = code.compute(op!(Sub.S32, end, size));
        let clamped = code.compute(op!(Min.S32, coordinate, last));
        code.push(op!(Setp.Ne.Or.S32, is_outside, clamped, coordinate, is_outside));
        code.push(op!(Setp.Lt.Or.S32, is_outside, coordinate, 0, is_outside));
        code.compute(op!(Max.S32, clamped, 0))
    };
    // The hardware takes only 16 bits of a surface's layer.
    let layer = form.layer.map(|layer| code.compute(op!(And.B32, layer, 0xffff)));
    let [y, z] = [1, 2].map(|axis| {
        let given = form.coordinates.get(axis).map(|given| code.compute(op!(Mov.B32, given)));
        let coordinate = given.or(layer.filter(|_| axis == 2))?;
        let size = object.size(code, axis);
        Some(clamp(code, coordinate, size, 1))
    });
    let x = code.compute(op!(Mov.B32, form.coordinates[0]));
    let width = object.size(code, 0);
    let row_bytes = code.compute(op!(Mul.Lo.U32, width, texels.bytes));
    let column = clamp(code, x, row_bytes, bytes);

    let is_misaligned = |code: &mut Builder, number: Reg| {
        let remainder = code.compute(op!(And.B32, number, bytes - 1));
        code.compute(op!(Setp.Ne.B32, remainder, 0))
    };
    let fails = is_misaligned(code, x);
    match transfer.outside {
        Outside::Trap => code.push(op!(Or.Pred, fails, fails, is_outside)),
        // A row that ends in a part of an element has no aligned last place to clamp to.
        Outside::Clamp => {
            let is_ragged = is_misaligned(code, row_bytes);
            code.push_if(when(is_outside), op!(Or.Pred, fails, fails, is_ragged));
        }
        Outside::Zero => {}
    }
    trap_if(code, fails, origin);
    let row = texels.row(code, y, z);
    let address = code.compute(op!(Mad.Wide.U32, column, 1, row));
    (address, (transfer.outside == Outside::Zero).then_some(!when(is_outside)))
}

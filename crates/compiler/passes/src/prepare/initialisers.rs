//! Evaluates the initialisers of a module's variables.
//!
//! Those variables have moved to the arena, so warpguard has to write their first contents in place
//! of the driver.

use super::Placement;
use super::number_functions::function_addresses;
use std::cell::OnceCell;
use std::collections::HashMap;
use warpguard_ir::{Origin, Refusal};
use warpguard_ptx::{self as ptx, Init, Type, Variable};

/// What one of the module's variables holds at first; `None` if it has no initialiser, and so is
/// zero.
pub fn initial_bytes(
    module: &ptx::Module,
    variable: &Variable,
    placement: &Placement,
) -> Result<Option<Vec<u8>>, Refusal> {
    let Some(init) = &variable.init else { return Ok(None) };
    let refuse = |problem: &str| {
        Refusal::at(Origin::from_ptx(variable.line, None), format!("`{}` {problem}", variable.name))
    };
    if variable.size() > 1 << 32 {
        return Err(refuse("has an initialiser and is larger than 4 GiB"));
    }
    let mut bytes = vec![0; variable.size() as usize];
    let mut shape: Vec<u64> = variable.dims.iter().map(|dim| dim.unwrap_or(0)).collect();
    shape.extend((variable.vector > 1).then_some(u64::from(variable.vector)));
    if has_gap(init, &shape, true) {
        return Err(refuse(
            "has a short row before another, which PTX pads and `ptxas` doesn't; write out its zeros",
        ));
    }
    let initialiser =
        Initialiser { ty: variable.ty, module, placement, functions: OnceCell::new() };
    initialiser
        .write(init, &shape, &mut bytes)
        .ok_or_else(|| refuse("has an initialiser that can't be evaluated"))?;
    Ok(Some(bytes))
}

/// Whether a list is shorter than its dimension, other than at the very end of the initialiser.
fn has_gap(init: &Init, shape: &[u64], is_last: bool) -> bool {
    let (Init::List(values), [len, inner @ ..]) = (init, shape) else { return false };
    !is_last && (values.len() as u64) < *len
        || (1..).zip(values).any(|(row, values_of_row)| {
            has_gap(values_of_row, inner, is_last && row == values.len())
        })
}

struct Initialiser<'a> {
    ty: Type,
    module: &'a ptx::Module,
    placement: &'a Placement,
    /// Filled on first use, since it takes a walk through the module and few initialisers name a function.
    functions: OnceCell<HashMap<&'a str, u64>>,
}

impl Initialiser<'_> {
    fn write(&self, init: &Init, shape: &[u64], bytes: &mut [u8]) -> Option<()> {
        let size = self.ty.bytes() as usize;
        let Init::List(values) = init else {
            let value = u128::from(self.scalar(init)?).to_le_bytes();
            bytes.get_mut(..size)?.copy_from_slice(&value[..size]);
            return Some(());
        };
        let inner = shape.get(1..)?;
        values.iter().enumerate().try_for_each(|(index, value)| {
            let rows = matches!(value, Init::List(_));
            let stride = if rows { inner.iter().product::<u64>() as usize * size } else { size };
            self.write(value, inner, bytes.get_mut(index * stride..)?)
        })
    }

    fn scalar(&self, init: &Init) -> Option<u64> {
        Some(match (init, self.ty) {
            (&Init::Int(value), Type::F32) => (value as f32).to_bits().into(),
            (&Init::Int(value), Type::F64) => (value as f64).to_bits(),
            (&Init::Int(value), _) => value as u64,
            // `ptxas` doesn't widen these, even for an `.f64`.
            (&Init::F32(bits), _) => bits.into(),
            (&Init::F64(bits), Type::F32 | Type::B32) => {
                (f64::from_bits(bits) as f32).to_bits().into()
            }
            (&Init::F64(bits), _) => bits,
            (Init::Address { name, offset, mask, .. }, _) => {
                let number = || function_addresses(self.module, self.placement.module);
                let function = || self.functions.get_or_init(number).get(name.as_str());
                let base = self.placement.variables.get(name).or_else(function)?;
                let address = base.wrapping_add_signed(*offset);
                mask.map_or(Some(address), |mask| {
                    (address & mask).checked_shr(mask.trailing_zeros())
                })?
            }
            (Init::List(_) | Init::Raw(_), _) => return None,
        })
    }
}

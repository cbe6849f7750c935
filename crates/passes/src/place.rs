//! Moves a module's global and constant variables into the arena.

use crate::Refusal;
use crate::build::{Arg, Code, op};
use crate::extract::definitions_mut;
use crate::names::symbol_of;
use crate::number_functions::function_addresses;
use std::collections::{BTreeMap, HashMap};
use warpguard_ptx::analysis::Declarations;
use warpguard_ptx::{Function, Init, Instruction, Item, Module, Opcode, Operand};
use warpguard_ptx::{Space, Statement, Type, Variable};

/// Where one loaded module lives.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Placement {
    /// Tells the functions of different modules apart.
    pub module: u32,
    /// The address of each of its [`variables`].
    pub variables: BTreeMap<String, u64>,
}

fn is_placed(variable: &Variable) -> bool {
    matches!(variable.space, Space::Global | Space::Const)
        && !variable.is_extern()
        && !variable.ty.is_opaque()
}

/// The variables that need a place in the arena.
pub fn variables(module: &Module) -> impl Iterator<Item = &Variable> {
    let inner = module.definitions().flat_map(Function::variables);
    module.variables().chain(inner).filter(|variable| is_placed(variable))
}

/// What one of the module's variables holds at first; `None` if it has no initialiser, and so is
/// zero.
pub fn initial_bytes(
    module: &Module,
    variable: &Variable,
    placement: &Placement,
) -> Result<Option<Vec<u8>>, Refusal> {
    let Some(init) = &variable.init else { return Ok(None) };
    let refuse =
        |problem: &str| Refusal::new(variable.line, format!("`{}` {problem}", variable.name));
    if variable.size() > 1 << 32 {
        return Err(refuse("has an initialiser and is larger than 4 GiB"));
    }
    let functions = function_addresses(module, placement.module);
    let mut bytes = vec![0; variable.size() as usize];
    let mut shape: Vec<u64> = variable.dims.iter().map(|dim| dim.unwrap_or(0)).collect();
    shape.extend((variable.vector > 1).then_some(u64::from(variable.vector)));
    if has_gap(init, &shape, true) {
        return Err(refuse(
            "has a short row before another, which PTX pads and `ptxas` doesn't; write out its zeros",
        ));
    }
    let initialiser = Initialiser { ty: variable.ty, placement, functions };
    initialiser
        .write(init, &shape, &mut bytes)
        .ok_or_else(|| refuse("has an initialiser that can't be evaluated"))?;
    Ok(Some(bytes))
}

/// Whether a list is shorter than its dimension, other than at the very end of the initialiser.
fn has_gap(init: &Init, shape: &[u64], is_last: bool) -> bool {
    let (Init::List(values), [len, inner @ ..]) = (init, shape) else { return false };
    !is_last && (values.len() as u64) < *len
        || (1..).zip(values).any(|(at, own)| has_gap(own, inner, is_last && at == values.len()))
}

struct Initialiser<'a> {
    ty: Type,
    placement: &'a Placement,
    functions: HashMap<&'a str, u64>,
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
                let base =
                    self.placement.variables.get(name).or(self.functions.get(name.as_str()))?;
                let address = base.wrapping_add_signed(*offset);
                mask.map_or(Some(address), |mask| {
                    (address & mask).checked_shr(mask.trailing_zeros())
                })?
            }
            (Init::List(_) | Init::Raw(_), _) => return None,
        })
    }
}

pub fn place(module: &mut Module, placement: &Placement) -> Result<(), Refusal> {
    let foreign = |v: &&Variable| {
        matches!(v.space, Space::Global | Space::Const | Space::Tex) && !is_placed(v)
    };
    if let Some(variable) = module.variables().find(foreign) {
        let kind = if variable.is_extern() {
            "defined in another module"
        } else {
            "a texture or surface reference"
        };
        return Err(Refusal::new(variable.line, format!("`{}` is {kind}", variable.name)));
    }
    let address = |name: &str| placement.variables.get(&*symbol_of(name)).map(|&own| own as i64);
    if let Some(variable) = variables(module).find(|v| address(&v.name).is_none()) {
        return Err(Refusal::new(variable.line, format!("`{}` has no address", variable.name)));
    }
    module.items.retain(|item| !matches!(item, Item::Variable(variable) if is_placed(variable)));
    for function in definitions_mut(module) {
        let declarations = Declarations::of(function);
        let address = |name: &str| {
            let hidden = declarations.get(name).is_some_and(|variable| !is_placed(variable));
            address(name).filter(|_| !hidden)
        };
        let mut code = Code::new("place");
        for statement in function.statements() {
            match statement {
                Statement::Variable(variable) if is_placed(variable) => {}
                Statement::Instruction(instruction) => {
                    let instruction = rewrite(&mut code, instruction.clone(), &address)?;
                    code.push(instruction);
                }
                other => code.statement(other.clone()),
            }
        }
        function.body = Some(code.finish());
    }
    Ok(())
}

fn rewrite(
    code: &mut Code,
    mut instruction: Instruction,
    address: &impl Fn(&str) -> Option<i64>,
) -> Result<Instruction, Refusal> {
    let mut placed = false;
    for operand in &mut instruction.operands {
        let replacement = match operand {
            Operand::Name(name) => address(name).map(Operand::Int),
            Operand::Offset(name, offset) => {
                address(name).map(|at| at.wrapping_add(*offset).operand())
            }
            Operand::Address { base: Some(name), offset } => {
                // `ptxas` takes no 64-bit address as a literal.
                address(name)
                    .map(|at| Operand::address(code.value(Type::B64, op!("mov.u64", at)), *offset))
            }
            _ => None,
        };
        placed |= replacement.is_some();
        if let Some(replacement) = replacement {
            *operand = replacement;
        }
    }
    let space = instruction.space();
    let narrow = instruction.ty().is_some_and(|ty| ty.bits() < 64);
    match instruction.opcode() {
        Opcode::Mov | Opcode::Cvta if placed && narrow => {
            return Err(Refusal::of(&instruction, "takes a variable's address in 32 bits"));
        }
        Opcode::Cvta if placed || space == Some(Space::Const) => {
            let Instruction { name, modifiers, .. } = op!("mov.u64");
            return Ok(Instruction { name, modifiers, ..instruction });
        }
        Opcode::Isspacep if space == Some(Space::Const) => {
            return Err(Refusal::of(&instruction, "asks where constants lie, and they have moved"));
        }
        Opcode::Ld if space == Some(Space::Const) => {
            let at =
                instruction.modifiers.iter().position(|modifier| modifier == "const").unwrap_or(0);
            instruction.modifiers.splice(at..=at, ["global".to_owned(), "nc".to_owned()]);
        }
        _ => {}
    }
    Ok(instruction)
}

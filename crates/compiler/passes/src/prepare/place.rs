//! Moves a module's global and constant variables into the arena.
//!
//! Each use of such a variable becomes its fixed address. The driver would put it elsewhere in each
//! run, and once more for each kernel that is compiled alone. Loads of constants become read-only
//! global loads.

use std::collections::{BTreeMap, HashMap};
use warpguard_ir::{Address, Base, Builder, Instruction, Modifier, Module, Opcode, Operand};
use warpguard_ir::{Qualifier, Refusal, Space, Statement, ToOperand, Var, Variable, at, op};
use warpguard_ptx as ptx;

/// Where one loaded module lives.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Placement {
    /// Tells the functions of different modules apart.
    pub module: u32,
    /// The address of each of its [`variables`], and perhaps of the
    /// [table of textures](crate::texture_table::TABLE).
    pub variables: BTreeMap<String, u64>,
}

fn is_placed(variable: &ptx::Variable) -> bool {
    matches!(variable.space, Space::Global | Space::Const)
        && !variable.is_extern()
        && !variable.ty.is_opaque()
}

/// The variables that need a place in the arena.
pub fn variables(module: &ptx::Module) -> impl Iterator<Item = &ptx::Variable> {
    let inner = module.definitions().flat_map(ptx::Function::variables);
    module.variables().chain(inner).filter(|variable| is_placed(variable))
}

pub fn place(
    module: &mut Module,
    whole: &ptx::Module,
    placement: &Placement,
) -> Result<(), Refusal> {
    let addresses = addresses(module, whole, placement)?;
    module.variables.retain(|variable| !is_placed(variable));
    for function in &mut module.functions {
        let mut code = Builder::new("place", function);
        for statement in std::mem::take(&mut function.body) {
            match statement {
                Statement::Variable(variable) if is_placed(&variable) => {}
                Statement::Instruction(mut instruction) => {
                    rewrite(&mut code, &mut instruction, &addresses)?;
                    code.push(instruction);
                }
                other => code.keep(other),
            }
        }
        code.finish(function);
    }
    Ok(())
}

/// The address of each of the kernel's global and constant variables.
fn addresses(
    module: &Module,
    whole: &ptx::Module,
    placement: &Placement,
) -> Result<HashMap<Var, i64>, Refusal> {
    let mut namesakes: HashMap<&str, u32> = HashMap::new();
    variables(whole).for_each(|variable| *namesakes.entry(&variable.name).or_default() += 1);
    let address = |variable: &Variable| {
        let name = &variable.name;
        let problem = match placement.variables.get(name) {
            _ if variable.is_extern() => format!("`{name}` is defined in another module"),
            _ if !is_placed(variable) => format!("`{name}` is a texture or surface reference"),
            // A placement knows variables by their names alone.
            _ if namesakes[name.as_str()] > 1 => {
                format!("two symbols of the module are named `{name}`")
            }
            None => format!("`{name}` has no address"),
            Some(address) => return Ok((variable.var, *address as i64)),
        };
        Err(Refusal::at(variable.origin(), problem))
    };
    let needs_address =
        |variable: &&Variable| matches!(variable.space, Space::Global | Space::Const | Space::Tex);
    module.all_variables().filter(needs_address).map(address).collect()
}

fn rewrite(
    code: &mut Builder,
    instruction: &mut Instruction,
    addresses: &HashMap<Var, i64>,
) -> Result<(), Refusal> {
    let mut has_replaced = false;
    for operand in &mut instruction.operands {
        let Some(address) = operand.variable().and_then(|var| addresses.get(&var)) else {
            continue;
        };
        *operand = match *operand {
            // `ptxas` takes no 64-bit address as a literal.
            Operand::Address(Address { base: Base::Variable(_), offset }) => {
                at(code.compute(op!(Mov.U64, address)), offset).to_operand()
            }
            Operand::Variable(_, offset) => Operand::Int(address.wrapping_add(offset)),
            _ => continue,
        };
        has_replaced = true;
    }
    let is_const = instruction.space() == Some(Space::Const);
    let is_narrow = instruction.ty().is_some_and(|ty| ty.bits() < 64);
    match instruction.opcode {
        Opcode::Mov | Opcode::Cvta if has_replaced && is_narrow => {
            return Err(Refusal::of(instruction, "takes a variable's address in 32 bits"));
        }
        Opcode::Cvta if has_replaced || is_const => instruction.set_mnemonic(op!(Mov.U64)),
        Opcode::Isspacep if is_const => {
            return Err(Refusal::of(instruction, "asks where constants lie, and they have moved"));
        }
        _ if is_const && instruction.effects().accesses().next().is_some() => {
            let in_arena = |modifier| match modifier {
                Modifier::Space(Space::Const) => vec![Space::Global.into(), Qualifier::Nc.into()],
                other => vec![other],
            };
            instruction.modifiers = instruction.modifiers.drain(..).flat_map(in_arena).collect();
        }
        _ => {}
    }
    Ok(())
}

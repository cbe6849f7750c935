//! Decides which multiplications and additions fuse, and writes the decision out.
//!
//! `ptxas` may fuse a `mul` and an `add` that have no rounding modifier, and anything placed between
//! them changes its mind, and so the result's bits. After this pass it has no choice left: a build
//! with fault hooks, a build without, and the CPU device all compute the same. The rule follows
//! what `ptxas` does, so that this is nearly always what the untouched program computes too.

use std::collections::{HashMap, HashSet};
use warpguard_ir::{Builder, Function, Instruction, Module, Opcode, Operand, Qualifier, Reg};
use warpguard_ir::{Statement, Type, op};
use warpguard_ptx as ptx;

pub fn contract(module: &mut Module) {
    for function in &mut module.functions {
        let fusions = find_fusions(&function.body);
        apply(function, &fusions);
    }
}

/// Whether `ptxas` has a choice to make in this module.
pub fn may_contract(module: &ptx::Module) -> bool {
    let has_open = |opcodes: &[Opcode]| {
        let all = module.definitions().flat_map(ptx::Function::instructions);
        all.filter(|parsed| opcodes.contains(&parsed.opcode()))
            .any(|parsed| open_type(&Instruction::from_mnemonic(&parsed.mnemonic())).is_some())
    };
    has_open(&[Opcode::Mul]) && has_open(&[Opcode::Add, Opcode::Sub])
}

/// The type of a floating-point `mul`, `add` or `sub` that leaves its rounding open.
fn open_type(instruction: &Instruction) -> Option<Type> {
    let is_open = matches!(instruction.opcode, Opcode::Mul | Opcode::Add | Opcode::Sub)
        && !instruction.has_any(&Qualifier::ROUNDINGS)
        && instruction.types().count() == 1;
    instruction.ty().filter(|ty| is_open && ty.is_float())
}

/// As [`open_type`], but only for an instruction with its three operands.
fn fusable_type(instruction: &Instruction) -> Option<Type> {
    open_type(instruction).filter(|_| instruction.operands.len() == 3)
}

/// An addition that takes a product's factors in place of the product.
#[derive(Clone, Copy)]
struct Fusion {
    /// The index of the multiplication among the statements.
    multiplication: usize,
    /// The addition's operand that is the product: 1 or 2.
    operand: usize,
}

/// The fusions, by the index of their addition among the statements.
fn find_fusions(body: &[Statement]) -> HashMap<usize, Fusion> {
    let mut write_counts: HashMap<Reg, u32> = HashMap::new();
    let mut readers: HashMap<Reg, Vec<&Instruction>> = HashMap::new();
    let mut candidates = Vec::new();
    for (index, statement) in body.iter().enumerate() {
        let Statement::Instruction(instruction) = statement else { continue };
        instruction.writes().into_iter().for_each(|reg| *write_counts.entry(reg).or_default() += 1);
        for reg in instruction.reads() {
            readers.entry(reg).or_default().push(instruction);
        }
        candidates.extend(fusable_type(instruction).map(|ty| (index, instruction, ty)));
    }
    // A product fuses only if every instruction that reads it can take its factors.
    let mut products: HashMap<Reg, usize> = HashMap::new();
    for &(index, mul, ty) in &candidates {
        let (Opcode::Mul, Operand::Reg(product)) = (mul.opcode, &mul.operands[0]) else { continue };
        let takes_factors = |add: &&Instruction| {
            add.opcode != Opcode::Mul
                && fusable_type(add) == Some(ty)
                && add.has(Qualifier::Ftz) == mul.has(Qualifier::Ftz)
                && add.operands[1] != add.operands[2]
        };
        if mul.predicate.is_none()
            && !mul.has(Qualifier::Sat)
            && ty != Type::F32x2
            && write_counts[product] == 1
            && readers.get(product).is_some_and(|readers| readers.iter().all(takes_factors))
        {
            products.insert(*product, index);
        }
    }
    // An addition of two products takes the one with fewer readers, and otherwise the first.
    let choose = |&(index, add, _): &(usize, &Instruction, Type)| {
        let rank = |operand: usize| {
            let product = add.operands[operand].as_reg()?;
            Some((readers[&product].len(), operand, *products.get(&product)?))
        };
        let (_, operand, multiplication) = [1, 2].into_iter().filter_map(rank).min()?;
        Some((index, Fusion { multiplication, operand }))
    };
    candidates.iter().filter_map(choose).collect()
}

/// Writes out the fusions, and gives every other open instruction a rounding modifier, which
/// forbids fusing it.
fn apply(function: &mut Function, fusions: &HashMap<usize, Fusion>) {
    let (mut code, body) = (Builder::new("fuse", function), std::mem::take(&mut function.body));
    // A factor's register may change before the addition, so the multiplication saves both.
    let mut factors: HashMap<usize, [Reg; 2]> = HashMap::new();
    let mut still_read = HashSet::new();
    for (index, statement) in body.iter().enumerate() {
        let Statement::Instruction(instruction) = statement else { continue };
        let mut read = instruction.reads();
        if let (Some(fusion), Some(ty)) = (fusions.get(&index), instruction.ty()) {
            let new_pair = || [(); 2].map(|()| code.register(storage(ty)));
            factors.entry(fusion.multiplication).or_insert_with(new_pair);
            read.retain(|reg| Some(*reg) != instruction.operands[fusion.operand].as_reg());
        }
        still_read.extend(read);
    }
    for (index, statement) in body.into_iter().enumerate() {
        let Statement::Instruction(mut instruction) = statement else {
            code.keep(statement);
            continue;
        };
        let Some(ty) = fusable_type(&instruction) else {
            code.push(instruction);
            continue;
        };
        if let Some(saved) = factors.get(&index) {
            for (register, factor) in saved.iter().zip(&instruction.operands[1..]) {
                code.push(op!(Mov[storage(ty)], register, factor));
            }
            if !instruction.writes().iter().any(|reg| still_read.contains(reg)) {
                continue;
            }
        }
        if let Some(fusion) = fusions.get(&index) {
            fuse(&mut code, &mut instruction, ty, factors[&fusion.multiplication], fusion.operand);
        }
        instruction.modifiers.insert(0, Qualifier::Rn.into());
        code.push(instruction);
    }
    code.finish(function);
}

/// The type of a register for values of this type.
fn storage(ty: Type) -> Type {
    if ty.is_half() { Type::untyped(ty.bits()) } else { ty }
}

/// Turns the addition into an `fma` of the factors and its other operand.
fn fuse(code: &mut Builder, add: &mut Instruction, ty: Type, factors: [Reg; 2], product: usize) {
    let [mut a, b] = factors.map(Operand::Reg);
    let mut c = add.operands[3 - product].clone();
    if add.opcode == Opcode::Sub {
        let negated = if product == 1 { &mut c } else { &mut a };
        *negated = Operand::Reg(code.compute_as(storage(ty), op!(Neg[ty], *negated)));
    }
    add.opcode = Opcode::Fma;
    add.operands = vec![add.operands[0].clone(), a, b, c];
}

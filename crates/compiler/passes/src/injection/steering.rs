//! Finds the loads whose values *steer* a kernel, to show that faults are safe in a kernel that
//! can't be sandboxed.
//!
//! A value steers if it can reach a branch, an address, a barrier, a descriptor or any other
//! operand that is not plain data. A launch in which no such load is executed does the same
//! whatever memory and accumulators hold: it touches the same addresses and waits in the same
//! places. If it has run well once, no fault in those can make it fault or hang.

use std::collections::{HashMap, HashSet};
use warpguard_ir::{Family, Flow, Function, FunctionId, Instruction, Knowledge, Opcode, Operand};
use warpguard_ir::{Qualifier, Refusal, Reg, Space, Steering};

/// Something that carries a value from one instruction to another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Carrier {
    Register(Reg),
    /// The flag that `add.cc` and its kin set.
    Carry,
}

/// The instructions of a kernel, and the indices of those that write each carrier.
struct Dataflow<'a> {
    code: Vec<&'a Instruction>,
    writers: HashMap<Carrier, Vec<usize>>,
}

impl<'a> Dataflow<'a> {
    fn of(kernel: &'a Function) -> Self {
        let (code, mut writers) =
            (Vec::from_iter(kernel.instructions()), HashMap::<_, Vec<_>>::new());
        for (index, instruction) in code.iter().enumerate() {
            let carry = instruction.effects().writes_carry.then_some(Carrier::Carry);
            for carrier in instruction.writes().into_iter().map(Carrier::Register).chain(carry) {
                writers.entry(carrier).or_default().push(index);
            }
        }
        Dataflow { code, writers }
    }

    /// The indices of the instructions whose results can reach these registers. The search ends at loads.
    fn producers(&self, registers: Vec<Reg>) -> HashSet<usize> {
        let mut pending: Vec<_> = registers.into_iter().map(Carrier::Register).collect();
        let mut found = HashSet::new();
        while let Some(carrier) = pending.pop() {
            for &index in self.writers.get(&carrier).into_iter().flatten() {
                let effects = self.code[index].effects();
                if found.insert(index) && !effects.loads_result() {
                    pending.extend(self.code[index].reads().into_iter().map(Carrier::Register));
                    pending.extend(effects.reads_carry.then_some(Carrier::Carry));
                }
            }
        }
        found
    }

    /// Refuses a bulk copy unless its tensor map, the descriptor of its addresses, is a kernel
    /// parameter. Hardware reads the map by itself, and no fault can corrupt a parameter.
    fn check_tensor_map(&self, copy: &Instruction) -> Result<(), Refusal> {
        let maps = copy.operands.iter().filter_map(|operand| match operand {
            Operand::Bracket(parts) => parts.first(),
            _ => None,
        });
        let producers = self.producers(maps.flat_map(Operand::registers).collect());
        let producers = || producers.iter().map(|index| self.code[*index]);
        let keeps_address = |producer: &Instruction| {
            matches!(producer.opcode, Opcode::Mov | Opcode::Add | Opcode::Cvta)
        };
        let is_parameter = |producer: &Instruction| producer.space() == Some(Space::Param);
        match producers().all(keeps_address) && producers().any(is_parameter) {
            true => Ok(()),
            false => Err(Refusal::of(copy, "has a tensor map that is not a parameter")),
        }
    }
}

/// The registers of an instruction that must not depend on data.
fn steering_registers(instruction: &Instruction) -> Result<Vec<Reg>, Refusal> {
    let (effects, operands) = (instruction.effects(), instruction.operands.iter());
    let is_built_in = |callee: &FunctionId| callee.is_printf() || callee.is_failed_assertion();
    let is_expression = |leaf: &Operand| matches!(leaf, Operand::Expression(_));
    if operands.clone().flat_map(Operand::leaves).any(is_expression) {
        return Err(Refusal::of(instruction, "has an operand that is an expression"));
    } else if effects.knowledge == Knowledge::None {
        return Err(Refusal::of(instruction, "is not known to be safe with faults"));
    } else if effects.flow == Flow::Call && !instruction.callee().is_some_and(is_built_in) {
        return Err(Refusal::of(instruction, "calls a function; build with optimisation"));
    }
    let steering: Vec<&Operand> = match effects.steering {
        Steering::Nothing => return Ok(Vec::new()),
        Steering::OnlyPredicate => Vec::new(),
        Steering::Addresses => {
            let policy =
                instruction.operands.last().filter(|_| instruction.has(Qualifier::CacheHint));
            operands
                .filter(|operand| matches!(operand, Operand::Address(_)))
                .chain(policy)
                .collect()
        }
        Steering::Mask => instruction.operands.last().into_iter().collect(),
        Steering::AllButFragments => {
            operands.filter(|operand| !matches!(operand, Operand::Vector(_))).collect()
        }
        Steering::AllOperands => operands.collect(),
    };
    let predicate = instruction.predicate.map(|predicate| predicate.reg);
    Ok(steering.into_iter().flat_map(Operand::registers).chain(predicate).collect())
}

/// The indices of the instructions that must not be executed in a launch with faults: the loads that steer,
/// and calls of `printf`, which follows pointers in its data.
pub fn steering_loads(kernel: &Function) -> Result<HashSet<usize>, Refusal> {
    let dataflow = Dataflow::of(kernel);
    let code = &dataflow.code;
    let registers = code.iter().map(|instruction| steering_registers(instruction));
    let registers = registers.collect::<Result<Vec<_>, _>>()?.concat();
    for copy in code.iter().filter(|instruction| instruction.has(Qualifier::Tensor)) {
        dataflow.check_tensor_map(copy)?;
    }
    let mut steering = dataflow.producers(registers);
    let is_product = |index: &&usize| {
        let effects = code[**index].effects();
        effects.family == Family::Tensor && effects.steering == Steering::AllButFragments
    };
    if let Some(product) = steering.iter().filter(is_product).min() {
        return Err(Refusal::of(code[*product], "has results that decide a branch or an address"));
    }
    steering.retain(|index| code[*index].effects().loads_result());
    steering.extend((0..code.len()).filter(|index| code[*index].effects().flow == Flow::Call));
    Ok(steering)
}

#[cfg(test)]
mod tests {
    /// The mnemonics that must not run, or the refusal.
    fn found(body: &str) -> String {
        let text = format!(
            ".version 8.0 .target sm_90a .address_size 64 .entry k(.param .u64 in, .param .b8 map[128]) {{
             .reg .b32 %a, %b, %d<4>; .reg .b64 %at, %w; .reg .pred %p; ld.param.u64 %at, [in];
             wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%d0, %d1, %d2, %d3}}, %w, %w, 1, 1, 1, 0, 0;
             {body} end: ret; }}"
        );
        let module = warpguard_ir::lower(&warpguard_ptx::parse(&text).unwrap(), "k").unwrap();
        let kernel = &module.functions[0];
        match super::steering_loads(kernel) {
            Ok(all) => kernel
                .instructions()
                .enumerate()
                .filter(|(index, _)| all.contains(index))
                .map(|(_, instruction)| instruction.mnemonic())
                .collect(),
            Err(refusal) => refusal.to_string(),
        }
    }

    #[test]
    fn data_may_flow_into_memory_and_nowhere_else() {
        let copy = "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%at, {%a}], [%b];";
        let mapped =
            format!("mov.b64 %at, map; cvta.param.u64 %at, %at; {copy}").replace("%at", "%w");
        for (body, expected) in [
            (
                "ld.global.b32 %a, [%at]; setp.gt.f32 %p, %a, %d0; @%p mov.b32 %a, %d1; st.global.b32 [%at], %a;",
                "",
            ),
            ("shfl.sync.idx.b32 %a, %d0, %d1, 31, -1; atom.global.add.f32 %b, [%at], %a;", ""),
            (&mapped, ""),
            ("ld.global.b32 %a, [%at]; setp.eq.b32 %p, %a, 0; @%p bra end;", "ld.global.b32"),
            ("ld.shared.b64 %w, [%a];", "ld.shared.b64"),
            (
                "atom.global.add.u32 %a, [%at], 1; setp.eq.b32 %p, %a, 0; @%p mov.b32 %b, 1; bar.sync %b;",
                "atom.global.add.u32",
            ),
            (&format!("ld.global.b32 %a, [%at]; {mapped}"), "ld.global.b32"),
            ("setp.gt.f32 %p, %d0, %d1; @%p st.global.b32 [%at], %a;", "decide a branch"),
            ("cvt.rzi.u32.f32 %a, %d2; ld.shared.b32 %b, [%a];", "decide a branch"),
            ("shfl.sync.idx.b32 %a, %b, 0, 31, %d0;", "decide a branch"),
            ("add.cc.u32 %a, %d0, 1; addc.u32 %b, 0, 0; bar.sync %b;", "decide a branch"),
            (".reg .v2 .b32 %v; ld.v2.b32 %v, [%at]; mov.b32 %a, %v.y; bar.sync %a;", "ld.v2.b32"),
            (copy, "not a parameter"),
            ("novel.b32 %a;", "not known"),
        ] {
            let found = found(body);
            assert!(
                found.contains(expected) && found.is_empty() == expected.is_empty(),
                "{body}: {found}"
            );
        }
    }
}

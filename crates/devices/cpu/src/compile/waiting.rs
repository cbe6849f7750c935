//! Finds the loops that do nothing but wait for memory to change.
//!
//! Such a loop stores nothing, and carries no value from one iteration to the next. So while
//! memory stays the same, it never ends. Code that a pass has added doesn't count: the sandbox's fuel
//! is a value that is carried, and it ends the loop only as a hang.

use std::collections::{HashMap, HashSet};
use warpguard_ir::{Access, AccessKind, Flow, Instruction, Module, Operand, Reg, Statement};

/// The PTX lines whose instructions are all in such loops.
pub fn waiting_lines(module: &Module) -> HashSet<u32> {
    let (mut waiting, mut working) = (HashSet::new(), HashSet::new());
    for function in &module.functions {
        let (mut labels, mut code, mut waits) = (HashMap::new(), Vec::new(), Vec::new());
        for statement in &function.body {
            match statement {
                Statement::Label(label) => _ = labels.insert(*label, code.len()),
                Statement::Instruction(instruction) => {
                    code.push(instruction);
                    waits.push(false);
                    let target = instruction.operands.first().and_then(Operand::as_label);
                    if instruction.effects().flow == Flow::Branch
                        && let Some(&start) = target.and_then(|label| labels.get(&label))
                        && only_waits(&code[start..])
                    {
                        waits[start..].fill(true);
                    }
                }
                _ => {}
            }
        }
        for (instruction, waits) in code.iter().zip(waits) {
            let line = instruction.origin.line().unwrap_or(0);
            if waits { &mut waiting } else { &mut working }.insert(line);
        }
    }
    &waiting - &working
}

/// Whether a loop with this body only waits. It may have atomics: whether they change memory is
/// seen when they run.
fn only_waits(body: &[&Instruction]) -> bool {
    let of_program = || body.iter().filter(|instruction| instruction.origin.is_program());
    let acts = |instruction: &&Instruction| {
        let effects = instruction.effects();
        effects.accesses().any(|access: Access| access.kind == AccessKind::Write)
            || matches!(effects.flow, Flow::Call | Flow::BranchTable)
            || effects.reads_carry
    };
    if of_program().any(acts) {
        return false;
    }
    let mut readers: HashMap<Reg, Vec<&Instruction>> = HashMap::new();
    for instruction in body {
        inputs(instruction).for_each(|reg| readers.entry(reg).or_default().push(instruction));
    }
    !of_program().any(|instruction| feeds_itself(instruction, &readers))
}

/// The registers that an instruction reads. Its predicate is left out, since the sandbox makes that
/// depend on every earlier access.
fn inputs(instruction: &Instruction) -> impl Iterator<Item = Reg> {
    instruction.inputs().iter().flat_map(Operand::registers)
}

/// Whether the instruction's result can reach its inputs, which makes it a loop-carried value.
fn feeds_itself(instruction: &Instruction, readers: &HashMap<Reg, Vec<&Instruction>>) -> bool {
    let (mut reached, mut pending) = (HashSet::new(), instruction.writes());
    while let Some(reg) = pending.pop() {
        if reached.insert(reg) {
            pending
                .extend(readers.get(&reg).into_iter().flatten().flat_map(|reader| reader.writes()));
        }
    }
    inputs(instruction).any(|reg| reached.contains(&reg))
}

#[cfg(test)]
mod tests {
    fn waits(body: &str) -> bool {
        let text = format!(
            ".version 8.0 .target sm_90 .address_size 64 .func f() {{ ret; }} .entry k() {{ \
             .reg .b32 n, m, v; .reg .b64 a, b; .reg .pred p; mov.b32 n, 0;\nagain: {body} @p bra again; }}"
        );
        let module = warpguard_ir::lower(&warpguard_ptx::parse(&text).unwrap(), "k").unwrap();
        super::waiting_lines(&module).contains(&2)
    }

    #[test]
    fn a_loop_waits_only_if_it_neither_stores_nor_counts() {
        let poll = "ld.volatile.u32 v, [a]; setp.eq.u32 p, v, 0;";
        assert!(waits(poll) && waits(&format!("nanosleep.u32 9; {poll}")));
        assert!(waits("atom.cas.b32 v, [a], 0, 1; setp.ne.u32 p, v, 0;"));
        for work in [
            "add.u32 n, n, 1;",
            "add.u32 m, n, 1; mov.b32 n, m;",
            "st.u32 [b], 1;",
            "ld.u64 a, [a];",
            "call f;",
        ] {
            assert!(!waits(&format!("{work} {poll}")), "{work}");
        }
    }
}

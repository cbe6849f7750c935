//! Finds the loops that do nothing but wait for memory to change.
//!
//! Such a loop stores nothing, and carries no value from one iteration to the next. So while
//! memory stays the same, it never ends. Code that a pass has added doesn't count: the guard's fuel
//! is a value that is carried, and it ends the loop only as a hang.

use std::collections::{HashMap, HashSet};
use warpguard_ptx::{Function, Instruction, Opcode, Statement};

/// The PTX lines whose instructions are all in such loops. The functions must be flat.
pub fn waiting_lines<'a>(functions: impl Iterator<Item = &'a Function>) -> HashSet<u32> {
    let (mut waiting, mut working) = (HashSet::new(), HashSet::new());
    for function in functions {
        let (mut labels, mut code, mut waits) = (HashMap::new(), Vec::new(), Vec::new());
        for statement in function.statements() {
            match statement {
                Statement::Label(name) => _ = labels.insert(name.as_str(), code.len()),
                Statement::Instruction(own) => {
                    code.push(own);
                    waits.push(false);
                    let target = own.operands.first().and_then(|target| target.as_name());
                    if own.opcode() == Opcode::Bra
                        && let Some(&start) = target.and_then(|name| labels.get(name))
                        && only_waits(&code[start..])
                    {
                        waits[start..].fill(true);
                    }
                }
                _ => {}
            }
        }
        for (own, waits) in code.iter().zip(waits) {
            if waits { &mut waiting } else { &mut working }.insert(own.line);
        }
    }
    &waiting - &working
}

/// Atomics may be among the instructions. Whether they change memory is seen when they run.
fn only_waits(body: &[&Instruction]) -> bool {
    use Opcode::*;
    let programs = || body.iter().filter(|own| own.line != 0);
    let acts = |own: &&Instruction| matches!(own.opcode(), St | Call | Brx | Addc | Subc | Madc);
    if programs().any(acts) {
        return false;
    }
    let mut readers: HashMap<&str, Vec<&Instruction>> = HashMap::new();
    for own in body {
        inputs(own).for_each(|name| readers.entry(name).or_default().push(own));
    }
    !programs().any(|own| feeds_itself(own, &readers))
}

/// Without the guard, which the passes make depend on every earlier access.
fn inputs(instruction: &Instruction) -> impl Iterator<Item = &str> {
    let operands = instruction.operands.iter().skip(instruction.result().is_some().into());
    operands.flat_map(|own| own.names())
}

fn feeds_itself(instruction: &Instruction, readers: &HashMap<&str, Vec<&Instruction>>) -> bool {
    let (mut reached, mut pending) = (HashSet::new(), instruction.destinations());
    while let Some(name) = pending.pop() {
        if reached.insert(name) {
            pending
                .extend(readers.get(name).into_iter().flatten().flat_map(|own| own.destinations()));
        }
    }
    inputs(instruction).any(|name| reached.contains(name))
}

#[cfg(test)]
mod tests {
    fn waits(body: &str) -> bool {
        let text = format!(
            ".version 8.0 .target sm_90 .entry k() {{ mov.b32 n, 0;\nagain: {body} @p bra again; }}"
        );
        super::waiting_lines(warpguard_ptx::parse(&text).unwrap().definitions()).contains(&2)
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

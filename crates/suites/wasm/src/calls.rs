//! The call graph: which functions recurse, and how deep the stack gets.

use crate::program::{Function, Program};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Walker};
use std::collections::HashSet;
use wasmparser::Operator::*;

/// A strongly connected component of the call graph: one function, or several that call each other.
pub(crate) struct Group {
    pub members: Vec<u32>,
    pub recursive: bool,
}

fn callees<'a>(function: &'a Function) -> impl Iterator<Item = u32> + 'a {
    function.code.iter().filter_map(|operator| match operator {
        Call { function_index } => Some(*function_index),
        _ => None,
    })
}

/// The groups that the entry can reach, with callees before their callers. Intrinsics are left out.
pub(crate) fn groups(program: &Program) -> Vec<Group> {
    let mut graph = DiGraph::<(), ()>::new();
    for _ in &program.functions {
        graph.add_node(());
    }
    for (caller, function) in (0..).zip(&program.functions) {
        graph.extend_with_edges(callees(function).map(|callee| (caller, callee)));
        // Any function may stop the case, and then calls the one that saves the buffered output.
        let save_output =
            program.save_output.filter(|callee| *callee != caller && function.intrinsic.is_none());
        graph.extend_with_edges(save_output.map(|callee| (caller, callee)));
    }
    let reached: HashSet<NodeIndex> = Dfs::new(&graph, program.entry.into()).iter(&graph).collect();
    let has_code = |node: NodeIndex| program.functions[node.index()].intrinsic.is_none();
    let group = |nodes: Vec<NodeIndex>| Group {
        recursive: nodes.len() > 1 || graph.contains_edge(nodes[0], nodes[0]),
        members: nodes.iter().map(|node| node.index() as u32).collect(),
    };
    let components = petgraph::algo::kosaraju_scc(&graph).into_iter();
    components
        .filter(|nodes| reached.contains(&nodes[0]) && has_code(nodes[0]))
        .map(group)
        .collect()
}

/// The most stack that a chain of calls takes, in bytes, and whether all frames have a fixed size.
/// Each function of a recursive group is counted once.
pub(crate) fn stack_depth(program: &Program) -> (u64, bool) {
    let (mut depths, mut bounded) = (vec![0; program.functions.len()], true);
    for Group { members, .. } in &program.groups {
        let functions = || members.iter().map(|member| &program.functions[*member as usize]);
        let below = functions().flat_map(callees).map(|callee| depths[callee as usize]).max();
        let mut depth = below.unwrap_or(0);
        for function in functions() {
            let (size, fixed) = frame_size(function, program.stack_pointer);
            (depth, bounded) = (depth + size, bounded && fixed);
        }
        members.iter().for_each(|member| depths[*member as usize] = depth);
    }
    (depths[program.entry as usize], bounded)
}

/// The size of a function's stack frame, and whether that size is fixed. This recognises the prologue
/// and the epilogue of LLVM's optimised code. If the estimate is too low, the case only runs again
/// with a larger stack.
fn frame_size(function: &Function, stack_pointer: Option<u32>) -> (u64, bool) {
    let (mut size, mut fixed) = (0, true);
    for (position, operator) in function.code.iter().enumerate() {
        match operator {
            GlobalGet { global_index } if Some(*global_index) == stack_pointer => {
                match function.code[position + 1..] {
                    [I32Const { value }, I32Sub, ..] => size += u64::from(value as u32),
                    _ => fixed = false,
                }
            }
            GlobalSet { global_index } if Some(*global_index) == stack_pointer => {
                fixed &= matches!(
                    function.code[..position],
                    [.., GlobalGet { .. }, I32Const { .. }, I32Sub, LocalTee { .. }]
                        | [.., I32Const { .. }, I32Add | I32Sub]
                );
            }
            _ => {}
        }
    }
    (size, fixed)
}

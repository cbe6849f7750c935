//! The call graph: which functions recurse, and how deep the stack gets.

use crate::program::{Function, Program};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Walker};
use std::collections::HashSet;
use wasmparser::Operator::*;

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

pub(crate) fn groups(program: &Program) -> Vec<Group> {
    let mut graph = DiGraph::<(), ()>::new();
    for _ in &program.functions {
        graph.add_node(());
    }
    for (caller, function) in (0..).zip(&program.functions) {
        graph.extend_with_edges(callees(function).map(|callee| (caller, callee)));
        // Any function may stop the case.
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
    let all = petgraph::algo::kosaraju_scc(&graph).into_iter();
    all.filter(|nodes| reached.contains(&nodes[0]) && has_code(nodes[0])).map(group).collect()
}

/// The most that the frames of one chain of calls take, and whether all frames have a fixed size.
pub(crate) fn stack(program: &Program) -> (u64, bool) {
    let (mut depths, mut bounded) = (vec![0; program.functions.len()], true);
    for Group { members, .. } in &program.groups {
        let functions = || members.iter().map(|member| &program.functions[*member as usize]);
        let below = functions().flat_map(callees).map(|callee| depths[callee as usize]).max();
        let mut depth = below.unwrap_or(0);
        for function in functions() {
            let (size, fixed) = frame(function, program.stack_pointer);
            (depth, bounded) = (depth + size, bounded && fixed);
        }
        members.iter().for_each(|member| depths[*member as usize] = depth);
    }
    (depths[program.entry as usize], bounded)
}

/// It knows the prologue and the epilogue that LLVM writes when it optimises. A wrong guess only
/// costs a second run.
fn frame(function: &Function, pointer: Option<u32>) -> (u64, bool) {
    let (mut size, mut fixed) = (0, true);
    for (at, operator) in function.code.iter().enumerate() {
        match operator {
            GlobalGet { global_index } if Some(*global_index) == pointer => {
                match function.code[at + 1..] {
                    [I32Const { value }, I32Sub, ..] => size += u64::from(value as u32),
                    _ => fixed = false,
                }
            }
            GlobalSet { global_index } if Some(*global_index) == pointer => {
                fixed &= matches!(
                    function.code[..at],
                    [.., GlobalGet { .. }, I32Const { .. }, I32Sub, LocalTee { .. }]
                        | [.., I32Const { .. }, I32Add | I32Sub]
                );
            }
            _ => {}
        }
    }
    (size, fixed)
}

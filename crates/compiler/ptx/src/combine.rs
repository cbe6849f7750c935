//! Joins modules of one kernel each into one module, for people to read or assemble.

use crate::{Item, Module, Statement};
use std::collections::HashSet;

/// Joins the modules; `None` if there are none. Each kernel keeps its own copies of functions and
/// variables, under numbered names.
pub fn combine(mut modules: Vec<Module>) -> Option<Module> {
    if modules.len() > 1 {
        modules.iter_mut().enumerate().for_each(|(number, module)| rename_private(module, number));
    }
    modules.into_iter().reduce(|mut whole, part| {
        let new: Vec<Item> =
            part.items.into_iter().filter(|item| !whole.items.contains(item)).collect();
        whole.items.extend(new);
        whole
    })
}

/// Appends `$number` to the names of the module's device functions and variables.
fn rename_private(module: &mut Module, number: usize) {
    let functions =
        module.definitions().filter(|function| !function.is_kernel).map(|function| &function.name);
    let private: HashSet<String> =
        functions.chain(module.variables().map(|variable| &variable.name)).cloned().collect();
    let mut rename = |name: &mut String| {
        if private.contains(name) {
            *name = format!("{name}${number}");
        }
    };
    for item in &mut module.items {
        match item {
            Item::Variable(variable) => rename(&mut variable.name),
            Item::Function(function) => {
                rename(&mut function.name);
                function.body.iter_mut().for_each(|body| rename_in(body, &mut rename));
            }
            Item::Directive(_) => {}
        }
    }
}

fn rename_in(body: &mut [Statement], rename: &mut impl FnMut(&mut String)) {
    for statement in body {
        match statement {
            Statement::Instruction(instruction) => {
                instruction.operands.iter_mut().for_each(|operand| operand.rename(rename))
            }
            Statement::Block(inner) => rename_in(inner, rename),
            _ => {}
        }
    }
}

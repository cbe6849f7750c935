//! Takes one kernel out of its module, so that only what a program launches is ever compiled.

use crate::Refusal;
use std::collections::HashSet;
use warpguard_ptx::analysis::{flatten, reachable};
use warpguard_ptx::{Function, Item, Module, Space, Statement, Variable};

/// The kernel and what it uses, flat, without debug information other than source lines.
pub fn extract(module: &Module, kernel: &str) -> Result<Module, Refusal> {
    if !module.function(kernel).is_some_and(|function| function.is_kernel) {
        return Err(Refusal::new(0, format!("the module has no kernel `{kernel}`")));
    }
    if module.address_size != Some(64) {
        return Err(Refusal::new(0, "the PTX has 32-bit addresses; compile it for a 64-bit host"));
    }
    let mut functions: Vec<Function> = reachable(module, kernel).into_iter().map(flatten).collect();
    for body in functions.iter_mut().filter_map(|function| function.body.as_mut()) {
        body.retain(|statement| !matches!(statement, Statement::Directive(d) if d.name == "loc"));
        for statement in body {
            let Statement::Instruction(instruction) = statement else { continue };
            instruction.operands.iter_mut().for_each(|operand| operand.rename(&mut name_the_axis));
        }
    }
    let used: HashSet<&str> = (functions.iter().flat_map(Function::instructions))
        .flat_map(|instruction| &instruction.operands)
        .flat_map(|operand| operand.names())
        .collect();
    let mut externs = HashSet::new();
    let mut items = Vec::new();
    for item in &module.items {
        match item {
            Item::Variable(variable) if used.contains(variable.name.as_str()) => {
                items.push(Item::Variable(without_linkage(variable)));
            }
            Item::Function(f)
                if used.contains(f.name.as_str()) && module.function(&f.name).is_none() =>
            {
                items.extend(externs.insert(&f.name).then(|| item.clone()));
            }
            Item::Directive(directive) if matches!(directive.name.as_str(), "file" | "pragma") => {
                items.push(item.clone());
            }
            _ => {}
        }
    }
    for function in functions.iter_mut().filter(|function| !function.is_kernel) {
        function.linkage = None;
        items.push(Item::Function(Function { body: None, ..function.clone() }));
    }
    items.extend(functions.into_iter().map(Item::Function));
    crate::names::separate(&mut items, module)?;
    let target = module.target.iter().filter(|word| *word != "debug").cloned().collect();
    Ok(Module { version: module.version, target, address_size: module.address_size, items })
}

/// The elements of a vector may also be named as colours, so `%ctaid.r` is `%ctaid.x`.
fn name_the_axis(name: &mut String) {
    for (colour, axis) in [(".r", ".x"), (".g", ".y"), (".b", ".z"), (".a", ".w")] {
        if let Some(vector) = name.strip_suffix(colour) {
            *name = format!("{vector}{axis}");
        }
    }
}

/// A shared variable of known size needs no linkage once its kernel stands alone.
fn without_linkage(variable: &Variable) -> Variable {
    let private = variable.space == Space::Shared && !variable.is_extern();
    Variable { linkage: variable.linkage.clone().filter(|_| !private), ..variable.clone() }
}

/// The functions of a module that have a body.
pub fn definitions_mut(module: &mut Module) -> impl Iterator<Item = &mut Function> {
    module.items.iter_mut().filter_map(|item| match item {
        Item::Function(function) if function.body.is_some() => Some(function),
        _ => None,
    })
}

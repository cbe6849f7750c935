//! Finds the functions that a kernel may call, directly or through a pointer.

use crate::{Function, Module};
use std::collections::{BTreeSet, HashMap, HashSet};

/// The device functions whose address is used, in code or in an initialiser, in module order.
pub fn address_taken(module: &Module) -> Vec<&Function> {
    let callable: HashSet<&str> =
        module.definitions().filter(|f| !f.is_kernel).map(|f| f.name.as_str()).collect();
    let mut used = HashSet::new();
    for init in module.variables().filter_map(|variable| variable.init.as_ref()) {
        used.extend(init.names());
    }
    for instruction in module.definitions().flat_map(Function::instructions) {
        if instruction.call().is_none() {
            used.extend(instruction.names().filter(|name| callable.contains(name)));
        }
    }
    module.definitions().filter(|f| !f.is_kernel && used.contains(f.name.as_str())).collect()
}

/// The definitions that `root` may run, itself included, in module order. An indirect call may
/// reach any function whose address is taken.
pub fn reachable<'a>(module: &'a Module, root: &str) -> Vec<&'a Function> {
    let functions: Vec<&Function> = module.definitions().collect();
    let index: HashMap<&str, usize> =
        functions.iter().enumerate().map(|(at, f)| (f.name.as_str(), at)).collect();
    let mut found = BTreeSet::new();
    let mut pending = vec![root];
    let mut saw_indirect = false;
    while let Some(name) = pending.pop() {
        let Some(&at) = index.get(name).filter(|&&at| found.insert(at)) else { continue };
        for call in functions[at].instructions().filter_map(|instruction| instruction.call()) {
            pending.push(call.callee);
            if call.prototype.is_some() && !std::mem::replace(&mut saw_indirect, true) {
                pending.extend(address_taken(module).iter().map(|f| f.name.as_str()));
            }
        }
    }
    found.into_iter().map(|at| functions[at]).collect()
}

//! Tells whether two units' definitions of a weak symbol are the same.
//!
//! Each unit has its own copy of the templates and inline functions that it uses, and the device
//! linker keeps one copy by rules of its own. That choice doesn't matter if the copies differ only in
//! their local names, their source lines and the names of the private symbols that they use.

use super::Symbol;
use super::rename::rename_body;
use crate::analysis::flatten;
use crate::{Function, Module, Space, Statement, Variable};
use std::collections::{HashMap, HashSet};

/// The prefixes of the constants that nvcc makes, which are told apart by their contents.
const CONSTANTS: [&str; 5] = ["$str", "__cudart_", "__unnamed_", "__const_$", "__constant_"];

/// The private symbols of one unit.
pub(super) struct PrivateSymbols<'a> {
    by_name: HashMap<&'a str, Symbol<'a>>,
}

/// Numbers names in the order of their first use.
#[derive(Default)]
struct Numbering(HashMap<String, usize>);

impl Numbering {
    /// The name's number, and whether this is its first use.
    fn number(&mut self, name: &str) -> (usize, bool) {
        let next = self.0.len();
        let number = *self.0.entry(name.to_owned()).or_insert(next);
        (number, number == next)
    }
}

impl<'a> PrivateSymbols<'a> {
    pub fn of(unit: &'a Module) -> Self {
        let private = Symbol::all(unit).filter(|symbol| symbol.is_private());
        PrivateSymbols { by_name: private.map(|symbol| (symbol.name(), symbol)).collect() }
    }

    /// A text that is equal for equal definitions. It holds the symbol and the private symbols that
    /// it reaches, with numbers for the names that don't matter.
    pub fn meaning(&self, symbol: Symbol<'a>) -> String {
        let (mut text, mut numbering, mut pending) =
            (String::new(), Numbering::default(), vec![symbol]);
        while let Some(symbol) = pending.pop() {
            let mut rename_private = |name: &mut String| {
                let Some(private) = self.by_name.get(name.as_str()) else { return };
                let (number, is_new) = numbering.number(name);
                pending.extend(is_new.then_some(*private));
                *name = format!("private {number}");
            };
            text += &match symbol {
                Symbol::Variable(variable) => variable_meaning(variable, &mut rename_private),
                Symbol::Function(function) => function_meaning(function, &mut rename_private),
            };
        }
        text
    }
}

fn function_meaning(function: &Function, rename_private: &mut impl FnMut(&mut String)) -> String {
    let mut flat = flatten(function);
    let variables = flat.returns.iter().chain(&flat.params).chain(flat.variables());
    let labels = flat.statements().filter_map(Statement::label);
    let declared = variables.map(|variable| variable.name.as_str()).chain(labels);
    let declared: HashSet<String> = declared.map(str::to_owned).collect();
    let mut locals = Numbering::default();
    // Numbered registers, such as `%r5`, and special ones keep their names.
    let mut rename = |name: &mut String| {
        if declared.contains(name) {
            *name = format!("local {}", locals.number(name).0);
        } else {
            rename_private(name);
        }
    };
    flat.returns.iter_mut().chain(&mut flat.params).for_each(|param| rename(&mut param.name));
    let body = flat.body.get_or_insert_default();
    // Debug information adds labels that no instruction uses.
    let used: HashSet<&str> = function.instructions().flat_map(|i| i.names()).collect();
    let has_tables = body.iter().any(|found| matches!(found, Statement::Targets { .. }));
    body.retain(|statement| match statement {
        Statement::Directive(directive) => directive.name != "loc",
        Statement::Variable(variable) => variable.space != Space::Reg,
        Statement::Label(name) => {
            has_tables || !name.starts_with("$L__") || used.contains(name.as_str())
        }
        _ => true,
    });
    rename_body(body, &mut rename);
    Function { name: String::new(), ..flat }.to_string()
}

fn variable_meaning(variable: &Variable, rename_private: &mut impl FnMut(&mut String)) -> String {
    let is_constant = CONSTANTS.iter().any(|prefix| variable.name.starts_with(prefix));
    // Any other private variable may be written, so it matters whose copy is used.
    let name = if is_constant { "" } else { &variable.name };
    let mut unnamed = Variable { name: name.to_owned(), ..variable.clone() };
    unnamed.init.iter_mut().for_each(|init| init.rename(rename_private));
    unnamed.to_string()
}

//! Gives private symbols names that no other unit has.

use super::{LinkError, Symbol};
use crate::analysis::{Declarations, rename_uses};
use crate::{Function, Item, Module, Statement};
use std::collections::{HashMap, HashSet};

/// It stands between a symbol's own name and the number of its unit.
const SEPARATOR: &str = "$unit";

/// Whether linking has made `name` of `original`, because several units had that name.
pub fn is_renamed(name: &str, original: &str) -> bool {
    name.strip_prefix(original).is_some_and(|rest| rest.starts_with(SEPARATOR))
}

/// Renames each private symbol whose name another unit has too. The others keep their names, by
/// which the host looks them up.
pub(super) fn separate_private_names(units: &mut [Module]) -> Result<(), LinkError> {
    let mut units_by_name: HashMap<String, HashSet<usize>> = HashMap::new();
    for (number, unit) in units.iter().enumerate() {
        for symbol in Symbol::all(unit) {
            units_by_name.entry(symbol.name().to_owned()).or_default().insert(number);
        }
    }
    for (number, unit) in units.iter_mut().enumerate() {
        let mut new_names = HashMap::new();
        let clashes = |symbol: &Symbol| units_by_name[symbol.name()].len() > 1;
        for symbol in Symbol::all(unit).filter(|symbol| symbol.is_private()).filter(clashes) {
            let (name, new_name) = (symbol.name(), format!("{}{SEPARATOR}{number}", symbol.name()));
            let is_kernel = matches!(symbol, Symbol::Function(function) if function.is_kernel);
            if is_kernel || units_by_name.contains_key(&new_name) {
                return Err(LinkError::Duplicate(name.to_owned()));
            }
            new_names.insert(name.to_owned(), new_name);
        }
        unit.functions().try_for_each(|function| check_not_hidden(function, &new_names))?;
        rename_unit(unit, &mut |name| {
            new_names.get(name).into_iter().for_each(|to| *name = to.clone())
        });
    }
    Ok(())
}

/// Fails if the function has a local name that renaming would confuse with a symbol.
fn check_not_hidden(
    function: &Function,
    new_names: &HashMap<String, String>,
) -> Result<(), LinkError> {
    let declared = Declarations::of(function);
    let labels: HashSet<&str> = function.statements().filter_map(Statement::label).collect();
    let is_local = |name: &str| declared.get(name).is_some() || labels.contains(name);
    let hidden = new_names.iter().filter(|(old, new)| is_local(old) || is_local(new));
    hidden.map(|(old, _)| old).min().map_or(Ok(()), |name| Err(LinkError::Hidden(name.clone())))
}

fn rename_unit(unit: &mut Module, rename: &mut impl FnMut(&mut String)) {
    for item in &mut unit.items {
        match item {
            Item::Variable(variable) => {
                rename(&mut variable.name);
                variable.init.iter_mut().for_each(|init| init.rename(rename));
            }
            Item::Function(function) => {
                rename(&mut function.name);
                function.body.iter_mut().for_each(|body| rename_body(body, rename));
            }
            Item::Directive(_) => {}
        }
    }
}

/// Calls `rename` on every name that the statements declare or use.
pub(super) fn rename_body(body: &mut [Statement], rename: &mut impl FnMut(&mut String)) {
    for statement in body {
        match statement {
            Statement::Block(inner) => rename_body(inner, rename),
            Statement::Variable(variable) => {
                rename(&mut variable.name);
                variable.init.iter_mut().for_each(|init| init.rename(rename));
            }
            other => rename_uses(other, rename),
        }
    }
}

//! Keeps the program's names apart from those that passes add.
//!
//! Every name that a pass adds has one of the [`PREFIXES`], in one of the forms `%wg_fuel`, `%lib$p`,
//! `$rep_3` and `at$shared`. Before any pass sees a kernel, [`separate`] renames
//! what the program has called so. It also renames a function's own names where they hide a
//! special register or a symbol of the module. A name then means one thing, and passes may look
//! names up in any table without asking for their scope.

use crate::Refusal;
use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use warpguard_ptx::analysis::rename_locals;
use warpguard_ptx::{Function, Item, Module, Space, Variable, is_special_register, with_prefix};

/// Those of the passes; `w` of the code made from WebAssembly; and `x`, which the CPU device uses
/// when it expands an instruction.
pub(crate) const PREFIXES: [&str; 19] = [
    "alias", "at", "call", "count", "fuse", "job", "lib", "local", "place", "range", "rep",
    "slice", "symbol", "tile", "w", "watch", "wg", "writer", "x",
];

/// Put before a renamed symbol of the module, before a function's own name, and before the own
/// names of a function from our `.ptx` files.
const SYMBOL: &str = "symbol$";
const LOCAL: &str = "local$";
pub(crate) const LIBRARY: &str = "lib$";

/// The driver's functions that passes know by name.
const BUILT_IN: [&str; 2] = ["vprintf", "__assertfail"];

fn is_reserved(name: &str) -> bool {
    let parts = match name.strip_prefix(['%', '$']) {
        Some(rest) => rest.split_once(['_', '$']),
        None => name.split_once('$'),
    };
    parts.is_some_and(|(first, _)| PREFIXES.contains(&first))
}

fn may_collide(name: &str) -> bool {
    is_reserved(name) || is_special_register(name)
}

/// What the program calls a register, label or symbol of a prepared kernel.
pub fn original_name(name: &str) -> Cow<'_, str> {
    let (percent, rest) = name.split_at(usize::from(name.starts_with('%')));
    let original = rest.strip_prefix(SYMBOL).or(rest.strip_prefix(LOCAL));
    original.map_or(name.into(), |own| format!("{percent}{own}").into())
}

/// The symbol of the whole module that a name in an extracted kernel stands for, if it is one.
pub(crate) fn symbol_of(name: &str) -> Cow<'_, str> {
    let is_renamed = name.trim_start_matches('%').starts_with(SYMBOL);
    if is_renamed { original_name(name) } else { name.into() }
}

/// What an extracted kernel calls a device function that its module defines.
pub(crate) fn function_name(name: &str) -> String {
    let is_renamed = may_collide(name) || BUILT_IN.contains(&name);
    if is_renamed { with_prefix(name, SYMBOL) } else { name.to_owned() }
}

/// Variables of these spaces are laid out for the whole module, wherever they are declared.
fn is_static(variable: &Variable) -> bool {
    matches!(variable.space, Space::Global | Space::Const | Space::Shared)
}

/// Renames what could collide in the flat `items` that were taken out of `whole`.
pub(crate) fn separate(items: &mut [Item], whole: &Module) -> Result<(), Refusal> {
    // An external declaration of a global variable or a function may stand beside its definition.
    let outer = whole.variables().filter(|own| !own.is_extern() || own.space == Space::Shared);
    let inner = whole.definitions().flat_map(Function::variables).filter(|own| is_static(own));
    let mut declarations: HashMap<&str, u32> = HashMap::new();
    let names = outer.chain(inner).map(|own| &own.name);
    for name in names.chain(whole.definitions().map(|own| &own.name)) {
        *declarations.entry(name).or_default() += 1;
    }
    let is_built_in = |name: &&str| BUILT_IN.contains(name);
    let mut symbols: HashSet<&str> = declarations.keys().copied().collect();
    let renamed: HashSet<&str> =
        symbols.iter().copied().filter(|name| may_collide(name) || is_built_in(name)).collect();
    symbols.extend(BUILT_IN);
    let rename_symbol = &mut |name: &mut String| {
        if renamed.contains(name.as_str()) {
            *name = with_prefix(name, SYMBOL);
        }
    };
    let is_repeated = |own: &Variable| declarations.get(&*own.name).is_some_and(|count| *count > 1);
    for (index, item) in items.iter_mut().enumerate() {
        let function = match item {
            Item::Function(function) => function,
            Item::Variable(variable) => {
                check_placeable(variable, is_repeated(variable))?;
                rename_symbol(&mut variable.name);
                continue;
            }
            Item::Directive(_) => continue,
        };
        // A kernel is launched by its name.
        if function.is_kernel && renamed.contains(&*function.name) {
            let problem = format!("warpguard reserves the name `{}`", function.name);
            return Err(Refusal::new(function.line, problem));
        }
        function.variables().try_for_each(|own| check_placeable(own, is_repeated(own)))?;
        let prefix = |name: &str, variable: Option<&Variable>| match variable {
            Some(own) if own.space == Space::Shared && is_repeated(own) => {
                Some(format!("{LOCAL}{index}$"))
            }
            Some(own) if is_static(own) => renamed.contains(name).then(|| SYMBOL.into()),
            _ => {
                // `%pm<4>` declares `%pm0`, and `%clock<99>` declares `%clock64`.
                let numbered = variable.and_then(|own| own.count).is_some();
                let hides = |symbol: &&str| {
                    symbol.strip_prefix(name).is_some_and(|rest| rest.parse::<u32>().is_ok())
                };
                let collides = match numbered {
                    true => {
                        ["0", "64"].iter().any(|number| may_collide(&format!("{name}{number}")))
                            || symbols.iter().any(hides)
                    }
                    false => may_collide(name) || symbols.contains(name),
                };
                collides.then(|| LOCAL.into())
            }
        };
        rename_locals(function, prefix, &mut *rename_symbol);
        rename_symbol(&mut function.name);
    }
    Ok(())
}

/// A [`Placement`](crate::Placement) knows variables by their names alone.
fn check_placeable(variable: &Variable, is_repeated: bool) -> Result<(), Refusal> {
    if is_repeated && matches!(variable.space, Space::Global | Space::Const) {
        let problem = format!("two symbols of the module are named `{}`", variable.name);
        return Err(Refusal::new(variable.line, problem));
    }
    Ok(())
}

//! Links modules that were compiled separately into one, as the device linker does with their
//! machine code.
//!
//! Each input is a *unit*. A symbol is *private* if it has no linkage, and then only its own unit
//! sees it. The result must be the program that the device linker made, so wherever that linker has
//! a choice which could matter, linking fails.

mod equivalence;
mod rename;
mod source_lines;

use crate::{Function, Item, Module, Space, Variable, demangle};
use std::collections::{HashMap, HashSet};

pub use rename::is_renamed;

/// The functions that the driver gives to every module. Its system calls have the prefix below.
const DRIVER_FUNCTIONS: [&str; 6] =
    ["vprintf", "vfprintf", "malloc", "free", "__nv_aligned_device_malloc", "__assertfail"];
const DRIVER_PREFIX: &str = "__cuda_syscall";

/// Why units can't be linked. Each message is about "it", the linked code, and names a remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    #[error("it was linked from nothing; build it again with nvcc")]
    NoUnits,
    #[error(
        "it was linked with a use of `{}`, which none of its PTX defines, as with dynamic \
         parallelism or a device library; launch kernels only from the host, and give every input \
         PTX", demangle(.0)
    )]
    Undefined(String),
    #[error("two of its units define `{}`; rename one of the two", demangle(.0))]
    Duplicate(String),
    #[error(
        "its units have different code for `{}`, and the linker may have taken either; define that \
         in one unit, or build all units with the same options", demangle(.0)
    )]
    DifferentDefinitions(String),
    #[error("`{0}` is private to one of its units, and a local name there hides it; rename one")]
    Hidden(String),
    #[error("one of its units has `.{0}`, which warpguard can't link; build it without that")]
    Directive(String),
}

/// Of two definitions of a public symbol, the stronger is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Strength {
    Weak,
    /// Of several such variables, the largest is used.
    Common,
    Strong,
}

/// A variable or a function at the top level of a unit.
#[derive(Clone, Copy)]
enum Symbol<'a> {
    Variable(&'a Variable),
    Function(&'a Function),
}

impl<'a> Symbol<'a> {
    fn all(unit: &'a Module) -> impl Iterator<Item = Symbol<'a>> {
        unit.items.iter().filter_map(|item| match item {
            Item::Variable(variable) => Some(Symbol::Variable(variable)),
            Item::Function(function) => Some(Symbol::Function(function)),
            Item::Directive(_) => None,
        })
    }

    fn name(self) -> &'a str {
        match self {
            Symbol::Variable(variable) => &variable.name,
            Symbol::Function(function) => &function.name,
        }
    }

    fn linkage(self) -> Option<&'a str> {
        match self {
            Symbol::Variable(variable) => variable.linkage.as_deref(),
            Symbol::Function(function) => function.linkage.as_deref(),
        }
    }

    fn is_definition(self) -> bool {
        match self {
            Symbol::Variable(variable) => !variable.is_extern(),
            Symbol::Function(function) => function.body.is_some(),
        }
    }

    fn is_private(self) -> bool {
        self.is_definition() && self.linkage().is_none()
    }

    fn strength(self) -> Strength {
        match self.linkage() {
            Some("weak") => Strength::Weak,
            Some("common") => Strength::Common,
            _ => Strength::Strong,
        }
    }

    /// Whether a declaration needs no definition, since the driver or the launch supplies it.
    fn is_supplied(self) -> bool {
        match self {
            Symbol::Variable(variable) => {
                variable.space == Space::Shared && variable.dims.contains(&None)
            }
            Symbol::Function(Function { name, .. }) => {
                DRIVER_FUNCTIONS.contains(&name.as_str()) || name.starts_with(DRIVER_PREFIX)
            }
        }
    }

    /// The names that its initialiser or its code uses.
    fn uses(self) -> Vec<&'a str> {
        match self {
            Symbol::Variable(variable) => variable.init.iter().flat_map(|i| i.names()).collect(),
            Symbol::Function(function) => function.instructions().flat_map(|i| i.names()).collect(),
        }
    }
}

/// Links the units. Source lines are kept, and other debug information is dropped. The result's own
/// line numbers mean nothing until it has been printed and parsed.
pub fn link(mut units: Vec<Module>) -> Result<Module, LinkError> {
    let newest = units.iter().max_by_key(|unit| (unit.architecture(), unit.target.first()));
    let target = newest.ok_or(LinkError::NoUnits)?.target.iter().filter(|word| *word != "debug");
    let mut linked = Module {
        version: units.iter().map(|unit| unit.version).max().unwrap_or_default(),
        target: target.cloned().collect(),
        address_size: units.iter().map(|unit| unit.address_size).min().flatten(),
        items: pragmas(&units)?,
    };
    rename::separate_private_names(&mut units)?;
    linked.items.extend(source_lines::renumber_files(&mut units));
    let chosen = choose_definitions(&units)?;
    let symbols = [declarations_left(&units, &chosen)?, chosen].concat();
    // Initialisers and calls may name a function that is defined further down.
    let mut prototypes = Vec::new();
    let (mut variables, mut functions) = (Vec::new(), Vec::new());
    for symbol in symbols {
        match symbol {
            Symbol::Variable(variable) => variables.push(Item::Variable(variable.clone())),
            Symbol::Function(function) => {
                prototypes.extend((!function.is_kernel).then(|| function.declaration()));
                functions.extend(function.body.is_some().then(|| function.clone()));
            }
        }
    }
    linked.items.extend(prototypes.into_iter().map(Item::Function));
    linked.items.extend(variables);
    linked.items.extend(functions.into_iter().map(Item::Function));
    Ok(linked)
}

/// The units' `.pragma`s. Fails if a unit has a directive that may change what a name means.
fn pragmas(units: &[Module]) -> Result<Vec<Item>, LinkError> {
    let mut pragmas = Vec::new();
    for item in units.iter().flat_map(|unit| &unit.items) {
        let Item::Directive(directive) = item else { continue };
        match directive.name.as_str() {
            "pragma" if !pragmas.contains(item) => pragmas.push(item.clone()),
            "pragma" | "file" | "section" => {}
            other => return Err(LinkError::Directive(other.to_owned())),
        }
    }
    Ok(pragmas)
}

/// The one definition of each name, in the order in which the names are first defined. Private
/// names must be unique by now.
fn choose_definitions(units: &[Module]) -> Result<Vec<Symbol<'_>>, LinkError> {
    let (mut rivals, mut positions) = (Vec::<Vec<_>>::new(), HashMap::new());
    for (unit, module) in units.iter().enumerate() {
        for symbol in Symbol::all(module).filter(|symbol| symbol.is_definition()) {
            let position = *positions.entry(symbol.name()).or_insert(rivals.len());
            rivals.resize_with(positions.len(), Vec::new);
            rivals[position].push((unit, symbol));
        }
    }
    let private: Vec<_> = units.iter().map(equivalence::PrivateSymbols::of).collect();
    rivals.into_iter().map(|rivals| choose_among(rivals, &private)).collect()
}

/// Chooses among the definitions of one name, each of which comes with the number of its unit.
fn choose_among<'a>(
    mut rivals: Vec<(usize, Symbol<'a>)>,
    private: &[equivalence::PrivateSymbols<'a>],
) -> Result<Symbol<'a>, LinkError> {
    let strongest = rivals.iter().map(|(_, symbol)| symbol.strength()).max();
    rivals.retain(|(_, symbol)| Some(symbol.strength()) == strongest);
    let (unit, first) = rivals[0];
    let size = |symbol: &Symbol| match symbol {
        Symbol::Variable(variable) => variable.size(),
        Symbol::Function(_) => 0,
    };
    match first.strength() {
        _ if rivals.len() == 1 => Ok(first),
        Strength::Strong => Err(LinkError::Duplicate(first.name().to_owned())),
        Strength::Common => {
            Ok(rivals.iter().map(|(_, symbol)| *symbol).max_by_key(size).unwrap_or(first))
        }
        Strength::Weak => {
            let meaning = private[unit].meaning(first);
            let agree = rivals[1..].iter().all(|&(unit, to)| private[unit].meaning(to) == meaning);
            agree.then_some(first).ok_or(LinkError::DifferentDefinitions(first.name().to_owned()))
        }
    }
}

/// One declaration of each name that is used and that no unit defines. Fails unless the driver or
/// the launch supplies it.
fn declarations_left<'a>(
    units: &'a [Module],
    chosen: &[Symbol<'a>],
) -> Result<Vec<Symbol<'a>>, LinkError> {
    let mut undefined: HashSet<&str> = chosen.iter().flat_map(|symbol| symbol.uses()).collect();
    chosen.iter().for_each(|symbol| _ = undefined.remove(symbol.name()));
    let mut declarations: Vec<Symbol> = units.iter().flat_map(Symbol::all).collect();
    // Units may declare dynamic shared memory with different alignments, and the strictest counts.
    declarations.sort_by_key(|symbol| match symbol {
        Symbol::Variable(variable) => std::cmp::Reverse(variable.alignment()),
        Symbol::Function(_) => std::cmp::Reverse(0),
    });
    declarations.retain(|symbol| undefined.remove(symbol.name()));
    match declarations.iter().find(|symbol| !symbol.is_supplied()) {
        Some(missing) => Err(LinkError::Undefined(missing.name().to_owned())),
        None => Ok(declarations),
    }
}

//! The PTX files: reading them, placing their variables, and finding things in them by name.

use crate::buffer::{Memory, too_large};
use std::path::PathBuf;
use warpguard_device::{Arena, Backing};
use warpguard_input::decode_ptx;
use warpguard_input::toml::Node;
use warpguard_input::toml::{Error, Result};
use warpguard_input::{list, suggest};
use warpguard_passes::{AssemblerOptions, Placement, initial_bytes, variables};
use warpguard_ptx::{Function, Item, MAX_TEXT, demangle, plain_name, spellings};
use warpguard_recording::{Op, Writer};

/// A parsed PTX file whose variables have addresses.
#[derive(Debug)]
pub struct Module {
    path: PathBuf,
    text: String,
    syntax: warpguard_ptx::Module,
    /// Each kernel's name, and its place among the items of `syntax`.
    kernels: Vec<(Name, usize)>,
    pub placement: Placement,
    /// The address and bytes of each variable that has an initialiser.
    initial: Vec<(u64, Vec<u8>)>,
}

impl Module {
    pub fn read(file: Node, id: u32, arena: &mut Arena) -> Result<Module> {
        let path = file.path()?;
        if path.extension().is_some_and(|extension| extension == "cu" || extension == "cubin") {
            return Err(
                file.error("`ptx` takes PTX text; make it with `nvcc -ptx -lineinfo FILE.cu`")
            );
        }
        let mut text = warpguard_input::read(&path, MAX_TEXT as u64)
            .and_then(|bytes| decode_ptx(&bytes))
            .map_err(|cause| file.unreadable(&path, &cause))?;
        let invalid = |line, message| Error { path: path.clone(), line: Some(line), message };
        let syntax = AssemblerOptions::default()
            .apply(&mut text)
            .map_err(|error| invalid(error.line, error.message))?;

        let mut placement = Placement { module: id, ..Placement::default() };
        for variable in variables(&syntax) {
            // The slack lets a variable lie at a larger alignment than the arena's own.
            let align = u64::from(variable.alignment());
            let size = variable.size().saturating_add(if align > 256 { align } else { 0 });
            let start = arena.allocate(size, Backing::Device).ok_or_else(|| too_large(file))?;
            placement.variables.insert(variable.name.clone(), start.next_multiple_of(align));
        }
        let mut initial = Vec::new();
        for variable in variables(&syntax) {
            let bytes = initial_bytes(&syntax, variable, &placement).map_err(|refusal| Error {
                path: path.clone(),
                line: refusal.line,
                message: refusal.reason,
            })?;
            initial.extend(bytes.map(|bytes| (placement.variables[&variable.name], bytes)));
        }
        let kernel = |(at, item): (usize, &Item)| match item {
            Item::Function(function) if function.is_kernel && function.body.is_some() => {
                Some((Name::of(&function.name), at))
            }
            _ => None,
        };
        let kernels = syntax.items.iter().enumerate().filter_map(kernel).collect();
        Ok(Module { path, text, syntax, kernels, placement, initial })
    }

    /// Records the loading of the module. Its variables must already be allocated.
    pub fn write(&self, writer: &mut Writer) -> warpguard_error::Result<()> {
        for (address, data) in &self.initial {
            writer.append(&Op::Write { address: *address, data })?;
        }
        let Placement { module: id, variables } = self.placement.clone();
        Ok(writer.append(&Op::Module { id, ptx: self.text.as_bytes(), variables })?)
    }
}

/// The kernel that a launch names, and its module.
pub fn find_kernel<'a>(modules: &'a [Module], launch: Node) -> Result<(&'a Module, &'a Function)> {
    let mut modules = Vec::from_iter(modules);
    if let Some(file) = launch.get("ptx") {
        let path = file.path()?;
        modules.retain(|module| module.path == path);
        if modules.is_empty() {
            return Err(file.error("add this file to the `ptx` list at the top, spelled the same"));
        }
    }
    let kernels = modules
        .into_iter()
        .flat_map(|module| module.kernels.iter().map(move |(name, at)| (name, (module, *at))));
    let node = launch.require("kernel", "\"relu\"")?;
    let (module, at) = pick("kernel", node.string()?, node, kernels.collect())?;
    let Item::Function(kernel) = &module.syntax.items[at] else {
        unreachable!("it was listed as one")
    };
    Ok((module, kernel))
}

/// The memory of the variable that an entry of `[variables]` names.
pub fn find_variable(modules: &[Module], entry: Node) -> Result<Memory> {
    let all = modules.iter().flat_map(|module| {
        variables(&module.syntax).map(|variable| {
            let address = module.placement.variables[&variable.name];
            (Name::of(&variable.name), Memory::Variable { address, size: variable.size() })
        })
    });
    let all = Vec::from_iter(all);
    pick("variable", entry.key, entry, all.iter().map(|(name, memory)| (name, *memory)).collect())
}

/// The spellings of a name, each without spaces: mangled, as a signature, plain, and plain without
/// template arguments.
#[derive(Debug, PartialEq)]
struct Name([String; 4]);

fn compact(name: &str) -> String {
    name.split_whitespace().collect()
}

impl Name {
    fn of(mangled: &str) -> Name {
        let [plain, signature, _] = &spellings(mangled);
        Name([mangled, signature, plain, plain.split('<').next().unwrap_or_default()].map(compact))
    }

    fn mangled(&self) -> &str {
        &self.0[0]
    }
}

/// Finds the one candidate that is called `wanted`, trying each spelling of [`Name`] in turn.
/// `kind` is "kernel" or "variable", for messages.
fn pick<T: Copy>(kind: &str, wanted: &str, node: Node, candidates: Vec<(&Name, T)>) -> Result<T> {
    let compact = compact(wanted);
    for spelling in 0..4 {
        let matches = candidates.iter().filter(|(name, _)| name.0[spelling] == compact);
        match Vec::from_iter(matches)[..] {
            [] => {}
            [&(_, found)] => return Ok(found),
            [first, second, ..] if first.0 == second.0 => {
                let remedy = match kind {
                    "kernel" => "add `ptx = \"FILE\"` to this launch",
                    _ => "rename it in one of them",
                };
                return Err(
                    node.error(format!("several PTX files have a {kind} `{wanted}`; {remedy}"))
                );
            }
            ref several => {
                let names =
                    list(&Vec::from_iter(several.iter().map(|(name, _)| demangle(name.mangled()))));
                return Err(node
                    .error(format!("several {kind}s are named `{wanted}`; write one of {names}")));
            }
        }
    }
    let names = Vec::from_iter(candidates.iter().map(|(name, _)| plain_name(name.mangled())));
    Err(node.error(format!("the PTX has no {kind} `{wanted}`; {}", suggest(wanted, &names))))
}

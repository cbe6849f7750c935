//! Makes a kernel run as one of several replicas, each on a mirror of its own.
//!
//! The result has two parts. The [`Prologue`] finds out which replica and block a thread belongs
//! to, and for [`Form::Claimed`] makes it so. The body is the kernel, in which
//!
//! - [`identity`] gives `%ctaid` and its kin the values that the program expects,
//! - [`translate`] sends each access to the replica's mirror,
//! - [`cohabit`] lets replicas share a block, and blocks follow each other in one,
//! - `printf` leaves a record for the host to vote on (`capture.ptx`).
//!
//! The guard takes the body as it takes any kernel, so faults hit all that is added there. The
//! prologue is put in front afterwards, since a fault can't be named before its block is known.

mod abi;
mod claim;
mod cohabit;
mod identity;
mod prologue;
mod rewriter;
mod traits;
mod translate;

pub use abi::{AUDIT_RECORD, Assignment, STAMPS, placement};
pub(crate) use identity::{substitute, usual_name};
pub use prologue::Prologue;
pub(crate) use prologue::seat;
pub use traits::Traits;
pub(crate) use translate::names_a_variable;
pub use translate::{Access, accesses};

use crate::Refusal;
use crate::build::{library, require_volta};
use crate::promises::{allow_dynamic_shared, allow_parameters};
use crate::shared_layout::SharedLayout;
use rewriter::{Common, Rewriter};
use warpguard_device::layout::{BASE, PROGRAM_END};
use warpguard_ptx::analysis::{Pointers, Root, RootSet};
use warpguard_ptx::{Function, Item, Module, Space, Variable};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Axis {
    X,
    Y,
}

/// How the threads of a launch stand for those of the replicas.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    /// A launch is one replica, in the program's own shape.
    Whole,
    /// The grid is as many times as long as there are replicas.
    Blocks(Axis),
    /// Each block is.
    Threads(Axis),
    /// A block does the next piece of work that is meant for its SM.
    Claimed,
    /// A launch is one replica on a grid of one dimension. With `looped`, each block does several
    /// of the program's in turn; with `divided`, only a part of each.
    Reshaped { looped: bool, divided: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Options {
    pub form: Form,
    /// 2 or 3.
    pub copies: u32,
    pub cooperative: bool,
    /// The kernel's [`roots`] that point into the arena.
    pub pointers: RootSet,
    /// If inputs are shared, the number of buffers that it writes. Only the kernel itself may then make
    /// accesses, and none through a generic address that isn't global.
    pub outputs: Option<u32>,
}

pub struct Replica {
    /// Its kernel takes the parameters that [`Assignment::append`] makes.
    pub body: Module,
    pub prologue: Prologue,
}

pub fn is_address(value: u64) -> bool {
    (BASE..PROGRAM_END).contains(&value)
}

/// The values from which a kernel's addresses may come.
pub fn roots(kernel: &Function) -> Vec<Root> {
    Root::all(kernel, is_address)
}

/// Whether each of a prepared kernel's accesses comes from an argument or a variable in the arena.
pub fn keeps_to_roots(prepared: &Module, params: &[u8]) -> bool {
    prepared.definitions().all(|function| {
        let roots = if function.is_kernel { roots(function) } else { Vec::new() };
        let in_arena = roots.iter().map(|root| RootSet::from(is_address(root.value(params))));
        let chosen = in_arena.enumerate().map(|(bit, is_chosen)| is_chosen << bit).sum();
        let pointers = Pointers::trace(function, &roots, chosen);
        function.instructions().all(|instruction| {
            let address = accesses(instruction).map(|access| &instruction.operands[access.operand]);
            address.is_none_or(|address| pointers.origin(address) != 0)
        })
    })
}

/// Rewrites the kernel of a [prepared](crate::prepare) module that the guard would accept.
/// [`Traits`] says which forms suit it.
pub fn replicate(prepared: &Module, options: &Options) -> Result<Replica, Refusal> {
    let mut source = prepared.clone();
    allow_dynamic_shared(&mut source);
    let is_printf = |item: &Item| matches!(item, Item::Function(f) if f.name == "vprintf");
    if source.items.iter().any(is_printf) {
        source.items.retain(|item| !is_printf(item));
        source.items.extend(library(include_str!("capture.ptx")));
    }
    let kernel = source.kernels().next().ok_or(Refusal::new(0, "the module has no kernel"))?;
    let (shared, roots) = (SharedLayout::of(&source, kernel)?, roots(kernel));
    let common = Common::new(&source, kernel, &roots, &shared, options);
    let functions = source.definitions().map(|function| Rewriter::new(&common, function).emit());
    let functions = functions.collect::<Result<Vec<_>, _>>()?;

    let stays = |item: &&Item| match item {
        Item::Function(function) => source.function(&function.name).is_none(),
        Item::Variable(_) => !common.moves_shared(),
        Item::Directive(_) => true,
    };
    let mut items: Vec<Item> = source.items.iter().filter(stays).cloned().collect();
    if common.moves_shared() {
        items.push(dynamic_array(cohabit::SHARED_ARRAY, shared.align));
    }
    if common.waits_between_turns() {
        items.extend(cohabit::AT_WORK.function());
    }
    let declarations = functions.iter().filter(|function| !function.is_kernel);
    items.extend(declarations.map(|f| Item::Function(Function { body: None, ..f.clone() })));
    items.extend(functions.into_iter().map(Item::Function));
    let (version, target) = (source.version, source.target.clone());
    let mut body = Module { version, target, address_size: source.address_size, items };
    require_volta(&mut body);
    allow_parameters(&mut body);
    Ok(Replica { body, prologue: Prologue::new(options, shared.align) })
}

fn dynamic_array(name: &str, align: u32) -> Item {
    let array = Variable::bytes(Space::Shared, name, align, None);
    Item::Variable(Variable { linkage: Some("extern".into()), ..array })
}

//! Makes a kernel safe to run with a fault, and gives it the hooks that inject one.
//!
//! Whatever values its registers hold, the result can neither fault nor hang a device:
//!
//! - [`access`] checks every address, and [`marks`] what is written,
//! - [`flow`] makes loops and calls burn fuel, and bounds the stack,
//! - [`sync`] lets no thread wait in hardware for one that may never come.
//!
//! A thread that breaks a rule reports a [`Halt`] and exits. Shared memory, local memory and
//! registers start as zeros, so a stray read gives the same value in every run.
//!
//! A kernel's body is there twice. The blocks that [`Orders`] names run the copy with [`hook`]s,
//! which costs several instructions for each of the original's; the rest only pay for the guard.

mod abi;
mod access;
mod atlas;
mod confined;
mod emitter;
mod entry;
mod flow;
mod hook;
mod jobs;
mod lasting;
mod marks;
mod plan;
mod runs;
mod sites;
mod steering;
mod support;
mod survey;
mod symbols;
mod sync;
mod terms;

pub use abi::{Control, HALT_SLOTS, Halt, Orders, Slot, TALLY_OFFSET, TALLY_SLOTS};
pub use atlas::{Atlas, Cell, Job, LINE, MULTIPLIERS};
pub use confined::uses_wgmma;
pub use jobs::runs_by_block;
pub use lasting::{CENSUS, CENSUS_WORDS};
pub use marks::element_type;
pub use sites::{Group, Selection, Site};

use crate::Refusal;
use crate::build::{library, require_volta};
use crate::promises::{allow_dynamic_shared, allow_parameters};
use crate::replicate::Prologue;
use emitter::{Emitter, Shared};
use plan::Plan;
pub(crate) use plan::Wait;
use warpguard_device::LaunchShape;
use warpguard_ptx::analysis::Layout;
use warpguard_ptx::{Directive, Function, Item, Module, Space, Variable};

/// The stack that CUDA gives a thread unless the program asks for another.
pub const DEFAULT_STACK_LIMIT: u32 = 1024;
/// The one array that holds all shared memory.
const SHARED_ARRAY: &str = "wg$shared";
/// Hardware hands out shared memory in pieces of this size, and tolerates an access within them.
const SHARED_GRANULE: u32 = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Options {
    /// `None` guards the kernel and leaves it without hooks.
    pub sites: Option<Selection>,
    /// The build must be able to run this many threads a block, and this many blocks an SM, although
    /// it needs more registers than the original.
    pub threads: u32,
    pub resident_blocks: u32,
    pub stack_limit: u32,
    /// The mirrors that accesses may reach, the arena among them.
    pub mirrors: u32,
    pub standing: Standing,
    /// Threads also stop once their [time](Orders::time) is up.
    pub timed: bool,
    pub mode: Mode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mode {
    /// The launch as it is.
    Whole,
    /// That, and a [`survey`] of what each block touches.
    Survey,
    /// Blocks of a surveyed launch, as [`jobs`].
    Jobs,
    /// The launch as it is, of a kernel that uses `wgmma`: [`confined`] in place of guarded.
    Confined,
}

/// What a kernel is to a protected program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Standing {
    Alone,
    /// The body of a [replica](crate::replicate), whose prologue says which block and thread it is.
    Replica,
    /// A replica that halts on its own, and writes only its own mirror. It reads only that too,
    /// if `mirrors` is 1.
    Contained,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            sites: None,
            threads: 1024,
            resident_blocks: 1,
            stack_limit: DEFAULT_STACK_LIMIT,
            mirrors: 1,
            standing: Standing::Alone,
            timed: false,
            mode: Mode::Whole,
        }
    }
}

/// What it takes to launch an instrumented kernel, and to read its report.
#[derive(Debug, Clone)]
pub struct Interface {
    pub sites: Vec<Site>,
    /// The real stack that a recursive kernel needs; 0 where the compiler knows.
    pub stack: u32,
    params: u64,
    static_shared: Option<u32>,
    waits: bool,
}

impl Interface {
    /// The shape and parameters that run `shape` and `params` under `orders`; `None` if `params`
    /// doesn't fit the kernel.
    pub fn launch(
        &self,
        shape: &LaunchShape,
        params: &[u8],
        orders: Orders,
    ) -> Option<(LaunchShape, Vec<u8>)> {
        if params.len() as u64 != self.params {
            return None;
        }
        let own = self.static_shared.map_or(0, |fixed| fixed.saturating_add(shape.shared));
        let own = own.min(1 << 30).next_multiple_of(SHARED_GRANULE);
        let guards = if self.waits { sync::area_size(shape.block.count() as u32) } else { 0 };
        let orders = Orders { shared: own.into(), dynamic_shared: shape.shared.into(), ..orders };
        let mut all = params.to_vec();
        all.resize(params.len().next_multiple_of(8), 0);
        all.extend(orders.to_bytes());
        Some((LaunchShape { shared: own + guards, ..*shape }, all))
    }
}

/// Instruments the kernel of a [prepared](crate::prepare) module.
pub fn instrument(prepared: &Module, options: &Options) -> Result<(Module, Interface), Refusal> {
    if options.mode == Mode::Confined {
        return confined::instrument(prepared, options.sites);
    }
    support::check(prepared)?;
    let mut source = prepared.clone();
    allow_dynamic_shared(&mut source);
    if source.definitions().flat_map(Function::instructions).any(flow::is_printf) {
        source.items.extend(library(include_str!("printf.ptx")));
    }
    let kernel =
        source.kernels().next().ok_or_else(|| Refusal::new(0, "the module has no kernel"))?;
    let plan = Plan::new(&source, kernel, options.stack_limit)?;
    let mut shared = Shared::new(&source, &plan, options);
    let mut functions = Vec::new();
    for function in source.definitions() {
        functions.push(Emitter::new(&mut shared, function).emit()?);
    }
    functions
        .iter_mut()
        .filter(|f| f.is_kernel)
        .for_each(|kernel| bound_registers(kernel, options));

    let mut items = Vec::new();
    if plan.uses_shared() {
        let array = Variable::bytes(Space::Shared, SHARED_ARRAY, plan.shared.align, None);
        items.push(Item::Variable(Variable { linkage: Some("extern".into()), ..array }));
    }
    let printf = |item: &&Item| matches!(item, Item::Function(f) if f.name == "vprintf");
    items.extend(source.items.iter().find(printf).cloned());
    if plan.waits {
        items.extend(library(include_str!("wait.ptx")));
    }
    if plan.reduces {
        items.extend(sync::COUNT.function());
    }
    for function in functions.iter().filter(|function| !function.is_kernel) {
        items.push(Item::Function(Function { body: None, ..function.clone() }));
    }
    items.extend(functions.into_iter().map(Item::Function));

    let interface = Interface {
        stack: shared.real_stack(),
        sites: shared.sites,
        params: Layout::of(&kernel.params).size,
        static_shared: plan.uses_shared().then_some(plan.shared.fixed),
        waits: plan.waits,
    };
    let (version, target) = (source.version, source.target.clone());
    let mut module = Module { version, target, address_size: Some(64), items };
    require_volta(&mut module);
    allow_parameters(&mut module);
    Ok((module, interface))
}

/// Adds what comes after the guard, if there was one: a replica's prologue, and a job's seat.
pub fn finish(module: &mut Module, prologue: Option<&Prologue>, guarded: Option<Mode>) {
    if guarded == Some(Mode::Jobs) {
        prologue.inspect(|own| own.attach_to_jobs(module));
        jobs::seat_jobs(module);
    } else {
        prologue.inspect(|own| own.attach(module, guarded.is_some()));
    }
}

fn bound_registers(kernel: &mut Function, options: &Options) {
    let directive =
        |name: &str, value: u32| Directive { name: name.into(), text: value.to_string() };
    kernel
        .directives
        .retain(|d| !matches!(d.name.as_str(), "maxnreg" | "minnctapersm" | "maxntid"));
    if !kernel.directives.iter().any(|directive| directive.name == "reqntid") {
        kernel.directives.push(directive("maxntid", options.threads));
    }
    if options.resident_blocks > 1 {
        kernel.directives.push(directive("minnctapersm", options.resident_blocks));
    }
}

//! Decides whether a launch is protected, and what its replicas share and may differ in.

use crate::code::has_changed;
use crate::memory::Layout;
use crate::vote::Leeway;
use crate::work::Work;
use crate::{Choice, Kernels, Policy, Redundancy, Scheme, kernel_filter};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::{ElementType, LaunchShape};
use warpguard_passes::sandbox::{element_type};
use warpguard_passes::replicate::{self, KernelTraits, is_address};
use warpguard_ir::analysis::{Pointers, Root, RootSet, StoredTypes};
use warpguard_ptx::{plain_name, spellings};
use warpguard_ir::Function;
use warpguard_passes::Prepared;

/// One launch of the program.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// Tells kernels apart; the same number always comes with the same `prepared`.
    pub kernel: u32,
    /// The kernel after [`warpguard_passes::prepare`].
    pub prepared: &'a Prepared,
    pub shape: LaunchShape,
    pub params: &'a [u8],
}

/// What is known of one of the program's kernels.
pub struct Kernel {
    pub mangled: String,
    pub name: String,
    pub traits: KernelTraits,
    /// `Ok(None)` if it is left out on purpose, and an error if it can't be protected.
    pub choice: Result<Option<Choice>, String>,
    pub changed: bool,
    /// Its copies may round differently.
    rounds: bool,
    roots: Vec<Root>,
    /// By the roots that point into the arena.
    uses: HashMap<RootSet, Uses>,
    /// The latest launches whose plans depend only on their shapes and on which arguments are pointers.
    precedents: Vec<((LaunchShape, RootSet), Precedent)>,
}

/// A plan, and its row in the summary.
pub type Precedent = (Arc<Work>, usize);
const MOST_PRECEDENTS: usize = 8;

/// What a kernel does through its pointers.
struct Uses {
    /// Each store's roots, the type that it writes if that is clear, and whether it is atomic.
    stores: Vec<(RootSet, Option<ElementType>, bool)>,
    loads: RootSet,
    /// Some access couldn't be followed to its roots.
    untraced: bool,
}

const BY_ORDER: &str = "so its copies may differ without any fault";

/// Why plain `dmr` would leave a prepared kernel unprotected, as far as its code alone tells.
pub fn obstacle(prepared: &Prepared) -> Option<String> {
    Kernel::new(prepared, &Policy::new(Choice::new(Redundancy::Dmr, Scheme::Auto))).choice.err()
}

impl Kernel {
    pub fn new(prepared: &Prepared, policy: &Policy) -> Kernel {
        let mangled = prepared.name().to_owned();
        let matches = |pattern: Option<&str>| kernel_filter(pattern).is_ok_and(|own| own(&mangled));
        let (names, mut changed) = (spellings(&mangled), false);
        let choice = match &policy.kernels {
            Kernels::Matching { pattern, choice } => {
                Ok(matches(pattern.as_deref()).then_some(*choice))
            }
            Kernels::Plan(entries) => (entries.iter().find(|entry| names.contains(&entry.name)))
                .inspect(|entry| changed = entry.code.is_some_and(|own| has_changed(prepared, own)))
                .map(|entry| entry.choice)
                .ok_or("the plan doesn't name it; add it to the plan".to_owned()),
        };
        let traits = KernelTraits::of(prepared);
        let vouched = policy.deterministic.as_deref().is_some_and(|own| matches(Some(own)));
        let order = traits.scheduling;
        let rounds = order.float_atomics || order.polls && traits.adds_floats;
        let vouch = "if its result is always the same, say so with --deterministic";
        let obstacle = match () {
            () if vouched
                || choice
                    .as_ref()
                    .is_ok_and(|own| own.is_some_and(|own| own.protect == Redundancy::Range)) =>
            {
                None
            }
            () if order.ordered_atomics => Some(format!(
                "it uses the results of atomics, or exchanges values with them, {BY_ORDER}; {vouch}"
            )),
            () if order.observes_hardware => Some(format!(
                "it reads a clock, or its SM's number or its warp's place there, {BY_ORDER}; {vouch}"
            )),
            () if rounds && policy.tolerance.is_exact() => Some(format!(
                "it adds floating-point values in an order that varies, {BY_ORDER}; give --rtol or --atol"
            )),
            () => None,
        };
        Kernel {
            name: plain_name(&mangled),
            choice: choice.and_then(|own| obstacle.filter(|_| own.is_some()).map_or(Ok(own), Err)),
            rounds: rounds && !policy.tolerance.is_exact(),
            roots: replicate::roots(prepared.kernel()),
            uses: HashMap::new(),
            precedents: Vec::new(),
            mangled,
            traits,
            changed,
        }
    }

    /// Planning takes the host nearly as long as the launch itself.
    pub fn precedent(&mut self, call: &Call) -> Option<Precedent> {
        let key = (call.shape, self.pointers(call));
        let (work, row) = &mut self.precedents.iter_mut().find(|own| own.0 == key)?.1;
        if work.params != call.params {
            call.params.clone_into(&mut Arc::make_mut(work).params);
        }
        Some((work.clone(), *row))
    }

    pub fn set_precedent(&mut self, call: &Call, precedent: Precedent) {
        self.precedents.insert(0, ((call.shape, self.pointers(call)), precedent));
        self.precedents.truncate(MOST_PRECEDENTS);
    }

    /// The roots that point into the arena.
    pub fn pointers(&self, call: &Call) -> RootSet {
        self.select(|root| is_address(root.value(call.params)))
    }

    fn select(&self, wanted: impl Fn(Root) -> bool) -> RootSet {
        self.roots.iter().enumerate().map(|(bit, root)| RootSet::from(wanted(*root)) << bit).sum()
    }

    fn members(&self, set: RootSet) -> impl Iterator<Item = Root> {
        self.roots.iter().enumerate().filter(move |(bit, _)| set >> bit & 1 == 1).map(|own| *own.1)
    }

    fn trace(&mut self, call: &Call) -> RootSet {
        let pointers = self.pointers(call);
        self.uses.entry(pointers).or_insert_with(|| Uses::of(call.prepared, &self.roots, pointers));
        pointers
    }

    /// The buffers that a launch writes; `None` unless each access comes from an argument.
    pub fn outputs(&mut self, call: &Call, memory: &Layout) -> Option<Vec<Range<u64>>> {
        let pointers = self.trace(call);
        let uses = Some(&self.uses[&pointers]).filter(|uses| !uses.untraced)?;
        let roots = uses.stores.iter().fold(0, |all, store| all | store.0);
        let written = self.members(roots).map(|root| memory.buffer(root.value(call.params)));
        let mut written = written.collect::<Option<Vec<_>>>()?;
        written.sort_by_key(|buffer| buffer.start);
        written.dedup();
        Some(written)
    }

    /// The buffer that a launch writes, if that is only one; and whether it reads that too.
    pub fn sole_output(&mut self, call: &Call, memory: &Layout) -> Option<(Range<u64>, bool)> {
        let [output] = self.outputs(call, memory)?.try_into().ok()?;
        let loads = self.members(self.uses[&self.pointers(call)].loads);
        let mut inputs = loads.map(|root| memory.buffer(root.value(call.params)));
        let is_read = inputs.any(|own| own.is_none_or(|own| own == output));
        Some((output, is_read))
    }

    /// Where the copies may differ by rounding. As floats, small integers are all within any
    /// tolerance, so it holds only in buffers to which the launch writes floats of one type.
    pub fn leeway(
        &mut self,
        call: &Call,
        memory: &Layout,
        policy: &Policy,
    ) -> Result<Option<Leeway>, String> {
        let tolerance = policy.tolerance;
        if !self.rounds {
            return Ok(None);
        } else if let Some(ty) = tolerance.dtype {
            let buffers = memory.all().into_iter().map(|range| (range, ty)).collect();
            return Ok(Some(Leeway { tolerance, buffers }));
        }
        let pointers = self.trace(call);
        let mut types: HashMap<Range<u64>, Option<ElementType>> = HashMap::new();
        let buffers = |set| self.members(set).map(|root| memory.buffer(root.value(call.params)));
        let stores = &self.uses[&pointers].stores;
        for &(roots, ty, _) in stores {
            for buffer in buffers(roots).flatten() {
                types.entry(buffer).or_insert(ty).take_if(|own| Some(*own) != ty);
            }
        }
        let typed = |buffer: Option<Range<u64>>| buffer.is_some_and(|own| types[&own].is_some());
        let mut sums = stores
            .iter()
            .filter(|(_, ty, atomic)| *atomic && ty.is_some_and(ElementType::is_float));
        if !sums.all(|&(roots, ..)| roots != 0 && buffers(roots).all(typed)) {
            return Err("it adds floating-point values atomically, in memory whose type isn't clear; give --dtype".into());
        }
        let floats = types
            .into_iter()
            .filter_map(|(buffer, ty)| Some((buffer, ty.filter(|ty| ty.is_float())?)));
        Ok(Some(Leeway { tolerance, buffers: floats.collect() }))
    }
}

impl Uses {
    fn of(module: &Prepared, roots: &[Root], chosen: RootSet) -> Uses {
        let mut uses = Uses { stores: Vec::new(), loads: 0, untraced: false };
        for function in &module.functions {
            uses.add(
                function,
                &Pointers::trace(function, roots, if function.is_kernel { chosen } else { 0 }),
            );
        }
        uses
    }

    fn add(&mut self, function: &Function, pointers: &Pointers) {
        let stored = StoredTypes::of(function);
        for instruction in function.instructions() {
            // What `printf` reads is not among the accesses.
            self.untraced |= instruction.calls_printf();
            let Some(access) = instruction.global_access() else { continue };
            let origin = pointers.origin(&instruction.operands[access.operand]);
            self.untraced |= origin == 0;
            if access.reads() {
                self.loads |= origin;
            }
            if access.writes() {
                let types =
                    stored.elements(instruction).into_iter().map(|ty| ty.and_then(element_type));
                let atomic = access.reads();
                self.stores.extend(types.map(|ty| (origin, ty, atomic)));
            }
        }
    }
}

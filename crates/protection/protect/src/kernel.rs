//! What is known about one of the program's kernels: the policy's choice for it, and the buffers that it uses.
//!
//! The buffers are found through the kernel's *roots*: its 64-bit arguments and constants that may
//! be pointers. [`Pointers`] says which roots each access comes from, and a launch's arguments say
//! which buffer each root points into.

use crate::code::has_changed;
use crate::memory::Layout;
use crate::{Choice, KernelProtection, Kernels, Policy, Redundancy, Scheme, kernel_filter};
use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::ElementType;
use warpguard_ir::Function;
use warpguard_ir::analysis::{Pointers, Root, RootSet, StoredTypes};
use warpguard_passes::Prepared;
use warpguard_passes::replicate::{self, KernelTraits, is_address};
use warpguard_passes::sandbox::element_type;
use warpguard_ptx::plain_name;

pub struct Kernel {
    pub mangled: String,
    pub name: String,
    pub traits: KernelTraits,
    /// `Ok(None)` if it is left out on purpose. An error says why it can't be protected.
    pub choice: Result<Option<Choice>, String>,
    /// Its code is not what the plan was made for.
    pub changed: bool,
    /// It is the build that runs only some blocks of a launch.
    pub is_slice: bool,
    /// The words of its parameters that may be pointers.
    pub(crate) roots: Vec<Root>,
    /// The kernel's accesses, for each set of roots that have been pointers in some launch.
    pub(crate) accesses: HashMap<RootSet, Accesses>,
    /// The summary's row for the launches that each flag has left out.
    pub(crate) left_out_rows: Vec<(&'static str, usize)>,
}

/// What a kernel reads and writes through the pointers among its arguments.
#[derive(Default)]
pub struct Accesses {
    /// Each store's roots, the type that it writes if that is clear, and whether it is atomic.
    stores: Vec<(RootSet, Option<ElementType>, bool)>,
    loads: RootSet,
    /// Some access couldn't be followed to its roots.
    has_untraced: bool,
}

/// One of a kernel's stores, in one launch.
pub struct Store {
    /// The buffers that it may write. `None` stands for a pointer that lies in no buffer.
    pub buffers: Vec<Option<Range<u64>>>,
    pub ty: Option<ElementType>,
    pub is_atomic: bool,
}

/// Why plain `dmr` would leave a kernel unprotected, as far as its code alone tells.
pub fn obstacle(prepared: &Prepared) -> Option<String> {
    Kernel::new(prepared, &Policy::new(Choice::new(Redundancy::Dmr, Scheme::Auto))).choice.err()
}

/// Whether the policy's plan was made for other code of this kernel.
pub fn differs_from_plan(prepared: &Prepared, policy: &Policy) -> bool {
    let planned = policy.plan_entry(prepared.name()).and_then(|entry| entry.code);
    planned.is_some_and(|hash| has_changed(prepared, hash))
}

impl Kernel {
    pub fn new(prepared: &Prepared, policy: &Policy) -> Kernel {
        let mut kernel = Kernel {
            traits: KernelTraits::of(prepared),
            changed: differs_from_plan(prepared, policy),
            roots: replicate::roots(prepared.kernel()),
            ..Kernel::named(prepared.name(), policy)
        };
        if let Ok(Some(choice)) = kernel.choice
            && let Some(obstacle) = (choice.protect.kind().obstacle)(&kernel, policy)
        {
            kernel.choice = Err(obstacle);
        }
        kernel
    }

    /// A kernel that runs as it is.
    pub fn black_box(mangled: &str, policy: &Policy) -> Kernel {
        let mut kernel = Kernel::named(mangled, policy);
        match kernel.choice {
            Ok(Some(choice)) if !choice.protect.has_replicas() => {
                kernel.choice = Err(format!("it can't be rewritten, as {} needs", choice.protect));
            }
            Ok(Some(_)) if policy.guard => {
                kernel.choice = Err("it can't be rewritten, as --guard needs".into());
            }
            _ => {}
        }
        kernel
    }

    /// A kernel of which only the mangled name is known.
    fn named(mangled: &str, policy: &Policy) -> Kernel {
        let choice = match &policy.kernels {
            Kernels::Matching { pattern, choice } => Ok(kernel_filter(pattern.as_deref())
                .is_ok_and(|matches| matches(mangled))
                .then_some(*choice)),
            // All layers that are protected have the same choice.
            Kernels::Plan(_) if !policy.layers().is_empty() => Ok(policy.choices().pop()),
            Kernels::Plan(_) => policy
                .plan_entry(mangled)
                .map(|entry| entry.choice)
                .ok_or("the plan doesn't name it; add it to the plan".to_owned()),
        };
        Kernel {
            name: plain_name(mangled),
            mangled: mangled.to_owned(),
            traits: KernelTraits::default(),
            choice,
            changed: false,
            is_slice: false,
            roots: Vec::new(),
            accesses: HashMap::new(),
            left_out_rows: Vec::new(),
        }
    }

    /// Its row in the summary, as far as that is the same for all its launches.
    pub fn row(&self) -> KernelProtection {
        KernelProtection {
            name: self.name.clone(),
            mangled: self.mangled.clone(),
            changed: self.changed,
            ..Default::default()
        }
    }

    /// The roots that point into the program's memory.
    pub fn pointers(&self, params: &[u8]) -> RootSet {
        let bit =
            |(bit, root): (usize, &Root)| RootSet::from(is_address(root.value(params))) << bit;
        self.roots.iter().enumerate().map(bit).sum()
    }

    /// The buffer that each of these roots points into.
    fn buffers(&self, roots: RootSet, params: &[u8], memory: &Layout) -> Vec<Option<Range<u64>>> {
        let chosen = self.roots.iter().enumerate().filter(|(bit, _)| roots >> bit & 1 == 1);
        chosen.map(|(_, root)| memory.buffer(root.value(params))).collect()
    }

    /// Makes sure that `accesses` has an entry for these arguments, and returns its key.
    fn trace(&mut self, params: &[u8], prepared: &Prepared) -> RootSet {
        let pointers = self.pointers(params);
        self.accesses
            .entry(pointers)
            .or_insert_with(|| Accesses::of(prepared, &self.roots, pointers));
        pointers
    }

    pub fn stores(&mut self, params: &[u8], prepared: &Prepared, memory: &Layout) -> Vec<Store> {
        let pointers = self.trace(params, prepared);
        let store = |&(roots, ty, is_atomic)| Store {
            buffers: self.buffers(roots, params, memory),
            ty,
            is_atomic,
        };
        self.accesses[&pointers].stores.iter().map(store).collect()
    }

    /// The buffers that a launch writes; `None` unless each access comes from an argument.
    pub fn outputs(
        &mut self,
        params: &[u8],
        prepared: &Prepared,
        memory: &Layout,
    ) -> Option<Vec<Range<u64>>> {
        let pointers = self.trace(params, prepared);
        let accesses = Some(&self.accesses[&pointers]).filter(|accesses| !accesses.has_untraced)?;
        let roots = accesses.stores.iter().fold(0, |all, (roots, ..)| all | roots);
        let mut written =
            self.buffers(roots, params, memory).into_iter().collect::<Option<Vec<_>>>()?;
        written.sort_by_key(|buffer| buffer.start);
        written.dedup();
        Some(written)
    }

    /// The [outputs](Self::outputs), and whether the launch may read any of them too.
    pub fn outputs_and_whether_read(
        &mut self,
        params: &[u8],
        prepared: &Prepared,
        memory: &Layout,
    ) -> Option<(Vec<Range<u64>>, bool)> {
        let outputs = self.outputs(params, prepared, memory)?;
        let inputs = self.buffers(self.accesses[&self.pointers(params)].loads, params, memory);
        let is_read =
            inputs.into_iter().any(|input| input.is_none_or(|input| outputs.contains(&input)));
        Some((outputs, is_read))
    }
}

impl Accesses {
    fn of(module: &Prepared, roots: &[Root], pointers: RootSet) -> Accesses {
        let mut accesses = Accesses::default();
        for function in &module.functions {
            let chosen = if function.is_kernel { pointers } else { 0 };
            accesses.add(function, &Pointers::trace(function, roots, chosen));
        }
        accesses
    }

    fn add(&mut self, function: &Function, pointers: &Pointers) {
        let stored = StoredTypes::of(function);
        for instruction in function.instructions() {
            // What `printf` reads is not among the accesses.
            self.has_untraced |= instruction.calls_printf();
            let Some(access) = instruction.global_access() else { continue };
            let roots = pointers.roots_of(&instruction.operands[access.operand]);
            self.has_untraced |= roots == 0;
            if access.reads() {
                self.loads |= roots;
            }
            if access.writes() {
                let types =
                    stored.elements(instruction).into_iter().map(|ty| ty.and_then(element_type));
                self.stores.extend(types.map(|ty| (roots, ty, access.reads())));
            }
        }
    }
}

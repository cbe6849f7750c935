//! The reasons for which a launch is not covered although its kernel could be.

use crate::reach::words;
use crate::registered::{MOST_ALIASES, pointers_to};
use crate::{Kernel, Runtime};
use warpguard_passes::replicate::{is_address, keeps_to_roots};

/// What keeps one launch from being covered, whatever its kernel. [`reason`](Self::reason)
/// describes each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Obstacle {
    Cluster,
    /// The clusters are an attribute of the program's own build, which no other build has.
    ClusterAttribute,
    ForeignMemory,
    DeviceHeap,
    NativeVariable,
    OwnMapping,
    ManyRegistrations,
    OldDriver,
    OtherContext,
    OtherPtx,
    /// The kernel uses textures or surfaces, and one that is live isn't modelled, for this reason.
    Texture(&'static str),
}

impl Obstacle {
    /// The explanation for the user, with its remedy.
    pub fn reason(self) -> &'static str {
        match self {
            Obstacle::Cluster | Obstacle::ClusterAttribute => {
                "it is launched in clusters of blocks; launch it without cluster dimensions"
            }
            Obstacle::ForeignMemory => {
                "a parameter points into memory that warpguard doesn't model (IPC, the program's \
                 own mappings, or the host's heap or stack); use cudaMalloc or cudaMallocManaged. \
                 For JAX, set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async"
            }
            Obstacle::DeviceHeap => {
                "it may follow a pointer into the device's heap, from which another kernel has \
                 allocated; take that memory from cudaMalloc"
            }
            Obstacle::NativeVariable => {
                "a parameter points to a variable of a module that has no PTX; embed PTX there"
            }
            Obstacle::OwnMapping => {
                "it may use memory that the program has mapped itself; use cudaMalloc"
            }
            Obstacle::ManyRegistrations => {
                "kernels can reach more than 64 ranges of registered memory; register fewer and \
                 larger ones, or use cudaHostAlloc"
            }
            Obstacle::OldDriver => {
                "a driver before CUDA 12.4 can't tell the parameters of a kernel without PTX; upgrade it"
            }
            Obstacle::OtherContext => {
                "it runs on a second GPU or in a second context; use one context, and show one GPU \
                 with CUDA_VISIBLE_DEVICES"
            }
            Obstacle::Texture(reason) => reason,
            Obstacle::OtherPtx => {
                "the machine code that this GPU runs was not made from the PTX beside it; embed \
                 the PTX of the same architecture, as `-arch=sm_XX` does"
            }
        }
    }

    /// Whether the CPU device can run such a launch.
    pub(crate) fn can_be_emulated(self) -> bool {
        matches!(
            self,
            Obstacle::ManyRegistrations | Obstacle::NativeVariable | Obstacle::OwnMapping
        )
    }

    /// Whether the prepared build can stand in for the program's own.
    pub(crate) fn allows_prepared(self) -> bool {
        !matches!(self, Obstacle::ClusterAttribute | Obstacle::OtherContext | Obstacle::OtherPtx)
    }
}

impl Runtime {
    /// What keeps this launch from being covered, judging by the memory that it may use.
    pub(crate) fn memory_obstacle(&mut self, kernel: &Kernel, params: &[u8]) -> Option<Obstacle> {
        if self.points_outside(kernel, params) {
            return Some(Obstacle::ForeignMemory);
        }
        let has_mappings = self.reservations.has_mappings();
        self.modules.prepared(kernel)?;
        if self.journal.variables.pointed_to(0, params).next().is_some() {
            return Some(Obstacle::NativeVariable);
        } else if self.journal.view.aliases.len() > MOST_ALIASES {
            return Some(Obstacle::ManyRegistrations);
        } else if !self.uses_heap && !has_mappings {
            return None;
        }
        let obstacle = if self.uses_heap { Obstacle::DeviceHeap } else { Obstacle::OwnMapping };
        let build = self.build(kernel)?;
        let known = build.keeps_to_roots.entry(words(0, params).map(is_address).collect());
        let keeps = *known.or_insert_with(|| keeps_to_roots(&build.module, params));
        (!keeps).then_some(obstacle)
    }

    /// Whether a parameter points to memory that kernels can reach and warpguard doesn't model.
    fn points_outside(&self, kernel: &Kernel, params: &[u8]) -> bool {
        let (platform, aliases) = (&self.journal.platform, &self.journal.view.aliases);
        // Asking the driver about each word would slow down programs with many large parameters.
        if kernel.definition().is_err() && !platform.may_reach_outside() {
            return false;
        }
        // Padding and unused fields often hold the host's addresses, and a size may equal a low one.
        let is_pageable = |word: u64| word >> 32 != 0 && platform.is_pageable(word);
        let is_loaded = |word| kernel.may_use_as_address(params, word);
        let is_modelled = |word: &u64| Runtime::is_ours(*word) || self.is_variable(*word);
        words(0, params).filter(|word| !is_modelled(word)).any(|word| {
            let is_registered = aliases
                .iter()
                .any(|alias| pointers_to(&(alias.host..alias.host + alias.len)).contains(&word));
            !is_registered && (platform.is_foreign(word) || is_loaded(word) && is_pageable(word))
        })
    }
}

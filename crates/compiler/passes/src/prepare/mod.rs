//! Takes one kernel out of its module, and makes it self-contained.
//!
//! The result is a [`Prepared`] kernel, which computes the same bits at the same addresses on both
//! devices and in every run. That is what lets a replay, a replica or a trial be compared with
//! another. *Contraction* is the fusing of a multiplication and an addition into one `fma`, which
//! rounds once.

mod contract;
mod fold_parameters;
mod initialisers;
mod lower_textures;
mod lower_wmma;
mod number_functions;
mod place;

pub use contract::{contract, may_contract};
pub use initialisers::initial_bytes;
pub use place::{Placement, variables};

use crate::texture_table::TABLE;
use crate::verified;
use warpguard_ir::{Directive, DirectiveKind, Function, Module, Refusal, lower};
use warpguard_ptx as ptx;

/// A module of one kernel and the functions that it calls, in which
///
/// - global and constant variables are addresses in the arena,
/// - a function's address is a number that doesn't depend on the compiler, and all calls are direct,
/// - textures and surfaces are read and written with plain loads and stores,
/// - every contraction of a multiplication and an addition is written out,
/// - `wmma` is loads, stores and `mma.sync`.
///
/// [`relocate`] leaves out the last two. Instructions keep their lines in the original text.
#[derive(Debug, Clone, PartialEq)]
pub struct Prepared(Module);

impl std::ops::Deref for Prepared {
    type Target = Module;

    fn deref(&self) -> &Module {
        &self.0
    }
}

impl Prepared {
    /// For the result of a pass that keeps the module prepared.
    #[track_caller]
    pub(crate) fn new(module: Module) -> Prepared {
        Prepared(verified(module))
    }

    pub(crate) fn into_module(self) -> Module {
        self.0
    }

    pub fn kernel(&self) -> &Function {
        self.kernels().next().expect("lowering has found the kernel, and no pass removes it")
    }

    /// The kernel's mangled name.
    pub fn name(&self) -> &str {
        self.kernel().name()
    }

    /// Makes the kernel run in clusters of this shape, in place of any that it names itself.
    pub fn with_cluster(mut self, shape: [u32; 3]) -> Prepared {
        for kernel in self.0.kernels_mut() {
            let is_about_clusters = |kind: &DirectiveKind| {
                kind.requires_clusters() || *kind == DirectiveKind::Maxclusterrank
            };
            kernel.directives.retain(|directive| !is_about_clusters(&directive.kind));
            kernel.directives.push(Directive::new(DirectiveKind::Reqnctapercluster, &shape));
        }
        self
    }
}

/// Prepares the kernel with this mangled name. `placement` says where its module's variables lie.
pub fn prepare(
    module: &ptx::Module,
    kernel: &str,
    placement: &Placement,
) -> Result<Prepared, Refusal> {
    let mut moved = move_into_arena(lower(module, kernel)?, module, placement)?;
    fix_arithmetic(&mut moved);
    Ok(with_plain_textures(moved, placement))
}

/// As [`prepare`], but contraction and `wmma` are left to `ptxas`, as in the untouched program.
pub fn relocate(
    module: &ptx::Module,
    kernel: &str,
    placement: &Placement,
) -> Result<Prepared, Refusal> {
    Ok(with_plain_textures(move_into_arena(lower(module, kernel)?, module, placement)?, placement))
}

/// Writes out the instructions on textures and surfaces, if the placement has their table. That
/// adds branches, which would change what is contracted, so it comes last.
pub(crate) fn with_plain_textures(mut module: Module, placement: &Placement) -> Prepared {
    if let Some(&table) = placement.variables.get(TABLE) {
        lower_textures::lower_textures(&mut module, table);
    }
    Prepared::new(module)
}

/// Leaves `ptxas` no choice that could change a result's bits.
pub(crate) fn fix_arithmetic(module: &mut Module) {
    contract(module);
    lower_wmma::lower_wmma(module);
}

/// Gives the functions and variables of a kernel that was lowered from `whole` their fixed addresses.
pub(crate) fn move_into_arena(
    mut lowered: Module,
    whole: &ptx::Module,
    placement: &Placement,
) -> Result<Module, Refusal> {
    number_functions::number_functions(&mut lowered, whole, placement.module)?;
    place::place(&mut lowered, whole, placement)?;
    fold_parameters::fold_parameters(&mut lowered);
    Ok(verified(lowered))
}

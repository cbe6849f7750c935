//! A kernel of a script, with what replays need to know about it.

use std::ops::Range;
use warpguard_ir::analysis::{Scheduling, used_parameters};
use warpguard_passes::Prepared;
use warpguard_passes::block_replay::{runs_by_block, runs_in_views};
use warpguard_ptx::spellings;

/// A kernel that is prepared for the passes.
pub struct Kernel {
    /// The mangled name.
    pub name: String,
    /// The plain name, the signature and the mangled name.
    pub(crate) spellings: [String; 3],
    /// The index of its module in the script.
    pub module: usize,
    pub prepared: Prepared,
    pub scheduling: Scheduling,
    /// Whether it calls `printf`.
    pub prints: bool,
    /// Whether block replay can run its blocks alone.
    pub runs_by_block: bool,
    /// Whether it can run for several trials in one launch, each in its own copy of memory.
    pub runs_in_views: bool,
    /// Whether it uses `wgmma`. It is then safe by analysis, and runs without the sandbox's checks.
    pub uses_wgmma: bool,
    /// The bytes of its parameters that it can read. The padding between them may hold anything.
    pub used_params: Vec<Range<usize>>,
}

impl Kernel {
    pub(crate) fn new(name: String, module: usize, prepared: Prepared, uses_wgmma: bool) -> Kernel {
        let prints = prepared.instructions().any(|instruction| instruction.calls_printf());
        Kernel {
            spellings: spellings(&name),
            name,
            module,
            scheduling: Scheduling::of(&prepared),
            runs_by_block: runs_by_block(&prepared),
            runs_in_views: runs_in_views(&prepared),
            uses_wgmma,
            used_params: used_parameters(prepared.kernel()),
            prepared,
            prints,
        }
    }
}

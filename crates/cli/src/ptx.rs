//! `warpguard ptx`: its flags, and the passes that they name.

use crate::output::Stdout;
use crate::values;
use clap::{Args, ValueEnum};
use std::path::PathBuf;
use warpguard_fault::{Group, SiteSelection};
use warpguard_protect::{Choice, Redundancy, Scheme};
use warpguard_workflow::{self as workflow, Pass, Result};

#[derive(Args)]
pub struct Ptx {
    /// A PTX file, or a .wasm to translate as `test` does
    pub file: PathBuf,
    /// A pass to apply; each brings along those listed before it
    #[arg(long = "pass", value_name = "NAME")]
    pub passes: Vec<PassChoice>,
    /// From `place` on, keep only kernels whose mangled or plain name matches
    #[arg(long, value_name = "REGEX")]
    pub kernel: Option<String>,
    /// The values that `inject` hooks
    #[arg(long, default_value = "gp", value_parser = values::one_of(&Group::ALL))]
    pub group: Group,
    /// The hooks are those for permanent and intermittent faults
    #[arg(long)]
    pub lasting: bool,
    /// Make each kernel a replica, or compute twice, after `place`
    #[arg(long, value_parser = values::one_of(&[Redundancy::Dmr, Redundancy::Tmr, Redundancy::Duplicate]))]
    pub protect: Option<Redundancy>,
    /// The scheme of the replicas
    #[arg(long, requires = "protect", default_value = "auto", value_parser = values::one_of(Scheme::ALL))]
    pub scheme: Scheme,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum PassChoice {
    /// Write out which multiplications and additions fuse
    Contract,
    /// Move variables into the arena, and number functions
    Place,
    /// For checkpoints: run any stretch of the blocks. No later pass brings it along
    Slice,
    /// Check accesses, bound loops and make waits safe
    Guard,
    /// Add the hooks that count sites and inject a fault
    Inject,
    /// For block replay: guard, and note which blocks touch each word
    Survey,
    /// For block replay: inject, and run single blocks on private memory
    Jobs,
    /// The same, for trials side by side in copies of memory
    Views,
}

impl From<PassChoice> for Pass {
    fn from(choice: PassChoice) -> Pass {
        match choice {
            PassChoice::Contract => Pass::Contract,
            PassChoice::Place => Pass::Place,
            PassChoice::Slice => Pass::Slice,
            PassChoice::Guard => Pass::Sandbox,
            PassChoice::Inject => Pass::Inject,
            PassChoice::Survey => Pass::AccessTrace,
            PassChoice::Jobs => Pass::BlockJobs,
            PassChoice::Views => Pass::InViews,
        }
    }
}

pub fn ptx(args: &Ptx) -> Result<i32> {
    let passes: Vec<_> = args.passes.iter().map(|pass| (*pass).into()).collect();
    let text = workflow::ptx(
        &args.file,
        &passes,
        args.kernel.as_deref(),
        SiteSelection { lasting: args.lasting, ..SiteSelection::of(args.group) },
        args.protect.map(|protect| Choice::new(protect, args.scheme)),
    )?;
    Stdout::take(false)?.write(&text).map(|()| 0)
}

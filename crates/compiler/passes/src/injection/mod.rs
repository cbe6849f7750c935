//! Gives a [sandboxed](crate::sandbox) kernel the hooks that count fault sites and inject a fault.
//!
//! Where the fault hits is not compiled in: it is among the [`KernelParams`]. So one build serves a
//! whole campaign. The hooks cost several instructions for each of the original's, so the kernel's body is
//! there twice. Only the blocks that the parameters name run the copy with hooks.
//!
//! - [`sites`] says which instructions a fault can hit, and [`hook`] corrupts a value at one,
//! - [`terms`] corrupts one product inside a tensor core's dot product,
//! - [`lasting`] is what changes for faults that stay, such as a broken lane,
//! - [`wgmma`] injects into kernels that can't be sandboxed, where [`steering`] shows that to be safe.
//!
//! A *hook* is the code at one instruction that counts a fault site, and corrupts a value if this
//! is the chosen one. The *victim* is the thread that the fault hits.

mod hook;
mod lasting;
mod sites;
mod steering;
mod terms;
mod wgmma;

pub use lasting::{CENSUS, CENSUS_WORDS};
pub use sites::{Group, Site, SiteSelection};
pub(crate) use wgmma::inject_into_wgmma;
pub use wgmma::uses_wgmma;

use crate::sandbox::{CONTROL, Emitter, Extension, FUEL, Identity, KernelParams, Param, THREADS};
use crate::sandbox::{TALLY_OFFSET, TALLY_SLOTS};
use std::cell::RefCell;
use warpguard_device::layout;
use warpguard_ir::Type::B64;
use warpguard_ir::{Builder, Instruction, Predicate, Refusal, Reg, Space, at, op, when};

/// How many sites the thread has passed, and the count at which the fault hits. A target of 0 is never reached.
const COUNT: Reg = Reg::reserved("fault_count", B64);
const TARGET: Reg = Reg::reserved("fault_target", B64);
/// The block's index among those that count sites, and the thread's index among all their threads.
const BLOCK: Reg = Reg::reserved("fault_block", B64);
const PLACE: Reg = Reg::reserved("fault_place", B64);

/// The sandbox's extension for faults. Without a selection it adds no hooks, and only reports the fuel used.
pub(crate) struct Injection {
    selection: Option<SiteSelection>,
    /// Of the block that is hit, only the warp that is hit runs the copy with hooks.
    hooks_one_warp: bool,
    sites: RefCell<Vec<Site>>,
}

impl Injection {
    pub fn new(selection: Option<SiteSelection>, hooks_one_warp: bool) -> Injection {
        Injection { selection, hooks_one_warp, sites: RefCell::default() }
    }

    /// The sites that have been given hooks, in the order of their numbers.
    pub fn into_sites(self) -> Vec<Site> {
        self.sites.into_inner()
    }

    /// The selection, if the body being emitted is the one with hooks.
    fn active(&self, emitter: &Emitter) -> Option<SiteSelection> {
        self.selection.filter(|_| emitter.is_traced)
    }

    fn is_lasting(&self) -> bool {
        self.selection.is_some_and(|selection| selection.lasting)
    }

    /// Where `tallies` holds, adds the thread's sites and used fuel to the launch's totals. Where
    /// `stores_count` holds, also stores its own number of sites.
    fn report_counts(&self, emitter: &mut Emitter, tallies: Reg, stores_count: Reg) {
        if self.is_lasting() {
            lasting::report_opcodes(&mut emitter.code, tallies);
        }
        let slot = emitter.code.compute(op!(And.B64, BLOCK, TALLY_SLOTS - 1));
        let slot = emitter.code.compute(op!(Mad.Lo.U64, slot, 8, CONTROL));
        let fuel = emitter.parameter(Param::Fuel, B64);
        let used = emitter.code.compute(op!(Sub.S64, fuel, FUEL));
        let [sums, maxima] =
            [0, 8 * TALLY_SLOTS].map(|part| at(slot, (TALLY_OFFSET + part) as i64));
        emitter.code.push_if(when(tallies), op!(Red.Global.Add.U64, sums, COUNT));
        emitter.code.push_if(when(tallies), op!(Red.Global.Max.U64, maxima, used));

        let (counts, code) = (counts_sites(emitter), &mut emitter.code);
        let stores = code.compute(op!(And.Pred, counts, stores_count));
        let address = code.compute(op!(Mad.Lo.U64, PLACE, 8, layout::COUNTS));
        code.push_if(when(stores), op!(St.Global.U64, at(address, 0), COUNT));
    }
}

/// Returns whether this block is one of those that count sites.
fn counts_sites(emitter: &mut Emitter) -> Reg {
    let blocks = emitter.parameter(Param::Blocks, B64);
    emitter.code.compute(op!(Setp.Lt.U64, BLOCK, blocks))
}

/// Clears `counts` outside the victim's warp. That is possible only where the real block is the program's,
/// since otherwise a thread's number doesn't tell its warp.
fn keep_to_hit_warp(code: &mut Builder, counts: Reg, identity: Identity, victim: Reg) {
    let difference = code.compute(op!(Xor.B64, identity.thread, victim));
    let real_threads = code.compute(op!(Cvt.U64.U32, THREADS));
    let is_reshaped = code.compute(op!(Setp.Ne.U64, identity.threads, real_threads));
    let may_be_hit = code.compute(op!(Setp.Lt.Or.U64, difference, 32, is_reshaped));
    code.push(op!(And.Pred, counts, counts, may_be_hit));
}

impl Extension for Injection {
    fn held_parameters(&self) -> &[(Param, Reg)] {
        if self.selection.is_some() { &hook::HELD_MASKS } else { &[] }
    }

    fn inherited_registers(&self) -> &[Reg] {
        &[TARGET, BLOCK, PLACE]
    }

    fn updated_registers(&self) -> &[Reg] {
        &[COUNT]
    }

    fn start_function(&self, code: &mut Builder) {
        self.selection.inspect(|_| hook::clear_hit(code));
    }

    fn enter_kernel(&self, emitter: &mut Emitter, identity: Identity) -> Option<Reg> {
        let identity =
            if self.is_lasting() { lasting::identify_lane(&mut emitter.code) } else { identity };
        let [first_block, victim, target] =
            [Param::FirstBlock, Param::Thread, Param::Target].map(|p| emitter.parameter(p, B64));
        emitter.code.push(op!(Sub.S64, BLOCK, identity.block, first_block));
        emitter.code.push(op!(Mad.Lo.U64, PLACE, BLOCK, identity.threads, identity.thread));
        let (counts, code) = (counts_sites(emitter), &mut emitter.code);
        let is_victim = code.compute(op!(Setp.Eq.And.U64, identity.thread, victim, counts));
        code.push(op!(Selp.B64, TARGET, target, 0, is_victim));
        if self.hooks_one_warp {
            keep_to_hit_warp(code, counts, identity, victim);
        }
        code.push(op!(Mov.B64, COUNT, 0));
        self.selection.map(|_| counts)
    }

    fn changes_addresses(&self, emitter: &Emitter) -> bool {
        self.active(emitter).is_some_and(|selection| selection.group == Group::Address)
    }

    fn before_checks(
        &self,
        emitter: &mut Emitter,
        original: &Instruction,
        predicate: Option<Predicate>,
        addresses: &[Reg],
    ) -> Result<(), Refusal> {
        let is_site = self.changes_addresses(emitter)
            && original.origin.is_program()
            && original.space() != Some(Space::Param);
        let Some(selection) = self.selection.filter(|_| is_site) else { return Ok(()) };
        let admitted = addresses.iter().copied().filter(|address| selection.admits(address.bits()));
        self.hook(emitter, original, predicate, &admitted.collect::<Vec<_>>())
    }

    fn replace_collective(&self, emitter: &mut Emitter, instruction: &Instruction) -> bool {
        self.hook_terms(emitter, instruction).is_some()
    }

    fn after_instruction(
        &self,
        emitter: &mut Emitter,
        original: &Instruction,
        predicate: Option<Predicate>,
    ) -> Result<(), Refusal> {
        let Some(selection) = self.active(emitter) else { return Ok(()) };
        self.hook(emitter, original, predicate, &selection.results(original))
    }

    fn leave_function(&self, emitter: &mut Emitter) {
        self.selection.inspect(|_| self.report_hit(emitter));
    }

    fn end_thread(&self, emitter: &mut Emitter) {
        let [tallies, stores_count] =
            [KernelParams::TALLY, KernelParams::COUNT_THREADS].map(|flag| emitter.flag(flag));
        let reports = emitter.code.compute(op!(Or.Pred, tallies, stores_count));
        let done = emitter.code.skip_unless(when(reports));
        self.report_counts(emitter, tallies, stores_count);
        emitter.code.place(done);
    }
}

//! Hooks for the accumulators of a kernel that uses `wgmma`, which can't be sandboxed.
//!
//! Bulk copies and their barriers can't be checked as they run. But a fault that reaches only data
//! needs no checks, and [`steering`](super::steering) shows where that is so. A launch that does execute a
//! steering load goes on as the program would, and reports [`Halt::Steered`]. That comes to light in
//! the runs without a fault, before any has one.

use super::hook::AND_XOR;
use super::steering::steering_loads;
use super::{Site, SiteSelection};
use crate::Prepared;
use crate::sandbox::{ControlField, Halt, KERNEL_PARAMS, KernelParams, Needs, Param, TALLY_OFFSET};
use warpguard_device::layout::{CONTROL, COUNTS};
use warpguard_ir::Coordinates::{BlockIndex, BlockSize, GridSize, ThreadIndex};
use warpguard_ir::{
    Builder, Flow, Instruction, Module, Opcode, Predicate, Qualifier, Refusal, Reg,
};
use warpguard_ir::{Statement, ToOperand, Type, at, op, unless, when};

/// How many sites the thread has passed, and the count at which the fault hits. These kernels have few
/// registers to spare, so all else is worked out where it is needed.
const COUNT: Reg = Reg::reserved("fault_count", Type::B32);
const TARGET: Reg = Reg::reserved("fault_target", Type::B32);

pub fn uses_wgmma(module: &Module) -> bool {
    module.instructions().any(|instruction| instruction.opcode == Opcode::Wgmma)
}

pub fn inject_into_wgmma(
    prepared: &Prepared,
    selection: Option<SiteSelection>,
) -> Result<(Module, Vec<Site>, Needs), Refusal> {
    let kernel = prepared.kernel();
    let (steering, mut sites) = (steering_loads(kernel)?, Vec::new());
    let mut code = Builder::new("fault", kernel);
    begin(&mut code);
    let (mut indices, end) = (0.., Statement::Instruction(op!(Ret)));
    for statement in kernel.body.iter().chain([&end]) {
        let Statement::Instruction(instruction) = statement else {
            code.keep(statement.clone());
            continue;
        };
        let steers = indices.next().is_some_and(|index| steering.contains(&index));
        let ends = matches!(instruction.effects().flow, Flow::Return | Flow::Exit);
        let is_site = instruction.has(Qualifier::MmaAsync)
            && selection.is_some_and(|selection| selection.admits(32));
        if !(steers || ends || is_site) {
            code.push(instruction.clone());
            continue;
        }
        let skip = instruction.predicate.map(|predicate| code.skip_unless(predicate));
        if steers {
            report(&mut code, None, ControlField::Line, instruction.origin.line().unwrap_or(0));
            report(&mut code, None, ControlField::Halt, Halt::Steered as u32);
        } else if ends {
            report_count(&mut code);
        }
        code.push_if(None, instruction.clone());
        if is_site {
            sites.push(Site::new(prepared, instruction, vec![32; instruction.writes().len()]));
            hook(&mut code, instruction, sites.len());
        }
        skip.inspect(|skip| code.place(*skip));
    }
    let mut hooked = kernel.clone();
    code.finish(&mut hooked);
    hooked.params.push(KernelParams::declaration());
    let mut module = prepared.clone().into_module();
    module.kernels_mut().for_each(|kernel| kernel.clone_from(&hooked));
    Ok((module, sites, Needs { stack: 0, static_shared: Some(0), waits: false }))
}

fn parameter(code: &mut Builder, param: Param, ty: Type) -> Reg {
    code.compute(op!(Ld.Param[ty], param.at(KERNEL_PARAMS)))
}

/// Writes a field of the control block, where `predicate` holds.
fn report(
    code: &mut Builder,
    predicate: Option<Predicate>,
    field: ControlField,
    value: impl ToOperand,
) {
    let control = code.compute(op!(Mov.B64, CONTROL));
    code.push_if(predicate, op!(St.Global.U32, field.at(control), value));
}

/// Returns the thread's index in its block, its index among all threads that count sites, and whether it is one of those.
fn identify(code: &mut Builder) -> [Reg; 3] {
    let (thread, threads) = code.linear_index(ThreadIndex.axes(), BlockSize.axes());
    let block = code.linear_index(BlockIndex.axes(), GridSize.axes()).0;
    let [first, blocks] =
        [Param::FirstBlock, Param::Blocks].map(|param| parameter(code, param, Type::B64));
    let block = code.compute(op!(Sub.S64, block, first));
    let place = code.compute(op!(Mad.Lo.U64, block, threads, thread));
    [thread, place, code.compute(op!(Setp.Lt.U64, block, blocks))]
}

fn begin(code: &mut Builder) {
    let [thread, _, counts] = identify(code);
    let [victim, target] =
        [Param::Thread, Param::Target].map(|param| parameter(code, param, Type::B64));
    let chosen = code.compute(op!(Setp.Eq.And.U64, thread, victim, counts));
    let target = code.compute(op!(Cvt.Sat.U32.U64, target));
    code.push(op!(Selp.B32, TARGET, target, 0, chosen));
    code.push(op!(Mov.B32, COUNT, 0));
}

fn report_count(code: &mut Builder) {
    let ([_, place, counts], flags) = (identify(code), parameter(code, Param::Flags, Type::B32));
    let count = code.compute(op!(Cvt.U64.U32, COUNT));
    let tally = code.compute(op!(Mov.B64, CONTROL + TALLY_OFFSET));
    let count_address = code.compute(op!(Mad.Lo.U64, place, 8, COUNTS));
    for (flag, write) in [
        (KernelParams::TALLY, op!(Red.Global.Add.U64, at(tally, 0), count)),
        (KernelParams::COUNT_THREADS, op!(St.Global.U64, at(count_address, 0), count)),
    ] {
        let set = code.compute(op!(And.B32, flags, flag));
        let set = code.compute(op!(Setp.Ne.And.U32, set, 0, counts));
        code.push_if(when(set), write);
    }
}

/// Emits the code that counts a `wgmma` as a fault site, and corrupts one of its results if it is
/// the chosen one.
///
/// An accumulator may be touched only once its product is complete. Every warp waits for that,
/// without a branch, so that the four warps that share the instruction stay in step. Later waits of
/// the program then find less to do.
fn hook(code: &mut Builder, product: &Instruction, site: usize) {
    let results = product.writes();
    code.push(op!(Wgmma.CommitGroup.Sync.Aligned));
    code.push(op!(Wgmma.WaitGroup.Sync.Aligned, 0));
    code.push(op!(Add.S32, COUNT, COUNT, 1));
    let hit = code.compute(op!(Setp.Eq.U32, COUNT, TARGET));
    let [pick, keep, flip] =
        [Param::Pick, Param::Keep, Param::Flip32].map(|param| parameter(code, param, Type::B32));
    let pick = code.compute(op!(Rem.U32, pick, results.len()));
    code.push_if(unless(hit), op!(Mov.B32, pick, -1));
    let before = code.compute(op!(Mov.B32, 0));
    for (index, result) in results.into_iter().enumerate() {
        let picked = code.compute(op!(Setp.Eq.U32, pick, index));
        code.push_if(when(picked), op!(Mov.B32, before, result));
        code.push_if(when(picked), op!(Lop3.B32, result, result, keep, flip, AND_XOR));
    }
    report(code, Some(when(hit)), ControlField::Site, site);
    report(code, Some(when(hit)), ControlField::Before, before);
    code.push(op!(Wgmma.Fence.Sync.Aligned));
}

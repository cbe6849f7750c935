//! Compiles a module to a [`Program`]: decodes each function, orders its code, allocates its
//! registers, and links the functions.

mod allocate;
mod expand;
mod flow;
mod pool;
mod symbols;
mod waiting;
mod warpgroup;

pub use pool::Pool;
pub use symbols::{Symbol, Symbols};

use crate::exec::Extensions;
use crate::isa;
use crate::machine::{MAX_LOCAL, SHARED_START};
use crate::program::{Action, Class, Function, Op, Program, Row, Slot};
use allocate::Allocation;
use warpguard_device::{Error, Result, TensorCores};
use warpguard_ptx::Module;

pub fn compile(
    module: &Module,
    kernel: &str,
    extensions: Extensions,
    cores: TensorCores,
) -> Result<Program> {
    let refuse = |why: String| {
        Error::Unsupported(format!("the CPU device can't run kernel `{kernel}`: {why}"))
    };
    let symbols = Symbols::of(module, kernel, cores).map_err(refuse)?;
    let mut pool = Pool::default();
    let (mut ordered, mut uses_reserved) = (false, false);
    let mut bodies = Vec::new();
    for index in 0..symbols.functions.len() {
        let mut body = isa::decode(&symbols, index, &mut pool, extensions).map_err(refuse)?;
        ordered |= body.ordered;
        uses_reserved |= body.uses_reserved;
        allocate::forward_constants(&mut body.code, &body.copies);
        let code = flow::order(body.code);
        bodies.push((allocate::allocate(&code), code));
    }
    let local_bytes = stack_size(&symbols);
    if local_bytes > MAX_LOCAL.into() {
        let why =
            format!("it needs {local_bytes} bytes of local memory, and {MAX_LOCAL} is the most");
        return Err(refuse(why));
    }
    let (code, functions, rows) = link(&symbols, bodies);
    let entry = &symbols.kernel().source;
    let dimensions = |directive| {
        let values = entry.directive_values(directive)?;
        Some([0, 1, 2].map(|axis| values.get(axis).copied().unwrap_or(1)))
    };
    let lowered = ordered.then(|| warpguard_ir::lower(module, kernel)).transpose();
    let lowered = lowered.map_err(|refusal| refuse(refusal.to_string()))?;
    let (pool, uniforms) = pool.finish();
    Ok(Program {
        name: kernel.into(),
        code,
        functions,
        rows,
        pool,
        uniforms,
        param_bytes: symbols.param_bytes,
        first_shared: if uses_reserved { 0 } else { SHARED_START },
        static_shared: symbols.static_shared,
        dynamic_start: symbols.dynamic_start,
        local_bytes: local_bytes as u32,
        max_threads: dimensions("maxntid")
            .map(|size| size.iter().fold(1, |n: u64, &side| n.saturating_mul(side.into()))),
        required_block: dimensions("reqntid"),
        ordered,
        waiting_lines: lowered.as_ref().map(waiting::waiting_lines).unwrap_or_default(),
    })
}

/// The most local memory that any function needs up to a recursive call and that call's frame.
fn stack_size(symbols: &Symbols) -> u64 {
    let mut needs = Vec::new();
    for function in &symbols.functions {
        let below = function.calls.iter().map(|call| match call.recursive {
            true => symbols.functions[call.callee as usize].frame.into(),
            false => needs[call.callee as usize],
        });
        needs.push(u64::from(function.frame) + below.max().unwrap_or(0));
    }
    needs.into_iter().max().unwrap_or(0)
}

/// For each function and class, the number of its first register. A function's registers lie above
/// those of its callers, unless they save theirs.
fn first_registers(symbols: &Symbols, counts: &[[u32; 3]]) -> Vec<[u32; 3]> {
    let mut firsts = vec![[0; 3]; counts.len()];
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for call in symbols.functions.iter().rev().flat_map(|function| &function.calls) {
            let (caller, callee) = (call.caller as usize, call.callee as usize);
            for class in 0..Class::ALL.len() {
                let kept = if call.recursive { 0 } else { counts[caller][class] };
                let first = firsts[caller][class] + kept;
                changed |= first > firsts[callee][class];
                firsts[callee][class] = firsts[callee][class].max(first);
            }
        }
    }
    firsts
}

/// Links the functions. Returns their code, their table, and the size of the register file in rows.
fn link(symbols: &Symbols, bodies: Vec<(Allocation, Vec<Op>)>) -> (Vec<Op>, Vec<Function>, usize) {
    let counts: Vec<_> = bodies.iter().map(|(allocation, _)| allocation.counts).collect();
    let firsts = first_registers(symbols, &counts);
    let mut end = Slot::RESERVED;
    let starts = Class::ALL.map(|class| {
        let ends = firsts.iter().zip(&counts).map(|(f, n)| f[class as usize] + n[class as usize]);
        let start = end;
        end += (ends.max().unwrap_or(0) * class.bytes()).next_multiple_of(size_of::<Row>() as u32);
        start
    });

    let (mut code, mut functions) = (Vec::new(), Vec::new());
    for (index, (allocation, body)) in bodies.into_iter().enumerate() {
        let physical = |class: Class, number: u32| {
            let number = firsts[index][class as usize] + number;
            Slot::register(starts[class as usize] + number * class.bytes(), class)
        };
        let place = |slot: Slot| match slot.number() {
            Some(number) => physical(slot.class(), allocation.places[number]),
            None => slot,
        };
        let entry = code.len() as u32;
        for mut op in body {
            op.predicate = place(op.predicate);
            op.inputs = op.inputs.map(place);
            op.outputs = op.outputs.map(place);
            op.targets_mut().iter_mut().for_each(|target| *target += entry);
            code.push(op);
        }
        let all = |class| (0..allocation.counts[class as usize]).map(move |n| physical(class, n));
        functions.push(Function {
            entry,
            frame: symbols.functions[index].frame,
            registers: Class::ALL.into_iter().flat_map(all).collect(),
            cleared: allocation.cleared.iter().copied().map(place).collect(),
        });
    }
    count_skips(&mut code);
    (code, functions, end as usize / size_of::<Row>())
}

/// Sets [`Op::skip`], so that a predicate that is false in all lanes skips all consecutive
/// operations under it at once.
fn count_skips(code: &mut [Op]) {
    for at in (1..code.len()).rev() {
        let [op, next] = &mut code[at - 1..=at] else { unreachable!() };
        let plain = |op: &Op| matches!(op.action, Action::Vector(_) | Action::Scalar(_));
        if op.is_predicated() && (op.predicate, op.flip) == (next.predicate, next.flip) && plain(op)
        {
            op.skip = next.skip + 1;
        }
    }
}

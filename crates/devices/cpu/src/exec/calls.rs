//! Each lane's local memory and call stack.
//!
//! A function's registers have a fixed place, so lanes at different depths can run together. Only
//! a recursive call saves registers. Return addresses are kept where no store can reach them.

use super::context::{Context, ExecResult, Region};
use crate::machine::{LANES, MAX_LOCAL, lanes};
use crate::program::{Action, Call, Function, Op, Slot};
use warpguard_device::FaultKind;

#[derive(Default)]
pub struct Stacks {
    /// The local memory of one lane after another.
    local: Vec<u64>,
    /// How many words of `local` each lane has.
    stride: usize,
    /// Each lane's call stack: any saved registers, followed by the program counter of the call.
    saved: [Vec<u64>; LANES],
}

impl Stacks {
    /// Empties the stacks, and gives each lane `bytes` of zeros.
    pub fn reset(&mut self, bytes: u32, calls: bool) {
        self.stride = bytes.div_ceil(8) as usize;
        self.local.clear();
        self.local.resize(self.stride * LANES, 0);
        if calls {
            self.saved.iter_mut().for_each(Vec::clear);
        }
    }

    pub fn region(&mut self) -> Region {
        let bytes = 8 * self.stride as u64;
        Region { stride: bytes, ..Region::over(self.local.as_mut_ptr(), 0, bytes) }
    }

    fn grow(&mut self, bytes: u32) {
        let stride = bytes.next_power_of_two() as usize / 8;
        let mut local = vec![0; stride * LANES];
        for (lane, words) in local.chunks_mut(stride).enumerate() {
            words[..self.stride].copy_from_slice(&self.local[lane * self.stride..][..self.stride]);
        }
        (self.local, self.stride) = (local, stride);
    }

    /// Moves the lanes of `on` into the callee's frame, and returns the callee's entry point.
    pub fn call(&mut self, context: &mut Context, call: Call, pc: u32, on: u32) -> ExecResult<u32> {
        let program = context.launch.program;
        let [caller, callee] = [call.caller, call.callee].map(|f| &program.functions[f as usize]);
        for lane in lanes(on) {
            let frame = context.registers.get(Slot::FRAME, lane) as u32 + caller.frame;
            // This leaves room for any calls up to the next recursive one, and its arguments.
            let needed = frame + program.local_bytes;
            if call.recursive && needed as usize > 8 * self.stride {
                if needed > MAX_LOCAL {
                    let what = format!("the call stack outgrows its {MAX_LOCAL} bytes");
                    let op = &program.code[pc as usize];
                    return Err(context.fault(FaultKind::StackOverflow, op, lane, what));
                }
                self.grow(needed);
                context.local = self.region();
            }
            let saved = &mut self.saved[lane];
            if call.recursive {
                saved.extend(caller.registers.iter().map(|&s| context.registers.get(s, lane)));
            }
            saved.push(pc.into());
            context.registers.set(Slot::FRAME, lane, frame.into());
        }
        clear(context, callee, on);
        Ok(callee.entry)
    }

    /// Moves a lane back into its caller's frame, and returns the program counter after the call.
    pub fn leave(&mut self, context: &mut Context, lane: usize) -> u32 {
        let program = context.launch.program;
        let saved = &mut self.saved[lane];
        let pc = saved.pop().expect("only a function that was called returns") as u32;
        let Action::Call(call) = program.code[pc as usize].action else {
            unreachable!("the stack holds the places of calls")
        };
        let caller = &program.functions[call.caller as usize];
        if call.recursive {
            let values = saved.drain(saved.len() - caller.registers.len()..);
            for (&slot, value) in caller.registers.iter().zip(values) {
                context.registers.set(slot, lane, value);
            }
        }
        let frame = context.registers.get(Slot::FRAME, lane) - u64::from(caller.frame);
        context.registers.set(Slot::FRAME, lane, frame);
        pc + 1
    }
}

/// Zeroes the registers that a function may read before it writes them.
pub fn clear(context: &mut Context, function: &Function, on: u32) {
    for &slot in &function.cleared {
        context.registers.fill(slot, 0, on);
    }
}

/// Copies `len` bytes in each lane's local memory, at offsets from its frame.
pub fn copy_local(
    context: &mut Context,
    op: &Op,
    [to, from, len]: [u32; 3],
    on: u32,
) -> ExecResult {
    let Region { host, stride, .. } = context.local;
    for lane in lanes(on) {
        let frame = context.registers.get(Slot::FRAME, lane);
        if frame + u64::from(to.max(from) + len) > stride {
            let what = "the arguments of a call don't fit on the stack".into();
            return Err(context.fault(FaultKind::StackOverflow, op, lane, what));
        }
        // SAFETY: both ranges lie in this lane's part of the local memory.
        unsafe {
            let frame = host.add((lane as u64 * stride + frame) as usize);
            frame.add(from as usize).copy_to(frame.add(to as usize), len as usize);
        }
    }
    Ok(())
}

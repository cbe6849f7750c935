//! Runs a kernel's calls of `vprintf` and `__assertfail`.

use super::context::{Context, ExecResult, Fault};
use crate::machine::{first_lane, lanes};
use crate::program::Op;
use std::io::Write;
use warpguard_device::FaultKind;
use warpguard_device::printf::{self, MAX_FIELD, format};

pub fn write_stderr(text: &[u8]) {
    // There is nowhere to report that the standard error is closed.
    let _ = std::io::stderr().write_all(text);
}

/// One thread's view of memory.
struct Reader<'a> {
    context: &'a Context<'a>,
    op: &'a Op,
    lane: usize,
}

impl Reader<'_> {
    fn input(&self, index: usize) -> u64 {
        self.context.registers.get(self.op.inputs[index], self.lane)
    }

    fn number(&self, address: u64, size: u64) -> ExecResult<u64> {
        self.context.read_generic(self.op, self.lane, address, size)
    }

    /// At most `limit` bytes of a C string, without its end.
    fn string(&self, address: u64, limit: usize) -> ExecResult<Vec<u8>> {
        if address == 0 {
            return Ok(b"(null)".to_vec());
        }
        let mut text = Vec::new();
        while text.len() < limit {
            match self.number(address + text.len() as u64, 1)? {
                0 => break,
                byte => text.push(byte as u8),
            }
        }
        Ok(text)
    }
}

/// The arguments of `vprintf`. They lie one after another in memory, each aligned to its size.
struct Arguments<'a> {
    reader: Reader<'a>,
    next: u64,
    taken: u64,
}

impl printf::Arguments for Arguments<'_> {
    type Error = Box<Fault>;

    fn string(&mut self, limit: usize) -> ExecResult<Vec<u8>> {
        let address = self.take(8)?;
        self.reader.string(address, limit)
    }

    fn take(&mut self, size: u64) -> ExecResult<u64> {
        let address = self.next.wrapping_add(size - 1) & !(size - 1);
        self.next = address.wrapping_add(size);
        self.taken += 1;
        self.reader.number(address, size)
    }
}

/// Runs `vprintf`. As on a GPU, each lane's result is the number of arguments, or -1 for a null
/// format.
pub fn print(context: &mut Context, op: &Op, on: u32) -> ExecResult {
    for lane in lanes(on) {
        let reader = Reader { context, op, lane };
        let mut result = u64::MAX;
        if reader.input(0) != 0 {
            let template = reader.string(reader.input(0), usize::MAX)?;
            let mut arguments = Arguments { next: reader.input(1), taken: 0, reader };
            let text = format(&template, &mut arguments)?;
            result = arguments.taken;
            context.block.output.extend(text);
        }
        context.registers.set(op.outputs[0], lane, result);
    }
    Ok(())
}

/// The fault of a failed assertion, with CUDA's message for each lane.
pub fn assertion(context: &Context, op: &Op, on: u32) -> ExecResult<Box<Fault>> {
    let mut fault = context.fault(FaultKind::Assert, op, first_lane(on), String::new());
    for lane in lanes(on) {
        let reader = Reader { context, op, lane };
        let string = |index| {
            let bytes = reader.string(reader.input(index), MAX_FIELD);
            bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        };
        let (claim, file, line, function) = (string(0)?, string(1)?, reader.input(2), string(3)?);
        let ([x, y, z], thread) = (context.block.coordinates, context.thread(lane));
        let message = format!(
            "{file}:{line}: {function}: block: [{x},{y},{z}], thread: [{},{},{}] \
             Assertion `{claim}` failed.\n",
            thread.x, thread.y, thread.z
        );
        fault.report.extend(message.bytes());
        if fault.what.is_empty() {
            fault.what = format!("the assertion `{claim}` at {file}:{line} failed");
        }
    }
    Ok(fault)
}

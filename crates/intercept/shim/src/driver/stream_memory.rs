//! Stream memory operations, which wait for a word of memory or write one.

use crate::args::In;
use crate::constants::*;
use crate::entry::{Call, INVALID, Status, entries};
use crate::graphs::capture;
use crate::serve::serve;
use crate::{gpu, process};
use std::time::{Duration, Instant};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::{Extent, Region, Side};

/// The bits of a wait's flags that choose its condition.
const CONDITION_MASK: u32 = 3;
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);

/// `CUstreamBatchMemOpParams`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct MemoryOperation {
    kind: u32,
    address: u64,
    value: u64,
    flags: u32,
    rest: [u64; 2],
}

/// Writes `word` to `address` if `writes`, and otherwise reads from there. The word has `len`
/// bytes, and is returned.
fn access(address: u64, len: u64, mut word: u64, writes: bool) -> Status<u64> {
    if gpu::is_foreign_device_memory(address) {
        process::unsupported(
            "the program has a stream wait on or write a word in memory that warpguard doesn't \
             model; use memory from cudaMalloc"
                .into(),
        );
    }
    let ends =
        [Region::linear(Side::Device, address), Region::linear(Side::Any, &raw mut word as u64)];
    let [to, from] = if writes { ends } else { [ends[1], ends[0]] };
    // SAFETY: the host's end is the word.
    serve(|runtime| unsafe { runtime.copy(to, from, Extent::linear(len)) })?;
    Ok(word)
}

/// Polls a word until it meets the condition in `flags`. The calling thread waits in the stream's
/// place, so only another thread can change the word.
fn wait_for(address: u64, len: u64, value: u64, flags: u32) -> Status {
    let (start, unused) = (Instant::now(), 64 - 8 * len);
    loop {
        let (now, value) = (access(address, len, 0, false)? << unused, value << unused);
        let met = match flags & CONDITION_MASK {
            CU_STREAM_WAIT_VALUE_GEQ => now.wrapping_sub(value) as i64 >= 0,
            CU_STREAM_WAIT_VALUE_EQ => now == value,
            CU_STREAM_WAIT_VALUE_AND => now & value != 0,
            // `CU_STREAM_WAIT_VALUE_NOR`
            _ => !(now | value) >> unused != 0,
        };
        if met {
            return Ok(());
        } else if start.elapsed() > WAIT_TIMEOUT {
            process::unsupported(
                "a stream waits for a value that only the program's later calls write, and \
                 warpguard does each call before the next; order the work with events"
                    .into(),
            );
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn operate(
    call: &Call,
    stream: Handle,
    operations: impl Iterator<Item = Status<MemoryOperation>>,
) -> Status {
    if capture::takes(call, call.stream(stream), || Err(capture::UNSUPPORTED))? {
        return Ok(());
    }
    for operation in operations {
        let MemoryOperation { kind, address, value, flags, .. } = operation?;
        match kind {
            CU_STREAM_MEM_OP_WAIT_VALUE_32 => wait_for(address, 4, value, flags)?,
            CU_STREAM_MEM_OP_WAIT_VALUE_64 => wait_for(address, 8, value, flags)?,
            CU_STREAM_MEM_OP_WRITE_VALUE_32 => _ = access(address, 4, value, true)?,
            CU_STREAM_MEM_OP_WRITE_VALUE_64 => _ = access(address, 8, value, true)?,
            CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES | CU_STREAM_MEM_OP_BARRIER => {}
            _ => return Err(INVALID),
        }
    }
    Ok(())
}

fn operate_once(
    call: &Call,
    stream: Handle,
    kind: u32,
    address: u64,
    value: u64,
    flags: u32,
) -> Status {
    operate(
        call,
        stream,
        [Ok(MemoryOperation { kind, address, value, flags, rest: [0; 2] })].into_iter(),
    )
}

entries! {
    ENTRIES: Served;

    fn cuStreamWaitValue32 | cuStreamWaitValue32_v2(
        call, on: Handle, at: u64, value: u32, how: u32
    ) {
        operate_once(call, on, CU_STREAM_MEM_OP_WAIT_VALUE_32, at, value.into(), how)
    }
    fn cuStreamWaitValue64 | cuStreamWaitValue64_v2(
        call, on: Handle, at: u64, value: u64, how: u32
    ) {
        operate_once(call, on, CU_STREAM_MEM_OP_WAIT_VALUE_64, at, value, how)
    }
    fn cuStreamWriteValue32 | cuStreamWriteValue32_v2(
        call, stream: Handle, address: u64, value: u32, flags: u32
    ) {
        operate_once(call, stream, CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value.into(), flags)
    }
    fn cuStreamWriteValue64 | cuStreamWriteValue64_v2(
        call, stream: Handle, address: u64, value: u64, flags: u32
    ) {
        operate_once(call, stream, CU_STREAM_MEM_OP_WRITE_VALUE_64, address, value, flags)
    }
    fn cuStreamBatchMemOp | cuStreamBatchMemOp_v2(
        call, stream: Handle, count: u32, list: In<MemoryOperation>, _flags: u32
    ) {
        operate(call, stream, (0..count as usize).map(|index| list.at(index)))
    }
}

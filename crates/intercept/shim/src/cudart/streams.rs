//! Streams and events of the CUDA runtime API, on the CPU device. Each call goes to the shim's
//! matching driver function.

use crate::args::Out;
use crate::constants::*;
use crate::cpu_driver::streams as cpu;
use crate::driver::order;
use crate::entry::entries;
use warpguard_cuda::driver::Handle;

entries! {
    ENTRIES: Cudart;

    fn cudaStreamCreate(call, out: Out<Handle>) {
        cpu::cuStreamCreate(call, out, 0)
    }
    fn cudaStreamCreateWithFlags | cudaStreamCreateWithPriority(
        call, out: Out<Handle>, flags: u32
    ) {
        cpu::cuStreamCreate(call, out, flags)
    }
    fn cudaStreamDestroy(call, stream: Handle) {
        cpu::cuStreamDestroy(call, stream)
    }
    fn cudaStreamGetFlags(call, stream: Handle, out: Out<u32>) {
        cpu::cuStreamGetFlags(call, stream, out)
    }
    fn cudaStreamGetPriority | cudaStreamGetDevice(call, stream: Handle, out: Out<i32>) {
        cpu::cuStreamGetPriority(call, stream, out)
    }
    fn cudaStreamGetId(call, stream: Handle, out: Out<Handle>) {
        cpu::cuStreamGetId(call, stream, out)
    }
    fn cudaStreamSetAttribute(call, stream: Handle) {
        cpu::cuStreamSetAttribute(call, stream)
    }
    fn cudaStreamWaitEvent(call, stream: Handle, event: Handle, flags: u32) {
        cpu::cuStreamWaitEvent(call, stream, event, flags)
    }
    fn cudaThreadExchangeStreamCaptureMode(call) {
        cpu::cuThreadExchangeStreamCaptureMode(call)
    }
    fn cudaStreamSynchronize(call, stream: Handle) {
        order::cuStreamSynchronize(call, stream)
    }
    fn cudaEventSynchronize(call, event: Handle) {
        order::cuEventSynchronize(call, event)
    }
    fn cudaStreamQuery(call, stream: Handle) {
        order::cuStreamQuery(call, stream)
    }
    fn cudaEventQuery(call, event: Handle) {
        order::cuEventQuery(call, event)
    }

    fn cudaLaunchHostFunc(call, on: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        order::cuLaunchHostFunc(call, on, function, data)
    }
    fn cudaStreamAddCallback(
        call, stream: Handle, function: Option<extern "C" fn(Handle, i32, usize)>, data: usize
    ) {
        order::cuStreamAddCallback(call, stream, function, data, 0)
    }

    fn cudaEventCreate(call, out: Out<Handle>) {
        cpu::cuEventCreate(call, out, CU_EVENT_DEFAULT)
    }
    fn cudaEventCreateWithFlags(call, out: Out<Handle>, flags: u32) {
        cpu::cuEventCreate(call, out, flags)
    }
    fn cudaEventDestroy(call, event: Handle) {
        cpu::cuEventDestroy(call, event)
    }
    fn cudaEventRecordWithFlags(call, event: Handle, stream: Handle, flags: u32) {
        cpu::cuEventRecordWithFlags(call, event, stream, flags)
    }
    fn cudaEventRecord(call, event: Handle, stream: Handle) {
        cpu::cuEventRecord(call, event, stream)
    }
    fn cudaEventElapsedTime | cudaEventElapsedTime_v2(
        call, out: Out<f32>, from: Handle, to: Handle
    ) {
        cpu::cuEventElapsedTime(call, out, from, to)
    }
}

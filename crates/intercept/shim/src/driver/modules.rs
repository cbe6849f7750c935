//! Loading modules and libraries, and looking up what they hold.

use super::link;
use crate::args::{In, Out, Text};
use crate::constants::*;
use crate::entry::{Call, Code, INVALID, Status, entries};
use crate::process::{process, real_driver};
use crate::serve::{self, serve};
use crate::{foreign_memory, gpu, handles};
use std::ffi::{CString, OsString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use warpguard_cuda::driver::Handle;
use warpguard_runtime::image::{Image, elf};
use warpguard_runtime::{FindVariable, Kernel};

/// Writes a module's handle to `out`, and notes the image behind it. On a GPU the real driver makes
/// the handle.
fn adopt(call: &Call, out: Out<Handle>, image: impl FnOnce() -> Status<Arc<Image>>) -> Status {
    (if call.is_on_cpu() { out.set(handles::fresh()) } else { call.forward() })?;
    handles::add_image(out.get()?, image()?);
    Ok(())
}

pub fn load(call: &Call, out: Out<Handle>, data: In<u8>) -> Status {
    load_with(call, out, data, String::new())
}

fn load_with(call: &Call, out: Out<Handle>, data: In<u8>, jit_options: String) -> Status {
    if data.is_null() {
        return Err(INVALID);
    }
    adopt(call, out, || {
        let (start, target) = (data.pointer(), handles::target()?);
        // SAFETY: the program vouches for the image.
        let linked =
            unsafe { elf::cubin_at(start) }.and_then(|cubin| link::image_of(cubin, target));
        if let Some(image) = linked {
            return Ok(Arc::new(image.hidden_by(handles::is_black_box)));
        }
        // SAFETY: as above.
        let image = unsafe { Image::at(start, target) };
        Ok(Arc::new(image.with_jit_options(jit_options).hidden_by(handles::is_black_box)))
    })
}

fn load_file(call: &Call, out: Out<Handle>, path: Text, jit_options: String) -> Status {
    adopt(call, out, || {
        let bytes = std::fs::read(OsString::from_vec(path.bytes()?));
        let image =
            Image::new(&bytes.or(Err(Code(CUDA_ERROR_FILE_NOT_FOUND)))?, handles::target()?);
        Ok(Arc::new(image.with_jit_options(jit_options).hidden_by(handles::is_black_box)))
    })
}

/// The program's `CUjit_option`s that can change a result, as the flags of `ptxas`.
pub(super) fn jit_options(
    call: &Call,
    count: u32,
    options: In<i32>,
    values: Out<usize>,
) -> Status<String> {
    clear_logs(call, count, options, values)?;
    let spell = |at| {
        Ok(match (options.at(at)?, values.element(at).get()? as u32) {
            (CU_JIT_OPTIMIZATION_LEVEL, level) => format!("-O{level} "),
            (CU_JIT_GENERATE_DEBUG_INFO, 1..) => "-g ".into(),
            (CU_JIT_CACHE_MODE, CU_JIT_CACHE_OPTION_CG) => "-dlcm=cg ".into(),
            _ => String::new(),
        })
    };
    (0..count as usize).map(spell).collect()
}

/// Empties the logs that the `CUjit_option`s ask for on the CPU device, which compiles nothing at a
/// load.
fn clear_logs(call: &Call, count: u32, options: In<i32>, values: Out<usize>) -> Status {
    let count = if call.is_on_cpu() { count as usize } else { 0 };
    let value = |option| (0..count).find(|&at| options.at(at) == Ok(option));
    let logs = [
        [CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES],
        [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES],
    ];
    for [buffer, size] in logs.map(|log| log.map(value)) {
        let Some((buffer, size)) = buffer.zip(size) else { continue };
        if values.element(size).get()? as u32 > 0 {
            values.element(buffer).cast::<Out<u8>>().get()?.set_optional(0)?;
        }
        values.element(size).set(0)?;
    }
    Ok(())
}

/// Finds a kernel by its name in `owner`, which is a module or a library.
fn look_up(call: &Call, out: Out<Handle>, owner: Handle, name: Text, in_library: bool) -> Status {
    if !call.is_on_cpu() {
        call.forward()?;
        match handles::image(owner) {
            Ok(image) => drop(handles::add_function(out.get()?, image, name.get()?, in_library)),
            Err(_) => handles::forget_function(out.get()?),
        }
        return Ok(());
    }
    let (image, name) = (handles::image(owner)?, name.get()?);
    // A kernel with no PTX is found, so that its launch can say what is wrong.
    let kernel = Kernel::new(image.clone(), name.clone());
    if image.ptx_even_if_hidden().is_ok() && kernel.definition_even_if_hidden().is_err() {
        return Err(Code(CUDA_ERROR_NOT_FOUND));
    }
    let handle = handles::find(&image, &name).unwrap_or_else(handles::fresh);
    handles::add_function(handle, image, name, in_library);
    out.set(handle)
}

/// The address and size of a variable, or `None` if that is left to the driver. `find` asks the driver
/// about any variable of the same module, and is `None` on the CPU device.
pub fn variable(
    owner: Handle,
    name: &str,
    find: Option<FindVariable>,
) -> Status<Option<(u64, u64)>> {
    let Some(image) = handles::image(owner).ok().filter(|_| process().serves) else {
        return Ok(None);
    };
    match (image.ptx(), image.ptx_even_if_hidden()) {
        (Ok(_), _) => serve(|runtime| runtime.variable(&image, name)),
        (_, Err(reason)) if find.is_none() => crate::process::unsupported(format!(
            "the variable `{name}` isn't on this device: {reason}"
        )),
        _ => serve(|runtime| {
            let found = runtime.native_variable(&image, name, find)?;
            if found.is_some_and(|(address, _)| !runtime.is_variable(address)) {
                foreign_memory::note_unlisted();
            }
            Ok(found)
        }),
    }
}

/// The driver's functions that look a variable up.
type GetGlobal = extern "C" fn(&mut u64, &mut u64, Handle, *const c_char) -> i32;

fn write_variable(call: &Call, out: Out<u64>, size: Out<u64>, owner: Handle, name: Text) -> Status {
    let find = |name: &str| {
        let (mut address, mut len, name) = (0, 0, CString::new(name).ok()?);
        // SAFETY: it is the driver's function of this call, and is called only on a GPU.
        let real = unsafe { std::mem::transmute::<usize, GetGlobal>(call.real) };
        (real(&mut address, &mut len, owner, name.as_ptr()) == CUDA_SUCCESS)
            .then_some((address, len))
    };
    match variable(owner, &name.get()?, (!call.is_on_cpu()).then_some(&find))? {
        Some((address, len)) => out.set_optional(address).and(size.set_optional(len)),
        None if call.is_on_cpu() => Err(Code(CUDA_ERROR_NOT_FOUND)),
        None => call.forward(),
    }
}

/// Forwards a call that lists handles, and forgets what they stood for, since the driver may have
/// reused them.
fn enumerated(call: &Call, handles: In<Handle>, count: u32) -> Status {
    call.forward()?;
    (0..count as usize).try_for_each(|index| handles.at(index).map(handles::forget_function))
}

entries! {
    ENTRIES: Always;

    fn cuModuleLoadData | cuModuleLoadFatBinary(call, out: Out<Handle>, data: In<u8>) {
        load(call, out, data)
    }
    fn cuModuleLoadDataEx(
        call, out: Out<Handle>, data: In<u8>, count: u32, jit: In<i32>, values: Out<usize>
    ) {
        load_with(call, out, data, jit_options(call, count, jit, values)?)
    }
    fn cuLibraryLoadData(
        call, out: Out<Handle>, data: In<u8>, jit: In<i32>, values: Out<usize>, count: u32,
        _options: usize, _option_values: usize, _option_count: u32
    ) {
        load_with(call, out, data, jit_options(call, count, jit, values)?)
    }
    fn cuModuleLoad(call, out: Out<Handle>, path: Text) {
        load_file(call, out, path, String::new())
    }
    fn cuLibraryLoadFromFile(
        call, out: Out<Handle>, path: Text, jit: In<i32>, values: Out<usize>, count: u32,
        _options: usize, _option_values: usize, _option_count: u32
    ) {
        load_file(call, out, path, jit_options(call, count, jit, values)?)
    }

    fn cuModuleUnload | cuLibraryUnload(call, handle: Handle) {
        if let Some(image) = handles::image(handle).ok().filter(|_| serve::is_working()) {
            // After a kernel's fault, nothing is left to do.
            let _ = serve::run_without_context(|runtime| runtime.unload(&image));
        }
        let forgotten = handles::unload(handle);
        if call.is_on_cpu() { forgotten } else { call.forward() }
    }

    fn cuLibraryGetModule(call, out: Out<Handle>, library: Handle) {
        match handles::image(library) {
            Ok(image) => adopt(call, out, || Ok(image)),
            Err(_) => call.forward(),
        }
    }

    fn cuModuleGetFunction(call, out: Out<Handle>, module: Handle, name: Text) {
        look_up(call, out, module, name, false)
    }
    fn cuLibraryGetKernel(call, out: Out<Handle>, library: Handle, name: Text) {
        look_up(call, out, library, name, true)
    }

    fn cuKernelGetFunction(call, out: Out<Handle>, kernel: Handle) {
        (if call.is_on_cpu() { out.set(kernel) } else { call.forward() })?;
        let Kernel { image, name, .. } = &handles::function(kernel)?.kernel;
        handles::add_function(out.get()?, image.clone(), name.clone(), false);
        Ok(())
    }

    fn cuModuleGetGlobal_v2 | cuLibraryGetGlobal(
        call, out: Out<u64>, size: Out<u64>, owner: Handle, name: Text
    ) {
        // Each context has its own copy, and only the first one's is moved.
        if gpu::is_in_other_context() {
            return call.forward();
        }
        write_variable(call, out, size, owner, name)
    }

    /// This is the only lookup that works without a context, so the shim may have to supply one.
    fn cuLibraryGetManaged(call, out: Out<u64>, size: Out<u64>, library: Handle, name: Text) {
        let contextless = real_driver().filter(|real| process().serves && real.current_context() == 0);
        let Some(driver) = contextless else {
            return write_variable(call, out, size, library, name);
        };
        let mut primary = 0;
        // SAFETY: the first GPU's primary context is retained for good, and the push is undone.
        unsafe {
            driver.cuDevicePrimaryCtxRetain(&mut primary, 0)?;
            driver.cuCtxPushCurrent_v2(primary)?;
            let result = write_variable(call, out, size, library, name);
            driver.cuCtxPopCurrent_v2(&mut primary)?;
            result
        }
    }
}

entries! {
    ON_GPU: Gpu;

    fn cuModuleEnumerateFunctions | cuLibraryEnumerateKernels(
        call, handles: In<Handle>, count: u32, _owner: Handle
    ) {
        enumerated(call, handles, count)
    }
}

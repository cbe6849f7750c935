//! The driver's linker, `cuLink*`.
//!
//! On a GPU the real driver links, and the shim notes the inputs. A module that is later loaded
//! from the same bytes has the PTX of those inputs. On the CPU device, the result of a link is that
//! PTX itself.

use super::modules::jit_options;
use crate::args::{In, Out, Text};
use crate::constants::*;
use crate::entry::{BAD_HANDLE, Call, Code, INVALID, Status, entries};
use crate::handles;
use crate::process::{self, lock};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Mutex};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::image::{Image, Target};

const NO_PTX: &str = "it is a host object or LTO code; add PTX or a fat binary to the link instead";

#[derive(Clone)]
struct Input {
    /// `None` for a kind of input that has no PTX which warpguard can find.
    bytes: Option<Arc<[u8]>>,
    /// The link's options and the input's own, as flags of `ptxas`.
    options: String,
}

#[derive(Default)]
struct Link {
    options: String,
    inputs: Vec<Input>,
    /// On the CPU device: the linked text, which the program reads until it destroys the link.
    output: Vec<u8>,
}

static LINKS: Mutex<BTreeMap<Handle, Link>> = Mutex::new(BTreeMap::new());
/// The inputs of each cubin that the real driver has linked.
static LINKED: Mutex<BTreeMap<Vec<u8>, Vec<Input>>> = Mutex::new(BTreeMap::new());

/// The image of a cubin that this process has linked, or `None` for any other bytes.
pub fn image_of(cubin: &[u8], target: Target) -> Option<Image> {
    // The driver's own size may include padding after the last table.
    let linked = lock(&LINKED);
    let (found, inputs) = linked.iter().find(|(found, _)| found.starts_with(cubin))?;
    found[cubin.len()..].iter().all(|byte| *byte == 0).then(|| image(cubin, inputs, target))
}

fn image(cubin: &[u8], inputs: &[Input], target: Target) -> Image {
    let image = |Input { bytes, options }: &Input| match bytes {
        Some(bytes) => Image::new(bytes, target).with_jit_options(options.clone()),
        None => Image::missing(NO_PTX, target),
    };
    Image::linked_by_driver(cubin, inputs.iter().map(image).collect(), target)
}

/// Notes an input, which the real driver has accepted if there is one.
fn add(link: Handle, kind: i32, bytes: Vec<u8>, options: &str) -> Status {
    let bytes = match kind {
        CU_JIT_INPUT_PTX | CU_JIT_INPUT_CUBIN | CU_JIT_INPUT_FATBINARY => Some(bytes.into()),
        // A library adds only what is otherwise undefined, and warpguard refuses such a link.
        CU_JIT_INPUT_LIBRARY => return Ok(()),
        _ => None,
    };
    if let Some(link) = lock(&LINKS).get_mut(&link) {
        link.inputs.push(Input { bytes, options: format!("{} {options}", link.options) });
    }
    Ok(())
}

/// Gives the linked PTX in place of a cubin.
fn complete_on_cpu(link: Handle, out: Out<*const u8>, size: Out<usize>) -> Status {
    let mut links = lock(&LINKS);
    let link = links.get_mut(&link).ok_or(BAD_HANDLE)?;
    link.output = match image(&[], &link.inputs, handles::target()?).ptx() {
        Ok(ptx) => [ptx.text.as_bytes(), &[0]].concat(),
        Err(reason) => process::unsupported(format!("a module can't run on this device: {reason}")),
    };
    out.set(link.output.as_ptr()).and(size.set_optional(link.output.len()))
}

fn complete_on_gpu(call: &Call, link: Handle, out: Out<*const u8>, size: Out<usize>) -> Status {
    call.forward()?;
    if let (Some(link), Ok(start), Ok(len)) = (lock(&LINKS).get(&link), out.get(), size.get()) {
        // SAFETY: the driver has just made a cubin of this size there.
        let cubin = unsafe { std::slice::from_raw_parts(start, len) };
        lock(&LINKED).insert(cubin.to_vec(), link.inputs.clone());
    }
    Ok(())
}

entries! {
    ENTRIES: Always;

    fn cuLinkCreate_v2 | cuLinkCreate(
        call, count: u32, jit: In<i32>, values: Out<usize>, out: Out<Handle>
    ) {
        let options = jit_options(call, count, jit, values)?;
        (if call.is_on_cpu() { out.set(handles::fresh()) } else { call.forward() })?;
        lock(&LINKS).insert(out.get()?, Link { options, ..Link::default() });
        Ok(())
    }

    fn cuLinkAddData_v2 | cuLinkAddData(
        call, link: Handle, kind: i32, data: In<u8>, len: usize, _name: usize, count: u32,
        jit: In<i32>, values: Out<usize>
    ) {
        let options = jit_options(call, count, jit, values)?;
        call.forward_if_gpu()?;
        if data.is_null() {
            return Err(INVALID);
        }
        // SAFETY: the program vouches for its data.
        let mut bytes = unsafe { std::slice::from_raw_parts(data.pointer(), len) };
        if kind == CU_JIT_INPUT_PTX {
            bytes = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
        }
        add(link, kind, bytes.to_vec(), &options)
    }

    fn cuLinkAddFile_v2 | cuLinkAddFile(
        call, link: Handle, kind: i32, path: Text, count: u32, jit: In<i32>, values: Out<usize>
    ) {
        let options = jit_options(call, count, jit, values)?;
        call.forward_if_gpu()?;
        let bytes = std::fs::read(OsString::from_vec(path.bytes()?));
        add(link, kind, bytes.or(Err(Code(CUDA_ERROR_FILE_NOT_FOUND)))?, &options)
    }

    fn cuLinkComplete(call, link: Handle, out: Out<*const u8>, size: Out<usize>) {
        match call.is_on_cpu() {
            true => complete_on_cpu(link, out, size),
            false => complete_on_gpu(call, link, out, size),
        }
    }

    fn cuLinkDestroy(call, link: Handle) {
        let known = lock(&LINKS).remove(&link);
        if call.is_on_cpu() { known.map(drop).ok_or(BAD_HANDLE) } else { call.forward() }
    }
}

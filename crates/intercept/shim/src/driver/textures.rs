//! Texture and surface objects. On a GPU the real driver makes each, and the runtime is told of it.

use super::arrays;
use crate::args::{In, Out};
use crate::constants::*;
use crate::entry::{BAD_HANDLE, Call, INVALID, Status, entries};
use crate::gpu;
use crate::process::{self, lock};
use crate::serve::{query_runtime, serve};
use std::collections::BTreeMap;
use std::sync::Mutex;
use warpguard_cuda::driver::Handle;
use warpguard_runtime::textures::{AddressMode, Object, ObjectKind, Resource, Sampling};

const OTHER_ARRAY: &str = "a texture or surface has mipmaps, a cubemap, a packed format or another \
                           API's memory; use a plain array from cudaMallocArray or \
                           cudaMalloc3DArray";
const OTHER_SAMPLING: &str = "a texture has a view, sRGB, anisotropy or settings for mipmaps; \
                              create it without those";
const MODELLED_FLAGS: u32 = CU_TRSF_READ_AS_INTEGER
    | CU_TRSF_NORMALIZED_COORDINATES
    | CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION;

/// The start of `CUDA_RESOURCE_DESC`. `kind` says which of the other fields count.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ResourceDescription {
    pub kind: u32,
    /// A device address, or an array's handle.
    pub memory: u64,
    pub format: u32,
    pub channels: u32,
    /// The bytes of linear memory, or the width, the height and the pitch of pitched memory.
    pub size: [u64; 3],
}

/// The start of `CUDA_TEXTURE_DESC`.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct TextureDescription {
    pub address_modes: [u32; 3],
    pub filter: u32,
    pub flags: u32,
    pub anisotropy: u32,
    pub mipmap_filter: u32,
    /// The bias, the lowest level and the highest level.
    pub mipmap_levels: [f32; 3],
    pub border: [u32; 4],
}

type Descriptions = (ResourceDescription, TextureDescription);

/// On the CPU device, each object as the program has described it.
static DESCRIPTIONS: Mutex<BTreeMap<(u64, ObjectKind), Descriptions>> = Mutex::new(BTreeMap::new());

impl ResourceDescription {
    /// `None` if it isn't modelled.
    fn resource(&self) -> Option<Resource> {
        let (address, [width, height, pitch]) = (self.memory, self.size);
        let format = arrays::format(self.format, self.channels);
        match self.kind {
            CU_RESOURCE_TYPE_ARRAY => arrays::modelled(address as Handle).map(Resource::Array),
            CU_RESOURCE_TYPE_LINEAR => {
                Some(Resource::Linear { address, format: format?, bytes: width })
            }
            CU_RESOURCE_TYPE_PITCH2D => {
                Some(Resource::Pitched { address, format: format?, width, height, pitch })
            }
            _ => None,
        }
    }
}

impl TextureDescription {
    /// `None` if it isn't modelled.
    fn sampling(&self) -> Option<Sampling> {
        use AddressMode::{Border, Clamp, Mirror, Wrap};
        let [x, y, z] = self
            .address_modes
            .map(|mode| [Wrap, Clamp, Mirror, Border].get(mode as usize).copied());
        let is_plain = self.flags & !MODELLED_FLAGS == 0
            && self.filter <= CU_TR_FILTER_MODE_LINEAR
            && self.anisotropy <= 1
            && self.mipmap_levels == [0.0; 3];
        is_plain.then_some(Sampling {
            address_modes: [x?, y?, z?],
            filters: self.filter == CU_TR_FILTER_MODE_LINEAR,
            normalised_coordinates: self.flags & CU_TRSF_NORMALIZED_COORDINATES != 0,
            normalised_values: self.flags & CU_TRSF_READ_AS_INTEGER == 0,
            border: self.border,
        })
    }
}

/// Refuses, for the CPU device, a resource that a driver would refuse.
fn check(description: &ResourceDescription, kind: ObjectKind) -> Status {
    let is_valid = |address: u64| {
        let alignment = crate::cpu::attribute(CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT);
        address.is_multiple_of(alignment.into())
            && query_runtime(|runtime| runtime.pointer(address)).is_some()
    };
    let fits = match description.resource() {
        Some(Resource::Array(_)) => true,
        None if description.kind == CU_RESOURCE_TYPE_ARRAY => return Err(BAD_HANDLE),
        _ if kind == ObjectKind::Surface => false,
        Some(Resource::Linear { address, format, bytes }) => {
            is_valid(address) && bytes / format.bytes() <= crate::cpu::LINEAR_TEXTURE_WIDTH.into()
        }
        Some(Resource::Pitched { address, format, width, height, pitch }) => {
            let alignment = crate::cpu::attribute(CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT);
            is_valid(address)
                && (1..=131072).contains(&width)
                && (1..=65000).contains(&height)
                && pitch >= width * format.bytes()
                && pitch.is_multiple_of(alignment.into())
        }
        None => true,
    };
    if fits { Ok(()) } else { Err(INVALID) }
}

/// Makes an object. `has_view` is true if the program has given a view of the resource.
pub fn create(
    call: &Call,
    out: Out<u64>,
    kind: ObjectKind,
    (resource, texture): Descriptions,
    has_view: bool,
) -> Status {
    let object = match (kind, resource.resource(), texture.sampling().filter(|_| !has_view)) {
        (ObjectKind::Surface, Some(Resource::Array(array)), _) => Object::Surface(array),
        (ObjectKind::Surface, ..) | (_, None, _) => Object::Unmodelled(kind, OTHER_ARRAY),
        (_, _, None) => Object::Unmodelled(kind, OTHER_SAMPLING),
        (_, Some(resource), Some(sampling)) => Object::Texture(resource, sampling),
    };
    if !call.is_on_cpu() {
        call.forward()?;
        let handle = out.get()?;
        let note = || serve(|runtime| runtime.create_object(handle, object)).map(drop);
        return if gpu::is_in_other_context() { Ok(()) } else { note() };
    }
    check(&resource, kind).and(out.set(0))?;
    let (handle, unmodelled) = serve(|runtime| {
        let handle = runtime.free_object_handle();
        Ok((handle, runtime.create_object(handle, object)?))
    })?;
    if let Some(reason) = unmodelled {
        process::unsupported(format!("the program can't run on the CPU device: {reason}"));
    }
    lock(&DESCRIPTIONS).insert((handle, kind), (resource, texture));
    out.set(handle)
}

pub fn destroy(call: &Call, handle: u64, kind: ObjectKind) -> Status {
    if handle != 0 && !gpu::is_in_other_context() && !gpu::is_between_contexts() {
        serve(|runtime| runtime.destroy_object(handle, kind))?;
        lock(&DESCRIPTIONS).remove(&(handle, kind));
    }
    call.forward_if_gpu()
}

/// On the CPU device, how the program has described an object.
pub fn descriptions(handle: u64, kind: ObjectKind) -> Status<Descriptions> {
    lock(&DESCRIPTIONS).get(&(handle, kind)).copied().ok_or(INVALID)
}

entries! {
    ENTRIES: Served;

    fn cuTexObjectCreate(
        call, out: Out<u64>, resource: In<ResourceDescription>, texture: In<TextureDescription>,
        view: usize
    ) {
        create(call, out, ObjectKind::Texture, (resource.get()?, texture.get()?), view != 0)
    }
    fn cuSurfObjectCreate(call, out: Out<u64>, resource: In<ResourceDescription>) {
        create(call, out, ObjectKind::Surface, (resource.get()?, Default::default()), false)
    }
    fn cuTexObjectDestroy(call, handle: u64) {
        destroy(call, handle, ObjectKind::Texture)
    }
    fn cuSurfObjectDestroy(call, handle: u64) {
        destroy(call, handle, ObjectKind::Surface)
    }
}

entries! {
    ON_CPU: Cpu;

    fn cuTexObjectGetResourceDesc(_, out: Out<ResourceDescription>, handle: u64) {
        out.set(descriptions(handle, ObjectKind::Texture)?.0)
    }
    fn cuTexObjectGetTextureDesc(_, out: Out<TextureDescription>, handle: u64) {
        out.set(descriptions(handle, ObjectKind::Texture)?.1)
    }
    fn cuSurfObjectGetResourceDesc(_, out: Out<ResourceDescription>, handle: u64) {
        out.set(descriptions(handle, ObjectKind::Surface)?.0)
    }
    fn cuDeviceGetTexture1DLinearMaxWidth(_, out: Out<u64>) {
        out.set(crate::cpu::LINEAR_TEXTURE_WIDTH.into())
    }
}

//! The runtime API's texture and surface objects, whose descriptions it turns into the driver's.

use super::arrays::Channels;
use crate::args::{In, Out};
use crate::constants::*;
use crate::driver::arrays;
use crate::driver::textures::{self, ResourceDescription, TextureDescription};
use crate::entry::{Code, Status, entries};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::textures::{Format, Number, ObjectKind};

const INVALID_FILTER: Code = Code(cudaError::cudaErrorInvalidFilterSetting as i32);
const INVALID_READ_MODE: Code = Code(cudaError::cudaErrorInvalidNormSetting as i32);

/// The start of `cudaResourceDesc`. Its kinds have the values of the driver's.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Resource {
    kind: u32,
    memory: u64,
    channels: Channels,
    size: [u64; 3],
}

/// `cudaTextureDesc`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Texture {
    address_modes: [u32; 3],
    filter: u32,
    normalised_values: u32,
    srgb: u32,
    border: [u32; 4],
    normalised_coordinates: u32,
    anisotropy: u32,
    mipmap_filter: u32,
    mipmap_levels: [f32; 3],
    exact_trilinear: u32,
    seamless_cubemap: u32,
}

impl Resource {
    fn for_driver(self) -> Status<ResourceDescription> {
        let Resource { kind, memory, channels, size } = self;
        let is_memory = matches!(kind, CU_RESOURCE_TYPE_LINEAR | CU_RESOURCE_TYPE_PITCH2D);
        let (format, channels) = if is_memory { channels.for_driver()? } else { (0, 0) };
        Ok(ResourceDescription { kind, memory, format, channels, size })
    }

    fn of_driver(description: ResourceDescription) -> Resource {
        let ResourceDescription { kind, memory, format, channels, size } = description;
        Resource { kind, memory, channels: Channels::of_driver(format, channels), size }
    }
}

/// The format of a resource's texels, if it is modelled.
fn format(resource: &ResourceDescription) -> Option<Format> {
    match resource.kind {
        CU_RESOURCE_TYPE_ARRAY => Some(arrays::modelled(resource.memory as Handle)?.shape.format),
        _ => arrays::format(resource.format, resource.channels),
    }
}

impl Texture {
    /// Fails if texels of this format can't be read in this way.
    fn check(&self, format: Format) -> Status {
        let is_integer = format.number != Number::Float;
        match self.normalised_values != 0 {
            true if !is_integer || format.channel_bytes == 4 => Err(INVALID_READ_MODE),
            false if is_integer && self.filter == CU_TR_FILTER_MODE_LINEAR => Err(INVALID_FILTER),
            _ => Ok(()),
        }
    }

    fn for_driver(self) -> TextureDescription {
        let flags = [
            (self.normalised_values == 0, CU_TRSF_READ_AS_INTEGER),
            (self.normalised_coordinates != 0, CU_TRSF_NORMALIZED_COORDINATES),
            (self.srgb != 0, CU_TRSF_SRGB),
            (self.exact_trilinear != 0, CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION),
            (self.seamless_cubemap != 0, CU_TRSF_SEAMLESS_CUBEMAP),
        ];
        let flags = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum();
        let Texture {
            address_modes, filter, anisotropy, mipmap_filter, mipmap_levels, border, ..
        } = self;
        TextureDescription {
            address_modes,
            filter,
            flags,
            anisotropy,
            mipmap_filter,
            mipmap_levels,
            border,
        }
    }

    fn of_driver(description: TextureDescription) -> Texture {
        let has = |flag| u32::from(description.flags & flag != 0);
        Texture {
            address_modes: description.address_modes,
            filter: description.filter,
            normalised_values: 1 - has(CU_TRSF_READ_AS_INTEGER),
            srgb: has(CU_TRSF_SRGB),
            border: description.border,
            normalised_coordinates: has(CU_TRSF_NORMALIZED_COORDINATES),
            anisotropy: description.anisotropy,
            mipmap_filter: description.mipmap_filter,
            mipmap_levels: description.mipmap_levels,
            exact_trilinear: has(CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION),
            seamless_cubemap: has(CU_TRSF_SEAMLESS_CUBEMAP),
        }
    }
}

entries! {
    ENTRIES: Cudart;

    fn cudaCreateTextureObject(
        call, out: Out<u64>, resource: In<Resource>, texture: In<Texture>, view: usize
    ) {
        let (resource, texture) = (resource.get()?.for_driver()?, texture.get()?);
        format(&resource).map_or(Ok(()), |format| texture.check(format))?;
        textures::create(call, out, ObjectKind::Texture, (resource, texture.for_driver()), view != 0)
    }
    fn cudaCreateSurfaceObject(call, out: Out<u64>, resource: In<Resource>) {
        let descriptions = (resource.get()?.for_driver()?, Default::default());
        textures::create(call, out, ObjectKind::Surface, descriptions, false)
    }
    fn cudaDestroyTextureObject(call, handle: u64) {
        textures::destroy(call, handle, ObjectKind::Texture)
    }
    fn cudaDestroySurfaceObject(call, handle: u64) {
        textures::destroy(call, handle, ObjectKind::Surface)
    }

    fn cudaGetTextureObjectResourceDesc(_, out: Out<Resource>, handle: u64) {
        out.set(Resource::of_driver(textures::descriptions(handle, ObjectKind::Texture)?.0))
    }
    fn cudaGetTextureObjectTextureDesc(_, out: Out<Texture>, handle: u64) {
        out.set(Texture::of_driver(textures::descriptions(handle, ObjectKind::Texture)?.1))
    }
    fn cudaGetSurfaceObjectResourceDesc(_, out: Out<Resource>, handle: u64) {
        out.set(Resource::of_driver(textures::descriptions(handle, ObjectKind::Surface)?.0))
    }
    fn cudaDeviceGetTexture1DLinearMaxWidth(call, out: Out<u64>) {
        textures::cuDeviceGetTexture1DLinearMaxWidth(call, out)
    }
}

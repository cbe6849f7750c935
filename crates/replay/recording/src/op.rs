//! What a recording holds. The field names here are the stored format.

use crate::Label;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use warpguard_device::{Alias, DeviceKind, ElementType, LaunchShape};

/// The first frame of a recording, which says where it came from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// The program and its arguments, or the workload's file; for people to read.
    pub command: Vec<String>,
    /// The kind of device that computed the recorded results. `None` if there are no results.
    pub device: Option<DeviceKind>,
}

/// Counts the launches of one kernel that CUDA refused with an error. They never ran, so the
/// recording has no operations for them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refused {
    pub name: String,
    pub launches: u64,
}

/// The payload of the last frame. That is empty if no launch was refused.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub refused: Vec<Refused>,
}

/// One device call. `D` is the type of its data: bytes in memory, and a [`Span`](crate::Span) in
/// the file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op<D> {
    /// A module's PTX as the program has it. IDs count from 0. Its variables' memory is allocated
    /// and initialised by operations of their own.
    Module {
        id: u32,
        ptx: D,
        variables: BTreeMap<String, u64>,
    },
    /// Names a kernel for later launches. IDs count from 0.
    Kernel {
        id: u32,
        module: u32,
        name: String,
        /// The registered host memory that the kernel's launches can reach. When that changes, the
        /// same kernel gets a new ID.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        aliases: Vec<Alias>,
    },
    /// Claims these addresses in the arena, and fills them with zeros.
    Alloc {
        address: u64,
        size: u64,
    },
    Free {
        address: u64,
    },
    /// From now on, kernels can reach the host buffer that was allocated here. It holds zeros.
    Expose {
        address: u64,
    },
    /// The host writes to device memory.
    Write {
        address: u64,
        data: D,
    },
    /// As [`Device::fill`](warpguard_device::Device::fill).
    Fill {
        address: u64,
        len: u64,
        pattern: u32,
    },
    Copy {
        to: u64,
        from: u64,
        len: u64,
    },
    /// The host reads device memory. A workload has no `data`, but knows the type and the name.
    Read {
        address: u64,
        len: u64,
        data: Option<D>,
        dtype: Option<ElementType>,
        name: Option<String>,
    },
    /// The program sets the size of each thread's call stack.
    StackLimit {
        bytes: u32,
    },
    Launch(RecordedLaunch<D>),
    /// The code of a module that runs as it is: a cubin, or PTX text. IDs count from 0.
    NativeModule {
        id: u32,
        code: D,
        /// The compute capability and the SMs of the device. Libraries choose their launches by these.
        architecture: u32,
        sms: u32,
    },
    /// What the same kind of device needs to run the next operation, an opaque launch, again.
    NativeCall(NativeCall<D>),
    /// A launch that can't run in the sandbox.
    Opaque(Opaque),
    /// What memory holds as a result of the preceding opaque launches. Effects come only where
    /// something needs them, such as a read by the host or a launch that is covered.
    Effect {
        address: u64,
        data: D,
    },
    Label(Label),
}

/// A launch of a kernel that has PTX. `kernel` is the ID of an earlier [`Op::Kernel`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedLaunch<D> {
    pub kernel: u32,
    pub shape: LaunchShape,
    /// The arguments, packed as the kernel's PTX declares them.
    pub params: D,
    /// Device time in the recorded run; 0 if there was none.
    pub nanos: u64,
}

/// See [`Op::NativeCall`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NativeCall<D> {
    /// The ID of an earlier [`Op::NativeModule`].
    pub module: u32,
    pub shape: LaunchShape,
    /// The blocks of a cluster, if the launch gave them.
    pub cluster: Option<[u32; 3]>,
    pub params: D,
    /// The values of those variables of the module that the host may have written.
    pub variables: BTreeMap<String, D>,
}

/// A launch that can't run in the sandbox. See [`Op::Opaque`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opaque {
    pub name: String,
    /// Why it isn't covered, and the remedy if there is one.
    pub reason: String,
    pub nanos: u64,
    /// The [`Memory::digest`](crate::Memory::digest) just before the launch. `None` if the
    /// effects of an earlier opaque launch are still to come.
    pub digest: Option<u64>,
    /// Present for a kernel that uses `wgmma`, which can be run again. The effects that follow then
    /// belong to this launch alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeat: Option<Box<Repeat>>,
}

/// What is needed to run an opaque `wgmma` launch again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repeat {
    pub module: u32,
    pub shape: LaunchShape,
    /// The blocks of a cluster, if the launch gave them.
    pub cluster: Option<[u32; 3]>,
    pub params: Vec<u8>,
}

impl<D> Op<D> {
    /// The same operation with its data in another form.
    pub fn try_map<'a, T, E>(
        &'a self,
        mut convert: impl FnMut(&'a D) -> Result<T, E>,
    ) -> Result<Op<T>, E> {
        Ok(match *self {
            Op::Module { id, ref ptx, ref variables } => {
                Op::Module { id, ptx: convert(ptx)?, variables: variables.clone() }
            }
            Op::Kernel { id, module, ref name, ref aliases } => {
                Op::Kernel { id, module, name: name.clone(), aliases: aliases.clone() }
            }
            Op::Alloc { address, size } => Op::Alloc { address, size },
            Op::Free { address } => Op::Free { address },
            Op::Expose { address } => Op::Expose { address },
            Op::Write { address, ref data } => Op::Write { address, data: convert(data)? },
            Op::Fill { address, len, pattern } => Op::Fill { address, len, pattern },
            Op::Copy { to, from, len } => Op::Copy { to, from, len },
            Op::Read { address, len, ref data, dtype, ref name } => {
                let data = data.as_ref().map(convert).transpose()?;
                Op::Read { address, len, data, dtype, name: name.clone() }
            }
            Op::StackLimit { bytes } => Op::StackLimit { bytes },
            Op::Launch(RecordedLaunch { kernel, shape, ref params, nanos }) => {
                Op::Launch(RecordedLaunch { kernel, shape, params: convert(params)?, nanos })
            }
            Op::NativeModule { id, ref code, architecture, sms } => {
                Op::NativeModule { id, code: convert(code)?, architecture, sms }
            }
            Op::NativeCall(NativeCall { module, shape, cluster, ref params, ref variables }) => {
                let values =
                    variables.iter().map(|(name, value)| Ok((name.clone(), convert(value)?)));
                let variables = values.collect::<Result<_, E>>()?;
                Op::NativeCall(NativeCall {
                    module,
                    shape,
                    cluster,
                    params: convert(params)?,
                    variables,
                })
            }
            Op::Opaque(ref opaque) => Op::Opaque(opaque.clone()),
            Op::Label(ref label) => Op::Label(label.clone()),
            Op::Effect { address, ref data } => Op::Effect { address, data: convert(data)? },
        })
    }

    /// Whether this is a launch, opaque or not. Both kinds share one numbering, from 0.
    pub fn is_launch(&self) -> bool {
        matches!(self, Op::Launch(_) | Op::Opaque(_))
    }
}

impl Op<Arc<[u8]>> {
    /// The same operation, with its data borrowed.
    pub fn borrowed(&self) -> Op<&[u8]> {
        let Ok(op) = self.try_map(|data| Ok::<_, Infallible>(&data[..]));
        op
    }
}

impl Op<&[u8]> {
    /// The same operation, with a copy of its data.
    pub fn owned(&self) -> Op<Arc<[u8]>> {
        let Ok(op) = self.try_map(|data| Ok::<_, Infallible>(Arc::from(*data)));
        op
    }

    /// The address and length that this operation writes. `None` if it writes nothing, or is a
    /// launch, whose writes only the kernel decides.
    pub fn written(&self) -> Option<(u64, u64)> {
        match *self {
            Op::Alloc { address, size: len }
            | Op::Fill { address, len, .. }
            | Op::Copy { to: address, len, .. } => Some((address, len)),
            Op::Write { address, data } | Op::Effect { address, data } => {
                Some((address, data.len() as u64))
            }
            _ => None,
        }
    }
}

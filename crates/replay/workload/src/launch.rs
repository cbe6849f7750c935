//! The entries of `[[launch]]`.

use crate::arguments::pack;
use crate::buffer::Buffer;
use crate::module::{Module, find_kernel};
use warpguard_device::{Dim3, LaunchShape};
use warpguard_input::toml::Node;
use warpguard_input::toml::Result;
use warpguard_ptx::Function;

/// Each repeat is an operation of the recording, so a slip here could fill the disk.
const MAX_REPEAT: u64 = 1_000_000;

const KEYS: [&str; 8] =
    ["kernel", "ptx", "grid", "block", "shared", "cooperative", "repeat", "args"];

/// A checked `[[launch]]` entry, with its arguments packed.
#[derive(Debug)]
pub struct LaunchEntry {
    pub module: u32,
    /// The kernel's mangled name, as in the PTX.
    pub kernel: String,
    pub shape: LaunchShape,
    pub params: Vec<u8>,
    pub repeat: u64,
}

impl LaunchEntry {
    pub fn read(entry: Node, modules: &[Module], buffers: &[Buffer]) -> Result<LaunchEntry> {
        entry.allow(&KEYS)?;
        let (module, kernel) = find_kernel(modules, entry)?;
        let block = entry.require("block", "[16, 16]")?;
        let shape = LaunchShape {
            grid: dimensions(entry.require("grid", "[4, 4]")?)?,
            block: dimensions(block)?,
            shared: entry.read("shared", |node| node.integer(0..=1 << 20))?.unwrap_or(0) as u32,
            cooperative: entry.read("cooperative", Node::boolean)?.unwrap_or(false),
        };
        shape.validate().map_err(|error| entry.error(error.to_string()))?;
        check_bounds(kernel, shape.block).map_err(|problem| block.error(problem))?;
        Ok(LaunchEntry {
            module: module.placement.module,
            kernel: kernel.name.clone(),
            shape,
            params: pack(entry, kernel, buffers)?,
            repeat: entry.read("repeat", |node| node.integer(1..=MAX_REPEAT))?.unwrap_or(1),
        })
    }
}

fn dimensions(node: Node) -> Result<Dim3> {
    let sizes = node.items().into_iter().map(|size| Ok(size.integer(1..=i32::MAX as u64)? as u32));
    padded(&sizes.collect::<Result<Vec<_>>>()?)
        .ok_or_else(|| node.error(format!("`{}` takes one, two or three numbers", node.key)))
}

/// Fills up one or two sizes with 1s. `None` unless there are one to three.
fn padded(sizes: &[u32]) -> Option<Dim3> {
    match *sizes {
        [x] => Some(Dim3::new(x, 1, 1)),
        [x, y] => Some(Dim3::new(x, y, 1)),
        [x, y, z] => Some(Dim3::new(x, y, z)),
        _ => None,
    }
}

/// Checks the block against what the kernel was compiled for.
fn check_bounds(kernel: &Function, block: Dim3) -> std::result::Result<(), String> {
    let bound = |name| padded(&kernel.directive_values(name)?);
    match (bound("reqntid"), bound("maxntid")) {
        (Some(required @ Dim3 { x, y, z }), _) if required != block => Err(format!(
            "the kernel was compiled for one block size; write `block = [{x}, {y}, {z}]`"
        )),
        (_, Some(most)) if block.count() > most.count() => Err(format!(
            "the kernel was compiled for at most {} threads a block, and this is {}",
            most.count(),
            block.count()
        )),
        _ => Ok(()),
    }
}

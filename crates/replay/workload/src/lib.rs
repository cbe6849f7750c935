//! Reads a `workload.toml`: PTX files, buffers and launches, for users who have a kernel and no
//! host program. `docs/workloads.md` describes the format.
//!
//! [`load`] checks everything and assigns the addresses. [`Workload::write`] then turns it into a
//! recording, so nothing later needs to know about workloads. Contents are made only while they are
//! written, a piece at a time.

mod arguments;
mod buffer;
mod generate;
mod launch;
mod module;
mod npy;
mod number;

use buffer::{Buffer, Memory};
use launch::LaunchEntry;
use module::Module;
use std::collections::HashMap;
use std::path::Path;
use warpguard_device::{Allocation, Arena, Backing};
use warpguard_input::toml::{Document, Error, Node};
use warpguard_recording::{Op, Writer};

/// The format version that this release reads.
pub const VERSION: u64 = 1;

/// A checked workload.
#[derive(Debug)]
pub struct Workload {
    arena: Arena,
    modules: Vec<Module>,
    /// The buffers, and the module variables that the file mentions.
    buffers: Vec<Buffer>,
    launches: Vec<LaunchEntry>,
    outputs: Vec<Buffer>,
}

/// Reads and checks a workload, its PTX, and the headers of its `.npy` files.
pub fn load(path: &Path) -> Result<Workload, Error> {
    let text = warpguard_input::read_text(path).map_err(|cause| Error {
        path: path.to_owned(),
        line: None,
        message: format!("can't read the workload: {cause}"),
    })?;
    let document = Document::parse(path, &text)?;
    let root = document.root("the workload");
    root.allow_versions(VERSION)?;
    root.allow(&["version", "seed", "ptx", "outputs", "buffers", "variables", "launch"])?;
    check_misplaced_keys(root)?;

    let mut arena = Arena::default();
    let files = root.require("ptx", "\"kernels.ptx\"")?.items();
    let modules = (0..).zip(files).map(|(id, file)| Module::read(file, id, &mut arena));
    let modules = modules.collect::<Result<Vec<_>, _>>()?;
    let buffers = read_buffers(root, &modules, &mut arena)?;

    let entries = root.get("launch").map(Node::items).unwrap_or_default();
    let launches = entries.into_iter().map(|entry| LaunchEntry::read(entry, &modules, &buffers));
    let launches = launches.collect::<Result<Vec<_>, _>>()?;
    if launches.is_empty() {
        return Err(root.error(
            "there is no launch; add a [[launch]] with `kernel`, `grid`, `block` and `args`",
        ));
    }
    let outputs = read_outputs(root, &buffers)?;
    Ok(Workload { arena, modules, buffers, launches, outputs })
}

/// Refuses a top-level key that stands below a table's header. TOML gives it to that table, which
/// surprises people.
fn check_misplaced_keys(root: Node) -> Result<(), Error> {
    let tables = root.entries()?.into_iter().flat_map(Node::items);
    let mut keys =
        tables.flat_map(|table| ["outputs", "seed", "version"].map(|key| table.get(key)));
    match keys.find_map(|key| key.filter(|key| !key.is_table())) {
        Some(stray) => Err(stray
            .error(format!("move `{}` to the top of the file, above the first table", stray.key))),
        None => Ok(()),
    }
}

fn read_buffers(root: Node, modules: &[Module], arena: &mut Arena) -> Result<Vec<Buffer>, Error> {
    let seed = root.read("seed", |node| node.integer(0..=u64::MAX))?.unwrap_or(0);
    let mut buffers = Vec::new();
    for entry in root.read("buffers", Node::entries)?.unwrap_or_default() {
        if entry.key.contains('+') || entry.key.trim() != entry.key {
            return Err(entry.error("a buffer's name can't hold `+`, or start or end with a space"));
        }
        let mut buffer = Buffer::read(entry, Memory::New, seed)?;
        let address = arena.allocate(buffer.size(), Backing::Device);
        buffer.address = address.ok_or_else(|| buffer::too_large(entry))?;
        buffers.push(buffer);
    }
    for entry in root.read("variables", Node::entries)?.unwrap_or_default() {
        if buffers.iter().any(|buffer| buffer.name == entry.key) {
            return Err(entry.error(format!("`{}` is also a buffer; rename the buffer", entry.key)));
        }
        buffers.push(Buffer::read(entry, module::find_variable(modules, entry)?, seed)?);
    }
    Ok(buffers)
}

fn read_outputs(root: Node, buffers: &[Buffer]) -> Result<Vec<Buffer>, Error> {
    let named = |name: Node| buffer::find(buffers, name.string()?, name).cloned();
    let outputs = root.read("outputs", |list| list.items().into_iter().map(named).collect())?;
    let outputs = outputs.unwrap_or_else(|| buffers.to_vec());
    if outputs.is_empty() {
        let message = "there is no output, so no fault could show; name a buffer in `outputs`";
        return Err(root.get("outputs").unwrap_or(root).error(message));
    }
    Ok(outputs)
}

impl Workload {
    /// The device memory that the workload takes, in bytes. Its recording can be as large, so
    /// compare this with the device's memory before calling [`write`](Self::write).
    pub fn memory(&self) -> u64 {
        let extent = self.arena.extent();
        extent.end - extent.start
    }

    /// Appends the whole workload to an empty recording, which the caller then finishes.
    pub fn write(&self, writer: &mut Writer) -> warpguard_error::Result<()> {
        for Allocation { address, size } in self.arena.allocations() {
            writer.append(&Op::Alloc { address, size })?;
        }
        self.modules.iter().try_for_each(|module| module.write(writer))?;
        self.buffers.iter().try_for_each(|buffer| buffer.write(writer))?;

        let mut kernels = HashMap::new();
        for &LaunchEntry { module, ref kernel, shape, ref params, repeat } in &self.launches {
            let next = kernels.len() as u32;
            let id = *kernels.entry((module, kernel)).or_insert(next);
            if id == next {
                writer.append(&Op::Kernel {
                    id,
                    module,
                    name: kernel.clone(),
                    aliases: Vec::new(),
                })?;
            }
            let launch = warpguard_recording::RecordedLaunch {
                kernel: id,
                shape,
                params: &params[..],
                nanos: 0,
            };
            let op = Op::Launch(launch);
            (0..repeat).try_for_each(|_| writer.append(&op))?;
        }

        for output in &self.outputs {
            let (dtype, name) = (Some(output.ty), Some(output.name.clone()));
            writer.append(&Op::Read {
                address: output.address,
                len: output.size(),
                data: None,
                dtype,
                name,
            })?;
        }
        Ok(())
    }
}

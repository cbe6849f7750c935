//! Named memory: the entries of `[buffers]` and `[variables]`.

use crate::generate::{FILLS, Generator, element};
use crate::npy::Npy;
use crate::number::Typed;
use warpguard_device::ElementType;
use warpguard_device::layout::{FIRST_ALLOCATION, PROGRAM_END};
use warpguard_input::suggest;
use warpguard_input::toml::Node;
use warpguard_input::toml::Number;
use warpguard_input::toml::{Error, Result};
use warpguard_recording::{Label, NamedBuffer, Op, Writer};

/// Contents are made and written this many bytes at a time.
const CHUNK: u64 = 16 << 20;

/// A buffer or a module variable, with `count` elements of type `ty`.
#[derive(Debug, Clone)]
pub struct Buffer {
    pub name: String,
    pub address: u64,
    pub ty: ElementType,
    pub count: u64,
    /// Where the initial contents come from. With `None`, a buffer holds zeros, and a variable
    /// keeps its initialiser.
    source: Option<Source>,
}

#[derive(Debug, Clone)]
enum Source {
    File(Npy),
    Values(Vec<Number>),
    Generated(Generator),
}

/// The memory that an entry describes.
#[derive(Clone, Copy)]
pub enum Memory {
    /// A buffer, which gets its address once its size is known.
    New,
    /// A module's variable, of `size` bytes.
    Variable { address: u64, size: u64 },
}

impl Buffer {
    /// Reads one entry. `seed` is the workload's seed, for generated contents.
    pub fn read(entry: Node, memory: Memory, seed: u64) -> Result<Buffer> {
        check_keys(entry)?;
        let (ty, count, source) = if let Some(file) = entry.get("file") {
            let (ty, npy) = read_file(entry, file)?;
            (ty, agreed_count(entry, npy.count)?, Some(Source::File(npy)))
        } else {
            let ty = dtype(entry.require("dtype", "\"f32\"")?)?;
            if let Some(values) = entry.get("values") {
                let values = leaves(values).into_iter().map(|value| element(value, ty));
                let values = values.collect::<Result<Vec<_>>>()?;
                (ty, agreed_count(entry, values.len() as u64)?, Some(Source::Values(values)))
            } else {
                let count = match (memory, entry.get("shape")) {
                    (Memory::Variable { size, .. }, None) => (size / ty.size() as u64).max(1),
                    _ => shape(entry.require("shape", "[64, 64]")?)?,
                };
                let generator =
                    entry.read("fill", |fill| Generator::read(entry, fill, ty, count, seed))?;
                (ty, count, generator.map(Source::Generated))
            }
        };

        let name = entry.key.to_owned();
        let mut buffer = Buffer { name, address: 0, ty, count, source };
        if let Memory::Variable { address, size } = memory {
            if buffer.size() > size {
                return Err(entry.error(format!(
                    "`{}` has {size} bytes in the PTX, too few for {count} of {ty}; give it fewer",
                    entry.key
                )));
            }
            buffer.address = address;
        }
        Ok(buffer)
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.count * self.ty.size() as u64
    }

    /// Records the writes of the initial contents. The memory must already be allocated.
    pub fn write(&self, writer: &mut Writer) -> warpguard_error::Result<()> {
        let (name, address, dtype) = (self.name.clone(), self.address, self.ty);
        let named = NamedBuffer { name, address, dtype, shape: vec![self.count] };
        writer.append(&Op::Label(Label::Buffer(named)))?;
        let Some(mut source) = self.source.clone() else { return Ok(()) };
        let element = self.ty.size() as u64;
        let mut data = Vec::new();
        for offset in (0..self.size()).step_by(CHUNK as usize) {
            let end = self.size().min(offset + CHUNK);
            let indices = offset / element..end / element;
            data.clear();
            match &mut source {
                Source::File(npy) => {
                    data.resize((end - offset) as usize, 0);
                    npy.read(offset, &mut data).map_err(|cause| Error {
                        path: npy.path.clone(),
                        line: None,
                        message: format!("{cause}; did the file change while it was in use?"),
                    })?;
                }
                Source::Values(values) => {
                    indices.for_each(|index| values[index as usize].store(self.ty, &mut data));
                }
                Source::Generated(generator) => {
                    indices
                        .for_each(|index| generator.next(self.ty, index).store(self.ty, &mut data));
                }
            }
            writer.append(&Op::Write { address: self.address + offset, data: &data })?;
        }
        Ok(())
    }
}

/// The buffer called `name`. An error points at the line of `node`.
pub fn find<'a>(buffers: &'a [Buffer], name: &str, node: Node) -> Result<&'a Buffer> {
    buffers.iter().find(|buffer| buffer.name == name).ok_or_else(|| {
        let names = Vec::from_iter(buffers.iter().map(|buffer| &buffer.name));
        let remedy = match name.parse::<f64>() {
            Ok(_) => "write a number without quotes".to_owned(),
            Err(_) if names.is_empty() => "add it under [buffers]".to_owned(),
            Err(_) => suggest(name, &names),
        };
        node.error(format!("no buffer is named `{name}`; {remedy}"))
    })
}

/// Rejects unknown keys, and known ones that this entry's source of contents would ignore.
fn check_keys(entry: Node) -> Result<()> {
    const SOURCES: [&str; 3] = ["file", "values", "fill"];
    if !entry.is_table() {
        return Err(entry.expected("a table such as { dtype = \"f32\", shape = 64 }"));
    }
    let general = [&["dtype", "shape"][..], &SOURCES].concat();
    entry.allow(&[general.clone(), FILLS.map(|fill| fill.1).concat()].concat())?;
    if let [first, second, ..] = Vec::from_iter(SOURCES.iter().filter_map(|key| entry.get(key)))[..]
    {
        return Err(second.error(format!("give `{}` or `{}`, not both", first.key, second.key)));
    }
    let keys_of_fill = entry.read("fill", Generator::keys)?.unwrap_or_default();
    for stray in entry.entries()? {
        let key = stray.key.to_ascii_lowercase();
        if !general.contains(&&*key) && !keys_of_fill.contains(&&*key) {
            let fills = FILLS.iter().filter(|fill| fill.1.contains(&&*key));
            let fills = Vec::from_iter(fills.map(|fill| format!("`fill = \"{}\"`", fill.0)));
            return Err(stray.error(format!("`{}` needs {}", stray.key, fills.join(" or "))));
        }
    }
    Ok(())
}

fn read_file(entry: Node, file: Node) -> Result<(ElementType, Npy)> {
    let path = file.path()?;
    let npy = Npy::open(&path).map_err(|cause| file.unreadable(&path, &cause))?;
    match (entry.read("dtype", dtype)?.unwrap_or(npy.ty), npy.ty) {
        (ty @ ElementType::Bf16, ElementType::U16) => Ok((ty, npy)),
        (ty, held) if ty == held => Ok((ty, npy)),
        (ty, held) => Err(file.error(format!(
            "{} holds {held}, and `dtype` says {ty}; convert the array with `astype`, or change `dtype`",
            path.display()
        ))),
    }
}

fn dtype(node: Node) -> Result<ElementType> {
    node.word()?.parse().map_err(|problem| node.error(format!("`dtype`: {problem}")))
}

/// The number of elements that a `shape` gives. It is small enough that the size in bytes can't
/// overflow.
fn shape(node: Node) -> Result<u64> {
    if node.items().is_empty() {
        return Err(node.error("`shape` is empty; give it a size, as in `shape = 64`"));
    }
    node.items().into_iter().try_fold(1u64, |count, dimension| {
        let count = count.saturating_mul(dimension.integer(1..=u64::MAX)?);
        if count > PROGRAM_END - FIRST_ALLOCATION { Err(too_large(node)) } else { Ok(count) }
    })
}

/// The error for an entry that doesn't fit into the address space.
pub fn too_large(node: Node) -> Error {
    let limit = (PROGRAM_END - FIRST_ALLOCATION).div_ceil(1 << 30);
    node.error(format!("this takes the workload's memory over {limit} GiB; make it smaller"))
}

/// Returns `count`, after checking that it is not 0 and that any `shape` of the entry agrees.
fn agreed_count(entry: Node, count: u64) -> Result<u64> {
    match entry.read("shape", shape)? {
        _ if count == 0 => Err(entry.error(format!("`{}` is empty; give it an element", entry.key))),
        Some(stated) if stated != count => Err(entry.error(format!(
            "`{}` has {count} elements, and `shape` says {stated}; correct `shape`, or leave it out",
            entry.key
        ))),
        _ => Ok(count),
    }
}

/// The values of nested arrays, row by row.
pub fn leaves(node: Node) -> Vec<Node> {
    if node.is_array() { node.items().into_iter().flat_map(leaves).collect() } else { vec![node] }
}

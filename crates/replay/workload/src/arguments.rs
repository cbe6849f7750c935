//! A launch's arguments, typed by the kernel's parameters and packed as it declares them.

use crate::buffer::{Buffer, find, leaves};
use crate::generate::element;
use crate::number::Typed;
use warpguard_device::ElementType::{self, *};
use warpguard_input::toml::Node;
use warpguard_input::toml::Number;
use warpguard_input::toml::Result;
use warpguard_ptx::analysis::Layout;
use warpguard_ptx::{Function, Type, Variable, demangle, plain_name};

/// CUDA's limit on a kernel's parameters, in bytes.
const MAX_SIZE: u64 = 32_764;
/// CUDA aligns a vector of two or four elements to its size, up to this many bytes.
const MAX_VECTOR_ALIGN: usize = 16;

/// Checks the `args` of a `[[launch]]` entry against the kernel, and returns its parameter bytes.
pub fn pack(launch: Node, kernel: &Function, buffers: &[Buffer]) -> Result<Vec<u8>> {
    let list = launch.get("args");
    let arguments = list.map(Node::items).unwrap_or_default();
    if arguments.len() != kernel.params.len() {
        return Err(list.unwrap_or(launch).error(format!(
            "`args` has {}, and the kernel takes {}: {}",
            arguments.len(),
            kernel.params.len(),
            signature(kernel)
        )));
    }
    let layout = Layout::of(&kernel.params);
    if layout.size > MAX_SIZE {
        return Err(
            launch.error(format!("the kernel's parameters pass CUDA's limit of {MAX_SIZE} bytes"))
        );
    }
    let mut packed = vec![0; layout.size as usize];
    for (index, (node, param)) in arguments.into_iter().zip(&kernel.params).enumerate() {
        let wrong = |problem: String| {
            node.error(format!("argument {} of {}: {problem}", index + 1, signature(kernel)))
        };
        let most_align = param.align.unwrap_or(1) as usize;
        let mut fields = Fields { buffers, most_align, align: 1, ..Fields::default() };
        if node.is_array() || node.is_table() || node.as_string().is_some() {
            fields.push(node)?;
        } else {
            let number = node.number()?;
            let ty = scalar_type(param, number).map_err(wrong)?;
            number.check(ty).map_err(wrong)?;
            number.store(ty, &mut fields.bytes);
        }
        // A struct may end in padding.
        let size = fields.bytes.len() as u64;
        let padded = size.next_multiple_of(fields.align as u64);
        if size != param.size() && (padded != param.size() || param.dims.is_empty()) {
            let hint = if node.as_string().is_some() { "a buffer's address" } else { "this" };
            return Err(wrong(format!(
                "the parameter has {} bytes, and {hint} has {size}; check the order and the types",
                param.size()
            )));
        }
        // A vector would lie further on than an array. That changes the struct's size, unless padding
        // follows.
        if let Some(offset) =
            fields.maybe_vector.filter(|at| fields.padded_at > *at || size != param.size())
        {
            return Err(wrong(format!(
                "the list at byte {offset} may be an array, or a vector such as `float2`, which is aligned to its whole size; \
                 write an array's elements as separate fields, or write the padding before a vector as a field, such as {{ i32 = 0 }}"
            )));
        }
        if node.as_string().is_some() && param.ty.is_float() {
            return Err(wrong("the parameter takes a number, not a buffer".to_owned()));
        }
        packed[layout.offsets[index] as usize..][..size as usize].copy_from_slice(&fields.bytes);
    }
    Ok(packed)
}

/// The C++ signature if the name holds one, or else the parameters' PTX types.
fn signature(kernel: &Function) -> String {
    let demangled = demangle(&kernel.name);
    if demangled != plain_name(&kernel.name) {
        return format!("`{demangled}`");
    }
    let types = kernel.params.iter().map(|param| match param.dims[..] {
        [] => param.ty.name().to_owned(),
        _ => format!("{} bytes", param.size()),
    });
    format!("`{demangled}({})`", Vec::from_iter(types).join(", "))
}

/// The type in which a bare number is stored.
///
/// Compilers declare a C `int` as `.u32`, so the number's own sign decides that. An untyped `.bN`
/// takes a float if the number is written as one.
fn scalar_type(param: &Variable, number: Number) -> std::result::Result<ElementType, String> {
    let negative = number.to_f64() < 0.0;
    let float = matches!(number, Number::Float(_));
    let scalar = param.dims.is_empty() && param.vector == 1;
    let integer = param.ty.is_bits() || param.ty.is_signed() || param.ty.is_unsigned();
    Ok(match (param.ty, param.size()) {
        _ if !scalar => {
            return Err(format!(
                "the parameter is a struct of {} bytes; list its fields, as in [{{ f32 = 1.5 }}, \"buffer\"]",
                param.size()
            ));
        }
        (Type::F16, _) => F16,
        (Type::BF16, _) => Bf16,
        (Type::F32, _) => F32,
        (Type::F64, _) => F64,
        (Type::B32, _) if float => F32,
        (Type::B64, _) if float => F64,
        (_, 1) if integer => [U8, I8][usize::from(negative)],
        (_, 2) if integer && !(float && param.ty.is_bits()) => [U16, I16][usize::from(negative)],
        (_, 4) if integer => [U32, I32][usize::from(negative)],
        (_, 8) if integer => [U64, I64][usize::from(negative)],
        (ty, _) => {
            return Err(format!(
                "`.{}` leaves the type open; name it, as in {{ f16 = 1.5 }}",
                ty.name()
            ));
        }
    })
}

/// Values laid out as C lays out a struct: each at its natural alignment.
#[derive(Default)]
struct Fields<'a> {
    buffers: &'a [Buffer],
    bytes: Vec<u8>,
    /// The alignment of the widest field.
    align: usize,
    /// The alignment of the parameter, which no field exceeds.
    most_align: usize,
    /// The offset of the first list that would be misplaced if it were one of CUDA's vector types.
    maybe_vector: Option<usize>,
    /// The offset of the last field that has padding before it; 0 if none has.
    padded_at: usize,
}

impl Fields<'_> {
    fn push(&mut self, node: Node) -> Result<()> {
        if node.is_array() {
            return node.items().into_iter().try_for_each(|field| match field.is_array() {
                true => Err(field.error("write a nested struct's fields in the outer list")),
                false => self.push(field),
            });
        }
        if let Some(text) = node.as_string() {
            let address = self.address(text, node)?;
            self.store(U64, Number::Int(address.into()));
            return Ok(());
        }
        let entries = if node.is_table() { node.entries()? } else { Vec::new() };
        let [typed] = entries[..] else {
            return Err(
                node.error("a field is a buffer's name or one typed value, as in { i32 = 7 }")
            );
        };
        let ty: ElementType = typed.key.parse().map_err(|problem: String| typed.error(problem))?;
        let values = leaves(typed);
        let offset = self.bytes.len().next_multiple_of(ty.size());
        let vector_align = (values.len() * ty.size()).min(MAX_VECTOR_ALIGN);
        if matches!(values.len(), 2 | 4)
            && vector_align <= self.most_align
            && !offset.is_multiple_of(vector_align)
        {
            self.maybe_vector.get_or_insert(offset);
        }
        for value in values {
            self.store(ty, element(value, ty)?);
        }
        Ok(())
    }

    fn store(&mut self, ty: ElementType, number: Number) {
        self.align = self.align.max(ty.size());
        let offset = self.bytes.len().next_multiple_of(ty.size());
        if offset > self.bytes.len() {
            self.padded_at = offset;
        }
        self.bytes.resize(offset, 0);
        number.store(ty, &mut self.bytes);
    }

    /// Resolves `name` or `name + elements` to a device address.
    fn address(&self, text: &str, node: Node) -> Result<u64> {
        let (name, offset) = text.split_once('+').unwrap_or((text, "0"));
        let buffer = find(self.buffers, name.trim(), node)?;
        match offset.trim().parse::<u64>() {
            Ok(offset) if offset <= buffer.count => {
                Ok(buffer.address + offset * buffer.ty.size() as u64)
            }
            _ => Err(node.error(format!(
                "an offset into `{}` counts elements, from 0 to {}; this is `{}`",
                buffer.name,
                buffer.count,
                offset.trim()
            ))),
        }
    }
}

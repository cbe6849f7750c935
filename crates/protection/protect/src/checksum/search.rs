//! Finds the matrix product that a launch has computed, by trying its arguments as pointers and sizes.
//!
//! The host computes a few elements of each guess. The device's check then decides among those that are left.

use super::SAVED;
use super::product::{Argument, Extent, Format, Matrix, Product, Values};
use crate::Result;
use crate::context::Context;
use crate::kernel::Kernel;
use std::cmp::Reverse;
use std::ops::Range;
use warpguard_device::layout::{PAGE, mirror};
use warpguard_device::pages::mix;
use warpguard_ir::analysis::{Root, used_parameters};

/// With more pointers or sizes than this, only the first are tried.
const MOST_POINTERS: usize = 8;
const MOST_SIZES: usize = 16;
/// The most bytes of buffers that are fetched.
const MOST_BYTES: u64 = 4 << 30;
const TESTED_ELEMENTS: u64 = 8;
/// The search ends once the host has added this many terms, which takes about a second.
const MOST_TERMS_ADDED: u64 = 1 << 26;
/// The most guesses that the device checks.
const MOST_GUESSES: usize = 16;
/// The formats of the factors and of the result.
const FORMATS: [(Format, Format); 7] = {
    use Format::*;
    [(F32, F32), (F64, F64), (F16, F32), (F16, F16), (Bf16, F32), (Bf16, Bf16), (Tf32, F32)]
};

/// The contents of the buffers that a launch's arguments point into.
struct Buffers(Vec<(Range<u64>, Vec<u8>)>);

impl Buffers {
    fn element(&self, matrix: &Matrix, row: u64, column: u64) -> f64 {
        let address = matrix.address_of(row, column);
        let (range, bytes) = self
            .0
            .iter()
            .find(|(range, _)| range.contains(&address))
            .expect("a matrix lies in its pointer's buffer");
        matrix
            .format
            .element()
            .to_f64(&bytes[(address - range.start) as usize..][..matrix.format.size() as usize])
    }

    /// Whether some elements of C, the last among them, are roughly right. Zeros prove nothing, so half must be others.
    fn is_roughly_product(&self, [a, b, c]: &[Matrix; 3], terms_added: &mut u64) -> bool {
        // An element may be off by this share of the size of its terms, which is more than the formats round.
        let roughly = if c.format.size() == 2 || a.format == Format::Tf32 { 0.03 } else { 0.001 };
        let mut telling = 0;
        for test in 0..TESTED_ELEMENTS {
            let index =
                |count: u64, salt| count - 1 - if test == 0 { 0 } else { mix(test, salt) % count };
            let (row, column) = (index(c.rows, 1), index(c.columns, 2));
            let terms =
                (0..a.columns).map(|at| self.element(a, row, at) * self.element(b, at, column));
            let (sum, squares) =
                terms.fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
            *terms_added += a.columns;
            let limit = roughly * f64::sqrt(squares + sum * sum);
            let is_near = (self.element(c, row, column) - sum).abs() <= limit && limit.is_finite();
            if !is_near {
                return false;
            }
            telling += u64::from(limit > 0.0);
        }
        2 * telling >= TESTED_ELEMENTS
    }
}

fn argument_at(values: &Values, offset: usize) -> Option<Argument> {
    let index = values.arguments.iter().position(|argument| argument.contains(&offset))?;
    Some(Argument {
        index: index.try_into().ok()?,
        offset: (offset - values.arguments[index].start).try_into().ok()?,
    })
}

/// One extent for each value above 1 that a size may have. An argument is preferred to the grid.
fn sizes(values: &Values, kernel: &Kernel) -> Vec<Extent> {
    let words = non_pointer_parameters(values, kernel)
        .into_iter()
        .filter(|offset| offset.is_multiple_of(4));
    let arguments = words.filter_map(|offset| argument_at(values, offset)).map(Extent::Argument);
    let mut found: Vec<Extent> = Vec::new();
    for extent in arguments.chain((0..3).map(Extent::Blocks)).chain((0..3).map(Extent::Threads)) {
        let value = values.extent(extent);
        found.extend(
            (value > Some(1) && found.iter().all(|known| values.extent(*known) != value))
                .then_some(extent),
        );
    }
    found.truncate(MOST_SIZES);
    found
}

/// The offsets of the bytes of its parameters that the kernel uses, and that are no part of a pointer.
fn non_pointer_parameters(values: &Values, kernel: &Kernel) -> Vec<usize> {
    let pointers = Vec::from_iter(pointer_offsets(values, kernel));
    let mut offsets: Vec<usize> =
        used_parameters(values.launch.code.prepared.kernel()).into_iter().flatten().collect();
    offsets.retain(|offset| pointers.iter().all(|start| !(*start..start + 8).contains(offset)));
    offsets.sort_unstable();
    offsets.dedup();
    offsets
}

fn pointer_offsets(values: &Values, kernel: &Kernel) -> impl Iterator<Item = usize> {
    let pointers = kernel.pointers(values.launch.params);
    kernel.roots.iter().enumerate().filter_map(move |(bit, root)| match root {
        Root::Param(offset) if pointers >> bit & 1 == 1 => Some(*offset as usize),
        _ => None,
    })
}

/// The bytes from the first to the last that the launch has changed; `None` if there are none.
fn changed_bytes(context: &Context) -> Result<Option<Range<u64>>> {
    let hash = |range: &Range<u64>, offset| {
        context.device.hash_pages(range.start + offset, range.end - range.start)
    };
    let mut pages = Vec::new();
    for range in context.program.memory.all() {
        let pairs = hash(&range, 0)?.into_iter().zip(hash(&range, mirror(SAVED))?);
        let starts = range
            .clone()
            .step_by(PAGE as usize)
            .zip(pairs)
            .filter(|(_, (now, before))| now != before);
        pages.extend(starts.map(|(start, _)| start..range.end.min(start + PAGE)));
    }
    let mut ends = Vec::new();
    for page in pages.first().into_iter().chain(pages.last()) {
        let (now, before) = (
            context.read(page)?,
            context.read(&(page.start + mirror(SAVED)..page.end + mirror(SAVED)))?,
        );
        ends.extend(
            page.clone()
                .zip(now.into_iter().zip(before))
                .filter(|(_, (now, before))| now != before)
                .map(|(address, _)| address),
        );
    }
    Ok(ends.first().zip(ends.last()).map(|(first, last)| *first..last + 1))
}

/// The products that the launch seems to have computed, and that hold all that it has changed. The largest come first.
/// Memory must have been saved before the launch.
pub fn guesses(context: &Context, values: &Values, kernel: &Kernel) -> Result<Vec<Product>> {
    let memory = &context.program.memory;
    let with_buffer = |pointer| {
        let address = values.pointer(pointer).filter(|address| memory.holds(*address))?;
        Some((pointer, memory.buffer(address)?))
    };
    let pointers = pointer_offsets(values, kernel).filter_map(|offset| argument_at(values, offset));
    let pointers: Vec<(Argument, Range<u64>)> =
        pointers.filter_map(with_buffer).take(MOST_POINTERS).collect();
    if pointers.len() < 2
        || pointers.iter().map(|(_, buffer)| buffer.end - buffer.start).sum::<u64>() > MOST_BYTES
    {
        return Ok(Vec::new());
    }
    let lies_in_one_buffer = |changed: &Range<u64>| {
        pointers
            .iter()
            .any(|(_, buffer)| buffer.start <= changed.start && changed.end <= buffer.end)
    };
    let Some(changed) = changed_bytes(context)?.filter(lies_in_one_buffer) else {
        return Ok(Vec::new());
    };
    let fetch = |(_, buffer): &(Argument, Range<u64>)| Ok((buffer.clone(), context.read(buffer)?));
    let (buffers, sizes) =
        (Buffers(pointers.iter().map(fetch).collect::<Result<_>>()?), sizes(values, kernel));
    let (mut found, mut terms) = (Vec::new(), 0);
    'all: for (((c, buffer), (&m, &n)), (input, output)) in
        pairs(pairs(&pointers, pairs(&sizes, &sizes)), FORMATS)
    {
        let (start, elements) = (
            values.pointer(*c).unwrap_or(0),
            values.extent(m).unwrap_or(0) * values.extent(n).unwrap_or(0),
        );
        let end = start.saturating_add(elements.saturating_mul(output.size()));
        if start > changed.start || !(changed.end..=buffer.end).contains(&end) {
            continue;
        }
        for ((a, a_buffer), (b, _)) in pairs(&pointers, &pointers) {
            // A kernel may have its number of terms built in, which then follows from the size of A.
            let built_in =
                values.extent(m).map(|rows| (a_buffer.end - a_buffer.start) / input.size() / rows);
            let built_in = built_in
                .filter(|count| sizes.iter().all(|size| values.extent(*size) != Some(*count)));
            let all_terms = sizes
                .iter()
                .copied()
                .chain(built_in.and_then(|count| count.try_into().ok()).map(Extent::Fixed));
            for (k, transposed) in
                pairs(all_terms, [[false, false], [false, true], [true, false], [true, true]])
            {
                let product = Product {
                    pointers: [*a, *b, *c],
                    extents: [m, n, k],
                    transposed,
                    input,
                    output,
                };
                let matrices = super::checkable(product, values, context)
                    .filter(|matrices| buffers.is_roughly_product(matrices, &mut terms));
                found.extend(matrices.map(|[.., c]| (c.rows * c.columns, product)));
                if terms > MOST_TERMS_ADDED {
                    break 'all;
                }
            }
        }
    }
    found.sort_by_key(|(elements, _)| Reverse(*elements));
    Ok(found.into_iter().map(|(_, product)| product).take(MOST_GUESSES).collect())
}

/// Each item of `first` with each of `second`.
fn pairs<A: Clone, B>(
    first: impl IntoIterator<Item = A, IntoIter: Clone>,
    second: impl IntoIterator<Item = B, IntoIter: Clone>,
) -> impl Iterator<Item = (A, B)> + Clone {
    let second = second.into_iter();
    first.into_iter().flat_map(move |a| second.clone().map(move |b| (a.clone(), b)))
}

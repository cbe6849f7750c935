//! Finds the matrix product that a launch has computed, by trying its arguments as pointers and sizes.
//!
//! The host computes a few elements of each guess. The device's check then decides among those that are left.

use super::product::{Argument, Extent, Format, Matrix, Product, Values};
use crate::Result;
use crate::context::Context;
use crate::kernel::Kernel;
use std::cmp::Reverse;
use std::ops::Range;
use strum::VariantArray;
use warpguard_device::pages::mix;
use warpguard_ir::analysis::{Root, used_parameters};

/// With more pointers or sizes than this, only the first are tried.
const MOST_POINTERS: usize = 8;
const MOST_SIZES: usize = 16;
/// The most bytes of buffers that are fetched.
const MOST_BYTES: u64 = 4 << 30;
const TESTED_ELEMENTS: u64 = 8;
/// An element may be off by this share of the size of its terms, which is more than any format rounds.
const ROUGHLY: f64 = 0.03;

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
    fn is_roughly_product(&self, [a, b, c]: &[Matrix; 3]) -> bool {
        let mut telling = 0;
        for test in 0..TESTED_ELEMENTS {
            let index =
                |count: u64, salt| count - 1 - if test == 0 { 0 } else { mix(test, salt) % count };
            let (row, column) = (index(c.rows, 1), index(c.columns, 2));
            let terms =
                (0..a.columns).map(|at| self.element(a, row, at) * self.element(b, at, column));
            let (sum, squares) =
                terms.fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
            let limit = ROUGHLY * f64::sqrt(squares + sum * sum);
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

/// One extent for each value that a size may have. An argument is preferred to the grid.
fn sizes(values: &Values, kernel: &Kernel) -> Vec<Extent> {
    let words = non_pointer_parameters(values, kernel)
        .into_iter()
        .filter(|offset| offset.is_multiple_of(4));
    let arguments = words.filter_map(|offset| argument_at(values, offset)).map(Extent::Argument);
    let mut found: Vec<Extent> = Vec::new();
    for extent in arguments.chain((0..3).map(Extent::Blocks)).chain((0..3).map(Extent::Threads)) {
        let value = values.extent(extent);
        found.extend(
            (value.is_some() && found.iter().all(|known| values.extent(*known) != value))
                .then_some(extent),
        );
    }
    found.truncate(MOST_SIZES);
    found
}

/// The offsets of the bytes of its parameters that the kernel uses, and that are no part of a pointer.
pub fn non_pointer_parameters(values: &Values, kernel: &Kernel) -> Vec<usize> {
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

/// The products that the launch seems to have computed in a buffer that `has_changed`, the largest first.
pub fn guesses(
    context: &Context,
    values: &Values,
    kernel: &Kernel,
    has_changed: impl Fn(&Range<u64>) -> Result<bool>,
) -> Result<Vec<Product>> {
    let memory = &context.program.memory;
    let with_buffer = |pointer| {
        Some((
            pointer,
            memory.buffer(values.pointer(pointer).filter(|address| memory.holds(*address))?)?,
        ))
    };
    let pointers = pointer_offsets(values, kernel).filter_map(|offset| argument_at(values, offset));
    let pointers: Vec<(Argument, Range<u64>)> =
        pointers.filter_map(with_buffer).take(MOST_POINTERS).collect();
    if pointers.len() < 2
        || pointers.iter().map(|(_, buffer)| buffer.end - buffer.start).sum::<u64>() > MOST_BYTES
    {
        return Ok(Vec::new());
    }
    let fetch = |(_, buffer): &(Argument, Range<u64>)| Ok((buffer.clone(), context.read(buffer)?));
    let (buffers, sizes) =
        (Buffers(pointers.iter().map(fetch).collect::<Result<_>>()?), sizes(values, kernel));
    let mut results = Vec::new();
    for pointer @ (_, buffer) in &pointers {
        results.extend(has_changed(buffer)?.then_some(pointer));
    }
    let mut found = Vec::new();
    for ((c, _), ((a, a_buffer), (b, _))) in pairs(results, pairs(&pointers, &pointers)) {
        for ((&m, &n), (&input, &output)) in
            pairs(pairs(&sizes, &sizes), pairs(Format::VARIANTS, &Format::VARIANTS[..4]))
        {
            // A kernel may have its number of terms built in, which then follows from the size of A.
            let built_in =
                values.extent(m).map(|rows| (a_buffer.end - a_buffer.start) / input.size() / rows);
            let all_terms = sizes
                .iter()
                .copied()
                .chain(built_in.and_then(|terms| terms.try_into().ok()).map(Extent::Fixed));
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
                let matrices = product
                    .matrices(values, memory)
                    .filter(|matrices| buffers.is_roughly_product(matrices));
                found.extend(matrices.map(|[.., c]| (c.rows * c.columns, product)));
            }
        }
    }
    found.sort_by_key(|(elements, _)| Reverse(*elements));
    Ok(found.into_iter().map(|(_, product)| product).collect())
}

/// Each item of `first` with each of `second`.
fn pairs<A: Clone, B>(
    first: impl IntoIterator<Item = A, IntoIter: Clone>,
    second: impl IntoIterator<Item = B, IntoIter: Clone>,
) -> impl Iterator<Item = (A, B)> + Clone {
    let second = second.into_iter();
    first.into_iter().flat_map(move |a| second.clone().map(move |b| (a.clone(), b)))
}

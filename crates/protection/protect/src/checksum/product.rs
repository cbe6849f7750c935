//! The declaration that a kernel computes a matrix product, in terms of its arguments and its grid.
//!
//! Its text is, for example, `f32 arg2[grid.y, arg4] = f32 arg0[grid.y, arg3] * arg1[arg4, arg3]^T`. Each matrix has
//! its rows and columns as they lie in memory.

use crate::memory::Layout;
use regex::Regex;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use strum::{Display, EnumString};
use warpguard_device::{Dim3, ElementType};
use warpguard_runtime::PtxLaunch;

/// The type of a matrix's elements. `tf32` is stored as `f32`, and is multiplied with fewer bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    F32,
    F64,
    F16,
    Bf16,
    Tf32,
}

/// A kernel's argument, or a field this many bytes into it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Argument {
    pub index: u16,
    pub offset: u16,
}

/// Where a launch has the number of rows or columns of a matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Argument(Argument),
    /// The blocks of the grid along this axis, or its threads.
    Blocks(u8),
    Threads(u8),
    Fixed(u32),
}

/// `C = A × B`, where A has `m` rows and `k` columns, and B has `n` columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Product {
    /// Of A, B and C.
    pub(crate) pointers: [Argument; 3],
    pub(crate) extents: [Extent; 3],
    pub(crate) transposed: [bool; 2],
    pub(crate) input: Format,
    pub(crate) output: Format,
}

/// A matrix in the program's memory.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub address: u64,
    pub rows: u64,
    pub columns: u64,
    /// The elements of a column lie next to each other, and not those of a row.
    pub is_transposed: bool,
    pub format: Format,
}

impl Format {
    pub fn element(self) -> ElementType {
        match self {
            Format::F32 | Format::Tf32 => ElementType::F32,
            Format::F64 => ElementType::F64,
            Format::F16 => ElementType::F16,
            Format::Bf16 => ElementType::Bf16,
        }
    }

    pub fn size(self) -> u64 {
        self.element().size() as u64
    }
}

impl Matrix {
    pub fn range(&self) -> Range<u64> {
        self.address
            ..self
                .address
                .saturating_add((self.rows * self.columns).saturating_mul(self.format.size()))
    }

    pub fn address_of(&self, row: u64, column: u64) -> u64 {
        let index =
            if self.is_transposed { column * self.rows + row } else { row * self.columns + column };
        self.address + index * self.format.size()
    }
}

/// The values of one launch that a [`Product`] can name.
pub struct Values<'a> {
    pub launch: &'a PtxLaunch<'a>,
    /// The bytes of each argument in the launch's parameters.
    pub arguments: Vec<Range<usize>>,
}

impl<'a> Values<'a> {
    pub fn of(launch: &'a PtxLaunch<'a>) -> Values<'a> {
        let params = &launch.code.prepared.kernel().params;
        let offsets = warpguard_ptx::analysis::Layout::of(params).offsets;
        let arguments = offsets
            .iter()
            .zip(params)
            .map(|(start, param)| *start as usize..(start + param.size()) as usize);
        Values { launch, arguments: arguments.collect() }
    }

    fn bytes<const N: usize>(&self, Argument { index, offset }: Argument) -> Option<[u8; N]> {
        let argument = self.launch.params.get(self.arguments.get(usize::from(index))?.clone())?;
        argument.get(offset.into()..)?.first_chunk().copied()
    }

    pub fn pointer(&self, argument: Argument) -> Option<u64> {
        self.bytes(argument).map(u64::from_le_bytes)
    }

    /// `None` unless it is above 0, and fits an `int`.
    pub fn extent(&self, extent: Extent) -> Option<u64> {
        let along = |Dim3 { x, y, z }: Dim3, axis: u8| u64::from([x, y, z][usize::from(axis)]);
        let shape = self.launch.shape;
        let value = match extent {
            Extent::Argument(argument) => u32::from_le_bytes(self.bytes(argument)?).into(),
            Extent::Blocks(axis) => along(shape.grid, axis),
            Extent::Threads(axis) => along(shape.grid, axis) * along(shape.block, axis),
            Extent::Fixed(value) => value.into(),
        };
        (1..1 << 31).contains(&value).then_some(value)
    }
}

impl Product {
    /// A, B and C in one launch; `None` unless each is aligned and lies within a buffer, and C is apart from the others.
    pub(crate) fn matrices(&self, values: &Values, memory: &Layout) -> Option<[Matrix; 3]> {
        let ([m, n, k], [a, b, c]) =
            (self.extents.map(|extent| values.extent(extent)), self.pointers);
        let matrix =
            |pointer, rows: Option<u64>, columns: Option<u64>, is_transposed, format: Format| {
                let matrix = Matrix {
                    address: values.pointer(pointer)?,
                    rows: rows?,
                    columns: columns?,
                    is_transposed,
                    format,
                };
                let fits = memory.holds(matrix.address)
                    && matrix.range().end <= memory.buffer(matrix.address)?.end;
                (fits && matrix.address.is_multiple_of(format.size())).then_some(matrix)
            };
        let result = matrix(c, m, n, false, self.output)?;
        let is_apart = |input: &Matrix| {
            input.range().end <= result.address || result.range().end <= input.address
        };
        Some([
            matrix(a, m, k, self.transposed[0], self.input).filter(is_apart)?,
            matrix(b, k, n, self.transposed[1], self.input).filter(is_apart)?,
            result,
        ])
    }
}

const AXES: [&str; 3] = ["x", "y", "z"];

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Argument { index, offset: 0 } => write!(f, "arg{index}"),
            Argument { index, offset } => write!(f, "arg{index}+{offset}"),
        }
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Extent::Argument(argument) => argument.fmt(f),
            Extent::Blocks(axis) => write!(f, "grid.{}", AXES[usize::from(axis)]),
            Extent::Threads(axis) => write!(f, "threads.{}", AXES[usize::from(axis)]),
            Extent::Fixed(value) => value.fmt(f),
        }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Product { pointers: [a, b, c], extents: [m, n, k], transposed, input, output } = *self;
        let factor = |pointer, rows, columns, is_transposed| match is_transposed {
            true => format!("{pointer}[{columns}, {rows}]^T"),
            false => format!("{pointer}[{rows}, {columns}]"),
        };
        write!(
            f,
            "{output} {c}[{m}, {n}] = {input} {} * {}",
            factor(a, m, k, transposed[0]),
            factor(b, k, n, transposed[1])
        )
    }
}

fn parse_argument(text: &str) -> Option<Argument> {
    let numbers = text.strip_prefix("arg")?;
    let (index, offset) = numbers.split_once('+').unwrap_or((numbers, "0"));
    Some(Argument { index: index.parse().ok()?, offset: offset.parse().ok()? })
}

fn parse_extent(text: &str) -> Option<Extent> {
    let axis = |prefix| {
        AXES.iter().position(|axis| text.strip_prefix(prefix) == Some(axis)).map(|axis| axis as u8)
    };
    (axis("grid.").map(Extent::Blocks))
        .or(axis("threads.").map(Extent::Threads))
        .or(text.parse().ok().filter(|value| *value > 0).map(Extent::Fixed))
        .or(parse_argument(text).map(Extent::Argument))
}

impl FromStr for Product {
    type Err = String;

    fn from_str(text: &str) -> Result<Product, String> {
        const FORM: &str =
            "write it like `f32 arg2[grid.y, arg4] = f32 arg0[grid.y, arg3] * arg1[arg4, arg3]^T`";
        const MATRIX: &str = r"\s*([\w+]+)\s*\[\s*([\w+.]+)\s*,\s*([\w+.]+)\s*\]\s*(\^t|)\s*";
        let pattern = Regex::new(&format!(r"^\s*(\w+)\s{MATRIX}=\s*(\w+)\s{MATRIX}\*{MATRIX}$"))
            .expect("it is valid");
        let text = text.to_lowercase();
        let parts: [&str; 14] =
            pattern.captures(&text).ok_or(format!("this is no product; {FORM}"))?.extract().1;
        let format = |word: &str| {
            word.parse::<Format>()
                .map_err(|_| format!("`{word}` is none of f64, f32, tf32, f16 and bf16"))
        };
        // Gives the pointer, and the rows and columns after any transposition.
        let matrix = |at: usize| {
            let pointer = parse_argument(parts[at])
                .ok_or(format!("`{}` is no argument; {FORM}", parts[at]))?;
            let size = |word| {
                parse_extent(word)
                    .ok_or(format!("`{word}` is no size; give a number, argN, grid.x or threads.x"))
            };
            let (rows, columns, is_transposed) =
                (size(parts[at + 1])?, size(parts[at + 2])?, !parts[at + 3].is_empty());
            Ok::<_, String>((
                pointer,
                if is_transposed { [columns, rows] } else { [rows, columns] },
                is_transposed,
            ))
        };
        let ((c, [m, n], c_transposed), (a, [a_rows, k], a_transposed), (b, b_size, b_transposed)) =
            (matrix(1)?, matrix(6)?, matrix(10)?);
        if c_transposed {
            Err("the result can't be transposed; swap and transpose the factors".into())
        } else if a_rows != m || b_size != [k, n] {
            Err(format!(
                "the sizes don't match: the factors must have {m} by {k} and {k} by {n} elements, after any ^T"
            ))
        } else {
            let (input, output) = (format(parts[5])?, format(parts[0])?);
            Ok(Product {
                pointers: [a, b, c],
                extents: [m, n, k],
                transposed: [a_transposed, b_transposed],
                input,
                output,
            })
        }
    }
}

impl TryFrom<String> for Product {
    type Error = String;

    fn try_from(text: String) -> Result<Product, String> {
        text.parse()
    }
}

impl From<Product> for String {
    fn from(product: Product) -> String {
        product.to_string()
    }
}

#[test]
fn the_text_of_a_product_survives_a_round_trip() {
    let text = "f16 arg0+24[threads.y, 10] = bf16 arg1[arg3, threads.y]^T * arg2[arg3, 10]";
    let loose = text.to_uppercase().replace(", ", ",").replace(" * ", "*");
    assert_eq!(loose.parse::<Product>().unwrap().to_string(), text);
    assert!(text.replace("^T", "").parse::<Product>().unwrap_err().contains("don't match"));
}

//! ParTeCL's configuration: which values go into a program, and which come out.
//!
//! The program keeps its `main`, arguments and streams. Copies of its sources get a line after each
//! variable and a macro around each call that the configuration names, for any compiler.

mod parse;
mod rewrite;
mod shape;
mod syntax;
mod values;

pub(crate) use parse::Config;

use crate::batch::Results;
use crate::compile::{Sources, Toolchain, Unit};
use crate::{Error, Result};
use parse::{Field, Length, Origin};
use serde_json::Value;
use shape::{Number, Shape};
use std::path::Path;
use syntax::Node;
use values::InputValue;

/// The stack size of the thread that reads syntax trees, which nest as deeply as a chain of `else
/// if` is long.
const STACK: usize = 512 << 20;

/// How many elements a field has. `ByInput` and `ByResult` hold the index of the field that gives
/// the number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Count {
    One,
    Fixed(u32),
    ByInput(usize),
    ByResult(usize),
    Text,
}

/// An input or a result, with its type and length resolved.
struct TypedField {
    field: Field,
    shape: Shape,
    /// The result of [`Shape::leaves`], which every case needs.
    leaves: Vec<(String, Number, usize)>,
    count: Count,
}

/// A configuration, with the types that the program gives it.
pub struct Interface {
    inputs: Vec<TypedField>,
    results: Vec<TypedField>,
    reads_stdin: bool,
}

impl Interface {
    /// Reads a configuration for these sources. `folder` is a private one.
    pub fn read(config: &Path, sources: &Sources, folder: &Path) -> Result<Interface> {
        Config::read(config)?.apply(&sources.units(), folder).map(|applied| applied.0)
    }
}

impl Config {
    /// Resolves the configuration against the sources. Also returns the rewritten files to compile
    /// in place of `units`.
    pub fn apply(&self, units: &[Unit], folder: &Path) -> Result<(Interface, Vec<Unit>)> {
        let work = || {
            let clang = Toolchain::clang()?.with_headers(folder)?;
            let trees: Result<Vec<Node>> =
                units.iter().map(|unit| Node::of(unit, &clang)).collect();
            let trees = trees.map_err(|error| clang.check(folder).err().unwrap_or(error))?;
            let headers = self.headers(units, folder, &clang)?;
            let interface = self.resolve(&trees.iter().chain([&headers]).collect::<Vec<_>>())?;
            let units = rewrite::sources(&interface, &self.path, units, &trees, folder)?;
            Ok((interface, units))
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work);
            thread
                .map_err(|cause| Error::Target(cause.to_string()))?
                .join()
                .expect("it doesn't panic")
        })
    }

    fn headers(&self, units: &[Unit], folder: &Path, clang: &Toolchain) -> Result<Node> {
        let names =
            ["stddef.h", "stdint.h"].into_iter().chain(self.includes.iter().map(String::as_str));
        let mut unit = Unit::written(
            folder,
            "include.c",
            names.map(|name| format!("#include \"{name}\"\n")).collect::<String>(),
        )?;
        unit.flags = units[0].flags.clone();
        for beside in [&self.path].into_iter().chain(units.iter().map(|unit| &unit.path)) {
            unit.flags.extend(rewrite::quote_folder(beside));
        }
        Node::of(&unit, clang).map_err(|error| {
            Error::Input(format!("{}: `include:` fails; {error}", self.path.display()))
        })
    }

    fn resolve(&self, files: &[&Node]) -> Result<Interface> {
        let typed = |field: &Field, earlier: Option<usize>| {
            let at = |problem| Error::at(&self.path, field.line, problem);
            let find = |all: &[Field], name: &str| {
                let is_integer = |field: &Field| {
                    matches!(Shape::of(&field.ty, files), Ok(Shape::Number(Number::Integer { .. })))
                };
                all.iter().position(|other| {
                    other.name == name && other.length == Length::One && is_integer(other)
                })
            };
            let count = match (&field.length, earlier) {
                (Length::One, _) => Count::One,
                (Length::Text, _) => Count::Text,
                (Length::Fixed(count), _) => Count::Fixed(*count),
                (Length::Named(name), Some(earlier)) => Count::ByInput(
                    find(&self.inputs[..earlier], name)
                        .ok_or_else(|| at(format!("`{name}` is no earlier integer input")))?,
                ),
                (Length::Named(name), None) => find(&self.results, name)
                    .map(Count::ByResult)
                    .or(find(&self.inputs, name).map(Count::ByInput))
                    .ok_or_else(|| at(format!("`{name}` is no integer input or result")))?,
            };
            let shape = Shape::of(&field.ty, files).map_err(at)?;
            Ok(TypedField { field: field.clone(), leaves: shape.leaves(""), shape, count })
        };
        Ok(Interface {
            inputs: self
                .inputs
                .iter()
                .enumerate()
                .map(|(at, field)| typed(field, Some(at)))
                .collect::<Result<_>>()?,
            results: self.results.iter().map(|field| typed(field, None)).collect::<Result<_>>()?,
            reads_stdin: self.reads_stdin,
        })
    }
}

impl Interface {
    pub fn result_names(&self) -> Vec<&str> {
        self.results.iter().map(|typed| typed.field.name.as_str()).collect()
    }

    /// Whether this input gives the length of another field.
    fn is_length(&self, input: usize) -> bool {
        self.inputs.iter().chain(&self.results).any(|typed| typed.count == Count::ByInput(input))
    }

    /// Whether cases carry values for `watch.c`.
    pub fn has_values(&self) -> bool {
        self.inputs
            .iter()
            .enumerate()
            .any(|(at, typed)| !matches!(typed.field.origin, Origin::Argv(_)) || self.is_length(at))
    }

    /// Whether `< file` in a test file stands for the columns in that file. It does if the program
    /// reads no standard input.
    pub fn files_hold_values(&self) -> bool {
        !self.reads_stdin && !self.inputs.is_empty()
    }

    /// Converts a case's columns. Returns its arguments, and the bytes that `watch.c` reads before
    /// the program starts.
    pub fn arrange(
        &self,
        mut columns: &[Vec<u8>],
    ) -> std::result::Result<(Vec<Vec<u8>>, Vec<u8>), String> {
        let (mut arguments, mut values) = (Vec::new(), Vec::<Vec<InputValue>>::new());
        for (at, TypedField { field: Field { name, origin, .. }, shape, leaves, count }) in
            self.inputs.iter().enumerate()
        {
            let elements = match *count {
                Count::Fixed(count) => count as usize,
                Count::ByInput(input) => usize::try_from(values[input][0].0)
                    .map_err(|_| format!("the length of `{name}` is negative"))?,
                _ => 1,
            };
            let wanted = elements.saturating_mul(shape.numbers());
            let is_plain = matches!(origin, Origin::Argv(_)) && !self.is_length(at);
            // A case may leave out its last arguments.
            let texts =
                columns.split_off(..if is_plain && columns.is_empty() { 0 } else { wanted });
            let texts = texts.ok_or_else(|| {
                format!("`{name}` takes {wanted} values, and the line has {} left", columns.len())
            })?;
            if let Origin::Argv(index) = origin {
                for (at, text) in (index - 1..).zip(texts) {
                    arguments.resize(arguments.len().max(at + 1), Vec::new());
                    arguments[at] = text.clone();
                }
            }
            let numbers = leaves
                .iter()
                .flat_map(|(_, number, count)| std::iter::repeat_n(*number, *count))
                .cycle();
            let parse = |(text, number): (&Vec<u8>, Number)| values::require(name, text, number);
            values.push(match count {
                Count::Text if is_plain => Vec::new(),
                // The program reads an argument itself, and may be tested on one that is no number.
                _ if is_plain => {
                    let check =
                        |(text, number): (&Vec<u8>, _)| values::parse(name, text, number).map(drop);
                    texts.iter().zip(numbers).try_for_each(check).map(|()| Vec::new())?
                }
                Count::Text => {
                    texts[0].iter().chain(&[0]).map(|byte| ((*byte).into(), f64::NAN)).collect()
                }
                _ => texts.iter().zip(numbers).map(parse).collect::<std::result::Result<_, _>>()?,
            });
        }
        if let Some(extra) = columns.first() {
            return Err(format!(
                "the configuration has no input for `{}`",
                String::from_utf8_lossy(extra)
            ));
        }
        let pairs = values
            .iter()
            .flat_map(|input| [(input.len() as i64, 0.0)].into_iter().chain(input.iter().copied()));
        let bytes: Vec<u8> = pairs
            .flat_map(|(whole, real)| [whole.to_le_bytes(), real.to_le_bytes()])
            .flatten()
            .collect();
        let prefix = [&(bytes.len() as u64).to_le_bytes()[..], &bytes].concat();
        Ok((arguments, if self.has_values() { prefix } else { Vec::new() }))
    }

    /// Decodes the results that `watch.c` has written. A result that the case never reached is
    /// null.
    pub fn decode(&self, mut bytes: &[u8]) -> Results {
        let mut all: Results =
            self.results.iter().map(|typed| (typed.field.name.clone(), Value::Null)).collect();
        all.extend(std::iter::from_fn(|| {
            let mut word = || {
                bytes.split_off(..4)?.try_into().ok().map(|word| u32::from_le_bytes(word) as usize)
            };
            let (typed, elements) = (self.results.get(word()?)?, word()?);
            let mut values = (0..elements)
                .map(|_| value(&typed.shape, &mut bytes))
                .collect::<Option<Vec<_>>>()?;
            let value = match typed.count {
                Count::One => values.pop()?,
                Count::Text => {
                    let letters: Vec<u8> =
                        values.iter().filter_map(Value::as_i64).map(|code| code as u8).collect();
                    String::from_utf8(letters).map_or(values.into(), Value::String)
                }
                _ => values.into(),
            };
            Some((typed.field.name.clone(), value))
        }));
        all
    }
}

/// Takes one value of this shape off `bytes`. `None` if they end too early.
fn value(shape: &Shape, bytes: &mut &[u8]) -> Option<Value> {
    match shape {
        Shape::Array(inner, count) => (0..*count).map(|_| value(inner, bytes)).collect(),
        Shape::Struct(all) => {
            all.iter().map(|(name, member)| Some((name.clone(), value(member, bytes)?))).collect()
        }
        Shape::Number(_) => {
            let (kind, bits) = (
                *bytes.split_off_first()?,
                u64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?),
            );
            let real = f64::from_bits(bits);
            // The kinds are those of `watch.h`. A float keeps its own shortest spelling.
            Some(match kind {
                0 => Value::Null,
                64..128 if !real.is_finite() => real.to_string().to_lowercase().into(),
                68 => (real as f32).to_string().parse::<f64>().ok()?.into(),
                64..128 => real.into(),
                32..64 => (bits as i64).into(),
                _ => bits.into(),
            })
        }
    }
}

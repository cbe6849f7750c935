//! A C type as the numbers that it is made of.

use super::syntax::Node;

const MAX_LEAVES: usize = 4096;
const MAX_DEPTH: u32 = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Number {
    Integer {
        lowest: i64,
        highest: u64,
    },
    Float {
        bits: u32,
    },
    /// A plain `char`, which a test file gives as itself.
    Letter,
}

impl Number {
    /// The integer type that these words of C name. `long` has 32 bits, as on the device.
    fn integer(words: &[&str]) -> Number {
        let count = |word| words.iter().filter(|other| **other == word).count();
        let bits = match () {
            _ if count("_Bool") + count("bool") > 0 => {
                return Number::Integer { lowest: 0, highest: 1 };
            }
            _ if count("char") > 0 => 8,
            _ if count("short") > 0 => 16,
            _ if count("long") > 1 => 64,
            _ => 32,
        };
        match count("unsigned") {
            0 => Number::Integer {
                lowest: i64::MIN >> (64 - bits),
                highest: u64::MAX >> (65 - bits),
            },
            _ => Number::Integer { lowest: 0, highest: u64::MAX >> (64 - bits) },
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Shape {
    Number(Number),
    Array(Box<Shape>, usize),
    Struct(Vec<(String, Shape)>),
}

impl Shape {
    /// Resolves the type `name`, as the first of `files` that declares it does.
    pub fn of(name: &str, files: &[&Node]) -> Result<Shape, String> {
        let shape = TypeResolver { files }.named(name, 0)?;
        match shape.numbers() {
            0 => Err(format!("`{name}` holds no numbers")),
            1..0x100_0000 if shape.leaf_count() <= MAX_LEAVES => Ok(shape),
            _ => Err(format!("`{name}` is too large; it can have {MAX_LEAVES} members")),
        }
    }

    /// How many numbers the type holds in all.
    pub fn numbers(&self) -> usize {
        match self {
            Shape::Number(_) => 1,
            Shape::Array(inner, count) => inner.numbers().saturating_mul(*count),
            Shape::Struct(all) => {
                all.iter().fold(0, |sum, member| member.1.numbers().saturating_add(sum))
            }
        }
    }

    /// Whether the type is a number, or an array with no struct in it.
    fn is_flat(&self) -> bool {
        match self {
            Shape::Array(inner, _) => inner.is_flat(),
            other => matches!(other, Shape::Number(_)),
        }
    }

    fn leaf_count(&self) -> usize {
        match self {
            Shape::Array(inner, count) if !inner.is_flat() => inner.leaf_count() * count,
            Shape::Struct(all) => all.iter().map(|member| member.1.leaf_count()).sum(),
            _ => 1,
        }
    }

    /// The runs of numbers of one type. Each has the C expression for its first number, appended to
    /// `path`, then their type and their count.
    pub fn leaves(&self, path: &str) -> Vec<(String, Number, usize)> {
        match self {
            Shape::Number(number) => vec![(path.into(), *number, 1)],
            Shape::Array(inner, count) if inner.is_flat() => {
                let (path, number, each) = inner.leaves(&format!("{path}[0]")).remove(0);
                vec![(path, number, each * count)]
            }
            Shape::Array(inner, count) => {
                (0..*count).flat_map(|at| inner.leaves(&format!("{path}[{at}]"))).collect()
            }
            Shape::Struct(all) => all
                .iter()
                .flat_map(|(name, member)| member.leaves(&format!("{path}.{name}")))
                .collect(),
        }
    }
}

struct TypeResolver<'a> {
    files: &'a [&'a Node],
}

impl TypeResolver<'_> {
    fn named(&self, name: &str, depth: u32) -> Result<Shape, String> {
        if depth > MAX_DEPTH || name.contains(['*', '(']) {
            return Err(format!(
                "`{name}` can't be an input or a result; numbers, arrays and named structs can"
            ));
        }
        if let Some((element, rest)) = name.split_once('[') {
            let (count, rest) = rest.split_once(']').unwrap_or_default();
            let count = count.parse().map_err(|_| format!("`{name}` has no fixed length"))?;
            return Ok(Shape::Array(
                self.named(&format!("{element}{rest}"), depth + 1)?.into(),
                count,
            ));
        }
        let words: Vec<&str> =
            name.split_whitespace().filter(|word| !["const", "volatile"].contains(word)).collect();
        let integer = |word: &&str| {
            ["signed", "unsigned", "char", "short", "int", "long", "_Bool", "bool"].contains(word)
        };
        let unknown = || format!("there is no type `{name}`; name its header with `include:`");
        match words[..] {
            ["char"] => Ok(Shape::Number(Number::Letter)),
            ["float"] => Ok(Shape::Number(Number::Float { bits: 32 })),
            ["double"] | ["long", "double"] => Ok(Shape::Number(Number::Float { bits: 64 })),
            ["enum", _] => Ok(Shape::Number(Number::Integer {
                lowest: i32::MIN.into(),
                highest: u32::MAX.into(),
            })),
            _ if words.iter().all(integer) => Ok(Shape::Number(Number::integer(&words))),
            ["struct" | "union", tag] => {
                let mut all = self.files.iter().flat_map(|file| file.all());
                self.record(
                    all.find(|node| node.complete_definition && node.name == tag)
                        .ok_or_else(unknown)?,
                    depth,
                )
            }
            [alias] => {
                let is_it = |node: &&Node| node.kind == "TypedefDecl" && node.name == alias;
                let (file, alias) = self
                    .files
                    .iter()
                    .find_map(|file| Some((file, file.inner.iter().find(is_it)?)))
                    .ok_or_else(unknown)?;
                // A struct with no tag is known only by its ID.
                let target = alias
                    .all()
                    .filter(|node| node.kind == "RecordType")
                    .find_map(|node| node.referenced_decl.as_ref());
                match target.and_then(|target| {
                    file.all().find(|node| node.id == target.id && node.complete_definition)
                }) {
                    Some(record) if !alias.plain_type().contains(['[', '*']) => {
                        self.record(record, depth)
                    }
                    _ => self.named(alias.type_name(), depth + 1),
                }
            }
            _ => Err(unknown()),
        }
    }

    fn record(&self, record: &Node, depth: u32) -> Result<Shape, String> {
        let member = |field: &Node| match field.is_bitfield
            || record.tag_used == "union"
            || field.name.is_empty()
        {
            true => Err(format!(
                "`{}` is a bit-field, has no name or is in a union, so it has no one value",
                field.name
            )),
            false => Ok((field.name.clone(), self.named(field.type_name(), depth + 1)?)),
        };
        record
            .inner
            .iter()
            .filter(|field| field.kind == "FieldDecl")
            .map(member)
            .collect::<Result<_, _>>()
            .map(Shape::Struct)
    }
}

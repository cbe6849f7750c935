//! TOML values that know their line, so that every check can say where it failed.
//!
//! The keys and words that a format defines match in any letter case. Users' own names don't.

use crate::suggest;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A TOML file, or a file that it names, is missing or wrong. Lines count from 1.
#[derive(Debug, thiserror::Error)]
#[error("{}{}: {message}", path.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct Error {
    pub path: PathBuf,
    pub line: Option<u32>,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Error> for warpguard_error::Error {
    fn from(error: Error) -> Self {
        Self::Input(error.to_string())
    }
}

/// A number as the file writes it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Number {
    /// Wide enough for both `i64` and `u64`.
    Int(i128),
    Float(f64),
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Number::Int(value) => value as f64,
            Number::Float(value) => value,
        }
    }
}

/// A parsed TOML file, with its path and text for error messages.
pub struct Document<'a> {
    path: &'a Path,
    text: &'a str,
    root: Spanned<DeValue<'a>>,
}

impl<'a> Document<'a> {
    pub fn parse(path: &'a Path, text: &'a str) -> Result<Self> {
        let table = DeTable::parse(text).map_err(|error| {
            let line = error.span().map(|span| line_of(text, span.start));
            let culprit = line.and_then(|line| text.lines().nth(line as usize - 1));
            let remedy = match culprit {
                Some(culprit) if culprit.contains('\\') => "; write paths with `/`",
                Some(culprit) if culprit.contains(['“', '”', '‘', '’']) => {
                    "; use straight quotes"
                }
                Some(culprit) if culprit.contains('\u{a0}') => "; retype the no-break space",
                _ => "",
            };
            let message = format!("this is not valid TOML: {}{remedy}", error.message());
            Error { path: path.to_owned(), line, message }
        })?;
        let root = Spanned::new(0..0, DeValue::Table(table.into_inner()));
        Ok(Document { path, text, root })
    }

    /// The top-level table. `name` is what messages call the file, such as "the workload".
    pub fn root(&self, name: &'static str) -> Node<'_> {
        Node { document: self, key: name, value: &self.root }
    }
}

fn line_of(text: &str, offset: usize) -> u32 {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() as u32 + 1
}

/// A value and its key. An item of an array has the array's key.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    document: &'a Document<'a>,
    pub key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Node<'a> {
    /// An error at this value's line.
    pub fn error(self, message: impl Into<String>) -> Error {
        let line = Some(line_of(self.document.text, self.value.span().start));
        Error { path: self.document.path.to_owned(), line, message: message.into() }
    }

    /// The error for a value of the wrong kind. `wanted` describes the right kind.
    pub fn expected(self, wanted: &str) -> Error {
        let found = match self.value.get_ref() {
            DeValue::Table(_) => "a table".to_owned(),
            DeValue::Array(_) => "a list".to_owned(),
            _ => format!("{:.40}", self.document.text.get(self.value.span()).unwrap_or("this")),
        };
        self.error(format!("`{}` takes {wanted}, not {found}", self.key))
    }

    pub fn is_table(self) -> bool {
        self.value.get_ref().is_table()
    }

    pub fn is_array(self) -> bool {
        self.value.get_ref().is_array()
    }

    /// A table's values, in the order of the file.
    pub fn entries(self) -> Result<Vec<Node<'a>>> {
        let table = self.value.get_ref().as_table().ok_or_else(|| self.expected("a table"))?;
        let mut entries = Vec::from_iter(table.iter().map(|(key, value)| Node {
            key: key.get_ref(),
            value,
            ..self
        }));
        entries.sort_by_key(|entry| entry.value.span().start);
        Ok(entries)
    }

    /// Refuses a file whose `version` is above `latest`. A later version may have new keys, so call
    /// this before [`allow`](Self::allow).
    pub fn allow_versions(self, latest: u64) -> Result<()> {
        match self.get("version") {
            Some(node) if node.integer(1..=u64::MAX)? > latest => Err(node.error(format!(
                "this warpguard reads {} up to version {latest}; upgrade warpguard",
                self.key
            ))),
            _ => Ok(()),
        }
    }

    /// Checks that this is a table with no keys but these, and none of them twice.
    pub fn allow(self, keys: &[&str]) -> Result<()> {
        let mut seen = Vec::new();
        for entry @ Node { key, .. } in self.entries()? {
            let known =
                keys.iter().find(|known| known.eq_ignore_ascii_case(key)).ok_or_else(|| {
                    entry.error(format!("unknown key `{key:.80}`; {}", suggest(key, keys)))
                })?;
            if seen.contains(known) {
                return Err(entry.error(format!(
                    "`{known}` is given twice, in two spellings; use only one of them"
                )));
            }
            seen.push(known);
        }
        Ok(())
    }

    /// The value of a table's key, in any letter case.
    pub fn get(self, key: &'a str) -> Option<Node<'a>> {
        let mut entries = self.value.get_ref().as_table()?.iter();
        let (_, value) = entries.find(|known| known.0.get_ref().eq_ignore_ascii_case(key))?;
        Some(Node { key, value, ..self })
    }

    /// The value of a required key. If it is missing, the error shows `example` as its value.
    pub fn require(self, key: &'a str, example: &str) -> Result<Node<'a>> {
        let missing =
            || self.error(format!("`{key}` is missing; add it, as in `{key} = {example}`"));
        self.get(key).ok_or_else(missing)
    }

    /// Converts the value of an optional key with `read`. `None` if the key is absent.
    pub fn read<T>(self, key: &'a str, read: impl FnOnce(Self) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// An array's items. Any other value counts as an array of one.
    pub fn items(self) -> Vec<Node<'a>> {
        match self.value.get_ref().as_array() {
            Some(array) => array.iter().map(|value| Node { value, ..self }).collect(),
            None => vec![self],
        }
    }

    pub fn as_string(self) -> Option<&'a str> {
        self.value.get_ref().as_str()
    }

    pub fn string(self) -> Result<&'a str> {
        self.as_string().ok_or_else(|| self.expected("text in quotes"))
    }

    /// A string that is one of the format's keywords, trimmed and in lower case.
    pub fn word(self) -> Result<String> {
        self.string().map(|text| text.trim().to_ascii_lowercase())
    }

    /// A path, which the file gives relative to its own folder.
    pub fn path(self) -> Result<PathBuf> {
        Ok(self.document.path.parent().unwrap_or(Path::new("")).join(self.string()?))
    }

    /// The error for a file that this value names.
    pub fn unreadable(self, path: &Path, cause: &io::Error) -> Error {
        let remedy = match cause.kind() {
            io::ErrorKind::NotFound => "; paths are relative to this file's folder, and use `/`",
            _ => "",
        };
        self.error(format!("can't read {}: {cause}{remedy}", path.display()))
    }

    pub fn boolean(self) -> Result<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.expected("true or false"))
    }

    /// An integer or a float. `true` and `false` count as 1 and 0.
    pub fn number(self) -> Result<Number> {
        let number = match self.value.get_ref() {
            DeValue::Integer(n) => {
                i128::from_str_radix(n.as_str(), n.radix()).ok().map(Number::Int)
            }
            DeValue::Float(n) => n.as_str().parse().ok().map(Number::Float),
            DeValue::Boolean(flag) => Some(Number::Int((*flag).into())),
            _ => None,
        };
        number.ok_or_else(|| self.expected("a number"))
    }

    /// A whole number within `range`.
    pub fn integer(self, range: RangeInclusive<u64>) -> Result<u64> {
        match self.number() {
            Ok(Number::Int(value)) => u64::try_from(value).ok().filter(|n| range.contains(n)),
            _ => None,
        }
        .ok_or_else(|| match *range.end() {
            u64::MAX => self.expected(&format!("a whole number from {}", range.start())),
            end => self.expected(&format!("a whole number from {} to {end}", range.start())),
        })
    }
}

//! ParTeCL's configuration file.

use crate::lines::Lines;
use crate::{Error, Result};
use regex::Regex;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

const MAX_SIZE: u64 = 1 << 20;
const MAX_FIELDS: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Length {
    One,
    Fixed(u32),
    /// The value of another input or result.
    Named(String),
    /// A `char *`.
    Text,
}

/// Where in the program an input goes, or a result comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Origin {
    /// An input that is an argument, with its index in `argv`.
    Argv(usize),
    Variable(String),
    /// The value that this function returns.
    Return(String),
    /// The function, and the argument's index from 0.
    Argument(String, usize),
}

/// An `input:` or `result:` line.
#[derive(Debug, Clone)]
pub(super) struct Field {
    pub line: u64,
    pub ty: String,
    pub name: String,
    pub length: Length,
    pub origin: Origin,
}

#[derive(Debug, Default)]
pub(crate) struct Config {
    pub(super) path: PathBuf,
    pub(super) inputs: Vec<Field>,
    pub(super) results: Vec<Field>,
    pub(super) includes: Vec<String>,
    pub(super) reads_stdin: bool,
}

static FIELD: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)^ (?<ty> [A-Za-z_][\w\s]*? ) (?: \s* (?<pointer> \* ) \s* | \s+ ) (?<name> [A-Za-z_]\w* )
        \s* (?: \[ \s* (?<length> \w+ ) \s* \] )?
        (?: \s+ (?<index> \d+ ) | \s+ (?i:variable) \s*:\s* (?<variable> \w+ )
          | \s+ (?i:function) \s*:\s* (?<function> \w+ ) \s+ (?i: RET | ARG \s* (?<argument> \d+ ) ) )? $";
    Regex::new(pattern).expect("it is valid")
});

impl Config {
    pub fn read(path: &Path) -> Result<Config> {
        let bytes = warpguard_input::read(path, MAX_SIZE).map_err(Error::file(path))?;
        let mut lines = Lines::new(std::io::Cursor::new(bytes));
        let mut config = Config { path: path.into(), ..Config::default() };
        loop {
            let line = lines
                .next()
                .map(|line| line.map(|line| String::from_utf8_lossy(line).into_owned()));
            let at = |problem| Error::at(path, lines.number, problem);
            let Some(line) = line.map_err(at)? else { break };
            config
                .add(line.split("//").next().unwrap_or_default().trim(), lines.number)
                .map_err(at)?;
        }
        Ok(config)
    }

    fn add(&mut self, text: &str, line: u64) -> std::result::Result<(), String> {
        if text.is_empty() || text.starts_with('#') {
            return Ok(());
        }
        let (directive, rest) =
            text.split_once(':').ok_or("expected a directive, such as `input: int a 1`")?;
        let (directive, rest) = (directive.trim(), rest.trim());
        let (fields, is_input, form) = match directive.to_lowercase().as_str() {
            "input" => {
                (&mut self.inputs, true, "`input: TYPE NAME ARGV_INDEX` or `input: TYPE NAME[N]`")
            }
            "result" => (
                &mut self.results,
                false,
                "`result: TYPE NAME` and then `variable: V`, `function: F RET` or `function: F ARG K`",
            ),
            "stdin" => {
                self.reads_stdin = true;
                return Ok(());
            }
            "include" => {
                self.includes.push(rest.trim_matches(['"', '<', '>']).into());
                return Ok(());
            }
            _ => {
                return Err(format!(
                    "there is no directive `{directive}`; {}",
                    warpguard_input::suggest(directive, &["input", "stdin", "result", "include"])
                ));
            }
        };
        let parts = FIELD.captures(rest).ok_or(format!("expected {form}"))?;
        let part = |name| parts.name(name).map(|found| found.as_str().to_owned());
        let count = |text: String| {
            text.parse()
                .ok()
                .filter(|index| (1..=4096).contains(index))
                .ok_or("arguments count from 1, up to 4096")
        };
        let name = parts["name"].to_owned();
        let origin =
            match (is_input, part("index"), part("variable"), part("function"), part("argument")) {
                (true, Some(index), ..) => Origin::Argv(count(index)?),
                (true, _, None, None, _) => Origin::Variable(name.clone()),
                (false, _, Some(variable), ..) => Origin::Variable(variable),
                (false, _, _, Some(function), None) => Origin::Return(function),
                (false, _, _, Some(function), Some(index)) => {
                    Origin::Argument(function, count(index)? - 1)
                }
                _ => return Err(format!("expected {form}")),
            };
        let words: Vec<&str> =
            parts["ty"].split_whitespace().filter(|word| *word != "const").collect();
        let length = match part("length") {
            Some(text) if text.starts_with(|letter: char| letter.is_ascii_digit()) => {
                Length::Fixed(
                    text.parse()
                        .ok()
                        .filter(|length| *length < 1 << 24)
                        .ok_or("an array can have 16 million elements")?,
                )
            }
            Some(other) => Length::Named(other),
            None if part("pointer").is_some() && words == ["char"] => Length::Text,
            None => Length::One,
        };
        let same_index =
            |other: &Field| matches!(origin, Origin::Argv(_)) && other.origin == origin;
        if let Some(twin) = fields.iter().find(|other| other.name == name || same_index(other)) {
            return Err(format!("line {} has the same name or argument", twin.line));
        }
        if fields.len() == MAX_FIELDS {
            return Err(format!(
                "a configuration can have {MAX_FIELDS} inputs, and as many results"
            ));
        }
        fields.push(Field { line, ty: words.join(" "), name, length, origin });
        Ok(())
    }
}

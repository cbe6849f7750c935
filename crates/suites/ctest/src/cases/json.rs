//! Cases as JSON Lines.

use super::{CaseDraft, Lines, Problem, Source, data, exit_code, labels, require_utf8};
use crate::batch::{Expected, Labels, Results};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::collections::HashSet;

const KEYS: [&str; 8] =
    ["id", "args", "stdin", "stdin_hex", "stdout", "stdout_hex", "exit", "results"];

pub(super) struct Objects(pub Lines);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a case")]
struct Object {
    id: Option<Value>,
    args: Option<Vec<Value>>,
    stdin: Option<String>,
    stdin_hex: Option<String>,
    stdout: Option<String>,
    stdout_hex: Option<String>,
    exit: Option<i64>,
    results: Option<Results>,
    #[serde(skip)]
    labels: Labels,
}

/// An ID or an argument as text. A float has several spellings, so only whole numbers may be
/// written without quotes.
fn word(key: &str, value: Value) -> Result<String, Problem> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        other => Err(format!("`{key}` has {other}; put it in quotes")),
    }
}

/// The keys and values of a line, in their order and with any repeats.
struct Entries(Vec<(String, Value)>);

impl<'de> Visitor<'de> for Entries {
    type Value = Vec<(String, Value)>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a case")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self.0)
    }
}

/// The slow parser, for a line that the derived one has refused. Such a line may have labels, or
/// keys in another letter case.
fn parse_with_labels(line: &[u8]) -> Result<Object, Problem> {
    require_utf8(line)?;
    let mut reader = serde_json::Deserializer::from_slice(line);
    let entries = reader
        .deserialize_map(Entries(Vec::new()))
        .and_then(|entries| reader.end().map(|()| entries));
    let entries =
        entries.map_err(|error| error.to_string().replace(" at line 1 column ", ", at column "))?;
    let (mut ours, mut labels, mut seen) = (Results::new(), Labels::new(), HashSet::new());
    for (key, value) in entries {
        let lower = key.trim().to_ascii_lowercase();
        if !seen.insert(lower.clone()) {
            return Err(format!("it has `{key:.80}` twice; keep one"));
        } else if KEYS.contains(&lower.as_str()) {
            ours.insert(lower, value);
        } else {
            labels::check("key", &key, &KEYS)?;
            let is_ours = |inner: &&String| KEYS[1..].contains(&inner.to_lowercase().as_str());
            if let Some(inner) = value.as_object().and_then(|all| all.keys().find(is_ours)) {
                return Err(format!(
                    "`{inner}` would not count inside `{key:.80}`; make it a key of the case itself"
                ));
            }
            labels.push((key, value));
        }
    }
    let object = Object::deserialize(&ours).map_err(|error| explain(&ours, &error))?;
    Ok(Object { labels, ..object })
}

fn explain(object: &Results, error: &serde_json::Error) -> Problem {
    let is_wrong = |(key, value): &(&String, &Value)| {
        Object::deserialize(serde_json::json!({*key: value})).is_err()
    };
    let Some((key, _)) = object.iter().find(is_wrong) else { return error.to_string() };
    let kind = match key.as_str() {
        "args" => "a list, such as [\"3\", \"4\"]",
        "exit" => "a whole number without quotes",
        "results" => "an object",
        _ => "text in quotes",
    };
    format!("`{key}` takes {kind}")
}

impl Source for Objects {
    fn read(&mut self, draft: &mut CaseDraft) -> Result<bool, Problem> {
        let parse = |line: &[u8]| {
            match line.trim_ascii_start().starts_with(b"{") {
            true => serde_json::from_slice::<Object>(line).or_else(|_| parse_with_labels(line)),
            false => Err("expected a JSON object on each line; for a table, add --format csv; --record-size and --config choose other formats".into()),
        }
        };
        let object = self.0.next().and_then(|line| line.map(parse).transpose());
        draft.line = self.0.number;
        let Some(object) = object? else { return Ok(false) };
        draft.labels = object.labels;
        draft.id = object.id.map(|id| word("id", id)).transpose()?;
        for argument in object.args.into_iter().flatten() {
            draft.argument(word("args", argument)?.as_bytes())?;
        }
        let either = |name, text: Option<String>, hex: Option<String>| {
            data(name, text.map(Into::into), hex.as_deref().map(str::as_bytes))
        };
        draft.stdin = either("stdin", object.stdin, object.stdin_hex)?.unwrap_or_default();
        draft.expected = Expected {
            stdout: either("stdout", object.stdout, object.stdout_hex)?,
            exit: object.exit.map(exit_code).transpose()?,
            results: object.results.filter(|results| !results.is_empty()),
        };
        Ok(true)
    }
}

//! Reads the hardware's raw failure rates. docs/assessment.md describes the file.

use crate::plan::one_of;
use std::path::Path;
use warpguard_error::{Error, Result};
use warpguard_fault::{Duration, Group};
use warpguard_input::read_text;
use warpguard_input::toml::{self, Document, Node};
use warpguard_results::{RawRate, RawRates};

const VERSION: u64 = 1;
/// One failure an hour.
const MOST_FIT: f64 = 1e9;

pub fn read_rates(path: &Path) -> Result<RawRates> {
    let text = read_text(path).map_err(Error::input(path))?;
    let document = Document::parse(path, &text)?;
    let root = document.root("the rates");
    root.allow_versions(VERSION)?;
    root.allow(&["version", "watchdog", "rate"])?;
    let tables = root.get("rate").map(Node::items).filter(|tables| !tables.is_empty());
    let tables = tables.ok_or_else(|| root.error("there is no rate; add a `[[rate]]` table"))?;
    Ok(RawRates {
        rates: tables.into_iter().map(rate).collect::<toml::Result<_>>()?,
        has_watchdog: root.read("watchdog", Node::boolean)?.unwrap_or(false),
    })
}

fn rate(table: Node) -> toml::Result<RawRate> {
    table.allow(&["name", "group", "duration", "fit"])?;
    let group = one_of(table.require("group", "\"gp\"")?, Group::ALL, "")?;
    let duration = |node| {
        Ok(match one_of(node, &["transient", "permanent", "intermittent"], "")? {
            "transient" => Duration::Transient,
            "permanent" => Duration::Permanent,
            _ => Duration::Intermittent(0),
        })
    };
    let node = table.require("fit", "100")?;
    let fit = Some(node.number()?.to_f64()).filter(|fit| *fit > 0.0 && *fit <= MOST_FIT);
    let name = table.read("name", Node::string)?.filter(|name| !name.is_empty());
    if name == Some("total") {
        return Err(
            table.error("`total` is the name of the rows that sum the others; choose another")
        );
    }
    Ok(RawRate {
        name: name.map_or(group.to_string(), str::to_owned),
        group,
        duration: table.read("duration", duration)?.unwrap_or_default(),
        fit: fit
            .ok_or_else(|| node.expected("the failures in 10⁹ hours, above 0 and at most 1e9"))?,
    })
}

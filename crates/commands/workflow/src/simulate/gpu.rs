//! Reads the description of a modelled GPU. docs/scheduler-model.md describes the file.

use std::path::Path;
use warpguard_error::{Error, Result};
use warpguard_input::read_text;
use warpguard_input::toml::{Document, Node};
use warpguard_simulate::Gpu;

type Parsed<T> = warpguard_input::toml::Result<T>;

/// The format version that this release reads.
const VERSION: u64 = 1;
const KNOWN: [(&str, &str); 4] = [
    ("gtx1050ti", include_str!("gtx1050ti.toml")),
    ("xavier-nx", include_str!("xavier-nx.toml")),
    ("h100", include_str!("h100.toml")),
    ("h200", include_str!("h200.toml")),
];
const KEYS: [&str; 14] = [
    "version",
    "name",
    "sms",
    "threads",
    "registers",
    "shared_bytes",
    "blocks",
    "cores",
    "clock_mhz",
    "bandwidth_gb_s",
    "instruction_cycles",
    "block_us",
    "launch_us",
    "claim_us",
];

/// Reads a GPU's description. `name` is that of a built-in GPU, or a file.
pub fn read_gpu(name: &Path) -> Result<Gpu> {
    let text = match KNOWN.iter().find(|known| name.as_os_str().eq_ignore_ascii_case(known.0)) {
        Some((_, text)) => (*text).to_owned(),
        None => read_text(name).map_err(|error| {
            let known = KNOWN.map(|known| known.0).join(", ");
            Error::Input(format!(
                "--gpu {}: {error}; give a file, or one of {known}",
                name.display()
            ))
        })?,
    };
    let document = Document::parse(name, &text)?;
    Ok(gpu(document.root("the GPU"), name)?)
}

fn gpu(root: Node, file: &Path) -> Parsed<Gpu> {
    root.allow_versions(VERSION)?;
    root.allow(&KEYS)?;
    let count = |key, example, least, most| root.require(key, example)?.integer(least..=most);
    let number = |node: Node, least: f64| {
        let value = Some(node.number()?.to_f64()).filter(|value| (least..=1e6).contains(value));
        value.ok_or_else(|| node.expected(&format!("a number from {least} to 1000000")))
    };
    let stem = || file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    Ok(Gpu {
        name: root.read("name", Node::string)?.map_or_else(stem, str::to_owned),
        sms: count("sms", "6", 2, 1024)? as u32,
        threads: count("threads", "2048", 32, 1 << 16)?,
        registers: count("registers", "65536", 256, 1 << 24)?,
        shared_bytes: count("shared_bytes", "98304", 0, 1 << 30)?,
        blocks: count("blocks", "32", 1, 256)?,
        cores: count("cores", "128", 1, 1 << 16)?,
        clock_mhz: number(root.require("clock_mhz", "1400")?, 1.0)?,
        bandwidth_gb_s: number(root.require("bandwidth_gb_s", "112")?, 0.01)?,
        instruction_cycles: root
            .read("instruction_cycles", |node| number(node, 1.0))?
            .unwrap_or(8.0),
        block_us: root.read("block_us", |node| number(node, 0.0))?.unwrap_or(1.0),
        launch_us: number(root.require("launch_us", "6")?, 0.0)?,
        claim_us: root.read("claim_us", |node| number(node, 0.0))?.unwrap_or(0.0),
    })
}

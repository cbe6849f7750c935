//! Reads a plan: a choice of protection for each kernel or layer. docs/protection.md describes the file.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;
use warpguard_device::{ElementType, Tolerance};
use warpguard_error::{Error, Result};
use warpguard_input::read_text;
use warpguard_input::toml::{Document, Node};
use warpguard_protect::{
    Choice, CpuCopies, Kernels, PlanEntry, Policy, Redundancy, Scheme, Sphere, Vote, kernel_filter,
};

type Parsed<T> = warpguard_input::toml::Result<T>;

mod write;

pub use write::write;

/// The newest format version. Only plans of layers need it, so others are written as version 1.
const VERSION: u64 = 2;

const KEYS: [&str; 14] = [
    "version",
    "kernel",
    "layer",
    "vote",
    "retries",
    "eager",
    "guard",
    "clamp",
    "cpu_copies",
    "rtol",
    "atol",
    "dtype",
    "deterministic",
    "allow_uncovered",
];

pub fn read_plan(path: &Path) -> Result<Policy> {
    if path.is_dir() {
        let (shown, inner) = (path.display(), path.join(crate::out_folder::PLAN));
        return Err(Error::Input(format!(
            "{shown} is a folder; give its plan, {}",
            inner.display()
        )));
    }
    let text = read_text(path).map_err(Error::input(path))?;
    let document = Document::parse(path, &text)?;
    Ok(policy(document.root("the plan"))?)
}

fn policy(root: Node) -> Parsed<Policy> {
    let mut policy = Policy::of(Kernels::Plan(entries(root)?));
    let pattern = |node: Node| match kernel_filter(Some(node.string()?)) {
        Ok(_) => node.string().map(str::to_owned),
        Err(error) => Err(node.error(error.to_string())),
    };
    policy.vote = root.read("vote", |node| one_of(node, Vote::ALL, ""))?.unwrap_or(policy.vote);
    policy.retries = root
        .read("retries", |node| node.integer(0..=100))?
        .map_or(policy.retries, |count| count as u32);
    policy.eager = root.read("eager", Node::boolean)?.unwrap_or(false);
    policy.guard = root.read("guard", Node::boolean)?.unwrap_or(false);
    policy.clamp = root.read("clamp", Node::boolean)?.unwrap_or(false);
    policy.cpu_copies = root
        .read("cpu_copies", |node| one_of(node, CpuCopies::ALL, ""))?
        .unwrap_or(policy.cpu_copies);
    policy.tolerance = Tolerance {
        rtol: root.read("rtol", non_negative)?.unwrap_or(0.0),
        atol: root.read("atol", non_negative)?.unwrap_or(0.0),
        dtype: root.read("dtype", |node| one_of(node, &ElementType::ALL, ""))?,
        top_k: None,
    };
    policy.deterministic = root.read("deterministic", pattern)?;
    policy.allow_uncovered = root.read("allow_uncovered", pattern)?;
    Ok(policy)
}

fn non_negative(node: Node) -> Parsed<f64> {
    let value = Some(node.number()?.to_f64()).filter(|value| value.is_finite() && *value >= 0.0);
    value.ok_or_else(|| node.expected("a number that is 0 or more"))
}

fn entries(root: Node) -> Parsed<Vec<PlanEntry>> {
    root.allow_versions(VERSION)?;
    root.allow(&KEYS)?;
    let (mut entries, mut names) = (Vec::new(), HashSet::new());
    let (tables, is_layer) = match (root.get("kernel"), root.get("layer")) {
        (None, None) => return Err(root.error("the plan is empty; add a `[[kernel]]` table")),
        (Some(_), Some(layers)) => {
            return Err(layers.error("a plan has either kernels or layers; remove one kind"));
        }
        (Some(kernels), None) => (kernels, false),
        (None, Some(layers)) => (layers, true),
    };
    for table in tables.items() {
        let keys = ["name", "protect", "scheme", "sphere", "bound", "product", "code"];
        table.allow(if is_layer { &keys[..3] } else { &keys })?;
        let name = table.require("name", "\"matmul\"")?;
        if !names.insert(name.string()?) {
            return Err(name.error(format!(
                "the plan has this {} twice; remove one",
                if is_layer { "layer" } else { "kernel" }
            )));
        }
        let protect = table.require("protect", "\"dmr\"")?;
        let protect = match protect.word()? == "none" {
            true => None,
            false => Some(one_of(protect, Redundancy::ALL, ", none")?),
        };
        let scheme =
            table.read("scheme", |node| one_of(node, Scheme::ALL, ""))?.unwrap_or(Scheme::Auto);
        let sphere =
            table.read("sphere", |node| one_of(node, Sphere::ALL, ""))?.unwrap_or(Sphere::All);
        let bound = table.read("bound", non_negative)?.map(|bound| (bound as f32).into());
        let product = table.read("product", |node| {
            node.string()?.parse().map_err(|why: String| node.error(why))
        })?;
        let lacks = |has: fn(Redundancy) -> bool| protect.is_some_and(|protect| !has(protect));
        for (name, is_foreign, kinds) in [
            ("scheme", lacks(Redundancy::has_replicas), "dmr and tmr"),
            ("sphere", lacks(Redundancy::has_replicas), "dmr and tmr"),
            ("bound", lacks(Redundancy::takes_bound), "range"),
            ("product", lacks(|protect| protect == Redundancy::Checksum), "checksum"),
        ] {
            if let Some(key) = table.get(name).filter(|_| is_foreign) {
                return Err(key.error(format!("`{name}` is for {kinds} only; remove it")));
            }
        }
        let choice = protect.map(|protect| match protect.has_replicas() {
            true => Choice { sphere, ..Choice::new(protect, scheme) },
            false => Choice { bound, product, ..Choice::new(protect, scheme) },
        });
        let hash = |node: Node| {
            u64::from_str_radix(node.string()?, 16)
                .map_err(|_| node.expected("the hash that `harden` wrote; or remove it"))
        };
        let code = table.read("code", hash)?;
        entries.push(PlanEntry { name: name.string()?.to_owned(), is_layer, choice, code });
    }
    Ok(entries)
}

/// Reads one of `all` by its name. `also` is appended to the list of names in the error message.
pub(crate) fn one_of<T: Display + Copy>(node: Node, all: &[T], also: &str) -> Parsed<T> {
    let (text, names) = (node.word()?, all.iter().map(T::to_string).collect::<Vec<_>>());
    let found = names.iter().position(|name| *name == text);
    found
        .map(|at| all[at])
        .ok_or_else(|| node.expected(&format!("one of {}{also}", names.join(", "))))
}

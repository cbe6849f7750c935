//! Writes the plan that `harden` has found, for people to read and edit.

use super::VERSION;
use crate::output::replace;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_harden::{KernelCosts, Summary};
use warpguard_protect::{Choice, PlanEntry, Policy, Sphere};
use warpguard_results::percent;

/// Writes the plan to `path`. A different plan that is already there may have been edited, so it is
/// renamed, and its new path is returned.
pub fn write(path: &Path, summary: &Summary, policy: &Policy) -> Result<Option<PathBuf>> {
    let text = text(summary, policy);
    let mut kept = None;
    if std::fs::read(path).is_ok_and(|old| old != text.as_bytes()) {
        kept = (1..)
            .map(|number| path.with_extension(format!("{number}.toml")))
            .find(|candidate| !candidate.exists());
        kept.iter().try_for_each(|kept| std::fs::rename(path, kept)).map_err(Error::input(path))?;
    }
    replace(path, |draft| std::fs::write(draft, text)).map(|()| kept)
}

fn quoted(value: impl ToString) -> String {
    toml::Value::String(value.to_string()).to_string()
}

fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}

fn text(summary: &Summary, policy: &Policy) -> String {
    let mut text = comment(&summary.verdict());
    text += &comment(&format!(
        "Measured on the {}. Use: warpguard run --plan plan.toml -- PROGRAM",
        summary.profile.device_name
    ));
    let group = if policy.layers().is_empty() { "" } else { " --group output" };
    text += &comment(&format!(
        "After an edit, verify it again: warpguard inject{group} --plan plan.toml -- PROGRAM"
    ));
    text += &format!("version = {}\n", if policy.layers().is_empty() { 1 } else { VERSION });
    let (default, tolerance) = (Policy::of(policy.kernels.clone()), policy.tolerance);
    let options = [
        ("vote", (policy.vote != default.vote).then(|| quoted(policy.vote))),
        ("retries", (policy.retries != default.retries).then(|| policy.retries.to_string())),
        ("eager", policy.eager.then(|| "true".into())),
        ("guard", policy.guard.then(|| "true".into())),
        (
            "cpu_copies",
            (policy.cpu_copies != default.cpu_copies).then(|| quoted(policy.cpu_copies)),
        ),
        ("rtol", (tolerance.rtol > 0.0).then(|| format!("{:e}", tolerance.rtol))),
        ("atol", (tolerance.atol > 0.0).then(|| format!("{:e}", tolerance.atol))),
        ("dtype", tolerance.dtype.map(quoted)),
        ("deterministic", policy.deterministic.as_ref().map(quoted)),
        ("allow_uncovered", policy.allow_uncovered.as_ref().map(quoted)),
    ];
    text.extend(
        options.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?))),
    );
    let kernels = summary.model.kernels.iter().filter(|kernel| !kernel.mangled.is_empty());
    text.extend(
        summary.plan.iter().zip(kernels).map(|(entry, kernel)| table(summary, entry, kernel)),
    );
    text
}

/// The table of one kernel or layer, under a comment with its share of the corruptions and its cost.
fn table(
    summary: &Summary,
    PlanEntry { name, choice, code, .. }: &PlanEntry,
    kernel: &KernelCosts,
) -> String {
    let share = |part: u64, whole: u64| percent(part as f64 / whole.max(1) as f64);
    let cost = match (kernel.offer_or_cheapest(*choice), &kernel.obstacle) {
        (Some(offer), _) => format!(
            "{} {} about {} of device time",
            if offer.choice.protect.has_replicas() {
                offer.choice.scheme.to_string()
            } else {
                offer.choice.protect.to_string()
            },
            if Some(offer.choice) == *choice { "adds" } else { "would add" },
            share(offer.added_ns, summary.model.device_ns)
        ),
        (None, obstacle) => obstacle.clone().unwrap_or_default(),
    };
    let harm = match kernel.left_out {
        true => "It took no faults".into(),
        false => format!("{} of the corruptions", percent(summary.model.share(kernel.sdc))),
    };
    let mut text = format!("\n{}[[{}]]\n", comment(&format!("{harm}; {cost}")), summary.unit());
    text += &format!("name = {}\n", quoted(name));
    text +=
        &format!("protect = {}\n", choice.map_or(quoted("none"), |choice| quoted(choice.protect)));
    if let Some(Choice { bound: Some(bound), .. }) = choice {
        text += &format!("bound = {bound}\n");
    } else if let Some(Choice { product: Some(product), .. }) = choice {
        text += &format!("product = {}\n", quoted(product));
    } else if let Some(Choice { scheme, sphere, .. }) =
        choice.as_ref().filter(|choice| choice.protect.has_replicas())
    {
        text += &format!(
            "scheme = {}{}\n",
            quoted(scheme),
            if scheme.guarantees_diversity() {
                ""
            } else {
                " # only \"half\" and \"srrs\" guarantee diversity"
            }
        );
        text.extend((*sphere != Sphere::All).then(|| format!("sphere = {}\n", quoted(sphere))));
    }
    text.extend(code.map(|code| format!("code = \"{code:08x}\"\n")));
    text
}

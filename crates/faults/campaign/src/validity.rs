//! Finds what makes an experiment invalid in its recording, before any trial has run.

use crate::targets::targets;
use std::collections::BTreeMap;
use warpguard_error::Result;
use warpguard_ptx::plain_name;
use warpguard_replay::Script;
use warpguard_results::{Cause, Invalid, Settings};

/// The most kernels that a detail names.
const NAMED: usize = 8;

/// Lists each kernel's name and number of launches, for a message; `None` if there are none.
fn listed<'a>(launches: impl Iterator<Item = (&'a str, u64)>) -> Option<String> {
    let mut counts = BTreeMap::<&str, u64>::new();
    launches.for_each(|(name, count)| *counts.entry(name).or_default() += count);
    let entry = |(name, count): (&&str, &u64)| {
        format!("{count} launch{} of `{}`", if *count == 1 { "" } else { "es" }, plain_name(name))
    };
    let more = (counts.len() > NAMED).then(|| format!("{} more kernels", counts.len() - NAMED));
    let entries: Vec<String> = counts.iter().take(NAMED).map(entry).chain(more).collect();
    (!entries.is_empty()).then(|| entries.join(", "))
}

/// The cause that these numbers of launches of each kernel take no faults, unless all are `allowed`.
pub(crate) fn without_faults(
    launches: BTreeMap<&str, u64>,
    allowed: &dyn Fn(&str) -> bool,
    why: &str,
) -> Option<Invalid> {
    let list = listed(launches.into_iter().filter(|(name, _)| !allowed(name)))?;
    let detail =
        format!("no fault can hit {list}, {why}; to accept that, give --allow-uncovered REGEX");
    Some(Invalid { cause: Cause::Uncovered, detail })
}

/// The causes of an invalid experiment that the recording itself shows. It is no cause that a
/// kernel takes no faults, if its mangled name is `allowed`.
pub fn invalid_causes(
    script: &Script,
    settings: &Settings,
    allowed: &dyn Fn(&str) -> bool,
) -> Result<Vec<Invalid>> {
    let (mut opaque, mut left_out) = (BTreeMap::<&str, u64>::new(), BTreeMap::<&str, u64>::new());
    for (index, chosen) in
        targets(script, settings)?.into_iter().enumerate().skip(script.labels.start)
    {
        let list =
            if script.is_covered(&script.launches[index]) { &mut left_out } else { &mut opaque };
        if !chosen {
            *list.entry(script.kernel_name(index)).or_default() += 1;
        }
    }
    let refused =
        script.recording.refused().iter().map(|refused| (&*refused.name, refused.launches));
    let refused = listed(refused).map(|list| Invalid {
            cause: Cause::RefusedLaunches,
            detail: format!(
                "without any fault, CUDA refused {list}, so that code never ran; check the launch's error code, and its grid, block and shared memory"
            ),
        });
    let sample = settings.protection.as_ref().and_then(|policy| policy.sample);
    let causes = [
        without_faults(opaque, allowed, "which warpguard doesn't cover"),
        without_faults(left_out, allowed, "which --kernel, --launch or --range leaves out"),
        refused,
        sample.filter(|sample| sample.share < 1.0).map(|_| Invalid::sampled_protection()),
    ];
    Ok(causes.into_iter().flatten().collect())
}

//! The top of the report: the verdict, its numbers, and what it is about.

use crate::block::Block::{self, *};
use crate::campaign::Campaign;
use crate::folder::{Folder, Hardened};
use crate::table::Cell;
use crate::units;
use warpguard_fault::Outcome;
use warpguard_results::{Invalid, Judge, Rate, Setup, Summary, percent};

pub fn verdict(folder: &Folder) -> Vec<Block> {
    let summary = &folder.campaign.summary;
    let (mut blocks, invalid, setup) = match &folder.hardened {
        None => (of_inject(summary), &summary.invalid, &summary.setup),
        Some(hardened @ Hardened { summary: plan, .. }) => {
            (of_harden(hardened, folder.plan_is_edited), &plan.invalid, &plan.setup)
        }
    };
    blocks.splice(0..0, invalid.iter().map(not_valid));
    blocks.push(Facts(facts(&folder.campaign, setup.as_ref())));
    blocks
}

pub fn not_valid(cause: &Invalid) -> Block {
    Verdict(format!("This experiment is not valid: {}.", Cell::text(cause).text), "missed")
}

fn figure(name: &str, value: String, remark: String) -> [String; 3] {
    [name.into(), value, remark]
}

fn rate(name: &str, rate: &Rate) -> [String; 3] {
    figure(name, percent(rate.estimate), rate.interval())
}

fn of_inject(summary: &Summary) -> Vec<Block> {
    let Summary { sdc_rate, sdc_rate_read, trials, outcomes, strata, tail, .. } = summary;
    let sentence =
        format!(
            "{} of {} corrupt the {}program's data silently ({}), {}.",
            summary.estimate(),
            summary.unit(),
            if summary.protection.is_empty() { "" } else { "protected " },
            sdc_rate.interval(),
            summary.scope()
        ) + &summary.caveats().iter().map(|caveat| format!(" {caveat}")).collect::<String>();
    let fatal = match strata.0.is_empty() {
        true => {
            Rate::of(outcomes[Outcome::Crash] + outcomes[Outcome::Hang], outcomes.corruptions().1)
        }
        false => strata.crashes().rate(*tail),
    };
    let figures = [
        Some(rate("Silent corruptions", sdc_rate)),
        sdc_rate_read
            .filter(|per_run| per_run != sdc_rate)
            .map(|per_run| rate("Per run, in launches that are read", &per_run)),
        Some(rate("Crashes and hangs", &fatal)),
        Some(figure("Trials", units::count(*trials), summary.faults())),
    ];
    let gate = summary.gate.zip(summary.gate_verdict());
    let gate =
        gate.map(|(gate, text)| Verdict(text + ".", if gate.passed { "met" } else { "missed" }));
    gate.into_iter()
        .chain([Verdict(sentence, "plain"), Figures(figures.into_iter().flatten().collect())])
        .collect()
}

fn of_harden(Hardened { summary, .. }: &Hardened, plan_is_edited: bool) -> Vec<Block> {
    let goal = |name, limit: Option<f64>| {
        limit.map_or(format!("no {name} set"), |limit| format!("the {name} is {}", percent(limit)))
    };
    let mut figures = vec![
        rate("Corruptions before", &summary.sdc_before),
        rate("After, per run", &summary.sdc_after),
        figure("Removed", percent(summary.removed.estimate), goal("target", summary.goal.target)),
        figure("Added device time", percent(summary.overhead), goal("budget", summary.goal.budget)),
    ];
    figures
        .extend(summary.crashes_before.map(|crashes| rate("Crashes and hangs before", &crashes)));
    figures.extend(summary.crashes_after.map(|crashes| rate("After, per run", &crashes)));
    let edited = "plan.toml has been edited since, and this report is not about it. Verify it with inject --plan.";
    let edited = plan_is_edited.then(|| Verdict(edited.into(), "missed"));
    let verdict = Verdict(summary.verdict(), if summary.met { "met" } else { "missed" });
    let limit = summary
        .goal
        .max_sdc
        .map(|limit| Remark(format!("--max-sdc is {} per run.", percent(limit))));
    edited.into_iter().chain([verdict, Figures(figures)]).chain(limit).collect()
}

/// Results of version 1 have no `setup`.
fn facts(
    Campaign { summary, identity, provenance, .. }: &Campaign,
    setup: Option<&Setup>,
) -> Vec<(String, String)> {
    let tolerance = identity.settings.tolerance;
    let judge = match &identity.settings.judge {
        Judge::Device if let Some(metric) = &identity.settings.metric => {
            format!("the metric `{metric}`")
        }
        Judge::Device => "the data that the host reads".to_owned(),
        Judge::Program { check: Some(check), .. } => {
            format!("the program's output, with the check `{check}`")
        }
        Judge::Program { .. } => "the program's output".to_owned(),
    };
    let within = match tolerance.is_exact() {
        true => tolerance.top_k.map_or("none".into(), |k| format!("the same {k} highest classes")),
        false => format!("rtol {}, atol {}", tolerance.rtol, tolerance.atol),
    } + &tolerance
        .dtype
        .map(|dtype| format!("; all data is {dtype}"))
        .unwrap_or_default();
    let version = setup.map_or(&provenance.version, |setup| &setup.warpguard_version);
    let hashes = setup.map(|setup| {
        Vec::from_iter(
            setup.hashes.iter().map(|(what, hash)| format!("{} {hash}", what.replace('_', " "))),
        )
        .join(", ")
    });
    let facts = [
        ("Faults", Some(summary.faults())),
        ("Judged by", Some(judge)),
        ("Tolerance", Some(within)),
        ("Allowed to take no faults", setup.and_then(|setup| setup.allow_uncovered.clone())),
        ("Date", setup.map(|setup| setup.date.clone())),
        ("Version", (!version.is_empty()).then(|| format!("warpguard {version}"))),
        ("Hashes", hashes),
    ];
    facts
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), Cell::text(value?).text)))
        .collect()
}

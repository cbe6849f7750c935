//! Formats profiles, simulations and plans as text for the terminal.

use crate::print::{counted, short_name, table, uncovered};
use warpguard_harden::Summary;
use warpguard_profile::Profile;
use warpguard_report::{Table, figures, simulation};
use warpguard_results::percent;
use warpguard_simulate::Simulation;

/// One of the report's tables as text.
fn table_text(source: &Table) -> String {
    let mut rows = source.texts();
    rows.iter_mut().for_each(|row| row[0] = short_name(&row[0]));
    table(&rows)
}

pub fn profile(profile: &Profile) -> String {
    let mut text: String =
        figures::kernels(profile).iter().map(|figures| table_text(figures) + "\n").collect();
    text += &format!(
        "{} on the {}\n",
        counted(profile.launches, "launch", "launches"),
        profile.device_name
    );
    text.extend(figures::run(profile).iter().map(|(name, value)| format!("  {name}: {value}\n")));
    text + figures::LEGEND + "\n" + &uncovered(&profile.uncovered)
}

pub fn simulation(result: &Simulation) -> String {
    let [kernels, policies] =
        [simulation::kernels(result), simulation::policies(result)].map(|table| table_text(&table));
    format!("{kernels}\n{policies}\n{}\n", simulation::legend(result).join("\n"))
}

pub fn hardened(summary: &Summary) -> String {
    let Summary { sdc_before: before, sdc_after: after, .. } = summary;
    format!(
        "{}Each cost is of that kernel alone; the run also pays for votes and copies between kernels.\n\n{}\nSilent corruptions per run: {} ({}) before, and {} ({}) after.\n{}\n{}\n",
        table_text(&figures::plan(summary)),
        table_text(&figures::overheads(summary)),
        percent(before.estimate),
        before.interval(),
        percent(after.estimate),
        after.interval(),
        uncovered(&summary.uncovered),
        summary.verdict()
    )
}

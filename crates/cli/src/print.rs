//! Formats the results of campaigns, runs and `doctor` as text for the terminal.

use indicatif::HumanBytes;
use std::path::Path;
use std::time::Duration;
use warpguard_fault::Outcome;
use warpguard_protect::{Audit, KernelProtection, Reshaping};
use warpguard_replay::Uncovered;
use warpguard_results::{Combined, Counts, Invalid, Rate, Summary, percent};
use warpguard_workflow::{
    CampaignResult, CheckpointSummary, Diagnosis, FaultSummary, RecordSummary, RunSummary, SelfTest,
};

const NAME_WIDTH: usize = 40;
const MAX_LISTED: usize = 20;
/// A run's summary mentions a slice that took longer than this.
const LONG_SLICE_NS: u64 = 2_000_000_000;

/// The count with its noun, such as "1 launch" or "2 launches".
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// A kernel's name, shortened to fit a column. Long C++ names lose their template arguments and
/// namespaces, and gain a hash that tells them apart.
pub fn short_name(name: &str) -> String {
    if name.chars().count() <= NAME_WIDTH {
        return name.to_owned();
    }
    let head = name.split('<').next().unwrap_or(name);
    let tail: String =
        head.rsplit("::").next().unwrap_or(head).chars().take(NAME_WIDTH - 7).collect();
    format!("{tail}…#{:05x}", warpguard_device::pages::hash(name.as_bytes()) >> 44)
}

/// Lays out rows in columns. The first column is aligned left, the others right.
pub fn table(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("{text:<0$}", width(0)),
        _ => format!("  {text:>0$}", width(column)),
    };
    rows.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>() + "\n").collect()
}

pub fn campaign(summary: &Summary) -> String {
    use Outcome::*;
    let is_shown = |outcome: &Outcome| {
        matches!(outcome, Masked | Sdc | Crash | Hang) || summary.outcomes[*outcome] > 0
    };
    let columns: Vec<Outcome> = Outcome::ALL.into_iter().filter(is_shown).collect();
    let row = |name: String, counts: &Counts, rate: &Rate| {
        let estimate =
            if counts.corruptions().1 == 0 { "-".into() } else { percent(rate.estimate) };
        let counts =
            std::iter::once(counts.total()).chain(columns.iter().map(|outcome| counts[*outcome]));
        std::iter::once(name)
            .chain(counts.map(|count| count.to_string()))
            .chain([estimate, rate.interval()])
            .collect()
    };
    // A network's kernels have names that say little, and serve many layers.
    let is_by_layer = !summary.layers.is_empty() && summary.group.hits_data();
    let heads = [if is_by_layer { "layer" } else { "kernel" }, "trials"]
        .into_iter()
        .chain(columns.iter().map(|outcome| outcome.name()));
    let interval = summary.interval_head();
    let mut rows = vec![heads.chain(["SDC rate", &interval]).map(str::to_owned).collect()];
    for layer in summary.layers.iter().filter(|_| is_by_layer) {
        let name = if layer.name.is_empty() { "-" } else { &layer.name };
        rows.push(row(short_name(name), &layer.outcomes, &layer.sdc_rate));
    }
    for kernel in summary.kernels.iter().filter(|_| !is_by_layer) {
        let mark = if kernel.depends_on_scheduling.is_some() { " *" } else { "" };
        rows.push(row(short_name(&kernel.name) + mark, &kernel.outcomes, &kernel.sdc_rate));
    }
    rows.push(row("all".into(), &summary.outcomes, &summary.sdc_rate));

    let mut text = table(&rows);
    for kernel in &summary.kernels {
        if let Some(why) = &kernel.depends_on_scheduling {
            text += &format!("* {} depends on scheduling: {why}\n", short_name(&kernel.name));
        }
    }
    text += &format!(
        "\nSilent data corruption (SDC): {} of {} ({}), {}.\n",
        summary.estimate(),
        summary.unit(),
        summary.sdc_rate.interval(),
        summary.scope()
    );
    text.extend(summary.caveats().into_iter().map(|caveat| caveat + "\n"));
    if summary.outcomes[Unresolved] > 0 {
        text += &format!(
            "That counts {} as SDC; the results give the reason for each.\n",
            counted(summary.outcomes[Unresolved], "unresolved trial", "unresolved trials")
        );
    }
    text.extend(summary.voter_remark().map(|remark| remark + "\n"));
    text += &format!(
        "Group {}, model {}, seed {}; {:.0} trials a second on {}.\n",
        summary.group,
        summary.manner()
            + &summary.amount().map(|amount| format!(", {amount}")).unwrap_or_default(),
        summary.seed,
        summary.trials_per_second,
        summary.device_name
    );
    text += &format!("Settled: {}.\n", summary.paths());
    text + &protection(&summary.protection)
        + &also_uncovered(&summary.uncovered, &summary.protection)
        + &invalid(&summary.invalid)
}

pub fn combined(summary: &Combined) -> String {
    let mut text =
        table(&warpguard_report::parts_table(summary).texts()) + "\n" + &summary.verdict() + "\n";
    if let Some(fmeda) = summary.fmeda.as_ref().filter(|_| summary.invalid.is_empty()) {
        text += &format!("\n{}", table(&warpguard_report::fmeda_table(fmeda).texts()));
        text += "\nA FIT is one failure in 10⁹ hours. The report says what these rows leave out.\n";
    }
    text + &invalid(&summary.invalid)
}

fn invalid(causes: &[Invalid]) -> String {
    let lines: String = causes.iter().map(|cause| format!("  {cause}\n")).collect();
    if causes.is_empty() {
        lines
    } else {
        format!("Not a valid experiment, so a gate would exit 3:\n{lines}")
    }
}

/// Says where a campaign's results are, and how to reproduce one of its corruptions.
pub fn next_steps(CampaignResult { summary, folder, example, .. }: &CampaignResult) -> String {
    let mut text = format!("Results and report.html are in {}", folder.display());
    if summary.resumed_trials > 0 {
        text += &format!(
            ", which already held {} of this verdict",
            counted(summary.resumed_trials, "trial", "trials")
        );
    }
    let again = example.as_ref().map(|id| {
        format!(
            "\nTo see one corruption again, give the same target, protection and tolerance to: warpguard run --fault {id}"
        )
    });
    text + &again.unwrap_or_default()
}

pub fn uncovered(list: &[Uncovered]) -> String {
    let line = |item: &Uncovered| {
        format!(
            "  {} ({}): {}\n",
            short_name(&item.name),
            counted(item.launches, "launch", "launches"),
            item.reason
        )
    };
    let lines: String = list.iter().take(MAX_LISTED).map(line).collect();
    match list.len() {
        0 => String::new(),
        1..=MAX_LISTED => format!("Not covered:\n{lines}"),
        total => {
            format!("Not covered:\n{lines}  and {} more, which --json lists\n", total - MAX_LISTED)
        }
    }
}

/// Lists the uncovered kernels, except those that the rows of protection already show.
fn also_uncovered(list: &[Uncovered], rows: &[KernelProtection]) -> String {
    let shown =
        |item: &Uncovered| rows.iter().any(|row| row.uncovered.as_ref() == Some(&item.reason));
    uncovered(&list.iter().filter(|item| !shown(item)).cloned().collect::<Vec<_>>())
}

/// Lists how each kernel was protected.
fn protection(rows: &[KernelProtection]) -> String {
    let line = |row: &KernelProtection| {
        let mut how = row.choice().map_or("NOT PROTECTED".into(), |choice| choice.to_string());
        if let Some((route, diversity)) = row.route.zip(row.diversity) {
            let protect = row.protect.map(|protect| protect.to_string()).unwrap_or_default();
            how = format!("{protect} as a black box, {route}, {diversity}");
        }
        if row.repeated > 0 {
            how += &format!(" ({} ran again)", row.repeated);
        }
        row.smallest_error.inspect(|share| {
            how += &format!(
                " (it sees an error in one element from {:.1e} times a typical element)",
                f32::from(*share)
            )
        });
        if row.clamped > 0 {
            how += &format!(" ({} clamped)", row.clamped);
        }
        row.class.inspect(|class| how += &format!(" (it is {class})"));
        if let Some(Reshaping { coarsening, division, looped }) = row.reshaping {
            let by = if looped || coarsening == 1 { "" } else { " by launches in turn" };
            how += &format!(
                " (threads coarsened {coarsening} to 1{by}, blocks divided in {division})"
            );
        }
        row.note.iter().chain(&row.uncovered).for_each(|why| how += &format!("; {why}"));
        format!(
            "  {} ({}): {how}\n",
            short_name(&row.name),
            counted(row.launches, "launch", "launches")
        )
    };
    let lines: String = rows.iter().map(line).collect();
    if rows.is_empty() { lines } else { format!("Protection:\n{lines}") }
}

pub fn run(summary: &RunSummary) -> String {
    let launches = counted(summary.launches, "launch", "launches");
    let mut text = format!("warpguard: {launches} on the {} device", summary.device);
    let details = summary.checkpointed.checkpointing.as_ref();
    let skipped = details.map(|details| details.launches_skipped);
    if let Some(skipped) = skipped.filter(|count| *count > 0) {
        text += &format!(", {skipped} done before the restart");
    }
    if summary.black_boxes_replayed > 0 {
        text += &format!(", {} of them as black boxes", summary.black_boxes_replayed);
    }
    if !summary.protection.is_empty() {
        let RunSummary { protected_launches, corrected, .. } = summary;
        let detected = counted(summary.detected, "fault", "faults");
        text += &format!(
            ", {protected_launches} protected; {detected} detected, {corrected} corrected"
        );
    }
    text = text + "\n" + &protection(&summary.protection);
    if let Some(Audit { pairs, same_sm, min_stagger_ns, .. }) = summary.audit {
        let apart = min_stagger_ns.map(|least| format!("; the closest started {least} ns apart"));
        let pairs = counted(pairs, "pair", "pairs");
        text += &format!(
            "Audit: {pairs} of copies of a block, {same_sm} on the same SM{}\n",
            apart.unwrap_or_default()
        );
    }
    summary.suspects.iter().for_each(|suspect| text += &format!("{suspect}\n"));
    if summary.self_tests > 0 {
        text += &format!("{} passed\n", counted(summary.self_tests, "self-test", "self-tests"));
    }
    if let Some(worst) = summary.worst_launch_ns {
        text += &format!(
            "The longest launch took {:.3?}, with its vote and retries\n",
            Duration::from_nanos(worst)
        );
    }
    text += &(also_uncovered(&summary.uncovered, &summary.protection)
        + &checkpoints(&summary.checkpointed)
        + &summary.fault.as_ref().map(fault).unwrap_or_default());
    text + &summary.stopped.as_ref().map(|why| format!("error: {why}\n")).unwrap_or_default()
}

/// The lines about checkpoints in the summary of a run.
fn checkpoints(summary: &CheckpointSummary) -> String {
    let Some(details) = &summary.checkpointing else { return String::new() };
    let mut text = String::new();
    if summary.resumed {
        let (launches, blocks) = (
            counted(details.launches_skipped, "launch", "launches"),
            counted(summary.blocks_skipped, "block", "blocks"),
        );
        text += &format!("Resumed after {launches}, and skipped {blocks} in all\n");
    }
    text += &format!(
        "Took {}, {} inside a kernel\n",
        counted(summary.checkpoints, "checkpoint", "checkpoints"),
        details.mid_kernel
    );
    for kernel in &details.uninterrupted {
        text += &format!(
            "  {} is saved only at its end: {}\n",
            short_name(&kernel.name),
            kernel.reason
        );
    }
    if details.longest_slice_ns > LONG_SLICE_NS && details.uninterrupted.is_empty() {
        let seconds = details.longest_slice_ns as f64 / 1e9;
        text += &format!(
            "  A stop could have waited {seconds:.1} s for a slice; with --quantum 0s, each is one wave of blocks\n"
        );
    }
    text + if details.suspended {
        "Stopped on request; the same command goes on from the latest checkpoint\n"
    } else {
        ""
    }
}

fn fault(fault: &FaultSummary) -> String {
    let mut text = format!("The fault {}\n", fault.id);
    if let Some((before, after)) = fault.value_before.as_ref().zip(fault.value_after.as_ref()) {
        let place = match fault.instruction.as_ref().zip(fault.ptx_line) {
            Some((instruction, line)) => format!("at `{instruction}`, PTX line {line}"),
            None => "in memory".into(),
        };
        let source = fault
            .source_file
            .as_ref()
            .zip(fault.source_line)
            .map(|(file, line)| format!(", {file}:{line}"));
        text += &format!(
            "  turned {before} into {after} {place}{} ({})\n",
            source.unwrap_or_default(),
            short_name(&fault.kernel)
        );
    }
    text += &format!("  outcome: {}", fault.outcome.name());
    if let Some(reason) = &fault.reason {
        text +=
            &format!("{} {reason}", if fault.outcome == Outcome::Detected { ":" } else { ", for" });
    } else if fault.elements > 0 {
        text += &format!(", with {}", counted(fault.elements, "wrong element", "wrong elements"));
        text += &match fault.max_abs_error {
            f64::MAX => ", NaN or infinity among them".into(),
            0.0 => String::new(),
            error => format!(", off by up to {error:.3e}"),
        };
    }
    if fault.race == Some(true) {
        text += "\n  The fault makes a race: in another order of threads, it has another outcome.";
    }
    text + "\n"
}

pub fn recorded(recorded: &RecordSummary, path: &Path) -> String {
    format!(
        "Recorded {} in {} ({}), with {} of device time covered.\n{}",
        counted(recorded.launches, "launch", "launches"),
        path.display(),
        HumanBytes(recorded.bytes),
        percent(recorded.covered),
        uncovered(&recorded.uncovered)
    )
}

pub fn diagnosis(
    Diagnosis { version, device, machine, self_test, target, .. }: &Diagnosis,
) -> String {
    let mut text = format!(
        "warpguard {version}\ncpu device:  {}\n",
        counted(machine.cores as u64, "thread", "threads")
    );
    for gpu in &machine.gpus {
        text += &format!(
            "cuda device: {gpu}, driver for CUDA {}\n",
            machine.driver.as_deref().unwrap_or("?")
        );
    }
    machine.gpu_problem.as_ref().inspect(|problem| text += &format!("cuda device: {problem}\n"));
    let nvcc = machine
        .nvcc
        .as_ref()
        .map_or("not on PATH; it is needed only to build programs".into(), |path| {
            path.display().to_string()
        });
    let clang =
        machine.clang.iter().chain(&machine.clang_problem).next().map_or("", String::as_str);
    text += &format!("nvcc:        {nvcc}\nfor `test`:  {clang}\nin use:      {device}\n");
    text += &match self_test {
        SelfTest::Passed { sms } => format!(
            "self-test:   passed: all {sms} SMs compute a known answer, and copies keep to SMs of their own\n"
        ),
        SelfTest::Failed { reason } => format!("self-test:   FAILED: {reason}\n"),
        SelfTest::NotRun { reason } => format!("self-test:   not run: {reason}\n"),
    };
    let Some(target) = target else { return text };
    if target.launches > 0 {
        text += &format!(
            "\n{}, with {} of device time covered.\n",
            counted(target.launches, "launch", "launches"),
            percent(target.covered)
        );
    }
    if !target.kernels.is_empty() {
        text += &format!(
            "Covered:\n{}",
            target
                .kernels
                .iter()
                .map(|kernel| format!("  {}\n", short_name(&kernel.name)))
                .collect::<String>()
        );
    }
    text += &uncovered(&target.uncovered);
    if target.unread_launches > 0.0 {
        let share = percent(target.unread_launches);
        text += &format!("Nothing reads the results of {share} of the launches.\n");
    }
    text += &invalid(&target.invalid);
    if let Some(why) = &target.not_resumable {
        text += &format!("`run --checkpoint` can't resume it: {why}\n");
    }
    text + &target.notes.iter().map(|note| format!("Note: {note}\n")).collect::<String>()
}

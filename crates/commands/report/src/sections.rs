//! What each section of the report says about one folder.

use crate::block::Block::{self, *};
use crate::campaign::Campaign;
use crate::folder::{Folder, Hardened};
use crate::table::{self, Cell};
use crate::{charts, figures, listing, networks, units, verdict};
use warpguard_fault::{Group, Outcome};
use warpguard_protect::{Audit, KernelProtection};
use warpguard_results::{Counts, KernelSummary, Rate, Summary, percent};

/// Makes one section's content for one folder.
pub type Blocks = fn(&Folder) -> Vec<Block>;

/// Each section's title and content, in the order of the page.
pub const ALL: [(&str, Blocks); 13] = [
    ("", verdict::verdict),
    ("Protection", plan),
    ("Bit error rates", networks::bit_error_rates),
    ("Outcomes by layer", networks::layers),
    ("Outcomes by kernel", outcomes),
    ("Outcomes by buffer", networks::buffers),
    ("Where corruptions start", lines),
    ("Sensitivity", sensitivity),
    ("Error sizes", errors),
    ("Diversity", diversity),
    ("Profile", profile),
    ("Not covered", uncovered),
    ("To reproduce", reproduce),
];

fn command(words: &[String]) -> String {
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_else(|_| words.join(" "))
}

pub fn target(folder: &Folder) -> String {
    Cell::text(command(&folder.campaign.identity.command)).text
}

/// The table that compares several folders, with a row for each.
pub fn comparison(folders: &[Folder]) -> Vec<Block> {
    let row = |Folder { name, campaign: Campaign { summary, .. }, hardened, .. }: &Folder| {
        let plan = hardened.as_ref().map(|hardened| &hardened.summary);
        let of_plan = [
            plan.map(|plan| plan.sdc_after.estimate),
            plan.map(|plan| plan.removed.estimate),
            plan.map(|plan| plan.overhead),
        ];
        let protected = if summary.protection.is_empty() { "" } else { ", protected" };
        let amount = summary.amount().map(|amount| format!(", {amount}")).unwrap_or_default();
        let faults = format!("{}, {}{amount}{protected}", summary.group, summary.manner());
        [Cell::text(name), Cell::text(faults), Cell::count(summary.trials)]
            .into_iter()
            .chain(Cell::rate(&summary.sdc_rate, summary.outcomes.corruptions().1))
            .chain([summary
                .sdc_rate_read
                .map_or(Cell::absent(), |rate| Cell::share(rate.estimate))])
            .chain(of_plan.map(|share| share.map_or(Cell::absent(), Cell::share)))
            .collect()
    };
    let of_plan = ["with the plan", "removed", "added time"];
    let summaries = folders.iter().map(|folder| &folder.campaign.summary);
    let least_sure = summaries.min_by(|a, b| a.confidence.total_cmp(&b.confidence));
    let interval = least_sure.map(Summary::interval_head).unwrap_or_default();
    let heads = ["folder", "faults", "trials", "SDC rate", &interval, "per run"];
    let is_output = |folder: &Folder| folder.campaign.summary.group == Group::Output;
    let mixed = (folders.iter().any(is_output) && !folders.iter().all(is_output)).then(|| {
        Text("These campaigns are at two levels, so their rates can't be compared. A fault of the group output has always changed what a launch wrote, whereas most others are masked before that, or crash.".into())
    });
    let table = table::Table::new(heads.into_iter().chain(of_plan), folders.iter().map(row));
    std::iter::once(Table(table)).chain(mixed).collect()
}

fn plan(folder: &Folder) -> Vec<Block> {
    let Some(Hardened { summary, .. }) = &folder.hardened else {
        return protection(&folder.campaign.summary.protection);
    };
    vec![
        Charts(vec![charts::curve(summary)]),
        Remark("Each dot is a plan that no other beats, as predicted from the first campaign and from launches timed one by one. The plan itself was timed as a whole, and verified with new faults.".into()),
        Table(figures::plan(summary)),
        Remark("Corruptions and time are shares of the unprotected run. Where a verification that failed saw more corruptions in a kernel than the first campaign, those count. The cost is the device time that protecting the kernel adds, or would add, without the borders to its neighbours.".into()),
        Table(figures::overheads(summary)),
        Remark(format!("Measured on the {}. {}", summary.profile.device_name, figures::LEGEND)),
    ]
}

fn protection(rows: &[KernelProtection]) -> Vec<Block> {
    let row = |kernel: &KernelProtection| {
        let how = kernel.choice().map_or("NOT PROTECTED".into(), |choice| choice.to_string());
        let why = kernel.uncovered.as_deref().or(kernel.note.as_deref()).unwrap_or_default();
        vec![
            Cell::text(&kernel.name),
            Cell::count(kernel.launches),
            Cell::text(how),
            Cell::text(why),
        ]
    };
    let table =
        table::Table::new(["kernel", "launches", "protection", "note"], rows.iter().map(row));
    if rows.is_empty() { Vec::new() } else { vec![Table(table)] }
}

fn outcomes(folder: &Folder) -> Vec<Block> {
    let mut blocks = by_kernel(&folder.campaign.summary);
    if let Some(after) = folder.hardened.as_ref().and_then(|hardened| hardened.after.as_ref()) {
        blocks.insert(0, Heading("Unprotected".into()));
        blocks.push(Heading("With the plan".into()));
        blocks.extend(by_kernel(&after.summary));
        blocks.push(Remark(format!(
            "These rates are for each fault. The protected run has {:.2} times as many places to be hit, so the verdict multiplies them by that.",
            after.summary.sites as f64 / folder.campaign.summary.sites as f64
        )));
    }
    blocks
}

fn by_kernel(summary: &Summary) -> Vec<Block> {
    let columns: Vec<Outcome> = Outcome::ALL
        .into_iter()
        .filter(|outcome| *outcome == Outcome::Sdc || summary.outcomes[*outcome] > 0)
        .collect();
    let row = |name: String, counts: &Counts, rate: &Rate| -> Vec<Cell> {
        let numbers = columns.iter().map(|outcome| Cell::count(counts[*outcome]));
        let rate = Cell::rate(rate, counts.corruptions().1);
        [Cell::text(name), Cell::count(counts.total()), Cell::stack(counts)]
            .into_iter()
            .chain(numbers)
            .chain(rate)
            .collect()
    };
    let mut kernels: Vec<_> = summary.kernels.iter().collect();
    let harm = |kernel: &KernelSummary| match summary.strata.is_weighted() {
        true => kernel.sdc_rate.estimate * kernel.sites as f64,
        false => kernel.outcomes.corruptions().0 as f64,
    };
    kernels.sort_by(|a, b| harm(b).total_cmp(&harm(a)).then(b.trials.cmp(&a.trials)));
    let rows = kernels.iter().map(|kernel| {
        row(
            kernel.name.clone() + kernel.depends_on_scheduling.as_ref().map_or("", |_| " *"),
            &kernel.outcomes,
            &kernel.sdc_rate,
        )
    });
    let names: Vec<_> = columns.iter().map(|outcome| outcome.name()).collect();
    let interval = summary.interval_head();
    let heads = ["kernel", "trials", "outcomes"]
        .into_iter()
        .chain(names.clone())
        .chain(["SDC rate", &interval]);
    let table = table::Table {
        total: row("all".into(), &summary.outcomes, &summary.sdc_rate),
        ..table::Table::new(heads, rows)
    };
    let remarks = [
        kernels
            .iter()
            .any(|kernel| kernel.depends_on_scheduling.is_some())
            .then(|| "* Its results or its path depend on scheduling.".into()),
        (summary.outcomes[Outcome::Unresolved] > 0)
            .then(|| "Unresolved trials count as silent corruptions.".into()),
        summary.voter_remark(),
    ];
    [Table(table), Legend(names)]
        .into_iter()
        .chain(remarks.into_iter().flatten().map(Remark))
        .collect()
}

fn lines(folder: &Folder) -> Vec<Block> {
    let (listings, shown) = listing::listings(folder);
    if folder.campaign.identity.settings.hits_elements() {
        return Vec::new();
    } else if listings.is_empty() {
        return vec![Text("No fault in an instruction corrupted data.".into())];
    }
    let mut text = format!(
        "These lines start {} of the corruptions{}.",
        percent(shown),
        folder.hardened.as_ref().map_or("", |_| " of the unprotected run")
    );
    if folder.campaign.provenance.sources.is_empty() {
        text += " To see source in place of PTX, build with -lineinfo, and run the campaign where the source is.";
    }
    std::iter::once(Text(text)).chain(listings.into_iter().map(Listing)).collect()
}

fn sensitivity(Folder { breakdown, campaign, .. }: &Folder) -> Vec<Block> {
    let (tail, interval) = (campaign.summary.tail, campaign.summary.interval_head());
    // Each bit has few trials, so the charts would show nothing but wide intervals.
    if campaign.summary.outcomes.corruptions().0 == 0 && !breakdown.bits.is_empty() {
        return vec![Text(
            "No fault corrupted data silently, in any bit or kind of instruction.".into(),
        )];
    }
    let by_bit = breakdown
        .bits
        .iter()
        .filter(|(kind, _)| (2..=64).contains(&kind.width))
        .map(|(value, bits)| charts::bits(*value, bits, tail));
    let all: f64 = breakdown.families.values().map(|hits| hits.weighted_sdc()).sum();
    let rows = breakdown.families.iter().map(|(family, hits)| {
        let share = Cell::share(hits.weighted_sdc() / all.max(f64::MIN_POSITIVE));
        [Cell::text(family), Cell::count(hits.trials()), Cell::count(hits.sdc()), share]
            .into_iter()
            .chain(Cell::rate(&hits.rate(tail), hits.trials()))
            .collect()
    });
    let heads = ["instruction group", "trials", "sdc", "of all sdc", "SDC rate", &interval];
    let charts = Some(by_bit.collect::<Vec<_>>()).filter(|charts| !charts.is_empty());
    let remark = charts.as_ref().map(|_| {
        let wide = breakdown.bits.keys().any(|kind| kind.width == 64);
        let addresses =
            if wide { " Most 64-bit values are addresses, whose upper bits crash." } else { "" };
        Remark(format!("The lines are {interval}s.{addresses}"))
    });
    let table = (!breakdown.families.is_empty()).then(|| Table(table::Table::new(heads, rows)));
    [charts.map(Charts), remark, table].into_iter().flatten().collect()
}

fn errors(Folder { breakdown, .. }: &Folder) -> Vec<Block> {
    if breakdown.sizes.is_empty() {
        return Vec::new();
    }
    vec![
        Charts(vec![charts::sizes(&breakdown.sizes), charts::spreads(&breakdown.spreads)]),
        Remark("In the first data that the host reads wrong. ∞ is a NaN, an infinity, or an error in a zero; ? is data that isn't known to be floating-point.".into()),
    ]
}

fn diversity(folder: &Folder) -> Vec<Block> {
    let Some(Hardened { summary, starts, .. }) = &folder.hardened else { return Vec::new() };
    let Some(Audit { pairs, same_sm, min_stagger_ns, .. }) =
        summary.audit.filter(|audit| audit.pairs > 0)
    else {
        return Vec::new();
    };
    let closest = min_stagger_ns
        .map(|least| format!(" The closest pair started {} apart.", units::time(least)));
    let text = format!(
        "Of {} pairs of copies of a block, {} started on the same SM.{}",
        units::count(pairs),
        units::count(same_sm),
        closest.unwrap_or_default()
    );
    let remark = "A sample of the first protected launches; a line joins the copies of one block. Only the schemes half and srrs guarantee different SMs and times, and harden keeps to them unless it is given --cheapest or --scheme.".to_owned();
    let chart = (!starts.is_empty()).then(|| Charts(vec![charts::timeline(starts)]));
    [Some(Text(text)), chart, Some(Remark(remark))].into_iter().flatten().collect()
}

fn profile(folder: &Folder) -> Vec<Block> {
    let Some(Hardened { summary, .. }) = &folder.hardened else { return Vec::new() };
    figures::kernels(&summary.profile)
        .into_iter()
        .map(Table)
        .chain([Remark(figures::LEGEND.into())])
        .collect()
}

fn uncovered(
    Folder { campaign: Campaign { summary, identity, .. }, hardened, .. }: &Folder,
) -> Vec<Block> {
    let uncovered =
        hardened.as_ref().map_or(&summary.uncovered, |hardened| &hardened.summary.uncovered);
    let rows = uncovered.iter().map(|kernel| {
        vec![Cell::text(&kernel.name), Cell::count(kernel.launches), Cell::text(&kernel.reason)]
    });
    let list = match (uncovered.is_empty(), summary.launches_left_out) {
        (true, 0) => Some(Text("Every launch is covered.".into())),
        (true, _) => None,
        _ => Some(Table(table::Table::new(["kernel", "launches", "why, and the remedy"], rows))),
    };
    let scope = (summary.launches_left_out > 0).then(|| {
        Text(format!(
            "Launches that --kernel, --launch or --range left out: {}.",
            summary.launches_left_out
        ))
    });
    let notes = hardened.as_ref().map_or(&summary.notes, |hardened| &hardened.summary.notes);
    let notes = notes.iter().take(50).map(|note| Text(format!("Note: {}", Cell::text(note).text)));
    let level = match identity.settings.hits_elements() {
        true => "Faults hit data between launches, and no instructions.",
        false => {
            "Faults hit PTX, not machine code, and only values in registers and memory, one at a time."
        }
    };
    let each = if summary.amount().is_some() { "trial" } else { "fault" };
    let limits = format!(
        "{level} A campaign's rates are for each {each}, not for each hour. Intervals cover sampling and nothing else. warpguard has no safety certification."
    );
    list.into_iter().chain(scope).chain(notes).chain([Remark(limits)]).collect()
}

fn reproduce(folder: &Folder) -> Vec<Block> {
    let Campaign { summary, identity, provenance, .. } = &folder.campaign;
    let settings = &identity.settings;
    let seeds: Vec<String> =
        folder.campaigns().map(|campaign| campaign.summary.seed.to_string()).collect();
    let rounds = folder
        .hardened
        .as_ref()
        .map(|hardened| hardened.summary.verifications)
        .filter(|count| *count > 1);
    let facts = [
        ("Target", Some(target(folder))),
        ("Device", Some(summary.device_name.clone())),
        (
            "Tensor cores",
            Some(identity.tensor_cores)
                .filter(|cores| *cores != Default::default())
                .map(|cores| cores.to_string()),
        ),
        ("Driver", provenance.driver.as_ref().map(|version| format!("for CUDA {version}"))),
        ("Seed", Some(seeds.join(", and for the verification "))),
        ("Plans verified", rounds.map(|count| format!("{count}, each with faults of its own"))),
        (
            "Faults",
            Some(format!(
                "{} of group {}, model {}, among {} sites",
                units::count(summary.trials),
                summary.group,
                summary.manner(),
                units::count(summary.sites)
            )),
        ),
        ("Settled", Some(summary.paths())),
        ("Only kernels", settings.kernel.clone()),
        ("Only launches", settings.launches.as_ref().map(|range| format!("{range:?}"))),
        ("Only bit", settings.bit.map(|bit| bit.to_string())),
    ];
    let facts = facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
    let again = (!provenance.command.is_empty()).then(|| Command(command(&provenance.command)));
    again.into_iter().chain([Facts(facts.collect())]).collect()
}

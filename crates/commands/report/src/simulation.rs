//! The tables and the page of the scheduler model.

use crate::page::{self, Block};
use crate::svg::{Chart, ticks};
use crate::table::{Cell, Table};
use crate::units;
use warpguard_error::Result;
use warpguard_results::percent;
use warpguard_simulate::{Outcome, Policy, Simulation, Span};

fn seconds(time: f64) -> Cell {
    Cell::time((time * 1e9).round() as u64)
}

pub fn policies(simulation: &Simulation) -> Table {
    let ratio = |time: f64, policy| {
        let ratio = time / simulation.policies[&policy].time;
        Cell::number(ratio, format!("{ratio:.2}"))
    };
    let row = |(policy, own): (&Policy, &Outcome)| {
        let faults = own.scheduler_faults.map(|own| {
            Cell::number(
                own.harmful.into(),
                format!("{} of {}, up to {}", own.harmful, own.tried, percent(own.worst_same_sm)),
            )
        });
        let share = own.same_sm as f64 / own.pairs as f64;
        vec![
            Cell::text(policy),
            seconds(own.time),
            ratio(own.time, Policy::None),
            ratio(own.time, Policy::Default),
            if own.pairs > 0 { Cell::share(share) } else { Cell::absent() },
            own.min_stagger_ns.map_or(Cell::absent(), |own| Cell::time(own.round() as u64)),
            Cell::share(own.common_cause),
            faults.unwrap_or(Cell::absent()),
        ]
    };
    let heads =
        ["policy", "time", "to none", "to default", "same SM", "stagger", "in step", "stuck bits"];
    Table::new(heads, simulation.policies.iter().map(row))
}

pub fn kernels(simulation: &Simulation) -> Table {
    let rows = simulation.kernels.iter().map(|own| {
        let class = format!("{:?}", own.class).to_lowercase();
        vec![Cell::text(&own.name), Cell::text(class), Cell::count(own.launches), seconds(own.time)]
    });
    Table::new(["kernel", "class", "launches", "total time alone"], rows)
}

/// What the tables mean, a sentence each.
pub fn legend(simulation: &Simulation) -> Vec<String> {
    let fixed = [
        format!("All figures are modelled for the {}, not measured, and leave out copies and votes.", simulation.gpu.name),
        "Same SM: the pairs of copies of a block that share one. Stagger: the least time between their starts.".into(),
        format!("In step: the blocks' time in which one fault of {} in all SMs may harm both copies alike.", units::time(simulation.pulse_ns as u64)),
        "Stuck bits: the scheduler's faults that put more pairs of the longest launch on one SM, and the largest share of such pairs. Where all share one already, none can.".into(),
    ];
    fixed.into_iter().chain(simulation.notes.iter().cloned()).collect()
}

/// `end` is the same for all policies, so that their charts compare.
fn timeline(policy: Policy, spans: &[Span], sms: u32, end: f64) -> Chart {
    let across = ticks(end, 1.0);
    let (right, rows) = (across[across.len() - 1], ticks(sms.into(), 1.0));
    let label = |own: f64| if own < f64::from(sms) { format!("SM {own}") } else { String::new() };
    let mut chart = Chart::new(&policy.to_string(), "time", right, &rows, label);
    across.iter().for_each(|&own| chart.tick(own, units::time(own as u64)));
    for &Span { launch, copy, sm, start, end } in spans {
        let hint = format!(
            "launch {launch}, copy {copy}: SM {sm} for {}",
            units::time((end - start) as u64)
        );
        let low = sm as f64 + 0.1 + 0.4 * copy as f64;
        // A short kernel would vanish beside a long one.
        chart.rectangle(
            ["first", "second"][copy],
            [start, end.max(start + right / 500.0)],
            [low, low + 0.38],
            hint,
        );
    }
    if policy != Policy::None {
        chart.legend = vec![
            ("first", "■ first copy, below".into()),
            ("second", "■ second copy, above".into()),
        ];
    }
    chart
}

pub fn html(simulation: &Simulation) -> Result<String> {
    let spans = simulation.policies.values().flat_map(|own| &own.timeline);
    let (end, drawn) =
        spans.fold((0.0, 0), |(end, drawn), own| (own.end.max(end), drawn.max(own.launch + 1)));
    let chart = |(policy, own): (&Policy, &Outcome)| {
        timeline(*policy, &own.timeline, simulation.gpu.sms, end)
    };
    let explained = legend(simulation).into_iter().map(Block::Remark);
    let shown = Block::Remark(format!(
        "When each SM holds blocks, in the first {drawn} of {} launches.",
        simulation.launches
    ));
    page::single(
        format!("Scheduler policies on a modelled {}", simulation.gpu.name),
        vec![
            (
                "Policies",
                [Block::Table(policies(simulation))].into_iter().chain(explained).collect(),
            ),
            ("Kernels", vec![Block::Table(kernels(simulation))]),
            (
                "Timeline",
                vec![shown, Block::Charts(simulation.policies.iter().map(chart).collect())],
            ),
        ],
    )
}

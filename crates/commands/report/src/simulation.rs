//! The tables and the page of the scheduler model.

use crate::block::Block;
use crate::page;
use crate::svg::{Chart, ticks};
use crate::table::{Cell, Table};
use crate::units;
use warpguard_error::Result;
use warpguard_results::percent;
use warpguard_simulate::{PolicyResult, SchedulerPolicy, Simulation, Span};

fn seconds(time: f64) -> Cell {
    Cell::time((time * 1e9).round() as u64)
}

pub fn policies(simulation: &Simulation) -> Table {
    let ratio = |time: f64, policy| {
        let ratio = time / simulation.policies[&policy].time;
        Cell::number(ratio, format!("{ratio:.2}"))
    };
    let row = |(policy, result): (&SchedulerPolicy, &PolicyResult)| {
        let faults = result.scheduler_faults.map(|faults| {
            Cell::number(
                faults.harmful.into(),
                format!(
                    "{} of {}, up to {}",
                    faults.harmful,
                    faults.tried,
                    percent(faults.worst_same_sm)
                ),
            )
        });
        let share = result.same_sm as f64 / result.pairs as f64;
        vec![
            Cell::text(policy),
            seconds(result.time),
            ratio(result.time, SchedulerPolicy::None),
            ratio(result.time, SchedulerPolicy::Default),
            if result.pairs > 0 { Cell::share(share) } else { Cell::absent() },
            result.min_stagger_ns.map_or(Cell::absent(), |nanos| Cell::time(nanos.round() as u64)),
            Cell::share(result.common_cause),
            faults.unwrap_or(Cell::absent()),
        ]
    };
    let heads =
        ["policy", "time", "to none", "to default", "same SM", "stagger", "in step", "stuck bits"];
    Table::new(heads, simulation.policies.iter().map(row))
}

pub fn kernels(simulation: &Simulation) -> Table {
    let rows = simulation.kernels.iter().map(|kernel| {
        vec![
            Cell::text(&kernel.name),
            Cell::text(kernel.class),
            Cell::count(kernel.launches),
            seconds(kernel.time),
        ]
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

/// When each SM holds blocks under one policy. `end` is the same for all policies, so that their
/// charts can be compared.
fn timeline(policy: SchedulerPolicy, spans: &[Span], sms: u32, end: f64) -> Chart {
    let x_axis = ticks(end, 1.0);
    let (right, rows) = (x_axis[x_axis.len() - 1], ticks(sms.into(), 1.0));
    let label = |sm: f64| if sm < f64::from(sms) { format!("SM {sm}") } else { String::new() };
    let mut chart = Chart::new(&policy.to_string(), "time", right, &rows, label);
    x_axis.iter().for_each(|&tick| chart.tick(tick, units::time(tick as u64)));
    for &Span { launch, copy, sm, start, end } in spans {
        let tooltip = format!(
            "launch {launch}, copy {copy}: SM {sm} for {}",
            units::time((end - start) as u64)
        );
        let low = sm as f64 + 0.1 + 0.4 * copy as f64;
        // A short kernel would vanish beside a long one.
        chart.rectangle(
            ["first", "second"][copy],
            [start, end.max(start + right / 500.0)],
            [low, low + 0.38],
            tooltip,
        );
    }
    if policy != SchedulerPolicy::None {
        chart.legend = vec![
            ("first", "■ first copy, below".into()),
            ("second", "■ second copy, above".into()),
        ];
    }
    chart
}

pub fn html(simulation: &Simulation) -> Result<String> {
    let spans = simulation.policies.values().flat_map(|result| &result.timeline);
    let (end, drawn) =
        spans.fold((0.0, 0), |(end, drawn), span| (span.end.max(end), drawn.max(span.launch + 1)));
    let chart = |(policy, result): (&SchedulerPolicy, &PolicyResult)| {
        timeline(*policy, &result.timeline, simulation.gpu.sms, end)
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

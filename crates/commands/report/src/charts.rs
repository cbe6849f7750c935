//! The report's charts.

use crate::breakdown::{DECADES, ErrorSize, ValueKind};
use crate::folder::BlockStart;
use crate::hits::Hits;
use crate::svg::{Chart, Marker, tick_percent, ticks};
use crate::units;
use std::collections::BTreeMap;
use warpguard_harden::{CurvePoint, Summary};
use warpguard_results::percent;

/// The most plans that are drawn on a curve.
const MAX_POINTS: usize = 120;
/// The most kernels that a tooltip names.
const MAX_NAMES: usize = 8;
/// The CSS class of each replica.
const REPLICAS: [&str; 3] = ["first", "second", "third"];
const MARKERS: [Marker; 3] = [Marker::Circle, Marker::Square, Marker::Triangle];

/// The SDC rate for each bit of one kind of value.
pub fn bits(
    ValueKind { width, format }: ValueKind,
    bits: &BTreeMap<u32, Hits>,
    tail: f64,
) -> Chart {
    let what = format.map_or(format!("{width}-bit values"), |(name, _)| format!("{name} products"));
    let title = format!("SDC rate by bit, in {what}");
    let mut chart =
        Chart::new(&title, "bit, from the lowest", width.into(), &ticks(1.0, 0.0), tick_percent);
    if let Some((_, fraction)) = format {
        let ends = [0, fraction, width - 1, width].map(f64::from);
        for (field, name) in ends.windows(2).zip(["mantissa", "exponent", "sign"]) {
            chart.caption((field[0] + field[1]) / 2.0, name.into());
            chart.line("grid", &[[field[1], 0.0], [field[1], 1.0]]);
        }
    }
    for (&bit, hits) in bits {
        let (x, rate) = (f64::from(bit), hits.rate(tail));
        let tooltip = format!("bit {bit}: {} of {} trials", hits.sdc(), hits.trials());
        chart.bar("sdc", [x + 0.12, x + 0.88], rate.estimate, tooltip);
        chart.line("whisker", &[[x + 0.5, rate.low], [x + 0.5, rate.high]]);
    }
    for bit in (0..width).step_by(width.div_ceil(8) as usize).chain([width - 1]) {
        chart.tick(f64::from(bit) + 0.5, bit.to_string());
    }
    chart
}

/// Rounds a sum of weights to a count. Anything that was seen at all counts at least 1.
fn rounded(weight: Option<&f64>) -> u64 {
    weight.map_or(0, |weight| (weight.round() as u64).max(1))
}

fn histogram(title: &str, x_axis: &str, bars: &[(String, u64)]) -> Chart {
    let most = bars.iter().map(|bar| bar.1).max().unwrap_or(0) as f64;
    let mut chart = Chart::new(title, x_axis, bars.len() as f64, &ticks(most, 1.0), |tick| {
        units::count(tick as u64)
    });
    for (x, (name, count)) in (0..).map(f64::from).zip(bars) {
        chart.bar("sdc", [x + 0.1, x + 0.9], *count as f64, format!("{name}: {count}"));
        chart.tick(x + 0.5, name.clone());
    }
    chart
}

pub fn sizes(sizes: &BTreeMap<ErrorSize, f64>) -> Chart {
    let name = |size: ErrorSize| match size {
        ErrorSize::Decade(power) if power == *DECADES.start() => format!("<1e{}", power + 1),
        ErrorSize::Decade(power) if power == *DECADES.end() => format!("≥1e{power}"),
        ErrorSize::Decade(power @ 0..3) => 10u32.pow(power as u32).to_string(),
        ErrorSize::Decade(power) => format!("1e{power}"),
        ErrorSize::Infinite => "∞".into(),
        ErrorSize::Unknown => "?".into(),
    };
    let all = DECADES.map(ErrorSize::Decade).chain([ErrorSize::Infinite, ErrorSize::Unknown]);
    let bars: Vec<_> = all.map(|size| (name(size), rounded(sizes.get(&size)))).collect();
    histogram("Corruptions by their largest relative error", "from this size up to the next", &bars)
}

pub fn spreads(spreads: &BTreeMap<u32, f64>) -> Chart {
    let last = spreads.keys().copied().fold(3, u32::max);
    let name =
        |power: u32| if power < 5 { units::count(10u64.pow(power)) } else { format!("1e{power}") };
    let bars: Vec<_> =
        (0..=last).map(|power| (name(power), rounded(spreads.get(&power)))).collect();
    histogram("Corruptions by their wrong elements", "from this number up to the next", &bars)
}

/// Corruptions removed against added time, for the predicted plans and the verified one.
pub fn curve(summary: &Summary) -> Chart {
    let Summary { curve, goal, overhead, removed, .. } = summary;
    let most = curve.iter().map(|point| point.overhead).fold(*overhead, f64::max);
    let budget = goal.budget.filter(|budget| *budget <= 2.0 * most);
    let x_axis = ticks(most.max(budget.unwrap_or(0.0)), 1e-3);
    let right = x_axis[x_axis.len() - 1];
    let mut chart = Chart::new(
        "Corruptions removed",
        "added device time",
        right,
        &ticks(1.0, 0.0),
        tick_percent,
    );
    x_axis.iter().for_each(|&tick| chart.tick(tick, tick_percent(tick)));
    budget.inspect(|&budget| chart.line("goal", &[[budget, 0.0], [budget, 1.0]]));
    goal.target.inspect(|&target| chart.line("goal", &[[0.0, target], [right, target]]));
    let shown: Vec<&CurvePoint> =
        curve.iter().step_by(curve.len().div_ceil(MAX_POINTS).max(1)).chain(curve.last()).collect();
    let steps = shown
        .windows(2)
        .flat_map(|pair| [pair[0].overhead, pair[1].overhead].map(|x| [x, pair[0].removed]));
    chart.line(
        "curve",
        &steps.chain(shown.last().map(|last| [last.overhead, last.removed])).collect::<Vec<_>>(),
    );
    for CurvePoint { overhead, removed, protected } in shown {
        let short = |name: &String| name.chars().take(60).collect::<String>();
        let names: Vec<String> = protected
            .iter()
            .take(MAX_NAMES)
            .map(short)
            .chain((protected.len() > MAX_NAMES).then(|| "…".into()))
            .collect();
        let tooltip =
            format!("{} for {}: {}", percent(*removed), percent(*overhead), names.join(", "));
        chart.mark("first", [*overhead, *removed], Marker::Circle, 2.5, tooltip);
    }
    let (plan, words) = (
        [*overhead, removed.estimate],
        format!("the plan: {} for {}", percent(removed.estimate), percent(*overhead)),
    );
    chart.mark("second", plan, Marker::Square, 5.0, words.clone());
    chart.annotate(plan, words);
    chart.legend = vec![
        ("first", "● predicted".into()),
        ("second", "■ verified".into()),
        ("muted", "┄ goal".into()),
    ];
    chart
}

/// Where and when the audited blocks started. Each launch has a band with its own scale of time.
pub fn timeline(starts: &[BlockStart]) -> Chart {
    let launches: Vec<&[BlockStart]> = starts.chunk_by(|a, b| a.launch == b.launch).collect();
    let sms = ticks(starts.iter().map(|start| f64::from(start.sm)).fold(1.0, f64::max), 1.0);
    let x_axis = "launch; time runs to the right in each, over the span above it";
    let mut chart = Chart::new(
        "The SM on which each copy of a block started",
        x_axis,
        launches.len() as f64,
        &sms,
        |sm| format!("SM {sm}"),
    );
    for (band, starts) in (0..).map(f64::from).zip(launches) {
        let times = || starts.iter().map(|start| start.start_ns);
        let (first, last) = (times().min().unwrap_or(0), times().max().unwrap_or(0));
        let point = |start: &BlockStart| {
            [
                band + 0.15 + 0.7 * (start.start_ns - first) as f64 / (last - first).max(1) as f64,
                start.sm.into(),
            ]
        };
        chart.line("grid", &[[band + 1.0, 0.0], [band + 1.0, f64::MAX]]);
        chart.tick(band + 0.5, starts[0].launch.to_string());
        chart.caption(band + 0.5, units::time(last - first));
        let mut blocks: BTreeMap<u64, Vec<[f64; 2]>> = BTreeMap::new();
        starts.iter().for_each(|start| blocks.entry(start.block).or_default().push(point(start)));
        blocks.values().for_each(|copies| chart.line("link", copies));
        for start @ BlockStart { launch, replica, block, sm, start_ns } in starts {
            let tooltip = format!(
                "launch {launch}, block {block}, replica {replica}: SM {sm} at {}",
                units::time(start_ns - first)
            );
            chart.mark(REPLICAS[replica % 3], point(start), MARKERS[replica % 3], 2.5, tooltip);
        }
    }
    let copies = starts.iter().map(|start| start.replica % 3 + 1).max().unwrap_or(0);
    chart.legend = (0..copies)
        .map(|replica| {
            (REPLICAS[replica], format!("{} replica {replica}", ["●", "■", "▲"][replica]))
        })
        .collect();
    chart
}

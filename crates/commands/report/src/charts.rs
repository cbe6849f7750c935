//! The report's charts.

use crate::breakdown::{DECADES, Size, Value};
use crate::folder::Start;
use crate::hits::Hits;
use crate::svg::{Chart, tick_percent, ticks};
use crate::units;
use std::collections::BTreeMap;
use warpguard_harden::{CurvePoint, Summary};
use warpguard_results::percent;

/// The most plans that are drawn on a curve, and the most kernels that a hint names.
const POINTS: usize = 120;
const NAMES: usize = 8;
const REPLICAS: [&str; 3] = ["first", "second", "third"];

pub fn bits(Value { width, format }: Value, bits: &BTreeMap<u32, Hits>, tail: f64) -> Chart {
    let what = format.map_or(format!("{width}-bit values"), |own| format!("{} products", own.0));
    let title = format!("SDC rate by bit, in {what}");
    let mut chart =
        Chart::new(&title, "bit, from the lowest", width.into(), &ticks(1.0, 0.0), tick_percent);
    if let Some((_, fraction)) = format {
        let ends = [0, fraction, width - 1, width].map(f64::from);
        for (field, name) in ends.windows(2).zip(["mantissa", "exponent", "sign"]) {
            chart.cap((field[0] + field[1]) / 2.0, name.into());
            chart.line("grid", &[[field[1], 0.0], [field[1], 1.0]]);
        }
    }
    for (&bit, hits) in bits {
        let (x, rate) = (f64::from(bit), hits.rate(tail));
        let hint = format!("bit {bit}: {} of {} trials", hits.sdc(), hits.trials());
        chart.bar("sdc", [x + 0.12, x + 0.88], rate.estimate, hint);
        chart.line("whisker", &[[x + 0.5, rate.low], [x + 0.5, rate.high]]);
    }
    for bit in (0..width).step_by(width.div_ceil(8) as usize).chain([width - 1]) {
        chart.tick(f64::from(bit) + 0.5, bit.to_string());
    }
    chart
}

/// A sum of weights as a count. What was seen at all is at least 1.
fn rounded(weight: Option<&f64>) -> u64 {
    weight.map_or(0, |own| (own.round() as u64).max(1))
}

fn histogram(title: &str, across: &str, bars: &[(String, u64)]) -> Chart {
    let most = bars.iter().map(|own| own.1).max().unwrap_or(0) as f64;
    let mut chart = Chart::new(title, across, bars.len() as f64, &ticks(most, 1.0), |own| {
        units::count(own as u64)
    });
    for (x, (name, count)) in (0..).map(f64::from).zip(bars) {
        chart.bar("sdc", [x + 0.1, x + 0.9], *count as f64, format!("{name}: {count}"));
        chart.tick(x + 0.5, name.clone());
    }
    chart
}

pub fn sizes(sizes: &BTreeMap<Size, f64>) -> Chart {
    let name = |size: Size| match size {
        Size::Decade(power) if power == *DECADES.start() => format!("<1e{}", power + 1),
        Size::Decade(power) if power == *DECADES.end() => format!("≥1e{power}"),
        Size::Decade(power @ 0..3) => 10u32.pow(power as u32).to_string(),
        Size::Decade(power) => format!("1e{power}"),
        Size::Infinite => "∞".into(),
        Size::Unknown => "?".into(),
    };
    let all = DECADES.map(Size::Decade).chain([Size::Infinite, Size::Unknown]);
    let bars: Vec<_> = all.map(|size| (name(size), rounded(sizes.get(&size)))).collect();
    histogram("Corruptions by their largest relative error", "from this size up to the next", &bars)
}

pub fn spreads(spreads: &BTreeMap<u32, f64>) -> Chart {
    let last = spreads.keys().copied().fold(3, u32::max);
    let name =
        |power: u32| if power < 5 { units::count(10u64.pow(power)) } else { format!("1e{power}") };
    let bars: Vec<_> = (0..=last).map(|own| (name(own), rounded(spreads.get(&own)))).collect();
    histogram("Corruptions by their wrong elements", "from this number up to the next", &bars)
}

pub fn curve(summary: &Summary) -> Chart {
    let Summary { curve, goal, overhead, removed, .. } = summary;
    let most = curve.iter().map(|own| own.overhead).fold(*overhead, f64::max);
    let budget = goal.budget.filter(|own| *own <= 2.0 * most);
    let across = ticks(most.max(budget.unwrap_or(0.0)), 1e-3);
    let right = across[across.len() - 1];
    let mut chart = Chart::new(
        "Corruptions removed",
        "added device time",
        right,
        &ticks(1.0, 0.0),
        tick_percent,
    );
    across.iter().for_each(|&own| chart.tick(own, tick_percent(own)));
    budget.inspect(|&own| chart.line("goal", &[[own, 0.0], [own, 1.0]]));
    goal.target.inspect(|&own| chart.line("goal", &[[0.0, own], [right, own]]));
    let shown: Vec<&CurvePoint> =
        curve.iter().step_by(curve.len().div_ceil(POINTS).max(1)).chain(curve.last()).collect();
    let steps = shown
        .windows(2)
        .flat_map(|pair| [pair[0].overhead, pair[1].overhead].map(|x| [x, pair[0].removed]));
    chart.line(
        "curve",
        &steps.chain(shown.last().map(|own| [own.overhead, own.removed])).collect::<Vec<_>>(),
    );
    for CurvePoint { overhead, removed, protected } in shown {
        let short = |name: &String| name.chars().take(60).collect::<String>();
        let names: Vec<String> = protected
            .iter()
            .take(NAMES)
            .map(short)
            .chain((protected.len() > NAMES).then(|| "…".into()))
            .collect();
        let hint =
            format!("{} for {}: {}", percent(*removed), percent(*overhead), names.join(", "));
        chart.mark("first", [*overhead, *removed], 0, 2.5, hint);
    }
    let (plan, words) = (
        [*overhead, removed.estimate],
        format!("the plan: {} for {}", percent(removed.estimate), percent(*overhead)),
    );
    chart.mark("second", plan, 1, 5.0, words.clone());
    chart.annotate(plan, words);
    chart.legend = vec![
        ("first", "● predicted".into()),
        ("second", "■ verified".into()),
        ("muted", "┄ goal".into()),
    ];
    chart
}

/// Each launch has a band with its own scale of time.
pub fn timeline(starts: &[Start]) -> Chart {
    let launches: Vec<&[Start]> = starts.chunk_by(|a, b| a.launch == b.launch).collect();
    let sms = ticks(starts.iter().map(|own| f64::from(own.sm)).fold(1.0, f64::max), 1.0);
    let across = "launch; time runs to the right in each, over the span above it";
    let mut chart = Chart::new(
        "The SM on which each copy of a block started",
        across,
        launches.len() as f64,
        &sms,
        |own| format!("SM {own}"),
    );
    for (band, starts) in (0..).map(f64::from).zip(launches) {
        let times = || starts.iter().map(|own| own.start_ns);
        let (first, last) = (times().min().unwrap_or(0), times().max().unwrap_or(0));
        let point = |own: &Start| {
            [
                band + 0.15 + 0.7 * (own.start_ns - first) as f64 / (last - first).max(1) as f64,
                own.sm.into(),
            ]
        };
        chart.line("grid", &[[band + 1.0, 0.0], [band + 1.0, f64::MAX]]);
        chart.tick(band + 0.5, starts[0].launch.to_string());
        chart.cap(band + 0.5, units::time(last - first));
        let mut blocks: BTreeMap<u64, Vec<[f64; 2]>> = BTreeMap::new();
        starts.iter().for_each(|own| blocks.entry(own.block).or_default().push(point(own)));
        blocks.values().for_each(|copies| chart.line("link", copies));
        for own @ Start { launch, replica, block, sm, start_ns } in starts {
            let hint = format!(
                "launch {launch}, block {block}, replica {replica}: SM {sm} at {}",
                units::time(start_ns - first)
            );
            chart.mark(REPLICAS[replica % 3], point(own), replica % 3, 2.5, hint);
        }
    }
    let copies = starts.iter().map(|own| own.replica % 3 + 1).max().unwrap_or(0);
    chart.legend = (0..copies)
        .map(|own| (REPLICAS[own], format!("{} replica {own}", ["●", "■", "▲"][own])))
        .collect();
    chart
}

//! The rates by layer, by buffer and by bit error rate, for the page and as JSON.

use crate::block::Block::{self, *};
use crate::folder::Folder;
use crate::hits::Hits;
use crate::svg::{Chart, Marker, tick_percent, ticks};
use crate::table::{self, Cell};
use serde::Serialize;
use warpguard_results::{Rate, percent};

/// The trials that have something in common.
#[derive(Debug, Clone, Serialize)]
pub struct Trials {
    trials: u64,
    sdc: u64,
    sdc_rate: Rate,
}

#[derive(Debug, Clone, Serialize)]
pub struct ByBuffer {
    buffer: String,
    #[serde(flatten)]
    all: Trials,
}

#[derive(Debug, Clone, Serialize)]
pub struct ByBit {
    width: u32,
    bit: u32,
    #[serde(flatten)]
    all: Trials,
}

#[derive(Debug, Clone, Serialize)]
pub struct ByRate {
    bit_error_rate: f64,
    #[serde(flatten)]
    all: Trials,
    /// With `--top-k`, the share of the samples that kept their classes.
    accuracy: Option<Rate>,
}

/// One folder's rates. The field names are its JSON.
#[derive(Debug, Clone, Serialize)]
pub struct Rates {
    by_buffer: Vec<ByBuffer>,
    by_bit: Vec<ByBit>,
    by_bit_error_rate: Vec<ByRate>,
    weights: Vec<[f64; 2]>,
}

impl Folder {
    pub fn rates(&self) -> Rates {
        let (summary, breakdown) = (&self.campaign.summary, &self.breakdown);
        let of = |hits: &Hits| Trials {
            trials: hits.trials(),
            sdc: hits.sdc(),
            sdc_rate: hits.rate(summary.tail),
        };
        let bits = breakdown.bits.iter().flat_map(|(kind, bits)| {
            bits.iter().map(|(&bit, hits)| ByBit { width: kind.width, bit, all: of(hits) })
        });
        let rates =
            summary.bit_error_rates.iter().zip(&breakdown.rates).map(|(&rate, trials)| ByRate {
                bit_error_rate: rate.into(),
                all: of(&trials.hits),
                accuracy: summary.samples.map(|samples| trials.accuracy(samples, summary.tail)),
            });
        let mut rates: Vec<ByRate> = rates.filter(|rate| rate.all.trials > 0).collect();
        rates.sort_by(|a, b| a.bit_error_rate.total_cmp(&b.bit_error_rate));
        Rates {
            by_buffer: breakdown
                .buffers
                .iter()
                .map(|(name, hits)| ByBuffer { buffer: name.clone(), all: of(hits) })
                .collect(),
            by_bit: bits.collect(),
            by_bit_error_rate: rates,
            weights: breakdown.weights.clone(),
        }
    }
}

fn cells(name: impl ToString, all: &Trials) -> Vec<Cell> {
    let counts = [Cell::text(name), Cell::count(all.trials), Cell::count(all.sdc)];
    counts.into_iter().chain(Cell::rate(&all.sdc_rate, all.trials)).collect()
}

pub fn layers(folder: &Folder) -> Vec<Block> {
    let summary = &folder.campaign.summary;
    let layers = &summary.layers;
    if layers.is_empty() {
        return Vec::new();
    }
    let highest = layers.iter().map(|layer| layer.sdc_rate.estimate).fold(0.01, f64::max);
    let axis = ticks(highest, 0.0);
    let mut chart = Chart::new(
        "SDC rate by layer",
        "layers, in the order in which they run",
        layers.len() as f64,
        &axis,
        tick_percent,
    );
    let all: f64 = layers.iter().map(|layer| layer.sdc_rate.estimate * layer.sites as f64).sum();
    let mut rows = Vec::new();
    for (x, layer) in (0..).map(f64::from).zip(layers) {
        let name = if layer.name.is_empty() { "outside all ranges" } else { &layer.name };
        let (rate, (sdc, trials)) = (layer.sdc_rate, layer.outcomes.corruptions());
        chart.bar(
            "sdc",
            [x + 0.1, x + 0.9],
            rate.estimate,
            format!("{name}: {sdc} of {trials} trials"),
        );
        let share = Cell::share(rate.estimate * layer.sites as f64 / all.max(f64::MIN_POSITIVE));
        let extra = [Cell::count(layer.sites), share];
        rows.push(
            cells(name, &Trials { trials, sdc, sdc_rate: rate }).into_iter().chain(extra).collect(),
        );
    }
    let interval = summary.interval_head();
    let heads = ["layer", "trials", "sdc", "SDC rate", &interval, "sites", "of all sdc"];
    let remark = "A launch's layer is its innermost NVTX range. Its share of all corruptions is its rate times its sites.";
    let chart = (all > 0.0).then(|| Charts(vec![chart]));
    chart
        .into_iter()
        .chain([Table(table::Table::new(heads, rows)), Remark(remark.into())])
        .collect()
}

pub fn buffers(folder: &Folder) -> Vec<Block> {
    let mut buffers = folder.rates().by_buffer;
    buffers.sort_by(|a, b| b.all.sdc_rate.low.total_cmp(&a.all.sdc_rate.low));
    let rows = buffers.iter().map(|row| cells(&row.buffer, &row.all));
    let interval = folder.campaign.summary.interval_head();
    let table = table::Table::new(["buffer", "trials", "sdc", "SDC rate", &interval], rows);
    if buffers.is_empty() { Vec::new() } else { vec![Table(table)] }
}

pub fn bit_error_rates(folder: &Folder) -> Vec<Block> {
    let rates = folder.rates().by_bit_error_rate;
    let Some((first, last)) = rates.first().zip(rates.last()) else { return Vec::new() };
    let (low, high) =
        (first.bit_error_rate.log10().floor() - 0.5, last.bit_error_rate.log10().ceil() + 0.5);
    let title = if first.accuracy.is_some() {
        "Samples that keep their classes"
    } else {
        "Trials with no silent corruption"
    };
    let mut chart = Chart::new(title, "bit error rate", high - low, &ticks(1.0, 0.0), tick_percent);
    for power in (low.ceil() as i32..=high as i32).step_by(((high - low) / 8.0).ceil() as usize) {
        chart.tick(f64::from(power) - low, format!("1e{power}"));
    }
    let (mut points, mut rows) = (Vec::new(), Vec::new());
    for ByRate { bit_error_rate, all, accuracy } in &rates {
        let Rate { estimate, low: least, high: most } = all.sdc_rate;
        let shown = accuracy.unwrap_or(Rate {
            estimate: 1.0 - estimate,
            low: 1.0 - most,
            high: 1.0 - least,
        });
        let (x, name) = (bit_error_rate.log10() - low, format!("{bit_error_rate:e}"));
        points.push([x, shown.estimate]);
        chart.line("whisker", &[[x, shown.low], [x, shown.high]]);
        chart.mark(
            "first",
            [x, shown.estimate],
            Marker::Circle,
            3.0,
            format!("{name}: {}", percent(shown.estimate)),
        );
        let accuracy = accuracy.iter().flat_map(|rate| Cell::rate(rate, all.trials));
        rows.push(cells(name, all).into_iter().chain(accuracy).collect());
    }
    chart.line("curve", &points);
    let interval = folder.campaign.summary.interval_head();
    let more = first.accuracy.map(|_| ["accuracy", &interval]);
    let heads = ["bit error rate", "trials", "sdc", "SDC rate", &interval]
        .into_iter()
        .chain(more.into_iter().flatten());
    let remark = more.map(|_| Remark("Accuracy is measured against the classes without any fault, and not against labels. A trial that crashes, hangs or is unresolved has no sample right.".into()));
    [Charts(vec![chart]), Table(table::Table::new(heads, rows))].into_iter().chain(remark).collect()
}

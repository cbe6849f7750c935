//! The report on several campaigns with one bound, and the rows for an FMEDA.

use crate::block::Block::{self, *};
use crate::export::escape_formula;
use crate::table::{self, Cell};
use crate::{Folder, page, sections, units, verdict};
use std::io::Write;
use std::path::Path;
use warpguard_error::{Error, Result};
use warpguard_results::{CampaignPart, Combined, Fmeda, FmedaRow, level, percent};

const MAX_SUMMARY_BYTES: u64 = 256 << 20;

/// What `inject` has written for several campaigns.
pub struct CombinedFolder {
    summary: Combined,
    /// In the order of the summary's.
    pub parts: Vec<Folder>,
}

impl CombinedFolder {
    pub fn open(path: &Path) -> Result<CombinedFolder> {
        let file = path.join(Combined::FILE);
        let wrong = |problem: String| Error::Input(format!("{}: {problem}", file.display()));
        let damaged =
            |cause: &dyn std::fmt::Display| wrong(format!("{cause}; run its command again"));
        let text = warpguard_input::read(&file, MAX_SUMMARY_BYTES).map_err(Error::input(&file))?;
        let value: serde_json::Value =
            serde_json::from_slice(&text).map_err(|error| damaged(&error))?;
        if value["version"].as_u64() > Some(Combined::VERSION.into()) {
            return Err(wrong(format!(
                "this warpguard reads up to format version {}; upgrade warpguard",
                Combined::VERSION
            )));
        }
        let summary: Combined = serde_json::from_value(value).map_err(|error| damaged(&error))?;
        let open = |part: &CampaignPart| {
            let folder = Folder::open(&path.join(&part.folder))?;
            let now = CampaignPart::new(
                part.folder.clone(),
                part.input.clone(),
                part.is_reference,
                &folder.campaign.summary,
            );
            let is_same = now.outcomes == part.outcomes
                && (now.sdc_rate.high - part.sdc_rate.high).abs() < 1e-9;
            is_same
                .then_some(folder)
                .ok_or_else(|| damaged(&format!("the campaign {} has changed since", part.folder)))
        };
        Ok(CombinedFolder {
            parts: summary.parts.iter().map(open).collect::<Result<_>>()?,
            summary,
        })
    }

    /// The page. It ends with the details of the campaign that sets the bound.
    pub fn html(&self) -> Result<String> {
        let summary = &self.summary;
        let mut parts = summary.parts.iter().zip(&self.parts);
        let (_, worst) = parts
            .find(|(part, _)| part.folder == summary.worst)
            .ok_or_else(|| Error::Input(format!("{} lacks its worst part", Combined::FILE)))?;
        let mut sections = vec![("", self.verdict()), ("Campaigns", self.campaigns())];
        if let Some(fmeda) = summary.fmeda.as_ref().filter(|_| summary.invalid.is_empty()) {
            sections
                .push(("Rows for an FMEDA", vec![Table(fmeda_table(fmeda)), Remark(TERMS.into())]));
            sections.push((
                "What these rows leave out",
                fmeda.left_out.iter().cloned().map(Text).collect(),
            ));
        }
        sections.push(("Programs and data", self.inputs()));
        sections.push(("The campaign that sets the bound", verdict::verdict(worst)));
        let details = sections::ALL[1..].iter().map(|(title, blocks)| (*title, blocks(worst)));
        sections.extend(details.filter(|(_, blocks)| !blocks.is_empty()));
        page::single(sections::target(worst), sections)
    }

    fn verdict(&self) -> Vec<Block> {
        let summary @ Combined { sdc_rate, confidence, .. } = &self.summary;
        let gate = summary.gate.zip(summary.gate_verdict());
        let gate = gate
            .map(|(gate, text)| Verdict(text + ".", if gate.passed { "met" } else { "missed" }));
        let counted = summary.parts.iter().filter(|part| !part.is_reference).count();
        let mut figures = vec![
            [
                "Silent corruptions per run".into(),
                format!("≤ {}", sdc_rate.at_most()),
                format!("with {} confidence", level(*confidence)),
            ],
            [
                "Trials".into(),
                units::count(summary.trials),
                format!("in {counted} campaign{}", if counted == 1 { "" } else { "s" }),
            ],
        ];
        let rows = summary
            .fmeda
            .iter()
            .filter(|_| summary.invalid.is_empty())
            .flat_map(|fmeda| &fmeda.rows);
        figures.extend(rows.filter(|row| row.group.is_none()).map(|row| {
            let name = format!("Failures per hour, {}", row.duration);
            [
                name,
                format!("≤ {}", at_most(row.failures_per_hour_at_most)),
                format!("the estimate is {}", three_digits(row.failures_per_hour)),
            ]
        }));
        let invalid = summary.invalid.iter().map(verdict::not_valid);
        invalid.chain(gate).chain([Verdict(summary.verdict(), "plain"), Figures(figures)]).collect()
    }

    fn campaigns(&self) -> Vec<Block> {
        let remark = "All these intervals hold at once. Each campaign has a folder of its name, with a report of its own.";
        let references = self.summary.parts.iter().any(|part| part.is_reference);
        let references =
            references.then_some(" The unprotected ones serve only for the diagnostic coverage.");
        vec![
            Table(parts_table(&self.summary)),
            Remark(format!("{remark}{}", references.unwrap_or_default())),
        ]
    }

    /// Each input's command and hashes, and what took no faults in it.
    fn inputs(&self) -> Vec<Block> {
        let parts: Vec<_> = self
            .summary
            .parts
            .iter()
            .zip(&self.parts)
            .filter(|(part, _)| !part.is_reference)
            .collect();
        let row = |parts: &[(&CampaignPart, &Folder)]| {
            let summaries = || parts.iter().map(|(_, folder)| &folder.campaign.summary);
            let hashes = summaries()
                .flat_map(|summary| &summary.setup)
                .take(1)
                .flat_map(|setup| &setup.hashes);
            let hashes: Vec<_> =
                hashes.map(|(what, hash)| format!("{} {hash}", what.replace('_', " "))).collect();
            let share = summaries().map(|summary| summary.covered).fold(1.0, f64::min);
            let left_out = summaries().map(|summary| summary.launches_left_out).max().unwrap_or(0);
            vec![
                Cell::text(sections::target(parts[0].1)),
                Cell::share(share),
                Cell::count(left_out),
                Cell::text(hashes.join(", ")),
            ]
        };
        let heads = [
            "command",
            "device time in kernels that can take faults",
            "launches left out",
            "hashes",
        ];
        vec![Table(table::Table::new(
            heads,
            parts.chunk_by(|a, b| a.0.input == b.0.input).map(row),
        ))]
    }
}

const TERMS: &str = "A FIT is one failure in 10⁹ hours. Safe faults leave the result right or tolerable. Detected ones are \
                     corrected, or end the program with an error. The rest are residual. Diagnostic coverage is the share of the \
                     unprotected program's residual rate that the protection removes. Each row is for its worst input.";

/// A number with three digits.
fn three_digits(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        0.001..1000.0 => format!("{value:.*}", (2.0 - value.log10().floor()) as usize),
        _ => format!("{value:.2e}"),
    }
}

/// The same, rounded up.
fn at_most(value: f64) -> String {
    let unit = 10f64.powf(value.max(1e-300).log10().floor() - 2.0);
    three_digits((value / unit - 1e-9).ceil() * unit)
}

pub fn parts_table(summary: &Combined) -> table::Table {
    let has_inputs = summary.parts.iter().any(|part| part.input.is_some());
    let row = |part: &CampaignPart| {
        let (corruptions, counted) = part.outcomes.corruptions();
        let start = [Cell::text(&part.folder)].into_iter().chain(part.input.iter().map(Cell::text));
        start
            .chain([Cell::count(part.trials), Cell::count(corruptions)])
            .chain(Cell::rate(&part.sdc_rate, counted))
            .collect()
    };
    let heads = ["campaign"].into_iter().chain(has_inputs.then_some("input"));
    table::Table::new(
        heads.chain(["trials", "sdc", "rate per run", "interval"]),
        summary.parts.iter().map(row),
    )
}

pub fn fmeda_table(fmeda: &Fmeda) -> table::Table {
    let has_protection = fmeda.rows.iter().any(|row| row.diagnostic_coverage.is_some());
    let row = |row: &FmedaRow| {
        let fit = |value: f64| Cell::number(value, three_digits(value));
        let bound = Cell::number(row.residual_fit_at_most, at_most(row.residual_fit_at_most));
        let least = row.diagnostic_coverage_at_least.map(|low| {
            Cell::number(low, warpguard_results::Rate { estimate: low, low, high: low }.at_least())
        });
        let coverage =
            [row.diagnostic_coverage.map(|share| Cell::number(share, percent(share))), least];
        let coverage = coverage
            .into_iter()
            .filter(|_| has_protection)
            .map(|cell| cell.unwrap_or(Cell::absent()));
        let start = [Cell::text(&row.element), Cell::text(&row.duration), fit(row.raw_fit)];
        let shares = [row.safe, row.detected, row.residual].map(Cell::share);
        start
            .into_iter()
            .chain(shares)
            .chain([fit(row.residual_fit), bound])
            .chain(coverage)
            .collect()
    };
    let heads = [
        "element",
        "duration",
        "raw FIT",
        "safe",
        "detected",
        "residual",
        "residual FIT",
        "at most",
    ];
    let coverage = ["diagnostic coverage", "at least"].into_iter().filter(|_| has_protection);
    table::Table::new(heads.into_iter().chain(coverage), fmeda.rows.iter().map(row))
}

pub fn fmeda_csv(fmeda: &Fmeda, to: impl Write) -> std::io::Result<()> {
    let mut writer = ::csv::Writer::from_writer(to);
    let escaped = |text: &String| {
        let mut text = text.into();
        escape_formula(&mut text);
        text.into_owned()
    };
    for row in &fmeda.rows {
        writer.serialize(FmedaRow {
            element: escaped(&row.element),
            input: row.input.as_ref().map(escaped),
            ..row.clone()
        })?;
    }
    writer.flush()
}

#[test]
fn an_upper_end_is_rounded_up() {
    let shown = [0.0, 6.8701, 400.0, 999.1, 0.26143, 1.001e-10].map(at_most);
    assert_eq!(shown, ["0", "6.88", "400", "1.00e3", "0.262", "1.01e-10"]);
}

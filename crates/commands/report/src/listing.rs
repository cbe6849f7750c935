//! Lines of source or PTX, with the corruptions that start in them.

use crate::breakdown::Text;
use crate::folder::Folder;
use crate::table::Cell;
use std::collections::{BTreeMap, BTreeSet};
use warpguard_ptx::plain_name;
use warpguard_results::percent;

/// Only so many of the lines with the most corruptions are shown, with the source around them.
const WORST: usize = 40;
const CONTEXT: u32 = 2;

pub struct Listing {
    pub title: String,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub number: u32,
    pub text: String,
    /// Lines are left out before it.
    pub after_gap: bool,
    /// From 0 to 1, for the worst line.
    pub heat: f64,
    /// Empty where no fault hit it.
    pub share: String,
    pub counts: String,
}

/// The worst file first, and the share of all corruptions in instructions that they show.
pub fn listings(Folder { breakdown, campaign, .. }: &Folder) -> (Vec<Listing>, f64) {
    let all = breakdown.lines.iter().flat_map(|(text, lines)| {
        lines.iter().map(move |(line, own)| (own.0.weighted_sdc(), text, *line))
    });
    let mut worst: Vec<_> = all.filter(|own| own.0 > 0.0).collect();
    worst.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (total, most) =
        (worst.iter().map(|own| own.0).sum::<f64>(), worst.first().map_or(1.0, |own| own.0));
    let mut wanted: BTreeMap<&Text, BTreeSet<u32>> = BTreeMap::new();
    for &(_, text, line) in worst.iter().take(WORST) {
        let context = if matches!(text, Text::Source(_)) { CONTEXT } else { 0 };
        wanted
            .entry(text)
            .or_default()
            .extend(line.saturating_sub(context)..=line.saturating_add(context));
    }
    let listing = |(text, numbers): (&Text, BTreeSet<u32>)| {
        let (title, known) = match text {
            Text::Source(file) => (file.clone(), campaign.provenance.sources.get(file)),
            Text::Ptx(kernel) => {
                (format!("PTX of {}", plain_name(kernel)), campaign.provenance.ptx.get(kernel))
            }
        };
        let (mut lines, mut sdc) = (Vec::<Line>::new(), 0.0);
        for number in numbers {
            let hit = breakdown.lines[text].get(&number);
            let Some(words) = known.and_then(|own| own.get(&number)).or(hit.map(|own| &own.1))
            else {
                continue;
            };
            let hits = hit.map(|own| &own.0);
            sdc += hits.map_or(0.0, |own| own.weighted_sdc());
            lines.push(Line {
                number,
                text: if matches!(text, Text::Ptx(_)) {
                    words.split_whitespace().collect::<Vec<_>>().join(" ")
                } else {
                    words.clone()
                },
                after_gap: lines.last().is_some_and(|last| last.number + 1 < number),
                heat: hits.map_or(0.0, |own| (own.weighted_sdc() / most).sqrt()),
                share: hits.map(|own| percent(own.weighted_sdc() / total)).unwrap_or_default(),
                counts: hits
                    .map(|own| format!("{} of {}", own.sdc(), own.trials()))
                    .unwrap_or_default(),
            });
        }
        (sdc, Listing { title: Cell::text(title).text, lines })
    };
    let mut listings: Vec<_> = wanted.into_iter().map(listing).collect();
    listings.sort_by(|a, b| b.0.total_cmp(&a.0));
    let shown = listings.iter().map(|own| own.0).sum::<f64>() / total;
    (listings.into_iter().map(|own| own.1).collect(), shown)
}

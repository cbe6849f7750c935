//! Lines of source or PTX, with the corruptions that start in them.

use crate::breakdown::Origin;
use crate::folder::Folder;
use crate::table::Cell;
use std::collections::{BTreeMap, BTreeSet};
use warpguard_ptx::plain_name;
use warpguard_results::percent;

/// How many of the lines with the most corruptions are shown.
const WORST_LINES: usize = 40;
/// How many lines of source are shown before and after each.
const CONTEXT_LINES: u32 = 2;

pub struct Listing {
    pub title: String,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub number: u32,
    pub text: String,
    /// Whether lines are left out before this one.
    pub after_gap: bool,
    /// How strongly the line is shaded: from 0, to 1 for the worst line.
    pub heat: f64,
    /// The line's share of the corruptions. This and `counts` are empty if no fault hit the line.
    pub share: String,
    pub counts: String,
}

/// Returns the listings, worst first, and the share that their lines have of all corruptions that
/// start in instructions.
pub fn listings(Folder { breakdown, campaign, .. }: &Folder) -> (Vec<Listing>, f64) {
    let all = breakdown.lines.iter().flat_map(|(text, lines)| {
        lines.iter().map(move |(line, (hits, _))| (hits.weighted_sdc(), text, *line))
    });
    let mut worst: Vec<_> = all.filter(|(sdc, ..)| *sdc > 0.0).collect();
    worst.sort_by(|a, b| b.0.total_cmp(&a.0));
    let total: f64 = worst.iter().map(|(sdc, ..)| sdc).sum();
    let most = worst.first().map_or(1.0, |(sdc, ..)| *sdc);
    let mut wanted: BTreeMap<&Origin, BTreeSet<u32>> = BTreeMap::new();
    for &(_, text, line) in worst.iter().take(WORST_LINES) {
        let context = if matches!(text, Origin::Source(_)) { CONTEXT_LINES } else { 0 };
        wanted
            .entry(text)
            .or_default()
            .extend(line.saturating_sub(context)..=line.saturating_add(context));
    }
    let listing = |(text, numbers): (&Origin, BTreeSet<u32>)| {
        let (title, known) = match text {
            Origin::Source(file) => (file.clone(), campaign.provenance.sources.get(file)),
            Origin::Ptx(kernel) => {
                (format!("PTX of {}", plain_name(kernel)), campaign.provenance.ptx.get(kernel))
            }
        };
        let (mut lines, mut sdc) = (Vec::<Line>::new(), 0.0);
        for number in numbers {
            let hit = breakdown.lines[text].get(&number);
            let mnemonic = hit.map(|(_, mnemonic)| mnemonic);
            let Some(words) = known.and_then(|lines| lines.get(&number)).or(mnemonic) else {
                continue;
            };
            let hits = hit.map(|(hits, _)| hits);
            sdc += hits.map_or(0.0, |hits| hits.weighted_sdc());
            lines.push(Line {
                number,
                text: if matches!(text, Origin::Ptx(_)) {
                    words.split_whitespace().collect::<Vec<_>>().join(" ")
                } else {
                    words.clone()
                },
                after_gap: lines.last().is_some_and(|last| last.number + 1 < number),
                heat: hits.map_or(0.0, |hits| (hits.weighted_sdc() / most).sqrt()),
                share: hits.map(|hits| percent(hits.weighted_sdc() / total)).unwrap_or_default(),
                counts: hits
                    .map(|hits| format!("{} of {}", hits.sdc(), hits.trials()))
                    .unwrap_or_default(),
            });
        }
        (sdc, Listing { title: Cell::text(title).text, lines })
    };
    let mut listings: Vec<_> = wanted.into_iter().map(listing).collect();
    listings.sort_by(|a, b| b.0.total_cmp(&a.0));
    let shown = listings.iter().map(|(sdc, _)| sdc).sum::<f64>() / total;
    (listings.into_iter().map(|(_, listing)| listing).collect(), shown)
}

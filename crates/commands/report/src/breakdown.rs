//! A campaign's trials, summed up in one pass. Its size depends on the code, and not on their number.

use crate::folder::Campaign;
use crate::hits::{Hit, Hits, Weights};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::resume_unwind;
use std::thread::ScopedJoinHandle;
use warpguard_error::Result;
use warpguard_fault::{Model, Outcome};
use warpguard_ir::{Family, Instruction};
use warpguard_results::{Row, Store, Summary};

/// The powers of ten between which errors are told apart.
pub const DECADES: std::ops::RangeInclusive<i32> = -8..=3;
/// The threads that read the trials. Each has a cache of its own, so more would cost memory.
const READERS: u64 = 4;

/// Where an instruction is: a line of a source file, or of a mangled kernel's PTX.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Text {
    Source(String),
    Ptx(String),
}

/// A corruption's largest relative error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    /// From this power of ten up to the next. The first and the last are open.
    Decade(i32),
    Infinite,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    pub width: u32,
    /// For a tensor core's product, its format and the bits of its fraction.
    pub format: Option<(&'static str, u32)>,
}

const FORMATS: [(&str, (&str, u32)); 3] =
    [(".tf32", ("TF32", 10)), (".bf16", ("BF16", 7)), (".f16", ("FP16", 10))];

#[derive(Default)]
pub struct Breakdown {
    /// With an instruction that was hit there.
    pub lines: BTreeMap<Text, BTreeMap<u32, (Hits, String)>>,
    /// By the kind of value, and the lowest bit that changed.
    pub bits: BTreeMap<Value, BTreeMap<u32, Hits>>,
    pub families: BTreeMap<Family, Hits>,
    /// This and the next are sums of weights.
    pub sizes: BTreeMap<Size, f64>,
    /// Corruptions by the power of ten of their wrong elements.
    pub spreads: BTreeMap<u32, f64>,
}

impl Breakdown {
    pub(crate) fn of(campaign: &Campaign) -> Result<Breakdown> {
        let (file, summary) = (&campaign.path.join(Store::FILE), &campaign.summary);
        let weights = &Weights::of(campaign)?;
        let end = campaign.store.end()?;
        let share = end.div_ceil(READERS);
        let parts = std::thread::scope(|scope| {
            let read = |part: u64| {
                let trials = part * share..end.min((part + 1) * share);
                scope.spawn(move || Breakdown::part(&Store::read(file)?, summary, weights, &trials))
            };
            let readers = Vec::from_iter((0..READERS).map(read));
            let finish =
                |own: ScopedJoinHandle<_>| own.join().unwrap_or_else(|own| resume_unwind(own));
            readers.into_iter().map(finish).collect::<Result<Vec<_>>>()
        })?;
        let (mut all, mut sites) = (Breakdown::default(), Sites::new());
        for (values, own) in parts {
            all.join_values(values);
            own.into_iter().for_each(|(line, own)| sites.entry(line).or_default().extend(own));
        }
        for (line, sites) in sites {
            sites.into_iter().for_each(|own| all.add_site(line, own, &campaign.provenance.sources));
        }
        Ok(all)
    }

    /// The values of these trials, and their sites.
    fn part(
        store: &Store,
        summary: &Summary,
        weights: &Weights,
        trials: &Range<u64>,
    ) -> Result<(Breakdown, Sites)> {
        let by_bit = matches!(summary.model, Model::Bit | Model::TwoBits);
        let (mut values, mut sites) = (Breakdown::default(), Sites::new());
        store.rows_of(trials, |row| {
            let hit = weights.hit(&row);
            values.add_value(&row, hit, by_bit, summary.group.hits_terms());
            if let Some((mnemonic, line)) = row.instruction.as_deref().zip(row.ptx_line) {
                Site::among(sites.entry(line).or_default(), &row, mnemonic).hits.add(hit);
            }
            Ok(())
        })?;
        Ok((values, sites))
    }

    fn join_values(&mut self, Breakdown { bits, sizes, spreads, .. }: Breakdown) {
        for (value, bits) in bits {
            let own = self.bits.entry(value).or_default();
            bits.into_iter().for_each(|(bit, hits)| own.entry(bit).or_default().join(&hits));
        }
        sizes.into_iter().for_each(|(size, count)| *self.sizes.entry(size).or_default() += count);
        spreads
            .into_iter()
            .for_each(|(power, count)| *self.spreads.entry(power).or_default() += count);
    }

    fn add_value(&mut self, row: &Row, hit: Hit, by_bit: bool, terms: bool) {
        if row.outcome == Outcome::Sdc {
            let size = match row.max_rel_error {
                Some(f64::INFINITY) => Size::Infinite,
                Some(error) if error > 0.0 => Size::Decade(
                    (error.log10().floor() as i32).clamp(*DECADES.start(), *DECADES.end()),
                ),
                _ => Size::Unknown,
            };
            *self.sizes.entry(size).or_default() += hit.weight;
            row.elements
                .checked_ilog10()
                .inspect(|&power| *self.spreads.entry(power).or_default() += hit.weight);
        }
        let value = |text: &Option<Cow<str>>| {
            u64::from_str_radix(text.as_deref()?.strip_prefix("0x")?, 16).ok()
        };
        let changed = value(&row.value_before).zip(value(&row.value_after)).map(|(a, b)| a ^ b);
        if let Some((width, changed)) = row.width.zip(changed).filter(|own| by_bit && own.1 != 0) {
            let mnemonic = row.instruction.as_deref().filter(|_| terms).unwrap_or_default();
            let format = FORMATS.into_iter().find(|own| mnemonic.contains(own.0)).map(|own| own.1);
            self.bits
                .entry(Value { width, format })
                .or_default()
                .entry(changed.trailing_zeros())
                .or_default()
                .add(hit);
        }
    }

    fn add_site<T>(&mut self, ptx_line: u32, site: Site, sources: &BTreeMap<String, T>) {
        let Site { kernel, mnemonic, source, hits } = site;
        let family = Instruction::from_mnemonic(&mnemonic).effects().family;
        self.families.entry(family).or_default().join(&hits);
        let (text, line) = match source {
            Some((file, line)) if line > 0 && sources.contains_key(&file) => {
                (Text::Source(file), line)
            }
            _ => (Text::Ptx(kernel), ptx_line),
        };
        let lines = self.lines.entry(text).or_default();
        lines.entry(line).or_insert((Hits::default(), mnemonic)).0.join(&hits);
    }
}

/// By line of PTX.
type Sites = BTreeMap<u32, Vec<Site>>;

/// An instruction on some line of PTX.
struct Site {
    kernel: String,
    mnemonic: String,
    source: Option<(String, u32)>,
    hits: Hits,
}

impl Site {
    fn among<'a>(sites: &'a mut Vec<Site>, row: &Row, mnemonic: &str) -> &'a mut Site {
        let source = row.source_file.as_deref().zip(row.source_line);
        let same = |own: &Site| {
            (&*own.mnemonic, &*own.kernel) == (mnemonic, &*row.kernel)
                && own.source.as_ref().map(|(file, line)| (&**file, *line)) == source
        };
        let at = sites.iter().position(same).unwrap_or_else(|| {
            let (kernel, source) =
                (row.kernel.to_string(), source.map(|(file, line)| (file.into(), line)));
            sites.push(Site { kernel, mnemonic: mnemonic.into(), source, hits: Hits::default() });
            sites.len() - 1
        });
        &mut sites[at]
    }
}

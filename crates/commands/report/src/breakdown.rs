//! Sums up a campaign's trials for the report's charts: by line of code, by flipped bit, by
//! [`Family`] of instruction (such as loads), and by the size of the error.
//!
//! Each trial is read once and not kept. So memory use grows with the number of different
//! instructions that were hit, and not with the number of trials. A trial counts with its *weight*,
//! which is 1 in a uniform sample, and otherwise makes up for its stratum's share of the trials.

use crate::campaign::Campaign;
use crate::hits::{Hit, Hits, Weights};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use warpguard_error::Result;
use warpguard_fault::{Model, Outcome, in_parallel};
use warpguard_ir::{Family, Instruction};
use warpguard_results::{Rate, Row, Store, Summary};

/// The powers of ten into which relative errors are sorted. Smaller and larger errors count with
/// the first and the last.
pub const DECADES: std::ops::RangeInclusive<i32> = -8..=3;
/// The most threads that read the trials, and the fewest trials that one of them reads.
const READERS: usize = 16;
const TRIALS_PER_READER: u64 = 1 << 14;

/// The text that a line number refers to: a source file, or the PTX of the kernel with this mangled
/// name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Source(String),
    Ptx(String),
}

/// A corruption's largest relative error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ErrorSize {
    /// From this power of ten up to the next. The first and the last are open.
    Decade(i32),
    Infinite,
    Unknown,
}

/// The kind of value that a fault hit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ValueKind {
    pub width: u32,
    /// For a tensor core's product, its format and the bits of its fraction.
    pub format: Option<(&'static str, u32)>,
}

/// By a part of a tensor-core mnemonic: the name of its input format, and the bits of its fraction.
const FORMATS: [(&str, (&str, u32)); 3] =
    [(".tf32", ("TF32", 10)), (".bf16", ("BF16", 7)), (".f16", ("FP16", 10))];

/// The trials at one bit error rate.
#[derive(Default, Clone)]
pub struct AtRate {
    pub hits: Hits,
    /// The sum over the trials of the share of the samples that kept their classes, and of its square.
    pub right: [f64; 2],
}

#[derive(Default)]
pub struct Breakdown {
    /// The trials by line, each with the mnemonic of one instruction that was hit there.
    pub lines: BTreeMap<Origin, BTreeMap<u32, (Hits, String)>>,
    /// By the kind of value, and the lowest bit that changed.
    pub bits: BTreeMap<ValueKind, BTreeMap<u32, Hits>>,
    pub families: BTreeMap<Family, Hits>,
    pub buffers: BTreeMap<String, Hits>,
    /// For each of the campaign's bit error rates.
    pub rates: Vec<AtRate>,
    /// See [`Weights::by_launch`].
    pub weights: Vec<[f64; 2]>,
    /// Corruptions by the size of their error, as sums of weights.
    pub sizes: BTreeMap<ErrorSize, f64>,
    /// Corruptions by the power of ten of their number of wrong elements, as sums of weights.
    pub spreads: BTreeMap<u32, f64>,
}

impl Breakdown {
    pub(crate) fn of(campaign: &Campaign) -> Result<Breakdown> {
        let (file, summary) = (&campaign.path.join(Store::FILE), &campaign.summary);
        let weights = &Weights::of(campaign)?;
        let end = campaign.store.end()?;
        let share = end.div_ceil(READERS as u64).max(TRIALS_PER_READER);
        let read = |start: u64| {
            Breakdown::part(&Store::read(file)?, summary, weights, &(start..end.min(start + share)))
        };
        let parts = in_parallel(READERS, (0..end.max(1)).step_by(share as usize), read);
        let (mut all, mut instructions) = (Breakdown::default(), HitInstructions::new());
        for part in parts {
            let (values, part_instructions) = part?;
            all.join_values(values);
            for (line, on_line) in part_instructions {
                instructions.entry(line).or_default().extend(on_line);
            }
        }
        for (line, instructions) in instructions {
            instructions.into_iter().for_each(|instruction| {
                all.add_instruction(line, instruction, &campaign.provenance.sources)
            });
        }
        Ok(Breakdown { weights: weights.by_launch(), ..all })
    }

    /// Sums up one range of trials. The sums by line and by family are left empty, and are made
    /// later from the returned instructions.
    fn part(
        store: &Store,
        summary: &Summary,
        weights: &Weights,
        trials: &Range<u64>,
    ) -> Result<(Breakdown, HitInstructions)> {
        let by_bit =
            matches!(summary.model, Model::Bit | Model::TwoBits) && summary.amount().is_none();
        let (mut values, mut instructions) = (Breakdown::default(), HitInstructions::new());
        values.rates.resize(summary.bit_error_rates.len(), AtRate::default());
        store.rows_of(trials, |row| {
            let hit = weights.hit(&row);
            row.buffer
                .as_deref()
                .inspect(|name| values.buffers.entry((*name).into()).or_default().add(hit));
            if let Some(turn) = row.trial.checked_rem(values.rates.len() as u64) {
                values.rates[turn as usize].add(&row, hit, summary.samples);
            }
            values.add_value(&row, hit, by_bit, summary.group.hits_terms());
            if let Some((mnemonic, line)) = row.instruction.as_deref().zip(row.ptx_line) {
                HitInstruction::find_or_add(instructions.entry(line).or_default(), &row, mnemonic)
                    .hits
                    .add(hit);
            }
            Ok(())
        })?;
        Ok((values, instructions))
    }

    fn join_values(&mut self, Breakdown { bits, sizes, spreads, buffers, rates, .. }: Breakdown) {
        buffers
            .into_iter()
            .for_each(|(name, hits)| self.buffers.entry(name).or_default().join(&hits));
        self.rates.resize(rates.len(), AtRate::default());
        for (total, AtRate { hits, right }) in self.rates.iter_mut().zip(rates) {
            total.hits.join(&hits);
            total.right = [total.right[0] + right[0], total.right[1] + right[1]];
        }
        for (value, bits) in bits {
            let totals = self.bits.entry(value).or_default();
            bits.into_iter().for_each(|(bit, hits)| totals.entry(bit).or_default().join(&hits));
        }
        sizes.into_iter().for_each(|(size, count)| *self.sizes.entry(size).or_default() += count);
        spreads
            .into_iter()
            .for_each(|(power, count)| *self.spreads.entry(power).or_default() += count);
    }

    /// Adds a trial to the sums by error size and, if `by_bit`, by bit. `hits_products` says that
    /// the faults hit the products inside tensor cores.
    fn add_value(&mut self, row: &Row, hit: Hit, by_bit: bool, hits_products: bool) {
        if row.outcome == Outcome::Sdc {
            let size = match row.max_rel_error {
                Some(f64::INFINITY) => ErrorSize::Infinite,
                Some(error) if error > 0.0 => ErrorSize::Decade(
                    (error.log10().floor() as i32).clamp(*DECADES.start(), *DECADES.end()),
                ),
                _ => ErrorSize::Unknown,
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
        if let Some((width, changed)) = row.width.zip(changed.filter(|bits| by_bit && *bits != 0)) {
            let mnemonic = row.instruction.as_deref().filter(|_| hits_products).unwrap_or_default();
            let format = FORMATS
                .into_iter()
                .find_map(|(suffix, format)| mnemonic.contains(suffix).then_some(format));
            self.bits
                .entry(ValueKind { width, format })
                .or_default()
                .entry(changed.trailing_zeros())
                .or_default()
                .add(hit);
        }
    }

    /// Adds an instruction's trials to its family and its line. That is its source line if the file
    /// is among `sources`, and otherwise its line of PTX.
    fn add_instruction<T>(
        &mut self,
        ptx_line: u32,
        instruction: HitInstruction,
        sources: &BTreeMap<String, T>,
    ) {
        let HitInstruction { kernel, mnemonic, source, hits } = instruction;
        let family = Instruction::from_mnemonic(&mnemonic).effects().family;
        self.families.entry(family).or_default().join(&hits);
        let (text, line) = match source {
            Some((file, line)) if line > 0 && sources.contains_key(&file) => {
                (Origin::Source(file), line)
            }
            _ => (Origin::Ptx(kernel), ptx_line),
        };
        let lines = self.lines.entry(text).or_default();
        lines.entry(line).or_insert((Hits::default(), mnemonic)).0.join(&hits);
    }
}

impl AtRate {
    /// A trial that has not given its results has no sample right.
    fn add(&mut self, row: &Row, hit: Hit, samples: Option<u64>) {
        let has_results =
            matches!(row.outcome, Outcome::Masked | Outcome::Tolerable | Outcome::Sdc);
        let counts = row.wrong_samples.zip(samples).filter(|_| has_results);
        let right = counts.map_or(0.0, |(wrong, all)| 1.0 - wrong as f64 / all as f64);
        self.hits.add(hit);
        self.right = [self.right[0] + right, self.right[1] + right * right];
    }

    /// The mean share of samples that kept their classes. A trial's samples share its faults, so the
    /// interval counts trials, as many more as their shares vary less than all or nothing would.
    pub fn accuracy(&self, samples: u64, tail: f64) -> Rate {
        let (trials, [sum, squares]) = (self.hits.trials() as f64, self.right);
        let mean = sum / trials.max(1.0);
        let (variance, widest) = (squares / trials.max(1.0) - mean * mean, mean * (1.0 - mean));
        let gain =
            if variance > 1e-12 { (widest / variance).clamp(1.0, samples as f64) } else { 1.0 };
        let counted = (trials * gain).round();
        Rate { estimate: mean, ..Rate::binomial((mean * counted).round(), counted, tail) }
    }
}

/// The instructions that were hit, by line of PTX.
type HitInstructions = BTreeMap<u32, Vec<HitInstruction>>;

/// An instruction, and the trials that hit it. Different modules have the same line numbers, so one
/// line can have several.
struct HitInstruction {
    kernel: String,
    mnemonic: String,
    source: Option<(String, u32)>,
    hits: Hits,
}

impl HitInstruction {
    fn find_or_add<'a>(
        instructions: &'a mut Vec<HitInstruction>,
        row: &Row,
        mnemonic: &str,
    ) -> &'a mut HitInstruction {
        let source = row.source_file.as_deref().zip(row.source_line);
        let same = |instruction: &HitInstruction| {
            (&*instruction.mnemonic, &*instruction.kernel) == (mnemonic, &*row.kernel)
                && instruction.source.as_ref().map(|(file, line)| (&**file, *line)) == source
        };
        let at = instructions.iter().position(same).unwrap_or_else(|| {
            let (kernel, source) =
                (row.kernel.to_string(), source.map(|(file, line)| (file.into(), line)));
            instructions.push(HitInstruction {
                kernel,
                mnemonic: mnemonic.into(),
                source,
                hits: Hits::default(),
            });
            instructions.len() - 1
        });
        &mut instructions[at]
    }
}

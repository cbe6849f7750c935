//! Faults in data: in what a launch has written, or in a named buffer.
//!
//! Such a fault needs no hook in a kernel. It is a list of [`Patch`]es, which a small kernel applies
//! between the program's launches.

use crate::{Corruption, Fired, Sandbox};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use strum::{Display, VariantArray};
use warpguard_device::layout::{PATCHES, mirror};
use warpguard_device::native::{Call, Place};
use warpguard_device::{Device, Dim3, GrowingArea, KernelId, LaunchShape, Result};

/// The bytes of a patch on the device: its address, and the bits to keep and to flip.
const ENTRY: u64 = 16;
const THREADS: u32 = 128;
/// Marking the page of each patch as dirty is quicker than marking all between them, up to this many.
const MARKED_ONE_BY_ONE: usize = 32;

/// Which elements one fault changes.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Shape {
    #[default]
    Element,
    /// From 2 to 16 neighbours.
    Run,
    /// 32 neighbours, as the lanes of a warp store them.
    Warp,
    /// The same columns of several rows.
    Tile,
    /// Each of the others, as often as faults in instructions cause it.
    Mixed,
}

impl Shape {
    pub const ALL: &[Shape] = Shape::VARIANTS;

    pub fn is_element(&self) -> bool {
        *self == Shape::Element
    }
}

/// A rectangle of elements in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Elements {
    /// That of the first.
    pub address: u64,
    /// The bytes of each: 1, 2, 4 or 8.
    pub size: u8,
    pub columns: u16,
    pub rows: u16,
    /// The bytes from one row to the next.
    pub pitch: u32,
}

impl Elements {
    pub fn one(address: u64, size: u8) -> Elements {
        Elements { address, size, columns: 1, rows: 1, pitch: 0 }
    }

    pub fn addresses(self) -> impl Iterator<Item = u64> {
        let row = move |row: u16| self.address + u64::from(row) * u64::from(self.pitch);
        let column = move |column: u16| u64::from(column) * u64::from(self.size);
        (0..self.rows).flat_map(move |y| (0..self.columns).map(move |x| row(y) + column(x)))
    }

    /// The address after its last byte.
    pub fn end(&self) -> u64 {
        let last_row = u64::from(self.rows - 1) * u64::from(self.pitch);
        self.address.saturating_add(last_row + u64::from(self.columns) * u64::from(self.size))
    }
}

/// As in a fault's ID: `200000100040-w4`, with `x8` for more columns, and `y16p4096` for more rows.
impl fmt::Display for Elements {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Elements { address, size, columns, rows, pitch } = *self;
        write!(f, "{address:x}-w{size}")?;
        match (columns, rows) {
            (1, 1) => Ok(()),
            (_, 1) => write!(f, "x{columns}"),
            _ => write!(f, "x{columns}y{rows}p{pitch}"),
        }
    }
}

impl Elements {
    pub(crate) fn parse(text: &str) -> Option<Elements> {
        let (address, rest) = text.split_once("-w")?;
        let (size, rest) = rest.split_once('x').unwrap_or((rest, "1"));
        let (columns, rest) = rest.split_once('y').unwrap_or((rest, "1p0"));
        let (rows, pitch) = rest.split_once('p')?;
        let elements = Elements {
            address: u64::from_str_radix(address, 16).ok()?,
            size: size.parse().ok().filter(|size| [1, 2, 4, 8].contains(size))?,
            columns: columns.parse().ok().filter(|count| (1..=1024).contains(count))?,
            rows: rows.parse().ok().filter(|count| (1..=1024).contains(count))?,
            pitch: pitch.parse().ok()?,
        };
        let size = u64::from(elements.size);
        (elements.address | u64::from(elements.pitch)).is_multiple_of(size).then_some(elements)
    }
}

/// The chance that a bit flips, as `digits` over ten to the power of `places`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "f64", try_from = "f64")]
pub struct BitErrorRate {
    digits: u64,
    places: u16,
}

impl From<BitErrorRate> for f64 {
    fn from(rate: BitErrorRate) -> f64 {
        rate.to_string().parse().expect("it is written as a number")
    }
}

impl TryFrom<f64> for BitErrorRate {
    type Error = String;

    fn try_from(rate: f64) -> std::result::Result<Self, String> {
        let text = format!("{rate:e}");
        let parts = || {
            let (mantissa, exponent) = text.split_once("e-")?;
            let digits = mantissa.replace('.', "");
            let places = exponent.parse::<u16>().ok()? + digits.len() as u16 - 1;
            Some(BitErrorRate { digits: digits.parse().ok()?, places })
        };
        parts().ok_or_else(|| "a rate is above 0 and below 1, such as 1e-6".into())
    }
}

impl FromStr for BitErrorRate {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        text.trim().parse().unwrap_or(f64::NAN).try_into()
    }
}

/// It has no point, since points separate the parts of a fault's ID.
impl fmt::Display for BitErrorRate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}e-{}", self.digits, self.places)
    }
}

/// How many faults a trial has, if it has several.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Amount {
    Count(u32),
    Rate(BitErrorRate),
}

/// A point between launches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment {
    pub launch: u64,
    /// It is right after the launch, and not right before.
    pub is_after: bool,
}

/// A change to an aligned word of four bytes, which becomes `word & keep ^ flip`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    pub moment: Moment,
    pub address: u64,
    pub keep: u32,
    pub flip: u32,
}

/// All that the faults of one trial do to memory.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    /// After [`finish`](Self::finish), they are in order, and no two have the same moment and word.
    pub patches: Vec<Patch>,
    /// The element that the results describe, and how it changes.
    first: Option<(Moment, Elements, Corruption)>,
    /// Some of the elements are not known to be floating-point numbers.
    pub has_other_data: bool,
}

impl Damage {
    /// Changes each of the elements in the same way.
    pub fn add(&mut self, moment: Moment, elements: Elements, corruption: Corruption) {
        let width = 8 * u32::from(elements.size);
        let cleared = !corruption.keep(width) & u64::MAX >> (64 - width);
        for address in elements.addresses() {
            for half in 0..width.div_ceil(32) {
                let part = |bits: u64| (bits >> (32 * half) << (8 * (address % 4))) as u32;
                let (keep, flip) = (!part(cleared), part(corruption.flip(width)));
                let address = address / 4 * 4 + 4 * u64::from(half);
                self.patches.push(Patch { moment, address, keep, flip });
            }
        }
        if self.first.is_none_or(|(earliest, ..)| moment < earliest) {
            self.first = Some((moment, elements, corruption));
        }
    }

    /// Puts the patches in order, and joins those of one word.
    pub fn finish(mut self) -> Damage {
        self.patches.sort_by_key(|patch| (patch.moment, patch.address));
        self.patches.dedup_by(|later, kept| {
            let is_same = (later.moment, later.address) == (kept.moment, kept.address);
            if is_same {
                (kept.keep, kept.flip) =
                    (kept.keep & later.keep, kept.flip & later.keep ^ later.flip);
            }
            is_same
        });
        self
    }

    /// The patches of one moment.
    pub fn at(&self, moment: Moment) -> &[Patch] {
        let start = self.patches.partition_point(|patch| patch.moment < moment);
        &self.patches[start..self.patches.partition_point(|patch| patch.moment <= moment)]
    }

    /// The moment of the first element, and the address of the eight aligned bytes that hold it.
    pub fn witness(&self) -> Option<(Moment, u64)> {
        self.first.map(|(moment, elements, _)| (moment, elements.address / 8 * 8))
    }

    /// The proof that the fault fired, given what the [witness](Self::witness) held before.
    pub fn fired(&self, word: u64) -> Fired {
        let (mut width, mut before, mut after) = (0, 0, 0);
        if let Some((_, Elements { address, size, .. }, corruption)) = self.first {
            width = 8 * u32::from(size);
            before = word >> (8 * (address % 8)) & u64::MAX >> (64 - width);
            after = corruption.apply(before, width);
        }
        Fired { instruction: None, source: None, width, before, after, launch: None }
    }
}

/// Applies patches on a device.
pub struct Patcher {
    kernel: KernelId,
    area: GrowingArea,
}

impl Patcher {
    /// The most patches that can be loaded at once.
    pub const MOST: usize = ((PATCHES.end - PATCHES.start) / ENTRY) as usize;

    pub fn new(device: &dyn Device) -> Result<Patcher> {
        let module = warpguard_ptx::parse(include_str!("patch.ptx")).expect("the tests parse it");
        Ok(Patcher {
            kernel: device.native().compile(&module, "patch")?,
            area: GrowingArea::at(PATCHES.start),
        })
    }

    /// Gives the device a list of patches, with the addresses at which it has their words.
    pub fn load(
        &mut self,
        device: &dyn Device,
        patches: impl Iterator<Item = Patch>,
    ) -> Result<()> {
        let entry =
            |patch: Patch| [patch.address, u64::from(patch.keep) | u64::from(patch.flip) << 32];
        let list: Vec<u8> = patches.flat_map(entry).flat_map(u64::to_le_bytes).collect();
        self.area.write(device, &list)
    }

    /// Applies this part of the list. Applying the same part again puts its words back as they were.
    pub fn apply(&self, device: &dyn Device, part: std::ops::Range<usize>) -> Result<()> {
        let count = part.len() as u32;
        let params =
            [PATCHES.start + ENTRY * part.start as u64, count.into()].map(u64::to_le_bytes);
        let shape =
            LaunchShape::new(Dim3::new(count.div_ceil(THREADS), 1, 1), Dim3::new(THREADS, 1, 1));
        let call =
            Call { kernel: self.kernel, shape, cluster: None, params: params.as_flattened() };
        if count == 0 { Ok(()) } else { device.native().call(&call, Place::Anywhere) }
    }

    /// Does the damage of one moment to a mirror, and marks its pages as dirty. Returns the proof if
    /// that moment has the first element.
    pub(crate) fn damage(
        &mut self,
        device: &dyn Device,
        (damage, moment): (&Damage, Moment),
        replica: u32,
    ) -> Result<Option<Fired>> {
        let (patches, offset) = (damage.at(moment), mirror(replica));
        let mut word = [0; 8];
        let witness = damage.witness().filter(|(first, _)| *first == moment);
        witness.map_or(Ok(()), |(_, address)| device.read(address + offset, &mut word))?;
        self.load(
            device,
            patches.iter().map(|&patch| Patch { address: patch.address + offset, ..patch }),
        )?;
        self.apply(device, 0..patches.len())?;
        for run in patches.chunks(patches.len().div_ceil(MARKED_ONE_BY_ONE).max(1)) {
            let (first, last) = (run[0].address, run[run.len() - 1].address);
            Sandbox::mark(device, first + offset, last + 4 - first)?;
        }
        Ok(witness.map(|_| damage.fired(u64::from_le_bytes(word))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Model;
    use warpguard_device::pages::mix;

    #[test]
    fn ptxas_takes_the_kernel() {
        warpguard_testkit::assemble(include_str!("patch.ptx"), "sm_75").unwrap();
    }

    #[test]
    fn patches_do_what_the_models_do_to_each_element() {
        let moment = Moment { launch: 0, is_after: true };
        for seed in 0..300 {
            let mut expected: Vec<u8> = (0..64).map(|at| mix(seed, at) as u8).collect();
            let (mut found, mut damage) = (expected.clone(), Damage::default());
            for fault in 0..3 {
                let random = mix(fault, seed);
                let (size, model) = (1 << (random % 4), Model::ALL[(random >> 8) as usize % 4]);
                let corruption = Corruption { model, bit: None, draw: (random >> 32) as u32 };
                let address = (random >> 16) % 16 / u64::from(size) * u64::from(size);
                let elements = Elements { address, size, columns: 2, rows: 2, pitch: 24 };
                damage.add(moment, elements, corruption);
                for at in elements.addresses() {
                    let (bytes, mut value) = (&mut expected[at as usize..][..size.into()], [0; 8]);
                    value[..bytes.len()].copy_from_slice(bytes);
                    let value = corruption.apply(u64::from_le_bytes(value), 8 * u32::from(size));
                    bytes.copy_from_slice(&value.to_le_bytes()[..size.into()]);
                }
            }
            for Patch { address, keep, flip, .. } in damage.finish().patches {
                let word = found[address as usize..].first_chunk_mut().unwrap();
                *word = (u32::from_le_bytes(*word) & keep ^ flip).to_le_bytes();
            }
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_rate_is_written_without_a_point() {
        let rate: BitErrorRate = "0.0000025".parse().unwrap();
        assert_eq!((rate.to_string(), f64::from(rate)), ("25e-7".into(), 2.5e-6));
        assert!(
            ["0", "1", "-1e-3", "2", "nan", ""]
                .iter()
                .all(|text| text.parse::<BitErrorRate>().is_err())
        );
    }
}

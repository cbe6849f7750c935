//! How a fault changes a value.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};
use warpguard_device::pages::mix;
use warpguard_passes::injection::{Group, Site, SiteSelection};
use warpguard_passes::sandbox::KernelParams;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
/// The way in which a fault changes a value.
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Model {
    Bit,
    /// Two bits next to each other.
    TwoBits,
    Random,
    Zero,
    /// One bit is always 0, or always 1.
    #[serde(rename = "stuck-0")]
    #[strum(serialize = "stuck-0")]
    Stuck0,
    #[serde(rename = "stuck-1")]
    #[strum(serialize = "stuck-1")]
    Stuck1,
}

impl Model {
    pub const ALL: [Model; 6] =
        [Model::Bit, Model::TwoBits, Model::Random, Model::Zero, Model::Stuck0, Model::Stuck1];

    /// Whether it is a stuck-at model, which only a lasting fault can have.
    pub fn sticks(self) -> bool {
        matches!(self, Model::Stuck0 | Model::Stuck1)
    }

    /// The sites of `group` that this model can hit at `bit`.
    pub fn selection(self, group: Group, bit: Option<u32>) -> SiteSelection {
        SiteSelection {
            bit: bit.map(|bit| bit + u32::from(self == Model::TwoBits)),
            ..SiteSelection::of(group)
        }
    }
}

/// A model with its random choices made. A site's width is known only when the fault fires, so the
/// choices are one number, `draw`, from which those for each width follow. Fault IDs depend on
/// these formulas.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Corruption {
    pub model: Model,
    /// The bit to change, if the user has fixed it.
    pub bit: Option<u32>,
    pub draw: u32,
}

impl Corruption {
    /// A random number that chooses among an instruction's results.
    pub fn pick(&self) -> u32 {
        mix(0, self.draw.into()) as u32
    }

    /// The mask of the bits that are kept in a value of `width` bits. It depends on the width only
    /// in the stuck-at models.
    pub fn keep(&self, width: u32) -> u64 {
        match self.model {
            Model::Bit | Model::TwoBits => u64::MAX,
            Model::Random | Model::Zero => 0,
            Model::Stuck0 | Model::Stuck1 => !Corruption { model: Model::Bit, ..*self }.flip(width),
        }
    }

    /// The bits that are flipped after [`keep`](Self::keep), in a value of `width` bits.
    pub fn flip(&self, width: u32) -> u64 {
        let random = mix(1, self.draw.into());
        let position =
            |choices: u32| self.bit.unwrap_or((random % u64::from(choices.max(1))) as u32);
        let bits = match self.model {
            Model::Bit | Model::Stuck1 => 1u64.unbounded_shl(position(width)),
            Model::TwoBits => 3u64.unbounded_shl(position(width - 1)),
            Model::Random => random,
            Model::Zero | Model::Stuck0 => 0,
        };
        bits & u64::MAX >> (64 - width)
    }

    /// The width of the result that is corrupted at this site.
    pub(crate) fn width_at(&self, site: &Site) -> u32 {
        site.widths[self.pick() as usize % site.widths.len()]
    }

    /// Adds to `plain` the parameters that tell one block or SM how to change a value.
    pub(crate) fn params(&self, width: u32, plain: KernelParams) -> KernelParams {
        KernelParams {
            blocks: 1,
            pick: self.pick().into(),
            keep: self.keep(width),
            flip1: self.flip(1),
            flip16: self.flip(16),
            flip19: self.flip(19),
            flip32: self.flip(32),
            flip64: self.flip(64),
            ..plain
        }
    }

    pub fn apply(&self, value: u64, width: u32) -> u64 {
        value & self.keep(width) ^ self.flip(width)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_model_changes_the_bits_that_it_names() {
        let of = |model, bit, draw| Corruption { model, bit, draw };
        assert_eq!(of(Model::Bit, Some(31), 7).apply(5, 32), 0x8000_0005);
        assert_eq!(of(Model::TwoBits, Some(1), 7).apply(5, 32), 3);
        assert_eq!(of(Model::Zero, None, 7).apply(5, 32), 0);
        assert_eq!(of(Model::TwoBits, None, 7).apply(1, 1), 0);
        assert_eq!([5, 7].map(|value| of(Model::Stuck0, Some(1), 7).apply(value, 32)), [5, 5]);
        assert_eq!([5, 7].map(|value| of(Model::Stuck1, Some(1), 7).apply(value, 32)), [7, 7]);
        let mut hits = [0; 16];
        for draw in 0..16_000 {
            hits[of(Model::Bit, None, draw).flip(16).ilog2() as usize] += 1;
            let pair = of(Model::TwoBits, None, draw).flip(16);
            assert_eq!(pair >> pair.trailing_zeros(), 3);
            assert!(of(Model::Random, None, draw).apply(u64::MAX >> 48, 16) < 1 << 16);
        }
        assert!(hits.iter().all(|count| (880..1120).contains(count)), "{hits:?}");
    }
}

//! The ways to protect one kernel, by the names that flags, plans and JSON give them.

use crate::{Product, Redundancy};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

/// Where and when the replicas of a launch run.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Scheme {
    /// `Half` or `Srrs`, by the kernel's [class](crate::Class).
    Auto,
    /// One after another.
    Serial,
    /// On a stream each.
    Streams,
    /// Each on a set of SMs of its own, with staggered starts.
    Half,
    /// One after another, round-robin from different SMs, with staggered starts.
    Srrs,
    /// On a stream each, made small enough to run side by side.
    Reshape,
    /// In one launch, whose grid is longer on the x or y axis. RMT stands for redundant
    /// multithreading.
    RmtBlockX,
    RmtBlockY,
    /// In one launch, whose blocks are longer.
    RmtThreadX,
    RmtThreadY,
    /// The second, or all, on the CPU device.
    Cpu,
}

impl Scheme {
    pub const ALL: &[Scheme] = Self::VARIANTS;
}

/// What each replica has a copy of.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Sphere {
    All,
    /// Only the buffers that its kernel writes.
    Outputs,
}

impl Sphere {
    pub const ALL: &[Sphere] = Self::VARIANTS;
}

/// Where the copies are compared.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Vote {
    Device,
    Host,
}

impl Vote {
    pub const ALL: &[Vote] = Self::VARIANTS;
}

/// The replicas that [`Scheme::Cpu`] runs on the CPU device.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CpuCopies {
    Second,
    All,
}

impl CpuCopies {
    pub const ALL: &[CpuCopies] = Self::VARIANTS;
}

/// For `range`, the largest magnitude of an accumulator that is accepted without a second run. It
/// is a finite `f32` that is not negative, kept as its bits so that it can be ordered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "f32", into = "f32")]
pub struct Bound(u32);

impl From<f32> for Bound {
    fn from(size: f32) -> Bound {
        Bound(size.abs().min(f32::MAX).to_bits())
    }
}

impl From<Bound> for f32 {
    fn from(bound: Bound) -> f32 {
        f32::from_bits(bound.0)
    }
}

impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:?}", f32::from(*self))
    }
}

/// How one kernel is protected.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub protect: Redundancy,
    pub scheme: Scheme,
    pub sphere: Sphere,
    /// For `range`. Without it, the first launch runs twice to find one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bound: Option<Bound>,
    /// For `checksum`. Without it, the first launch runs twice, and its product is searched for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub product: Option<Product>,
}

impl Scheme {
    /// Whether the copies of a block always differ in SM and in time. `auto` doesn't guarantee that,
    /// since it runs some launches as `serial`.
    pub fn guarantees_diversity(self) -> bool {
        matches!(self, Scheme::Half | Scheme::Srrs)
    }
}

impl Choice {
    /// A kind without replicas ignores `scheme`. It repeats a launch after the first run has ended, and
    /// copies only the memory that the launch writes.
    pub fn new(protect: Redundancy, scheme: Scheme) -> Choice {
        let (scheme, sphere) = if protect.has_replicas() {
            (scheme, Sphere::All)
        } else {
            (Scheme::Serial, Sphere::Outputs)
        };
        Choice { protect, scheme, sphere, bound: None, product: None }
    }

    pub fn range(bound: Option<Bound>) -> Choice {
        Choice { bound, ..Choice::new(Redundancy::Range, Scheme::Serial) }
    }
}

/// As messages and summaries give it.
impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Choice { protect, scheme, sphere, bound, product } = *self;
        match (protect.has_replicas(), bound, sphere) {
            (false, ..) if let Some(product) = product => write!(f, "{protect} of {product}"),
            (false, Some(bound), _) => write!(f, "{protect}, bound {bound}"),
            (false, None, _) => write!(f, "{protect}"),
            (true, _, Sphere::All) => write!(f, "{protect}, {scheme}"),
            (true, _, Sphere::Outputs) => write!(f, "{protect}, {scheme}, inputs shared"),
        }
    }
}

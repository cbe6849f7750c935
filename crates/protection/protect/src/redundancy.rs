//! The kinds of protection. Flags, plans and summaries take their names and properties from here.

use crate::method::Kind;
use crate::{checksum, duplicate, range, replication};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

/// A kind of protection.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Redundancy {
    /// Two replicas. If they differ, both run again from the last state on which they agreed.
    Dmr,
    /// Three replicas. The majority decides each element.
    Tmr,
    /// One run, which is repeated if a sum of the tensor cores is out of bounds.
    Range,
    /// One run, in which each thread computes twice. It is repeated if the two results differ.
    Duplicate,
    /// One run of a matrix product, which is repeated if the sums of its rows are off.
    Checksum,
}

impl Redundancy {
    pub const ALL: &[Redundancy] = Self::VARIANTS;
    /// The kinds that have replicas, and so a scheme.
    pub const REPLICATED: &[Redundancy] = &[Redundancy::Dmr, Redundancy::Tmr];

    pub(crate) fn kind(self) -> &'static Kind {
        match self {
            Redundancy::Dmr => &replication::DMR,
            Redundancy::Tmr => &replication::TMR,
            Redundancy::Range => &range::KIND,
            Redundancy::Duplicate => &duplicate::KIND,
            Redundancy::Checksum => &checksum::KIND,
        }
    }

    /// How many times a launch runs when there is no fault.
    pub fn copies(self) -> u32 {
        self.kind().copies
    }

    pub fn has_replicas(self) -> bool {
        self.copies() > 1
    }

    /// Whether a [`Choice`](crate::Choice) of this kind can have a bound.
    pub fn takes_bound(self) -> bool {
        self.kind().takes_bound
    }
}

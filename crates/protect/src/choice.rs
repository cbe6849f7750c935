//! The ways to protect one kernel, by the names that flags, plans and JSON give them.

use serde::{Deserialize, Serialize};

/// Declares an enum whose variants have the same name in flags, plans and JSON.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $name { $($(#[$note])* #[serde(rename = $text)] $variant,)* }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant),*];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(match self { $($name::$variant => $text,)* })
            }
        }
    };
}
pub(crate) use named;

named! {
    /// How many copies run, and what follows when they differ.
    Redundancy {
        /// Two; they run again from the last agreed state.
        Dmr "dmr",
        /// Three; the majority decides each element.
        Tmr "tmr",
        /// One; it runs again if an accumulator of its tensor cores is out of bounds.
        Range "range",
    }
}

named! {
    /// Where and when the copies run.
    Scheme {
        /// `Half` or `Srrs`, by the kernel's [class](crate::Class).
        Auto "auto",
        /// One after another.
        Serial "serial",
        /// On a stream each.
        Streams "streams",
        /// Each on a set of SMs of its own, with staggered starts.
        Half "half",
        /// One after another, round-robin from different SMs, with staggered starts.
        Srrs "srrs",
        /// On a stream each, made small enough to run side by side.
        Reshape "reshape",
        /// In one launch, whose grid is longer.
        RmtBlockX "rmt-block-x",
        RmtBlockY "rmt-block-y",
        /// In one launch, whose blocks are longer.
        RmtThreadX "rmt-thread-x",
        RmtThreadY "rmt-thread-y",
        /// The second, or all, on the CPU device.
        Cpu "cpu",
    }
}

named! {
    /// What each replica has a copy of.
    Sphere {
        All "all",
        /// Only the buffers that its kernel writes.
        Outputs "outputs",
    }
}

named! {
    /// Where the copies are compared.
    Vote {
        Device "device",
        Host "host",
    }
}

named! {
    /// The copies that [`Scheme::Cpu`] moves.
    CpuCopies {
        Second "second",
        All "all",
    }
}

impl Redundancy {
    /// Those that have replicas, and so a scheme.
    pub const REPLICATED: &[Redundancy] = &[Redundancy::Dmr, Redundancy::Tmr];

    pub fn copies(self) -> u32 {
        match self {
            Redundancy::Range => 1,
            Redundancy::Dmr => 2,
            Redundancy::Tmr => 3,
        }
    }
}

/// The largest size of an accumulator that raises no suspicion. It is finite, and not negative.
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
}

impl Scheme {
    /// Whether the copies of a block always differ in SM and in time.
    pub fn guarantees_diversity(self) -> bool {
        matches!(self, Scheme::Auto | Scheme::Half | Scheme::Srrs)
    }
}

impl Choice {
    pub fn new(protect: Redundancy, scheme: Scheme) -> Choice {
        match protect {
            Redundancy::Range => Choice::range(None),
            _ => Choice { protect, scheme, sphere: Sphere::All, bound: None },
        }
    }

    /// A second run follows the first, and memory is copied only for a launch that needs it.
    pub fn range(bound: Option<Bound>) -> Choice {
        Choice {
            protect: Redundancy::Range,
            scheme: Scheme::Serial,
            sphere: Sphere::Outputs,
            bound,
        }
    }
}

/// For people.
impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (self.protect, self.bound, self.sphere) {
            (Redundancy::Range, Some(bound), _) => write!(f, "range, bound {bound}"),
            (Redundancy::Range, ..) => write!(f, "range"),
            (protect, _, Sphere::All) => write!(f, "{protect}, {}", self.scheme),
            (protect, ..) => write!(f, "{protect}, {}, inputs shared", self.scheme),
        }
    }
}

//! The words that follow an opcode, such as `global` and `f32` in `ld.global.f32`.

use crate::{Space, Type};
use std::fmt;
use std::sync::Arc;
use strum::{Display, EnumString};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Modifier {
    Type(Type),
    Space(Space),
    Qualifier(Qualifier),
    /// The shape of a matrix product, such as `m16n8k16`.
    Shape {
        m: u32,
        n: u32,
        k: u32,
    },
    /// A cache's eviction priority, such as `L1::evict_last`. It never changes a result.
    Eviction(Arc<str>),
    /// A word that no pass asks about. It is printed as it was read.
    Other(Arc<str>),
}

/// The other modifiers that passes ask about or emit. They have PTX's names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
#[rustfmt::skip]
pub enum Qualifier {
    // Vectors.
    V2, V4, V8,
    // Comparisons.
    Eq, Ne, Lt, Le, Gt, Ge, Neu, Ltu, Gtu, Geu, Num, Nan,
    // Rounding, and the forms of arithmetic.
    Rn, Rz, Rm, Rp, Rna, Rni, Rzi, Rmi, Rpi, Ftz, Noftz, Sat, Satfinite, Approx, Full,
    Lo, Hi, Wide, Cc, L, R, Wrap,
    // The operations of atomics, reductions and votes.
    And, Or, Xor, Add, Inc, Dec, Min, Max, Exch, Cas, Popc, Any, Ballot, Idx,
    // Memory ordering and its scope.
    Weak, Volatile, Relaxed, Acquire, Release, AcqRel, Mmio, Cta, Cluster, Gpu, Sys,
    // Caching.
    Ca, Cg, Cs, Lu, Cv, Wb, Wt, Nc, Unified,
    #[strum(serialize = "L1")] L1,
    #[strum(serialize = "L2::cache_hint")] CacheHint,
    #[strum(serialize = "L2::64B")] Prefetch64,
    #[strum(serialize = "L2::128B")] Prefetch128,
    #[strum(serialize = "L2::256B")] Prefetch256,
    // Parts of state spaces.
    #[strum(serialize = "shared::cta")] SharedCta,
    #[strum(serialize = "shared::cluster")] SharedCluster,
    #[strum(serialize = "param::entry")] ParamEntry,
    #[strum(serialize = "param::func")] ParamFunc,
    To,
    // Control flow and barriers.
    Uni, Sync, Aligned, Warp, Arrive, Red,
    // Asynchronous copies.
    Async, Bulk, Tensor, Mbarrier, Reduce, CommitGroup, WaitGroup, Fence,
    // Tensor cores.
    Mma, MmaAsync, Store, A, B, Row, Col, Sp,
    #[strum(serialize = "sp::ordered_metadata")] SpOrdered,
}

impl Qualifier {
    /// The rounding modes of floating-point arithmetic.
    pub const ROUNDINGS: [Qualifier; 4] =
        [Qualifier::Rn, Qualifier::Rz, Qualifier::Rm, Qualifier::Rp];
}

/// The words that [`op!`](crate::op) takes after the opcode.
pub mod words {
    pub use super::Qualifier::*;
    pub use crate::Space::{Const, Global, Local, Param, Shared};
    pub use crate::Type::*;
}

impl Modifier {
    /// Reads a modifier without its dot.
    pub fn from_name(name: &str) -> Modifier {
        let is_eviction = name.starts_with("L1::") || name.starts_with("L2::evict");
        (name.parse().ok().map(Modifier::Type))
            .or_else(|| name.parse().ok().map(Modifier::Space))
            .or_else(|| name.parse().ok().map(Modifier::Qualifier))
            .or_else(|| shape(name))
            .or_else(|| is_eviction.then(|| Modifier::Eviction(name.into())))
            .unwrap_or_else(|| Modifier::Other(name.into()))
    }

    /// The state space that it names, in whole or in part.
    pub fn space(&self) -> Option<Space> {
        use Qualifier::*;
        match self {
            Modifier::Space(space) => Some(*space),
            Modifier::Qualifier(SharedCta | SharedCluster) => Some(Space::Shared),
            Modifier::Qualifier(ParamEntry | ParamFunc) => Some(Space::Param),
            _ => None,
        }
    }
}

fn shape(name: &str) -> Option<Modifier> {
    let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    Some(Modifier::Shape { m: m.parse().ok()?, n: n.parse().ok()?, k: k.parse().ok()? })
}

impl From<Type> for Modifier {
    fn from(ty: Type) -> Modifier {
        Modifier::Type(ty)
    }
}

impl From<Space> for Modifier {
    fn from(space: Space) -> Modifier {
        Modifier::Space(space)
    }
}

impl From<Qualifier> for Modifier {
    fn from(qualifier: Qualifier) -> Modifier {
        Modifier::Qualifier(qualifier)
    }
}

impl fmt::Display for Modifier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Modifier::Type(ty) => ty.fmt(f),
            Modifier::Space(space) => space.fmt(f),
            Modifier::Qualifier(qualifier) => qualifier.fmt(f),
            Modifier::Shape { m, n, k } => write!(f, "m{m}n{n}k{k}"),
            Modifier::Eviction(text) | Modifier::Other(text) => f.write_str(text),
        }
    }
}

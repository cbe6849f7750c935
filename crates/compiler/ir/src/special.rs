//! The read-only registers that PTX predefines, such as the thread's index.

use std::fmt;
use strum::{Display, EnumString, IntoStaticStr};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Axis {
    // PTX also names the elements of a vector as colours.
    #[strum(to_string = "x", serialize = "r")]
    X,
    #[strum(to_string = "y", serialize = "g")]
    Y,
    #[strum(to_string = "z", serialize = "b")]
    Z,
    /// It always reads as 0.
    #[strum(to_string = "w", serialize = "a")]
    W,
}

/// A special register that has a value for each axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display, EnumString)]
pub enum Coordinates {
    #[strum(serialize = "tid")]
    ThreadIndex,
    #[strum(serialize = "ntid")]
    BlockSize,
    #[strum(serialize = "ctaid")]
    BlockIndex,
    #[strum(serialize = "nctaid")]
    GridSize,
    #[strum(serialize = "clusterid")]
    ClusterIndex,
    #[strum(serialize = "nclusterid")]
    ClusterCount,
    #[strum(serialize = "cluster_ctaid")]
    IndexInCluster,
    #[strum(serialize = "cluster_nctaid")]
    ClusterSize,
}

impl Coordinates {
    pub const fn axis(self, axis: Axis) -> Special {
        Special::OneAxis(self, axis)
    }

    pub const fn x(self) -> Special {
        self.axis(Axis::X)
    }

    pub fn axes(self) -> [Special; 3] {
        [Axis::X, Axis::Y, Axis::Z].map(|axis| self.axis(axis))
    }

    fn without_clusters(self) -> Coordinates {
        match self {
            Coordinates::ClusterIndex => Coordinates::BlockIndex,
            Coordinates::ClusterCount => Coordinates::GridSize,
            other => other,
        }
    }
}

/// A special register. The variants without data are spelled as in PTX.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Special {
    #[strum(disabled)]
    OneAxis(Coordinates, Axis),
    /// The whole vector, as in `mov.v4.u32 {a, b, c, d}, %tid`.
    #[strum(disabled)]
    AllAxes(Coordinates),
    /// A word that the driver sets. For a cooperative launch, 1 and 2 hold the address of the grid's barrier.
    #[strum(disabled)]
    Envreg(u8),
    /// A performance counter, and its 64-bit form.
    #[strum(disabled)]
    Counter(u8),
    #[strum(disabled)]
    WideCounter(u8),
    /// The offset of one part of the shared memory that the driver reserves.
    #[strum(disabled)]
    ReservedSmemPart(u8),
    ReservedSmemOffsetBegin,
    ReservedSmemOffsetEnd,
    ReservedSmemOffsetCap,
    Laneid,
    Warpid,
    Nwarpid,
    Smid,
    Nsmid,
    Gridid,
    IsExplicitCluster,
    ClusterCtarank,
    ClusterNctarank,
    LanemaskEq,
    LanemaskLe,
    LanemaskLt,
    LanemaskGe,
    LanemaskGt,
    Clock,
    ClockHi,
    Clock64,
    Globaltimer,
    GlobaltimerLo,
    GlobaltimerHi,
    TotalSmemSize,
    AggrSmemSize,
    DynamicSmemSize,
    CurrentGraphExec,
    /// The constant `WARP_SZ`, which alone has no `%`.
    #[strum(disabled)]
    WarpSize,
}

impl Special {
    pub fn from_name(name: &str) -> Option<Special> {
        if name == "WARP_SZ" {
            return Some(Special::WarpSize);
        }
        let name = name.strip_prefix('%')?;
        if let Some((vector, axis)) = name.split_once('.') {
            return Some(Special::OneAxis(vector.parse().ok()?, axis.parse().ok()?));
        }
        let number = |name: &str, prefix| name.strip_prefix(prefix)?.parse().ok();
        (name.parse().ok())
            .or_else(|| name.parse().ok().map(Special::AllAxes))
            .or_else(|| number(name, "envreg").map(Special::Envreg))
            .or_else(|| number(name, "pm").map(Special::Counter))
            .or_else(|| number(name.strip_suffix("_64")?, "pm").map(Special::WideCounter))
            .or_else(|| number(name, "reserved_smem_offset_").map(Special::ReservedSmemPart))
    }

    /// The register with the same value in a launch without clusters, where each block is a cluster of its own.
    pub fn without_clusters(self) -> Special {
        match self {
            Special::OneAxis(vector, axis) => Special::OneAxis(vector.without_clusters(), axis),
            Special::AllAxes(vector) => Special::AllAxes(vector.without_clusters()),
            other => other,
        }
    }

    /// Whether its value depends on when or where the hardware runs the thread.
    pub fn observes_hardware(self) -> bool {
        use Special::*;
        matches!(self, Clock | ClockHi | Clock64 | Globaltimer | GlobaltimerLo | GlobaltimerHi)
            || matches!(self, Smid | Warpid | Gridid | Counter(_) | WideCounter(_))
    }

    /// Whether its value is derived from the thread's position in its warp.
    pub fn depends_on_lane(self) -> bool {
        use Special::*;
        matches!(self, Laneid | LanemaskEq | LanemaskLe | LanemaskLt | LanemaskGe | LanemaskGt)
    }

    pub fn locates_reserved_shared_memory(self) -> bool {
        use Special::*;
        matches!(
            self,
            ReservedSmemPart(_)
                | ReservedSmemOffsetBegin
                | ReservedSmemOffsetEnd
                | ReservedSmemOffsetCap
        )
    }
}

impl fmt::Display for Special {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Special::OneAxis(vector, axis) => write!(f, "%{vector}.{axis}"),
            Special::AllAxes(vector) => write!(f, "%{vector}"),
            Special::Envreg(number) => write!(f, "%envreg{number}"),
            Special::Counter(number) => write!(f, "%pm{number}"),
            Special::WideCounter(number) => write!(f, "%pm{number}_64"),
            Special::ReservedSmemPart(number) => write!(f, "%reserved_smem_offset_{number}"),
            Special::WarpSize => f.write_str("WARP_SZ"),
            named => write!(f, "%{}", <&str>::from(named)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Special;

    #[test]
    fn names_survive_a_round_trip() {
        let names = "%tid.x %nctaid.z %cluster_ctaid.y %ctaid %clock64 %clock_hi %envreg2 %pm3 %pm7_64 \
                     %lanemask_lt %dynamic_smem_size %reserved_smem_offset_1 %reserved_smem_offset_cap WARP_SZ";
        for name in names.split_whitespace() {
            assert_eq!(Special::from_name(name).map(|found| found.to_string()), Some(name.into()));
        }
        assert_eq!(Special::from_name("%ctaid.g"), Special::from_name("%ctaid.y"));
        for name in ["tid.x", "%r1", "%pm", "%laneid.x", "%warp_size"] {
            assert_eq!(Special::from_name(name), None, "{name}");
        }
    }
}

//! The geometry of a launch.

use serde::{Deserialize, Serialize};

/// The size of a grid or a block, or coordinates within one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dim3 {
    pub x: u32,
    pub y: u32,
    pub z: u32,
}

impl Dim3 {
    pub const fn new(x: u32, y: u32, z: u32) -> Dim3 {
        Dim3 { x, y, z }
    }

    /// The product of the three dimensions.
    pub const fn count(self) -> u64 {
        (self.x as u64 * self.y as u64).saturating_mul(self.z as u64)
    }

    /// The coordinates of a linear index, in which x varies fastest.
    pub const fn coordinates(self, index: u64) -> Dim3 {
        let (x, y) = (self.x as u64, self.y as u64);
        Dim3::new((index % x) as u32, (index / x % y) as u32, (index / x / y) as u32)
    }
}

impl std::fmt::Display for Dim3 {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "({}, {}, {})", self.x, self.y, self.z)
    }
}

/// A launch's configuration: all that CUDA's `<<<...>>>` says, except the stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LaunchShape {
    pub grid: Dim3,
    pub block: Dim3,
    /// Dynamic shared memory, in bytes.
    pub shared: u32,
    /// All blocks are resident at once, and may synchronise.
    pub cooperative: bool,
}

impl LaunchShape {
    pub const fn new(grid: Dim3, block: Dim3) -> LaunchShape {
        LaunchShape { grid, block, shared: 0, cooperative: false }
    }

    /// Checks the limits on dimensions that all CUDA devices share.
    pub fn validate(&self) -> crate::Result<()> {
        let LaunchShape { grid, block, .. } = *self;
        let problem = if !(1..=1024).contains(&block.count()) || block.z > 64 {
            format!("a block of {block} threads; it takes 1 to 1024, and at most 64 in z")
        } else if grid.count() == 0 || grid.x > i32::MAX as u32 || grid.y.max(grid.z) > 65535 {
            format!("a grid of {grid} blocks; it takes 1 to 2147483647 in x, 1 to 65535 in y and z")
        } else {
            return Ok(());
        };
        Err(crate::Error::InvalidLaunch(problem))
    }
}

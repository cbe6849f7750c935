//! Launches of kernels that warpguard has not rewritten.
//!
//! Such a kernel can't choose its own SMs, so the device does. The SMs come in fixed *groups*, and
//! [`NativeDevice::divide`] combines groups into disjoint *sets*, one for each replica.

use crate::{Device, Error, FaultKind, KernelId, LaunchShape, Result};

/// One launch of a kernel as it is.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    pub kernel: KernelId,
    pub shape: LaunchShape,
    /// The blocks of a cluster, if the launch gives them.
    pub cluster: Option<[u32; 3]>,
    pub params: &'a [u8],
}

/// Where a [`Call`] runs, and what it waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// On any SM, after all earlier operations.
    Anywhere,
    /// On the SMs of this set, after all earlier operations.
    Set(u32),
    /// On the SMs of the set with this mirror's number. The kernel must access only that mirror,
    /// since it may run at the same time as launches, copies and fills in the others.
    Mirror(u32),
}

/// How a launch fills the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Occupancy {
    /// The blocks that one SM can hold at once.
    pub resident: u32,
    /// The blocks of each cluster; 1 without clusters.
    pub cluster: u32,
}

/// A sequence of operations that a device has captured.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GraphId(pub u32);

#[derive(Debug, Clone, Copy)]
pub struct VariableCopy {
    pub to: u64,
    pub from: u64,
    pub len: u64,
    /// Neither end is a `__constant__` variable, so a kernel can make the copy.
    pub is_global: bool,
}

/// A module that a device has loaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ModuleId(pub usize);

/// The most blocks in a cluster that every set can run.
pub const PORTABLE_CLUSTER: u32 = 8;

pub trait NativeDevice: Device {
    /// How many groups of SMs there are; 0 if the device can't be divided.
    fn groups(&self) -> u32;

    /// Chooses the sets for later calls, each given as its groups. Returns the number of SMs in
    /// each.
    fn divide(&self, sets: &[Vec<u32>]) -> Result<Vec<u32>>;

    fn call(&self, call: &Call, place: Place) -> Result<()>;

    fn occupancy(&self, call: &Call) -> Result<Occupancy>;

    /// Runs a call and waits for it, to find out whether it would end on the SMs of `set` alone.
    ///
    /// It wouldn't if its blocks wait for more blocks than fit there. So the other SMs are kept
    /// busy for `patience` nanoseconds only, and the call ends in either case.
    fn ends_on_set(&self, call: &Call, set: u32, patience: u64) -> Result<bool>;

    /// Makes copies that don't depend on each other, to or from the variables of a module. Those lie
    /// where the driver has put them.
    fn copy_variables(&self, copies: &mut dyn Iterator<Item = VariableCopy>) -> Result<()>;

    /// Reads such a variable.
    fn read_variable(&self, address: u64, data: &mut [u8]) -> Result<()>;

    /// The error of a kernel that has ended the device's context, if one has.
    fn fault(&self) -> Option<FaultKind> {
        if let Err(Error::Fault { kind, .. }) = self.synchronize() { Some(kind) } else { None }
    }

    /// `None` if the device runs nothing but PTX that has been prepared.
    fn loader(&self) -> Option<&dyn Loader>;

    /// Turns the calls, copies and fills that `work` makes into a graph, without running them. The
    /// copies and fills must be [capturable](is_capturable).
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<GraphId>;

    fn launch_graph(&self, graph: GraphId) -> Result<()>;

    /// Calls `work` with each index below `count`. What the calls start may run at the same time, after
    /// all earlier operations and before all later ones. They may only start graphs, and what a graph
    /// can hold.
    fn side_by_side(&self, count: usize, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        (0..count).try_for_each(work)
    }

    /// Frees a graph, once its launches have ended.
    fn free_graph(&self, graph: GraphId);
}

/// Loads modules as they are.
pub trait Loader {
    /// `code` is a cubin or PTX text.
    fn load(&self, code: &[u8]) -> Result<ModuleId>;

    /// Finds a kernel, and lets it have clusters of any size. Returns it with the size of its
    /// parameters.
    fn kernel(&self, module: ModuleId, name: &str) -> Result<(KernelId, usize)>;

    /// The address and size of a variable, if the driver shows it.
    fn variable(&self, module: ModuleId, name: &str) -> Option<(u64, u64)>;
}

/// Whether a fill of device memory can be part of a graph. A copy can if its ends don't overlap.
pub fn is_capturable(address: u64, len: u64, pattern: u32) -> bool {
    pattern == pattern.rotate_right(8) || (address | len).is_multiple_of(4)
}

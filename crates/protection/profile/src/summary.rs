//! A profile. The field names are its JSON, in which `null` is what the device can't measure.

use crate::Energy;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use warpguard_device::DeviceKind;
use warpguard_protect::Class;
use warpguard_replay::Uncovered;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub device: DeviceKind,
    pub device_name: String,
    pub launches: u64,
    /// With launches following each other as in the program, so not the sum of the kernels' times.
    pub device_ns: u64,
    pub to_device_ns: u64,
    pub to_host_ns: u64,
    pub to_device_bytes: u64,
    pub to_host_bytes: u64,
    pub energy: Option<Energy>,
    pub kernels: Vec<KernelProfile>,
    /// The keys of `kernels` that are estimated, and not measured.
    pub estimates: Vec<String>,
    pub covered: f64,
    pub uncovered: Vec<Uncovered>,
}

/// Shares are fractions. Those that vary by launch are weighted by time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KernelProfile {
    pub name: String,
    pub mangled: String,
    pub launches: u64,
    pub time_ns: u64,
    /// For each thread, and for the largest block.
    pub registers: Option<u32>,
    pub shared_bytes: u32,
    /// The threads that an SM in use holds, as a share of the most.
    pub occupancy: f64,
    pub sm_share: f64,
    /// The lanes that are with their warp when it issues an instruction.
    pub warp_efficiency: f64,
    /// Bytes asked for over bytes fetched; `None` without loads from global memory.
    pub global_load_efficiency: Option<f64>,
    /// Passes without bank conflicts over passes made; `None` without shared memory.
    pub shared_efficiency: Option<f64>,
    /// In whole sectors of global memory, before any cache.
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Both together, if caches were perfect: each buffer is read and written at most once a launch.
    #[serde(default)]
    pub bytes_moved: u64,
    /// Executed by threads, for each family of PTX instructions that it has.
    pub instructions: BTreeMap<String, u64>,
    pub bound: Bound,
    pub class: Class,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bound {
    Compute,
    Memory,
}

impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(if *self == Bound::Compute { "compute" } else { "memory" })
    }
}

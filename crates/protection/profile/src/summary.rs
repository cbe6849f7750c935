//! A profile. The field names are its JSON, in which `null` is what the device can't measure.

use crate::Energy;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use warpguard_device::DeviceKind;
use warpguard_protect::Class;
use warpguard_replay::Uncovered;

/// The times, copies and energy of one run, and what each kernel does in it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub device: DeviceKind,
    pub device_name: String,
    pub launches: u64,
    /// The device time with launches following each other as in the program, so not the sum of the
    /// kernels' times.
    pub device_ns: u64,
    pub to_device_ns: u64,
    pub to_host_ns: u64,
    pub to_device_bytes: u64,
    pub to_host_bytes: u64,
    pub energy: Option<Energy>,
    pub kernels: Vec<KernelProfile>,
    /// The kernels that can't be rewritten, and that were run again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub black_boxes: Vec<BlackBoxProfile>,
    /// The keys of `kernels` that are estimated, and not measured.
    pub estimates: Vec<String>,
    /// The share of device time in launches that are covered.
    pub covered: f64,
    pub uncovered: Vec<Uncovered>,
}

/// What one kernel does. Shares are fractions, and those that vary by launch are weighted by time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KernelProfile {
    pub name: String,
    pub mangled: String,
    pub launches: u64,
    pub time_ns: u64,
    /// The registers of each thread.
    pub registers: Option<u32>,
    /// The most shared memory that a block has.
    pub shared_bytes: u32,
    /// The threads that an SM in use holds, as a share of the most.
    pub occupancy: f64,
    /// The share of the SMs that have a block.
    pub sm_share: f64,
    /// The share of a warp's lanes that are active when it issues an instruction.
    pub warp_efficiency: f64,
    /// Bytes asked for over bytes fetched; `None` without loads from global memory.
    pub global_load_efficiency: Option<f64>,
    /// Passes without bank conflicts over passes made; `None` without shared memory.
    pub shared_efficiency: Option<f64>,
    /// The bytes of global memory that are read, in whole sectors and before any cache.
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// The bytes read and written if caches were perfect: each buffer at most once a launch.
    #[serde(default)]
    pub bytes_moved: u64,
    /// The instructions that threads execute, for each family of PTX instructions that the kernel
    /// has.
    pub instructions: BTreeMap<String, u64>,
    pub bound: Bound,
    pub class: Class,
}

/// What can be measured of a kernel as it is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BlackBoxProfile {
    pub name: String,
    pub mangled: String,
    pub launches: u64,
    pub time_ns: u64,
    /// As in a [`KernelProfile`].
    pub occupancy: f64,
    pub sm_share: f64,
}

/// What limits a kernel's speed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Bound {
    Compute,
    Memory,
}

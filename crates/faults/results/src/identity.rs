//! The identity of a campaign, which a later command must share to resume it.

use crate::{Inputs, Settings, Shard};
use serde::{Deserialize, Serialize};
use warpguard_device::{DeviceKind, TensorCores};

/// What makes two commands the same campaign.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub settings: Settings,
    pub device: DeviceKind,
    #[serde(default)]
    pub tensor_cores: TensorCores,
    pub command: Vec<String>,
    /// The hash of the program's file, where the target is a program.
    pub program_hash: Option<u64>,
    /// The files of the program; results of version 1 lack them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<Inputs>,
    pub code_hash: u32,
    pub data_hash: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
}

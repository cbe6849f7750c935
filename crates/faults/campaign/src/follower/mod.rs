//! The process in which trials run through black boxes.
//!
//! Nothing guards a black box, so a trial may end the device's context, or never end. CUDA then lets a
//! process do no more work. So these trials run in a *follower*, a second warpguard with a machine and
//! a baseline of its own. If it dies, the trial is a crash or a hang, and a new one takes the rest.
//!
//! The two talk in lines of JSON. The follower says what it is about to run, so that a death has a
//! culprit. Of trials that died side by side, each runs again alone.

mod client;
mod server;

pub use client::Follower;
pub use server::{receive_setup, serve};

use crate::data::Regions;
use crate::launch_replay::Ending;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;
use warpguard_device::{DeviceKind, FaultKind};
use warpguard_error::Error;
use warpguard_fault::{Evidence, Fault};
use warpguard_results::{Isolation, Settings};

/// The hidden command of warpguard that is a follower.
pub const COMMAND: &str = "follow";

/// The first message to a follower.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub recording: PathBuf,
    pub settings: Settings,
    /// See [`Settings::typed_redux`], which isn't stored with them.
    pub typed_redux: bool,
    pub device: DeviceKind,
    pub threads: usize,
    /// A folder that outlives the follower.
    pub scratch: PathBuf,
}

/// What a follower's runs without a fault have shown.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ready {
    pub regions: Regions,
    pub notes: Vec<String>,
    pub protection: Option<warpguard_protect::Summary>,
    /// How long one of them takes.
    time: Duration,
}

/// Faults in the order of their launches. Each has a number, and says whether it must run alone.
type Request = Vec<(usize, Fault, bool)>;

/// What a replay has shown of a trial.
#[derive(Clone, Serialize, Deserialize)]
pub struct Replay {
    pub evidence: Evidence,
    pub ending: Ending,
    pub path: Isolation,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Ready(Box<Ready>),
    /// The data of this trial is about to reach a black box.
    Alone(usize, Box<Evidence>),
    /// These trials are about to run side by side, in so many copies of memory. With none, the copies
    /// are being tested.
    Together(Vec<usize>, u32),
    /// The device has survived that.
    Safe,
    Done(Vec<(usize, Replay)>),
    /// A kernel has ended the context.
    Lost(FaultKind),
    Failed(Error),
}

//! The summary of a suite's run. The field names are those of its JSON.

use crate::Status;
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub device: String,
    pub cases: u64,
    pub passed: u64,
    pub failed: u64,
    pub crashed: u64,
    pub timeout: u64,
    /// The cases that passed with no expectation of their own, and no saved one.
    pub unchecked: u64,
    /// The cases that needed more memory than a first run has.
    pub run_again: u64,
    /// The module came from the cache.
    pub cached: bool,
    /// Whether the program had run-time checks.
    pub checks: bool,
    pub block_size: Option<u32>,
    /// Whether similar cases were put into the same warp.
    pub grouped: bool,
    pub seconds: Times,
    /// The first few cases that didn't pass.
    pub failures: Vec<Failure>,
    pub cross_check: Option<CrossCheck>,
    pub notes: Vec<String>,
}

impl Summary {
    pub fn is_success(&self) -> bool {
        self.passed == self.cases && self.cross_check.as_ref().is_none_or(CrossCheck::is_success)
    }
}

/// Where the time went, in seconds.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Times {
    pub total: f64,
    /// Both to WebAssembly and for the device.
    pub compile: f64,
    pub tuning: f64,
    /// Transfers and kernels, as they overlapped.
    pub device: f64,
    /// These two are known only where they didn't overlap.
    pub kernels: Option<f64>,
    pub transfers: Option<f64>,
}

impl Times {
    pub(crate) fn add(&mut self, kernels: f64, transfers: f64) {
        self.device += kernels + transfers;
        *self.kernels.get_or_insert_default() += kernels;
        *self.transfers.get_or_insert_default() += transfers;
    }
}

/// A case that didn't pass.
#[derive(Debug, Serialize)]
pub struct Failure {
    pub id: String,
    pub line: u64,
    pub status: Status,
    pub reason: String,
    pub details: Vec<String>,
    /// The command that runs this case alone.
    pub rerun: String,
}

/// The result of comparing a sample of the cases with the native build.
#[derive(Debug, Default, Serialize)]
pub struct CrossCheck {
    pub compared: u64,
    pub differing: u64,
    /// The differing cases on which a 32-bit build by the host's compiler agrees with the device.
    pub explained: u64,
    /// The first few, unexplained ones first.
    pub differences: Vec<Difference>,
    pub explanation: Option<String>,
    /// The first lines of the sources that use a type whose size differs.
    pub suspects: Vec<String>,
}

impl CrossCheck {
    pub fn is_success(&self) -> bool {
        self.differing == self.explained
    }
}

/// A case on which the device and the native build differ.
#[derive(Debug, Serialize)]
pub struct Difference {
    pub id: String,
    /// Here, the native result is the expected one.
    pub reason: String,
    pub details: Vec<String>,
    pub explained: bool,
}

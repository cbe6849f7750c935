//! What a run takes with and without a plan. The field names are its JSON.

use serde::{Deserialize, Serialize};
use warpguard_profile::Times;

/// Medians in nanoseconds, each without protection and then with it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub device_ns: [u64; 2],
    pub to_device_ns: [u64; 2],
    pub to_host_ns: [u64; 2],
    /// Older summaries have none.
    #[serde(default)]
    pub spread: Option<Spread>,
}

/// The lower and the upper end of each median, and of the added share of device time.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub device_ns: [[u64; 2]; 2],
    pub to_device_ns: [[u64; 2]; 2],
    pub to_host_ns: [[u64; 2]; 2],
    pub overhead: [f64; 2],
}

/// The share of time that protection adds.
fn added(plain: u64, protected: u64) -> f64 {
    protected.max(1) as f64 / plain.max(1) as f64 - 1.0
}

impl Timing {
    /// Compares the times without protection and with it.
    pub fn of(both: [&Times; 2]) -> Timing {
        let [device_ns, to_device_ns, to_host_ns] =
            [0, 1, 2].map(|at| both.map(|times| times.spreads[at]));
        let [plain, protected] = device_ns;
        let overhead = [added(plain[1], protected[0]), added(plain[0], protected[1])];
        Timing {
            device_ns: both.map(|times| times.device),
            to_device_ns: both.map(|times| times.to_device),
            to_host_ns: both.map(|times| times.to_host),
            spread: Some(Spread {
                device_ns,
                to_device_ns,
                to_host_ns,
                overhead: overhead.map(|share| share.max(0.0)),
            }),
        }
    }

    /// The timing of the plan that protects nothing.
    pub fn unchanged(plain: &Times) -> Timing {
        let timing = Timing::of([plain; 2]);
        Timing {
            spread: timing.spread.map(|spread| Spread { overhead: [0.0; 2], ..spread }),
            ..timing
        }
    }

    /// The added share of device time. It is never negative, whatever the noise says.
    pub fn overhead(&self) -> f64 {
        added(self.device_ns[0], self.device_ns[1]).max(0.0)
    }

    /// The upper end of the overhead, which a budget is held against.
    pub fn overhead_at_most(&self) -> f64 {
        self.spread.map_or(self.overhead(), |spread| spread.overhead[1])
    }

    /// Whether the protected run seems faster than the plain one.
    pub fn is_impossible(&self) -> bool {
        self.device_ns[1] < self.device_ns[0]
    }

    /// Whether the protected run seems faster even beyond both spreads.
    pub(crate) fn is_noise(&self) -> bool {
        self.spread
            .is_some_and(|Spread { device_ns: [plain, protected], .. }| protected[1] < plain[0])
    }

    /// Whether more runs would change nothing: the times are possible, and lie on one side of the budget.
    pub fn settles(&self, budget: Option<f64>) -> bool {
        let straddles = |(budget, spread): (f64, Spread)| {
            (spread.overhead[0]..spread.overhead[1]).contains(&budget)
        };
        !self.is_impossible() && !budget.zip(self.spread).is_some_and(straddles)
    }
}

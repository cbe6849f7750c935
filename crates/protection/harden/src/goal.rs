//! What the user asks of a plan. The field names are its JSON.

use serde::{Deserialize, Serialize};

/// What a plan must achieve. With a budget and a target, the cheapest plan for the target must be
/// within the budget.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Goal {
    /// The share of device time that may be added.
    pub budget: Option<f64>,
    /// The share of silent corruptions to remove.
    pub target: Option<f64>,
    /// The most that the interval of the rate per run under the plan may reach.
    #[serde(default)]
    pub max_sdc: Option<f64>,
}

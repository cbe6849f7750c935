//! Whether a fault is transient or lasts.

use serde::{Deserialize, Serialize};

/// How long a fault lasts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Duration {
    #[default]
    Transient,
    Permanent,
    /// The fault is active in this percentage of kernel runs. Each replica's run, retry and vote
    /// counts.
    Intermittent(u8),
}

impl Duration {
    /// Whether the fault is permanent or intermittent.
    pub fn lasts(&self) -> bool {
        !self.is_transient()
    }

    /// Its name without a share.
    pub fn name(&self) -> &'static str {
        match self {
            Duration::Transient => "transient",
            Duration::Permanent => "permanent",
            Duration::Intermittent(_) => "intermittent",
        }
    }

    pub fn is_transient(&self) -> bool {
        *self == Duration::Transient
    }
}

impl std::fmt::Display for Duration {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Duration::Intermittent(percent) => write!(f, "{}-{percent}", self.name()),
            _ => f.write_str(self.name()),
        }
    }
}

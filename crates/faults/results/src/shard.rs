//! A part of a campaign that runs on its own.

use serde::{Deserialize, Serialize};

/// A shard has the trials whose number is `index` modulo `count`. So each shard is a fair sample by
/// itself, and keeps its trials when the campaign grows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: u32,
    pub count: u32,
}

impl Shard {
    /// The only shard of a campaign that isn't divided.
    pub const WHOLE: Shard = Shard { index: 0, count: 1 };

    /// How many of the campaign's first `trials` are this shard's.
    pub fn share_of(self, trials: u64) -> u64 {
        trials.saturating_sub(self.index.into()).div_ceil(self.count.into())
    }

    /// The number of its `nth` trial.
    pub fn trial(self, nth: u64) -> u64 {
        nth * u64::from(self.count) + u64::from(self.index)
    }
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl std::str::FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Shard, String> {
        let (index, count) = text.split_once('/').unwrap_or_default();
        let shard = index.trim().parse().ok().zip(count.trim().parse().ok());
        let shard = shard
            .map(|(index, count)| Shard { index, count })
            .filter(|shard| shard.index < shard.count);
        shard.ok_or("give K/N with K from 0 to N - 1, such as 0/8".into())
    }
}

//! Faults that last: where they can be, and when they are active.

use crate::{Fault, Group, Place};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use warpguard_device::pages::mix;
use warpguard_device::{Device, Result};
use warpguard_passes::injection::{CENSUS, CENSUS_WORDS, Site};
use warpguard_passes::sandbox::KernelParams;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Duration {
    #[default]
    Transient,
    Permanent,
    /// It is active in this percentage of kernel runs. Each replica's run, retry and vote counts.
    Intermittent(u8),
}

impl Duration {
    pub fn lasts(&self) -> bool {
        !self.is_transient()
    }

    pub fn is_transient(&self) -> bool {
        *self == Duration::Transient
    }
}

impl std::fmt::Display for Duration {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Duration::Transient => f.write_str("transient"),
            Duration::Permanent => f.write_str("permanent"),
            Duration::Intermittent(percent) => write!(f, "intermittent-{percent}"),
        }
    }
}

/// The opcodes that a run without a fault used, in each lane of each SM. Opcodes share 64 bits, so
/// it may list some that a lane never ran; their faults are not activated. It never lacks one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    lanes: Vec<u64>,
    opcodes: BTreeSet<u32>,
}

impl Census {
    pub fn clear(device: &dyn Device) -> Result<()> {
        device.fill(CENSUS, 8 * CENSUS_WORDS, 0)
    }

    pub(crate) fn read(device: &dyn Device, opcodes: BTreeSet<u32>) -> Result<Census> {
        let mut words = vec![[0; 8]; CENSUS_WORDS as usize];
        device.read(CENSUS, words.as_flattened_mut())?;
        let used = words.iter().rposition(|word| *word != [0; 8]).map_or(0, |last| last + 1);
        Ok(Census {
            lanes: words[..used].iter().copied().map(u64::from_le_bytes).collect(),
            opcodes,
        })
    }

    /// Each place that a fault can have, in the order that draws depend on.
    pub fn places(&self, group: Group, duration: Duration) -> impl Iterator<Item = Place> {
        self.lanes.iter().zip(0..).flat_map(move |(bits, at)| {
            let used = self.opcodes.iter().filter(move |own| bits & Site::census_bit(**own) != 0);
            used.map(move |&opcode| Place::Lane {
                group,
                sm: at / 32,
                lane: at % 32,
                opcode,
                duration,
            })
        })
    }
}

/// A fault that has begun. `B` tells builds apart.
pub(crate) struct ActiveFault<B> {
    fault: Fault,
    /// The launch that the program is at.
    pub launch: u64,
    /// The build and the launch of each kernel run since the fault began.
    runs: Vec<(B, u64)>,
}

impl<B: Copy> ActiveFault<B> {
    pub fn new(fault: Fault) -> Self {
        ActiveFault { fault, launch: fault.launch, runs: Vec::new() }
    }

    /// The orders for the next run of a kernel, which has these sites.
    pub fn next_params(&mut self, build: B, sites: &[Site], plain: KernelParams) -> KernelParams {
        let Fault { place: Place::Lane { sm, lane, opcode, duration, .. }, corruption, .. } =
            self.fault
        else {
            return plain;
        };
        let run = self.runs.len() as u64;
        self.runs.push((build, self.launch));
        let active = match duration {
            Duration::Intermittent(percent) => {
                mix(mix(2, corruption.draw.into()), run) % 100 < percent.into()
            }
            _ => true,
        };
        let Some(site) = sites.iter().find(|site| active && site.opcode() == opcode) else {
            return plain;
        };
        KernelParams {
            first_block: sm.into(),
            thread: lane.into(),
            target: opcode.into(),
            epoch: u64::from(u32::MAX).saturating_sub(run),
            ..corruption.params(corruption.width_at(site), plain)
        }
    }

    /// The first run in which it fired, from the word of the site.
    pub fn first_run(&self, site: u64) -> Option<(B, u64)> {
        self.runs.get((u64::from(u32::MAX) - (site >> 32)) as usize).copied()
    }
}

//! Lasting faults: where they can be, and in which kernel runs they are active.

use crate::{Duration, Fault, Group, Place};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use warpguard_device::pages::mix;
use warpguard_device::{Device, Result};
use warpguard_passes::injection::{CENSUS, CENSUS_WORDS, Site};
use warpguard_passes::sandbox::KernelParams;

/// The opcodes that each lane of each SM executed in a run without a fault.
///
/// A lane has 64 bits for all opcodes, so the census may list an opcode that the lane never ran;
/// such a fault is not activated. It never lacks one.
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

    /// Each place that a lasting fault can have. Draws depend on this order.
    pub fn places(&self, group: Group, duration: Duration) -> impl Iterator<Item = Place> {
        self.lanes.iter().zip(0..).flat_map(move |(bits, at)| {
            let used =
                self.opcodes.iter().filter(move |opcode| bits & Site::census_bit(**opcode) != 0);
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

/// A lasting fault that has begun. `B` identifies a build of a kernel.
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

    /// The parameters for the next run of a kernel that has these sites. They are `plain` if the
    /// fault is inactive in that run, or the kernel lacks its opcode.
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

    /// The build and the launch of the first run in which the fault fired. `site` is the control
    /// block's field of that name, whose upper half counts the runs down.
    pub fn first_run(&self, site: u64) -> Option<(B, u64)> {
        self.runs.get((u64::from(u32::MAX) - (site >> 32)) as usize).copied()
    }
}

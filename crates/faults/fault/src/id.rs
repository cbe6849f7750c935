//! The name of one fault, such as `5e1f03aa.r0.l3.b17.t5.gp-212.bit.9c41d07e`.
//!
//! It names the recording, replica or vote, launch, block and thread, and which of that thread's own sites
//! is hit. No counter is shared between threads, so scheduling can't move the fault.
//!
//! A lasting fault names an SM, a lane and an opcode, and starts at its launch:
//! `5e1f03aa.all.l0.sm12.lane5.gp-1a2b3c4d.permanent.bit.9c41d07e`.
//!
//! A fault in data names its elements, `5e1f03aa.r0.l3.output-200000100040-w4.bit.9c41d07e`, and a
//! trial with several names their seed: `5e1f03aa.r0.l0.output-n5-77e1.bit.9c41d07e`.

use crate::{Amount, Corruption, Duration, Elements, Group, Model, SiteSelection};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// One fault. Its text form is the fault's ID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// A hash of the recording's kernels and launches.
    pub recording: u32,
    pub unit: Unit,
    pub launch: u64,
    pub place: Place,
    pub corruption: Corruption,
}

/// Which part of a launch's work a fault hits: a replica, a vote, or all of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    /// An unprotected launch is replica 0. For a fault in memory, it is the mirror.
    Replica(u32),
    /// Votes are numbered from 0, between one protected launch and the next.
    Vote(u32),
    /// Whatever runs in a broken lane.
    All,
}

/// Where in its unit a fault is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// The `occurrence`-th site of `group` that this thread executes. All count from 0.
    Thread { group: Group, block: u64, thread: u32, occurrence: u64 },
    /// A word of memory, before the launch.
    Memory { address: u64 },
    /// Each result of `group` that this lane of this SM computes with this opcode.
    Lane { group: Group, sm: u32, lane: u32, opcode: u32, duration: Duration },
    /// Elements that the launch has written, or for the group `memory` those of a buffer before it.
    Data { group: Group, elements: Elements },
    /// Several such faults, from the launch on. The campaign's settings and the seed decide where.
    Several { group: Group, amount: Amount, seed: u64 },
}

impl Fault {
    /// The fault sites that a kernel must be built with to take this fault.
    pub fn selection(&self) -> SiteSelection {
        let group = match self.place {
            Place::Thread { group, .. } | Place::Lane { group, .. } => group,
            Place::Data { group, .. } | Place::Several { group, .. } => group,
            Place::Memory { .. } => Group::Memory,
        };
        let transient = self.corruption.model.selection(group, self.corruption.bit);
        SiteSelection { lasting: self.duration().lasts(), ..transient }
    }

    pub fn duration(&self) -> Duration {
        match self.place {
            Place::Lane { duration, .. } => duration,
            _ => Duration::Transient,
        }
    }

    /// Whether it is a list of patches: see [`Damage`](crate::Damage).
    pub fn is_in_data(&self) -> bool {
        matches!(self.place, Place::Data { .. } | Place::Several { .. })
    }

    /// Whether it hits a thread of the launch itself, and neither memory nor a vote.
    pub fn is_in_a_replica(&self) -> bool {
        matches!((self.unit, self.place), (Unit::Replica(_), Place::Thread { .. }))
    }

    /// Numbers the fault's block consecutively over replicas that have `blocks` blocks each.
    /// Returns the changed fault and that number.
    pub(crate) fn numbered_over_replicas(mut self, blocks: u64) -> (Fault, u64) {
        let Place::Thread { block, .. } = &mut self.place else { return (self, 0) };
        if let Unit::Replica(replica) = self.unit {
            *block += u64::from(replica) * blocks;
        }
        let block = *block;
        (self, block)
    }

    /// The size in bytes of the memory word that a fault of this `selection` hits.
    pub fn word_size(selection: SiteSelection) -> u64 {
        if selection.admits(32) { 4 } else { 8 }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (recording, launch) = (self.recording, self.launch);
        match self.unit {
            Unit::Replica(number) => write!(f, "{recording:08x}.r{number}.l{launch}.")?,
            Unit::Vote(number) => write!(f, "{recording:08x}.v{number}.l{launch}.")?,
            Unit::All => write!(f, "{recording:08x}.all.l{launch}.")?,
        }
        match self.place {
            Place::Thread { group, block, thread, occurrence } => {
                write!(f, "b{block}.t{thread}.{group}-{occurrence}")?
            }
            Place::Memory { address } => write!(f, "memory-{address:x}")?,
            Place::Lane { group, sm, lane, opcode, duration } => {
                write!(f, "sm{sm}.lane{lane}.{group}-{opcode:08x}.{duration}")?
            }
            Place::Data { group, elements } => write!(f, "{group}-{elements}")?,
            Place::Several { group, amount: Amount::Count(count), seed } => {
                write!(f, "{group}-n{count}-{seed:x}")?
            }
            Place::Several { group, amount: Amount::Rate(rate), seed } => {
                write!(f, "{group}-p{rate}-{seed:x}")?
            }
        }
        let Corruption { model, bit, draw } = self.corruption;
        write!(f, ".{model}{}.{draw:08x}", bit.map(|bit| format!("@{bit}")).unwrap_or_default())
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Fault, String> {
        parse(&text.trim().to_lowercase()).ok_or_else(|| {
            "this is not a fault's ID; take one from a campaign's results, such as \
             5e1f03aa.r0.l3.b17.t5.gp-212.bit.9c41d07e"
                .to_owned()
        })
    }
}

/// The item whose text form is `name`.
fn named<T: fmt::Display>(all: impl IntoIterator<Item = T>, name: &str) -> Option<T> {
    all.into_iter().find(|item| item.to_string() == name)
}

fn parse_data(text: &str) -> Option<Place> {
    let (group, rest) = text.split_once('-')?;
    let group = named(Group::ALL, group).copied().filter(|group| group.hits_data())?;
    let Some((front, last)) = rest.rsplit_once('-') else {
        let address = u64::from_str_radix(rest, 16).ok().filter(|_| group == Group::Memory)?;
        return Some(Place::Memory { address });
    };
    let amount = match front.split_at_checked(1)? {
        ("n", count) => Amount::Count(count.parse().ok()?),
        ("p", rate) => Amount::Rate(rate.parse().ok()?),
        _ => return Some(Place::Data { group, elements: Elements::parse(rest)? }),
    };
    Some(Place::Several { group, amount, seed: u64::from_str_radix(last, 16).ok()? })
}

fn parse(text: &str) -> Option<Fault> {
    let parts: Vec<&str> = text.split('.').collect();
    let [recording, unit, launch, place @ .., model, draw] = parts.as_slice() else { return None };
    let unit = match unit.split_at_checked(1)? {
        ("r", number) => Unit::Replica(number.parse().ok()?),
        ("v", number) => Unit::Vote(number.parse().ok()?),
        ("a", "ll") => Unit::All,
        _ => return None,
    };
    let hex = |digits: &str| u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 8);
    let place = match place {
        [word] => parse_data(word)?,
        [block, thread, site] => {
            let (group, occurrence) = site.rsplit_once('-')?;
            Place::Thread {
                group: named(Group::ALL, group).copied().filter(|group| !group.hits_data())?,
                block: block.strip_prefix('b')?.parse().ok()?,
                thread: thread.strip_prefix('t')?.parse().ok()?,
                occurrence: occurrence.parse().ok()?,
            }
        }
        [sm, lane, site, duration] => {
            let (group, opcode) = site.rsplit_once('-')?;
            Place::Lane {
                group: named(Group::ALL, group).copied()?,
                sm: sm.strip_prefix("sm")?.parse().ok()?,
                lane: lane.strip_prefix("lane")?.parse().ok().filter(|lane| *lane < 32)?,
                opcode: hex(opcode).filter(|opcode| *opcode != 0)?,
                duration: named(
                    (1..100).map(Duration::Intermittent).chain([Duration::Permanent]),
                    duration,
                )?,
            }
        }
        _ => return None,
    };
    let (model, bit) = match model.split_once('@') {
        Some((model, bit)) => (model, Some(bit.parse().ok().filter(|bit| *bit < 64)?)),
        None => (*model, None),
    };
    let (model, lasts) = (model.parse::<Model>().ok()?, matches!(place, Place::Lane { .. }));
    if lasts != (unit == Unit::All) || model.sticks() && !lasts {
        return None;
    }
    Some(Fault {
        recording: hex(recording)?,
        unit,
        launch: launch.strip_prefix('l')?.parse().ok()?,
        place,
        corruption: Corruption { model, bit, draw: hex(draw)? },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_read_back_as_they_were_written() {
        let fault: Fault = "5e1f03aa.r0.l3.b17.t5.fp32-212.two-bits@30.0000d07e".parse().unwrap();
        assert_eq!(
            fault.place,
            Place::Thread { group: Group::Fp32, block: 17, thread: 5, occurrence: 212 }
        );
        assert_eq!(
            fault.corruption,
            Corruption { model: Model::TwoBits, bit: Some(30), draw: 0xd07e }
        );
        let others = [
            "00000001.r2.l0.memory-200000100040.zero.00000000",
            "00000001.all.l0.sm131.lane31.gp-0a2b3c4d.permanent.stuck-1@3.00000000",
            "00000001.all.l2.sm0.lane0.fp32-1a2b3c4d.intermittent-25.bit.00000000",
            "00000001.r0.l3.output-200000100040-w4.bit.00000000",
            "00000001.r1.l3.memory-200000100042-w2x8.bit@14.00000000",
            "00000001.r0.l3.output-200000100040-w8x4y16p4096.zero.00000000",
            "00000001.r0.l0.output-n5-77e1.bit.00000000",
            "00000001.r0.l0.memory-p25e-7-0.bit.00000000",
            "00000001.v1.l0.b0.t0.gp-0.bit.00000000",
        ];
        for id in others.into_iter().chain([fault.to_string().as_str()]) {
            assert_eq!(id.parse::<Fault>().unwrap().to_string(), id);
        }
    }

    #[test]
    fn a_cut_id_is_not_taken_for_another_fault() {
        let id = "5e1f03aa.r0.l3.b17.t5.gp-212.bit.9c41d07e";
        assert!((0..id.len()).all(|end| id[..end].parse::<Fault>().is_err()));
    }
}

//! Reads where and when the blocks of a launch started, and holds a scheme to its guarantee.
//!
//! Each block of each replica leaves a record of its SM and its start time. The guarantee of `half`
//! and `srrs` is diversity: the copies of a block start on different SMs, and at least the stagger
//! apart.

use super::launch::ReplicatedLaunch;
use crate::context::Context;
use crate::{Audit, Error, Policy, Result};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufWriter, Write};
use warpguard_device::layout::AUDIT;
use warpguard_device::{Device, GrowingArea};
use warpguard_passes::replicate::AUDIT_RECORD;

/// With `audit_sample`, the most launches that the log has, and the most blocks of each.
const SAMPLE: (usize, usize) = (12, 64);

pub struct Auditor {
    logged: usize,
    records: GrowingArea,
    log: Option<BufWriter<File>>,
}

impl Default for Auditor {
    fn default() -> Self {
        Auditor { logged: 0, records: GrowingArea::at(AUDIT.start), log: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Start {
    time: u64,
    pub sm: u64,
}

fn size(launch: &ReplicatedLaunch) -> u64 {
    launch.blocks.saturating_mul(u64::from(launch.copies) * AUDIT_RECORD)
}

/// Whether there is room for the records of all the launch's blocks.
pub fn fits(launch: &ReplicatedLaunch) -> bool {
    size(launch) <= AUDIT.end - AUDIT.start
}

/// The starts of the latest launch, by replica and block. A block that left no record has `None`.
pub fn starts(context: &Context, launch: &ReplicatedLaunch) -> Result<Vec<Option<Start>>> {
    let bytes = context.read(&(AUDIT.start..AUDIT.start + size(launch)))?;
    let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let start = |&[time, sm]: &[u64; 2]| Some(Start { time, sm: sm.checked_sub(1)? });
    Ok(words.as_chunks().0.iter().map(start).collect())
}

/// The SMs on which blocks have started.
pub fn sms(starts: &[Option<Start>]) -> BTreeSet<u32> {
    starts.iter().flatten().map(|start| start.sm as u32).collect()
}

impl Auditor {
    /// Gives the address at which the launch is to leave its records.
    pub fn begin(&mut self, device: &dyn Device, launch: &ReplicatedLaunch) -> Result<u64> {
        if !fits(launch) {
            return Err(Error::Refused(format!(
                "`{}` has {} blocks, too many to audit; audit a smaller run",
                launch.name, launch.blocks
            )));
        }
        self.records.clear(device, size(launch))?;
        Ok(AUDIT.start)
    }

    /// Adds the launch to the summary's audit, even if it then fails for a broken guarantee.
    pub fn end(
        &mut self,
        context: &mut Context,
        launch: &ReplicatedLaunch,
        number: u64,
    ) -> Result<()> {
        let policy = context.policy;
        let starts = starts(context, launch)?;
        let replicas: Vec<&[Option<Start>]> = starts.chunks(launch.blocks as usize).collect();
        let (launches, blocks) =
            if policy.audit_sample { SAMPLE } else { (usize::MAX, usize::MAX) };
        if let Some(path) = policy.audit_log.as_ref().filter(|_| self.logged < launches) {
            self.logged += 1;
            let failed = |error| Error::Refused(format!("{}: {error}", path.display()));
            self.write(
                path,
                (number, launch.first_block),
                &replicas,
                (launch.blocks as usize).div_ceil(blocks),
            )
            .map_err(failed)?;
        }
        let (found, missing) = compare(&replicas);
        context.report.summary.audit.get_or_insert_default().add(&found);
        match breach(&found, missing, policy).filter(|_| launch.guarantees_diversity) {
            Some(breach) => Err(Error::Detected(format!(
                "diversity is broken in launch {number} of `{}`: {breach}",
                launch.name
            ))),
            None => Ok(()),
        }
    }

    fn write(
        &mut self,
        path: &std::path::Path,
        (launch, first_block): (u64, u64),
        replicas: &[&[Option<Start>]],
        step: usize,
    ) -> std::io::Result<()> {
        let log = match &mut self.log {
            Some(log) => log,
            none => {
                let log = none.insert(BufWriter::new(File::create(path)?));
                writeln!(log, "launch,replica,block,sm,start_ns").map(|()| log)?
            }
        };
        for (replica, starts) in replicas.iter().enumerate() {
            for (block, start) in (first_block..).zip(*starts).step_by(step) {
                let Some(Start { time, sm }) = start else { continue };
                writeln!(log, "{launch},{replica},{block},{sm},{time}")?;
            }
        }
        log.flush()
    }
}

/// How a launch has broken the guarantee of `half` and `srrs`, if it has.
pub fn breach(found: &Audit, missing: u64, policy: &Policy) -> Option<String> {
    let asked = policy.stagger.as_nanos() as u64;
    Some(match found.min_stagger_ns {
        _ if missing > 0 => format!("{missing} pairs of copies lack a start"),
        _ if found.same_sm > 0 => format!("{} pairs of copies ran on the same SM", found.same_sm),
        Some(least) if least < asked => format!("two copies started {least} ns apart, not {asked}"),
        _ => return None,
    })
}

/// Compares the starts of each pair of copies of a block. Also returns the number of pairs in which
/// a copy has no record, as one on the CPU device hasn't.
pub fn compare(replicas: &[&[Option<Start>]]) -> (Audit, u64) {
    let (mut found, mut missing) = (Audit::default(), 0);
    for (index, first) in replicas.iter().enumerate() {
        for pair in replicas[index + 1..].iter().flat_map(|second| first.iter().zip(*second)) {
            let (same_sm, min_stagger_ns) = match pair {
                (Some(a), Some(b)) => (u64::from(a.sm == b.sm), Some(a.time.abs_diff(b.time))),
                _ => (0, None),
            };
            missing += u64::from(min_stagger_ns.is_none());
            found.add(&Audit {
                pairs: u64::from(pair.0.or(*pair.1).is_some()),
                same_sm,
                min_stagger_ns,
            });
        }
    }
    (found, missing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_of_three_copies_counts() {
        let at = |sm, time| Some(Start { sm, time });
        let replicas = [[at(0, 100), at(1, 100)], [at(5, 900), None], [at(0, 70), at(2, 500)]];
        let expected = Audit { pairs: 6, same_sm: 1, min_stagger_ns: Some(30) };
        assert_eq!(compare(&replicas.each_ref().map(|starts| &starts[..])), (expected, 2));
    }
}

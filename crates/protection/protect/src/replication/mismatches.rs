//! Finds which replica was wrong in a mismatch, and the SMs that it ran on.
//!
//! That is the evidence from which [`Suspicion`] names a broken SM. The wrong replica is known only
//! after a majority or a retry has given the right value.

use super::audit;
use super::launch::ReplicatedLaunch;
use super::suspicion::Suspicion;
use super::vote::Dispute;
use crate::Result;
use crate::context::Context;
use std::collections::BTreeSet;

/// The mismatches of one vote and its retries. Their right values are known only at the end.
#[derive(Default)]
pub struct Mismatches(Vec<Mismatch>);

struct Mismatch {
    dispute: Dispute,
    /// The SMs of each replica.
    sms: Vec<BTreeSet<u32>>,
    rotation: u64,
}

impl Mismatches {
    /// Notes a disputed element and each replica's SMs, before a retry overwrites the audit's
    /// records.
    pub fn note(
        &mut self,
        context: &Context,
        launch: &ReplicatedLaunch,
        dispute: Dispute,
    ) -> Result<()> {
        if launch.traces_mismatch_to_sms && audit::fits(launch) {
            let sms = audit::starts(context, launch)?
                .chunks(launch.blocks as usize)
                .map(audit::sms)
                .collect();
            self.0.push(Mismatch {
                dispute,
                sms,
                rotation: launch.rounds[0].launches[0].1.rotation,
            });
        }
        Ok(())
    }

    /// Counts each mismatch against the SMs of its wrong replica. The replicas must agree by now,
    /// so that memory holds the right values.
    pub fn blame_sms(self, context: &mut Context, suspicion: &mut Suspicion) -> Result<()> {
        let (sm_count, launch) =
            (context.device.info().sm_count, context.program.launches.saturating_sub(1));
        let known_suspects = suspicion.suspects.len();
        for Mismatch { dispute: Dispute { address, len, values }, sms, rotation } in self.0 {
            let right = context.read(&(address..address + len as u64))?;
            let wrong = sms.iter().zip(values).filter(|(_, value)| value[..len] != right);
            // Once an SM is named, it explains the other mismatches of this launch.
            if let [(ran_on, _)] = wrong.collect::<Vec<_>>()[..]
                && suspicion.suspects.len() == known_suspects
                && suspicion.has_room(sm_count)
            {
                suspicion.add(sm_count, sms.len() as u32, ran_on, launch, rotation);
            }
        }
        context.report.summary.suspects.extend_from_slice(&suspicion.suspects[known_suspects..]);
        Ok(())
    }
}

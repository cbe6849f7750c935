//! Traces mismatches that recur to one SM.
//!
//! Under `half`, each copy has SMs of its own, and the audit says which of them it ran on. So a
//! mismatch whose wrong copy is known is evidence against those SMs, and in favour of all others. Each SM has a
//! score: the logarithm of how much better "it is broken" explains the mismatches than chance does.
//! Scores don't fall below 0, so that a long clean past can't hide an SM that breaks later. The
//! next launch splits the SMs that are still in doubt between the replicas.
//!
//! To vary which SMs run which replica, `half` shifts their numbers by a *rotation* before it
//! divides them into one *set* for each replica. An SM whose score is high enough is *named* as a
//! suspect, and later launches avoid it.

use crate::Suspect;
use std::collections::BTreeSet;
use warpguard_passes::replicate::ReplicaParams;

/// The share of mismatches that may have other causes, although an SM is broken.
const OTHER_CAUSES: f64 = 0.05;
/// Mismatches that are spread by chance name an SM at most about once in so many of them.
const AGAINST_CHANCE: f64 = 1e6;
/// How much likelier the suspect is than all other SMs together.
const AGAINST_OTHERS: f64 = 1e6;

#[derive(Debug, Clone, Default)]
pub struct Suspicion {
    /// By SM, since the latest was named: its score, and the mismatches in which it ran the wrong copy.
    scores: Vec<(f64, u64)>,
    mismatches: u64,
    /// The rotation of the latest launch that had a mismatch.
    latest: u64,
    pub suspects: Vec<Suspect>,
}

/// The SMs in each set but the last, which also has the rest. Two neighbouring SMs share a
/// cluster's hardware, so an even rotation doesn't part them.
pub fn set_size(sms: u64, sets: u64) -> u64 {
    set_size_in_steps(sms, sets, 2)
}

fn set_size_in_steps(units: u64, sets: u64, step: u64) -> u64 {
    (units / sets / step * step).max(1)
}

impl Suspicion {
    pub fn avoided(&self) -> Vec<u32> {
        self.suspects.iter().map(|suspect| suspect.sm).collect()
    }

    /// Whether another SM can be named, and enough be left for all copies.
    pub fn has_room(&self, sms: u32) -> bool {
        self.suspects.len() < ReplicaParams::MOST_AVOIDED && sms - self.suspects.len() as u32 > 3
    }

    /// The rotation for the next launch of `half`. The best one divides the doubtful SMs most
    /// evenly, but in a small grid it may give the broken SM no block. So a quarter of the launches
    /// take a random rotation, and another quarter one near that of the latest mismatch.
    pub fn rotation(&self, sms: u32, copies: u32, random: u64) -> u64 {
        self.rotation_in_steps(sms, copies, random, 2)
    }

    /// As [`rotation`](Self::rotation), for sets whose sizes are multiples of `step`. The units may
    /// also be groups of SMs.
    pub fn rotation_in_steps(&self, sms: u32, copies: u32, random: u64, step: u64) -> u64 {
        let avoided = self.avoided();
        let count = u64::from(sms) - avoided.len() as u64;
        if self.mismatches == 0 || random & 3 == 0 {
            return (random >> 2) % count / step * step;
        } else if random & 3 == 1 {
            return (self.latest + 2 * count + (random >> 2) % 5 - 2) % count;
        }
        let trusted = (0..).zip(&self.scores).filter(|(sm, _)| !avoided.contains(sm));
        let weights: Vec<f64> = trusted.map(|(_, (score, _))| score.exp()).collect();
        let size = set_size_in_steps(count, copies.into(), step);
        // What lies in the heaviest set stays in doubt, so as much as can be should lie outside it.
        let outside = |rotation: u64| {
            let mut sets = [0.0; 3];
            for (sm, weight) in (0..).zip(&weights) {
                sets[((sm + rotation) % count / size).min(u64::from(copies) - 1) as usize] +=
                    weight;
            }
            sets.sort_by(f64::total_cmp);
            sets[0] + sets[1]
        };
        let rotations = (0..count).map(|rotation| (outside(rotation), rotation));
        rotations.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(0, |best| best.1)
    }

    /// Takes in a mismatch in which the wrong one of so many copies ran on the SMs `ran`.
    pub fn add(&mut self, sms: u32, copies: u32, ran: &BTreeSet<u32>, launch: u64, rotation: u64) {
        self.latest = rotation;
        self.scores.resize(sms as usize, (0.0, 0));
        self.mismatches += 1;
        for (sm, (score, implicated)) in (0..).zip(&mut self.scores) {
            let share =
                if ran.contains(&sm) { (1.0 - OTHER_CAUSES) * f64::from(copies) } else { 0.0 };
            // The cap keeps the exponentials finite where two SMs can't be told apart.
            *score = (*score + (share + OTHER_CAUSES).ln()).clamp(0.0, 600.0);
            *implicated += u64::from(ran.contains(&sm));
        }
        let all = || (0..).zip(&self.scores);
        let Some((sm, &(score, implicated))) = all().max_by(|a, b| a.1.0.total_cmp(&b.1.0)) else {
            return;
        };
        let others = || all().filter(|other| other.0 != sm).map(|other| other.1);
        let rivals: f64 = others().map(|other| other.0.exp()).sum();
        if score.exp() > (AGAINST_CHANCE * f64::from(sms)).max(AGAINST_OTHERS * rivals) {
            let runner_up = others().map(|other| other.1).max().unwrap_or(0);
            let mismatches = std::mem::take(&mut self.mismatches);
            let group = Vec::new();
            self.suspects.push(Suspect { sm, group, mismatches, implicated, runner_up, launch });
            self.scores.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpguard_device::pages::mix;

    /// Gives the suspect, if so many mismatches name one. `culprit` says which SM causes each.
    fn search(
        sms: u32,
        copies: u32,
        mismatches: u64,
        seed: u64,
        culprit: impl Fn(u64) -> u32,
    ) -> Option<Suspect> {
        let mut suspicion = Suspicion::default();
        (0..mismatches).find_map(|launch| {
            let rotation = suspicion.rotation(sms, copies, mix(seed, launch));
            let size = set_size(sms.into(), copies.into());
            let set = |sm: u32| {
                ((u64::from(sm) + rotation) % u64::from(sms) / size).min(u64::from(copies) - 1)
            };
            let wrong = set(culprit(mix(!seed, launch)));
            suspicion.add(
                sms,
                copies,
                &(0..sms).filter(|sm| set(*sm) == wrong).collect(),
                launch,
                rotation,
            );
            suspicion.suspects.pop()
        })
    }

    #[test]
    fn every_sm_is_found_although_some_mismatches_are_not_its_own() {
        for (sms, copies) in [(6, 2), (6, 3), (132, 2), (132, 3)] {
            for broken in 0..sms {
                let culprit = |random: u64| {
                    if random.is_multiple_of(30) { (random >> 32) as u32 % sms } else { broken }
                };
                let found = search(sms, copies, 100, broken.into(), culprit);
                assert_eq!(
                    found.map(|suspect| suspect.sm),
                    Some(broken),
                    "{sms} SMs, {copies} copies"
                );
            }
        }
    }

    #[test]
    fn mismatches_all_over_the_device_name_no_sm() {
        for seed in 0..20 {
            assert_eq!(search(132, 2, 200, seed, |random| (random % 132) as u32), None);
        }
    }
}

//! Brings the replicas to agree: by a vote, or by running the epoch again.

use crate::memory;
use crate::printed;
use crate::protector::Event;
use crate::vote::{self, Leeway};
use crate::work::Work;
use crate::{Ballot, Error, On, Protector, Result};
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::{STRAYED, mirror};

/// The mirror in which `dmr` keeps the state at the start of the epoch.
const AGREED: u32 = 2;
const STRAYS: &str = "an access outside the buffers that it writes";

const OUTSIDE_WRITE: &str = "The cause may be a write to device memory from outside CUDA, such as \
                             MPI's, which mending would undo; move such data with cudaMemcpy";

/// How one attempt to agree has ended.
enum Attempt {
    /// If a replica was outvoted, it has been mended.
    Agreed { outvoted: bool, first_mended: bool },
    /// With what was found.
    Split(String),
}

type Keep<'a> = &'a mut dyn FnMut(u64, &[u8]);

impl Protector {
    fn latest(&self) -> Option<Arc<Work>> {
        self.state.epoch.iter().rev().find_map(|event| match event {
            Event::Launch(_, work) => Some(work.clone()),
            Event::Change(_) => None,
        })
    }

    /// Votes on all memory, and ends the epoch.
    pub(crate) fn settle(&mut self, on: &mut On) -> Result<()> {
        let Some(work) = self.latest() else { return Ok(()) };
        let scope = self.scope(Some(&work));
        self.agree(on, &scope, &mut |_, _| {})?;
        if work.outputs.is_none() {
            memory::spread(on, &scope, 1, work.copies..self.mirrors)?;
        }
        self.state.epoch.clear();
        self.state.uploaded = 0;
        Ok(())
    }

    /// Makes the replicas equal in these ranges. Under a vote on the host, `keep` gets their bytes.
    pub(crate) fn agree(&mut self, on: &mut On, ranges: &[Range<u64>], keep: Keep) -> Result<()> {
        self.state.unvoted = false;
        let retries = if self.state.copies < self.mirrors { self.policy.retries } else { 0 };
        let (mut tried, mut first_before) = (0, None);
        self.leads.clear();
        loop {
            let attempt = self.attempt(on, ranges, keep)?;
            // It waits for the device, so it comes after the comparison has been launched.
            self.placement.check(on)?;
            let faulty = !matches!(attempt, Attempt::Agreed { outvoted: false, .. });
            self.summary.detected += u64::from(faulty && tried == 0);
            match attempt {
                Attempt::Agreed { first_mended, .. } => {
                    let first_changed = first_mended
                        || first_before.is_some() && first_before != self.hash_first(on)?;
                    if first_changed && self.expects_outside_writes {
                        let launches = self.launches();
                        return Err(Error::Detected(format!(
                            "the first replica differs from the others after {launches}. {OUTSIDE_WRITE}. \
                             Otherwise a kernel has a race, or it is a fault"
                        )));
                    }
                    self.summary.corrected += u64::from(faulty || tried > 0);
                    return self.follow_leads(on);
                }
                Attempt::Split(what) if tried == retries => return Err(self.give_up(&what, tried)),
                Attempt::Split(_) => {
                    if tried == 0 {
                        first_before = self.hash_first(on)?;
                    }
                    self.run_again(on)?
                }
            }
            tried += 1;
        }
    }

    /// Hashes of the first replica's memory, where it matters whether a retry changes that.
    fn hash_first(&self, on: &On) -> Result<Option<Vec<Vec<u64>>>> {
        let hash = |range: &Range<u64>| on.device.hash_pages(range.start, range.end - range.start);
        let hashes = || self.scope(self.latest().as_deref()).iter().map(hash).collect();
        self.expects_outside_writes.then(hashes).transpose().map_err(Error::Device)
    }

    fn attempt(&mut self, on: &mut On, ranges: &[Range<u64>], keep: Keep) -> Result<Attempt> {
        let work = self.latest();
        let work = work.as_deref();
        let lost = self.lost(on, work)?;
        let (alive, dead): (Vec<u32>, Vec<u32>) =
            (0..self.state.copies).partition(|&own| lost[own as usize].is_none());
        let mut records = Vec::new();
        for replica in (0..self.state.copies).filter(|_| work.is_some_and(|work| work.prints)) {
            records.extend(Some(printed::take(on, replica)?).filter(|_| alive.contains(&replica)));
        }
        if alive.len() < 2 {
            let reasons = dead.iter().zip(lost.iter().flatten());
            let reasons: Vec<_> =
                reasons.map(|(own, why)| format!("replica {own} was stopped for {why}")).collect();
            return Ok(Attempt::Split(reasons.join(", and ")));
        }
        let (text, misprinted) = match work.filter(|work| work.prints) {
            None => Default::default(),
            Some(work) => match printed::vote(&records, &work.name)? {
                Some(agreed) => agreed,
                None => {
                    return Ok(Attempt::Split(
                        "the replicas give different values to printf".into(),
                    ));
                }
            },
        };
        let leeway = work.and_then(|work| work.leeway.clone()).unwrap_or_default();
        let (scope, exact) = (self.scope(work), leeway.buffers.is_empty());
        on.launcher.votes(&Ballot { ranges, mirrors: &alive, exact, scope: &scope });
        let mut found = self.vote(on, ranges, &alive, &leeway, keep)?;
        if let Some((work, dispute)) = work.zip(found.dispute).filter(|_| dead.is_empty()) {
            self.note_lead(on, work, dispute)?;
        }
        let outvoted = found.outvoted || misprinted || !dead.is_empty();
        let mut first_mended = found.first_mended || alive[0] != 0;
        if outvoted && found.split.is_none() && ranges != scope {
            // What is wrong in one buffer may be wrong in others.
            found = self.vote(on, &scope, &alive, &leeway, &mut |_, _| {})?;
            first_mended |= found.first_mended;
        }
        if let Some(address) = found.split {
            let place = self.state.memory.describe(address);
            return Ok(Attempt::Split(format!("no two replicas agree on {place}")));
        }
        memory::spread(on, &scope, alive[0], dead)?;
        self.output.extend(text);
        Ok(Attempt::Agreed { outvoted, first_mended })
    }

    fn vote(
        &mut self,
        on: &mut On,
        ranges: &[Range<u64>],
        mirrors: &[u32],
        leeway: &Leeway,
        keep: Keep,
    ) -> Result<vote::Finding> {
        let mut all = vote::Finding::default();
        for range in self.differing(on, ranges, mirrors)? {
            all = all.and(vote::on_host(on, &range, mirrors, leeway, keep)?);
            if all.split.is_some() {
                break;
            }
        }
        Ok(all)
    }

    /// For each replica that didn't do all its work, the reason.
    fn lost(&mut self, on: &mut On, work: Option<&Work>) -> Result<[Option<String>; 3]> {
        let mut lost = on.launcher.stopped(on.device)?.replicas;
        let Some(work) = work.filter(|work| work.outputs.is_some()) else { return Ok(lost) };
        let mut strays = 0;
        for (flag, reason) in (0..work.copies).map(|own| STRAYED + mirror(own)).zip(&mut lost) {
            if on.words(flag)? != [0] {
                on.fill(flag, 8, 0)?;
                (*reason, strays) = (Some(STRAYS.into()), strays + 1);
            }
        }
        if strays == work.copies {
            let name = &work.name;
            return Err(Error::Refused(format!(
                "every replica of `{name}` makes {STRAYS}; use `--sphere all`"
            )));
        }
        Ok(lost)
    }

    /// Goes back to the agreed state, and does all that the epoch has done.
    fn run_again(&mut self, on: &mut On) -> Result<()> {
        let copies = 0..self.state.copies;
        memory::spread(on, &self.scope(self.latest().as_deref()), AGREED, copies.clone())?;
        for event in self.state.epoch.clone() {
            match event {
                Event::Launch(number, work) => self.run(on, &work, number, true)?,
                Event::Change(op) => {
                    let Ok(op) = op.try_map(|data| Ok::<_, Infallible>(&data[..]));
                    memory::repeat(on, &op, copies.clone())?
                }
            }
        }
        Ok(())
    }

    /// The epoch's launches, for people.
    fn launches(&self) -> String {
        let (mut numbers, mut names) = (Vec::new(), Vec::new());
        for event in &self.state.epoch {
            let Event::Launch(number, work) = event else { continue };
            numbers.push(number);
            names.extend(Some(format!("`{}`", work.name)).filter(|name| !names.contains(name)));
        }
        match numbers.as_slice() {
            [] => "the last vote, with no launch since".into(),
            [only] => format!("launch {only} of {}", names[0]),
            [first, .., last] => format!("launches {first} to {last}, of {}", names.join(", ")),
        }
    }

    fn give_up(&self, what: &str, retries: u32) -> Error {
        let mut message =
            format!("a fault could not be corrected: {what}, after {}", self.launches());
        if retries > 0 {
            message += &format!(
                ". They were run {} times. Either the hardware is broken, or",
                retries + 1
            );
        } else {
            message += ". If this happens in every run,";
        }
        let polls = self
            .state
            .epoch
            .iter()
            .any(|event| matches!(event, Event::Launch(_, work) if work.polls));
        message += match what.contains("stopped") {
            true => " the kernel fails by itself, or needs a higher --max-steps or --deadline",
            false if polls => {
                " a kernel that watches other blocks has several right results; leave it out with --kernel"
            }
            false if self.policy.sample.is_some() && retries > 0 => {
                " a kernel has a race; --protect tmr can outvote a broken SM, and name it"
            }
            false => " a kernel has a race or reads uninitialised memory; --eager finds out which",
        };
        if self.expects_outside_writes && retries == 0 && !what.contains("stopped") {
            message += &format!(". {OUTSIDE_WRITE}");
        }
        Error::Detected(message)
    }
}

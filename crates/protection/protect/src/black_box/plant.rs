//! Plants a corruption in one replica, so that users can see protection at work on their program.
//!
//! The vote follows at once. So no kernel reads the corrupted value, which could make it crash.

use super::BlackBoxes;
use super::passes::page_hashes;
use crate::Result;
use crate::context::Context;
use serde::{Deserialize, Serialize};
use warpguard_device::layout::mirror;

/// A flipped bit in a page that a black box has written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Plant {
    /// It goes into the first protected launch of a black box from this number on that changes memory.
    pub launch: u64,
    pub replica: u32,
}

/// The corruption that is to be planted next.
fn next(context: &Context) -> Option<Plant> {
    context.policy.plant.get(context.report.summary.planted as usize).copied()
}

impl BlackBoxes {
    /// Whether a corruption is due in a launch up to this number.
    pub(super) fn is_planting(&self, context: &Context, launch: u64) -> bool {
        next(context).is_some_and(|plant| plant.launch <= launch)
    }

    /// If a corruption is due in this launch, the hashes of the pages before it.
    pub(super) fn before_planting(
        &self,
        context: &Context,
        launch: u64,
    ) -> Result<Option<Vec<(u64, u64)>>> {
        self.is_planting(context, launch).then(|| page_hashes(context)).transpose()
    }

    pub(super) fn plant(&mut self, context: &mut Context, before: &[(u64, u64)]) -> Result<()> {
        let after = page_hashes(context)?;
        // The copies of variables are shared, and so belong to no replica.
        let has_variables = |page: u64| {
            self.all_variables()
                .map(|found| found.copies())
                .any(|(start, len)| page.wrapping_sub(start) < len)
        };
        let changed = before
            .iter()
            .zip(after)
            .find(|(before, after)| *before != after && !has_variables(after.0));
        let Some((&(page, _), _)) = changed else { return Ok(()) };
        let replica = next(context).map_or(0, |plant| plant.replica).min(self.epoch.copies - 1);
        // So far only the first run of a repeated launch exists, in the program's own memory.
        let address = page + if self.epoch.is_repeated() { 0 } else { mirror(replica) };
        let [word] = context.read_words(address)?;
        context.write(address, &(word ^ 1).to_le_bytes())?;
        context.report.summary.planted += 1;
        // The cause of this mismatch is known, so it can't be a write from outside.
        let expected = std::mem::take(&mut context.host.expects_outside_writes);
        let outcome = self.vote(context);
        context.host.expects_outside_writes = expected;
        outcome
    }
}

//! Finds a black box that writes host memory through a pointer that can't be recognised.
//!
//! Such a pointer isn't shifted, so each replica writes the host's own buffer, and no vote sees that.
//! The buffer has no snapshot, and the program's other threads may write it at any time. So a page
//! counts only if it changes in each of many runs, and in none of the pauses between them.

use super::BlackBoxes;
use super::launch::BoxLaunch;
use crate::context::Context;
use crate::{Error, Result};
use std::ops::Range;
use std::time::Instant;
use warpguard_device::native::Place;

const RUNS: usize = 12;

/// The hash of each page of the host's own buffers, and not of a replica's copy.
fn host_pages(context: &Context) -> Result<Vec<u64>> {
    let Range { start, end } = context.program.memory.host_span();
    if start == end {
        return Ok(Vec::new());
    }
    Ok(context.device.native().hash_pages(start, end - start)?)
}

impl BlackBoxes {
    /// Runs a launch unshifted for the second time, and returns what it has printed. Fails if that
    /// changes the host's memory again.
    pub(super) fn run_watching_host(
        &mut self,
        context: &mut Context,
        launch: &BoxLaunch,
        place: Place,
    ) -> Result<Vec<u8>> {
        let mut before = host_pages(context)?;
        let mut suspects: Vec<usize> = (0..before.len()).collect();
        for _ in 0..RUNS {
            let started = Instant::now();
            let text = self.run_alone(context, launch, 0, place)?;
            let after = host_pages(context)?;
            suspects.retain(|&page| before[page] != after[page]);
            if !suspects.is_empty() {
                std::thread::sleep(started.elapsed());
                before = host_pages(context)?;
                suspects.retain(|&page| before[page] == after[page]);
            }
            if suspects.is_empty() {
                return Ok(text);
            }
            self.undo(context)?;
        }
        Err(Error::Refused(format!(
            "`{}` can't be protected: it changes host memory through a pointer that can't be \
             recognised. Give it a plain pointer, or leave it out with --kernel or a plan",
            self.facts(launch.key).names.0
        )))
    }
}

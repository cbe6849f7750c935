//! `warpguard profile`: measures each kernel's time, resources and energy.

use crate::output::{make_folder, write_json};
use crate::target::LoadedTarget;
use crate::{Session, Target, devices};
use std::path::Path;
use warpguard_campaign::Campaign;
use warpguard_error::Result;
use warpguard_profile::{Bench, Profile};
use warpguard_protect::Policy;
use warpguard_replay::Script;
use warpguard_results::Settings;

/// Profiles the target, and writes `profile.json` in `out`. Of `settings`, only the chosen kernels
/// and launches and the limit on steps are used.
pub fn profile(
    session: &Session,
    target: &Target,
    settings: &Settings,
    out: Option<&Path>,
) -> Result<Profile> {
    // No trial runs, so settings that need the real program are no obstacle.
    settings.validate(true)?;
    out.map_or(Ok(()), make_folder)?;
    let LoadedTarget { recording, .. } = session.load(target)?;
    let (profile, _) = session.profile(&Script::new(&recording)?, settings)?;
    out.map_or(Ok(()), |folder| write_json(&folder.join("profile.json"), &profile))
        .map(|()| profile)
}

impl Session<'_> {
    /// Returns the profile, and for each launch whether `settings` chooses it.
    pub(crate) fn profile<'s>(
        &self,
        script: &'s Script<'s>,
        settings: &Settings,
    ) -> Result<(Profile, Vec<bool>)> {
        script.require_covered_launch()?;
        self.require_coverage(&script.uncovered())?;
        let chosen = warpguard_campaign::targets(script, settings)?;
        self.observer.stage("running under the guard");
        Campaign::check_in_sandbox(
            script,
            devices::open(self.device.kind, self.threads, None)?,
            settings.max_steps,
        )?;
        self.observer.stage("profiling");
        Ok((warpguard_profile::profile(&mut self.bench(script, None)?, &chosen)?, chosen))
    }

    /// Opens a device for timing the script, which must have run in the sandbox before. On a GPU,
    /// no other device may be open.
    pub(crate) fn bench<'s>(
        &self,
        script: &'s Script<'s>,
        policy: Option<&Policy>,
    ) -> Result<Bench<'s>> {
        let mut bench = Bench::new(devices::open(self.device.kind, self.threads, policy)?, script)?;
        policy
            .map_or(Ok(()), |policy| bench.add_protection(policy, devices::open_helper))
            .map(|()| bench)
    }
}

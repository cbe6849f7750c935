//! `warpguard profile`: measures each kernel's time, resources and energy.

use crate::output::{make_folder, write_json};
use crate::target::LoadedTarget;
use crate::{Session, Target, devices};
use std::path::Path;
use warpguard_campaign::Campaign;
use warpguard_error::{Error, Result};
use warpguard_profile::{Bench, Profile};
use warpguard_protect::Policy;
use warpguard_replay::{Script, ScriptLaunch, Work};
use warpguard_results::{Settings, kernel_filter};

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
    let script = Script::new(&recording)?;
    let profile = match session.can_replay_black_boxes(&script)? {
        true => session.profile_launches(&script, settings, &chosen_by_name(&script, settings)?)?,
        false => session.profile(&script, settings)?.0,
    };
    out.map_or(Ok(()), |folder| write_json(&folder.join("profile.json"), &profile))
        .map(|()| profile)
}

/// For each launch, whether it can be run again and `settings` chooses it.
fn chosen_by_name(script: &Script, settings: &Settings) -> Result<Vec<bool>> {
    let matches = kernel_filter(settings.kernel.as_deref())?;
    let is_chosen = |(number, launch): (u64, &ScriptLaunch)| {
        let is_named = match &launch.work {
            Work::Kernel(call) => matches(&script.kernels[call.kernel as usize].name),
            Work::Opaque(opaque) => launch.native.is_some() && matches(&opaque.name),
        };
        is_named && settings.launches.as_ref().is_none_or(|range| range.contains(&number))
    };
    let chosen: Vec<bool> = (0..).zip(&script.launches).map(is_chosen).collect();
    let none = "--kernel and --launch select no launch; a profile without them names the kernels";
    chosen.contains(&true).then_some(chosen).ok_or(Error::Input(none.into()))
}

impl Session<'_> {
    /// Returns the profile, and for each launch whether `settings` chooses it.
    pub(crate) fn profile<'s>(
        &self,
        script: &'s Script<'s>,
        settings: &Settings,
    ) -> Result<(Profile, Vec<bool>)> {
        script.require_covered_launch()?;
        let chosen = warpguard_campaign::targets(script, settings)?;
        Ok((self.profile_launches(script, settings, &chosen)?, chosen))
    }

    /// Whether the script has black boxes that the session's device can run again.
    pub(crate) fn can_replay_black_boxes(&self, script: &Script) -> Result<bool> {
        let open = || devices::open(self.device.kind, self.threads, None);
        Ok(!script.native_modules.is_empty() && script.has_black_boxes_for(open()?.info()))
    }

    fn profile_launches<'s>(
        &self,
        script: &'s Script<'s>,
        settings: &Settings,
        chosen: &[bool],
    ) -> Result<Profile> {
        self.require_coverage(&script.uncovered())?;
        self.observer.stage("running under the guard");
        Campaign::check_in_sandbox(
            script,
            devices::open(self.device.kind, self.threads, None)?,
            settings.max_steps,
        )?;
        self.observer.stage("profiling");
        warpguard_profile::profile(&mut self.bench(script, None)?, chosen)
    }

    /// Opens a device for timing the script, which must have run in the sandbox before. On a GPU,
    /// no other device may be open.
    pub(crate) fn bench<'s>(
        &self,
        script: &'s Script<'s>,
        policy: Option<&Policy>,
    ) -> Result<Bench<'s>> {
        // On the CPU device, the variables of black boxes lie among the mirrors' addresses.
        let needs_mirrors = policy.is_some() || !script.native_modules.is_empty();
        let mut bench =
            Bench::new(devices::open_with(self.device.kind, self.threads, needs_mirrors)?, script)?;
        policy
            .map_or(Ok(()), |policy| bench.add_protection(policy, devices::open_helper))
            .map(|()| bench)
    }
}

//! `warpguard inject`, and the steps of a campaign that `harden` and `run` share with it.

use crate::out_folder::{OutFolder, Owner};
use crate::target::LoadedTarget;
use crate::validity::{Requirements, validate_max_sdc};
use crate::{Session, Target, devices, protection};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use warpguard_campaign::process::Program;
use warpguard_campaign::{Campaign, RunRequest};
use warpguard_error::{Error, Result};
use warpguard_fault::Outcome;
use warpguard_recording::Recording;
use warpguard_replay::{Script, Uncovered};
use warpguard_results::{Goal, Identity, Provenance, Settings, Setup, Shard, Summary};

pub struct InjectOptions {
    pub settings: Settings,
    pub goal: Goal,
    pub shard: Option<Shard>,
    /// A regular expression for the kernels that are allowed to take no faults. It overrides that
    /// of a plan.
    pub allow_uncovered: Option<String>,
}

pub struct CampaignResult {
    pub summary: Summary,
    pub folder: PathBuf,
    /// The ID of a fault that corrupted data silently.
    pub example: Option<String>,
    /// The error to exit with if the results are not valid for a gate or for `--strict`. They are
    /// written all the same.
    pub refusal: Option<Error>,
}

/// Runs a campaign or one shard of it. If `out` holds part of the campaign, it runs the rest.
pub fn inject(
    session: &Session,
    target: &Target,
    options: InjectOptions,
    out: Option<&Path>,
) -> Result<CampaignResult> {
    let gate = options.goal.limit.map(|_| "--max-sdc");
    let campaign = Prepared::new(session, target, options, gate)?;
    campaign.run(session, (target, &session.load(target)?), out)
}

/// A campaign whose options have been checked.
#[derive(Clone)]
pub(crate) struct Prepared {
    pub settings: Settings,
    pub goal: Goal,
    pub shard: Option<Shard>,
    pub allow_uncovered: Option<String>,
    /// The flag that needs a valid experiment, if any does.
    pub gate: Option<&'static str>,
}

impl Prepared {
    pub fn new(
        session: &Session,
        target: &Target,
        InjectOptions { settings, goal, shard, allow_uncovered }: InjectOptions,
        gate: Option<&'static str>,
    ) -> Result<Prepared> {
        settings.validate(matches!(target, Target::Program { .. }))?;
        validate_max_sdc(goal.limit)?;
        protection::require_no_plant(&settings)?;
        if goal.limit.is_some() && settings.bit_error_rates.len() > 1 {
            return Err(Error::Input(
                "--max-sdc would judge a mixture of bit error rates; give one".into(),
            ));
        }
        let mut settings = protection::for_faults(session, &settings);
        // `allow_uncovered` changes no trial. It is taken out of the settings, so that a campaign can
        // be resumed with a different one.
        let of_plan = settings.protection.as_mut().and_then(|policy| policy.allow_uncovered.take());
        let prepared =
            Prepared { settings, goal, shard, allow_uncovered: allow_uncovered.or(of_plan), gate };
        let _ = prepared.requirements().allowed()?;
        Ok(prepared)
    }

    pub fn requirements(&self) -> Requirements<'_> {
        Requirements { gate: self.gate, allow_uncovered: self.allow_uncovered.as_deref() }
    }

    pub fn run(
        &self,
        session: &Session,
        (target, LoadedTarget { recording, program }): (&Target, &LoadedTarget),
        out: Option<&Path>,
    ) -> Result<CampaignResult> {
        let (&Prepared { ref settings, goal, shard, .. }, requirements) =
            (self, self.requirements());
        let script = session.script_for_faults(recording, settings)?;
        session.check_script(&script, settings, requirements)?;
        let campaign_target = CampaignTarget { script: &script, program: program.as_ref() };
        let identity = Identity { shard, ..session.identity(campaign_target, settings)? };
        let shard_folder = |shard: Shard| {
            OutFolder::for_shards(&target.short_name(), &identity)
                .join(format!("shard-{}", shard.index))
        };
        let out = out.map(Path::to_owned).or(shard.map(shard_folder));
        let mut folder =
            OutFolder::find(out.as_deref(), &target.short_name(), Owner::Inject, &identity)?;
        let (summary, example) =
            session.run_campaign(campaign_target, &identity, goal, requirements, &mut folder)?;
        session.observer.stage("writing the report");
        crate::report::report_new_results(&folder.root)?;
        let refusal = requirements.require(&summary.invalid, session.strict).err();
        Ok(CampaignResult { summary, folder: folder.root, example, refusal })
    }
}

/// What a campaign injects faults into: a script, and the program that it was just recorded from,
/// if there is one.
#[derive(Clone, Copy)]
pub(crate) struct CampaignTarget<'s> {
    pub script: &'s Script<'s>,
    pub program: Option<&'s Program>,
}

fn hash_of(program: &Program) -> Result<u64> {
    let path = warpguard_launcher::resolve(&program.name)?;
    Ok(twox_hash::XxHash3_64::oneshot(&std::fs::read(&path).map_err(Error::input(&path))?))
}

impl Session<'_> {
    pub(crate) fn script_for_faults<'r>(
        &self,
        recording: &'r Recording,
        settings: &Settings,
    ) -> Result<Script<'r>> {
        let describe = || Ok(devices::open(self.device.kind, 1, None)?.info().clone());
        warpguard_campaign::script_for_faults(recording, settings, describe)
    }

    /// What a stored campaign must have in common with this one to be resumed by it.
    pub(crate) fn identity(
        &self,
        CampaignTarget { script, program }: CampaignTarget,
        settings: &Settings,
    ) -> Result<Identity> {
        Ok(Identity {
            settings: settings.clone(),
            device: self.device.kind,
            tensor_cores: warpguard_device::TensorCores::chosen(),
            command: script.recording.header().command.clone(),
            program_hash: program.map(hash_of).transpose()?,
            inputs: program
                .map(|program| program.inputs(&settings.judge, self.scratch()))
                .transpose()?,
            code_hash: warpguard_campaign::sites_hash(script, settings),
            data_hash: script.data_hash,
            shard: None,
        })
    }

    /// Runs the trials that the folder still lacks for the goal. Returns the summary, and the ID of
    /// one fault that corrupted data silently.
    pub(crate) fn run_campaign(
        &self,
        CampaignTarget { script, program }: CampaignTarget,
        identity: &Identity,
        mut goal: Goal,
        requirements: Requirements,
        folder: &mut OutFolder,
    ) -> Result<(Summary, Option<String>)> {
        let mut invalid = self.check_script(script, &identity.settings, requirements)?;
        let mut campaign = self.campaign_with(script, &identity.settings, program, requirements)?;
        invalid.extend(campaign.invalid(&requirements.allowed()?));
        requirements.require(&invalid, self.strict)?;
        if identity.shard.is_some() {
            let fixed = goal.for_shards(campaign.strata());
            if let Some(trials) = goal.margin.and(fixed.trials) {
                let cut = if goal.trials == fixed.trials { "is cut to the" } else { "needs" };
                self.observer.note(&format!(
                    "shards don't see each other's results, so --margin {cut} {trials} trials in all"
                ));
            }
            goal = fixed;
        }
        goal.require_enough_trials(campaign.strata())?;
        let store = folder.begin(identity, script.recording.path())?;
        self.observer.resumable();
        let date = warpguard_store::utc(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let date = date.replace(' ', "T") + "Z";
        let setup = Setup::new(identity, date, requirements.allow_uncovered.map(str::to_owned));
        let provenance = Provenance {
            version: env!("CARGO_PKG_VERSION").into(),
            driver: self.device.driver.clone(),
            command: self.command.clone(),
            ..Provenance::default()
        };
        let request = RunRequest { goal, invalid, setup, provenance };
        let summary =
            campaign.run(store, request, &mut |progress| self.observer.progress(progress))?;
        let example = store.examples(Outcome::Sdc, 1)?.pop();
        folder.write_summary(&summary).map(|()| (summary, example))
    }

    /// Prepares a campaign that has no gate. This runs the script once without faults.
    pub(crate) fn campaign<'s>(
        &self,
        script: &'s Script<'s>,
        settings: &Settings,
        program: Option<&'s Program>,
    ) -> Result<Campaign<'s>> {
        let allow_uncovered =
            settings.protection.as_ref().and_then(|policy| policy.allow_uncovered.as_deref());
        self.campaign_with(script, settings, program, Requirements { gate: None, allow_uncovered })
    }

    fn campaign_with<'s>(
        &self,
        script: &'s Script<'s>,
        settings: &Settings,
        program: Option<&'s Program>,
        requirements: Requirements,
    ) -> Result<Campaign<'s>> {
        self.observer.stage("running without faults");
        let (policy, scratch) = (settings.protection.as_ref(), self.new_folder()?);
        let devices =
            devices::open_for_campaign(self.device.kind, self.threads, script.memory(), policy)?;
        let campaign = Campaign::new(
            script,
            settings.clone(),
            program,
            (devices, self.threads),
            devices::open_helper,
            &scratch,
        )?;
        if let Some((policy, summary)) = policy.zip(campaign.protection()) {
            protection::require_any_protected(policy, summary, &script.uncovered())?;
            self.require_unchanged(summary)?;
            self.require_allowed(&Uncovered::by_protection(summary), requirements)?;
        }
        Ok(campaign)
    }
}

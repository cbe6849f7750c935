//! `warpguard inject`.

use crate::out_folder::{OutFolder, Owner};
use crate::target::Loaded;
use crate::validity::{Demands, require_limit};
use crate::{Session, Target, devices, protection};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use warpguard_campaign::process::Program;
use warpguard_campaign::{Asked, Campaign};
use warpguard_error::{Error, Result};
use warpguard_fault::Outcome;
use warpguard_replay::{Script, Uncovered};
use warpguard_results::{Goal, Identity, Provenance, Settings, Setup, Shard, Summary};

pub struct Injection {
    pub settings: Settings,
    pub goal: Goal,
    pub shard: Option<Shard>,
    /// A regular expression for the kernels that may take no faults. It wins over that of a plan.
    pub allow_uncovered: Option<String>,
}

pub struct Injected {
    pub summary: Summary,
    pub folder: PathBuf,
    /// The ID of a fault that corrupted data silently.
    pub example: Option<String>,
    /// Why the results, which are written, are no verdict for a gate or for `--strict`.
    pub refusal: Option<Error>,
}

/// Runs a campaign or one shard of it, or the rest of what `out` holds.
pub fn inject(
    session: &Session,
    target: &Target,
    Injection { settings, goal, shard, allow_uncovered }: Injection,
    out: Option<&Path>,
) -> Result<Injected> {
    settings.validate(matches!(target, Target::Program { .. }))?;
    require_limit(goal.limit)?;
    let settings = &mut protection::for_faults(session, &settings);
    // It changes no trial, so a campaign can be resumed with another.
    let of_plan = settings.protection.as_mut().and_then(|policy| policy.allow_uncovered.take());
    let allow_uncovered = allow_uncovered.or(of_plan);
    let demands = Demands {
        gate: goal.limit.map(|_| "--max-sdc"),
        allow_uncovered: allow_uncovered.as_deref(),
    };
    let _ = demands.allowed()?;
    let Loaded { recording, program } = session.load(target)?;
    let script = warpguard_campaign::script_for_faults(&recording, settings)?;
    session.admit(&script, settings, demands)?;
    let subject = Subject { script: &script, program: program.as_ref() };
    let identity = Identity { shard, ..session.identity(subject, settings)? };
    let among_shards = |own: Shard| {
        OutFolder::for_shards(&target.short_name(), &identity).join(format!("shard-{}", own.index))
    };
    let out = out.map(Path::to_owned).or(shard.map(among_shards));
    let mut folder =
        OutFolder::find(out.as_deref(), &target.short_name(), Owner::Inject, &identity)?;
    let (summary, example) = session.conduct(subject, &identity, goal, demands, &mut folder)?;
    session.observer.stage("writing the report");
    crate::report::report_new_results(&folder.root)?;
    let refusal = demands.require(&summary.invalid, session.strict).err();
    Ok(Injected { summary, folder: folder.root, example, refusal })
}

/// What takes faults: a script, and the program that was just recorded as it, if there is one.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'s> {
    pub script: &'s Script<'s>,
    pub program: Option<&'s Program>,
}

fn hash_of(program: &Program) -> Result<u64> {
    let path = warpguard_launcher::resolve(&program.name)?;
    Ok(twox_hash::XxHash3_64::oneshot(&std::fs::read(&path).map_err(Error::input(&path))?))
}

impl Session<'_> {
    pub(crate) fn identity(
        &self,
        Subject { script, program }: Subject,
        settings: &Settings,
    ) -> Result<Identity> {
        Ok(Identity {
            settings: settings.clone(),
            device: self.device.kind,
            tensor_cores: warpguard_device::TensorCores::chosen(),
            command: script.recording.header().command.clone(),
            program_hash: program.map(hash_of).transpose()?,
            inputs: program.map(|own| own.inputs(&settings.judge, self.scratch())).transpose()?,
            code_hash: warpguard_campaign::sites_hash(&script, settings),
            data_hash: script.data_hash,
            shard: None,
        })
    }

    /// Runs the trials that the folder lacks for the goal. It also gives the ID of a silent corruption.
    pub(crate) fn conduct(
        &self,
        Subject { script, program }: Subject,
        identity: &Identity,
        mut goal: Goal,
        demands: Demands,
        folder: &mut OutFolder,
    ) -> Result<(Summary, Option<String>)> {
        let mut invalid = self.admit(script, &identity.settings, demands)?;
        let mut campaign = self.campaign_with(script, &identity.settings, program, demands)?;
        invalid.extend(campaign.invalid());
        demands.require(&invalid, self.strict)?;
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
        let setup = Setup::new(identity, date, demands.allow_uncovered.map(str::to_owned));
        let provenance = Provenance {
            version: env!("CARGO_PKG_VERSION").into(),
            driver: self.device.driver.clone(),
            command: self.command.clone(),
            ..Provenance::default()
        };
        let asked = Asked { goal, invalid, setup, provenance };
        let summary =
            campaign.run(store, asked, &mut |progress| self.observer.progress(progress))?;
        let example = store.examples(Outcome::Sdc, 1)?.pop();
        folder.write_summary(&summary).map(|()| (summary, example))
    }

    pub(crate) fn campaign<'s>(
        &self,
        script: &'s Script<'s>,
        settings: &Settings,
        program: Option<&'s Program>,
    ) -> Result<Campaign<'s>> {
        let allow_uncovered =
            settings.protection.as_ref().and_then(|own| own.allow_uncovered.as_deref());
        self.campaign_with(script, settings, program, Demands { gate: None, allow_uncovered })
    }

    fn campaign_with<'s>(
        &self,
        script: &'s Script<'s>,
        settings: &Settings,
        program: Option<&'s Program>,
        demands: Demands,
    ) -> Result<Campaign<'s>> {
        self.observer.stage("running without faults");
        let (policy, scratch) = (settings.protection.as_ref(), self.folder()?);
        let devices =
            devices::open_for_campaign(self.device.kind, self.threads, script.memory(), policy)?;
        let campaign = Campaign::new(
            script,
            settings.clone(),
            program,
            devices,
            devices::open_helper,
            &scratch,
        )?;
        if let Some((policy, summary)) = policy.zip(campaign.protection()) {
            protection::require_some(policy, summary, &script.uncovered())?;
            self.require_unchanged(summary)?;
            self.require_allowed(&Uncovered::by_protection(summary), demands)?;
        }
        Ok(campaign)
    }
}

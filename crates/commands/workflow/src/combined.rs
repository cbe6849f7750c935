//! `warpguard inject` over several groups, durations and inputs: a campaign for each, in one folder.

use crate::inject::{InjectOptions, Prepared};
use crate::out_folder::{DEFAULT_PARENT, Owner, REPORT, lock, numbered_paths};
use crate::output::{replace, write_json};
use crate::{Session, Target};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use warpguard_campaign::process::Program;
use warpguard_error::{Error, Result};
use warpguard_fault::{Duration, Group};
use warpguard_results::{CampaignPart, Combined, Fmeda, Goal, RawRates, Settings, Store};

const MOST_INPUTS: usize = 1000;

pub struct CombinedOptions {
    /// The campaign of each group and duration. All have the same goal.
    pub campaigns: Vec<InjectOptions>,
    /// A file with a line of further arguments for each input.
    pub inputs: Option<PathBuf>,
    pub rates: Option<RawRates>,
}

impl CombinedOptions {
    /// Whether this is one plain campaign.
    pub fn is_single(&self) -> bool {
        self.campaigns.len() == 1 && self.inputs.is_none() && self.rates.is_none()
    }
}

pub struct CombinedResult {
    pub summary: Combined,
    pub folder: PathBuf,
    /// What the parts' summaries note, each once.
    pub notes: Vec<String>,
    /// The error to exit with if the results are not valid. They are written all the same.
    pub refusal: Option<Error>,
}

/// The target of each input, with its line.
fn targets(target: &Target, inputs: Option<&Path>) -> Result<Vec<(Option<String>, Target)>> {
    let Some(path) = inputs else { return Ok(vec![(None, target.clone())]) };
    let Target::Program { name, args } = target else {
        return Err(Error::Input(
            "--inputs gives arguments to a program; put that after `--`".into(),
        ));
    };
    let (text, mut all) =
        (warpguard_input::read_text(path).map_err(Error::input(path))?, Vec::new());
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..) {
        let wrong = |problem| Error::Input(format!("{}:{number}: {problem}", path.display()));
        let words = shlex::split(line).filter(|_| !line.contains('\0'));
        let words = words
            .ok_or_else(|| wrong("a shell could not split this line; close its quotes".into()))?;
        if words.is_empty() {
            continue;
        } else if all.len() == MOST_INPUTS {
            return Err(wrong(format!(
                "there can be at most {MOST_INPUTS} inputs; split the file"
            )));
        }
        let args = args.iter().cloned().chain(words.into_iter().map(Into::into)).collect();
        all.push((Some(line.to_owned()), Target::Program { name: name.clone(), args }));
    }
    match all.is_empty() {
        true => Err(Error::Input(format!(
            "{} has no input; write a line of arguments for each",
            path.display()
        ))),
        false => Ok(all),
    }
}

/// Fails if one of several inputs has read a pipe, which the next would find empty.
fn require_no_pipe(program: Option<&Program>) -> Result<()> {
    let Some(program) = program else { return Ok(()) };
    let stdin = program.has_read_standard_input().then_some(Path::new("/dev/stdin"));
    let mut paths = program.args.iter().map(Path::new).chain(stdin);
    paths.find(|path| path.metadata().is_ok_and(|data| data.file_type().is_fifo())).map_or(Ok(()), |pipe| {
        Err(Error::Input(format!(
            "the program reads the pipe {}, whose data only one of the --inputs would get; save that in a file, and give the file",
            pipe.display()
        )))
    })
}

/// Fails unless each raw rate has a campaign, and each campaign a raw rate.
fn require_matching(RawRates { rates, .. }: &RawRates, campaigns: &[InjectOptions]) -> Result<()> {
    let kinds =
        || campaigns.iter().map(|campaign| (campaign.settings.group, campaign.settings.duration));
    let describe = |group: Group, duration: Duration| {
        format!("{} faults of the group {group}", duration.name())
    };
    let problem = if let Some(rate) =
        rates.iter().find(|rate| !kinds().any(|(group, duration)| rate.is_of(group, duration)))
    {
        format!(
            "has a rate for {}, and no campaign has those; add them to --group and --duration",
            describe(rate.group, rate.duration)
        )
    } else if let Some((group, duration)) =
        kinds().find(|(group, duration)| !rates.iter().any(|rate| rate.is_of(*group, *duration)))
    {
        format!(
            "has no rate for {}; add one, or leave out --group and --duration",
            describe(group, duration)
        )
    } else if campaigns.iter().any(|campaign| campaign.settings.has_several_faults()) {
        "is for single faults; leave out --faults and --bit-error-rate".into()
    } else if campaigns.iter().any(|campaign| campaign.settings.bit.is_some()) {
        "is for faults in any bit; leave out --bit".into()
    } else {
        return Ok(());
    };
    Err(Error::Input(format!("--rates {problem}")))
}

/// Without `--out`: the first folder for this command whose campaigns haven't finished.
fn default_folder(session: &Session, target: &Target) -> PathBuf {
    let hash = twox_hash::XxHash3_64::oneshot(session.command.join("\0").as_bytes()) as u32;
    let stem = Path::new(DEFAULT_PARENT).join(format!("{}-{hash:08x}", target.short_name()));
    numbered_paths(&stem)
        .find(|folder| !folder.join(Combined::FILE).exists())
        .expect("some number is free")
}

/// Runs what `out` still lacks of each campaign, and writes the bound over them all.
pub fn inject_combined(
    session: &Session,
    target: &Target,
    CombinedOptions { campaigns, inputs, rates }: CombinedOptions,
    out: Option<&Path>,
) -> Result<CombinedResult> {
    rates.iter().try_for_each(|rates| require_matching(rates, &campaigns))?;
    let (targets, goal) = (targets(target, inputs.as_deref())?, campaigns[0].goal);
    let gate = goal.limit.map(|_| "--max-sdc").or(rates.as_ref().map(|_| "--rates"));
    // The diagnostic coverage compares each campaign with one that has no protection.
    let has_references = rates.is_some() && campaigns[0].settings.protection.is_some();
    let count = targets.len() * campaigns.len() * (1 + usize::from(has_references));
    let mut prepared = Vec::new();
    for options in campaigns {
        let goal = Goal { tail: goal.tail / count as f64, ..goal };
        let campaign = Prepared::new(session, target, InjectOptions { goal, ..options }, gate)?;
        let reference = has_references.then(|| Prepared {
            settings: Settings { protection: None, ..campaign.settings.clone() },
            goal: Goal { limit: None, ..goal },
            ..campaign.clone()
        });
        prepared.push((false, campaign));
        prepared.extend(reference.map(|reference| (true, reference)));
    }

    let folder = out.map_or_else(|| default_folder(session, target), Path::to_owned);
    Owner::Combined.require(&folder)?;
    let has_several_inputs = targets.len() > 1;
    let (mut claim, mut parts, mut notes) = (None, Vec::new(), Vec::new());
    for ((input, target), number) in targets.into_iter().zip(1..) {
        let of_input = |error: Error| {
            input.iter().fold(error, |error, line| error.within(&format!("the input `{line}`")))
        };
        let loaded = session.load(&target).map_err(of_input)?;
        require_no_pipe(loaded.program.as_ref().filter(|_| has_several_inputs))?;
        if claim.is_none() {
            claim = Some(lock(&folder)?);
        }
        for (is_reference, campaign) in &prepared {
            let Settings { group, duration, .. } = campaign.settings;
            let start = input.as_ref().map(|_| format!("input-{number}-")).unwrap_or_default();
            let name = format!(
                "{start}{duration}-{group}{}",
                if *is_reference { "-unprotected" } else { "" }
            );
            session.observer.stage(&format!("campaign {} of {count}: {name}", parts.len() + 1));
            let result = campaign.run(session, (&target, &loaded), Some(&folder.join(&name)));
            let summary =
                result.map_err(|error| error.within(&format!("the campaign {name}")))?.summary;
            // Every rate here is per run already.
            let exposure = summary.strata.exposure_note();
            for note in summary.notes.iter().filter(|note| Some(*note) != exposure.as_ref()) {
                notes.extend((!notes.contains(note)).then(|| note.clone()));
            }
            parts.push((CampaignPart::new(name, input.clone(), *is_reference, &summary), summary));
        }
    }

    let entries = std::fs::read_dir(&folder).map_err(Error::io(&folder))?.flatten();
    let mut others = entries.filter(|entry| entry.path().join(Store::FILE).exists());
    if others.any(|entry| parts.iter().all(|(part, _)| *part.folder != entry.file_name())) {
        notes.push(
            "the folder also holds campaigns of an earlier command, which this bound leaves out"
                .into(),
        );
    }
    [Fmeda::FILE, REPORT].iter().for_each(|name| _ = std::fs::remove_file(folder.join(name)));
    let summary = Combined::new(parts, goal.confidence, goal.limit, rates.as_ref());
    if let Some(fmeda) = summary.fmeda.as_ref().filter(|_| summary.invalid.is_empty()) {
        replace(&folder.join(Fmeda::FILE), |draft| {
            warpguard_report::fmeda_csv(fmeda, std::fs::File::create(draft)?)
        })?;
    }
    write_json(&folder.join(Combined::FILE), &summary)?;
    crate::report::report_new_results(&folder)?;
    let refusal = prepared[0].1.requirements().require(&summary.invalid, session.strict).err();
    Ok(CombinedResult { summary, folder, notes, refusal })
}

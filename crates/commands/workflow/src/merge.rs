//! `warpguard merge`: joins the results of a campaign's shards into one folder.

use crate::out_folder::{self, Owner, RECORDING, difference};
use crate::output::{replace, write_json};
use crate::validity::{Requirements, validate_max_sdc};
use crate::{CampaignResult, Observer};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_fault::Outcome;
use warpguard_results::{Identity, Shard, Store, Strata};

/// The results of one finished shard.
struct ShardResults {
    folder: PathBuf,
    identity: Identity,
    /// The campaign's `-n` up to which this shard has finished.
    end: u64,
    trials: u64,
    /// Empty in results of version 1.
    strata: Strata,
}

fn holds_results(path: &Path) -> bool {
    path.join(Store::FILE).is_file()
}

/// Lists the folders with results, except `out`. A folder whose direct subfolders hold results
/// stands for those subfolders.
fn find(folders: &[PathBuf], out: &Path) -> Result<Vec<PathBuf>> {
    let (mut found, real_out) = (Vec::new(), out.canonicalize().ok());
    for folder in folders {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let mut inner: Vec<PathBuf> =
            entries.map(|entry| entry.path()).filter(|path| holds_results(path)).collect();
        inner.retain(|path| path.canonicalize().ok() != real_out);
        inner.sort();
        if inner.is_empty() && !holds_results(folder) {
            return Err(Error::Input(format!(
                "{} is no folder with results; give those that `inject` wrote",
                folder.display()
            )));
        }
        found.extend(inner.is_empty().then(|| folder.clone()).into_iter().chain(inner));
    }
    Ok(found)
}

/// Says how the campaign `other` differs from `reference`, which is in `folder`. Which shard each
/// is doesn't count.
fn mismatch(other: &Identity, reference: &Identity, folder: &Path) -> Option<String> {
    difference(&Identity { shard: reference.shard, ..other.clone() }, reference, folder)
}

/// For each shard, chooses the finished results with the most trials. A shard's trials follow from
/// its number, so any other results of that shard only repeat them.
fn choose(folders: Vec<PathBuf>, observer: &dyn Observer) -> Result<Vec<ShardResults>> {
    let (mut chosen, mut first) =
        (BTreeMap::<u32, ShardResults>::new(), None::<(PathBuf, Identity)>);
    for folder in folders {
        let (shown, again) = (folder.display().to_string(), "run its command again");
        let store = Store::read(&folder.join(Store::FILE))?;
        let Some(identity) = store.identity()? else {
            observer.note(&format!("{shown} has no trials yet; {again}"));
            continue;
        };
        if store.is_merged()? {
            observer.note(&format!("{shown} is left out, since it is a merge; give its shards"));
            continue;
        }
        let (reference_folder, reference) =
            first.get_or_insert_with(|| (folder.clone(), identity.clone()));
        let [shard, reference_shard] =
            [&identity, reference].map(|identity| identity.shard.unwrap_or(Shard::WHOLE));
        let other_shard_count = (shard.count != reference_shard.count)
            .then(|| format!("{} shards, not {}", shard.count, reference_shard.count));
        if let Some(what) = mismatch(&identity, reference, reference_folder).or(other_shard_count) {
            // Other code or data suggests that the folders are those of different MPI ranks.
            let may_be_other_rank = (identity.code_hash, identity.data_hash)
                != (reference.code_hash, reference.data_hash);
            return Err(Error::Input(format!(
                "{} and {shown} are not shards of one campaign: the second has {what}{}",
                reference_folder.display(),
                if may_be_other_rank {
                    ". The ranks of an MPI program are campaigns of their own; `report` shows them side by side"
                } else {
                    ""
                }
            )));
        }
        let Some(summary) = store.summary()? else {
            observer.note(&format!("shard {shard} in {shown} is unfinished, and so no fair sample; {again} to finish it"));
            continue;
        };
        let mut part = ShardResults {
            end: store.end()?,
            trials: summary.trials,
            strata: summary.strata,
            folder,
            identity,
        };
        let Some(known) = chosen.get_mut(&shard.index) else {
            chosen.insert(shard.index, part);
            continue;
        };
        if part.end > known.end {
            std::mem::swap(known, &mut part);
        }
        if part.folder != known.folder {
            observer.note(&format!(
                "{} only repeats trials of {}",
                part.folder.display(),
                known.folder.display()
            ));
        }
    }
    Ok(chosen.into_values().collect())
}

/// Fails if `out` holds results that must not be replaced. The only results that a merge may
/// replace are an earlier merge of the same campaign, with no more trials than the new one.
fn require_free(out: &Path, parts: &[ShardResults]) -> Result<()> {
    let refuse = |what: String| {
        Err(Error::Input(format!("{} holds {what}; choose another --out", out.display())))
    };
    let earlier = holds_results(out).then(|| Store::open(&out.join(Store::FILE))).transpose()?;
    if out.join(warpguard_harden::Summary::FILE).exists()
        || earlier.as_ref().is_some_and(|store| store.is_merged() != Ok(true))
    {
        return refuse("results of its own".into());
    }
    let Some(earlier) = earlier else { return Ok(()) };
    if let Some(what) =
        earlier.identity()?.and_then(|identity| mismatch(&identity, &parts[0].identity, out))
    {
        return refuse(format!("the merge of a campaign with {what}"));
    }
    let (earlier_trials, new_trials) =
        (earlier.len()?, parts.iter().map(|part| part.trials).sum::<u64>());
    if earlier_trials > new_trials {
        refuse(format!("a merge of {earlier_trials} trials, and these shards have {new_trials}"))
    } else {
        Ok(())
    }
}

/// Fails unless all shards have the same strata, which weighted rates and a gate need. Results in
/// version 1 of the format have none, and can be merged only with each other and without a gate.
fn require_strata(parts: &[ShardResults], limit: Option<f64>) -> Result<()> {
    let are_needed = limit.is_some() || parts.iter().any(|part| !part.strata.0.is_empty());
    if let Some(old) = parts.iter().find(|part| are_needed && part.strata.0.is_empty()) {
        return Err(Error::Input(format!(
            "{} was written by an older warpguard; run its command again, which keeps its trials",
            old.folder.display()
        )));
    }
    match parts.iter().find(|part| !part.strata.matches(&parts[0].strata)) {
        Some(other) => Err(Error::Target(format!(
            "{} and {} differ in which launches have sites or are read, so the program doesn't repeat itself; run the campaign without shards",
            parts[0].folder.display(),
            other.folder.display()
        ))),
        None => Ok(()),
    }
}

/// Merges the shards in `folders` into `out`. `limit` is `--max-sdc`.
///
/// With `strict`, the result has a `refusal` if a shard is missing or has run with a smaller `-n`,
/// a kernel is not covered, or the experiment is invalid. The merge is written all the same.
pub fn merge(
    folders: &[PathBuf],
    out: &Path,
    limit: Option<f64>,
    strict: bool,
    observer: &dyn Observer,
) -> Result<CampaignResult> {
    validate_max_sdc(limit)?;
    let parts = choose(find(folders, out)?, observer)?;
    let Some(longest) = parts.iter().map(|part| part.end).max() else {
        return Err(Error::Input("there is no finished shard to merge".into()));
    };
    require_strata(&parts, limit)?;
    require_free(out, &parts)?;
    let short_shard_note = parts.iter().find(|part| part.end < longest).map(|part| {
        format!(
            "{} has run with -n {}, and another shard with {longest}; run it again with that",
            part.folder.display(),
            part.end
        )
    });
    let (_lock, file) = (out_folder::lock(out)?, out.join(Store::FILE));
    Owner::Inject.require(out)?;
    let recording = parts.iter().map(|part| part.folder.join(RECORDING)).find(|path| path.exists());
    if let Some(recording) = recording.as_ref().filter(|_| !file.exists()) {
        out_folder::require_no_other_recording(out, recording)?;
    }
    // The merge is built under another name, so that a failure leaves an earlier one whole.
    let draft = file.with_added_extension("draft");
    _ = std::fs::remove_file(&draft);
    let store = Store::open(&draft)?;
    let shards = parts.iter().map(|part| Store::read(&part.folder.join(Store::FILE)));
    let mut summary = store.merge(shards, short_shard_note.clone())?;
    summary.conclude(limit);
    store.set_summary(&summary)?;
    store.take_population(&Store::read(&parts[0].folder.join(Store::FILE))?, &summary.strata)?;
    let example = store.examples(Outcome::Sdc, 1)?.pop();
    drop(store);
    std::fs::rename(&draft, &file).map_err(Error::input(&file))?;
    if let Some(recording) = recording {
        replace(&out.join(RECORDING), |draft| std::fs::copy(recording, draft).map(drop))?;
    }
    write_json(&out.join(out_folder::SUMMARY), &summary)?;
    crate::report(&[out.to_owned()], None, None)?;
    let missing = summary.missing();
    missing.as_ref().inspect(|note| observer.note(note));
    let allow_uncovered = summary.setup.as_ref().and_then(|setup| setup.allow_uncovered.as_deref());
    let requirements = Requirements { gate: limit.map(|_| "--max-sdc"), allow_uncovered };
    let allowed = requirements.allowed()?;
    let uncovered = summary.uncovered.iter().find(|kernel| !allowed(&kernel.name));
    let uncovered = uncovered.map(|kernel| format!("`{}` is not covered", kernel.name));
    let refusal = missing.or(short_shard_note).or(uncovered).filter(|_| strict);
    let refusal = refusal.map(|reason| Error::Target(format!("--strict: {reason}")));
    let refusal = refusal.or(requirements.require(&summary.invalid, strict).err());
    Ok(CampaignResult { summary, folder: out.to_owned(), example, refusal })
}

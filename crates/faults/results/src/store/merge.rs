//! Joins the results of shards.

use super::Store;
use super::write::NewRows;
use crate::{Identity, Provenance, Summary};
use std::collections::BTreeSet;
use warpguard_error::{Error, Result};

impl Store {
    /// Whether the store holds nothing but what a merge has put there, and so can be made again.
    pub fn is_merged(&self) -> Result<bool> {
        Ok(self.get("merged")?.unwrap_or(false))
    }

    /// Fills an empty store from finished shards of one campaign, no two of which are the same.
    /// Returns their joint summary, with `note` added to its notes.
    pub fn merge(
        &self,
        shards: impl Iterator<Item = Result<Store>>,
        note: Option<String>,
    ) -> Result<Summary> {
        let (mut merged, mut provenance) = (None::<Summary>, Provenance::default());
        // Shards may run at the same time, so the merge's duration spans these two times.
        let (mut earliest_start, mut latest_finish) = (f64::MAX, 0f64);
        // Every merged trial has a number below this.
        let mut trial_limit = 0;
        let mut merged_shards = BTreeSet::new();
        for shard in shards {
            let shard = shard?;
            let unfinished = || {
                Error::Input(format!(
                    "{} is unfinished; run its command again",
                    shard.path.display()
                ))
            };
            let (summary, identity) =
                shard.summary()?.zip(shard.identity()?).ok_or_else(unfinished)?;
            if merged.is_none() {
                self.begin(&Identity { shard: None, ..identity.clone() })?;
                self.set("sites", &shard.get::<Vec<u64>>("sites")?)?;
            }
            shard.verify()?;
            self.in_transaction(|| {
                let mut rows = NewRows::default();
                shard.rows(|row| {
                    rows.push(&row);
                    if rows.is_full() {
                        self.insert_rows(&std::mem::take(&mut rows))
                    } else {
                        Ok(())
                    }
                })?;
                self.insert_rows(&rows)
            })?;
            if let Some((ended, seconds)) =
                shard.get::<f64>("ended")?.zip(shard.get::<f64>("seconds")?)
            {
                (earliest_start, latest_finish) =
                    (earliest_start.min(ended - seconds), latest_finish.max(ended));
            }
            trial_limit = trial_limit.max(shard.end()?);
            merged_shards.insert(identity.shard.map_or(0, |shard| shard.index));
            provenance.add(shard.provenance()?.unwrap_or_default());
            let count = identity.shard.map_or(1, |shard| shard.count);
            match &mut merged {
                Some(all) => all.add(summary),
                none => {
                    *none = Some(Summary {
                        missing_shards: (0..count).collect(),
                        shard: None,
                        ..summary
                    })
                }
            }
        }
        let mut summary =
            merged.ok_or(Error::Input("there is no finished shard to merge".into()))?;
        summary.missing_shards.retain(|index| !merged_shards.contains(index));
        summary.notes.extend(note);
        summary.resumed_trials = 0;
        let seconds = (latest_finish - earliest_start).max(0.0);
        summary.trials_per_second =
            if seconds > 0.0 { summary.trials as f64 / seconds } else { 0.0 };
        self.set_provenance(&provenance)?;
        self.set("seconds", &seconds)?;
        self.set("end", &trial_limit)?;
        self.set("merged", &true)?;
        self.set("summary", &summary).map(|()| summary)
    }
}

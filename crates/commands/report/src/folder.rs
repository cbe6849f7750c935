//! Opens what `inject` or `harden` has written.

use crate::breakdown::Breakdown;
use crate::campaign::Campaign;
use serde::Deserialize;
use std::path::Path;
use warpguard_error::{Error, Result};
use warpguard_harden::Summary as HardenSummary;
use warpguard_results::Summary;

const MAX_SUMMARY_BYTES: u64 = 256 << 20;

/// The results in one output folder of `inject` or `harden`.
pub struct Folder {
    pub(crate) name: String,
    /// The campaign of `inject`, or the unprotected campaign of `harden`.
    pub(crate) campaign: Campaign,
    pub(crate) breakdown: Breakdown,
    pub(crate) hardened: Option<Hardened>,
    /// Whether the plan in the folder is no longer the one that was verified.
    pub plan_is_edited: bool,
}

/// What `harden` adds to a folder.
pub(crate) struct Hardened {
    pub summary: HardenSummary,
    /// The campaign that verified the plan; `None` if the plan protects nothing.
    pub after: Option<Campaign>,
    pub starts: Vec<BlockStart>,
}

/// A line of the audit's log.
#[derive(Debug, Clone, Copy, Deserialize)]
pub(crate) struct BlockStart {
    pub launch: u64,
    pub replica: usize,
    pub block: u64,
    pub sm: u32,
    pub start_ns: u64,
}

fn damaged<E: std::fmt::Display>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| Error::Input(format!("{}: {cause}; run `harden` again", path.display()))
}

impl Hardened {
    fn open(folder: &Path) -> Result<Hardened> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let (file, log) = (folder.join(HardenSummary::FILE), folder.join(HardenSummary::AUDIT));
        let text = warpguard_input::read(&file, MAX_SUMMARY_BYTES).map_err(Error::input(&file))?;
        let Versioned { version } = serde_json::from_slice(&text).map_err(damaged(&file))?;
        if version > HardenSummary::VERSION {
            return Err(Error::Input(format!(
                "{} has format version {version}, and this warpguard reads up to {}; upgrade warpguard",
                file.display(),
                HardenSummary::VERSION
            )));
        }
        let summary: HardenSummary = serde_json::from_slice(&text).map_err(damaged(&file))?;
        let after =
            summary.after.as_ref().map(|name| Campaign::open(&folder.join(name))).transpose()?;
        let read = || ::csv::Reader::from_path(&log)?.deserialize().collect::<::csv::Result<_>>();
        let starts = if log.exists() { read().map_err(damaged(&log))? } else { Vec::new() };
        Ok(Hardened { summary, after, starts })
    }
}

impl Folder {
    pub fn open(path: &Path) -> Result<Folder> {
        let hardened =
            path.join(HardenSummary::FILE).exists().then(|| Hardened::open(path)).transpose()?;
        let campaign = Campaign::open(
            &hardened
                .as_ref()
                .map_or(path.to_owned(), |hardened| path.join(&hardened.summary.before)),
        )?;
        if hardened.as_ref().is_some_and(|hardened| {
            let Summary { sdc_rate, sdc_rate_read, .. } = campaign.summary;
            let rate =
                sdc_rate_read.filter(|_| !hardened.summary.unread_counted).unwrap_or(sdc_rate);
            (hardened.summary.sdc_before.estimate - rate.estimate).abs() > 1e-12
        }) {
            return Err(damaged(path)("its first campaign has changed since the plan was made"));
        }
        let breakdown = Breakdown::of(&campaign)?;
        Ok(Folder {
            name: path.display().to_string(),
            campaign,
            breakdown,
            hardened,
            plan_is_edited: false,
        })
    }

    /// Fails if any of its results are damaged.
    pub fn verify(&self) -> Result<()> {
        self.campaigns().try_for_each(|campaign| campaign.store.verify())
    }

    /// The plan that `harden` verified.
    pub fn plan(&self) -> Option<&[warpguard_protect::PlanEntry]> {
        self.hardened.as_ref().map(|hardened| &hardened.summary.plan[..])
    }

    pub(crate) fn campaigns(&self) -> impl Iterator<Item = &Campaign> {
        std::iter::once(&self.campaign)
            .chain(self.hardened.iter().flat_map(|hardened| &hardened.after))
    }
}

//! Opens what `inject` or `harden` has written.

use crate::breakdown::Breakdown;
use serde::Deserialize;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_harden::Summary as Hardening;
use warpguard_results::{Identity, Provenance, Store, Summary};

const MAX_SUMMARY: u64 = 256 << 20;

pub struct Folder {
    pub(crate) name: String,
    /// That of `inject`, or the one that `harden` began with.
    pub(crate) campaign: Campaign,
    pub(crate) breakdown: Breakdown,
    pub(crate) hardened: Option<Hardened>,
    /// The plan in the folder is no longer the one that was verified.
    pub plan_is_edited: bool,
}

pub(crate) struct Campaign {
    pub path: PathBuf,
    pub store: Store,
    pub summary: Summary,
    pub identity: Identity,
    pub provenance: Provenance,
}

pub(crate) struct Hardened {
    pub summary: Hardening,
    pub after: Option<Campaign>,
    pub starts: Vec<Start>,
}

/// A line of the audit's log.
#[derive(Debug, Clone, Copy, Deserialize)]
pub(crate) struct Start {
    pub launch: u64,
    pub replica: usize,
    pub block: u64,
    pub sm: u32,
    pub start_ns: u64,
}

fn damaged<E: std::fmt::Display>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| Error::Input(format!("{}: {cause}; run `harden` again", path.display()))
}

impl Campaign {
    fn open(path: &Path) -> Result<Campaign> {
        let shown = path.display();
        if !path.join(Store::FILE).is_file() {
            return Err(Error::Input(format!(
                "{shown} holds no finished results; give a folder that `inject` or `harden` wrote, and `merge` shards first"
            )));
        }
        let store = Store::read(&path.join(Store::FILE))?;
        let Some((summary, identity)) = store.summary()?.zip(store.identity()?) else {
            return Err(Error::Input(format!(
                "the campaign in {shown} is unfinished, so its trials are no fair sample; run its command again to finish it"
            )));
        };
        let provenance = store.provenance()?.unwrap_or_default();
        Ok(Campaign { path: path.to_owned(), store, summary, identity, provenance })
    }
}

impl Hardened {
    fn open(folder: &Path) -> Result<Hardened> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let (file, log) = (folder.join(Hardening::FILE), folder.join(Hardening::AUDIT));
        let text = warpguard_input::read(&file, MAX_SUMMARY).map_err(Error::input(&file))?;
        let Versioned { version } = serde_json::from_slice(&text).map_err(damaged(&file))?;
        if version > Hardening::VERSION {
            return Err(Error::Input(format!(
                "{} has format version {version}, and this warpguard reads up to {}; upgrade warpguard",
                file.display(),
                Hardening::VERSION
            )));
        }
        let summary: Hardening = serde_json::from_slice(&text).map_err(damaged(&file))?;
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
            path.join(Hardening::FILE).exists().then(|| Hardened::open(path)).transpose()?;
        let campaign = Campaign::open(
            &hardened.as_ref().map_or(path.to_owned(), |own| path.join(&own.summary.before)),
        )?;
        if hardened.as_ref().is_some_and(|own| {
            let Summary { sdc_rate, sdc_rate_read, .. } = campaign.summary;
            let rate = sdc_rate_read.filter(|_| !own.summary.unread_counted).unwrap_or(sdc_rate);
            (own.summary.sdc_before.estimate - rate.estimate).abs() > 1e-12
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
        self.hardened.as_ref().map(|own| &own.summary.plan[..])
    }

    pub(crate) fn campaigns(&self) -> impl Iterator<Item = &Campaign> {
        std::iter::once(&self.campaign).chain(self.hardened.iter().flat_map(|own| &own.after))
    }
}

//! Opens the stored results of one finished campaign.

use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_results::{Identity, Provenance, Store, Summary};

pub struct Campaign {
    pub path: PathBuf,
    pub store: Store,
    pub summary: Summary,
    pub identity: Identity,
    pub provenance: Provenance,
}

impl Campaign {
    pub fn open(path: &Path) -> Result<Campaign> {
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

//! What a program has protected.

use crate::memory::Region;
use std::collections::BTreeMap;
use warpguard_checkpoint::{Draft, Error, Image, Result};

#[derive(Default)]
pub struct Variables {
    regions: BTreeMap<i32, Region>,
    names: BTreeMap<i32, String>,
    /// The program has asked for the ID of a name that has none.
    pub has_missed: bool,
}

impl Variables {
    pub fn protect(&mut self, id: i32, region: Region) {
        self.regions.insert(id, region);
    }

    pub fn get(&self, id: i32) -> Result<Region> {
        self.regions
            .get(&id)
            .copied()
            .ok_or_else(|| Error(format!("variable {id} is not protected; call FTI_Protect first")))
    }

    pub fn ids(&self) -> impl Iterator<Item = i32> {
        self.regions.keys().copied()
    }

    pub fn bytes(&self) -> u64 {
        self.regions.values().map(|own| own.len).sum()
    }

    /// Names keep their IDs over a restart, in whatever order they are asked for.
    pub fn learn_names(&mut self, image: &Image) {
        self.names.extend(
            image.variables().iter().filter_map(|own| Some((own.id as i32, own.name.clone()?))),
        );
    }

    pub fn look_up(&mut self, name: &str) -> Option<i32> {
        let id = self.id_of(name);
        self.has_missed |= id.is_none();
        id
    }

    fn id_of(&self, name: &str) -> Option<i32> {
        self.names.iter().find(|own| own.1 == name).map(|own| *own.0)
    }

    pub fn name(&mut self, name: &str) -> i32 {
        let is_free = |id: &i32| !self.regions.contains_key(id) && !self.names.contains_key(id);
        let id =
            self.id_of(name).or_else(|| (0..).find(is_free)).expect("memory ends before IDs do");
        self.names.insert(id, name.into());
        id
    }

    pub fn save(&self, draft: &mut Draft, id: i32) -> Result<()> {
        self.get(id).map(|own| own.save(draft, id.into(), self.names.get(&id).cloned()))
    }

    pub fn save_all(&self, draft: &mut Draft) {
        self.ids().for_each(|id| _ = self.save(draft, id));
    }

    /// Those of them that have the same size in `image`; with `all`, both sides must match in full.
    pub fn matching(&self, image: &Image, all: bool) -> Result<Vec<(i64, Region)>> {
        let regions = || self.regions.iter().map(|(id, own)| (i64::from(*id), *own));
        if all {
            regions().try_for_each(|(id, own)| own.fits(image, id))?;
            image.variables().iter().try_for_each(|own| self.get(own.id as i32).map(drop))?;
        }
        Ok(regions().filter(|(id, own)| own.fits(image, *id).is_ok()).collect())
    }
}

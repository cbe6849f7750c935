//! The variables that a program has given to `FTI_Protect`, with their names and types.

use crate::memory::{Region, belongs_to_cuda, hash_of, is_device_only};
use std::collections::BTreeMap;
use warpguard_store::{Draft, Error, Image, Result, Variable};

/// The IDs of names begin here, far above the numbers that programs choose.
const FIRST_NAMED_ID: i32 = 1_987_000_001;
/// How much of a variable is searched for a loop's counter: all of a small one, and the start of a larger one.
const SMALL: u64 = 64 << 10;
const START: u64 = 4 << 10;

/// By each variable's ID: `FTI_DBLE` or its like, or the size of a type of the program's own.
pub type Types = BTreeMap<i32, String>;

#[derive(Default)]
pub struct Variables {
    regions: BTreeMap<i32, Region>,
    pub types: Types,
    names: BTreeMap<i32, String>,
    /// The program has asked for the ID of an unknown name, and so may pass -1 as an ID.
    pub has_failed_lookup: bool,
}

/// This rank's part of a checkpoint.
pub struct StoredImage {
    pub image: Image,
    /// Empty for version 1.
    pub types: Types,
}

impl Variables {
    pub fn protect(&mut self, id: i32, region: Region, ty: Option<String>) {
        self.regions.insert(id, region);
        self.types.extend(ty.map(|ty| (id, ty)));
    }

    /// A variable's name in messages.
    pub fn label(&self, id: i32) -> String {
        self.names.get(&id).map_or(format!("variable {id}"), |name| format!("variable `{name}`"))
    }

    pub fn get(&self, id: i32) -> Result<Region> {
        let missing =
            || Error(format!("{} is not protected; call FTI_Protect first", self.label(id)));
        self.regions.get(&id).copied().ok_or_else(missing)
    }

    pub fn ids(&self) -> impl Iterator<Item = i32> {
        self.regions.keys().copied()
    }

    pub fn regions(&self) -> Vec<(i64, Region)> {
        self.regions.iter().map(|(id, region)| (i64::from(*id), *region)).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.regions.values().map(|region| region.len).sum()
    }

    /// A hash of the protected memory in which the host may keep a loop's counter.
    pub fn hash_of_counters(&self) -> Result<u64> {
        hash_of(self.regions.values().filter_map(|&region| match region.len {
            len if belongs_to_cuda(region.address) => {
                (len <= START && !is_device_only(region.address)).then_some(region)
            }
            ..=SMALL => Some(region),
            _ => Some(Region { len: START, ..region }),
        }))
    }

    /// Takes over a checkpoint's names, so that they keep their IDs in whatever order the restart
    /// asks for them. Version 1 gave names small IDs, so those get new ones.
    pub fn learn_names(&mut self, image: &Image) {
        for variable in image.variables() {
            match &variable.name {
                Some(name) if variable.id >= FIRST_NAMED_ID.into() => {
                    _ = self.names.insert(variable.id as i32, name.clone())
                }
                Some(name) => _ = self.name(name),
                None => {}
            }
        }
    }

    pub fn look_up(&mut self, name: &str) -> Option<i32> {
        let id = self.id_of(name);
        self.has_failed_lookup |= id.is_none();
        id
    }

    fn id_of(&self, name: &str) -> Option<i32> {
        self.names.iter().find(|(_, known)| *known == name).map(|(id, _)| *id)
    }

    /// The ID of a name, which is assigned if the name is new.
    pub fn name(&mut self, name: &str) -> i32 {
        let mut next = self.names.last_key_value().map_or(FIRST_NAMED_ID, |(id, _)| id + 1);
        while self.regions.contains_key(&next) {
            next += 1;
        }
        let id = self.id_of(name).unwrap_or(next);
        self.names.insert(id, name.into());
        id
    }

    pub fn save(&self, draft: &mut Draft, id: i32) -> Result<()> {
        self.get(id).map(|region| region.save(draft, id.into(), self.names.get(&id).cloned()))
    }

    pub fn save_all(&self, draft: &mut Draft) {
        self.ids().for_each(|id| _ = self.save(draft, id));
    }

    /// What a checkpoint has for this ID: a named variable by its name, and any other by its number.
    pub fn find<'a>(&self, image: &'a Image, id: i32) -> Option<&'a Variable> {
        let name = self.names.get(&id);
        let by_name = || {
            image.variables().iter().find(|stored| name.is_some() && stored.name.as_ref() == name)
        };
        image.variable(id.into()).filter(|stored| stored.name.as_ref() == name).or_else(by_name)
    }

    /// The ID that a checkpoint's variable has now.
    pub fn id_for(&self, stored: &Variable) -> i32 {
        stored.name.as_ref().and_then(|name| self.id_of(name)).unwrap_or(stored.id as i32)
    }

    /// The variable's ID in the checkpoint and its memory, if it has the same type and size there.
    pub fn matching(&self, stored: &StoredImage, id: i32) -> Result<(i64, Region)> {
        let (region, label) = (self.get(id)?, self.label(id));
        let saved = self
            .find(&stored.image, id)
            .ok_or_else(|| Error(format!("{label} is not in the checkpoint")))?;
        if let Some((then, now)) =
            stored.types.get(&id).zip(self.types.get(&id)).filter(|(then, now)| then != now)
        {
            return Err(Error(format!(
                "{label} has the type {then} in the checkpoint, and {now} now"
            )));
        } else if saved.len != region.len {
            return Err(Error(format!(
                "{label} has {} bytes in the checkpoint, and {} now",
                saved.len, region.len
            )));
        }
        Ok((saved.id, region))
    }
}

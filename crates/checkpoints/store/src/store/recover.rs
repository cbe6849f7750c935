//! Finds the newest checkpoint that is whole, and rebuilds what it lacks.

use super::{Kept, Store, folders};
use crate::manifest::{self, Piece, Stored};
use crate::ship::{Transfer, ship};
use crate::{Error, Level, Manifest, Result, disk};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// What one member's folders hold.
#[derive(Default, Serialize, Deserialize)]
struct Survey {
    last: u64,
    whole: Vec<Kept>,
    damaged: Vec<(u64, Error)>,
}

impl Store {
    /// `None` if none was ever committed. `note` hears of each that was passed over or mended. It removes nothing.
    pub fn recover(&mut self, mut note: impl FnMut(&str)) -> Result<Option<Manifest>> {
        let (survey, manifests) = self.team.agree(self.survey())?;
        let surveys = self.team.gather(&survey);
        self.next = surveys.iter().map(|own| own.last + 1).fold(self.next, u64::max);
        let mut newest = BTreeMap::new();
        newest.extend(
            surveys
                .iter()
                .flat_map(|own| &own.damaged)
                .map(|own| (Reverse(own.0), Err(own.1.clone()))),
        );
        let mut whole: Vec<_> = (surveys.iter().enumerate())
            .flat_map(|(member, own)| own.whole.iter().map(move |kept| (kept, member)))
            .collect();
        // Where copies differ, the checkpoint was being raised, and the higher level is all there.
        whole.sort_by_key(|own| own.0.level);
        newest.extend(whole.into_iter().map(|own| (Reverse(own.0.number), Ok(own))));
        self.kept = newest.values().rev().flatten().map(|own| own.0.clone()).collect();

        let mut problems = Vec::new();
        for (Reverse(number), found) in newest {
            let restored = found.and_then(|(kept, member)| {
                let own = || manifests.iter().find(|own| Kept::from(*own) == *kept).cloned();
                let manifest = self.team.share(member, own).expect("that member has listed it");
                self.restore(&manifest, &mut note).map(|()| manifest)
            });
            match restored {
                Ok(manifest) => {
                    problems.iter().for_each(|own| note(&format!("passed over {own}")));
                    self.base = (manifest.level == Level::Global).then_some(number);
                    return Ok(Some(manifest));
                }
                Err(error) => problems.push(format!("checkpoint number {number}: {error}")),
            }
        }
        if problems.is_empty() {
            if self.next > 1 {
                note(&format!(
                    "checkpoint number {} has no manifest, as one that was never finished, and is ignored",
                    self.next - 1
                ));
            }
            return Ok(None);
        }
        Err(Error(format!(
            "no checkpoint can be restored, and none was removed ({})",
            problems.join("; ")
        )))
    }

    /// Whether this member sees a checkpoint, whole or not.
    pub fn has_any(&self) -> Result<bool> {
        self.survey().map(|(own, _)| !own.whole.is_empty() || !own.damaged.is_empty())
    }

    fn survey(&self) -> Result<(Survey, Vec<Manifest>)> {
        let (mut survey, mut manifests) = (Survey::default(), Vec::new());
        for root in self.roots() {
            for (number, folder) in folders(root)? {
                survey.last = survey.last.max(number);
                match Manifest::read(&folder)? {
                    Stored::Whole(own) if own.number == number => manifests.push(own),
                    Stored::Whole(_) => survey
                        .damaged
                        .push((number, Error(format!("{} was renamed", folder.display())))),
                    Stored::Damaged(error) => survey.damaged.push((number, error)),
                    Stored::None => {}
                }
            }
        }
        survey.whole = manifests.iter().map(Kept::from).collect();
        Ok((survey, manifests))
    }

    fn restore(&self, manifest: &Manifest, note: &mut impl FnMut(&str)) -> Result<()> {
        let (then, now) = (manifest.ranks.len(), self.team.size());
        if then != now {
            return Err(Error(format!(
                "it is of {then} ranks, and there are {now}; start as many as before"
            )));
        }
        let root = self.root(manifest.level);
        let folder = manifest::folder(root, manifest.number);
        let own = manifest.pieces().filter(|own| own.1 == self.team.rank());
        let failed = own.filter_map(|(piece, _, sum)| {
            Some((piece, disk::check(&piece.within(&folder), sum).err()?))
        });
        let absent: BTreeMap<Piece, Error> =
            self.team.gather(&failed.collect::<Vec<_>>()).into_iter().flatten().collect();
        if !absent.is_empty() {
            self.mend(manifest, &absent, note)?;
        }
        self.team.agree(self.open(manifest).and_then(|own| own.check_bases()))?;
        manifest.check_log(root)?;
        self.publish(manifest).unwrap_or_else(|error| {
            note(&format!("a copy of the manifest can't be written: {error}"))
        });
        Ok(())
    }

    fn mend(
        &self,
        manifest: &Manifest,
        absent: &BTreeMap<Piece, Error>,
        note: &mut impl FnMut(&str),
    ) -> Result<()> {
        let folder = manifest::folder(self.root(manifest.level), manifest.number);
        let wanted: Vec<_> = manifest.pieces().filter(|own| absent.contains_key(&own.0)).collect();
        // Ranks may have come back on other nodes than before.
        let looks = self.leads_node() && manifest.level != Level::Global;
        let here =
            wanted.iter().filter(|own| looks && disk::check(&own.0.within(&folder), own.2).is_ok());
        let found =
            self.team.gather(&here.map(|own| own.0).collect::<Vec<_>>()).into_iter().enumerate();
        let elsewhere: BTreeMap<Piece, usize> =
            found.flat_map(|(member, own)| own.into_iter().map(move |own| (own, member))).collect();
        let missing: BTreeSet<Piece> =
            absent.keys().copied().filter(|own| !elsewhere.contains_key(own)).collect();
        let lost = manifest.lost(|own| missing.contains(&own));
        if let Some(&first) = lost.first() {
            let (count, level, cause) =
                (lost.len(), manifest.level as u8, &absent[&Piece::Data(first)]);
            return Err(Error(format!(
                "level {level} can't rebuild {count} of its ranks, such as rank {first}: {cause}"
            )));
        }
        let holder = |piece, home| elsewhere.get(&piece).map_or((home, piece), |own| (*own, piece));
        let transfer = |&(piece, home, sum): &(Piece, usize, _)| {
            let (member, source) = match piece {
                _ if !missing.contains(&piece) => holder(piece, home),
                Piece::Data(rank) => holder(Piece::Copy(rank), manifest.ranks[rank].partner?),
                Piece::Copy(rank) => holder(Piece::Data(rank), rank),
                Piece::Parity(_) => return None,
            };
            Some(Transfer {
                from: (member, source.within(&folder)),
                to: (home, piece.within(&folder)),
                sum,
            })
        };
        let shipped = self
            .team
            .agree(ship(self.team(), &wanted.iter().filter_map(transfer).collect::<Vec<_>>()));
        let (number, count) = (manifest.number, wanted.len());
        match shipped.and_then(|()| self.complete(manifest, |own| missing.contains(&own))) {
            Ok(_) => {
                let files = if count == 1 { "file" } else { "files" };
                note(&format!(
                    "rebuilt {count} missing or damaged {files} of checkpoint number {number}"
                ))
            }
            Err(error) if absent.keys().any(|own| matches!(own, Piece::Data(_))) => {
                return Err(error);
            }
            Err(error) => note(&format!(
                "checkpoint number {number} is whole, but its protection can't be rebuilt: {error}"
            )),
        }
        Ok(())
    }
}

//! Finds the newest checkpoint that can be restored, and rebuilds its missing files.

use super::{KeptCheckpoint, Store, folders};
use crate::manifest::{self, Piece, StoredManifest};
use crate::transfer::{Transfer, copy_files};
use crate::{Error, Level, Manifest, Result, disk};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// The checkpoints in one member's folders.
#[derive(Default, Serialize, Deserialize)]
struct Listing {
    /// The highest number of a checkpoint's folder, committed or not.
    last: u64,
    whole: Vec<KeptCheckpoint>,
    damaged: Vec<(u64, Error)>,
}

impl Store {
    /// Restores the newest checkpoint that can be, and returns its manifest. `None` if none was
    /// ever committed. `note` gets a message for each checkpoint that was skipped or repaired.
    /// Nothing is removed.
    pub fn recover(&mut self, mut note: impl FnMut(&str)) -> Result<Option<Manifest>> {
        let (listing, manifests) = self.team.agree(self.list_checkpoints())?;
        let listings = self.team.gather(&listing);
        self.next = listings.iter().map(|listing| listing.last + 1).fold(self.next, u64::max);
        let mut newest = BTreeMap::new();
        newest.extend(
            listings
                .iter()
                .flat_map(|listing| &listing.damaged)
                .map(|(number, error)| (Reverse(*number), Err(error.clone()))),
        );
        let mut whole: Vec<_> = (listings.iter().enumerate())
            .flat_map(|(member, listing)| listing.whole.iter().map(move |kept| (kept, member)))
            .collect();
        // Copies of a manifest differ if the checkpoint was being raised. The files of the higher
        // level are then complete, so that copy wins.
        whole.sort_by_key(|(kept, _)| kept.level);
        newest.extend(
            whole.into_iter().map(|(kept, member)| (Reverse(kept.number), Ok((kept, member)))),
        );
        self.kept = newest.values().rev().flatten().map(|&(kept, _)| kept.clone()).collect();

        let mut problems = Vec::new();
        for (Reverse(number), found) in newest {
            let restored = found.and_then(|(kept, member)| {
                let find = || {
                    manifests
                        .iter()
                        .find(|manifest| KeptCheckpoint::from(*manifest) == *kept)
                        .cloned()
                };
                let manifest =
                    self.team.broadcast(member, find).expect("that member has listed it");
                self.restore(&manifest, &mut note).map(|()| manifest)
            });
            match restored {
                Ok(manifest) => {
                    problems.iter().for_each(|problem| note(&format!("passed over {problem}")));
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

    /// Whether this member's folders hold a committed checkpoint, damaged or not.
    pub fn has_any(&self) -> Result<bool> {
        self.list_checkpoints()
            .map(|(listing, _)| !listing.whole.is_empty() || !listing.damaged.is_empty())
    }

    fn list_checkpoints(&self) -> Result<(Listing, Vec<Manifest>)> {
        let (mut listing, mut manifests) = (Listing::default(), Vec::new());
        for root in self.roots() {
            for (number, folder) in folders(root)? {
                listing.last = listing.last.max(number);
                match Manifest::read(&folder)? {
                    StoredManifest::Whole(manifest) if manifest.number == number => {
                        manifests.push(manifest)
                    }
                    StoredManifest::Whole(_) => listing
                        .damaged
                        .push((number, Error(format!("{} was renamed", folder.display())))),
                    StoredManifest::Damaged(error) => listing.damaged.push((number, error)),
                    StoredManifest::None => {}
                }
            }
        }
        listing.whole = manifests.iter().map(KeptCheckpoint::from).collect();
        Ok((listing, manifests))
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
        let my_pieces = manifest.pieces().filter(|&(_, home, _)| home == self.team.rank());
        let failed = my_pieces.filter_map(|(piece, _, sum)| {
            Some((piece, disk::check(&piece.within(&folder), sum).err()?))
        });
        let absent: BTreeMap<Piece, Error> =
            self.team.gather(&failed.collect::<Vec<_>>()).into_iter().flatten().collect();
        if !absent.is_empty() {
            self.repair(manifest, &absent, note)?;
        }
        self.team.agree(self.open(manifest).and_then(|image| image.check_bases()))?;
        manifest.check_log(root)?;
        self.publish(manifest).unwrap_or_else(|error| {
            note(&format!("a copy of the manifest can't be written: {error}"))
        });
        Ok(())
    }

    /// Brings back the `absent` pieces: from another node, from a partner's copy, or from parity.
    fn repair(
        &self,
        manifest: &Manifest,
        absent: &BTreeMap<Piece, Error>,
        note: &mut impl FnMut(&str),
    ) -> Result<()> {
        let folder = manifest::folder(self.root(manifest.level), manifest.number);
        let wanted: Vec<_> =
            manifest.pieces().filter(|(piece, _, _)| absent.contains_key(piece)).collect();
        // Ranks may have come back on other nodes than before.
        let searches_node = self.leads_node() && manifest.level != Level::Global;
        let here = wanted.iter().filter(|&&(piece, _, sum)| {
            searches_node && disk::check(&piece.within(&folder), sum).is_ok()
        });
        let found = self
            .team
            .gather(&here.map(|&(piece, _, _)| piece).collect::<Vec<_>>())
            .into_iter()
            .enumerate();
        let elsewhere: BTreeMap<Piece, usize> = found
            .flat_map(|(member, pieces)| pieces.into_iter().map(move |piece| (piece, member)))
            .collect();
        let missing: BTreeSet<Piece> =
            absent.keys().copied().filter(|piece| !elsewhere.contains_key(piece)).collect();
        let lost = manifest.lost(|piece| missing.contains(&piece));
        if let Some(&first) = lost.first() {
            let (count, level, cause) =
                (lost.len(), manifest.level as u8, &absent[&Piece::Data(first)]);
            return Err(Error(format!(
                "level {level} can't rebuild {count} of its ranks, such as rank {first}: {cause}"
            )));
        }
        let holder =
            |piece, home| elsewhere.get(&piece).map_or((home, piece), |member| (*member, piece));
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
        let shipped = self.team.agree(copy_files(
            self.team(),
            &wanted.iter().filter_map(transfer).collect::<Vec<_>>(),
        ));
        let (number, count) = (manifest.number, wanted.len());
        match shipped.and_then(|()| self.complete(manifest, |piece| missing.contains(&piece))) {
            Ok(_) => {
                let files = if count == 1 { "file" } else { "files" };
                note(&format!(
                    "rebuilt {count} missing or damaged {files} of checkpoint number {number}"
                ))
            }
            Err(error) if absent.keys().any(|piece| matches!(piece, Piece::Data(_))) => {
                return Err(error);
            }
            Err(error) => note(&format!(
                "checkpoint number {number} is whole, but its protection can't be rebuilt: {error}"
            )),
        }
        Ok(())
    }
}

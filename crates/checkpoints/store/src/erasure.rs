//! Reed-Solomon coding across a group of ranks. Each of its k members has a data file and a parity
//! file, and any k of those 2k files (the shards) give the rest.
//!
//! The files are processed in stripes, and member j codes slice j of each stripe. So each member
//! sends, receives and computes about the size of its own file, however large the group is.

use crate::disk::{NewFile, SourceFile};
use crate::manifest::Piece;
use crate::transfer::WINDOW;
use crate::{Checksum, Manifest, Result, Team};
use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use std::path::Path;

/// The code treats each block of this many bytes separately, so the size of a slice doesn't affect
/// the parity files.
const UNIT: u64 = 64;

/// The ranks of one checkpoint whose files are coded together.
pub struct Group<'a> {
    pub team: &'a dyn Team,
    pub manifest: &'a Manifest,
    pub ranks: &'a [usize],
    /// The member of the team that has each rank's files.
    pub workers: &'a [usize],
    pub folder: &'a Path,
}

impl Group<'_> {
    /// Rebuilds the pieces that are `missing`, which must be no more than the group has ranks.
    /// Returns the checksum of the parity file that this member has made, if it has made one.
    pub fn complete(&self, missing: impl Fn(Piece) -> bool) -> Result<Option<Checksum>> {
        let &Group { team, manifest, ranks, workers, folder } = self;
        let (count, worker) = (ranks.len(), |shard: usize| workers[ranks[shard % ranks.len()]]);
        let piece = |shard| {
            if shard < count {
                Piece::Data(ranks[shard])
            } else {
                Piece::Parity(ranks[shard - count])
            }
        };
        let (wanted, mut available): (Vec<usize>, Vec<usize>) =
            (0..2 * count).partition(|shard| missing(piece(*shard)));
        if wanted.is_empty() || (0..count).all(|shard| worker(shard) != team.rank()) {
            return Ok(None);
        }
        available.truncate(count);
        let longest = ranks
            .iter()
            .map(|rank| manifest.ranks[*rank].data.len)
            .fold(0, u64::max)
            .next_multiple_of(UNIT);
        let sum = |shard: usize| match piece(shard) {
            Piece::Parity(rank) => manifest.ranks[rank].parity,
            _ => Some(manifest.ranks[ranks[shard]].data),
        };
        let len = |shard| sum(shard).map_or(longest, |sum| sum.len);
        let slice =
            longest.min(WINDOW as u64 / 2).div_ceil(count as u64).next_multiple_of(UNIT) as usize;
        let is_mine = |shard: &usize| worker(*shard) == team.rank();
        let stripe = || vec![0; count * slice];
        let mut sources: Vec<_> = (available.iter().copied().filter(is_mine))
            .map(|shard| (SourceFile::open(&piece(shard).within(folder), len(shard)), stripe()))
            .collect();
        let mut targets: Vec<_> = (wanted.iter().copied().filter(is_mine))
            .map(|shard| (shard, NewFile::create(&piece(shard).within(folder), team.rank())))
            .map(|(shard, file)| (shard, file.uncached(), stripe()))
            .collect();
        let mut codec = Codec::new(count, slice);

        for at in (0..longest).step_by(count * slice) {
            sources.iter_mut().for_each(|(file, stripe)| file.read(at, stripe));
            let sends: Vec<_> = sources
                .iter()
                .flat_map(|(_, stripe)| (0..count).map(worker).zip(stripe.chunks(slice)))
                .collect();
            let shards =
                codec.shards.iter_mut().enumerate().filter(|(shard, _)| available.contains(shard));
            team.exchange(
                &sends,
                &mut shards
                    .map(|(shard, bytes)| (worker(shard), &mut bytes[..]))
                    .collect::<Vec<_>>(),
            );
            codec.solve(&available, &wanted).expect("the code has enough shards of one size");
            let sends: Vec<_> =
                wanted.iter().map(|shard| (worker(*shard), &codec.shards[*shard][..])).collect();
            let slices = targets
                .iter_mut()
                .flat_map(|(_, _, stripe)| (0..count).map(worker).zip(stripe.chunks_mut(slice)));
            team.exchange(&sends, &mut slices.collect::<Vec<_>>());
            for (shard, file, stripe) in &mut targets {
                file.write(&stripe[..stripe.len().min(len(*shard).saturating_sub(at) as usize)]);
            }
        }
        let (read, mut parity) =
            (sources.into_iter().try_for_each(|(file, _)| file.finish()), None);
        for (shard, file, _) in targets {
            parity = Some(file.finish(sum(shard))?).filter(|_| shard >= count);
        }
        read.map(|()| parity)
    }
}

/// Encodes or decodes one slice of each file. `shards` has the data slices, and then the parity
/// slices.
struct Codec {
    shards: Vec<Vec<u8>>,
    encoder: Option<ReedSolomonEncoder>,
    decoder: Option<ReedSolomonDecoder>,
}

impl Codec {
    fn new(count: usize, slice: usize) -> Codec {
        Codec { shards: vec![vec![0; slice]; 2 * count], encoder: None, decoder: None }
    }

    /// Computes the `wanted` shards from the `available` ones. Both lists are sorted.
    fn solve(
        &mut self,
        available: &[usize],
        wanted: &[usize],
    ) -> std::result::Result<(), reed_solomon_simd::Error> {
        let (count, slice) = (available.len(), self.shards[0].len());
        if wanted[0] < count {
            let decoder = match &mut self.decoder {
                Some(decoder) => decoder,
                none => none.insert(ReedSolomonDecoder::new(count, count, slice)?),
            };
            for &shard in available {
                match shard.checked_sub(count) {
                    None => decoder.add_original_shard(shard, &self.shards[shard])?,
                    Some(parity) => decoder.add_recovery_shard(parity, &self.shards[shard])?,
                }
            }
            decoder
                .decode()?
                .restored_original_iter()
                .for_each(|(at, restored)| self.shards[at].copy_from_slice(restored));
        }
        if wanted[wanted.len() - 1] >= count {
            let encoder = match &mut self.encoder {
                Some(encoder) => encoder,
                none => none.insert(ReedSolomonEncoder::new(count, count, slice)?),
            };
            let (data, parity) = self.shards.split_at_mut(count);
            data.iter().try_for_each(|shard| encoder.add_original_shard(shard))?;
            parity
                .iter_mut()
                .zip(encoder.encode()?.recovery_iter())
                .for_each(|(to, parity_shard)| to.copy_from_slice(parity_shard));
        }
        Ok(())
    }
}

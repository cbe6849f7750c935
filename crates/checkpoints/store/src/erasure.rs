//! Reed-Solomon across a group. Each of its k members has a data file and a parity file, and any k of those
//! give the rest.
//!
//! The files pass in stripes, of which member j codes slice j. So each member sends, receives and computes
//! about the size of its own file, however large the group is.

use crate::disk::{NewFile, OldFile};
use crate::manifest::Piece;
use crate::ship::WINDOW;
use crate::{Manifest, Result, Sum, Team};
use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use std::path::Path;

/// The code treats each this many bytes on their own, so the size of a slice changes no file.
const UNIT: u64 = 64;

pub struct Group<'a> {
    pub team: &'a dyn Team,
    pub manifest: &'a Manifest,
    pub ranks: &'a [usize],
    /// The member of the team that has each rank's files.
    pub workers: &'a [usize],
    pub folder: &'a Path,
}

impl Group<'_> {
    /// Makes the pieces that are `missing`, of which there are at most as many as ranks. Gives the sum of a parity
    /// file that this member has made.
    pub fn complete(&self, missing: impl Fn(Piece) -> bool) -> Result<Option<Sum>> {
        let &Group { team, manifest, ranks, workers, folder } = self;
        let (count, worker) = (ranks.len(), |shard: usize| workers[ranks[shard % ranks.len()]]);
        let piece = |shard| {
            if shard < count {
                Piece::Data(ranks[shard])
            } else {
                Piece::Parity(ranks[shard - count])
            }
        };
        let (wanted, mut given): (Vec<usize>, Vec<usize>) =
            (0..2 * count).partition(|own| missing(piece(*own)));
        if wanted.is_empty() || (0..count).all(|own| worker(own) != team.rank()) {
            return Ok(None);
        }
        given.truncate(count);
        let longest = ranks
            .iter()
            .map(|own| manifest.ranks[*own].data.len)
            .fold(0, u64::max)
            .next_multiple_of(UNIT);
        let sum = |shard: usize| match piece(shard) {
            Piece::Parity(rank) => manifest.ranks[rank].parity,
            _ => Some(manifest.ranks[ranks[shard]].data),
        };
        let len = |shard| sum(shard).map_or(longest, |own| own.len);
        let slice =
            longest.min(WINDOW as u64 / 2).div_ceil(count as u64).next_multiple_of(UNIT) as usize;
        let is_mine = |shard: &usize| worker(*shard) == team.rank();
        let stripe = || vec![0; count * slice];
        let mut sources: Vec<_> = (given.iter().copied().filter(is_mine))
            .map(|own| (OldFile::open(&piece(own).within(folder), len(own)), stripe()))
            .collect();
        let mut targets: Vec<_> = (wanted.iter().copied().filter(is_mine))
            .map(|own| (own, NewFile::create(&piece(own).within(folder), team.rank())))
            .map(|(own, file)| (own, file.uncached(), stripe()))
            .collect();
        let mut code = Code::new(count, slice);

        for at in (0..longest).step_by(count * slice) {
            sources.iter_mut().for_each(|(file, stripe)| file.read(at, stripe));
            let sends: Vec<_> = sources
                .iter()
                .flat_map(|own| (0..count).map(worker).zip(own.1.chunks(slice)))
                .collect();
            let shards = code.shards.iter_mut().enumerate().filter(|own| given.contains(&own.0));
            team.exchange(
                &sends,
                &mut shards.map(|(own, bytes)| (worker(own), &mut bytes[..])).collect::<Vec<_>>(),
            );
            code.solve(&given, &wanted).expect("the code has enough shards of one size");
            let sends: Vec<_> =
                wanted.iter().map(|own| (worker(*own), &code.shards[*own][..])).collect();
            let slices = targets
                .iter_mut()
                .flat_map(|own| (0..count).map(worker).zip(own.2.chunks_mut(slice)));
            team.exchange(&sends, &mut slices.collect::<Vec<_>>());
            for (own, file, stripe) in &mut targets {
                file.write(&stripe[..stripe.len().min(len(*own).saturating_sub(at) as usize)]);
            }
        }
        let (read, mut parity) = (sources.into_iter().try_for_each(|own| own.0.finish()), None);
        for (own, file, _) in targets {
            parity = Some(file.finish(sum(own))?).filter(|_| own >= count);
        }
        read.map(|()| parity)
    }
}

/// One slice of each file: the data, and then the parity.
struct Code {
    shards: Vec<Vec<u8>>,
    encoder: Option<ReedSolomonEncoder>,
    decoder: Option<ReedSolomonDecoder>,
}

impl Code {
    fn new(count: usize, slice: usize) -> Code {
        Code { shards: vec![vec![0; slice]; 2 * count], encoder: None, decoder: None }
    }

    /// Both lists are in order.
    fn solve(
        &mut self,
        given: &[usize],
        wanted: &[usize],
    ) -> std::result::Result<(), reed_solomon_simd::Error> {
        let (count, slice) = (given.len(), self.shards[0].len());
        if wanted[0] < count {
            let decoder = match &mut self.decoder {
                Some(decoder) => decoder,
                none => none.insert(ReedSolomonDecoder::new(count, count, slice)?),
            };
            for &shard in given {
                match shard.checked_sub(count) {
                    None => decoder.add_original_shard(shard, &self.shards[shard])?,
                    Some(parity) => decoder.add_recovery_shard(parity, &self.shards[shard])?,
                }
            }
            decoder
                .decode()?
                .restored_original_iter()
                .for_each(|(at, own)| self.shards[at].copy_from_slice(own));
        }
        if wanted[wanted.len() - 1] >= count {
            let encoder = match &mut self.encoder {
                Some(encoder) => encoder,
                none => none.insert(ReedSolomonEncoder::new(count, count, slice)?),
            };
            let (data, parity) = self.shards.split_at_mut(count);
            data.iter().try_for_each(|own| encoder.add_original_shard(own))?;
            parity
                .iter_mut()
                .zip(encoder.encode()?.recovery_iter())
                .for_each(|(to, own)| to.copy_from_slice(own));
        }
        Ok(())
    }
}

//! Votes on what the replicas give to `printf`, and formats it on the host.
//!
//! A replica doesn't print. Each call leaves a *record* in its mirror, with the format and the
//! values, as `capture.ptx` of the `replicate` pass describes. So a line is printed once, and only
//! if two replicas agree.

use crate::context::Context;
use crate::{Error, Result};
use std::convert::Infallible;
use warpguard_device::layout::{PRINTED, mirror};
use warpguard_device::printf;

/// One replica's records, in the order in which it made them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Records {
    Whole(Vec<Vec<u8>>),
    /// They didn't fit into their buffer.
    TooMany,
}

/// Takes a replica's records out of its mirror.
pub fn take(context: &mut Context, replica: u32) -> Result<Records> {
    let (start, room) = (PRINTED.start + mirror(replica), PRINTED.end - PRINTED.start - 8);
    let [used] = context.read_words(start)?;
    let bytes = context.read(&(start + 8..start + 8 + used.min(room)))?;
    context.fill(start, 8 + used.min(room), 0)?;
    let (mut records, mut rest) = (Vec::new(), bytes.as_slice());
    while let Some((len, after)) = rest.split_first_chunk() {
        let len = (u32::from_le_bytes(*len) as usize).min(after.len());
        records.push(after[..len].to_vec());
        rest = after.get(len.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(if used > room { Records::TooMany } else { Records::Whole(records) })
}

/// The text of each record on which two replicas agree, in any order of their threads, and whether
/// a third was outvoted. `None` if no two agree.
pub fn vote(copies: &[Records], kernel: &str) -> Result<Option<(Vec<Vec<u8>>, bool)>> {
    let sort = |mut copy: Records| {
        if let Records::Whole(records) = &mut copy {
            records.sort_unstable();
        }
        copy
    };
    let sorted: Vec<Records> = copies.iter().cloned().map(sort).collect();
    let support = |index: usize| sorted.iter().filter(|other| **other == sorted[index]).count();
    let Some(winner) = (0..copies.len()).find(|&index| support(index) >= 2) else {
        return Ok(None);
    };
    let Records::Whole(records) = &copies[winner] else {
        return Err(Error::Refused(format!(
            "`{kernel}` prints more in one launch than the {} KiB that can be voted on; print less, \
             or leave it out with --kernel",
            (PRINTED.end - PRINTED.start) >> 10
        )));
    };
    Ok(Some((records.iter().map(|record| text(record)).collect(), support(winner) < copies.len())))
}

fn text(record: &[u8]) -> Vec<u8> {
    let mut values = Values(record);
    let template = values.until_zero();
    let Ok(text) = printf::format(template, &mut values);
    text
}

struct Values<'a>(&'a [u8]);

impl<'a> Values<'a> {
    fn until_zero(&mut self) -> &'a [u8] {
        let mut parts = self.0.splitn(2, |byte| *byte == 0);
        let text = parts.next().unwrap_or_default();
        self.0 = parts.next().unwrap_or_default();
        text
    }
}

impl printf::Arguments for Values<'_> {
    type Error = Infallible;

    fn take(&mut self, _size: u64) -> std::result::Result<u64, Infallible> {
        let (value, rest) = self.0.split_first_chunk().unwrap_or((&[0; 8], &[]));
        self.0 = rest;
        Ok(u64::from_le_bytes(*value))
    }

    fn string(&mut self, limit: usize) -> std::result::Result<Vec<u8>, Infallible> {
        let text = self.until_zero().split_first();
        Ok(text.map_or(b"(null)".to_vec(), |(_, text)| text[..text.len().min(limit)].to_vec()))
    }
}

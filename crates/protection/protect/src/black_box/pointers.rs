//! Recognises pointers by their value: among a launch's parameters, and in memory.
//!
//! A buffer that holds a pointer into the program's own memory is a *table*. Every mirror has the
//! same pointer there, so a shifted replica that follows it would leave its mirror.

use super::passes::Passes;
use crate::Result;
use crate::context::Context;
use crate::memory::Layout;
use std::ops::Range;
use warpguard_device::RangeSet;
use warpguard_device::layout::{
    FIRST_ALLOCATION, ORIGIN, PRIVATE_HOST_OFFSET, PROGRAM_END, RESERVATIONS, mirror,
};
use warpguard_recording::Op;
use warpguard_runtime::NEAR;

/// How far a pointer may lie from the program's memory. Libraries subtract a convolution's padding
/// from an image's address, for example.
const SLACK: u64 = 64 << 20;
/// Where device memory starts at the origin, lower values are a small number beside 8192.
const LOWEST: u64 = FIRST_ALLOCATION - (512 << 10);
/// How far before a table a pointer to it may lie, as one for indices that start at 1 does. One may
/// also point to its end.
const TABLE_SLACK: u64 = 64;

/// Where the device has an address of the program's in a mirror. The first mirror has a private copy
/// of the host's buffers.
pub fn locate(address: u64, number: u32) -> u64 {
    address + if number == 0 && address < ORIGIN { PRIVATE_HOST_OFFSET } else { mirror(number) }
}

/// The values that count as pointers to device memory: to what the program has allocated, and to what
/// it has mapped itself.
pub struct Windows(pub [Range<u64>; 2]);

impl Windows {
    pub fn of(memory: &Layout) -> Windows {
        let areas = memory.areas();
        let (allocated, mapped) = areas.split_at(areas.partition_point(|a| a.start < PROGRAM_END));
        let around =
            |areas: &[Range<u64>]| Some(areas.first()?.start - SLACK..areas.last()?.end + SLACK);
        Windows([
            around(allocated).unwrap_or(LOWEST..memory.extent().end),
            around(mapped).unwrap_or(0..0),
        ])
    }

    pub fn contains(&self, word: u64) -> bool {
        self.0[0].contains(&word) || self.0[1].contains(&word)
    }

    /// The upper halves of those values in a mirror.
    pub fn upper_halves(&self, number: u32) -> [Range<u64>; 2] {
        let upper = |Range { start, end }: Range<u64>| match start < end {
            true => (start + mirror(number)) >> 32..((end + mirror(number)) >> 32) + 1,
            false => 0..0,
        };
        self.0.clone().map(upper)
    }
}

/// The pointer at this offset in a launch's parameters.
pub fn word_at(params: &[u8], offset: u16) -> u64 {
    params[offset.into()..].first_chunk().copied().map_or(0, u64::from_le_bytes)
}

/// The 64-bit word at each multiple of 4, since a packed structure may have a pointer at any.
fn packed_words(data: &[u8]) -> impl Iterator<Item = u64> {
    data.as_chunks::<4>().0.windows(2).map(|halves| {
        u64::from(u32::from_le_bytes(halves[0])) | u64::from(u32::from_le_bytes(halves[1])) << 32
    })
}

/// The offsets of the pointers in a launch's parameters.
pub fn in_parameters(params: &[u8], memory: &Layout) -> Vec<u16> {
    let windows = Windows::of(memory);
    // Between the reservations lie wide gaps, whose addresses are more likely to be numbers.
    let is_near_a_mapping = |word: u64| {
        memory.areas().iter().any(|area| (area.start - SLACK..area.end + SLACK).contains(&word))
    };
    let is_shared = |address: u64| address < ORIGIN && memory.holds(address);
    let is_pointer = |word: u64| match word {
        _ if word < ORIGIN => {
            word >> 44 == 1 && [word - 1, word, word + NEAR - 1].into_iter().any(is_shared)
        }
        _ => windows.contains(word) && (word < RESERVATIONS.start || is_near_a_mapping(word)),
    };
    (0..=u16::MAX)
        .step_by(4)
        .zip(packed_words(params))
        .filter(|(_, word)| is_pointer(*word))
        .map(|(at, _)| at)
        .collect()
}

/// The tables in the program's memory.
#[derive(Default, PartialEq)]
pub struct Tables {
    buffers: RangeSet,
    /// Some table holds a pointer to host memory.
    pub lead_to_host: bool,
}

impl Tables {
    /// Searches all memory.
    pub fn find(context: &Context, passes: &Passes) -> Result<Tables> {
        let (memory, mut tables) = (&context.program.memory, Tables::default());
        let mut search = |windows| -> Result<bool> {
            let found = passes.find(context, windows)?;
            match &found {
                Some(words) => words.iter().for_each(|&address| tables.add(address, memory)),
                None => tables.buffers.insert(0..u64::MAX),
            }
            Ok(found.is_none_or(|words| !words.is_empty()))
        };
        let (device, host) = (Windows::of(memory).0, [memory.shared_span(), 0..0]);
        search(&device)?;
        tables.lead_to_host = memory.has_shared() && search(&host)?;
        Ok(tables)
    }

    /// Takes note of a pointer that is stored at `address`.
    fn add(&mut self, address: u64, memory: &Layout) {
        // What the program maps itself has no borders between buffers.
        let area = || memory.areas().iter().find(|area| area.contains(&address)).cloned();
        let buffer = if address >= RESERVATIONS.start { area() } else { memory.buffer(address) };
        buffer.inspect(|buffer| self.buffers.insert(buffer.start - TABLE_SLACK..buffer.end + 1));
    }

    pub fn holds(&self, address: u64) -> bool {
        self.buffers.contains(address)
    }

    /// Takes note of a change that the host has made. Returns whether it has made a new table.
    pub fn follow(&mut self, op: &Op<&[u8]>, memory: &Layout) -> bool {
        let address = match *op {
            Op::Copy { to, from, .. } if self.holds(from) => to,
            Op::Write { address, data } => {
                let (windows, host) = (Windows::of(memory), memory.shared_span());
                let aligned = data.get((address.wrapping_neg() % 4) as usize..).unwrap_or_default();
                let words = || packed_words(aligned);
                let leads_to_host = !host.is_empty() && words().any(|word| host.contains(&word));
                self.lead_to_host |= leads_to_host;
                if !leads_to_host && !words().any(|word| windows.contains(word)) {
                    return false;
                }
                address
            }
            _ => return false,
        };
        let is_new = !self.holds(address);
        self.add(address, memory);
        is_new
    }
}

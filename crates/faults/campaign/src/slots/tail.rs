//! The end of a script that can run in a slot, and how each of its steps does.

use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::layout::{FIRST_ALLOCATION, ORIGIN, SLOT_DATA};
use warpguard_device::native::{Call, Place, is_capturable};
use warpguard_device::{Device, Result};
use warpguard_recording::Op;
use warpguard_replay::{BlackBoxes, Machine, Script, Step};

/// How far a pointer may lie before the first allocation, and after the last.
const BEFORE: u64 = 512 << 10;
const AFTER: u64 = 64 << 20;
/// A segment has at least this many launches, and there are about so many segments at most.
const SEGMENT: usize = 8;
const SEGMENTS: usize = 32;
/// The most bytes that the host may upload in a tail.
const MOST_UPLOADED: u64 = 256 << 20;

/// Where one run of a tail takes place.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    /// How far above the program's addresses its memory lies.
    pub offset: u64,
    /// Where the data of the host's reads goes.
    pub results: u64,
    pub black_boxes: &'a BlackBoxes,
}

/// The steps from one launch to the end, of which all launches are black boxes.
pub struct Tail<'s> {
    pub script: &'s Script<'s>,
    pub first_launch: usize,
    /// The steps at which its segments start, and then its end.
    pub borders: Vec<usize>,
    /// Each of its reads: the step, the index, and the offset in a run's results.
    pub reads: Vec<(usize, usize, u64)>,
    /// The bytes of a run's results.
    pub results: u64,
    /// By their steps, the address of each upload's data. They lie from [`SLOT_DATA`] on.
    uploads: HashMap<usize, u64>,
    pub uploaded: u64,
}

impl<'s> Tail<'s> {
    /// The longest tail that starts at `launch` or later; `None` if there is none.
    pub fn find(machine: &Machine<'s>, launch: usize) -> Option<Tail<'s>> {
        let (script, mut uploaded) = (machine.script, 0);
        let mut suits = |step: &Step| match *step {
            Step::Launch(index) => {
                let call = script.launches[index].native.as_ref();
                machine.runs_black_box(index) && call.is_some_and(|call| call.variables.is_empty())
            }
            Step::Change(Op::Fill { address, len, pattern }) => {
                is_capturable(address, len, pattern)
            }
            Step::Change(Op::Copy { to, from, len }) => to.abs_diff(from) >= len,
            Step::Change(Op::Write { data, .. }) => {
                uploaded += data.len() as u64;
                uploaded <= MOST_UPLOADED
            }
            Step::Change(_) | Step::Read(_) => true,
        };
        let start = script.steps.iter().rposition(|step| !suits(step)).map_or(0, |last| last + 1);
        let first_launch =
            script.launches.partition_point(|launch| launch.step < start).max(launch);
        let launches =
            script.launches.get(first_launch..).filter(|launches| !launches.is_empty())?;
        let starts = launches
            .iter()
            .step_by(SEGMENT.max(launches.len() / SEGMENTS))
            .map(|launch| launch.step);
        let borders: Vec<usize> = starts.chain([script.steps.len()]).collect();
        let (reads, uploads) = Default::default();
        let mut tail =
            Tail { script, first_launch, borders, reads, results: 0, uploads, uploaded: 0 };
        for (at, step) in script.steps.iter().enumerate().skip(launches[0].step) {
            match *step {
                Step::Read(index) => {
                    tail.reads.push((at, index, tail.results));
                    tail.results += script.reads[index].len.next_multiple_of(16);
                }
                Step::Change(Op::Write { data, .. }) => {
                    tail.uploads.insert(at, SLOT_DATA + tail.uploaded);
                    tail.uploaded += (data.len() as u64).next_multiple_of(256);
                }
                _ => {}
            }
        }
        Some(tail)
    }

    /// Puts the data of the uploads on the device, where a graph can copy it.
    pub fn upload(&self, device: &dyn Device) -> Result<()> {
        self.uploads.iter().try_for_each(|(&step, &address)| match self.script.steps[step] {
            Step::Change(Op::Write { data, .. }) => device.write(address, data),
            _ => Ok(()),
        })
    }

    /// Parameters for memory that lies `offset` higher. A pointer is recognised by its value.
    fn shifted(&self, params: &[u8], offset: u64) -> Vec<u8> {
        let Range { start, end } = self.script.extent;
        let (mut params, windows) =
            (params.to_vec(), [start..ORIGIN, FIRST_ALLOCATION - BEFORE..end + AFTER]);
        for word in params.as_chunks_mut().0 {
            let value = u64::from_le_bytes(*word);
            if windows.iter().any(|window| window.contains(&value)) {
                *word = (value + offset).to_le_bytes();
            }
        }
        params
    }

    /// Starts one step, with only such operations as a graph can hold.
    pub fn start(&self, device: &dyn Device, site: Site, step: usize) -> Result<()> {
        let (script, offset) = (self.script, site.offset);
        let copy = |to, from, len| if len == 0 { Ok(()) } else { device.copy(to, from, len) };
        match script.steps[step] {
            Step::Launch(index) => {
                let call =
                    site.black_boxes.call(script, index).expect("a tail has only black boxes");
                device.native().call(
                    &Call { params: &self.shifted(call.params, offset), ..call },
                    Place::Anywhere,
                )
            }
            Step::Read(index) => {
                let (read, (.., at)) = (&script.reads[index], self.reads[index - self.reads[0].1]);
                copy(site.results + at, read.address + offset, read.len)
            }
            Step::Change(Op::Alloc { address, size }) => device.fill(address + offset, size, 0),
            Step::Change(Op::Fill { address, len, pattern }) => {
                device.fill(address + offset, len, pattern)
            }
            Step::Change(Op::Copy { to, from, len }) => copy(to + offset, from + offset, len),
            Step::Change(Op::Write { address, data }) => {
                copy(address + offset, self.uploads[&step], data.len() as u64)
            }
            Step::Change(_) => Ok(()),
        }
    }
}

//! One vote on a range of memory.
//!
//! The device only finds where the copies differ. The host then reads that part of each, and decides
//! it element by element, so that the device's voter needs no right to write.
//!
//! A *vector* is the 16 bytes that the voter compares at a time. A *dispute* is an element on which
//! the copies don't all agree, and a *split* is one on which no two do.

use super::tolerance::BufferTolerance;
use crate::context::Context;
use crate::memory::VECTOR;
use crate::{BatchRole, Build, Result, Vote};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::{VOTE_REPORT, mirror};
use warpguard_device::{DeviceInfo, Dim3, ElementType, LaunchShape};

/// The host reads each copy in pieces of this size.
const PIECE: u64 = 4 << 20;
/// The unit of a vote on data that has no tolerance.
const WORD: usize = 4;
const THREADS: u64 = 256;
const BLOCKS_PER_SM: u64 = 8;
/// The instructions in the voter's loop, with room to spare.
const STEPS_PER_VECTOR: u64 = 32;

/// Gets the address and the bytes of each piece of memory that the host has decided.
pub type Receiver<'a> = &'a mut dyn FnMut(u64, &[u8]);

/// What a vote has found.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Finding {
    /// A copy was outvoted.
    pub outvoted: bool,
    /// The first copy, which is the program's own memory, was outvoted.
    pub first_corrected: bool,
    /// The first address at which no two copies agree.
    pub split: Option<u64>,
    /// The first element on which they don't all agree.
    pub dispute: Option<Dispute>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dispute {
    pub address: u64,
    pub len: usize,
    /// What each copy had there.
    pub values: [[u8; 8]; 3],
}

impl Finding {
    /// Takes in the finding on later addresses.
    pub fn and(self, later: Finding) -> Finding {
        Finding {
            outvoted: self.outvoted || later.outvoted,
            first_corrected: self.first_corrected || later.first_corrected,
            split: later.split,
            dispute: self.dispute.or(later.dispute),
        }
    }
}

/// Has the kernel that compares mirrors on the device.
#[derive(Default)]
pub struct Voter(Option<Arc<Build>>);

impl Voter {
    fn build(&mut self, context: &mut Context) -> Arc<Build> {
        let make = || context.builds.add_builtin(include_str!("vote.ptx"), "compare");
        self.0.get_or_insert_with(make).clone()
    }

    pub fn compile(&mut self, context: &mut Context) -> Result<()> {
        let build = self.build(context);
        let (launch, steps) =
            comparison(context.device.info(), &context.program.memory.extent(), &[]);
        let launches = [launch];
        let batch = context.batch(&build, BatchRole::Voter { steps }, &launches);
        Ok(context.launcher.compile(context.device, &batch)?)
    }

    /// Makes the mirrors equal in these ranges, as far as there is a majority. Unless it
    /// `trusts_device`, the host compares all of them itself.
    pub fn vote(
        &mut self,
        context: &mut Context,
        ranges: &[Range<u64>],
        mirrors: &[u32],
        tolerance: &BufferTolerance,
        trusts_device: bool,
        receive: Receiver,
    ) -> Result<Finding> {
        let differing = match context.policy.vote {
            Vote::Device if trusts_device && !ranges.is_empty() => {
                self.differing(context, ranges, mirrors)?
            }
            Vote::Device | Vote::Host => ranges.to_vec(),
        };
        let mut all = Finding::default();
        for range in differing {
            all = all.and(on_host(context, &range, mirrors, tolerance, receive)?);
            if all.split.is_some() {
                break;
            }
        }
        Ok(all)
    }

    /// The parts of these ranges in which the mirrors may differ.
    fn differing(
        &mut self,
        context: &mut Context,
        ranges: &[Range<u64>],
        mirrors: &[u32],
    ) -> Result<Vec<Range<u64>>> {
        let build = self.build(context);
        for range in ranges {
            let (launch, steps) = comparison(context.device.info(), range, mirrors);
            let launches = [launch];
            let batch = context.batch(&build, BatchRole::Voter { steps }, &launches);
            context.launcher.run(context.device, &batch)?;
        }
        let found = take_difference(context)?;
        if context.launcher.stopped(context.device)?.voter {
            return Ok(ranges.to_vec());
        }
        let parts =
            ranges.iter().map(|range| range.start.max(found.start)..range.end.min(found.end));
        Ok(parts.filter(|part| !part.is_empty()).collect())
    }
}

/// The launch that compares a range of whole vectors in two or three mirrors, and the instructions
/// that a thread of it runs.
fn comparison(
    device: &DeviceInfo,
    range: &Range<u64>,
    mirrors: &[u32],
) -> ((LaunchShape, Vec<u8>), u64) {
    let count = (range.end - range.start) / VECTOR;
    let blocks = count.div_ceil(THREADS).clamp(1, BLOCKS_PER_SM * u64::from(device.sm_count));
    let shape = LaunchShape::new(Dim3::new(blocks as u32, 1, 1), Dim3::new(THREADS as u32, 1, 1));
    let offset = |index: usize| mirrors.get(index).map_or(0, |&number| mirror(number));
    let params = [range.start, count, offset(0), offset(1), offset(2), VOTE_REPORT];
    let steps = STEPS_PER_VECTOR * count.div_ceil(blocks * THREADS);
    ((shape, params.map(u64::to_le_bytes).concat()), steps)
}

/// Waits for the comparisons, and gives the addresses between which they found a difference.
fn take_difference(context: &mut Context) -> Result<Range<u64>> {
    let [low, high] = context.read_words(VOTE_REPORT)?;
    if [low, high] != [0; 2] {
        context.fill(VOTE_REPORT, 16, 0)?;
    }
    // The voter stores the complement of the lowest address, so that zeros mean no difference.
    Ok(!low / VECTOR * VECTOR..(high / VECTOR * VECTOR))
}

/// Decides a range of whole vectors on the host, and makes the mirrors equal. It stops where no two agree.
fn on_host(
    context: &mut Context,
    range: &Range<u64>,
    mirrors: &[u32],
    tolerance: &BufferTolerance,
    receive: Receiver,
) -> Result<Finding> {
    let mut finding = Finding::default();
    for start in range.clone().step_by(PIECE as usize) {
        let end = range.end.min(start + PIECE);
        let copies =
            mirrors.iter().map(|&copy| context.read(&(start + mirror(copy)..end + mirror(copy))));
        let mut copies = copies.collect::<std::result::Result<Vec<_>, _>>()?;
        let (found, changes) = decide(start, &mut copies, tolerance);
        finding = finding.and(found);
        if finding.split.is_some() {
            break;
        }
        for (&number, changed) in mirrors.iter().zip(changes) {
            let Some(changed) = changed else { continue };
            context.write(start + mirror(number) + changed.start as u64, &copies[0][changed])?;
        }
        receive(start, &copies[0]);
    }
    Ok(finding)
}

/// Makes the copies of the memory at `address` equal, and gives the part of each that it changed.
fn decide(
    address: u64,
    copies: &mut [Vec<u8>],
    tolerance: &BufferTolerance,
) -> (Finding, [Option<Range<usize>>; 3]) {
    const STRIDE: usize = 256;
    let (mut finding, mut changes) = (Finding::default(), [const { None::<Range<usize>> }; 3]);
    let differs = |copies: &[Vec<u8>], part: &Range<usize>| {
        copies[1..].iter().any(|copy| copy[part.clone()] != copies[0][part.clone()])
    };
    let (mut at, len) = (0, copies[0].len());
    while at < len {
        if at % STRIDE == 0 && !differs(copies, &(at..len.min(at + STRIDE))) {
            at += STRIDE;
            continue;
        }
        let ty = tolerance.type_at(address + at as u64);
        let element = at..len.min(at + ty.map_or(WORD, ElementType::size));
        at = element.end;
        if !differs(copies, &element) {
            continue;
        }
        let value = |index: usize| &copies[index][element.clone()];
        let agrees =
            |a: usize, b: usize| value(a) == value(b) || tolerance.allows(value(b), value(a), ty);
        let support = |a: usize| (0..copies.len()).filter(|&b| agrees(a, b)).count();
        // Among equals the first copy wins, since `max_by_key` takes the last.
        let winner = (0..copies.len()).rev().max_by_key(|&a| support(a)).unwrap_or(0);
        if support(winner) < copies.len() && finding.dispute.is_none() {
            let (address, len, mut values) =
                (address + element.start as u64, element.len(), [[0; 8]; 3]);
            (0..copies.len()).for_each(|copy| values[copy][..len].copy_from_slice(value(copy)));
            finding.dispute = Some(Dispute { address, len, values });
        }
        if support(winner) < 2 {
            finding.split = Some(address + element.start as u64);
            break;
        }
        finding.outvoted |= support(winner) < copies.len();
        finding.first_corrected |= !agrees(winner, 0);
        let right = value(winner).to_vec();
        for (copy, changed) in copies.iter_mut().zip(&mut changes) {
            if copy[element.clone()] != right {
                copy[element.clone()].copy_from_slice(&right);
                changed.get_or_insert(element.clone()).end = element.end;
            }
        }
    }
    (finding, changes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpguard_device::Tolerance;

    fn vote(copies: &[[f32; 2]], tolerance: &BufferTolerance) -> (Finding, [f32; 2]) {
        let mut copies: Vec<_> =
            copies.iter().map(|copy| copy.map(f32::to_le_bytes).concat()).collect();
        let (finding, _) = decide(64, &mut copies, tolerance);
        assert!(finding.split.is_some() || copies.iter().all(|copy| *copy == copies[0]));
        (
            Finding { dispute: None, first_corrected: false, ..finding },
            [0, 1].map(|at| f32::from_le_bytes(copies[0].as_chunks().0[at])),
        )
    }

    #[test]
    fn ptxas_takes_the_voter() {
        warpguard_testkit::assemble(include_str!("vote.ptx"), "sm_75").unwrap();
    }

    #[test]
    fn each_element_has_a_majority_of_its_own() {
        let outvoted = Finding { outvoted: true, ..Finding::default() };
        let exact = &BufferTolerance::default();
        assert_eq!(vote(&[[9., 2.], [1., 9.], [1., 2.]], exact), (outvoted, [1., 2.]));
        assert_eq!(vote(&[[1., 2.], [1., 3.], [1., 4.]], exact).0.split, Some(68));
        assert_eq!(vote(&[[1., 2.], [5., 2.]], exact).0.split, Some(64));
    }

    #[test]
    fn the_tolerance_holds_only_in_its_buffers() {
        let tolerance = Tolerance { rtol: 0.01, ..Tolerance::default() };
        let first = &BufferTolerance { tolerance, buffers: vec![(64..68, ElementType::F32)] };
        assert_eq!(vote(&[[1., 2.], [1.001, 2.]], first), (Finding::default(), [1., 2.]));
        assert_eq!(vote(&[[1., 2.], [1., 2.001]], first).0.split, Some(68));
        assert_eq!(vote(&[[1., 2.], [f32::NAN, 2.]], first).0.split, Some(64));
        let (finding, values) = vote(&[[7., 2.], [1.001, 2.], [1., 2.]], first);
        assert_eq!((finding.outvoted, values), (true, [1.001, 2.]));
    }
}

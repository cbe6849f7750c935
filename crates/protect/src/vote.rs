//! One vote on a range of memory.
//!
//! The device only finds where the copies differ. The host then reads that part of each, and decides
//! it element by element, so that the device's voter needs no right to write.

use crate::memory::VECTOR;
use crate::{On, Result};
use std::ops::Range;
use warpguard_device::layout::{VOTE_REPORT, mirror};
use warpguard_device::{DeviceInfo, Dim3, ElementType, LaunchShape, Tolerance};

/// The host reads each copy in pieces of this size.
const PIECE: u64 = 4 << 20;
/// The unit of a vote on data that has no tolerance.
const WORD: usize = 4;
const THREADS: u64 = 256;
const BLOCKS_PER_SM: u64 = 8;
/// The instructions in the voter's loop, with room to spare.
const STEPS_PER_VECTOR: u64 = 32;

/// Buffers whose elements may differ within a tolerance.
#[derive(Debug, Clone, Default)]
pub struct Leeway {
    pub tolerance: Tolerance,
    pub buffers: Vec<(Range<u64>, ElementType)>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Finding {
    /// A copy was outvoted.
    pub outvoted: bool,
    /// The first copy was.
    pub first_mended: bool,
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
            first_mended: self.first_mended || later.first_mended,
            split: later.split,
            dispute: self.dispute.or(later.dispute),
        }
    }
}

/// The launch that compares a range of whole vectors in two or three mirrors, and the instructions
/// that a thread of it runs.
pub fn comparison(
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
pub fn suspects(on: &mut On) -> Result<Range<u64>> {
    let [low, high] = on.words(VOTE_REPORT)?;
    if [low, high] != [0; 2] {
        on.fill(VOTE_REPORT, 16, 0)?;
    }
    Ok(!low / VECTOR * VECTOR..(high / VECTOR * VECTOR))
}

/// Decides a range of whole vectors on the host, and makes the mirrors equal. It stops at a split.
/// `keep` gets the address and the bytes of each piece that is decided.
pub fn on_host(
    on: &mut On,
    range: &Range<u64>,
    mirrors: &[u32],
    leeway: &Leeway,
    keep: &mut dyn FnMut(u64, &[u8]),
) -> Result<Finding> {
    let mut finding = Finding::default();
    for start in range.clone().step_by(PIECE as usize) {
        let end = range.end.min(start + PIECE);
        let copies = mirrors.iter().map(|&own| on.bytes(&(start + mirror(own)..end + mirror(own))));
        let mut copies = copies.collect::<std::result::Result<Vec<_>, _>>()?;
        let (found, changes) = decide(start, &mut copies, leeway);
        finding = finding.and(found);
        if finding.split.is_some() {
            break;
        }
        for (&number, changed) in mirrors.iter().zip(changes) {
            let Some(changed) = changed else { continue };
            on.write(start + mirror(number) + changed.start as u64, &copies[0][changed])?;
        }
        keep(start, &copies[0]);
    }
    Ok(finding)
}

/// Makes the copies of the memory at `address` equal, and gives the part of each that it changed.
fn decide(
    address: u64,
    copies: &mut [Vec<u8>],
    leeway: &Leeway,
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
        let ty = leeway.type_at(address + at as u64);
        let element = at..len.min(at + ty.map_or(WORD, ElementType::size));
        at = element.end;
        if !differs(copies, &element) {
            continue;
        }
        let value = |index: usize| &copies[index][element.clone()];
        let agrees =
            |a: usize, b: usize| value(a) == value(b) || leeway.allows(value(b), value(a), ty);
        let support = |a: usize| (0..copies.len()).filter(|&b| agrees(a, b)).count();
        let winner = (0..copies.len()).rev().max_by_key(|&a| support(a)).unwrap_or(0);
        if support(winner) < copies.len() && finding.dispute.is_none() {
            let (address, len, mut values) =
                (address + element.start as u64, element.len(), [[0; 8]; 3]);
            (0..copies.len()).for_each(|own| values[own][..len].copy_from_slice(value(own)));
            finding.dispute = Some(Dispute { address, len, values });
        }
        if support(winner) < 2 {
            finding.split = Some(address + element.start as u64);
            break;
        }
        finding.outvoted |= support(winner) < copies.len();
        finding.first_mended |= !agrees(winner, 0);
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

impl Leeway {
    fn type_at(&self, address: u64) -> Option<ElementType> {
        self.buffers.iter().find(|(buffer, _)| buffer.contains(&address)).map(|(_, ty)| *ty)
    }

    fn allows(&self, found: &[u8], right: &[u8], ty: Option<ElementType>) -> bool {
        ty.is_some() && self.tolerance.compare(found, right, ty).intolerable == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vote(copies: &[[f32; 2]], leeway: &Leeway) -> (Finding, [f32; 2]) {
        let mut copies: Vec<_> =
            copies.iter().map(|own| own.map(f32::to_le_bytes).concat()).collect();
        let (finding, _) = decide(64, &mut copies, leeway);
        assert!(finding.split.is_some() || copies.iter().all(|copy| *copy == copies[0]));
        (
            Finding { dispute: None, first_mended: false, ..finding },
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
        let exact = &Leeway::default();
        assert_eq!(vote(&[[9., 2.], [1., 9.], [1., 2.]], exact), (outvoted, [1., 2.]));
        assert_eq!(vote(&[[1., 2.], [1., 3.], [1., 4.]], exact).0.split, Some(68));
        assert_eq!(vote(&[[1., 2.], [5., 2.]], exact).0.split, Some(64));
    }

    #[test]
    fn the_tolerance_holds_only_in_its_buffers() {
        let tolerance = Tolerance { rtol: 0.01, ..Tolerance::default() };
        let first = &Leeway { tolerance, buffers: vec![(64..68, ElementType::F32)] };
        assert_eq!(vote(&[[1., 2.], [1.001, 2.]], first), (Finding::default(), [1., 2.]));
        assert_eq!(vote(&[[1., 2.], [1., 2.001]], first).0.split, Some(68));
        assert_eq!(vote(&[[1., 2.], [f32::NAN, 2.]], first).0.split, Some(64));
        let (finding, values) = vote(&[[7., 2.], [1.001, 2.], [1., 2.]], first);
        assert_eq!((finding.outvoted, values), (true, [1.001, 2.]));
    }
}

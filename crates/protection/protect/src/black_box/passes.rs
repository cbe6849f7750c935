//! Compares, searches and rebuilds whole mirrors.
//!
//! A replica that stores a pointer stores one into its own mirror. The upper half of such a pointer
//! is a *relocated* word: it differs between mirrors by exactly their distance. A comparison lists
//! those words, and rebuilding one mirror from another adjusts them.

use super::pointers::{Windows, locate};
use crate::context::Context;
use crate::memory::VECTOR;
use crate::{Result, Vote};
use std::ops::Range;
use warpguard_device::layout::{LISTED_WORDS, PAGE, mirror};
use warpguard_device::native::{Call, Place};
use warpguard_device::{Backing, Dim3, KernelId, LaunchShape, pages};

const THREADS: u64 = 256;
const BLOCKS_PER_SM: u64 = 8;
const REPORT: u64 = LISTED_WORDS.start;
const LIST: u64 = REPORT + 64;
/// The most words that a pass can list.
const ROOM: u64 = (LISTED_WORDS.end - LIST) / 8;
/// The host reads each mirror in pieces of this size.
const PIECE: u64 = 4 << 20;
/// More than any GPU has.
const MOST_SMS: u64 = 1024;

/// The addresses of the words that a pass has listed; `None` if they were too many.
type Listed = Option<Vec<u64>>;

/// What a comparison has found.
#[derive(Debug, Default)]
pub struct Comparison {
    /// The addresses between which the mirrors differ, if they do.
    pub differs: Option<Range<u64>>,
    pub relocated: Vec<u64>,
}

/// Whether the second of two mirrors has run with pointers of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pointers {
    Shifted,
    Same,
}

pub struct Passes {
    compare: KernelId,
    find: KernelId,
    relocate: KernelId,
    mark_sms: KernelId,
    /// Where the passes run. They keep off an SM that is suspect.
    pub place: Place,
}

/// How much the upper half of a pointer grows from one mirror to another.
fn distance(from: u32, to: u32) -> u32 {
    (mirror(to).wrapping_sub(mirror(from)) >> 32) as u32
}

fn line(blocks: u64, threads: u64) -> LaunchShape {
    LaunchShape::new(Dim3::new(blocks as u32, 1, 1), Dim3::new(threads as u32, 1, 1))
}

impl Passes {
    pub fn compile(context: &Context) -> Result<Passes> {
        let device = context.device.native();
        device.map(LISTED_WORDS, Backing::Device)?;
        let module = warpguard_ptx::parse(include_str!("passes.ptx")).expect("the tests parse it");
        let [compare, find, relocate, mark_sms] =
            ["compare", "find", "relocate", "mark_sms"].map(|name| device.compile(&module, name));
        let (compare, find, relocate, mark_sms) = (compare?, find?, relocate?, mark_sms?);
        Ok(Passes { compare, find, relocate, mark_sms, place: Place::Anywhere })
    }

    fn run(
        &self,
        context: &Context,
        kernel: KernelId,
        shape: LaunchShape,
        words: &[u64],
    ) -> Result<()> {
        let params: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let call = Call { kernel, shape, cluster: None, params: &params };
        Ok(context.device.native().call(&call, self.place)?)
    }

    /// Starts `compare` or `find` on a range in two mirrors.
    fn start(
        &self,
        context: &Context,
        kernel: KernelId,
        range: &Range<u64>,
        mirrors: [u32; 2],
        [first, second]: &[Range<u64>; 2],
        delta: u32,
    ) -> Result<()> {
        let count = (range.end - range.start) / VECTOR;
        let most = BLOCKS_PER_SM * u64::from(context.device.info().sm_count);
        let [a, b] = mirrors.map(|mirror| locate(range.start, mirror));
        let windows =
            [first.start, first.end - first.start, second.start, second.end - second.start];
        let words = [&[a, b, count, range.start, REPORT, ROOM][..], &windows, &[delta.into()]];
        self.run(
            context,
            kernel,
            line(count.div_ceil(THREADS).clamp(1, most), THREADS),
            &words.concat(),
        )
    }

    /// Waits for the passes that were started. Returns where they found differences, and the words
    /// that they listed.
    fn take_report(&self, context: &Context) -> Result<(Option<Range<u64>>, Listed)> {
        let [low, high, count] = context.read_words(REPORT)?;
        if [low, high, count] != [0; 3] {
            context.device.fill(REPORT, LIST - REPORT, 0)?;
        }
        let list = (count <= ROOM).then(|| context.read(&(LIST..LIST + 8 * count))).transpose()?;
        let words =
            |bytes: Vec<u8>| bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok(((high != 0).then_some(!low..high), list.map(words)))
    }

    /// Compares these ranges of whole vectors in each pair of mirrors.
    pub fn compare(
        &self,
        context: &Context,
        ranges: &[Range<u64>],
        pairs: &[[u32; 2]],
        pointers: Pointers,
    ) -> Result<Comparison> {
        let (windows, mut found) = (Windows::of(&context.program.memory), Comparison::default());
        for (range, &[a, b]) in ranges.iter().flat_map(|r| pairs.iter().map(move |p| (r, p))) {
            let delta = if pointers == Pointers::Shifted { distance(a, b) } else { 0 };
            let upper = windows.upper_halves(a);
            if context.policy.vote == Vote::Device {
                self.start(context, self.compare, range, [a, b], &upper, delta)?;
                continue;
            }
            for start in range.clone().step_by(PIECE as usize) {
                let end = range.end.min(start + PIECE);
                let [first, second] =
                    [a, b].map(|k| context.read(&(start + mirror(k)..end + mirror(k))));
                found.add(start, &first?, &second?, &upper, delta);
            }
        }
        if context.policy.vote == Vote::Device {
            let everywhere = || ranges.first().zip(ranges.last()).map(|(a, b)| a.start..b.end);
            found = match self.take_report(context)? {
                (differs, Some(relocated)) => Comparison { differs, relocated },
                (_, None) => Comparison { differs: everywhere(), relocated: Vec::new() },
            };
        }
        // With several pairs, each has listed the word.
        found.relocated.sort_unstable();
        found.relocated.dedup();
        Ok(found)
    }

    /// The addresses of the words in the program's memory whose values lie in one of the windows;
    /// `None` if they are too many.
    pub fn find(&self, context: &Context, windows: &[Range<u64>; 2]) -> Result<Option<Vec<u64>>> {
        for range in context.program.memory.all() {
            self.start(context, self.find, &range, [0, 0], windows, 0)?;
        }
        Ok(self.take_report(context)?.1)
    }

    /// Makes the mirror `to` what `from` is, with the `relocated` words adjusted.
    pub fn rebuild(
        &self,
        context: &mut Context,
        to: u32,
        from: u32,
        relocated: &[u64],
    ) -> Result<()> {
        context.copy_mirror(&context.program.memory.all(), from, [to])?;
        for words in relocated.chunks(ROOM as usize) {
            let addresses = words.iter().flat_map(|&address| locate(address, to).to_le_bytes());
            context.device.write(LIST, &addresses.collect::<Vec<u8>>())?;
            let (count, delta) = (words.len() as u64, distance(from, to).into());
            self.run(
                context,
                self.relocate,
                line(count.div_ceil(THREADS), THREADS),
                &[LIST, count, delta],
            )?;
        }
        Ok(())
    }

    /// The SMs on which blocks run if they are given to a set.
    pub fn sms_of(&self, context: &Context, set: u32) -> Result<Vec<u32>> {
        let (device, params) = (context.device.native(), &LIST.to_le_bytes());
        let shape = line(4 * u64::from(device.info().sm_count), 32);
        device.fill(LIST, MOST_SMS, 0)?;
        device
            .call(&Call { kernel: self.mark_sms, shape, cluster: None, params }, Place::Set(set))?;
        let marks = context.read(&(LIST..LIST + MOST_SMS))?;
        Ok((0..).zip(marks).filter(|(_, mark)| *mark != 0).map(|(sm, _)| sm).collect())
    }
}

impl Comparison {
    /// Does on the host what the kernel `compare` does, for the bytes at `address` in two mirrors.
    fn add(
        &mut self,
        address: u64,
        first: &[u8],
        second: &[u8],
        upper: &[Range<u64>; 2],
        delta: u32,
    ) {
        if first == second {
            return;
        }
        let words =
            first.as_chunks().0.iter().zip(second.as_chunks().0).zip((address..).step_by(4));
        for ((a, b), at) in words.filter(|((a, b), _)| a != b) {
            let [a, b] = [*a, *b].map(u32::from_le_bytes);
            if b.wrapping_sub(a) == delta && upper.iter().any(|window| window.contains(&a.into())) {
                self.relocated.push(at);
            } else {
                let vector = at / VECTOR * VECTOR;
                let known = self.differs.take().unwrap_or(vector..vector);
                self.differs = Some(known.start.min(vector)..known.end.max(vector + VECTOR));
            }
        }
    }
}

/// The address and the hash of each page of the program's own memory.
pub fn page_hashes(context: &Context) -> Result<Vec<(u64, u64)>> {
    let mut all = Vec::new();
    for Range { start, end } in context.program.memory.all() {
        let hashes = context.device.hash_pages(start, end - start)?;
        all.extend((start..).step_by(PAGE as usize).zip(hashes));
    }
    Ok(all)
}

/// One hash of all the program's own memory.
pub fn digest(context: &Context) -> Result<u64> {
    let hashes = page_hashes(context)?.into_iter();
    Ok(hashes.fold(0, |sum, (address, hash)| sum.wrapping_add(pages::mix(address, hash))))
}

/// Whether the first two mirrors differ within this range only as the policy's tolerance allows.
pub fn is_tolerable(context: &Context, differs: &Range<u64>) -> Result<bool> {
    let tolerance = context.policy.tolerance;
    for range in context.program.memory.all() {
        let (start, end) = (range.start.max(differs.start), range.end.min(differs.end));
        let hashes = |k| context.device.hash_pages(start + mirror(k), end.saturating_sub(start));
        let pages = (start..).step_by(PAGE as usize).zip(hashes(0)?.into_iter().zip(hashes(1)?));
        let differing: Vec<u64> = pages.filter(|(_, (a, b))| a != b).map(|(at, _)| at).collect();
        let runs = differing.chunk_by(|a, b| a + PAGE == *b);
        for run in runs.flat_map(|run| run.chunks((PIECE / PAGE) as usize)) {
            let part = run[0]..end.min(run[run.len() - 1] + PAGE);
            let (a, b) = (
                context.read(&part)?,
                context.read(&(part.start + mirror(1)..part.end + mirror(1)))?,
            );
            let is_near = |found, right| {
                tolerance.compare_stored(found, right, tolerance.dtype, true).intolerable == 0
            };
            if !is_near(&a, &b) || !is_near(&b, &a) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    #[test]
    fn ptxas_takes_the_passes() {
        warpguard_testkit::assemble(include_str!("passes.ptx"), "sm_75").unwrap();
    }
}

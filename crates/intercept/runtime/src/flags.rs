//! Lets black boxes use small buffers of mapped host memory without making the host wait.
//!
//! cuDNN gives many kernels the address of such a *flag*, in which they would report an error. A
//! launch that can reach the host's memory has to be waited for and voted on. So a black box gets the
//! address of a *copy* in device memory instead. What the host has written is sent there before each
//! launch, and what kernels have written is fetched when the host waits.
//!
//! Only a plain use is treated so: a structure among the parameters points to the flag's start. Any
//! other pointer to it or near it makes it ordinary shared memory.
//!
//! A host may also poll a flag. So the first launches of each kernel are followed by a fetch, and so
//! are all launches once a kernel has changed any flag. A restart must fetch at the same calls, and a
//! structure's padding may hold any stale pointer, so none of this depends on the parameters.

use crate::reach::{NEAR, words};
use crate::shadows::{both_wrote, changes, merge};
use crate::{Kernel, Kind, Pointer, Result, Runtime, Stop};
use std::collections::{BTreeMap, HashMap};
use warpguard_recording::Op;

/// The most bytes of a flag.
const LARGEST: u64 = 8;
/// How many launches of each kernel are followed by a fetch.
const FETCHED_LAUNCHES: u32 = 8;

#[derive(Default)]
pub struct Flags {
    /// By the address of the host's buffer. A flag gets its copy at the next launch of a black box.
    all: BTreeMap<u64, Option<FlagCopy>>,
    /// A launch since the last fetch may have changed a copy.
    is_pending: bool,
    has_changed: bool,
    /// The launches of each kernel since there is a copy.
    launches: HashMap<u64, u32>,
}

struct FlagCopy {
    address: u64,
    /// What the flag and its copy held when they last agreed.
    agreed: Vec<u8>,
}

impl Flags {
    fn copies(&self) -> impl Iterator<Item = (u64, &FlagCopy)> {
        self.all.iter().filter_map(|(host, copy)| Some((*host, copy.as_ref()?)))
    }
}

impl Runtime {
    /// Takes a buffer that the program has mapped as a flag, if it is small enough and black boxes are
    /// supervised. Returns whether it has.
    pub(crate) fn add_flag(&mut self, buffer: Pointer) -> Result<bool> {
        let is_hidden = self.journal.view.hidden.contains_key(&buffer.start);
        let is_flag = is_hidden
            && buffer.len <= LARGEST
            && !self.hints.everything
            && self.takes_native_state()?;
        if is_flag {
            self.flags.all.entry(buffer.start).or_default();
        }
        Ok(is_flag)
    }

    /// Frees the copy of the flag at `address`, if there is one.
    pub(crate) fn remove_flag(&mut self, address: u64) -> Result<()> {
        let Some(Some(copy)) = self.flags.all.remove(&address) else { return Ok(()) };
        self.generation += 1;
        self.release(copy.address)
    }

    /// A kernel's parameters with the addresses of copies in place of those of flags, if they have any.
    /// A flag that no black box has come after is meant for other kernels, and is shared with them.
    pub(crate) fn redirect_to_flag_copies(
        &mut self,
        kernel: &Kernel,
        params: &[u8],
    ) -> Result<Option<Vec<u8>>> {
        let (is_black_box, mut redirected, mut next) = (kernel.definition().is_err(), None, 0);
        while let Some((&start, copy)) = self.flags.all.range(next..).next() {
            next = start + 1;
            let address = match copy {
                _ if !self.journal.view.hidden.contains_key(&start) => continue,
                Some(_) if !is_black_box => continue,
                Some(copy) => copy.address,
                None if is_black_box => self.add_flag_copy(start)?,
                None => {
                    self.expose(start)?;
                    continue;
                }
            };
            let near = || {
                words(0, params)
                    .zip((0..).step_by(8))
                    .filter(|(word, _)| word.abs_diff(start) < NEAR)
            };
            let is_alone =
                |at: usize| kernel.signature().is_some_and(|found| found.params.contains(&(at, 8)));
            if near().any(|(word, at)| word != start || is_alone(at)) {
                self.expose(start)?;
                continue;
            }
            for (_, at) in near() {
                redirected.get_or_insert_with(|| params.to_vec())[at..at + 8]
                    .copy_from_slice(&address.to_le_bytes());
            }
        }
        Ok(redirected)
    }

    fn add_flag_copy(&mut self, flag: u64) -> Result<u64> {
        let len = self.host.pointer(flag).map_or(0, |buffer| buffer.len);
        let address = self.claim(len, Kind::Device)?;
        self.flags.all.insert(flag, Some(FlagCopy { address, agreed: vec![0; len as usize] }));
        Ok(address)
    }

    /// Fails if the host has read the address of a copy, which it would take for that of the flag.
    pub(crate) fn require_no_flag_copy_in(&self, address: u64, data: &[u8]) -> Result<()> {
        if self
            .flags
            .copies()
            .any(|(_, copy)| words(address, data).any(|word| word == copy.address))
        {
            let why = "the host reads back a pointer to a few bytes of mapped memory, for which kernels \
                       without PTX were given a copy; set WARPGUARD_SHARE_PINNED=1";
            return Err(Stop::Refused(why.into()).into());
        }
        Ok(())
    }

    /// Writes to the copies what the host has written to the flags.
    pub(crate) fn send_flags(&mut self) -> Result<()> {
        let mut writes = Vec::new();
        for (&host, copy) in &mut self.flags.all {
            let Some(FlagCopy { address, agreed }) = copy else { continue };
            // SAFETY: the flag is a live allocation of that length.
            let now = unsafe { std::slice::from_raw_parts(host as *const u8, agreed.len()) };
            for run in changes(now, agreed, 0, |at| at..at + 1) {
                agreed[run.clone()].copy_from_slice(&now[run.clone()]);
                writes.push((*address + run.start as u64, agreed[run].to_vec()));
            }
        }
        writes.iter().try_for_each(|(address, data)| {
            self.journal.apply(&Op::Write { address: *address, data })
        })
    }

    /// Comes after each launch, since any kernel may follow a stored pointer to a copy. `kernel` is
    /// `None` for a whole graph.
    pub(crate) fn flags_may_change(&mut self, kernel: Option<&Kernel>) -> Result<()> {
        self.flags.is_pending = self.flags.all.values().any(Option::is_some);
        let is_new = kernel.filter(|_| self.flags.is_pending).is_some_and(|kernel| {
            let launches = self.flags.launches.entry(kernel.id).or_default();
            *launches = launches.saturating_add(1);
            *launches <= FETCHED_LAUNCHES
        });
        if is_new || self.flags.has_changed { self.fetch_flags() } else { Ok(()) }
    }

    /// Writes to the flags what kernels have written to the copies.
    pub(crate) fn fetch_flags(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.flags.is_pending) {
            return Ok(());
        }
        for (&host, copy) in &mut self.flags.all {
            let Some(FlagCopy { address, agreed }) = copy else { continue };
            let mut now = agreed.clone();
            self.journal.read(*address, &mut now)?;
            self.flags.has_changed |= now != *agreed;
            // SAFETY: the flag is a live allocation of that length.
            unsafe { merge(host, &now, agreed) }.map_err(|at| both_wrote(host + at as u64))?;
            *agreed = now;
        }
        Ok(())
    }

    /// Fetches the flags if `address` lies in one, before it is used in another way than by a black box.
    pub(crate) fn fetch_flag_at(&mut self, address: u64) -> Result<()> {
        let is_in =
            |(host, copy): (u64, &FlagCopy)| address.wrapping_sub(host) < copy.agreed.len() as u64;
        if self.flags.copies().any(is_in) { self.fetch_flags() } else { Ok(()) }
    }

    /// Whether a kernel has changed a flag, and the host will see that only after its next wait.
    pub fn has_unfetched_flag(&self) -> bool {
        let has_changed = |(_, copy): (u64, &FlagCopy)| {
            let mut now = copy.agreed.clone();
            self.journal.device().read(copy.address, &mut now).is_ok() && now != copy.agreed
        };
        self.flags.is_pending && self.flags.copies().any(has_changed)
    }
}

//! Sets of SMs, each a green context with one stream, and the order between those streams and the
//! device's main one.
//!
//! Work in different mirrors needs no order, so the sets' streams run freely for as long as nothing
//! else comes. They *fork* from the main stream before their first work, and *join* it before any
//! other operation.

use crate::driver::{Driver, Failure, Handle};
use crate::session::{NO_TIMING, NON_BLOCKING};
use cudarc::driver::sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
use cudarc::driver::sys::{CUdevResource, CUgreenCtxCreate_flags};
use std::collections::HashMap;

/// The fewest SMs in a group. With smaller groups, no set could run clusters of 8 blocks.
const GROUP: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Set {
    context: Handle,
    pub stream: Handle,
    /// Orders the stream after the main one, and the main one after it.
    event: Handle,
    pub sms: u32,
}

/// One group of SMs, as the driver describes it.
#[derive(Clone, Copy)]
struct Group(CUdevResource);

// SAFETY: the description is plain data.
unsafe impl Send for Group {}

impl Group {
    fn empty() -> Group {
        // SAFETY: all fields are integers, and 0 is the type of an invalid resource.
        Group(unsafe { std::mem::zeroed() })
    }

    fn sms(&self) -> u32 {
        // SAFETY: both forms of the union are integers.
        unsafe { self.0.__bindgen_anon_1.sm.smCount }
    }
}

/// All methods need the device's context to be current.
#[derive(Default)]
pub struct Sets {
    /// `None` until they are needed, and empty if the GPU can't be divided.
    groups: Option<Vec<Group>>,
    /// Each set so far, by its groups.
    known: HashMap<Vec<u32>, Set>,
    /// The groups of each set that calls now refer to, and that set.
    pub chosen: Vec<(Vec<u32>, Set)>,
    /// Whether all chosen sets have forked from the main stream.
    is_forked: bool,
}

fn split(driver: &Driver, gpu: i32) -> Result<Vec<Group>, Failure> {
    let [mut all, mut rest] = [Group::empty(); 2];
    // SAFETY: these only write their results, and `groups` has room for `count`.
    unsafe {
        driver.cuDeviceGetDevResource(gpu, &mut all.0, CU_DEV_RESOURCE_TYPE_SM as i32)?;
        let mut count = all.sms() / GROUP;
        let mut groups = vec![Group::empty().0; count as usize];
        let list = groups.as_mut_ptr();
        driver.cuDevSmResourceSplitByCount(list, &mut count, &all.0, &mut rest.0, 0, GROUP)?;
        let groups = groups.into_iter().take(count as usize).map(Group);
        Ok(groups.chain(Some(rest).filter(|rest| rest.sms() > 0)).collect())
    }
}

impl Sets {
    pub fn group_count(&mut self, driver: &Driver, gpu: i32) -> u32 {
        self.groups.get_or_insert_with(|| split(driver, gpu).unwrap_or_default()).len() as u32
    }

    /// The set of these groups, which must exist.
    pub fn get(&mut self, driver: &Driver, gpu: i32, groups: &[u32]) -> Result<Set, Failure> {
        if let Some(set) = self.known.get(groups) {
            return Ok(*set);
        }
        let all = self.groups.as_deref().unwrap_or_default();
        let mut parts: Vec<_> = groups.iter().map(|&group| all[group as usize].0).collect();
        let sms = parts.iter().map(|part| Group(*part).sms()).sum();
        let (mut set, mut description) = (Set { context: 0, stream: 0, event: 0, sms }, 0);
        let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
        // SAFETY: these only write their results, and the count is that of the list.
        unsafe {
            let count = parts.len() as u32;
            driver.cuDevResourceGenerateDesc(&mut description, parts.as_mut_ptr(), count)?;
            driver.cuGreenCtxCreate(&mut set.context, description, gpu, flags)?;
            driver.cuGreenCtxStreamCreate(&mut set.stream, set.context, NON_BLOCKING, 0)?;
            driver.cuEventCreate(&mut set.event, NO_TIMING)?;
        }
        self.known.insert(groups.to_vec(), set);
        Ok(set)
    }

    /// The stream of the set with this mirror's number, if the sets have forked.
    pub fn forked(&self, mirror: u32) -> Option<Handle> {
        self.chosen.get(mirror as usize).filter(|_| self.is_forked).map(|(_, set)| set.stream)
    }

    pub fn fork(&mut self, driver: &Driver, main: Handle) -> Result<(), Failure> {
        if std::mem::replace(&mut self.is_forked, true) {
            return Ok(());
        }
        self.chosen.iter().try_for_each(|(_, set)| set.order(driver, main, set.stream))
    }

    pub fn join(&mut self, driver: &Driver, main: Handle) -> Result<(), Failure> {
        if !std::mem::take(&mut self.is_forked) {
            return Ok(());
        }
        self.chosen.iter().try_for_each(|(_, set)| set.order(driver, set.stream, main))
    }

    /// Frees the sets, whose work must have ended.
    pub fn close(&mut self, driver: &Driver) {
        for (_, set) in self.known.drain() {
            // SAFETY: the handles are ours, and nothing uses them any more.
            unsafe {
                let _ = driver.cuEventDestroy_v2(set.event);
                let _ = driver.cuStreamDestroy_v2(set.stream);
                let _ = driver.cuGreenCtxDestroy(set.context);
            }
        }
    }
}

impl Set {
    /// Makes the later work on the stream `then` wait for the work so far on `first`.
    pub fn order(&self, driver: &Driver, first: Handle, then: Handle) -> Result<(), Failure> {
        // SAFETY: the streams and the event are ours.
        unsafe {
            driver.cuEventRecord(self.event, first)?;
            driver.cuStreamWaitEvent(then, self.event, 0)
        }
    }
}

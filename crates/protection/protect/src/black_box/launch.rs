//! One launch of a black box, kept so that it can be run in any mirror, now or again.

use super::pointers::{self, locate, word_at};
use crate::context::Context;
use crate::{Error, Result};
use std::sync::Arc;
use warpguard_device::capture_output::capture;
use warpguard_device::layout::{ORIGIN, mirror};
use warpguard_device::native::{Call, Place};
use warpguard_device::{self as device, KernelId, LaunchShape};
use warpguard_runtime::{Variable, Variables};

const TABLE: &str = "it may follow a pointer that is stored in memory";

#[derive(Clone)]
pub struct BoxLaunch {
    /// The kernel's key in the protector.
    pub key: u32,
    /// Its place among the program's launches, from 0.
    pub number: u64,
    pub kernel: KernelId,
    pub shape: LaunchShape,
    pub cluster: Option<[u32; 3]>,
    pub params: Vec<u8>,
    /// The offsets of the pointers in `params`.
    pub pointers: Vec<u16>,
    pub variables: Vec<Arc<Variables>>,
    pub prints: bool,
    /// Why it can't be shifted, whatever memory holds.
    pub unshiftable: Option<&'static str>,
    /// It gets all SMs, and not only its replica's set.
    pub needs_all_sms: bool,
}

impl BoxLaunch {
    /// The call for the program's own pointers.
    pub fn call(&self) -> Call<'_> {
        Call { kernel: self.kernel, shape: self.shape, cluster: self.cluster, params: &self.params }
    }

    pub fn pointer_values(&self) -> impl Iterator<Item = u64> {
        self.pointers.iter().map(|&offset| word_at(&self.params, offset))
    }

    pub fn points_to_host_memory(&self) -> bool {
        self.pointer_values().any(|pointer| pointer < ORIGIN)
    }

    /// Why it must run at the program's own addresses, given these tables.
    pub fn why_repeated(&self, tables: &pointers::Tables) -> Option<&'static str> {
        let copies = self.variables.iter().map(|variables| variables.copies().0);
        let reaches_table = || self.pointer_values().chain(copies).any(|at| tables.holds(at));
        self.unshiftable.or_else(|| reaches_table().then_some(TABLE))
    }

    /// Its parameters for a mirror.
    pub fn params_in(&self, mirror: u32) -> Vec<u8> {
        let mut params = self.params.clone();
        for (&offset, pointer) in self.pointers.iter().zip(self.pointer_values()) {
            // Mirrors differ only in the upper half, and the lower may overlap another pointer.
            let upper = (locate(pointer, mirror) >> 32) as u32;
            params[usize::from(offset) + 4..][..4].copy_from_slice(&upper.to_le_bytes());
        }
        params
    }

    /// Starts it in a mirror.
    pub fn start(&self, context: &Context, mirror: u32, place: Place) -> device::Result<()> {
        let place = if self.needs_all_sms { Place::Anywhere } else { place };
        context
            .device
            .native()
            .call(&Call { params: &self.params_in(mirror), ..self.call() }, place)
    }

    /// The variables that it is likely to write. The device has one of each for all replicas.
    fn state(&self) -> impl Iterator<Item = &Variable> {
        self.variables.iter().flat_map(|variables| variables.state())
    }

    /// Starts one replica with those variables set from its own mirror, to which they then go back.
    /// Before and after, they have the first replica's values.
    pub fn start_alone(&self, context: &Context, replica: u32, place: Place) -> device::Result<()> {
        if replica == 0 {
            return self.start(context, 0, place);
        }
        let (device, offset) = (context.device.native(), mirror(replica));
        let save = |at| device.copy_variables(&mut self.state().map(|variable| variable.save(at)));
        let load = |at| device.copy_variables(&mut self.state().map(|variable| variable.load(at)));
        save(0).and_then(|()| load(offset))?;
        self.start(context, replica, place)?;
        save(offset).and_then(|()| load(0))
    }

    /// Starts its shifted replicas. They run side by side, unless they may write the same variables.
    pub fn start_shifted(&self, context: &Context, copies: u32) -> device::Result<()> {
        match self.state().next() {
            Some(_) => {
                (0..copies).rev().try_for_each(|k| self.start_alone(context, k, Place::Set(k)))
            }
            None => (0..copies).try_for_each(|k| self.start(context, k, Place::Mirror(k))),
        }
    }

    /// Calls `start`, and returns what the kernel prints in place of showing it.
    pub fn quietly<T>(
        &self,
        context: &Context,
        start: impl FnOnce() -> device::Result<T>,
    ) -> Result<(T, Vec<u8>)> {
        if !self.prints {
            return Ok((start()?, Vec::new()));
        }
        context.device.synchronize()?;
        let (result, text) =
            capture(|| start().and_then(|value| context.device.synchronize().map(|()| value)));
        // What a kernel prints before it fails is often the reason.
        result
            .inspect_err(|_| device::printf::write_stdout(&text))
            .map(|value| (value, text))
            .map_err(Error::Device)
    }
}

//! One protected launch, as it has been planned.
//!
//! It is kept until its epoch ends, so that a retry can run it again. Replicas *share their inputs*
//! under the sphere `outputs`.

use super::tolerance::BufferTolerance;
use crate::memory::Layout;
use crate::{Build, Error};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::{self as device, LaunchShape};
use warpguard_passes::replicate::ReplicaParams;

/// All that it takes to run the replicas of one launch, now or again.
#[derive(Clone)]
pub struct ReplicatedLaunch {
    pub name: Arc<str>,
    pub copies: u32,
    pub build: Arc<Build>,
    pub params: Vec<u8>,
    /// The rounds run one after another.
    pub rounds: Arc<[Round]>,
    /// The blocks of each replica and their threads, as the audit and fault IDs count them.
    pub blocks: u64,
    pub threads: u64,
    /// For the audit's log: the blocks that earlier slices of the launch have run.
    pub first_block: u64,
    /// Its scheme promises different SMs and staggered starts.
    pub guarantees_diversity: bool,
    /// The SMs of each copy are recorded, so that a mismatch can be traced to them.
    pub traces_mismatch_to_sms: bool,
    /// If it shares its inputs, the buffers that it writes.
    pub outputs: Option<Vec<Range<u64>>>,
    pub tolerance: Option<BufferTolerance>,
    pub prints: bool,
    /// The kernel watches other blocks, which may explain a mismatch.
    pub polls: bool,
}

/// Launches that may run at the same time.
pub struct Round {
    pub launches: Vec<(LaunchShape, ReplicaParams)>,
    pub on_cpu: bool,
}

pub type ShapeAndParams = (LaunchShape, Vec<u8>);

impl ReplicatedLaunch {
    /// The memory that its replicas have copies of.
    pub fn scope(&self, memory: &Layout) -> Vec<Range<u64>> {
        self.outputs.clone().unwrap_or_else(|| memory.all())
    }

    /// The shape and parameter bytes of each of the round's launches. `complete` fills in the
    /// parameters that are known only now. The result reuses the allocations of `spare`.
    pub fn launches(
        &self,
        round: &Round,
        complete: impl Fn(&ReplicaParams) -> ReplicaParams,
        mut spare: Vec<ShapeAndParams>,
    ) -> Vec<ShapeAndParams> {
        spare.resize_with(round.launches.len(), || (round.launches[0].0, Vec::new()));
        for ((shape, params), (planned_shape, replica)) in spare.iter_mut().zip(&round.launches) {
            *shape = *planned_shape;
            params.clone_from(&self.params);
            complete(replica).append(params, self.outputs.as_deref().unwrap_or_default());
        }
        spare
    }

    /// Adds a remedy to the error of a device that lacks what the replicas need.
    pub fn explain(&self, round: &Round, error: device::Error) -> Error {
        let (name, remedy) = (&self.name, if round.on_cpu { "auto" } else { "serial" });
        match error {
            device::Error::Unsupported(why) | device::Error::InvalidLaunch(why) => Error::Refused(
                format!("the replicas of `{name}` can't run: {why}. Try `--scheme {remedy}`"),
            ),
            other => other.into(),
        }
    }
}

//! Sets of SMs and captured graphs on the CPU device.

use crate::machine::SM_COUNT;
use crate::{CpuDevice, State, find};
use std::sync::Arc;
use warpguard_device::native::{Call, GraphId, Loader, Occupancy, Place, VariableCopy};
use warpguard_device::{Device, Error, FaultKind, KernelId, LaunchShape, NativeDevice, Result};

/// As on an H100, the SMs come in groups of 8, and the last group also has the rest.
const GROUP: u32 = 8;
const GROUPS: u32 = SM_COUNT / GROUP;

#[derive(Default)]
pub struct NativeState {
    /// The SMs of each set.
    sets: Vec<Arc<[u32]>>,
    /// The work so far of the graph that is being captured.
    captured: Option<Vec<Work>>,
    graphs: Vec<Vec<Work>>,
    /// The first error of a call for which hardware would have ended the context.
    fault: Option<FaultKind>,
}

/// An operation that can be part of a graph.
#[derive(Clone)]
pub enum Work {
    /// With no `sms`, the launch runs on all.
    Launch {
        kernel: KernelId,
        shape: LaunchShape,
        params: Vec<u8>,
        sms: Arc<[u32]>,
    },
    Copy {
        to: u64,
        from: u64,
        len: u64,
    },
    Fill {
        address: u64,
        len: u64,
        pattern: u32,
    },
}

impl State {
    /// Does the work, or adds it to the graph that is being captured.
    pub(crate) fn submit(&mut self, work: Work) -> Result<()> {
        if let Some(captured) = &mut self.native.captured {
            captured.push(work);
            return Ok(());
        }
        let outcome = match work {
            Work::Copy { to, from, len } => self.memory.copy(to, from, len),
            Work::Fill { address, len, pattern } => self.memory.fill(address, len, pattern),
            Work::Launch { kernel, shape, params, sms } => {
                self.run_on(kernel, &shape, &params, &sms).and_then(|has_ended| {
                    let message =
                        || "a kernel's blocks wait for more blocks than its SMs hold".into();
                    has_ended.then_some(()).ok_or_else(|| Error::Fault {
                        kind: FaultKind::Deadlock,
                        message: message(),
                    })
                })
            }
        };
        if let Err(Error::Fault { kind, .. }) = outcome {
            self.native.fault.get_or_insert(kind);
        }
        outcome
    }

    /// Runs a launch, and returns whether these SMs were enough for it.
    fn run_on(
        &mut self,
        kernel: KernelId,
        shape: &LaunchShape,
        params: &[u8],
        sms: &[u32],
    ) -> Result<bool> {
        let program = find(&mut self.kernels, kernel)?;
        self.executor.launch(program, &mut self.memory, shape, params, sms)
    }

    fn set(&self, set: u32) -> Result<Arc<[u32]>> {
        let none = || Error::Failed(format!("the device has no set {set} of SMs"));
        self.native.sets.get(set as usize).cloned().ok_or_else(none)
    }
}

impl NativeDevice for CpuDevice {
    fn groups(&self) -> u32 {
        GROUPS
    }

    fn divide(&self, sets: &[Vec<u32>]) -> Result<Vec<u32>> {
        let sms = |groups: &Vec<u32>| {
            (0..SM_COUNT).filter(|sm| groups.contains(&(sm / GROUP).min(GROUPS - 1))).collect()
        };
        let chosen = &mut self.state().native.sets;
        *chosen = sets.iter().map(sms).collect();
        Ok(chosen.iter().map(|sms| sms.len() as u32).collect())
    }

    fn call(&self, &Call { kernel, shape, cluster, params }: &Call, place: Place) -> Result<()> {
        if cluster.is_some() {
            return Err(Error::Unsupported("the CPU device has no clusters".into()));
        }
        let mut state = self.state();
        let sms = match place {
            Place::Anywhere => Arc::default(),
            Place::Set(set) | Place::Mirror(set) => state.set(set)?,
        };
        state.submit(Work::Launch { kernel, shape, params: params.into(), sms })
    }

    fn occupancy(&self, call: &Call) -> Result<Occupancy> {
        Ok(Occupancy { resident: self.resources(call.kernel, &call.shape)?.resident, cluster: 1 })
    }

    /// This device sees when all blocks are waiting, so it needs no limit on time.
    fn ends_on_set(&self, call: &Call, set: u32, _patience: u64) -> Result<bool> {
        let mut state = self.state();
        let sms = state.set(set)?;
        state.run_on(call.kernel, &call.shape, call.params, &sms)
    }

    fn copy_variables(&self, mut copies: &mut dyn Iterator<Item = VariableCopy>) -> Result<()> {
        (&mut copies).try_for_each(|copy| self.copy(copy.to, copy.from, copy.len))
    }

    fn read_variable(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.read(address, data)
    }

    fn fault(&self) -> Option<FaultKind> {
        self.state().native.fault
    }

    fn loader(&self) -> Option<&dyn Loader> {
        None
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<GraphId> {
        self.state().native.captured = Some(Vec::new());
        let outcome = work();
        let native = &mut self.state().native;
        let captured = native.captured.take().unwrap_or_default();
        outcome?;
        native.graphs.push(captured);
        Ok(GraphId(native.graphs.len() as u32 - 1))
    }

    fn launch_graph(&self, graph: GraphId) -> Result<()> {
        let mut state = self.state();
        let work = state.native.graphs[graph.0 as usize].clone();
        work.into_iter().try_for_each(|work| state.submit(work))
    }

    fn free_graph(&self, graph: GraphId) {
        self.state().native.graphs[graph.0 as usize] = Vec::new();
    }
}

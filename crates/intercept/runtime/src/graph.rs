//! Launches a sequence of kernels, copies and fills as one graph.
//!
//! The program's graph first runs step by step, as if the program had made each call itself. That
//! loads, checks and logs everything once, and the runtime keeps the steps. At later launches the
//! supervisor may take them as a whole, or ask for them one by one again.

use crate::{BlackBox, BlackBoxUse, Code, Kernel, Launch, Launched, Native, Ptx, Result, Runtime};
use crate::{Stream, Variables};
use std::sync::{Arc, Weak};
use warpguard_device::layout::ORIGIN;
use warpguard_device::native::{Call, GraphId, Place, is_capturable};
use warpguard_device::{self as device, Device, KernelId, LaunchShape};
use warpguard_passes::{Prepared, Watch};
use warpguard_recording::Op;

/// The steps of a graph, in an order that respects its dependencies.
pub struct Graph {
    pub steps: Vec<GraphStep>,
    /// The runtime's generation in which the steps hold.
    generation: u64,
    /// How its kernels with PTX are watched.
    watch: Option<Watch>,
}

pub enum GraphStep {
    Launch(StoredLaunch),
    /// A copy or a fill within device memory.
    Change(Op<&'static [u8]>),
}

/// A [`Launch`] that owns its parts.
pub struct StoredLaunch {
    code: StoredCode,
    shape: LaunchShape,
    params: Vec<u8>,
    stack_limit: u32,
}

enum StoredCode {
    /// `build` is its ID in the runtime's view of the device.
    Ptx {
        id: u32,
        prepared: Arc<Prepared>,
        is_stateless: bool,
        build: KernelId,
        counter: usize,
    },
    BlackBox {
        kernel: Arc<BlackBox>,
        cluster: Option<[u32; 3]>,
        variables: Vec<Arc<Variables>>,
    },
}

impl StoredLaunch {
    pub fn launch(&self) -> Launch<'_> {
        let code = match &self.code {
            &StoredCode::Ptx { id, ref prepared, is_stateless, .. } => {
                Code::Ptx(Ptx { id, prepared, is_stateless })
            }
            StoredCode::BlackBox { kernel, cluster, variables } => {
                let usage = BlackBoxUse {
                    kernel,
                    cluster: *cluster,
                    variables,
                    unmodelled: None,
                    may_read_textures: false,
                    may_write_surface: false,
                    can_be_replayed: false,
                    reaches_registered_memory: false,
                };
                Code::Native(Native { name: &kernel.name, black_box: Some(usage) })
            }
        };
        let StoredLaunch { shape, ref params, stack_limit, .. } = *self;
        Launch { code, shape, params, stream: Stream::default(), stack_limit }
    }
}

impl Graph {
    pub fn launches(&self) -> impl Iterator<Item = Launch<'_>> {
        self.stored_launches().map(StoredLaunch::launch)
    }

    fn stored_launches(&self) -> impl Iterator<Item = &StoredLaunch> {
        self.steps.iter().filter_map(|step| match step {
            GraphStep::Launch(launch) => Some(launch),
            GraphStep::Change(_) => None,
        })
    }
}

/// Something for each graph that still exists.
pub struct PerGraph<T>(Vec<(Weak<Graph>, T)>);

impl<T> Default for PerGraph<T> {
    fn default() -> Self {
        PerGraph(Vec::new())
    }
}

impl<T> PerGraph<T> {
    pub fn get(&self, graph: &Arc<Graph>) -> Option<&T> {
        let found = self.0.iter().find(|(known, _)| known.as_ptr() == Arc::as_ptr(graph));
        found.map(|(_, value)| value)
    }

    /// Adds a graph's value. Returns its earlier one, and those of the graphs that are gone.
    pub fn insert(&mut self, graph: &Arc<Graph>, value: T) -> Vec<T> {
        let is_obsolete = |(known, _): &mut (Weak<Graph>, T)| {
            known.strong_count() == 0 || known.as_ptr() == Arc::as_ptr(graph)
        };
        let obsolete = self.0.extract_if(.., is_obsolete).map(|(_, value)| value).collect();
        self.0.push((Arc::downgrade(graph), value));
        obsolete
    }
}

#[derive(Default)]
pub struct Graphs {
    /// The steps so far of the graph that is running step by step; `None` if there is none, or it
    /// can't be launched as a whole.
    steps: Option<Vec<GraphStep>>,
    /// The device's graph for each that has been launched without protection.
    pub plain: PerGraph<GraphId>,
}

impl Runtime {
    /// Runs a graph step by step: `run` must make a call for each step. Returns the graph for later
    /// launches, unless it has a step that only works by itself.
    pub fn run_graph_steps(
        &mut self,
        run: impl FnOnce(&mut Runtime) -> Result<()>,
    ) -> Result<Option<Arc<Graph>>> {
        let tell = |runtime: &mut Runtime, is_in_graph| {
            runtime.journal.with_supervisor(|supervisor, _| {
                supervisor.set_in_graph(is_in_graph);
                Ok(())
            })
        };
        tell(self, true)?;
        self.graphs.steps = Some(Vec::new());
        let (generation, outcome) = (self.generation, run(self));
        let steps = self.graphs.steps.take();
        outcome.and(tell(self, false))?;
        let watch = self.journal.view.watch();
        Ok(steps.map(|steps| Arc::new(Graph { steps, generation, watch })))
    }

    /// Whether the graph's steps still say what its calls would do.
    pub fn is_current(&self, graph: &Graph) -> bool {
        (graph.generation, graph.watch) == (self.generation, self.journal.view.watch())
    }

    /// Launches a graph as a whole. Returns `false`, and does nothing, if it must run step by step.
    pub fn launch_graph(&mut self, graph: &Arc<Graph>) -> Result<bool> {
        let is_simple = self.host.shadows.is_empty() && !self.host.has_registrations();
        if !is_simple || !self.is_current(graph) {
            return Ok(false);
        }
        self.send_flags()?;
        let launched = self
            .journal
            .with_supervisor(|supervisor, state| supervisor.launch_graph(state, graph))?;
        let Some(launched) = launched else { return Ok(false) };
        if launched != Launched::BySupervisor {
            self.launch_plain_graph(graph)?;
        }
        for launch in graph.stored_launches() {
            self.journal.platform.count(match &launch.code {
                StoredCode::Ptx { counter, .. } => *counter,
                StoredCode::BlackBox { kernel, .. } => {
                    kernel.counters[usize::from(launched == Launched::LeftToRuntime)]
                }
            });
        }
        self.leave_running()?;
        self.flags_may_change(None).map(|()| true)
    }

    fn launch_plain_graph(&mut self, graph: &Arc<Graph>) -> device::Result<()> {
        let (device, view) = (self.journal.platform.device().native(), &self.journal.view);
        view.begin_launch(graph.watch)?;
        if let Some(id) = self.graphs.plain.get(graph) {
            return device.launch_graph(*id);
        }
        let kernel = |launch: &StoredLaunch| match &launch.code {
            StoredCode::Ptx { build, .. } => Ok((view.build(*build, graph.watch)?, None)),
            StoredCode::BlackBox { kernel, cluster, .. } => Ok((kernel.kernel, *cluster)),
        };
        let kernels = graph.stored_launches().map(kernel).collect::<device::Result<Vec<_>>>()?;
        let mut kernels = kernels.into_iter();
        let id = device.capture(&mut || {
            graph.steps.iter().try_for_each(|step| match step {
                GraphStep::Change(op) => op.store(device as &dyn Device),
                GraphStep::Launch(StoredLaunch { shape, params, .. }) => {
                    let (kernel, cluster) = kernels.next().expect("each launch has a kernel");
                    device.call(&Call { kernel, shape: *shape, cluster, params }, Place::Anywhere)
                }
            })
        })?;
        self.graphs.plain.insert(graph, id).into_iter().for_each(|old| device.free_graph(old));
        device.launch_graph(id)
    }

    pub(crate) fn graph_is_not_capturable(&mut self) {
        self.graphs.steps = None;
    }

    /// Keeps a launch as a step, if a graph is running. `ptx` is given for a covered launch.
    pub(crate) fn note_graph_launch(
        &mut self,
        launch: Launch,
        ptx: Option<(&Kernel, &Arc<Prepared>)>,
        needs_wait: bool,
    ) {
        if self.graphs.steps.is_none() {
            return;
        }
        let code = match (launch.code, ptx) {
            _ if needs_wait => None,
            (Code::Native(Native { black_box, .. }), _) => black_box.map(|usage| {
                let (kernel, variables) = (usage.kernel.clone(), usage.variables.to_vec());
                StoredCode::BlackBox { kernel, cluster: usage.cluster, variables }
            }),
            (Code::Ptx(Ptx { id, is_stateless, .. }), Some((kernel, prepared))) => {
                let counter = self.journal.platform.counter(&kernel.name, None);
                let build = self.build(kernel).map(|build| build.id);
                build.map(|build| StoredCode::Ptx {
                    id,
                    prepared: prepared.clone(),
                    is_stateless,
                    build,
                    counter,
                })
            }
            (Code::Ptx(_), None) => None,
        };
        let Launch { shape, params, stack_limit, .. } = launch;
        let stored = |code| StoredLaunch { code, shape, params: params.to_vec(), stack_limit };
        self.add_graph_step(code.map(stored).map(GraphStep::Launch));
    }

    /// Keeps a change to memory as a step, if a graph is running.
    pub(crate) fn note_graph_change(&mut self, op: &Op<&[u8]>) {
        if self.graphs.steps.is_none() {
            return;
        }
        let change = match *op {
            Op::Fill { address, len, pattern } => (address >= ORIGIN
                && is_capturable(address, len, pattern))
            .then_some(Op::Fill { address, len, pattern }),
            Op::Copy { to, from, len } => (to.min(from) >= ORIGIN && to.abs_diff(from) >= len)
                .then_some(Op::Copy { to, from, len }),
            _ => None,
        };
        // The driver's copy of an array has to be told of each change.
        let is_in_array = op.written().is_some_and(|(address, _)| self.is_in_array(address));
        self.add_graph_step(change.filter(|_| !is_in_array).map(GraphStep::Change));
    }

    fn add_graph_step(&mut self, step: Option<GraphStep>) {
        match (&mut self.graphs.steps, step) {
            (Some(steps), Some(step)) => steps.push(step),
            _ => self.graph_is_not_capturable(),
        }
    }
}

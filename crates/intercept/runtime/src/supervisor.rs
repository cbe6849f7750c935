//! The interface between the runtime and whatever records, protects, checkpoints or injects faults
//! into a program.

use crate::variables::NativeVariables;
use crate::view::View;
use crate::{Graph, NativeLaunch, OpaqueDetails, PtxLaunch, Variables};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::{Alias, Device};
use warpguard_recording::{Label, Memory, Op};

/// Sees every device call of a program, one at a time and in one order.
///
/// Two runs of a deterministic program give a supervisor the same operations, but for
/// [`Op::Effect`]s, which only the recorder makes.
pub trait Supervisor: Send {
    /// How the kernels that this supervisor launches use host-visible memory. The runtime asks only
    /// once.
    fn host_access(&self) -> HostAccess {
        HostAccess::Unwatched
    }

    /// How to find the pinned buffers that the next launch reaches, besides those that it has
    /// plain pointers to.
    fn reach(&self) -> Reach {
        Reach::Pointers
    }

    /// The alignment for copies of registered memory, if the supervisor follows a log that used
    /// another. `None` keeps the runtime's own.
    fn registered_alignment(&self) -> Option<u64> {
        None
    }

    /// Whether to report the host's writes to shared memory in whole words. Their extents then
    /// don't depend on which bytes of a pointer happen to change.
    fn takes_whole_words(&self) -> bool {
        false
    }

    /// Whether linked code, textures and surfaces are covered. They aren't if the supervisor
    /// follows a log in which they weren't. The runtime asks only once.
    fn covers_links_and_textures(&self) -> bool {
        true
    }

    /// Whether device memory should start at
    /// [`DISTANT_ALLOCATION`](warpguard_device::layout::DISTANT_ALLOCATION). The runtime asks only
    /// once.
    fn wants_distant_memory(&self) -> bool {
        false
    }

    /// Whether the arena should also hold what lies outside the program's allocations: the memory
    /// that it maps itself, and copies of the variables of modules that run as they are.
    fn takes_native_state(&self) -> bool {
        false
    }

    /// Whether a graph is to count as one opaque launch, as in a log that an earlier release began.
    fn keeps_graphs_whole(&self) -> bool {
        false
    }

    /// Called before memory changes without an operation, and before a module is unloaded. The
    /// supervisor must finish all that it has put off, such as a vote.
    fn settle(&mut self, _state: State) -> Result<(), Stop> {
        Ok(())
    }

    /// Called once the variables of a module have got their copies.
    fn note_variables(&mut self, _variables: &Arc<Variables>) {}

    /// Called before and after an opaque launch whose effects must not be mixed with another's.
    fn isolate_effects(&mut self, _state: State) -> Result<(), Stop> {
        Ok(())
    }

    /// From now on, something may write device memory without a call that the runtime sees.
    fn expect_outside_writes(&mut self) {}

    /// Called once `op` is done, and before the program sees its result.
    fn observe(&mut self, _state: State, _op: &Op<&[u8]>) -> Result<(), Stop> {
        Ok(())
    }

    /// Called when the program names its launches or its memory.
    fn label(&mut self, _state: State, _label: Label) -> Result<(), Stop> {
        Ok(())
    }

    /// Called before each operation that changes memory or runs a kernel with PTX.
    fn before(&mut self, _state: State) -> Result<(), Stop> {
        Ok(())
    }

    /// Called after [`before`](Self::before), for an operation that the runtime does to memory.
    fn before_change(&mut self, _state: State, _op: &Op<&[u8]>) -> Result<(), Stop> {
        Ok(())
    }

    /// Reads device memory for the program.
    fn read(&mut self, state: State, address: u64, data: &mut [u8]) -> Result<(), Stop> {
        Ok(state.device.read(address, data)?)
    }

    /// Called when the program has waited for the device, or for a part of its work.
    fn synchronized(&mut self, _state: State) -> Result<(), Stop> {
        Ok(())
    }

    /// Offers a covered launch to the supervisor, which may run it in the runtime's place.
    fn launch(&mut self, _state: State, _launch: &PtxLaunch) -> Result<Launched, Stop> {
        Ok(Launched::LeftToRuntime)
    }

    /// Whether the launches that the supervisor leaves to the runtime may still be running when
    /// their calls return. They are then not timed.
    fn lets_launches_run(&self) -> bool {
        false
    }

    /// Offers a whole graph to the supervisor. With `None`, the runtime makes a call for each step.
    fn launch_graph(
        &mut self,
        _state: State,
        _graph: &Arc<Graph>,
    ) -> Result<Option<Launched>, Stop> {
        Ok(None)
    }

    /// Says whether the calls that follow are the steps of a graph.
    fn set_in_graph(&mut self, _is_in_graph: bool) {}

    /// Fails if the supervisor refuses work that is neither covered nor a black box. `reason` says
    /// why it isn't covered.
    fn admit_opaque(&mut self, _name: &str, _reason: &str) -> Result<(), Stop> {
        Ok(())
    }

    /// Offers a launch that isn't covered to the supervisor, which may run a black box in the
    /// runtime's place.
    fn before_opaque(&mut self, _state: State, _launch: &NativeLaunch) -> Result<Launched, Stop> {
        Ok(Launched::LeftToRuntime)
    }

    /// Called once a launch that isn't covered has been started, or has met an `error`.
    fn after_opaque(&mut self, _error: Option<&warpguard_device::Error>) -> Result<(), Stop> {
        Ok(())
    }

    /// If the supervisor has stood in for a launch that isn't covered, which then doesn't run, this
    /// returns how that launch counts.
    fn replaces_opaque(
        &mut self,
        _state: State,
        _launch: &NativeLaunch,
        _details: &OpaqueDetails,
    ) -> Result<Option<Launched>, Stop> {
        Ok(None)
    }

    /// May be called at any time when the program is in no device call.
    fn between_calls(&mut self, _state: State) -> Result<(), Stop> {
        Ok(())
    }

    /// Called when the program ends its context, after which the device may be out of reach.
    fn context_ends(&mut self, _state: State) -> Result<(), Stop> {
        Ok(())
    }

    /// Called when the program exits in order. Operations may still follow, from its destructors.
    fn finish(&mut self, _state: State) -> Result<(), Stop> {
        Ok(())
    }
}

/// How the kernels that a supervisor launches use host-visible memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HostAccess {
    /// Directly, and nothing checks where.
    Unwatched,
    /// Directly, and watched: an access to a pinned buffer that the supervisor doesn't know ends
    /// the program.
    Watched,
    /// Watched, and in a private copy. The bytes that a launch has changed there go to the host
    /// when it is over. So the host never sees an intermediate value, and loses no write of its
    /// own.
    Private,
    /// As `Private`, for kernels that run in mirrors. While the mirrors have no host-visible memory
    /// mapped, an access to it faults, and needs no watching.
    PrivateAndMirrored,
}

/// How to find the pinned buffers that a launch reaches.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Reach {
    /// A pointer that lies among the host's buffers, but in none of them, may lead to any.
    #[default]
    Pointers,
    /// The launch may first run without a sandbox on a snapshot of memory, to see what it accesses.
    DryRun,
    /// The launch reaches the buffers at these addresses, as a recording of the program says.
    Recorded(Vec<u64>),
    /// The launch may reach every buffer.
    Everything,
}

/// What a supervisor has done with a launch.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Launched {
    /// The supervisor has left the launch for the runtime to run.
    #[default]
    LeftToRuntime,
    /// As `LeftToRuntime`, but on purpose. Even a black box then counts as covered.
    LeftOut,
    /// As `LeftToRuntime`, and the launch counts as not covered, for this reason.
    Uncovered(String),
    /// The supervisor has started the launch. It may still be running, unless it can reach host
    /// memory.
    BySupervisor,
    /// As `BySupervisor`, and the launch counts as not covered, for this reason.
    Unprotected(String),
}

/// The device and the program's memory, as a supervisor may use them during one call.
#[derive(Clone, Copy)]
pub struct State<'a> {
    pub device: &'a dyn Device,
    pub memory: &'a Memory,
    pub(crate) view: &'a View,
    pub(crate) variables: &'a NativeVariables,
}

impl<'a> State<'a> {
    /// The parts of the host's buffers that the running launch may have written so far. It fails if
    /// the launch has reached a buffer that the supervisor doesn't know.
    pub fn host_memory_written(&self) -> Result<Vec<Range<u64>>, Stop> {
        self.view.written()
    }

    /// Fails if a kernel so far has reached a buffer that the supervisor doesn't know. It waits for the
    /// kernels if that is possible.
    pub fn require_no_missed_buffer(&self) -> Result<(), Stop> {
        self.view.require_no_missed_buffer()
    }

    /// Whether kernels can reach any of the host's buffers.
    pub fn shares_host_memory(&self) -> bool {
        !self.view.shared.is_empty()
    }

    /// The variables of each module that runs as it is.
    pub fn variables(&self) -> impl Iterator<Item = &'a Arc<Variables>> + use<'a> {
        self.variables.all()
    }

    /// The registered memory that kernels can reach.
    pub fn aliases(&self) -> &'a [Alias] {
        &self.view.aliases
    }
}

/// Why a supervisor ends the program at once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stop {
    /// The supervisor has finished its work and saved the result, so the rest of the program isn't
    /// needed.
    Done,
    /// The program was asked to stop, and can be resumed.
    Suspended,
    /// warpguard itself failed.
    Failed(String),
    /// A fault was found and could not be corrected.
    Detected(String),
    /// What was asked can't be done with this program.
    Refused(String),
    /// The device gave an error. It doesn't end the program, but is handled as if the runtime's own
    /// call had met it.
    Device(warpguard_device::Error),
}

impl From<warpguard_device::Error> for Stop {
    fn from(error: warpguard_device::Error) -> Stop {
        Stop::Device(error)
    }
}

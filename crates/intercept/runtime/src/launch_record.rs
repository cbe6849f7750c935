//! One launch of the program, in the form that supervisors and protection get it.
//!
//! Live runs, replays and profiles all describe their launches with this record.

use crate::{BlackBox, Kernel, Variables};
use std::sync::Arc;
use warpguard_device::{Dim3, LaunchShape};
use warpguard_passes::Prepared;
use warpguard_passes::sandbox::DEFAULT_STACK_LIMIT;

/// One launch. `C` is the kind of its code, where that is known: see [`PtxLaunch`] and
/// [`NativeLaunch`].
#[derive(Clone, Copy)]
pub struct Launch<'a, C = Code<'a>> {
    pub code: C,
    pub shape: LaunchShape,
    /// The parameters, packed as the kernel declares them.
    pub params: &'a [u8],
    pub stream: Stream,
    /// The bytes of each thread's call stack.
    pub stack_limit: u32,
}

pub type PtxLaunch<'a> = Launch<'a, Ptx<'a>>;
pub type NativeLaunch<'a> = Launch<'a, Native<'a>>;

#[derive(Clone, Copy)]
pub enum Code<'a> {
    Ptx(Ptx<'a>),
    Native(Native<'a>),
}

/// A kernel that passes can rewrite.
#[derive(Clone, Copy)]
pub struct Ptx<'a> {
    /// Tells a program's kernels apart. The same ID always comes with the same `prepared`.
    pub id: u32,
    pub prepared: &'a Prepared,
    /// It is known to use no variable of its module, so it can also run as a black box.
    pub is_stateless: bool,
}

impl<'a> Ptx<'a> {
    pub fn new(id: u32, prepared: &'a Prepared) -> Self {
        Ptx { id, prepared, is_stateless: false }
    }
}

/// Code that can only run as the program has built it.
#[derive(Clone, Copy)]
pub struct Native<'a> {
    /// The kernel's mangled name, or the name of the call that does the work.
    pub name: &'a str,
    /// `None` for work that can't be run again, such as a launch in a second context.
    pub black_box: Option<BlackBoxUse<'a>>,
}

/// A black box, and what one launch of it may use besides the program's allocations.
#[derive(Clone, Copy)]
pub struct BlackBoxUse<'a> {
    pub kernel: &'a Arc<BlackBox>,
    /// The blocks of a cluster, if the launch gives them.
    pub cluster: Option<[u32; 3]>,
    /// Those of its own module, and of the modules that its pointers lead into.
    pub variables: &'a [Arc<Variables>],
    /// Why it may change state that warpguard has no copy of, if it may.
    pub unmodelled: Option<&'static str>,
    /// A texture object refers to memory at addresses that are no parameters.
    pub may_read_textures: bool,
    /// It would write the driver's copy of an array, which has no mirrors.
    pub may_write_surface: bool,
    pub reaches_registered_memory: bool,
    /// Its code, its parameters, the arena and its module's variables are all that it needs.
    pub can_be_replayed: bool,
}

/// What more the runtime knows of a launch that isn't covered. The default knows nothing.
#[derive(Default)]
pub struct OpaqueDetails<'a> {
    /// The blocks of a cluster, if the launch gives them.
    pub cluster: Option<[u32; 3]>,
    /// `None` for other work than a kernel's launch.
    pub kernel: Option<&'a Kernel>,
}

/// The program's handle for a stream. The runtime runs all launches in the order of their calls,
/// so recordings don't store it, and a replay has only the default stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stream(pub u64);

impl<'a, C> Launch<'a, C> {
    /// A launch on the default stream, with the default stack.
    pub fn new(code: C, shape: LaunchShape, params: &'a [u8]) -> Self {
        Launch { code, shape, params, stream: Stream::default(), stack_limit: DEFAULT_STACK_LIMIT }
    }

    pub fn with_code<D>(self, code: D) -> Launch<'a, D> {
        let Launch { shape, params, stream, stack_limit, .. } = self;
        Launch { code, shape, params, stream, stack_limit }
    }
}

impl<'a> NativeLaunch<'a> {
    /// Work of which only the name is known, such as a copy to an array. It has one thread and no parameters.
    pub fn named(name: &'a str) -> Self {
        let one = Dim3::new(1, 1, 1);
        Launch::new(Native { name, black_box: None }, LaunchShape::new(one, one), &[])
    }
}

impl<'a> From<PtxLaunch<'a>> for Launch<'a> {
    fn from(launch: PtxLaunch<'a>) -> Self {
        launch.with_code(Code::Ptx(launch.code))
    }
}

impl<'a> From<NativeLaunch<'a>> for Launch<'a> {
    fn from(launch: NativeLaunch<'a>) -> Self {
        launch.with_code(Code::Native(launch.code))
    }
}

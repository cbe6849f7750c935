//! The registers and labels that every sandboxed function has.
//!
//! The [parent module](super) defines fuel and halts. An address is *real* if it is the device's
//! own, and not the one that the sandbox [shows the program](super::symbols).

use super::{ControlField, Param};
use warpguard_ir::Type::{B32, B64, Pred};
use warpguard_ir::{Address, Label, Reg};

/// An access has failed its check, so all later ones are skipped until the thread can stop.
/// That is cheaper, to run and to compile, than a branch at each access.
pub const BAD: Reg = Reg::reserved("wg_bad", Pred);
/// The [`Halt`](super::Halt) to report, and the PTX line for it.
pub const HALT: Reg = Reg::reserved("wg_halt", B32);
pub const LINE: Reg = Reg::reserved("wg_line", B32);
/// About how many more instructions the thread may run.
pub const FUEL: Reg = Reg::reserved("wg_fuel", B64);
/// The address of the [`ControlBlock`](super::ControlBlock).
pub const CONTROL: Reg = Reg::reserved("wg_control", B64);
/// The address at which this thread reports a halt and its line.
pub const HALTS: Reg = Reg::reserved("wg_halts", B64);
/// How far the mirror of a [contained](super::ReplicaRole::Contained) replica lies above the arena.
pub const MIRROR: Reg = Reg::reserved("wg_mirror", B64);
/// The time at which the thread stops, in a build with a time limit.
pub const DEADLINE: Reg = Reg::reserved("wg_deadline", B64);
/// The thread's linear index in the block that is really launched, and that block's size.
pub const THREAD: Reg = Reg::reserved("wg_thread", B32);
pub const THREADS: Reg = Reg::reserved("wg_threads", B32);
/// The real address of the array that holds all shared memory.
pub const SHARED: Reg = Reg::reserved("wg_shared", B32);
/// The real address of the array that holds all local memory, and the offsets of this frame's start and end in it.
pub const STACK: Reg = Reg::reserved("wg_stack", B64);
pub const FRAME: Reg = Reg::reserved("wg_frame", B32);
pub const TOP: Reg = Reg::reserved("wg_top", B32);
/// The local address of the block through which a function passes this state to its callees.
pub const SAVED: Reg = Reg::reserved("wg_saved", B64);

/// The bounds of the program's global and shared memory, which each access needs.
pub const ARENA_START: Reg = Reg::reserved("wg_arena_start", B64);
pub const ARENA_SIZE: Reg = Reg::reserved("wg_arena_size", B64);
pub const SHARED_SIZE: Reg = Reg::reserved("wg_shared_size", B32);
/// The parameters that every function loads into registers at its start.
pub const HELD_PARAMETERS: [(Param, Reg); 3] =
    [(Param::Low, ARENA_START), (Param::Size, ARENA_SIZE), (Param::Shared, SHARED_SIZE)];

/// The code here reports a bad address if there was one, and otherwise the end of the fuel.
pub const STOP_LABEL: Label = Label::reserved("$wg_stop");
/// The code here reports the halt in [`HALT`].
pub const HALT_LABEL: Label = Label::reserved("$wg_halt");
/// Every thread ends here, whether it has finished or halted.
pub const EXIT_LABEL: Label = Label::reserved("$wg_exit");

/// The address of a field of the control block. A halt and its line go to [`HALTS`] instead, so
/// that each replica can report its own.
pub fn control(field: ControlField) -> Address {
    field.at(if matches!(field, ControlField::Halt | ControlField::Line) { HALTS } else { CONTROL })
}

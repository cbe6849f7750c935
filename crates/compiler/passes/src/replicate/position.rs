//! The registers in which the prologue tells the body and the sandbox where a thread belongs.
//!
//! A *claimed* block is one that has [chosen its work by its SM](super::claim).

use warpguard_ir::Reg;
use warpguard_ir::Type::{B32, B64};

/// The number of the thread's replica, from 0.
pub const REPLICA: Reg = Reg::reserved("at_replica", B32);
/// The replica of a claimed block, read a second time so that the body can check the first.
pub const REPLICA_AGAIN: Reg = Reg::reserved("at_replica_again", B32);
/// The coordinates of a claimed block.
pub const CLAIMED: [Reg; 3] =
    [Reg::reserved("at_x", B32), Reg::reserved("at_y", B32), Reg::reserved("at_z", B32)];
/// The block's linear index over all replicas, the thread's in that block, and the number of threads in it.
pub const BLOCK: Reg = Reg::reserved("at_block", B64);
pub const THREAD: Reg = Reg::reserved("at_thread", B64);
pub const THREADS: Reg = Reg::reserved("at_threads", B64);
/// The block's linear index in the [grid](super::Prologue::grid) that says what work it does.
pub const UNIT: Reg = Reg::reserved("at_unit", B64);

/// The registers above that the body reads. The others are for the sandbox.
pub const READ_BY_BODY: [Reg; 5] = [REPLICA, REPLICA_AGAIN, CLAIMED[0], CLAIMED[1], CLAIMED[2]];

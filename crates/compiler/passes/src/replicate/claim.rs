//! Ties each block of a replica to a set of SMs, and keeps the starts of its copies apart.
//!
//! Hardware runs a block wherever it likes. So a real block doesn't do the work of its own index,
//! but *claims* work that is meant for the SM on which it finds itself:
//!
//! - The SMs are divided into *sets*: one for each replica under `half`, and one for each SM under
//!   `srrs`.
//! - Each set has a counter. A block increments it, and the old value is its *ticket*, which stands
//!   for one block of one replica. It does that block's work and exits, as the program's own would,
//!   so barriers and warp operations need no change.
//! - Each of the program's blocks has a *stamp*: the time at which its latest copy started. The
//!   next copy waits until the stagger has passed since then.
//!
//! A block whose set has no ticket left stays until all sets are finished. Otherwise its SM would
//! take one block after another, and none would be left for the sets that still have work. A launch
//! therefore has as many blocks to spare as the device can hold.
//!
//! Hardware spreads a launch's first blocks over all SMs, but tickets go to whichever come first,
//! and those tend to be of one SM. So where the work doesn't fill the device, the spare blocks wait
//! a little before they draw a ticket.
//!
//! Preemption may move a block to another SM. A waiting block must then draw again, or it could
//! keep the blocks with work off their own SM for ever.

use super::abi::{Field, ReplicaParams, STAMPS, placement};
use super::identity::coordinates;
use super::position;
use super::prologue::{overall_index, record_start};
use warpguard_ir::Coordinates::{BlockIndex, BlockSize, ThreadIndex};
use warpguard_ir::{Builder, Label, Opcode, Operand, Reg, Space, Special, Type, Var};
use warpguard_ir::{at, op, unless, when};

/// The first thread hands its claim to the others in the last bytes of shared memory.
pub const SHARED_ARRAY: Var = Var::reserved("at$shared", Space::Shared);
pub const SHARED_SIZE: u32 = 16;
/// In place of a replica's number, for a block with nothing to do.
const IDLE: i32 = -1;
/// In place of a stamp, while one copy of its block is about to start.
const LOCKED: i64 = -1;
/// How long idle blocks wait for a set in which no block has run at all.
const SET_TIMEOUT_NS: u64 = 2_000_000_000;
/// How long a spare block leaves the tickets to the others.
const SPARE_DELAY_NS: u64 = 10_000;
/// A stamp up to this far in the future is waited out. A later one can only be damaged.
const SKEW_NS: u64 = 1_000_000;
/// The offsets of two words in a launch's counters: how many sets have begun, and how many have finished.
const BEGUN: i64 = 0;
const FINISHED: i64 = 4;

/// Sets [`position::CLAIMED`] and returns the replica, or ends the block.
pub fn emit(code: &mut Builder) -> Reg {
    let (arrived, idle, joined) = (code.label(), code.label(), code.label());
    let (array, size) = (
        code.compute(op!(Mov.U32, SHARED_ARRAY)),
        code.compute(op!(Mov.U32, Special::DynamicSmemSize)),
    );
    let end = code.compute(op!(Add.U32, array, size));
    let slot = at(end, -i64::from(SHARED_SIZE));
    let (thread, _) = code.linear_index(ThreadIndex.axes(), BlockSize.axes());
    let is_not_first = code.compute(op!(Setp.Ne.U64, thread, 0));
    code.push_if(when(is_not_first), op!(Bra, joined));

    let counters = Field::Counters.wide(code);
    let sm = code.compute(op!(Mov.U32, Special::Smid));
    delay_spare_block(code, counters, [arrived, idle]);
    code.place(arrived);
    code.push(op!(Mov.U32, sm, Special::Smid));
    let (replica, block) = draw_ticket(code, sm, counters, idle);
    let narrow = code.compute(op!(Cvt.U32.U64, block));
    let [x, y, z] = coordinates(code, narrow, Field::GRID);
    let claim = Operand::vector([replica, x, y, z]);
    code.push(op!(St.Shared.V4.B32, slot, claim));
    let index = overall_index(code, replica, block);
    let now = stagger(code, block);
    record_start(code, index, now);
    code.push(op!(Bra, joined));

    code.place(idle);
    code.push(op!(St.Shared.B32, slot, IDLE));
    wait_for_all_sets(code, sm, counters, [arrived, joined]);

    code.place(joined);
    // Only the aligned barrier tells `ptxas` that warps are whole again, which uniform code needs.
    code.push(op!(Bar.Sync, 0));
    let replica = code.register(Type::B32);
    let claim = [replica].into_iter().chain(position::CLAIMED);
    code.push(op!(Ld.Shared.V4.B32, Operand::vector(claim), slot));
    code.push(op!(Ld.Volatile.Shared.B32, position::REPLICA_AGAIN, slot));
    let leaves = code.compute(op!(Setp.Eq.S32, replica, IDLE));
    code.push_if(when(leaves), op!(Exit));
    replica
}

/// Delays a spare block, and then goes on to `draws`. One that sees all sets finish meanwhile goes
/// to `idle`.
fn delay_spare_block(code: &mut Builder, counters: Reg, [draws, idle]: [Label; 2]) {
    let (launched, eager) = (code.compute(op!(Mov.U32, BlockIndex.x())), Field::Eager.word(code));
    let is_eager = code.compute(op!(Setp.Lt.U32, launched, eager));
    code.push_if(when(is_eager), op!(Bra, draws));
    let (again, busy) = (code.label(), Field::BusySets.word(code));
    let start = code.compute(op!(Mov.U64, Special::Globaltimer));
    code.place(again);
    let finished = code.compute(op!(Ld.Volatile.Global.U32, at(counters, FINISHED)));
    let over = code.compute(op!(Setp.Ge.U32, finished, busy));
    code.push_if(when(over), op!(Bra, idle));
    code.push(op!(Nanosleep.U32, 256));
    let now = code.compute(op!(Mov.U64, Special::Globaltimer));
    let waited = code.compute(op!(Sub.S64, now, start));
    let early = code.compute(op!(Setp.Lt.U64, waited, SPARE_DELAY_NS));
    code.push_if(when(early), op!(Bra, again));
}

/// Returns the SM's number among those that aren't avoided as suspects. On an avoided SM, it goes
/// to `idle`.
fn number_among_trusted_sms(code: &mut Builder, sm: Reg, idle: Label) -> Reg {
    let (avoided, numbered) = (Field::Avoided.wide(code), code.label());
    let number = code.compute(op!(Mov.U32, sm));
    let all_trusted = code.compute(op!(Setp.Eq.U64, avoided, 0));
    code.push_if(when(all_trusted), op!(Bra, numbered));
    for slot in 0..ReplicaParams::MOST_AVOIDED {
        let other = code.compute(op!(Shr.U64, avoided, 16 * slot));
        let other = code.compute(op!(Cvt.U32.U64, other));
        let other = code.compute(op!(And.B32, other, 0xffff));
        // An empty slot becomes the highest number.
        let other = code.compute(op!(Sub.U32, other, 1));
        let is_this = code.compute(op!(Setp.Eq.U32, other, sm));
        code.push_if(when(is_this), op!(Bra, idle));
        let is_below = code.compute(op!(Setp.Lt.U32, other, sm));
        code.push_if(when(is_below), op!(Sub.U32, number, number, 1));
    }
    code.place(numbered);
    number
}

/// Takes a ticket, and returns its replica and block; or goes to `idle`.
fn draw_ticket(code: &mut Builder, sm: Reg, counters: Reg, idle: Label) -> (Reg, Reg) {
    use Field::*;
    let [rotation, sms, set_size, last_set, set_block, step, first, set_replica] =
        [Rotation, Sms, SetSize, LastSet, SetBlock, Step, Replica, SetReplica]
            .map(|field| field.word(code));
    let mut set = number_among_trusted_sms(code, sm, idle);
    for (operation, by) in [
        (Opcode::Add, rotation),
        (Opcode::Rem, sms),
        (Opcode::Div, set_size),
        (Opcode::Min, last_set),
    ] {
        set = code.compute(op!([operation].U32, set, by));
    }
    let tickets = code.compute(op!(Mad.Wide.U32, set, placement::TICKET_SIZE, counters));
    let tickets = at(tickets, placement::FIRST_TICKET as i64);
    let ticket = code.compute(op!(Atom.Global.Add.U32, tickets, 1));
    let start = code.compute(op!(Mul.Wide.U32, set, set_block));
    let block = code.compute(op!(Mad.Wide.U32, ticket, step, start));
    let blocks = Blocks.wide(code);
    let none = code.compute(op!(Setp.Ge.U64, block, blocks));
    code.push_if(when(none), op!(Bra, idle));

    let begins = code.compute(op!(Setp.Eq.U32, ticket, 0));
    code.push_if(when(begins), op!(Red.Global.Add.U32, at(counters, BEGUN), 1));
    let next = code.compute(op!(Mad.Wide.U32, step, 1, block));
    let ends = code.compute(op!(Setp.Ge.U64, next, blocks));
    code.push_if(when(ends), op!(Red.Global.Add.U32, at(counters, FINISHED), 1));
    let total = code.compute(op!(Mov.B64, placement::FINISHED));
    code.push_if(when(ends), op!(Red.Global.Add.U64, at(total, 0), 1));
    (code.compute(op!(Mad.Lo.U32, set, set_replica, first)), block)
}

/// Waits until the stagger has passed since the block's latest copy started, and returns the time.
/// It waits only for copies that are running, never for one that is yet to start.
fn stagger(code: &mut Builder, block: Reg) -> Reg {
    let (lock, wait) = (code.label(), code.label());
    let index = code.compute(op!(And.B64, block, STAMPS - 1));
    let stamp = code.compute(op!(Mad.Lo.U64, index, 8, placement::STAMPS));
    let (stamp, lead) = (at(stamp, 0), Field::Stagger.wide(code));
    let lead = code.compute(op!(Add.S64, lead, SKEW_NS));
    code.place(lock);
    let latest = code.compute(op!(Atom.Global.Exch.B64, stamp, LOCKED));
    let taken = code.compute(op!(Setp.Eq.S64, latest, LOCKED));
    code.push_if(when(taken), op!(Bra, lock));
    let latest = code.compute(op!(Sub.S64, latest, SKEW_NS));
    code.place(wait);
    let now = code.compute(op!(Mov.U64, Special::Globaltimer));
    let passed = code.compute(op!(Sub.S64, now, latest));
    let early = code.compute(op!(Setp.Lt.U64, passed, lead));
    code.push_if(when(early), op!(Bra, wait));
    code.push(op!(St.Volatile.Global.U64, stamp, now));
    now
}

/// Waits until all sets are finished. A set that has begun will finish; one that hasn't may have no
/// SM that is ours, as under MPS, so the wait for it is bounded. Once a block has given up, too few
/// may be left to finish, so all give up. A block that is no longer on `sm` goes to `moved`.
fn wait_for_all_sets(code: &mut Builder, sm: Reg, counters: Reg, [moved, done]: [Label; 2]) {
    let (again, busy) = (code.label(), Field::BusySets.word(code));
    let start = code.compute(op!(Mov.U64, Special::Globaltimer));
    let stuck = at(code.compute(op!(Mov.B64, placement::STUCK)), 0);
    let sleep_ns = code.compute(op!(Mov.B32, 128));
    code.place(again);
    let [begun, finished] = [(); 2].map(|()| code.register(Type::B32));
    let both = Operand::vector([begun, finished]);
    code.push(op!(Ld.Volatile.Global.V2.U32, both, at(counters, BEGUN)));
    let over = code.compute(op!(Setp.Ge.U32, finished, busy));
    code.push_if(when(over), op!(Bra, done));
    code.push(op!(Nanosleep.U32, sleep_ns));
    code.push(op!(Shl.B32, sleep_ns, sleep_ns, 1));
    code.push(op!(Min.U32, sleep_ns, sleep_ns, 4096));
    let here = code.compute(op!(Mov.U32, Special::Smid));
    let elsewhere = code.compute(op!(Setp.Ne.U32, here, sm));
    code.push_if(when(elsewhere), op!(Bra, moved));
    let now = code.compute(op!(Mov.U64, Special::Globaltimer));
    let waited = code.compute(op!(Sub.S64, now, start));
    let others = code.compute(op!(Ld.Volatile.Global.U32, stuck));
    let gives_up = code.compute(op!(Setp.Lt.U32, begun, busy));
    code.push(op!(Setp.Gt.And.S64, gives_up, waited, SET_TIMEOUT_NS, gives_up));
    code.push(op!(Setp.Ne.Or.U32, gives_up, others, 0, gives_up));
    code.push_if(unless(gives_up), op!(Bra, again));
    code.push(op!(St.Volatile.Global.U32, stuck, 1));
}

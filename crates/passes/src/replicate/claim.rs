//! Ties each block of a replica to a set of SMs, and keeps the starts of its copies apart.
//!
//! Hardware runs a block wherever it likes. So a block takes the next ticket of the set that it
//! finds itself in, and does the work that the ticket stands for. It does one ticket and exits, as
//! the program's own would, so barriers and warp operations need no change.
//!
//! A block whose set has no ticket left stays until all sets are finished. Otherwise its SM would
//! take one block after another, and none would be left for the sets that still have work. A launch
//! therefore has as many blocks to spare as the device can hold.
//!
//! Hardware spreads a launch's first blocks over all SMs, but tickets go to whichever come first,
//! and those tend to be of one SM. So where the work leaves room, spare blocks draw only what the
//! first have left for a while.
//!
//! Preemption may move a block to another SM. One that stays must then draw again, or it could keep
//! the blocks with work off their own SM for ever.

use super::abi::{Assignment, Field, STAMPS, placement};
use super::identity::coordinates;
use super::prologue::{overall, record, seat};
use crate::build::{Arg, Code, axes, op, unless, when};
use warpguard_ptx::{Operand, Type};

/// The first thread hands its claim to the others in the last bytes of shared memory.
pub const SHARED_ARRAY: &str = "at$shared";
pub const SHARED_SIZE: u32 = 16;
/// In place of a replica's number, for a block with nothing to do.
const IDLE: i32 = -1;
/// In place of a stamp, while one copy of its block is about to start.
const LOCKED: i64 = -1;
/// How long idle blocks wait for a set in which no block has run at all.
const PATIENCE_NS: u64 = 2_000_000_000;
/// How long a spare block leaves the tickets to the others.
const DEFERENCE_NS: u64 = 10_000;
/// A stamp up to this far in the future is waited out. A later one can only be damaged.
const SKEW_NS: u64 = 1_000_000;
const BEGUN: i64 = 0;
const FINISHED: i64 = 4;

fn word(code: &mut Code, instruction: warpguard_ptx::Instruction) -> String {
    code.value(Type::B32, instruction)
}

/// Sets [`seat::CLAIMED`] and gives the replica, or ends the block.
pub fn emit(code: &mut Code) -> String {
    let (arrived, idle, joined) = (code.label(), code.label(), code.label());
    let (array, size) = (
        word(code, op!("mov.u32", SHARED_ARRAY)),
        word(code, op!("mov.u32", "%dynamic_smem_size")),
    );
    let end = word(code, op!("add.u32", array, size));
    let slot = Operand::address(end, -i64::from(SHARED_SIZE));
    let (thread, _) = code.linear(axes("%tid"), axes("%ntid"));
    let follows = code.value(Type::Pred, op!("setp.ne.u64", thread, 0));
    code.guarded(when(&follows), op!("bra", joined));

    let counters = Field::Counters.wide(code);
    let sm = word(code, op!("mov.u32", "%smid"));
    defer(code, &counters, [&arrived, &idle]);
    code.place(&arrived);
    code.push(op!("mov.u32", sm, "%smid"));
    let (replica, block) = draw(code, &sm, &counters, &idle);
    let narrow = word(code, op!("cvt.u32.u64", block));
    let [x, y, z] = coordinates(code, &narrow, Field::GRID);
    let claim = Operand::Vector([&replica, &x, &y, &z].map(Arg::operand).into());
    code.push(op!("st.shared.v4.b32", slot, claim));
    let index = overall(code, &replica, &block);
    let now = stagger(code, &block);
    record(code, &index, &now);
    code.push(op!("bra", joined));

    code.place(&idle);
    code.push(op!("st.shared.b32", slot, IDLE));
    hold_the_sm(code, &sm, &counters, [&arrived, &joined]);

    code.place(&joined);
    // Only the aligned barrier tells `ptxas` that warps are whole again, which uniform code needs.
    code.push(op!("bar.sync", 0));
    let replica = code.register(Type::B32);
    let claim = [replica.as_str()].into_iter().chain(seat::CLAIMED).map(Arg::operand);
    code.push(op!("ld.shared.v4.b32", Operand::Vector(claim.collect()), slot));
    code.push(op!("ld.volatile.shared.b32", seat::WITNESS, slot));
    let leaves = code.value(Type::Pred, op!("setp.eq.s32", replica, IDLE));
    code.guarded(when(&leaves), op!("exit"));
    replica
}

/// Goes to `draws`; or, for a spare block that sees all sets finish meanwhile, to `idle`.
fn defer(code: &mut Code, counters: &str, [draws, idle]: [&str; 2]) {
    let (own, eager) = (word(code, op!("mov.u32", "%ctaid.x")), Field::Eager.word(code));
    let is_eager = code.value(Type::Pred, op!("setp.lt.u32", own, eager));
    code.guarded(when(&is_eager), op!("bra", draws));
    let (again, busy) = (code.label(), Field::BusySets.word(code));
    let start = code.value(Type::B64, op!("mov.u64", "%globaltimer"));
    code.place(&again);
    let finished = word(code, op!("ld.volatile.global.u32", Operand::address(counters, FINISHED)));
    let over = code.value(Type::Pred, op!("setp.ge.u32", finished, busy));
    code.guarded(when(&over), op!("bra", idle));
    code.push(op!("nanosleep.u32", 256));
    let now = code.value(Type::B64, op!("mov.u64", "%globaltimer"));
    let waited = code.value(Type::B64, op!("sub.s64", now, start));
    let early = code.value(Type::Pred, op!("setp.lt.u64", waited, DEFERENCE_NS));
    code.guarded(when(&early), op!("bra", again));
}

/// Gives the SM's number among those that aren't avoided; or goes to `idle`.
fn among_the_trusted(code: &mut Code, sm: &str, idle: &str) -> String {
    let (avoided, numbered) = (Field::Avoided.wide(code), code.label());
    let number = word(code, op!("mov.u32", sm));
    let all_trusted = code.value(Type::Pred, op!("setp.eq.u64", avoided, 0));
    code.guarded(when(&all_trusted), op!("bra", numbered));
    for slot in 0..Assignment::MOST_AVOIDED {
        let other = code.value(Type::B64, op!("shr.u64", avoided, 16 * slot));
        let other = word(code, op!("cvt.u32.u64", other));
        let other = word(code, op!("and.b32", other, 0xffff));
        // An empty slot becomes the highest number.
        let other = word(code, op!("sub.u32", other, 1));
        let is_this = code.value(Type::Pred, op!("setp.eq.u32", other, sm));
        code.guarded(when(&is_this), op!("bra", idle));
        let is_below = code.value(Type::Pred, op!("setp.lt.u32", other, sm));
        code.guarded(when(&is_below), op!("sub.u32", number, number, 1));
    }
    code.place(&numbered);
    number
}

/// Takes a ticket, and gives its replica and block; or goes to `idle`.
fn draw(code: &mut Code, sm: &str, counters: &str, idle: &str) -> (String, String) {
    use Field::*;
    let [rotation, sms, set_size, last_set, set_block, step, first, set_replica] =
        [Rotation, Sms, SetSize, LastSet, SetBlock, Step, Replica, SetReplica]
            .map(|f| f.word(code));
    let mut set = among_the_trusted(code, sm, idle);
    for (operation, by) in [("add", rotation), ("rem", sms), ("div", set_size), ("min", last_set)] {
        set = word(code, op!(format!("{operation}.u32"), set, by));
    }
    let own = code.value(Type::B64, op!("mad.wide.u32", set, placement::TICKET_SIZE, counters));
    let own = Operand::address(own, placement::FIRST_TICKET as i64);
    let ticket = word(code, op!("atom.global.add.u32", own, 1));
    let start = code.value(Type::B64, op!("mul.wide.u32", set, set_block));
    let block = code.value(Type::B64, op!("mad.wide.u32", ticket, step, start));
    let blocks = Blocks.wide(code);
    let none = code.value(Type::Pred, op!("setp.ge.u64", block, blocks));
    code.guarded(when(&none), op!("bra", idle));

    let begins = code.value(Type::Pred, op!("setp.eq.u32", ticket, 0));
    code.guarded(when(&begins), op!("red.global.add.u32", Operand::address(counters, BEGUN), 1));
    let next = code.value(Type::B64, op!("mad.wide.u32", step, 1, block));
    let ends = code.value(Type::Pred, op!("setp.ge.u64", next, blocks));
    code.guarded(when(&ends), op!("red.global.add.u32", Operand::address(counters, FINISHED), 1));
    let total = code.value(Type::B64, op!("mov.b64", placement::FINISHED));
    code.guarded(when(&ends), op!("red.global.add.u64", Operand::address(total, 0), 1));
    (word(code, op!("mad.lo.u32", set, set_replica, first)), block)
}

/// Waits until the block's latest copy has had its lead, and gives the time. It waits only for
/// copies that are running, never for one that is yet to start.
fn stagger(code: &mut Code, block: &str) -> String {
    let (lock, wait) = (code.label(), code.label());
    let index = code.value(Type::B64, op!("and.b64", block, STAMPS - 1));
    let stamp = code.value(Type::B64, op!("mad.lo.u64", index, 8, placement::STAMPS));
    let (stamp, lead) = (Operand::address(stamp, 0), Field::Stagger.wide(code));
    let lead = code.value(Type::B64, op!("add.s64", lead, SKEW_NS));
    code.place(&lock);
    let latest = code.value(Type::B64, op!("atom.global.exch.b64", stamp, LOCKED));
    let taken = code.value(Type::Pred, op!("setp.eq.s64", latest, LOCKED));
    code.guarded(when(&taken), op!("bra", lock));
    let latest = code.value(Type::B64, op!("sub.s64", latest, SKEW_NS));
    code.place(&wait);
    let now = code.value(Type::B64, op!("mov.u64", "%globaltimer"));
    let passed = code.value(Type::B64, op!("sub.s64", now, latest));
    let early = code.value(Type::Pred, op!("setp.lt.u64", passed, lead));
    code.guarded(when(&early), op!("bra", wait));
    code.push(op!("st.volatile.global.u64", stamp, now));
    now
}

/// Waits until all sets are finished. A set that has begun will finish; one that hasn't may have no
/// SM that is ours, as under MPS, so the wait for it is bounded. Once a block has given up, too few
/// may be left to finish, so all give up. A block that is no longer on `sm` goes to `moved`.
fn hold_the_sm(code: &mut Code, sm: &str, counters: &str, [moved, done]: [&str; 2]) {
    let (again, busy) = (code.label(), Field::BusySets.word(code));
    let start = code.value(Type::B64, op!("mov.u64", "%globaltimer"));
    let stuck = Operand::address(code.value(Type::B64, op!("mov.b64", placement::STUCK)), 0);
    let nap = word(code, op!("mov.b32", 128));
    code.place(&again);
    let [begun, finished] = [(); 2].map(|()| code.register(Type::B32));
    let both = Operand::Vector(vec![begun.operand(), finished.operand()]);
    code.push(op!("ld.volatile.global.v2.u32", both, Operand::address(counters, BEGUN)));
    let over = code.value(Type::Pred, op!("setp.ge.u32", finished, busy));
    code.guarded(when(&over), op!("bra", done));
    code.push(op!("nanosleep.u32", nap));
    code.push(op!("shl.b32", nap, nap, 1));
    code.push(op!("min.u32", nap, nap, 4096));
    let here = word(code, op!("mov.u32", "%smid"));
    let elsewhere = code.value(Type::Pred, op!("setp.ne.u32", here, sm));
    code.guarded(when(&elsewhere), op!("bra", moved));
    let now = code.value(Type::B64, op!("mov.u64", "%globaltimer"));
    let waited = code.value(Type::B64, op!("sub.s64", now, start));
    let others = word(code, op!("ld.volatile.global.u32", stuck));
    let gives_up = code.value(Type::Pred, op!("setp.lt.u32", begun, busy));
    code.push(op!("setp.gt.and.s64", gives_up, waited, PATIENCE_NS, gives_up));
    code.push(op!("setp.ne.or.u32", gives_up, others, 0, gives_up));
    code.guarded(unless(&gives_up), op!("bra", again));
    code.push(op!("st.volatile.global.u32", stuck, 1));
}

//! Barriers, operations across a warp, and threads that wait for each other.

use crate::support::check;

#[test]
fn exited_threads_hold_up_no_barrier() {
    let body =
        "setp.ge.u32 %p, %t, 45; @%p exit; setp.lt.u32 %q, %t, 40; bar.red.popc.u32 %r, 0, %q;";
    check("", body, 128, |t| if t < 45 { 40 } else { 0 });
}

#[test]
fn a_barrier_matches_threads_at_different_instructions() {
    let body = "and.b32 %a, %t, 3; setp.eq.u32 %p, %a, 0; @%p bra other;
        barrier.red.popc.u32 %r, 1, %p; bra done;
        other: barrier.red.popc.u32 %r, 1, %p; add.u32 %r, %r, 1000;
        done: barrier.red.and.pred %q, 1, %p; @%q mov.u32 %r, 0;
        barrier.red.or.pred %q, 1, !%p; @!%q mov.u32 %r, 0;";
    check("", body, 80, |t| if t % 4 == 0 { 1020 } else { 20 });
}

#[test]
fn named_barriers_join_a_producer_and_a_consumer() {
    let body = ".shared .u32 slot; shr.u32 %a, %t, 5;
        setp.eq.u32 %p, %a, 1; @%p bra done; setp.eq.u32 %p, %a, 2; @%p bra produce;
        consume: bar.sync 3, 64; ld.shared.u32 %c, [slot]; add.u32 %r, %r, %c; bar.arrive 4, 64;
        setp.lt.u32 %p, %c, 4; @%p bra consume; bra done;
        produce: add.u32 %b, %b, 1; st.shared.u32 [slot], %b; bar.arrive 3, 64; bar.sync 4, 64;
        setp.lt.u32 %p, %b, 4; @%p bra produce;
        done:";
    check("", body, 96, |t| if t < 32 { 10 } else { 0 });
}

#[test]
fn a_shuffle_matches_lanes_at_different_instructions() {
    let body = "setp.lt.u32 %p, %t, 16; @%p bra low;
        add.u32 %a, %t, 100; shfl.sync.bfly.b32 %r, %a, 16, 31, -1; bra done;
        low: add.u32 %b, %t, 200; shfl.sync.bfly.b32 %c, %b, 16, 31, -1; add.u32 %r, %c, 1000;
        done:";
    check("", body, 32, |t| if t < 16 { 1116 + t } else { 184 + t });
}

#[test]
fn a_vote_goes_on_once_its_missing_members_have_exited() {
    let body = "setp.ge.u32 %p, %t, 4; @%p bra leave; vote.sync.ballot.b32 %r, !%p, -1; leave:";
    check("", body, 32, |t| if t < 4 { 15 } else { 0 });
}

#[test]
fn a_spinning_lane_lets_the_rest_of_its_warp_and_other_warps_run() {
    for wait in
        ["ld.volatile.shared.u32 %a, [turn];", "nanosleep.u32 20; ld.shared.u32 %a, [turn];"]
    {
        // The last thread goes first.
        let body = format!(
            ".shared .u32 turn; sub.u32 %b, 69, %t;
            spin: {wait} setp.ne.u32 %p, %a, %b; @%p bra spin;
            add.u32 %r, %a, 1; st.volatile.shared.u32 [turn], %r;"
        );
        check("", &body, 70, |t| 70 - t);
    }
}

#[test]
fn a_lane_that_spins_on_a_plain_load_starves_nobody() {
    let body = ".shared .u32 flag; setp.eq.u32 %p, %t, 0; @!%p bra set;
        spin: ld.shared.u32 %r, [flag]; setp.eq.u32 %p, %r, 0; @%p bra spin;
        set: st.shared.u32 [flag], 5;";
    check("", body, 2, |t| if t == 0 { 5 } else { 0 });
}

#[test]
fn a_lock_serves_every_lane() {
    let body = ".shared .u32 lock; .shared .u32 count;
        take: atom.shared.cas.b32 %a, [lock], 0, 1; setp.ne.u32 %p, %a, 0; @%p bra take;
        ld.shared.u32 %b, [count]; nanosleep.u32 1; add.u32 %b, %b, 1; st.shared.u32 [count], %b;
        membar.cta; atom.shared.exch.b32 %a, [lock], 0;
        barrier.sync 0; ld.shared.u32 %r, [count]; activemask.b32 %a; and.b32 %r, %r, %a;";
    check("", body, 96, |_| 96);
}

#[test]
fn a_wait_on_the_clock_ends() {
    let body = "mov.u64 %x, %globaltimer; add.u64 %x, %x, 100000;
        wait: mov.u64 %y, %globaltimer; setp.lt.u64 %p, %y, %x; @%p bra wait; mov.u32 %r, 1;";
    check("", body, 64, |_| 1);
}

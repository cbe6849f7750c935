//! Divergence, reconvergence, calls and state spaces.

use crate::support::{Rig, check, shape, wrap};

#[test]
fn lanes_meet_again_after_a_block_that_lies_out_of_line() {
    let body = "and.b32 %a, %t, 1; setp.eq.u32 %p, %a, 0; @%p bra cold;
        join: activemask.b32 %b; sub.u32 %r, %b, %r; bra done;
        cold: activemask.b32 %r; bra join;
        done:";
    check("", body, 32, |t| if t % 2 == 0 { !0x5555_5555 } else { u32::MAX });
}

#[test]
fn lanes_meet_again_after_a_loop_whose_exit_comes_first() {
    let body = "bra head;
        after: activemask.b32 %r; bra done;
        head: setp.ge.u32 %p, %a, %t; @%p bra after; add.u32 %a, %a, 1; bra head;
        done:";
    check("", body, 32, |_| u32::MAX);
}

#[test]
fn lanes_meet_again_in_each_iteration_of_a_loop_with_two_back_edges() {
    let body = "mov.u32 %r, -1; and.b32 %c, %t, 1; setp.eq.u32 %q, %c, 0;
        head: activemask.b32 %b; and.b32 %r, %r, %b;
        add.u32 %a, %a, 1; setp.eq.u32 %p, %a, 5; @%p bra done;
        @%q bra head; add.u32 %c, %c, 1; bra head;
        done:";
    check("", body, 32, |_| u32::MAX);
}

#[test]
fn a_loop_with_two_entries_runs() {
    let body = "and.b32 %a, %t, 1; setp.eq.u32 %p, %a, 0; @%p bra second;
        first: add.u32 %r, %r, 100;
        second: add.u32 %r, %r, 1; add.u32 %b, %b, 1; setp.lt.u32 %q, %b, %t; @%q bra first;";
    check("", body, 40, |t| 101 * t.max(1) - 100 * (1 - t % 2));
}

#[test]
fn an_indexed_branch_splits_a_warp() {
    let body = "rem.u32 %a, %t, 3; table: .branchtargets zero, one, two; brx.idx %a, table;
        two: add.u32 %r, %r, 100; one: add.u32 %r, %r, 10; zero: add.u32 %r, %r, 1;";
    check("", body, 64, |t| [1, 11, 111][t as usize % 3]);
}

#[test]
fn a_predicated_write_keeps_the_old_value_once_its_predicate_has_changed() {
    let body = "mov.u32 %a, 7; setp.lt.u32 %p, %t, 8; bra next; next:
        add.u32 %b, %t, 100; add.u32 %r, %b, 0;
        @%p mov.u32 %a, 9; not.pred %p, %p; @%p mov.u32 %r, %a;";
    check("", body, 32, |t| if t < 8 { t + 100 } else { 7 });
}

#[test]
fn an_instruction_may_overwrite_its_predicate_or_its_address() {
    let predicate = "setp.lt.u32 %p, %t, 16; @%p setp.lt.u32 %p|%q, %t, 8; selp.u32 %r, 1, 0, %q;";
    check("", predicate, 32, |t| u32::from((8..16).contains(&t)));
    let address = "add.u64 %x, %out, 1024; mov.u64 %y, 5; st.v2.u64 [%x], {%out, %y};
        mov.u64 %y, 0; ld.v2.u64 {%x, %y}, [%x]; cvt.u32.u64 %r, %y;";
    check("", address, 32, |_| 5);
}

#[test]
fn an_access_may_be_regular_in_runs_of_eight_lanes() {
    // Words 64 to 191 hold their own numbers.
    let fill = "mad.wide.u32 %x, %t, 16, %out; mad.lo.u32 %a, %t, 4, 64; add.u32 %b, %a, 1;
        add.u32 %c, %a, 2; add.u32 %r, %a, 3; st.v4.u32 [%x+256], {%a, %b, %c, %r}; bar.sync 0;";
    for (run, step, odd) in [(0, 0, 0), (8, 1, 0), (20, 0, 0), (20, 1, 0), (20, 1, 5), (20, 0, 5)] {
        let body = format!(
            "{fill} shr.u32 %a, %t, 3; and.b32 %b, %t, 7; mul.lo.u32 %a, %a, {run};
            mad.lo.u32 %a, %b, {step}, %a; setp.eq.u32 %p, %t, 31; @%p add.u32 %a, %a, {odd};
            mad.wide.u32 %x, %a, 4, %out; ld.u32 %r, [%x+256];"
        );
        check("", &body, 32, |t| 64 + t / 8 * run + t % 8 * step + t / 31 * odd);
    }
}

#[test]
fn registers_and_memory_start_as_zeros_in_every_launch() {
    let body = ".shared .u32 common; .local .u32 mine;
        ld.shared.u32 %a, [common]; ld.local.u32 %b, [mine]; bar.sync 0;
        add.u32 %r, %r, %a; add.u32 %r, %r, %b; add.u32 %r, %r, 1;
        st.shared.u32 [common], 9; st.local.u32 [mine], 9;";
    let rig = Rig::new(&wrap("", body));
    for _ in 0..2 {
        assert_eq!(rig.run("k", shape(3, 64), 64), [1; 64]);
    }
}

#[test]
fn recursion_keeps_each_activation_apart() {
    let fibonacci = ".func (.reg .b32 %f) fibonacci(.reg .b32 %n) {
        .reg .pred %small; .reg .b32 %m, %first; .local .u32 kept;
        mov.u32 %f, %n; setp.lt.u32 %small, %n, 2; @%small ret;
        sub.u32 %m, %n, 2; st.local.u32 [kept], %m;
        sub.u32 %m, %n, 1; call (%first), fibonacci, (%m);
        ld.local.u32 %m, [kept]; call (%f), fibonacci, (%m);
        add.u32 %f, %f, %first; ret; }";
    let expected = |t: u32| (0..t % 13).fold((0, 1), |(a, b), _| (b, a + b)).0;
    check(fibonacci, "rem.u32 %a, %t, 13; call (%r), fibonacci, (%a);", 70, expected);
}

#[test]
fn a_predicated_call_leaves_the_other_lanes_alone() {
    let twice = ".func (.param .b32 y) twice(.param .b32 x) {
        .reg .b32 %v; ld.param.b32 %v, [x]; add.u32 %v, %v, %v; st.param.b32 [y], %v; ret; }";
    let body = "{ .param .b32 x; .param .b32 y; st.param.b32 [x], %t; mov.u32 %r, 1;
        setp.gt.u32 %p, %t, 9; @%p call (y), twice, (x); ld.param.b32 %a, [y]; @%p mov.u32 %r, %a; }
        activemask.b32 %b; and.b32 %r, %r, %b;";
    check(twice, body, 32, |t| if t > 9 { 2 * t } else { 1 });
}

#[test]
fn one_generic_access_reaches_three_state_spaces() {
    let body = ".shared .u32 common; .local .u32 mine;
        st.shared.u32 [common], 10; st.local.u32 [mine], %t; st.global.u32 [%out+512], 30;
        rem.u32 %a, %t, 3; add.u64 %x, %out, 512;
        setp.eq.u32 %p, %a, 0; @%p cvta.shared.u64 %x, common;
        setp.eq.u32 %p, %a, 1; @%p cvta.local.u64 %x, mine;
        ld.u32 %r, [%x];
        isspacep.shared %p, %x; @%p add.u32 %r, %r, 100;
        isspacep.local %p, %x; @%p add.u32 %r, %r, 200;
        isspacep.global %p, %x; @%p add.u32 %r, %r, 300;";
    check("", body, 32, |t| [110, 200 + t, 330][t as usize % 3]);
}

#[test]
fn a_parameter_can_be_read_through_its_address() {
    let body = "mov.u64 %x, out; ld.param.u64 %y, [%x]; setp.eq.u64 %p, %y, %out;
        cvta.param.u64 %x, %x; ld.u64 %y, [%x]; setp.eq.and.u64 %p, %y, %out, %p;
        selp.u32 %r, 1, 0, %p;";
    check("", body, 32, |_| 1);
}

#[test]
fn dynamic_shared_memory_follows_the_static_at_its_alignment() {
    let body = ".shared .u32 fixed[3]; mov.u32 %a, fixed; mov.u32 %b, dynamic;
        st.shared.u32 [dynamic+60], 0; mov.u32 %c, %dynamic_smem_size;
        st.global.v2.u32 [%out], {%a, %b}; st.global.u32 [%out+8], %c; exit;";
    let rig = Rig::new(&wrap(".extern .shared .align 1024 .b8 dynamic[];", body));
    let shape = warpguard_device::LaunchShape { shared: 64, ..shape(1, 1) };
    assert_eq!(rig.run("k", shape, 3), [1024, 2048, 64]);
}

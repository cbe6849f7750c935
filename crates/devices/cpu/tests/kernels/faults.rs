//! What the device refuses, and what it stops.

use crate::support::{BUFFER, END, HEAD_LINES, Rig, shape, wrap};
use warpguard_cpu::CpuDevice;
use warpguard_device::{Device, Error, FaultKind, FaultKind::*, LaunchShape};

/// The last line of `body` must fault, and the device must go on working.
#[track_caller]
fn check_fault(body: &str, expected: FaultKind, thread: u32) {
    let rig = Rig::new(&(wrap("", body) + ".entry fine(.param .u64 out) { bar.sync 0; ret; }"));
    let Err(Error::Fault { kind, message }) = rig.try_run("k", shape(2, 64), &[]) else {
        panic!("no fault in {body}")
    };
    let line = HEAD_LINES + body.lines().count();
    let place = format!("kernel `k`, PTX line {line}, block (0, 0, 0), thread ({thread}, 0, 0): ");
    assert!(kind == expected && message.starts_with(&place), "{kind:?}: {message}");
    rig.device.synchronize().unwrap();
    rig.check("fine", 64, |_| 0);
}

#[test]
fn each_access_is_checked() {
    let from = |start: u64, step: i32| format!("mad.wide.s32 %x, %t, {step}, {start};\n");
    for access in ["ld.global.u32 %r, [%x];", "st.u32 [%x], 1;", "red.add.u32 [%x], 1;"] {
        check_fault(&(from(END - 4 * 37, 4) + access), IllegalAddress, 37);
        check_fault(&(from(BUFFER, -(1 << 17)) + access), IllegalAddress, 9);
        check_fault(&(from(0, 4) + access), IllegalAddress, 0);
        check_fault(&(from(BUFFER, 2) + access), MisalignedAddress, 1);
    }
    check_fault(&(from(BUFFER, 4) + "ld.global.v2.u32 {%a, %b}, [%x];"), MisalignedAddress, 1);
    let shared = ".shared .u32 array[40]; mov.u32 %a, array; mad.lo.u32 %a, %t, 4, %a;\n";
    check_fault(&format!("{shared} st.shared.u32 [%a], 1;"), IllegalAddress, 40);
    check_fault(&format!("{shared} ld.shared.u32 %r, [%a+-4];"), IllegalAddress, 0);
    let local = ".local .u32 array[4]; mov.u64 %x, array; mad.wide.u32 %x, %t, 4, %x;\n";
    check_fault(&format!("{local} st.local.u32 [%x], 1;"), IllegalAddress, 4);
    check_fault("cvta.param.u64 %x, out; st.u32 [%x], 1;", IllegalAddress, 0);
    check_fault("ld.param.u32 %r, [out+8];", IllegalAddress, 0);
}

#[test]
fn an_inactive_lane_may_hold_any_address() {
    let body = "setp.lt.u32 %p, %t, 20; selp.u64 %x, %out, 3, %p; @%p ld.u32 %a, [%x+512];
        @%p st.u32 [%x+512], %a; mov.u32 %r, 1;";
    Rig::new(&wrap("", body)).check("k", 32, |_| 1);
}

#[test]
fn traps_and_bad_operands_stop_a_kernel() {
    check_fault("setp.eq.u32 %p, %t, 33; @%p trap;", Trap, 33);
    check_fault("list: .branchtargets a, a; brx.idx %t, list; a:", IllegalInstruction, 2);
    check_fault("mov.u32 %a, 16; bar.sync %a;", IllegalInstruction, 0);
    check_fault("mov.u32 %a, 33; bar.sync 0, %a;", IllegalInstruction, 0);
}

#[test]
fn a_deadlock_is_a_fault() {
    check_fault("bar.sync 0, 96;", Deadlock, 0);
    check_fault("shr.u32 %a, %t, 5; bar.sync %a;", Deadlock, 0);
    check_fault("and.b32 %a, %t, 1; barrier.sync %a;", Deadlock, 0);
    check_fault("setp.eq.u32 %p, %t, 7; @!%p barrier.sync 0;\n@%p bar.warp.sync -1;", Deadlock, 7);
}

#[test]
fn endless_recursion_overflows_the_stack() {
    let rig = Rig::new(&wrap(".func f() { call f; ret; }", "call f;"));
    let result = rig.try_run("k", shape(1, 3), &[]);
    assert!(matches!(result, Err(Error::Fault { kind: StackOverflow, .. })), "{result:?}");
}

#[test]
fn the_first_block_that_faults_is_reported_with_any_number_of_threads() {
    let body = "work: add.u32 %a, %a, 1; setp.lt.u32 %p, %a, 2000; @%p bra work;
        mov.u32 %b, %ctaid.x; setp.ge.u32 %p, %b, 300; @%p trap; exit;";
    let rig = Rig::on(CpuDevice::new(4).unwrap(), &wrap("", body));
    let message = rig.try_run("k", shape(1000, 64), &[]).unwrap_err().to_string();
    assert!(message.contains("block (300, 0, 0)"), "{message}");
}

#[test]
fn what_is_not_implemented_is_named() {
    let external = ".extern .func (.param .b64 p) malloc(.param .b64 n);";
    for (body, named) in [
        ("movmatrix.sync.aligned.m8n8.trans.b16 %a, %b;", "movmatrix"),
        ("add.novel.u32 %a, %b, %c;", "`.novel`"),
        ("add.sat.u32 %a, %b, %c;", "`.sat`"),
        ("max.f32 %a, %b, %c, %r;", "too many operands"),
        ("add.u32 %a, %b;", "too few operands"),
        ("add.u64 %x, %a, 1;", "`%a`"),
        ("mov.u32 %a, %pm0;", "`%pm0`"),
        ("bra nowhere;", "`nowhere`"),
        ("call (%x), malloc, (%y);", "`malloc`"),
    ] {
        let module = warpguard_ptx::parse(&wrap(external, body)).unwrap();
        let result = CpuDevice::new(1).unwrap().compile(&module, "k");
        let Err(Error::Unsupported(message)) = result else { panic!("{body}: {result:?}") };
        let parts = ["`k`", &format!("PTX line {}", HEAD_LINES + 1), named];
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn a_launch_that_does_not_fit_is_refused() {
    let rig = Rig::new(&wrap("", "").replace("out) {", "out) .maxntid 256 {"));
    let kernel = rig.compile("k").unwrap();
    let params = BUFFER.to_le_bytes();
    for (shape, params) in [
        (shape(1, 32), &params[..4]),
        (shape(0, 32), &params),
        (shape(1, 257), &params),
        (LaunchShape { shared: 228 << 10, ..shape(1, 32) }, &params),
        (LaunchShape { cooperative: true, ..shape(132 * 8 + 1, 256) }, &params),
    ] {
        let result = rig.device.launch(kernel, &shape, params);
        assert!(matches!(result, Err(Error::InvalidLaunch(_))), "{shape:?}: {result:?}");
    }
}

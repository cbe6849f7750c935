//! The order of blocks, and several threads.

use crate::support::{Rig, shape, wrap};
use warpguard_cpu::CpuDevice;
use warpguard_device::{Device, Dim3, LaunchShape};

/// Long enough for a launch to spread over threads.
const WORK: &str = "work: add.u32 %c, %c, 1; setp.lt.u32 %p, %c, 500; @%p bra work;";

#[test]
fn every_thread_of_a_three_dimensional_launch_runs_once() {
    let mut body = String::new();
    for register in ["ctaid.z", "ctaid.y", "ctaid.x", "tid.z", "tid.y", "tid.x"] {
        body += &format!(
            "mov.u32 %a, %n{register}; mov.u32 %b, %{register}; mad.lo.u32 %r, %r, %a, %b;"
        );
    }
    body += "mad.wide.u32 %x, %r, 4, %out; add.u32 %r, %r, 1; red.global.add.u32 [%x], %r; exit;";
    let rig = Rig::new(&wrap("", &body));
    let shape = LaunchShape::new(Dim3::new(2, 3, 4), Dim3::new(5, 3, 7));
    for seed in [0, 1] {
        rig.device.reorder(seed);
        assert_eq!(rig.run("k", shape, 2520), (1..=2520).collect::<Vec<_>>());
    }
}

#[test]
fn atomics_are_atomic_across_threads() {
    let body =
        format!("{WORK} red.global.add.u32 [%out], 1; atom.global.add.u32 %a, [%out+4], 2; exit;");
    let rig = Rig::on(CpuDevice::new(4).unwrap(), &wrap("", &body));
    assert_eq!(rig.run("k", shape(2000, 128), 2), [256_000, 512_000]);
}

/// Each warp writes its number into the next free word.
fn tickets(threads: usize, seed: u64) -> Vec<u32> {
    let body = format!(
        "{WORK} and.b32 %a, %t, 31; setp.ne.u32 %p, %a, 0; @%p exit;
        mov.u32 %a, %ctaid.x; mov.u32 %b, %warpid; mad.lo.u32 %r, %a, 4, %b;
        atom.global.add.u32 %t, [%out+-4], 1;"
    );
    let rig = Rig::on(CpuDevice::new(threads).unwrap(), &wrap("", &body));
    rig.device.reorder(seed);
    rig.run("k", shape(2500, 128), 10_000)
}

#[test]
fn the_order_depends_on_the_seed_alone() {
    let usual: Vec<u32> = (0..10_000).collect();
    assert_eq!(tickets(1, 0), usual);
    assert_eq!(tickets(4, 0), usual);
    let mut other = tickets(1, 7);
    assert_eq!(tickets(4, 7), other);
    assert_ne!(tickets(1, 8), other);
    assert_ne!(other[0] / 4, 0, "the blocks keep their order");
    assert_ne!(other[0] % 4, 0, "the warps keep their order");
    other.sort_unstable();
    assert_eq!(other, usual);
}

#[test]
fn a_sum_of_floats_is_the_same_with_any_number_of_threads() {
    let body = format!(
        "{WORK} mov.u32 %a, %ctaid.x; mad.lo.u32 %a, %a, 977, %t; cvt.rn.f32.u32 %b, %a;
        red.global.add.f32 [%out], %b; exit;"
    );
    let rig = Rig::on(CpuDevice::new(4).unwrap(), &wrap("", &body));
    let terms = (0..2000).flat_map(|block| (0..64).map(move |t| (block * 977 + t) as f32));
    assert_eq!(rig.run("k", shape(2000, 64), 1), [terms.sum::<f32>().to_bits()]);
}

/// Each block waits for the word of the block `step` away, and writes one more than it finds.
fn chain(step: i32, blocks: u32, threads: u32, seed: u64) -> Vec<u32> {
    let body = format!(
        "mov.u32 %t, %ctaid.x; add.s32 %a, %t, {step}; setp.ge.u32 %p, %a, {blocks}; @%p bra done;
        mad.wide.u32 %x, %a, 4, %out;
        spin: ld.acquire.gpu.u32 %r, [%x]; setp.eq.u32 %p, %r, 0; @%p bra spin;
        done: add.u32 %r, %r, 1;"
    );
    let rig = Rig::on(CpuDevice::new(2).unwrap(), &wrap("", &body));
    rig.device.reorder(seed);
    rig.run("k", shape(blocks, threads), blocks as usize)
}

#[test]
fn a_block_may_wait_for_an_earlier_one_in_any_order() {
    for seed in [0, 1] {
        assert_eq!(chain(-1, 300, 1024, seed), (1..=300).collect::<Vec<_>>());
    }
}

#[test]
fn a_block_may_wait_for_a_later_one_that_can_be_resident() {
    assert_eq!(chain(1, 100, 32, 0), (1..=100).rev().collect::<Vec<_>>());
}

#[test]
fn blocks_take_the_sms_in_turn() {
    let rig = Rig::new(&wrap("", "mov.u32 %t, %ctaid.x; mov.u32 %r, %smid;"));
    assert_eq!(rig.run("k", shape(300, 1), 300), (0..300).map(|b| b % 132).collect::<Vec<_>>());
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_hosts_floating_point_mode_reaches_no_kernel() {
    let rig = Rig::new(&wrap("", "add.rn.f32 %r, %t, %t;"));
    let (flushing, mut after) = (0x9FC0u32, 0u32);
    // SAFETY: the mode is this thread's own, and the test does no floating-point arithmetic.
    unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const flushing) };
    rig.check("k", 32, |t| 2 * t);
    // SAFETY: as above, and the pointers are valid.
    unsafe {
        std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut after, in(reg) &0x1F80u32)
    };
    assert_eq!(after & !0x3F, flushing);
}

/// All blocks store their lanes' numbers to the same places, and each reads them back, in every
/// width and in each pattern that has code of its own. The buffer's first word counts wrong values.
#[test]
fn blocks_that_race_see_values_that_were_stored() {
    let mut body = format!("{WORK} cvt.u64.u32 %y, %t; .reg .b64 %v, %w, %at;");
    let patterns = ["mov.b64 %w, %y;", "shr.u64 %w, %y, 3;", "mul.lo.u64 %w, %y, 5;"];
    for (place, (bits, pattern)) in
        (1..).zip([8, 16, 32, 64].iter().flat_map(|bits| patterns.map(|pattern| (bits, pattern))))
    {
        body += &format!(
            "{pattern} mad.lo.u64 %at, %w, {}, %out; add.u64 %w, %w, 1;
            st.global.u{bits} [%at+{offset}], %w; ld.global.u{bits} %v, [%at+{offset}];
            setp.ne.u64 %p, %v, %w; @%p red.global.add.u32 [%out], 1;",
            bits / 8,
            offset = place * 2048
        );
    }
    let ptx = wrap("", &(body + "exit;"));
    let words = [CpuDevice::new(4).unwrap(), CpuDevice::new(4).unwrap().without_extensions()]
        .map(|device| Rig::on(device, &ptx).run("k", shape(500, 32), 13 * 512));
    assert!(words[0][0] == 0 && words[0] == words[1]);
    assert_eq!(words[0][7 * 512..][..33], *Vec::from_iter((1..=32).chain([0])));
}

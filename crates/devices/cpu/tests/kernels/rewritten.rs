//! What the passes write, held against rules of PTX that compiled programs seldom touch.

use crate::support::{BUFFER, END, Rig, shape, wrap};
use warpguard_device::layout::{self, CONTROL, GRANULE, ORIGIN, PLACEMENT};
use warpguard_device::{Backing, Device, LaunchShape};
use warpguard_passes::injection::{Group, SiteSelection};
use warpguard_passes::instrument::{self};
use warpguard_passes::replicate::{
    self, Arrangement, Axis, KernelTraits, Replica, ReplicaParams, placement,
};
use warpguard_passes::sandbox::{Halt, KernelParams, ReplicaRole};
use warpguard_passes::{Placement, Prepared, check_ranges, prepare};
use warpguard_ptx::{Module, parse};
use warpguard_testkit::assemble;

fn prepared(ptx: &str) -> Prepared {
    assemble(ptx, "sm_90").unwrap();
    prepare(&parse(ptx).unwrap(), "k", &Placement::default()).unwrap()
}

fn options(arrangement: Arrangement) -> replicate::Options {
    replicate::Options { arrangement, copies: 2, cooperative: false, pointers: 0, outputs: None }
}

/// The text of a replica, once `ptxas` has taken it.
fn replica(ptx: &str, arrangement: Arrangement, is_sandboxed: bool) -> String {
    let Replica { body, prologue } =
        replicate::replicate(&prepared(ptx), &options(arrangement)).unwrap();
    let options = instrument::Options { role: ReplicaRole::Replica, ..Default::default() };
    let module = match is_sandboxed {
        true => instrument::instrument(&body, Some(&prologue), &options).unwrap().0,
        false => prologue.attach(&body),
    };
    let text = module.to_ptx().to_string();
    assemble(&text, "sm_90").unwrap();
    text
}

/// A kernel in the sandbox.
fn sandboxed(ptx: &str, options: &instrument::Options) -> (Module, instrument::Interface) {
    let (module, interface) = instrument::instrument(&prepared(ptx), None, options).unwrap();
    (module.to_ptx(), interface)
}

fn run(device: &dyn Device, module: &Module, shape: LaunchShape, params: &[u8]) {
    device.launch(device.compile(module, "k").unwrap(), &shape, params).unwrap();
}

fn words<const N: usize>(device: &dyn Device, address: u64) -> [u32; N] {
    let mut bytes = [[0; 4]; N];
    device.read(address, bytes.as_flattened_mut()).unwrap();
    bytes.map(u32::from_le_bytes)
}

#[test]
fn an_idle_block_draws_again_when_it_is_moved() {
    let ptx = wrap("", "mov.u32 %t, %ctaid.x; add.u32 %r, %t, 7;");
    // Both blocks start on SM 0, and are on SM 1 once they have slept for a while.
    let moving = |line: &str| match line.strip_suffix(", %smid;") {
        Some(start) => {
            let sm = start.rsplit(' ').next().unwrap();
            format!("{start}, %clock; shr.u32 {sm}, {sm}, 16; min.u32 {sm}, {sm}, 1;\n")
        }
        None => format!("{line}\n"),
    };
    let text: String = replica(&ptx, Arrangement::Claimed, false).lines().map(moving).collect();
    let assignment = ReplicaParams {
        grid_x: 2,
        grid_y: 1,
        grid_z: 1,
        blocks: 2,
        sms: 2,
        set_size: 1,
        last_set: 1,
        set_block: 1,
        step: 2,
        busy_sets: 2,
        counters: placement::COUNTERS,
        ..Default::default()
    };
    let device = Rig::new("").device;
    device.map(PLACEMENT..PLACEMENT + GRANULE, Backing::Device).unwrap();
    let mut params = BUFFER.to_le_bytes().to_vec();
    assignment.append(&mut params, &[]);
    run(&device, &parse(&text).unwrap(), LaunchShape { shared: 16, ..shape(2, 1) }, &params);
    assert_eq!(words(&device, BUFFER), [7, 8]);
    assert_eq!(words(&device, placement::STUCK), [0]);
}

#[test]
fn a_sandboxed_barrier_counts_a_warp_whole_when_some_lanes_have_exited() {
    // Of two warps, of which the second is short, only the odd lanes stay.
    let ptx = wrap(
        ".shared .align 4 .b8 cells[256];",
        "and.b32 %a, %t, 1; setp.eq.u32 %p, %a, 0; @%p exit; mov.u32 %c, cells;
        mad.lo.u32 %a, %t, 4, %c; st.shared.u32 [%a], %t; barrier.sync 1, 64;
        sub.u32 %b, 40, %t; mad.lo.u32 %b, %b, 4, %c; ld.shared.u32 %r, [%b];
        barrier.sync 1, 64; st.shared.u32 [%a], 0; barrier.sync 2;",
    );
    let expected: [u32; 40] =
        std::array::from_fn(|thread| thread as u32 % 2 * (40 - thread as u32));
    assert_eq!(Rig::new(&ptx).run("k", shape(1, 40), 40), expected);

    let (module, interface) = sandboxed(&ptx, &Default::default());
    assemble(&module.to_string(), "sm_90").unwrap();
    let device = Rig::new("").device;
    for start in [CONTROL, layout::dirty_byte(ORIGIN)] {
        device.map(start..start + GRANULE, Backing::Device).unwrap();
    }
    let orders = KernelParams {
        low: ORIGIN,
        size: END - ORIGIN,
        fuel: 999,
        patience: 999,
        ..Default::default()
    };
    let (shape, params) = interface.launch(&shape(1, 40), &BUFFER.to_le_bytes(), orders).unwrap();
    run(&device, &module, shape, &params);
    assert_eq!(words(&device, CONTROL), [0], "it halted");
    assert_eq!(words(&device, BUFFER), expected);
}

#[test]
fn no_branch_or_load_is_uniform_in_a_warp_of_several_replicas_or_turns() {
    let ptx =
        wrap("", "ldu.global.u32 %r, [%out]; setp.eq.u32 %p, %r, 0; @%p bra.uni on; exit; on:");
    for (arrangement, uniform) in [
        (Arrangement::Claimed, true),
        (Arrangement::Threads(Axis::X), false),
        (Arrangement::Reshaped { looped: true, divided: false }, false),
    ] {
        let replica = replica(&ptx, arrangement, false);
        assert_eq!(
            [".uni", "ldu."].map(|word| replica.contains(word)),
            [uniform; 2],
            "{arrangement:?}"
        );
    }
}

#[test]
fn a_generic_access_may_name_its_variable() {
    let ptx = wrap(
        ".shared .align 4 .b8 near[8];",
        ".local .align 4 .b8 mine[8]; st.u32 [mine+4], %t; ld.u32 %a, [mine+4]; ld.u32 %b, [near+4];
        mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r, %c}, {%a, %b}, {%a}, {%a, %b};",
    );
    assert!(replica(&ptx, Arrangement::Whole, false).contains("[near+4]"));
    assert!(!replica(&ptx, Arrangement::Threads(Axis::X), true).contains("[near+4]"));
    assemble(&check_ranges(&prepared(&ptx), false).unwrap().to_ptx().to_string(), "sm_90").unwrap();
}

#[test]
fn parameters_may_outgrow_the_version_of_their_module() {
    let ptx = wrap("", "mov.u32 %r, 1;").replace(".version 8.2", ".version 7.8");
    assert!(replica(&ptx, Arrangement::Whole, true).contains(".version 7.8"));
    let large = ptx.replace(".u64 out)", ".u64 out, .param .b8 more[4088])");
    assert!(replica(&large, Arrangement::Whole, true).contains(".version 8.1"));
}

#[test]
fn a_kernel_that_spills_to_shared_memory_can_be_rewritten() {
    let body = ".pragma \"enable_smem_spilling\"; ld.shared.u32 %r, [near];";
    let ptx = wrap(".shared .b32 near;", body).replace(".version 8.2", ".version 9.0");
    assert!(replica(&ptx, Arrangement::Claimed, false).contains(".extern .shared"));
    let module = sandboxed(&ptx, &Default::default()).0;
    assemble(&module.to_string(), "sm_90").unwrap();
}

#[test]
fn what_a_replica_cannot_stand_in_for_is_found() {
    let clusters = prepared(&wrap("", "mov.v4.u32 {%r, %a, %b, %c}, %clusterid;"));
    let refusal = replicate::replicate(&clusters, &options(Arrangement::Claimed)).err().unwrap();
    assert!(refusal.to_string().contains("all axes"), "{refusal}");
    let tiles = prepared(&wrap("", "mov.u32 %r, %reserved_smem_offset_1;"));
    assert!(KernelTraits::of(&tiles).partial_barrier.is_some());
}

/// Runs 64 sandboxed blocks that wait for a word which stays 0, after block 63 has done `last`. Gives
/// the halt, and the instructions that ran as a multiple of one thread's fuel.
fn wait_in_vain(last: &str) -> (Option<Halt>, f64) {
    const FUEL: u64 = 3_000_000;
    let body = format!(
        "mov.u32 %a, %ctaid.x; setp.ne.u32 %p, %a, 63; @%p bra wait; {last}
        wait: ld.acquire.gpu.u32 %b, [%out+8]; setp.eq.u32 %q, %b, 0; mov.u32 %c, 0; @%q bra wait;"
    );
    let options =
        instrument::Options { sites: Some(SiteSelection::of(Group::Gp)), ..Default::default() };
    let (module, interface) = sandboxed(&wrap("", &body), &options);
    let device = Rig::new("").device;
    let dirty = layout::dirty_byte(ORIGIN) / GRANULE * GRANULE;
    for start in [CONTROL, dirty] {
        device.map(start..start + GRANULE, Backing::Device).unwrap();
    }
    let (low, size, flags) = (ORIGIN, END - ORIGIN, KernelParams::TALLY);
    let orders =
        KernelParams { low, size, fuel: FUEL, blocks: u64::MAX, flags, ..Default::default() };
    let (shape, params) = interface.launch(&shape(64, 1), &BUFFER.to_le_bytes(), orders).unwrap();
    run(&device, &module, shape, &params);
    let sites: u32 =
        words::<64>(&device, CONTROL + warpguard_passes::sandbox::TALLY_OFFSET).iter().sum();
    // Two of the loop's four instructions are sites.
    (Halt::from_code(words::<1>(&device, CONTROL)[0].into()), 2.0 * f64::from(sites) / FUEL as f64)
}

#[test]
fn waiting_blocks_stop_soon_after_a_crash_or_in_a_deadlock() {
    let (halt, work) = wait_in_vain("trap;");
    assert!(halt == Some(Halt::Trap) && work < 0.1, "{halt:?} after {work}");
    let (halt, work) = wait_in_vain("");
    assert!(halt == Some(Halt::OutOfFuel) && work < 2.0, "{halt:?} after {work}");
}

#[test]
fn a_block_that_polls_and_counts_is_not_taken_for_deadlocked() {
    let counts = "\ncount: ld.acquire.gpu.u32 %b, [%out+8]; add.u32 %r, %r, 1;
        setp.lt.u32 %p, %r, 8000; @%p bra count; st.release.gpu.u32 [%out+8], 1;";
    assert_eq!(wait_in_vain(counts).0, None);
}

//! What each pass writes, kept in `snapshots/`. `ptxas` must take all of it.
//!
//! After a change that is meant, run the tests with `INSTA_UPDATE=always`, and read the difference in git.

use crate::{place, prepare};
use warpguard_device::Alias;
use warpguard_device::layout::{COUNTS, FIRST_ALLOCATION};
use warpguard_passes::duplicate::{Expectation, duplicate};
use warpguard_passes::injection::{Group, SiteSelection};
use warpguard_passes::instrument::{BuildKind, Options, instrument};
use warpguard_passes::replicate::{self, Arrangement, Axis, Replica};
use warpguard_passes::sandbox::ReplicaRole;
use warpguard_passes::writers::{Layout, trace_writers};
use warpguard_passes::{
    Prepared, Watch, alias, check_ranges, confine_stores, counted, silence, slice, watch,
};
use warpguard_ptx::{Module, parse};

const SUM: &str = include_str!("../kernels/sum.ptx");
const TILE: &str = include_str!("../kernels/tile.ptx");

#[track_caller]
fn check(name: &str, output: Module) {
    let text = output.to_string();
    warpguard_testkit::assemble(&text, "sm_90").unwrap_or_else(|error| panic!("{name}: {error}"));
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text);
    });
}

fn sum() -> Prepared {
    prepare(SUM).unwrap()
}

fn tile() -> Prepared {
    prepare(TILE).unwrap()
}

fn replica(kernel: &Prepared, arrangement: Arrangement) -> Replica {
    let pointers = (1 << replicate::roots(kernel.kernel()).len()) - 1;
    let options =
        replicate::Options { arrangement, copies: 2, cooperative: false, pointers, outputs: None };
    replicate::replicate(kernel, &options).unwrap()
}

#[test]
fn preparation_and_slices() {
    check("prepare", sum().to_ptx());
    check("slice", slice(&sum()).unwrap().to_ptx());
    let registered = Alias { host: 0x7f00_0000_0000, len: 4096, copy: FIRST_ALLOCATION };
    check("alias", alias(sum(), &[registered]).to_ptx());
}

#[test]
fn builds_that_measure() {
    let module = parse(SUM).unwrap();
    check("count", counted(&module, "sum", &place(&module), COUNTS).unwrap().to_ptx());
    check("watch", watch(&sum().to_ptx(), "sum", Watch::Pages).unwrap());
    let layout =
        Layout { memory: 1 << 40..1 << 41, map_offset: 1 << 42, table: 1 << 44, loads: true };
    check("writers", trace_writers(sum(), &layout).to_ptx());
    check("silence", silence(tile()).to_ptx());
}

#[test]
fn the_sandbox_injection_and_block_replay() {
    let transient = Some(SiteSelection::of(Group::Gp));
    let lasting = Some(SiteSelection { lasting: true, ..SiteSelection::of(Group::Fp32) });
    for (name, kernel, sites, kind) in [
        ("sandbox", sum(), None, BuildKind::WholeLaunch),
        ("inject", sum(), transient, BuildKind::WholeLaunch),
        ("inject_lasting", sum(), lasting, BuildKind::WholeLaunch),
        (
            "inject_terms",
            silence(tile()),
            Some(SiteSelection::of(Group::Mma)),
            BuildKind::WholeLaunch,
        ),
        ("access_trace", sum(), None, BuildKind::AccessTrace),
        ("block_jobs", sum(), transient, BuildKind::BlockJobs),
        ("in_views", sum(), transient, BuildKind::InViews),
    ] {
        let (module, _) =
            instrument(&kernel, None, &Options { sites, kind, ..Options::default() }).unwrap();
        check(name, module.to_ptx());
    }
}

#[test]
fn replicas_and_range_checks() {
    for (name, arrangement) in [
        ("replicate_whole", Arrangement::Whole),
        ("replicate_claimed", Arrangement::Claimed),
        ("replicate_blocks", Arrangement::Blocks(Axis::Y)),
        ("replicate_threads", Arrangement::Threads(Axis::X)),
        ("replicate_reshaped", Arrangement::Reshaped { looped: true, divided: false }),
    ] {
        let Replica { body, prologue } = replica(&sum(), arrangement);
        check(name, prologue.attach(&body).to_ptx());
    }
    let Replica { body, prologue } = replica(&sum(), Arrangement::Whole);
    let options = Options { role: ReplicaRole::Contained, ..Options::default() };
    check("replica_in_sandbox", instrument(&body, Some(&prologue), &options).unwrap().0.to_ptx());
    let expectation = Expectation { outputs: Some(1), are_unread: true };
    check("duplicate", duplicate(&sum(), expectation).unwrap().to_ptx());
    check("confine_stores", confine_stores(&sum()).unwrap().to_ptx());
    check("check_ranges", check_ranges(&tile(), false).unwrap().to_ptx());
    assert!(check_ranges(&sum(), false).is_none());
}

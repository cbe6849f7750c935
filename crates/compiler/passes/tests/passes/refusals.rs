//! A pass refuses what it can't make safe, and names the line.

use crate::prepare;
use warpguard_passes::instrument::check_sandboxable;
use warpguard_passes::slice;

/// A kernel that has `body` on line 6.
fn kernel(body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry k(.param .u64 data) {{
        .reg .pred %p; .reg .b32 %x; .reg .b64 %at; ld.param.u64 %at, [data];\n{body}\nret; }}"
    )
}

#[test]
fn the_sandbox_takes_only_instructions_whose_effects_are_all_known() {
    assert_eq!(check_sandboxable(&prepare(&kernel("ld.global.u32 %x, [%at];")).unwrap()), Ok(()));
    for body in [
        "invented.u32 %x, [%at];",
        "ld.global.invented.u32 %x, [%at];",
        "ld.shared::cluster.u32 %x, [%x];",
        "barrier.cluster.arrive;",
        "mbarrier.init.shared.b64 [%x], 1;",
        "cp.async.bulk.prefetch.L2.global [%at], 64;",
    ] {
        let refusal =
            prepare(&kernel(body)).and_then(|kernel| check_sandboxable(&kernel)).expect_err(body);
        assert_eq!(refusal.line, Some(6), "{body}: {refusal}");
    }
}

#[test]
fn blocks_that_may_wait_for_each_other_are_not_sliced() {
    let waiting =
        |load| kernel(&format!("AGAIN: {load} %x, [%at]; setp.eq.u32 %p, %x, 0; @%p bra AGAIN;"));
    assert!(slice(&prepare(&waiting("ld.global.u32")).unwrap()).is_ok());
    let refusal = slice(&prepare(&waiting("ld.volatile.global.u32")).unwrap()).unwrap_err();
    assert!(refusal.reason.contains("wait for each other"));
}

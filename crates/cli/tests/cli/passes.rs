//! `warpguard ptx`, with `ptxas` as the judge of what the passes write.

use crate::support::{TestFolder, words};
use std::process::Command;
use warpguard_testkit::{assemble, ptx, sample, tool};

#[test]
fn ptxas_takes_prepared_and_sandboxed_kernels() {
    let folder = TestFolder::new("cpu");
    folder.write("hazards.ptx", ptx("tests/programs/hazards.cu", &["-lineinfo"]));
    for pass in ["contract", "place", "guard", "inject"] {
        let output = folder.warpguard(&["ptx", "hazards.ptx", "--pass", pass]).success().stdout;
        assert_eq!(output.matches(".entry").count(), 6);
        assert_eq!(output.contains(".const"), pass == "contract");
        assemble(&output, "sm_90").unwrap();
    }
    for group in ["pred", "address"] {
        let output = folder
            .warpguard(&[
                "ptx",
                "hazards.ptx",
                "--pass",
                "inject",
                "--group",
                group,
                "--kernel",
                "pointers",
            ])
            .success()
            .stdout;
        assert_eq!(output.matches(".entry").count(), 1);
        assemble(&output, "sm_75").unwrap();
    }
}

#[test]
fn ptxas_takes_every_form_of_replica() {
    let folder = TestFolder::new("cpu");
    for (build, passes) in
        [("-lineinfo", &["place", "inject", "inject --lasting"][..]), ("-G", &["place"])]
    {
        folder.write("k.ptx", ptx("tests/programs/replicated.cu", &[build]));
        for scheme in sample(1, ["serial", "half", "reshape", "rmt-block-y", "rmt-thread-x"]) {
            for pass in passes {
                let flags = format!("ptx k.ptx --protect tmr --scheme {scheme} --pass {pass}");
                let output = folder.warpguard(&words(&flags)).success().stdout;
                assert_eq!(output.matches(".entry").count(), 17);
                assemble(&output, "sm_90").unwrap_or_else(|error| panic!("{flags}: {error}"));
            }
        }
    }
}

/// On Hopper, lanes that meet at two different counting barriers get the count in the wrong register.
#[test]
fn barriers_that_count_are_in_one_place() {
    let folder = TestFolder::new("cpu");
    folder.write("k.ptx", ptx("tests/programs/replicated.cu", &["-lineinfo"]));
    for flags in ["transpose --pass place --protect dmr --scheme reshape", "census --pass inject"] {
        let output =
            folder.warpguard(&words(&format!("ptx k.ptx --kernel {flags}"))).success().stdout;
        let here = folder.path("");
        folder.write("k.cubin", assemble(&output, "sm_90").unwrap());
        let listing = Command::new(tool(&["nvdisasm"])).arg("k.cubin").current_dir(here).output();
        let listing = String::from_utf8(listing.unwrap().stdout).unwrap();
        assert_eq!(listing.matches("B2R.RESULT").count(), 1, "{flags}");
    }
}

/// `ptxas` decides for itself in the original, and has no choice after the pass.
#[test]
fn contraction_is_fixed_as_ptxas_would_choose_it() {
    let folder = TestFolder::new("cpu");
    for body in [
        "mul.f32 %p, %a, %b; add.f32 %x, %p, %c; mov.f32 %y, %d;",
        "mul.f32 %p, %a, %b; add.f32 %x, %c, %p; mov.f32 %y, %d;",
        "mul.f32 %p, %a, %b; sub.f32 %x, %p, %c; mov.f32 %y, %d;",
        "mul.f32 %p, %a, %b; sub.f32 %x, %c, %p; mov.f32 %y, %d;",
        "mul.f32 %p, %a, %b; mul.f32 %q, %c, %d; add.f32 %x, %p, %q; mov.f32 %y, %d;",
        "mul.f32 %p, %a, %b; mul.f32 %q, %c, %d; sub.f32 %x, %q, %p; mov.f32 %y, %d;",
        "mul.f32 %p, %a, %b; add.f32 %x, %p, %c; add.f32 %y, %p, %d;",
        "mul.f32 %p, %a, %b; add.f32 %x, %p, %c; mov.f32 %y, %p;",
        "mul.rn.f32 %p, %a, %b; add.f32 %x, %p, %c; mov.f32 %y, %d;",
    ] {
        let original = format!(
            ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry k(.param .u64 data) {{
             .reg .f32 %a, %b, %c, %d, %p, %q, %x, %y; .reg .b64 %at; ld.param.u64 %at, [data];
             ld.global.v4.f32 {{%a, %b, %c, %d}}, [%at]; {body} st.global.v2.f32 [%at], {{%x, %y}}; ret; }}"
        );
        folder.write("k.ptx", &original);
        let fixed = folder.warpguard(&["ptx", "k.ptx", "--pass", "contract"]).success().stdout;
        assert!(
            !["mul.f32", "add.f32", "sub.f32"].iter().any(|open| fixed.contains(open)),
            "{fixed}"
        );
        assert!(assemble(&original, "sm_90") == assemble(&fixed, "sm_90"), "{body}\n{fixed}");
    }
}

#[test]
fn a_block_index_inside_a_vector_is_replaced_too() {
    let folder = TestFolder::new("cpu");
    let kernel = ".version 8.0\n.target sm_90\n.address_size 64
        .visible .entry k(.param .u64 out) { .reg .b64 %at, %both; ld.param.u64 %at, [out];
        mov.b64 %both, {%ctaid.x, %ctaid.y}; st.global.u64 [%at], %both; ret; }";
    folder.write("k.ptx", kernel);
    for flags in ["--pass slice", "--pass place --protect dmr --scheme half"] {
        let output = folder.warpguard(&words(&format!("ptx k.ptx {flags}"))).success().stdout;
        let packing = output.lines().find(|line| line.contains("mov.b64 %both")).unwrap();
        assert!(!packing.contains("%ctaid"), "{flags}: {packing}");
        assemble(&output, "sm_90").unwrap();
    }
}

//! warpguard runs the code that the driver would run, whatever the build's flags and the names in
//! its PTX.

use crate::support::{
    CommandOutput, TestFolder, command_like, in_parallel, on_both_devices, path_string, words,
};
use std::process::Command;
use warpguard_passes::AssemblerOptions;
use warpguard_testkit::{program, ptx, ptxas};

on_both_devices!(
    a_program_prints_what_its_machine_code_would,
    names_in_the_ptx_change_no_result,
    a_debug_build_in_a_workload_fuses_nothing,
    redux_is_in_no_typed_group_but_earlier_ids_still_hit_it,
);

/// The expected lines are for a device of compute capability 9.0.
fn a_program_prints_what_its_machine_code_would(folder: &TestFolder) {
    let build = |flags| {
        path_string(program("tests/programs/builds.cu", &words(&format!("-cudart shared {flags}"))))
    };
    let builds = [
        ("-arch=sm_90a", "901 fused fused\n"),
        ("-arch=compute_80 --fmad=false", "800 rounded rounded\n"),
        ("-arch=sm_90 --Ofast-compile=max", "900 rounded rounded\n"),
    ];
    in_parallel(builds.into_iter(), |(flags, expected)| {
        let app = build(flags);
        if folder.device == "cuda" {
            let native = CommandOutput::of(&mut command_like(&folder.command(&["run"]), &app));
            assert_eq!(native.success().stdout, expected, "{flags}");
        }
        assert_eq!(
            folder.run("--protect dmr", &["--", &app]).0.success().stdout,
            expected,
            "{flags}"
        );
        // A campaign fails unless its replay gives what was recorded.
        assert_eq!(folder.inject("-n 5", &["--", &app]).summary["covered"], 1.0);
    });
}

/// Assembles `text`, and returns only the code of kernel `k`. Other sections would differ, since
/// they record the assembler's arguments.
fn machine_code(folder: &TestFolder, text: &str, options: &str) -> Vec<u8> {
    folder.write("k.ptx", text);
    let mut command = Command::new(ptxas());
    command.args(words(&format!("-arch=sm_90 k.ptx -o k.cubin {options}")));
    CommandOutput::of(command.current_dir(folder.path(""))).success();
    let cubin = std::fs::read(folder.path("k.cubin")).unwrap();
    let sections = warpguard_runtime::image::elf::sections(&cubin).unwrap();
    sections.iter().find(|section| section.name == ".text.k").unwrap().data.to_vec()
}

#[test]
fn options_that_are_written_out_give_the_same_machine_code() {
    let original = ".version 8.0\n.target sm_90\n.address_size 64
        .visible .entry k(.param .u64 data) {
        .reg .b64 %at; .reg .f32 %f<9>; .reg .b16 %h<4>; .shared .f32 tile; ld.param.u64 %at, [data];
        ld.global.f32 %f0, [%at]; ld.f32 %f1, [%at+64]; ld.global.nc.f32 %f2, [%at+128];
        ld.global.cs.f32 %f3, [%at+192]; ld.volatile.global.f32 %f4, [%at+256];
        ld.global.L1::evict_last.f32 %f5, [%at+320]; ld.shared.f32 %f6, [tile];
        ld.global.v2.b16 {%h0, %h1}, [%at+384]; mul.f16 %h2, %h0, %h1; add.f16 %h3, %h2, %h0;
        mul.ftz.f32 %f7, %f0, %f1; sub.ftz.f32 %f8, %f7, %f2;
        st.global.f32 [%at], %f8; st.f32 [%at+64], %f3; st.global.cs.f32 [%at+128], %f4;
        st.volatile.global.f32 [%at+192], %f5; st.global.f32 [%at+256], %f6;
        st.global.b16 [%at+384], %h3; ret; }";
    let folder = TestFolder::new("cpu");
    let usual = machine_code(&folder, original, "");
    for options in [
        "--fmad=false",
        "-fmad false -dlcm=cg",
        "--def-load-cache cv -dscm=wt",
        "-flcm=cg --force-store-cache=cg",
    ] {
        let mut text = original.to_owned();
        AssemblerOptions::parse(options).apply(&mut text).unwrap();
        let expected = machine_code(&folder, original, options);
        assert!(
            expected != usual && machine_code(&folder, &text, "") == expected,
            "{options}: {text}"
        );
    }
    for (options, fuses) in [("-O0", false), ("-g", false), ("-O0 -O3 -lineinfo", true)] {
        let mut text = original.to_owned();
        AssemblerOptions::parse(options).apply(&mut text).unwrap();
        assert_eq!(text == original, fuses, "{options}");
    }
}

fn a_debug_build_in_a_workload_fuses_nothing(folder: &TestFolder) {
    folder.write("k.ptx", ptx("tests/programs/builds.cu", &["-G"]));
    // 1 + 2⁻²⁰, and -(1 + 2⁻¹⁹).
    let workload = "ptx = 'k.ptx'\noutputs = ['v']\n[buffers]
        v = { dtype = 'u32', values = [0x3f800008, 0xbf800010, 1] }
        [[launch]]\nkernel = 'residue<float>'\ngrid = 1\nblock = 1\nargs = ['v']";
    folder.write("w.toml", workload);
    folder.warpguard(&words("run --out out w.toml")).success();
    assert!(std::fs::read(folder.path("out/v.bin")).unwrap().ends_with(&[0; 4]));
}

/// Each row starts with a placeholder of `kernels/names.ptx`. Then comes a harmless name for it, and
/// two that could clash: with the names that passes use, with special registers, or with another
/// part of the module.
const NAMES: [[&str; 4]; 11] = [
    ["VALUE", "%value", "%wg_target", "%tid"],
    ["INDEX", "%index", "%rep_offset", "%lanemask_eq"],
    ["FACTOR", "%factor", "%fuse_f32_0", "%b1$inner"],
    ["POINTER", "%pointer", "%at_block", "%symbol$wg_count"],
    ["FAMILY", "%family", "%wg_b64_", "%envreg"],
    ["SKIP", "skip", "$wg_exit", "$rep_1"],
    ["OUT", "out", "wg$orders", "rep$assignment"],
    ["TILE", "tile", "wg$shared", "area"],
    ["BIAS", "bias", "%place_b64_0", "%wg_count"],
    ["TWICE", "twice", "wg$meet", "target"],
    ["ARGUMENT", "argument", "wg$state", "vprintf"],
];

fn names_in_the_ptx_change_no_result(folder: &TestFolder) {
    let workload =
        "ptx = 'k.ptx'\noutputs = ['out']\n[buffers]\nout = { dtype = 'u32', shape = 64 }
        [[launch]]\nkernel = 'k'\ngrid = 2\nblock = 32\nargs = ['out']";
    folder.write("w.toml", workload);
    // Thread t of block b gives 2 * (31 - t + 5) + t * t + b.
    let expected =
        (0..64u32).flat_map(|at| (2 * (36 - at % 32) + (at % 32).pow(2) + at / 32).to_le_bytes());
    let expected: Vec<u8> = expected.collect();
    let campaigns = [1, 2, 3].map(|column| {
        let source = include_str!("../kernels/names.ptx").to_owned();
        let text = NAMES.iter().fold(source, |text, row| text.replace(row[0], row[column]));
        warpguard_testkit::assemble(&text, "sm_90").unwrap();
        folder.write("k.ptx", text);
        for (number, scheme) in ["half", "reshape", "rmt-thread-x"].into_iter().enumerate() {
            let flags = format!("--protect tmr --scheme {scheme}");
            folder
                .warpguard(&words(&format!("run {flags} --out run{column}{number} w.toml")))
                .success();
            let found =
                std::fs::read(folder.path(&format!("run{column}{number}/out.bin"))).unwrap();
            assert!(found.ends_with(&expected), "{column} {scheme}");
        }
        let passes = words("ptx k.ptx --pass slice --pass inject --protect dmr --scheme half");
        warpguard_testkit::assemble(&folder.warpguard(&passes).success().stdout, "sm_90").unwrap();
        folder.inject("-n 200", &["w.toml"])
    });
    campaigns[1..].iter().for_each(|other| other.assert_same_outcomes(&campaigns[0]));
}

fn redux_is_in_no_typed_group_but_earlier_ids_still_hit_it(folder: &TestFolder) {
    let kernel = ".version 8.0\n.target sm_80\n.address_size 64
        .visible .entry k(.param .u64 out) { .reg .b64 %at; .reg .b32 %n; ld.param.u64 %at, [out];
        mov.u32 %n, %tid.x; redux.sync.add.u32 %n, %n, -1; shfl.sync.idx.b32 %n, %n, 0, 31, -1;
        xor.b32 %n, %n, 1; st.global.u32 [%at], %n; ret; }";
    folder.write("k.ptx", kernel);
    let workload = "ptx = 'k.ptx'\n[buffers]\nout = { dtype = 'u32', shape = 1 }
        [[launch]]\nkernel = 'k'\ngrid = 1\nblock = 32\nargs = ['out']";
    folder.write("w.toml", workload);
    let results = folder.inject("-n 20 --group int", &["w.toml"]);
    assert_eq!(results.summary["sites"], 32);
    let hit = |id: &str| {
        folder.run(&format!("--fault {id}"), &["w.toml"]).1["fault"]["instruction"].clone()
    };
    assert_eq!(hit(&results.rows[0].id), "xor.b32");
    // IDs from a campaign in which `redux` counted as `int`.
    assert_eq!(hit("e190a59f.r0.l0.b0.t3.int-0.bit.00000000"), "redux.sync.add.u32");
    assert_eq!(hit("e190a59f.r0.l0.b0.t3.int-1.bit.00000000"), "xor.b32");
}

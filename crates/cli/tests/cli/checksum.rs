//! `--protect checksum`: the sums of a product's rows are checked, and a second run decides.

use crate::blocks::compare_replays;
use crate::support::{
    TestFolder, ampere_program, in_parallel, on_both_devices, portable_program, words,
};
use serde_json::Value;
use warpguard_testkit::{sample, scaled};

on_both_devices!(
    a_product_is_found_by_what_a_launch_computes,
    rounding_never_stops_a_program,
    only_errors_below_the_stated_size_get_through,
    a_wrong_declaration_costs_time_and_no_protection,
    harden_writes_the_product_into_its_plan
);

const FLAGS: &str = "--protect checksum";
const PRODUCT: &str = "f32 arg1[arg0, arg5] = f32 arg2[arg0, arg4] * arg3[arg4, arg5]";

fn products() -> String {
    ampere_program("tests/programs/products.cu")
}

fn write_plan(folder: &TestFolder, product: &str) {
    folder.write(
        "plan.toml",
        format!("[[kernel]]\nname = 'product<float, float, false, false>'\nprotect = 'checksum'\nproduct = '{product}'\n"),
    );
}

/// The summary's row of a run, which must print what a plain run does and find no fault.
fn unchanged_run(folder: &TestFolder, flags: &str, target: &[&str]) -> Value {
    let (output, summary) = folder.run(flags, target);
    assert_eq!(output.success().stdout, folder.run("", target).0.stdout, "{target:?}");
    assert_eq!(summary["detected"], 0);
    summary["protection"][0].clone()
}

fn a_product_is_found_by_what_a_launch_computes(folder: &TestFolder) {
    let program = products();
    for (kind, expected) in [
        ("f32", Some(PRODUCT)),
        ("f64", Some("f64 arg1[arg0, arg5] = f64 arg2[arg4, arg0]^T * arg3[arg4, arg5]")),
        ("f16", Some("f16 arg1[arg0, arg5] = f16 arg2[arg0, arg4] * arg3[arg5, arg4]^T")),
        ("bf16", Some("bf16 arg1[arg0, arg5] = bf16 arg2[arg4, arg0]^T * arg3[arg5, arg4]^T")),
        ("biased", None),
        ("more", None),
    ] {
        let row = unchanged_run(folder, FLAGS, &["--", &program, kind, "9"]);
        let repeated = if expected.is_some() { 1 } else { 9 };
        assert_eq!(
            (row["product"].as_str(), &row["repeated"]),
            (expected, &repeated.into()),
            "{row}"
        );
    }
    let late = folder.inject(
        &format!("{FLAGS} --group fp32 --launch 2 -n 100"),
        &["--", &program, "later", "3"],
    );
    assert!(
        late.count("sdc") == 0 && late.count("corrected") + late.count("masked") == 100,
        "{}",
        late.summary
    );
    unchanged_run(folder, FLAGS, &["--", &program, "later", "4"]);
    // A kernel that is no product runs twice, from a copy of all that it may reach.
    for kind in ["take", "fill", "stray"] {
        unchanged_run(folder, FLAGS, &["--", &portable_program("tests/programs/reruns.cu"), kind]);
    }
    for format in sample(1, ["f16", "bf16"]) {
        let row =
            unchanged_run(folder, FLAGS, &["--", &ampere_program("examples/gemm.cu"), format]);
        assert!(
            row["product"]
                .as_str()
                .is_some_and(|product| product.contains(&format!("= {format} "))),
            "{row}"
        );
    }
}

fn rounding_never_stops_a_program(folder: &TestFolder) {
    let rounds = scaled(256, 1024);
    let row = unchanged_run(folder, FLAGS, &["--", &products(), "scaled", &rounds.to_string()]);
    // Data that overflows or underflows always raises suspicion, and such launches have another row.
    assert!(row["launches"].as_u64() > Some(rounds * 9 / 10) && row["repeated"] == 1, "{row}");
}

fn only_errors_below_the_stated_size_get_through(folder: &TestFolder) {
    write_plan(folder, PRODUCT);
    let target = ["--", &products(), "f32"];
    let smallest =
        unchanged_run(folder, "--plan plan.toml", &target)["smallest_error"].as_f64().unwrap();
    // A typical element is the sum of 40 products of two uniform numbers. A row's may be half as large again.
    let limit = smallest * 1.5 * f64::sqrt(40.0) / 3.0;
    assert!(limit < 1e-4, "{limit}");
    let flags = format!("--plan plan.toml --group fp32 -n 400 --atol {limit}");
    let results = compare_replays(folder, &flags, &target).0;
    assert_eq!(results.count("sdc"), 0);
    assert!(
        results.count("corrected") > 100 && results.count("tolerable") > 10,
        "{}",
        results.summary
    );
}

fn a_wrong_declaration_costs_time_and_no_protection(folder: &TestFolder) {
    let too_few_rows = PRODUCT.replace("[arg0", "[6");
    let too_large = PRODUCT.replace("arg4", "4000");
    let cases =
        [("biased", PRODUCT), ("more", PRODUCT), ("f32", &too_few_rows), ("f32", &too_large)];
    in_parallel(cases.into_iter(), |(kind, product)| {
        let (folder, target) = (TestFolder::new(folder.device), ["--", &products(), kind]);
        write_plan(&folder, product);
        assert_eq!(unchanged_run(&folder, "--plan plan.toml", &target)["repeated"], 1, "{product}");
        let results = folder.inject("--plan plan.toml --group fp32 -n 100", &target);
        assert_eq!(results.count("corrected") + results.count("masked"), 100, "{kind} {product}");
    });
}

fn harden_writes_the_product_into_its_plan(folder: &TestFolder) {
    let program = portable_program("examples/matmul.cu");
    folder
        .warpguard(&words(&format!(
            "harden {FLAGS} --group fp32 --atol 1e-3 --target 70% -n 200 --out out -- {program} 24"
        )))
        .success();
    let row = unchanged_run(folder, "--plan out/plan.toml", &["--", &program, "33"]);
    assert_eq!(row["product"], "f32 arg2[arg3, arg3] = f32 arg0[arg3, arg3] * arg1[arg3, arg3]");
    assert_eq!(row["repeated"], 0);
}

#[test]
fn a_wrong_product_in_a_plan_is_named() {
    let folder = TestFolder::new("cpu");
    for (product, message) in [
        ("c = a * b".into(), "write it like"),
        (PRODUCT.replace("f32", "i32"), "`i32` is none of"),
        (PRODUCT.replace("arg4", "rows"), "`rows` is no size"),
        (PRODUCT.replace("arg3[arg4", "arg3[arg0"), "don't match"),
    ] {
        write_plan(&folder, &product);
        folder
            .run("--plan plan.toml", &["--", &products(), "f32"])
            .0
            .assert_exit(2, &["plan.toml:4", message]);
    }
}

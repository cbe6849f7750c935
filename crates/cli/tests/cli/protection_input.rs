//! Flags and plans that are wrong, or that would protect less than the user thinks.

use crate::protection::run_features;
use crate::support::{TestFolder, words};

#[test]
fn flags_that_would_protect_nothing_are_errors() {
    let folder = TestFolder::new("cpu");
    for (flags, parts) in [
        ("--scheme half", &["--protect"][..]),
        ("--guard", &["--protect", "--plan"]),
        ("--protect qmr", &["dmr", "tmr"]),
        ("--protect dmr --deadline 5", &["ms"]),
        ("--protect dmr --stagger 1s", &["--stagger is at most"]),
        ("--protect dmr --kernel (", &["--kernel"]),
        ("--protect dmr --allow-uncovered (", &["--allow-uncovered"]),
        ("--protect dmr --kernel thrice", &["nothing was protected", "advance, twice"]),
        ("--protect dmr --launch 50..60", &["nothing was protected"]),
        ("--protect dmr --audit-log nowhere/starts.csv", &["nowhere/starts.csv"]),
        ("--plan absent.toml", &["absent.toml"]),
    ] {
        run_features(&folder, flags, "in_place").0.assert_exit(2, parts);
    }
}

#[test]
fn mistakes_in_a_plan_are_named() {
    let folder = TestFolder::new("cpu");
    let twice = "[[kernel]]\nname = 'twice'\nprotect = 'dmr'\n";
    for (plan, code, parts) in [
        (String::new(), 2, &["plan.toml", "[[kernel]]"][..]),
        (format!("version = 3\n{twice}"), 2, &["plan.toml:1", "upgrade"]),
        (format!("{twice}sceme = 'half'"), 2, &["plan.toml:4", "scheme"]),
        (format!("{twice}scheme = 'third'"), 2, &["plan.toml:4", "srrs"]),
        (twice.repeat(2), 2, &["plan.toml:5", "twice"]),
        (twice.replace("protect = 'dmr'", ""), 2, &["protect"]),
        (twice.to_owned(), 3, &["`advance`", "the plan doesn't name it"]),
        (format!("allow_uncovered = '('\n{twice}"), 2, &["plan.toml:1"]),
        (
            format!("allow_uncovered = '.'\n{}", twice.replace("twice", "thrice")),
            3,
            &["`thrice`", "advance, twice"],
        ),
    ] {
        folder.write("plan.toml", plan);
        run_features(&folder, "--plan plan.toml", "in_place").0.assert_exit(code, parts);
    }
    folder.write(
        "plan.toml",
        format!(
            "\u{feff}allow_uncovered = 'advance'\r\n{}",
            twice.replace('\n', "\r\n").replace("dmr", "DMR")
        ),
    );
    assert_eq!(run_features(&folder, "--plan plan.toml", "in_place").1["protected_launches"], 3);
}

#[test]
fn copies_that_could_starve_each_other_are_refused() {
    let folder = TestFolder::new("cpu");
    folder.write("gather.ptx", include_str!("../kernels/gather.ptx"));
    // The device holds 264 such blocks.
    let launch = "[[launch]]\nkernel = 'gather'\ngrid = 140\nblock = 1024\nargs = ['flags']";
    folder.write(
        "w.toml",
        format!("ptx = 'gather.ptx'\nbuffers.flags = {{ dtype = 'u32', shape = 140 }}\n{launch}"),
    );
    for scheme in ["half", "streams", "reshape", "rmt-block-x"] {
        let (output, _) = folder.run(&format!("--protect dmr --scheme {scheme}"), &["w.toml"]);
        output.assert_exit(3, &["wait for each other", "`--scheme auto` can"]);
    }
    let (output, summary) = folder.run("--protect dmr --sample 1", &["w.toml"]);
    assert_eq!(
        (output.code, &summary["protection"][0]["scheme"]),
        (0, &"srrs".into()),
        "{}",
        output.stderr
    );
}

#[test]
fn a_gate_notices_an_edited_constant_and_says_how_protection_dilutes() {
    let folder = TestFolder::new("cpu");
    folder.known_workload(&["low_byte"], "2");
    folder.warpguard(&words("harden -n 500 --scheme serial --out h known.toml")).success();
    let gate = words("inject --plan h/plan.toml --strict -n 20 known.toml");
    folder.warpguard(&gate).assert_exit(0, &["times as many places to hit"]);
    let text = std::fs::read_to_string(folder.path("known.ptx")).unwrap();
    assert!(text.contains(", 0xff;"));
    folder.write("known.ptx", text.replace(", 0xff;", ", 0x7f;"));
    folder.warpguard(&gate).assert_exit(3, &["made for other code of `low_byte`"]);
    folder.warpguard(&words("inject --plan h/plan.toml -n 20 --out stale known.toml")).success();
    let report = std::fs::read_to_string(folder.path("stale/report.html")).unwrap();
    assert!(report.contains("The plan was made for other code of"));
}

#[test]
fn a_plan_fails_if_none_of_its_protection_can_be_given() {
    let folder = TestFolder::new("cpu");
    let target = folder.known_workload(&["low_byte"], "2");
    let plan = |protect: &str| {
        format!("version = 1\n[[kernel]]\nname = 'low_byte'\nprotect = '{protect}'\n")
    };
    folder.write("plan.toml", plan("range"));
    folder
        .warpguard(&["run", "--plan", "plan.toml", target])
        .assert_exit(3, &["`low_byte` can't be protected"]);
    for command in ["run --allow-uncovered low", "inject -n 20"] {
        let line = format!("{command} --plan plan.toml {target}");
        folder.warpguard(&words(&line)).assert_exit(3, &["no launch was protected", "`low_byte`"]);
    }
    folder.write("plan.toml", plan("none"));
    folder.warpguard(&["run", "--plan", "plan.toml", target]).success();
}

#[test]
fn doctor_names_a_kernel_that_protection_would_leave_out() {
    let folder = TestFolder::new("cpu");
    let target = folder.known_workload(&["low_byte"], "2");
    assert!(!folder.warpguard(&["doctor", target]).success().stdout.contains("unprotected"));
    let text = std::fs::read_to_string(folder.path("known.ptx")).unwrap();
    folder
        .write("known.ptx", text.replacen("ret;", "{ .reg .b32 %t; mov.u32 %t, %clock; } ret;", 1));
    let printed = folder.warpguard(&["doctor", target]).success().stdout;
    assert!(printed.contains("`low_byte` takes faults, but --protect refuses it"), "{printed}");
}

//! Each mistake gets a message with its file, its line and the remedy.

use crate::{Folder, KERNELS, assert_says, record};
use std::path::Path;
use warpguard_recording::Op;

const GOOD: &str = r#"ptx = "kernels.ptx"
[buffers]
a = { dtype = "f32", shape = 8 }
[[launch]]
kernel = "scale"
grid = 1
block = 32
args = ["a", 1.0, 8]
"#;

/// Each case replaces some text of a good workload.
#[track_caller]
fn check(good: &str, cases: &[(&str, &str, u32, &str)]) {
    let folder = Folder::new();
    folder.record(good).unwrap();
    for (old, new, line, words) in cases {
        assert!(good.contains(old), "{old}");
        assert_says(folder.record(good.replacen(old, new, 1)), &format!("w.toml:{line}: "), words);
    }
}

#[test]
fn in_the_file() {
    check(
        GOOD,
        &[
            ("ptx =", "version = 2\nnew = 1\nptx =", 1, "upgrade warpguard"),
            ("ptx = \"kernels.ptx\"", "", 1, "`ptx` is missing"),
            ("kernels.ptx", "absent.ptx", 1, "relative to this file's folder"),
            ("kernels.ptx", "kernels.cu", 1, "nvcc -ptx"),
            ("kernels.ptx", "src\\kernels.ptx", 1, "write paths with `/`"),
            ("\"scale\"", "“scale”", 5, "straight quotes"),
            ("grid =", "grid =\u{a0}", 6, "no-break space"),
            ("[buffers]", "[buffer]", 2, "did you mean `buffers`?"),
            ("[[launch]]", "[[launches]]", 4, "did you mean `launch`?"),
            ("[buffers]", "outputs = []\n[buffers]", 2, "no output"),
            ("[buffers]", "outputs = ['b']\n[buffers]", 2, "choose from `a`"),
            ("grid", "outputs = ['a']\ngrid", 6, "top of the file"),
            ("a = {", "outputs = ['a']\na = {", 3, "top of the file"),
            (&GOOD[GOOD.find("[[launch]]").unwrap()..], "", 1, "no launch"),
        ],
    );
}

#[test]
fn in_a_buffer() {
    let cases = [
        ("dtype = 'f32', shap = 8", "did you mean `shape`?"),
        ("dtype = 'float', shape = 8", "f16, bf16, f32"),
        ("shape = 8", "`dtype` is missing"),
        ("dtype = 'f32'", "`shape` is missing"),
        ("dtype = 'f32', shape = 0", "from 1, not 0"),
        ("dtype = 'f32', shape = []", "a size"),
        ("dtype = 'f32', shape = 8.5", "whole number"),
        ("dtype = 'f32', shape = [4294967296, 4294967296, 4294967296]", "256 GiB"),
        ("dtype = 'f64', shape = 100_000_000_000", "256 GiB"),
        ("dtype = 'f32', shape = 8, fill = 'unifrom'", "did you mean `uniform`?"),
        ("dtype = 'f32', shape = 8, low = 1", "`low` needs `fill = \"uniform\"`"),
        ("dtype = 'f32', shape = 8, fill = 'uniform', low = 2", "`low` is above `high`"),
        ("dtype = 'f32', shape = 8, fill = 'uniform', high = inf", "finite"),
        ("dtype = 'i32', shape = 8, fill = 'uniform'", "`high` is missing"),
        ("dtype = 'i32', shape = 8, fill = 'normal'", "use `uniform`"),
        ("dtype = 'u8', shape = 300, fill = 'iota'", "299 doesn't fit u8"),
        ("dtype = 'f16', shape = 8, fill = 'constant', value = 1e6", "too large for f16"),
        ("dtype = 'i32', values = [1, 2.5]", "whole number, not 2.5"),
        ("dtype = 'i32', values = [1], fill = 'iota'", "not both"),
    ];
    check(GOOD, &cases.map(|(keys, words)| ("dtype = \"f32\", shape = 8", keys, 3, words)));
}

#[test]
fn in_a_variable() {
    let good = format!("{GOOD}[variables]\ngains = {{ dtype = 'f32', shape = 4 }}");
    check(
        &good,
        &[
            ("gains", "gain", 10, "did you mean `gains`?"),
            ("shape = 4", "shape = 5", 10, "has 16 bytes"),
            ("gains", "a", 10, "also a buffer"),
        ],
    );
}

#[test]
fn in_a_launch() {
    check(
        GOOD,
        &[
            ("\"scale\"", "'scal'", 5, "did you mean `scale`?"),
            ("\"scale\"", "'clear'", 5, "clear<float>"),
            ("\"scale\"", "'mixed'", 7, "block = [32, 2, 1]"),
            (
                "\"scale\"\ngrid = 1\nblock = 32",
                "'clear<int>'\ngrid = 1\nblock = 65",
                7,
                "at most 64",
            ),
            ("grid = 1\n", "", 4, "`grid` is missing"),
            ("grid = 1", "grid = [1, 1, 1, 1]", 6, "three numbers"),
            ("grid = 1", "grid = -1", 6, "from 1 to"),
            ("block = 32", "block = [64, 64]", 4, "1 to 1024"),
            ("grid", "repeat = 9_000_000_000\ngrid", 6, "to 1000000"),
            ("grid", "ptx = 'other.ptx'\ngrid", 6, "`ptx` list"),
        ],
    );
}

#[test]
fn in_the_arguments() {
    let cases = [
        ("['a', 1.0]", "takes 3: `scale(float*, float, int)`"),
        ("['a', 1.0, 8, 8]", "`args` has 4"),
        ("['a', 8, 1.5]", "argument 3"),
        ("['a', 'a', 8]", "4 bytes, and a buffer's address has 8"),
        ("['a', 1.0, 4294967296]", "doesn't fit u32"),
        ("['a', 1.0, '8']", "without quotes"),
        ("['b', 1.0, 8]", "no buffer is named `b`"),
        ("['a + 9', 1.0, 8]", "from 0 to 8"),
        ("['a', { f64 = 1 }, 8]", "4 bytes, and this has 8"),
        ("['a', [1.0], 8]", "typed value"),
        ("['a', 2001-01-01, 8]", "takes a number"),
    ];
    check(GOOD, &cases.map(|(args, words)| ("[\"a\", 1.0, 8]", args, 8, words)));
}

#[test]
fn in_the_files_themselves() {
    assert_says(record(Path::new("absent.toml")), "absent.toml: ", "can't read");
    let folder = Folder::new();
    let utf16 = Vec::from_iter(GOOD.encode_utf16().flat_map(u16::to_le_bytes));
    assert_says(folder.record(utf16), "w.toml: ", "save it again as UTF-8");
    folder.add("kernels.ptx", KERNELS.replace("ret;", "ret"));
    assert_says(folder.record(GOOD), "kernels.ptx:11: ", "expected");
}

#[test]
fn a_kernel_in_two_files_needs_its_file() {
    let folder = Folder::new();
    folder.add("copy.ptx", KERNELS);
    let both = GOOD.replace("\"kernels.ptx\"", "['kernels.ptx', 'copy.ptx']");
    assert_says(folder.record(&both), "w.toml:5: ", "add `ptx = \"FILE\"`");
    let ops = folder.record(both + "ptx = 'copy.ptx'").unwrap();
    assert!(ops.iter().any(|op| matches!(op, Op::Kernel { module: 1, .. })));
}

#[test]
fn no_value_in_any_place_causes_a_panic() {
    let sample = include_str!("../v1/workload.toml");
    let folder = Folder::new();
    folder.add("input.npy", include_bytes!("../v1/input.npy"));
    let values =
        ["-1", "nan", "''", "[]", "{}", "[[]]", "1e400", "99999999999999999999999999999999999"];
    for (at, _) in sample.match_indices("= ") {
        let rest = &sample[at + 2..];
        let end = rest.find([',', '\n', '}']).unwrap();
        for value in values {
            let changed = format!("{}= {value}{}", &sample[..at], &rest[end..]);
            if let Err(message) = folder.record(changed) {
                assert!(message.starts_with("w.toml:"), "{message}");
            }
        }
    }
}

#[test]
fn a_list_that_could_be_an_array_or_a_vector_is_refused() {
    let folder = Folder::new();
    let record = |align: u32, size: u32, fields: &str| {
        let entry =
            format!(".visible .entry scale(.param .align {align} .b8 p[{size}]) {{ ret; }}");
        folder
            .add("kernels.ptx", format!(".version 8.0\n.target sm_75\n.address_size 64\n{entry}"));
        folder.record(GOOD.replace(r#"["a", 1.0, 8]"#, &format!("[[{fields}]]")))
    };
    // `struct { float *; int; float4; }` and `struct { int; float2; float *; }`.
    for (align, size, fields) in [
        (16, 32, r#""a", { i32 = 7 }, { f32 = [1, 2, 3, 4] }"#),
        (8, 24, r#"{ i32 = 7 }, { f32 = [1, 2] }, "a""#),
    ] {
        assert_says(record(align, size, fields), "w.toml:8", "may be an array, or a vector");
    }
    // The two remedies, and a struct whose size leaves no room for a vector.
    for (align, size, fields) in [
        (8, 24, r#"{ i32 = 7 }, { i32 = 0 }, { f32 = [1, 2] }, "a""#),
        (8, 24, r#"{ i32 = 7 }, { f32 = 1 }, { f32 = 2 }, "a""#),
        (8, 24, r#"{ i32 = 7 }, { f32 = [1, 2] }, { i32 = 0 }, "a""#),
    ] {
        assert!(record(align, size, fields).is_ok(), "{fields}");
    }
}

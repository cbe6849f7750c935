//! Tests on small modules in the text format. `warpguard-ctest` tests what the kernels compute.

use crate::abi::{Header, KernelArguments, Stop, frames};
use crate::shadow::{GLOBAL_REDZONE, State};
use crate::{Build, FITTED_DATA, KERNEL, Program, Room};
use warpguard_ir::{Instruction, Opcode};

const START: &str = r#"(func (export "_start"))"#;

/// The declarations that make a module fitted. Its data end 64 bytes after [`FITTED_DATA`].
const FITTED: &str = r#"
    (memory 17)
    (global $__stack_pointer (mut i32) (i32.const 1114112))
    (global (export "__data_end") i32 (i32.const 1048640))
    (func (export "warpguard_fitted"))"#;

/// Has recursion, an indirect call, a branch table, a loop over memory, and checked arithmetic.
const VARIED: &str = r#"
    (type $unary (func (param i32) (result i32)))
    (table funcref (elem $factorial $sum))
    (func $factorial (type $unary)
      (if (result i32) (local.get 0)
        (then (i32.mul (local.get 0) (call $factorial (i32.sub (local.get 0) (i32.const 1)))))
        (else (i32.const 1))))
    (func $sum (type $unary) (local $total i64)
      (loop $next
        (local.set $total (i64.add (local.get $total) (i64.load16_s (local.get 0))))
        (br_if $next (local.tee 0 (i32.sub (local.get 0) (i32.const 2)))))
      (i32.trunc_f64_s (f64.min (f64.convert_i64_s (local.get $total)) (f64.const 9))))
    (func (export "_start") (local $n i32)
      (block $a (block $b (br_table $a $b (local.get $n))))
      (i32.store (local.get $n)
        (i32.div_s (call_indirect (type $unary) (i32.const 5) (local.get $n)) (local.get $n))))"#;

fn assemble(fields: &[&str]) -> Vec<u8> {
    wat::parse_str(format!("(module {})", fields.join("\n"))).unwrap()
}

#[test]
fn unsupported_modules_are_refused_with_the_reason() {
    let refusal = |bytes: &[u8]| Program::load(bytes).err().expect("it is refused").to_string();
    assert_eq!(refusal(b"\x7fELF"), "it is not a WebAssembly module");
    for (fields, reason) in [
        ("(func (result i32))", "not WebAssembly that warpguard can run"),
        (r#"(import "env" "f" (func))"#, "it imports `f` from `env`; a case has only WASI"),
        (r#"(import "wasi_snapshot_preview1" "fd_write" (func))"#, "`fd_write` with a wrong type"),
        ("(func (param externref))", "it has values of type externref"),
        ("(table 1 funcref) (func $f (drop (table.size)))", "`f`: it uses TableSize"),
        (r#"(memory 1) (data "x")"#, "it has passive data"),
        (r#"(memory 1) (data (i32.const 65536) "x")"#, "lie outside its memory"),
        ("(memory 8193)", "a case can have 512 MiB"),
        ("(memory 1) (global $__stack_pointer (mut i32) (i32.const 8))", "not aligned to 16"),
    ] {
        let message = refusal(&assemble(&[fields, START]));
        assert!(message.contains(reason), "{fields}: {message}");
    }
    let message = refusal(&assemble(&[r#"(func (export "_start") (param i32))"#]));
    assert!(message.starts_with("it exports no `_start`"), "{message}");
}

#[test]
fn every_build_gives_ptx_that_parses_and_verifies() {
    for checks in ["", r#"(@custom "warpguard.places" "a.c:1\00")"#] {
        let bytes = assemble(&[FITTED, VARIED, checks]);
        let program = Program::load(&bytes).unwrap();
        assert_eq!(program.layout.checked, !checks.is_empty());
        for flags in 0..8 {
            let local = (flags & 1 != 0).then(|| program.first_room());
            let build =
                Build { local, bytewise: flags & 2 != 0, wide_steps: flags & 4 != 0, image: 4096 };
            let parsed = warpguard_ptx::parse(&program.kernel(build).to_string()).unwrap();
            let module = warpguard_ir::lower_all(&parsed).unwrap();
            assert_eq!(warpguard_ir::verify(&module), Ok(()), "{build:?}");

            let kernel = module.kernels().next().unwrap();
            assert_eq!(
                (kernel.name(), kernel.params.len()),
                (KERNEL, KernelArguments::NAMES.len())
            );
            let has =
                |opcode| module.instructions().any(|instruction| instruction.opcode == opcode);
            assert_eq!(has(Opcode::Prefetch), local.is_some(), "{build:?}");
            // If each call names a function that is defined earlier, none is recursive or indirect.
            for (index, function) in module.functions.iter().enumerate() {
                let is_call = |instruction: &&Instruction| instruction.opcode == Opcode::Call;
                for call in function.instructions().filter(is_call) {
                    let mut earlier = module.functions[..index].iter();
                    assert!(earlier.any(|callee| Some(&callee.id) == call.callee()), "{call:?}");
                }
            }
        }
    }
}

#[test]
fn functions_that_call_each_other_form_one_group() {
    let bytes = assemble(&[r#"
        (func $leaf)
        (func $unused (call $leaf))
        (func $direct (call $direct) (call $leaf))
        (func $even (call $odd))
        (func $odd (call $even) (call $direct))
        (func $main (export "_start") (call $even))"#]);
    let program = Program::load(&bytes).unwrap();
    let mut groups = Vec::new();
    for group in &program.groups {
        let mut names: Vec<_> =
            group.members.iter().map(|member| program.function_name(*member)).collect();
        names.sort();
        groups.push((names.join(" "), group.recursive));
    }
    let expected = [
        ("leaf", false),
        ("direct", true),
        ("even odd", true),
        ("main", false),
        ("the start", false),
    ];
    assert_eq!(groups, expected.map(|(names, recursive)| (names.to_owned(), recursive)));
}

#[test]
fn the_first_stack_fits_the_deepest_chain_of_calls() {
    let function = |name: &str, frame: u32, calls: &str| {
        format!(
            "(func ${name} (local i32)
               (global.set 0 (local.tee 0 (i32.sub (global.get 0) (i32.const {frame}))))
               {calls}
               (global.set 0 (i32.add (local.get 0) (i32.const {frame}))))"
        )
    };
    let first_room = |calls_in_small: &str| {
        let bytes = assemble(&[
            FITTED,
            &function("small", 16, calls_in_small),
            &function("large", 64, ""),
            &function("main", 32, "(call $small) (call $large)"),
            r#"(export "_start" (func $main))"#,
        ]);
        Program::load(&bytes).unwrap().first_room()
    };
    assert_eq!(first_room(""), Room { stack: 96, heap: 0, calls: 0 });
    assert_eq!(first_room("(call $small)"), Room { stack: 96 + 4096, heap: 0, calls: 4096 });
}

#[test]
fn a_fitted_module_has_constants_then_data_then_its_room() {
    let segments = r#"
        (data $.rodata (i32.const 1048576) "constant")
        (data $.data (i32.const 1048608) "variable")"#;
    let bytes = assemble(&[FITTED, segments, START]);
    let layout = Program::load(&bytes).unwrap().layout;
    assert!(layout.fitted);
    assert_eq!((layout.readable, layout.writable), (FITTED_DATA, FITTED_DATA + 32));
    assert_eq!((&layout.image[..8], &layout.image[32..40]), (&b"constant"[..], &b"variable"[..]));
    let room = Room { stack: 32, heap: 128, calls: 16 };
    assert_eq!(layout.capacity(room), u64::from(FITTED_DATA) + 64 + 32 + 128);
    assert_eq!(layout.work_bytes(room), u64::from(layout.globals_size) + 64 + 32 + 128 + 16);
    assert!(layout.fits_local(room));
    assert!(!layout.fits_local(Room { heap: 64 << 10, ..room }));
}

#[test]
fn any_other_module_keeps_its_pages_in_global_memory() {
    let bytes = assemble(&[r#"(memory 2 3) (data (i32.const 2048) "x")"#, START]);
    let layout = Program::load(&bytes).unwrap().layout;
    assert_eq!((layout.readable, layout.writable, layout.max_pages), (1024, 1024, 3));
    assert_eq!(layout.capacity(Room::default()), 2 << 16);
    assert!(!layout.fits_local(Room::default()));
}

#[test]
fn the_initial_shadow_forbids_only_redzones() {
    let shadow = crate::shadow::of_image(&[&[7; 4][..], GLOBAL_REDZONE, &[7; 4]].concat());
    assert_eq!(shadow, [&[0; 4][..], &[State::GlobalRedzone as u8; 32], &[0; 4]].concat());
}

#[test]
fn a_slot_is_decoded_even_if_its_last_frame_is_truncated() {
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let header = Header { stop: Stop::Access, place: 5, detail: 12, function: 3, written: 40 };
    assert_eq!(Header::read(&words(&[5 << 8 | 2, 12, 3, 40])), Some(header));
    assert_eq!(Header::read(&[0; Header::SIZE]), None);
    let output = [words(&[1, 2]), b"ok......".to_vec(), words(&[2, 16]), b"cut".to_vec()].concat();
    assert_eq!(frames(&output).collect::<Vec<_>>(), [(1, &b"ok"[..]), (2, &b"cut"[..])]);
}

//! The analyses, on small kernels whose answers follow from reading them.

use warpguard_ir::analysis::{Scheduling, StoredTypes, maybe_undefined};
use warpguard_ir::{Module, Type, lower_all};
use warpguard_ptx::parse;

/// `%a` and `%b` hold the two pointer parameters.
fn kernel(body: &str) -> Module {
    let text = format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n.entry k(.param .u64 a, .param .u64 b) {{
         .reg .b64 %a, %b, %c; .reg .b32 %r<4>; .reg .b16 %h; .reg .pred %p;
         ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; {body} }}"
    );
    lower_all(&parse(&text).unwrap()).unwrap()
}

#[test]
fn a_stored_type_is_given_only_where_it_is_clear() {
    use Type::*;
    for (body, expected) in [
        ("st.global.f32 [%a], %r0;", &[Some(F32)][..]),
        ("mul.f32 %r0, %r1, %r1; selp.b32 %r2, %r0, 0, %p; st.global.b32 [%b], %r2;", &[Some(F32)]),
        ("cvt.rn.f16.f32 %h, %r0; st.global.u16 [%b], %h;", &[Some(F16)]),
        ("add.s32 %r0, %r1, 1; st.global.u8 [%b], %r0;", &[Some(S8)]),
        ("red.global.add.u32 [%b], 1;", &[Some(S32)]),
        ("atom.global.add.f64 %c, [%b], %c;", &[Some(F64)]),
        ("cvt.rzi.s32.f32 %r0, %r1; st.global.u32 [%b], %r0;", &[Some(S32)]),
        ("ld.global.u32 %r0, [%a]; st.global.u32 [%b], %r0;", &[None]),
        ("mul.f32 %r0, %r1, %r1; selp.b32 %r2, %r0, -1, %p; st.global.b32 [%b], %r2;", &[None]),
        (
            "add.s32 %r0, %r1, 1; mov.b32 %r2, %r0; st.global.v2.f32 [%b], {%r2, %r3};",
            &[None, Some(F32)],
        ),
    ] {
        let module = kernel(body);
        let function = &module.functions[0];
        assert_eq!(
            StoredTypes::of(function).elements(function.instructions().last().unwrap()),
            expected,
            "{body}"
        );
    }
}

#[test]
fn only_atomics_whose_order_shows_are_flagged() {
    let of = |body| Scheduling::of(&kernel(body));
    assert_eq!(of("atom.global.add.u32 %r0, [%a], 1;").describe(), None);
    assert!(of("atom.global.add.u32 %r0, [%a], 1; st.global.u32 [%b], %r0;").ordered_atomics);
    assert!(of("red.global.add.f32 [%a], %r0;").float_atomics);
    assert!(of("ld.volatile.global.u32 %r0, [%a];").polls);
    assert_eq!(of("ld.volatile.shared.u32 %r0, [%r1];").describe(), None);
    assert!(of("mov.u64 %c, %clock64;").observes_hardware);
    assert!(of("mov.u32 %r0, %pm3;").observes_hardware);
    let element = ".reg .v2 .b32 %v; atom.add.u32 %v.x, [%a], 1; st.v2.u32 [%b], %v;";
    assert!(of(element).ordered_atomics);
    let returned = "} .func (.reg .b32 %slot) next(.reg .b64 %at) { atom.add.u32 %slot, [%at], 1;";
    assert!(of(returned).ordered_atomics);
}

#[test]
fn a_register_is_undefined_if_one_path_misses_its_definition() {
    let module = kernel(
        "setp.eq.u64 %p, %a, 0; mov.u32 %r0, 1; @%p mov.u32 %r1, 1; @%p bra join; mov.u32 %r2, 1;
         join: add.u32 %r3, %r0, %r1; add.u32 %r3, %r3, %r2;",
    );
    let function = &module.functions[0];
    let names = maybe_undefined(function).into_iter().map(|reg| function.register_name(reg));
    assert_eq!(names.collect::<Vec<_>>(), ["%r1", "%r2"]);
}

//! Unusual ways to write a kernel, which must mean what they do to `ptxas`.

use crate::support::{check, wrap};
use warpguard_passes::{Placement, initial_bytes};
use warpguard_testkit::assemble;

#[track_caller]
fn same_to_ptxas([first, second]: [String; 2]) {
    assert!(assemble(&first, "sm_90").unwrap() == assemble(&second, "sm_90").unwrap());
}

#[test]
fn a_single_precision_literal_keeps_its_bits_in_a_double() {
    let body = |literal| format!("mov.f64 %x, {literal}; mov.b64 {{%r, %a}}, %x;");
    same_to_ptxas(["0f3F800000", "0d000000003F800000"].map(|literal| wrap("", &body(literal))));
    check("", &body("0f3F800000"), 1, |_| 0x3F80_0000);
}

#[test]
fn initialisers_of_another_width_have_the_bits_that_ptxas_gives_them() {
    let body = "ld.global.u32 %r, [value];";
    for (ty, literals) in
        [("f64", ["0f3F800000", "0d000000003F800000"]), ("b32", ["1.0", "0x3F800000"])]
    {
        let variables = literals.map(|literal| format!(".global .{ty} value = {literal};"));
        same_to_ptxas(variables.each_ref().map(|variable| wrap(variable, body)));
        check(&variables[0], body, 1, |_| 0x3F80_0000);
    }
}

#[test]
fn only_the_last_row_of_an_initialiser_may_be_short() {
    let body = "ld.global.u32 %r, [value+16];";
    let variable = |rows: &str| format!(".global .u32 value[2][2][2] = {{{rows}}};");
    let last = variable("{{1, 2}, {3, 4}}, {{5}}");
    check(&last, body, 1, |_| 5);
    // Padding, as the PTX manual has it, would leave the 5 where the body reads it.
    for [short, packed] in [
        ["{{1}, {3, 4}}, {{5, 6}, {7, 8}}", "{{1, 3}, {4, 5}}, {{6, 7}, {8}}"],
        ["{{1, 2}, {3}}, {{5, 6}, {7, 8}}", "{{1, 2}, {3, 5}}, {{6, 7}, {8}}"],
        ["{{1, 2}}, {{5, 6}, {7, 8}}", "{{1, 2}, {5, 6}}, {{7, 8}}"],
    ] {
        let texts = [short, packed].map(|init| wrap(&variable(init), body));
        let module = warpguard_ptx::parse(&texts[0]).unwrap();
        let value = module.variables().find(|found| found.name == "value").unwrap();
        let refusal = initial_bytes(&module, value, &Placement::default()).unwrap_err();
        assert!(refusal.to_string().contains("write out its zeros"), "{refusal}");
        same_to_ptxas(texts);
    }
}

#[test]
fn axes_may_be_named_as_colours() {
    let body = "mov.u32 %a, %tid.r; mov.u32 %b, %ntid.g; mov.u32 %c, %nctaid.b;
        add.u32 %r, %a, %b; add.u32 %r, %r, %c;";
    check("", body, 3, |thread| thread + 2);
}

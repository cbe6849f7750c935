//! Rewrites `wgmma` as loads from shared memory and one `mma.sync` for each eight columns.
//!
//! Each warp does its 16 rows at once, which PTX allows. A matrix descriptor has the
//! start in bits 0 to 13, two strides in 16 to 29 and 32 to 45, all in units of 16 bytes, and the
//! swizzle in 62 and 63. A matrix is made of groups of eight lines, each as wide as the swizzle.

use warpguard_ptx::{Instruction, Operand};

/// Unpacks a descriptor into registers that start with `%x_{name}`.
fn unpack_descriptor(name: char, descriptor: &Operand) -> String {
    format!(
        ".reg .b32 %x_N_start, %x_N_lead, %x_N_stride, %x_N_log, %x_N_mask; .reg .pred %x_N_plain;
        mov.b64 %x_wide, {descriptor}; mov.b64 {{%x_0, %x_1}}, %x_wide;
        bfe.u32 %x_N_start, %x_0, 0, 14; shl.b32 %x_N_start, %x_N_start, 4;
        bfe.u32 %x_N_lead, %x_0, 16, 14; shl.b32 %x_N_lead, %x_N_lead, 4;
        bfe.u32 %x_N_stride, %x_1, 0, 14; shl.b32 %x_N_stride, %x_N_stride, 4;
        bfe.u32 %x_0, %x_1, 17, 3; setp.ne.u32 %x_p, %x_0, 0; @%x_p trap;
        shr.u32 %x_0, %x_1, 30; setp.eq.u32 %x_N_plain, %x_0, 0; sub.u32 %x_N_log, 8, %x_0;
        @%x_N_plain mov.b32 %x_N_log, 4; shl.b32 %x_N_mask, 1, %x_N_log; sub.u32 %x_N_mask, %x_N_mask, 1;"
    )
    .replace("%x_N", &format!("%x_{name}"))
}

/// Loads the register of a fragment whose row or column is in `%x_line`, from `half` of the terms.
fn fragment(name: char, to: &str, half: u32, transposed: bool) -> String {
    let swizzled = |load: &str| {
        format!(
            "add.u32 %x_0, %x_0, %x_N_start; shr.u32 %x_1, %x_0, 3; and.b32 %x_1, %x_1, %x_N_mask;
            and.b32 %x_1, %x_1, -16; xor.b32 %x_0, %x_0, %x_1; {load}, [%x_0];"
        )
    };
    let element = |part: u32| {
        format!(
            "shl.b32 %x_1, %x_line, 1; and.b32 %x_0, %x_1, %x_N_mask; shr.u32 %x_1, %x_1, %x_N_log;
            selp.b32 %x_2, %x_N_stride, %x_N_lead, %x_N_plain; mad.lo.u32 %x_0, %x_1, %x_2, %x_0;
            mad.lo.u32 %x_1, %x_t, 2, {part}; shl.b32 %x_1, %x_1, %x_N_log; add.u32 %x_0, %x_0, %x_1;
            selp.b32 %x_2, %x_N_lead, %x_N_stride, %x_N_plain; mad.lo.u32 %x_0, %x_2, {half}, %x_0; {}",
            swizzled(&format!("ld.shared.u16 %x_part{part}"))
        )
    };
    let text = match transposed {
        true => format!("{} {} prmt.b32 {to}, %x_part0, %x_part1, 0x5410;", element(0), element(1)),
        false => format!(
            "shl.b32 %x_0, %x_g, %x_N_log; shr.u32 %x_1, %x_line, 3; mad.lo.u32 %x_0, %x_1, %x_N_stride, %x_0;
            selp.b32 %x_2, %x_N_lead, 16, %x_N_plain; mad.lo.u32 %x_0, %x_2, {half}, %x_0;
            mad.lo.u32 %x_0, %x_t, 4, %x_0; {}",
            swizzled(&format!("ld.shared.b32 {to}"))
        ),
    };
    text.replace("%x_N", &format!("%x_{name}"))
}

/// The PTX that replaces a `wgmma`. `None` for a form that isn't known here.
pub fn multiply(instruction: &Instruction) -> Option<String> {
    let words: Vec<&str> = instruction.modifiers.iter().map(String::as_str).collect();
    let (shape, sum, input) = match words[..] {
        ["fence" | "commit_group" | "wait_group", "sync", "aligned"] => return Some(String::new()),
        [
            "mma_async",
            "sync",
            "aligned",
            shape,
            sum @ ("f16" | "f32"),
            a @ ("f16" | "bf16" | "tf32"),
            b,
        ] if a == b => (shape, sum, a),
        _ => return None,
    };
    let [Operand::Vector(results), a, b, adds, Operand::Int(1), Operand::Int(1), transposes @ ..] =
        &instruction.operands[..]
    else {
        return None;
    };
    let is_transposed = |from_end| {
        transposes.iter().rev().nth(from_end).is_some_and(|flag| *flag != Operand::Int(0))
    };
    let mut text = format!(
        ".reg .b32 %x_<3>, %x_part<2>, %x_a<4>, %x_b<2>, %x_g, %x_t, %x_row, %x_line; .reg .b64 %x_wide; .reg .pred %x_p, %x_adds;
        mov.u32 %x_0, %tid.z; mov.u32 %x_1, %ntid.y; mov.u32 %x_2, %tid.y; mad.lo.u32 %x_0, %x_0, %x_1, %x_2;
        mov.u32 %x_1, %ntid.x; mov.u32 %x_2, %tid.x; mad.lo.u32 %x_0, %x_0, %x_1, %x_2;
        and.b32 %x_t, %x_0, 3; bfe.u32 %x_g, %x_0, 2, 3; bfe.u32 %x_1, %x_0, 5, 2; mad.lo.u32 %x_row, %x_1, 16, %x_g;
        mov.pred %x_adds, {adds}; {}",
        unpack_descriptor('B', b)
    );
    let in_registers = matches!(a, Operand::Vector(_));
    if !in_registers {
        text += &unpack_descriptor('A', a);
        for register in 0..4 {
            let load = fragment('A', &format!("%x_a{register}"), register / 2, is_transposed(1));
            text += &format!("add.u32 %x_line, %x_row, {}; {load}", 8 * (register % 2));
        }
    }
    let a = if in_registers { a.to_string() } else { "{%x_a0, %x_a1, %x_a2, %x_a3}".into() };
    let terms = shape.rsplit_once('k')?.1;
    for (column, tile) in (0..).step_by(8).zip(results.chunks(if sum == "f32" { 4 } else { 2 })) {
        let [low, high] =
            [0, 1].map(|half| fragment('B', &format!("%x_b{half}"), half, is_transposed(0)));
        let cleared: String =
            tile.iter().map(|register| format!("@!%x_adds mov.b32 {register}, 0;")).collect();
        let tile = Operand::Vector(tile.to_vec());
        text += &format!(
            "add.u32 %x_line, %x_g, {column}; {low} {high} {cleared}
            mma.sync.aligned.m16n8k{terms}.row.col.{sum}.{input}.{input}.{sum} {tile}, {a}, {{%x_b0, %x_b1}}, {tile};"
        );
    }
    Some(text)
}

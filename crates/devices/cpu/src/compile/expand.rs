//! `cp.async`, `ldmatrix` and `stmatrix`, as the loads, stores and shuffles that they amount to.
//!
//! A copy is done at once, which is one of the moments at which it may be. A form that isn't known
//! here stays as it is, and is refused later.

use warpguard_ptx::analysis::{Declarations, flatten};
use warpguard_ptx::{Function, Instruction, Opcode, Operand, Space, Statement, Type};

/// The function must be flat, and so is the result.
pub fn expand(function: Function) -> Function {
    let concerned = |own: &Instruction| {
        matches!(
            own.opcode(),
            Opcode::Cp | Opcode::Ldmatrix | Opcode::Stmatrix | Opcode::Wgmma | Opcode::Fence
        )
    };
    if !function.instructions().any(concerned) {
        return function;
    }
    let names = Declarations::of(&function);
    let replace = |statement: &Statement| {
        let Statement::Instruction(own) = statement else { return None };
        let text = match own.opcode() {
            Opcode::Cp => copy(own, &names)?,
            Opcode::Ldmatrix => load_matrices(own, &names)?,
            Opcode::Stmatrix => store_matrices(own, &names)?,
            Opcode::Wgmma => super::warpgroup::multiply(own)?,
            Opcode::Fence if own.has("proxy") && own.has("async") => String::new(),
            _ => return None,
        };
        let guard = own.predicate.as_ref().map(|predicate| {
            format!(
                "@{}{} bra $x_done;",
                if predicate.negated { "" } else { "!" },
                predicate.register
            )
        });
        let text = format!(
            ".version 7.0 .target sm_80 .entry x() {{ {} {text} $x_done: }}",
            guard.unwrap_or_default()
        );
        let mut body = warpguard_ptx::parse(&text).ok()?.function("x")?.body.clone()?;
        for statement in &mut body {
            if let Statement::Instruction(part) = statement {
                part.line = own.line;
            }
        }
        Some(Statement::Block(body))
    };
    let body =
        function.statements().map(|own| replace(own).unwrap_or_else(|| own.clone())).collect();
    flatten(&Function { body: Some(body), ..function.clone() })
}

fn only(instruction: &Instruction, known: impl Fn(&str) -> bool) -> Option<()> {
    instruction.modifiers.iter().all(|own| known(own)).then_some(())
}

fn moved(address: &Operand, by: i64) -> Option<Operand> {
    let Operand::Address { base, offset } = address else { return None };
    Some(Operand::Address { base: base.clone(), offset: offset + by })
}

fn copy(instruction: &Instruction, names: &Declarations) -> Option<String> {
    if ["commit_group", "wait_group", "wait_all"].iter().any(|own| instruction.has(own)) {
        return only(instruction, |own| own == "async" || own.contains('_'))
            .map(|()| String::new());
    }
    let words = ["async", "ca", "cg", "shared", "shared::cta", "global"];
    only(instruction, |own| words.contains(&own) || own.starts_with("L2::"))?;
    let used = instruction.operands.len().checked_sub(instruction.has("L2::cache_hint").into())?;
    let [to, from, Operand::Int(bytes @ (4 | 8 | 16)), amount @ ..] = &instruction.operands[..used]
    else {
        return None;
    };
    let (vector, data) = match bytes {
        4 => ("", "%x_0"),
        8 => (".v2", "{%x_0, %x_1}"),
        _ => (".v4", "{%x_0, %x_1, %x_2, %x_3}"),
    };
    let (load, store) = (
        format!("ld.global{vector}.b32 {data}, {from};"),
        format!("st.shared{vector}.b32 {to}, {data};"),
    );
    let head = ".reg .b32 %x_<4>, %x_size; .reg .pred %x_p;";
    let size = match amount {
        [] => return Some(format!("{head} {load} {store}")),
        [skip] if skip.names().iter().any(|own| names.register(own) == Some(Type::Pred)) => {
            format!(
                "mov.pred %x_p, 1; and.pred %x_p, %x_p, {skip}; selp.b32 %x_size, 0, {bytes}, %x_p;"
            )
        }
        [size] => format!("mov.b32 %x_size, {size};"),
        _ => return None,
    };
    let byte = |at: i64| {
        let (from, to) = (moved(from, at)?, moved(to, at)?);
        Some(format!(
            "setp.le.u32 %x_p, %x_size, {at}; @%x_p bra $x_done; ld.global.u8 %x_0, {from}; st.shared.u8 {to}, %x_0;"
        ))
    };
    Some(format!(
        "{head} {size} setp.gt.u32 %x_p, %x_size, {bytes}; @%x_p trap;
        mov.b32 %x_0, 0; mov.b32 %x_1, 0; mov.b32 %x_2, 0; mov.b32 %x_3, 0;
        setp.eq.u32 %x_p, %x_size, {bytes}; @%x_p {load} {store} @%x_p bra $x_done; {}",
        (0..bytes - 1).map(byte).collect::<Option<String>>()?
    ))
}

/// The registers, and code that checks the address and puts it in `%x_row`.
///
/// Lane `8 m + r` has the address of row `r` of matrix `m`. Lane `4 g + t` has the pair `t` of each
/// row `g`; transposed, the element `g` of the rows `2 t` and `2 t + 1`.
fn matrices<'a>(
    instruction: &'a Instruction,
    names: &Declarations,
) -> Option<(Vec<&'a str>, String)> {
    let words =
        ["sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared", "shared::cta", "b16"];
    only(instruction, |own| words.contains(&own))?;
    let ([results, Operand::Address { base: Some(base), offset }]
    | [Operand::Address { base: Some(base), offset }, results]) = &instruction.operands[..]
    else {
        return None;
    };
    let results = results.names();
    instruction.has(&format!("x{}", results.len())).then_some(())?;
    let address = match (instruction.space(), names.register(base)) {
        (Some(Space::Shared), Some(Type::B64 | Type::U64 | Type::S64)) => {
            format!("cvt.u32.u64 %x_row, {base};")
        }
        (Some(_), _) => format!("mov.u32 %x_row, {base};"),
        (None, _) => format!("cvta.to.shared.u64 %x_wide, {base}; cvt.u32.u64 %x_row, %x_wide;"),
    };
    let text = format!(
        ".reg .b32 %x_<4>, %x_row, %x_lane, %x_g, %x_t; .reg .b64 %x_wide; .reg .pred %x_p;
        {address} add.s32 %x_row, %x_row, {offset}; mov.u32 %x_lane, %laneid;
        and.b32 %x_0, %x_row, 15; setp.ne.u32 %x_p, %x_0, 0; setp.lt.and.u32 %x_p, %x_lane, {}, %x_p;
        @%x_p ld.shared.v4.b32 {{%x_0, %x_1, %x_2, %x_3}}, [%x_row];
        shr.u32 %x_g, %x_lane, 2; and.b32 %x_t, %x_lane, 3;",
        8 * results.len()
    );
    Some((results, text))
}

/// Puts the address of this lane's element of a transposed matrix into `to`, from `row` of each two.
fn element_at(to: &str, row: u32) -> String {
    format!(
        "mad.lo.u32 {to}, %x_t, 2, {row}; shfl.sync.idx.b32 {to}, %x_row, {to}, 31, -1;
        mad.lo.u32 {to}, %x_g, 2, {to};"
    )
}

/// Puts the address of this lane's pair into `%x_0`.
fn pair_at(first: u32) -> String {
    format!(
        "add.u32 %x_0, %x_g, {first}; shfl.sync.idx.b32 %x_0, %x_row, %x_0, 31, -1;
        mad.lo.u32 %x_0, %x_t, 4, %x_0;"
    )
}

fn load_matrices(instruction: &Instruction, names: &Declarations) -> Option<String> {
    let (results, mut text) = matrices(instruction, names)?;
    for (result, first) in results.iter().zip((0..).step_by(8)) {
        text += &match instruction.has("trans") {
            true => format!(
                "{} ld.shared.u16 %x_0, [%x_0]; {} ld.shared.u16 %x_1, [%x_1];
                prmt.b32 {result}, %x_0, %x_1, 0x5410;",
                element_at("%x_0", first),
                element_at("%x_1", first + 1)
            ),
            false => format!("{} ld.shared.b32 {result}, [%x_0];", pair_at(first)),
        };
    }
    Some(text)
}

fn store_matrices(instruction: &Instruction, names: &Declarations) -> Option<String> {
    let (values, mut text) = matrices(instruction, names)?;
    for (value, first) in values.iter().zip((0..).step_by(8)) {
        text += &match instruction.has("trans") {
            true => format!(
                "{} st.shared.u16 [%x_0], {value}; {} shr.u32 %x_1, {value}, 16; st.shared.u16 [%x_0], %x_1;",
                element_at("%x_0", first),
                element_at("%x_0", first + 1)
            ),
            false => format!("{} st.shared.b32 [%x_0], {value};", pair_at(first)),
        };
    }
    Some(text)
}

//! Rewrites `cp.async`, `ldmatrix`, `stmatrix` and `wgmma` as simpler instructions: loads, stores,
//! shuffles and `mma.sync`.
//!
//! An asynchronous copy is done at once, which PTX allows. An instruction in a form that isn't
//! known here stays as it is, and the decoder refuses it.

use warpguard_ptx::analysis::{Declarations, flatten};
use warpguard_ptx::{Function, Instruction, Opcode, Operand, Space, Statement, Type};

/// Replaces these instructions throughout a function. It must be flat, and so is the result.
pub fn expand(function: Function) -> Function {
    let is_expanded = |instruction: &Instruction| {
        matches!(
            instruction.opcode(),
            Opcode::Cp | Opcode::Ldmatrix | Opcode::Stmatrix | Opcode::Wgmma | Opcode::Fence
        )
    };
    if !function.instructions().any(is_expanded) {
        return function;
    }
    let names = Declarations::of(&function);
    let replace = |statement: &Statement| {
        let Statement::Instruction(instruction) = statement else { return None };
        let text = match instruction.opcode() {
            Opcode::Cp => copy(instruction, &names)?,
            Opcode::Ldmatrix => load_matrices(instruction, &names)?,
            Opcode::Stmatrix => store_matrices(instruction, &names)?,
            Opcode::Wgmma => super::warpgroup::multiply(instruction)?,
            Opcode::Fence if instruction.has("proxy") && instruction.has("async") => String::new(),
            _ => return None,
        };
        let skip_branch = instruction.predicate.as_ref().map(|predicate| {
            format!(
                "@{}{} bra $x_done;",
                if predicate.negated { "" } else { "!" },
                predicate.register
            )
        });
        let text = format!(
            ".version 7.0 .target sm_80 .entry x() {{ {} {text} $x_done: }}",
            skip_branch.unwrap_or_default()
        );
        let mut body = warpguard_ptx::parse(&text).ok()?.function("x")?.body.clone()?;
        for statement in &mut body {
            if let Statement::Instruction(part) = statement {
                part.line = instruction.line;
            }
        }
        Some(Statement::Block(body))
    };
    let body = function
        .statements()
        .map(|statement| replace(statement).unwrap_or_else(|| statement.clone()))
        .collect();
    flatten(&Function { body: Some(body), ..function.clone() })
}

/// `Some` if `known` accepts every modifier of the instruction.
fn require_known_modifiers(instruction: &Instruction, known: impl Fn(&str) -> bool) -> Option<()> {
    instruction.modifiers.iter().all(|modifier| known(modifier)).then_some(())
}

/// The address operand with `by` added to its offset.
fn offset_by(address: &Operand, by: i64) -> Option<Operand> {
    let Operand::Address { base, offset } = address else { return None };
    Some(Operand::Address { base: base.clone(), offset: offset + by })
}

/// The PTX for a `cp.async`. `None` for a form that isn't known.
fn copy(instruction: &Instruction, names: &Declarations) -> Option<String> {
    if ["commit_group", "wait_group", "wait_all"].iter().any(|modifier| instruction.has(modifier)) {
        return require_known_modifiers(instruction, |modifier| {
            modifier == "async" || modifier.contains('_')
        })
        .map(|()| String::new());
    }
    let words = ["async", "ca", "cg", "shared", "shared::cta", "global"];
    require_known_modifiers(instruction, |modifier| {
        words.contains(&modifier) || modifier.starts_with("L2::")
    })?;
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
        [skip] if skip.names().iter().any(|name| names.register(name) == Some(Type::Pred)) => {
            format!(
                "mov.pred %x_p, 1; and.pred %x_p, %x_p, {skip}; selp.b32 %x_size, 0, {bytes}, %x_p;"
            )
        }
        [size] => format!("mov.b32 %x_size, {size};"),
        _ => return None,
    };
    let byte = |at: i64| {
        let (from, to) = (offset_by(from, at)?, offset_by(to, at)?);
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

/// For an `ldmatrix` or `stmatrix`: its data registers, and PTX that checks its address and puts
/// that in `%x_row`.
///
/// Lane `8 m + r` has the address of row `r` of matrix `m`. Lane `4 g + t` has the pair `t` of each
/// row `g`; transposed, the element `g` of the rows `2 t` and `2 t + 1`.
fn matrices<'a>(
    instruction: &'a Instruction,
    names: &Declarations,
) -> Option<(Vec<&'a str>, String)> {
    let words =
        ["sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared", "shared::cta", "b16"];
    require_known_modifiers(instruction, |modifier| words.contains(&modifier))?;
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

/// PTX that puts the address of this lane's element of a transposed matrix into `to`. Lane `4 g +
/// t` takes it from row `row + 2 t`.
fn element_at(to: &str, row: u32) -> String {
    format!(
        "mad.lo.u32 {to}, %x_t, 2, {row}; shfl.sync.idx.b32 {to}, %x_row, {to}, 31, -1;
        mad.lo.u32 {to}, %x_g, 2, {to};"
    )
}

/// PTX that puts the address of this lane's pair into `%x_0`, for the matrix whose rows start at
/// `first`.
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

//! Gives each access and call its source line, and keeps the optimiser from removing accesses.
//!
//! The kernel holds every access against the shadow. So an access only has to survive, which it does
//! by being `volatile`. Variables whose address is never taken are left to become registers.

use super::locals::{Locals, Uses};
use super::places::{Metadata, Places};
use super::text::{Instruction, names, size_of, split_type};
use regex::{Captures, Regex};

/// Functions that the added code calls, and that a source may have declared already.
const INTRINSICS: [&str; 3] = [
    "declare ptr @llvm.stacksave.p0()",
    "declare i64 @llvm.umin.i64(i64, i64)",
    "declare void @llvm.memcpy.p0.p0.i32(ptr, ptr, i32, i1)",
];
/// How far a loaded value is followed through conversions and masks.
const DEPTH: u32 = 8;

pub(super) fn instrument(ir: &str, places: &mut Places) -> String {
    let ir = &copy_struct_parameters(ir);
    let (metadata, mut lines, mut out) = (Metadata::of(ir), ir.lines(), Vec::new());
    while let Some(line) = lines.next() {
        // A call of a `pure` function, such as `strlen`, is removed only if it is sure to return.
        let is_attributes = line.starts_with("attributes #");
        out.push(if is_attributes { line.replace(" willreturn", "") } else { line.to_owned() });
        if line.starts_with("define ") {
            let body: Vec<_> =
                lines.by_ref().take_while(|line| *line != "}").map(Instruction::of).collect();
            let start = places.number(line, &metadata).unwrap_or(0);
            function(&body, start, |line| places.number(line, &metadata), &mut out);
            out.push("}".into());
        }
    }
    let declarations = ir.lines().filter(|line| line.starts_with("declare "));
    let declared: Vec<_> = declarations.map(|line| names(line, '@').next()).collect();
    let is_missing = |line: &&str| !declared.contains(&names(line, '@').next());
    out.extend(INTRINSICS.into_iter().filter(is_missing).map(Into::into));
    out.join("\n") + "\n"
}

/// A struct that is passed by value lies in its caller's frame, without redzones. So the function
/// works on a local copy.
fn copy_struct_parameters(ir: &str) -> String {
    let regex = |pattern| Regex::new(pattern).expect("it is valid");
    let head = regex(r"(?m)^define .* byval\(.*\nentry:\n");
    let parameter = regex(r"byval\(([^()]+)\) align (\d+) (%[\w.$]+)");
    let rewrite = |head: &Captures| {
        let mut text = parameter.replace_all(&head[0], "$0.passed").into_owned();
        for found in parameter.captures_iter(&head[0]) {
            let [ty, alignment, name] = found.extract().1;
            text += &format!(
                "  {name} = alloca {ty}, align {alignment}\n  \
                 call void @llvm.memcpy.p0.p0.i32(ptr {name}, ptr {name}.passed, i32 {}, i1 false)\n",
                size_of(ty)
            );
        }
        text
    };
    head.replace_all(ir, rewrite).into_owned()
}

fn function(
    body: &[Instruction],
    mut place: usize,
    mut place_of: impl FnMut(&str) -> Option<usize>,
    out: &mut Vec<String>,
) {
    let uses = Uses::of(body);
    let mut locals = Locals::of(body, &uses);
    let labels = body.iter().take_while(|instruction| instruction.opcode.is_empty()).count();
    out.extend(body[..labels].iter().map(|label| label.line.to_owned()));
    locals.enter(out);
    for instruction in &body[labels..] {
        let Instruction { line, opcode, operands, .. } = *instruction;
        let is_copy = instruction.calls("@llvm.mem");
        let is_call =
            opcode == "call" && !instruction.calls("@llvm.") || instruction.calls("@llvm.trap");
        let is_access = matches!(opcode, "load" | "store" | "atomicrmw" | "cmpxchg");
        if is_copy || is_call || is_access || opcode == "alloca" {
            place = place_of(line).unwrap_or(place);
        }
        if locals.rewrite(instruction, place, out) {
            continue;
        }
        let is_used = instruction
            .access()
            .zip(instruction.result)
            .is_some_and(|((ty, _), value)| matters(value, ty, ty, &uses, DEPTH));
        if is_copy || is_call || is_access {
            let marker = if is_used { "place_of_use" } else { "place" };
            out.push(format!("  call void @warpguard.{marker}(i32 {place})"));
        }
        if let Some([to, from, size]) = instruction.memcpy_arguments() {
            out.push(format!("  call void @warpguard.require_apart({to}, {from}, {size})"));
        }
        out.push(match opcode {
            "load" | "store"
                if !operands.starts_with("volatile ") && !operands.starts_with("atomic ") =>
            {
                let (head, _) = line.split_at(line.len() - operands.len());
                format!("{head}volatile {operands}")
            }
            _ if is_copy => line.replace(", i1 false)", ", i1 true)"),
            _ => line.to_owned(),
        });
    }
}

/// Whether the program depends on a value that it has loaded as `loaded`, and now has as `ty`. Correct
/// programs copy unset memory, such as padding, and set some bits of it, as for a bit-field. A value
/// that ends with another type is no copy.
fn matters(value: &str, loaded: &str, ty: &str, uses: &Uses, depth: u32) -> bool {
    let follow = |user: &Instruction, ty| {
        depth > 0 && user.result.is_some_and(|result| matters(result, loaded, ty, uses, depth - 1))
    };
    let is_converted = ty != loaded;
    uses.of_value(value).iter().any(|user| match user.opcode {
        "store" => is_converted || user.access().is_some_and(|(_, address)| address == value),
        "zext" | "sext" | "trunc" => {
            let target = user.operands.rsplit_once(" to ").unwrap_or_default().1;
            follow(user, split_type(target).0)
        }
        "bitcast" | "and" | "or" | "phi" | "insertelement" | "shufflevector" => follow(user, ty),
        "ret" => is_converted,
        "insertvalue" => false,
        "call" if user.calls("@llvm.") => true,
        // A struct in a register lacks `noundef`, and a byte may be one of a struct's padding.
        "call" => {
            let arguments = user.operands.split([',', '(', ')']).map(str::trim);
            let mut passed =
                arguments.filter(|argument| argument.rsplit(' ').next() == Some(value));
            ty != "i8" && passed.any(|argument| argument.contains("noundef"))
        }
        _ => true,
    })
}

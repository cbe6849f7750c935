//! Gives each access and call its source line, and keeps the optimiser from removing accesses.
//!
//! The kernel checks every access against the shadow memory. So an access only has to survive
//! optimisation, which it does by being `volatile`. Variables whose address is never taken are left
//! to become registers.

use super::locals::{Locals, Uses};
use super::places::{Metadata, Places};
use super::text::{Instruction, names, size_of, split_outside_brackets};
use super::usage::needed_bytes;
use regex::Regex;

/// Functions that the added code calls, and that a source may have declared already.
const INTRINSICS: [&str; 3] = [
    "declare ptr @llvm.stacksave.p0()",
    "declare i64 @llvm.umin.i64(i64, i64)",
    "declare void @llvm.memcpy.p0.p0.i32(ptr, ptr, i32, i1)",
];

pub(super) fn instrument(ir: &str, places: &mut Places) -> String {
    let ir = &copy_struct_arguments(ir);
    let (metadata, mut lines, mut out) = (Metadata::of(ir), ir.lines(), Vec::new());
    while let Some(line) = lines.next() {
        out.push(if line.starts_with("attributes #") { keep_calls(line) } else { line.to_owned() });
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

/// Changes a function's attributes so that the optimiser keeps a call whose result is not needed. It would
/// remove that of a `pure` function that is sure to return, and it knows `atoi` although clang has no flag for it.
fn keep_calls(attributes: &str) -> String {
    let unknown =
        ["atoi", "atol", "atoll", "atof", "strlen"].map(|name| format!("\"no-builtin-{name}\""));
    attributes.replace(" willreturn", "").replace("\"no-builtin-strlen\"", &unknown.join(" "))
}

/// Turns each struct that is passed by value into a variable of the caller. LLVM's own copy would
/// have no redzones, and would count as set. WebAssembly passes a pointer either way.
fn copy_struct_arguments(ir: &str) -> String {
    let regex = |pattern| Regex::new(pattern).expect("it is valid");
    let (attribute, argument) =
        (regex(r" byval\([^()]+\)"), regex(r"byval\(([^()]+)\) align (\d+) "));
    let (mut out, mut entry, mut copies) = (Vec::<String>::new(), 0, 0);
    for line in ir.lines() {
        let (mut rest, mut rewritten) = (line, String::new());
        let is_call = Instruction::of(line).opcode == "call";
        while let Some(found) = argument.captures(rest).filter(|_| is_call) {
            let ([ty, alignment], whole) = (found.extract().1, found.get_match());
            let (original, after) = split_outside_brackets(&rest[whole.end()..], &[',', ')']);
            let copy = format!("%warpguard.argument{copies}");
            copies += 1;
            out[entry] += &format!("\n  {copy} = alloca {ty}, align {alignment}");
            out.push(format!(
                "  call void @llvm.memcpy.p0.p0.i32(ptr {copy}, ptr {original}, i32 {}, i1 false){}",
                size_of(ty),
                line.rfind(", !dbg ").map_or("", |at| &line[at..])
            ));
            rewritten.extend([&rest[..whole.start()], &copy]);
            rest = after;
        }
        if line == "entry:" {
            entry = out.len();
        }
        let is_head = line.starts_with("define ") || line.starts_with("declare ");
        out.push(if is_head { attribute.replace_all(line, "").into() } else { rewritten + rest });
    }
    out.join("\n")
}

/// Instruments one function's body. `place` is the number of its first source line, and `place_of`
/// gives an instruction's.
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
    for (number, instruction) in body.iter().enumerate().skip(labels) {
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
        if let Some((ty, _)) = instruction.access() {
            let needed = instruction.result.map_or(0, |value| needed_bytes(value, ty, &uses));
            out.push(format!("  call void @warpguard.place_of_access(i32 {place}, i32 {needed})"));
        } else if is_copy || is_call || is_access {
            out.push(format!("  call void @warpguard.place(i32 {place})"));
        }
        let memcpy = instruction.copy_arguments("memcpy");
        if let Some([to, from, size]) = memcpy {
            out.push(format!("  call void @warpguard.require_apart({to}, {from}, {size})"));
        }
        // If the optimiser knew the function, it would adapt a call that has other types.
        if let Some(callee) = instruction.indirect_callee() {
            let hidden = format!("%warpguard.callee{number}");
            out.push(format!("  {hidden} = call ptr asm sideeffect \"\", \"=r,0\"(ptr {callee})"));
            out.push(line.replacen(&format!(" {callee}("), &format!(" {hidden}("), 1));
            continue;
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
        let copy = memcpy.or_else(|| instruction.copy_arguments("memmove"));
        // An initialiser is set.
        if let Some([to, from, size]) = copy.filter(|[_, from, _]| !from.contains(" @__const.")) {
            out.push(format!("  call void @warpguard_copy_state({to}, {from}, {size})"));
        }
    }
}

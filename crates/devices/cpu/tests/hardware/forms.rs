//! Reads `forms.txt`, and builds kernels that run its forms.

use crate::inputs::Input;
use std::fmt::Write;
use warpguard_ptx::{Instruction, Type};

pub const BLOCK: u32 = 128;

pub struct Form {
    pub text: String,
    /// In units of the last place, and absolute.
    pub tolerance: Option<(u64, f64)>,
    pub inputs: Vec<Input>,
    pub results: Vec<Type>,
    /// The statements, on registers `%inN` and `%outN`.
    code: String,
}

pub fn all() -> Vec<Form> {
    let lines = include_str!("forms.txt").lines();
    lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .flat_map(expand)
        .map(parse)
        .collect()
}

fn expand(line: &str) -> Vec<String> {
    let Some((before, rest)) = line.split_once('<') else { return vec![line.into()] };
    let (choices, after) = rest.split_once('>').unwrap();
    choices.split(',').flat_map(|choice| expand(&format!("{before}{choice}{after}"))).collect()
}

fn parse(line: String) -> Form {
    let (tolerance, text) =
        match line.strip_prefix('~').map(|l| l.splitn(3, ' ').collect::<Vec<_>>()) {
            Some(words) => (Some((words[0].parse().unwrap(), words[1].parse().unwrap())), words[2]),
            None => (None, line.as_str()),
        };
    // The instruction under test is the last of those that don't merely set up or read back.
    let mnemonics = text.split(';').filter_map(|statement| statement.split_whitespace().next());
    let tested = mnemonics.max_by_key(|name| !name.starts_with("ld.") && !name.starts_with("st."));
    let types: Vec<Type> = Instruction::new(tested.unwrap(), Vec::new()).types().collect();

    let (mut code, mut inputs, mut results) = (String::new(), Vec::new(), Vec::new());
    let mut rest = text;
    while let Some(at) = rest.find(['$', '=']) {
        let name = rest[at + 1..].split(|c: char| !c.is_alphanumeric()).next().unwrap();
        let is_input = rest[at..].starts_with('$');
        let ty = match name {
            "" if is_input => types.last().copied(),
            "" | "d" => types.first().copied(),
            "p" => Some(Type::Pred),
            _ => Type::from_name(name),
        };
        if is_input {
            write!(code, "{}%in{}", &rest[..at], inputs.len()).unwrap();
            inputs.push(ty.map_or_else(|| Input::named(name), Input::Value));
        } else {
            write!(code, "{}%out{}", &rest[..at], results.len()).unwrap();
            results.push(ty.unwrap());
        }
        rest = &rest[at + 1 + name.len()..];
    }
    Form { text: text.into(), tolerance, inputs, results, code: code + rest + ";" }
}

/// The bytes of a result in the recording. PTX has no registers of eight bits to speak of.
pub fn stored_bytes(ty: Type) -> usize {
    if ty == Type::Pred { 1 } else { ty.bytes().max(2) as usize }
}

fn register_type(ty: Type) -> String {
    if ty == Type::Pred { "pred".into() } else { format!("b{}", 8 * stored_bytes(ty)) }
}

/// The words that each thread has: one of scratch, then the inputs and results of each form.
pub fn words(forms: &[Form]) -> usize {
    1 + forms.iter().map(|form| form.inputs.len() + form.results.len()).sum::<usize>()
}

/// A kernel `check` in which each thread runs one case of every form.
pub fn kernel(forms: &[Form]) -> String {
    let mut body = String::new();
    let mut offsets = (8..).step_by(8);
    for form in forms {
        let (mut before, mut after) = (String::new(), String::new());
        for (index, (input, at)) in form.inputs.iter().zip(&mut offsets).enumerate() {
            let ty = register_type(input.ty());
            before += &format!(".reg .{ty} %in{index}; ");
            before += &match input {
                Input::Value(Type::Pred) => {
                    format!("ld.global.b32 %t, [%far+{at}]; setp.ne.b32 %in{index}, %t, 0;\n")
                }
                _ => format!("ld.global.{ty} %in{index}, [%far+{at}];\n"),
            };
            if matches!(input, Input::Mask | Input::Tile) {
                before += &format!("setp.eq.b32 %q, %in{index}, 0; @%q bra skip;\n");
            }
        }
        for (index, (&result, at)) in form.results.iter().zip(&mut offsets).enumerate() {
            let ty = register_type(result);
            before += &format!(".reg .{ty} %out{index};\n");
            after += &match result {
                Type::Pred => {
                    format!("selp.b32 %t, 1, 0, %out{index}; st.global.b32 [%far+{at}], %t;\n")
                }
                _ => format!("st.global.{ty} [%far+{at}], %out{index};\n"),
            };
        }
        writeln!(body, "{{\n{before}{}\n{after}skip:\nbar.warp.sync -1;\n}}", form.code).unwrap();
    }
    include_str!("frame.ptx")
        .replace("STRIDE", &(8 * words(forms)).to_string())
        .replace("// FORMS", &body)
}

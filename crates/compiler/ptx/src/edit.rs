//! Changes instructions in the text itself, so that comments, debug sections and lines stay.

use crate::lexer::{Kind, tokenize};
use crate::{Instruction, Opcode, ParseError};

/// Calls `edit` on the mnemonic of each known instruction that has a type, and writes its changes
/// back. The instructions that `edit` sees have no predicate and no operands.
pub fn edit_mnemonics(
    text: &str,
    mut edit: impl FnMut(&mut Instruction),
) -> Result<String, ParseError> {
    let tokens = tokenize(text.trim_end_matches('\0'))?;
    let (mut edited, mut copied) = (String::with_capacity(text.len()), 0);
    for (at, first) in tokens.iter().enumerate().filter(|(_, token)| token.kind == Kind::Word) {
        // Modifiers may stand apart from their opcode, even on other lines.
        let apart = tokens[at + 1..].iter().take_while(|token| token.kind == Kind::Directive);
        let parts = &tokens[at..=at + apart.count()];
        let mnemonic: String = parts.iter().map(|part| part.text).collect();
        let mut instruction = Instruction::new(&mnemonic, Vec::new());
        if instruction.opcode() == Opcode::Unknown || instruction.ty().is_none() {
            continue;
        }
        edit(&mut instruction);
        if instruction.mnemonic() != mnemonic {
            let last = parts.last().unwrap_or(first);
            edited += &text[copied..first.start];
            edited += &instruction.mnemonic();
            edited += &"\n".repeat((last.line - first.line) as usize);
            copied = last.start + last.text.len();
        }
    }
    Ok(edited + &text[copied..])
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_mnemonics_change_and_lines_stay() {
        let text =
            "// mul.f32\n.pragma \"mul.f32\"; mul: @%p mul.f32 mul, a, b; mul\n.f64 c, d, e;";
        let edited = super::edit_mnemonics(text, |found| found.modifiers.insert(0, "rn".into()));
        assert_eq!(
            edited.unwrap(),
            "// mul.f32\n.pragma \"mul.f32\"; mul: @%p mul.rn.f32 mul, a, b; mul.rn.f64\n c, d, e;"
        );
    }
}

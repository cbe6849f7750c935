//! Keeps the source lines of linked units. Each unit numbers its files from 1.

use crate::{Directive, Item, Module, SourceLine, Statement};
use std::collections::HashMap;

/// Numbers the files of all units in one sequence, and returns their `.file` directives.
pub(super) fn renumber_files(units: &mut [Module]) -> Vec<Item> {
    let mut files = Vec::new();
    for unit in units {
        let mut numbers = HashMap::new();
        for item in &unit.items {
            if let Item::Directive(directive) = item
                && let Some((old, _)) = directive.source_file()
                && let Some((_, quoted)) = directive.text.split_once('"')
            {
                let new = files.len() as u32 + 1;
                numbers.insert(old, new);
                let text = format!("{new} \"{quoted}");
                files.push(Item::Directive(Directive { name: "file".into(), text }));
            }
        }
        for item in &mut unit.items {
            if let Item::Function(function) = item {
                function.body.iter_mut().for_each(|body| relocate(body, &numbers, &mut None));
            }
        }
    }
    files
}

/// Replaces each `.loc`, which may name a debug section, by a plain one wherever an instruction's
/// source differs from the `current` one.
fn relocate(
    body: &mut Vec<Statement>,
    numbers: &HashMap<u32, u32>,
    current: &mut Option<SourceLine>,
) {
    for mut statement in std::mem::take(body) {
        match &mut statement {
            Statement::Directive(directive) if directive.name == "loc" => continue,
            Statement::Block(inner) => relocate(inner, numbers, current),
            Statement::Instruction(instruction) => {
                let renumber =
                    |old: SourceLine| Some(SourceLine { file: *numbers.get(&old.file)?, ..old });
                instruction.source = instruction.source.and_then(renumber);
                if instruction.source != *current {
                    *current = instruction.source;
                    // Line 0 means no line.
                    let SourceLine { file, line } =
                        current.unwrap_or(SourceLine { file: 1, line: 0 });
                    let text = format!("{file} {line} 0");
                    body.push(Statement::Directive(Directive { name: "loc".into(), text }));
                }
            }
            _ => {}
        }
        body.push(statement);
    }
}

//! Resolves names to their declarations, and removes nested blocks.

use crate::{Function, Instruction, Space, Statement, Type, Variable};
use std::collections::{HashMap, HashSet};

/// The registers, parameters and variables of one [flattened](flatten) function, by name.
#[derive(Debug, Default)]
pub struct Declarations<'a> {
    single: HashMap<&'a str, &'a Variable>,
    /// Declarations such as `%r<9>`, by their prefix.
    numbered: HashMap<&'a str, &'a Variable>,
}

impl<'a> Declarations<'a> {
    pub fn of(function: &'a Function) -> Self {
        Self::from_variables(
            function.returns.iter().chain(&function.params).chain(function.variables()),
        )
    }

    fn from_variables(variables: impl Iterator<Item = &'a Variable>) -> Self {
        let mut all = Declarations::default();
        variables.for_each(|variable| all.add(variable));
        all
    }

    /// Adds a declaration, which hides any earlier one of the same name.
    pub fn add(&mut self, variable: &'a Variable) {
        let table = if variable.count.is_some() { &mut self.numbered } else { &mut self.single };
        table.insert(&variable.name, variable);
    }

    /// The declaration of `name`, which may carry a suffix such as `.x`.
    pub fn get(&self, name: &str) -> Option<&'a Variable> {
        let name = name.split('.').next()?;
        self.single.get(name).copied().or_else(|| {
            let digits = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
            (digits..name.len()).find_map(|split| {
                let variable = self.numbered.get(&name[..split])?;
                (name[split..].parse::<u32>().ok()? < variable.count?).then_some(*variable)
            })
        })
    }

    /// The type of `name`, if it is a register.
    pub fn register(&self, name: &str) -> Option<Type> {
        self.get(name).filter(|variable| variable.space == Space::Reg).map(|variable| variable.ty)
    }
}

/// Returns the function without nested blocks. Whatever a block declared gets a unique name, so
/// that a name means one thing throughout. Flattening a flat function changes nothing.
pub fn flatten(function: &Function) -> Function {
    let taken = numbers_in_use(function);
    let mut flattener = Flattener { scopes: Vec::new(), blocks: 0, taken, body: Vec::new() };
    flattener.emit(function.body.as_deref().unwrap_or_default());
    let body = function.body.is_some().then_some(flattener.body);
    Function { body, ..function.declaration() }
}

/// The block numbers that can't be used, because a name in the function already starts with their
/// prefix, such as `b1$`.
fn numbers_in_use(function: &Function) -> HashSet<u32> {
    let number = |name: &str| {
        name.trim_start_matches('%').strip_prefix('b')?.split_once('$')?.0.parse::<u32>().ok()
    };
    let variables = function.returns.iter().chain(&function.params).chain(function.variables());
    let declared = variables.map(|variable| variable.name.as_str());
    let operands = function.instructions().flat_map(Instruction::names);
    let names = declared.chain(function.statements().filter_map(Statement::label)).chain(operands);
    names.filter_map(number).collect()
}

/// Calls `rename` on every name in the statement, other than that of a variable which it declares.
pub(crate) fn rename_uses(statement: &mut Statement, rename: &mut impl FnMut(&mut String)) {
    match statement {
        Statement::Instruction(instruction) => {
            instruction.predicate.iter_mut().for_each(|predicate| rename(&mut predicate.register));
            instruction.operands.iter_mut().for_each(|operand| operand.rename(rename));
        }
        Statement::Label(name) | Statement::Prototype { name, .. } => rename(name),
        Statement::Targets { name, targets, .. } => {
            targets.iter_mut().chain([name]).for_each(rename)
        }
        Statement::Variable(_) | Statement::Block(_) | Statement::Directive(_) => {}
    }
}

/// The names that one nested block declares.
struct Scope<'a> {
    number: u32,
    /// A variable is visible from its declaration on, a label throughout its block.
    variables: Declarations<'a>,
    labels: HashSet<&'a str>,
}

struct Flattener<'a> {
    scopes: Vec<Scope<'a>>,
    blocks: u32,
    taken: HashSet<u32>,
    body: Vec<Statement>,
}

impl<'a> Flattener<'a> {
    fn rename(&self, name: &mut String) {
        let declares = |scope: &&Scope| {
            scope.labels.contains(name.as_str()) || scope.variables.get(name).is_some()
        };
        if let Some(scope) = self.scopes.iter().rev().find(declares) {
            *name = scoped(name, scope.number);
        }
    }

    fn emit(&mut self, statements: &'a [Statement]) {
        for original in statements {
            if let Statement::Block(inner) = original {
                self.blocks += 1;
                while self.taken.contains(&self.blocks) {
                    self.blocks += 1;
                }
                let labels = inner.iter().filter_map(Statement::label).collect();
                self.scopes.push(Scope {
                    number: self.blocks,
                    variables: Default::default(),
                    labels,
                });
                self.emit(inner);
                self.scopes.pop();
                continue;
            }
            let mut statement = original.clone();
            if !self.scopes.is_empty() {
                self.rename_in(original, &mut statement);
            }
            self.body.push(statement);
        }
    }

    fn rename_in(&mut self, original: &'a Statement, statement: &mut Statement) {
        if let (Statement::Variable(renamed), Statement::Variable(variable), Some(scope)) =
            (&mut *statement, original, self.scopes.last_mut())
        {
            scope.variables.add(variable);
            renamed.name = scoped(&variable.name, scope.number);
        }
        rename_uses(statement, &mut |name| self.rename(name));
    }
}

/// The unique name for `name` in a block. The block's number goes in front, after any `%`, so that
/// the declaration `%r<4>` and its use `%r3` still match.
fn scoped(name: &str, block: u32) -> String {
    let (percent, rest) = name.split_at(usize::from(name.starts_with('%')));
    format!("{percent}b{block}${rest}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flattening_keeps_inner_names_apart() {
        let text = ".version 8.0 .target sm_90 .entry k() { .reg .b32 %r<4>;
            { .reg .f32 %r0; again: mov.f32 %r0, %r1; bra again; } { again: mov.u32 %r0, 0; bra again; } }";
        let flat = flatten(crate::parse(text).unwrap().function("k").unwrap());
        let code: Vec<String> = flat.instructions().map(ToString::to_string).collect();
        assert_eq!(
            code,
            ["mov.f32 %b1$r0, %r1;", "bra b1$again;", "mov.u32 %r0, 0;", "bra b2$again;"]
        );
        assert_eq!(Declarations::of(&flat).register("%b1$r0"), Some(Type::F32));
    }
}

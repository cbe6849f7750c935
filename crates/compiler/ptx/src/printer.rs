//! Prints a syntax tree as text that `ptxas` accepts.

use crate::{Directive, Function, Init, Instruction, Item, Module, Operand, Statement, Variable};
use std::fmt::{Display, Formatter, Result};

/// Displays the items with commas between them.
struct Commas<'a, T>(&'a [T]);

impl<T: Display> Display for Commas<'_, T> {
    fn fmt(&self, f: &mut Formatter) -> Result {
        for (index, item) in self.0.iter().enumerate() {
            write!(f, "{}{item}", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}

/// Displays `+N`, or nothing for zero.
struct Offset(i64);

impl Display for Offset {
    fn fmt(&self, f: &mut Formatter) -> Result {
        if self.0 == 0 { Ok(()) } else { write!(f, "+{}", self.0) }
    }
}

impl Display for Module {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, ".version {}.{}", self.version.0, self.version.1)?;
        writeln!(f, ".target {}", Commas(&self.target))?;
        if let Some(size) = self.address_size {
            writeln!(f, ".address_size {size}")?;
        }
        self.items.iter().try_for_each(|item| match item {
            Item::Variable(variable) => writeln!(f, "{variable};"),
            Item::Function(function) => writeln!(f, "\n{function}"),
            Item::Directive(directive) => writeln!(f, "{directive}"),
        })
    }
}

impl Display for Directive {
    fn fmt(&self, f: &mut Formatter) -> Result {
        write!(f, ".{}{}{}", self.name, if self.text.is_empty() { "" } else { " " }, self.text)
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter) -> Result {
        if let Some(linkage) = &self.linkage {
            write!(f, ".{linkage} ")?;
        }
        f.write_str(if self.is_kernel { ".entry " } else { ".func " })?;
        if let Some(attribute) = &self.attribute {
            write!(f, "{attribute} ")?;
        }
        if !self.returns.is_empty() {
            write!(f, "({}) ", Commas(&self.returns))?;
        }
        write!(f, "{}(", self.name)?;
        for (index, param) in self.params.iter().enumerate() {
            write!(f, "{}\n\t{param}", if index == 0 { "" } else { "," })?;
        }
        f.write_str(")")?;
        for directive in &self.directives {
            write!(f, "\n{directive}")?;
        }
        match &self.body {
            Some(body) => write!(f, "\n{{\n{}}}", Body(body)),
            None => f.write_str(";"),
        }
    }
}

struct Body<'a>(&'a [Statement]);

impl Display for Body<'_> {
    fn fmt(&self, f: &mut Formatter) -> Result {
        self.0.iter().try_for_each(|statement| match statement {
            Statement::Instruction(instruction) => writeln!(f, "\t{instruction}"),
            Statement::Label(name) => writeln!(f, "{name}:"),
            Statement::Variable(variable) => writeln!(f, "\t{variable};"),
            Statement::Block(body) => writeln!(f, "\t{{\n{}\t}}", Body(body)),
            Statement::Prototype { name, returns, params, tail } => {
                let (returns, params) = (Commas(returns), Commas(params));
                writeln!(f, "\t{name}: .callprototype ({returns}) _ ({params}){tail};")
            }
            Statement::Targets { name, directive, targets } => {
                writeln!(f, "\t{name}: .{directive} {};", Commas(targets))
            }
            Statement::Directive(directive) => writeln!(f, "\t{directive}"),
        })
    }
}

impl Display for Variable {
    fn fmt(&self, f: &mut Formatter) -> Result {
        if let Some(linkage) = &self.linkage {
            write!(f, ".{linkage} ")?;
        }
        write!(f, ".{}", self.space.name())?;
        let (before, after): (Vec<_>, Vec<_>) =
            self.attributes.iter().partition(|attribute| attribute.starts_with(".attribute"));
        before.iter().try_for_each(|attribute| write!(f, " {attribute}"))?;
        if let Some(align) = self.align {
            write!(f, " .align {align}")?;
        }
        if self.vector > 1 {
            write!(f, " .v{}", self.vector)?;
        }
        write!(f, " .{}", self.ty.name())?;
        after.iter().try_for_each(|attribute| write!(f, " {attribute}"))?;
        write!(f, " {}", self.name)?;
        if let Some(count) = self.count {
            write!(f, "<{count}>")?;
        }
        self.dims.iter().try_for_each(|dim| match dim {
            Some(length) => write!(f, "[{length}]"),
            None => f.write_str("[]"),
        })?;
        self.init.iter().try_for_each(|init| write!(f, " = {init}"))
    }
}

impl Display for Init {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            Init::List(values) => write!(f, "{{{}}}", Commas(values)),
            Init::Int(value) => Operand::Int(*value).fmt(f),
            Init::F32(bits) => Operand::F32(*bits).fmt(f),
            Init::F64(bits) => Operand::F64(*bits).fmt(f),
            Init::Address { name, offset, generic, mask } => {
                let name = if *generic { format!("generic({name})") } else { name.clone() };
                match mask {
                    Some(mask) => write!(f, "0x{mask:X}({name}{})", Offset(*offset)),
                    None => write!(f, "{name}{}", Offset(*offset)),
                }
            }
            Init::Raw(text) => f.write_str(text),
        }
    }
}

impl Display for Instruction {
    fn fmt(&self, f: &mut Formatter) -> Result {
        if let Some(predicate) = &self.predicate {
            write!(f, "@{}{} ", if predicate.negated { "!" } else { "" }, predicate.register)?;
        }
        f.write_str(&self.name)?;
        self.modifiers.iter().try_for_each(|modifier| write!(f, ".{modifier}"))?;
        if !self.operands.is_empty() {
            write!(f, " {}", Commas(&self.operands))?;
        }
        f.write_str(";")
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            Operand::Name(text) | Operand::Raw(text) => f.write_str(text),
            Operand::Not(name) => write!(f, "!{name}"),
            Operand::Offset(name, offset) => write!(f, "{name}{}", Offset(*offset)),
            Operand::Int(value) => write!(f, "{value}"),
            Operand::F32(bits) => write!(f, "0f{bits:08X}"),
            Operand::F64(bits) => write!(f, "0d{bits:016X}"),
            Operand::Address { base: Some(base), offset } => {
                write!(f, "[{base}{}]", Offset(*offset))
            }
            Operand::Address { base: None, offset } => write!(f, "[{offset}]"),
            Operand::Bracket(parts) => write!(f, "[{}]", Commas(parts)),
            Operand::Vector(parts) => write!(f, "{{{}}}", Commas(parts)),
            Operand::List(parts) => write!(f, "({})", Commas(parts)),
            Operand::Pair(first, second) => write!(f, "{first}|{second}"),
        }
    }
}

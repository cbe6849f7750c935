//! Parses declarations, parameter lists and initialisers.

use super::cursor::{Parser, Result};
use crate::lexer::Kind;
use crate::{Init, Operand, Space, Type, Variable};

impl Parser<'_> {
    /// One declaration, which may name several variables.
    pub(super) fn declaration(&mut self, linkage: Option<String>) -> Result<Vec<Variable>> {
        let head = Variable { linkage, ..self.variable_head()? };
        let mut variables = vec![self.declarator(head.clone())?];
        while self.eat(",") {
            self.expand(head.attributes.iter().map(|text| text.len() + size_of::<String>()).sum())?;
            variables.push(self.declarator(head.clone())?);
        }
        self.expect(";")?;
        Ok(variables)
    }

    /// A list in parentheses; empty if there is none.
    pub(super) fn parameters(&mut self) -> Result<Vec<Variable>> {
        let mut params = Vec::new();
        if self.eat("(") {
            while !self.eat(")") {
                if !params.is_empty() && !self.eat(",") {
                    return Err(self.unexpected("`,` or `)`"));
                }
                let head = self.variable_head()?;
                params.push(self.declarator(head)?);
            }
        }
        Ok(params)
    }

    pub(super) fn attribute(&mut self) -> Result<String> {
        let start = self.position();
        self.expect(".attribute")?;
        self.expect("(")?;
        self.text_until(&[")"])?;
        self.expect(")")?;
        Ok(self.text_since(start))
    }

    /// The `<N>` after a name.
    pub(super) fn count(&mut self) -> Result<Option<u32>> {
        if !self.eat("<") {
            return Ok(None);
        }
        let count = self.small_integer()?;
        self.expect(">")?;
        Ok(Some(count))
    }

    fn directive_word(&self) -> Option<&str> {
        self.peek().filter(|token| token.kind == Kind::Directive).map(|token| &token.text[1..])
    }

    /// Parses what comes before a variable's name: its state space, type and attributes.
    fn variable_head(&mut self) -> Result<Variable> {
        let space = self.directive_word().and_then(Space::from_name);
        let space = space.ok_or_else(|| self.unexpected("a state space such as `.param`"))?;
        let mut head =
            Variable { line: self.next()?.line, ..Variable::scalar(space, Type::B8, "") };
        let (mut ty, mut of_pointee) = (None, false);
        while let Some(word) = self.directive_word().map(str::to_owned) {
            if word == "attribute" {
                head.attributes.push(self.attribute()?);
                continue;
            }
            self.next()?;
            // After `.ptr`, an alignment is that of the memory pointed to.
            of_pointee |= word == "ptr";
            match word.as_str() {
                "align" if of_pointee => {
                    head.attributes.push(format!(".align {}", self.alignment()?))
                }
                "align" => head.align = Some(self.alignment()?),
                "v2" => head.vector = 2,
                "v4" => head.vector = 4,
                "v8" => head.vector = 8,
                _ => match Type::from_name(&word) {
                    Some(found) => ty = Some(found),
                    None => head.attributes.push(format!(".{word}")),
                },
            }
        }
        head.ty = ty.ok_or_else(|| self.unexpected("a type such as `.b32` before the name"))?;
        Ok(head)
    }

    fn alignment(&mut self) -> Result<u32> {
        let start = self.position();
        let align = self.small_integer()?;
        if !align.is_power_of_two() {
            self.rewind(start);
            return Err(self.unexpected("a power of two"));
        }
        Ok(align)
    }

    /// Completes `variable` with the name, dimensions and initialiser that follow.
    fn declarator(&mut self, mut variable: Variable) -> Result<Variable> {
        variable.name = self.name()?;
        variable.count = self.count()?;
        while self.eat("[") {
            variable.dims.push(if self.at("]") { None } else { Some(self.integer(1 << 48)?) });
            self.expect("]")?;
        }
        if self.eat("=") {
            variable.init = Some(self.initialiser(";")?);
        }
        Ok(variable)
    }

    fn initialiser(&mut self, close: &str) -> Result<Init> {
        if self.eat("{") {
            let mut values = Vec::new();
            while !self.eat("}") {
                if !values.is_empty() {
                    self.expect(",")?;
                }
                values.push(self.nested(|parser| parser.initialiser("}"))?);
            }
            return Ok(Init::List(values));
        }
        let start = self.position();
        match self.initial_value() {
            Some(value) if self.at(",") || self.at(close) => Ok(value),
            _ => Ok(Init::Raw(self.expression(start, &[",", close])?)),
        }
    }

    fn initial_value(&mut self) -> Option<Init> {
        if self.at_kind(Kind::Word) {
            return self.initial_address(None);
        }
        match self.literal()? {
            Operand::Int(mask) if self.eat("(") => {
                self.initial_address(Some(mask as u64)).filter(|_| self.eat(")"))
            }
            Operand::Int(value) => Some(Init::Int(value)),
            Operand::F32(bits) => Some(Init::F32(bits)),
            Operand::F64(bits) => Some(Init::F64(bits)),
            _ => None,
        }
    }

    fn initial_address(&mut self, mask: Option<u64>) -> Option<Init> {
        let generic = self.second_is("(") && self.eat("generic") && self.eat("(");
        let name = self.eat_name()?;
        if generic && !self.eat(")") {
            return None;
        }
        Some(Init::Address { name, offset: self.offset()?, generic, mask })
    }
}

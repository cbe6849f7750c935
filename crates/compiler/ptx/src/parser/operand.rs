//! Parses operands and literals.

use super::cursor::{Parser, Result};
use crate::Operand;
use crate::lexer::Kind;

impl Parser<'_> {
    /// Operands separated by commas, and the token that closes them.
    pub(super) fn operands(&mut self, close: &str) -> Result<Vec<Operand>> {
        let mut operands = Vec::new();
        while !self.eat(close) {
            if !operands.is_empty() && !self.eat(",") {
                return Err(self.unexpected(&format!("`,` or `{close}`")));
            }
            let start = self.position();
            operands.push(match self.nested(Self::operand)? {
                Some(operand) if self.at(",") || self.at(close) => operand,
                _ => Operand::Raw(self.expression(start, &[",", close])?),
            });
        }
        Ok(operands)
    }

    /// Keeps as text the expression that starts at `start`.
    pub(super) fn expression(&mut self, start: usize, ends: &[&str]) -> Result<String> {
        self.rewind(start);
        if self.at(":") || self.at_kind(Kind::Directive) {
            return Err(self.unexpected("a value"));
        }
        let text = self.text_until(ends)?;
        if self.stop_at_adjacent_values(start) {
            return Err(self.unexpected(&format!("`{}`", ends.join("` or `"))));
        }
        if text.is_empty() {
            return Err(self.unexpected("a value"));
        }
        Ok(text)
    }

    /// Parses one operand. `None` for an expression that no variant but [`Operand::Raw`] can hold.
    fn operand(&mut self) -> Result<Option<Operand>> {
        let first = if self.eat("{") {
            Operand::Vector(self.operands("}")?)
        } else if self.eat("(") {
            Operand::List(self.operands(")")?)
        } else if self.eat("[") {
            match self.operands("]")?.as_slice() {
                [Operand::Name(base)] => Operand::address(base, 0),
                [Operand::Offset(base, offset)] => Operand::address(base, *offset),
                [Operand::Int(offset)] => Operand::Address { base: None, offset: *offset },
                parts => Operand::Bracket(parts.to_vec()),
            }
        } else if self.eat("!") {
            return Ok(self.eat_name().map(Operand::Not));
        } else if self.at_kind(Kind::Word) {
            let name = self.name()?;
            match self.offset() {
                Some(0) => Operand::Name(name),
                Some(offset) => Operand::Offset(name, offset),
                None => return Ok(None),
            }
        } else {
            return Ok(self.literal());
        };
        if self.at("|") && !matches!(first, Operand::List(_)) {
            self.next()?;
            let second = self.eat_name().map(Operand::Name);
            return Ok(second.map(|second| Operand::Pair(first.into(), second.into())));
        }
        Ok(Some(first))
    }

    /// Takes any `+ N` and `- N` that follow, and returns their sum. `None` if a term isn't an
    /// integer.
    pub(super) fn offset(&mut self) -> Option<i64> {
        let mut sum = 0i64;
        while self.eat("+") || self.at("-") {
            let Operand::Int(term) = self.literal()? else { return None };
            sum = sum.wrapping_add(term);
        }
        Some(sum)
    }

    pub(super) fn literal(&mut self) -> Option<Operand> {
        let negative = self.eat("-");
        let value = number(self.peek().filter(|token| token.kind == Kind::Number)?.text)?;
        self.next().ok()?;
        Some(match value {
            Operand::Int(value) if negative => Operand::Int(value.wrapping_neg()),
            Operand::F32(bits) if negative => Operand::F32(bits ^ 1 << 31),
            Operand::F64(bits) if negative => Operand::F64(bits ^ 1 << 63),
            value => value,
        })
    }

    pub(super) fn integer(&mut self, max: u64) -> Result<u64> {
        let start = self.position();
        match self.literal() {
            Some(Operand::Int(value)) if value as u64 <= max => Ok(value as u64),
            _ => {
                self.rewind(start);
                Err(self.unexpected(&format!("a whole number up to {max}")))
            }
        }
    }

    pub(super) fn small_integer(&mut self) -> Result<u32> {
        Ok(self.integer(1 << 24)? as u32)
    }
}

fn number(text: &str) -> Option<Operand> {
    let integer = |digits: &str, radix| {
        let digits = digits.strip_suffix(['U', 'u']).unwrap_or(digits);
        u64::from_str_radix(digits, radix).ok().map(|value| Operand::Int(value as i64))
    };
    match text.as_bytes() {
        [b'0', b'f' | b'F', ..] => u32::from_str_radix(&text[2..], 16).ok().map(Operand::F32),
        [b'0', b'd' | b'D', ..] => u64::from_str_radix(&text[2..], 16).ok().map(Operand::F64),
        [b'0', b'x' | b'X', ..] => integer(&text[2..], 16),
        [b'0', b'b' | b'B', ..] => integer(&text[2..], 2),
        _ if text.contains(['.', 'e', 'E']) => {
            text.parse().ok().map(|value: f64| Operand::F64(value.to_bits()))
        }
        [b'0', ..] => integer(text, 8),
        _ => integer(text, 10),
    }
}

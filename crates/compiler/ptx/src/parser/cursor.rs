//! The parser's position in the tokens, and its errors.

use crate::lexer::{Kind, Token, error_at, tokenize};
use crate::{ParseError, SourceLine};

pub type Result<T> = std::result::Result<T, ParseError>;

/// Blocks, operands and initialisers nest at most this deep.
const MAX_NESTING: u32 = 200;
/// Shorthands such as `label<100>` may expand to this many bytes in all, so that a small file can't
/// exhaust memory.
const MAX_EXPANSION: usize = 64 << 20;

pub struct Parser<'a> {
    text: &'a str,
    tokens: Vec<Token<'a>>,
    next: usize,
    depth: u32,
    /// The bytes that shorthands have expanded to so far.
    expanded: usize,
    /// The source line in the latest `.loc` of this function.
    pub source: Option<SourceLine>,
    /// The line of the call at which `source` was inlined, if it was.
    pub caller: Option<SourceLine>,
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        Ok(Parser {
            text,
            tokens: tokenize(text)?,
            next: 0,
            depth: 0,
            expanded: 0,
            source: None,
            caller: None,
        })
    }

    pub fn peek(&self) -> Option<Token<'a>> {
        self.tokens.get(self.next).copied()
    }

    pub fn next(&mut self) -> Result<Token<'a>> {
        let token = self.peek().ok_or_else(|| self.unexpected("more"))?;
        self.next += 1;
        Ok(token)
    }

    /// Whether the next token has this text.
    pub fn at(&self, text: &str) -> bool {
        self.peek().is_some_and(|token| token.text == text)
    }

    pub fn at_kind(&self, kind: Kind) -> bool {
        self.peek().is_some_and(|token| token.kind == kind)
    }

    /// Whether the token after the next has this text.
    pub fn second_is(&self, text: &str) -> bool {
        self.tokens.get(self.next + 1).is_some_and(|token| token.text == text)
    }

    /// Takes the next token if it has this text, and returns whether it did.
    pub fn eat(&mut self, text: &str) -> bool {
        let found = self.at(text);
        self.next += usize::from(found);
        found
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    pub fn name(&mut self) -> Result<String> {
        self.eat_name().ok_or_else(|| self.unexpected("a name"))
    }

    /// Takes the next token if it is a name. Where a name is optional, use this and not
    /// [`name`](Self::name), whose error costs a pass over the text.
    pub fn eat_name(&mut self) -> Option<String> {
        let token = self.peek().filter(|token| token.kind == Kind::Word)?;
        self.next += 1;
        Some(token.text.to_owned())
    }

    /// Counts the bytes that a shorthand expands to, and fails beyond [`MAX_EXPANSION`].
    pub fn expand(&mut self, bytes: usize) -> Result<()> {
        self.expanded += bytes;
        if self.expanded > MAX_EXPANSION {
            let most = MAX_EXPANSION >> 20;
            return Err(self.error(format!("lists of names can stand for {most} MiB in a module")));
        }
        Ok(())
    }

    pub fn position(&self) -> usize {
        self.next
    }

    pub fn rewind(&mut self, position: usize) {
        self.next = position;
    }

    /// The text of the tokens taken since `position`.
    pub fn text_since(&self, position: usize) -> String {
        match &self.tokens[position..self.next] {
            [] => String::new(),
            taken @ [first, ..] => {
                let last = taken[taken.len() - 1];
                self.text[first.start..last.start + last.text.len()].replace('\r', "")
            }
        }
    }

    /// Takes tokens up to one of `ends` outside brackets, and gives their text.
    pub fn text_until(&mut self, ends: &[&str]) -> Result<String> {
        let start = self.next;
        let mut closers = Vec::new();
        loop {
            let wanted = closers.last().or(ends.last()).copied().unwrap_or(";");
            let text = self.peek().map_or(";", |token| token.text);
            match text {
                _ if closers.is_empty() && ends.contains(&text) => {
                    return Ok(self.text_since(start));
                }
                "(" => closers.push(")"),
                "[" => closers.push("]"),
                "{" => closers.push("}"),
                ")" | "]" | "}" if text == wanted => _ = closers.pop(),
                ")" | "]" | "}" | ";" => return Err(self.unexpected(&format!("`{wanted}`"))),
                _ => {}
            }
            self.next += 1;
        }
    }

    /// Whether the tokens since `position` have two values with no operator between them, which no
    /// expression has. If so, the parser is moved back to the second value.
    pub fn stop_at_adjacent_values(&mut self, position: usize) -> bool {
        let found = self.tokens[position..self.next].windows(2).position(|pair| {
            let ends_value = pair[0].kind != Kind::Punctuation || matches!(pair[0].text, "]" | "}");
            ends_value && (pair[1].kind != Kind::Punctuation || pair[1].text == "@")
        });
        found.inspect(|at| self.next = position + at + 1).is_some()
    }

    /// Calls `parse` one level deeper, and fails beyond [`MAX_NESTING`].
    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_NESTING {
            return Err(self.error(format!("nested more than {MAX_NESTING} deep")));
        }
        self.depth += 1;
        let result = parse(self);
        self.depth -= 1;
        result
    }

    /// An error at the next token.
    pub fn error(&self, message: String) -> ParseError {
        let offset = self.peek().map_or(self.text.trim_end().len(), |token| token.start);
        error_at(self.text, offset, message)
    }

    pub fn unexpected(&self, wanted: &str) -> ParseError {
        self.error(match self.peek() {
            Some(token) => format!("expected {wanted}, found `{:.40}`", token.text),
            None => format!("expected {wanted}, but the file ends here; is it cut short?"),
        })
    }
}

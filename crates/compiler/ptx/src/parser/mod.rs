//! Builds a syntax tree from tokens. This file parses modules, functions and statements.

mod cursor;
mod operand;
mod variable;

use crate::lexer::{Kind, Token};
use crate::{Directive, Function, Instruction, Item, Module, ParseError};
use crate::{Predicate, SourceLine, Space, Statement};
use cursor::{Parser, Result};

const LINKAGES: [&str; 4] = [".visible", ".extern", ".weak", ".common"];

/// The most bytes in a module.
pub const MAX_TEXT: usize = 512 << 20;

/// Parses a whole module. Trailing NUL bytes, as in fat binaries, are ignored.
pub fn parse(text: &str) -> std::result::Result<Module, ParseError> {
    if text.len() > MAX_TEXT {
        let message = format!("a module can have {} MiB; split it", MAX_TEXT >> 20);
        return Err(ParseError { line: 1, column: 1, message });
    }
    Parser::new(text.trim_end_matches('\0'))?.module()
}

impl Parser<'_> {
    fn module(&mut self) -> Result<Module> {
        if !self.eat(".version") {
            return Err(self.unexpected("`.version`, which starts every PTX file"));
        }
        let version = self.peek().and_then(|token| {
            let (major, minor) = token.text.split_once('.')?;
            Some((major.parse().ok()?, minor.parse().ok()?))
        });
        let version = version.ok_or_else(|| self.unexpected("a version such as 8.0"))?;
        self.next()?;
        self.expect(".target")?;
        let target = self.names()?;
        let address_size =
            if self.eat(".address_size") { Some(self.small_integer()?) } else { None };
        let mut items = Vec::new();
        while self.peek().is_some() {
            self.item(&mut items)?;
        }
        Ok(Module { version, target, address_size, items })
    }

    fn item(&mut self, items: &mut Vec<Item>) -> Result<()> {
        if self.eat(";") {
            return Ok(());
        }
        let linkage = self.linkage();
        if self.at(".entry") || self.at(".func") {
            items.push(Item::Function(self.function(linkage)?));
        } else if self.at_space() {
            items.extend(self.declaration(linkage)?.into_iter().map(Item::Variable));
        } else if linkage.is_none() && self.at_kind(Kind::Directive) {
            items.push(Item::Directive(self.directive()?));
        } else {
            return Err(self.unexpected("a kernel, function, variable or directive"));
        }
        Ok(())
    }

    fn linkage(&mut self) -> Option<String> {
        LINKAGES.into_iter().find(|word| self.eat(word)).map(|word| word[1..].to_owned())
    }

    fn at_space(&self) -> bool {
        let name = self.peek().and_then(|token| token.text.strip_prefix('.'));
        name.and_then(Space::from_name).is_some()
    }

    fn names(&mut self) -> Result<Vec<String>> {
        let mut names = vec![self.name()?];
        while self.eat(",") {
            names.push(self.name()?);
        }
        Ok(names)
    }

    /// A directive runs to its `;`, over its `{...}`, or else to the end of its line.
    fn directive(&mut self) -> Result<Directive> {
        let first = self.next()?;
        let start = self.position();
        let spans_lines = matches!(first.text, ".section" | ".pragma" | ".alias");
        let mut depth = 0u32;
        while let Some(token) = self.peek() {
            let ends = token.line != first.line || token.text == "}";
            if depth == 0 && ends && !spans_lines {
                break;
            }
            self.next()?;
            match token.text {
                "{" => depth += 1,
                "}" if depth > 1 => depth -= 1,
                "}" => {
                    depth = 0;
                    break;
                }
                ";" if depth == 0 => break,
                _ => {}
            }
        }
        if depth > 0 {
            return Err(self.unexpected("`}`"));
        }
        Ok(Directive { name: first.text[1..].to_owned(), text: self.text_since(start) })
    }

    fn function(&mut self, linkage: Option<String>) -> Result<Function> {
        let keyword = self.next()?;
        let is_kernel = keyword.text == ".entry";
        let attribute = if self.at(".attribute") { Some(self.attribute()?) } else { None };
        let returns = if is_kernel { Vec::new() } else { self.parameters()? };
        let name = self.name()?;
        let params = self.parameters()?;
        let mut directives = Vec::new();
        while self.at_kind(Kind::Directive) {
            directives.push(self.function_directive()?);
        }
        (self.source, self.caller) = (None, None);
        let body = if self.eat(";") { None } else { Some(self.block()?) };
        let line = keyword.line;
        Ok(Function {
            linkage,
            is_kernel,
            attribute,
            returns,
            name,
            params,
            directives,
            body,
            line,
        })
    }

    fn function_directive(&mut self) -> Result<Directive> {
        let name = self.next()?.text[1..].to_owned();
        let start = self.position();
        while self.at_kind(Kind::Number) || self.at_kind(Kind::String) || self.at(",") {
            self.next()?;
        }
        if name == "pragma" {
            self.expect(";")?;
        }
        Ok(Directive { name, text: self.text_since(start) })
    }

    fn block(&mut self) -> Result<Vec<Statement>> {
        self.expect("{")?;
        self.nested(|parser| {
            let mut body = Vec::new();
            while !parser.eat("}") {
                parser.statement(&mut body)?;
            }
            Ok(body)
        })
    }

    fn statement(&mut self, body: &mut Vec<Statement>) -> Result<()> {
        if self.eat(";") {
            return Ok(());
        }
        let linkage = self.linkage();
        if self.at_space() {
            body.extend(self.declaration(linkage)?.into_iter().map(Statement::Variable));
            return Ok(());
        }
        let statement = match self.peek() {
            _ if linkage.is_some() => return Err(self.unexpected("a state space")),
            Some(Token { text: "{", .. }) => Statement::Block(self.block()?),
            Some(Token { text: ".branchtargets" | ".calltargets" | ".callprototype", .. }) => {
                return Err(self.unexpected("a label before this directive"));
            }
            Some(Token { text: ".loc", .. }) => Statement::Directive(self.location()?),
            Some(Token { kind: Kind::Directive, .. }) => Statement::Directive(self.directive()?),
            Some(Token { kind: Kind::Word, .. }) if self.second_is(":") => self.labelled()?,
            Some(Token { kind: Kind::Word, .. } | Token { text: "@", .. }) => {
                Statement::Instruction(self.instruction()?)
            }
            _ => return Err(self.unexpected("an instruction, a declaration or `}`")),
        };
        body.push(statement);
        Ok(())
    }

    /// `.loc` has no closing `;`, and an instruction may follow it on the same line.
    fn location(&mut self) -> Result<Directive> {
        self.expect(".loc")?;
        let start = self.position();
        while self.at_kind(Kind::Number) || self.at(",") || self.at("+") {
            if self.next()?.text == "," && self.name()? == "function_name" {
                self.next()?;
            }
        }
        let text = self.text_since(start);
        self.source = source_line(&text);
        self.caller = text.split_once("inlined_at").and_then(|(_, caller)| source_line(caller));
        Ok(Directive { name: "loc".to_owned(), text })
    }

    fn labelled(&mut self) -> Result<Statement> {
        let name = self.name()?;
        self.expect(":")?;
        if self.eat(".callprototype") {
            let returns = self.parameters()?;
            self.expect("_")?;
            let params = self.parameters()?;
            let tail = self.text_until(&[";"])?;
            self.expect(";")?;
            Ok(Statement::Prototype { name, returns, params, tail })
        } else if self.at(".branchtargets") || self.at(".calltargets") {
            let directive = self.next()?.text[1..].to_owned();
            let mut targets = Vec::new();
            loop {
                let target = self.name()?;
                match self.count()? {
                    Some(count) => {
                        self.expand(count as usize * (target.len() + size_of::<String>()))?;
                        targets.extend((0..count).map(|n| format!("{target}{n}")))
                    }
                    None => targets.push(target),
                }
                if !self.eat(",") {
                    break;
                }
            }
            self.expect(";")?;
            Ok(Statement::Targets { name, directive, targets })
        } else {
            Ok(Statement::Label(name))
        }
    }

    fn instruction(&mut self) -> Result<Instruction> {
        let predicate = if self.eat("@") {
            let negated = self.eat("!");
            Some(Predicate { register: self.name()?, negated })
        } else {
            None
        };
        let line = self.peek().map_or(0, |token| token.line);
        if self.peek().is_some_and(|token| token.text.starts_with('%')) {
            return Err(self.unexpected("an opcode"));
        }
        let mut mnemonic = self.name()?;
        // Modifiers may stand apart from their opcode.
        while self.at_kind(Kind::Directive) {
            mnemonic += self.next()?.text;
        }
        let operands = self.operands(";")?;
        Ok(Instruction {
            predicate,
            line,
            // A `wmma` always comes from NVIDIA's header, so its caller's line says more.
            source: self.caller.filter(|_| mnemonic.starts_with("wmma")).or(self.source),
            ..Instruction::new(&mnemonic, operands)
        })
    }
}

/// Reads the file and line at the start of a `.loc`. `None` for line 0, which means no line.
fn source_line(text: &str) -> Option<SourceLine> {
    let mut numbers = text.split_whitespace().map(|word| word.parse().ok());
    let place = SourceLine { file: numbers.next()??, line: numbers.next()?? };
    (place.line != 0).then_some(place)
}

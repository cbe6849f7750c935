//! Splits PTX text into tokens.

use crate::ParseError;
use logos::Logos;

#[derive(Logos, Debug, Clone, Copy, PartialEq, Eq)]
#[logos(skip r"[ \t\r\n\f\x{feff}]+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
#[logos(skip r"/\*([^*]|\*+[^*/])*\*+/")]
pub enum Kind {
    /// A name, or an opcode with all its modifiers.
    #[regex(r"[a-zA-Z_$][a-zA-Z0-9_$]*((\.|::)[a-zA-Z0-9_$]+)*")]
    #[regex(r"%[a-zA-Z0-9_$]+(\.[a-zA-Z0-9_]+)*")]
    Word,
    #[regex(r"\.[a-zA-Z_][a-zA-Z0-9_]*(::[a-zA-Z0-9_]+)*")]
    Directive,
    #[regex(r"[0-9][0-9a-zA-Z]*")]
    #[regex(r"[0-9]+\.[0-9]*([eE][+-]?[0-9]+)?")]
    #[regex(r"\.[0-9]+([eE][+-]?[0-9]+)?")]
    #[regex(r"[0-9]+[eE][+-][0-9]+")]
    Number,
    #[regex(r#""([^"\\\n]|\\[^\n])*""#)]
    String,
    #[regex(r"[-+*/%&|^~!<>=?:;,@(){}\[\]]")]
    Punctuation,
}

#[derive(Debug, Clone, Copy)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    /// The token's byte offset in the text.
    pub start: usize,
    pub line: u32,
}

/// An error with the line and column of a byte offset in `text`.
pub fn error_at(text: &str, offset: usize, message: String) -> ParseError {
    let before = &text.as_bytes()[..offset];
    let line_start = before.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
    ParseError { line: newlines(before) + 1, column: (offset - line_start + 1) as u32, message }
}

fn newlines(bytes: &[u8]) -> u32 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u32
}

pub fn tokenize(text: &str) -> Result<Vec<Token<'_>>, ParseError> {
    let mut tokens = Vec::new();
    let (mut line, mut counted) = (1, 0);
    for (kind, span) in Kind::lexer(text).spanned() {
        let Ok(kind) = kind else {
            let found = text.get(span.start..).and_then(|rest| rest.chars().next());
            let message = match found {
                Some('#') => "preprocessor directives are not PTX; run the file through cpp".into(),
                Some('"') => "this string has no closing quote".into(),
                found => format!("unexpected character {:?}", found.unwrap_or('?')),
            };
            return Err(error_at(text, span.start, message));
        };
        line += newlines(&text.as_bytes()[counted..span.start]);
        counted = span.start;
        tokens.push(Token { kind, text: &text[span.clone()], start: span.start, line });
    }
    Ok(tokens)
}

/// Reads a string literal and undoes its escapes. `text` starts after the opening quote. nvcc
/// writes each byte that isn't ASCII as an octal escape.
pub fn unquote(text: &str) -> String {
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
    loop {
        let byte;
        (byte, rest) = match *rest {
            [] | [b'"', ..] => return String::from_utf8_lossy(&bytes).into_owned(),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ref after @ ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, after)
            }
            [b'\\', literal @ (b'\\' | b'"'), ref after @ ..] | [literal, ref after @ ..] => {
                (literal, after)
            }
        };
        bytes.push(byte);
    }
}

/// Whether the text of an expression holds anything but numbers and operators.
pub fn has_names(expression: &str) -> bool {
    tokenize(expression).map_or(true, |tokens| tokens.iter().any(|token| token.kind == Kind::Word))
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_in_a_path_are_undone() {
        assert_eq!(super::unquote(r#"/donn\303\251es/\"a\\b.cu", 1, 2"#), r#"/données/"a\b.cu"#);
    }
}

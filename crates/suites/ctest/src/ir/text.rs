//! Takes apart single lines of LLVM code.

/// The type at the start of `text`, and the rest.
pub(super) fn split_type(text: &str) -> (&str, &str) {
    split_outside_brackets(text, &[' ', ','])
}

/// Splits before the first of `ends` that is outside brackets and quotes.
pub(super) fn split_outside_brackets<'a>(text: &'a str, ends: &[char]) -> (&'a str, &'a str) {
    let (mut depth, mut is_quoted) = (0, false);
    for (at, letter) in text.char_indices() {
        match letter {
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            _ if depth == 0 && ends.contains(&letter) => return text.split_at(at),
            '[' | '{' | '<' | '(' => depth += 1,
            ']' | '}' | '>' | ')' => depth -= 1,
            _ => {}
        }
    }
    (text, "")
}

/// A constant expression for the bytes of a type.
pub(super) fn size_of(ty: &str) -> String {
    format!("ptrtoint (ptr getelementptr ({ty}, ptr null, i32 1) to i32)")
}

pub(super) fn is_aggregate(ty: &str) -> bool {
    ty.starts_with(['[', '{', '<', '%'])
}

/// For an array of structs or of arrays: the type of its elements.
pub(super) fn aggregate_element(ty: &str) -> Option<&str> {
    let element = ty.strip_prefix('[')?.strip_suffix(']')?.split_once(" x ")?.1;
    is_aggregate(element).then_some(element)
}

/// The names in `text` that start with `sigil`, which is `%` or `@`, with it.
pub(super) fn names(text: &str, sigil: char) -> impl Iterator<Item = &str> {
    text.match_indices(sigil).map(|(at, _)| {
        let rest = &text[at + 1..];
        let is_end = |letter: char| !letter.is_ascii_alphanumeric() && !"-$._".contains(letter);
        let len = match rest.strip_prefix('"') {
            Some(quoted) => quoted.find('"').map(|end| end + 2),
            None => rest.find(is_end),
        };
        &text[at..=at + len.unwrap_or(rest.len())]
    })
}

/// The number that follows the last `key`.
pub(super) fn number_after(text: &str, key: &str) -> Option<u32> {
    text.rsplit_once(key)?.1.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

/// A line of a function's body. Labels and the rows of a `switch` have no opcode that matters.
#[derive(Clone, Copy)]
pub(super) struct Instruction<'a> {
    pub line: &'a str,
    pub result: Option<&'a str>,
    pub opcode: &'a str,
    pub operands: &'a str,
}

impl<'a> Instruction<'a> {
    pub fn of(line: &'a str) -> Instruction<'a> {
        let text = line.strip_prefix("  ").unwrap_or_default();
        let (result, text) = match text.split_once(" = ").filter(|_| text.starts_with('%')) {
            Some((result, text)) => (Some(result), text),
            None => (None, text),
        };
        let text = ["tail ", "musttail ", "notail "]
            .iter()
            .find_map(|word| text.strip_prefix(word))
            .unwrap_or(text);
        let (opcode, operands) = text.split_once(' ').unwrap_or((text, ""));
        Instruction { line, result, opcode, operands }
    }

    /// For a load or a store: its type, and its address if that is a plain name.
    pub fn access(&self) -> Option<(&'a str, &'a str)> {
        if !matches!(self.opcode, "load" | "store") {
            return None;
        }
        let operands = self.operands.trim_start_matches("atomic ").trim_start_matches("volatile ");
        Some((split_type(operands).0, operands.rsplit_once(", align ")?.0.rsplit_once(", ptr ")?.1))
    }

    /// Whether this instruction calls a function whose name begins with `start`.
    pub fn calls(&self, start: &str) -> bool {
        self.opcode == "call"
            && names(self.operands, '@').next().is_some_and(|name| name.starts_with(start))
    }

    /// For a call of `function`, which is `memcpy` or `memmove`: its target, source and size, as they are written.
    pub fn copy_arguments(&self, function: &str) -> Option<[&'a str; 3]> {
        let callees = [format!("@llvm.{function}.p0.p0.i32("), format!("@{function}(")];
        let mut rest = callees.iter().find_map(|callee| self.operands.split_once(callee))?.1;
        let [to, from, size] = [(); 3].map(|()| {
            let (argument, after) = split_outside_brackets(rest, &[',', ')']);
            rest = after.trim_start_matches([',', ' ']);
            argument
        });
        // A freestanding program may declare the function otherwise.
        let is_usual = [to, from, size].map(|text| split_type(text).0) == ["ptr", "ptr", "i32"];
        is_usual.then_some([to, from, size])
    }

    /// The name of the pointer, if this is a call through one.
    pub fn indirect_callee(&self) -> Option<&'a str> {
        let is_called = |name: &&str| self.operands.contains(&format!(" {name}("));
        (self.opcode == "call").then(|| names(self.operands, '%').find(is_called))?
    }

    /// The first local name among the arguments of a call.
    pub fn first_local(&self) -> Option<&'a str> {
        names(self.operands, '%').next()
    }
}

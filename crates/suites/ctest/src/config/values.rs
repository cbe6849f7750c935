//! The numbers of a test file, as the types of the configuration take them.

use super::shape::Number;

/// An input's value, both as an integer and as a float.
pub(super) type InputValue = (i64, f64);

/// Parses an integer in decimal, or in hexadecimal after `0x`. One that is too large for any type
/// saturates.
fn whole(word: &str) -> Option<i128> {
    let (sign, rest) = word
        .strip_prefix('-')
        .map_or((1, word.strip_prefix('+').unwrap_or(word)), |rest| (-1, rest));
    let (radix, digits) = rest
        .strip_prefix("0x")
        .or(rest.strip_prefix("0X"))
        .map_or((10, rest), |digits| (16, digits));
    let is_number = !digits.is_empty() && digits.chars().all(|digit| digit.is_digit(radix));
    is_number.then(|| sign * i128::from_str_radix(digits, radix).unwrap_or(i128::MAX))
}

/// `None` if the text is no such number, and an error if it is one that the type can't hold.
pub(super) fn parse(name: &str, text: &[u8], number: Number) -> Result<Option<InputValue>, String> {
    let word = std::str::from_utf8(text).unwrap_or_default();
    match number {
        Number::Letter => {
            Ok(if let [letter] = text { Some(((*letter).into(), f64::NAN)) } else { None })
        }
        Number::Float { bits } => {
            let Some(real) = word.parse().ok().or_else(|| whole(word).map(|whole| whole as f64))
            else {
                return Ok(None);
            };
            let is_infinite =
                if bits == 32 { (real as f32).is_infinite() } else { f64::is_infinite(real) };
            match is_infinite && word.contains(|letter: char| letter.is_ascii_digit()) {
                true => Err(format!(
                    "`{name}` can't hold {word:.80}, which is too large for a float of {bits} bits"
                )),
                false => Ok(Some((real as i64, real))),
            }
        }
        Number::Integer { lowest, highest } => {
            match whole(word).or_else(|| word.parse::<bool>().ok().map(i128::from)) {
                Some(whole) if !(lowest.into()..=highest.into()).contains(&whole) => Err(format!(
                    "`{name}` can't hold {word:.80}; its type goes from {lowest} to {highest}"
                )),
                whole => Ok(whole.map(|whole| (whole as i64, whole as f64))),
            }
        }
    }
}

/// Like [`parse`], but text that is no such number is an error too.
pub(super) fn require(name: &str, text: &[u8], number: Number) -> Result<InputValue, String> {
    parse(name, text, number)?.ok_or_else(|| {
        let kind = match number {
            Number::Integer { .. } => "a whole number",
            Number::Float { .. } => "a number",
            Number::Letter => "one character",
        };
        format!("`{name}` takes {kind}, not `{}`", String::from_utf8_lossy(text))
    })
}

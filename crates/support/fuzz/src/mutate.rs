//! Changes whole words and lines, which keeps most of a text's syntax and so gets past its parser.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use std::ops::Range;

const EXTREMES: [&str; 12] = [
    "0",
    "1",
    "3",
    "-1",
    "1025",
    "65536",
    "16777216",
    "2147483648",
    "4294967295",
    "281474976710656",
    "9223372036854775807",
    "18446744073709551615",
];

/// The ranges of consecutive bytes for which `belongs` holds.
fn runs(input: &[u8], belongs: impl Fn(u8) -> bool) -> Vec<Range<usize>> {
    let parts = input.split(|byte| !belongs(*byte)).scan(0, |start, part| {
        let range = *start..*start + part.len();
        *start = range.end + 1;
        Some(range)
    });
    parts.filter(|range| !range.is_empty()).collect()
}

/// Makes one random change: it deletes or replaces a line or a word, or puts an extreme value in
/// place of a number.
pub fn mutate(input: &[u8], seed: u64) -> Vec<u8> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut below = |end: usize| random.next_u64() as usize % end;
    // 0 deletes a line, and 1 replaces one by another. 2 replaces a word, and 3 deletes one. 4
    // replaces a token between spaces. 5 and 6 replace a number.
    let kind = below(7);
    let mut parts = match kind {
        0 | 1 => runs(input, |byte| byte != b'\n'),
        2 | 3 => runs(input, |byte| byte.is_ascii_alphanumeric() || b"_%$".contains(&byte)),
        4 => runs(input, |byte| !byte.is_ascii_whitespace() && byte != b';'),
        _ => runs(input, |byte| byte.is_ascii_digit()),
    };
    parts.extend(parts.is_empty().then_some(0..0));
    let [to, from] = [(); 2].map(|()| parts[below(parts.len())].clone());
    let new = match kind {
        0 | 3 => &[][..],
        5 | 6 => EXTREMES[below(EXTREMES.len())].as_bytes(),
        _ => &input[from],
    };
    // A deleted word takes the comma or dot before it along.
    let before = if kind == 3 { input[..to.start].trim_ascii_end() } else { &input[..to.start] };
    let is_joined = kind == 3 && matches!(before.last(), Some(b',' | b'.'));
    [&before[..before.len() - usize::from(is_joined)], new, &input[to.end..]].concat()
}

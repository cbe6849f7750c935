//! Finds the bytes of a loaded value that the program depends on, which must be set.
//!
//! Correct programs copy unset memory, such as padding, and set or read only some bits of it, as of a
//! bit-field.

use super::locals::Uses;
use super::text::{Instruction, split_type};

/// How far a value is followed through conversions and masks.
const DEPTH: u32 = 8;
const ALL: u64 = u64::MAX;
/// Stands for the bits that matter where they can't be known.
const FIRST_BYTE: u64 = 0xff;

/// The bytes of `value` that the program depends on, as a mask with a bit for each. `value` was
/// loaded as `ty`.
pub(super) fn needed_bytes(value: &str, ty: &str, uses: &Uses) -> u8 {
    let bits = needed_bits(value, Some(ty), ty, uses, DEPTH);
    match ty {
        "i8" | "i16" | "i32" | "i64" | "ptr" | "float" | "double" => {
            let bytes = (bits & bits_of(ty)).to_le_bytes();
            (0..8).map(|at| u8::from(bytes[at] != 0) << at).sum()
        }
        // These become several loads, of which only the first is checked.
        _ => u8::from(bits != 0),
    }
}

fn bits_of(ty: &str) -> u64 {
    let width = ty.strip_prefix('i').and_then(|width| width.parse().ok()).unwrap_or(64);
    ALL >> 64u32.saturating_sub(width)
}

/// The bits of `value`, of type `ty`, that its users depend on. `loaded` is the type that it was
/// loaded as, or `None` after a shift. If the two types are equal, storing the value only copies
/// it.
fn needed_bits(value: &str, loaded: Option<&str>, ty: &str, uses: &Uses, depth: u32) -> u64 {
    let follow = |user: &Instruction, loaded: Option<&str>, ty: &str| match user
        .result
        .filter(|_| depth > 0)
    {
        Some(result) => needed_bits(result, loaded, ty, uses, depth - 1),
        None => 0,
    };
    let all_if = |is_needed| if is_needed { ALL } else { 0 };
    let is_converted = Some(ty) != loaded;
    let sign_if = |is_needed| all_if(is_needed) & (bits_of(ty) ^ bits_of(ty) >> 1);
    let needed_by = |user: &Instruction| {
        let constant = user.operands.split(", ").nth(1).and_then(|text| text.parse::<i64>().ok());
        match (user.opcode, constant) {
            ("store", _) => {
                all_if(is_converted || user.access().is_some_and(|(_, address)| address == value))
            }
            // clang passes a struct of one `bool` in this way.
            ("trunc", _) if user.result.is_some_and(|name| name.starts_with("%coerce.")) => 0,
            ("zext" | "sext" | "trunc", _) => {
                let target = split_type(user.operands.rsplit_once(" to ").unwrap_or_default().1).0;
                let bits = follow(user, loaded, target);
                bits | sign_if(user.opcode == "sext" && bits > bits_of(ty))
            }
            ("and", Some(mask)) => follow(user, loaded, ty) & mask as u64,
            ("urem", Some(divisor)) if divisor.count_ones() == 1 => {
                follow(user, None, ty) & (divisor as u64 - 1)
            }
            ("or", Some(mask)) => follow(user, loaded, ty) & !mask as u64,
            ("shl", Some(count @ 0..64)) => follow(user, None, ty) >> count,
            ("lshr" | "ashr", Some(count @ 0..64)) => {
                let bits = follow(user, None, ty);
                bits << count | sign_if(user.opcode == "ashr" && bits > bits_of(ty) >> count)
            }
            ("phi", _) => follow(user, loaded, ty),
            ("and" | "or" | "bitcast" | "insertelement" | "shufflevector", _) => {
                follow(user, loaded, ty) & FIRST_BYTE
            }
            ("shl" | "lshr" | "ashr", _) => FIRST_BYTE,
            ("ret", _) => all_if(is_converted),
            ("insertvalue", _) => 0,
            ("call", _) if user.calls("@llvm.") => ALL,
            // A struct in a register lacks `noundef`, and a byte may be one of a struct's padding.
            ("call", _) => {
                let arguments = user.operands.split([',', '(', ')']).map(str::trim);
                let mut passed =
                    arguments.filter(|argument| argument.rsplit(' ').next() == Some(value));
                all_if(ty != "i8" && passed.any(|argument| argument.contains("noundef")))
            }
            _ => ALL,
        }
    };
    uses.of_value(value).iter().map(needed_by).fold(0, |all, bits| all | bits) & bits_of(ty)
}

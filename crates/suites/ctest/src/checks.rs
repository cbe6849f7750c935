//! The checks that are part of a program's code, and what each says when it fails.

/// Whether a module is built with run-time checks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Checks {
    #[default]
    On,
    Off,
}

/// The number of the check that a variable in a register was set.
pub(crate) const UNSET_VARIABLE: usize = 2;
/// The number of the check on the ranges of a copy.
pub(crate) const OVERLAPPING_COPY: usize = 3;

/// For each check: the handler that clang's sanitizer would call, if there is one, and the message.
/// Saved modules hold indices into this list, so it can only grow at its end.
const ALL: &[(&str, &str)] = &[
    ("", "undefined behaviour"),
    ("", "the stack protector has found an overrun"),
    ("", "a read of a variable that was never set"),
    ("", "a copy whose ranges overlap, or whose size is too large"),
    ("divrem_overflow", "division by zero, or of the lowest integer by -1"),
    ("add_overflow", "integer overflow in an addition"),
    ("sub_overflow", "integer overflow in a subtraction"),
    ("mul_overflow", "integer overflow in a multiplication"),
    ("negate_overflow", "integer overflow in a negation"),
    (
        "shift_out_of_bounds",
        "an undefined shift: its count is negative or too large, or a signed value is negative or overflows",
    ),
    ("out_of_bounds", "an index outside its array"),
    ("vla_bound_not_positive", "an array whose length is not positive"),
    ("float_cast_overflow", "a float that its integer type can't hold"),
    ("builtin_unreachable", "code that is marked as unreachable"),
    (
        "invalid_builtin",
        "an argument for which a builtin is undefined, such as 0 for `__builtin_clz`",
    ),
    ("type_mismatch", "a pointer that is null or misaligned, or whose object is too small"),
    ("pointer_overflow", "pointer arithmetic that overflows, or starts from null"),
    ("load_invalid_value", "a value that its type doesn't have"),
    ("nonnull_arg", "a null argument where none is allowed"),
    ("implicit_conversion", "an implicit conversion that changes its value"),
];

/// The number of the check that has this sanitizer handler, or 0 for an unknown one.
pub(crate) fn number_of(handler: &str) -> usize {
    ALL.iter().position(|(name, _)| *name == handler).unwrap_or(0)
}

pub(crate) fn message(number: u32) -> &'static str {
    ALL.get(number as usize).unwrap_or(&ALL[0]).1
}

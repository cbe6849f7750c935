//! Kernel names as people write them.

use cpp_demangle::{DemangleOptions, Symbol};

/// The full C++ signature of a mangled name; any other name as it is.
pub fn demangle(name: &str) -> String {
    demangle_with(name, &DemangleOptions::new())
}

/// The name without parameters or return type: `relu` for `_Z4reluPfi`.
pub fn plain_name(name: &str) -> String {
    demangle_with(name, &DemangleOptions::new().no_params().no_return_type())
}

/// The three names by which a user may mean a kernel: plain, with its signature, and mangled.
/// Demangling is slow, so a caller that searches them repeatedly should keep the result.
pub fn spellings(name: &str) -> [String; 3] {
    [plain_name(name), demangle(name), name.to_owned()]
}

fn demangle_with(name: &str, options: &DemangleOptions) -> String {
    // Short C names such as `f` or `i` are also valid manglings of types.
    name.starts_with("_Z")
        .then(|| Symbol::new(name).ok()?.demangle(options).ok())
        .flatten()
        .unwrap_or_else(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_mangled_names_change() {
        assert_eq!(super::demangle("_Z4reluPfi"), "relu(float*, int)");
        assert_eq!(super::plain_name("_Z4reluPfi"), "relu");
        assert_eq!(super::plain_name("f"), "f");
    }
}

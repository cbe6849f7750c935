//! Kernel names as people write them, and the names that PTX itself defines.

use cpp_demangle::{DemangleOptions, Symbol};

/// Without the `%`, and without the numbered families.
const SPECIAL_REGISTERS: &str = "tid ntid laneid warpid nwarpid ctaid nctaid smid nsmid gridid \
    is_explicit_cluster clusterid nclusterid cluster_ctaid cluster_nctaid cluster_ctarank \
    cluster_nctarank lanemask_eq lanemask_le lanemask_lt lanemask_ge lanemask_gt clock clock_hi \
    clock64 globaltimer globaltimer_lo globaltimer_hi total_smem_size aggr_smem_size \
    dynamic_smem_size current_graph_exec";

/// Whether PTX predefines this name. A function may still declare it, and so hide it.
pub fn is_special_register(name: &str) -> bool {
    let Some(name) = name.strip_prefix('%') else { return false };
    let is_numbered = |family| {
        name.strip_prefix(family).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    SPECIAL_REGISTERS.split(' ').any(|own| own == name)
        || ["pm", "envreg"].into_iter().any(is_numbered)
        || name.starts_with("reserved_smem_offset_")
}

/// The prefix goes in front, after any `%`, so that it suits `%r<4>` and `%r3` alike.
pub fn with_prefix(name: &str, prefix: &str) -> String {
    match name.strip_prefix('%') {
        Some(rest) => format!("%{prefix}{rest}"),
        None => format!("{prefix}{name}"),
    }
}

/// The full C++ signature of a mangled name; any other name as it is.
pub fn demangle(name: &str) -> String {
    demangle_with(name, &DemangleOptions::new())
}

/// The name without parameters or return type: `relu` for `_Z4reluPfi`.
pub fn plain_name(name: &str) -> String {
    demangle_with(name, &DemangleOptions::new().no_params().no_return_type())
}

/// The plain name, the signature and the mangled name. Demangling is slow, so keep them for a search.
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

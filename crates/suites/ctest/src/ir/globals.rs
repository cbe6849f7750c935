//! Keeps the optimiser from removing writes to constants, and puts a redzone after each global.

use super::text::{aggregate_element, names, split_type};
use crate::Checks;
use regex::{Captures, Regex};
use std::collections::HashSet;
use warpguard_wasm::shadow::{GLOBAL_REDZONE, WIDE_REDZONE_START};

/// LLVM deletes a store that it knows goes to a constant, and the case would pass. So constants become
/// variables in the constants' section. It finds out for itself which of them are never written.
pub(super) fn rewrite(ir: &str, checks: Checks) -> String {
    let regex = |pattern| Regex::new(pattern).expect("it is valid");
    let head = regex(r#"^(@[\w.$]+|@"[^"]+") = ((?:[a-z_]+ )*?)(constant|global) "#);
    // Such a section matters only to the target's linker script.
    let placement = regex(r#", section "([^"]*[^\w"][^"]*)""#);
    let reader = regex(match checks {
        // A function that takes a length, as `memcmp` does, can read past the end of a literal.
        Checks::On => r"call .*@(f?printf|[fs]?scanf|f?puts|__assert_fail)\(",
        Checks::Off => r"call .*@(f?printf|\w*scanf|f?puts|\w+cmp|strlen|__assert_fail)\(",
    });
    // Text that only the C library reads stays, so that a plain `printf` can still become `puts`.
    // With an offset, the reading may start after the text's end.
    let has_offset = |line: &str| checks == Checks::On && line.contains("getelementptr");
    let others = ir.lines().filter(|line| !reader.is_match(line) || has_offset(line));
    let used: HashSet<&str> =
        others.flat_map(|line| names(line.strip_prefix('@').unwrap_or(line), '@')).collect();

    let rewrite = |line: &str| {
        let (whole, [name, linkage, kind]) = head.captures(line)?.extract();
        let (value, alignment) = line[whole.len()..].rsplit_once(", align ")?;
        let is_defined_elsewhere = linkage.contains("extern") || linkage.contains("common");
        let value = &*placement.replace(value, |found: &Captures| {
            let is_special = [".init_array", ".fini_array", ".custom_section"]
                .iter()
                .any(|start| found[1].starts_with(start));
            if is_special { found[0].to_owned() } else { String::new() }
        });
        // A program can ask the linker for the ends of a section whose name is one of C's, and walk through it.
        if is_defined_elsewhere || name.starts_with("@llvm.") || value.contains(", section \"") {
            return None;
        }
        let may_stay = match checks {
            // Only a string literal, which is private, is sure to end with a zero.
            Checks::On => linkage.contains("private"),
            Checks::Off => !linkage.contains("hidden"),
        };
        let is_only_read = name.starts_with("@__const.") || may_stay && !used.contains(name);
        let section = match kind {
            "constant" if is_only_read => return None,
            "constant" => format!(", section \".rodata.{}\"", name.trim_matches(['@', '"'])),
            _ => String::new(),
        };
        let value = match checks {
            Checks::On => with_redzone(value),
            Checks::Off => value.to_owned(),
        };
        Some(format!("{name} = {linkage}global {value}{section}, align {alignment}"))
    };
    ir.lines().map(|line| rewrite(line).unwrap_or_else(|| line.to_owned()) + "\n").collect()
}

/// Appends a redzone to a global's `value`, which is a type and a constant. The redzone of an array
/// holds one more element.
fn with_redzone(value: &str) -> String {
    let marker = |bytes: &[u8]| {
        let escaped: String = bytes.iter().map(|byte| format!("\\{byte:02X}")).collect();
        format!("[{} x i8] c\"{escaped}\"", bytes.len())
    };
    let mut parts = vec![value.to_owned()];
    if let Some(element) = aggregate_element(split_type(value).0) {
        parts.extend([marker(WIDE_REDZONE_START), format!("{element} zeroinitializer")]);
    }
    parts.push(marker(GLOBAL_REDZONE));
    let types: Vec<&str> = parts.iter().map(|part| split_type(part).0).collect();
    format!("<{{ {} }}> <{{ {} }}>", types.join(", "), parts.join(", "))
}

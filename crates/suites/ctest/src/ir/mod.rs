//! Changes to the sources' LLVM code, before it is optimised.
//!
//! The checks go in here, since the optimiser removes errors whose results it doesn't need. They
//! work on the text that clang writes, in which each instruction has a line of its own.

mod accesses;
mod globals;
pub(crate) mod library;
mod locals;
mod places;
mod text;
mod usage;

pub(crate) use places::Places;

use crate::checks::{self, Checks};
use regex::{Captures, Regex};
use warpguard_wasm::abi::Stop;

/// Applies all changes to one source's LLVM code. The source lines that its checks name are added
/// to `places`.
pub(crate) fn amend(ir: &str, checks: Checks, places: &mut Places) -> String {
    let mut ir = globals::rewrite(ir, checks);
    if checks == Checks::On {
        ir = accesses::instrument(&ir, places);
    }
    adapt_main(&stop_at_handlers(&ir)) + &helpers()
}

/// What the added code calls. The linker imports only those that are used.
fn helpers() -> String {
    include_str!("helpers.ll")
        .replace("FAILED_CHECK", &(Stop::Check as u32).to_string())
        .replace("DANGLING", &warpguard_wasm::shadow::DANGLING.to_string())
        .replace("UNSET_VARIABLE", &checks::UNSET_VARIABLE.to_string())
        .replace("OVERLAPPING_COPY", &checks::OVERLAPPING_COPY.to_string())
}

/// Replaces the calls of clang's sanitizer handlers by code that stops the case, so that no
/// sanitizer library is needed.
fn stop_at_handlers(ir: &str) -> String {
    let call = Regex::new(r"call void @__ubsan_handle_(\w+?)_minimal(?:_abort)?\(\)")
        .expect("it is valid");
    let stop = |found: &Captures| {
        let (why, check) = (Stop::Check as u32, checks::number_of(&found[1]));
        format!("call void @warpguard.stop(i32 {why}, i32 {check})")
    };
    call.replace_all(ir, stop).into_owned()
}

/// WebAssembly calls a function only by its exact type, and the C library knows two for `main`.
/// A `void` one exits with 0, and one that asks for the environment gets an empty one.
fn adapt_main(ir: &str) -> String {
    let definition = Regex::new(r"(?m)^define [^@]*?(void|i32) @(main|__main_argc_argv)\((.*?)\)")
        .expect("it is valid");
    let Some(found) = definition.captures(ir) else { return ir.into() };
    let [result, name, params] = found.extract().1;
    let count = params.split(',').filter(|param| param.contains('%')).count();
    if result == "i32" && count != 3 || count > 3 {
        return ir.into();
    }
    let arguments = ["i32 %count", "ptr %words", "ptr @warpguard_environment"][..count].join(", ");
    let call = match result {
        "void" => format!("call void @warpguard_main({arguments})\n  ret i32 0"),
        _ => format!("%code = call i32 @warpguard_main({arguments})\n  ret i32 %code"),
    };
    let (head, params) = if count == 0 {
        ("__main_void", "")
    } else {
        ("__main_argc_argv", "i32 %count, ptr %words")
    };
    format!(
        "{}\n@warpguard_environment = internal global ptr null\ndefine hidden i32 @{head}({params}) {{\n  {call}\n}}\n",
        ir.replace(&format!("@{name}("), "@warpguard_main(")
    )
}

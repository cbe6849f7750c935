//! The linker, on small units. `ptxas` must accept what it makes.

use warpguard_ptx::{LinkError, Module, link, parse};

fn linked(units: &[&str]) -> Result<Module, LinkError> {
    let unit = |body| parse(&format!(".version 8.0\n.target sm_80\n.address_size 64\n{body}"));
    let module = link(units.iter().map(|body| unit(body).unwrap()).collect())?;
    warpguard_testkit::assemble(&module.to_string(), "sm_80").unwrap();
    Ok(module)
}

fn variables(module: &Module) -> Vec<String> {
    module.variables().map(ToString::to_string).collect()
}

const CALLER: &str = ".extern .func f(); .visible .entry k() { call f; ret; }";

#[test]
fn private_names_are_kept_apart_also_in_initialisers() {
    let private = ".global .u32 x = 1; .global .u32 alone; .visible .global .u64 p = generic(x);";
    let module = linked(&[private, ".visible .global .u32 x = 2;"]).unwrap();
    let expected = [
        ".global .u32 x$unit0 = 1",
        ".global .u32 alone",
        ".visible .global .u64 p = generic(x$unit0)",
        ".visible .global .u32 x = 2",
    ];
    assert_eq!(variables(&module), expected);
    let hidden = ".global .u32 x; .func g() { .reg .b32 x; ret; }";
    assert_eq!(linked(&[hidden, ".global .u32 x;"]), Err(LinkError::Hidden("x".into())));
}

#[test]
fn the_strongest_or_largest_definition_is_taken() {
    let units = [
        ".weak .global .u32 a = 1; .common .global .u32 b[2]; .extern .const .u32 c;",
        ".visible .global .u32 a = 2; .common .global .u32 b[3]; .visible .const .u32 c = 3;",
        ".weak .global .u32 a = 4; .common .global .u32 b[1];",
    ];
    let expected =
        [".visible .global .u32 a = 2", ".common .global .u32 b[3]", ".visible .const .u32 c = 3"];
    assert_eq!(variables(&linked(&units).unwrap()), expected);
    let strong = ".visible .func f() { ret; }";
    assert_eq!(linked(&[strong, strong]), Err(LinkError::Duplicate("f".into())));
}

#[test]
fn weak_definitions_must_agree_in_all_but_their_names() {
    let weak = |label: &str, string: &str, letter: u8, step: u8| {
        format!(
            ".global .b8 {string}[1] = {{{letter}}};
            .func helper() {{ .reg .b32 %r; ld.global.u8 %r, [{string}]; add.u32 %r, %r, {step}; ret; }}
            .weak .func f() {{ bra {label}; {label}: call helper; ret; }}"
        )
    };
    let first = weak("one", "$str", 65, 1);
    let module = linked(&[CALLER, &first, &weak("two", "$str$4", 65, 1)]).unwrap();
    assert_eq!(module.definitions().filter(|function| function.name == "f").count(), 1);
    for other in [weak("one", "$str", 66, 1), weak("one", "$str", 65, 2)] {
        let refused = linked(&[CALLER, &first, &other]);
        assert_eq!(refused, Err(LinkError::DifferentDefinitions("f".into())));
    }
    // Each copy would count in its own unit's variable.
    let counts = ".global .u32 n; .weak .func f() { red.global.add.u32 [n], 1; ret; }";
    assert_eq!(linked(&[counts, counts]), Err(LinkError::DifferentDefinitions("f".into())));
}

#[test]
fn only_what_is_used_must_be_defined() {
    assert_eq!(linked(&[CALLER]), Err(LinkError::Undefined("f".into())));
    let shared = |align, kernel| {
        format!(
            ".extern .func unused(); .extern .shared .align {align} .b8 tile[];
            .visible .entry {kernel}() {{ st.shared.u8 [tile], 0; ret; }}"
        )
    };
    let module = linked(&[&shared(4, "a"), &shared(16, "b")]).unwrap();
    assert_eq!(variables(&module), [".extern .shared .align 16 .b8 tile[]"]);
}

#[test]
fn each_instruction_keeps_its_source_file() {
    let function = ".visible .func f() {\n.loc 1 7 0\nret; }\n.file 1 \"b.cu\"";
    let text = linked(&[&format!("{CALLER}\n.file 1 \"a.cu\""), function]).unwrap().to_string();
    assert!(text.contains(".file 2 \"b.cu\"") && text.contains(".loc 2 7 0"), "{text}");
}

//! The assembly of a library whose functions all jump through slots. See the shim's `bind` module.

/// Each leaves the slot's address in the register in which `warpguard_bind` expects it.
const X86_64: &str = r"
    leaq .Lslot_\name(%rip), %r11
    jmpq *(%r11)";
const AARCH64: &str = r"
    adrp x17, .Lslot_\name
    add x17, x17, :lo12:.Lslot_\name
    ldr x16, [x17]
    br x16";

/// `major` is the runtime API's version, or 0 for the driver API.
pub fn assembly(architecture: &str, major: u32, symbols: &[String]) -> String {
    let jump = match architecture {
        "x86_64" => X86_64,
        "aarch64" => AARCH64,
        other => panic!("CUDA runs on x86_64 and aarch64, not on {other}"),
    };
    let stubs: String = symbols.iter().map(|symbol| format!("stub {symbol}\n")).collect();
    format!(
        r#".macro stub name
    .text
    .balign 16
    .globl \name
    .type \name, %function
\name:{jump}
    .section .rodata
.Lname_\name:
    .asciz "\name"
    .data
    .balign 8
.Lslot_\name:
    .quad warpguard_bind, .Lname_\name, {major}, 0
.endm
{stubs}.section .note.GNU-stack, "", %progbits
"#
    )
}

//! What instructions do, held against the PTX manual, and what the verifier finds.

use warpguard_ir::{
    AccessKind, Effects, Knowledge, Module, Operand, Space, Statement, Wait, lower, verify,
};

fn kernel(body: &str) -> Module {
    let text = format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry k() {{
        .reg .pred %p; .reg .b32 %x, %y; .reg .b64 %at; {body} }}"
    );
    lower(&warpguard_ptx::parse(&text).unwrap(), "k").unwrap()
}

fn effects(instruction: &str) -> Effects {
    kernel(instruction).instructions().next().unwrap().effects()
}

#[test]
fn accesses_have_a_kind_a_space_and_a_size() {
    use AccessKind::*;
    use Space::{Global, Shared};
    for (instruction, expected) in [
        ("add.u32 %x, %x, %y;", &[][..]),
        ("ld.u8 %x, [%at];", &[(Read, None, 1)]),
        ("st.global.v2.u32 [%at], {%x, %y};", &[(Write, Some(Global), 8)]),
        ("atom.shared.add.u32 %x, [%y], 1;", &[(Update, Some(Shared), 4)]),
        ("red.global.add.u64 [%at], %at;", &[(Update, Some(Global), 8)]),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%x}, [%y];", &[(Read, Some(Shared), 16)]),
        (
            "cp.async.ca.shared.global [%x], [%at], 8;",
            &[(Write, Some(Shared), 8), (Read, Some(Global), 8)],
        ),
    ] {
        let found = effects(instruction);
        let accesses =
            found.accesses().map(|access| (access.kind, access.space, access.bytes.unwrap()));
        assert_eq!(accesses.collect::<Vec<_>>(), expected, "{instruction}");
        assert_eq!(found.knowledge, Knowledge::Complete, "{instruction}");
    }
}

#[test]
fn waits_say_for_whom() {
    for (instruction, wait, shares_with_lanes) in [
        ("bar.sync 0;", Some(Wait::Block), false),
        ("bar.sync 1, 64;", Some(Wait::NamedBarrier), false),
        ("bar.warp.sync -1;", Some(Wait::Lanes), false),
        ("shfl.sync.idx.b32 %x, %y, 0, 31, -1;", Some(Wait::Lanes), true),
        ("activemask.b32 %x;", None, true),
        ("barrier.cluster.wait;", Some(Wait::Other), false),
    ] {
        let found = effects(instruction);
        assert_eq!(
            (found.wait, found.shares_with_lanes),
            (wait, shares_with_lanes),
            "{instruction}"
        );
    }
}

#[test]
fn the_verifier_finds_what_a_pass_has_broken() {
    let whole = kernel("AGAIN: add.u32 %x, %x, 1; @%p bra AGAIN; ret;");
    assert_eq!(verify(&whole), Ok(()));

    let mut without_label = whole.clone();
    without_label.functions[0].body.retain(|statement| !matches!(statement, Statement::Label(..)));
    assert!(verify(&without_label).is_err());

    let mut with_wrong_predicate = whole.clone();
    let function = &mut with_wrong_predicate.functions[0];
    let Operand::Reg(number) = function.instructions().next().unwrap().operands[0] else {
        panic!()
    };
    function
        .instructions_mut()
        .for_each(|instruction| instruction.predicate = Some(warpguard_ir::when(number)));
    assert!(verify(&with_wrong_predicate).is_err());
}

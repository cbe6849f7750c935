//! Damaged PTX gives an error with a place, or a module that prints and parses again. It never
//! gives a panic.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use warpguard_ptx::parse;

const SAMPLES: &[&str] =
    &[include_str!("sources/by_hand.ptx"), include_str!("sources/unknown.ptx")];

const PIECES: &str = "{ } ( ) [ ] < > ; : :: , . | ! @ - + = \" /* // \n \r \0 é _ % 0x 0f 1e .5 \
    99999999999999999999 .reg .entry .func .section .pragma .loc .align .ptr .v4 .attribute generic";

#[derive(Debug, Clone)]
enum Edit {
    Insert(Index, &'static str),
    Delete(Index, usize),
    Copy { from: Index, to: Index, len: usize },
    Cut(Index),
}

fn edit() -> impl Strategy<Value = Edit> {
    let piece = select(PIECES.split(' ').collect::<Vec<_>>());
    prop_oneof![
        5 => (any::<Index>(), piece).prop_map(|(at, piece)| Edit::Insert(at, piece)),
        5 => (any::<Index>(), 1..12usize).prop_map(|(at, len)| Edit::Delete(at, len)),
        3 => (any::<(Index, Index)>(), 1..40usize)
            .prop_map(|((from, to), len)| Edit::Copy { from, to, len }),
        1 => any::<Index>().prop_map(Edit::Cut),
    ]
}

fn mangle(sample: &str, edits: &[Edit]) -> String {
    let mut bytes = sample.as_bytes().to_vec();
    for edit in edits {
        let size = bytes.len();
        let span = |at: &Index, len: usize| {
            let start = at.index(size + 1);
            start..size.min(start + len)
        };
        let (range, replacement) = match edit {
            Edit::Insert(at, piece) => (span(at, 0), piece.as_bytes().to_vec()),
            Edit::Delete(at, len) => (span(at, *len), Vec::new()),
            Edit::Copy { from, to, len } => (span(to, 0), bytes[span(from, *len)].to_vec()),
            Edit::Cut(at) => (span(at, size), Vec::new()),
        };
        bytes.splice(range, replacement);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

fn check(text: &str) -> Result<(), TestCaseError> {
    match parse(text) {
        Ok(module) => {
            let printed = module.to_string();
            let again = parse(&printed)
                .map_err(|error| TestCaseError::fail(format!("{error}, in:\n{printed}")))?
                .to_string();
            let change = printed.lines().zip(again.lines()).find(|(first, second)| first != second);
            prop_assert!(printed == again, "printing again changes {change:?}");
        }
        Err(error) => {
            prop_assert!((1..=text.split('\n').count()).contains(&(error.line as usize)));
        }
    }
    Ok(())
}

#[test]
fn mangled_text_never_panics() {
    let config = Config { cases: 50_000, failure_persistence: None, ..Config::default() };
    let seeded = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let cases = (0..SAMPLES.len(), prop::collection::vec(edit(), 1..4));
    let result = TestRunner::new_with_rng(config, seeded)
        .run(&cases, |(sample, edits)| check(&mangle(SAMPLES[sample], &edits)));
    if let Err(failure) = result {
        panic!("{failure}");
    }
}

#[test]
fn deep_nesting_is_an_error_and_not_a_stack_overflow() {
    let header = ".version 8.0\n.target sm_90\n";
    for (start, bracket) in
        [(".entry k ", "{"), (".entry k { mov ", "("), (".global .u8 x = ", "{")]
    {
        let error = parse(&format!("{header}{start}{}", bracket.repeat(100_000))).unwrap_err();
        assert!(error.message.contains("nested"), "{error}");
    }
}

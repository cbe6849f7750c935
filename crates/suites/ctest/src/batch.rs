//! Cases, with their inputs packed as the kernel reads them.

use serde_json::{Map, Value};
use std::ops::Range;
use warpguard_wasm::abi::{INPUT_ALIGN, Ticket};

/// The most input that one case can have.
pub const MAX_INPUT: usize = 64 << 20;

/// The values of a configuration's results, by name.
pub type Results = Map<String, Value>;

/// A case's columns or keys that mean nothing to warpguard, such as a requirement's number.
pub type Labels = Vec<(String, Value)>;

/// What a case expects. A part that is `None` is not stated.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Expected {
    pub stdout: Option<Vec<u8>>,
    pub exit: Option<u8>,
    pub results: Option<Results>,
}

#[derive(Debug, Clone)]
pub struct Case {
    pub id: String,
    /// The case's line in its file, or the number of its record, from 1.
    pub line: u64,
    pub expected: Option<Box<Expected>>,
    pub labels: Labels,
    pub ticket: Ticket,
    /// A hash of the case's input, if expectations are being saved or read. Otherwise 0.
    pub fingerprint: u64,
}

/// Cases that are run together.
#[derive(Debug, Default)]
pub struct Batch {
    pub(crate) cases: Vec<Case>,
    pub(crate) inputs: Vec<u8>,
    /// The memory that the batch holds besides the inputs.
    other_bytes: usize,
    /// How many bytes of the case file had been read when the batch was complete.
    pub(crate) position: u64,
}

impl Batch {
    /// An empty batch with as much capacity as `other` has used.
    pub(crate) fn like(other: &Batch) -> Batch {
        Batch {
            cases: vec_in_huge_pages(other.cases.len()),
            inputs: vec_in_huge_pages(other.inputs.len()),
            ..Batch::default()
        }
    }

    /// Adds a case. Each of `args` ends with a zero.
    pub fn push(&mut self, id: String, args: &[u8], stdin: &[u8]) {
        let (offset, slot) = (self.inputs.len() as u32, self.cases.len() as u32);
        for part in [args, stdin] {
            self.inputs.extend_from_slice(part);
            self.inputs.resize(self.inputs.len().next_multiple_of(INPUT_ALIGN), 0);
        }
        let ticket = Ticket { offset, args: args.len() as u32, stdin: stdin.len() as u32, slot };
        self.other_bytes += id.len();
        self.cases.push(Case {
            id,
            line: 0,
            expected: None,
            labels: Vec::new(),
            ticket,
            fingerprint: 0,
        });
    }

    /// Sets the line, the expectations and the fingerprint of the case that was pushed last.
    pub(crate) fn describe(&mut self, line: u64, expected: Expected, fingerprint: u64) {
        let case = self.cases.last_mut().expect("one was pushed");
        (case.line, case.fingerprint) = (line, fingerprint);
        if expected != Expected::default() {
            let results = expected
                .results
                .as_ref()
                .map_or(0, |results| results.values().map(approximate_size).sum());
            self.other_bytes +=
                size_of::<Expected>() + expected.stdout.as_ref().map_or(0, Vec::len) + results;
            case.expected = Some(expected.into());
        }
    }

    /// Gives the last case its labels.
    pub(crate) fn label(&mut self, labels: Labels) {
        self.other_bytes +=
            labels.iter().map(|(name, value)| name.len() + approximate_size(value)).sum::<usize>();
        self.cases.last_mut().expect("one was pushed").labels = labels;
    }

    pub(crate) fn bytes(&self) -> usize {
        self.inputs.len() + self.other_bytes
    }

    /// The arguments and the standard input.
    pub(crate) fn input(&self, case: &Case) -> (&[u8], &[u8]) {
        let Ticket { offset, args, stdin, .. } = case.ticket;
        let (input, args) = (&self.inputs[offset as usize..], args as usize);
        (&input[..args], &input[args.next_multiple_of(INPUT_ALIGN)..][..stdin as usize])
    }

    /// A batch of the cases at these indices, without their expectations.
    pub(crate) fn select(&self, indices: impl IntoIterator<Item = usize>) -> Batch {
        let mut selected = Batch::default();
        indices.into_iter().for_each(|index| selected.push_from(self, index));
        selected
    }

    pub(crate) fn push_from(&mut self, other: &Batch, index: usize) {
        let case = &other.cases[index];
        let (args, stdin) = other.input(case);
        self.push(case.id.clone(), args, stdin);
        self.describe(case.line, Expected::default(), 0);
    }
}

/// An empty vector with this capacity, in huge pages where the system has them. With small pages,
/// the page faults take longer than reading the cases does.
fn vec_in_huge_pages<T>(len: usize) -> Vec<T> {
    const HUGE: usize = 2 << 20;
    let mut vector = Vec::with_capacity(len);
    let Range { start, end } = vector.spare_capacity_mut().as_mut_ptr_range();
    let (first, last) = (start.addr().next_multiple_of(HUGE), end.addr() / HUGE * HUGE);
    if first < last {
        // SAFETY: it is only advice, about the vector's own pages.
        unsafe { libc::madvise(start.with_addr(first).cast(), last - first, libc::MADV_HUGEPAGE) };
    }
    vector
}

/// Roughly the bytes of memory that a value takes.
fn approximate_size(value: &Value) -> usize {
    match value {
        Value::Array(all) => 32 + all.iter().map(approximate_size).sum::<usize>(),
        Value::Object(all) => 640 + all.values().map(approximate_size).sum::<usize>(),
        other => 32 + other.as_str().map_or(0, str::len),
    }
}

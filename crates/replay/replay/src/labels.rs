//! The names that the program has given to a script's launches and buffers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use warpguard_recording::{Label, NamedBuffer};

/// A buffer, and when it had its name.
#[derive(Debug, Clone)]
pub struct Named {
    pub buffer: NamedBuffer,
    /// The launches during which it has the name. For an output, that is the launch that made it.
    pub launches: Range<usize>,
    pub is_output: bool,
}

#[derive(Default)]
pub struct Labels {
    /// The first launch of the work that is to be studied.
    pub start: usize,
    /// The program has said that no launch follows its last, whatever it reads.
    pub has_ended: bool,
    /// For each launch, its NVTX ranges, from the outermost to the innermost.
    pub ranges: Vec<Arc<[String]>>,
    pub buffers: Vec<Named>,
    open_ranges: Arc<[String]>,
    /// The indices of the buffers that still have their names, by their addresses.
    current: BTreeMap<u64, usize>,
    /// What the host has written since the latest launch.
    written: Vec<Range<u64>>,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Labels {
    /// The innermost range of a launch; empty if it has none.
    pub fn layer(&self, launch: usize) -> &str {
        self.ranges[launch].last().map_or("", String::as_str)
    }

    pub(crate) fn add_launch(&mut self) {
        self.ranges.push(self.open_ranges.clone());
        self.written.clear();
        self.has_ended = false;
    }

    pub(crate) fn add_write(&mut self, range: Range<u64>) {
        self.written.push(range);
    }

    pub(crate) fn add(&mut self, label: Label) {
        let next = self.ranges.len();
        match label {
            Label::Ranges(names) => self.open_ranges = names.into(),
            Label::Start => self.start = next,
            Label::End => self.has_ended = true,
            Label::Buffer(buffer) => {
                self.end_names(&buffer.range());
                self.current.insert(buffer.address, self.buffers.len());
                self.buffers.push(Named { buffer, launches: next..usize::MAX, is_output: false });
            }
            // What a copy has made is no launch's result.
            Label::Output(buffer) => {
                if next > 0 && !self.written.iter().any(|range| overlap(range, &buffer.range())) {
                    self.buffers.push(Named { buffer, launches: next - 1..next, is_output: true });
                }
            }
        }
    }

    /// Ends the names of the buffers that overlap this memory.
    pub(crate) fn end_names(&mut self, range: &Range<u64>) {
        while let Some((&address, &index)) = self.current.range(..range.end).next_back()
            && overlap(&self.buffers[index].buffer.range(), range)
        {
            self.buffers[index].launches.end = self.ranges.len();
            self.current.remove(&address);
        }
    }

    /// The buffer that holds all of this memory: one that has its name now, or else an output of the latest launch.
    pub(crate) fn holder(&self, range: &Range<u64>) -> Option<&NamedBuffer> {
        let named =
            self.current.range(..=range.start).next_back().map(|(_, index)| &self.buffers[*index]);
        let outputs = self
            .buffers
            .iter()
            .rev()
            .take_while(|named| named.launches.start + 1 >= self.ranges.len());
        let outputs = outputs.filter(|named| {
            named.is_output && !self.written.iter().any(|written| overlap(written, range))
        });
        let holds = |buffer: &&NamedBuffer| {
            buffer.address <= range.start && range.end <= buffer.range().end
        };
        named.into_iter().chain(outputs).map(|named| &named.buffer).find(holds)
    }
}

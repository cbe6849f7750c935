//! What the host and the kernel tell each other. All numbers are little-endian.

use crate::Room;

/// The highest limit on steps that 32 bits can count.
pub const NARROW_STEPS: u64 = i32::MAX as u64;
/// A case's arguments and its standard input each start at a multiple of this.
pub const INPUT_ALIGN: usize = 16;
/// Besides 1 and 2, a case can write to this descriptor.
pub const RESULTS_FD: u32 = 255;

/// The kernel's parameters. Addresses are multiples of 16.
#[derive(Debug, Clone, Copy)]
pub struct Launch {
    /// A [`Ticket`] for each thread.
    pub tickets: u64,
    pub count: u32,
    pub inputs: u64,
    /// A slot for each case: a [`Header`], and then `output_room` bytes of [`frames`].
    pub outputs: u64,
    /// A multiple of 16.
    pub output_room: u32,
    /// The case goes on past its room, so as to learn how much it needs, but not past this.
    pub max_output: u32,
    /// The most heap that a case can get in any run.
    pub max_heap: u32,
    pub steps: u64,
    /// For a build with global memory: [`Layout::work_bytes`](crate::Layout::work_bytes) of zeros
    /// for each thread.
    pub work: u64,
    pub room: Room,
}

impl Launch {
    pub(crate) const NAMES: [&str; 12] = [
        "tickets",
        "count",
        "inputs",
        "outputs",
        "output_room",
        "max_output",
        "max_heap",
        "steps",
        "work",
        "stack",
        "heap",
        "calls",
    ];

    pub fn params(&self) -> Vec<u8> {
        let Room { stack, heap, calls } = self.room;
        let values: [u64; Self::NAMES.len()] = [
            self.tickets,
            self.count.into(),
            self.inputs,
            self.outputs,
            self.output_room.into(),
            self.max_output.into(),
            self.max_heap.into(),
            self.steps,
            self.work,
            stack.into(),
            heap.into(),
            calls.into(),
        ];
        values.iter().flat_map(|value| value.to_le_bytes()).collect()
    }
}

/// The case that one thread runs.
#[derive(Debug, Clone, Copy)]
pub struct Ticket {
    /// From the start of the inputs. The arguments come first, each ended by a zero.
    pub offset: u32,
    pub args: u32,
    pub stdin: u32,
    /// The number of its slot among the outputs.
    pub slot: u32,
}

impl Ticket {
    pub const SIZE: usize = 16;

    pub fn bytes(self) -> [u8; Self::SIZE] {
        let words = [self.offset, self.args, self.stdin, self.slot].map(u32::to_le_bytes);
        words.as_flattened().try_into().expect("four words")
    }
}

/// The threads of the kernel that an SM of a GPU holds.
pub const CASES_PER_SM: u32 = 768;
/// Left alone, `ptxas` adds up the registers of the C library's deepest chain of calls, which is
/// seldom where the time goes. With these, an SM holds [`CASES_PER_SM`].
pub const REGISTERS: u32 = 65536 / CASES_PER_SM / 8 * 8;

/// Why a case has stopped. `support.wat` and the C runtime use these numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stop {
    /// The detail is its code.
    Exit = 1,
    /// The detail is the address. It is out of bounds, a constant's in a write, or misaligned.
    Access = 2,
    Steps = 3,
    Stack = 4,
    Heap = 5,
    Output = 6,
    Unreachable = 7,
    DivisionByZero = 8,
    DivisionOverflow = 9,
    Conversion = 10,
    BadCall = 11,
    /// The function is a WASI call that cases don't have.
    Unsupported = 12,
    BadFree = 13,
    /// A check in the program's code has failed. The detail is the check's number.
    Check = 14,
    /// The detail is the access's shadow, for [`State::of`](crate::shadow::State::of).
    Shadow = 15,
}

impl Stop {
    fn of(number: u32) -> Option<Stop> {
        use Stop::*;
        let all = [
            Exit,
            Access,
            Steps,
            Stack,
            Heap,
            Output,
            Unreachable,
            DivisionByZero,
            DivisionOverflow,
            Conversion,
            BadCall,
            Unsupported,
            BadFree,
            Check,
            Shadow,
        ];
        all.into_iter().find(|stop| *stop as u32 == number)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub stop: Stop,
    /// For [`Program::place`](crate::Program::place). It shares a word with `stop`.
    pub place: u32,
    pub detail: u32,
    /// For [`Program::function_name`](crate::Program::function_name).
    pub function: u32,
    /// The bytes of frames that it wrote, or would have with more room.
    pub written: u32,
}

impl Header {
    pub const SIZE: usize = 16;

    /// `None` if no case has reported in this slot.
    pub fn read(slot: &[u8]) -> Option<Header> {
        let [stop, detail, function, written] = *slot.as_chunks().0.first_chunk()?;
        let [stop, detail, function, written] =
            [stop, detail, function, written].map(u32::from_le_bytes);
        Some(Header { stop: Stop::of(stop & 0xff)?, place: stop >> 8, detail, function, written })
    }
}

/// The descriptor and the data of each write. A frame is the two as words, and then the data,
/// padded to 8 bytes. The last may be cut.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        let (descriptor, rest) = bytes.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let len = u32::from_le_bytes(*len) as usize;
        bytes = rest.get(len.next_multiple_of(8)..).unwrap_or_default();
        Some((u32::from_le_bytes(*descriptor), &rest[..len.min(rest.len())]))
    })
}

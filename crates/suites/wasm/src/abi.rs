//! The data that the host and the kernel exchange. All numbers are little-endian.

use crate::Room;

/// The highest limit on steps that 32 bits can count.
pub const NARROW_STEPS: u64 = i32::MAX as u64;
/// A case's arguments and its standard input each start at a multiple of this.
pub const INPUT_ALIGN: usize = 16;
/// Besides 1 and 2, a case can write to this descriptor.
pub const RESULTS_FD: u32 = 255;

/// The kernel's parameters. Addresses are multiples of 16.
#[derive(Debug, Clone, Copy)]
pub struct KernelArguments {
    /// The address of an array with a [`Ticket`] for each thread.
    pub tickets: u64,
    /// The number of tickets. Any further threads do nothing.
    pub count: u32,
    pub inputs: u64,
    /// The address of an array with a slot for each case. A slot is a [`Header`], and then
    /// `output_room` bytes of [`frames`].
    pub outputs: u64,
    /// A multiple of 16.
    pub output_room: u32,
    /// A case that writes more than this is stopped. One that only exceeds `output_room` keeps
    /// running, so that its header tells how much room it needs.
    pub max_output: u32,
    /// The most heap that a case can get in any run.
    pub max_heap: u32,
    pub steps: u64,
    /// For a build with global memory, the address of the threads' workspaces. Each has
    /// [`Layout::work_bytes`](crate::Layout::work_bytes) bytes, which must be zero.
    pub work: u64,
    pub room: Room,
}

impl KernelArguments {
    /// The names of the kernel's parameters, in order. Each has 64 bits.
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
    /// Where the case's input starts within [`KernelArguments::inputs`]. The arguments come first, each ended
    /// by a zero, and standard input follows.
    pub offset: u32,
    /// The length of the arguments in bytes.
    pub args: u32,
    /// The length of standard input in bytes.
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

/// How many of the kernel's threads one SM of a GPU holds at once.
pub const CASES_PER_SM: u32 = 768;
/// The limit on a thread's registers with which an SM holds [`CASES_PER_SM`] threads. Without a limit,
/// `ptxas` allocates enough for the C library's deepest chain of calls, where cases spend little time.
pub const REGISTERS: u32 = 65536 / CASES_PER_SM / 8 * 8;

/// Why a case has stopped. `support.wat` and the C runtime use these numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stop {
    /// The program has exited. The detail is its exit code.
    Exit = 1,
    /// An access was out of bounds or misaligned, or wrote to a constant. The detail is its address.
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
    /// The program has called a WASI function that is not implemented. [`Header::function`] names it.
    Unsupported = 12,
    BadFree = 13,
    /// A check in the program's code has failed. The detail is the check's number.
    Check = 14,
    /// Shadow memory forbids an access. The detail holds the shadow bytes, which
    /// [`State::of`](crate::shadow::State::of) decodes.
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

/// The start of an output slot, which says how and where the case has stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub stop: Stop,
    /// The source line, as a number for [`Program::place`](crate::Program::place). It shares a word
    /// with `stop`.
    pub place: u32,
    pub detail: u32,
    /// The function, as a number for [`Program::function_name`](crate::Program::function_name).
    pub function: u32,
    /// The bytes of frames that the case wrote, or would have written with more room.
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

/// The descriptor and the data of each write in a slot. A frame holds the descriptor and the length
/// as 32-bit words, and then the data, padded to 8 bytes. The last frame may be truncated.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        let (descriptor, rest) = bytes.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let len = u32::from_le_bytes(*len) as usize;
        bytes = rest.get(len.next_multiple_of(8)..).unwrap_or_default();
        Some((u32::from_le_bytes(*descriptor), &rest[..len.min(rest.len())]))
    })
}

//! Where a case's memory lies.
//!
//! ```text
//! addresses:  null | constants | data, zeros | stack | heap          (a fitted module)
//!                  ^ readable  ^ writable            ^ stack top     ^ end
//! a thread:   globals | memory from `private` on | registers that recursion has saved | shadow
//! ```
//!
//! All threads can read constants from one image. A module that warpguard links is *fitted*: it asks
//! where its heap is, so stack and heap get just the room that a case needs. Any other has the
//! pages and the stack that its linker chose.

use crate::{Error, shadow};

/// No case has more addresses than this.
pub const MAX_MEMORY: u32 = 1 << 30;
pub const PAGE: u32 = 1 << 16;
/// Linkers leave this many addresses unused.
const NULL_GUARD: u32 = 1024;
/// The lowest address of a fitted module's data.
pub const FITTED_DATA: u32 = 1 << 20;
/// Up to this many bytes of constants are copied for each thread. A load that may go to either
/// place takes twice the instructions.
const COPIED: u32 = 8 << 10;

/// What a case may use besides its data, in bytes. Each is a multiple of 16.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Room {
    pub stack: u32,
    pub heap: u32,
    /// For the registers of recursive calls.
    pub calls: u32,
}

#[derive(Debug, Clone, Default)]
pub struct Layout {
    pub readable: u32,
    /// A multiple of 8.
    pub writable: u32,
    /// The thread's own copy starts here, so early that no read of the image meets writable bytes.
    pub(crate) private: u32,
    /// Where memory ends with no room at all.
    pub(crate) fixed_end: u32,
    pub fitted: bool,
    /// The lowest that the stack pointer may be, and where it starts with no room.
    pub(crate) stack: (u32, u32),
    pub(crate) max_pages: u32,
    /// The bytes of the thread's globals.
    pub(crate) state: u32,
    /// Whether memory has a [shadow](crate::shadow).
    pub checked: bool,
    /// The bytes from `readable` on that have first contents, as a multiple of 16. Zeros follow.
    pub(crate) initialised: u32,
    /// Those contents, and then their shadow, if there is one.
    pub image: Vec<u8>,
}

/// What a module says of its memory.
#[derive(Default)]
pub(crate) struct Declared<'a> {
    pub pages: (u64, Option<u64>),
    /// The address, the contents, and whether they are constants.
    pub segments: Vec<(u32, &'a [u8], bool)>,
    pub stack_pointer: Option<u32>,
    pub data_end: Option<u32>,
    pub fitted: bool,
    pub checked: bool,
}

impl Layout {
    pub(crate) fn of(declared: &Declared, state: u32) -> Result<Layout, Error> {
        let Declared { pages: (pages, most), segments, stack_pointer, data_end, fitted, checked } =
            declared;
        let size = pages * u64::from(PAGE);
        if size > u64::from(MAX_MEMORY / 2) {
            return Err(Error(format!("its data take {size} bytes; a case can have 512 MiB")));
        }
        let ends = segments.iter().map(|(at, bytes, _)| u64::from(*at) + bytes.len() as u64);
        let filled = ends.max().unwrap_or(0);
        if filled.max(data_end.unwrap_or(0).into()).max(stack_pointer.unwrap_or(0).into()) > size {
            return Err(Error("its data or its stack lie outside its memory".into()));
        }
        let (size, filled) = (size as u32, filled as u32);
        let lowest = segments.iter().map(|(at, ..)| *at).min();
        let stack_first = stack_pointer.zip(lowest).is_some_and(|(top, data)| top <= data);
        let guard = if stack_pointer.is_some() || lowest.is_some() { NULL_GUARD } else { 0 };
        let readable = match lowest {
            Some(lowest) if *fitted => lowest,
            None if *fitted => data_end.unwrap_or(0).min(FITTED_DATA),
            _ => lowest.unwrap_or(size).min(guard).min(stack_pointer.unwrap_or(size)),
        } / 16
            * 16;
        let variables = segments.iter().filter(|(.., constant)| !constant).map(|(at, ..)| *at);
        let starts_constant =
            segments.iter().any(|(at, _, constant)| *constant && Some(*at) == lowest);
        let writable = match starts_constant && !stack_first {
            true => variables.min().unwrap_or(filled) / 8 * 8,
            false => readable,
        };
        let data_end = data_end.unwrap_or(0).max(filled).max(writable).next_multiple_of(16);
        let top = stack_pointer.unwrap_or(0);
        let mut image = vec![0; (filled.next_multiple_of(16).max(readable) - readable) as usize];
        for (at, bytes, _) in segments {
            image[(at - readable) as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        let initialised = image.len() as u32;
        if *checked {
            image.extend(shadow::of_image(&image));
        }
        let max_pages = most.unwrap_or(u64::MAX).min((MAX_MEMORY / PAGE).into()) as u32;
        Ok(Layout {
            readable,
            writable,
            private: if writable - readable <= COPIED { readable } else { writable / 16 * 16 - 16 },
            fixed_end: if *fitted { data_end } else { size },
            fitted: *fitted,
            stack: match (fitted, stack_first) {
                (true, _) => (data_end, data_end),
                (false, true) => (readable, top),
                (false, false) => (data_end.min(top), top),
            },
            max_pages: if *fitted { 0 } else { max_pages },
            state: state.next_multiple_of(16),
            checked: *checked,
            initialised,
            image,
        })
    }

    /// The address at which memory ends when all the room is used.
    pub fn capacity(&self, room: Room) -> u64 {
        u64::from(self.fixed_end) + u64::from(room.stack) + u64::from(room.heap)
    }

    /// What one thread needs in all.
    pub fn work_bytes(&self, room: Room) -> u64 {
        let memory = self.capacity(room) - u64::from(self.private);
        u64::from(self.state + room.calls) + memory * (1 + u64::from(self.checked))
    }

    /// From one of the thread's bytes to its shadow.
    pub(crate) fn shadow_distance(&self, room: Room) -> i64 {
        (self.capacity(room) + u64::from(room.calls)) as i64 - i64::from(self.private)
    }

    /// Whether a build can have this room in local memory.
    pub fn fits_local(&self, room: Room) -> bool {
        self.fitted && self.work_bytes(room) <= 64 << 10
    }

    /// Where a private address lies, from the start of the thread's bytes.
    pub(crate) fn place(&self, address: u32) -> i64 {
        i64::from(self.state) + i64::from(address) - i64::from(self.private)
    }
}

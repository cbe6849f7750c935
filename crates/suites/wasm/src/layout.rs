//! The layout of a case's addresses, and of the *workspace*: the device memory that one thread owns.
//!
//! ```text
//! addresses:  null | constants | data, zeros | stack | heap          (a fitted module)
//!                  ^ readable  ^ writable            ^ stack top     ^ end
//! workspace:  globals | memory from `private` on | call stack for recursion | shadow
//! ```
//!
//! All threads can read constants from one shared image. A module that warpguard links is *fitted*:
//! it asks at run time where its heap is, so its stack and heap can be as small as a case allows. Any
//! other module has the pages and the stack that its linker chose.

use crate::{Error, shadow};

/// The largest address space that a case can have, in bytes.
pub const MAX_MEMORY: u32 = 1 << 30;
pub const PAGE: u32 = 1 << 16;
/// Linkers leave this many addresses unused, from 0 on.
const NULL_GUARD: u32 = 1024;
/// The lowest address of a fitted module's data.
pub const FITTED_DATA: u32 = 1 << 20;
/// Constants of up to this many bytes are copied into each workspace. Larger ones stay in the image,
/// and a load that may go to either the image or the workspace takes twice the instructions.
const MAX_COPIED: u32 = 8 << 10;

/// What a case may use besides its data, in bytes. Each is a multiple of 16.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Room {
    pub stack: u32,
    pub heap: u32,
    /// The call stack, on which recursive calls save registers.
    pub calls: u32,
}

#[derive(Debug, Clone, Default)]
pub struct Layout {
    /// The lowest address that a case may read.
    pub readable: u32,
    /// The lowest address that a case may write. It is a multiple of 8.
    pub writable: u32,
    /// The lowest address that the workspace holds. It is far enough below `writable` that no load
    /// from the image includes a writable byte.
    pub(crate) private: u32,
    /// The address at which memory ends if the [`Room`] is zero.
    pub(crate) fixed_end: u32,
    pub fitted: bool,
    /// The lowest valid stack pointer, and the initial stack pointer if the [`Room`] is zero.
    pub(crate) stack: (u32, u32),
    pub(crate) max_pages: u32,
    /// The bytes that the mutable globals take at the start of the workspace.
    pub(crate) globals_size: u32,
    /// Whether memory has a [shadow](crate::shadow).
    pub checked: bool,
    /// How many bytes from `readable` on have initial contents: a multiple of 16. The rest start as zeros.
    pub(crate) initialised: u32,
    /// The initial contents of memory from `readable` on, followed by their shadow if there is one.
    pub image: Vec<u8>,
}

/// What a module declares about its memory.
#[derive(Default)]
pub(crate) struct Declared<'a> {
    /// The initial and the maximum number of pages.
    pub pages: (u64, Option<u64>),
    /// Each data segment's address and contents, and whether it is read-only.
    pub segments: Vec<(u32, &'a [u8], bool)>,
    pub stack_pointer: Option<u32>,
    pub data_end: Option<u32>,
    pub fitted: bool,
    pub checked: bool,
}

impl Layout {
    pub(crate) fn of(declared: &Declared, globals_size: u32) -> Result<Layout, Error> {
        let Declared {
            pages: (pages, max_pages),
            segments,
            stack_pointer,
            data_end,
            fitted,
            checked,
        } = declared;
        let size = pages * u64::from(PAGE);
        if size > u64::from(MAX_MEMORY / 2) {
            return Err(Error(format!("its data take {size} bytes; a case can have 512 MiB")));
        }
        let ends = segments.iter().map(|(start, bytes, _)| u64::from(*start) + bytes.len() as u64);
        let filled = ends.max().unwrap_or(0);
        if filled.max(data_end.unwrap_or(0).into()).max(stack_pointer.unwrap_or(0).into()) > size {
            return Err(Error("its data or its stack lie outside its memory".into()));
        }
        let (size, filled) = (size as u32, filled as u32);
        let lowest = segments.iter().map(|(start, ..)| *start).min();
        let stack_first = stack_pointer.zip(lowest).is_some_and(|(top, data)| top <= data);
        let guard = if stack_pointer.is_some() || lowest.is_some() { NULL_GUARD } else { 0 };
        let readable = match lowest {
            Some(lowest) if *fitted => lowest,
            None if *fitted => data_end.unwrap_or(0).min(FITTED_DATA),
            _ => lowest.unwrap_or(size).min(guard).min(stack_pointer.unwrap_or(size)),
        } / 16
            * 16;
        let variables =
            segments.iter().filter(|(.., constant)| !constant).map(|(start, ..)| *start);
        let starts_constant =
            segments.iter().any(|(start, _, constant)| *constant && Some(*start) == lowest);
        let writable = match starts_constant && !stack_first {
            true => variables.min().unwrap_or(filled) / 8 * 8,
            false => readable,
        };
        let data_end = data_end.unwrap_or(0).max(filled).max(writable).next_multiple_of(16);
        let top = stack_pointer.unwrap_or(0);
        let mut image = vec![0; (filled.next_multiple_of(16).max(readable) - readable) as usize];
        for (start, bytes, _) in segments {
            image[(start - readable) as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        let initialised = image.len() as u32;
        if *checked {
            image.extend(shadow::of_image(&image));
        }
        let max_pages = max_pages.unwrap_or(u64::MAX).min((MAX_MEMORY / PAGE).into()) as u32;
        Ok(Layout {
            readable,
            writable,
            private: if writable - readable <= MAX_COPIED {
                readable
            } else {
                writable / 16 * 16 - 16
            },
            fixed_end: if *fitted { data_end } else { size },
            fitted: *fitted,
            stack: match (fitted, stack_first) {
                (true, _) => (data_end, data_end),
                (false, true) => (readable, top),
                (false, false) => (data_end.min(top), top),
            },
            max_pages: if *fitted { 0 } else { max_pages },
            globals_size: globals_size.next_multiple_of(16),
            checked: *checked,
            initialised,
            image,
        })
    }

    /// The address at which memory ends when all the room is used.
    pub fn capacity(&self, room: Room) -> u64 {
        u64::from(self.fixed_end) + u64::from(room.stack) + u64::from(room.heap)
    }

    /// The size of one thread's workspace.
    pub fn work_bytes(&self, room: Room) -> u64 {
        let memory = self.capacity(room) - u64::from(self.private);
        u64::from(self.globals_size + room.calls) + memory * (1 + u64::from(self.checked))
    }

    /// The distance from a byte in the workspace to its shadow.
    pub(crate) fn shadow_distance(&self, room: Room) -> i64 {
        (self.capacity(room) + u64::from(room.calls)) as i64 - i64::from(self.private)
    }

    /// Whether a build can have this room in local memory.
    pub fn fits_local(&self, room: Room) -> bool {
        self.fitted && self.work_bytes(room) <= 64 << 10
    }

    /// The offset of one of the program's addresses from the start of the workspace.
    pub(crate) fn workspace_offset(&self, address: u32) -> i64 {
        i64::from(self.globals_size) + i64::from(address) - i64::from(self.private)
    }
}

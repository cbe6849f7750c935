//! The interface between a module with run-time checks and the translator.
//!
//! Each byte of the module's memory has a shadow byte, which the module can't address. Every access is checked
//! against the shadow, also in the C library, and a store marks its bytes as set. The module changes
//! the shadow through these imports from `warpguard`:
//!
//! - `paint(address, bytes, state)` gives bytes a [`State`]. The address is a multiple of 16.
//! - `poison(address, bytes)` makes them [`State::Unset`], and fills them with [`POISON`].
//! - `unset(address)` makes one byte [`State::Unset`].
//! - `state(address)` gives the shadow of the aligned word in which the address lies.
//! - `place(number)` says which source line the following code comes from.
//! - `place_of_access(number, needed)` also says that the next access is one of the source's. If that
//!   is a load, `needed` has a bit for each of its bytes that must be set.
//!
//! Saved modules contain the constants of this file, so their values must not change.

/// A module that has this custom section has checks. It lists the places from 1 on, as
/// `file:line`, each ended by a zero.
pub const SECTION: &str = "warpguard.places";
/// The contents of memory that the program has not set.
pub const POISON: u8 = 0xaa;
/// A function that returns a pointer to a variable of its own gives this address instead, since the
/// next call would put other variables there. It lies below the memory.
pub const DANGLING: u32 = 0xd_ead0;
/// These bytes follow each global variable. The translator finds them, and forbids access to them.
pub const GLOBAL_REDZONE: &[u8; 32] = b"\xf9warpguard: after a variable\x9d\xc3\x85\xe1";
/// These bytes start a wider redzone, which extends to the end of the next [`GLOBAL_REDZONE`].
pub const WIDE_REDZONE_START: &[u8; 32] = b"\xf9warpguard: behind the array\x9d\xc3\x85\xe1";

/// A shadow byte. It is 0 for memory that is set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The program has not yet written the byte. This allows stores, and loads whose value isn't needed.
    Unset = 1,
    StackRedzone = 2,
    HeapRedzone = 4,
    GlobalRedzone = 8,
    Freed = 16,
    OutOfScope = 32,
    /// A variable of a function that has returned. For the C library, whose frames will lie there, it
    /// is the same as [`State::Unset`].
    Returned = 64,
}

impl State {
    /// The most serious state among the shadow bytes of an access that has failed.
    pub fn of(shadow: u32) -> State {
        use State::*;
        let bits = shadow.to_le_bytes().into_iter().fold(0, |bits, byte| bits | byte);
        let forbidden = [Freed, OutOfScope, StackRedzone, HeapRedzone, GlobalRedzone, Returned];
        forbidden.into_iter().find(|state| bits & *state as u8 != 0).unwrap_or(Unset)
    }
}

/// The initial shadow of a module's data, in which only the redzones of global variables are marked.
pub(crate) fn of_image(image: &[u8]) -> Vec<u8> {
    let (mut shadow, mut start) = (vec![0; image.len()], None);
    let windows = image.windows(GLOBAL_REDZONE.len()).enumerate();
    for (offset, bytes) in windows.filter(|(_, bytes)| bytes[0] == GLOBAL_REDZONE[0]) {
        if bytes == WIDE_REDZONE_START {
            start = Some(offset);
        } else if bytes == GLOBAL_REDZONE {
            shadow[start.take().unwrap_or(offset)..offset + bytes.len()]
                .fill(State::GlobalRedzone as u8);
        }
    }
    shadow
}

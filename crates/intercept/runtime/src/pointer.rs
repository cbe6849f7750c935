//! What the runtime can tell about one of the program's pointers.

/// The kind of memory in an allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pinned,
    Managed,
    /// The program's own host memory, which it has registered.
    Registered,
}

/// The allocation that holds an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pointer {
    pub kind: Kind,
    pub start: u64,
    pub len: u64,
}

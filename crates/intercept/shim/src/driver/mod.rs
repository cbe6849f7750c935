//! The driver API's calls that warpguard must see, on a GPU and on the CPU device.

pub mod copy;
mod graph;
pub mod launch;
pub mod lookup;
pub mod memory;
pub mod modules;
pub mod order;
pub mod pointers;
pub mod unmodelled;

pub use lookup::is_known;

pub static TABLES: &[&[&crate::entry::Entry]] = &[
    copy::ENTRIES,
    graph::ENTRIES,
    launch::ENTRIES,
    lookup::ENTRIES,
    memory::ENTRIES,
    modules::ENTRIES,
    modules::ON_GPU,
    order::ENTRIES,
    order::CONTEXTS,
    pointers::ENTRIES,
    unmodelled::ENTRIES,
];

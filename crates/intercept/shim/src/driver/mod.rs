//! The driver API's calls that warpguard must see, on a GPU and on the CPU device.

pub mod copy;
pub mod events;
pub mod launch;
mod mappings;
pub mod memory;
pub mod modules;
pub mod opaque;
pub mod order;
pub mod pointers;
mod stream_memory;
pub mod unmodelled;

pub static TABLES: &[&[&crate::entry::Entry]] = &[
    copy::ENTRIES,
    events::ENTRIES,
    launch::ENTRIES,
    mappings::ENTRIES,
    memory::ENTRIES,
    modules::ENTRIES,
    modules::ON_GPU,
    opaque::ENTRIES,
    order::ENTRIES,
    order::CONTEXTS,
    pointers::ENTRIES,
    stream_memory::ENTRIES,
    unmodelled::ENTRIES,
];

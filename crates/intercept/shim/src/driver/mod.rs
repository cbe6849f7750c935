//! The driver API's calls that warpguard must see, on a GPU and on the CPU device.

pub mod arrays;
pub mod copy;
pub mod events;
pub mod launch;
mod link;
mod mappings;
pub mod memory;
pub mod modules;
pub mod opaque;
pub mod order;
pub mod pointers;
mod stream_memory;
pub mod textures;
pub mod unmodelled;

pub static TABLES: &[&[&crate::entry::Entry]] = &[
    arrays::ENTRIES,
    arrays::ON_CPU,
    arrays::ON_GPU,
    copy::ENTRIES,
    events::ENTRIES,
    launch::ENTRIES,
    link::ENTRIES,
    mappings::ENTRIES,
    memory::ENTRIES,
    modules::ENTRIES,
    modules::ON_GPU,
    opaque::ENTRIES,
    order::ENTRIES,
    order::CONTEXTS,
    pointers::ENTRIES,
    stream_memory::ENTRIES,
    textures::ENTRIES,
    textures::ON_CPU,
    unmodelled::ENTRIES,
];

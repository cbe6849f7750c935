//! The calls of the driver API that a real driver would answer by itself, for the CPU device.

pub mod device;
pub mod errors;
pub mod functions;
mod graphs;
pub mod streams;

pub static TABLES: &[&[&crate::entry::Entry]] =
    &[device::ENTRIES, errors::ENTRIES, functions::ENTRIES, graphs::ENTRIES, streams::ENTRIES];

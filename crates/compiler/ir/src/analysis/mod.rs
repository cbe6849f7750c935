//! Analyses of a whole function or module. They change nothing, and passes and protection decide by
//! their results.

mod flow;
mod parameters;
mod pointers;
mod scheduling;
mod stores;

pub use flow::maybe_undefined;
pub use parameters::{loaded_parameters, used_parameters};
pub use pointers::{Pointers, Root, RootSet};
pub use scheduling::Scheduling;
pub use stores::StoredTypes;

//! What passes need to know about a whole function or module.

mod flow;
mod parameters;
mod pointers;
mod scheduling;
mod stores;

pub use flow::maybe_undefined;
pub use parameters::used_parameters;
pub use pointers::{Pointers, Root, RootSet};
pub use scheduling::Scheduling;
pub use stores::StoredTypes;

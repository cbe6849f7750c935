//! What passes and executors need to know about a module.

mod calls;
mod flow;
mod layout;
mod pointers;
mod scheduling;
mod scope;
mod stores;

pub use calls::{address_taken, reachable};
pub use flow::{BasicBlock, basic_blocks, maybe_undefined};
pub use layout::{Layout, used_parameters};
pub use pointers::{Pointers, Root, RootSet};
pub use scheduling::Scheduling;
pub use scope::{Declarations, flatten, rename_locals};
pub use stores::StoredTypes;

//! Names, calls and layouts in a syntax tree.

mod calls;
mod layout;
mod scope;

pub use calls::{address_taken, reachable};
pub use layout::Layout;
pub use scope::{Declarations, flatten};

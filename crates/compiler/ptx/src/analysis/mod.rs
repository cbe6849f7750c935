//! What must be known of a syntax tree before it is lowered or run: the scopes of names, the call
//! graph, and the layout of variables. All other analysis is in `warpguard-ir`.

mod calls;
mod layout;
mod scope;

pub use calls::{address_taken, reachable};
pub use layout::Layout;
pub(crate) use scope::rename_uses;
pub use scope::{Declarations, flatten};

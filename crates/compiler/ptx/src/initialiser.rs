//! The names in a variable's initialiser.

use crate::Init;

impl Init {
    /// Every name whose address it holds, at any depth, in order.
    pub fn names(&self) -> Vec<&str> {
        match self {
            Init::List(values) => values.iter().flat_map(Init::names).collect(),
            Init::Address { name, .. } => vec![name],
            _ => Vec::new(),
        }
    }

    /// Calls `visit` on every name whose address it holds.
    pub fn rename(&mut self, visit: &mut impl FnMut(&mut String)) {
        match self {
            Init::List(values) => values.iter_mut().for_each(|value| value.rename(visit)),
            Init::Address { name, .. } => visit(name),
            _ => {}
        }
    }
}

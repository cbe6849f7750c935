//! Offsets of variables that lie one after another.

use crate::Variable;

/// Variables packed in order, each at its alignment. Kernel parameters are laid out this way.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    pub offsets: Vec<u64>,
    /// The end of the last variable, with no padding after it.
    pub size: u64,
    pub align: u32,
}

impl Layout {
    pub fn of(variables: impl IntoIterator<Item = impl AsRef<Variable>>) -> Layout {
        let mut layout = Layout { offsets: Vec::new(), size: 0, align: 1 };
        for variable in variables {
            let variable = variable.as_ref();
            let offset = layout.size.next_multiple_of(variable.alignment().into());
            layout.offsets.push(offset);
            // The cap keeps absurd sizes from overflowing; every user has a far lower limit.
            layout.size = offset.saturating_add(variable.size()).min(1 << 60);
            layout.align = layout.align.max(variable.alignment());
        }
        layout
    }
}

//! A barrier that counts, for the lanes of a warp that reach it from different places.
//!
//! For Hopper, `ptxas` 13 runs such lanes through the code of one of those places, so the count goes
//! to the wrong register for the others. A function has only one place, and `ptxas` inlines none.

use crate::build::{Arg, Code, library, op};
use warpguard_ptx::{Guard, Item, Type};

/// Its name is that of a pass, since one pass takes another's function for the program's.
#[derive(Clone, Copy)]
pub struct RollCall(pub &'static str);

impl RollCall {
    pub fn function(self) -> Vec<Item> {
        library(&format!(
            ".version 6.3 .target sm_70 .address_size 64
            .func (.param .b32 count) {}(.param .b32 counted) {{
                .reg .pred %p;
                .reg .b32 %n;
                ld.param.b32 %n, [counted];
                setp.ne.u32 %p, %n, 0;
                barrier.red.popc.u32 %n, 0, %p;
                st.param.b32 [count], %n;
                ret;
            }}",
            self.0
        ))
    }

    /// Waits for the block, and gives the number of its threads whose `counted` is not 0.
    pub fn emit(self, code: &mut Code, guard: Option<Guard>, counted: impl Arg) -> String {
        let counted = code.argument(Type::B32, counted);
        let count = code.call_for_word(guard, self.0, vec![counted]);
        code.value(Type::B32, op!("ld.param.b32", count))
    }
}

//! Turns calls through a table into direct ones.

use super::{Unit, add, stop};
use crate::abi::Stop;
use crate::program::Program;
use warpguard_ir::Type;
use wasmparser::BlockType;
use wasmparser::Operator::{self, *};

impl<'a> Unit<'a> {
    /// Returns the function that replaces the indirect calls of type `ty`. It takes the table index as
    /// an extra last argument, and makes a direct call to that entry.
    pub(super) fn dispatcher(&mut self, program: &mut Program<'a>, ty: u32) -> u32 {
        let wanted = &self.types[ty as usize];
        if let Some(dispatcher) = self.dispatchers.get(wanted) {
            return *dispatcher;
        }
        let fits =
            |function: u32| self.types[self.function_types[function as usize] as usize] == *wanted;
        let entries = self.table.iter().filter(|(_, function)| fits(**function));
        let entries: Vec<_> =
            entries.map(|(slot, function)| (*slot, self.functions[*function as usize])).collect();
        let (mut signature, mut code) = (self.signature(program, ty), Vec::new());
        search(&entries, signature.params.len() as u32, &mut code);
        code.extend(stop(program, Stop::BadCall).into_iter().chain([End]));
        signature.params.push(Type::B32);
        let dispatcher = add(program, "a call through a pointer", signature, code);
        *self.dispatchers.entry(wanted.clone()).or_insert(dispatcher)
    }
}

/// Appends a binary search of `entries`, which are pairs of a table index and a function. The local
/// numbered `index` holds the table index to find, and the locals before it are the call's arguments.
fn search(entries: &[(u32, u32)], index: u32, code: &mut Vec<Operator>) {
    let test = |slot: u32, compare| {
        [
            LocalGet { local_index: index },
            I32Const { value: slot as i32 },
            compare,
            If { blockty: BlockType::Empty },
        ]
    };
    match *entries {
        [] => return,
        [(slot, function_index)] => {
            code.extend(test(slot, I32Eq));
            code.extend((0..index).map(|local_index| LocalGet { local_index }));
            code.extend([Call { function_index }, Return]);
        }
        _ => {
            let (low, high) = entries.split_at(entries.len() / 2);
            code.extend(test(high[0].0, I32LtU));
            search(low, index, code);
            code.push(Else);
            search(high, index, code);
        }
    }
    code.push(End);
}

//! Turns calls through a table into direct ones.

use super::{Unit, add, stop};
use crate::abi::Stop;
use crate::program::Program;
use warpguard_ptx::Type;
use wasmparser::BlockType;
use wasmparser::Operator::{self, *};

impl<'a> Unit<'a> {
    /// A function that takes the index last, and calls that entry of the table by its name.
    pub(super) fn dispatcher(&mut self, program: &mut Program<'a>, ty: u32) -> u32 {
        let wanted = &self.types[ty as usize];
        if let Some(known) = self.dispatchers.get(wanted) {
            return *known;
        }
        let fits =
            |function: u32| self.types[self.function_types[function as usize] as usize] == *wanted;
        let entries = self.table.iter().filter(|(_, function)| fits(**function));
        let entries: Vec<_> =
            entries.map(|(at, function)| (*at, self.functions[*function as usize])).collect();
        let (mut signature, mut code) = (self.signature(program, ty), Vec::new());
        search(&entries, signature.params.len() as u32, &mut code);
        code.extend(stop(program, Stop::BadCall).into_iter().chain([End]));
        signature.params.push(Type::B32);
        let dispatcher = add(program, "a call through a pointer", signature, code);
        *self.dispatchers.entry(wanted.clone()).or_insert(dispatcher)
    }
}

/// A binary search for the entry that local `index` names. The locals before it are the arguments.
fn search(entries: &[(u32, u32)], index: u32, code: &mut Vec<Operator>) {
    let test = |at: u32, compare| {
        [
            LocalGet { local_index: index },
            I32Const { value: at as i32 },
            compare,
            If { blockty: BlockType::Empty },
        ]
    };
    match *entries {
        [] => return,
        [(at, function_index)] => {
            code.extend(test(at, I32Eq));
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

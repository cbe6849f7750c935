//! A module, linked with the support code.

use crate::layout::{Layout, PAGE, Room};
use crate::{Build, Result, calls, emit, load};
use std::borrow::Cow;
use std::collections::HashMap;
use warpguard_ir::Type;
use wasmparser::Operator;

/// The bytes that a first run gets for each of these: a stack of unknown depth, a heap, and recursion.
const FIRST_ROOM: u32 = 4 << 10;

/// A function's type. Each value is `B32` or `B64`, since integers and floats use the same registers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    pub params: Vec<Type>,
    pub results: Vec<Type>,
}

/// An operation that the support code imports, because WebAssembly can't express it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intrinsic {
    /// Reads this many bytes of the case's input, at a device address.
    Peek(u32),
    /// Writes this many bytes of the case's output, at a device address.
    Poke(u32),
    Stop,
    /// This and the following are the imports that [`shadow`](crate::shadow) describes.
    Paint,
    Poison,
    Unset,
    State,
    Place,
    PlaceOfAccess,
}

#[derive(Default)]
pub(crate) struct Function<'a> {
    pub name: String,
    pub signature: Signature,
    /// The parameters, and then the other locals.
    pub locals: Vec<Type>,
    /// Indices in it refer to the linked program. Indirect calls and bulk memory operations have
    /// been replaced with direct calls.
    pub code: Vec<Operator<'a>>,
    pub intrinsic: Option<Intrinsic>,
}

pub(crate) struct Global {
    pub ty: Type,
    pub initial: i64,
    /// Its offset in the thread's workspace. `None` if it is constant.
    pub offset: Option<u32>,
}

#[derive(Default)]
pub struct Program<'a> {
    pub(crate) types: Vec<Signature>,
    pub(crate) functions: Vec<Function<'a>>,
    pub(crate) globals: Vec<Global>,
    /// The functions and globals that the support code exports.
    pub(crate) support: HashMap<&'a str, u32>,
    pub(crate) stack_pointer: Option<u32>,
    /// The function that runs a case from start to exit.
    pub(crate) entry: u32,
    /// The function that adds the contents of standard output's buffer to the output of a stopped case.
    pub(crate) save_output: Option<u32>,
    pub(crate) places: Vec<&'a [u8]>,
    /// The reachable functions, callees first. Those that call each other are one group.
    pub(crate) groups: Vec<calls::Group>,
    pub layout: Layout,
}

impl<'a> Program<'a> {
    pub fn load(bytes: &'a [u8]) -> Result<Program<'a>> {
        let mut program = load::link(bytes)?;
        program.groups = calls::groups(&program);
        Ok(program)
    }

    /// Translates the program to a module whose only kernel is [`KERNEL`](crate::KERNEL).
    pub fn kernel(&self, build: Build) -> warpguard_ptx::Module {
        let module = emit::module(self, build);
        debug_assert_eq!(warpguard_ir::verify(&module), Ok(()));
        module.to_ptx()
    }

    pub fn function_name(&self, function: u32) -> &str {
        self.functions.get(function as usize).map_or("?", |function| &function.name)
    }

    /// The source line of this number, as `file:line`.
    pub fn place(&self, number: u32) -> Option<Cow<'a, str>> {
        self.places.get(number.checked_sub(1)? as usize).map(|place| String::from_utf8_lossy(place))
    }

    /// The room that most cases will need. The stack's size is exact unless the program recurses or
    /// has frames of variable size.
    pub fn first_room(&self) -> Room {
        let uses =
            |name| self.groups.iter().any(|group| group.members.contains(&self.support[name]));
        let spare = |wanted: bool| if wanted { FIRST_ROOM } else { 0 };
        let recursive = self.groups.iter().any(|group| group.recursive);
        if !self.layout.fitted {
            let heap = if uses("memory.grow") { PAGE } else { 0 };
            return Room { stack: 0, heap, calls: spare(recursive) };
        }
        let (frames, bounded) = calls::stack_depth(self);
        let stack = frames.min(1 << 28).next_multiple_of(16) as u32 + spare(recursive || !bounded);
        Room { stack, heap: spare(uses("heap_end")), calls: spare(recursive) }
    }
}

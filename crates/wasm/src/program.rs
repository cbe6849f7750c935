//! A module, linked with the support code.

use crate::layout::{Layout, PAGE, Room};
use crate::{Build, Result, calls, emit, load};
use std::borrow::Cow;
use std::collections::HashMap;
use warpguard_ptx::{Module, Type};
use wasmparser::Operator;

/// What a first run has for a stack that can't be bounded, for a heap, and for recursion.
const FIRST_ROOM: u32 = 4 << 10;

/// Integers and floats of one width are the same kind of register.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    pub params: Vec<Type>,
    pub results: Vec<Type>,
}

/// What the support code needs, and WebAssembly can't say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intrinsic {
    /// Reads this many bytes of the case's input, at a device address.
    Peek(u32),
    /// Writes this many of its output.
    Poke(u32),
    Stop,
    /// The rest are the imports that [`shadow`](crate::shadow) describes.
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
    /// With the parameters.
    pub locals: Vec<Type>,
    /// Its indices are the program's, and it has neither indirect calls nor bulk operations.
    pub code: Vec<Operator<'a>>,
    pub intrinsic: Option<Intrinsic>,
}

pub(crate) struct Global {
    pub ty: Type,
    pub initial: i64,
    /// Where the thread keeps it, unless it is constant.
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
    /// Runs a case from start to exit.
    pub(crate) entry: u32,
    /// Adds what standard output has buffered to the output of a case that was stopped.
    pub(crate) save_output: Option<u32>,
    pub(crate) places: Vec<&'a [u8]>,
    /// The functions that it can reach, callees first. Those that call each other are one group.
    pub(crate) groups: Vec<calls::Group>,
    pub layout: Layout,
}

impl<'a> Program<'a> {
    pub fn load(bytes: &'a [u8]) -> Result<Program<'a>> {
        let mut program = load::link(bytes)?;
        program.groups = calls::groups(&program);
        Ok(program)
    }

    pub fn kernel(&self, build: Build) -> Module {
        emit::module(self, build)
    }

    pub fn function_name(&self, function: u32) -> &str {
        self.functions.get(function as usize).map_or("?", |found| &found.name)
    }

    /// The source line of this number, as `file:line`.
    pub fn place(&self, number: u32) -> Option<Cow<'a, str>> {
        self.places.get(number.checked_sub(1)? as usize).map(|place| String::from_utf8_lossy(place))
    }

    /// What most cases will need. The stack is exact unless frames are unbounded.
    pub fn first_room(&self) -> Room {
        let uses =
            |name| self.groups.iter().any(|group| group.members.contains(&self.support[name]));
        let spare = |wanted: bool| if wanted { FIRST_ROOM } else { 0 };
        let recursive = self.groups.iter().any(|group| group.recursive);
        if !self.layout.fitted {
            let heap = if uses("memory.grow") { PAGE } else { 0 };
            return Room { stack: 0, heap, calls: spare(recursive) };
        }
        let (frames, bounded) = calls::stack(self);
        let stack = frames.min(1 << 28).next_multiple_of(16) as u32 + spare(recursive || !bounded);
        Room { stack, heap: spare(uses("heap_end")), calls: spare(recursive) }
    }
}

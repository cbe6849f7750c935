//! Writes the PTX of one group of functions, in one pass over their code.
//!
//! WebAssembly's stack exists only here: its values are constants and registers. A failed access
//! clears [`OK`], which suppresses the later ones, and the thread stops at its next loop, call or
//! return. A branch at each access would take `ptxas` five times as long.

mod calls;
mod control;
mod entry;
mod memory;
mod numeric;
mod shadow;
mod stops;

use crate::Build;
use crate::abi::Stop;
use crate::calls::Group;
use crate::load::literal;
use crate::program::Program;
use std::collections::HashMap;
use warpguard_passes::build::{Arg, Code};
use warpguard_passes::op;
use warpguard_ptx::{
    Function, Instruction, Item, Module, Operand, Space, Statement, Type, Variable,
};
use wasmparser::Operator;

/// The start of the thread's bytes.
const BASE: &str = "%base";
/// The steps that are left.
const FUEL: &str = "%fuel";
const OK: &str = "%ok";
/// The address of the last access that was tried, less the first readable one.
const AT: &str = "%at";
/// Where memory ends, in a build that doesn't know.
const END: &str = "%end";

#[derive(Clone)]
struct Value {
    ty: Type,
    operand: Operand,
    known: Known,
}

#[derive(Clone, Copy, PartialEq)]
enum Known {
    Nothing,
    /// The operand is a predicate.
    Test,
    /// The stack pointer, which is always aligned and within the stack.
    StackPointer,
    /// It is aligned, and this many bytes from it on are within the stack.
    Frame(u32),
    /// It probably points to a constant.
    Table,
    /// It is more than a sum. LLVM makes a sum of an address that walks through an array.
    Derived,
}

impl Value {
    fn new(ty: Type, operand: impl Arg) -> Value {
        Value { ty, operand: operand.operand(), known: Known::Nothing }
    }

    fn constant(&self) -> Option<i64> {
        if let Operand::Int(value) = self.operand { Some(value) } else { None }
    }
}

/// What is known of a local from the whole function's code.
#[derive(Clone)]
struct Local {
    value: Value,
    writes: u32,
    first_write: usize,
    last_read: usize,
}

struct Emitter<'p> {
    program: &'p Program<'p>,
    build: Build,
    /// The group of each function.
    homes: &'p HashMap<u32, &'p Group>,
    code: Code,
    recursion: calls::Recursion,
    /// Whether a function of this group names its source lines.
    tracks_place: bool,
    // The rest belongs to the function that is being written.
    function: u32,
    position: usize,
    locals: Vec<Local>,
    stack: Vec<Value>,
    blocks: Vec<control::Block>,
    /// In code that can't be reached: the blocks that it has opened.
    dead: Option<u32>,
    /// Steps that aren't yet taken from the fuel.
    unpaid: u32,
    stops: stops::Stops,
    /// Whether it was compiled with checks, which the C library was not.
    is_instrumented: bool,
    /// If the next access is one of the source's: a bit for each of its bytes that must be set.
    needed_bytes: Option<u8>,
}

pub(crate) fn module(program: &Program, build: Build) -> Module {
    let homes =
        program.groups.iter().flat_map(|group| group.members.iter().map(move |at| (*at, group)));
    let homes = &homes.collect();
    let emitter = || Emitter {
        program,
        build,
        homes,
        code: Code::new("w"),
        recursion: Default::default(),
        function: program.entry,
        position: 0,
        locals: Vec::new(),
        stack: Vec::new(),
        blocks: Vec::new(),
        dead: None,
        unpaid: 0,
        stops: Default::default(),
        tracks_place: false,
        is_instrumented: false,
        needed_bytes: None,
    };
    let functions = program.groups.iter().map(|group| emitter().group(group));
    let items = functions.chain([emitter().kernel()]).map(Item::Function).collect();
    Module { version: (7, 0), target: vec!["sm_70".into()], address_size: Some(64), items }
}

fn function(name: String, params: Vec<Variable>, body: Vec<Statement>) -> Function {
    Function {
        linkage: None,
        is_kernel: false,
        attribute: None,
        returns: Vec::new(),
        name,
        params,
        directives: Vec::new(),
        body: Some(body),
        line: 0,
    }
}

fn array(space: Space, name: &str, align: u32, bytes: u64) -> Variable {
    Variable {
        align: Some(align),
        dims: vec![Some(bytes)],
        ..Variable::scalar(space, Type::B8, name)
    }
}

/// `add.s` and `B32` give `add.s32`.
fn sized(mnemonic: &str, ty: Type) -> String {
    format!("{mnemonic}{}", ty.bits())
}

impl Emitter<'_> {
    fn fuel_type(&self) -> Type {
        if self.build.wide_steps { Type::B64 } else { Type::B32 }
    }

    /// The state space of the thread's bytes.
    fn space(&self) -> &'static str {
        if self.build.local.is_some() { "local" } else { "global" }
    }

    fn compute(&mut self, ty: Type, instruction: Instruction) -> Value {
        Value::new(ty, self.code.value(ty, instruction))
    }

    fn fresh(&mut self, types: &[Type]) -> Vec<Value> {
        types.iter().map(|ty| Value::new(*ty, self.code.register(*ty))).collect()
    }

    fn assign(&mut self, to: &Value, from: &Value) {
        self.code.push(op!(sized("mov.b", to.ty), to.operand, from.operand));
    }

    fn copy(&mut self, value: &Value) -> Value {
        Value {
            known: value.known,
            ..self.compute(value.ty, op!(sized("mov.b", value.ty), value.operand))
        }
    }

    fn number(&mut self, value: Value) -> Value {
        match value.known {
            Known::Test => self.compute(Type::B32, op!("selp.b32", 1, 0, value.operand)),
            _ => value,
        }
    }

    fn pop(&mut self) -> Value {
        let value = self.stack.pop().expect("the module is valid");
        self.number(value)
    }

    fn pop_many(&mut self, count: usize) -> Vec<Value> {
        let values = self.stack.split_off(self.stack.len() - count);
        values.into_iter().map(|value| self.number(value)).collect()
    }

    /// A predicate that holds if the top of the stack isn't zero.
    fn pop_test(&mut self) -> String {
        match self.stack.pop().expect("the module is valid") {
            Value { operand: Operand::Name(test), known: Known::Test, .. } => test,
            value => self.code.value(Type::Pred, op!("setp.ne.b32", value.operand, 0)),
        }
    }

    /// Gives the values on the stack that are locals, or that one local, registers of their own.
    fn detach(&mut self, only: Option<&Operand>) {
        for at in 0..self.stack.len() {
            let value = self.stack[at].clone();
            let is_local = value.operand.as_name().is_some_and(|name| name.starts_with("%local"));
            if is_local && only.is_none_or(|local| *local == value.operand) {
                self.stack[at] = self.copy(&value);
            }
        }
    }

    fn pay(&mut self) {
        if self.unpaid > 0 {
            self.code.push(op!(sized("sub.s", self.fuel_type()), FUEL, FUEL, self.unpaid));
            self.unpaid = 0;
        }
    }

    /// Stops if the steps are spent or an access has failed.
    fn check(&mut self) {
        self.pay();
        let test = op!(sized("setp.lt.or.s", self.fuel_type()), FUEL, 0, Operand::Not(OK.into()));
        self.stop_if(test, Stop::Steps);
    }

    /// Writes a function whose arguments are `arguments`. It goes on with its results on the stack.
    fn body(&mut self, function: u32, arguments: &[Value]) {
        let source = &self.program.functions[function as usize];
        (self.function, self.dead, self.stack) = (function, None, Vec::new());
        self.is_instrumented = shadow::has_places(self.program, function);
        let local = |(index, ty): (usize, &Type)| Local {
            value: Value::new(*ty, format!("%local{function}_{index}")),
            writes: u32::from(index < arguments.len()),
            first_write: if index < arguments.len() { 0 } else { usize::MAX },
            last_read: 0,
        };
        self.locals = source.locals.iter().enumerate().map(local).collect();
        for (at, operator) in (1..).zip(&source.code) {
            match *operator {
                Operator::LocalGet { local_index } => {
                    self.locals[local_index as usize].last_read = at
                }
                Operator::LocalSet { local_index } | Operator::LocalTee { local_index } => {
                    let local = &mut self.locals[local_index as usize];
                    (local.writes, local.first_write) =
                        (local.writes + 1, local.first_write.min(at));
                }
                _ => {}
            }
        }
        for index in 0..self.locals.len() {
            let value = self.locals[index].value.clone();
            self.code.declare(value.ty, value.operand.as_name().expect("a register"));
            self.assign(&value, arguments.get(index).unwrap_or(&Value::new(value.ty, 0)));
        }
        self.open_function(&source.signature.results);
        for (at, operator) in (1..).zip(&source.code) {
            self.position = at;
            self.unpaid += u32::from(self.dead.is_none());
            let is_known = self.control(operator)
                || self.variable(operator)
                || self.access(operator)
                || self.numeric(operator);
            assert!(is_known, "loading refuses {operator:?}");
        }
    }

    fn variable(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::LocalGet { local_index } => {
                self.stack.push(self.locals[local_index as usize].value.clone());
            }
            Operator::LocalSet { local_index } | Operator::LocalTee { local_index } => {
                let (value, index) = (self.pop(), local_index as usize);
                let local = self.locals[index].value.clone();
                self.detach(Some(&local.operand));
                self.assign(&local, &value);
                // Outside all blocks, the only write comes before every later read.
                if self.locals[index].writes == 1 && self.blocks.len() == 1 {
                    self.locals[index].value.known = value.known;
                }
                if matches!(operator, Operator::LocalTee { .. }) {
                    self.stack.push(value);
                }
            }
            Operator::GlobalGet { global_index } => {
                let value = self.global(global_index);
                self.stack.push(value);
            }
            Operator::GlobalSet { global_index } => {
                let value = self.pop();
                if Some(global_index) == self.program.stack_pointer {
                    self.check_stack_pointer(&value);
                }
                self.set_global(global_index, &value.operand);
            }
            Operator::Drop => _ = self.stack.pop(),
            Operator::Select | Operator::TypedSelect { .. } => {
                let (test, other, first) = (self.pop_test(), self.pop(), self.pop());
                let select = op!(sized("selp.b", first.ty), first.operand, other.operand, test);
                let value = self.compute(first.ty, select);
                self.stack.push(value);
            }
            _ => {
                let Some((ty, bits)) = literal(operator) else { return false };
                self.stack.push(Value::new(ty, bits));
            }
        }
        true
    }
}

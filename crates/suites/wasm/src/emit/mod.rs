//! Emits the IR of each group of functions, in one pass over their code.
//!
//! WebAssembly's operand stack exists only during translation: its values become constants and
//! registers. A failed memory access clears [`OK`], which suppresses all later accesses, and the
//! thread stops at its next loop, call or return. With a branch at each access instead, `ptxas`
//! would take five times as long.

mod calls;
mod control;
mod entry;
mod memory;
mod numeric;
mod shadow;
mod stops;
mod value;

use crate::Build;
use crate::abi::Stop;
use crate::calls::Group;
use crate::load::literal;
use crate::program::Program;
use std::collections::HashMap;
use value::{Storage, Value, signed};
use warpguard_ir::Type::{B32, B64, Pred};
use warpguard_ir::{Builder, Function, Instruction, Module, Reg, Space, ToOperand, Type};
use warpguard_ir::{op, unless};
use wasmparser::Operator;

/// The device address of the thread's workspace, which [`layout`](crate::layout) describes.
const BASE: Reg = Reg::reserved("wasm_base", B64);
/// True until a memory access fails.
const OK: Reg = Reg::reserved("wasm_ok", Pred);
/// The address of the last access that was tried, minus the first readable address.
const LAST_ACCESS: Reg = Reg::reserved("wasm_access", B32);
/// The address at which memory ends. Only builds with global memory use it; for others it is a constant.
const MEMORY_END: Reg = Reg::reserved("wasm_end", B32);

/// A WebAssembly local, and where its function uses it. Positions count operators from 1.
#[derive(Clone, Copy)]
struct Local {
    value: Value,
    writes: u32,
    first_write: usize,
    last_read: usize,
}

/// Emits one PTX function: the kernel, or a group of WebAssembly functions.
struct Emitter<'p> {
    program: &'p Program<'p>,
    build: Build,
    /// The group that each function belongs to.
    group_of: &'p HashMap<u32, &'p Group>,
    code: Builder,
    /// The register that holds the number of steps that the case has left.
    fuel: Reg,
    recursion: calls::Recursion,
    /// Whether a function of this group reports its source lines.
    tracks_place: bool,
    // The remaining fields describe the WebAssembly function that is being translated.
    function: u32,
    /// The position of the current operator.
    position: usize,
    locals: Vec<Local>,
    stack: Vec<Value>,
    blocks: Vec<control::Block>,
    /// In unreachable code, the number of blocks that this code has opened. Otherwise `None`.
    dead: Option<u32>,
    /// The steps that have not yet been subtracted from the fuel.
    pending_steps: u32,
    stops: stops::Stops,
    /// Whether the function was compiled with run-time checks. The C library never is.
    is_instrumented: bool,
    /// If the next access is one of the source's: a bit for each of its bytes that must be set.
    needed_bytes: Option<u8>,
}

pub(crate) fn module(program: &Program, build: Build) -> Module {
    let group_of = &(program.groups.iter())
        .flat_map(|group| group.members.iter().map(move |member| (*member, group)))
        .collect();
    let emitter = |function: &Function| Emitter {
        program,
        build,
        group_of,
        code: Builder::new("w", function),
        fuel: Reg::reserved("wasm_fuel", if build.wide_steps { B64 } else { B32 }),
        recursion: Default::default(),
        tracks_place: false,
        function: program.entry,
        position: 0,
        locals: Vec::new(),
        stack: Vec::new(),
        blocks: Vec::new(),
        dead: None,
        pending_steps: 0,
        stops: Default::default(),
        is_instrumented: false,
        needed_bytes: None,
    };
    let mut functions = Vec::new();
    for group in &program.groups {
        let mut function = Function::new(calls::function_id(group));
        emitter(&function).define_group(group, &mut function);
        functions.push(function);
    }
    let mut kernel = entry::declare_kernel();
    emitter(&kernel).define_kernel(&mut kernel);
    functions.push(kernel);
    Module::new((7, 0), vec!["sm_70".into()], functions)
}

impl Emitter<'_> {
    /// The state space of the thread's workspace.
    fn space(&self) -> Space {
        if self.build.local.is_some() { Space::Local } else { Space::Global }
    }

    /// Emits an instruction that lacks its result operand, and returns the result.
    fn compute(&mut self, instruction: Instruction) -> Value {
        self.code.compute(instruction).into()
    }

    fn new_registers(&mut self, types: &[Type]) -> Vec<Reg> {
        types.iter().map(|ty| self.code.register(*ty)).collect()
    }

    fn assign(&mut self, to: Reg, from: impl ToOperand) {
        self.code.push(op!(Mov[to.ty], to, from));
    }

    /// Copies a value into a new register.
    fn copy(&mut self, value: Value) -> Value {
        Value { known: value.known, ..self.compute(op!(Mov[value.ty], value)) }
    }

    /// Converts a predicate to 0 or 1. Any other value is returned as it is.
    fn materialise(&mut self, value: Value) -> Value {
        match value.storage {
            Storage::Predicate(test) => self.compute(op!(Selp.B32, 1, 0, test)),
            _ => value,
        }
    }

    fn pop(&mut self) -> Value {
        let value = self.stack.pop().expect("the module is valid");
        self.materialise(value)
    }

    fn pop_many(&mut self, count: usize) -> Vec<Value> {
        let values = self.stack.split_off(self.stack.len() - count);
        values.into_iter().map(|value| self.materialise(value)).collect()
    }

    /// Pops a value, and returns a predicate that holds if it isn't zero.
    fn pop_test(&mut self) -> Reg {
        match self.stack.pop().expect("the module is valid") {
            Value { storage: Storage::Predicate(test), .. } => test,
            value => self.code.compute(op!(Setp.Ne.B32, value, 0)),
        }
    }

    /// Replaces the locals on the stack with copies, so that a later write to a local leaves the
    /// stack unchanged. With `only`, just that local is replaced.
    fn copy_locals_on_stack(&mut self, only: Option<Reg>) {
        for index in 0..self.stack.len() {
            let value = self.stack[index];
            if let Storage::Local(reg) = value.storage
                && only.is_none_or(|local| local == reg)
            {
                self.stack[index] = self.copy(value);
            }
        }
    }

    /// Subtracts the pending steps from the fuel.
    fn charge_steps(&mut self) {
        if self.pending_steps > 0 {
            let fuel = self.fuel;
            self.code.push(op!(Sub[signed(fuel.ty)], fuel, fuel, self.pending_steps));
            self.pending_steps = 0;
        }
    }

    /// Stops the thread if it has run out of steps or an access has failed.
    fn check_fuel_and_accesses(&mut self) {
        self.charge_steps();
        self.stop_if(op!(Setp.Lt.Or[signed(self.fuel.ty)], self.fuel, 0, unless(OK)), Stop::Steps);
    }

    /// Emits the code of a WebAssembly function, and leaves its results on the stack.
    fn body(&mut self, function: u32, arguments: &[Reg]) {
        let source = &self.program.functions[function as usize];
        (self.function, self.dead, self.stack) = (function, None, Vec::new());
        self.is_instrumented = shadow::has_places(self.program, function);
        self.locals.clear();
        for (index, ty) in source.locals.iter().enumerate() {
            let (reg, argument) = (self.code.register(*ty), arguments.get(index));
            self.assign(reg, argument.map_or(Value::constant(*ty, 0), |reg| Value::from(*reg)));
            self.locals.push(Local {
                value: Value::new(*ty, Storage::Local(reg)),
                writes: argument.is_some().into(),
                first_write: if argument.is_some() { 0 } else { usize::MAX },
                last_read: 0,
            });
        }
        self.find_uses_of_locals(&source.code);
        self.open_function(&source.signature.results);
        for (position, operator) in (1..).zip(&source.code) {
            self.position = position;
            self.pending_steps += u32::from(self.dead.is_none());
            let is_translated = self.control(operator)
                || self.variable(operator)
                || self.access(operator)
                || self.numeric(operator);
            assert!(is_translated, "loading refuses {operator:?}");
        }
    }

    fn find_uses_of_locals(&mut self, code: &[Operator]) {
        for (position, operator) in (1..).zip(code) {
            match *operator {
                Operator::LocalGet { local_index } => {
                    self.locals[local_index as usize].last_read = position
                }
                Operator::LocalSet { local_index } | Operator::LocalTee { local_index } => {
                    let local = &mut self.locals[local_index as usize];
                    local.writes += 1;
                    local.first_write = local.first_write.min(position);
                }
                _ => {}
            }
        }
    }

    /// Translates constants, `drop`, `select`, and the operators on locals and globals. Returns
    /// false for any other operator.
    fn variable(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::LocalGet { local_index } => {
                self.stack.push(self.locals[local_index as usize].value);
            }
            Operator::LocalSet { local_index } | Operator::LocalTee { local_index } => {
                let (value, index) = (self.pop(), local_index as usize);
                let local = self.locals[index].value.register();
                self.copy_locals_on_stack(Some(local));
                self.assign(local, value);
                // If the local's only write is outside all blocks, every later read sees this value.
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
                    self.check_stack_pointer(value);
                }
                self.set_global(global_index, value);
            }
            Operator::Drop => _ = self.stack.pop(),
            Operator::Select | Operator::TypedSelect { .. } => {
                let (test, if_false, if_true) = (self.pop_test(), self.pop(), self.pop());
                let value = self.compute(op!(Selp[if_true.ty], if_true, if_false, test));
                self.stack.push(value);
            }
            _ => {
                let Some((ty, bits)) = literal(operator) else { return false };
                self.stack.push(Value::constant(ty, bits));
            }
        }
        true
    }
}

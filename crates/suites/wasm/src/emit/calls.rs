//! Function signatures, calls and returns.
//!
//! A GPU thread that overflows its stack faults the card, and only `ptxas` knows how large a frame
//! is. So functions that call each other become one PTX function, in which a call is a jump. Such a
//! call saves the caller's registers and its return site on a call stack in the thread's
//! workspace, and checks that they fit.

use super::value::{Value, unsigned};
use super::{BASE, Emitter, LAST_ACCESS, Local, MEMORY_END, OK};
use crate::abi::Stop;
use crate::calls::Group;
use crate::program::Intrinsic;
use std::collections::HashMap;
use warpguard_ir::Type::{B32, B64};
use warpguard_ir::{Function, FunctionId, Instruction, Label, Reg, Space, ToOperand, Type};
use warpguard_ir::{Var, Variable, at, op, unless};
use warpguard_ptx as ptx;

/// The return parameter of each PTX function. It has 8 bytes for the fuel, and then 8 for each result.
const RESULTS: Var = Var::reserved("results", Space::Param);
/// The top of the call stack, as an offset from [`BASE`].
const CALL_STACK_TOP: Reg = Reg::reserved("wasm_calls", B32);

/// The state of a recursive group. For any other group it is empty.
#[derive(Default)]
pub(super) struct Recursion {
    /// The label at which each member starts, and the registers that take its arguments.
    entries: HashMap<u32, (Label, Vec<Reg>)>,
    /// The 64-bit registers in which all members return their results.
    results: Vec<Reg>,
    /// Where each call continues after it returns. The first site leaves the PTX function.
    return_sites: Vec<Label>,
}

/// The PTX function that holds a group's code.
pub(super) fn function_id(group: &Group) -> FunctionId {
    FunctionId::added(&format!("function_{}", group.members[0]))
}

/// The size of [`RESULTS`] in a function that has this many results.
fn return_bytes(results: usize) -> u64 {
    8 + 8 * results as u64
}

/// The offset of each register in a frame of the call stack, and the size of the frame. Its last
/// four bytes hold the number of the return site.
fn frame_layout(saved: &[Reg]) -> (Vec<i64>, i64) {
    let mut end = 0u32;
    let allocate = |reg: &Reg| {
        let bytes = reg.ty.bytes();
        end = end.next_multiple_of(bytes) + bytes;
        i64::from(end - bytes)
    };
    (saved.iter().map(allocate).collect(), (end + 4).next_multiple_of(8).into())
}

impl Emitter<'_> {
    /// The parameters that a group takes after the base and the fuel, and its number of results.
    /// The first parameter of a recursive group is the index of the member to run.
    fn interface(&self, group: &Group) -> (Vec<Type>, usize) {
        let signatures = || {
            group.members.iter().map(|member| &self.program.functions[*member as usize].signature)
        };
        let results = signatures().map(|signature| signature.results.len()).max().unwrap_or(0);
        let longest =
            signatures().max_by_key(|signature| signature.params.len()).expect("no group is empty");
        match group.recursive {
            true => (vec![B64; 1 + longest.params.len()], results),
            false => (longest.params.clone(), results),
        }
    }

    /// Zero-extends or truncates a value to the width of `ty`.
    pub(super) fn resize(&mut self, value: Value, ty: Type) -> Value {
        match value.ty == ty {
            true => value,
            false => self.compute(op!(Cvt[unsigned(ty)][unsigned(value.ty)], value)),
        }
    }

    /// Gives `function` the signature and the code of a group.
    pub(super) fn define_group(mut self, group: &Group, function: &mut Function) {
        let (types, results) = self.interface(group);
        let types = [B64, self.fuel.ty].into_iter().chain(types);
        function.params = types.map(|ty| self.code.parameter(ty)).collect();
        function.returns = vec![Variable::reserved_bytes(RESULTS, 8, Some(return_bytes(results)))];
        let load = |param: &Variable| self.code.compute(op!(Ld.Param[param.ty], at(param.var, 0)));
        let arguments: Vec<Reg> = function.params.iter().map(load).collect();
        self.prologue(arguments[0], arguments[1]);
        self.load_memory_end();
        self.begin_checks(group);
        if group.recursive {
            self.recursive_group(group, &arguments[2..], results);
        } else {
            self.body(group.members[0], &arguments[2..]);
            let values = self.take_results();
            self.emit_return(values);
            self.place_stops();
        }
        self.code.finish(function);
    }

    /// Sets the registers that every PTX function has.
    pub(super) fn prologue(&mut self, base: Reg, fuel: Reg) {
        self.assign(BASE, base);
        self.assign(self.fuel, fuel);
        self.assign(LAST_ACCESS, 0);
        self.assign(MEMORY_END, 0);
        self.code.push(op!(Setp.Eq.B32, OK, LAST_ACCESS, 0));
    }

    /// Ends the function that has just been translated, and pops its results. There are none if it
    /// never returns.
    fn take_results(&mut self) -> Vec<Value> {
        let failed = self.stop_label(Stop::Unreachable);
        if self.dead.is_some() {
            return Vec::new();
        }
        self.charge_steps();
        self.code.push_if(unless(OK), op!(Bra, failed));
        self.pop_many(self.program.functions[self.function as usize].signature.results.len())
    }

    /// Returns the fuel and the results from the PTX function.
    fn emit_return(&mut self, results: impl IntoIterator<Item = Value>) {
        self.restore_place();
        let values = [Value::from(self.fuel)].into_iter().chain(results);
        for (offset, value) in (0..).step_by(8).zip(values) {
            self.code.push(op!(St.Param[value.ty], at(RESULTS, offset), value));
        }
        self.code.push(op!(Ret));
    }

    /// Emits all members, a jump to the one whose index is the first argument, and the code that
    /// takes a member's return to its return site.
    fn recursive_group(&mut self, group: &Group, arguments: &[Reg], result_count: usize) {
        let (member_returns, group_returns) = (self.code.label(), self.code.label());
        let results = self.new_registers(&vec![B64; result_count]);
        results.iter().for_each(|result| self.assign(*result, 0));
        self.recursion.results = results.clone();
        for member in &group.members {
            let params =
                self.new_registers(&self.program.functions[*member as usize].signature.params);
            for (param, argument) in params.iter().zip(&arguments[1..]) {
                let argument = self.resize(Value::from(*argument), param.ty);
                self.assign(*param, argument);
            }
            self.recursion.entries.insert(*member, (self.code.label(), params));
        }
        let top_on_entry = self.state("$calls");
        self.assign(CALL_STACK_TOP, top_on_entry);
        self.push_frame(&[], group_returns);
        let index = self.code.compute(op!(Cvt.U32.U64, arguments[0]));
        let entries = group.members.iter().map(|member| self.recursion.entries[member].0);
        self.switch(index, entries.collect());
        for member in &group.members {
            let (entry, params) = self.recursion.entries[member].clone();
            self.code.place(entry);
            self.body(*member, &params);
            for (value, result) in self.take_results().into_iter().zip(&results) {
                let value = self.resize(value, B64);
                self.assign(*result, value);
            }
            self.code.push(op!(Bra, member_returns));
            self.place_stops();
        }
        self.code.place(member_returns);
        let top = self.workspace_address(CALL_STACK_TOP);
        let site = self.code.compute(op!(Ld[self.space()].B32, at(top, -4)));
        self.switch(site, self.recursion.return_sites.clone());
        self.code.place(group_returns);
        self.set_state("$calls", top_on_entry);
        self.emit_return(results.into_iter().map(Value::from));
    }

    /// Saves registers and a return site on the call stack. The thread stops if they don't fit.
    fn push_frame(&mut self, saved: &[Reg], return_site: Label) {
        let (offsets, size) = frame_layout(saved);
        let frame = self.workspace_address(CALL_STACK_TOP);
        self.code.push(op!(Add.S32, CALL_STACK_TOP, CALL_STACK_TOP, size));
        let end = self.state("$calls_end");
        self.stop_if(op!(Setp.Gt.U32, CALL_STACK_TOP, end), Stop::Stack);
        for (reg, offset) in saved.iter().zip(offsets) {
            self.code.push(op!(St[self.space()][reg.ty], at(frame, offset), reg));
        }
        let site_number = self.recursion.return_sites.len();
        self.code.push(op!(St[self.space()].B32, at(frame, size - 4), site_number));
        self.recursion.return_sites.push(return_site);
    }

    /// Restores the registers that [`push_frame`](Self::push_frame) has saved.
    fn pop_frame(&mut self, saved: &[Reg]) {
        let (offsets, size) = frame_layout(saved);
        self.code.push(op!(Sub.S32, CALL_STACK_TOP, CALL_STACK_TOP, size));
        let frame = self.workspace_address(CALL_STACK_TOP);
        for (reg, offset) in saved.iter().zip(offsets) {
            self.code.push(op!(Ld[self.space()][reg.ty], reg, at(frame, offset)));
        }
    }

    pub(super) fn call(&mut self, callee: u32) {
        let function = &self.program.functions[callee as usize];
        let arguments = self.pop_many(function.signature.params.len());
        if let Some(intrinsic) = function.intrinsic {
            return self.intrinsic(intrinsic, &arguments);
        }
        self.check_fuel_and_accesses();
        let results = match self.recursion.entries.contains_key(&callee) {
            true => self.call_within_group(callee, &arguments),
            false => self.call_other_group(callee, arguments),
        };
        for (result, ty) in results.into_iter().zip(&function.signature.results) {
            let value = self.resize(result.into(), *ty);
            self.stack.push(value);
        }
    }

    /// Emits a PTX `call`, and returns the registers that hold the results.
    pub(super) fn call_other_group(&mut self, callee: u32, mut arguments: Vec<Value>) -> Vec<Reg> {
        let group = self.group_of[&callee];
        let (types, result_count) = self.interface(group);
        let mut result_types = self.program.functions[callee as usize].signature.results.clone();
        if group.recursive {
            let index =
                group.members.iter().position(|member| *member == callee).expect("a member");
            arguments.insert(0, Value::constant(B64, index as i64));
            arguments.resize(types.len(), Value::constant(B64, 0));
            result_types.fill(B64);
        }
        self.publish_place();
        if !self.recursion.entries.is_empty() {
            self.set_state("$calls", CALL_STACK_TOP);
        }
        let mut values = vec![Value::from(BASE), Value::from(self.fuel)];
        values.extend(arguments.into_iter().zip(types).map(|(value, ty)| self.resize(value, ty)));
        let params = values.iter().map(|value| self.code.argument(value.ty, value).to_operand());
        let params = params.collect();
        let returned = ptx::Variable::bytes(Space::Param, "", 8, Some(return_bytes(result_count)));
        let returned = self.code.variable(returned);
        let returned = self.code.declare(returned);
        let returns = vec![returned.to_operand()];
        self.code.push(Instruction::new_call(returns, function_id(group), params));
        let results = self.new_registers(&result_types);
        for (offset, reg) in (0..).step_by(8).zip([self.fuel].iter().chain(&results)) {
            self.code.push(op!(Ld.Param[reg.ty], reg, at(returned, offset)));
        }
        // The callee may have grown the memory.
        if !self.program.layout.fitted {
            self.load_memory_end();
        }
        results
    }

    /// Emits a call as a jump, and returns the registers that hold the results.
    fn call_within_group(&mut self, callee: u32, arguments: &[Value]) -> Vec<Reg> {
        self.copy_locals_on_stack(None);
        self.stack = self.pop_many(self.stack.len());
        // In a loop, reads and writes that stand before the call may also run after it.
        let loop_start = self.blocks.iter().find_map(|block| block.loop_start);
        let is_live = |local: &&Local| local.last_read > loop_start.unwrap_or(self.position);
        let (written, still_zero): (Vec<Local>, Vec<Local>) = (self.locals.iter().filter(is_live))
            .partition(|local| loop_start.is_some() || local.first_write < self.position);
        let on_stack = self.stack.iter().copied().filter(|value| value.as_constant().is_none());
        let saved = on_stack.chain(written.iter().map(|local| local.value));
        let saved: Vec<Reg> = saved.map(Value::register).collect();

        let (entry, params) = self.recursion.entries[&callee].clone();
        let return_site = self.code.label();
        self.push_frame(&saved, return_site);
        params.into_iter().zip(arguments).for_each(|(param, value)| self.assign(param, value));
        self.code.push(op!(Bra, entry));
        self.code.place(return_site);
        self.pop_frame(&saved);
        still_zero.iter().for_each(|local| self.assign(local.value.register(), 0));
        let count = self.program.functions[callee as usize].signature.results.len();
        let results = &self.recursion.results[..count];
        results.iter().map(|result| self.code.compute(op!(Mov.B64, result))).collect()
    }

    fn intrinsic(&mut self, intrinsic: Intrinsic, arguments: &[Value]) {
        let first = arguments[0];
        match intrinsic {
            Intrinsic::Peek(bytes) => {
                let load = op!(Ld.Global.Nc[Type::unsigned(8 * bytes)], at(first.register(), 0));
                let value = self.code.compute_as(if bytes == 8 { B64 } else { B32 }, load);
                self.stack.push(value.into());
            }
            Intrinsic::Poke(bytes) => {
                let address = at(first.register(), 0);
                self.code.push(op!(St.Global[Type::unsigned(8 * bytes)], address, arguments[1]));
            }
            Intrinsic::Paint => self.paint(first, arguments[1], Some(arguments[2])),
            Intrinsic::Poison => self.paint(first, arguments[1], None),
            Intrinsic::Unset => self.unset(first),
            Intrinsic::State => self.push_state(first),
            Intrinsic::Place | Intrinsic::PlaceOfAccess => self.set_place(arguments),
            Intrinsic::Stop => {
                self.stop(first, arguments[1]);
                (self.dead, self.pending_steps) = (Some(0), 0);
            }
        }
    }
}

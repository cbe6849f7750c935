//! Calls.
//!
//! A GPU thread that outgrows its stack faults the card, and only `ptxas` knows how large a frame
//! is. So functions that call each other become one PTX function, in which a call is a jump. It
//! saves the caller's registers and its way back among the thread's bytes, and checks for room.

use super::memory::at;
use super::{AT, BASE, END, Emitter, FUEL, Known, OK, Value, array, function, sized};
use crate::abi::Stop;
use crate::calls::Group;
use crate::program::Intrinsic;
use std::collections::HashMap;
use warpguard_passes::build::{Arg, unless};
use warpguard_passes::op;
use warpguard_ptx::{Function, Operand, Space, Statement, Type, Variable};

/// Holds the fuel, and then a result in each 8 bytes.
const RESULTS: &str = "results";
/// The top of the saved registers, from [`BASE`].
const CALLS: &str = "%calls";

#[derive(Default)]
pub(super) struct Recursion {
    /// Where each member starts, and the registers for its arguments.
    entries: HashMap<u32, (String, Vec<Value>)>,
    /// Of 64 bits, for the results of any member.
    results: Vec<Value>,
    /// Where calls go on. The first leaves the PTX function.
    sites: Vec<String>,
}

fn name(group: &Group) -> String {
    format!("function_{}", group.members[0])
}

impl Emitter<'_> {
    /// The parameters after the base and the fuel, and the number of results. A recursive group
    /// takes the member's number first.
    fn interface(&self, group: &Group) -> (Vec<Type>, usize) {
        let all = || {
            group.members.iter().map(|member| &self.program.functions[*member as usize].signature)
        };
        let results = all().map(|signature| signature.results.len()).max().unwrap_or(0);
        let widest =
            all().max_by_key(|signature| signature.params.len()).expect("no group is empty");
        match group.recursive {
            true => (vec![Type::B64; 1 + widest.params.len()], results),
            false => (widest.params.clone(), results),
        }
    }

    pub(super) fn resize(&mut self, value: &Value, ty: Type) -> Value {
        match value.ty == ty {
            true => value.clone(),
            false => self.compute(
                ty,
                op!(format!("cvt.u{}.u{}", ty.bits(), value.ty.bits()), value.operand),
            ),
        }
    }

    pub(super) fn group(mut self, group: &Group) -> Function {
        let ((types, results), fuel) = (self.interface(group), self.fuel_type());
        let all = [Type::B64, fuel].into_iter().chain(types).enumerate();
        let params: Vec<_> =
            all.map(|(at, ty)| Variable::scalar(Space::Param, ty, format!("p{at}"))).collect();
        let load = |param: &Variable| {
            self.compute(
                param.ty,
                op!(sized("ld.param.b", param.ty), Operand::address(&param.name, 0)),
            )
        };
        let arguments: Vec<Value> = params.iter().map(load).collect();
        self.begin(&arguments[0], &arguments[1]);
        self.load_end();
        self.begin_checks(group);
        if group.recursive {
            self.recursive(group, &arguments[2..], results);
        } else {
            self.body(group.members[0], &arguments[2..]);
            let values = self.finish();
            self.give_back(&values);
            self.place_stops();
        }
        let returns = vec![array(Space::Param, RESULTS, 8, 8 + 8 * results as u64)];
        Function { returns, ..function(name(group), params, self.code.finish()) }
    }

    pub(super) fn begin(&mut self, base: &Value, fuel: &Value) {
        let zero = Value::new(Type::B32, 0);
        for (name, value) in [(BASE, base), (FUEL, fuel), (AT, &zero), (END, &zero)] {
            self.code.declare(value.ty, name);
            self.assign(&Value::new(value.ty, name), value);
        }
        self.code.declare(Type::Pred, OK);
        self.code.push(op!("setp.eq.b32", OK, AT, 0));
    }

    /// The results of the function that has just been written; none if it never returns.
    fn finish(&mut self) -> Vec<Value> {
        let label = self.stop_label(Stop::Unreachable);
        if self.dead.is_some() {
            return Vec::new();
        }
        self.pay();
        self.code.guarded(unless(OK), op!("bra", label));
        self.pop_many(self.program.functions[self.function as usize].signature.results.len())
    }

    fn give_back(&mut self, values: &[Value]) {
        self.restore_place();
        for (offset, value) in
            (0..).step_by(8).zip([&Value::new(self.fuel_type(), FUEL)].into_iter().chain(values))
        {
            self.code.push(op!(
                sized("st.param.b", value.ty),
                Operand::address(RESULTS, offset),
                value.operand
            ));
        }
        self.code.push(op!("ret"));
    }

    fn recursive(&mut self, group: &Group, arguments: &[Value], results: usize) {
        let (back, out) = (self.code.label(), self.code.label());
        self.recursion.results = self.fresh(&vec![Type::B64; results]);
        for result in self.recursion.results.clone() {
            self.assign(&result, &Value::new(Type::B64, 0));
        }
        for member in &group.members {
            let params = self.fresh(&self.program.functions[*member as usize].signature.params);
            for (param, argument) in params.iter().zip(&arguments[1..]) {
                let argument = self.resize(argument, param.ty);
                self.assign(param, &argument);
            }
            self.recursion.entries.insert(*member, (self.code.label(), params));
        }
        let top = self.state("$calls");
        self.code.declare(Type::B32, CALLS);
        self.assign(&Value::new(Type::B32, CALLS), &top);
        self.save(&[], &out);
        let index = self.code.value(Type::B32, op!("cvt.u32.u64", arguments[0].operand));
        self.switch(
            &index,
            group.members.iter().map(|member| self.recursion.entries[member].0.clone()).collect(),
        );
        for member in &group.members {
            let (label, params) = self.recursion.entries[member].clone();
            self.code.place(&label);
            self.body(*member, &params);
            for (value, result) in self.finish().iter().zip(self.recursion.results.clone()) {
                let value = self.resize(value, Type::B64);
                self.assign(&result, &value);
            }
            self.code.push(op!("bra", back));
            self.place_stops();
        }
        self.code.place(&back);
        let address = self.in_thread(CALLS);
        let site =
            self.code.value(Type::B32, op!(format!("ld.{}.b32", self.space()), at(&address, -4)));
        self.switch(&site, self.recursion.sites.clone());
        self.code.place(&out);
        self.set_state("$calls", &top.operand);
        self.give_back(&self.recursion.results.clone());
    }

    /// The offset of each value in a record, and the size of one that ends with the way back.
    fn record(values: &[Value]) -> (Vec<i64>, i64) {
        let mut end = 0u32;
        let place = |value: &Value| {
            let bytes = value.ty.bits() / 8;
            end = end.next_multiple_of(bytes) + bytes;
            i64::from(end - bytes)
        };
        (values.iter().map(place).collect(), (end + 4).next_multiple_of(8).into())
    }

    fn save(&mut self, values: &[Value], site: &str) {
        let (offsets, size) = Self::record(values);
        let address = self.in_thread(CALLS);
        self.code.push(op!("add.s32", CALLS, CALLS, size));
        let end = self.state("$calls_end");
        self.stop_if(op!("setp.gt.u32", CALLS, end.operand), Stop::Stack);
        let number = Value::new(Type::B32, self.recursion.sites.len());
        for (value, offset) in values.iter().zip(offsets).chain([(&number, size - 4)]) {
            let store = format!("st.{}.b{}", self.space(), value.ty.bits());
            self.code.push(op!(store, at(&address, offset), value.operand));
        }
        self.recursion.sites.push(site.into());
    }

    pub(super) fn call(&mut self, callee: u32) {
        let function = &self.program.functions[callee as usize];
        let arguments = self.pop_many(function.signature.params.len());
        if let Some(intrinsic) = function.intrinsic {
            return self.intrinsic(intrinsic, &arguments);
        }
        self.check();
        let results = match self.recursion.entries.contains_key(&callee) {
            true => self.jump(callee, &arguments),
            false => self.call_out(callee, arguments),
        };
        for (value, ty) in results.iter().zip(&function.signature.results) {
            let value = self.resize(value, *ty);
            self.stack.push(value);
        }
    }

    pub(super) fn call_out(&mut self, callee: u32, mut arguments: Vec<Value>) -> Vec<Value> {
        let group = self.homes[&callee];
        let ((types, count), fuel) = (self.interface(group), self.fuel_type());
        let mut results = self.program.functions[callee as usize].signature.results.clone();
        if group.recursive {
            let index =
                group.members.iter().position(|member| *member == callee).expect("a member");
            arguments.insert(0, Value::new(Type::B64, index));
            arguments.resize(types.len(), Value::new(Type::B64, 0));
            results.fill(Type::B64);
        }
        self.publish_place();
        if !self.recursion.entries.is_empty() {
            self.set_state("$calls", CALLS);
        }
        let arguments: Vec<_> =
            arguments.iter().zip(types).map(|(value, ty)| self.resize(value, ty)).collect();
        let (results, mark, returned) = (self.fresh(&results), self.code.mark(), self.code.label());
        let common = [Value::new(Type::B64, BASE), Value::new(fuel, FUEL)];
        let list = common
            .iter()
            .chain(&arguments)
            .map(|value| self.code.argument(value.ty, &value.operand));
        let list = Operand::List(list.collect());
        self.code.statement(Statement::Variable(array(
            Space::Param,
            &returned,
            8,
            8 + 8 * count as u64,
        )));
        self.code.push(op!("call", Operand::List(vec![returned.operand()]), name(group), list));
        for (offset, value) in (0..).step_by(8).zip(common[1..].iter().chain(&results)) {
            self.code.push(op!(
                sized("ld.param.b", value.ty),
                value.operand,
                Operand::address(&returned, offset)
            ));
        }
        self.code.enclose(mark);
        if !self.program.layout.fitted {
            self.load_end();
        }
        results
    }

    /// A call within the group.
    fn jump(&mut self, callee: u32, arguments: &[Value]) -> Vec<Value> {
        self.detach(None);
        self.stack = self.pop_many(self.stack.len());
        let mut saved: Vec<Value> =
            self.stack.iter().filter(|value| value.constant().is_none()).cloned().collect();
        let looping = self.blocks.iter().find_map(|block| block.looping);
        let read_later =
            self.locals.iter().filter(|local| local.last_read > looping.unwrap_or(self.position));
        let (written, zero): (Vec<_>, Vec<_>) = read_later
            .cloned()
            .partition(|local| looping.is_some() || local.first_write < self.position);
        saved.extend(written.into_iter().map(|local| local.value));
        let ((entry, params), site) = (self.recursion.entries[&callee].clone(), self.code.label());
        self.save(&saved, &site);
        params.iter().zip(arguments).for_each(|(to, from)| self.assign(to, from));
        self.code.push(op!("bra", entry));
        self.code.place(&site);
        let (offsets, size) = Self::record(&saved);
        self.code.push(op!("sub.s32", CALLS, CALLS, size));
        let address = self.in_thread(CALLS);
        for (value, offset) in saved.iter().zip(offsets) {
            let load = format!("ld.{}.b{}", self.space(), value.ty.bits());
            self.code.push(op!(load, value.operand, at(&address, offset)));
        }
        zero.iter().for_each(|local| self.assign(&local.value, &Value::new(local.value.ty, 0)));
        let count = self.program.functions[callee as usize].signature.results.len();
        let results = self.recursion.results[..count].to_vec();
        results.iter().map(|result| Value { known: Known::Nothing, ..self.copy(result) }).collect()
    }

    fn intrinsic(&mut self, intrinsic: Intrinsic, arguments: &[Value]) {
        let first = &arguments[0].operand;
        match intrinsic {
            Intrinsic::Peek(bytes) => {
                let ty = if bytes == 8 { Type::B64 } else { Type::B32 };
                let value =
                    self.compute(ty, op!(format!("ld.global.nc.u{}", 8 * bytes), at(first, 0)));
                self.stack.push(value);
            }
            Intrinsic::Poke(bytes) => {
                self.code.push(op!(
                    format!("st.global.u{}", 8 * bytes),
                    at(first, 0),
                    arguments[1].operand
                ));
            }
            Intrinsic::Paint => self.paint(&arguments[0], &arguments[1], Some(&arguments[2])),
            Intrinsic::Poison => self.paint(&arguments[0], &arguments[1], None),
            Intrinsic::Unset => self.unset(&arguments[0]),
            Intrinsic::State => self.push_state(&arguments[0]),
            Intrinsic::Place | Intrinsic::PlaceOfAccess => self.set_place(arguments),
            Intrinsic::Stop => {
                self.stop(&arguments[0], &arguments[1]);
                (self.dead, self.unpaid) = (Some(0), 0);
            }
        }
    }
}

//! Calls and returns. Arguments and results are copied to and from the callee's frame.

use super::access::Address;
use super::{Decoder, Result};
use crate::compile::Symbol;
use crate::exec::vector::TruthTable;
use crate::program::{Action, AddressSpace, Class, Slot};
use warpguard_ptx::{Call, Operand, Space, Type, Variable};

impl Decoder<'_> {
    /// Fetches the parameters that are declared as registers.
    pub(super) fn prologue(&mut self) -> Result {
        let source = &self.symbols.functions[self.function].source;
        for param in source.params.iter().filter(|param| param.space == Space::Reg) {
            let value = self.read_frame(self.offset_in(self.function, param)?, param.ty);
            self.assign(&Operand::Name(param.name.clone()), param.ty, value)?;
        }
        Ok(())
    }

    pub(super) fn returns_a_register(&self) -> bool {
        self.symbols.functions[self.function].source.returns.iter().any(|r| r.space == Space::Reg)
    }

    pub(super) fn ret(&mut self) -> Result {
        self.flag("uni");
        let source = &self.symbols.functions[self.function].source;
        for result in source.returns.iter().filter(|result| result.space == Space::Reg) {
            let value = self.value(&Operand::Name(result.name.clone()), result.ty)?;
            self.write_frame(self.offset_in(self.function, result)?, result.ty, value);
        }
        self.emit(if self.is_kernel() { Action::Exit } else { Action::Return }, &[]);
        Ok(())
    }

    pub(super) fn call(&mut self) -> Result {
        self.flag("uni");
        self.operands_taken = self.instruction.operands.len();
        let call = self.instruction.call().ok_or("it is malformed")?;
        if call.prototype.is_some() {
            return Err("indirect calls must be resolved before the device gets them".into());
        }
        let Some(&index) = self.symbols.indices.get(call.callee) else {
            return self.call_extern(call);
        };
        let (caller, callee) =
            (&self.symbols.functions[self.function], &self.symbols.functions[index].source);
        let edge = caller.calls.iter().find(|edge| edge.callee as usize == index);
        let edge = *edge.filter(|_| !callee.is_kernel).ok_or("a kernel can't be called")?;
        if call.arguments.len() != callee.params.len() || call.returns.len() > callee.returns.len()
        {
            return Err("it doesn't match the function's declaration".into());
        }
        for (argument, param) in call.arguments.iter().zip(&callee.params) {
            let to = caller.frame + self.offset_in(index, param)?;
            if let Some((from, size)) = self.frame_variable(argument) {
                self.emit(Action::CopyLocal { to, from, len: size.min(param.size() as u32) }, &[]);
            } else {
                let value = self.value(argument, scalar_type(param)?)?;
                self.write_frame(to, param.ty, value);
            }
        }
        self.emit(Action::Call(edge), &[]);
        for (target, result) in call.returns.iter().zip(&callee.returns) {
            let from = caller.frame + self.offset_in(index, result)?;
            if let Some((to, size)) = self.frame_variable(target) {
                self.emit(Action::CopyLocal { to, from, len: size.min(result.size() as u32) }, &[]);
            } else {
                let value = self.read_frame(from, scalar_type(result)?);
                self.assign(target, result.ty, value)?;
            }
        }
        Ok(())
    }

    fn call_extern(&mut self, call: Call) -> Result {
        use Type::*;
        let (action, types) = match (call.callee, call.arguments.len()) {
            ("vprintf", 2) => (Action::Printf, &[U64, U64][..]),
            ("__assertfail", 5) => (Action::Assert, &[U64, U64, U32, U64][..]),
            (name, _) => return Err(format!("the external function `{name}` isn't supported")),
        };
        let mut inputs = Vec::new();
        for (argument, &ty) in call.arguments.iter().zip(types) {
            inputs.push(match self.frame_variable(argument) {
                Some((offset, _)) => self.read_frame(offset, ty),
                None => self.value(argument, ty)?,
            });
        }
        let result = self.produce(action, Class::Word, &inputs);
        match call.returns.first().map(|target| (target, self.frame_variable(target))) {
            Some((_, Some((offset, _)))) => self.write_frame(offset, S32, result),
            Some((target, None)) => self.assign(target, S32, result)?,
            None => {}
        }
        Ok(())
    }

    /// Where a function's parameter or result lies in its frame.
    fn offset_in(&self, function: usize, variable: &Variable) -> Result<u32> {
        match self.symbols.functions[function].variables.get(&variable.name) {
            Some(Symbol::Frame { offset, .. }) => Ok(*offset),
            _ => Err(format!("the parameter `{}` can't be passed", variable.name)),
        }
    }

    /// The offset and size of a `.param` variable.
    fn frame_variable(&self, operand: &Operand) -> Option<(u32, u32)> {
        let name = operand.as_name()?;
        match self.symbol(name)? {
            Symbol::Frame { offset, size }
                if self.declarations.get(name)?.space == Space::Param =>
            {
                Some((offset, size))
            }
            _ => None,
        }
    }

    fn in_frame(&self, offset: u32) -> Address {
        Address { base: self.frame(), offset: offset as i32, space: AddressSpace::Local }
    }

    fn read_frame(&mut self, offset: u32, ty: Type) -> Slot {
        if ty == Type::Pred {
            let byte = self.read_frame(offset, Type::U8);
            let inputs = [byte, Slot::ZERO, Slot::TRUE];
            return self.test(inputs, TruthTable::of(|equal, _| !equal), |a: u32, b| a == b);
        }
        self.load_element(self.in_frame(offset), ty, 0, 1)
    }

    fn write_frame(&mut self, offset: u32, ty: Type, value: Slot) {
        if ty == Type::Pred {
            let one = self.word_of(1);
            let byte = self.select([one, Slot::ZERO, value]);
            return self.write_frame(offset, Type::U8, byte);
        }
        let at = self.in_frame(offset);
        self.store_element(at, ty, value, at.access(ty, 0, 1));
    }
}

/// The type of a parameter that a register can stand for.
fn scalar_type(variable: &Variable) -> Result<Type> {
    if variable.size() != variable.ty.bytes().into() || variable.ty.bits() > 64 {
        return Err(format!("`{}` must be passed in a `.param` variable", variable.name));
    }
    Ok(variable.ty)
}

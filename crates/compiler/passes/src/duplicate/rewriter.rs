//! Adds the shadows and the comparisons to one function.

use super::{Expectation, Traits, is_repeatable, passes_data};
use crate::address_units::unit;
use std::collections::{HashMap, HashSet};
use warpguard_device::layout::DUPLICATE_REPORT;
use warpguard_ir::Type::{B16, B32, B64, Pred};
use warpguard_ir::analysis::maybe_undefined;
use warpguard_ir::{Access, Label, Variable, at, op, unless, when};
use warpguard_ir::{
    Address, Base, Builder, Flow, Function, FunctionId, Instruction, Operand, Origin,
};
use warpguard_ir::{
    Predicate, Qualifier, Refusal, Reg, Space, Statement, Steering, ToOperand, Type,
};

/// This thread has found a difference, or knows that another has.
const FAILED: Reg = Reg::reserved("duplicate_failed", Pred);
const MARK: Reg = Reg::reserved("duplicate_mark", B32);
const REPORT: Reg = Reg::reserved("duplicate_report", B64);
/// Where a thread goes to report and end.
const GIVE_UP: Label = Label::reserved("duplicate_give_up");
/// The zero that `ptxas` doesn't know, in each width.
const ZERO_16: Reg = Reg::reserved("duplicate_zero_16", B16);
const ZERO_32: Reg = Reg::reserved("duplicate_zero_32", B32);
const ZERO_64: Reg = Reg::reserved("duplicate_zero_64", B64);
/// The hardware has one carry flag, so those of the original and of the shadows are kept here.
const CARRY: Reg = Reg::reserved("duplicate_carry", B32);
const SHADOW_CARRY: Reg = Reg::reserved("duplicate_shadow_carry", B32);

struct Rewriter {
    code: Builder,
    traits: Traits,
    expectation: Expectation,
    /// The first unit of each output, and its number of units.
    outputs: Vec<[Reg; 2]>,
    shadows: HashMap<Reg, Reg>,
    /// The registers that anything reads, and those of them that the function returns.
    read: HashSet<Reg>,
    returned: Vec<Reg>,
    block: BasicBlock,
}

/// What is known since the latest label.
#[derive(Default)]
struct BasicBlock {
    /// The registers that have been compared since they were last written.
    compared: HashSet<Reg>,
    /// Nothing has been compared since the thread last reported.
    has_reported: bool,
    /// No data has come from another thread since this one last looked at the report.
    has_looked: bool,
}

/// The function gains parameters for the zero, the launch's mark, and each expected output.
pub fn rewrite(
    function: &mut Function,
    traits: Traits,
    expectation: Expectation,
) -> Result<(), Refusal> {
    let returned: Vec<Reg> = function.returns.iter().filter_map(Variable::as_register).collect();
    let read =
        function.instructions().flat_map(Instruction::reads).chain(returned.clone()).collect();
    let code = Builder::new("duplicate", function);
    let mut rewriter = Rewriter {
        code,
        traits,
        expectation,
        outputs: Vec::new(),
        shadows: HashMap::new(),
        read,
        returned,
        block: BasicBlock::default(),
    };
    rewriter.enter(function);
    for statement in std::mem::take(&mut function.body) {
        match statement {
            Statement::Instruction(instruction) => rewriter.rewrite(instruction)?,
            Statement::Label(label) => {
                rewriter.block = BasicBlock::default();
                rewriter.code.place(label);
            }
            other => rewriter.code.keep(other),
        }
    }
    rewriter.code.origin = Origin::Added;
    rewriter.before_return()?;
    rewriter.code.push(op!(Ret));
    rewriter.code.place(GIVE_UP);
    rewriter.code.push(op!(Red.Global.Max.U32, at(REPORT, 0), MARK));
    rewriter.code.push(op!(Exit));
    rewriter.code.finish(function);
    Ok(())
}

fn zero_for(reg: Reg) -> Option<Reg> {
    [ZERO_16, ZERO_32, ZERO_64].into_iter().find(|zero| zero.bits() == reg.bits())
}

impl Rewriter {
    fn shadow(&mut self, reg: Reg) -> Reg {
        *self.shadows.entry(reg).or_insert_with(|| self.code.register(reg.ty))
    }

    fn shadow_predicate(&mut self, predicate: Option<Predicate>) -> Option<Predicate> {
        predicate.map(|predicate| Predicate { reg: self.shadow(predicate.reg), ..predicate })
    }

    fn enter(&mut self, function: &mut Function) {
        // A register that is stored without ever being written must equal its shadow too.
        for reg in maybe_undefined(function) {
            [reg, self.shadow(reg)].into_iter().for_each(|reg| self.code.clear_if(None, reg));
        }
        if function.instructions().any(|found| found.effects().reads_carry) {
            [CARRY, SHADOW_CARRY].into_iter().for_each(|reg| self.code.clear_if(None, reg));
        }
        self.code.origin = function
            .instructions()
            .map(|found| found.origin)
            .find(|origin| origin.is_program())
            .unwrap_or_default();
        let given: Vec<Reg> = function.params.iter().filter_map(Variable::as_register).collect();
        let count = self.expectation.outputs.unwrap_or(0);
        self.outputs = (0..count).map(|_| [(); 2].map(|()| self.code.register(B32))).collect();
        for reg in [ZERO_32, MARK].into_iter().chain(self.outputs.concat()) {
            let param = self.code.parameter(B32);
            self.code.push(op!(Ld.Param.B32, reg, at(param.var, 0)));
            function.params.push(param);
        }
        self.code.push(op!(Cvt.U16.U32, ZERO_16, ZERO_32));
        self.code.push(op!(Mov.B64, ZERO_64, Operand::vector([ZERO_32; 2])));
        // The address is a constant, which has no register of its own in machine code.
        self.code.keep(Statement::Instruction(op!(Mov.B64, REPORT, DUPLICATE_REPORT)));
        given.into_iter().for_each(|reg| self.copy_to_shadow(None, reg));
        if function.is_kernel {
            // A thread that a fault makes leave here reports that.
            let highest = self.code.compute(op!(Ld.Global.B32, at(REPORT, 0)));
            self.code.push(op!(Setp.Gt.U32, FAILED, highest, MARK));
            self.give_up_if_failed();
            self.block.has_looked = true;
        } else {
            self.code.push(op!(Mov.Pred, FAILED, 0));
        }
    }

    fn rewrite(&mut self, instruction: Instruction) -> Result<(), Refusal> {
        self.code.origin = instruction.origin;
        let (written, passes_data) = (instruction.writes(), passes_data(&instruction));
        if let Some(access) = instruction
            .global_access()
            .filter(|access| access.reads() && self.expectation.are_unread)
        {
            self.check_expectation(instruction.predicate, access, true);
        }
        match is_repeatable(&instruction) {
            true => self.repeat(instruction)?,
            false => self.execute_once(instruction)?,
        }
        written.iter().for_each(|reg| _ = self.block.compared.remove(reg));
        self.block.has_looked &= !passes_data;
        Ok(())
    }

    /// The shadow comes first, since it may use operands of the original that the original overwrites.
    fn repeat(&mut self, original: Instruction) -> Result<(), Refusal> {
        let (effects, mut shadow) = (original.effects(), original.clone());
        shadow.remove(Qualifier::Lu);
        shadow.predicate = self.shadow_predicate(shadow.predicate);
        for operand in &mut shadow.operands {
            operand.for_each_leaf_mut(&mut |leaf| {
                leaf.register_mut().into_iter().for_each(|reg| *reg = self.shadow(*reg))
            });
        }
        if effects.wait.is_some() {
            // The lanes must agree on who takes part.
            let mask = original.operands.last().filter(|_| effects.steering == Steering::Mask);
            self.compare_all(original.predicate, mask.into_iter().flat_map(Operand::registers))?;
            self.report();
            shadow.predicate = original.predicate;
            mask.zip(shadow.operands.last_mut())
                .into_iter()
                .for_each(|(mask, last)| *last = mask.clone());
        }
        self.hide_constant_address(&mut shadow);
        let (starts_chain, results, predicate) =
            (starts_chain(&shadow), shadow.writes(), shadow.predicate);
        self.push_with_carry(shadow, SHADOW_CARRY);
        for (reg, zero) in results
            .into_iter()
            .filter(|_| starts_chain)
            .filter_map(|reg| Some((reg, zero_for(reg)?)))
        {
            self.code.push_if(predicate, op!(Xor[zero.ty], reg, reg, zero));
        }
        self.push_with_carry(original, CARRY);
        Ok(())
    }

    /// Makes a load from a fixed address go through a register, so that `ptxas` keeps it.
    fn hide_constant_address(&mut self, load: &mut Instruction) {
        let Some(access) = load.effects().accesses().next() else { return };
        let (start, offset) = match (access.address, access.space) {
            (Address { base: Base::Reg(_), .. }, _) | (_, None | Some(Space::Param)) => return,
            (Address { base: Base::Zero, offset }, _) => (offset.to_operand(), 0),
            (Address { base, offset }, _) => (base.to_operand(), offset),
        };
        let known = self.code.compute(op!(Mov.U64, start));
        let hidden = self.code.compute(op!(Xor.B64, known, ZERO_64));
        load.operands[access.operand] = at(hidden, offset).to_operand();
    }

    fn push_with_carry(&mut self, instruction: Instruction, carry: Reg) {
        let (effects, predicate) = (instruction.effects(), instruction.predicate);
        if effects.reads_carry {
            self.code.compute(op!(Add.Cc.U32, carry, u32::MAX));
        }
        self.code.keep(Statement::Instruction(instruction));
        if effects.writes_carry {
            self.code.push_if(predicate, op!(Addc.U32, carry, 0, 0));
        }
    }

    fn execute_once(&mut self, mut instruction: Instruction) -> Result<(), Refusal> {
        let predicate = instruction.predicate;
        self.compare_all(predicate, instruction.inputs().iter().flat_map(Operand::registers))?;
        match instruction.effects().flow {
            Flow::Return | Flow::Exit => self.before_return()?,
            _ if passes_data(&instruction) => self.report(),
            _ => {}
        }
        if let Some(callee) = instruction
            .callee()
            .filter(|callee| !matches!(callee, FunctionId::External(_)))
            .cloned()
        {
            let arguments = [ZERO_32, MARK].map(|value| self.code.argument(B32, value));
            instruction.redirect_call(callee, arguments);
        }
        if let Some(access) = instruction.global_access().filter(Access::writes) {
            if self.traits.withholds_wrong_stores {
                self.look_at_report();
                self.give_up_if_failed();
            }
            self.check_expectation(predicate, access, false);
        }
        let mut results = instruction.writes();
        self.code.keep(Statement::Instruction(instruction));
        // A predicate goes last, since it may be the instruction's own.
        results.retain(|reg| self.read.contains(reg));
        results.sort_by_key(|reg| reg.ty == Pred);
        let predicate = self.shadow_predicate(predicate);
        results.into_iter().for_each(|reg| self.copy_to_shadow(predicate, reg));
        Ok(())
    }

    fn copy_to_shadow(&mut self, predicate: Option<Predicate>, reg: Reg) {
        let shadow = self.shadow(reg);
        self.code.push_if(
            predicate,
            match (zero_for(reg), reg.bits()) {
                (Some(zero), _) => op!(Xor[zero.ty], shadow, reg, zero),
                (None, 1) => op!(Mov.Pred, shadow, reg),
                (None, 8) => op!(Cvt.U8.U8, shadow, reg),
                (None, bits) => op!(Mov[Type::untyped(bits)], shadow, reg),
            },
        );
    }

    /// Compares a predicate, and the operands where it holds. Elsewhere they may be undefined, as the
    /// result of a shuffle can be.
    fn compare_all(
        &mut self,
        predicate: Option<Predicate>,
        operands: impl Iterator<Item = Reg>,
    ) -> Result<(), Refusal> {
        predicate.iter().try_for_each(|predicate| self.compare(None, predicate.reg))?;
        operands.into_iter().try_for_each(|reg| self.compare(predicate, reg))
    }

    fn compare(&mut self, predicate: Option<Predicate>, reg: Reg) -> Result<(), Refusal> {
        if self.block.compared.contains(&reg) {
            return Ok(());
        }
        let shadow = self.shadow(reg);
        let comparison = match reg.bits() {
            1 => op!(Or.Pred, FAILED, FAILED, self.code.compute(op!(Xor.Pred, reg, shadow))),
            8 => {
                let [wide, shadow] =
                    [reg, shadow].map(|byte| self.code.compute(op!(Cvt.U16.U8, byte)));
                op!(Setp.Ne.Or.B16, FAILED, wide, shadow, FAILED)
            }
            bits @ (16 | 32 | 64) => {
                op!(Setp.Ne.Or[Type::untyped(bits)], FAILED, reg, shadow, FAILED)
            }
            bits => {
                return Err(Refusal::at(
                    self.code.origin,
                    format!("it has a register of {bits} bits"),
                ));
            }
        };
        self.code.push_if(predicate, comparison);
        self.block.compared.extend(predicate.is_none().then_some(reg));
        self.block.has_reported = false;
        Ok(())
    }

    fn before_return(&mut self) -> Result<(), Refusal> {
        self.compare_all(None, self.returned.clone().into_iter()).map(|()| self.report())
    }

    fn give_up_if_failed(&mut self) {
        self.code.push_if(when(FAILED), op!(Bra, GIVE_UP));
        self.block.has_reported = true;
    }

    /// Reports an access as stray if it lies in an output, or unless it does.
    fn check_expectation(
        &mut self,
        predicate: Option<Predicate>,
        access: Access,
        is_stray_inside: bool,
    ) {
        if self.expectation.outputs.is_none() {
            return;
        }
        let address = self.code.compute(op!(Add.S64, access.address.base, access.address.offset));
        let unit = unit(&mut self.code, address);
        let is_inside = self.code.compute(op!(Mov.Pred, 0));
        for [first, count] in self.outputs.clone() {
            let index = self.code.compute(op!(Sub.U32, unit, first));
            self.code.push(op!(Setp.Lt.Or.U32, is_inside, index, count, is_inside));
        }
        let is_stray = self
            .code
            .both(predicate, if is_stray_inside { when(is_inside) } else { unless(is_inside) });
        self.code.push_if(is_stray, op!(Red.Global.Max.U32, at(REPORT, 4), MARK));
    }

    fn report(&mut self) {
        if !std::mem::replace(&mut self.block.has_reported, true) {
            self.code.push_if(when(FAILED), op!(Red.Global.Max.U32, at(REPORT, 0), MARK));
        }
    }

    fn look_at_report(&mut self) {
        if self.traits.passes_data && !std::mem::replace(&mut self.block.has_looked, true) {
            // `ptxas` would move a plain load up, past a shuffle.
            let highest = self.code.compute(op!(Ld.Relaxed.Cta.Global.B32, at(REPORT, 0)));
            self.code.push(op!(Setp.Ne.Or.B32, FAILED, highest, 0, FAILED));
            self.block.has_reported = false;
        }
    }
}

/// Whether `ptxas` could see that this shadow equals its original, since it reads no other shadow.
///
/// A floating-point constant is left in plain view, so that an approximate operation on it is folded alike
/// in both chains. So is the address of a parameter, which must stay known.
fn starts_chain(shadow: &Instruction) -> bool {
    let must_stay_known = |input: &Operand| match input {
        Operand::Variable(var, _) => var.space == Space::Param,
        other => matches!(other, Operand::F32(_) | Operand::F64(_)),
    };
    shadow.inputs().iter().all(|input| input.registers().is_empty() && !must_stay_known(input))
}

//! Emits the code of a function. Every pass writes its output with a [`Builder`] and
//! [`op!`](crate::op).
//!
//! A pass usually makes a builder for a function, goes through the old body, [keeps](Builder::keep)
//! or replaces each statement, and then [finishes](Builder::finish).

use crate::module::new_id;
use crate::{Base, Function, FunctionId, Instruction, Label, Modifier, Opcode, Operand, Origin};
use crate::{
    Predicate, Qualifier, Reg, Space, Statement, ToOperand, Type, Var, Variable, at, when,
};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use warpguard_ptx as ptx;

/// Makes an [`Instruction`] from a mnemonic and operands, written as in PTX with capitals.
///
/// `op!(Ld.Global.U32, value, at(base, 4))` is `ld.global.u32 value, [base+4];`. The first word is an
/// [`Opcode`], and the others come from [`words`](crate::words). A part that is known only at run
/// time goes in brackets: `op!(Mov[ty], to, from)`, or `op!([opcode].U32, to, from, 1)`.
#[macro_export]
macro_rules! op {
    ($opcode:ident $($rest:tt)*) => { $crate::op!([$crate::Opcode::$opcode] $($rest)*) };
    ([$opcode:expr] $([$first:expr])* $(. $word:ident $([$next:expr])*)* $(, $operand:expr)* $(,)?) => {
        $crate::Instruction::new(
            $opcode,
            vec![
                $($crate::Modifier::from($first),)*
                $($crate::Modifier::from($crate::words::$word), $($crate::Modifier::from($next),)*)*
            ],
            vec![$($crate::ToOperand::to_operand(&$operand)),*],
        )
    };
}

/// A new body for a function. The function's registers, labels and variables stay valid in it.
pub struct Builder {
    /// The origin of the instructions that [`push`](Self::push) emits.
    pub origin: Origin,
    /// It starts the names of new registers and labels, so that a reader sees who added them.
    pass: &'static str,
    names: Vec<Arc<str>>,
    statements: Vec<Statement>,
    register_counts: HashMap<Type, u32>,
    label_count: u32,
}

impl Builder {
    pub fn new(pass: &'static str, function: &Function) -> Builder {
        Builder {
            origin: Origin::Added,
            pass,
            names: function.names.clone(),
            statements: Vec::new(),
            register_counts: HashMap::new(),
            label_count: 0,
        }
    }

    /// Replaces the body of the function that this builder was made for.
    pub fn finish(self, function: &mut Function) {
        (function.body, function.names) = (self.statements, self.names);
    }

    /// Puts the emitted code in front of the function's body.
    pub fn prepend_to(mut self, function: &mut Function) {
        self.statements.append(&mut function.body);
        self.finish(function);
    }

    pub fn register(&mut self, ty: Type) -> Reg {
        let count = self.register_counts.entry(ty).or_default();
        let name = format!("%{}_{ty}_{count}", self.pass);
        *count += 1;
        Reg { id: new_id(&mut self.names, name), ty, elements: 1 }
    }

    /// A new label, which must be [placed](Self::place) once.
    pub fn label(&mut self) -> Label {
        let name = self.next_name();
        Label(new_id(&mut self.names, name))
    }

    fn next_name(&mut self) -> String {
        self.label_count += 1;
        format!("${}_{}", self.pass, self.label_count)
    }

    /// A new variable, for the function's signature or for [`declare`](Self::declare). It gets a name if it has none.
    pub fn variable(&mut self, mut declaration: ptx::Variable) -> Variable {
        if declaration.name.is_empty() {
            declaration.name = self.next_name();
        }
        let id = new_id(&mut self.names, declaration.name.as_str());
        Variable { var: Var { id, space: declaration.space }, declaration }
    }

    /// A new parameter of one value, for the function's signature or for a call.
    pub fn parameter(&mut self, ty: Type) -> Variable {
        self.variable(ptx::Variable::scalar(Space::Param, ty, ""))
    }

    pub fn declare(&mut self, variable: Variable) -> Var {
        let var = variable.var;
        self.keep(Statement::Variable(variable));
        var
    }

    pub fn place(&mut self, label: Label) {
        self.keep(Statement::Label(label));
    }

    /// Emits a statement as it is. An instruction keeps its own origin.
    pub fn keep(&mut self, statement: Statement) {
        self.statements.push(statement);
    }

    /// Removes all that has been emitted, so that other code can go in front of it.
    pub fn take_statements(&mut self) -> Vec<Statement> {
        std::mem::take(&mut self.statements)
    }

    /// Emits an instruction. Unless it is the program's, it gets the builder's [origin](Self::origin).
    pub fn push(&mut self, mut instruction: Instruction) {
        if !instruction.origin.is_program() {
            instruction.origin = self.origin;
        }
        self.keep(Statement::Instruction(instruction));
    }

    /// Emits an instruction with this predicate in place of its own.
    pub fn push_if(&mut self, predicate: impl Into<Option<Predicate>>, instruction: Instruction) {
        self.push(Instruction { predicate: predicate.into(), ..instruction });
    }

    /// Emits an instruction that lacks its result operand, and returns the new register that takes the result.
    pub fn compute(&mut self, instruction: Instruction) -> Reg {
        self.compute_as(result_type(&instruction), instruction)
    }

    /// As [`compute`](Self::compute), into a register of this type.
    pub fn compute_as(&mut self, ty: Type, mut instruction: Instruction) -> Reg {
        let result = self.register(ty);
        instruction.operands.insert(0, Operand::Reg(result));
        self.push(instruction);
        result
    }

    /// Sets a register to zero.
    pub fn clear_if(&mut self, predicate: Option<Predicate>, reg: Reg) {
        let instruction = match reg.bits() {
            1 => op!(Mov.Pred, reg, 0),
            // PTX has no 8-bit move.
            8 => op!(Cvt.U8.U32, reg, 0),
            bits => op!(Mov[Type::untyped(bits)], reg, 0),
        };
        self.push_if(predicate, instruction);
    }

    /// A predicate that holds where both do. `None` always holds.
    pub fn both(
        &mut self,
        first: impl Into<Option<Predicate>>,
        second: impl Into<Option<Predicate>>,
    ) -> Option<Predicate> {
        match (first.into(), second.into()) {
            (Some(first), Some(second)) => Some(when(self.compute(op!(And.Pred, first, second)))),
            (first, second) => first.or(second),
        }
    }

    /// Branches to a new label where the predicate is false. The caller places the label after the code to skip.
    pub fn skip_unless(&mut self, predicate: Predicate) -> Label {
        let skip = self.label();
        self.push_if(!predicate, op!(Bra, skip));
        skip
    }

    /// Returns the linear index `x + nx * (y + ny * z)` and the count `nx * ny * nz`, each in 64 bits.
    pub fn linear_index(
        &mut self,
        index: [impl ToOperand; 3],
        size: [impl ToOperand; 3],
    ) -> (Reg, Reg) {
        let [x, y, z] = index.map(|coordinate| self.compute(op!(Mov.U32, coordinate)));
        let [nx, ny, nz] = size.map(|length| self.compute(op!(Mov.U32, length)));
        let row = self.compute(op!(Mad.Lo.U32, z, ny, y));
        let x = self.compute(op!(Cvt.U64.U32, x));
        let rows = self.compute(op!(Mul.Lo.U32, ny, nz));
        let linear = self.compute(op!(Mad.Wide.U32, row, nx, x));
        (linear, self.compute(op!(Mul.Wide.U32, rows, nx)))
    }

    /// Declares a parameter for the next call, and stores `value` in it.
    pub fn argument(&mut self, ty: Type, value: impl ToOperand) -> Var {
        let parameter = self.parameter(ty);
        let argument = self.declare(parameter);
        self.push(op!(St.Param[ty], at(argument, 0), value));
        argument
    }

    /// Calls a function that returns 32 bits, and returns the parameter that receives them.
    pub fn call_for_word(
        &mut self,
        predicate: Option<Predicate>,
        callee: FunctionId,
        arguments: &[Var],
    ) -> Var {
        let parameter = self.parameter(Type::B32);
        let result = self.declare(parameter);
        let arguments = arguments.iter().map(Var::to_operand).collect();
        self.push_if(
            predicate,
            Instruction::new_call(vec![result.to_operand()], callee, arguments),
        );
        result
    }

    /// A copy of the function whose body can be emitted beside the original's. It has registers,
    /// labels and call parameters of its own. It shares the signature, the variables in memory, and
    /// the registers that a prologue sets.
    pub fn separate_copy(&mut self, function: &Function) -> Function {
        let signature = function.signature().map(|variable| variable.var.id);
        let shared: HashSet<_> =
            signature.chain(function.set_by_prologue.iter().map(|reg| reg.id)).collect();
        let mut fresh = HashMap::new();
        let mut rename = |id: &mut _| {
            if !shared.contains(id) {
                let make = || new_id(&mut self.names, function.name_of(*id));
                *id = *fresh.entry(*id).or_insert_with(make);
            }
        };
        let mut copy = function.clone();
        for statement in &mut copy.body {
            match statement {
                Statement::Instruction(instruction) => {
                    instruction.predicate.iter_mut().for_each(|test| rename(&mut test.reg.id));
                    for operand in &mut instruction.operands {
                        operand
                            .for_each_leaf_mut(&mut |leaf| local_id(leaf).map_or((), &mut rename));
                    }
                }
                Statement::Variable(Variable { var, .. }) if var.space == Space::Param => {
                    rename(&mut var.id)
                }
                Statement::BranchTargets { name, targets } => {
                    targets.iter_mut().chain([name]).for_each(|label| rename(&mut label.0));
                }
                Statement::Label(name)
                | Statement::CallTargets { name, .. }
                | Statement::Prototype { name, .. } => rename(&mut name.0),
                Statement::Variable(_) | Statement::Directive(_) => {}
            }
        }
        Function { names: self.names.clone(), ..copy }
    }
}

/// The ID of the register, label or parameter in a leaf.
fn local_id(leaf: &mut Operand) -> Option<&mut crate::ids::Id> {
    use crate::Address;
    match leaf {
        Operand::Variable(var, _) | Operand::Address(Address { base: Base::Variable(var), .. }) => {
            (var.space == Space::Param).then_some(&mut var.id)
        }
        Operand::Label(label) => Some(&mut label.0),
        other => other.register_mut().map(|reg| &mut reg.id),
    }
}

/// The type of a register that can hold an instruction's result.
pub(crate) fn result_type(instruction: &Instruction) -> Type {
    let ty = instruction.ty();
    let is_wide = instruction.modifiers.contains(&Modifier::Qualifier(Qualifier::Wide));
    match (instruction.opcode, ty) {
        (Opcode::Setp | Opcode::Testp | Opcode::Isspacep, _) | (_, Some(Type::Pred)) => Type::Pred,
        (Opcode::Popc | Opcode::Clz | Opcode::Bfind | Opcode::Match, _) | (_, None) => Type::B32,
        (_, Some(ty)) if is_wide => Type::untyped(2 * ty.bits()),
        // Few instructions take 8-bit registers, and all that load or convert bytes take wider ones.
        (_, Some(ty)) => Type::untyped(ty.bits().max(16)),
    }
}

//! A small builder for PTX code.

use crate::names::{LIBRARY, PREFIXES};
use crate::number_functions::call_operands;
use warpguard_ptx::{
    Guard, Instruction, Item, Module, Operand, SourceLine, Space, Statement, Type, Variable,
};

/// Anything that can stand as an operand.
pub trait Arg {
    fn operand(&self) -> Operand;
}

impl Arg for str {
    fn operand(&self) -> Operand {
        Operand::Name(self.to_owned())
    }
}

impl Arg for String {
    fn operand(&self) -> Operand {
        self.as_str().operand()
    }
}

impl Arg for Operand {
    fn operand(&self) -> Operand {
        self.clone()
    }
}

impl<T: Arg + ?Sized> Arg for &T {
    fn operand(&self) -> Operand {
        (**self).operand()
    }
}

macro_rules! integer_args {
    ($($ty:ty)*) => {$(
        impl Arg for $ty {
            fn operand(&self) -> Operand {
                Operand::Int(*self as i64)
            }
        }
    )*};
}
integer_args!(i32 u32 i64 u64 usize);

/// `op!("add.s32", a, b, 1)` is the instruction `add.s32 a, b, 1;`.
#[macro_export]
macro_rules! op {
    ($mnemonic:expr $(, $arg:expr)* $(,)?) => {
        warpguard_ptx::Instruction::new(&$mnemonic, vec![$($crate::build::Arg::operand(&$arg)),*])
    };
}
pub(crate) use op;

pub fn when(predicate: &str) -> Option<Guard> {
    Some(Guard { predicate: predicate.to_owned(), negated: false })
}

pub fn unless(predicate: &str) -> Option<Guard> {
    Some(Guard { predicate: predicate.to_owned(), negated: true })
}

/// A guard as an operand.
pub fn condition(guard: &Guard) -> Operand {
    if guard.negated {
        Operand::Not(guard.predicate.clone())
    } else {
        Operand::Name(guard.predicate.clone())
    }
}

/// The three parts of a special register such as `%tid`.
pub fn axes(special: &str) -> [String; 3] {
    ["x", "y", "z"].map(|axis| format!("{special}.{axis}"))
}

/// The functions of one of our own PTX files, marked as not the program's. Their own names get
/// a prefix, so that they hide none of its symbols.
pub fn library(text: &str) -> Vec<Item> {
    let mut module = warpguard_ptx::parse(text).expect("the library is valid PTX");
    for function in crate::extract::definitions_mut(&mut module) {
        *function = warpguard_ptx::analysis::flatten(function);
        warpguard_ptx::analysis::rename_locals(function, |_, _| Some(LIBRARY.into()), |_| {});
        for statement in function.body.iter_mut().flatten() {
            if let Statement::Instruction(instruction) = statement {
                instruction.line = 0;
            }
        }
    }
    module.items
}

/// Raises a module's target to sm_70, whose independent threads it takes to wait safely.
pub fn require_volta(module: &mut Module) {
    if module.architecture().is_none_or(|architecture| architecture < 70) {
        module.target = vec!["sm_70".to_owned()];
    }
    module.version = module.version.max((6, 3));
}

/// A function body under construction.
pub struct Code {
    /// Keeps the names of different passes apart.
    prefix: &'static str,
    statements: Vec<Statement>,
    registers: Vec<(Type, u32)>,
    labels: u32,
    /// The line that new instructions count as part of. Faults hit only those that have one.
    pub line: (u32, Option<SourceLine>),
}

impl Code {
    pub fn new(prefix: &'static str) -> Code {
        assert!(PREFIXES.contains(&prefix), "`{prefix}` must be reserved in `names::PREFIXES`");
        Code { prefix, statements: Vec::new(), registers: Vec::new(), labels: 0, line: (0, None) }
    }

    /// A new register.
    pub fn register(&mut self, ty: Type) -> String {
        let at = self.registers.iter().position(|(own, _)| *own == ty).unwrap_or_else(|| {
            self.registers.push((ty, 0));
            self.registers.len() - 1
        });
        self.registers[at].1 += 1;
        format!("{}{}", self.family(ty), self.registers[at].1 - 1)
    }

    fn family(&self, ty: Type) -> String {
        format!("%{}_{}_", self.prefix, ty.name())
    }

    /// A new label, to be [placed](Self::place).
    pub fn label(&mut self) -> String {
        self.labels += 1;
        format!("${}_{}", self.prefix, self.labels)
    }

    pub fn place(&mut self, label: &str) {
        self.statements.push(Statement::Label(label.to_owned()));
    }

    pub fn statement(&mut self, statement: Statement) {
        self.statements.push(statement);
    }

    pub fn push(&mut self, mut instruction: Instruction) {
        if instruction.line == 0 {
            (instruction.line, instruction.source) = self.line;
        }
        self.statements.push(Statement::Instruction(instruction));
    }

    pub fn guarded(&mut self, guard: Option<Guard>, instruction: Instruction) {
        self.push(Instruction { guard, ..instruction });
    }

    /// Emits `instruction` with a new register as its first operand, and gives that register.
    pub fn value(&mut self, ty: Type, mut instruction: Instruction) -> String {
        let register = self.register(ty);
        instruction.operands.insert(0, register.operand());
        self.push(instruction);
        register
    }

    /// A guard that holds when both do.
    pub fn both(&mut self, first: Option<Guard>, second: Option<Guard>) -> Option<Guard> {
        match (first, second) {
            (Some(a), Some(b)) => {
                when(&self.value(Type::Pred, op!("and.pred", condition(&a), condition(&b))))
            }
            (first, second) => first.or(second),
        }
    }

    /// Declares a register that has a name of its own.
    pub fn declare(&mut self, ty: Type, name: &str) {
        self.statement(Statement::Variable(Variable::scalar(Space::Reg, ty, name)));
    }

    /// `x + nx * (y + ny * z)` and `nx * ny * nz`, in 64 bits.
    pub fn linear(&mut self, index: [impl Arg; 3], size: [impl Arg; 3]) -> (String, String) {
        let [x, y, z] = index.map(|own| self.value(Type::B32, op!("mov.u32", own)));
        let [nx, ny, nz] = size.map(|own| self.value(Type::B32, op!("mov.u32", own)));
        let row = self.value(Type::B32, op!("mad.lo.u32", z, ny, y));
        let x = self.value(Type::B64, op!("cvt.u64.u32", x));
        let rows = self.value(Type::B32, op!("mul.lo.u32", ny, nz));
        let linear = self.value(Type::B64, op!("mad.wide.u32", row, nx, x));
        (linear, self.value(Type::B64, op!("mul.wide.u32", rows, nx)))
    }

    /// The type of a register that [`register`](Self::register) gave.
    pub fn type_of(&self, name: &str) -> Option<Type> {
        self.registers.iter().map(|(ty, _)| *ty).find(|ty| name.starts_with(&self.family(*ty)))
    }

    /// Declares a parameter for the next call, and stores `value` in it.
    pub fn argument(&mut self, ty: Type, value: impl Arg) -> Operand {
        let name = self.label();
        self.statement(Statement::Variable(Variable::scalar(Space::Param, ty, &name)));
        self.push(op!(format!("st.param.{}", ty.name()), Operand::address(&name, 0), value));
        Operand::Name(name)
    }

    /// Calls a function that returns 32 bits, and gives the address of those among the parameters.
    pub fn call_for_word(
        &mut self,
        guard: Option<Guard>,
        name: &str,
        arguments: Vec<Operand>,
    ) -> Operand {
        let result = self.label();
        self.statement(Statement::Variable(Variable::scalar(Space::Param, Type::B32, &result)));
        let operands = call_operands(vec![result.operand()], name, arguments);
        self.guarded(guard, Instruction::new("call", operands));
        Operand::address(result, 0)
    }

    /// The place of the next statement.
    pub fn mark(&self) -> usize {
        self.statements.len()
    }

    /// Puts all that follows `mark` into a block.
    pub fn enclose(&mut self, mark: usize) {
        let inner = self.statements.split_off(mark);
        self.statements.push(Statement::Block(inner));
    }

    /// The body, with the new registers declared.
    pub fn finish(mut self) -> Vec<Statement> {
        let declare = |&(ty, count): &(Type, u32)| {
            let family = Variable::scalar(Space::Reg, ty, self.family(ty));
            Statement::Variable(Variable { count: Some(count), ..family })
        };
        let mut body: Vec<Statement> = self.registers.iter().map(declare).collect();
        body.append(&mut self.statements);
        body
    }
}

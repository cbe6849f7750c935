//! What each PTX instruction means, as operations on virtual registers.
//!
//! A function here takes the modifiers and operands that it understands. Anything that is left
//! over refuses the kernel, so nothing is ever ignored by accident.

mod access;
mod atomic;
mod bits;
mod calls;
mod compare;
mod control;
mod convert;
mod emit;
mod float;
mod functions;
mod integer;
mod moves;
mod operands;
mod special;
mod tensor;

use crate::compile::{Pool, Symbols};
use crate::exec::Extensions;
use crate::program::{Op, Slot};
use std::collections::{HashMap, HashSet};
use warpguard_ptx::analysis::Declarations;
use warpguard_ptx::{Instruction, Opcode, Operand, Statement, Type};

/// The error says what is wrong with the instruction.
type Result<T = ()> = std::result::Result<T, String>;

/// One decoded function. Branch targets are indices into `code`, whose last operation doesn't fall
/// through.
#[derive(Default)]
pub struct Body {
    pub code: Vec<Op>,
    /// The indices of the operations that only copy a value.
    pub copies: Vec<usize>,
    /// Whether its result may depend on the order in which blocks run.
    pub ordered: bool,
    /// Whether it uses the shared memory that hardware reserves.
    pub uses_reserved: bool,
}

/// Turns the instructions of one function into operations.
struct Decoder<'a> {
    symbols: &'a Symbols,
    /// The function's index in `symbols`.
    function: usize,
    pool: &'a mut Pool,
    extensions: Extensions,
    declarations: Declarations<'a>,
    /// The names that any instruction reads.
    read: HashSet<&'a str>,
    registers: HashMap<String, Slot>,
    register_count: u32,
    labels: HashMap<&'a str, u32>,
    body: Body,

    instruction: &'a Instruction,
    /// The instruction's modifiers that are yet to be understood.
    modifiers: Vec<&'a str>,
    /// How many of its operands have been understood.
    operands_taken: usize,
    /// The instruction's predicate, as [`Op::predicate`] and [`Op::flip`] have it.
    predicate: (Slot, u32),
    /// The result of the latest operation, if it is in a temporary register.
    fresh: Option<Slot>,
}

pub fn decode(
    symbols: &Symbols,
    function: usize,
    pool: &mut Pool,
    extensions: Extensions,
) -> Result<Body> {
    let source = &symbols.functions[function].source;
    let end = Instruction { line: source.line, ..Instruction::new("ret", Vec::new()) };
    let labels = source.statements().filter_map(|statement| match statement {
        Statement::Label(name) => Some(name.as_str()),
        _ => None,
    });
    let mut decoder = Decoder {
        symbols,
        function,
        pool,
        extensions,
        declarations: Declarations::of(source),
        read: source.instructions().flat_map(names_used).collect(),
        registers: HashMap::new(),
        register_count: 0,
        labels: labels.zip(0..).collect(),
        body: Body::default(),
        instruction: &end,
        modifiers: Vec::new(),
        operands_taken: 0,
        predicate: (Slot::TRUE, 0),
        fresh: None,
    };
    decoder.prologue().map_err(|why| format!("PTX line {}: {why}", source.line))?;
    let mut places = Vec::new();
    for statement in source.statements() {
        match statement {
            Statement::Label(_) => places.push(decoder.body.code.len() as u32),
            Statement::Instruction(instruction) => decoder.decode(instruction)?,
            _ => {}
        }
    }
    decoder.decode(&end)?;
    for target in decoder.body.code.iter_mut().flat_map(Op::targets_mut) {
        *target = places[*target as usize];
    }
    Ok(decoder.body)
}

impl<'a> Decoder<'a> {
    fn decode(&mut self, instruction: &'a Instruction) -> Result {
        self.instruction = instruction;
        self.modifiers = instruction.modifiers.iter().map(String::as_str).collect();
        (self.operands_taken, self.fresh) = (0, None);
        let result = self.take_predicate().and_then(|()| self.dispatch()).and_then(|()| {
            if let Some(modifier) = self.modifiers.first() {
                Err(format!("`.{modifier}` isn't supported here"))
            } else if self.operands_taken < instruction.operands.len() {
                Err("it has too many operands".into())
            } else {
                Ok(())
            }
        });
        result.map_err(|why| {
            let text = instruction.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
            format!("PTX line {}: `{text}`: {why}", instruction.line)
        })
    }

    fn take_predicate(&mut self) -> Result {
        self.predicate = (Slot::TRUE, 0);
        if let Some(predicate) = &self.instruction.predicate {
            let mut slot = self.predicate(&predicate.register)?;
            let written = self.instruction.operands.first().map(Operand::names).unwrap_or_default();
            // The first result must not decide whether the second is written.
            if written.len() > 1 && written.contains(&predicate.register.as_str()) {
                slot = self.duplicate(slot);
            }
            (self.predicate, self.fresh) =
                ((slot, if predicate.negated { u32::MAX } else { 0 }), None);
        }
        Ok(())
    }

    fn dispatch(&mut self) -> Result {
        use Opcode::*;
        let opcode = self.instruction.opcode();
        let float = self.instruction.ty().is_some_and(Type::is_float);
        match opcode {
            Add | Sub | Mul | Mad | Fma | Div | Rcp | Sqrt if float => {
                self.float_arithmetic(opcode)
            }
            Abs | Neg | Copysign if float => self.float_sign(opcode),
            Min | Max if float => self.float_extreme(opcode),
            Rsqrt | Sin | Cos | Lg2 | Ex2 | Tanh => self.approximate(opcode),
            Add | Sub | Addc | Subc => self.add(opcode),
            Mul | Mad | Madc | Mul24 | Mad24 => self.multiply(opcode),
            Div | Rem => self.divide(opcode),
            Abs | Neg => self.integer_sign(opcode),
            Min | Max => self.integer_extreme(opcode),
            Sad => self.absolute_difference(),
            Dp2a | Dp4a => self.dot_product(opcode),
            And | Or | Xor | Not | Cnot => self.logic(opcode),
            Shl | Shr => self.shift(opcode),
            Shf => self.funnel_shift(),
            Popc | Clz | Brev | Bfind => self.count_bits(opcode),
            Bfe | Bfi | Bmsk | Szext | Fns => self.bit_field(opcode),
            Lop3 => self.lookup(),
            Prmt => self.permute(),
            Set | Setp => self.set(opcode),
            Selp | Slct => self.choose(opcode),
            Testp => self.classify(),
            Cvt => self.convert(),
            Mov => self.mov(),
            Cvta | Isspacep => self.address_space(opcode),
            Ld | Ldu => self.load(),
            St => self.store(),
            Atom | Red => self.atomic(opcode),
            Fence | Membar => self.fence(),
            Prefetch | Prefetchu | Createpolicy | Griddepcontrol | Pmevent => self.hint(opcode),
            Bra | Brx | Exit | Trap | Brkpt | Nanosleep => self.control(opcode),
            Call => self.call(),
            Ret => self.ret(),
            Bar | Barrier => self.barrier(),
            Vote | Shfl | Match | Redux | Elect => self.collective(opcode),
            Mma => self.multiply_tiles(),
            Wmma => {
                Err("a kernel's `wmma` is supported only if all of it is for f16, bf16 and tf32"
                    .into())
            }
            Activemask => self.active_mask(),
            _ => Err("the instruction isn't supported".into()),
        }
    }

    /// Takes the first modifier that `read` understands.
    fn take<T>(&mut self, read: impl Fn(&str) -> Option<T>) -> Option<T> {
        let at = self.modifiers.iter().position(|modifier| read(modifier).is_some())?;
        read(self.modifiers.remove(at))
    }

    /// Takes this modifier, and returns whether the instruction has it.
    fn flag(&mut self, name: &str) -> bool {
        self.optional(&[name]).is_some()
    }

    /// Takes one of these modifiers. `None` if the instruction has none of them.
    fn optional(&mut self, names: &[&str]) -> Option<&'a str> {
        let at = self.modifiers.iter().position(|modifier| names.contains(modifier))?;
        Some(self.modifiers.remove(at))
    }

    /// Takes one of these modifiers, which the instruction must have.
    fn required(&mut self, names: &[&str]) -> Result<&'a str> {
        self.optional(names)
            .ok_or_else(|| format!("it is supported only with .{}", names.join(", .")))
    }

    /// Takes the next type, which must be one of these.
    fn ty(&mut self, allowed: &[Type]) -> Result<Type> {
        let ty = self.take(Type::from_name).ok_or("it lacks a type")?;
        if !allowed.contains(&ty) {
            return Err(format!("`.{}` isn't supported here", ty.name()));
        }
        Ok(ty)
    }

    fn operand(&mut self, index: usize) -> Result<&'a Operand> {
        self.operands_taken = self.operands_taken.max(index + 1);
        self.instruction.operands.get(index).ok_or_else(|| "it has too few operands".into())
    }
}

/// The types of registers and memory that hold one number.
const SCALARS: &[Type] = {
    use Type::*;
    &[B8, B16, B32, B64, U8, U16, U32, U64, S8, S16, S32, S64, F32, F64]
};

/// The value of an integer of this type, whatever lies above its bits.
fn integer_value(ty: Type, bits: u64) -> i128 {
    let top = bits << (64 - ty.bits());
    if ty.is_signed() {
        (top as i64 >> (64 - ty.bits())).into()
    } else {
        (top >> (64 - ty.bits())).into()
    }
}

/// The nearest value that an integer type holds.
fn saturate(ty: Type, value: i128) -> u64 {
    let end = 1 << (ty.bits() - u32::from(ty.is_signed()));
    value.clamp(if ty.is_signed() { -end } else { 0 }, end - 1) as u64
}

/// The names in an instruction, except an atomic's result. That result is thus among a function's
/// names only if another instruction may read it.
fn names_used(instruction: &Instruction) -> impl Iterator<Item = &str> {
    let operands = instruction.operands.iter().skip((instruction.opcode() == Opcode::Atom).into());
    operands.flat_map(Operand::names)
}

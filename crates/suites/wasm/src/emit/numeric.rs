//! Arithmetic, comparisons and conversions. Every floating-point operation states its rounding
//! mode, which keeps `ptxas` from fusing it with another.

use super::Emitter;
use super::value::{Known, Storage, Value, float, signed, unsigned};
use crate::abi::Stop;
use warpguard_ir::Type::{B32, S32, S64, U32, U64};
use warpguard_ir::{Instruction, Opcode, Operand, ToOperand, Type, op};
use wasmparser::Operator::{self, *};

/// A value as the operand of a floating-point instruction, where a constant must be a float literal.
fn float_operand(value: Value) -> Operand {
    match value.as_constant() {
        Some(bits) if value.ty == B32 => Operand::F32(bits as u32),
        Some(bits) => Operand::F64(bits as u64),
        None => value.to_operand(),
    }
}

fn float_literal(number: f64, ty: Type) -> Operand {
    if ty == B32 { Operand::F32((number as f32).to_bits()) } else { Operand::F64(number.to_bits()) }
}

/// The sign bit of a type, sign-extended. It is also the lowest signed integer.
fn sign_bit(ty: Type) -> i64 {
    i64::MIN >> (64 - ty.bits())
}

/// The instruction for a binary operator that PTX has an exact match for, without its result operand.
fn direct_binary(operator: &Operator, a: Value, b: Value) -> Option<Instruction> {
    let (ty, float_a, float_b) = (a.ty, float_operand(a), float_operand(b));
    Some(match operator {
        I32Add | I64Add => op!(Add[signed(ty)], a, b),
        I32Sub | I64Sub => op!(Sub[signed(ty)], a, b),
        I32Mul | I64Mul => op!(Mul.Lo[signed(ty)], a, b),
        I32And | I64And => op!(And[ty], a, b),
        I32Or | I64Or => op!(Or[ty], a, b),
        I32Xor | I64Xor => op!(Xor[ty], a, b),
        F32Add | F64Add => op!(Add.Rn[float(ty)], float_a, float_b),
        F32Sub | F64Sub => op!(Sub.Rn[float(ty)], float_a, float_b),
        F32Mul | F64Mul => op!(Mul.Rn[float(ty)], float_a, float_b),
        F32Div | F64Div => op!(Div.Rn[float(ty)], float_a, float_b),
        I32Eq | I64Eq => op!(Setp.Eq[ty], a, b),
        I32Ne | I64Ne => op!(Setp.Ne[ty], a, b),
        I32LtS | I64LtS => op!(Setp.Lt[signed(ty)], a, b),
        I32LtU | I64LtU => op!(Setp.Lt[unsigned(ty)], a, b),
        I32GtS | I64GtS => op!(Setp.Gt[signed(ty)], a, b),
        I32GtU | I64GtU => op!(Setp.Gt[unsigned(ty)], a, b),
        I32LeS | I64LeS => op!(Setp.Le[signed(ty)], a, b),
        I32LeU | I64LeU => op!(Setp.Le[unsigned(ty)], a, b),
        I32GeS | I64GeS => op!(Setp.Ge[signed(ty)], a, b),
        I32GeU | I64GeU => op!(Setp.Ge[unsigned(ty)], a, b),
        F32Eq | F64Eq => op!(Setp.Eq[float(ty)], float_a, float_b),
        F32Ne | F64Ne => op!(Setp.Neu[float(ty)], float_a, float_b),
        F32Lt | F64Lt => op!(Setp.Lt[float(ty)], float_a, float_b),
        F32Gt | F64Gt => op!(Setp.Gt[float(ty)], float_a, float_b),
        F32Le | F64Le => op!(Setp.Le[float(ty)], float_a, float_b),
        F32Ge | F64Ge => op!(Setp.Ge[float(ty)], float_a, float_b),
        _ => return None,
    })
}

/// The instruction for a unary operator that PTX has an exact match for, without any operands.
/// `ty` is the type of its input.
fn direct_unary(operator: &Operator, ty: Type) -> Option<Instruction> {
    Some(match operator {
        F32Sqrt | F64Sqrt => op!(Sqrt.Rn[float(ty)]),
        F32Ceil | F64Ceil => op!(Cvt.Rpi[float(ty)][float(ty)]),
        F32Floor | F64Floor => op!(Cvt.Rmi[float(ty)][float(ty)]),
        F32Trunc | F64Trunc => op!(Cvt.Rzi[float(ty)][float(ty)]),
        F32Nearest | F64Nearest => op!(Cvt.Rni[float(ty)][float(ty)]),
        F32DemoteF64 => op!(Cvt.Rn.F32.F64),
        F64PromoteF32 => op!(Cvt.F64.F32),
        F32ConvertI32S | F32ConvertI64S => op!(Cvt.Rn.F32[signed(ty)]),
        F32ConvertI32U | F32ConvertI64U => op!(Cvt.Rn.F32[unsigned(ty)]),
        F64ConvertI32S | F64ConvertI64S => op!(Cvt.Rn.F64[signed(ty)]),
        F64ConvertI32U | F64ConvertI64U => op!(Cvt.Rn.F64[unsigned(ty)]),
        I32WrapI64 => op!(Cvt.U32.U64),
        I64ExtendI32U => op!(Cvt.U64.U32),
        I64ExtendI32S | I64Extend32S => op!(Cvt.S64.S32),
        I32Extend8S | I64Extend8S => op!(Cvt[signed(ty)].S8),
        I32Extend16S | I64Extend16S => op!(Cvt[signed(ty)].S16),
        _ => return None,
    })
}

/// What a conversion to an integer does with a float that is NaN or out of range.
#[derive(Clone, Copy, PartialEq)]
enum OutOfRange {
    Stop,
    Saturate,
}

/// For a conversion of a float to an integer: the integer's type, and how it treats overflow.
fn decode_truncation(operator: &Operator) -> Option<(Type, OutOfRange)> {
    Some(match operator {
        I32TruncF32S | I32TruncF64S => (S32, OutOfRange::Stop),
        I32TruncF32U | I32TruncF64U => (U32, OutOfRange::Stop),
        I64TruncF32S | I64TruncF64S => (S64, OutOfRange::Stop),
        I64TruncF32U | I64TruncF64U => (U64, OutOfRange::Stop),
        I32TruncSatF32S | I32TruncSatF64S => (S32, OutOfRange::Saturate),
        I32TruncSatF32U | I32TruncSatF64U => (U32, OutOfRange::Saturate),
        I64TruncSatF32S | I64TruncSatF64S => (S64, OutOfRange::Saturate),
        I64TruncSatF32U | I64TruncSatF64U => (U64, OutOfRange::Saturate),
        _ => return None,
    })
}

impl Emitter<'_> {
    /// Translates a numeric operator. Returns false for any other.
    pub(super) fn numeric(&mut self, operator: &Operator) -> bool {
        let result = if matches!(operator, I32Eqz) {
            let test = self.pop_test();
            Some(self.compare(op!(Not.Pred, test)))
        } else {
            let last = self.pop();
            self.unary(operator, last).or_else(|| {
                let first = self.pop();
                self.binary(operator, first, last)
            })
        };
        self.stack.extend(result);
        result.is_some()
    }

    /// Emits an instruction whose result is a predicate, which stands for the `i32` 0 or 1.
    fn compare(&mut self, instruction: Instruction) -> Value {
        Value::new(B32, Storage::Predicate(self.code.compute(instruction)))
    }

    fn unary(&mut self, operator: &Operator, value: Value) -> Option<Value> {
        let ty = value.ty;
        if let Some(mut instruction) = direct_unary(operator, ty) {
            let value = if value.as_constant().is_some() { self.copy(value) } else { value };
            instruction.operands.push(value.to_operand());
            return Some(self.compute(instruction));
        }
        if let Some((integer, out_of_range)) = decode_truncation(operator) {
            return Some(self.truncate(value, integer, out_of_range));
        }
        let count_bits = match operator {
            I32Clz | I64Clz => op!(Clz[ty], value),
            I32Ctz | I64Ctz => op!(Clz[ty], self.code.compute(op!(Brev[ty], value))),
            I32Popcnt | I64Popcnt => op!(Popc[ty], value),
            I64Eqz => return Some(self.compare(op!(Setp.Eq.B64, value, 0))),
            F32Abs | F64Abs => return Some(self.compute(op!(And[ty], value, !sign_bit(ty)))),
            F32Neg | F64Neg => return Some(self.compute(op!(Xor[ty], value, sign_bit(ty)))),
            I32ReinterpretF32 | I64ReinterpretF64 | F32ReinterpretI32 | F64ReinterpretI64 => {
                return Some(value);
            }
            _ => return None,
        };
        let count = self.compute(count_bits);
        Some(self.resize(count, ty))
    }

    fn binary(&mut self, operator: &Operator, a: Value, b: Value) -> Option<Value> {
        if matches!(operator, I32Sub)
            && let Some(frame) = self.allocate_frame(a, b)
        {
            return Some(frame);
        }
        if let Some(instruction) = direct_binary(operator, a, b) {
            return Some(match instruction.opcode {
                Opcode::Setp => self.compare(instruction),
                _ => Value { known: self.classify(operator, a, b), ..self.compute(instruction) },
            });
        }
        let ty = a.ty;
        let instruction = match operator {
            I32Shl | I64Shl => op!(Shl[ty], a, self.shift_count(b)),
            I32ShrS | I64ShrS => op!(Shr[signed(ty)], a, self.shift_count(b)),
            I32ShrU | I64ShrU => op!(Shr[unsigned(ty)], a, self.shift_count(b)),
            I32Rotl => op!(Shf.L.Wrap.B32, a, a, self.shift_count(b)),
            I32Rotr => op!(Shf.R.Wrap.B32, a, a, self.shift_count(b)),
            I64Rotl | I64Rotr => {
                let count = self.shift_count(b);
                let rest = self.compute(op!(Sub.S32, 64, count));
                let (left, right) =
                    if matches!(operator, I64Rotl) { (count, rest) } else { (rest, count) };
                let high = self.code.compute(op!(Shl.B64, a, left));
                op!(Or.B64, high, self.code.compute(op!(Shr.U64, a, right)))
            }
            I32DivS | I64DivS => self.divide(Opcode::Div, signed(ty), a, b),
            I32DivU | I64DivU => self.divide(Opcode::Div, unsigned(ty), a, b),
            I32RemS | I64RemS => self.divide(Opcode::Rem, signed(ty), a, b),
            I32RemU | I64RemU => self.divide(Opcode::Rem, unsigned(ty), a, b),
            F32Min | F64Min => self.min_or_max(Opcode::Min, a, b),
            F32Max | F64Max => self.min_or_max(Opcode::Max, a, b),
            F32Copysign | F64Copysign => {
                let magnitude = self.code.compute(op!(And[ty], a, !sign_bit(ty)));
                let sign = self.code.compute(op!(And[ty], b, sign_bit(ty)));
                op!(Or[ty], magnitude, sign)
            }
            _ => return None,
        };
        Some(Value { known: Known::Derived, ..self.compute(instruction) })
    }

    /// What is known about the result of an arithmetic operator, should it be used as an address.
    fn classify(&self, operator: &Operator, a: Value, b: Value) -> Known {
        let layout = &self.program.layout;
        let constants = i64::from(layout.readable)..layout.writable.into();
        let adds_table = b.as_constant().is_some_and(|address| constants.contains(&address));
        match operator {
            I32Add if adds_table => Known::Table,
            I32Add | I32Sub if a.known != Known::Derived && b.known != Known::Derived => {
                Known::Nothing
            }
            _ => Known::Derived,
        }
    }

    /// Takes a shift count modulo the width, as WebAssembly does. PTX would clamp it.
    fn shift_count(&mut self, count: Value) -> Value {
        let mask = i64::from(count.ty.bits() - 1);
        if let Some(count) = count.as_constant() {
            return Value::constant(B32, count & mask);
        }
        let count = self.resize(count, B32);
        self.compute(op!(And.B32, count, mask))
    }

    /// WebAssembly's result is NaN if either operand is, while PTX's is the other operand.
    fn min_or_max(&mut self, opcode: Opcode, a: Value, b: Value) -> Instruction {
        let (ty, a, b) = (a.ty, float_operand(a), float_operand(b));
        let chosen = self.code.compute(op!([opcode][float(ty)], a, b));
        let are_numbers = self.code.compute(op!(Setp.Num[float(ty)], a, b));
        op!(Selp[float(ty)], chosen, float_literal(f64::NAN, ty), are_numbers)
    }

    /// Emits the checks of a division or a remainder, and returns the instruction that computes it.
    fn divide(&mut self, opcode: Opcode, ty: Type, dividend: Value, divisor: Value) -> Instruction {
        if divisor.as_constant().is_some_and(|divisor| divisor != 0 && divisor != -1) {
            return op!([opcode][ty], dividend, divisor);
        }
        let (bits, mut divisor) = (dividend.ty, self.copy(divisor));
        self.stop_if(op!(Setp.Eq[bits], divisor, 0), Stop::DivisionByZero);
        if ty.is_signed() {
            let is_minus_one = self.code.compute(op!(Setp.Eq[bits], divisor, -1));
            if opcode == Opcode::Div {
                let overflows = op!(Setp.Eq.And[bits], dividend, sign_bit(bits), is_minus_one);
                self.stop_if(overflows, Stop::DivisionOverflow);
            } else {
                // Dividing by 1 gives the same remainder as dividing by -1, and can't overflow.
                divisor = self.compute(op!(Selp[bits], 1, divisor, is_minus_one));
            }
        }
        op!([opcode][ty], dividend, divisor)
    }

    /// Converts a float to the type `integer`, rounding towards zero.
    fn truncate(&mut self, value: Value, integer: Type, out_of_range: OutOfRange) -> Value {
        let (ty, value) = (value.ty, self.copy(value));
        if out_of_range == OutOfRange::Stop {
            let whole = self.code.compute(op!(Cvt.Rzi[float(ty)][float(ty)], value));
            let high = 2f64.powi((integer.bits() - u32::from(integer.is_signed())) as i32);
            let low = float_literal(if integer.is_signed() { -high } else { 0.0 }, ty);
            let is_too_low = self.code.compute(op!(Setp.Ltu[float(ty)], whole, low));
            let fails = op!(Setp.Geu.Or[float(ty)], whole, float_literal(high, ty), is_too_low);
            self.stop_if(fails, Stop::Conversion);
        }
        let converted = self.code.compute(op!(Cvt.Rzi[integer][float(ty)], value));
        // WebAssembly converts NaN to 0, but the hardware converts some NaNs to the lowest integer.
        let is_number = self.code.compute(op!(Setp.Num[float(ty)], value, value));
        self.compute(op!(Selp[converted.ty], converted, 0, is_number))
    }
}

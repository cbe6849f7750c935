//! Arithmetic, comparisons and conversions. Every float operation names its rounding, so that
//! `ptxas` fuses none.

use super::{Emitter, Known, Value, sized};
use crate::abi::Stop;
use warpguard_passes::op;
use warpguard_ptx::Type::{B32, B64, Pred};
use warpguard_ptx::{Instruction, Operand, Type};
use wasmparser::Operator::{self, *};

/// A constant has to be written as a float.
fn float(value: &Value) -> Operand {
    match value.constant() {
        Some(bits) if value.ty == B32 => Operand::F32(bits as u32),
        Some(bits) => Operand::F64(bits as u64),
        None => value.operand.clone(),
    }
}

fn float_of(number: f64, ty: Type) -> Operand {
    if ty == B32 { Operand::F32((number as f32).to_bits()) } else { Operand::F64(number.to_bits()) }
}

/// The lowest signed number, which is also the sign bit.
fn lowest(ty: Type) -> i64 {
    i64::MIN >> (64 - ty.bits())
}

/// The mnemonic of an operation with two operands of one type, less its width.
fn plain(operator: &Operator) -> Option<&'static str> {
    Some(match operator {
        I32Add | I64Add => "add.s",
        I32Sub | I64Sub => "sub.s",
        I32Mul | I64Mul => "mul.lo.s",
        I32And | I64And => "and.b",
        I32Or | I64Or => "or.b",
        I32Xor | I64Xor => "xor.b",
        F32Add | F64Add => "add.rn.f",
        F32Sub | F64Sub => "sub.rn.f",
        F32Mul | F64Mul => "mul.rn.f",
        F32Div | F64Div => "div.rn.f",
        I32Eq | I64Eq => "setp.eq.b",
        I32Ne | I64Ne => "setp.ne.b",
        I32LtS | I64LtS => "setp.lt.s",
        I32LtU | I64LtU => "setp.lt.u",
        I32GtS | I64GtS => "setp.gt.s",
        I32GtU | I64GtU => "setp.gt.u",
        I32LeS | I64LeS => "setp.le.s",
        I32LeU | I64LeU => "setp.le.u",
        I32GeS | I64GeS => "setp.ge.s",
        I32GeU | I64GeU => "setp.ge.u",
        F32Eq | F64Eq => "setp.eq.f",
        F32Ne | F64Ne => "setp.neu.f",
        F32Lt | F64Lt => "setp.lt.f",
        F32Gt | F64Gt => "setp.gt.f",
        F32Le | F64Le => "setp.le.f",
        F32Ge | F64Ge => "setp.ge.f",
        _ => return None,
    })
}

/// The mnemonic of an operation with one operand, and the width of its result.
fn unary(operator: &Operator) -> Option<(&'static str, Type)> {
    Some(match operator {
        F32Sqrt => ("sqrt.rn.f32", B32),
        F64Sqrt => ("sqrt.rn.f64", B64),
        F32Ceil => ("cvt.rpi.f32.f32", B32),
        F64Ceil => ("cvt.rpi.f64.f64", B64),
        F32Floor => ("cvt.rmi.f32.f32", B32),
        F64Floor => ("cvt.rmi.f64.f64", B64),
        F32Trunc => ("cvt.rzi.f32.f32", B32),
        F64Trunc => ("cvt.rzi.f64.f64", B64),
        F32Nearest => ("cvt.rni.f32.f32", B32),
        F64Nearest => ("cvt.rni.f64.f64", B64),
        F32DemoteF64 => ("cvt.rn.f32.f64", B32),
        F64PromoteF32 => ("cvt.f64.f32", B64),
        F32ConvertI32S => ("cvt.rn.f32.s32", B32),
        F32ConvertI32U => ("cvt.rn.f32.u32", B32),
        F32ConvertI64S => ("cvt.rn.f32.s64", B32),
        F32ConvertI64U => ("cvt.rn.f32.u64", B32),
        F64ConvertI32S => ("cvt.rn.f64.s32", B64),
        F64ConvertI32U => ("cvt.rn.f64.u32", B64),
        F64ConvertI64S => ("cvt.rn.f64.s64", B64),
        F64ConvertI64U => ("cvt.rn.f64.u64", B64),
        I32WrapI64 => ("cvt.u32.u64", B32),
        I64ExtendI32U => ("cvt.u64.u32", B64),
        I64ExtendI32S | I64Extend32S => ("cvt.s64.s32", B64),
        I32Extend8S => ("cvt.s32.s8", B32),
        I32Extend16S => ("cvt.s32.s16", B32),
        I64Extend8S => ("cvt.s64.s8", B64),
        I64Extend16S => ("cvt.s64.s16", B64),
        _ => return None,
    })
}

/// For a float's truncation: the result's width, and whether it is signed, and saturates.
fn truncation(operator: &Operator) -> Option<(Type, bool, bool)> {
    Some(match operator {
        I32TruncF32S | I32TruncF64S => (B32, true, false),
        I32TruncF32U | I32TruncF64U => (B32, false, false),
        I64TruncF32S | I64TruncF64S => (B64, true, false),
        I64TruncF32U | I64TruncF64U => (B64, false, false),
        I32TruncSatF32S | I32TruncSatF64S => (B32, true, true),
        I32TruncSatF32U | I32TruncSatF64U => (B32, false, true),
        I64TruncSatF32S | I64TruncSatF64S => (B64, true, true),
        I64TruncSatF32U | I64TruncSatF64U => (B64, false, true),
        _ => return None,
    })
}

impl Emitter<'_> {
    pub(super) fn numeric(&mut self, operator: &Operator) -> bool {
        let value = match operator {
            I32Eqz => {
                let test = self.pop_test();
                self.test(op!("not.pred", test))
            }
            _ => {
                let last = self.pop();
                match self.of_one(operator, &last) {
                    Some(value) => value,
                    None => {
                        let first = self.pop();
                        let Some(value) = self.of_two(operator, &first, &last) else {
                            return false;
                        };
                        value
                    }
                }
            }
        };
        self.stack.push(value);
        true
    }

    fn test(&mut self, instruction: Instruction) -> Value {
        Value { known: Known::Test, ..Value::new(B32, self.code.value(Pred, instruction)) }
    }

    fn of_one(&mut self, operator: &Operator, value: &Value) -> Option<Value> {
        let (ty, a) = (value.ty, &value.operand);
        if let Some((mnemonic, result)) = unary(operator) {
            let value = if value.constant().is_some() { &self.copy(value) } else { value };
            return Some(self.compute(result, op!(mnemonic, value.operand)));
        }
        if let Some((result, signed, saturates)) = truncation(operator) {
            return Some(self.truncate(value, result, signed, saturates));
        }
        let count = match operator {
            I32Clz | I64Clz => op!(sized("clz.b", ty), a),
            I32Ctz | I64Ctz => {
                op!(sized("clz.b", ty), self.code.value(ty, op!(sized("brev.b", ty), a)))
            }
            I32Popcnt | I64Popcnt => op!(sized("popc.b", ty), a),
            I64Eqz => return Some(self.test(op!("setp.eq.b64", a, 0))),
            F32Abs | F64Abs => {
                return Some(self.compute(ty, op!(sized("and.b", ty), a, !lowest(ty))));
            }
            F32Neg | F64Neg => {
                return Some(self.compute(ty, op!(sized("xor.b", ty), a, lowest(ty))));
            }
            I32ReinterpretF32 | I64ReinterpretF64 | F32ReinterpretI32 | F64ReinterpretI64 => {
                return Some(value.clone());
            }
            _ => return None,
        };
        let count = self.compute(B32, count);
        Some(self.resize(&count, ty))
    }

    fn of_two(&mut self, operator: &Operator, first: &Value, last: &Value) -> Option<Value> {
        if let Some(frame) = matches!(operator, I32Sub).then(|| self.frame(first, last)).flatten() {
            return Some(frame);
        }
        let (ty, a, b) = (first.ty, &first.operand, &last.operand);
        if let Some(mnemonic) = plain(operator) {
            let instruction = match mnemonic.ends_with(".f") {
                true => op!(sized(mnemonic, ty), float(first), float(last)),
                false => op!(sized(mnemonic, ty), a, b),
            };
            if mnemonic.starts_with("setp") {
                return Some(self.test(instruction));
            }
            let constants =
                i64::from(self.program.layout.readable)..self.program.layout.writable.into();
            let is_table = matches!(operator, I32Add)
                && last.constant().is_some_and(|number| constants.contains(&number));
            let is_sum = matches!(operator, I32Add | I32Sub)
                && [first, last].iter().all(|value| value.known != Known::Derived);
            let known = match () {
                () if is_table => Known::Table,
                () if is_sum => Known::Nothing,
                () => Known::Derived,
            };
            return Some(Value { known, ..self.compute(ty, instruction) });
        }
        let instruction = match operator {
            I32Shl | I64Shl => op!(sized("shl.b", ty), a, self.amount(last)),
            I32ShrS | I64ShrS => op!(sized("shr.s", ty), a, self.amount(last)),
            I32ShrU | I64ShrU => op!(sized("shr.u", ty), a, self.amount(last)),
            I32Rotl => op!("shf.l.wrap.b32", a, a, self.amount(last)),
            I32Rotr => op!("shf.r.wrap.b32", a, a, self.amount(last)),
            I64Rotl | I64Rotr => {
                let amount = self.amount(last);
                let rest = Operand::Name(self.code.value(B32, op!("sub.s32", 64, amount)));
                let (left, right) =
                    if matches!(operator, I64Rotl) { (amount, rest) } else { (rest, amount) };
                let high = self.code.value(B64, op!("shl.b64", a, left));
                op!("or.b64", high, self.code.value(B64, op!("shr.u64", a, right)))
            }
            I32DivS | I64DivS => self.divide("div.s", first, last),
            I32DivU | I64DivU => self.divide("div.u", first, last),
            I32RemS | I64RemS => self.divide("rem.s", first, last),
            I32RemU | I64RemU => self.divide("rem.u", first, last),
            F32Min | F64Min | F32Max | F64Max => {
                let name = if matches!(operator, F32Min | F64Min) { "min.f" } else { "max.f" };
                let (a, b) = (float(first), float(last));
                let chosen = self.code.value(ty, op!(sized(name, ty), a, b));
                let ordered = self.code.value(Pred, op!(sized("setp.num.f", ty), a, b));
                op!(sized("selp.f", ty), chosen, float_of(f64::NAN, ty), ordered)
            }
            F32Copysign | F64Copysign => {
                let size = self.code.value(ty, op!(sized("and.b", ty), a, !lowest(ty)));
                let sign = self.code.value(ty, op!(sized("and.b", ty), b, lowest(ty)));
                op!(sized("or.b", ty), size, sign)
            }
            _ => return None,
        };
        Some(Value { known: Known::Derived, ..self.compute(ty, instruction) })
    }

    /// A shift's count wraps around, where PTX would clamp it.
    fn amount(&mut self, count: &Value) -> Operand {
        let mask = i64::from(count.ty.bits() - 1);
        if let Some(count) = count.constant() {
            return Operand::Int(count & mask);
        }
        let count = self.resize(count, B32);
        self.compute(B32, op!("and.b32", count.operand, mask)).operand
    }

    fn divide(&mut self, mnemonic: &str, first: &Value, last: &Value) -> Instruction {
        let (ty, a) = (first.ty, &first.operand);
        if last.constant().is_some_and(|divisor| divisor != 0 && divisor != -1) {
            return op!(sized(mnemonic, ty), a, last.operand);
        }
        let mut b = self.copy(last).operand;
        self.stop_if(op!(sized("setp.eq.b", ty), b, 0), Stop::DivisionByZero);
        if mnemonic.ends_with(".s") {
            let minus_one = self.code.value(Pred, op!(sized("setp.eq.b", ty), b, -1));
            if mnemonic == "div.s" {
                let test = op!(sized("setp.eq.and.b", ty), a, lowest(ty), minus_one);
                self.stop_if(test, Stop::DivisionOverflow);
            } else {
                b = self.compute(ty, op!(sized("selp.b", ty), 1, b, minus_one)).operand;
            }
        }
        op!(sized(mnemonic, ty), a, b)
    }

    fn truncate(&mut self, value: &Value, result: Type, signed: bool, saturates: bool) -> Value {
        let (ty, a) = (value.ty, self.copy(value).operand);
        if !saturates {
            let whole = self.code.value(ty, op!(format!("cvt.rzi.f{0}.f{0}", ty.bits()), a));
            let high = 2f64.powi((result.bits() - u32::from(signed)) as i32);
            let low = float_of(if signed { -high } else { 0.0 }, ty);
            let under = self.code.value(Pred, op!(sized("setp.ltu.f", ty), whole, low));
            let test = op!(sized("setp.geu.or.f", ty), whole, float_of(high, ty), under);
            self.stop_if(test, Stop::Conversion);
        }
        let kind = if signed { 's' } else { 'u' };
        let number = self
            .code
            .value(result, op!(format!("cvt.rzi.{kind}{}.f{}", result.bits(), ty.bits()), a));
        // Hardware turns some NaNs into the lowest number.
        let ordered = self.code.value(Pred, op!(sized("setp.num.f", ty), a, a));
        self.compute(result, op!(sized("selp.b", result), number, 0, ordered))
    }
}

//! Counts fault sites, and corrupts a value at the chosen one.

use super::abi::{Order, Slot};
use super::emitter::{Emitter, state::*};
use super::sites::{Site, Value};
use crate::Refusal;
use crate::build::{condition, op, when};
use warpguard_ptx::{Guard, Instruction, Type};

/// The site at which this function has fired the fault, plus 1. A store at each site would take
/// `ptxas` three times as long, so the proof waits in registers.
const SITE: &str = "%wg_site";
const WIDTHS: [Type; 3] = [Type::B16, Type::B32, Type::B64];
/// The table of `a & b ^ c`.
pub const AND_XOR: u32 = 0xF0 & 0xCC ^ 0xAA;

/// The value before the fault, if it has this width; else 0.
pub fn before(ty: Type) -> String {
    format!("%wg_before_{}", ty.name())
}

impl Emitter<'_, '_> {
    pub fn declare_proof(&mut self) {
        let all = WIDTHS.map(|ty| (before(ty), ty)).into_iter().chain([(SITE.into(), Type::B32)]);
        for (name, ty) in all.filter(|_| self.shared.options.sites.is_some()) {
            self.code.declare(ty, &name);
            self.code.push(op!(format!("mov.{}", ty.name()), name, 0));
        }
    }

    /// Reports the fault, if it has fired here. It comes wherever a thread may leave the function.
    pub fn report_proof(&mut self) {
        if self.shared.options.sites.is_none() {
            return;
        }
        let fired = self.code.value(Type::Pred, op!("setp.ne.u32", SITE, 0));
        let mut value = before(Type::B64);
        for ty in [Type::B16, Type::B32] {
            let wide =
                self.code.value(Type::B64, op!(format!("cvt.u64.u{}", ty.bits()), before(ty)));
            value = self.code.value(Type::B64, op!("or.b64", value, wide));
        }
        if self.faults_last() {
            self.report_lasting_site(&fired, SITE);
        } else {
            self.code.guarded(when(&fired), op!("st.global.u32", Self::control(Slot::Site), SITE));
        }
        self.code.guarded(when(&fired), op!("st.global.u64", Self::control(Slot::Before), value));
    }

    /// Makes `instruction`, where `guard` let it run, a site at which one of `values` may be hit.
    pub fn hook(
        &mut self,
        instruction: &Instruction,
        guard: &Option<Guard>,
        values: &[Value],
    ) -> Result<(), Refusal> {
        if values.is_empty() {
            return Ok(());
        }
        let hit = self.count_site(instruction, guard, values.iter().map(|own| own.1).collect());
        if let [value] = values {
            return self.corrupt(&hit, value, instruction);
        }
        let pick = self.order(Order::Pick, Type::B32);
        let pick = self.code.value(Type::B32, op!("rem.u32", pick, values.len()));
        values.iter().enumerate().try_for_each(|(index, value)| {
            let picked = self.code.value(Type::Pred, op!("setp.eq.and.u32", pick, index, hit));
            self.corrupt(&picked, value, instruction)
        })
    }

    /// Gives whether the fault fires at this site.
    pub fn count_site(
        &mut self,
        instruction: &Instruction,
        guard: &Option<Guard>,
        widths: Vec<u32>,
    ) -> String {
        let module = self.shared.module;
        let source =
            instruction.source.and_then(|at| Some((module.source_file(at.file)?, at.line)));
        let site =
            Site { line: instruction.line, instruction: instruction.mnemonic(), source, widths };
        let here = if self.faults_last() {
            self.meet_opcode(site.opcode(), guard)
        } else {
            self.code.guarded(guard.clone(), op!("add.s64", COUNT, COUNT, 1));
            COUNT.to_owned()
        };
        self.shared.sites.push(site);
        let hit = match guard {
            Some(guard) => op!("setp.eq.and.s64", here, TARGET, condition(guard)),
            None => op!("setp.eq.s64", here, TARGET),
        };
        let hit = self.code.value(Type::Pred, hit);
        self.code.guarded(when(&hit), op!("mov.b32", SITE, self.shared.sites.len()));
        hit
    }

    fn corrupt(
        &mut self,
        hit: &str,
        (name, width): &Value,
        instruction: &Instruction,
    ) -> Result<(), Refusal> {
        let (ty, flip) = match width {
            1 => (Type::B32, Order::Flip1),
            16 => (Type::B16, Order::Flip16),
            32 => (Type::B32, Order::Flip32),
            64 => (Type::B64, Order::Flip64),
            _ => return Err(Refusal::of(instruction, "writes an 8-bit register")),
        };
        let value = if *width == 1 {
            self.code.value(ty, op!("selp.b32", 1, 0, name))
        } else {
            name.clone()
        };
        let (keep, flip) = (Order::Keep.register(ty), flip.register(ty));
        let bits = ty.bits();
        self.code.guarded(when(hit), op!(format!("mov.b{bits}"), before(ty), value));
        if bits == 32 {
            self.code.guarded(when(hit), op!("lop3.b32", value, value, keep, flip, AND_XOR));
        } else {
            self.code.guarded(when(hit), op!(format!("and.b{bits}"), value, value, keep));
            self.code.guarded(when(hit), op!(format!("xor.b{bits}"), value, value, flip));
        }
        if *width == 1 {
            self.code.guarded(when(hit), op!("setp.ne.u32", name, value, 0));
        }
        Ok(())
    }
}

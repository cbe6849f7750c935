//! How a thread ends: the code that each function shares for reporting why.

use super::{AT, Emitter, FUEL, OK, Value, memory};
use crate::abi::Stop;
use std::collections::BTreeMap;
use warpguard_passes::build::{Arg, when};
use warpguard_passes::op;
use warpguard_ptx::{Instruction, Operand, Type};

/// The steps that a case has, after it has stopped, for saving its buffered output.
const SAVING_STEPS: u32 = 1 << 25;

/// The ways in which one function can stop.
#[derive(Default)]
pub(super) struct Stops {
    labels: BTreeMap<Stop, String>,
    /// The label of the report, and the registers for its reason and its detail.
    report: Option<[String; 3]>,
}

impl Emitter<'_> {
    /// Where to go to stop for this reason. An earlier failed access takes its place.
    pub(super) fn stop_label(&mut self, why: Stop) -> String {
        self.stops.labels.entry(why).or_insert_with(|| self.code.label()).clone()
    }

    pub(super) fn stop_if(&mut self, test: Instruction, why: Stop) {
        let (test, label) = (self.code.value(Type::Pred, test), self.stop_label(why));
        self.code.guarded(when(&test), op!("bra", label));
    }

    /// Ends the thread for a reason that the program gives.
    pub(super) fn stop(&mut self, why: &Value, detail: &Value) {
        if why.constant() == Some(Stop::Exit as i64) {
            self.write_header(&why.operand, &detail.operand);
            return self.code.push(op!("exit"));
        }
        self.go_to_report(&why.operand, &detail.operand);
    }

    fn go_to_report(&mut self, why: impl Arg, detail: impl Arg) {
        let code = &mut self.code;
        let new = || [code.label(), code.register(Type::B32), code.register(Type::B32)];
        let [label, why_register, detail_register] =
            self.stops.report.get_or_insert_with(new).clone();
        self.code.push(op!("mov.b32", why_register, why));
        self.code.push(op!("mov.b32", detail_register, detail));
        self.code.push(op!("bra", label));
    }

    fn write_header(&mut self, why: impl Arg, detail: impl Arg) {
        let address = self.code.value(Type::B32, op!("add.s32", AT, self.program.layout.readable));
        let why = self.code.value(Type::B32, op!("selp.b32", why, Stop::Access as u32, OK));
        let detail = self.code.value(Type::B32, op!("selp.b32", detail, address, OK));
        self.describe_stop(&why, &detail);
        let function = self.code.value(Type::B32, op!("mov.b32", self.function));
        let (slot, written) = (self.state("$slot"), self.state("$written"));
        let words = vec![why.operand(), detail.operand(), function.operand(), written.operand];
        self.code.push(op!(
            "st.global.v4.b32",
            memory::at(&slot.operand, 0),
            Operand::Vector(words)
        ));
    }

    pub(super) fn place_stops(&mut self) {
        for (stop, label) in std::mem::take(&mut self.stops.labels) {
            self.code.place(&label);
            self.go_to_report(stop as u32, 0);
        }
        let Some([label, why, detail]) = self.stops.report.take() else { return };
        self.code.place(&label);
        // Where saving the output fails, the header already has the case's own reason.
        if self.program.save_output != Some(self.function) {
            self.write_header(why, detail);
            if let Some(save_output) = self.program.save_output {
                let fuel = self.fuel_type();
                self.assign(&Value::new(fuel, FUEL), &Value::new(fuel, SAVING_STEPS));
                self.call_out(save_output, Vec::new());
            }
        }
        self.code.push(op!("exit"));
    }
}

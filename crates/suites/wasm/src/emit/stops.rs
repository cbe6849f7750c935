//! Ends a thread, and reports why in the case's [`Header`](crate::abi::Header). All the stops of
//! one function share the code that writes the header.

use super::{Emitter, LAST_ACCESS, OK, Value};
use crate::abi::Stop;
use std::collections::BTreeMap;
use warpguard_ir::Type::B32;
use warpguard_ir::{Instruction, Label, Operand, Reg, ToOperand, at, op, when};

/// The steps that a stopped case gets for saving its buffered output.
const SAVING_STEPS: u32 = 1 << 25;

/// The stops that one function branches to. Their code follows the function's.
#[derive(Default)]
pub(super) struct Stops {
    labels: BTreeMap<Stop, Label>,
    report: Option<Report>,
}

/// The shared code that writes the header, and the registers that take its inputs.
#[derive(Clone, Copy)]
struct Report {
    label: Label,
    reason: Reg,
    detail: Reg,
}

impl Emitter<'_> {
    /// The label that stops the thread for this reason. If an access has failed before, the header
    /// reports the access instead.
    pub(super) fn stop_label(&mut self, reason: Stop) -> Label {
        *self.stops.labels.entry(reason).or_insert_with(|| self.code.label())
    }

    /// Stops the thread if `test` holds, which is a comparison without its result operand.
    pub(super) fn stop_if(&mut self, test: Instruction, reason: Stop) {
        let (test, label) = (self.code.compute(test), self.stop_label(reason));
        self.code.push_if(when(test), op!(Bra, label));
    }

    /// Ends the thread for a reason that the program gives.
    pub(super) fn stop(&mut self, reason: Value, detail: Value) {
        if reason.as_constant() == Some(Stop::Exit as i64) {
            self.write_header(reason, detail);
            return self.code.push(op!(Exit));
        }
        self.go_to_report(reason, detail);
    }

    fn go_to_report(&mut self, reason: impl ToOperand, detail: impl ToOperand) {
        let code = &mut self.code;
        let report = *self.stops.report.get_or_insert_with(|| Report {
            label: code.label(),
            reason: code.register(B32),
            detail: code.register(B32),
        });
        self.assign(report.reason, reason);
        self.assign(report.detail, detail);
        self.code.push(op!(Bra, report.label));
    }

    fn write_header(&mut self, reason: impl ToOperand, detail: impl ToOperand) {
        let address = self.code.compute(op!(Add.S32, LAST_ACCESS, self.program.layout.readable));
        let reason = self.code.compute(op!(Selp.B32, reason, Stop::Access as u32, OK));
        let detail = self.code.compute(op!(Selp.B32, detail, address, OK));
        self.describe_stop(reason, detail);
        let function = self.code.compute(op!(Mov.B32, self.function));
        let (slot, written) = (self.state("$slot"), self.state("$written"));
        let words = Operand::vector([reason, detail, function, written]);
        self.code.push(op!(St.Global.V4.B32, at(slot, 0), words));
    }

    /// Emits the code of the stops that the current function has used.
    pub(super) fn place_stops(&mut self) {
        for (reason, label) in std::mem::take(&mut self.stops.labels) {
            self.code.place(label);
            self.go_to_report(reason as u32, 0);
        }
        let Some(Report { label, reason, detail }) = self.stops.report.take() else { return };
        self.code.place(label);
        // If saving the output fails, the header keeps the reason for which the case first stopped.
        if self.program.save_output != Some(self.function) {
            self.write_header(reason, detail);
            if let Some(save_output) = self.program.save_output {
                self.assign(self.fuel, SAVING_STEPS);
                self.call_other_group(save_output, Vec::new());
            }
        }
        self.code.push(op!(Exit));
    }
}

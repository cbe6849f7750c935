//! Compares the baseline with the results that were recorded, and finds the differences that no
//! kernel's scheduling or rounding explains.

use super::Baseline;
use super::data_flow::DataFlow;
use crate::variation::Variation;
use std::collections::BTreeSet;
use warpguard_device::DeviceKind;
use warpguard_error::Result;
use warpguard_fault::Tolerance;
use warpguard_ir::{Instruction, Opcode, Qualifier};
use warpguard_replay::{Kernel, Machine, Script};

/// How the recorded results differ from those of the baseline.
pub(super) struct RecordedDifference {
    pub variation: Variation,
    /// The reads that differ by more than the tolerance.
    pub reads: BTreeSet<usize>,
    tolerance: Tolerance,
}

impl RecordedDifference {
    pub fn find(script: &Script, baseline: &Baseline, tolerance: &Tolerance) -> Result<Self> {
        let (mut variation, mut reads) = (Variation::default(), BTreeSet::new());
        for (index, (read, expected)) in script.reads.iter().zip(&baseline.reads).enumerate() {
            if let Some(recorded) = read.recorded {
                let found = baseline.reference.compare(recorded, expected, tolerance)?;
                variation.add(index, &found);
                reads.extend((found.intolerable > 0).then_some(index));
            }
        }
        Ok(RecordedDifference { variation, reads, tolerance: *tolerance })
    }

    /// The difference in data that depends on no kernel whose results may vary. `read_varies` says
    /// which reads differed between the baseline's own replays. A `fresh` recording was just made on
    /// this device, so rounding explains nothing.
    pub fn unexplained(
        &self,
        machine: &Machine,
        baseline: &Baseline,
        flow: &DataFlow,
        read_varies: &[bool],
        fresh: bool,
    ) -> Result<Variation> {
        let (script, device) = (machine.script, machine.device.info().kind);
        let kernel_varies = script.kernels.iter().zip(&baseline.scheduling).map(|(kernel, why)| {
            why.is_some() || !fresh && may_round_otherwise(script, kernel, device)
        });
        let varying = flow.dependents(script, &Vec::from_iter(kernel_varies));
        let mut unexplained = Variation::default();
        for &index in &self.reads {
            // Data that varies between replays for no known reason comes from a race.
            let is_race = read_varies[index] && !varying.wrote_any(index);
            let Some(data) = script.reads[index].recorded.filter(|_| !is_race) else { continue };
            let (expected, is_excused) = (&baseline.reads[index], |at| varying.wrote(index, at));
            let found =
                baseline.reference.compare_except(data, expected, &self.tolerance, is_excused)?;
            unexplained.add(index, &found);
        }
        Ok(unexplained)
    }
}

/// Whether `kernel` may round on this `device` as it didn't where it was recorded. Tensor cores and
/// approximate instructions differ between the CPU device and a GPU, and between generations of GPUs.
fn may_round_otherwise(script: &Script, kernel: &Kernel, device: DeviceKind) -> bool {
    let both_cpu = device == DeviceKind::Cpu && script.recording.header().device == Some(device);
    let varies = |instruction: &Instruction| {
        matches!(instruction.opcode, Opcode::Mma | Opcode::Wgmma)
            || !both_cpu && instruction.has_any(&[Qualifier::Approx, Qualifier::Full])
    };
    kernel.prepared.instructions().any(varies)
}

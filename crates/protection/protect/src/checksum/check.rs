//! Checks `C = A × B` on the device, by comparing `C × w` with `A × (B × w)` for a vector of weights `w`.
//!
//! The two differ by the product's rounding. Its variance in each row is estimated from that row's own data:
//! from the squares of its results, and of the terms that were added to make them.

use super::product::{Format, Matrix};
use crate::context::Context;
use crate::{BatchRole, Build, Result};
use std::sync::Arc;
use warpguard_device::layout::{CHECKSUM_REPORT, CHECKSUMS};
use warpguard_device::{Dim3, LaunchShape};

/// The most columns of A. `B × w` takes 16 bytes for each.
pub const MOST_TERMS: u64 = (CHECKSUMS.end - CHECKSUMS.start) / 16;
/// A row fails if it is off by more than this many standard deviations.
const DEVIATIONS: f64 = 5.5;
/// The root mean square of a rounding error, as a share of the most that it can be.
const TYPICAL_ROUNDING: f64 = 0.425;
/// The root mean square of the weights.
const TYPICAL_WEIGHT: f64 = 1.13;
/// An error is seen almost surely once it is this many times the limit, since rounding may work against it.
const SURELY: f64 = 1.5;
const ROWS_PER_BLOCK: u64 = 32;
/// The instructions in the kernel's loop, with room to spare.
const STEPS_PER_ELEMENT: u64 = 48;

#[derive(Default)]
pub struct Checker(Option<Arc<Build>>);

/// The most that rounding to this format changes a number, as a share of it.
fn precision(format: Format) -> f64 {
    0.5f64.powi(match format {
        Format::F64 => 53,
        Format::F32 => 24,
        Format::F16 | Format::Tf32 => 11,
        Format::Bf16 => 8,
    })
}

/// The squared limit of a row, as shares of: the larger of the next two, its squared terms, and its squared results.
fn limit_factors([a, _, c]: &[Matrix; 3]) -> [f64; 3] {
    let terms = a.columns as f64;
    // Each addition rounds a partial sum. Tensor cores truncate instead, so their errors add up.
    let unbiased = TYPICAL_ROUNDING * (terms / 2.0 + 1.0).sqrt();
    let of_sums = match a.format {
        // The check's own rounding is as large as the product's.
        Format::F64 => precision(Format::F64) * (unbiased + (c.columns as f64).sqrt() / 8.0 + 4.0),
        Format::F32 => precision(Format::F32) * unbiased,
        Format::F16 | Format::Bf16 | Format::Tf32 => {
            precision(Format::F32) * (unbiased + terms / 16.0)
        }
    };
    // Both factors may be truncated.
    let of_inputs = if a.format == Format::Tf32 { 2.0 * precision(Format::Tf32) } else { 0.0 };
    let of_results = if c.format.size() < a.format.size().max(4) {
        TYPICAL_ROUNDING * precision(c.format)
    } else {
        0.0
    };
    [of_sums, of_inputs, of_results].map(|deviation| (DEVIATIONS * deviation).powi(2))
}

/// The smallest error in one element that the check sees, as a share of a typical element of its row.
pub fn smallest_error(matrices: &[Matrix; 3]) -> f64 {
    SURELY
        * TYPICAL_WEIGHT
        * (matrices[2].columns as f64 * limit_factors(matrices).iter().sum::<f64>()).sqrt()
}

fn form(matrix: &Matrix) -> u64 {
    matrix.format.size()
        + 16 * u64::from(matrix.format == Format::Bf16)
        + 32 * u64::from(matrix.is_transposed)
}

impl Checker {
    /// Whether C is the product, within rounding. It waits for the device.
    pub fn passes(
        &mut self,
        context: &mut Context,
        matrices @ [a, b, c]: &[Matrix; 3],
    ) -> Result<bool> {
        let make = || context.builds.add_builtin(include_str!("check.ptx"), "checksum");
        let build = self.0.get_or_insert_with(make).clone();
        matrices.iter().for_each(|matrix| context.launcher.before_report_read(&matrix.range()));
        for (first, second) in [(b, None), (a, Some(c))] {
            let [address, columns, second_form] =
                second.map_or([0; 3], |matrix| [matrix.address, matrix.columns, form(matrix)]);
            let params = [
                [first.address, address, CHECKSUMS.start, CHECKSUM_REPORT]
                    .map(u64::to_le_bytes)
                    .concat(),
                limit_factors(matrices).map(f64::to_le_bytes).concat(),
                [first.rows, first.columns, columns, form(first), second_form]
                    .map(|value| (value as u32).to_le_bytes())
                    .concat(),
            ];
            let shape = LaunchShape::new(
                Dim3::new(first.rows.div_ceil(ROWS_PER_BLOCK) as u32, 1, 1),
                Dim3::new(1024, 1, 1),
            );
            let steps = STEPS_PER_ELEMENT * ((first.columns + columns) / 32 + 32);
            let launches = [(shape, params.concat())];
            let batch = context.batch(&build, BatchRole::Voter { steps }, &launches);
            context.launcher.run(context.device, &crate::Batch { mirrors: 1, ..batch })?;
        }
        let passes = context.read_words(CHECKSUM_REPORT)? == [0];
        if !passes {
            context.fill(CHECKSUM_REPORT, 8, 0)?;
        }
        Ok(passes)
    }
}

#[test]
fn ptxas_takes_the_check() {
    warpguard_testkit::assemble(include_str!("check.ptx"), "sm_75").unwrap();
}

//! `warpguard simulate`: profiles a target, and runs its launches through the scheduler model.

mod gpu;

pub use gpu::read_gpu;

use crate::output::{make_folder, replace, write_json};
use crate::target::LoadedTarget;
use crate::{Session, Target};
use std::path::Path;
use std::time::Duration;
use warpguard_error::{Error, Result};
use warpguard_passes::replicate::KernelTraits;
use warpguard_profile::Profile;
use warpguard_recording::Op;
use warpguard_replay::Script;
use warpguard_replay::Step;
use warpguard_results::{Settings, percent};
use warpguard_simulate::{Gpu, ModelledLaunch, Simulation};

/// The report's name in the output folder.
pub const SIMULATION_REPORT: &str = "simulation.html";
/// The registers per thread that are assumed where the profile doesn't know them.
const DEFAULT_REGISTERS: u32 = 32;

/// `settings` are used as by [`profile`](crate::profile()). `out` gets the summary and a report.
pub fn simulate(
    session: &Session,
    target: &Target,
    settings: &Settings,
    gpu: &Gpu,
    pulse: Duration,
    out: Option<&Path>,
) -> Result<Simulation> {
    settings.validate(true)?;
    out.map_or(Ok(()), make_folder)?;
    let LoadedTarget { recording, .. } = session.load(target)?;
    let script = Script::new(&recording)?;
    let (profile, chosen) = session.profile(&script, settings)?;
    session.observer.stage("simulating");
    let launches = launches(&script, &chosen, &profile);
    let mut simulation = warpguard_simulate::simulate(gpu, &launches, pulse.as_nanos() as f64)
        .map_err(Error::Target)?;
    if profile.kernels.iter().any(|kernel| kernel.registers.is_none()) {
        simulation.notes.push(format!("The CPU device can't tell a kernel's registers, so each thread is taken to have {DEFAULT_REGISTERS}."));
    }
    if !profile.uncovered.is_empty() {
        simulation.notes.push(format!(
            "Kernels that are not covered are left out; the others have {} of the device time.",
            percent(profile.covered)
        ));
    }
    if let Some(folder) = out {
        write_json(&folder.join("simulation.json"), &simulation)?;
        let page = warpguard_report::simulation::html(&simulation)?;
        replace(&folder.join(SIMULATION_REPORT), |draft| std::fs::write(draft, page))?;
    }
    Ok(simulation)
}

/// Describes the chosen launches for the model. A profile has only each kernel's totals, which are
/// spread evenly over the threads of its launches.
fn launches(script: &Script, chosen: &[bool], profile: &Profile) -> Vec<ModelledLaunch> {
    let call = |index: usize| script.launches[index].call().filter(|_| chosen[index]);
    let mut threads = vec![0.0; script.kernels.len()];
    for call in (0..chosen.len()).filter_map(call) {
        threads[call.kernel as usize] +=
            call.shape.grid.count() as f64 * call.shape.block.count() as f64;
    }
    // The profile has a row for each kernel that has a chosen launch, in their order.
    let mut rows = profile.kernels.iter();
    let rows = script.kernels.iter().zip(&threads).map(|(kernel, threads)| {
        (*threads > 0.0).then(|| Some((rows.next()?, KernelTraits::of(&kernel.prepared))))?
    });
    let (rows, mut launches, mut waits) = (rows.collect::<Vec<_>>(), Vec::new(), false);
    for step in &script.steps {
        let Step::Launch(index) = *step else {
            waits |= matches!(step, Step::Read(_) | Step::Change(Op::Write { .. }));
            continue;
        };
        let Some((call, (row, traits))) =
            call(index).and_then(|call| Some((call, rows[call.kernel as usize].as_ref()?)))
        else {
            continue;
        };
        let share = call.shape.block.count() as f64 / threads[call.kernel as usize];
        let lanes = 32.0 * row.warp_efficiency.max(1.0 / 32.0);
        launches.push(ModelledLaunch {
            kernel: row.name.clone(),
            blocks: call.shape.grid.count(),
            threads: call.shape.block.count(),
            registers: row.registers.unwrap_or(DEFAULT_REGISTERS).into(),
            shared_bytes: (traits.shared.map_or(0, |shared| shared.0) + call.shape.shared).into(),
            instructions: share * row.instructions.values().sum::<u64>() as f64 / lanes,
            bytes: share * row.bytes_moved as f64,
            rounds: 1.0,
            divisible: traits.can_divide(),
            waits: std::mem::take(&mut waits),
        });
    }
    launches
}

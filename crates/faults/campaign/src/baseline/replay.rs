//! One replay without a fault.

use super::LaunchBaseline;
use crate::type_map;
use crate::variation::Variation;
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_fault::{
    BuildKind, Halt, Halted, InjectionTarget, Injector, LaunchMode, Limits, Sandbox, Tolerance,
};
use warpguard_ptx::plain_name;
use warpguard_replay::{Machine, Read, Script, Step};

/// Replays the script once. `on_read` is called at each read of the host, with its index. With
/// `types`, the replay also fills in the type map, which can be done only once on a machine.
pub(super) fn replay(
    machine: &mut Machine,
    limits: Limits,
    types: bool,
    mut on_read: impl FnMut(&Machine, usize, &Read) -> Result<()>,
) -> Result<Vec<LaunchBaseline>> {
    let script = machine.script;
    machine.rewind()?;
    machine.set_target(InjectionTarget::Tally);
    if types {
        type_map::map(&*machine.device, &script.extent)?;
    }
    let mut all = Vec::with_capacity(script.launches.len());
    for (at, step) in script.steps.iter().enumerate() {
        match *step {
            _ if machine.detected().is_some() => break,
            Step::Change(ref op) if machine.skips(op) => {}
            Step::Change(ref op) => {
                machine.change(op)?;
                if types {
                    type_map::follow(&*machine.device, op)?;
                }
            }
            Step::Read(index) => {
                machine.before_read(&script.reads[index])?;
                if machine.detected().is_none() {
                    on_read(machine, index, &script.reads[index])?
                }
            }
            Step::Launch(index) => {
                machine.clear()?;
                let call = script.launches[index].call();
                match call {
                    Some(call) => machine.launch(call, limits, LaunchMode::Tally { types })?,
                    None => machine.launch_opaque(index)?,
                }
                let control = machine.commit(at + 1)?;
                if let Some((call, halted)) = call.zip(Sandbox::halted(&control)) {
                    return Err(fails_by_itself(
                        &script.kernels[call.kernel as usize].name,
                        index,
                        halted,
                    ));
                }
                let (sites, fuel) = Injector::tally(&*machine.device)?;
                all.push(LaunchBaseline {
                    digest: (control.digest, control.mirrors),
                    sites,
                    fuel,
                    printed: Some(control.printed),
                    replicas: machine.protected.as_ref().map_or(1, |protected| protected.replicas),
                });
            }
        }
    }
    machine.finish()?;
    machine.device.synchronize()?;
    Ok(all)
}

/// Replays the script once, and gives a note if the results are not the recorded ones. `keep` gets
/// each read's name and bytes.
pub fn replay_and_compare(
    machine: &mut Machine,
    limits: Limits,
    keep: &mut KeepRead,
) -> Result<Option<String>> {
    let mut variation = Variation::default();
    if machine.protected.is_none() {
        machine.build_ahead(limits, &[BuildKind::WholeLaunch], |_| true);
    }
    replay(machine, limits, false, |machine, index, read| {
        let mut found = vec![0; read.len as usize];
        machine.device.read(read.address, &mut found)?;
        if let Some(recorded) = read.recorded {
            variation.add(index, &Tolerance::default().compare(&found, recorded, read.dtype));
        }
        keep(&read.name.clone().unwrap_or_else(|| format!("read-{index}")), &found)
    })?;
    recording_differs(machine.script, &variation, false, machine.device.info().kind)
}

/// Gets the name and the bytes of each read in a replay.
pub type KeepRead<'a> = dyn FnMut(&str, &[u8]) -> Result<()> + 'a;

/// The error for a launch that halts without any fault.
fn fails_by_itself(kernel: &str, launch: usize, Halted { halt, line }: Halted) -> Error {
    let remedy = match halt {
        Halt::OutOfFuel => "if it does end, raise --max-steps",
        Halt::Steered => {
            "it uses wgmma and has no guard, so a fault could then crash the card; leave it out with --kernel"
        }
        Halt::BadAddress => {
            "look for an access out of bounds with compute-sanitizer, or for a pointer to memory \
             that is not from cudaMalloc, cudaMallocManaged or cudaMallocHost"
        }
        _ => "mend the kernel or its input first",
    };
    let line = line.map(|line| format!(" at PTX line {line}")).unwrap_or_default();
    Error::Target(format!(
        "without any fault, launch {launch} of `{}` is stopped for {halt}{line}; {remedy}",
        plain_name(kernel)
    ))
}

/// If the results differ from the recorded ones, gives a note; or an error, if the recording is
/// `fresh`.
pub(super) fn recording_differs(
    script: &Script,
    recorded: &Variation,
    fresh: bool,
    device: DeviceKind,
) -> Result<Option<String>> {
    if recorded.total.is_none() {
        return Ok(None);
    }
    let how = recorded.describe(script);
    if fresh {
        return Err(Error::Target(format!(
            "a replay doesn't give the program's own results: {how}. A kernel may read uninitialised \
             shared or local memory, such as a struct's padding (try compute-sanitizer), or host memory through a pointer that is not one of its arguments"
        )));
    }
    let made =
        script.recording.header().device.map_or("another".into(), |kind| format!("the {kind}"));
    Ok(Some(format!(
        "the results on the {device} device differ from those recorded on {made} device, as approximate \
         instructions, atomics and tensor cores (see --tensor-cores) may: {how}"
    )))
}

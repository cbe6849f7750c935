//! Which launches take faults.

use warpguard_error::{Error, Result};
use warpguard_fault::{Fault, Group, Place, Unit};
use warpguard_ptx::plain_name;
use warpguard_recording::Recording;
use warpguard_replay::{Script, ScriptLaunch, Work};
use warpguard_results::{Isolation, Settings, kernel_filter};

/// The hash of the code, as fault IDs and results hold it.
///
/// Stored IDs may have been drawn with [`typed_redux`](Settings::typed_redux), which gives `redux`
/// other sites. Where that matters to these settings the hash differs, so that the two kinds of ID
/// are never confused.
pub fn sites_hash(script: &Script, settings: &Settings) -> u32 {
    let selection = settings.selection();
    let differs = script.kernels.iter().any(|kernel| selection.depends_on_redux(&kernel.prepared));
    script.code_hash
        ^ if differs && !selection.typed_redux { u32::from_be_bytes(*b"redx") } else { 0 }
}

/// The hash that the IDs of these faults start with. Protection adds code, so it changes the hash.
pub(crate) fn id_hash(script: &Script, settings: &Settings) -> u32 {
    let hash = |text: String| twox_hash::XxHash3_64::oneshot(text.as_bytes()) as u32;
    sites_hash(script, settings)
        ^ settings.protection.as_ref().map_or(0, |policy| hash(policy.fingerprint()))
}

/// Narrows `settings` to the launch, model and duration of `fault`. Fails unless it is a fault of
/// this script.
pub fn settings_for(script: &Script, fault: &Fault, settings: &Settings) -> Result<Settings> {
    let current = Settings { group: fault.selection().group, ..settings.clone() };
    let typed = Settings { typed_redux: true, ..current.clone() };
    let is_typed = [&typed, &current].map(|settings| id_hash(script, settings) == fault.recording)
        == [true, false];
    let settings = if is_typed { &typed } else { &current };
    let call = script.launches.get(fault.launch as usize).and_then(ScriptLaunch::call);
    let fits = call.is_some_and(|call| match (fault.unit, fault.place) {
        (Unit::Replica(copy), Place::Memory { address }) => {
            copy < settings.stored_copies() && call.extent.contains(&address)
        }
        (_, Place::Thread { .. }) if settings.protection.is_some() => true,
        (Unit::Replica(0), Place::Thread { block, thread, .. }) => {
            block < call.shape.grid.count() && u64::from(thread) < call.shape.block.count()
        }
        (_, Place::Lane { .. }) => script.first_covered() == Some(fault.launch as usize),
        _ => false,
    });
    if fault.recording == id_hash(script, settings) && !fits {
        return Err(Error::Input(format!(
            "{fault} is not a fault of this target, which has no such launch or place; copy the ID from the campaign's results"
        )));
    } else if fault.recording != id_hash(script, settings) {
        return Err(Error::Input(format!(
            "{fault} is not a fault of this target, whose IDs start with {:08x}; give the same protection, \
                 program and arguments as the campaign had, or the recording.wgr in its folder",
            id_hash(script, settings)
        )));
    }
    let duration = fault.duration();
    let settings = Settings {
        duration,
        model: fault.corruption.model,
        bit: fault.corruption.bit,
        kernel: None,
        isolation: settings.isolation.max(Isolation::Launch),
        launches: duration.is_transient().then(|| fault.launch..fault.launch + 1),
        ..settings.clone()
    };
    settings.validate(true).map(|()| settings)
}

/// For each launch, whether `settings` aim faults at it. Lasting faults hit every launch that is
/// covered.
pub fn targets(script: &Script, settings: &Settings) -> Result<Vec<bool>> {
    let pattern = settings.kernel.as_deref().unwrap_or_default();
    let matches = kernel_filter(Some(pattern))?;
    let chosen: Vec<bool> = script.kernels.iter().map(|kernel| matches(&kernel.name)).collect();
    let named =
        |launch: &ScriptLaunch| launch.call().is_some_and(|call| chosen[call.kernel as usize]);
    if !script.launches.iter().any(named) {
        let opaque = script.launches.iter().find_map(|launch| match &launch.work {
            Work::Opaque(opaque) if matches(&opaque.name) => Some(opaque),
            _ => None,
        });
        let names: Vec<String> = script.covered_kernels().into_iter().map(plain_name).collect();
        return Err(match opaque {
            Some(opaque) => Error::Target(format!(
                "--kernel matches only `{}`, which is not covered: {}",
                plain_name(&opaque.name),
                opaque.reason
            )),
            None => Error::Input(format!(
                "--kernel `{pattern}` matches no kernel; choose from {}",
                names.join(", ")
            )),
        });
    }
    if settings.duration.lasts() {
        return Ok(script.launches.iter().map(|launch| launch.call().is_some()).collect());
    }
    let range = settings.launches.clone().unwrap_or(0..u64::MAX);
    let targets: Vec<bool> = script
        .launches
        .iter()
        .zip(0..)
        .map(|(launch, n)| named(launch) && range.contains(&n))
        .collect();
    if !targets.contains(&true) {
        return Err(Error::Input(format!(
            "--launch selects no launch of a covered, chosen kernel; the launches are 0..{}, and a range leaves out its end",
            script.launches.len()
        )));
    }
    Ok(targets)
}

/// The script of a recording, with every kernel that can take the faults of `settings`.
pub fn script_for_faults<'r>(recording: &'r Recording, settings: &Settings) -> Result<Script<'r>> {
    let is_chosen = kernel_filter(settings.kernel.as_deref())?;
    let reaches_wgmma = settings.group == Group::Accumulator && settings.protection.is_none();
    Script::with_wgmma(recording, &|name| reaches_wgmma && is_chosen(name))
}

//! Which launches take faults.

use std::collections::{HashMap, HashSet};
use warpguard_device::DeviceInfo;
use warpguard_error::{Error, Result};
use warpguard_fault::{Fault, Group, Place, SiteSelection, Unit};
use warpguard_ptx::plain_name;
use warpguard_recording::Recording;
use warpguard_replay::{BlackBoxRole, Script, ScriptLaunch, Work};
use warpguard_results::{Isolation, Settings, kernel_filter, name_filter};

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

/// The hash that the IDs of these faults start with. Protection adds code, so it changes the hash. So
/// does all that decides where the several faults of a trial are.
pub(crate) fn id_hash(script: &Script, settings: &Settings) -> u32 {
    let hash = |text: String| twox_hash::XxHash3_64::oneshot(text.as_bytes()) as u32;
    let Settings { kernel, launches, range, buffer, shape, .. } = settings;
    let aim = || {
        serde_json::json!([
            kernel,
            launches.clone().map(|all| [all.start, all.end]),
            range,
            buffer,
            shape
        ])
    };
    sites_hash(script, settings)
        ^ if settings.has_several_faults() { hash(aim().to_string()) } else { 0 }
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
    let launch = script.launches.get(fault.launch as usize);
    let is_covered = launch.is_some_and(|launch| script.is_covered(launch));
    let copies = settings.protection.as_ref().map_or(1, |policy| policy.mirrors());
    let fits = is_covered
        && fault.is_in_data()
        && matches!(fault.unit, Unit::Replica(copy) if copy < copies);
    let fits = fits
        || launch.and_then(ScriptLaunch::call).is_some_and(|call| {
            match (fault.unit, fault.place) {
                (Unit::Replica(copy), Place::Memory { address }) => {
                    copy < settings.stored_copies() && call.extent.contains(&address)
                }
                (_, Place::Thread { .. }) if settings.protection.is_some() => true,
                (Unit::Replica(0), Place::Thread { block, thread, .. }) => {
                    block < call.shape.grid.count() && u64::from(thread) < call.shape.block.count()
                }
                (_, Place::Lane { .. }) => script.first_covered() == Some(fault.launch as usize),
                _ => false,
            }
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
    let isolation = settings.isolation.max(Isolation::Launch);
    if let Place::Several { .. } = fault.place {
        return Ok(Settings {
            model: fault.corruption.model,
            bit: fault.corruption.bit,
            isolation,
            ..settings.clone()
        });
    }
    let settings = Settings {
        duration,
        model: fault.corruption.model,
        bit: fault.corruption.bit,
        kernel: None,
        isolation,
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
    let (in_range, mut known) = (name_filter("--range", &settings.range)?, HashMap::new());
    let is_named = |(index, launch): (usize, &ScriptLaunch)| {
        script.is_covered(launch)
            && *known.entry(script.kernel_name(index)).or_insert_with_key(|name| matches(name))
    };
    let named: Vec<bool> = script.launches.iter().enumerate().map(is_named).collect();
    if !named.contains(&true) {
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
    let labels = &script.labels;
    let is_inside = |launch: usize| {
        settings.range.is_none() || labels.ranges[launch].iter().any(|name| in_range(name))
    };
    let studied = labels.start..script.launches.len();
    if !studied.clone().any(is_inside) {
        let mut seen = HashSet::new();
        let names = studied
            .flat_map(|launch| labels.ranges[launch].iter())
            .filter(|name| seen.insert(*name));
        let names: Vec<&str> = names.take(8).map(String::as_str).collect();
        return Err(Error::Input(match (&settings.range, names.is_empty()) {
            (None, _) => "no launch comes after the mark `warpguard start`".into(),
            (Some(_), true) => "--range needs NVTX ranges, and no launch lies in one".into(),
            (Some(pattern), false) => format!(
                "--range `{pattern}` matches no range of a launch; there are such ones as {}",
                names.join(", ")
            ),
        }));
    }
    let is_chosen = |launch: usize| {
        named[launch]
            && launch >= labels.start
            && range.contains(&(launch as u64))
            && is_inside(launch)
    };
    let targets: Vec<bool> = (0..named.len()).map(is_chosen).collect();
    if !targets.contains(&true) {
        return Err(Error::Input(format!(
            "--launch selects no launch of a covered, chosen kernel; the launches are 0..{}, and a range leaves out its end",
            script.launches.len()
        )));
    }
    Ok(targets)
}

/// For each kernel, its fault sites if it takes faults.
pub(crate) fn kernel_sites(
    script: &Script,
    settings: &Settings,
) -> Result<Vec<Option<SiteSelection>>> {
    let mut sites = vec![None; script.kernels.len()];
    for (launch, _) in
        script.launches.iter().zip(targets(script, settings)?).filter(|(_, is_chosen)| *is_chosen)
    {
        launch.kernel().inspect(|&kernel| sites[kernel] = Some(settings.selection()));
    }
    Ok(sites)
}

/// The script of a recording, with every kernel that can take the faults of `settings`. `device`
/// describes the campaign's device, and is called only if there are black boxes.
pub fn script_for_faults<'r>(
    recording: &'r Recording,
    settings: &Settings,
    device: impl FnOnce() -> Result<DeviceInfo>,
) -> Result<Script<'r>> {
    let is_chosen = kernel_filter(settings.kernel.as_deref())?;
    let reaches_wgmma = settings.group == Group::Accumulator && settings.protection.is_none();
    let mut script = Script::with_wgmma(recording, &|name| reaches_wgmma && is_chosen(name))?;
    // A fault that lasts would have to hit the black boxes too, and `wgmma` notes no types.
    let can_follow = settings.duration.is_transient()
        && !script.has_wgmma_kernel()
        && !script.host_shares_variables();
    if can_follow && !script.native_modules.is_empty() && script.has_black_boxes_for(&device()?) {
        script.black_box_role =
            if settings.hits_elements() { BlackBoxRole::Target } else { BlackBoxRole::Followed };
    }
    Ok(script)
}

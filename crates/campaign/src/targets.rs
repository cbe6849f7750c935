//! Which launches take faults.

use crate::script::{Launch, Script, Work};
use crate::{Error, Isolation, Result, Settings};
use warpguard_fault::{Fault, Place, Unit};
use warpguard_ptx::plain_name;

/// Whether `--kernel` chooses a kernel: by its mangled name, its plain name or its signature.
pub fn kernel_filter(pattern: Option<&str>) -> Result<impl Fn(&str) -> bool + use<>> {
    warpguard_protect::kernel_filter(pattern)
        .map_err(|error| Error::Input(format!("--kernel: {error}")))
}

impl Script<'_> {
    /// The hash of the code. It is another where `redux` once gave these settings other sites, so
    /// that earlier IDs and results aren't taken for those of today's sites.
    pub fn sites_hash(&self, settings: &Settings) -> u32 {
        let selection = settings.selection();
        let differs = self.kernels.iter().any(|own| selection.depends_on_redux(&own.prepared));
        self.code_hash
            ^ if differs && !selection.typed_redux { u32::from_be_bytes(*b"redx") } else { 0 }
    }

    /// What the IDs of its faults start with. Protection adds code, so it changes that.
    pub(crate) fn id_hash(&self, settings: &Settings) -> u32 {
        let hash = |text: String| twox_hash::XxHash3_64::oneshot(text.as_bytes()) as u32;
        self.sites_hash(settings)
            ^ settings.protection.as_ref().map_or(0, |policy| hash(policy.fingerprint()))
    }

    /// `settings`, aimed at the launch of `fault`, if it is a fault of this recording.
    pub fn settings_for(&self, fault: &Fault, settings: &Settings) -> Result<Settings> {
        let today = Settings { group: fault.selection().group, ..settings.clone() };
        let earlier = Settings { typed_redux: true, ..today.clone() };
        let is_earlier =
            [&earlier, &today].map(|own| self.id_hash(own) == fault.recording) == [true, false];
        let settings = if is_earlier { &earlier } else { &today };
        let call = self.launches.get(fault.launch as usize).and_then(Launch::call);
        let fits = call.is_some_and(|call| match (fault.unit, fault.place) {
            (Unit::Replica(copy), Place::Memory { address }) => {
                copy < settings.stored_copies() && call.extent.contains(&address)
            }
            (_, Place::Thread { .. }) if settings.protection.is_some() => true,
            (Unit::Replica(0), Place::Thread { block, thread, .. }) => {
                block < call.shape.grid.count() && u64::from(thread) < call.shape.block.count()
            }
            (_, Place::Lane { .. }) => self.first_covered() == Some(fault.launch as usize),
            _ => false,
        });
        if fault.recording == self.id_hash(settings) && !fits {
            return Err(Error::Input(format!(
                "{fault} is not a fault of this target, which has no such launch or place; copy the ID from the campaign's results"
            )));
        } else if fault.recording != self.id_hash(settings) {
            return Err(Error::Input(format!(
                "{fault} is not a fault of this target, whose IDs start with {:08x}; give the same protection, \
                 program and arguments as the campaign had, or the recording.wgr in its folder",
                self.id_hash(settings)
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

    /// For each launch, whether `settings` aim faults at it. Those that last hit every launch.
    pub fn targets(&self, settings: &Settings) -> Result<Vec<bool>> {
        let pattern = settings.kernel.as_deref().unwrap_or_default();
        let matches = kernel_filter(Some(pattern))?;
        let chosen: Vec<bool> = self.kernels.iter().map(|kernel| matches(&kernel.name)).collect();
        let named =
            |launch: &Launch| launch.call().is_some_and(|call| chosen[call.kernel as usize]);
        if !self.launches.iter().any(named) {
            let opaque = self.launches.iter().find_map(|launch| match &launch.work {
                Work::Opaque(opaque) if matches(&opaque.name) => Some(opaque),
                _ => None,
            });
            let names: Vec<String> = self.covered_kernels().into_iter().map(plain_name).collect();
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
            return Ok(self.launches.iter().map(|launch| launch.call().is_some()).collect());
        }
        let range = settings.launches.clone().unwrap_or(0..u64::MAX);
        let targets: Vec<bool> = self
            .launches
            .iter()
            .zip(0..)
            .map(|(launch, n)| named(launch) && range.contains(&n))
            .collect();
        if !targets.contains(&true) {
            return Err(Error::Input(format!(
                "--launch selects no launch of a covered, chosen kernel; the launches are 0..{}, and a range leaves out its end",
                self.launches.len()
            )));
        }
        Ok(targets)
    }
}

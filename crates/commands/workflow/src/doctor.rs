//! `warpguard doctor`: what this machine has, and what of a target is covered.

use crate::validity::Requirements;
use crate::{Session, Target, checkpoint, devices};
use serde::Serialize;
use std::path::PathBuf;
use warpguard_campaign::Campaign;
use warpguard_ctest::Toolchain;
use warpguard_device::layout::{GRANULE, ORIGIN};
use warpguard_device::{Backing, DeviceKind};
use warpguard_error::{Error, Result};
use warpguard_protect::{
    self as protect, Choice, Event, PlainLauncher, Policy, Protector, Redundancy, Scheme,
};
use warpguard_ptx::plain_name;
use warpguard_replay::{Script, Uncovered};
use warpguard_results::{Invalid, Settings};

/// The result of `doctor`. The field names are its JSON keys.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub version: &'static str,
    pub device: DeviceKind,
    #[serde(flatten)]
    pub machine: Machine,
    pub self_test: SelfTest,
    #[serde(flatten)]
    pub target: Option<TargetDiagnosis>,
    /// Why a campaign on the target would fail.
    #[serde(skip)]
    pub error: Option<Error>,
}

#[derive(Debug, Serialize)]
pub struct Machine {
    pub cores: usize,
    pub gpus: Vec<String>,
    /// The newest CUDA version that the driver supports.
    pub driver: Option<String>,
    /// Why there is no usable GPU.
    pub gpu_problem: Option<String>,
    pub nvcc: Option<PathBuf>,
    /// The compiler that `test` uses.
    pub clang: Option<String>,
    /// Why there is no usable compiler for `test`.
    pub clang_problem: Option<String>,
}

/// The result of the self-test on the device in use.
#[derive(Debug, Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum SelfTest {
    Passed { sms: u32 },
    Failed { reason: String },
    NotRun { reason: String },
}

#[derive(Debug, Default, Serialize)]
pub struct TargetDiagnosis {
    pub launches: u64,
    /// The share of device time that is spent in covered launches.
    pub covered: f64,
    pub kernels: Vec<KernelCoverage>,
    pub uncovered: Vec<Uncovered>,
    /// The share of launches whose results nothing reads.
    pub unread_launches: f64,
    /// Why a gate on the target would exit 3.
    pub invalid: Vec<Invalid>,
    /// Why `run --checkpoint` would refuse the target, or could not resume it.
    pub not_resumable: Option<String>,
    pub notes: Vec<String>,
    pub problem: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct KernelCoverage {
    pub name: String,
    pub mangled: String,
}

/// Examines the machine. A target is also recorded and run without faults, as at the start of a
/// campaign.
pub fn doctor(session: &Session, target: Option<&Target>) -> Result<Diagnosis> {
    let mut diagnosis = Diagnosis {
        version: env!("CARGO_PKG_VERSION"),
        device: session.device.kind,
        machine: machine(session),
        self_test: self_test(session)?,
        target: None,
        error: None,
    };
    if let Some(target) = target {
        let found = diagnosis.target.insert(TargetDiagnosis::default());
        diagnosis.error = examine(session, target, found).err();
        found.problem = diagnosis.error.as_ref().map(Error::to_string);
    }
    Ok(diagnosis)
}

/// Fails only if the device can't be opened and set up. A failed test is a result, not an error.
fn self_test(session: &Session) -> Result<SelfTest> {
    let policy = Policy::new(Choice::new(Redundancy::Dmr, Scheme::Auto));
    let device = devices::open(session.device.kind, 1, Some(&policy))?;
    device.map(ORIGIN..ORIGIN + GRANULE, Backing::Device)?;
    let mut protector = Protector::new(policy, Box::new(devices::open_helper))?;
    Ok(match protector.feed(&*device, &mut PlainLauncher::default(), Event::SelfTest) {
        Ok(_) => SelfTest::Passed { sms: device.info().sm_count },
        Err(protect::Error::Detected(reason)) => SelfTest::Failed { reason },
        Err(other) => SelfTest::NotRun { reason: other.to_string() },
    })
}

fn machine(session: &Session) -> Machine {
    let probe = warpguard_cuda::probe();
    let describe = |gpu: &warpguard_device::DeviceInfo| {
        format!(
            "{}, sm_{}, {} SMs, {} MiB",
            gpu.name,
            gpu.architecture,
            gpu.sm_count,
            gpu.memory >> 20
        )
    };
    let clang =
        Toolchain::clang().and_then(|clang| clang.check(session.scratch()).map(|()| clang.name()));
    Machine {
        clang_problem: clang.as_ref().err().map(ToString::to_string),
        clang: clang.ok(),
        cores: session.threads,
        gpus: probe.iter().flat_map(|probe| &probe.gpus).map(describe).collect(),
        driver: probe.as_ref().ok().map(|probe| {
            format!("{}.{}", probe.driver_version / 1000, probe.driver_version % 1000 / 10)
        }),
        gpu_problem: probe.err().map(|error| error.to_string()),
        nvcc: warpguard_launcher::resolve("nvcc".as_ref()).ok(),
    }
}

fn examine(session: &Session, target: &Target, found: &mut TargetDiagnosis) -> Result<()> {
    // The executable is inspected first, so that something is reported even if the program turns
    // out not to run here.
    if let Target::Program { name, .. } = target {
        for kernel in warpguard_launcher::inspect(name)?.kernels {
            let name = plain_name(&kernel.name);
            found.uncovered.extend(kernel.uncovered.map(|reason| Uncovered {
                name,
                reason,
                launches: 0,
            }));
        }
    }
    let loaded = session.load(target)?;
    let script = Script::new(&loaded.recording)?;
    let coverage = |name: &str| KernelCoverage { name: plain_name(name), mangled: name.to_owned() };
    found.kernels = script.covered_kernels().into_iter().map(coverage).collect();
    (found.launches, found.covered, found.uncovered) =
        (script.launch_count(), script.covered(), script.uncovered());
    if let Some(program) = &loaded.program {
        session.observer.stage("trying a restart");
        found.not_resumable = checkpoint::why_not_resumable(session, program)?;
    }
    if !script.native_modules.is_empty() {
        found.notes.push("kernels that are not covered take no faults, but `run --protect` protects them as black boxes".into());
    }
    script.require_covered_launch()?;
    found.invalid = warpguard_campaign::invalid_causes(&script, &Settings::default(), &|_| false)?;
    let campaign: Campaign =
        session.campaign(&script, &Settings::default(), loaded.program.as_ref())?;
    found.invalid.extend(campaign.invalid(&|_| false));
    found.unread_launches = campaign.unread_launches();
    found.notes.extend_from_slice(campaign.notes());
    for kernel in &script.kernels {
        let name = plain_name(&kernel.name);
        let note = |why| format!("`{name}` takes faults, but --protect refuses it: {why}");
        found.notes.extend(protect::obstacle(&kernel.prepared).map(note));
    }
    session.require_coverage(&found.uncovered)?;
    Requirements::default().require(&found.invalid, session.strict)
}

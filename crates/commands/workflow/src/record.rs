//! `warpguard record`: saves a program's device calls to a file.

use crate::Session;
use crate::out_folder::RECORDING;
use serde::Serialize;
use std::ffi::OsString;
use std::path::Path;
use warpguard_campaign::process::{Output, relayed_signal};
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_recording::{Op, Recording};
use warpguard_replay::{Script, Uncovered};
use warpguard_results::Store;

#[derive(Debug, Clone, Serialize)]
pub struct RecordSummary {
    pub device: DeviceKind,
    pub launches: u64,
    pub bytes: u64,
    /// The share of device time that is spent in covered launches.
    pub covered: f64,
    pub uncovered: Vec<Uncovered>,
}

/// Records the program in `out`, which is replaced only by a complete recording. The program shares
/// warpguard's standard streams.
pub fn record(
    session: &Session,
    name: &OsString,
    args: &[OsString],
    out: &Path,
) -> Result<RecordSummary> {
    let program = session.program(name, args)?;
    let is_taken = out.metadata().is_ok_and(|data| data.len() > 0);
    if out.exists() && !warpguard_recording::has_magic(out).map_err(Error::input(out))? && is_taken
    {
        return Err(Error::Input(format!(
            "{} exists and is not a recording; choose another --out",
            out.display()
        )));
    }
    if is_taken && out.ends_with(RECORDING) && out.with_file_name(Store::FILE).exists() {
        return Err(Error::Input(format!(
            "{} belongs to the results beside it; choose another --out",
            out.display()
        )));
    }
    out.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Error::input(out))?;
    // The shim creates the file anew.
    let (draft, _) = warpguard_input::Draft::create(out).map_err(Error::input(out))?;
    std::fs::remove_file(draft.path()).map_err(Error::input(out))?;
    session.record_to(&program, draft.path(), Output::Shown)?;
    // The program has handled a signal, and may have left its work undone.
    if relayed_signal().is_some() {
        if is_taken {
            let kept = format!(
                "{} is kept; to record a program that a signal ends, choose a new --out",
                out.display()
            );
            session.observer.note(&kept);
            return Err(Error::Target(kept));
        }
        session
            .observer
            .note("the program ended after a signal, so the recording may lack its later launches");
    }

    let recording = Recording::open(draft.path())?;
    let script = Script::new(&recording)?;
    // A kernel that uses `wgmma` is not covered, but its accumulators take faults.
    let has_wgmma =
        recording.ops().any(|op| matches!(op, Op::Opaque(launch) if launch.repeat.is_some()));
    if !has_wgmma && script.native_modules.is_empty() {
        script.require_covered_launch()?;
    }
    session.require_coverage(&script.uncovered())?;
    draft.commit().map_err(Error::input(out))?;
    Ok(RecordSummary {
        device: session.device.kind,
        launches: script.launch_count(),
        bytes: out.metadata().map_err(Error::input(out))?.len(),
        covered: script.covered(),
        uncovered: script.uncovered(),
    })
}

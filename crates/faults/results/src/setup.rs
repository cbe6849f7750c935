//! What a verdict is about, so that it can be traced to its program, its data and its judge.

use crate::{Identity, Inputs, Judge};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use warpguard_fault::Tolerance;

/// The program, judge and inputs of a campaign. The field names are JSON in the summaries of
/// `inject` and `harden`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub warpguard_version: String,
    /// When the command began its trials, in UTC.
    pub date: String,
    /// The program and its arguments, or the workload's file.
    pub command: Vec<String>,
    /// `device` or `program`. The next three fields are the options of `program`.
    pub judge: String,
    pub check: Option<String>,
    pub files: Vec<String>,
    pub ignore_lines: Option<String>,
    pub tolerance: Tolerance,
    /// The kernels that were allowed to take no faults.
    pub allow_uncovered: Option<String>,
    /// In hexadecimal, by what was hashed.
    pub hashes: BTreeMap<String, String>,
}

impl Setup {
    pub fn new(identity: &Identity, date: String, allow_uncovered: Option<String>) -> Setup {
        let (judge, check, files, ignore_lines) = match identity.settings.judge.clone() {
            Judge::Device => ("device", None, Vec::new(), None),
            Judge::Program { check, files, ignore_lines } => {
                ("program", check, files, ignore_lines)
            }
        };
        let files_read = identity.inputs.as_ref().map(Inputs::hashes);
        let hashes = [
            ("kernels", Some(format!("{:08x}", identity.code_hash))),
            ("device_data", Some(format!("{:016x}", identity.data_hash))),
            ("program", files_read.as_ref().map(|hashes| hashes.program.clone())),
            ("libraries", files_read.as_ref().map(|hashes| hashes.libraries.clone())),
            ("data", files_read.as_ref().map(|hashes| hashes.data.clone())),
            ("check", files_read.and_then(|hashes| hashes.check)),
        ];
        Setup {
            warpguard_version: env!("CARGO_PKG_VERSION").into(),
            date,
            command: identity.command.clone(),
            judge: judge.into(),
            check,
            files,
            ignore_lines,
            tolerance: identity.settings.tolerance,
            allow_uncovered,
            hashes: hashes
                .into_iter()
                .filter_map(|(name, hash)| Some((name.into(), hash?)))
                .collect(),
        }
    }
}

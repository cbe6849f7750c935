//! The launches that warpguard can neither inject faults into nor protect.

use serde::{Deserialize, Serialize};
use warpguard_protect::KernelProtection;

/// The launches of one kernel that aren't covered, for one reason.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uncovered {
    pub name: String,
    pub reason: String,
    pub launches: u64,
}

impl Uncovered {
    /// The kernels that have PTX, and that protection can't cover.
    pub fn by_protection(summary: &warpguard_protect::Summary) -> Vec<Uncovered> {
        let entry = |row: &KernelProtection| {
            Some(Uncovered {
                name: row.name.clone(),
                reason: row.uncovered.clone()?,
                launches: row.launches,
            })
        };
        summary.kernels.iter().filter_map(entry).collect()
    }
}

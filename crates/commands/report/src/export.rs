//! Every trial, as CSV.

use crate::Folder;
use serde::Serialize;
use std::borrow::Cow;
use std::io::Write;
use warpguard_error::{Error, Result};

#[derive(Serialize)]
struct CampaignColumn<'a> {
    campaign: &'a str,
}

/// Puts a quote before text that a spreadsheet would take for a formula.
pub(crate) fn escape_formula(text: &mut Cow<str>) {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        text.to_mut().insert(0, '\'');
    }
}

/// Writes every trial of the folders as CSV. The first column is the campaign's folder, and the
/// others are those of the results.
pub fn csv(folders: &[Folder], to: impl Write) -> Result<()> {
    let mut writer = ::csv::Writer::from_writer(to);
    let failed = |cause: &dyn std::fmt::Display| Error::Input(cause.to_string());
    for campaign in folders.iter().flat_map(Folder::campaigns) {
        let mut name = campaign.path.to_string_lossy();
        escape_formula(&mut name);
        campaign.store.rows(|mut row| {
            let optional = [
                &mut row.instruction,
                &mut row.source_file,
                &mut row.reason,
                &mut row.layer,
                &mut row.buffer,
            ];
            optional.into_iter().flatten().chain([&mut row.kernel]).for_each(escape_formula);
            writer
                .serialize((CampaignColumn { campaign: &name }, row))
                .map_err(|cause| failed(&cause))
        })?;
    }
    writer.flush().map_err(|cause| failed(&cause))
}

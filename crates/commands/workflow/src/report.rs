//! `warpguard report`: writes the HTML report and the CSV of one or more result folders.

use crate::out_folder::{BEFORE, PLAN, RECORDING, REPORT, SUMMARY};
use crate::output::{make_folder, replace};
use crate::plan::read_plan;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_harden::Summary;
use warpguard_protect::Kernels;
use warpguard_report::{CombinedFolder, Folder, Rates};
use warpguard_results::{Combined, Fmeda, Store};

/// The files that were written, and the rates in them that no summary has.
#[derive(Debug, Clone)]
pub struct ReportFiles {
    pub report: PathBuf,
    pub csv: Option<PathBuf>,
    /// For each folder.
    pub rates: Vec<Rates>,
}

/// Writes the report. `out` is an HTML file or a folder for one. By default, the report of one
/// folder goes into that folder, and the report of several into the current one.
pub fn report(folders: &[PathBuf], out: Option<&Path>, csv: Option<&Path>) -> Result<ReportFiles> {
    let (opened, page) = open_all(folders)?;
    opened.iter().try_for_each(Folder::verify)?;
    csv.map_or(Ok(()), require_not_a_result_file)?;
    let is_page = |path: &Path| {
        path.extension().is_some_and(|extension| {
            ["html", "htm"].iter().any(|name| extension.eq_ignore_ascii_case(name))
        })
    };
    let report = match (out, folders) {
        (Some(file), _) if is_page(file) => file.to_owned(),
        (Some(folder), _) => {
            make_folder(folder)?;
            folder.join(REPORT)
        }
        (None, [only]) => only.join(REPORT),
        (None, _) => REPORT.into(),
    };
    warpguard_input::require_distinct([report.as_path()], csv).map_err(Error::Input)?;
    replace(&report, |draft| std::fs::write(draft, page))?;
    if let Some(path) = csv {
        let file = std::fs::File::create(path).map_err(Error::input(path))?;
        warpguard_report::csv(&opened, file)
            .map_err(|error| error.within(&path.display().to_string()))?;
    }
    Ok(ReportFiles {
        report,
        csv: csv.map(Path::to_owned),
        rates: opened.iter().map(Folder::rates).collect(),
    })
}

/// Writes the report of a campaign that has just ended, whose results need no second check.
pub(crate) fn report_new_results(folder: &Path) -> Result<()> {
    let (_, page) = open_all(&[folder.to_owned()])?;
    replace(&folder.join(REPORT), |draft| std::fs::write(draft, page))
}

/// The campaigns in the folders, and their page. Beside other folders, one with several campaigns counts as those.
fn open_all(folders: &[PathBuf]) -> Result<(Vec<Folder>, String)> {
    let mut opened = Vec::new();
    for path in folders {
        match path.join(Combined::FILE).exists().then(|| CombinedFolder::open(path)).transpose()? {
            Some(combined) if folders.len() == 1 => {
                return combined.html().map(|page| (combined.parts, page));
            }
            Some(combined) => opened.extend(combined.parts),
            None => opened.push(open(path)?),
        }
    }
    warpguard_report::html(&opened).map(|page| (opened, page))
}

fn open(path: &Path) -> Result<Folder> {
    if path.join(BEFORE).join(Store::FILE).exists() && !path.join(Summary::FILE).exists() {
        return Err(Error::Input(format!(
            "`harden` has not finished in {}; run its command again, which resumes",
            path.display()
        )));
    }
    let (mut folder, plan) = (Folder::open(path)?, path.join(PLAN));
    if let Some(verified) = folder.plan().filter(|_| plan.exists()) {
        let verified = Kernels::Plan(verified.to_vec());
        folder.plan_is_edited = !read_plan(&plan).is_ok_and(|policy| policy.kernels == verified);
    }
    Ok(folder)
}

fn require_not_a_result_file(csv: &Path) -> Result<()> {
    let ours = [
        Store::FILE,
        PLAN,
        RECORDING,
        REPORT,
        SUMMARY,
        Summary::FILE,
        Summary::AUDIT,
        Combined::FILE,
        Fmeda::FILE,
    ];
    let Ok(real) = csv.canonicalize() else { return Ok(()) };
    let among_results = [Store::FILE, Summary::FILE, Combined::FILE]
        .iter()
        .any(|mark| real.with_file_name(mark).exists());
    if among_results && ours.iter().any(|name| real.ends_with(name)) {
        return Err(Error::Input(format!(
            "--csv would overwrite {}, which is part of the results; choose another name",
            csv.display()
        )));
    }
    Ok(())
}

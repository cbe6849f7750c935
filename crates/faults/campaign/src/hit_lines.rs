//! Collects the lines of source and of PTX that a campaign's faults have hit, for its report.

use crate::trial_counts::TrialCounts;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use warpguard_error::Result;
use warpguard_recording::Op;
use warpguard_replay::Script;
use warpguard_results::{Lines, Provenance, Store};

/// The lines that are kept on each side of a source line, and the characters of each.
const CONTEXT: u32 = 2;
const WIDTH: usize = 200;
const LARGEST_SOURCE: u64 = 16 << 20;
/// The extensions of the files that are read. PTX may name any file, and what is read from it ends
/// up in a report that is passed on.
const SOURCES: [&str; 14] =
    ["cu", "cuh", "c", "cc", "cpp", "cxx", "h", "hh", "hpp", "hxx", "inl", "inc", "py", "rs"];

/// The lines of `text` that have these numbers.
fn pick(text: &[u8], numbers: &BTreeSet<u32>) -> Lines {
    let lines =
        (1..).zip(text.split(|byte| *byte == b'\n')).filter(|(number, _)| numbers.contains(number));
    let shown = |line| String::from_utf8_lossy(line).trim_end().chars().take(WIDTH).collect();
    lines.map(|(number, line)| (number, shown(line))).collect()
}

/// Reads a source file. A relative name is looked up in the current folder, and then in each folder
/// above `target`.
fn read_source(name: &str, target: &Path) -> Option<Vec<u8>> {
    let extension = Path::new(name).extension()?.to_str()?.to_lowercase();
    let folders = [Path::new("")].into_iter().chain(target.ancestors().skip(1));
    let fits = |path: &Path| {
        path.metadata().is_ok_and(|data| data.is_file() && data.len() <= LARGEST_SOURCE)
    };
    let path = folders.map(|folder| folder.join(name)).find(|path| fits(path))?;
    SOURCES.contains(&&*extension).then(|| std::fs::read(path).ok())?
}

/// Adds the lines that were hit to `provenance`. For a source that can't be read, the lines that
/// `store` has are kept.
pub fn add_lines(
    provenance: &mut Provenance,
    script: &Script,
    counts: &TrialCounts,
    store: &Store,
) -> Result<()> {
    let (mut sources, mut ptx) =
        (BTreeMap::<_, BTreeSet<u32>>::new(), BTreeMap::<_, BTreeSet<u32>>::new());
    for (&(kernel, ptx_line, line), file) in &counts.places {
        ptx.entry(&script.kernels[kernel as usize].name).or_default().insert(ptx_line);
        if let Some(file) = file.clone() {
            let around = line.saturating_sub(CONTEXT)..=line.saturating_add(CONTEXT);
            sources.entry(file).or_default().extend(around);
        }
    }
    provenance.sources = store.provenance()?.unwrap_or_default().sources;
    let target = script.recording.header().command.first().map_or(Path::new(""), Path::new);
    for (file, numbers) in sources {
        provenance
            .sources
            .extend(read_source(&file, target).map(|text| (file, pick(&text, &numbers))));
    }
    let texts = script.recording.ops().filter_map(|op| match op {
        Op::Module { ptx, .. } => Some(ptx),
        _ => None,
    });
    let texts: Vec<&[u8]> = texts.collect();
    for kernel in &script.kernels {
        let lines = ptx.get(&kernel.name).map(|numbers| pick(texts[kernel.module], numbers));
        provenance.ptx.extend(lines.map(|lines| (kernel.name.clone(), lines)));
    }
    Ok(())
}

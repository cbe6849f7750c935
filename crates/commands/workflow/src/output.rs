//! Writes the files and folders that users name, without overwriting a file of theirs.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use warpguard_error::{Error, Result};

/// For each kind of file that warpguard writes: the end of its name, and a text that every release
/// has put near its start.
const SIGNATURES: [(&str, &str); 9] = [
    ("combined.json", "\"worst\":"),
    ("fmeda.csv", "element,duration,group,input,raw_fit"),
    (".html", "<title>warpguard: "),
    (".htm", "<title>warpguard: "),
    ("summary.json", "\"trials_per_second\":"),
    ("harden.json", "\"sdc_before\":"),
    ("profile.json", "\"to_device_ns\":"),
    ("simulation.json", "\"pulse_ns\":"),
    ("audit.csv", "launch,replica,block,sm,start_ns"),
];
/// How many bytes of a file are searched for its signature.
const SEARCHED_BYTES: u64 = 16 << 20;

pub fn not_ours(path: &Path) -> Error {
    Error::Input(format!(
        "{} is not a file that warpguard wrote there; move it away, or choose another --out",
        path.display()
    ))
}

/// Fails if a file of the user's has the name of a report or a summary that is to be written.
pub fn require_ours(path: &Path) -> Result<()> {
    let name = path.to_string_lossy().to_lowercase();
    let Some((_, signature)) = SIGNATURES.iter().find(|(end, _)| name.ends_with(end)) else {
        return Ok(());
    };
    let mut start = Vec::new();
    if path.is_file() {
        let read =
            File::open(path).and_then(|file| file.take(SEARCHED_BYTES).read_to_end(&mut start));
        read.map_err(Error::input(path))?;
    } else if path.exists() {
        return Err(not_ours(path));
    }
    let is_ours = start.is_empty() || String::from_utf8_lossy(&start).contains(signature);
    is_ours.then_some(()).ok_or_else(|| not_ours(path))
}

pub fn refuse_file(folder: &Path) -> Result<()> {
    if folder.is_file() {
        return Err(Error::Input(format!(
            "{} is a file, and a folder is needed; choose another --out",
            folder.display()
        )));
    }
    Ok(())
}

pub fn make_folder(folder: &Path) -> Result<()> {
    folder.ancestors().try_for_each(refuse_file)?;
    std::fs::create_dir_all(folder).map_err(|cause| {
        Error::Input(format!("{}: {cause}; choose another --out", folder.display()))
    })
}

pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    replace(path, |draft| std::fs::write(draft, serde_json::to_string_pretty(value)? + "\n"))
}

/// Replaces `path` atomically by a temporary file that `write` fills. The file is either as it was
/// or complete, however many commands write it at once.
pub fn replace(path: &Path, write: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    require_ours(path)?;
    warpguard_input::write_atomically(path, write).map_err(Error::input(path))
}

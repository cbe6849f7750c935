//! Workloads are tested as users meet them: files in, and a recording or a message out.

mod contents;
mod errors;
mod npy;
mod samples;

use std::fs;
use std::path::{Path, PathBuf};
use tempfile::TempDir;
use warpguard_recording::{Header, Op, Recording, Writer};

const KERNELS: &str = include_str!("../v1/kernels.ptx");
const LAUNCH: &str = "[[launch]]\nkernel = \"scale\"\ngrid = 1\nblock = 32\nargs = [\"a\", 1, 1]\n";

/// The operations that a workload's file becomes, or the error's text.
fn record(workload: &Path) -> Result<Vec<Op<Vec<u8>>>, String> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("recording");
    let mut writer = Writer::create(&path, &Header::default()).unwrap();
    let written = warpguard_workload::load(workload)
        .map_err(Into::into)
        .and_then(|loaded| loaded.write(&mut writer));
    written.map_err(|error| error.to_string())?;
    writer.finish().unwrap();
    let recording = Recording::open(&path).unwrap();
    recording.ops().map(|op| op.try_map(|data| Ok(data.to_vec()))).collect()
}

/// A folder with a space in its name, holding the sample's PTX.
struct Folder(TempDir);

impl Folder {
    fn new() -> Folder {
        let folder = Folder(TempDir::with_prefix("my workload ").unwrap());
        folder.add("kernels.ptx", KERNELS);
        folder
    }

    fn add(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// Errors name files without the folder.
    fn record(&self, workload: impl AsRef<[u8]>) -> Result<Vec<Op<Vec<u8>>>, String> {
        let prefix = format!("{}/", self.0.path().display());
        record(&self.add("w.toml", workload)).map_err(|message| message.replace(&prefix, ""))
    }

    /// The first contents of `a`, given the lines of `[buffers]`, which start at line 3.
    fn contents(&self, buffers: &str) -> Result<Vec<u8>, String> {
        let ops = self.record(format!("ptx = \"kernels.ptx\"\n[buffers]\n{buffers}\n{LAUNCH}"))?;
        let range = ops.iter().find_map(|op| match op {
            Op::Read { address, len, name, .. } if name.as_deref() == Some("a") => {
                Some(*address..address + len)
            }
            _ => None,
        });
        let range = range.expect("every buffer is an output by default");
        let mut bytes = vec![0; (range.end - range.start) as usize];
        for op in &ops {
            if let Op::Write { address, data } = op
                && range.contains(address)
            {
                bytes[(address - range.start) as usize..][..data.len()].copy_from_slice(data);
            }
        }
        Ok(bytes)
    }
}

#[track_caller]
fn assert_says<T>(result: Result<T, String>, place: &str, words: &str) {
    let Err(message) = result else { panic!("accepted, where it should say: {words}") };
    assert!(
        message.starts_with(place) && message.contains(words),
        "not {place} {words}: {message}"
    );
}

//! What a program's file tells about it, without running it.

use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use warpguard_runtime::Kernel;
use warpguard_runtime::image::elf::{self, Section};
use warpguard_runtime::image::fatbin::{self, Code, Entry};
use warpguard_runtime::image::{Image, Target};

/// What [`inspect`] has found in a program's file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Inspection {
    pub path: PathBuf,
    pub runtime: CudaRuntime,
    /// The kernels in the file itself, by name. Its libraries may hold more.
    pub kernels: Vec<InspectedKernel>,
}

/// How a program is linked with the CUDA runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CudaRuntime {
    /// nvcc's default. Such a program needs a GPU, unless it is linked again with `-cudart shared`.
    Static,
    /// `libcudart.so.MAJOR`. The CPU device serves 12 and 13.
    Shared { major: u32 },
    /// A script, a user of the driver API, or a program whose libraries use CUDA, if any do.
    Absent,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InspectedKernel {
    /// The mangled name.
    pub name: String,
    /// The architecture of each PTX that holds it: 75 for `compute_75`. Empty if none does.
    pub ptx: Vec<u32>,
    /// Why it can't be covered, with the remedy. A device or a launch may add other reasons.
    pub uncovered: Option<String>,
}

/// Reads a program's file, which is looked up as a shell would.
pub fn inspect(program: &OsStr) -> Result<Inspection> {
    let path = resolve(program)?;
    let file = std::fs::read(&path).map_err(Error::io(&path))?;
    let sections = elf::sections(&file).unwrap_or_default();
    Ok(Inspection { path, runtime: runtime(&file, &sections), kernels: kernels(&sections) })
}

fn section<'a>(sections: &[Section<'a>], name: &str) -> &'a [u8] {
    sections.iter().find(|section| section.name == name).map_or(&[], |section| section.data)
}

fn runtime(file: &[u8], sections: &[Section]) -> CudaRuntime {
    let needed = elf::needed_libraries(file).unwrap_or_default();
    let major = |name: &str| name.strip_prefix("libcudart.so.")?.split('.').next()?.parse().ok();
    // Programs are often stripped, but the runtime keeps the names of its errors and of the driver.
    let holds = |text: &[u8]| section(sections, ".rodata").windows(text.len()).any(|w| w == text);
    match needed.into_iter().find_map(major) {
        Some(major) => CudaRuntime::Shared { major },
        None if holds(b"cudaErrorCudartUnloading") && holds(b"libcuda.so") => CudaRuntime::Static,
        None => CudaRuntime::Absent,
    }
}

fn kernels(sections: &[Section]) -> Vec<InspectedKernel> {
    let inputs = fatbin::all_in(section(sections, "__nv_relfatbin"));
    let mut in_inputs = BTreeMap::new();
    inputs.iter().for_each(|input| note_kernels(input, &mut in_inputs));
    // The oldest PTX is the one that most devices would take.
    let target = Target { architecture: 0, driver: None };
    let mut kernels = Vec::new();
    for binary in fatbin::all_in(section(sections, ".nv_fatbin")) {
        let mut found = BTreeMap::new();
        note_kernels(binary, &mut found);
        // Only the running program knows which code was linked from these inputs.
        let is_linked =
            found.iter().all(|(name, ptx)| ptx.is_empty() && in_inputs.contains_key(name));
        let image = Arc::new(match is_linked {
            true => Image::linked_by_nvcc(binary, &inputs, target),
            false => Image::new(binary, target),
        });
        kernels.extend(found.into_iter().map(|(name, own_ptx)| {
            let ptx = if is_linked { in_inputs[&name].clone() } else { own_ptx };
            let uncovered = Kernel::new(image.clone(), name.clone()).uncovered();
            InspectedKernel { name, ptx, uncovered }
        }));
    }
    kernels.sort_by(|a, b| (&a.name, &a.ptx).cmp(&(&b.name, &b.ptx)));
    kernels.dedup();
    kernels
}

/// Adds a fat binary's kernels to `found`, each with the architectures of the PTX that holds it.
fn note_kernels(binary: &[u8], found: &mut BTreeMap<String, Vec<u32>>) {
    for entry in fatbin::entries(binary).unwrap_or_default() {
        for name in kernel_names(&entry).unwrap_or_default() {
            let known = found.entry(name).or_default();
            if entry.code == Code::Ptx && !known.contains(&entry.architecture) {
                known.push(entry.architecture);
            }
        }
    }
}

fn kernel_names(entry: &Entry) -> Option<Vec<String>> {
    Some(match entry.code {
        // This scans words and doesn't parse, so that a kernel is listed even if its PTX can't be
        // read.
        Code::Ptx => {
            let text = entry.text()?;
            let words =
                text.split(|c: char| c.is_whitespace() || c == '(').filter(|w| !w.is_empty());
            let pairs = words.clone().zip(words.skip(1));
            pairs.filter(|&(word, _)| word == ".entry").map(|(_, name)| name.to_owned()).collect()
        }
        // Only kernels have a bank of parameters.
        Code::Machine => (elf::sections(&entry.unpack()?)?.iter())
            .filter_map(|section| section.name.strip_prefix(".nv.constant0.").map(str::to_owned))
            .collect(),
        Code::Other => Vec::new(),
    })
}

/// The program's absolute path. Symbolic links are not followed, since a virtual environment's
/// `python` depends on its link.
pub fn resolve(program: &OsStr) -> Result<PathBuf> {
    let executable = |path: &PathBuf| {
        path.metadata().is_ok_and(|data| data.is_file() && data.permissions().mode() & 0o111 != 0)
    };
    let found = if program.as_encoded_bytes().contains(&b'/') {
        Some(Path::new(program).to_owned()).filter(|path| path.is_file())
    } else {
        let path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&path).map(|folder| folder.join(program)).find(executable)
    };
    let found = found.ok_or_else(|| Error::NoProgram(program.to_owned()))?;
    std::path::absolute(&found).map_err(Error::io(&found))
}

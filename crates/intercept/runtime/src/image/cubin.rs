//! What a cubin was made from: its PTX, where Triton or `ptxas` has kept that, and its options.

use super::elf::{self, Section};
use super::field;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Cubins of libraries are larger, and have many functions.
const LARGEST: usize = 16 << 20;

/// Whether there is any hope, so that the cubin is worth keeping.
pub fn may_have_ptx(cubin: &[u8]) -> bool {
    elf::sections(cubin).is_some_and(|sections| {
        embedded(&sections).is_some()
            || (cubin.len() < LARGEST && elf::functions(&sections).len() == 1)
    })
}

/// The PTX and the options of `ptxas`. Triton's cache comes first, since only that text has source
/// lines.
pub fn source(cubin: &[u8]) -> Option<(String, String)> {
    let sections = elf::sections(cubin)?;
    let cached = triton_cache().and_then(|cache| cached(&cache, cubin, &elf::functions(&sections)));
    let (ptx, noted) = cached.or_else(|| {
        Some((String::from_utf8_lossy(embedded(&sections)?).replace('\0', "\n"), String::new()))
    })?;
    Some((ptx, options(cubin).unwrap_or(noted)))
}

/// The content of the first note in a section. It follows three words and the owner's name.
fn note<'a>(cubin: &'a [u8], names: &[&str]) -> Option<&'a [u8]> {
    let note = elf::sections(cubin)?.into_iter().find(|own| names.contains(&own.name))?.data;
    let start = 12 + field(note, 0, 4)?.next_multiple_of(4) as usize;
    note.get(start..)?.get(..field(note, 4, 4)? as usize)
}

/// The options that `ptxas` was given. Before CUDA 13, it noted them only for Blackwell.
pub fn options(cubin: &[u8]) -> Option<String> {
    // A version and five offsets come before the strings: of the object's name, and of the tool's
    // name, release, build and arguments.
    let note = note(cubin, &[".note.nv.tkinfo"])?;
    let string = |at| elf::string(note.get(24..)?, field(note, at, 4)?);
    string(20)
        .filter(|_| string(8).is_some_and(|tool| tool.starts_with("ptxas")))
        .map(str::to_owned)
}

/// Whether the header of a cubin from CUDA 12 says that it is for `sm_90a`.
pub fn is_specific(cubin: &[u8]) -> bool {
    field(cubin, 8, 1) <= Some(7) && field(cubin, 48, 4).is_some_and(|flags| flags & 0x800 != 0)
}

/// The architecture of the PTX: 80 for `compute_80`.
pub fn source_architecture(cubin: &[u8]) -> Option<u32> {
    // Up to version 7 of the format, it is the third byte of the header's flags.
    let architecture = match field(cubin, 8, 1)? {
        ..=7 => field(cubin, 50, 1),
        _ => field(note(cubin, &[".note.nv.cuinfo", ".note.nv.cuver"])?, 2, 2),
    };
    architecture.map(|own| own as u32)
}

/// With `-lineinfo`, `ptxas` keeps its input, a zero after each line. Lines keep their numbers, but
/// comments and debug directives are blank. A linked cubin has one such section for each input,
/// under other names, and none of them is the whole.
fn embedded<'a>(sections: &[Section<'a>]) -> Option<&'a [u8]> {
    let mut texts = sections.iter().filter(|section| section.name.starts_with(".nv_debug_ptx_txt"));
    let only = texts.next().filter(|_| texts.next().is_none())?;
    (only.name == ".nv_debug_ptx_txt").then_some(only.data)
}

fn triton_cache() -> Option<PathBuf> {
    let home = || env::var_os("TRITON_HOME").or_else(|| env::var_os("HOME"));
    let default = || Some(PathBuf::from(home()?).join(".triton/cache"));
    env::var_os("TRITON_CACHE_DIR").map(PathBuf::from).or_else(default)
}

/// Each compilation has a folder, with a file for each stage. The PTX belongs to this cubin if the
/// cubin beside it has the same bytes.
fn cached(cache: &Path, cubin: &[u8], names: &[&str]) -> Option<(String, String)> {
    let mut folders: Vec<_> = fs::read_dir(cache).ok()?.flatten().map(|e| e.path()).collect();
    folders.sort();
    let files =
        folders.iter().flat_map(|f| names.iter().map(move |name| f.join(format!("{name}.cubin"))));
    let mut same = files
        .filter(|file| file.metadata().is_ok_and(|data| data.len() == cubin.len() as u64))
        .filter(|file| fs::read(file).is_ok_and(|bytes| bytes == cubin));
    same.find_map(|file| {
        let ptx = fs::read_to_string(file.with_extension("ptx")).ok()?;
        Some((ptx, triton_options(&file.with_extension("json")).unwrap_or_default()))
    })
}

/// What Triton gave to `ptxas`, by its record of the compilation.
fn triton_options(metadata: &Path) -> Option<String> {
    let record: serde_json::Value = serde_json::from_slice(&fs::read(metadata).ok()?).ok()?;
    let fuses = record["enable_fp_fusion"].as_bool().unwrap_or(true);
    Some(format!("--fmad={fuses} {}", record["ptx_options"].as_str().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_ptx_beside_the_same_cubin_is_taken() {
        let cache = tempfile::tempdir().unwrap();
        for (folder, cubin) in [("a", "code 1"), ("b", "code 2")] {
            let folder = cache.path().join(folder);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("k.cubin"), cubin).unwrap();
            fs::write(folder.join("k.ptx"), format!("source of {cubin}")).unwrap();
        }
        let record = r#"{"enable_fp_fusion": false, "ptx_options": "-dlcm=cg"}"#;
        fs::write(cache.path().join("b/k.json"), record).unwrap();
        let (ptx, options) = cached(cache.path(), b"code 2", &["k"]).unwrap();
        assert_eq!([ptx, options], ["source of code 2", "--fmad=false -dlcm=cg"]);
        assert_eq!(cached(cache.path(), b"code 3", &["k"]), None);
    }
}

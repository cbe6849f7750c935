//! What a cubin was made from: its PTX, where Triton or `ptxas` has kept that, and its options.

use super::elf::{self, Section};
use super::{Unit, field};
use object::LittleEndian;
use std::path::{Path, PathBuf};
use std::{env, fs};
use warpguard_passes::AssemblerOptions;

/// A larger cubin is not looked for in Triton's cache. It comes from a library, as does one with
/// many functions.
const LARGEST: usize = 16 << 20;
/// Up to this version of the cubin format, the header's flags describe the architecture.
const LAST_ABI_WITH_FLAGS: u8 = 7;
/// The flag of code for `sm_90a`, in those versions.
const SPECIFIC: u32 = 0x800;
/// The section that has a note for each tool that has worked on the cubin.
const TOOLS: &str = ".note.nv.tkinfo";

/// Whether the cubin's PTX might be found, in itself or in Triton's cache. Only then is it worth
/// keeping a copy.
pub fn may_have_ptx(cubin: &[u8]) -> bool {
    elf::sections(cubin).is_some_and(|sections| {
        embedded(&sections).is_some()
            || (cubin.len() < LARGEST && elf::functions(&sections).len() == 1)
    })
}

/// The cubin's PTX and the options that `ptxas` was given. Triton's cache is tried first, since
/// only its text has source lines.
pub fn source(cubin: &[u8]) -> Option<(String, String)> {
    let sections = elf::sections(cubin)?;
    let cached = triton_cache().and_then(|cache| cached(&cache, cubin, &elf::functions(&sections)));
    let (ptx, noted) = cached.or_else(|| Some((as_text(embedded(&sections)?), String::new())))?;
    Some((ptx, options(cubin).unwrap_or(noted)))
}

/// Whether a linker has made the cubin, and some of its inputs have left their PTX in it.
pub fn holds_inputs(cubin: &[u8]) -> bool {
    elf::sections(cubin).is_some_and(|sections| !embedded_inputs(&sections).is_empty())
}

/// The PTX and the options of each input of a linked cubin. `None` unless its notes show that it
/// holds the PTX of every input, and that all had the same options.
pub fn inputs(cubin: &[u8]) -> Option<Vec<Unit>> {
    let texts = embedded_inputs(&elf::sections(cubin)?);
    let noted: Vec<_> = all_options(cubin).into_iter().map(AssemblerOptions::parse).collect();
    let is_whole = noted.len() == texts.len() && noted.iter().all(|options| *options == noted[0]);
    is_whole.then(|| texts.into_iter().map(as_text).zip(noted).collect())
}

/// The options that `ptxas` was given. Before CUDA 13, it noted them only for Blackwell.
pub fn options(cubin: &[u8]) -> Option<String> {
    ptxas_options(elf::notes(cubin, &[TOOLS]).first()?).map(str::to_owned)
}

/// The options of each run of `ptxas` that went into a linked cubin, where it has noted them.
pub fn all_options(cubin: &[u8]) -> Vec<&str> {
    elf::notes(cubin, &[TOOLS]).into_iter().filter_map(ptxas_options).collect()
}

/// The arguments in a tool's note, if that tool is `ptxas`.
fn ptxas_options(note: &[u8]) -> Option<&str> {
    // A version and five offsets come before the strings: of the object's name, and of the tool's
    // name, release, build and arguments.
    let string = |at| elf::string(note.get(24..)?, field(note, at, 4)?);
    string(20).filter(|_| string(8).is_some_and(|tool| tool.starts_with("ptxas")))
}

/// Whether the header of a cubin from CUDA 12 says that it is for `sm_90a`.
pub fn is_specific(cubin: &[u8]) -> bool {
    architecture_flags(cubin).is_some_and(|flags| flags & SPECIFIC != 0)
}

/// The architecture of the PTX that the cubin was made from: 80 for `compute_80`.
pub fn source_architecture(cubin: &[u8]) -> Option<u32> {
    if let Some(flags) = architecture_flags(cubin) {
        return Some(flags >> 16 & 0xff);
    }
    let note = *elf::notes(cubin, &[".note.nv.cuinfo", ".note.nv.cuver"]).first()?;
    Some(field(note, 2, 2)? as u32)
}

/// The header's flags, or `None` in a later version of the format, which uses a note instead.
fn architecture_flags(cubin: &[u8]) -> Option<u32> {
    let header = elf::header(cubin)?;
    (header.e_ident.abi_version <= LAST_ABI_WITH_FLAGS).then(|| header.e_flags.get(LittleEndian))
}

/// The PTX that the cubin holds, if any.
///
/// With `-lineinfo`, `ptxas` keeps its input, with a zero after each line. Lines keep their
/// numbers, but comments and debug directives are blank. A linked cubin has one such section for
/// each input, under other names, and none of them is the whole.
fn embedded<'a>(sections: &[Section<'a>]) -> Option<&'a [u8]> {
    let mut texts = sections.iter().filter(|section| section.name.starts_with(".nv_debug_ptx_txt"));
    let only = texts.next().filter(|_| texts.next().is_none())?;
    (only.name == ".nv_debug_ptx_txt").then_some(only.data)
}

/// The PTX that a linked cubin holds, of each input that was assembled with `-lineinfo`.
fn embedded_inputs<'a>(sections: &[Section<'a>]) -> Vec<&'a [u8]> {
    let texts = sections.iter().filter(|section| section.name.starts_with(".nv_debug_ptx_txt."));
    texts.map(|section| section.data).collect()
}

fn as_text(embedded: &[u8]) -> String {
    String::from_utf8_lossy(embedded).replace('\0', "\n")
}

fn triton_cache() -> Option<PathBuf> {
    let home = || env::var_os("TRITON_HOME").or_else(|| env::var_os("HOME"));
    let default = || Some(PathBuf::from(home()?).join(".triton/cache"));
    env::var_os("TRITON_CACHE_DIR").map(PathBuf::from).or_else(default)
}

/// Finds the cubin's PTX and options in Triton's cache. Each compilation has a folder there, with a
/// file for each stage. A PTX file belongs to this cubin if the cubin beside it has the same bytes.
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

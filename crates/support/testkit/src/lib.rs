//! Compiles CUDA sources for the tests. A dev-dependency only.
//!
//! Everything compiled is kept under `target/test-programs`, named by the sources' content and the
//! flags. The name depends neither on where the repository lies nor on the compiler's path, so a
//! copy of that folder serves a machine that has no compiler. After changing compilers by hand,
//! delete the folder.
//!
//! These functions panic when a tool is missing or a build fails: a test that can't run must not
//! pass.

mod cache;
mod sampling;

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use cache::cached;
pub use sampling::{sample, scaled};

/// The repository's root. `WARPGUARD_ROOT` overrides it, for test binaries run on another machine.
pub fn root() -> PathBuf {
    let root = match env::var_os("WARPGUARD_ROOT") {
        Some(root) => PathBuf::from(root),
        None => Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.."),
    };
    root.canonicalize().unwrap_or_else(|error| {
        panic!("no repository at {}: {error}. Set WARPGUARD_ROOT to its folder.", root.display())
    })
}

/// The path of `nvcc`.
pub fn nvcc() -> PathBuf {
    tool(&["nvcc"])
}

/// The path of `ptxas`.
pub fn ptxas() -> PathBuf {
    tool(&["ptxas"])
}

/// The first of `names` that is in `.toolchain/cuda/bin` or on `PATH`.
pub fn tool(names: &[&str]) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut folders = vec![root().join(".toolchain/cuda/bin")];
    folders.extend(env::split_paths(&path));
    names
        .iter()
        .flat_map(|name| folders.iter().map(move |folder| folder.join(name)))
        .find(|candidate| candidate.is_file())
        .unwrap_or_else(|| {
            panic!(
                "{} is neither in .toolchain/cuda/bin nor on PATH. Run scripts/test.sh, which \
                 installs what the tests need.",
                names.join(" or ")
            )
        })
}

/// The folder that holds NVIDIA's own `libcudart`, for programs built with `-cudart shared`.
pub fn cuda_libraries() -> PathBuf {
    let nvcc = nvcc().canonicalize().expect("nvcc was just found");
    let toolkit = nvcc.ancestors().nth(2).expect("nvcc lies in a toolkit's bin folder");
    let lib64 = toolkit.join("lib64");
    if lib64.is_dir() { lib64 } else { toolkit.join("lib") }
}

/// Builds `source` (relative to [`root`]) with nvcc, and returns the program's path.
///
/// The program is named after its source. With no `flags` it has nvcc's defaults: the static
/// runtime, and both machine code and PTX. nvcc runs in [`root`], so flags may hold relative paths.
pub fn program(source: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
    let source = source.as_ref();
    let name = source.file_stem().unwrap_or_default().to_string_lossy();
    cached(&name, &[source], flags, |output| {
        let mut command = compiler(source, flags, output);
        command.arg("-L").arg(cuda_libraries());
        command
    })
}

/// The PTX that nvcc makes of `source` (relative to [`root`]).
pub fn ptx(source: impl AsRef<Path>, flags: &[&str]) -> String {
    let source = source.as_ref();
    let name = format!("{}.ptx", source.file_stem().unwrap_or_default().to_string_lossy());
    let path = cached(&name, &[source], flags, |output| {
        let mut command = compiler(source, flags, output);
        command.arg("-ptx");
        command
    });
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Assembles PTX for an architecture such as `sm_90`. The error is what `ptxas` printed.
pub fn assemble(ptx: &str, arch: &str) -> Result<Vec<u8>, String> {
    let folder = tempfile::tempdir().expect("a temporary folder for ptxas");
    fs::write(folder.path().join("module.ptx"), ptx).expect("room for the PTX");
    // The object records ptxas's arguments, so they must not name the temporary folder.
    let output = Command::new(ptxas())
        .current_dir(folder.path())
        .args(["-arch", arch, "module.ptx", "-o", "module.cubin"])
        .output()
        .expect("ptxas starts");
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{message}ptxas ended with {}", output.status));
    }
    Ok(fs::read(folder.path().join("module.cubin")).expect("ptxas wrote its output"))
}

fn compiler(source: &Path, flags: &[&str], output: &Path) -> Command {
    let mut command = Command::new(nvcc());
    command.arg(source).args(flags).arg("-o").arg(output);
    command
}

/// Builds C files (relative to [`root`]) with the first of `compilers`. Only the first source is
/// compiled. The others are files that it includes by a macro, so they count for the cache's key.
pub fn host_program(compilers: &[&str], sources: &[&str], flags: &[&str]) -> PathBuf {
    let paths: Vec<&Path> = sources.iter().map(Path::new).collect();
    let name = paths[0].file_stem().unwrap_or_default().to_string_lossy();
    cached(&name, &paths, &[compilers, flags].concat(), |output| {
        let mut command = Command::new(tool(compilers));
        command.arg(sources[0]).args(flags).arg("-o").arg(output);
        command
    })
}

/// The WebAssembly module that `warpguard test` makes of C files. It is cached, so that a machine
/// without clang can use it.
pub fn module(warpguard: impl AsRef<Path>, sources: &[&str], flags: &[&str]) -> PathBuf {
    let all: Vec<&Path> = sources
        .iter()
        .chain(&["crates/suites/ctest/c/runtime.c", "crates/suites/ctest/src/ir/mod.rs"])
        .map(Path::new)
        .collect();
    cached("module.wasm", &all, flags, |output| {
        let mut command = Command::new(warpguard.as_ref());
        command.arg("test").args(sources).args(flags).arg("--save-module").arg(output);
        command
    })
}

/// The name and the record size of each example in `examples/embedded`, and the program that
/// generates their cases.
pub fn embedded_examples() -> (Vec<(String, String)>, PathBuf) {
    let generator = host_program(&["cc"], &["examples/embedded/generate.c"], &["-O2"]);
    let list = Command::new(&generator).output().expect("the generator starts").stdout;
    let entry = |line: &str| line.split_once(' ').map(|(name, size)| (name.into(), size.into()));
    (String::from_utf8_lossy(&list).lines().filter_map(entry).collect(), generator)
}

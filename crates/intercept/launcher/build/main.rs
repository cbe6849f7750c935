//! Builds the shims and the checkpoint library, which the library embeds.

mod stubs;

use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const CORE: &str = "libwarpguard_shim.so";
const FTI: &str = "libwarpguard_fti.a";
const HOST_INPUTS: &str = "libwarpguard_host_inputs.so";
const HEADERS: [&str; 3] = ["fti.h", "cuda_backup.h", "warpguard_slice.h"];

fn main() {
    let out = PathBuf::from(variable("OUT_DIR"));
    let shim = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../shim");
    let fti = shim.join("../../checkpoints/fti");
    let optimised = variable("PROFILE") == "release";
    build(&shim, if optimised { "release" } else { "embedded-dev" }, CORE, &out);
    build(&fti, if optimised { "library" } else { "embedded-dev" }, FTI, &out);
    // Two thirds of it are of no use to a linker. It serves without this too.
    _ = Command::new("strip")
        .args(["-S", "-R", ".llvmbc", "-R", ".llvmcmd"])
        .arg(out.join(FTI))
        .output();

    let driver = symbols(&shim.join("symbols/driver.txt"), None);
    let mut libraries = vec![out.join(CORE), link(&out, "libcuda.so.1", 0, &driver)];
    for major in [12, 13] {
        let runtime = symbols(&shim.join("symbols/runtime.txt"), Some(major));
        libraries.push(link(&out, &format!("libcudart.so.{major}"), major, &runtime));
    }

    libraries.push(compile_host_inputs(&shim.join("host_inputs"), &out));

    for name in HEADERS {
        watch(&fti.join("include").join(name));
        fs::copy(fti.join("include").join(name), out.join(name)).expect("room in OUT_DIR");
    }
    libraries.extend(HEADERS.into_iter().chain([FTI]).map(|name| out.join(name)));

    let mut hasher = twox_hash::XxHash3_64::new();
    libraries.iter().for_each(|path| hasher.write(&fs::read(path).expect("it was just built")));
    println!("cargo::rustc-env=SHIMS_HASH={:016x}", hasher.finish());
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?} ended with {status}");
}

/// Cargo can't embed one crate's library in another, so it is run again. The outer build holds the
/// lock of its own folder; all its profiles share the inner one.
fn build(package: &Path, profile: &str, library: &str, out: &Path) {
    let outer = out.ancestors().find(|folder| folder.join("CACHEDIR.TAG").exists());
    let folder = outer.unwrap_or(out).join("shims");
    let target = variable("TARGET");
    run(Command::new(variable("CARGO"))
        .args(["build", "--profile", profile, "--quiet", "--target", &target, "--manifest-path"])
        .arg(package.join("Cargo.toml"))
        .arg("--target-dir")
        .arg(&folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_PROFILE_RELEASE_PANIC", "abort")
        .env("CARGO_PROFILE_RELEASE_STRIP", "symbols")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CLIPPY_ARGS"));

    let built = folder.join(target).join(profile).join(library);
    fs::copy(&built, out.join(library)).expect("cargo built it");

    // Cargo lists every source file of the workspace that went into it, with spaces escaped.
    let listed = fs::read_to_string(built.with_extension("d")).expect("cargo lists the sources");
    let listed = listed.split_once(": ").map_or("", |(_, sources)| sources).replace("\\ ", "\0");
    for source in listed.split_whitespace().map(|word| PathBuf::from(word.replace('\0', " "))) {
        watch(&source);
        let manifests = source.ancestors().map(|folder| folder.join("Cargo.toml"));
        manifests.filter(|manifest| manifest.exists()).for_each(|manifest| watch(&manifest));
    }
    Some(package.join("../../../Cargo.lock"))
        .filter(|lock| lock.exists())
        .inspect(|lock| watch(lock));
}

/// It is in C, since its functions are variadic and need their return addresses.
fn compile_host_inputs(sources: &Path, out: &Path) -> PathBuf {
    watch(sources);
    let mut command = cc::Build::new().debug(false).opt_level(2).get_compiler().to_command();
    // The C library declares that many of these parameters are never null, and accepts null all the same.
    command.args(["-shared", "-s", "-fno-delete-null-pointer-checks", "-Wno-nonnull-compare"]);
    command.args(["clocks.c", "process.c", "random.c", "streams.c"].map(|name| sources.join(name)));
    run(command.args(["-ldl", "-lpthread", "-o"]).arg(out.join(HOST_INPUTS)));
    out.join(HOST_INPUTS)
}

/// The first word of each line; with `major`, only of the lines that list it.
fn symbols(list: &Path, major: Option<u32>) -> Vec<String> {
    watch(list);
    let text = fs::read_to_string(list).unwrap_or_else(|e| panic!("{}: {e}", list.display()));
    let wanted =
        |line: &&str| major.is_none_or(|major| line.split(' ').any(|w| w.parse() == Ok(major)));
    let lines = text.lines().filter(|line| !line.starts_with('#')).filter(wanted);
    lines.filter_map(|line| line.split(' ').next().map(str::to_owned)).collect()
}

/// A library of stubs, which finds the core in the folder above its own.
fn link(out: &Path, name: &str, major: u32, symbols: &[String]) -> PathBuf {
    let (library, source) = (out.join(name), out.join(format!("{name}.s")));
    let assembly = stubs::assembly(&variable("CARGO_CFG_TARGET_ARCH"), major, symbols);
    fs::write(&source, assembly).expect("room in OUT_DIR");
    let mut command = cc::Build::new().debug(false).get_compiler().to_command();
    command.args([
        "-shared",
        "-nostdlib",
        "-s",
        // Unlike a RUNPATH, this wins over another release's core on LD_LIBRARY_PATH.
        "-Wl,--disable-new-dtags,-rpath,$ORIGIN/..",
        &format!("-Wl,-soname,{name}"),
    ]);
    if major != 0 {
        // Programs ask for the runtime's symbols with its name as their version.
        let script = out.join(format!("{name}.map"));
        fs::write(&script, format!("{name} {{ global: cuda*; __cuda*; local: *; }};"))
            .expect("room");
        command.args(["-Xlinker", "--version-script", "-Xlinker"]).arg(script);
    }
    run(command.arg(source).arg("-L").arg(out).arg(format!("-l:{CORE}")).arg("-o").arg(&library));
    library
}

//! Builds C sources: to WebAssembly with clang, and for the host with its own compiler.

use crate::{Error, Result, ir};
use regex::bytes::Regex;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};
use twox_hash::XxHash3_128;

const INSTALL: &str =
    "on Debian: apt-get install clang-19 lld-19 wasi-libc libclang-rt-19-dev-wasm32";
const DEBIAN_HEADERS: &str = "/usr/include/wasm32-wasi";
/// They keep the compiler from removing the faults that a test should find, and from fusing floats.
/// On Arm, `char` would be signed only in WebAssembly.
const FAITHFUL: &[&str] = &[
    "-O2",
    "-ffp-contract=off",
    "-fno-delete-null-pointer-checks",
    "-fno-finite-loops",
    "-fsigned-char",
];
/// A division by a zero that the compiler can see would give any number. `runtime.c` has the handler.
const DIVISIONS: &[&str] = &[
    "-fsanitize=integer-divide-by-zero",
    "-fsanitize-minimal-runtime",
    "-fno-sanitize-recover=all",
];
/// GCC takes these old habits, and so did clang.
const LENIENT: &[&str] = &[
    "-Wno-error=implicit-function-declaration",
    "-Wno-error=implicit-int",
    "-Wno-error=int-conversion",
    "-Wno-error=incompatible-function-pointer-types",
];
/// The stack is placed later. Nothing lies in the first MiB, so that null accesses are found.
const LINK: &[&str] = &[
    "-Wl,--strip-debug,--export=__data_end,--global-base=1048576,-z,stack-size=16",
    "-lm",
    "-lwasi-emulated-process-clocks",
];

#[derive(Debug, Clone, Default)]
pub struct Sources {
    /// C files, or one ready module.
    pub files: Vec<PathBuf>,
    pub flags: Vec<OsString>,
}

impl Sources {
    /// The WebAssembly that a suite would run. `folder` is a private one.
    pub fn build(&self, folder: &Path) -> Result<Vec<u8>> {
        Ok(Toolchain::clang()?.module(&self.units(), &self.flags, folder, None)?.0)
    }

    pub(crate) fn module(&self) -> Option<&Path> {
        self.files
            .iter()
            .map(PathBuf::as_path)
            .find(|own| own.extension().is_some_and(|own| own.eq_ignore_ascii_case("wasm")))
    }

    pub(crate) fn units(&self) -> Vec<Unit> {
        let unit = |path: &PathBuf| Unit {
            path: Path::new(if path.starts_with("-") { "." } else { "" }).join(path),
            flags: self.flags.clone(),
        };
        self.files.iter().map(unit).collect()
    }
}

/// One file to compile.
#[derive(Clone)]
pub(crate) struct Unit {
    pub path: PathBuf,
    pub flags: Vec<OsString>,
}

impl Unit {
    /// A file that warpguard writes.
    pub fn written(folder: &Path, name: &str, text: impl AsRef<[u8]>) -> Result<Unit> {
        let path = folder.join(name);
        fs::write(&path, text)
            .map_err(|cause| Error::Target(format!("{}: {cause}", path.display())))?;
        Ok(Unit { path, flags: Vec::new() })
    }
}

/// A compiler, with the flags that all its commands start with.
pub struct Toolchain {
    program: OsString,
    flags: Vec<OsString>,
    makes_modules: bool,
}

fn is_installed(program: &OsStr) -> bool {
    Command::new(program)
        .arg("--version")
        .stdin(Stdio::null())
        .output()
        .is_ok_and(|own| own.status.success())
}

impl Toolchain {
    /// The clang that makes WebAssembly.
    pub fn clang() -> Result<Toolchain> {
        let names = match env::var_os("WARPGUARD_CLANG") {
            Some(name) => vec![name],
            None => {
                ["clang-19", "clang", "clang-21", "clang-20", "clang-18"].map(Into::into).into()
            }
        };
        let program = names.into_iter().find(|own| is_installed(own)).ok_or_else(|| {
            Error::Target(format!("there is no clang; {INSTALL}. WARPGUARD_CLANG names another"))
        })?;
        let own =
            ["--target=wasm32-wasi", "-mnontrapping-fptoint", "-D_WASI_EMULATED_PROCESS_CLOCKS"];
        let mut flags: Vec<OsString> = own.iter().chain(LENIENT).map(Into::into).collect();
        if let Some(root) = env::var_os("WASI_SYSROOT") {
            flags.extend(["--sysroot".into(), root]);
        } else if Path::new(DEBIAN_HEADERS).is_dir() {
            // Otherwise the host's headers stand in for those that WASI lacks.
            flags.extend(["-nostdlibinc", "-idirafter", DEBIAN_HEADERS].map(Into::into));
        }
        flags.push("-Wno-unused-command-line-argument".into());
        Ok(Toolchain { program, flags, makes_modules: true })
    }

    pub(crate) fn host(flags: &[&str]) -> Result<Toolchain> {
        let program = env::var_os("CC").unwrap_or("cc".into());
        if !is_installed(&program) {
            return Err(Error::Target(format!(
                "there is no compiler `{}`; install one, or name it in CC",
                program.display()
            )));
        }
        Ok(Toolchain {
            program,
            flags: flags.iter().map(Into::into).collect(),
            makes_modules: false,
        })
    }

    pub fn name(&self) -> String {
        self.program.to_string_lossy().into_owned()
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.flags).stdin(Stdio::null());
        command
    }

    /// What the compiler prints for one file, when given `action`.
    pub(crate) fn apply<S: AsRef<OsStr>>(&self, unit: &Unit, action: &[S]) -> Result<Vec<u8>> {
        output(
            self.command()
                .args(FAITHFUL)
                .args(&unit.flags)
                .args(action)
                .args(["-x", "c"])
                .arg(&unit.path),
        )
    }

    fn objects(&self, units: &[Unit], folder: &Path) -> Result<Vec<PathBuf>> {
        let object = |(at, unit): (usize, &Unit)| {
            // The linker's errors name it.
            let source = unit.path.file_name().unwrap_or_default().to_string_lossy();
            let path = folder.join(format!("{at}-{source:.60}.o"));
            let action = ["-c".as_ref(), "-o".as_ref(), path.as_os_str()];
            if !self.makes_modules {
                return self.apply(unit, &action).map(|_| path);
            }
            let ir = self.apply(
                unit,
                &[DIVISIONS, &["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-"]]
                    .concat(),
            )?;
            let ir = Unit::written(
                folder,
                &format!("{at}.ll"),
                ir::amend(&String::from_utf8_lossy(&ir)),
            )?;
            output(self.command().args(FAITHFUL).args(&unit.flags).args(action).arg(ir.path))
                .map(|_| path)
        };
        units.iter().enumerate().map(object).collect()
    }

    /// With `-O`, clang would hand the module to `wasm-opt`, which drops its names.
    fn link(
        &self,
        objects: &[PathBuf],
        flags: &[OsString],
        more: &[&str],
        to: &Path,
    ) -> Result<()> {
        let flags = flags.iter().filter(|flag| !flag.as_encoded_bytes().starts_with(b"-O"));
        output(self.command().args(objects).args(flags).args(more).arg("-o").arg(to)).map(drop)
    }

    /// Says what is missing, if it can't build a program.
    pub fn check(&self, folder: &Path) -> Result<()> {
        let unit = Unit::written(
            folder,
            "check.c",
            "#include <stdio.h>\nint main(void) { return puts(\"\"); }",
        )?;
        let built = self
            .objects(&[unit], folder)
            .and_then(|own| self.link(&own, &[], &[], &folder.join("check.wasm")));
        built.map_err(|cause| {
            let line = cause
                .to_string()
                .lines()
                .find(|own| own.contains("error"))
                .unwrap_or_default()
                .to_owned();
            Error::Target(format!("{} can't build for WASI ({line}); {INSTALL}", self.name()))
        })
    }

    /// The module, and whether `cache` had it. `flags` are those for linking.
    pub(crate) fn module(
        &self,
        units: &[Unit],
        flags: &[OsString],
        folder: &Path,
        cache: Option<&Path>,
    ) -> Result<(Vec<u8>, bool)> {
        let mut runtime = Unit::written(folder, "runtime.c", include_str!("../c/runtime.c"))?;
        runtime.flags.push("-fno-builtin".into());
        let units = [units, &[runtime]].concat();
        let build = || {
            let entry = cache
                .zip(self.key(&units, flags)?)
                .map(|(cache, key)| cache.join(format!("{key:032x}.wasm")));
            if let Some(module) = entry.as_deref().and_then(cached) {
                return Ok((module, true));
            }
            let (objects, path) = (self.objects(&units, folder)?, folder.join("module.wasm"));
            self.link(&objects, flags, LINK, &path)?;
            let mut module = fs::read(&path).map_err(Error::file(&path))?;
            // Formats for `long double` need a library that would slow down every other program.
            if Regex::new(r"%[-+ #0-9.*]*L[aefgAEFG]").expect("it is valid").is_match(&module) {
                self.link(
                    &objects,
                    flags,
                    &[LINK, &["-lc-printscan-long-double"]].concat(),
                    &path,
                )?;
                module = fs::read(&path).map_err(Error::file(&path))?;
            }
            entry.inspect(|entry| _ = store(entry, &module));
            Ok((module, false))
        };
        build().map_err(|error| self.check(folder).err().unwrap_or(error))
    }

    /// A hash of all that decides the module; none if the flags bring in files of the user's.
    fn key(&self, units: &[Unit], flags: &[OsString]) -> Result<Option<u128>> {
        let brings_files = |flag: &OsString| {
            let flag = flag.to_string_lossy();
            flag != "-lm"
                && (!flag.starts_with('-')
                    || ["-l", "-L", "-Wl", "-Xlinker"].iter().any(|own| flag.starts_with(own)))
        };
        if flags.iter().any(brings_files) {
            return Ok(None);
        }
        let library = output(self.command().arg("-print-file-name=libc.a"))?;
        let library =
            fs::metadata(String::from_utf8_lossy(&library).trim()).and_then(|own| own.modified());
        let mut hash = XxHash3_128::new();
        hash.write(
            format!(
                "{:?}",
                (
                    env!("CARGO_PKG_VERSION"),
                    &self.flags,
                    flags,
                    FAITHFUL,
                    DIVISIONS,
                    LINK,
                    library.ok()
                )
            )
            .as_bytes(),
        );
        hash.write(&output(self.command().arg("--version"))?);
        for unit in units {
            let text = self.apply(unit, &["-E", "-P"])?;
            hash.write(&text.len().to_le_bytes());
            hash.write(&text);
        }
        Ok(Some(hash.finish_128()))
    }

    /// A program for [`Native`](crate::native::Native), in a folder of its own.
    pub(crate) fn server(
        &self,
        units: &[Unit],
        flags: &[OsString],
        folder: &Path,
    ) -> Result<PathBuf> {
        let folder = tempfile::tempdir_in(folder).map_err(Error::file(folder))?.keep();
        let server = Unit::written(&folder, "server.c", include_str!("../c/server.c"))?;
        let (objects, path) =
            (self.objects(&[units, &[server]].concat(), &folder)?, folder.join("program"));
        self.link(&objects, flags, &["-Wl,--wrap=main", "-lm"], &path).map(|()| path)
    }
}

/// An entry is the module and its hash.
fn cached(entry: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(entry).ok()?;
    let (module, hash) = bytes.split_last_chunk()?;
    (XxHash3_128::oneshot(module).to_le_bytes() == *hash).then(|| module.to_vec())
}

fn store(entry: &Path, module: &[u8]) -> std::io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(entry.parent().unwrap_or(entry))?;
    fs::write(&file, [module, &XxHash3_128::oneshot(module).to_le_bytes()].concat())?;
    file.persist(entry).map(drop).map_err(|own| own.error)
}

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.output().map_err(|cause| Error::Target(format!("{name}: {cause}")))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<&str> = said.lines().collect();
    let first = lines
        .iter()
        .position(|line| line.contains("error"))
        .filter(|_| lines.len() > 40)
        .unwrap_or(0);
    let shown: Vec<&str> = lines.into_iter().skip(first).take(40).collect();
    Err(Error::Input(format!("{name} can't build the program:\n{}", shown.join("\n"))))
}

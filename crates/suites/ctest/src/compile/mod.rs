//! Builds C sources: to WebAssembly with clang, and for the host with its own compiler.

mod flags;
mod module;

pub use module::Module;

use crate::{Checks, Error, Result};
use flags::{COMMON_FLAGS, LENIENT};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

const INSTALL: &str =
    "on Debian: apt-get install clang-19 lld-19 wasi-libc libclang-rt-19-dev-wasm32";
const DEBIAN_HEADERS: &str = "/usr/include/wasm32-wasi";
/// Headers that stand in front of wasi-libc's, where it differs from Linux and newlib.
const HEADERS: [(&str, &str); 2] = [
    ("errno.h", include_str!("../../c/include/errno.h")),
    ("math.h", include_str!("../../c/include/math.h")),
];
/// On Linux these define the byte order. Without it, `#if BYTE_ORDER == BIG_ENDIAN` would hold.
const BYTE_ORDER_HEADERS: [&str; 6] =
    ["stdlib.h", "ctype.h", "sys/socket.h", "sys/uio.h", "netinet/in.h", "arpa/inet.h"];
const BYTE_ORDER: &str = include_str!("../../c/include/byte_order.h");
/// Of a compiler's errors, this many lines are shown.
const SHOWN_LINES: usize = 40;

/// The program to test, and how to compile it.
#[derive(Debug, Clone, Default)]
pub struct Sources {
    /// C files, or one ready module.
    pub files: Vec<PathBuf>,
    pub flags: Vec<OsString>,
    pub checks: Checks,
}

impl Sources {
    /// Compiles the WebAssembly module that a suite would run. `folder` is a private folder for
    /// temporary files.
    pub fn build(&self, folder: &Path) -> Result<Module> {
        Toolchain::clang()?.module(self, &self.units(), folder, None)
    }

    /// The prebuilt `.wasm` file, if one is among the sources.
    pub(crate) fn module(&self) -> Option<&Path> {
        let mut files = self.files.iter().map(PathBuf::as_path);
        files.find(|file| file.extension().is_some_and(|end| end.eq_ignore_ascii_case("wasm")))
    }

    pub(crate) fn units(&self) -> Vec<Unit> {
        let unit = |path: &PathBuf| Unit {
            path: Path::new(if path.starts_with("-") { "." } else { "" }).join(path),
            flags: self.flags.clone(),
            author: Author::User,
        };
        self.files.iter().map(unit).collect()
    }
}

/// Who wrote a source file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Author {
    User,
    /// Such code is treated like the C library's: it names no source lines, and may read unset memory.
    Warpguard,
}

/// One file to compile.
#[derive(Clone)]
pub(crate) struct Unit {
    pub path: PathBuf,
    pub flags: Vec<OsString>,
    pub author: Author,
}

impl Unit {
    /// Writes one of warpguard's own files into `folder`.
    pub fn written(folder: &Path, name: &str, text: impl AsRef<[u8]>) -> Result<Unit> {
        let path = folder.join(name);
        fs::write(&path, text)
            .map_err(|cause| Error::Target(format!("{}: {cause}", path.display())))?;
        Ok(Unit { path, flags: Vec::new(), author: Author::Warpguard })
    }
}

/// A compiler, with the flags that all its commands start with.
#[derive(Clone)]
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
        .is_ok_and(|output| output.status.success())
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
        let program = names.into_iter().find(|name| is_installed(name)).ok_or_else(|| {
            Error::Target(format!("there is no clang; {INSTALL}. WARPGUARD_CLANG names another"))
        })?;
        let target =
            ["--target=wasm32-wasi", "-mnontrapping-fptoint", "-D_WASI_EMULATED_PROCESS_CLOCKS"];
        let mut flags: Vec<OsString> = target.iter().chain(LENIENT).map(Into::into).collect();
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

    /// Adds the headers that the user's sources get. `folder` is a private one.
    pub(crate) fn with_headers(&self, folder: &Path) -> Result<Toolchain> {
        let folder = folder.join("include");
        let with_byte_order =
            BYTE_ORDER_HEADERS.map(|name| (name, format!("#include_next <{name}>\n{BYTE_ORDER}")));
        let replaced = HEADERS.map(|(name, text)| (name, text.to_owned()));
        for (name, text) in replaced.into_iter().chain(with_byte_order) {
            let parent = folder.join(name).with_file_name("");
            fs::create_dir_all(&parent).map_err(Error::file(&parent))?;
            Unit::written(&folder, name, text)?;
        }
        let mut clang = self.clone();
        clang.flags.extend(["-isystem".into(), folder.into()]);
        Ok(clang)
    }

    pub fn name(&self) -> String {
        self.program.to_string_lossy().into_owned()
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.flags).stdin(Stdio::null());
        command
    }

    /// A command that compiles with a unit's flags, which can override `defaults`.
    fn compiler(&self, unit: &Unit, defaults: &[OsString]) -> Command {
        let adapt = if self.makes_modules { flags::for_module } else { flags::for_host };
        let mut command = self.command();
        command.args(COMMON_FLAGS).args(defaults).args(adapt(&unit.flags));
        command
    }

    /// What the compiler prints for one file, when given `action`.
    pub(crate) fn apply(&self, unit: &Unit, action: &[&str]) -> Result<Vec<u8>> {
        Ok(run(self.compiler(unit, &[]).args(action).args(["-x", "c"]).arg(&unit.path))?.output)
    }

    /// Compiles the unit that has this number, and gives the object file and the warnings.
    fn object(&self, number: usize, unit: &Unit, folder: &Path) -> Result<(PathBuf, String)> {
        let path = object_path(number, unit, folder);
        let printed = run(self
            .compiler(unit, &[])
            .args(["-c", "-x", "c"])
            .arg(&unit.path)
            .arg("-o")
            .arg(&path))?;
        Ok((path, printed.warnings))
    }

    /// Compiles and links a small program. If that fails, the error says what to install.
    pub fn check(&self, folder: &Path) -> Result<()> {
        let unit = Unit::written(
            folder,
            "check.c",
            "#include <stdio.h>\nint main(void) { return puts(\"\"); }",
        )?;
        let built = self.object(0, &unit, folder).and_then(|(object, _)| {
            run(self.command().arg(object).arg("-o").arg(folder.join("check.wasm")))
        });
        built.map(drop).map_err(|cause| {
            let cause = cause.to_string();
            let line = cause.lines().find(|line| line.contains("error")).unwrap_or_default();
            Error::Target(format!("{} can't build for WASI ({line}); {INSTALL}", self.name()))
        })
    }

    /// Builds the program for [`Native`](crate::native::Native) in a new folder. Returns its path
    /// and the compiler's warnings.
    pub(crate) fn server(
        &self,
        units: &[Unit],
        flags: &[OsString],
        folder: &Path,
    ) -> Result<(PathBuf, String)> {
        if flags::is_for_arm(flags) {
            units.iter().try_for_each(refuse_long_double)?;
        }
        let folder = tempfile::tempdir_in(folder).map_err(Error::file(folder))?.keep();
        let server = Unit::written(&folder, "server.c", include_str!("../../c/server.c"))?;
        let (mut linker, mut warnings, path) =
            (self.command(), String::new(), folder.join("program"));
        for (number, unit) in units.iter().chain([&server]).enumerate() {
            let (object, diagnostics) = self.object(number, unit, &folder)?;
            linker.arg(object);
            warnings.extend((unit.author == Author::User).then_some(diagnostics));
        }
        run(linker.args(flags::for_host(flags)).args(["-Wl,--wrap=main", "-lm", "-o"]).arg(&path))?;
        Ok((path, warnings))
    }
}

/// Refuses Arm's `long double` in a native build, since the host's C library has only the host's.
fn refuse_long_double(unit: &Unit) -> Result<()> {
    let text = fs::read(&unit.path).map_err(Error::file(&unit.path))?;
    match String::from_utf8_lossy(&text).lines().position(|line| line.contains("long double")) {
        Some(index) if unit.author == Author::User => Err(Error::at(
            &unit.path,
            index as u64 + 1,
            "the native build can't have Arm's `long double`; choose --device cpu or cuda, without --cross-check",
        )),
        _ => Ok(()),
    }
}

/// The path of a unit's object file. It includes the source's name, since the linker's errors show
/// it.
fn object_path(number: usize, unit: &Unit, folder: &Path) -> PathBuf {
    let source = unit.path.file_name().unwrap_or_default().to_string_lossy();
    folder.join(format!("{number}-{source:.60}.o"))
}

/// What a tool that succeeded has printed.
struct Printed {
    output: Vec<u8>,
    warnings: String,
}

fn run(command: &mut Command) -> Result<Printed> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.output().map_err(|cause| Error::Target(format!("{name}: {cause}")))?;
    let diagnostics = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        return Ok(Printed { warnings: diagnostics.into_owned(), output: output.stdout });
    }
    let lines: Vec<&str> = diagnostics.lines().collect();
    let first = lines
        .iter()
        .position(|line| line.contains("error"))
        .filter(|_| lines.len() > SHOWN_LINES)
        .unwrap_or(0);
    let shown: Vec<&str> = lines.into_iter().skip(first).take(SHOWN_LINES).collect();
    Err(Error::Input(format!("{name} can't build the program:\n{}", shown.join("\n"))))
}

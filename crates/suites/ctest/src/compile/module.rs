//! From C to a module: each source to LLVM code, which is amended, optimised and linked. Modules are cached.

use super::{Author, Sources, Toolchain, Unit, flags, object_path, run};
use crate::ir::{self, Places, library};
use crate::{Checks, Error, Result};
use regex::bytes::Regex;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use twox_hash::XxHash3_128;
use warpguard_wasm::FITTED_DATA;

const EMIT_LLVM: &[&str] = &["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-"];
/// Flags for the checks, which need each instruction's line, and recognise clang's own variables by
/// their names.
const DESCRIBE: &[&str] =
    &["-gline-tables-only", "-fdebug-compilation-dir=.", "-fno-discard-value-names"];
/// The linker's flags. The stack is given almost no room, since the translator places it later.
const LINK: &[&str] = &[
    "-Wl,--strip-debug,--export=__data_end,-z,stack-size=16",
    "-Wl,--wrap=__secs_to_zone,--wrap=__tm_to_tzname",
    "-lm",
    "-lwasi-emulated-process-clocks",
];
/// The files that `runtime.c` includes.
const RUNTIME_PARTS: [(&str, &str); 2] =
    [("heap.c", include_str!("../../c/heap.c")), ("library.c", include_str!("../../c/library.c"))];

/// A compiled WebAssembly module.
pub struct Module {
    pub bytes: Vec<u8>,
    pub is_cached: bool,
    /// The compiler's warnings about the user's sources.
    pub warnings: String,
}

/// All that goes into a module.
struct Parts<'a> {
    /// The user's sources, with their amended LLVM code.
    sources: Vec<(&'a Unit, String)>,
    /// warpguard's own C files.
    support: Vec<Unit>,
    linker_flags: Vec<OsString>,
    /// The custom section that is appended to the linked module.
    section: Vec<u8>,
    warnings: String,
}

impl Toolchain {
    /// Builds a module, or takes it from `cache`. `units` are compiled in place of the files of
    /// `sources`.
    pub(crate) fn module(
        &self,
        sources: &Sources,
        units: &[Unit],
        folder: &Path,
        cache: Option<&Path>,
    ) -> Result<Module> {
        let build = || {
            let parts = self.parts(sources, units, folder)?;
            let key = self.key(&parts, &sources.flags)?;
            let entry = cache.zip(key).map(|(cache, key)| cache.join(format!("{key:032x}.wasm")));
            if let Some(bytes) = entry.as_deref().and_then(cached) {
                return Ok(Module { bytes, is_cached: true, warnings: parts.warnings });
            }
            let mut bytes =
                self.link(&self.objects(&parts, folder)?, &parts.linker_flags, sources, folder)?;
            bytes.extend(parts.section);
            entry.inspect(|entry| _ = store(entry, &bytes));
            Ok(Module { bytes, is_cached: false, warnings: parts.warnings })
        };
        build().map_err(|error| self.check(folder).err().unwrap_or(error))
    }

    /// The LLVM code of each unit, before any optimisation, and the warnings.
    fn translate(
        &self,
        units: &[&Unit],
        checks: Checks,
        last: &[&str],
    ) -> Result<(Vec<String>, String)> {
        let (mut all, mut warnings) = (Vec::new(), String::new());
        for unit in units {
            let mut command = self.compiler(unit, &flags::for_checks(checks, &unit.flags));
            command
                .args(EMIT_LLVM)
                .args(DESCRIBE.iter().filter(|_| checks == Checks::On))
                .args(last);
            let printed = run(command.args(["-x", "c"]).arg(&unit.path))?;
            all.push(String::from_utf8_lossy(&printed.output).into_owned());
            warnings += &printed.warnings;
        }
        Ok((all, warnings))
    }

    fn parts<'a>(&self, sources: &Sources, units: &'a [Unit], folder: &Path) -> Result<Parts<'a>> {
        let checks =
            if flags::asks_for_checks(&sources.flags) { Checks::On } else { sources.checks };
        let (users, support): (Vec<&Unit>, Vec<&Unit>) =
            units.iter().partition(|unit| unit.author == Author::User);
        let mut support: Vec<Unit> = support.into_iter().cloned().collect();
        let mut add = |name, text: &str| {
            let flags = [
                "-fno-builtin".into(),
                format!("-DCHECKS={}", u8::from(checks == Checks::On)).into(),
            ];
            Unit::written(folder, name, text)
                .map(|unit| support.push(Unit { flags: flags.into(), ..unit }))
        };
        for (name, text) in RUNTIME_PARTS {
            Unit::written(folder, name, text)?;
        }
        add("runtime.c", include_str!("../../c/runtime.c"))?;

        let clang = self.with_headers(folder)?;
        let (mut code, warnings) = clang.translate(&users, checks, &[])?;
        let uses_errno = library::uses_errno(&code);
        if uses_errno {
            // `-fmath-errno` turns `sqrt` and others into calls. That is slower, so only a program
            // that reads `errno` gets it.
            code = clang.translate(&users, checks, &["-fmath-errno"])?.0;
        }
        let mut linker_flags = flags::for_linker(&sources.flags);
        if flags::is_for_arm(&sources.flags) {
            library::narrow_long_double(&mut code);
            add("arm.c", include_str!("../../c/arm.c"))?;
            linker_flags.push("-Wl,--wrap=vfprintf,--wrap=vfscanf".into());
        }
        if uses_errno {
            add("errno.c", &library::translate_errno(&mut code))?;
        }
        if checks == Checks::On {
            library::check_calls(&mut code);
        }
        let mut places = Places::default();
        let code: Vec<String> =
            code.iter().map(|code| ir::amend(code, checks, &mut places)).collect();
        let section = if checks == Checks::On { places.section() } else { Vec::new() };
        Ok(Parts {
            sources: users.into_iter().zip(code).collect(),
            support,
            linker_flags,
            section,
            warnings,
        })
    }

    fn objects(&self, parts: &Parts, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut objects = Vec::new();
        for unit in &parts.support {
            objects.push(self.object(objects.len(), unit, folder)?.0);
        }
        for (unit, code) in &parts.sources {
            let code = Unit::written(folder, &format!("{}.ll", objects.len()), code)?;
            let path = object_path(objects.len(), unit, folder);
            run(self.compiler(unit, &[]).arg("-c").arg(code.path).arg("-o").arg(&path))?;
            objects.push(path);
        }
        Ok(objects)
    }

    fn link(
        &self,
        objects: &[PathBuf],
        flags: &[OsString],
        sources: &Sources,
        folder: &Path,
    ) -> Result<Vec<u8>> {
        let path = folder.join("module.wasm");
        let link = |libraries: &[&str]| {
            let mut command = self.command();
            // Nothing lies below the data, so that null accesses are found.
            command
                .args(objects)
                .args(flags)
                .args(LINK)
                .arg(format!("-Wl,--global-base={FITTED_DATA}"));
            run(command.args(libraries).arg("-o").arg(&path))?;
            fs::read(&path).map_err(Error::file(&path))
        };
        let module = link(&[])?;
        // Formats for `long double` need a library that would slow down every other program.
        let format = Regex::new(r"%[-+ #0-9.*]*L[aefgAEFG]").expect("it is valid");
        match format.is_match(&module) && !flags::is_for_arm(&sources.flags) {
            true => link(&["-lc-printscan-long-double"]),
            false => Ok(module),
        }
    }

    /// The module's key in the cache: a hash of everything that affects it. `None` if the flags
    /// bring in other files of the user's, so that it can't be cached.
    fn key(&self, parts: &Parts, flags: &[OsString]) -> Result<Option<u128>> {
        let brings_files = |flag: &OsString| {
            let flag = flag.to_string_lossy();
            flag != "-lm"
                && (!flag.starts_with('-')
                    || ["-l", "-L", "-Wl", "-Xlinker"].iter().any(|start| flag.starts_with(start)))
        };
        if flags.iter().any(brings_files) {
            return Ok(None);
        }
        let library = run(self.command().arg("-print-file-name=libc.a"))?.output;
        let library =
            fs::metadata(String::from_utf8_lossy(&library).trim()).and_then(|file| file.modified());
        let settings = (
            env!("CARGO_PKG_VERSION"),
            &self.flags,
            flags,
            flags::COMMON_FLAGS,
            LINK,
            RUNTIME_PARTS,
            library.ok(),
        );
        let mut hash = XxHash3_128::new();
        let mut add = |bytes: &[u8]| {
            hash.write(&bytes.len().to_le_bytes());
            hash.write(bytes);
        };
        add(format!("{settings:?}").as_bytes());
        add(&run(self.command().arg("--version"))?.output);
        add(&parts.section);
        for unit in &parts.support {
            add(&fs::read(&unit.path).map_err(Error::file(&unit.path))?);
        }
        // These lines may name temporary files, and leave no trace in the module.
        let names_file = |line: &&str| {
            line.starts_with("; ModuleID")
                || line.starts_with("source_filename")
                || line.starts_with('!') && line.contains("!DIFile(")
        };
        let lines = parts.sources.iter().flat_map(|(_, code)| code.lines());
        lines.filter(|line| !names_file(line)).for_each(|line| add(line.as_bytes()));
        Ok(Some(hash.finish_128()))
    }
}

/// The module in a cache entry, which ends with the module's hash. `None` if the entry is missing
/// or damaged.
fn cached(entry: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(entry).ok()?;
    let (module, hash) = bytes.split_last_chunk()?;
    (XxHash3_128::oneshot(module).to_le_bytes() == *hash).then(|| module.to_vec())
}

/// Writes a cache entry, which only this user can read.
fn store(entry: &Path, module: &[u8]) -> std::io::Result<()> {
    warpguard_input::write_atomically(entry, |draft| {
        fs::set_permissions(draft, fs::Permissions::from_mode(0o600))?;
        fs::write(draft, [module, &XxHash3_128::oneshot(module).to_le_bytes()].concat())
    })
}

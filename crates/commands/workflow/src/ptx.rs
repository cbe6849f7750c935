//! `warpguard ptx`: a file's PTX after some passes.

use std::path::Path;
use warpguard_device::{Arena, Backing, layout};
use warpguard_error::{Error, Result};
use warpguard_input::decode_ptx;
use warpguard_passes::duplicate::duplicate;
use warpguard_passes::injection::{Group, SiteSelection, uses_wgmma};
use warpguard_passes::instrument::{BuildKind, Options, check_sandboxable, instrument};
use warpguard_passes::replicate::replicate;
use warpguard_passes::sandbox::ReplicaRole;
use warpguard_passes::texture_table::{TABLE, TABLE_BYTES};
use warpguard_passes::{AssemblerOptions, Placement, Refusal, contract, prepare, slice, variables};
use warpguard_protect::{Choice, Redundancy};
use warpguard_ptx::{MAX_TEXT, Module, ParseError, combine, plain_name};
use warpguard_results::kernel_filter;
use warpguard_wasm::{Build, Program};

/// Each pass needs those before it, and brings them along.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pass {
    Contract,
    Place,
    /// It follows `Place`, and no other pass needs it.
    Slice,
    Sandbox,
    Inject,
    /// The first half of block replay: notes which blocks touch each word. It has no hooks for
    /// faults.
    AccessTrace,
    /// The second half of block replay: runs single blocks with a fault.
    BlockJobs,
    InViews,
}

/// Translates a WebAssembly module to the kernel that `warpguard test` uses for a case's first run.
/// `is_plain` says that no pass was asked for.
fn translate(path: &Path, module: &[u8], is_plain: bool) -> Result<String> {
    let refuse = |why: String| Error::Input(format!("{}: {why}", path.display()));
    if !is_plain {
        return Err(refuse("passes take PTX; first print it without any".into()));
    }
    let program = Program::load(module).map_err(|why| refuse(why.to_string()))?;
    let local = Some(program.first_room()).filter(|room| program.layout.fits_local(*room));
    let build = Build { local, bytewise: false, wide_steps: false, image: layout::ORIGIN };
    Ok(program.kernel(build).to_string())
}

/// Returns the file's PTX after `passes`. The passes from `Place` on keep only the kernels that
/// `kernel` matches. `sites` chooses the hooks of `Inject`. With `protection`, kernels become
/// replicas, or compute twice, after `Place`.
pub fn ptx(
    path: &Path,
    passes: &[Pass],
    kernel: Option<&str>,
    sites: SiteSelection,
    protection: Option<Choice>,
) -> Result<String> {
    let bytes = warpguard_input::read(path, MAX_TEXT as u64).map_err(Error::input(path))?;
    if bytes.starts_with(b"\x7fELF") {
        return Err(Error::Input(format!(
            "{} is a binary, not PTX; make PTX with `nvcc -ptx`",
            path.display()
        )));
    }
    if bytes.starts_with(b"\0asm") {
        return translate(path, &bytes, passes.is_empty() && protection.is_none());
    }
    let mut text = decode_ptx(&bytes).map_err(Error::input(path))?;
    let mut module = AssemblerOptions::default()
        .apply(&mut text)
        .map_err(|error| syntax_error(path, &text, &error))?;
    let matches = kernel_filter(kernel)?;
    let kernels: Vec<String> =
        module.kernels().map(|kernel| kernel.name.clone()).filter(|name| matches(name)).collect();
    if kernels.is_empty() && kernel.is_some() {
        let names: Vec<String> = module.kernels().map(|kernel| plain_name(&kernel.name)).collect();
        return Err(Error::Input(format!(
            "--kernel matches no kernel; choose from {}",
            names.join(", ")
        )));
    }
    match passes.iter().copied().chain(protection.map(|_| Pass::Place)).max() {
        None => {}
        Some(Pass::InViews) if protection.is_some() => {
            return Err(Error::Input(
                "protected programs don't run in views; leave out --protect".into(),
            ));
        }
        Some(Pass::Contract) => {
            let unreadable = |refusal| Error::Input(format!("{}: {refusal}", path.display()));
            let mut lowered = warpguard_ir::lower_all(&module).map_err(unreadable)?;
            contract(&mut lowered);
            module = lowered.to_ptx();
        }
        Some(last) => {
            let placement = place(&module)?;
            let (sites, kind) = match last {
                Pass::Inject => (Some(sites), BuildKind::WholeLaunch),
                Pass::AccessTrace => (None, BuildKind::AccessTrace),
                Pass::BlockJobs => (Some(sites), BuildKind::BlockJobs),
                Pass::InViews => (Some(sites), BuildKind::InViews),
                _ => (None, BuildKind::WholeLaunch),
            };
            let mut options = Options { sites, kind, ..Options::default() };
            if protection.is_some_and(|choice| choice.protect.has_replicas()) {
                options.role = ReplicaRole::Contained;
            }
            let rewrite = |name: &str| -> std::result::Result<Module, Refusal> {
                let (mut body, mut prologue) = (prepare(&module, name, &placement)?, None);
                if passes.contains(&Pass::Slice) {
                    body = slice(&body)?;
                }
                if protection.is_some_and(|choice| choice.protect == Redundancy::Duplicate) {
                    body = duplicate(&body, Default::default())?;
                } else if let Some(choice) = protection {
                    check_sandboxable(&body)?;
                    let replica = replicate(&body, &choice.typical_build(&body))?;
                    (body, prologue) = (replica.body, Some(replica.prologue));
                }
                if last <= Pass::Slice {
                    return Ok(prologue.map_or_else(
                        || body.to_ptx(),
                        |prologue| prologue.attach(&body).to_ptx(),
                    ));
                }
                let in_wgmma = last == Pass::Inject
                    && uses_wgmma(&body)
                    && sites.is_some_and(|sites| sites.group == Group::Accumulator);
                let options =
                    Options { kind: if in_wgmma { BuildKind::Wgmma } else { kind }, ..options };
                Ok(instrument(&body, prologue.as_ref(), &options)?.0.to_ptx())
            };
            let refused = |name: &str, refusal| {
                Error::Target(format!(
                    "{}: `{}` is not covered: {refusal}; choose other kernels with --kernel",
                    path.display(),
                    plain_name(name)
                ))
            };
            let parts =
                kernels.iter().map(|name| rewrite(name).map_err(|refusal| refused(name, refusal)));
            module = combine(parts.collect::<Result<_>>()?)
                .ok_or_else(|| Error::Target(format!("{} has no kernel", path.display())))?;
        }
    }
    Ok(module.to_string())
}

/// The addresses that the variables and the table of textures would get in an empty arena.
fn place(module: &Module) -> Result<Placement> {
    let (mut arena, mut placement) = (Arena::default(), Placement::default());
    for variable in variables(module) {
        let address = arena.allocate(variable.size(), Backing::Device);
        let address = address.ok_or_else(|| {
            Error::Input(format!("line {}: `{}` is too large", variable.line, variable.name))
        })?;
        placement.variables.insert(variable.name.clone(), address);
    }
    let table = arena.allocate(TABLE_BYTES, Backing::Device);
    placement.variables.extend(table.map(|address| (TABLE.to_owned(), address)));
    Ok(placement)
}

fn syntax_error(path: &Path, text: &str, error: &ParseError) -> Error {
    let line = text.lines().nth(error.line as usize - 1).unwrap_or_default();
    let shown: String =
        line.trim().chars().filter(|c| *c == '\t' || !c.is_control()).take(200).collect();
    Error::Input(format!(
        "{}:{}:{}: {}\n  | {shown}\nMend the file, or make it again with `nvcc -ptx`",
        path.display(),
        error.line,
        error.column,
        error.message
    ))
}

//! The code that the driver runs for a module, and what its symbol table says about it.
//!
//! Only names, sizes and sections are read. The instructions are never looked at.

use super::fatbin::{self, Code, Entry};
use super::{Target, elf};
use object::LittleEndian;
use object::elf::{FileHeader64, SHT_NOBITS, SHT_SYMTAB, STT_FUNC, STT_SECTION};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use std::collections::{HashMap, HashSet};
use warpguard_ptx::analysis::reachable;
use warpguard_ptx::{Module, Space};

/// In a symbol's `st_other`: the variable is `__managed__`.
const MANAGED: u8 = 4;
/// In a kernel's `.nv.info` section: the format of a record with a length, and the record that lists
/// the functions of the driver which the kernel calls.
const SIZED_RECORD: u8 = 4;
const EXTERNS: u8 = 0x0f;

/// A copy of the code, still compressed if it came so.
pub enum NativeCode {
    Entry(Entry<'static>),
    Bytes(Vec<u8>),
    Unknown,
}

impl NativeCode {
    pub fn of(image: &[u8], target: Target) -> NativeCode {
        if !image.starts_with(&fatbin::MAGIC) {
            return NativeCode::Bytes(image.to_vec());
        }
        let fits = |entry: &Entry| match entry.code {
            Code::Machine => entry.runs_on(target.architecture),
            Code::Ptx => entry.compiles_for(target.architecture),
            Code::Other => false,
        };
        let entries = fatbin::entries(image).unwrap_or_default().into_iter().filter(fits);
        let best = entries.max_by_key(|entry| {
            (entry.code == Code::Machine, entry.architecture, entry.features())
        });
        best.map_or(NativeCode::Unknown, |entry| NativeCode::Entry(entry.into_owned()))
    }

    /// A cubin, or PTX text.
    pub fn unpack(&self) -> Option<Vec<u8>> {
        match self {
            NativeCode::Entry(entry) => entry.unpack(),
            NativeCode::Bytes(bytes) => Some(bytes.clone()),
            NativeCode::Unknown => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    /// Only the host writes it.
    Constant,
    Initialised,
    /// It starts as zeros, so it is meant to be written.
    Zeroed,
    Managed,
}

/// The variables of a module, and the functions of the driver that its kernels call.
#[derive(Debug, Default)]
pub struct Symbols {
    /// Each with its size in bytes.
    pub variables: Vec<(String, Storage, u64)>,
    /// By the kernel's name. A kernel that calls none may be missing.
    calls: HashMap<String, Vec<String>>,
    /// Functions that the module imports, but that no kernel is known to call. Any kernel may.
    unattributed: Vec<String>,
}

/// Whether a variable can hold anything. The compiler's strings and tables are never written, and
/// the empty objects of the C++ libraries have only an address.
pub fn is_state(name: &str, size: u64) -> bool {
    let prefixes = ["$str", "__unnamed_", "__cudart_", "__const_$"];
    let namespaces = ["4cuda3std", "4cuda3__4", "6thrust", "4cute"];
    let is_empty_object = size == 1 && namespaces.iter().any(|space| name.contains(space));
    size > 0 && !is_empty_object && !prefixes.iter().any(|prefix| name.starts_with(prefix))
}

impl Symbols {
    /// `None` if the code can't be read.
    pub fn of(code: &[u8]) -> Option<Symbols> {
        if code.starts_with(elf::MAGIC) {
            return Symbols::of_cubin(code);
        }
        let text = String::from_utf8_lossy(code);
        Some(Symbols::of_ptx(&warpguard_ptx::parse(text.trim_end_matches('\0')).ok()?))
    }

    pub fn of_ptx(module: &Module) -> Symbols {
        let mut symbols = Symbols::default();
        for variable in warpguard_passes::variables(module) {
            let storage = match (variable.space, &variable.init) {
                _ if variable.is_managed() => Storage::Managed,
                (Space::Const, _) => Storage::Constant,
                (_, Some(_)) => Storage::Initialised,
                (_, None) => Storage::Zeroed,
            };
            if is_state(&variable.name, variable.size()) {
                symbols.variables.push((variable.name.clone(), storage, variable.size()));
            }
        }
        let defined: HashSet<&str> = module.definitions().map(|found| &*found.name).collect();
        let imported: HashSet<&str> =
            module.functions().map(|found| &*found.name).filter(|n| !defined.contains(n)).collect();
        for kernel in module.definitions().filter(|function| function.is_kernel) {
            let functions = reachable(module, &kernel.name);
            let operands =
                functions.iter().flat_map(|f| f.instructions()).flat_map(|i| &i.operands);
            let names = operands.flat_map(|operand| operand.names());
            let called = names.filter(|name| imported.contains(name)).map(str::to_owned);
            symbols.calls.insert(kernel.name.clone(), called.collect());
        }
        symbols
    }

    fn of_cubin(cubin: &[u8]) -> Option<Symbols> {
        let endian = LittleEndian;
        let sections =
            FileHeader64::<LittleEndian>::parse(cubin).ok()?.sections(endian, cubin).ok()?;
        let table = sections.symbols(endian, cubin, SHT_SYMTAB).ok()?;
        let (mut symbols, mut imported) = (Symbols::default(), HashMap::new());
        for (index, symbol) in table.enumerate() {
            let name = str::from_utf8(table.symbol_name(endian, symbol).ok()?).ok()?;
            let Some(section) = table.symbol_section(endian, symbol, index).ok()? else {
                imported.extend((symbol.st_type() == STT_FUNC).then_some((index.0 as u32, name)));
                continue;
            };
            let section = sections.section(section).ok()?;
            let storage = match sections.section_name(endian, section).ok()? {
                _ if symbol.st_type() == STT_SECTION => continue,
                b".nv.constant3" => Storage::Constant,
                name if !name.starts_with(b".nv.global") => continue,
                _ if symbol.st_other() & MANAGED != 0 => Storage::Managed,
                _ if section.sh_type(endian) == SHT_NOBITS => Storage::Zeroed,
                _ => Storage::Initialised,
            };
            if is_state(name, symbol.st_size(endian)) {
                symbols.variables.push((name.to_owned(), storage, symbol.st_size(endian)));
            }
        }
        let mut unattributed = imported.clone();
        for section in elf::sections(cubin)? {
            let Some(kernel) = section.name.strip_prefix(".nv.info.") else { continue };
            for index in externs(section.data) {
                unattributed.remove(&index);
                let calls = symbols.calls.entry(kernel.to_owned()).or_default();
                calls.extend(imported.get(&index).map(|name| (*name).to_owned()));
            }
        }
        symbols.unattributed = unattributed.into_values().map(str::to_owned).collect();
        Some(symbols)
    }

    /// The functions of the driver that a kernel may call, such as `vprintf` and `malloc`.
    pub fn calls(&self, kernel: &str) -> impl Iterator<Item = &str> {
        self.calls.get(kernel).into_iter().flatten().chain(&self.unattributed).map(String::as_str)
    }
}

/// The indices of the symbols that a kernel's `.nv.info` section lists as external. Each record is a
/// format, an attribute, and two bytes that are either its value or the length of that.
fn externs(mut info: &[u8]) -> Vec<u32> {
    let mut found = Vec::new();
    while let Some((&[format, attribute, low, high], rest)) = info.split_first_chunk() {
        let len = if format == SIZED_RECORD { u16::from_le_bytes([low, high]) } else { 0 };
        let Some((value, rest)) = rest.split_at_checked(len.into()) else { break };
        if attribute == EXTERNS {
            found.extend(value.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        }
        info = rest;
    }
    found
}

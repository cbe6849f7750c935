//! The options of `ptxas` that change what a kernel computes.
//!
//! PTX leaves some choices to the assembler, and a build makes them with options that are not in
//! the text. When a module is loaded, [`AssemblerOptions::apply`] writes those choices into its
//! instructions. Recordings, passes and both devices then need no knowledge of the options.

use crate::may_contract;
use warpguard_ir::{Instruction, Modifier, Opcode, Qualifier, Space, Type};
use warpguard_ptx::{self as ptx, Module, ParseError, edit_mnemonics, parse};

const CACHE_OPERATORS: [Qualifier; 7] = {
    use Qualifier::*;
    [Ca, Cg, Cs, Lu, Cv, Wb, Wt]
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AssemblerOptions {
    /// Each of these four keeps `ptxas` from fusing a multiplication with an addition.
    no_fmad: bool,
    debug: bool,
    unoptimised: bool,
    fastest_compile: bool,
    loads: Caching,
    stores: Caching,
}

/// Only operators that bypass an SM's own cache are kept. They decide whether a block sees what
/// another has written, and the others change only the speed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct Caching {
    /// For accesses that name no cache operator.
    default: Option<Qualifier>,
    forced: Option<Qualifier>,
}

impl AssemblerOptions {
    /// Reads a command line of `ptxas`. As there, the last value of an option counts.
    pub fn parse(line: &str) -> AssemblerOptions {
        let mut options = AssemblerOptions::default();
        let words: Vec<&str> = line.split([' ', '=']).filter(|word| !word.is_empty()).collect();
        for (at, word) in words.iter().enumerate() {
            let value = words.get(at + 1).copied().unwrap_or_default();
            let bypasses_cache =
                |operator: &_| matches!(operator, Qualifier::Cg | Qualifier::Cv | Qualifier::Wt);
            let bypass = || value.parse().ok().filter(bypasses_cache);
            match *word {
                "-fmad" | "--fmad" => options.no_fmad = matches!(value, "false" | "0"),
                "-g" | "--device-debug" => options.debug = true,
                "-O" | "--opt-level" => options.unoptimised = value == "0",
                "-O0" | "-O1" | "-O2" | "-O3" | "-O4" => options.unoptimised = *word == "-O0",
                "-Ofc" | "--Ofast-compile" => options.fastest_compile = value == "max",
                "-dlcm" | "--def-load-cache" => options.loads.default = bypass(),
                "-flcm" | "--force-load-cache" => options.loads.forced = bypass(),
                "-dscm" | "--def-store-cache" => options.stores.default = bypass(),
                "-fscm" | "--force-store-cache" => options.stores.forced = bypass(),
                _ => {}
            }
        }
        options
    }

    /// Parses `text`, and rewrites it so that it means without options what it meant with these.
    /// Lines keep their numbers, and a text on which the options have no effect stays as it is.
    pub fn apply(&self, text: &mut String) -> Result<Module, ParseError> {
        let module = parse(text)?;
        let debug = self.debug || module.target.iter().any(|word| word == "debug");
        let unfused = self.no_fmad || debug || self.unoptimised || self.fastest_compile;
        let rounds = unfused && may_contract(&module);
        if !rounds && [&self.loads, &self.stores] == [&Caching::default(); 2] {
            return Ok(module);
        }
        *text = edit_mnemonics(text, |parsed| {
            let mut instruction = Instruction::from_mnemonic(&parsed.mnemonic());
            match instruction.opcode {
                Opcode::Mul if rounds => round(&mut instruction),
                Opcode::Ld => self.loads.apply(&mut instruction),
                Opcode::St => self.stores.apply(&mut instruction),
                _ => return,
            }
            *parsed = ptx::Instruction::new(&instruction.mnemonic(), Vec::new());
        })?;
        parse(text)
    }
}

/// A product with a rounding modifier is never fused.
fn round(mul: &mut Instruction) {
    if mul.ty().is_some_and(Type::is_float) && !mul.has_any(&Qualifier::ROUNDINGS) {
        mul.modifiers.insert(0, Qualifier::Rn.into());
    }
}

impl Caching {
    fn apply(&self, access: &mut Instruction) {
        use Qualifier::*;
        let takes_no_operator = !matches!(access.space(), None | Some(Space::Global))
            || access.has_any(&[Nc, Volatile, Relaxed, Acquire, Release, Mmio, Async, Bulk])
            || access.modifiers.iter().any(|modifier| matches!(modifier, Modifier::Eviction(_)));
        let default = self.default.filter(|_| !access.has_any(&CACHE_OPERATORS));
        if let Some(operator) = self.forced.or(default).filter(|_| !takes_no_operator) {
            CACHE_OPERATORS.into_iter().for_each(|replaced| access.remove(replaced));
            access.modifiers.insert(0, operator.into());
        }
    }
}

//! Reads a module, and links it with the support code.

mod indirect;

use crate::abi::Stop;
use crate::layout::{Declared, Layout};
use crate::program::{Function, Global, Intrinsic, Program, Signature};
use crate::{Error, Result, shadow};
use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;
use warpguard_ir::Type;
use wasmparser::Operator::{self, *};
use wasmparser::{
    BlockType, ConstExpr, DataKind, ElementItems, ElementKind, ExternalKind, FuncType, KnownCustom,
    Name, Parser, Payload, TypeRef, ValType, Validator, WasmFeatures,
};

static SUPPORT: LazyLock<Vec<u8>> =
    LazyLock::new(|| wat::parse_str(include_str!("../support.wat")).expect("it is valid"));

/// One module that is being linked. It maps the module's own indices to those of the program.
#[derive(Default)]
struct Unit<'a> {
    types: Vec<FuncType>,
    first_type: u32,
    functions: Vec<u32>,
    /// The module's own type index of each function.
    function_types: Vec<u32>,
    first_global: u32,
    exports: HashMap<&'a str, (ExternalKind, u32)>,
    table: BTreeMap<u32, u32>,
    start: Option<u32>,
    memory: Declared<'a>,
    /// The function that makes the indirect calls of each type.
    dispatchers: HashMap<FuncType, u32>,
}

pub(crate) fn link(bytes: &[u8]) -> Result<Program<'_>> {
    if !Parser::is_core_wasm(bytes) {
        return Err(Error("it is not a WebAssembly module".into()));
    }
    Validator::new_with_features(WasmFeatures::WASM2 - WasmFeatures::SIMD).validate_all(bytes)?;
    let mut program = Program::default();
    let support = Unit::read(&mut program, &SUPPORT)?;
    program.support = support.exports.iter().map(|(name, (_, index))| (*name, *index)).collect();
    let mut unit = Unit::read(&mut program, bytes)?;

    let exported = |name, kind| {
        unit.exports.get(name).filter(|export| export.0 == kind).map(|export| export.1)
    };
    let takes_nothing =
        |index: &u32| program.functions[*index as usize].signature == Signature::default();
    let main = exported("_start", ExternalKind::Func)
        .filter(takes_nothing)
        .ok_or(Error("it exports no `_start`; link it as a WASI command, with a `main`".into()))?;
    let mut code: Vec<_> = unit
        .start
        .into_iter()
        .chain([main])
        .map(|function_index| Call { function_index })
        .collect();
    code.extend(stop(&program, Stop::Exit));
    code.push(End);
    program.entry = add(&mut program, "the start", Signature::default(), code);

    if unit.functions.contains(&program.support["output_buffer"]) {
        program.save_output = Some(program.support["$save_output"]);
    }

    let value = |global: u32| program.globals[global as usize].initial as u32;
    let data_end = exported("__data_end", ExternalKind::Global).map(value);
    unit.memory.fitted = unit.exports.contains_key("warpguard_fitted") && data_end.is_some();
    unit.memory.stack_pointer = program.stack_pointer.map(value);
    unit.memory.data_end = data_end;
    let has_variables =
        program.globals[unit.first_global as usize..].iter().any(|global| global.offset.is_some());
    if unit.memory.fitted && has_variables && program.stack_pointer.is_none() {
        return Err(Error("its names are gone; link it without stripping them".into()));
    }
    if unit.memory.stack_pointer.is_some_and(|top| top % 16 != 0) {
        return Err(Error("its stack is not aligned to 16 bytes".into()));
    }
    let globals_size =
        program.globals.iter().filter_map(|global| global.offset).max().unwrap_or(0) + 8;
    program.layout = Layout::of(&unit.memory, globals_size)?;
    Ok(program)
}

/// Adds a function that has no locals besides its parameters, and returns its index.
fn add<'a>(
    program: &mut Program<'a>,
    name: &str,
    signature: Signature,
    code: Vec<Operator<'a>>,
) -> u32 {
    let (name, locals) = (name.into(), signature.params.clone());
    program.functions.push(Function { name, signature, locals, code, intrinsic: None });
    program.functions.len() as u32 - 1
}

/// The code that stops a case.
fn stop(program: &Program, reason: Stop) -> [Operator<'static>; 4] {
    let function_index = program.support["stop"];
    [I32Const { value: reason as i32 }, I32Const { value: 0 }, Call { function_index }, Unreachable]
}

/// The type of the register that holds a value.
pub(crate) fn width(ty: ValType) -> Result<Type> {
    match ty {
        ValType::I32 | ValType::F32 => Ok(Type::B32),
        ValType::I64 | ValType::F64 => Ok(Type::B64),
        other => Err(Error(format!("it has values of type {other}, which C doesn't need"))),
    }
}

fn constant(expression: &ConstExpr) -> Result<i64> {
    let operator = expression.get_operators_reader().read()?;
    literal(&operator).map(|(_, value)| value).ok_or(Error("it has a computed initialiser".into()))
}

/// The width and the bits of a constant; those of 32 bits are sign-extended.
pub(crate) fn literal(operator: &Operator) -> Option<(Type, i64)> {
    match *operator {
        I32Const { value } => Some((Type::B32, value.into())),
        I64Const { value } => Some((Type::B64, value)),
        F32Const { value } => Some((Type::B32, (value.bits() as i32).into())),
        F64Const { value } => Some((Type::B64, value.bits() as i64)),
        _ => None,
    }
}

impl<'a> Unit<'a> {
    fn read(program: &mut Program<'a>, bytes: &'a [u8]) -> Result<Unit<'a>> {
        let (first_type, first_global) = (program.types.len() as u32, program.globals.len() as u32);
        let mut unit = Unit { first_type, first_global, ..Unit::default() };
        let (mut bodies, mut imported) = (Vec::new(), 0);
        for payload in Parser::new(0).parse_all(bytes) {
            match payload? {
                Payload::ImportSection(imports) => {
                    for import in imports.into_imports() {
                        unit.import(program, import?)?;
                        imported += 1;
                    }
                }
                Payload::CodeSectionEntry(body) => bodies.push(body),
                Payload::CustomSection(section) if section.name() == shadow::SECTION => {
                    unit.memory.checked = true;
                    program.places = section.data().split(|byte| *byte == 0).collect();
                }
                // The validator skips the name section. Names only improve messages and checks, so
                // malformed ones are ignored.
                Payload::CustomSection(section) => {
                    if let KnownCustom::Name(names) = section.as_known() {
                        names
                            .map_while(|subsection| subsection.ok())
                            .for_each(|subsection| unit.read_names(program, subsection, imported));
                    }
                }
                other => unit.declare(program, other)?,
            }
        }
        for (index, body) in (imported..).zip(bodies) {
            let number = unit.functions[index] as usize;
            for group in body.get_locals_reader()? {
                let (count, ty) = group?;
                program.functions[number]
                    .locals
                    .extend(std::iter::repeat_n(width(ty)?, count as usize));
            }
            let operators = body.get_operators_reader()?.into_iter();
            let code: Result<_> =
                operators.map(|operator| unit.resolve(program, operator?)).collect();
            let within = |error| Error(format!("`{}`: {error}", program.functions[number].name));
            program.functions[number].code = code.map_err(within)?;
        }
        Ok(unit)
    }

    fn signature(&self, program: &Program, ty: u32) -> Signature {
        program.types[(self.first_type + ty) as usize].clone()
    }

    fn import(&mut self, program: &mut Program<'a>, import: wasmparser::Import<'a>) -> Result<()> {
        let wasmparser::Import { module, name, ty } = import;
        let unknown =
            || Error(format!("it imports `{name}` from `{module}`; a case has only WASI"));
        let TypeRef::Func(ty) = ty else { return Err(unknown()) };
        let signature = self.signature(program, ty);
        // The support code is read first, and its imports are the intrinsics.
        let function = if program.support.is_empty() {
            let number = add(program, name, signature, Vec::new());
            program.functions[number as usize].intrinsic = Some(match name {
                "peek8" => Intrinsic::Peek(1),
                "peek64" => Intrinsic::Peek(8),
                "poke8" => Intrinsic::Poke(1),
                "poke32" => Intrinsic::Poke(4),
                "poke64" => Intrinsic::Poke(8),
                "paint" => Intrinsic::Paint,
                "poison" => Intrinsic::Poison,
                "place" => Intrinsic::Place,
                "place_of_access" => Intrinsic::PlaceOfAccess,
                "unset" => Intrinsic::Unset,
                "state" => Intrinsic::State,
                _ => Intrinsic::Stop,
            });
            number
        } else if !["wasi_snapshot_preview1", "warpguard"].contains(&module) {
            return Err(unknown());
        } else if let Some(number) = program.support.get(name).filter(|_| !name.starts_with('$')) {
            let fits = program.functions[*number as usize].signature == signature;
            fits.then_some(*number)
                .ok_or(Error(format!("it imports `{name}` with a wrong type")))?
        } else {
            let code = stop(program, Stop::Unsupported).into_iter().chain([End]).collect();
            add(program, name, signature, code)
        };
        self.functions.push(function);
        self.function_types.push(ty);
        Ok(())
    }

    fn declare(&mut self, program: &mut Program<'a>, payload: Payload<'a>) -> Result<()> {
        match payload {
            Payload::TypeSection(types) => {
                for ty in types.into_iter_err_on_gc_types() {
                    let ty = ty?;
                    let widths =
                        |types: &[ValType]| types.iter().copied().map(width).collect::<Result<_>>();
                    let (params, results) = (widths(ty.params())?, widths(ty.results())?);
                    program.types.push(Signature { params, results });
                    self.types.push(ty);
                }
            }
            Payload::FunctionSection(types) => {
                for ty in types {
                    let (ty, name) = (ty?, format!("function {}", self.functions.len()));
                    self.functions.push(add(
                        program,
                        &name,
                        self.signature(program, ty),
                        Vec::new(),
                    ));
                    self.function_types.push(ty);
                }
            }
            Payload::MemorySection(memories) => {
                for memory in memories {
                    self.memory.pages = memory.map(|memory| (memory.initial, memory.maximum))?;
                }
            }
            Payload::GlobalSection(globals) => {
                for global in globals {
                    let wasmparser::Global { ty, init_expr } = global?;
                    let last = program.globals.iter().rev().find_map(|global| global.offset);
                    program.globals.push(Global {
                        ty: width(ty.content_type)?,
                        initial: constant(&init_expr)?,
                        offset: ty.mutable.then(|| last.map_or(0, |last| last + 8)),
                    });
                }
            }
            Payload::ExportSection(exports) => {
                for export in exports {
                    let wasmparser::Export { name, kind, index } = export?;
                    let number = match kind {
                        ExternalKind::Func => self.functions[index as usize],
                        _ => self.first_global + index,
                    };
                    self.exports.insert(name, (kind, number));
                }
            }
            Payload::StartSection { func, .. } => self.start = Some(self.functions[func as usize]),
            Payload::ElementSection(elements) => {
                for element in elements {
                    let element = element?;
                    let ElementKind::Active { table_index, offset_expr } = element.kind else {
                        continue;
                    };
                    let (ElementItems::Functions(functions), None | Some(0)) =
                        (element.items, table_index)
                    else {
                        return Err(Error("it has tables of a kind that C doesn't need".into()));
                    };
                    let first = constant(&offset_expr)? as u32;
                    for (offset, function) in (0..).zip(functions) {
                        self.table.insert(first.wrapping_add(offset), function?);
                    }
                }
            }
            Payload::DataSection(segments) => {
                for segment in segments {
                    let segment = segment?;
                    let DataKind::Active { offset_expr, .. } = segment.kind else {
                        return Err(Error("it has passive data; link it without threads".into()));
                    };
                    self.memory.segments.push((
                        constant(&offset_expr)? as u32,
                        segment.data,
                        false,
                    ));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Reads the names of functions, and finds the stack pointer and the read-only data by theirs.
    fn read_names(&mut self, program: &mut Program<'a>, names: Name<'a>, imported: usize) {
        let (Name::Function(map) | Name::Global(map) | Name::Data(map)) = names.clone() else {
            return;
        };
        for wasmparser::Naming { index, name } in map.into_iter().map_while(|naming| naming.ok()) {
            let position = index as usize;
            match names {
                Name::Function(_) if (imported..self.functions.len()).contains(&position) => {
                    program.functions[self.functions[position] as usize].name = name.into();
                }
                Name::Global(_) if name == "__stack_pointer" => {
                    let number = self.first_global.saturating_add(index);
                    let fits = |global: &Global| global.ty == Type::B32 && global.offset.is_some();
                    program.stack_pointer =
                        program.globals.get(number as usize).is_some_and(fits).then_some(number);
                }
                Name::Data(_) if position < self.memory.segments.len() => {
                    self.memory.segments[position].2 = name.starts_with(".rodata");
                }
                _ => {}
            }
        }
    }

    /// Gives an operator the program's indices, replaces it with a call, or refuses it.
    fn resolve(
        &mut self,
        program: &mut Program<'a>,
        mut operator: Operator<'a>,
    ) -> Result<Operator<'a>> {
        let support = |name| Ok(Call { function_index: program.support[name] });
        match &mut operator {
            Call { function_index } => *function_index = self.functions[*function_index as usize],
            GlobalGet { global_index } | GlobalSet { global_index } => {
                *global_index += self.first_global
            }
            Block { blockty } | Loop { blockty } | If { blockty } => match blockty {
                BlockType::FuncType(index) => *index += self.first_type,
                BlockType::Type(ty) => _ = width(*ty)?,
                BlockType::Empty => {}
            },
            CallIndirect { type_index, table_index: 0 } => {
                return Ok(Call { function_index: self.dispatcher(program, *type_index) });
            }
            MemorySize { .. } => return support("memory.size"),
            MemoryGrow { .. } => return support("memory.grow"),
            MemoryCopy { .. } => return support("memory.copy"),
            MemoryFill { .. } => return support("memory.fill"),
            CallIndirect { .. }
            | MemoryInit { .. }
            | DataDrop { .. }
            | TableInit { .. }
            | ElemDrop { .. }
            | TableCopy { .. }
            | TableFill { .. }
            | TableGet { .. }
            | TableSet { .. }
            | TableGrow { .. }
            | TableSize { .. }
            | RefNull { .. }
            | RefIsNull
            | RefFunc { .. } => {
                return Err(Error(format!("it uses {operator:?}, which C doesn't need")));
            }
            _ => {}
        }
        Ok(operator)
    }
}

//! The checks on a function's local variables.
//!
//! A number or a pointer whose address is never taken gets a flag that says whether it was set, which
//! the optimiser nearly always removes. Any other variable lies between redzones. It is poisoned where
//! its scope starts, and forbidden where that ends. At a return, all that memory is marked as
//! returned, which lets the frames of the C library lie there.

use super::text::{
    Instruction, aggregate_element, is_aggregate, names, number_after, size_of, split_type,
};
use std::collections::{BTreeMap, HashMap};
use warpguard_wasm::MAX_MEMORY;
use warpguard_wasm::shadow::{POISON, State};

/// Painting starts at a multiple of this, which is also the least redzone before a variable.
const ALIGN: u32 = 16;
/// The least room after a variable. Its redzone starts at the multiple of [`ALIGN`] before its end.
const AFTER: u32 = 32;

/// The instructions that use each local name.
pub(super) struct Uses<'a>(HashMap<&'a str, Vec<Instruction<'a>>>);

impl<'a> Uses<'a> {
    pub fn of(body: &[Instruction<'a>]) -> Uses<'a> {
        let mut uses = HashMap::<_, Vec<_>>::new();
        for instruction in body {
            names(instruction.operands, '%')
                .for_each(|name| uses.entry(name).or_default().push(*instruction));
        }
        Uses(uses)
    }

    pub fn of_value(&self, name: &str) -> &[Instruction<'a>] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }
}

enum Local<'a> {
    /// A value that clang keeps for itself, or a parameter.
    Temporary,
    /// The function's result, which a path without `return` leaves unset.
    Result(&'a str),
    /// A variable that can live in a register, with the name of the flag that says whether it was
    /// set.
    Register(String),
    /// A variable of fixed size between redzones.
    Memory(Padded<'a>),
    /// From `alloca` or a variable-length array: its type, and its count with that one's type.
    Dynamic(Padded<'a>, &'a str),
}

/// A variable with its redzones.
#[derive(Clone)]
struct Padded<'a> {
    ty: &'a str,
    /// The type of its elements, if it is an array of structs or of arrays.
    element: Option<&'a str>,
    /// The start of the names that its code defines.
    stem: String,
    /// The size of the redzone before it, which is also its alignment.
    before: u32,
    has_scope: bool,
}

impl Padded<'_> {
    fn size(&self) -> String {
        size_of(self.ty)
    }

    /// The type of the room after it. It holds one more element of an array, since an overrun of
    /// that may touch only a later member.
    fn after(&self) -> String {
        format!("<{{ [{AFTER} x i8], {} }}>", self.element.unwrap_or("{}"))
    }

    /// Defines `name` within the memory that is already at `STEM.all`, and paints the redzones.
    fn place(&self, name: &str, size: &str, out: &mut Vec<String>) {
        let Padded { stem, before, .. } = self;
        out.extend([
            format!("  {name} = getelementptr i8, ptr {stem}.all, i32 {before}"),
            format!("  {stem}.whole = and i32 {size}, -{ALIGN}"),
            format!("  {stem}.end = getelementptr i8, ptr {name}, i32 {stem}.whole"),
            paint(&format!("{stem}.all"), before, State::StackRedzone),
            paint(&format!("{stem}.end"), size_of(&self.after()), State::StackRedzone),
        ]);
        out.extend((!self.has_scope).then(|| poison(name, size)));
    }
}

fn paint(start: &str, size: impl std::fmt::Display, state: State) -> String {
    format!("  call void @warpguard.paint(ptr {start}, i32 {size}, i32 {})", state as u8)
}

fn poison(start: &str, size: &str) -> String {
    format!("  call void @warpguard.poison(ptr {start}, i32 {size})")
}

pub(super) struct Locals<'a> {
    all: BTreeMap<&'a str, Local<'a>>,
    uses: &'a Uses<'a>,
    /// How many new names have been generated.
    count: usize,
}

impl<'a> Locals<'a> {
    pub fn of(body: &[Instruction<'a>], uses: &'a Uses<'a>) -> Locals<'a> {
        let mut all = BTreeMap::new();
        for alloca in body.iter().filter(|instruction| instruction.opcode == "alloca") {
            let (name, (ty, rest)) =
                (alloca.result.unwrap_or_default(), split_type(alloca.operands));
            let count = rest.split(", ").nth(1).filter(|count| count.starts_with('i'));
            let (stem, users) = (format!("%warpguard.local{}", all.len()), uses.of_value(name));
            let is_plain_use = |user: &Instruction| {
                let is_only_address =
                    names(user.operands, '%').filter(|other| *other == name).count() == 1;
                user.calls("@llvm.lifetime.")
                    || user.access() == Some((ty, name)) && is_only_address
            };
            let is_register = !is_aggregate(ty) && users.iter().all(is_plain_use);
            let padded = Padded {
                ty,
                element: match count {
                    Some(_) => is_aggregate(ty).then_some(ty),
                    None => aggregate_element(ty),
                },
                stem: stem.clone(),
                before: number_after(rest, ", align ").unwrap_or(1).max(ALIGN),
                has_scope: users.iter().any(|user| user.calls("@llvm.lifetime.start")),
            };
            let local = match count {
                Some(count) => Local::Dynamic(padded, count),
                None if !is_register => Local::Memory(padded),
                None if name == "%retval" => Local::Result(ty),
                // No name in C has a dot.
                None if name.contains('.') => Local::Temporary,
                None => Local::Register(stem),
            };
            all.insert(name, local);
        }
        Locals { all, uses, count: 0 }
    }

    fn has_dynamic(&self) -> bool {
        self.all.values().any(|local| matches!(local, Local::Dynamic(..)))
    }

    fn new_name(&mut self) -> String {
        self.count += 1;
        format!("%warpguard.value{}", self.count)
    }

    /// Writes the code for the start of the function.
    pub fn enter(&self, out: &mut Vec<String>) {
        out.extend(
            self.has_dynamic().then(|| "  %warpguard.top = call ptr @llvm.stacksave.p0()".into()),
        );
    }

    /// Writes the code for an instruction that concerns a local. Returns `true` if that replaces
    /// the instruction, and `false` if the caller must still write it.
    pub fn rewrite(
        &mut self,
        instruction: &Instruction,
        place: usize,
        out: &mut Vec<String>,
    ) -> bool {
        match instruction.opcode {
            "alloca" => self.declare(instruction, place, out),
            "load" | "store" => return self.access(instruction, place, out),
            "call" if instruction.calls("@llvm.lifetime.") => self.scope(instruction, out),
            "call" if instruction.calls("@llvm.stackrestore") => {
                instruction.first_local().inspect(|top| {
                    let (start, size) = self.dynamic_memory(top, out);
                    out.push(paint(&start, size, State::Returned));
                });
                return false;
            }
            "ret" => self.leave(instruction, out),
            _ => return false,
        }
        true
    }

    fn declare(&self, alloca: &Instruction, place: usize, out: &mut Vec<String>) {
        let (name, line) = (alloca.result.unwrap_or_default(), alloca.line.to_owned());
        match &self.all[name] {
            Local::Temporary => out.push(line),
            Local::Result(ty) => {
                let bits = match *ty {
                    "ptr" | "float" => 32,
                    "double" => 64,
                    _ => number_after(ty, "i").unwrap_or(0),
                };
                let pattern = i64::from_le_bytes([POISON; 8]) >> (64 - bits.clamp(8, 64));
                out.push(line);
                out.extend((bits >= 8).then(|| format!("  store i{bits} {pattern}, ptr {name}")));
            }
            Local::Register(flag) => {
                out.extend([
                    line,
                    format!("  {flag} = alloca i1"),
                    format!("  store i1 false, ptr {flag}"),
                ]);
            }
            Local::Memory(padded @ Padded { ty, stem, before, .. }) => {
                let all = format!("<{{ [{before} x i8], {ty}, {} }}>", padded.after());
                out.push(format!("  {stem}.all = alloca {all}, align {before}"));
                out.push(format!("  {stem}.total = add i32 {}, 0", size_of(&all)));
                padded.place(name, &padded.size(), out);
            }
            Local::Dynamic(padded @ Padded { stem, before, .. }, count) => {
                let widen = if count.starts_with("i64") { "bitcast" } else { "zext" };
                out.extend([
                    format!("  call void @warpguard.place(i32 {place})"),
                    format!("  {stem}.count = {widen} {count} to i64"),
                    format!("  {stem}.each = zext i32 {} to i64", padded.size()),
                    format!("  {stem}.product = mul i64 {stem}.count, {stem}.each"),
                    format!("  {stem}.limited = call i64 @llvm.umin.i64(i64 {stem}.product, i64 {MAX_MEMORY})"),
                    format!("  {stem}.known = trunc i64 {stem}.limited to i32"),
                    // With a size that it knows, LLVM would move the memory into the fixed frame.
                    format!("  {stem}.size = call i32 asm sideeffect \"\", \"=r,0\"(i32 {stem}.known)"),
                    format!("  {stem}.room = add i32 {before}, {}", size_of(&padded.after())),
                    format!("  {stem}.total = add i32 {stem}.size, {stem}.room"),
                    format!("  {stem}.all = alloca i8, i32 {stem}.total, align {before}"),
                ]);
                padded.place(name, &format!("{stem}.size"), out);
            }
        }
    }

    fn access(&mut self, access: &Instruction, place: usize, out: &mut Vec<String>) -> bool {
        match access.access().and_then(|(_, address)| self.all.get(address)) {
            None | Some(Local::Memory(_) | Local::Dynamic(..)) => return false,
            Some(Local::Temporary | Local::Result(_)) => {}
            Some(Local::Register(flag)) => match access.result {
                None => out.push(format!("  store i1 true, ptr {flag}")),
                // As in `(void)unused`.
                Some(value) if self.uses.of_value(value).is_empty() => {}
                Some(_) => {
                    let (flag, is_set) = (flag.clone(), self.new_name());
                    out.push(format!("  {is_set} = load i1, ptr {flag}"));
                    out.push(format!(
                        "  call void @warpguard.require_set(i1 {is_set}, i32 {place})"
                    ));
                }
            },
        }
        out.push(access.line.to_owned());
        true
    }

    /// Handles the start or end of a variable's lifetime. The markers of padded variables are
    /// dropped, so that LLVM lets no two of them share memory.
    fn scope(&self, marker: &Instruction, out: &mut Vec<String>) {
        let (name, starts) =
            (marker.first_local().unwrap_or_default(), marker.calls("@llvm.lifetime.start"));
        out.push(match self.all.get(name) {
            Some(Local::Memory(padded)) if starts => poison(name, &padded.size()),
            Some(Local::Memory(padded)) => paint(name, padded.size(), State::OutOfScope),
            Some(Local::Register(flag)) if starts => format!("  store i1 false, ptr {flag}"),
            Some(Local::Register(_)) => return,
            _ => marker.line.to_owned(),
        });
    }

    /// The start and the size of the memory between the stack pointer and `top`.
    fn dynamic_memory(&mut self, top: &str, out: &mut Vec<String>) -> (String, String) {
        let stem = self.new_name();
        out.extend([
            format!("  {stem} = call ptr @llvm.stacksave.p0()"),
            format!("  {stem}.low = ptrtoint ptr {stem} to i32"),
            format!("  {stem}.high = ptrtoint ptr {top} to i32"),
            format!("  {stem}.size = sub i32 {stem}.high, {stem}.low"),
        ]);
        (stem.clone(), format!("{stem}.size"))
    }

    fn leave(&mut self, ret: &Instruction, out: &mut Vec<String>) {
        // Nothing may come between a call that must be a jump and its return.
        let call = out.pop_if(|last| last.contains("musttail call"));
        let mut pointer = ret
            .first_local()
            .filter(|_| ret.operands.starts_with("ptr %") && call.is_none())
            .map(String::from);
        let mut memory =
            Vec::from_iter(self.has_dynamic().then(|| self.dynamic_memory("%warpguard.top", out)));
        for local in self.all.values() {
            if let Local::Memory(Padded { stem, .. }) = local {
                memory.push((format!("{stem}.all"), format!("{stem}.total")));
            }
        }
        for (start, size) in memory {
            out.push(paint(&start, &size, State::Returned));
            if let Some(pointer) = &mut pointer {
                let old = std::mem::replace(pointer, self.new_name());
                out.push(format!(
                    "  {pointer} = call ptr @warpguard.unless_dangling(ptr {old}, ptr {start}, i32 {size})"
                ));
            }
        }
        out.extend(call);
        out.push(pointer.map_or(ret.line.to_owned(), |pointer| format!("  ret ptr {pointer}")));
    }
}

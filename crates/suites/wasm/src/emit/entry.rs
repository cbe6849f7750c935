//! The kernel. It finds the thread's case, sets up its workspace, and calls the program.

use super::memory::PREFETCH_DISTANCE;
use super::{BASE, Emitter};
use crate::abi::{Header, INPUT_ALIGN, KernelArguments, REGISTERS, Ticket};
use crate::{KERNEL, Room};
use std::ops::Range;
use warpguard_ir::Coordinates::{BlockIndex, BlockSize, ThreadIndex};
use warpguard_ir::Type::{B32, B64};
use warpguard_ir::{Address, Directive, DirectiveKind, Function, FunctionId, Operand, Reg, Space};
use warpguard_ir::{ToOperand, Type, Var, Variable, at, op, when};
use warpguard_ptx as ptx;

/// The kernel's parameter of this name, which is one of [`KernelArguments::NAMES`].
fn parameter(name: &'static str) -> Var {
    Var::reserved(name, Space::Param)
}

/// The kernel without its code.
pub(super) fn declare_kernel() -> Function {
    let mut kernel = Function::new(FunctionId::added(KERNEL));
    kernel.is_kernel = true;
    kernel.linkage = Some("visible".into());
    kernel.params = KernelArguments::NAMES
        .map(|name| Variable::reserved_scalar(parameter(name), Type::U64))
        .into();
    kernel.directives = vec![Directive::new(DirectiveKind::Maxnreg, &[REGISTERS])];
    kernel
}

impl Emitter<'_> {
    pub(super) fn define_kernel(mut self, kernel: &mut Function) {
        let (program, layout) = (self.program, &self.program.layout);
        let [block, block_size, index_in_block] = [BlockIndex, BlockSize, ThreadIndex]
            .map(|coordinates| self.code.compute(op!(Mov.U32, coordinates.x())));
        let thread = self.code.compute(op!(Mad.Lo.U32, block, block_size, index_in_block));
        let count = self.load_parameter("count", B32);
        let is_idle = self.code.compute(op!(Setp.Ge.U32, thread, count));
        self.code.push_if(when(is_idle), op!(Ret));

        let [stack, heap, calls] = match self.build.local {
            Some(Room { stack, heap, calls }) => [stack, heap, calls].map(|size| size.to_operand()),
            None => {
                ["stack", "heap", "calls"].map(|name| self.load_parameter(name, B32).to_operand())
            }
        };
        let stack_and_heap = self.sum(&stack, heap);
        let capacity = self.sum(stack_and_heap, layout.fixed_end);
        let calls_start = self.sum(stack_and_heap, layout.workspace_offset(layout.fixed_end));
        let calls_end = self.sum(calls_start, calls);
        let base = match self.build.local {
            Some(room) => {
                let len = layout.work_bytes(room) + u64::from(PREFETCH_DISTANCE);
                let workspace = ptx::Variable::bytes(Space::Local, "workspace", 16, Some(len));
                let workspace = self.code.variable(workspace);
                let workspace = self.code.declare(workspace);
                self.code.compute(op!(Mov.U64, workspace))
            }
            None if layout.checked => {
                let shadow_bytes = self.sum(capacity, -i64::from(layout.private));
                let stride = self.sum(calls_end, shadow_bytes);
                self.element_address("work", thread, stride)
            }
            None => self.element_address("work", thread, calls_end),
        };
        let fuel = self.load_parameter("steps", self.fuel.ty);
        self.prologue(base, fuel);

        for (index, global) in (0..).zip(&program.globals) {
            if global.offset.is_some() {
                self.set_global(index, global.initial);
            }
        }
        let stack_top = self.sum(stack, layout.stack.1);
        if let Some(stack_pointer) = program.stack_pointer {
            self.set_global(stack_pointer, stack_top);
        }
        let end = if layout.fitted { capacity.to_operand() } else { layout.fixed_end.to_operand() };
        self.set_state("$stack_top", stack_top);
        self.set_state("$end", end);
        self.set_state("$capacity", capacity);
        self.set_state("$max_pages", layout.max_pages);
        self.set_state("$calls", calls_start);
        self.set_state("$calls_end", calls_end);
        self.load_shadow_distance();
        self.initialise_memory();
        self.read_ticket(thread);
        self.call_other_group(program.entry, Vec::new());
        self.code.push(op!(Ret));
        self.code.finish(kernel);
    }

    /// Loads one of the kernel's parameters, which all have 64 bits, and truncates it to `ty`.
    fn load_parameter(&mut self, name: &'static str, ty: Type) -> Reg {
        let value = self.compute(op!(Ld.Param.U64, at(parameter(name), 0)));
        self.resize(value, ty).register()
    }

    fn sum(&mut self, first: impl ToOperand, second: impl ToOperand) -> Reg {
        self.code.compute(op!(Add.S32, first, second))
    }

    /// The address of an element of the array that the parameter `array` points to.
    fn element_address(&mut self, array: &'static str, index: Reg, size: impl ToOperand) -> Reg {
        let start = self.load_parameter(array, B64);
        self.code.compute(op!(Mad.Wide.U32, index, size, start))
    }

    /// Reads the thread's [`Ticket`], and tells the support code where the case's input and output are.
    fn read_ticket(&mut self, thread: Reg) {
        let ticket = self.element_address("tickets", thread, Ticket::SIZE);
        let words = [(); 4].map(|()| self.code.register(B32));
        self.code.push(op!(Ld.Global.Nc.V4.B32, Operand::vector(words), at(ticket, 0)));
        let [args_offset, args_len, stdin_len, slot] = words;
        let padded = self.sum(args_len, INPUT_ALIGN - 1);
        let padded = self.code.compute(op!(And.B32, padded, -(INPUT_ALIGN as i32)));
        let stdin_offset = self.sum(args_offset, padded);
        let output_room = self.load_parameter("output_room", B32);
        let slot_size = self.sum(output_room, Header::SIZE);
        for (name, value) in [
            ("$args", self.element_address("inputs", args_offset, 1)),
            ("$stdin", self.element_address("inputs", stdin_offset, 1)),
            ("$slot", self.element_address("outputs", slot, slot_size)),
            ("$args_len", args_len),
            ("$stdin_len", stdin_len),
            ("$output_room", output_room),
            ("$max_output", self.load_parameter("max_output", B32)),
            ("$max_heap", self.load_parameter("max_heap", B32)),
        ] {
            self.set_state(name, value);
        }
    }

    /// Copies the initialised data and their shadow from the image. In local memory it also clears
    /// the remainder, which still holds the data of an earlier case.
    fn initialise_memory(&mut self) {
        let layout = &self.program.layout;
        let data_end = (layout.readable + layout.initialised).max(layout.private);
        let data = at(BASE, layout.workspace_offset(0));
        let shadow = layout.checked.then(|| self.shadow_of(data));
        let image = self.build.image + u64::from(layout.private - layout.readable);
        let images = [image, image + u64::from(layout.initialised)];
        for (origin, image) in [data].into_iter().chain(shadow).zip(images) {
            self.fill(origin, layout.private..data_end, Some(image));
            if let Some(room) = self.build.local {
                self.fill(origin, data_end..layout.capacity(room) as u32, None);
            }
        }
    }

    /// Fills a range of the program's addresses from the device address `image`, or else with zeros.
    /// `origin` is where the program's address 0 would lie.
    fn fill(&mut self, origin: Address, Range { start, end }: Range<u32>, image: Option<u64>) {
        if start >= end {
            return;
        }
        let words = Operand::vector([(); 4].map(|()| self.code.compute(op!(Mov.B32, 0))));
        let (filled, repeat) = (self.code.compute(op!(Mov.B64, 0)), self.code.label());
        self.code.place(repeat);
        if let Some(image) = image {
            let from = self.code.compute(op!(Add.S64, filled, image));
            self.code.push(op!(Ld.Global.Nc.V4.B32, words, at(from, 0)));
        }
        let to = self.code.compute(op!(Add.S64, origin.base, filled));
        let to = at(to, origin.offset + i64::from(start));
        self.code.push(op!(St[self.space()].V4.B32, to, words));
        self.code.push(op!(Add.S64, filled, filled, 16));
        let has_more = self.code.compute(op!(Setp.Lt.U64, filled, end - start));
        self.code.push_if(when(has_more), op!(Bra, repeat));
    }
}

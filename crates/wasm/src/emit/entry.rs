//! The kernel: it finds the thread's case, lays out its memory, and calls the program.

use super::memory::{AHEAD, at};
use super::{Emitter, Value, array, function};
use crate::abi::{Header, INPUT_ALIGN, Launch, REGISTERS, Ticket};
use crate::{KERNEL, Room};
use std::ops::Range;
use warpguard_passes::build::{Arg, when};
use warpguard_passes::op;
use warpguard_ptx::Type::{B32, B64, Pred};
use warpguard_ptx::{Directive, Function, Operand, Space, Statement, Type, Variable};

impl Emitter<'_> {
    pub(super) fn kernel(mut self) -> Function {
        let (program, layout) = (self.program, &self.program.layout);
        let [block, size, lane] = ["%ctaid.x", "%ntid.x", "%tid.x"]
            .map(|special| self.code.value(B32, op!("mov.u32", special)));
        let thread = self.code.value(B32, op!("mad.lo.u32", block, size, lane));
        let count = self.param("count", B32);
        let idle = self.code.value(Pred, op!("setp.ge.u32", thread, count));
        self.code.guarded(when(&idle), op!("ret"));

        let [stack, heap, calls] = match self.build.local {
            Some(Room { stack, heap, calls }) => [stack, heap, calls].map(|size| size.operand()),
            None => ["stack", "heap", "calls"].map(|name| self.param(name, B32)),
        };
        let room = self.sum(&stack, heap);
        let capacity = self.sum(&room, layout.fixed_end);
        let calls_start = self.sum(&room, layout.place(layout.fixed_end));
        let calls_end = self.sum(&calls_start, calls);
        let base = match self.build.local {
            Some(room) => {
                let len = layout.work_bytes(room) + u64::from(AHEAD);
                self.code.statement(Statement::Variable(array(Space::Local, "bytes", 16, len)));
                self.compute(B64, op!("mov.u64", "bytes"))
            }
            None if layout.checked => {
                let shadow = self.sum(&capacity, -i64::from(layout.private));
                let stride = self.sum(&calls_end, shadow);
                Value::new(B64, self.element("work", &thread, stride))
            }
            None => Value::new(B64, self.element("work", &thread, &calls_end)),
        };
        let fuel = Value::new(self.fuel_type(), self.param("steps", self.fuel_type()));
        self.begin(&base, &fuel);

        for (index, global) in
            (0..).zip(&program.globals).filter(|(_, global)| global.offset.is_some())
        {
            self.set_global(index, global.initial);
        }
        let top = self.sum(stack, layout.stack.1);
        program.stack_pointer.inspect(|pointer| self.set_global(*pointer, &top));
        let end = if layout.fitted { capacity.clone() } else { layout.fixed_end.operand() };
        for (name, value) in [
            ("$stack_top", top),
            ("$end", end),
            ("$capacity", capacity),
            ("$max_pages", layout.max_pages.operand()),
            ("$calls", calls_start),
            ("$calls_end", calls_end),
        ] {
            self.set_state(name, value);
        }
        self.load_shadow_distance();
        self.fill_memory();
        self.take_ticket(&thread);
        self.call_out(program.entry, Vec::new());
        self.code.push(op!("ret"));

        let params = Launch::NAMES.map(|name| Variable::scalar(Space::Param, Type::U64, name));
        let kernel = function(KERNEL.into(), params.into(), self.code.finish());
        let directives = vec![Directive { name: "maxnreg".into(), text: REGISTERS.to_string() }];
        Function { linkage: Some("visible".into()), is_kernel: true, directives, ..kernel }
    }

    fn param(&mut self, name: &str, ty: Type) -> Operand {
        let value = self.compute(B64, op!("ld.param.u64", Operand::address(name, 0)));
        self.resize(&value, ty).operand
    }

    fn sum(&mut self, first: impl Arg, other: impl Arg) -> Operand {
        self.compute(B32, op!("add.s32", first, other)).operand
    }

    /// The address of an element of the array that a parameter points to.
    fn element(&mut self, array: &str, index: impl Arg, size: impl Arg) -> Operand {
        let start = self.param(array, B64);
        self.compute(B64, op!("mad.wide.u32", index, size, start)).operand
    }

    fn take_ticket(&mut self, thread: &str) {
        let ticket = self.element("tickets", thread, Ticket::SIZE);
        let words = [(); 4].map(|()| self.code.register(B32).operand());
        self.code.push(op!("ld.global.nc.v4.b32", Operand::Vector(words.to_vec()), at(&ticket, 0)));
        let [offset, args, stdin, slot] = words;
        let padded = self.sum(&args, INPUT_ALIGN - 1);
        let padded = self.code.value(B32, op!("and.b32", padded, -(INPUT_ALIGN as i32)));
        let (after, room) = (self.sum(&offset, padded), self.param("output_room", B32));
        let stride = self.sum(&room, Header::SIZE);
        for (name, value) in [
            ("$args", self.element("inputs", offset, 1)),
            ("$stdin", self.element("inputs", after, 1)),
            ("$slot", self.element("outputs", slot, stride)),
            ("$args_len", args),
            ("$stdin_len", stdin),
            ("$output_room", room),
            ("$max_output", self.param("max_output", B32)),
            ("$max_heap", self.param("max_heap", B32)),
        ] {
            self.set_state(name, value);
        }
    }

    /// Copies the data, and clears the rest of local memory, which holds what another case left.
    fn fill_memory(&mut self) {
        let layout = &self.program.layout;
        let filled = (layout.readable + layout.initialised).max(layout.private);
        let data = (super::BASE.operand(), layout.place(0));
        let shadow = layout.checked.then(|| self.shadow_of(&data.0, data.1));
        let image = self.build.image + u64::from(layout.private - layout.readable);
        let images = [image, image + u64::from(layout.initialised)];
        for (origin, image) in [data].into_iter().chain(shadow).zip(images) {
            self.fill(&origin, layout.private..filled, Some(image));
            if let Some(room) = self.build.local {
                self.fill(&origin, filled..layout.capacity(room) as u32, None);
            }
        }
    }

    /// Fills these addresses from `image`, or with zeros. `origin` is where address 0 would lie.
    fn fill(
        &mut self,
        origin: &(Operand, i64),
        Range { start, end }: Range<u32>,
        image: Option<u64>,
    ) {
        if start >= end {
            return;
        }
        let words =
            Operand::Vector((0..4).map(|_| self.compute(B32, op!("mov.b32", 0)).operand).collect());
        let (done, again) = (self.code.value(B64, op!("mov.b64", 0)), self.code.label());
        self.code.place(&again);
        if let Some(image) = image {
            let from = self.compute(B64, op!("add.s64", done, image));
            self.code.push(op!("ld.global.nc.v4.b32", words, at(&from.operand, 0)));
        }
        let to = self.compute(B64, op!("add.s64", origin.0, done));
        self.code.push(op!(
            format!("st.{}.v4.b32", self.space()),
            at(&to.operand, origin.1 + i64::from(start)),
            words
        ));
        self.code.push(op!("add.s64", done, done, 16));
        let more = self.code.value(Pred, op!("setp.lt.u64", done, end - start));
        self.code.guarded(when(&more), op!("bra", again));
    }
}

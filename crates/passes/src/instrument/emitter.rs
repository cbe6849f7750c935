//! Walks one function, and sends each instruction to the part of the guard that knows it.

use super::abi::Slot;
use super::plan::{Frame, Plan, Wait};
use super::{Mode, Options, Selection, Site};
use crate::Refusal;
use crate::build::{Code, condition, op, unless, when};
use crate::promises::allow_divergence;
use std::collections::HashMap;
use warpguard_ptx::analysis::{Declarations, StoredTypes, maybe_undefined};
use warpguard_ptx::{Function, Guard, Instruction, Module, Opcode, Operand};
use warpguard_ptx::{Space, Statement, Type};

/// The registers in which a thread keeps the guard's state.
pub mod state {
    /// An access has failed its check, so all later ones are skipped until the thread can stop.
    /// That is cheaper, to run and to compile, than a branch at each access.
    pub const BAD: &str = "%wg_bad";
    /// The `Halt` to report, and the PTX line for it.
    pub const HALT: &str = "%wg_halt";
    pub const LINE: &str = "%wg_line";
    pub const FUEL: &str = "%wg_fuel";
    /// The sites passed, and the count at which to strike.
    pub const COUNT: &str = "%wg_count";
    pub const TARGET: &str = "%wg_target";
    /// The address of `layout::CONTROL`.
    pub const CONTROL: &str = "%wg_control";
    /// The address of the halt and its line, for this thread.
    pub const HALTS: &str = "%wg_halts";
    /// How far a contained replica's mirror lies above the arena.
    pub const MIRROR: &str = "%wg_mirror";
    /// The time at which a timed thread stops.
    pub const DUE: &str = "%wg_due";
    /// The thread's place in `layout::COUNTS`.
    pub const PLACE: &str = "%wg_place";
    /// The thread's linear index in its block, and the block's among those that count sites.
    pub const THREAD: &str = "%wg_thread";
    pub const THREADS: &str = "%wg_threads";
    pub const BLOCK: &str = "%wg_block";
    /// In a survey, the block's place in its launch.
    pub const UNIT: &str = "%wg_unit";
    /// The real address of the shared array.
    pub const SHARED: &str = "%wg_shared";
    /// The real address of the stack, and the offsets of this frame's start and end in it.
    pub const STACK: &str = "%wg_stack";
    pub const FRAME: &str = "%wg_frame";
    pub const TOP: &str = "%wg_top";
    /// The local address of the block through which functions share this state.
    pub const SAVED: &str = "%wg_saved";
}

/// Report the halt in `state::HALT`, and exit.
pub const HALT_LABEL: &str = "$wg_halt";
/// Report a bad address if there was one, else the end of the fuel.
pub const STOP_LABEL: &str = "$wg_stop";
pub const EXIT_LABEL: &str = "$wg_exit";

/// What the functions of one module have in common.
pub struct Shared<'a> {
    pub module: &'a Module,
    pub plan: &'a Plan,
    pub options: &'a Options,
    pub sites: Vec<Site>,
    /// Warp-wide instructions that may meet each other, by mnemonic or place.
    pub meeting_keys: HashMap<String, u32>,
}

impl<'a> Shared<'a> {
    pub fn new(module: &'a Module, plan: &'a Plan, options: &'a Options) -> Self {
        Shared { module, plan, options, sites: Vec::new(), meeting_keys: HashMap::new() }
    }
}

pub struct Emitter<'a, 'b> {
    pub shared: &'b mut Shared<'a>,
    pub plan: &'a Plan,
    pub function: &'a Function,
    pub frame: &'a Frame,
    pub names: Declarations<'a>,
    pub stored: StoredTypes<'a>,
    pub code: Code,
    /// The sites of the body being written; `None` in the fast copy.
    pub sites: Option<Selection>,
    /// Whether that body keeps `state::LINE` up to date, and can note the types of its stores.
    pub traced: bool,
    /// The instructions written of this body, and that number at each label behind us.
    pub position: u32,
    pub labels: HashMap<&'a str, u32>,
    /// See [`runs`](super::runs::runs).
    pub runs: HashMap<u32, String>,
}

impl<'a, 'b> Emitter<'a, 'b> {
    pub fn new(shared: &'b mut Shared<'a>, function: &'a Function) -> Self {
        Emitter {
            plan: shared.plan,
            frame: &shared.plan.frames[&function.name],
            shared,
            function,
            names: Declarations::of(function),
            stored: StoredTypes::of(function),
            code: Code::new("wg"),
            sites: None,
            traced: true,
            position: 0,
            labels: HashMap::new(),
            runs: super::runs::runs(function),
        }
    }

    pub fn emit(mut self) -> Result<Function, Refusal> {
        let sites = self.shared.options.sites;
        let (extra, counts) = match self.function.is_kernel.then(|| self.enter_kernel()) {
            Some((extra, counts)) => (extra, sites.map(|_| counts)),
            None => (self.enter_function(), None),
        };
        match self.shared.options.mode {
            Mode::Whole | Mode::Confined => {}
            Mode::Survey => self.begin_survey(),
            Mode::Jobs => self.begin_job(),
        }
        self.open_frame();
        if let Some(counts) = counts {
            let fast = self.code.label();
            self.code.guarded(unless(&counts), op!("bra", fast));
            self.body(sites, true)?;
            self.code.place(&fast);
            self.body(None, false)?;
        } else {
            self.body(sites, true)?;
        }
        self.leave();
        let mut function = Function { body: Some(self.code.finish()), ..self.function.clone() };
        function.params.push(extra);
        function.directives.retain(|directive| directive.name != "noreturn");
        Ok(function)
    }

    /// One copy of the function's body, in a block that keeps its names to itself.
    fn body(&mut self, sites: Option<Selection>, traced: bool) -> Result<(), Refusal> {
        (self.sites, self.traced, self.position) = (sites, traced, 0);
        self.labels.clear();
        let start = self.code.mark();
        for register in self.function.variables().filter(|variable| variable.space == Space::Reg) {
            self.code.statement(Statement::Variable(register.clone()));
        }
        for name in maybe_undefined(self.function, &self.names) {
            self.clear(&None, name);
        }
        for statement in self.function.statements() {
            match statement {
                Statement::Instruction(instruction) => self.instruction(instruction)?,
                Statement::Variable(variable) if variable.space != Space::Param => {}
                Statement::Label(label) => {
                    self.labels.insert(label, self.position);
                    self.code.place(label);
                }
                other => self.code.statement(other.clone()),
            }
        }
        self.finish_thread_or_return(Opcode::Ret);
        self.code.enclose(start);
        Ok(())
    }

    fn instruction(&mut self, original: &Instruction) -> Result<(), Refusal> {
        use Opcode::*;
        self.position += 1;
        let mut instruction = original.clone();
        // A fault can make any branch diverge.
        allow_divergence(&mut instruction);
        let wait = Wait::of(original);
        let branches =
            wait.is_some() || matches!(original.opcode(), Brx | Call | Ret | Exit | Trap | Brkpt);
        let skip = instruction.guard.take_if(|_| branches).map(|guard| {
            let skip = self.code.label();
            self.code.guarded(Some(Guard { negated: !guard.negated, ..guard }), op!("bra", skip));
            skip
        });
        let results =
            self.sites.map(|sites| sites.results(original, &self.names)).unwrap_or_default();
        let guard = self.lasting_guard(&instruction);
        self.resolve_symbols(&mut instruction)?;
        match original.opcode() {
            Bra | Brx | Call | Ret | Exit | Trap | Brkpt | Nanosleep => self.flow(instruction)?,
            Prefetch | Prefetchu => {}
            Cvta | Isspacep => self.convert_address(instruction)?,
            _ => {
                let instruction = self.check_access(instruction, original)?;
                match wait {
                    Some(wait) => self.wait(instruction, wait)?,
                    None if original.name == "wg" => self.printf_primitive(&instruction),
                    None => self.code.push(instruction),
                }
            }
        }
        self.hook(original, &guard, &results)?;
        skip.inspect(|skip| self.code.place(skip));
        Ok(())
    }

    /// The instruction's guard, in a register that the instruction doesn't overwrite.
    fn lasting_guard(&mut self, instruction: &Instruction) -> Option<Guard> {
        let guard = instruction.guard.clone()?;
        if !instruction.destinations().contains(&guard.predicate.as_str()) {
            return Some(guard);
        }
        let predicate = self.code.value(Type::Pred, op!("mov.pred", guard.predicate));
        Some(Guard { predicate, ..guard })
    }

    /// Sets a register of the program to zero.
    pub fn clear(&mut self, guard: &Option<Guard>, name: &str) {
        let instruction = match self.names.register(name).map(Type::bits) {
            Some(1) => op!("mov.pred", name, 0),
            Some(8) => op!("cvt.u8.u32", name, 0),
            Some(bits) => op!(format!("mov.b{bits}"), name, 0),
            None => return,
        };
        self.code.guarded(guard.clone(), instruction);
    }

    /// A guard that holds when `guard` does and no access has failed.
    pub fn while_good(&mut self, guard: &Option<Guard>) -> Option<Guard> {
        match guard {
            None => unless(state::BAD),
            Some(guard) => {
                let good = self.code.value(Type::Pred, op!("not.pred", state::BAD));
                when(&self.code.value(Type::Pred, op!("and.pred", good, condition(guard))))
            }
        }
    }

    pub fn control(slot: Slot) -> Operand {
        let base =
            if matches!(slot, Slot::Halt | Slot::Line) { state::HALTS } else { state::CONTROL };
        Operand::address(base, slot.offset() as i64)
    }
}

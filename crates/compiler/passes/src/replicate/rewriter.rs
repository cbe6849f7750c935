//! Rewrites one function of a replica, instruction by instruction.
//!
//! [`Rewriter`] has further methods in `identity.rs`, `translate.rs` and `shared_block.rs`. The
//! kernel works out the replica's *state* once: its mirror's offset, and a *stand-in* register for
//! each special register, such as `%ctaid.x`, whose real value the program must not see. Every
//! other function gets that state through added parameters.
//!
//! In a reshaped launch, a *piece* of work is one of the program's blocks or a part of one. A real
//! block may do several pieces, one in each *turn* of a loop around the kernel's code. The [parent
//! module](super) defines the other terms.

use super::abi::{self, ReplicaParams};
use super::{Arrangement, KernelTraits, Options, position, shared_block};
use crate::assumptions::allow_divergence;
use crate::shared_layout::SharedLayout;
use crate::specials::{BLOCK, GRID};
use strum::EnumString;
use warpguard_device::layout::PRINTED;
use warpguard_ir::analysis::{Pointers, Root, maybe_undefined};
use warpguard_ir::{AccessKind, Builder, Coordinates, DirectiveKind, Flow, Function, FunctionId};
use warpguard_ir::{Instruction, Label, Module, Origin, Refusal, Reg, Space, Special, Statement};
use warpguard_ir::{Type, Variable, Wait, at, op};

/// How far the replica's mirror lies above the arena.
pub const OFFSET: Reg = Reg::reserved("rep_offset", Type::B64);
/// Our stand-in for `vprintf`, from `capture.ptx`.
const CAPTURE: &str = "rep$printf";

/// The instructions that `capture.ptx` has beyond PTX. Each sets a register to one end of `layout::PRINTED`.
#[derive(EnumString)]
enum CapturePrimitive {
    #[strum(serialize = "rep.start")]
    Start,
    #[strum(serialize = "rep.end")]
    End,
}

/// What the functions of one module have in common.
pub struct ModuleContext<'a> {
    pub options: &'a Options,
    pub traits: KernelTraits,
    pub shared: &'a SharedLayout,
    /// The special registers that the module reads, and whose real values the arrangement makes wrong.
    replaced: Vec<Special>,
    /// Which of the kernel's registers come from roots that are moved into the mirror when loaded.
    pointers: Pointers<'a>,
}

impl<'a> ModuleContext<'a> {
    /// `roots` are the kernel's arguments and constants that may be pointers.
    pub fn new(
        module: &Module,
        kernel: &'a Function,
        roots: &'a [Root],
        shared: &'a SharedLayout,
        options: &'a Options,
    ) -> Self {
        let (traits, replaced) = (KernelTraits::of(module), replaced_specials(module, options));
        // With shared inputs, each access decides whether it goes to the mirror, so no root is
        // moved.
        let roots_to_move = if options.outputs.is_some() { 0 } else { options.pointers };
        ModuleContext {
            options,
            traits,
            shared,
            replaced,
            pointers: Pointers::trace(kernel, roots, roots_to_move),
        }
    }

    /// Whether replicas share a block, and so each needs its own part of shared memory.
    pub fn moves_shared(&self) -> bool {
        matches!(self.options.arrangement, Arrangement::Threads(_))
            && !self.shared.offsets.is_empty()
    }

    /// Whether replicas share a block, and so its barriers must count each replica's threads apart.
    pub fn counts_apart(&self) -> bool {
        matches!(self.options.arrangement, Arrangement::Threads(_)) && self.traits.counting_barriers
    }

    /// Whether a block's threads must all finish one piece of work before any starts the next.
    pub fn waits_between_turns(&self) -> bool {
        matches!(self.options.arrangement, Arrangement::Reshaped { looped: true, .. })
            && (self.traits.barriers || self.traits.shared.is_some())
    }
}

/// The special registers that need stand-ins under this arrangement.
fn replaced_specials(module: &Module, options: &Options) -> Vec<Special> {
    let along = |vectors: [Coordinates; 2], axis| vectors.map(|vector| vector.axes()[axis]).into();
    let mut replaced: Vec<Special> = match options.arrangement {
        Arrangement::Whole => Vec::new(),
        Arrangement::Blocks(axis) => along(GRID, axis as usize),
        Arrangement::Threads(axis) => along(BLOCK, axis as usize),
        Arrangement::Claimed | Arrangement::Reshaped { divided: false, .. } => {
            GRID.map(Coordinates::axes).concat()
        }
        Arrangement::Reshaped { divided: true, .. } => {
            GRID.into_iter().chain(BLOCK).flat_map(Coordinates::axes).collect()
        }
    };
    replaced.push(Special::DynamicSmemSize);
    let read: Vec<Special> = module.instructions().flat_map(Instruction::specials).collect();
    replaced.retain(|special| read.iter().any(|read| read.without_clusters() == *special));
    // A function's loads of these are fault sites, and stored fault IDs count them in this order.
    replaced.sort_by_cached_key(Special::to_string);
    replaced
}

/// The loop in which a reshaped block takes its pieces of work.
pub struct Turns {
    /// The number of the current piece.
    pub piece: Reg,
    pub start: Label,
    /// Where a thread goes in place of its end.
    pub next: Label,
}

pub struct Rewriter<'a, 'b> {
    pub context: &'b ModuleContext<'a>,
    function: &'b Function,
    pub code: Builder,
    /// The register that stands in for each replaced special register.
    stand_ins: Vec<(Special, Reg)>,
    pub turns: Option<Turns>,
}

impl<'a, 'b> Rewriter<'a, 'b> {
    pub fn new(context: &'b ModuleContext<'a>, function: &'b Function) -> Self {
        let mut code = Builder::new("rep", function);
        let stand_in = |special: &Special| (*special, code.register(Type::B32));
        let stand_ins = context.replaced.iter().map(stand_in).collect();
        Rewriter { context, function, code, stand_ins, turns: None }
    }

    pub fn stand_in(&self, special: Special) -> Option<Reg> {
        self.stand_ins.iter().find(|(replaced, _)| *replaced == special).map(|(_, reg)| *reg)
    }

    /// The pointer analysis, if this function is the kernel. It doesn't follow roots into callees.
    pub fn pointers(&self) -> Option<&'b Pointers<'a>> {
        self.function.is_kernel.then_some(&self.context.pointers)
    }

    /// The registers that every function has, and gets from its caller.
    fn state(&self) -> Vec<Reg> {
        let mut state: Vec<Reg> = self.stand_ins.iter().map(|(_, reg)| *reg).collect();
        state.extend(self.context.moves_shared().then_some(shared_block::SHARED));
        state.extend(self.context.counts_apart().then_some(shared_block::REPLICA));
        state.push(OFFSET);
        state
    }

    pub fn emit(mut self) -> Result<Function, Refusal> {
        let function = self.function;
        // The code that finds the thread's replica and mirror can be corrupted on real hardware
        // too. With the function's origin it counts as the program's, so campaigns inject faults
        // into it.
        self.code.origin = function.origin;
        let added_params = self.enter();
        self.code.origin = Origin::Added;
        // Compilers store undefined registers as padding, which would differ between replicas, so
        // they are cleared.
        for reg in maybe_undefined(function) {
            self.code.clear_if(None, reg);
        }
        for statement in &function.body {
            match statement {
                Statement::Instruction(instruction) => self.emit_instruction(instruction)?,
                Statement::Variable(variable)
                    if variable.space == Space::Shared && self.context.moves_shared() => {}
                other => self.code.keep(other.clone()),
            }
        }
        self.code.origin = function.origin;
        self.end_turn();

        let mut rewritten = function.clone();
        self.code.finish(&mut rewritten);
        rewritten.params.extend(added_params);
        if function.is_kernel {
            // Without this, the verifier and the sandbox would take these registers for undefined.
            rewritten.set_by_prologue.extend(position::READ_BY_BODY);
        }
        // These arrangements change the size of a block. The kernel's launch bounds were written
        // for the program's size, and could forbid the new one.
        if let Arrangement::Threads(_) | Arrangement::Reshaped { divided: true, .. } =
            self.context.options.arrangement
        {
            use DirectiveKind::*;
            let is_bound = |kind: &_| matches!(kind, Maxntid | Reqntid | Minnctapersm | Maxnreg);
            rewritten.directives.retain(|directive| !is_bound(&directive.kind));
        }
        Ok(rewritten)
    }

    /// Sets the replica's state, and returns the parameters that the function gains.
    fn enter(&mut self) -> Vec<Variable> {
        if self.function.is_kernel {
            self.identify();
            self.begin_turn();
            let outputs = self.context.options.outputs.unwrap_or(0);
            // The start and size of each output follow the fixed parameters.
            let size = ReplicaParams::SIZE as u64 + 16 * u64::from(outputs);
            return vec![Variable::reserved_bytes(abi::PARAM, 8, Some(size))];
        }
        let state = self.state().into_iter();
        let receive = |reg: Reg| {
            let param = self.code.parameter(reg.ty);
            self.code.push(op!(Ld.Param[reg.ty], reg, at(param.var, 0)));
            param
        };
        state.map(receive).collect()
    }

    /// Emits one of the function's own instructions.
    pub fn keep(&mut self, instruction: Instruction) {
        self.code.keep(Statement::Instruction(instruction));
    }

    fn emit_instruction(&mut self, original: &Instruction) -> Result<(), Refusal> {
        self.code.origin = original.origin;
        let (effects, mut instruction) = (original.effects(), original.clone());
        self.replace_specials(&mut instruction)?;
        self.resolve_shared(&mut instruction);
        // A warp may hold threads of several replicas or turns, which need not branch alike.
        if let Arrangement::Threads(_) | Arrangement::Reshaped { .. } =
            self.context.options.arrangement
        {
            allow_divergence(&mut instruction);
        }
        let primitive =
            original.unknown_opcode.as_ref().and_then(|_| original.mnemonic().parse().ok());
        match (effects.flow, &self.turns, primitive) {
            (Flow::Return | Flow::Exit, Some(turns), _) => {
                self.code.push_if(instruction.predicate, op!(Bra, turns.next));
            }
            (Flow::Call, ..) => self.emit_call(instruction),
            (.., Some(CapturePrimitive::Start)) => {
                self.code.push(op!(Mov.B64, original.operands[0], PRINTED.start))
            }
            (.., Some(CapturePrimitive::End)) => {
                self.code.push(op!(Mov.B64, original.operands[0], PRINTED.end))
            }
            // A prefetch is dropped: it would fetch from the wrong mirror, and changes no result.
            _ if effects.accesses().any(|access| access.kind == AccessKind::Prefetch) => {}
            _ if effects.wait == Some(Wait::Block) => self.emit_barrier(instruction),
            _ => {
                self.translate(&mut instruction, original);
                self.move_back(&mut instruction, original);
                self.keep(instruction);
                self.move_roots(original);
            }
        }
        Ok(())
    }

    /// Passes the replica's state to the callee, and sends `printf` to the function that captures
    /// it.
    fn emit_call(&mut self, mut call: Instruction) {
        let callee = match call.callee() {
            Some(callee) if callee.is_printf() => FunctionId::added(CAPTURE),
            Some(FunctionId::External(_)) | None => return self.keep(call),
            Some(callee) => callee.clone(),
        };
        let state = self.state().into_iter().map(|reg| self.code.argument(reg.ty, reg));
        call.redirect_call(callee, state);
        self.keep(call);
    }
}

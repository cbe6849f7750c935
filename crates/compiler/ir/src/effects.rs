//! What each instruction reads, writes, waits for and shares with other lanes.
//!
//! Every pass and analysis asks [`Instruction::effects`], and none keeps its own list of opcodes that
//! touch memory or wait. The `match` there has no wildcard arm, so a new opcode doesn't compile
//! until its effects are stated.

use crate::{Address, Family, Instruction, Modifier, Opcode, Operand, Qualifier, Space, Type};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Effects {
    /// How much of the instruction's behaviour the other fields describe.
    pub knowledge: Knowledge,
    pub family: Family,
    /// It writes its first operand. It reads all others.
    pub has_result: bool,
    /// It uses the carry flag, which no operand names.
    pub reads_carry: bool,
    pub writes_carry: bool,
    accesses: [Option<Access>; 3],
    pub flow: Flow,
    pub wait: Option<Wait>,
    /// Its result depends on other lanes of the warp: on their values, or on which of them run.
    pub shares_with_lanes: bool,
    /// It orders this thread's accesses, as the threads in this scope see them.
    pub fence: Option<Scope>,
    pub sleeps: bool,
    /// Which of its operands could make it fault or hang, if they were corrupted.
    pub steering: Steering,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Knowledge {
    /// Nothing can be assumed. Such an instruction is only ever passed on as it is.
    None,
    /// [`Effects::steering`] is right, but hardware does more than the other fields say: it copies
    /// in the background, reaches other blocks, or waits in a way that can't be checked.
    Partial,
    /// The other fields describe all that it does, and each access has a size. Only such
    /// instructions can be sandboxed.
    Complete,
}

/// One address of an instruction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Access {
    /// The index of the operand that is the address.
    pub operand: usize,
    pub address: Address,
    pub kind: AccessKind,
    /// `None` for a generic address, which may point to global, shared or local memory.
    pub space: Option<Space>,
    pub may_be_global: bool,
    /// The bytes that one thread accesses, if the instruction states them.
    pub bytes: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AccessKind {
    Read,
    Write,
    /// It reads and then writes, as an atomic does.
    Update,
    /// A hint for the caches. It never faults and changes no result.
    Prefetch,
}

impl Access {
    pub fn reads(&self) -> bool {
        matches!(self.kind, AccessKind::Read | AccessKind::Update)
    }

    pub fn writes(&self) -> bool {
        matches!(self.kind, AccessKind::Write | AccessKind::Update)
    }
}

/// Where a thread goes after the instruction, if its predicate holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// To the label that is its operand.
    Branch,
    /// To one label of the table that is its last operand.
    BranchTable,
    Call,
    Return,
    Exit,
    /// The whole launch ends with an error.
    Trap,
}

/// Whom an instruction waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// The lanes in the mask that is its last operand.
    Lanes,
    /// The whole warp, at this very instruction.
    Warp,
    /// The whole block, at barrier 0.
    Block,
    /// The threads that come to any other barrier of the block.
    NamedBarrier,
    /// Something else: a warpgroup, a cluster, or a barrier in memory.
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Block,
    /// The cluster, the device or the system.
    BeyondBlock,
}

/// The operands that decide which memory an instruction touches, whom it waits for, or where it jumps.
/// The others are plain data: whatever they hold, it neither faults nor hangs.
///
/// In all but the first case, the predicate steers too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Steering {
    Nothing,
    OnlyPredicate,
    /// Its addresses, and a cache policy if it has one.
    Addresses,
    /// The mask of lanes that is its last operand.
    Mask,
    /// All but the vectors, which are fragments of matrices.
    AllButFragments,
    AllOperands,
}

impl Effects {
    /// Its accesses to memory, in the order of its operands. Parameters count as memory.
    pub fn accesses(self) -> impl Iterator<Item = Access> {
        self.accesses.into_iter().flatten()
    }

    /// Whether its result is data from memory. A parameter and the state of a barrier don't count.
    pub fn loads_result(self) -> bool {
        self.has_result && matches!(self.family, Family::Load | Family::Store)
    }

    /// The effects of an instruction that only computes its first operand from the others.
    fn pure(family: Family) -> Effects {
        Effects {
            knowledge: Knowledge::Complete,
            family,
            has_result: true,
            reads_carry: false,
            writes_carry: false,
            accesses: [None; 3],
            flow: Flow::Next,
            wait: None,
            shares_with_lanes: false,
            fence: None,
            sleeps: false,
            steering: Steering::Nothing,
        }
    }

    /// The effects of an instruction that has no result, and whose operands all steer it.
    fn command(family: Family) -> Effects {
        Effects { has_result: false, steering: Steering::AllOperands, ..Effects::pure(family) }
    }

    fn jump(flow: Flow) -> Effects {
        Effects { flow, ..Effects::command(Family::Control) }
    }

    /// These effects, for an instruction that lanes execute together.
    fn collective(self, wait: Wait, steering: Steering) -> Effects {
        Effects { wait: Some(wait), shares_with_lanes: true, steering, ..self }
    }

    /// These effects, with their knowledge lowered to `knowledge`.
    fn at_most(self, knowledge: Knowledge) -> Effects {
        Effects { knowledge: self.knowledge.min(knowledge), ..self }
    }

    fn partial_if(self, condition: bool) -> Effects {
        if condition { self.at_most(Knowledge::Partial) } else { self }
    }
}

impl Instruction {
    pub fn effects(&self) -> Effects {
        use AccessKind::{Read, Update, Write};
        use Opcode::*;
        use Qualifier as Q;
        let arithmetic = || Effects::pure(Family::of_arithmetic(self.ty()));
        let effects = match self.opcode {
            And | Or | Xor | Not if self.ty() == Some(Type::Pred) => Effects::pure(Family::Compare),
            Abs | And | Bfe | Bfi | Bfind | Bmsk | Brev | Clz | Cnot | Copysign | Cos | Div
            | Dp2a | Dp4a | Ex2 | Fma | Fns | Lg2 | Lop3 | Mad24 | Max | Min | Mul | Mul24
            | Neg | Not | Or | Popc | Prmt | Rcp | Rem | Rsqrt | Sad | Shf | Shl | Shr | Sin
            | Sqrt | Szext | Tanh | Xor => arithmetic(),
            Add | Sub | Mad => Effects { writes_carry: self.has(Q::Cc), ..arithmetic() },
            Addc | Subc | Madc => {
                Effects { reads_carry: true, writes_carry: self.has(Q::Cc), ..arithmetic() }
            }
            Mov | Cvta | Selp | Slct => Effects::pure(Family::Move),
            Set | Setp | Testp | Isspacep => Effects::pure(Family::Compare),
            Cvt => Effects::pure(Family::Convert),

            Ld | Ldu => self.load_or_store(Family::Load, Read),
            St => self.load_or_store(Family::Store, Write),
            Atom | Red => self.load_or_store(Family::Store, Update),
            Ldmatrix => self.matrix_transfer(Family::Load, Read),
            Stmatrix => self.matrix_transfer(Family::Store, Write),
            Cp => self.asynchronous_copy(),
            Prefetch | Prefetchu => {
                self.accessing(Effects::command(Family::Load), AccessKind::Prefetch, Some(1))
            }
            Createpolicy => {
                let policy = Effects { has_result: true, ..Effects::command(Family::Move) };
                self.accessing(policy, AccessKind::Prefetch, None)
            }
            Fence | Membar => {
                let fence = Some(if self.has(Q::Cta) { Scope::Block } else { Scope::BeyondBlock });
                self.accessing(Effects { fence, ..Effects::command(Family::Sync) }, Read, None)
            }

            Shfl | Vote => (Effects::pure(Family::Sync).collective(Wait::Lanes, Steering::Mask))
                .partial_if(!self.has(Q::Sync)),
            Match | Redux | Elect => {
                Effects::pure(Family::Sync).collective(Wait::Lanes, Steering::Mask)
            }
            Activemask => Effects {
                shares_with_lanes: true,
                steering: Steering::OnlyPredicate,
                ..Effects::pure(Family::Sync)
            },
            Bar | Barrier => self.barrier(),
            Mbarrier => {
                let wait = Some(Wait::Other);
                let barrier = Effects { has_result: true, wait, ..Effects::command(Family::Sync) };
                self.accessing(barrier, Update, None).at_most(Knowledge::Partial)
            }

            Mma => (Effects::pure(Family::Tensor)
                .collective(Wait::Warp, Steering::AllButFragments))
            .partial_if(self.has_any(&[Q::Sp, Q::SpOrdered])),
            Movmatrix => {
                Effects::pure(Family::Tensor).collective(Wait::Warp, Steering::OnlyPredicate)
            }
            // It also reads shared memory through descriptors, in the background.
            Wgmma => (Effects::pure(Family::Tensor)
                .collective(Wait::Other, Steering::AllButFragments))
            .at_most(Knowledge::Partial),
            Wmma => {
                let tile =
                    Effects::pure(Family::Tensor).collective(Wait::Warp, Steering::AllOperands);
                let kind = if self.has(Q::Store) { Write } else { Read };
                self.accessing(tile, kind, None).at_most(Knowledge::None)
            }

            Bra => Effects::jump(Flow::Branch),
            Brx => Effects::jump(Flow::BranchTable),
            Call => {
                let has_result = matches!(self.operands.first(), Some(Operand::List(_)));
                Effects { has_result, ..Effects::jump(Flow::Call) }
            }
            Ret => Effects::jump(Flow::Return),
            Exit => Effects::jump(Flow::Exit),
            Trap | Brkpt => Effects::jump(Flow::Trap),
            Nanosleep => Effects { sleeps: true, ..Effects::command(Family::Control) },
            // These concern only the profiler and the start of the next launch.
            Pmevent | Griddepcontrol => Effects::command(Family::Control),

            Setmaxnreg | Mapa | Getctarank => {
                Effects { steering: Steering::AllOperands, ..arithmetic() }
                    .at_most(Knowledge::Partial)
            }
            Alloca => arithmetic().at_most(Knowledge::None),
            Tex | Tld4 | Txq | Suld | Suq => Effects::pure(Family::Load).at_most(Knowledge::None),
            Sust | Sured => Effects::command(Family::Store).at_most(Knowledge::None),
            Unknown => (self.accessing(Effects::command(arithmetic().family), Update, None))
                .at_most(Knowledge::None),
        };
        // Some forms of an opcode have no result, and start with an address or a number.
        let is_writable = |first: &Operand| {
            !matches!(first, Operand::Address(_) | Operand::Bracket(_) | Operand::Int(_))
        };
        let has_result = effects.has_result && self.operands.first().is_some_and(is_writable);
        Effects { has_result, ..effects }.partial_if(self.has(Q::SharedCluster))
    }

    /// Gives `effects` an access for each address among the operands, in the instruction's space.
    fn accessing(&self, mut effects: Effects, kind: AccessKind, bytes: Option<u32>) -> Effects {
        let space = self.space();
        let may_be_global = matches!(space, None | Some(Space::Global));
        let mut slots = effects.accesses.iter_mut();
        for (operand, found) in self.operands.iter().enumerate() {
            if let Operand::Address(address) = *found
                && let Some(slot) = slots.next()
            {
                *slot = Some(Access { operand, address, kind, space, may_be_global, bytes });
            }
        }
        effects.partial_if(bytes.is_none() && effects.accesses[0].is_some())
    }

    fn load_or_store(&self, family: Family, kind: AccessKind) -> Effects {
        let is_parameter = self.space() == Some(Space::Param);
        let in_background = self.has_any(&[Qualifier::Async, Qualifier::Bulk]);
        // These forms have a barrier, a size or a call's argument among their operands.
        let all_steer = in_background || is_parameter && kind == AccessKind::Write;
        let steering = if all_steer { Steering::AllOperands } else { Steering::Addresses };
        let family = if is_parameter { Family::Move } else { family };
        let bytes = self.ty().map(|ty| ty.bytes() * self.vector()).filter(|_| !in_background);
        let effects = self.accessing(Effects { steering, ..Effects::pure(family) }, kind, bytes);
        // A modifier from a later version of PTX could change which memory is touched.
        let is_new = self.modifiers.iter().any(|modifier| matches!(modifier, Modifier::Other(_)));
        match effects.accesses().count() == 1 && !is_new || in_background {
            true => effects.partial_if(in_background),
            false => effects.at_most(Knowledge::None),
        }
    }

    /// `ldmatrix` and `stmatrix`. Each lane gives the address of one row of 16 bytes in shared memory.
    fn matrix_transfer(&self, family: Family, kind: AccessKind) -> Effects {
        let transfer = Effects::pure(family).collective(Wait::Warp, Steering::Addresses);
        let mut effects = self.accessing(transfer, kind, Some(16));
        effects.accesses.iter_mut().flatten().for_each(|access| access.may_be_global = false);
        effects.partial_if(self.space().is_none() || effects.accesses().count() != 1)
    }

    /// `cp.async` and its bulk forms, and the instructions that commit and await them. The operands
    /// are the destination, the source and perhaps a barrier, and the modifiers name the spaces of the first two.
    fn asynchronous_copy(&self) -> Effects {
        use Qualifier::*;
        let is_plain = self.has(Async) && !self.has_any(&[Bulk, Mbarrier, Reduce]);
        let bytes = match self.operands.get(2) {
            Some(&Operand::Int(bytes @ (4 | 8 | 16))) if is_plain => Some(bytes as u32),
            _ => None,
        };
        let mut effects = self.accessing(Effects::command(Family::Load), AccessKind::Update, bytes);
        let spaces = || self.modifiers.iter().filter_map(Modifier::space);
        let is_copy = spaces().count() == 2;
        for access in effects.accesses.iter_mut().flatten() {
            let space = spaces().nth(access.operand).unwrap_or(Space::Shared);
            (access.space, access.may_be_global) = (Some(space), space == Space::Global);
            access.kind = match access.operand {
                0 if is_copy && !self.has(Reduce) => AccessKind::Write,
                0 if space == Space::Global && !is_copy => AccessKind::Prefetch,
                1 => AccessKind::Read,
                _ => AccessKind::Update,
            };
        }
        let count = effects.accesses().count();
        effects.partial_if(!is_plain || count != 0 && (count != 2 || !is_copy))
    }

    fn barrier(&self) -> Effects {
        use Qualifier::*;
        let wait = match self.operands.as_slice() {
            _ if self.has(Cluster) => Wait::Other,
            _ if self.has(Warp) => Wait::Lanes,
            [Operand::Int(0)] if self.has(Sync) => Wait::Block,
            [_, Operand::Int(0), _] if self.has(Red) => Wait::Block,
            _ => Wait::NamedBarrier,
        };
        let barrier = Effects::command(Family::Sync);
        Effects { has_result: self.has(Red), wait: Some(wait), ..barrier }
            .partial_if(wait == Wait::Other)
    }
}

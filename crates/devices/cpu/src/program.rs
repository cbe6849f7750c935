//! A compiled kernel: a list of operations, each on the 32 lanes of a warp.

use crate::exec::Handler;
use crate::machine::LANES;
use std::collections::HashSet;
use warpguard_ptx::Type;

/// How a warp stores one register.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    /// A bit for each lane, in one `u32`.
    Pred,
    /// 32 bits a lane. Above a narrower value they hold anything.
    Word,
    /// 64 bits a lane.
    Wide,
}

impl Class {
    pub const ALL: [Class; 3] = [Class::Pred, Class::Word, Class::Wide];

    pub fn of(ty: Type) -> Class {
        match ty.bits() {
            1 => Class::Pred,
            ..=32 => Class::Word,
            _ => Class::Wide,
        }
    }

    /// The size of one register, for all lanes together.
    pub const fn bytes(self) -> u32 {
        [4, 4 * LANES as u32, 8 * LANES as u32][self as usize]
    }
}

/// An operand: its class, and its byte offset in the warp's registers or in the constant pool.
///
/// Until registers are allocated, a register's slot holds four times its number instead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slot(u32);

impl Slot {
    const CONSTANT: u32 = 1 << 31;

    /// The start of every pool. It stands for the operands that an operation doesn't have.
    pub const ZERO: Slot = Slot::constant(0, Class::Word);
    /// A predicate that holds in all lanes. It is the first register, before and after allocation.
    pub const TRUE: Slot = Slot::register(0, Class::Pred);
    /// The local address of the running function's frame. Allocation doesn't move this register
    /// either.
    pub const FRAME: Slot = Slot::register(Class::Word.bytes(), Class::Word);
    /// The bytes of a register file that those two take.
    pub const RESERVED: u32 = 2 * Class::Word.bytes();

    pub const fn register(offset: u32, class: Class) -> Slot {
        Slot(offset | class as u32)
    }

    pub const fn constant(offset: u32, class: Class) -> Slot {
        Slot(Self::CONSTANT | offset | class as u32)
    }

    #[inline(always)]
    pub fn is_constant(self) -> bool {
        self.0 & Self::CONSTANT != 0
    }

    #[inline(always)]
    pub fn offset(self) -> usize {
        (self.0 & !(Self::CONSTANT | 3)) as usize
    }

    #[inline(always)]
    pub fn class(self) -> Class {
        match self.0 & 3 {
            0 => Class::Pred,
            1 => Class::Word,
            _ => Class::Wide,
        }
    }

    /// The number of a virtual register. `None` for a constant or a reserved register.
    pub fn number(self) -> Option<usize> {
        (!self.is_constant() && self.offset() >= Self::RESERVED as usize).then(|| self.offset() / 4)
    }
}

/// The unit in which registers and constants are stored.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Row(pub [u32; LANES]);

/// One operation on a warp. A PTX instruction becomes one or more of them.
pub struct Op {
    pub action: Action,
    /// A value for the action, such as an address's offset.
    pub immediate: i64,
    /// The operation runs in the active lanes of `predicate ^ flip`.
    pub predicate: Slot,
    /// All ones for a negated predicate, and otherwise 0.
    pub flip: u32,
    /// How many operations to skip if no lane runs this one: itself, and those with the same
    /// predicate that follow it.
    pub skip: u32,
    /// The PTX line, or 0 for code that a pass or the compiler added.
    pub line: u32,
    pub outputs: [Slot; 2],
    pub inputs: [Slot; 4],
}

impl Op {
    pub fn new(action: Action, line: u32) -> Op {
        let (outputs, inputs) = ([Slot::ZERO; 2], [Slot::ZERO; 4]);
        Op { action, immediate: 0, predicate: Slot::TRUE, flip: 0, skip: 1, line, outputs, inputs }
    }

    pub fn is_predicated(&self) -> bool {
        self.predicate != Slot::TRUE
    }

    /// Whether the next operation can follow this one.
    pub fn falls_through(&self) -> bool {
        use Action::*;
        self.is_predicated() || !matches!(self.action, Branch(_) | Switch(_) | Return | Exit | Trap)
    }

    pub fn targets(&self) -> &[u32] {
        match &self.action {
            Action::Branch(target) => std::slice::from_ref(target),
            Action::Switch(switch) => &switch.targets,
            _ => &[],
        }
    }

    pub fn targets_mut(&mut self) -> &mut [u32] {
        match &mut self.action {
            Action::Branch(target) => std::slice::from_mut(target),
            Action::Switch(switch) => &mut switch.targets,
            _ => &mut [],
        }
    }
}

/// What an operation does.
pub enum Action {
    /// Vector code, for what is common.
    Vector(Handler),
    /// A loop over the active lanes, for what is rare.
    Scalar(Box<Scalar>),
    Special(Special),
    Atomic(Box<Atomic>),
    /// Marks the loop that it is in as one that may be waiting for another thread.
    Poll,
    /// Copies bytes within each lane's local memory, at offsets from its frame.
    CopyLocal {
        to: u32,
        from: u32,
        len: u32,
    },
    /// Inputs: the format and the arguments.
    Printf,
    /// Inputs: the message, the file, the line and the function.
    Assert,
    Branch(u32),
    /// Input: the index of the target.
    Switch(Box<Switch>),
    Call(Call),
    Return,
    Exit,
    Trap,
    /// Input: nanoseconds.
    Sleep,
    /// Inputs: the barrier's number, the thread count, and the predicate to reduce.
    Barrier(Barrier),
    /// Inputs: the member mask, then the instruction's own.
    Collective(Collective),
}

/// Each lane's value in a slot of any class, widened to 64 bits.
pub type Values = [u64; LANES];

/// Computes each lane's result from the inputs and the mask of active lanes.
pub type Evaluate = dyn Fn(&[Values; 4], u32) -> Values + Send + Sync;

pub struct Scalar(pub Box<Evaluate>);

pub struct Switch {
    pub targets: Vec<u32>,
}

/// Special registers that differ within a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Special {
    Thread(u8),
    Block(u8),
    Warp,
    Sm,
    Clock,
    /// Real time, in nanoseconds.
    Timer,
    ActiveMask,
}

/// The state space of an access.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AddressSpace {
    Generic,
    Global,
    Shared,
    Local,
    Param,
}

/// The part of a memory access that is known at compile time. It is packed into [`Op::immediate`].
#[derive(Debug, Clone, Copy)]
pub struct Access {
    pub offset: i32,
    pub space: AddressSpace,
    /// The first element of a vector is checked for the alignment of the whole.
    pub align: u8,
}

impl Access {
    pub fn pack(self) -> i64 {
        i64::from(self.offset) << 32 | (self.space as i64) << 8 | i64::from(self.align)
    }

    #[inline(always)]
    pub fn unpack(bits: i64) -> Access {
        let space = match (bits >> 8) as u8 {
            0 => AddressSpace::Generic,
            1 => AddressSpace::Global,
            2 => AddressSpace::Shared,
            3 => AddressSpace::Local,
            _ => AddressSpace::Param,
        };
        Access { offset: (bits >> 32) as i32, space, align: bits as u8 }
    }
}

/// Computes an atomic's new value from the old one, the two operands, and whether the memory is
/// global.
pub type Update = Box<dyn Fn(u64, [u64; 2], bool) -> u64 + Send + Sync>;

/// Inputs: the address and two operands.
pub struct Atomic {
    pub size: u32,
    pub update: Update,
}

#[derive(Debug, Clone, Copy)]
pub struct Call {
    /// Indices into [`Program::functions`].
    pub caller: u32,
    pub callee: u32,
    /// Whether the callee may enter the caller again, so that the caller's registers must be saved.
    pub recursive: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Barrier {
    pub kind: BarrierKind,
    /// Whether the instruction gives a number of threads.
    pub counted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BarrierKind {
    Sync,
    Arrive,
    Count,
    All,
    Any,
}

/// An operation that the lanes of a member mask do together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Collective {
    Sync,
    Elect,
    Ballot,
    All,
    Any,
    Uniform,
    Shuffle(Shuffle),
    MatchAny,
    MatchAll,
    Reduce(Reduction),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    Add,
    And,
    Or,
    Xor,
    Min { signed: bool },
    Max { signed: bool },
}

/// A value in the pool that each launch sets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Uniform {
    Param {
        offset: u32,
        ty: Type,
    },
    BlockSize(u8),
    GridSize(u8),
    DynamicShared,
    TotalShared,
    /// The half of the workspace's address from this bit on.
    Workspace {
        shift: u8,
    },
}

#[derive(Default)]
pub struct Function {
    /// The index of the function's first operation.
    pub entry: u32,
    /// The bytes of local memory that one activation takes.
    pub frame: u32,
    pub registers: Vec<Slot>,
    /// The registers that may be read before they are written.
    pub cleared: Vec<Slot>,
}

pub struct Program {
    pub name: String,
    pub code: Vec<Op>,
    /// Callees come before their callers, so the kernel is the last.
    pub functions: Vec<Function>,
    /// The size of a warp's register file, in rows.
    pub rows: usize,
    pub pool: Vec<Row>,
    pub uniforms: Vec<(Slot, Uniform)>,
    pub param_bytes: u32,
    /// The lowest shared address that it may use.
    pub first_shared: u32,
    pub static_shared: u32,
    /// The address of dynamic shared memory.
    pub dynamic_start: u32,
    /// The local memory that a thread needs if it doesn't recurse.
    pub local_bytes: u32,
    /// From `.maxntid`.
    pub max_threads: Option<u64>,
    /// From `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    /// Whether the result may depend on the order in which blocks run. If so, one host thread runs
    /// them all.
    pub ordered: bool,
    /// The PTX lines of loops that only wait for memory to change.
    pub waiting_lines: HashSet<u32>,
}

impl Program {
    /// Whether the operation is in a loop that only waits, or is a pass's own work beside it.
    pub fn waits_at(&self, op: &Op) -> bool {
        let moves_on =
            matches!(op.action, Action::Exit | Action::Special(Special::Clock | Special::Timer));
        !moves_on && (op.line == 0 || self.waiting_lines.contains(&op.line))
    }

    pub fn kernel(&self) -> &Function {
        self.functions.last().expect("a program has a kernel")
    }
}

/// Sets each lane of a constant.
pub fn set_constant(pool: &mut [Row], slot: Slot, value: impl Fn(usize) -> u64) {
    let rows = &mut pool[slot.offset() / size_of::<Row>()..];
    match slot.class() {
        Class::Pred => rows[0].0[0] = (0..LANES).fold(0, |m, l| m | (value(l) as u32 & 1) << l),
        Class::Word => rows[0].0 = std::array::from_fn(|lane| value(lane) as u32),
        Class::Wide => {
            for (row, first) in rows.iter_mut().zip([0, LANES / 2]) {
                for (lane, halves) in (first..).zip(row.0.as_chunks_mut::<2>().0) {
                    *halves = [value(lane) as u32, (value(lane) >> 32) as u32];
                }
            }
        }
    }
}

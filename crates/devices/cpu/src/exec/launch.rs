//! Checks a launch, and prepares what all its blocks share: its constants and its order.

use super::context::Region;
use crate::machine::{
    LANES, MAX_SHARED, PARAM_START, SHARED_START, SM_COUNT, WORKSPACE, blocks_per_sm,
};
use crate::memory::Memory;
use crate::program::{Program, Row, Uniform, set_constant};
use warpguard_device::{Dim3, Error, LaunchShape, Result, pages};

/// What all blocks of a running launch share.
pub struct GridContext<'a> {
    pub program: &'a Program,
    pub memory: &'a Memory,
    pub shape: LaunchShape,
    pub params: Region,
    pub workspace: Region,
    /// The size of a block's shared memory, from the program's first shared address to the end of
    /// the dynamic part.
    pub shared_bytes: u32,
    /// For each warp of a block, the three coordinates of its threads.
    pub threads: &'a [[Row; 3]],
    pub order: &'a RunOrder,
    /// The SMs that the launch is confined to; empty if it may use all.
    pub sms: &'a [u32],
}

impl GridContext<'_> {
    /// The SM that takes this turn, if blocks go to the SMs one after another.
    pub fn sm(&self, turn: u64) -> u32 {
        match self.sms.len() as u64 {
            0 => (turn % u64::from(SM_COUNT)) as u32,
            count => self.sms[(turn % count) as usize],
        }
    }

    /// How many blocks the launch's SMs hold at once.
    pub fn room(&self) -> u64 {
        match self.sms.len() as u64 {
            0 => self.order.window,
            count => self.order.window / u64::from(SM_COUNT) * count,
        }
    }
}

// SAFETY: the regions point into the `LaunchBuffers` that the launch borrows. Kernels only read the
// parameters, and treat the workspace as they treat all global memory.
unsafe impl Sync for GridContext<'_> {}

/// The storage that a [`GridContext`] borrows. It is kept from one launch to the next, to save
/// allocations.
#[derive(Default)]
pub struct LaunchBuffers {
    params: Vec<u64>,
    workspace: [u64; 8],
    threads: Vec<[Row; 3]>,
    /// The size of block that `threads` is for.
    block: Option<Dim3>,
    order: RunOrder,
}

impl LaunchBuffers {
    pub fn prepare<'a>(
        &'a mut self,
        program: &'a mut Program,
        memory: &'a Memory,
        shape: &LaunchShape,
        params: &[u8],
        sms: &'a [u32],
        seed: u64,
    ) -> Result<GridContext<'a>> {
        shape.validate()?;
        let shared_bytes = check(program, shape, params)
            .map_err(|problem| Error::InvalidLaunch(format!("`{}` {problem}", program.name)))?;
        for &(slot, uniform) in &program.uniforms {
            let value = evaluate(uniform, shape, params, shared_bytes);
            set_constant(&mut program.pool, slot, |_| value);
        }
        self.params.clear();
        self.params.extend(params.chunks(8).map(little_endian));
        if self.block.replace(shape.block) != Some(shape.block) {
            number_threads(&mut self.threads, shape.block);
        }
        self.order.choose(shape, seed);
        self.workspace = Default::default();
        let workspace_bytes = if shape.cooperative { size_of_val(&self.workspace) } else { 0 };
        let param_bytes = 8 * self.params.len() as u64;
        Ok(GridContext {
            program,
            memory,
            shape: *shape,
            params: Region::over(self.params.as_mut_ptr(), PARAM_START.into(), param_bytes),
            workspace: Region::over(self.workspace.as_mut_ptr(), WORKSPACE, workspace_bytes as u64),
            shared_bytes: shared_bytes + SHARED_START - program.first_shared,
            threads: &self.threads,
            order: &self.order,
            sms,
        })
    }
}

/// Gives the size of a block's shared memory, or what is wrong with the launch.
fn check(
    program: &Program,
    shape: &LaunchShape,
    params: &[u8],
) -> std::result::Result<u32, String> {
    let LaunchShape { grid, block, shared, cooperative } = *shape;
    let total = match shared {
        0 => program.static_shared.into(),
        _ => u64::from(program.dynamic_start - SHARED_START) + u64::from(shared),
    };
    if params.len() < program.param_bytes as usize {
        Err(format!("takes {} bytes of parameters, not {}", program.param_bytes, params.len()))
    } else if total > MAX_SHARED.into() {
        Err(format!("needs {total} bytes of shared memory; a block can have {MAX_SHARED}"))
    } else if let Some(most) = program.max_threads.filter(|most| block.count() > *most) {
        Err(format!("takes at most {most} threads in a block, not {}", block.count()))
    } else if let Some([x, y, z]) = program.required_block.filter(|size| *size != axes(block)) {
        Err(format!("takes blocks of {} threads, not {block}", Dim3::new(x, y, z)))
    } else if cooperative && grid.count() > capacity(block) {
        Err(format!("is cooperative with {} blocks; {} fit", grid.count(), capacity(block)))
    } else {
        Ok(total as u32)
    }
}

/// How many blocks can be resident. Registers and shared memory don't limit them here.
fn capacity(block: Dim3) -> u64 {
    (SM_COUNT * blocks_per_sm(block.count() as u32)).into()
}

fn axes(Dim3 { x, y, z }: Dim3) -> [u32; 3] {
    [x, y, z]
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

fn evaluate(uniform: Uniform, shape: &LaunchShape, params: &[u8], shared_bytes: u32) -> u64 {
    match uniform {
        Uniform::Param { offset, ty } => {
            let value = little_endian(&params[offset as usize..][..ty.bytes() as usize]);
            let unused = 64 - ty.bits();
            if ty.is_signed() { ((value << unused) as i64 >> unused) as u64 } else { value }
        }
        Uniform::BlockSize(axis) => axes(shape.block)[usize::from(axis)].into(),
        Uniform::GridSize(axis) => axes(shape.grid)[usize::from(axis)].into(),
        Uniform::DynamicShared => shape.shared.into(),
        Uniform::TotalShared => shared_bytes.next_multiple_of(128).into(),
        Uniform::Workspace { shift } if shape.cooperative => WORKSPACE >> shift,
        Uniform::Workspace { .. } => 0,
    }
}

/// Fills `warps` with the coordinates of each thread of a block.
fn number_threads(warps: &mut Vec<[Row; 3]>, block: Dim3) {
    warps.resize((block.count() as usize).div_ceil(LANES), [Row([0; LANES]); 3]);
    let (mut x, mut y, mut z) = (0, 0, 0);
    for [xs, ys, zs] in warps {
        for lane in 0..LANES {
            (xs.0[lane], ys.0[lane], zs.0[lane]) = (x, y, z);
            (x, y) = if x + 1 < block.x { (x + 1, y) } else { (0, y + 1) };
            (y, z) = if y < block.y { (y, z) } else { (0, z + 1) };
        }
    }
}

/// The order in which blocks start, and in which the warps of each take turns.
///
/// Blocks are permuted only within windows that can be resident at once, so a block that waits
/// for a lower one never waits for one that can't start.
#[derive(Default)]
pub struct RunOrder {
    pub warps: Vec<usize>,
    /// The most blocks that are resident.
    pub window: u64,
    blocks: u64,
    /// The permutation of each whole window. It is empty if blocks keep their order.
    whole: Vec<usize>,
    /// The permutation of the blocks after the last whole window.
    rest: Vec<usize>,
}

impl RunOrder {
    fn choose(&mut self, shape: &LaunchShape, seed: u64) {
        (self.window, self.blocks) = (capacity(shape.block), shape.grid.count());
        let whole = if seed != 0 && self.blocks >= self.window { self.window } else { 0 };
        let rest = if seed != 0 { self.blocks % self.window } else { 0 };
        permute(&mut self.warps, shape.block.count().div_ceil(LANES as u64), seed);
        permute(&mut self.whole, whole, seed);
        permute(&mut self.rest, rest, seed);
    }

    /// The index of the block that starts as number `turn`.
    pub fn block(&self, turn: u64) -> u64 {
        if self.whole.is_empty() && self.rest.is_empty() {
            return turn;
        }
        let first = turn - turn % self.window;
        let table = if first + self.window <= self.blocks { &self.whole } else { &self.rest };
        first + table[(turn - first) as usize] as u64
    }
}

/// Sattolo's shuffle, which moves every element. Seed 0 moves none.
fn permute(order: &mut Vec<usize>, len: u64, seed: u64) {
    order.clear();
    order.extend(0..len as usize);
    if seed != 0 {
        for last in 1..len {
            order.swap(last as usize, (pages::mix(last, seed) % last) as usize);
        }
    }
}

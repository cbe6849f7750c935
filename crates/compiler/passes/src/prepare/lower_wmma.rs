//! Writes `wmma` out as the loads, stores and `mma.sync` that `ptxas` makes of it from sm_80 on.
//!
//! Fragments then have one layout on both devices, and every later pass knows the instructions. An
//! 8 × 32 tile is the transpose of a 32 × 8 one. Only what `ptxas` keeps as an instruction counts as the
//! program's, and so takes faults. A kernel with any other form of `wmma` stays as it is.
//!
//! A *fragment* is the part of a matrix that one lane holds in its registers. PTX documents its
//! layout for `mma.sync`, and not for `wmma`.

use warpguard_ir::{Address, Base, Builder, Function, Instruction, Modifier, Module, Opcode};
use warpguard_ir::{Operand, Qualifier, Reg, Space, Special, Statement, ToOperand, Type, at, op};

/// Which matrix of `left × right + sum` a fragment belongs to.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Left,
    Right,
    Sum,
}

#[derive(Clone, Copy)]
struct Shape {
    /// Its two tiles of sums lie one below the other, and not side by side.
    tall: bool,
    transposed: bool,
    k: u32,
}

pub fn lower_wmma(module: &mut Module) {
    let is_wmma = |instruction: &Instruction| instruction.opcode == Opcode::Wmma;
    if module.instructions().any(is_wmma)
        && let Some(lowered) = module.functions.iter().map(lower).collect()
    {
        module.functions = lowered;
        module.require((7, 0), 80);
    }
}

/// `None` if the function has a form of `wmma` that isn't known here.
fn lower(function: &Function) -> Option<Function> {
    let (mut code, mut lowered) = (Builder::new("tile", function), function.clone());
    for statement in &function.body {
        match statement {
            Statement::Instruction(original) if original.opcode == Opcode::Wmma => {
                let skip = original.predicate.map(|predicate| code.skip_unless(predicate));
                let shape = Shape::of(original)?;
                let mut lowering = Lowering { code: &mut code, original, shape };
                if original.has(Qualifier::Mma) {
                    lowering.multiply()?
                } else {
                    lowering.transfer()?
                }
                skip.inspect(|skip| code.place(*skip));
            }
            other => code.keep(other.clone()),
        }
    }
    code.finish(&mut lowered);
    Some(lowered)
}

impl Shape {
    fn of(instruction: &Instruction) -> Option<Shape> {
        let is_known = |ty: Type| matches!(ty, Type::F16 | Type::BF16 | Type::TF32 | Type::F32);
        let has_known_types = instruction.ty().is_some() && instruction.types().all(is_known);
        match instruction.shape()? {
            _ if !has_known_types || instruction.has(Qualifier::Satfinite) => None,
            [16, 16, k @ (8 | 16)] => Some(Shape { tall: false, transposed: false, k }),
            [32, 8, 16] => Some(Shape { tall: true, transposed: false, k: 16 }),
            [8, 32, 16] => Some(Shape { tall: true, transposed: true, k: 16 }),
            _ => None,
        }
    }

    /// The rows and the columns of a fragment's matrix.
    fn size(self, part: Part) -> [u32; 2] {
        let [rows, columns] = if self.tall { [32, 8] } else { [16, 16] };
        match part {
            Part::Left => [rows, self.k],
            Part::Right => [self.k, columns],
            Part::Sum => [rows, columns],
        }
    }

    /// The row and column of each element of lane 0, in the order of its registers.
    fn elements(self, part: Part) -> Vec<[u32; 2]> {
        let (packing, half, [rows, columns]) = (self.k / 8, self.k / 2, self.size(part));
        let within = |step: [u32; 2], [row, column]: [u32; 2]| {
            (0..packing).map(move |index| [row + index * step[0], column + index * step[1]])
        };
        match part {
            Part::Left => (0..rows / 4)
                .flat_map(|index| {
                    within([0, 1], [index / 4 * 16 + index % 2 * 8, index / 2 % 2 * half])
                })
                .collect(),
            Part::Right => (0..columns / 4)
                .flat_map(|index| within([1, 0], [index % 2 * half, index / 2 * 8]))
                .collect(),
            Part::Sum if self.tall => (0..8).map(|index| [index / 2 * 8, index % 2]).collect(),
            Part::Sum => {
                (0..8).map(|index| [index / 2 % 2 * 8, index / 4 * 8 + index % 2]).collect()
            }
        }
    }
}

struct Lowering<'a> {
    code: &'a mut Builder,
    original: &'a Instruction,
    shape: Shape,
}

fn registers(operand: &Operand) -> Option<&[Operand]> {
    let Operand::Vector(parts) = operand else { return None };
    Some(parts)
}

impl Lowering<'_> {
    /// Emits an instruction that does the original's work, and so takes its faults.
    fn push_as_original(&mut self, instruction: Instruction) {
        self.code.push(Instruction { origin: self.original.origin, ..instruction });
    }

    fn multiply(&mut self) -> Option<()> {
        let (Shape { tall, transposed, k }, types) =
            (self.shape, self.original.types().collect::<Vec<_>>());
        let (sum, input) = match types[..] {
            [sum, other] if sum == other => (sum, Type::F16),
            [Type::F32, input, _, Type::F32] => (Type::F32, input),
            _ => return None,
        };
        let [d, a, b, c] = self
            .original
            .operands
            .iter()
            .map(registers)
            .collect::<Option<Vec<_>>>()?
            .try_into()
            .ok()?;
        let ((left, right), count) =
            (if transposed { (b, a) } else { (a, b) }, sum.bytes() as usize);
        let steps = if input == Type::TF32 { 2 } else { 1 };
        let shape = Modifier::Shape { m: 16, n: 8, k: k / steps as u32 };
        let mut results = Vec::new();
        for (tile, sums) in c.chunks_exact(count).enumerate() {
            let left = left.chunks_exact(4).nth(if tall { tile } else { 0 })?;
            let right = right.chunks_exact(2).nth(if tall { 0 } else { tile })?;
            let mut sums = sums.to_vec();
            for (left, right) in left.chunks(4 / steps).zip(right.chunks(2 / steps)) {
                let ty = if sum == Type::F32 { Type::F32 } else { Type::B32 };
                let next: Vec<Operand> =
                    sums.iter().map(|_| self.code.register(ty).to_operand()).collect();
                let [d, a, b, c] = [&next, left, right, &sums].map(Operand::vector);
                let product = op!(
                    Mma.Sync.Aligned[shape.clone()].Row.Col[sum][input][input][sum],
                    d,
                    a,
                    b,
                    c
                );
                self.push_as_original(product);
                sums = next;
            }
            results.extend(sums);
        }
        d.iter().zip(&results).for_each(|(to, from)| self.code.push(op!(Mov.B32, to, from)));
        (d.len() == 2 * count && results.len() == d.len()).then_some(())
    }

    /// Emits a load or a store of a fragment.
    fn transfer(&mut self) -> Option<()> {
        let (original, shape) = (self.original, self.shape);
        let access = original.effects().accesses().next()?;
        let stores = access.writes();
        let part = match (original.has(Qualifier::A), original.has(Qualifier::B)) {
            (false, false) => Part::Sum,
            (is_a, _) if is_a != shape.transposed => Part::Left,
            _ => Part::Right,
        };
        let fragment = registers(original.operands.get(usize::from(stores))?)?;
        let bytes = original.ty()?.bytes();
        let by_rows = original.has(Qualifier::Row) != shape.transposed;
        let order = |[row, column]: [u32; 2]| if by_rows { [row, column] } else { [column, row] };
        let dense_stride = order(shape.size(part))[1].to_operand();
        let stride = original.operands.get(2).unwrap_or(&dense_stride);
        let (first, pitch) = self.first_element(access.address, part, by_rows, stride, bytes);
        // Lanes exchange values through shared memory, so they must be in step.
        let needs_barrier = access.space != Some(Space::Global);
        if needs_barrier && !stores {
            self.code.push(op!(Bar.Warp.Sync, -1));
        }

        let elements: Vec<[u32; 2]> = shape.elements(part).into_iter().map(order).collect();
        let packed = elements.chunks(4 / bytes as usize);
        let distinct = packed.len();
        for (register, elements) in fragment.iter().zip(packed) {
            let mut address_of = |[major, minor]: [u32; 2]| {
                let start = self.code.compute(op!(Mad.Lo.S64, pitch, major, first));
                at(start, (minor * bytes).into())
            };
            match elements {
                [low, high] if low[0] != high[0] => {
                    let addresses = [address_of(*low), address_of(*high)];
                    self.transfer_halves(stores, addresses, register);
                }
                _ => {
                    let address = address_of(elements[0]);
                    let ty = original.ty().filter(|ty| *ty == Type::F32).unwrap_or(Type::B32);
                    self.access(stores, ty, address, register);
                }
            }
        }
        // Fragments of `f16` keep the size that they had on Volta, and repeat themselves.
        for (index, register) in fragment.iter().enumerate().skip(distinct).filter(|_| !stores) {
            self.code.push(op!(Mov.B32, register, fragment[index % distinct]));
        }
        if needs_barrier && stores {
            self.code.push(op!(Bar.Warp.Sync, -1));
        }
        (fragment.len() >= distinct).then_some(())
    }

    /// Loads or stores a register whose two halves are not neighbours in memory.
    fn transfer_halves(&mut self, stores: bool, addresses: [Address; 2], register: &Operand) {
        let halves = [(); 2].map(|()| self.code.register(Type::B16));
        if stores {
            self.code.push(op!(Mov.B32, Operand::vector(halves), register));
        }
        for (address, half) in addresses.into_iter().zip(halves) {
            self.access(stores, Type::B16, address, half);
        }
        if !stores {
            self.code.push(op!(Mov.B32, register, Operand::vector(halves)));
        }
    }

    fn access(&mut self, stores: bool, ty: Type, address: Address, value: impl ToOperand) {
        let mut access =
            if stores { op!(St[ty], address, value) } else { op!(Ld[ty], value, address) };
        access.modifiers.splice(0..0, self.original.space().map(Modifier::Space));
        self.push_as_original(access);
    }

    /// The address of this lane's first element, and the bytes from one row or column to the next.
    fn first_element(
        &mut self,
        Address { base, offset }: Address,
        part: Part,
        by_rows: bool,
        stride: &Operand,
        bytes: u32,
    ) -> (Reg, Reg) {
        let code = &mut *self.code;
        let base = match base {
            Base::Reg(reg) if reg.bits() == 32 => code.compute(op!(Cvt.U64.U32, reg)),
            Base::Reg(reg) => reg,
            Base::Variable(var) if self.original.space().is_none() => {
                code.compute(op!(Cvta.Shared.U64, var))
            }
            other => code.compute(op!(Mov.U64, other)),
        };
        let lane = code.compute(op!(Mov.U32, Special::Laneid));
        let group = code.compute(op!(Shr.U32, lane, 2));
        let member = code.compute(op!(And.B32, lane, 3));
        let member = code.compute(op!(
            Mul.Lo.U32,
            member,
            if part == Part::Sum { 2 } else { self.shape.k / 8 }
        ));
        let (major, minor) =
            if by_rows == (part != Part::Right) { (group, member) } else { (member, group) };
        let stride = code.compute(op!(Mov.U32, stride));
        let pitch = code.compute(op!(Mul.Wide.U32, stride, bytes));
        let (major, minor) =
            (code.compute(op!(Cvt.U64.U32, major)), code.compute(op!(Mul.Wide.U32, minor, bytes)));
        let within = code.compute(op!(Mad.Lo.S64, major, pitch, minor));
        let start = code.compute(op!(Add.S64, base, offset));
        (code.compute(op!(Add.S64, start, within)), pitch)
    }
}

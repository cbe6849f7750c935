//! Reads of textures: fetches by index, and samples at floating-point coordinates.
//!
//! A fetch is short, and is written out in place. A sample calls a function, since only the
//! descriptor tells which format, address modes and filter its code must handle.

use super::PASS;
use super::coordinates::{Axis, Index};
use super::filter::{self, Tap};
use super::form::{Form, Operation};
use super::object::{Object, Texels};
use crate::texture_table::{Geometry, Reading, offset};
use warpguard_ir::{Builder, Function, FunctionId, Instruction, Operand, Reg, Space, ToOperand};
use warpguard_ir::{Type, Var, Variable, at, op, unless, when};

/// The given channels of the texel at `index` in linear memory. Outside it, they are 0.
pub fn fetch(code: &mut Builder, object: Object, index: &Operand, channels: &[usize]) -> Vec<Reg> {
    let (texels, width) = (object.texels(code), object.size(code, 0));
    let index = code.compute(op!(Mov.B32, index));
    let is_inside = code.compute(op!(Setp.Lt.U32, index, width));
    let start = texels.row(code, None, None);
    let texel = (texels.texel(code, start, index), is_inside);
    let values: Vec<_> = channels.iter().map(|index| texels.load(code, texel, *index, 0)).collect();
    texels.convert(code, &values);
    values
}

/// One function that samples textures. It takes a descriptor's address, the coordinates and perhaps
/// a layer, and returns the results that are wanted.
#[derive(PartialEq)]
pub struct Sampler {
    geometry: Geometry,
    operation: Operation,
    /// The indices of the wanted results, among the instruction's four.
    wanted: Vec<usize>,
}

/// The registers that a sampler's code works from.
struct Sample {
    object: Object,
    texels: Texels,
    coordinates: Vec<Reg>,
    layer: Option<Reg>,
}

impl Sampler {
    pub fn new(geometry: Geometry, operation: Operation, wanted: &[usize]) -> Sampler {
        // The hardware samples a line as a plane, at a second coordinate of 0.
        let geometry = if geometry == Geometry::Line { Geometry::Plane } else { geometry };
        Sampler { geometry, operation, wanted: wanted.to_vec() }
    }

    fn id(&self) -> FunctionId {
        let verb = match self.operation {
            Operation::Gather(channel) => format!("gather{channel}"),
            _ => "sample".to_owned(),
        };
        let results: String = self.wanted.iter().map(usize::to_string).collect();
        FunctionId::added(&format!("wg${verb}${:?}${results}", self.geometry))
    }

    fn results_variable(code: &mut Builder) -> Variable {
        code.variable(warpguard_ptx::Variable::bytes(Space::Param, "", 4, Some(16)))
    }

    /// Calls the function, and returns the wanted results.
    pub fn call(&self, code: &mut Builder, object: Object, form: &Form) -> Vec<Reg> {
        let given = form.coordinates.iter().chain([&Operand::F32(0)]).take(self.geometry.axes());
        let mut words: Vec<Reg> = given.map(|value| code.compute(op!(Mov.F32, value))).collect();
        words.extend(form.layer.map(|layer| code.compute(op!(Mov.B32, layer))));
        let mut arguments = vec![code.argument(Type::B64, object.0).to_operand()];
        arguments.extend(words.iter().map(|word| code.argument(Type::B32, word).to_operand()));
        let results = Sampler::results_variable(code);
        let results = code.declare(results);
        code.push(Instruction::new_call(vec![results.to_operand()], self.id(), arguments));
        let load = |index: &usize| code.compute(op!(Ld.Param.B32, at(results, 4 * *index as i64)));
        self.wanted.iter().map(load).collect()
    }

    pub fn function(&self) -> Function {
        let mut function = Function::new(self.id());
        let mut builder = Builder::new(PASS, &function);
        let code = &mut builder;
        let mut parameter = |code: &mut Builder, ty| {
            let parameter = code.parameter(ty);
            let value = code.compute(op!(Ld.Param[ty], at(parameter.var, 0)));
            function.params.push(parameter);
            value
        };
        let object = Object(parameter(code, Type::B64));
        let coordinates: Vec<_> =
            (0..self.geometry.axes()).map(|_| parameter(code, Type::B32)).collect();
        let layer = self.geometry.is_layered().then(|| {
            let (layer, layers) = (parameter(code, Type::B32), object.size(code, 2));
            let last = code.compute(op!(Sub.U32, layers, 1));
            code.compute(op!(Min.U32, layer, last))
        });
        let sample = Sample { object, texels: object.texels(code), coordinates, layer };
        let values = match self.operation {
            Operation::Gather(channel) => sample.gather(code, channel, &self.wanted),
            _ => sample.read(code, &self.wanted),
        };
        let results = Sampler::results_variable(code);
        self.give_back(code, results.var, &values);
        function.returns.push(results);
        builder.finish(&mut function);
        function
    }

    fn give_back(&self, code: &mut Builder, results: Var, values: &[Reg]) {
        for (index, value) in self.wanted.iter().zip(values) {
            code.push(op!(St.Param.B32, at(results, 4 * *index as i64), value));
        }
        code.push(op!(Ret));
    }
}

impl Sample {
    /// Calls `make` with each axis's number and coordinate.
    fn for_each_axis<T>(
        &self,
        code: &mut Builder,
        mut make: impl FnMut(&mut Builder, Object, usize, Reg) -> T,
    ) -> Vec<T> {
        let numbered = self.coordinates.iter().enumerate();
        numbered.map(|(axis, coordinate)| make(code, self.object, axis, *coordinate)).collect()
    }

    /// The address of the texel with one index for each axis, and whether it is inside the border.
    fn locate(&self, code: &mut Builder, indices: &[Index]) -> (Reg, Reg) {
        let along = |axis: usize| indices.get(axis).map(|index| index.value);
        let row = self.texels.row(code, along(1), along(2).or(self.layer));
        let is_inside = indices[1..].iter().fold(indices[0].is_inside, |so_far, index| {
            code.compute(op!(And.Pred, so_far, index.is_inside))
        });
        (self.texels.texel(code, row, indices[0].value), is_inside)
    }

    fn load(&self, code: &mut Builder, texel: (Reg, Reg), channel: usize) -> Reg {
        let border = self.texels.border(code, channel);
        self.texels.load(code, texel, channel, border)
    }

    /// The indices of the texel in which the position lies.
    fn nearest(&self, code: &mut Builder) -> Vec<Index> {
        let indices = self.for_each_axis(code, Index::containing);
        let is_normalised = self.object.flag(code, offset::FRACTION_BITS);
        let done = code.skip_unless(when(is_normalised));
        for (axis, index) in self.for_each_axis(code, Axis::new).iter().zip(&indices) {
            let found = axis.nearest(code);
            code.push(op!(Mov.B32, index.value, found.value));
            code.push(op!(Mov.Pred, index.is_inside, found.is_inside));
        }
        code.place(done);
        indices
    }

    /// `tex`: the channels of the nearest texel, or of the filter's result.
    fn read(&self, code: &mut Builder, channels: &[usize]) -> Vec<Reg> {
        let filters = self.object.flag(code, offset::FILTERS);
        let (filtering, done) = (code.skip_unless(unless(filters)), code.label());
        let nearest = self.nearest(code);
        let texel = self.locate(code, &nearest);
        let values: Vec<_> = channels.iter().map(|index| self.load(code, texel, *index)).collect();
        self.texels.convert(code, &values);
        code.push(op!(Bra, done));

        code.place(filtering);
        let axes = self.for_each_axis(code, Axis::new);
        let around: Vec<_> = axes.iter().map(|axis| axis.filtered(code)).collect();
        let weights: Vec<_> = around.iter().map(|pair| pair.weight).collect();
        let weights = filter::corner_weights(code, &weights);
        let corner = |corner: usize| {
            let pairs = around.iter().enumerate();
            let indices: Vec<_> =
                pairs.map(|(axis, pair)| pair.indices[corner >> axis & 1]).collect();
            self.locate(code, &indices)
        };
        let corners: Vec<_> = (0..weights.len()).map(corner).collect();
        for (channel, value) in channels.iter().zip(&values) {
            let tap = |(texel, weight): (&(Reg, Reg), &filter::Weight)| Tap {
                value: self.load(code, *texel, *channel),
                weight: *weight,
            };
            let taps: Vec<_> = corners.iter().zip(&weights).map(tap).collect();
            filter::blend(code, &self.texels, &taps, *value);
        }
        code.place(done);
        values
    }

    /// `tld4`: one channel of the four texels around the position. Unless they are integers, each
    /// goes through the filter by itself.
    fn gather(&self, code: &mut Builder, channel: usize, wanted: &[usize]) -> Vec<Reg> {
        /// The corner of each result: counter-clockwise, from the one with the larger y.
        const CORNERS: [[usize; 2]; 4] = [[0, 1], [1, 1], [1, 0], [0, 0]];
        let axes = self.for_each_axis(code, Axis::new);
        let around: Vec<_> = axes.iter().map(|axis| axis.gathered(code)).collect();
        let load = |result: &usize| {
            let sides = around.iter().zip(CORNERS[*result]);
            let indices: Vec<_> = sides.map(|(pair, side)| pair.indices[side]).collect();
            let texel = self.locate(code, &indices);
            self.load(code, texel, channel)
        };
        let values: Vec<_> = wanted.iter().map(load).collect();
        let is_integer = self.texels.reads_as(code, Reading::Integer);
        let done = code.skip_unless(unless(is_integer));
        let weight = filter::corner_weights(code, &[])[0];
        for &value in &values {
            filter::blend(code, &self.texels, &[Tap { value, weight }], value);
        }
        code.place(done);
        values
    }
}

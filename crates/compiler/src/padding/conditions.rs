//! What a proof needs of the masks, as a small function that computes them and a test of each.

use std::collections::HashMap;

use anekit_mil::ops::{Call, Class, layout, reduction};
use anekit_mil::{Function, Op, OpKind, Tensor, TensorType, ValueId, shape};

use super::Line;
use crate::passes;

/// A softmax gives no weight to a score whose mask is this far below another's. The mildest mask in use is -10,000.
const HIDING_GAP: f32 = 5000.0;
/// How many ops may lie between a mask and the sum that it guards.
const MOST_STEPS: usize = 8;

pub struct Conditions {
    /// Takes the padded arguments, and gives what [`hold`](Self::hold) needs.
    pub masks: Function,
    tests: Vec<Test>,
}

/// Of one output of [`Conditions::masks`], along one of its axes.
#[derive(PartialEq)]
struct Test {
    need: Need,
    axis: usize,
    /// `None` for an axis on which every index is to be tested.
    lines: Vec<Option<Line>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Zero,
    /// Added to scores, it hides the padding from a softmax.
    Hiding,
}

impl Conditions {
    /// The indices of the arguments that the masks are made from.
    pub fn inputs(&self) -> Vec<usize> {
        let uses = self.masks.use_counts();
        let inputs = self.masks.body.inputs.iter().enumerate();
        inputs.filter(|(_, input)| uses[input.0] > 0).map(|(index, _)| index).collect()
    }

    pub fn hold(&self, masks: &[Tensor]) -> bool {
        self.tests.iter().zip(masks).all(|(test, mask)| test.holds(mask))
    }
}

impl Test {
    fn holds(&self, mask: &Tensor) -> bool {
        let shape = shape::with_rank(mask.shape(), self.lines.len());
        let are_real = |(line, &extent): (&Option<Line>, &usize)| match line {
            Some(line) if line.extent == extent => line.are_real(),
            _ => vec![true; extent],
        };
        let are_real: Vec<_> = self.lines.iter().zip(&shape).map(are_real).collect();
        let strides = shape::strides(&shape);
        let (before, extent, after) = shape::around(&shape, self.axis);
        let numbers = mask.to_f32();
        let mut starts = (0..before * after).map(|row| row / after * extent * after + row % after);
        starts.all(|start| {
            let along = |is_real: bool| {
                let indices = (0..extent).filter(|&index| are_real[self.axis][index] == is_real);
                indices.map(|index| numbers[start + index * after]).collect::<Vec<_>>()
            };
            if self.need == Need::Zero {
                return along(false).iter().all(|&number| number == 0.0);
            }
            let [real, padding] =
                [true, false].map(|side| along(side).into_iter().fold(f32::NEG_INFINITY, f32::max));
            let is_real = |axis: usize| are_real[axis][start / strides[axis] as usize % shape[axis]];
            if (0..shape.len()).all(|axis| axis == self.axis || is_real(axis)) {
                return real - padding >= HIDING_GAP;
            }
            // A row of padding may attend to anything, but its NaN would spread.
            real.max(padding) > f32::NEG_INFINITY
        })
    }
}

/// Gathers the conditions, in a copy of the larger function.
pub(super) struct Probe<'a> {
    function: Function,
    producers: HashMap<ValueId, Call<'a>>,
    /// For each value, whether it takes no product and no table to compute, as a mask does not.
    is_light: Vec<bool>,
    tests: Vec<Test>,
}

impl<'a> Probe<'a> {
    pub fn new(large: &'a Function) -> Self {
        let mut producers = HashMap::new();
        let mut is_light = vec![true; large.values.len()];
        for op in large.computations() {
            let reads_table = op.kind.is(Class::Gather)
                && op.arg("x").and_then(|x| large.constant(x)).is_some_and(|table| table.dtype().is_float());
            let is_heavy = op.kind.is(Class::Product)
                || reads_table
                || op.operands().any(|operand| !is_light[operand.0]);
            for &result in &op.results {
                is_light[result.0] = !is_heavy;
                producers.insert(result, Call::new(large, op));
            }
        }
        let mut function = large.clone();
        function.body.outputs.clear();
        Self { function, producers, is_light, tests: Vec::new() }
    }

    pub fn finish(self) -> Conditions {
        Conditions { masks: passes::prune(&self.function), tests: self.tests }
    }

    fn require(&mut self, mask: ValueId, test: Test) -> Option<()> {
        let extent = shape::with_rank(&self.function.ty(mask).shape, test.lines.len())[test.axis];
        if extent != test.lines[test.axis].as_ref()?.extent {
            return None;
        }
        let mut known = self.function.body.outputs.iter().zip(&self.tests);
        if !known.any(|known| known == (&mask, &test)) {
            self.function.body.outputs.push(mask);
            self.tests.push(test);
        }
        Some(())
    }

    /// Makes it a condition that a softmax of these scores along an axis gives the padding no weight.
    pub fn hides(&mut self, scores: ValueId, axis: usize, lines: Vec<Option<Line>>) -> Option<()> {
        let mask = self.mask_of(scores, MOST_STEPS)?;
        self.require(mask, Test { need: Need::Hiding, axis, lines })
    }

    /// What masked scores would be if the scores were zeros, in a shape that broadcasts to theirs.
    fn mask_of(&mut self, scores: ValueId, steps: usize) -> Option<ValueId> {
        if self.is_light[scores.0] {
            return Some(scores);
        }
        let call = self.producers[&scores];
        let ty = call.result_type();
        let is_masking = match call.op.kind {
            OpKind::Add | OpKind::Sub | OpKind::Maximum | OpKind::Reshape | OpKind::Identity => true,
            OpKind::Select => self.is_light[call.op.arg("cond")?.0],
            OpKind::Cast => call.float("x").is_ok(),
            _ => false,
        };
        if !is_masking || steps == 0 {
            return Some(self.constant(Tensor::zeros(TensorType::new(ty.dtype, []))));
        }
        let mut op = call.op.clone();
        for operand in op.args.iter_mut().flat_map(|(_, operands)| operands) {
            *operand = self.mask_of(*operand, steps - 1)?;
            if call.op.kind == OpKind::Reshape && self.function.ty(*operand).dtype.is_float() {
                *operand = self.broadcast(*operand, call.ty("x").ok()?)?;
            }
        }
        self.append(op)
    }

    fn broadcast(&mut self, value: ValueId, ty: &TensorType) -> Option<ValueId> {
        let zeros = self.constant(Tensor::zeros(ty.clone()));
        let args = vec![("x".into(), vec![value]), ("y".into(), vec![zeros])];
        self.append(Op::new(OpKind::Add, args, Vec::new(), Default::default()))
    }

    fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.function.add_value(
            String::new(),
            tensor.ty().clone().into(),
            Some(anekit_mil::Literal::Tensor(tensor)),
        )
    }

    fn append(&mut self, op: Op) -> Option<ValueId> {
        let ty = Call::new(&self.function, &op).infer().ok()?.pop()?;
        let result = self.function.add_value(format!("mask_{}", self.function.values.len()), ty.into(), None);
        self.function.body.ops.push(Op { results: vec![result], ..op });
        Some(result)
    }

    /// Makes it a condition that a value is zero on the padding of an axis, unless it is known to be.
    pub fn vanishes(&mut self, value: ValueId, axis: usize, line: &Line) -> Option<()> {
        let shape = &self.function.ty(value).shape;
        let from_end = shape.len() - axis;
        if self.is_light[value.0] {
            let lines = (0..shape.len()).map(|other| (other == axis).then(|| line.clone())).collect();
            return self.require(value, Test { need: Need::Zero, axis, lines });
        }
        let call = self.producers[&value];
        let operand = |probe: &mut Self, name: &str| {
            let id = call.op.arg(name)?;
            if call.function.constant(id).is_some_and(|zeros| zeros.to_f32().iter().all(|&zero| zero == 0.0))
            {
                return Some(());
            }
            let axis = call.function.ty(id).rank().checked_sub(from_end)?;
            (call.function.ty(id).shape[axis] == line.extent).then(|| probe.vanishes(id, axis, line))?
        };
        match call.op.kind {
            // Its own condition has been noted.
            OpKind::Softmax => (reduction::softmax_axis(&call).ok()? == axis).then_some(()),
            OpKind::Cast | OpKind::Identity | OpKind::RealDiv => operand(self, "x"),
            OpKind::Reshape if from_end == 1 => operand(self, "x"),
            OpKind::Transpose => {
                self.vanishes(call.op.arg("x")?, layout::permutation(&call).ok()?[axis], line)
            }
            OpKind::Select => operand(self, "a").and_then(|()| operand(self, "b")),
            OpKind::Mul => {
                let [first, second] =
                    if self.is_light[call.op.arg("y")?.0] { ["y", "x"] } else { ["x", "y"] };
                operand(self, first).or_else(|| operand(self, second))
            }
            _ => None,
        }
    }
}

//! Each op's gradient, in ordinary ops. `give` reshapes a term to its operand, so rules need not.

use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::movement::{Pad, PadMode};
use anekit_mil::ops::{Call, layout, reduction};
use anekit_mil::{Error, OpKind, Result, Tensor, ValueId, args, ensure, invalid, not_primitive};

use super::Tape;

/// A reduction's result with the reduced axes kept.
fn kept_shape(call: &Call) -> Result<Vec<usize>> {
    let ty = call.ty("x")?;
    let axes = reduction::axes(call)?;
    Ok((0..ty.rank()).map(|axis| if axes.contains(&axis) { 1 } else { ty.shape[axis] }).collect())
}

fn has_constant_exponent(call: &Call) -> bool {
    let exponent = call.op.arg("y").and_then(|y| call.function.constant(y));
    exponent.is_some_and(|exponent| exponent.count() == 1)
}

fn no_gradient(kind: OpKind) -> Error {
    invalid!("the op `{kind}` has no gradient; keep it out of the path from the parameters to the loss")
}

impl Tape {
    /// Hands `gradient`, that of the op's result, on to its operands.
    pub(super) fn propagate(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let kind = call.op.kind;
        let x = call.op.arg("x");
        let result = call.op.results[0];
        match kind {
            OpKind::Add | OpKind::Sub | OpKind::Mul | OpKind::RealDiv => self.arithmetic(call, gradient),
            OpKind::Maximum | OpKind::Minimum => self.choice(call, gradient),
            OpKind::ReduceMax | OpKind::ReduceMin => self.give(x, |tape| tape.extreme(call, gradient)),
            OpKind::Linear => self.linear(call, gradient),
            OpKind::Matmul => self.matmul(call, gradient),
            OpKind::Det => self.give(x, |tape| tape.determinant(call, gradient)),
            OpKind::Concat => self.concat(call, gradient),
            OpKind::Gather => self.gather(call, gradient),
            OpKind::Rope => self.rope(call, gradient),
            OpKind::Relu | OpKind::Silu | OpKind::Gelu => {
                self.give(x, |tape| tape.composite(OpKind::ActivationGrad, call, gradient, Some(kind)))
            }
            OpKind::RmsNorm | OpKind::LayerNorm => {
                self.give(x, |tape| tape.composite(OpKind::NormGrad, call, gradient, Some(kind)))
            }
            OpKind::MaxPool | OpKind::AvgPool => {
                self.give(x, |tape| tape.composite(OpKind::PoolGrad, call, gradient, Some(kind)))
            }
            OpKind::Unfold => self.give(x, |tape| tape.composite(OpKind::UnfoldGrad, call, gradient, None)),
            OpKind::CrossEntropy => self.give(call.op.arg("logits"), |tape| {
                tape.composite(OpKind::CrossEntropyGrad, call, gradient, None)
            }),
            OpKind::Softmax => self.give(x, |tape| {
                let weighted = tape.binary(OpKind::Mul, gradient, result)?;
                let mean = tape.builder.op(
                    OpKind::ReduceSum,
                    args![x = weighted, axes = [reduction::softmax_axis(call)?], keep_dims = true],
                )?;
                let centred = tape.binary(OpKind::Sub, gradient, mean)?;
                tape.binary(OpKind::Mul, centred, result)
            }),
            OpKind::ReduceSum | OpKind::ReduceMean => self.give(x, |tape| {
                let ty = call.ty("x")?;
                let kept = kept_shape(call)?;
                let share = if kind == OpKind::ReduceSum {
                    1.0
                } else {
                    call.result_type().count() as f64 / ty.count() as f64
                };
                let gradient = tape.reshape(gradient, &kept)?;
                let shares = tape.filled(gradient, &ty.shape, share);
                tape.binary(OpKind::Mul, shares, gradient)
            }),
            OpKind::ReduceLogSumExp => self.give(x, |tape| {
                let kept = kept_shape(call)?;
                let total = tape.reshape(call.op.results[0], &kept)?;
                let gradient = tape.reshape(gradient, &kept)?;
                let exponent = tape.binary(OpKind::Sub, call.id("x")?, total)?;
                let share = tape.builder.op(OpKind::Exp, args![x = exponent])?;
                tape.binary(OpKind::Mul, share, gradient)
            }),
            OpKind::Pad if Pad::of(call)?.mode == PadMode::Constant => self.give(x, |tape| {
                let begin: Vec<_> = Pad::of(call)?.margins.iter().map(|[before, _]| *before).collect();
                tape.builder.op(
                    OpKind::SliceBySize,
                    args![x = gradient, begin = &begin[..], size = &call.ty("x")?.shape[..]],
                )
            }),
            OpKind::Select => ["a", "b"].into_iter().try_for_each(|side| {
                self.give(call.op.arg(side), |tape| {
                    let zero = tape.filled(gradient, &[], 0.0);
                    let (a, b) = if side == "a" { (gradient, zero) } else { (zero, gradient) };
                    let chosen =
                        tape.builder.op(OpKind::Select, args![cond = call.id("cond")?, a = a, b = b])?;
                    tape.sum_to(chosen, &call.ty(side)?.shape)
                })
            }),
            OpKind::Transpose => self.give(x, |tape| {
                let order = layout::permutation(call)?;
                let mut back = vec![0; order.len()];
                for (position, &axis) in order.iter().enumerate() {
                    back[axis] = position;
                }
                tape.builder.op(OpKind::Transpose, args![x = gradient, perm = &back[..]])
            }),
            OpKind::Identity | OpKind::Reshape | OpKind::ExpandDims | OpKind::Squeeze | OpKind::Cast => {
                self.give(x, |_| Ok(gradient))
            }
            OpKind::SliceBySize | OpKind::SliceByIndex | OpKind::Crop => {
                self.give(x, |tape| tape.unslice(call, gradient))
            }
            OpKind::Exp => self.chain(call, gradient, |_, _, y| Ok(y)),
            OpKind::Square => self.chain(call, gradient, |tape, x, _| tape.with_number(OpKind::Mul, x, 2.0)),
            OpKind::Softplus => self.chain(call, gradient, |tape, x, _| tape.unary(OpKind::Sigmoid, x)),
            OpKind::Log => self.chain(call, gradient, |tape, x, _| {
                // The default epsilon of `log` is below what fp32 holds, but that of `inverse` is not.
                let epsilon = call.number_or("epsilon", 0.0)? as f32;
                tape.builder.op(OpKind::Inverse, args![x = x, epsilon = epsilon])
            }),
            OpKind::Sin => self.chain(call, gradient, |tape, x, _| tape.unary(OpKind::Cos, x)),
            OpKind::Cos => self.chain(call, gradient, |tape, x, _| {
                let sine = tape.unary(OpKind::Sin, x)?;
                tape.with_number(OpKind::Mul, sine, -1.0)
            }),
            OpKind::Inverse => self.chain(call, gradient, |tape, _, y| {
                let square = tape.binary(OpKind::Mul, y, y)?;
                tape.with_number(OpKind::Mul, square, -1.0)
            }),
            OpKind::Rsqrt => self.chain(call, gradient, |tape, _, y| {
                let square = tape.binary(OpKind::Mul, y, y)?;
                let half = tape.with_number(OpKind::Mul, y, -0.5)?;
                tape.binary(OpKind::Mul, square, half)
            }),
            OpKind::Erf => self.chain(call, gradient, |tape, x, _| {
                let square = tape.binary(OpKind::Mul, x, x)?;
                let exponent = tape.with_number(OpKind::Mul, square, -1.0)?;
                let bell = tape.unary(OpKind::Exp, exponent)?;
                tape.with_number(OpKind::Mul, bell, std::f64::consts::FRAC_2_SQRT_PI)
            }),
            OpKind::Abs => self.chain(call, gradient, |tape, x, _| {
                let ones = tape.filled(x, &tape.shape(x), 1.0);
                let negated = tape.with_number(OpKind::Mul, x, -1.0)?;
                let above = tape.where_positive(x, ones)?;
                let below = tape.where_positive(negated, ones)?;
                tape.binary(OpKind::Sub, above, below)
            }),
            OpKind::Sqrt => self.chain(call, gradient, |tape, _, y| {
                let half = tape.filled(y, &[], 0.5);
                tape.binary(OpKind::RealDiv, half, y)
            }),
            OpKind::Tanh => self.chain(call, gradient, |tape, _, y| {
                let square = tape.binary(OpKind::Mul, y, y)?;
                let one = tape.filled(y, &[], 1.0);
                tape.binary(OpKind::Sub, one, square)
            }),
            OpKind::Sigmoid => self.chain(call, gradient, |tape, _, y| {
                let square = tape.binary(OpKind::Mul, y, y)?;
                tape.binary(OpKind::Sub, y, square)
            }),
            OpKind::Pow if has_constant_exponent(call) => self.chain(call, gradient, |tape, x, _| {
                let exponent = call.number("y")?;
                let lower =
                    if exponent == 2.0 { x } else { tape.with_number(OpKind::Pow, x, exponent - 1.0)? };
                tape.with_number(OpKind::Mul, lower, exponent)
            }),
            // `expand` has rewritten these in ops that have a rule.
            OpKind::Conv | OpKind::Clip | OpKind::LeakyRelu | OpKind::Attention => Err(no_gradient(kind)),
            OpKind::Sign
            | OpKind::Ceil
            | OpKind::Floor
            | OpKind::Round
            | OpKind::Exp2
            | OpKind::Tan
            | OpKind::Asin
            | OpKind::Acos
            | OpKind::Atan
            | OpKind::Sinh
            | OpKind::Cosh
            | OpKind::Atanh
            | OpKind::Softsign
            | OpKind::FloorDiv
            | OpKind::Mod
            | OpKind::Pow
            | OpKind::Equal
            | OpKind::NotEqual
            | OpKind::Less
            | OpKind::LessEqual
            | OpKind::Greater
            | OpKind::GreaterEqual
            | OpKind::LogicalAnd
            | OpKind::LogicalOr
            | OpKind::LogicalXor
            | OpKind::LogicalNot
            | OpKind::ConvTranspose
            | OpKind::PoolGrad
            | OpKind::UnfoldGrad
            | OpKind::UpsampleNearestNeighbor
            | OpKind::UpsampleBilinear
            | OpKind::ResizeNearestNeighbor
            | OpKind::ResizeBilinear
            | OpKind::Resize
            | OpKind::Resample
            | OpKind::ReduceProd
            | OpKind::ReduceL2Norm
            | OpKind::Cumsum
            | OpKind::ReduceArgmax
            | OpKind::ReduceArgmin
            | OpKind::Argsort
            | OpKind::Topk
            | OpKind::Pad
            | OpKind::Tile
            | OpKind::SlidingWindows
            | OpKind::BandPart
            | OpKind::ReverseSequence
            | OpKind::SliceUpdate
            | OpKind::GatherAlongAxis
            | OpKind::GatherNd
            | OpKind::Scatter
            | OpKind::ScatterAlongAxis
            | OpKind::ScatterNd
            | OpKind::Shape
            | OpKind::Fill
            | OpKind::Range1d
            | OpKind::OneHot
            | OpKind::NonZero
            | OpKind::Cond
            | OpKind::WhileLoop
            | OpKind::ReadState
            | OpKind::WriteState
            | OpKind::Quantize
            | OpKind::Dequantize
            | OpKind::DynamicRound
            | OpKind::BlockRound
            | OpKind::ConstexprAffineDequantize
            | OpKind::ConstexprBlockwiseShiftScale
            | OpKind::ConstexprCast
            | OpKind::ConstexprLutToDense
            | OpKind::ConstexprSparseToDense
            | OpKind::ConstexprLutToSparse
            | OpKind::ConstexprSparseBlockwiseShiftScale
            | OpKind::CacheWrite
            | OpKind::ShortConv
            | OpKind::DeltaRule
            | OpKind::CrossEntropyGrad
            | OpKind::ActivationGrad
            | OpKind::NormGrad
            | not_primitive!() => Err(no_gradient(kind)),
        }
    }

    /// The chain rule for a function of one value. `slope` gets the operand and the result, and gives the derivative.
    fn chain(
        &mut self,
        call: &Call,
        gradient: ValueId,
        slope: impl FnOnce(&mut Self, ValueId, ValueId) -> Result<ValueId>,
    ) -> Result<()> {
        let x = call.id("x")?;
        let slope = slope(self, x, call.op.results[0])?;
        self.give(Some(x), |tape| tape.binary(OpKind::Mul, gradient, slope))
    }

    /// `value` where `x` is positive, and 0 elsewhere.
    fn where_positive(&mut self, x: ValueId, value: ValueId) -> Result<ValueId> {
        self.builder.op(OpKind::ActivationGrad, args![x = x, gradient = value, of = "relu"])
    }

    /// The gradient goes to the operand that was chosen; in a tie, to `y`.
    fn choice(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let x = call.id("x")?;
        let y = call.id("y")?;
        let lead = if call.op.kind == OpKind::Maximum {
            self.binary(OpKind::Sub, x, y)
        } else {
            self.binary(OpKind::Sub, y, x)
        }?;
        let to_x = self.where_positive(lead, gradient)?;
        self.give(Some(x), |tape| tape.sum_to(to_x, &tape.shape(x)))?;
        self.give(Some(y), |tape| {
            let rest = tape.binary(OpKind::Sub, gradient, to_x)?;
            tape.sum_to(rest, &tape.shape(y))
        })
    }

    /// The gradient is shared among the elements that equal the extreme.
    fn extreme(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let x = call.id("x")?;
        let kept = kept_shape(call)?;
        let extreme = self.reshape(call.op.results[0], &kept)?;
        let gradient = self.reshape(gradient, &kept)?;
        let distance = if call.op.kind == OpKind::ReduceMax {
            self.binary(OpKind::Sub, extreme, x)
        } else {
            self.binary(OpKind::Sub, x, extreme)
        }?;
        let ones = self.filled(x, &self.shape(x), 1.0);
        let losers = self.where_positive(distance, ones)?;
        let winners = self.binary(OpKind::Sub, ones, losers)?;
        let count = self.sum_to(winners, &kept)?;
        let share = self.binary(OpKind::RealDiv, gradient, count)?;
        self.binary(OpKind::Mul, winners, share)
    }

    fn arithmetic(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let kind = call.op.kind;
        let x = call.id("x")?;
        let y = call.id("y")?;
        self.give(Some(x), |tape| {
            let term = if matches!(kind, OpKind::Add | OpKind::Sub) {
                gradient
            } else {
                tape.binary(kind, gradient, y)?
            };
            tape.sum_to(term, &tape.shape(x))
        })?;
        self.give(Some(y), |tape| {
            let term = match kind {
                OpKind::Mul => tape.binary(OpKind::Mul, gradient, x)?,
                OpKind::RealDiv => tape
                    .binary(OpKind::Mul, gradient, call.op.results[0])
                    .and_then(|scaled| tape.binary(OpKind::RealDiv, scaled, y))?,
                _ => gradient,
            };
            let term = tape.sum_to(term, &tape.shape(y))?;
            if matches!(kind, OpKind::Sub | OpKind::RealDiv) {
                tape.with_number(OpKind::Mul, term, -1.0)
            } else {
                Ok(term)
            }
        })
    }

    fn product(&mut self, x: ValueId, y: ValueId, [transpose_x, transpose_y]: [bool; 2]) -> Result<ValueId> {
        self.builder
            .op(OpKind::Matmul, args![x = x, y = y, transpose_x = transpose_x, transpose_y = transpose_y])
    }

    fn linear(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let x = call.id("x")?;
        let weight = call.id("weight")?;
        let ty = call.ty("x")?;
        let outputs = call.result_type().width();
        self.give(Some(x), |tape| match call.function.constant(weight) {
            // A frozen weight stays a constant, in its stored type.
            Some(frozen) => tape.builder.op(OpKind::Linear, args![x = gradient, weight = frozen.transpose()]),
            None => tape.product(gradient, weight, [false, false]),
        })?;
        self.give(Some(weight), |tape| {
            let gradient = tape.reshape(gradient, &[ty.rows(), outputs])?;
            let x = tape.reshape(x, &[ty.rows(), ty.width()])?;
            tape.product(gradient, x, [true, false])
        })?;
        self.give(call.op.arg("bias"), |tape| tape.sum_to(gradient, &[outputs]))
    }

    fn matmul(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let Matmul { batch, rows, columns, transpose_x, transpose_y, x_shape, y_shape, .. } =
            Matmul::of(call)?;
        let gradient = self.reshape(gradient, &[batch, vec![rows, columns]].concat())?;
        let x = self.reshape(call.id("x")?, &x_shape)?;
        let y = self.reshape(call.id("y")?, &y_shape)?;
        self.give(call.op.arg("x"), |tape| {
            let term = if transpose_x {
                tape.product(y, gradient, [transpose_y, true])
            } else {
                tape.product(gradient, y, [false, !transpose_y])
            }?;
            tape.sum_to(term, &x_shape)
        })?;
        self.give(call.op.arg("y"), |tape| {
            let term = if transpose_y {
                tape.product(gradient, x, [true, transpose_x])
            } else {
                tape.product(x, gradient, [!transpose_x, false])
            }?;
            tape.sum_to(term, &y_shape)
        })
    }

    /// The transpose of a rotation is the rotation with its sines negated and their halves exchanged.
    fn rope(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let cos = call.id("cos")?;
        let sin = call.id("sin")?;
        let size = call.ty("sin")?.width();
        let channels = anekit_mil::ops::transformer::rotated_channels(call)?;
        let half = channels / 2;
        ensure!(
            !self.active.contains(&cos) && !self.active.contains(&sin),
            "the angles of `rope` have no gradient"
        );
        self.give(call.op.arg("x"), |tape| {
            let mut parts = vec![tape.narrow(sin, 2, half, half)?, tape.narrow(sin, 2, 0, half)?];
            if channels < size {
                parts.push(tape.narrow(sin, 2, channels, size - channels)?);
            }
            let exchanged = tape.builder.op(OpKind::Concat, args![values = parts, axis = 2])?;
            let sin = tape.with_number(OpKind::Mul, exchanged, -1.0)?;
            tape.builder.op(OpKind::Rope, args![x = gradient, cos = cos, sin = sin, channels = channels])
        })
    }

    /// The derivative by an entry is its cofactor. Unlike the inverse, cofactors exist for a singular matrix too.
    fn determinant(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let size = call.ty("x")?.width();
        let matrices = call.result_type().count();
        let gradient = self.reshape(gradient, &[matrices, 1, 1])?;
        if size <= 1 {
            let ones = self.filled(gradient, &[size, size], 1.0);
            return self.binary(OpKind::Mul, gradient, ones);
        }
        // Row `i` of this table lists every index but `i`.
        let mut others = Vec::new();
        let mut signs = Vec::new();
        for index in 0..size as i32 {
            others.extend((0..size as i32).filter(|&other| other != index));
            signs.extend((0..size as i32).map(|other| if (index + other) % 2 == 0 { 1.0 } else { -1.0 }));
        }
        let others = self.builder.tensor(Tensor::new([size, size - 1], others));
        let signs = self.builder.tensor(Tensor::from_numbers(call.ty("x")?.with_shape([size, size]), signs));

        let x = self.reshape(call.id("x")?, &[matrices, size, size])?;
        let rows = self.builder.op(OpKind::Gather, args![x = x, indices = others, axis = 1])?;
        let entries = self.builder.op(OpKind::Gather, args![x = rows, indices = others, axis = 3])?;
        // The axes become: matrix, row left out, column left out, row, column.
        let submatrices = self.builder.op(OpKind::Transpose, args![x = entries, perm = [0, 1, 3, 2, 4]])?;
        let minors = self.unary(OpKind::Det, submatrices)?;
        let cofactors = self.binary(OpKind::Mul, minors, signs)?;
        self.binary(OpKind::Mul, cofactors, gradient)
    }

    /// Adds straight into what the table has so far, which for a tied head is a whole table.
    fn gather(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let table = call.id("x")?;
        let data =
            self.gradients.remove(&table).unwrap_or_else(|| self.filled(table, &self.shape(table), 0.0));
        let operands = args![
            data = data,
            indices = call.id("indices")?,
            updates = gradient,
            axis = call.op.arg("axis"),
            mode = "add"
        ];
        self.give(Some(table), |tape| tape.builder.op(OpKind::Scatter, operands))
    }

    fn concat(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        ensure!(!call.flag("interleave")?, "an interleaving `concat` has no gradient");
        let axis = layout::concat_axis(call)?;
        let mut start = 0;
        for &part in call.op.list("values") {
            let length = self.shape(part).get(axis).copied().unwrap_or(1);
            self.give(Some(part), |tape| tape.narrow(gradient, axis, start, length))?;
            start += length;
        }
        Ok(())
    }

    /// Pads a slice's gradient with zeros.
    fn unslice(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let spans = layout::spans(call)?;
        ensure!(spans.iter().all(|span| span.step == 1), "a slice with a stride has no gradient");
        let mut padded = self.reshape(gradient, &spans.iter().map(|span| span.length).collect::<Vec<_>>())?;
        for (axis, (span, &extent)) in spans
            .iter()
            .zip(&call.ty("x")?.shape)
            .enumerate()
            .filter(|(_, (span, extent))| span.length < **extent)
        {
            let mut zeros = |length| {
                let mut shape = self.shape(padded);
                shape[axis] = length;
                (length > 0).then(|| self.filled(padded, &shape, 0.0))
            };
            let parts: Vec<_> = [zeros(span.start), Some(padded), zeros(extent - span.start - span.length)]
                .into_iter()
                .flatten()
                .collect();
            padded = self.builder.op(OpKind::Concat, args![values = parts, axis = axis])?;
        }
        Ok(padded)
    }
}

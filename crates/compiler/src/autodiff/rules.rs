//! Each op's gradient, in ordinary ops. `give` reshapes a term to its operand, so rules need not.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::{Call, layout, reduction};
use anekit_mil::{Error, OpKind, Result, Tensor, ValueId, args, ensure, invalid, not_primitive};

use super::Tape;

/// A reduction's result with the reduced axes kept.
fn kept_shape(call: &Call) -> Result<Vec<usize>> {
    let ty = call.ty("x")?;
    let axes = reduction::axes(call)?;
    Ok((0..ty.rank()).map(|axis| if axes.contains(&axis) { 1 } else { ty.shape[axis] }).collect())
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
            // `expand` has spelt out those whose weights are not frozen.
            OpKind::Conv => self.give(x, |tape| tape.frozen_conv(call, gradient)),
            OpKind::MaxPool => self.give(x, |tape| tape.max_pool(call, gradient)),
            OpKind::AvgPool => self.give(x, |tape| tape.average_pool(call, gradient)),
            OpKind::UpsampleNearestNeighbor
            | OpKind::UpsampleBilinear
            | OpKind::ResizeNearestNeighbor
            | OpKind::ResizeBilinear
            | OpKind::Resize => self.give(x, |tape| tape.unresize(call, gradient)),
            OpKind::GatherAlongAxis | OpKind::GatherNd | OpKind::Topk => {
                self.give(x, |tape| tape.scatter_back(call, gradient))
            }
            OpKind::ScatterAlongAxis => self.scatter(call, gradient, OpKind::GatherAlongAxis),
            OpKind::ScatterNd => self.scatter(call, gradient, OpKind::GatherNd),
            OpKind::Tile => self.give(x, |tape| tape.untile(call, gradient)),
            OpKind::BandPart => self.give(x, |tape| {
                tape.builder
                    .op(kind, args![x = gradient, lower = call.op.arg("lower"), upper = call.op.arg("upper")])
            }),
            OpKind::Cumsum => self.give(x, |tape| {
                let mut operands = args![x = gradient, reverse = !call.flag("reverse")?];
                operands.extend(args![axis = call.op.arg("axis"), exclusive = call.op.arg("exclusive")]);
                tape.builder.op(kind, operands)
            }),
            OpKind::ReduceL2Norm => self.give(x, |tape| {
                let kept = kept_shape(call)?;
                let length = tape.reshape(result, &kept)?;
                // Where the length is 0, so is `x`, and any divisor but 0 will do.
                let ones = tape.filled(length, &kept, 1.0);
                let is_positive = tape.where_positive(length, ones)?;
                let is_zero = tape.binary(OpKind::Sub, ones, is_positive)?;
                let divisor = tape.binary(OpKind::Add, length, is_zero)?;
                let direction = tape.binary(OpKind::RealDiv, call.id("x")?, divisor)?;
                let gradient = tape.reshape(gradient, &kept)?;
                tape.binary(OpKind::Mul, direction, gradient)
            }),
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
            OpKind::Pad => self.give(x, |tape| tape.unpad(call, gradient)),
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
            OpKind::Pow => self.power(call, gradient),
            OpKind::Exp2 => self
                .chain(call, gradient, |tape, _, y| tape.with_number(OpKind::Mul, y, std::f64::consts::LN_2)),
            OpKind::Sinh => self.chain(call, gradient, |tape, x, _| tape.unary(OpKind::Cosh, x)),
            OpKind::Cosh => self.chain(call, gradient, |tape, x, _| tape.unary(OpKind::Sinh, x)),
            OpKind::Tan => self.chain(call, gradient, |tape, _, y| tape.one_plus_square(y, 1.0, 1.0)),
            OpKind::Atan => self.chain(call, gradient, |tape, x, _| tape.one_plus_square(x, 1.0, -1.0)),
            OpKind::Atanh => self.chain(call, gradient, |tape, x, _| tape.one_plus_square(x, -1.0, -1.0)),
            OpKind::Asin => self.chain(call, gradient, |tape, x, _| tape.one_plus_square(x, -1.0, -0.5)),
            OpKind::Acos => self.chain(call, gradient, |tape, x, _| {
                let slope = tape.one_plus_square(x, -1.0, -0.5)?;
                tape.with_number(OpKind::Mul, slope, -1.0)
            }),
            OpKind::Softsign => self.chain(call, gradient, |tape, _, y| {
                let magnitude = tape.unary(OpKind::Abs, y)?;
                let distance = tape.with_number(OpKind::Sub, magnitude, 1.0)?;
                tape.binary(OpKind::Mul, distance, distance)
            }),
            // These are flat wherever they have a slope.
            OpKind::Sign | OpKind::Ceil | OpKind::Floor | OpKind::Round => {
                self.give(x, |tape| tape.with_number(OpKind::Mul, gradient, 0.0))
            }
            // `expand` has rewritten these in ops that have a rule.
            OpKind::ConvTranspose | OpKind::Clip | OpKind::LeakyRelu | OpKind::Attention => {
                Err(no_gradient(kind))
            }
            OpKind::FloorDiv
            | OpKind::Mod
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
            | OpKind::PoolGrad
            | OpKind::UnfoldGrad
            | OpKind::Resample
            | OpKind::ReduceProd
            | OpKind::ReduceArgmax
            | OpKind::ReduceArgmin
            | OpKind::Argsort
            | OpKind::SlidingWindows
            | OpKind::ReverseSequence
            | OpKind::SliceUpdate
            | OpKind::Scatter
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
    pub(super) fn where_positive(&mut self, x: ValueId, value: ValueId) -> Result<ValueId> {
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
            None => match Compressed::of(call.function, weight) {
                Some(frozen) => tape.by_compressed(gradient, &frozen),
                None => tape.product(gradient, weight, [false, false]),
            },
        })?;
        self.give(Some(weight), |tape| {
            let gradient = tape.reshape(gradient, &[ty.rows(), outputs])?;
            let x = tape.reshape(x, &[ty.rows(), ty.width()])?;
            tape.product(gradient, x, [true, false])
        })?;
        self.give(call.op.arg("bias"), |tape| tape.sum_to(gradient, &[outputs]))
    }

    /// Multiplies by a compressed matrix from its other side, and leaves it compressed.
    fn by_compressed(&mut self, mut gradient: ValueId, weight: &Compressed) -> Result<ValueId> {
        let mut coding = weight.coding.clone();
        // The scales now lie along the sums, so they go on the gradient. Their mean stays behind, to keep its size.
        if let Coding::Scales(scales) = &weight.coding {
            let mean = scales.to_f64().iter().map(|scale| scale.abs()).sum::<f64>() / scales.count() as f64;
            let means =
                Tensor::from_numbers(scales.ty().with_shape([weight.depth()]), vec![mean; weight.depth()]);
            let rounded_mean = means.to_f64()[0].max(f32::MIN_POSITIVE.into());
            let shares = scales.to_f64().into_iter().map(|scale| scale / rounded_mean);
            let shares =
                Tensor::from_numbers(self.builder.ty(gradient).with_shape([weight.outputs()]), shares);
            gradient = self.builder.op(OpKind::Mul, args![x = gradient, y = shares])?;
            coding = Coding::Scales(means);
        }
        let transposed = Compressed { codes: weight.codes.transpose(), coding }.emit(&mut self.builder)?;
        self.builder.op(OpKind::Linear, args![x = gradient, weight = transposed])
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

    /// Adds up the copies, one axis at a time.
    fn untile(&mut self, call: &Call, mut gradient: ValueId) -> Result<ValueId> {
        let own = anekit_mil::shape::with_rank(&call.ty("x")?.shape, call.result_type().rank());
        for (axis, extent) in own.into_iter().enumerate() {
            let mut shape = self.shape(gradient);
            if shape[axis] > extent {
                shape.splice(axis..=axis, [shape[axis] / extent, extent]);
                let copies = self.reshape(gradient, &shape)?;
                gradient = self.builder.op(OpKind::ReduceSum, args![x = copies, axes = [axis]])?;
            }
        }
        Ok(gradient)
    }

    /// `(1 + sign * x^2) ^ exponent`.
    fn one_plus_square(&mut self, x: ValueId, sign: f64, exponent: f64) -> Result<ValueId> {
        let square = self.binary(OpKind::Mul, x, x)?;
        let signed = self.with_number(OpKind::Mul, square, sign)?;
        let base = self.with_number(OpKind::Add, signed, 1.0)?;
        self.with_number(OpKind::Pow, base, exponent)
    }

    fn power(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let x = call.id("x")?;
        let y = call.id("y")?;
        if call.function.constant(y).is_some_and(|exponent| exponent.count() == 1) {
            return self.chain(call, gradient, |tape, x, _| {
                let exponent = call.number("y")?;
                let lower =
                    if exponent == 2.0 { x } else { tape.with_number(OpKind::Pow, x, exponent - 1.0)? };
                tape.with_number(OpKind::Mul, lower, exponent)
            });
        }
        self.give(Some(x), |tape| {
            let lowered = tape.with_number(OpKind::Sub, y, 1.0)?;
            let lower = tape.binary(OpKind::Pow, x, lowered)?;
            let slope = tape.binary(OpKind::Mul, lower, y)?;
            let term = tape.binary(OpKind::Mul, gradient, slope)?;
            tape.sum_to(term, &tape.shape(x))
        })?;
        self.give(Some(y), |tape| {
            let logarithm = tape.unary(OpKind::Log, x)?;
            let slope = tape.binary(OpKind::Mul, call.op.results[0], logarithm)?;
            let term = tape.binary(OpKind::Mul, gradient, slope)?;
            tape.sum_to(term, &tape.shape(y))
        })
    }
}

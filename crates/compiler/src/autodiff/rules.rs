//! Each op's gradient, in ordinary ops. `give` reshapes a term to its operand, so rules need not.

use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::movement::{Pad, PadMode};
use anekit_mil::ops::{Call, layout, reduction};
use anekit_mil::{Result, ValueId, args, bail, ensure};

use super::Tape;

/// A reduction's result with the reduced axes kept.
fn kept_shape(call: &Call) -> Result<Vec<usize>> {
    let (ty, axes) = (call.ty("x")?, reduction::axes(call)?);
    Ok((0..ty.rank()).map(|axis| if axes.contains(&axis) { 1 } else { ty.shape[axis] }).collect())
}

impl Tape {
    /// Hands `gradient`, that of the op's result, on to its operands.
    pub(super) fn propagate(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let (kind, x, result) = (call.op.kind.as_str(), call.op.arg("x"), call.op.results[0]);
        match kind {
            "add" | "sub" | "mul" | "real_div" => self.arithmetic(call, gradient),
            "maximum" | "minimum" => self.choice(call, gradient),
            "reduce_max" | "reduce_min" => self.give(x, |tape| tape.extreme(call, gradient)),
            "linear" => self.linear(call, gradient),
            "matmul" => self.matmul(call, gradient),
            "concat" => self.concat(call, gradient),
            "gather" => self.gather(call, gradient),
            "rope" => self.rope(call, gradient),
            "relu" | "silu" | "gelu" => {
                self.give(x, |tape| tape.composite("activation_grad", call, gradient, Some(kind)))
            }
            "rms_norm" | "layer_norm" => {
                self.give(x, |tape| tape.composite("norm_grad", call, gradient, Some(kind)))
            }
            "max_pool" | "avg_pool" => {
                self.give(x, |tape| tape.composite("pool_grad", call, gradient, Some(kind)))
            }
            "unfold" => self.give(x, |tape| tape.composite("unfold_grad", call, gradient, None)),
            "cross_entropy" => self.give(call.op.arg("logits"), |tape| {
                tape.composite("cross_entropy_grad", call, gradient, None)
            }),
            "softmax" => self.give(x, |tape| {
                let weighted = tape.binary("mul", gradient, result)?;
                let mean = tape.builder.op(
                    "reduce_sum",
                    args![x = weighted, axes = [reduction::softmax_axis(call)?], keep_dims = true],
                )?;
                let centred = tape.binary("sub", gradient, mean)?;
                tape.binary("mul", centred, result)
            }),
            "reduce_sum" | "reduce_mean" => self.give(x, |tape| {
                let (ty, kept) = (call.ty("x")?, kept_shape(call)?);
                let share = if kind == "reduce_sum" {
                    1.0
                } else {
                    call.result_type().count() as f64 / ty.count() as f64
                };
                let (gradient, shares) =
                    (tape.reshape(gradient, &kept)?, tape.filled(gradient, &ty.shape, share));
                tape.binary("mul", shares, gradient)
            }),
            "reduce_log_sum_exp" => self.give(x, |tape| {
                let kept = kept_shape(call)?;
                let (total, gradient) =
                    (tape.reshape(call.op.results[0], &kept)?, tape.reshape(gradient, &kept)?);
                let exponent = tape.binary("sub", call.id("x")?, total)?;
                let share = tape.builder.op("exp", args![x = exponent])?;
                tape.binary("mul", share, gradient)
            }),
            "pad" if Pad::of(call)?.mode == PadMode::Constant => self.give(x, |tape| {
                let begin: Vec<_> = Pad::of(call)?.margins.iter().map(|[before, _]| *before).collect();
                tape.builder.op(
                    "slice_by_size",
                    args![x = gradient, begin = &begin[..], size = &call.ty("x")?.shape[..]],
                )
            }),
            "select" => ["a", "b"].into_iter().try_for_each(|side| {
                self.give(call.op.arg(side), |tape| {
                    let zero = tape.filled(gradient, &[], 0.0);
                    let (a, b) = if side == "a" { (gradient, zero) } else { (zero, gradient) };
                    let chosen = tape.builder.op("select", args![cond = call.id("cond")?, a = a, b = b])?;
                    tape.sum_to(chosen, &call.ty(side)?.shape)
                })
            }),
            "transpose" => self.give(x, |tape| {
                let order = layout::permutation(call)?;
                let mut back = vec![0; order.len()];
                order.iter().enumerate().for_each(|(position, &axis)| back[axis] = position);
                tape.builder.op("transpose", args![x = gradient, perm = &back[..]])
            }),
            _ if layout::is_reshape(kind) || kind == "cast" => self.give(x, |_| Ok(gradient)),
            _ if layout::is_slice(kind) => self.give(x, |tape| tape.unslice(call, gradient)),
            _ => {
                let slope = self.slope(call)?;
                self.give(x, |tape| tape.binary("mul", gradient, slope))
            }
        }
    }

    /// The derivative of a function of one value.
    fn slope(&mut self, call: &Call) -> Result<ValueId> {
        let y = call.op.results[0];
        match (call.op.kind.as_str(), call.op.arg("x")) {
            ("exp", _) => Ok(y),
            ("square", Some(x)) => self.with_number("mul", x, 2.0),
            ("softplus", Some(x)) => self.builder.op("sigmoid", args![x = x]),
            ("log", Some(x)) => {
                self.builder.op("inverse", args![x = x, epsilon = call.number_or("epsilon", 0.0)? as f32])
            }
            ("sin", Some(x)) => self.builder.op("cos", args![x = x]),
            ("cos", Some(x)) => {
                self.builder.op("sin", args![x = x]).and_then(|sin| self.with_number("mul", sin, -1.0))
            }
            ("inverse", _) => {
                self.binary("mul", y, y).and_then(|square| self.with_number("mul", square, -1.0))
            }
            ("rsqrt", _) => {
                let (square, half) = (self.binary("mul", y, y)?, self.with_number("mul", y, -0.5)?);
                self.binary("mul", square, half)
            }
            ("erf", Some(x)) => {
                let exponent =
                    self.binary("mul", x, x).and_then(|square| self.with_number("mul", square, -1.0))?;
                let bell = self.builder.op("exp", args![x = exponent])?;
                self.with_number("mul", bell, std::f64::consts::FRAC_2_SQRT_PI)
            }
            ("abs", Some(x)) => {
                let (ones, negated) =
                    (self.filled(x, &self.shape(x), 1.0), self.with_number("mul", x, -1.0)?);
                let (above, below) = (self.where_positive(x, ones)?, self.where_positive(negated, ones)?);
                self.binary("sub", above, below)
            }
            ("sqrt", _) => {
                let half = self.filled(y, &[], 0.5);
                self.binary("real_div", half, y)
            }
            (kind @ ("tanh" | "sigmoid"), _) => {
                let (square, first) =
                    (self.binary("mul", y, y)?, if kind == "tanh" { self.filled(y, &[], 1.0) } else { y });
                self.binary("sub", first, square)
            }
            ("pow", Some(x))
                if call.function.constant(call.id("y")?).is_some_and(|exponent| exponent.count() == 1) =>
            {
                let exponent = call.number_or("y", 1.0)?;
                let lower = if exponent == 2.0 { x } else { self.with_number("pow", x, exponent - 1.0)? };
                self.with_number("mul", lower, exponent)
            }
            (kind, _) => bail!(
                "the op `{kind}` has no gradient; keep it out of the path from the parameters to the loss"
            ),
        }
    }

    /// `value` where `x` is positive, and 0 elsewhere.
    fn where_positive(&mut self, x: ValueId, value: ValueId) -> Result<ValueId> {
        self.builder.op("activation_grad", args![x = x, gradient = value, of = "relu"])
    }

    /// The gradient goes to the operand that was chosen; in a tie, to `y`.
    fn choice(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let (x, y) = (call.id("x")?, call.id("y")?);
        let lead =
            if call.op.kind == "maximum" { self.binary("sub", x, y) } else { self.binary("sub", y, x) }?;
        let to_x = self.where_positive(lead, gradient)?;
        self.give(Some(x), |tape| tape.sum_to(to_x, &tape.shape(x)))?;
        self.give(Some(y), |tape| {
            tape.binary("sub", gradient, to_x).and_then(|rest| tape.sum_to(rest, &tape.shape(y)))
        })
    }

    /// The gradient is shared among the elements that equal the extreme.
    fn extreme(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let (x, kept) = (call.id("x")?, kept_shape(call)?);
        let (extreme, gradient) = (self.reshape(call.op.results[0], &kept)?, self.reshape(gradient, &kept)?);
        let distance = if call.op.kind == "reduce_max" {
            self.binary("sub", extreme, x)
        } else {
            self.binary("sub", x, extreme)
        }?;
        let ones = self.filled(x, &self.shape(x), 1.0);
        let winners =
            self.where_positive(distance, ones).and_then(|losers| self.binary("sub", ones, losers))?;
        let share = self.sum_to(winners, &kept).and_then(|count| self.binary("real_div", gradient, count))?;
        self.binary("mul", winners, share)
    }

    fn arithmetic(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let (kind, x, y) = (call.op.kind.as_str(), call.id("x")?, call.id("y")?);
        self.give(Some(x), |tape| {
            let term = if matches!(kind, "add" | "sub") { gradient } else { tape.binary(kind, gradient, y)? };
            tape.sum_to(term, &tape.shape(x))
        })?;
        self.give(Some(y), |tape| {
            let term = match kind {
                "mul" => tape.binary("mul", gradient, x)?,
                "real_div" => tape
                    .binary("mul", gradient, call.op.results[0])
                    .and_then(|scaled| tape.binary("real_div", scaled, y))?,
                _ => gradient,
            };
            let term = tape.sum_to(term, &tape.shape(y))?;
            if matches!(kind, "sub" | "real_div") { tape.with_number("mul", term, -1.0) } else { Ok(term) }
        })
    }

    fn product(&mut self, x: ValueId, y: ValueId, [transpose_x, transpose_y]: [bool; 2]) -> Result<ValueId> {
        self.builder.op("matmul", args![x = x, y = y, transpose_x = transpose_x, transpose_y = transpose_y])
    }

    fn linear(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let (x, weight, ty, outputs) =
            (call.id("x")?, call.id("weight")?, call.ty("x")?, call.result_type().width());
        self.give(Some(x), |tape| match call.function.constant(weight) {
            // A frozen weight stays a constant, in its stored type.
            Some(frozen) => tape.builder.op("linear", args![x = gradient, weight = frozen.transpose()]),
            None => tape.product(gradient, weight, [false, false]),
        })?;
        self.give(Some(weight), |tape| {
            let (gradient, x) =
                (tape.reshape(gradient, &[ty.rows(), outputs])?, tape.reshape(x, &[ty.rows(), ty.width()])?);
            tape.product(gradient, x, [true, false])
        })?;
        self.give(call.op.arg("bias"), |tape| tape.sum_to(gradient, &[outputs]))
    }

    fn matmul(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        let Matmul { batch, rows, columns, transpose_x, transpose_y, x_shape, y_shape, .. } =
            Matmul::of(call)?;
        let gradient = self.reshape(gradient, &[batch, vec![rows, columns]].concat())?;
        let (x, y) = (self.reshape(call.id("x")?, &x_shape)?, self.reshape(call.id("y")?, &y_shape)?);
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
        let (cos, sin, half) = (call.id("cos")?, call.id("sin")?, call.ty("sin")?.width() / 2);
        ensure!(
            !self.active.contains(&cos) && !self.active.contains(&sin),
            "the angles of `rope` have no gradient"
        );
        self.give(call.op.arg("x"), |tape| {
            let halves = vec![tape.narrow(sin, 2, half, half)?, tape.narrow(sin, 2, 0, half)?];
            let exchanged = tape.builder.op("concat", args![values = halves, axis = 2])?;
            let sin = tape.with_number("mul", exchanged, -1.0)?;
            tape.builder.op("rope", args![x = gradient, cos = cos, sin = sin])
        })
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
        self.give(Some(table), |tape| tape.builder.op("scatter", operands))
    }

    fn concat(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        ensure!(!call.flag("interleave")?, "an interleaving `concat` has no gradient");
        let (axis, mut start) = (layout::concat_axis(call)?, 0);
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
            padded = self.builder.op("concat", args![values = parts, axis = axis])?;
        }
        Ok(padded)
    }
}

//! Elementwise ops, which work in whichever form their operands have.

use anekit_mil::ops::Call;
use anekit_mil::ops::training::Activation;
use anekit_mil::{Result, ValueId, bail, shape};

use super::Lowerer;
use super::forms::Form;

const NATIVE_UNARY: &[&str] = &["abs", "relu", "exp", "sqrt", "erf", "sigmoid", "tanh", "sin", "cos"];
const SPELT_OUT: &[&str] = &["square", "rsqrt", "inverse", "silu", "gelu", "pow", "activation_grad"];
const NATIVE_BINARY: &[&str] = &["add", "sub", "mul", "real_div", "maximum", "minimum"];

pub fn handles(kind: &str) -> bool {
    [NATIVE_UNARY, SPELT_OUT, NATIVE_BINARY].iter().any(|kinds| kinds.contains(&kind))
}

impl Lowerer<'_, '_> {
    pub(super) fn elementwise(&mut self, call: &Call) -> Result<Form> {
        if NATIVE_BINARY.contains(&call.op.kind.as_str()) {
            return self.arithmetic(call);
        } else if call.op.kind == "activation_grad" {
            return self.activation_grad(call);
        }
        Ok(match self.any_form(call.id("x")?)? {
            Form::Plain(x) => Form::Plain(self.function(call, x)?),
            Form::Channels { rows, tiles } => Form::Channels {
                rows,
                tiles: tiles.into_iter().map(|x| self.function(call, x)).collect::<Result<_>>()?,
            },
        })
    }

    fn function(&mut self, call: &Call, x: ValueId) -> Result<ValueId> {
        match call.op.kind.as_str() {
            "square" => self.power(x, 2.0),
            "rsqrt" | "inverse" => {
                let (default, exponent) = if call.op.kind == "rsqrt" { (1e-12, -0.5) } else { (1e-4, -1.0) };
                let guarded = self.with_scalar("add", x, call.number_or("epsilon", default)?)?;
                self.power(guarded, exponent)
            }
            "pow" => match call.function.constant(call.id("y")?).map(|exponent| exponent.to_f64()).as_deref()
            {
                Some(&[exponent]) => self.power(x, exponent),
                _ => bail!("its exponent is not one constant"),
            },
            // The tanh form is within 5e-4 of the exact GELU, a tenth of the error of the engine's own table.
            "silu" | "gelu" => {
                let tanh = self.gate(x, Activation::of(call)?.gate().expect("both are gated"))?;
                let (half, gate) = (self.scale(x, 0.5)?, self.with_scalar("add", tanh, 1.0)?);
                self.binary("mul", half, gate)
            }
            kind => self.unary(kind, x),
        }
    }

    fn power(&mut self, x: ValueId, exponent: f64) -> Result<ValueId> {
        match exponent {
            -0.5 => self.with_scalar("pow", x, -0.5),
            0.5 => self.unary("sqrt", x),
            2.0 => self.binary("mul", x, x),
            -1.0 => {
                let one = self.scalar(1.0);
                self.binary("real_div", one, x)
            }
            _ => bail!("pow is only known to be right on the engine for the exponents -1, -0.5, 0.5 and 2"),
        }
    }

    /// `2 * sigmoid(linear * x + cubic * x^3) - 1`, through tanh, whose table has a quarter of the error.
    fn gate(&mut self, x: ValueId, [linear, cubic]: [f64; 2]) -> Result<ValueId> {
        let half = self.scale(x, 0.5)?;
        let argument = if cubic == 0.0 {
            self.scale(half, linear)?
        } else {
            // A square that overflows is harmless: tanh gives 1 in magnitude long before.
            let square = self.binary("mul", x, x)?;
            let slope = self.scale(square, cubic)?;
            let slope = self.with_scalar("add", slope, linear)?;
            self.binary("mul", half, slope)?
        };
        self.unary("tanh", argument)
    }

    fn activation_grad(&mut self, call: &Call) -> Result<Form> {
        let rows = self.natural_rows(call.id("x")?)?;
        let mut operand = |name| match rows {
            Some(rows) => self.channels(call.id(name)?, rows),
            None => self.plain(call.id(name)?),
        };
        let (x, gradient) = (operand("x")?, operand("gradient")?);
        let slope = match Activation::of(call)?.gate() {
            // Even the least positive fp16 number is 1 after these two steps.
            None => {
                let positive = self.unary("relu", x)?;
                let large = self.scale(positive, 4096.0).and_then(|x| self.scale(x, 4096.0))?;
                self.with_scalar("minimum", large, 1.0)?
            }
            // With t the tanh and z its sigmoid's argument, the slope is (1 + t) / 2 * (1 + x * z' * (1 - t) / 2).
            Some(gate @ [linear, cubic]) => {
                let tanh = self.gate(x, gate)?;
                let (open, shut) = (self.with_scalar("add", tanh, 1.0)?, self.with_scalar("sub", tanh, 1.0)?);
                let bell = self.binary("mul", open, shut).and_then(|bell| self.binary("mul", bell, x))?;
                let mut steepness = self.scalar(-linear / 2.0);
                if cubic != 0.0 {
                    let term =
                        self.binary("mul", x, x).and_then(|square| self.scale(square, -1.5 * cubic))?;
                    steepness = self.binary("add", term, steepness)?;
                }
                let twice =
                    self.binary("mul", bell, steepness).and_then(|bump| self.binary("add", open, bump))?;
                self.scale(twice, 0.5)?
            }
        };
        let value = self.binary("mul", gradient, slope)?;
        Ok(rows.map_or(Form::Plain(value), |rows| Form::channels(rows, value)))
    }

    fn arithmetic(&mut self, call: &Call) -> Result<Form> {
        let (operands, result) = ([call.id("x")?, call.id("y")?], call.result_type());
        let ty = |operand| call.function.ty(operand);
        let mut rows = None;
        for operand in operands.into_iter().filter(|&operand| ty(operand).count() == result.count()) {
            rows = rows.or(self.natural_rows(operand)?);
        }
        // Channel-first, an operand can be whole, one number, one for each channel, or one for each row.
        let fits = |operand, rows| {
            let (ty, is_by_last_axis) = (ty(operand), rows == result.rows());
            let is_per_row = || {
                shape::with_rank(&ty.shape, result.rank()).iter().rev().skip(1).eq(result
                    .shape
                    .iter()
                    .rev()
                    .skip(1))
            };
            ty.count() == result.count()
                || ty.count() == 1
                || (is_by_last_axis && (ty.rows() == 1 || is_per_row()))
        };
        let rows = rows.filter(|&rows| operands.iter().all(|&operand| fits(operand, rows)));
        let mut lowered = [ValueId(0); 2];
        for (lowered, operand) in lowered.iter_mut().zip(operands) {
            let (count, is_whole) = (ty(operand).count(), ty(operand).count() == result.count());
            *lowered = match (call.function.constant(operand), rows) {
                (Some(number), _) if count == 1 => self.builder.tensor(super::to_fp16(number)?.reshape([])),
                (_, None) => self.plain(operand)?,
                (None, Some(rows)) if is_whole => self.channels(operand, rows)?,
                (_, Some(_)) if ty(operand).rows() == 1 && (!is_whole || rows == Some(1)) => {
                    self.plain_as(operand, [1, count, 1, 1])?
                }
                (_, Some(rows)) => self.channels(operand, rows)?,
            };
        }
        let value = self.binary(&call.op.kind, lowered[0], lowered[1])?;
        Ok(rows.map_or(Form::Plain(value), |rows| Form::channels(rows, value)))
    }
}

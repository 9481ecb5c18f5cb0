//! Elementwise ops of several operands, which work in whichever storage the largest has.

use anekit_mil::ops::Call;
use anekit_mil::{DType, OpKind, Result, ValueId, shape};

use super::Lowerer;
use super::layout::{Folded, Layout, engine_shape, runs};
use super::ports::no_arithmetic;
use super::storage::Storage;

const ARITHMETIC: &[OpKind] = &[
    OpKind::Add,
    OpKind::Sub,
    OpKind::Mul,
    OpKind::RealDiv,
    OpKind::FloorDiv,
    OpKind::Maximum,
    OpKind::Minimum,
    OpKind::Pow,
];
const COMPARISONS: &[OpKind] = &[
    OpKind::Equal,
    OpKind::NotEqual,
    OpKind::Greater,
    OpKind::GreaterEqual,
    OpKind::Less,
    OpKind::LessEqual,
];

/// A value, and the shape in which it broadcasts.
pub type Operand = (ValueId, Vec<usize>);

impl Lowerer<'_, '_> {
    pub(super) fn elementwise(&mut self, call: &Call) -> Result<Storage> {
        let kind = call.op.kind;
        let operand = |name| Ok((call.id(name)?, call.ty(name)?.shape.clone()));
        let number = |name| {
            let tensor = call.function.constant(call.op.arg(name)?)?;
            (tensor.count() == 1).then(|| tensor.to_f64()[0])
        };
        let by_number = match (kind, number("x"), number("y")) {
            (OpKind::Mul, _, Some(factor)) => Some(("x", factor)),
            (OpKind::Mul, Some(factor), _) => Some(("y", factor)),
            (OpKind::RealDiv, _, Some(divisor)) if divisor != 0.0 => Some(("x", divisor.recip())),
            _ => None,
        };
        if ARITHMETIC.contains(&kind) {
            let dtype = call.result_type().dtype;
            if !dtype.is_float() {
                return Err(no_arithmetic(dtype));
            }
        }
        match (kind, by_number, number("y")) {
            (_, Some((name, factor)), _) => self.any_storage(call.id(name)?)?.map(|x| self.times(x, factor)),
            (OpKind::Pow, _, Some(exponent)) => {
                self.any_storage(call.id("x")?)?.map(|x| self.power(x, exponent))
            }
            (OpKind::ActivationGrad, ..) => {
                self.broadcast(call, [operand("x")?, operand("gradient")?], |this, [x, gradient]| {
                    let slope = this.slope(call, x)?;
                    this.binary(OpKind::Mul, gradient, slope)
                })
            }
            (OpKind::Select, ..) => self.broadcast(
                call,
                [operand("cond")?, operand("a")?, operand("b")?],
                |this, [truth, a, b]| this.choose(truth, a, b),
            ),
            _ => {
                self.broadcast(call, [operand("x")?, operand("y")?], |this, [x, y]| this.combine(kind, x, y))
            }
        }
    }

    fn combine(&mut self, kind: OpKind, x: ValueId, y: ValueId) -> Result<ValueId> {
        if matches!(kind, OpKind::LogicalAnd | OpKind::LogicalOr | OpKind::LogicalXor) {
            self.repaired("R-OP", "it is done on the numbers 0 and 1");
        }
        match kind {
            OpKind::LogicalAnd => self.binary(OpKind::Minimum, x, y),
            OpKind::LogicalOr => self.binary(OpKind::Maximum, x, y),
            OpKind::LogicalXor => {
                let difference = self.binary(OpKind::Sub, x, y)?;
                self.unary(OpKind::Abs, difference)
            }
            OpKind::FloorDiv => self.floor_quotient(x, y),
            OpKind::Pow => self.raise(x, y),
            _ if COMPARISONS.contains(&kind) => self.compare(kind, x, y),
            _ => self.binary(kind, x, y),
        }
    }

    /// The engine's quotient is inexact, so 6 / 3 could floor to 1. The nearest whole number is put to the test.
    fn floor_quotient(&mut self, x: ValueId, y: ValueId) -> Result<ValueId> {
        let quotient = self.binary(OpKind::RealDiv, x, y)?;
        let nearest = self.unary(OpKind::Round, quotient)?;
        let product = self.binary(OpKind::Mul, nearest, y)?;
        let excess = self.binary(OpKind::Sub, product, x)?;
        let sign = self.unary(OpKind::Sign, y)?;
        let excess = self.binary(OpKind::Mul, excess, sign)?;
        let is_too_large = self.is_positive(excess)?;
        self.binary(OpKind::Sub, nearest, is_too_large)
    }

    /// A power whose exponent is a tensor. The engine takes a logarithm, so a negative base needs its sign put back.
    fn raise(&mut self, base: ValueId, exponent: ValueId) -> Result<ValueId> {
        if let Some(base) = self.as_scalar(base).filter(|&base| base > 0.0) {
            let power = self.times(exponent, base.log2())?;
            return self.unary(OpKind::Exp2, power);
        }
        if self.is_constant(exponent) {
            self.repaired("R-CONST-EXPONENT", "its exponent is computed");
        }
        let size = self.unary(OpKind::Abs, base)?;
        let size = self.binary(OpKind::Pow, size, exponent)?;
        let half = self.scale(exponent, 0.5)?;
        // This is 0.5 for an odd exponent, and 0 for an even one.
        let whole = self.unary(OpKind::Floor, half)?;
        let oddness = self.binary(OpKind::Sub, half, whole)?;
        let negated = self.scale(base, -1.0)?;
        let is_negative = self.is_positive(negated)?;
        let flip = self.binary(OpKind::Mul, is_negative, oddness)?;
        let flip = self.scale(flip, -4.0)?;
        let sign = self.with_scalar(OpKind::Add, flip, 1.0)?;
        self.binary(OpKind::Mul, size, sign)
    }

    /// Calls `apply` with tensors that broadcast as the operands do, and gives the storage of what it returns.
    pub(super) fn broadcast<const N: usize>(
        &mut self,
        call: &Call,
        operands: [Operand; N],
        apply: impl FnOnce(&mut Self, [ValueId; N]) -> Result<ValueId>,
    ) -> Result<Storage> {
        let result = call.result_type();
        let operands = operands.map(|(value, shape)| (value, shape::with_rank(&shape, result.rank())));
        let count = |value| call.function.ty(value).count();
        let mut whole: Vec<_> = operands.iter().map(|operand| operand.0).collect();
        whole.retain(|&value| count(value) == result.count() && !self.analysis.is_baked(value));
        // An operand that is on the engine already decides, for the host can lay out the others.
        whole.sort_by_key(|value| !self.copies.contains_key(value));
        let rows = whole.first().map(|&lead| self.natural_rows(lead)).transpose()?.flatten();
        // Channel-first, an operand can be whole, one number, one for each channel, or one for each row.
        let fits = |(value, shape): &Operand, rows| {
            let leading = &shape[..shape.len().saturating_sub(1)];
            let is_per_channel_or_row =
                leading.iter().all(|&extent| extent == 1) || result.shape.starts_with(leading);
            [result.count(), 1].contains(&count(*value)) || (rows == result.rows() && is_per_channel_or_row)
        };
        let Some(rows) = rows.filter(|&rows| operands.iter().all(|operand| fits(operand, rows))) else {
            return self.broadcast_axes(call, whole.first().copied(), operands, apply);
        };
        let mut tensors = [ValueId(0); N];
        for (tensor, (value, shape)) in tensors.iter_mut().zip(&operands) {
            let is_one_row = shape.iter().rev().skip(1).all(|&extent| extent == 1);
            *tensor = match self.number(call, *value)? {
                Some(number) => number,
                None if whole.contains(value) => self.channels(*value, rows)?,
                None if is_one_row && (count(*value) < result.count() || rows == 1) => {
                    self.plain_as(*value, [1, count(*value), 1, 1])?
                }
                None => self.channels(*value, rows)?,
            };
        }
        Ok(Storage::channels(rows, apply(self, tensors)?))
    }

    /// Broadcasts in the order in which `lead` is stored.
    fn broadcast_axes<const N: usize>(
        &mut self,
        call: &Call,
        lead: Option<ValueId>,
        mut operands: [Operand; N],
        apply: impl FnOnce(&mut Self, [ValueId; N]) -> Result<ValueId>,
    ) -> Result<Storage> {
        let mut shape = call.result_type().shape.clone();
        let count = call.result_type().count();
        let layout = lead.map_or(Ok(Layout::plain(count)), |lead| self.layout(lead))?;
        // Without broadcasting, any shape will do, and this one suits the layout.
        if operands.iter().all(|(_, shape)| [1, count].contains(&shape.iter().product())) {
            shape = layout.as_transpose().0;
            for (_, own) in &mut operands {
                *own =
                    if own.iter().product::<usize>() == count { shape.clone() } else { vec![1; shape.len()] };
            }
        }
        let mut order = layout.order(&shape).unwrap_or_else(|| (0..shape.len()).collect());
        let varying = |axis: usize| operands.each_ref().map(|(_, own)| own[axis] > 1);
        let runs_in = |order: &[usize]| runs(order.iter().map(|&axis| (shape[axis], varying(axis))));
        // Axes that broadcast alike are brought together if they would otherwise need more than four.

        if runs_in(&order).0.len() > 4 {
            order.sort_by_key(|&axis| varying(axis));
        }
        let (extents, varies) = runs_in(&order);
        let present = match lead.filter(|lead| self.copies.contains_key(lead)) {
            Some(lead) => self.stored(lead).map(|stored| self.shape(stored))?,
            None => engine_shape(&call.result_type().shape),
        };
        let folded = Folded::within(present, &extents).or_else(|| Folded::new(&extents, None));
        let folded = folded
            .ok_or_else(|| crate::rules::broken("R-RANK", "its operands broadcast along too many axes"))?;
        let mut tensors = [ValueId(0); N];
        for (index, (value, own)) in operands.iter().enumerate() {
            let extent = |axis: usize| {
                folded.runs[axis].filter(|&run| varies[run][index]).map_or(1, |_| folded.shape[axis])
            };
            tensors[index] = match self.number(call, *value)? {
                Some(number) => number,
                None => self.arranged(*value, &Layout::ordered(own, &order), std::array::from_fn(extent))?,
            };
        }
        let y = apply(self, tensors)?;
        self.storage(y, Layout::ordered(&shape, &order))
    }

    /// An operand as a scalar, if it is one constant number.
    fn number(&mut self, call: &Call, value: ValueId) -> Result<Option<ValueId>> {
        let Some(tensor) = call.function.constant(value).filter(|tensor| tensor.count() == 1) else {
            return Ok(None);
        };
        let number = match call.op.kind {
            OpKind::RealDiv | OpKind::FloorDiv => {
                crate::fp16::to_fp16(&tensor.cast(DType::Fp32))?.to_f64()[0]
            }
            _ => self.analysis.operand_number(call, tensor.to_f64()[0])?,
        };
        Ok(Some(self.scalar(number)))
    }
}

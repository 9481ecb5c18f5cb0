//! Ops that treat each position of a folded axis alone.

use anekit_mil::ops::compressed::Affine;
use anekit_mil::ops::{Call, reduction};
use anekit_mil::{Arg, OpKind, Result, ValueId, args};

use super::Folder;
use super::rows::Folded;

/// Whether a tail of zeros, or of anything, in this operand could give a NaN or an infinity, which no mask would clear.
fn needs_ones(kind: OpKind, operand: &str) -> bool {
    match kind {
        OpKind::RealDiv | OpKind::FloorDiv | OpKind::Mod => operand == "y",
        OpKind::Log | OpKind::Sqrt | OpKind::Rsqrt | OpKind::Inverse | OpKind::Pow => operand == "x",
        _ => false,
    }
}

/// The same for ops that are safe at 0.
fn needs_zeros(kind: OpKind) -> bool {
    use OpKind::{Acos, Asin, Atanh, Cosh, Exp, Exp2, Sinh};
    matches!(kind, Exp | Exp2 | Sinh | Cosh | Asin | Acos | Atanh)
}

impl Folder<'_> {
    pub(super) fn elementwise(&mut self, call: &Call) -> Result<bool> {
        let result = call.result_type();
        // Operands broadcast, so their axes are counted from the end.
        let lacking = |value: ValueId| result.rank().saturating_sub(call.function.ty(value).rank());
        let Some(axis) =
            call.op.operands().find_map(|operand| Some(self.long_axis(operand)? + lacking(operand)))
        else {
            return Ok(false);
        };
        let own_axis = |value: ValueId| axis.checked_sub(lacking(value));
        let varies =
            |value: ValueId| own_axis(value).is_some_and(|axis| call.function.ty(value).shape[axis] > 1);
        let signals = |value: ValueId| match self.folded.get(&value) {
            Some(folded) if Some(folded.axis) == own_axis(value) => folded.signals,
            _ => 1,
        };
        let counts: Vec<_> = call.op.operands().filter(|&operand| varies(operand)).map(signals).collect();
        let is_exact = call
            .op
            .operands()
            .all(|operand| !varies(operand) || !call.function.ty(operand).dtype.is_integer());
        if counts.iter().any(|&count| count != counts[0]) || (!is_exact && call.op.kind != OpKind::Cast) {
            return Ok(false);
        }
        let is_whole_power = call.op.kind == OpKind::Pow
            && call
                .numbers("y")
                .is_ok_and(|powers| powers.iter().all(|&power| power >= 0.0 && power.fract() == 0.0));

        let mut args = Vec::new();
        for (name, values) in &call.op.args {
            let value = values[0];
            let operand = match own_axis(value) {
                Some(axis) if varies(value) => {
                    let x = self.rows(value, axis)?;
                    if needs_ones(call.op.kind, name) && !is_whole_power {
                        self.with_ones(x)?.rows
                    } else if needs_zeros(call.op.kind) {
                        self.clear(x)?.rows
                    } else {
                        x.rows
                    }
                }
                own_axis => {
                    self.make_whole(value)?;
                    own_axis.map_or(Ok(value), |axis| self.editor.regroup_axes(value, axis, 1, &[1, 1]))?
                }
            };
            args.push((name.as_str(), Arg::from(operand)));
        }
        let rows = self.editor.like(call.op, args)?;
        self.define(call, rows, axis, counts[0])
    }

    /// The rows of an operand, if it has a long axis that is none of `axes`.
    pub(super) fn across(&mut self, call: &Call, operand: &str, axes: &[usize]) -> Result<Option<Folded>> {
        let x = call.id(operand)?;
        let Some(axis) = self.long_axis(x).filter(|axis| !axes.contains(axis)) else { return Ok(None) };
        for other in call.op.operands().filter(|&other| other != x) {
            self.make_whole(other)?;
        }
        self.rows(x, axis).map(Some)
    }

    pub(super) fn quantization(&mut self, call: &Call) -> Result<bool> {
        let Ok(Affine { axis, .. }) = Affine::of(call, "input") else { return Ok(false) };
        let Some(x) = self.across(call, "input", axis.as_slice())? else { return Ok(false) };
        let rows =
            self.editor.like(call.op, args![input = x.rows, axis = axis.map(|axis| x.axes(&[axis])[0])])?;
        self.define(call, rows, x.axis, x.signals)
    }

    pub(super) fn linear(&mut self, call: &Call) -> Result<bool> {
        let Some(x) = self.across(call, "x", &[call.ty("x")?.rank() - 1])? else { return Ok(false) };
        let rows = self.editor.like(call.op, args![x = x.rows])?;
        self.define(call, rows, x.axis, x.signals)
    }

    pub(super) fn softmax(&mut self, call: &Call) -> Result<bool> {
        let axes = [reduction::softmax_axis(call)?];
        let Some(x) = self.across(call, "x", &axes)? else { return Ok(false) };
        let rows = self.editor.like(call.op, args![x = x.rows, axis = x.axes(&axes)[0]])?;
        self.define(call, rows, x.axis, x.signals)
    }
}

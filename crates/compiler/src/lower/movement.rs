//! Transposes, slices and joins.

use anekit_mil::ops::{Call, layout};
use anekit_mil::{Result, args, ensure};

use super::Lowerer;
use super::forms::{Form, lanes, rank_four};
use crate::rules::SLICE_SATURATION;

impl Lowerer<'_, '_> {
    pub(super) fn transpose(&mut self, call: &Call) -> Result<Form> {
        let order = layout::permutation(call)?;
        ensure!(order.len() <= 4, "the proven forms have at most 4 axes");
        let added = 4 - order.len();
        let perm: Vec<_> = (0..added).chain(order.iter().map(|axis| axis + added)).collect();
        let (source, [items, planes, rows, columns]) = (call.id("x")?, rank_four(&call.ty("x")?.shape)?);
        // A channel-first matrix is already its own transpose, and the other way round.
        if perm == [0, 1, 3, 2] && items * planes == 1 {
            if self.natural_rows(source)? == Some(rows) {
                let padded = self.channels(source, rows)?;
                return Ok(Form::Plain(self.narrow(padded, 3, 0, rows)?));
            } else if lanes(columns) == columns {
                return Ok(Form::channels(columns, self.plain_as(source, [1, rows, 1, columns])?));
            }
        }
        let x = self.plain(source)?;
        Ok(Form::Plain(self.emit("transpose", args![x = x, perm = &perm[..]])?))
    }

    pub(super) fn slice(&mut self, call: &Call) -> Result<Form> {
        let (source, ty, spans) = (call.id("x")?, call.ty("x")?, layout::spans(call)?);
        ensure!(spans.iter().all(|span| span.step == 1 || span.length == 1), "it has a stride");
        if let Some((last, outer)) = spans.split_last()
            && outer.iter().zip(&ty.shape).all(|(span, &extent)| span.length == extent)
            && self.natural_rows(source)? == Some(ty.rows())
        {
            let x = self.channels(source, ty.rows())?;
            return Ok(Form::channels(ty.rows(), self.narrow(x, 1, last.start, last.length)?));
        }
        let mut x = self.plain(source)?;
        for (axis, span) in (0..4).rev().zip(spans.iter().rev()) {
            if axis == 3 && span.start > 0 && SLICE_SATURATION.applies_to(self.knowledge.options.chip) {
                x = self.swap(x, self.shape(x))?;
                x = self.narrow(x, 2, span.start, span.length)?;
                x = self.swap(x, self.shape(x))?;
            } else {
                x = self.narrow(x, axis, span.start, span.length)?;
            }
        }
        Ok(Form::Plain(x))
    }

    pub(super) fn concat(&mut self, call: &Call) -> Result<Form> {
        ensure!(!call.flag("interleave")?, "it interleaves");
        let (parts, result) = (call.op.list("values"), call.result_type());
        let from_end = result.rank() - layout::concat_axis(call)?;
        ensure!(from_end <= 4, "the proven forms have at most 4 axes");
        if from_end == 1 && self.natural_rows(parts[0])? == Some(result.rows()) {
            let parts =
                parts.iter().map(|&part| self.channels(part, result.rows())).collect::<Result<Vec<_>>>()?;
            return Ok(Form::channels(result.rows(), self.join(&parts, 1)?));
        }
        let parts = parts.iter().map(|&part| self.plain(part)).collect::<Result<Vec<_>>>()?;
        Ok(Form::Plain(self.join(&parts, 4 - from_end)?))
    }
}

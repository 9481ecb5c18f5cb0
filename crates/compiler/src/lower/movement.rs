//! Ops that move elements: transposes, slices, joins, tiles and padding.

use anekit_mil::ops::movement::Pad;
use anekit_mil::ops::{Call, layout};
use anekit_mil::{Result, ValueId, ensure, shape};

use super::Lowerer;
use super::axes::Placed;
use super::layout::{Layout, engine_shape, permuted};
use super::storage::Storage;

impl Lowerer<'_, '_> {
    /// Only notes the new order. The elements move when an op needs them to, which often none does.
    pub(super) fn transpose(&mut self, call: &Call) -> Result<Storage> {
        let source = call.id("x")?;
        let shape = &call.ty("x")?.shape;
        let permutation = layout::permutation(call)?;
        let mut x = self.stored(source)?;
        let present = self.layout(source)?;
        let transposed = match present.transposed(shape, &permutation) {
            Some(transposed) => transposed,
            None => {
                let plain = Layout::plain(call.result_type().count());
                x = self.rearrange(x, &present, &plain)?;
                plain.transposed(shape, &permutation).expect("a plain value has every shape")
            }
        };
        self.storage(x, transposed)
    }

    /// The elements of `value` at the given indices, for the axes that have any.
    fn select_indices(&mut self, value: ValueId, choices: Vec<(usize, Vec<usize>)>) -> Result<Storage> {
        let ty = self.source().ty(value);
        if let [(axis, indices)] = &choices[..]
            && axis + 1 == ty.rank()
            && self.natural_rows(value)? == Some(ty.rows())
        {
            let x = self.channels(value, ty.rows())?;
            return Ok(Storage::channels(ty.rows(), self.pick(x, 1, indices)?));
        }
        let mut x = self.placed(value, &ty.shape)?;
        for (axis, indices) in choices {
            x = self.take(x, axis, &indices)?;
        }
        self.storage_of(x)
    }

    pub(super) fn slice(&mut self, call: &Call) -> Result<Storage> {
        let shape = &call.ty("x")?.shape;
        let spans = layout::spans(call)?;
        let indices = |span: &layout::Span| {
            (0..span.length).map(|place| span.start.wrapping_add_signed(span.step * place as isize)).collect()
        };
        let changed =
            spans.iter().enumerate().filter(|(axis, span)| span.length < shape[*axis] || span.step < 0);
        self.select_indices(call.id("x")?, changed.map(|(axis, span)| (axis, indices(span))).collect())
    }

    pub(super) fn gather(&mut self, call: &Call) -> Result<Storage> {
        let is_fixed = call.function.constant(call.id("indices")?).is_some();
        ensure!(is_fixed && call.integer_or("batch_dims", 0)? == 0, "the engine has no gather");
        let axis = shape::axis(call.integer_or("axis", 0)?, call.ty("x")?.rank())?;
        let extent = call.ty("x")?.shape[axis] as i64;
        let indices = call.integers("indices")?;
        ensure!(indices.iter().all(|index| (-extent..extent).contains(index)), "an index is out of range");
        self.repaired("R-OP", "its indices are constants, so it is made of slices");
        let indices = indices.into_iter().map(|index| index.rem_euclid(extent) as usize).collect();
        self.select_indices(call.id("x")?, vec![(axis, indices)])
    }

    pub(super) fn tile(&mut self, call: &Call) -> Result<Storage> {
        self.repaired("R-TILE", "it is a concat of copies");
        let shape = &call.result_type().shape;
        let x = self.placed(call.id("x")?, &shape::with_rank(&call.ty("x")?.shape, shape.len()))?;
        let tiled = self.tiled(x, shape)?;
        self.storage_of(tiled)
    }

    pub(super) fn concat(&mut self, call: &Call) -> Result<Storage> {
        let parts = call.op.list("values");
        let result = call.result_type();
        let mut axis = layout::concat_axis(call)?;
        let mut shape = result.shape.clone();
        // Interleaving joins the parts on a new axis after the given one.
        let interleaves = call.flag("interleave")?;
        if interleaves {
            shape.splice(axis..=axis, [shape[axis] / parts.len(), parts.len()]);
            axis += 1;
        }
        let count = |part: ValueId| call.function.ty(part).count();
        let parts: Vec<_> = parts.iter().copied().filter(|&part| count(part) > 0).collect();
        let lead = *parts
            .iter()
            .rev()
            .max_by_key(|&&part| (!self.analysis.is_baked(part), count(part)))
            .expect("it is not empty");
        if !interleaves && axis + 1 == shape.len() && self.natural_rows(lead)? == Some(result.rows()) {
            let parts =
                parts.iter().map(|&part| self.channels(part, result.rows())).collect::<Result<Vec<_>>>()?;
            return Ok(Storage::channels(result.rows(), self.join(&parts, 1)?));
        }
        let shape_of = |part| {
            let mut own = shape.clone();
            own[axis] = count(part) / (result.count() / shape[axis]);
            own
        };
        let placed = self.placed(lead, &shape_of(lead))?;
        let (tensor, along) = self.expose_to_copy(&placed, axis)?;
        let mut tensors = Vec::new();
        for &part in &parts {
            let own = shape_of(part);
            let mut stored = self.shape(tensor);
            stored[along] = own[axis];
            tensors.push(self.arranged(part, &Layout::ordered(&own, &placed.order), stored)?);
        }
        let joined = self.join(&tensors, along)?;
        self.storage_of(placed.with(joined, axis, shape[axis]))
    }

    pub(super) fn pad(&mut self, call: &Call) -> Result<Storage> {
        let shape = &call.ty("x")?.shape;
        let pad = Pad::of(call)?;
        self.repaired("R-PAD", "its margins are joined on");
        let mut x = self.placed(call.id("x")?, shape)?;
        for (axis, &margins) in pad.margins.iter().enumerate().filter(|(_, margins)| **margins != [0, 0]) {
            x = match pad.sources(axis, shape[axis]).collect::<Option<Vec<_>>>() {
                Some(indices) => self.take(x, axis, &indices)?,
                None => {
                    let (tensor, along) = self.expose(&x, axis)?;
                    let padded =
                        self.margins(tensor, along, margins, self.analysis.operand_number(call, pad.value)?)?;
                    x.with(padded, axis, call.result_type().shape[axis])
                }
            };
        }
        self.storage_of(x)
    }

    /// Joins the update with what lies round it, one axis at a time.
    pub(super) fn slice_update(&mut self, call: &Call) -> Result<Storage> {
        let shape = &call.ty("x")?.shape;
        let spans = layout::spans(call)?;
        ensure!(
            spans.iter().all(|span| span.step == 1 || span.length == 1),
            "the engine has no strided update"
        );
        self.repaired("R-OP", "it is made of slices and joins");
        let lengths: Vec<_> = spans.iter().map(|span| span.length).collect();
        let mut whole = self.placed(call.id("x")?, shape)?;
        // Each frame is the last with one more axis cut down to the update's extent.
        let mut frames = Vec::new();
        for (axis, span) in spans.iter().enumerate().filter(|(axis, span)| span.length < shape[*axis]) {
            frames.push((axis, span, whole.clone()));
            whole = self.take(whole, axis, &(span.start..span.start + span.length).collect::<Vec<_>>())?;
        }
        let stored = engine_shape(&permuted(&lengths, &whole.order));
        let mut updated =
            Placed { tensor: self.arranged(call.id("update")?, &whole.layout(), stored)?, ..whole };
        for (axis, span, frame) in frames.into_iter().rev() {
            let (tensor, along) = self.expose(&frame, axis)?;
            let mut stored = self.shape(tensor);
            let end = span.start + span.length;
            stored[along] = span.length;
            let mut parts = vec![self.reshape(updated.tensor, stored)?];
            if span.start > 0 {
                parts.insert(0, self.cut(tensor, along, 0, span.start)?);
            }
            if end < shape[axis] {
                parts.push(self.cut(tensor, along, end, shape[axis] - end)?);
            }
            updated = Placed { tensor: self.join(&parts, along)?, ..frame };
        }
        self.storage_of(updated)
    }
}

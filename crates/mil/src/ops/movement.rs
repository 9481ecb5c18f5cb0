//! Ops that repeat, mask or overwrite elements.

use super::layout::{self, Span};
use super::{Call, OpDef, attribute, option, tensor};
use crate::{Result, Tensor, TensorType, bail, ensure, shape};

pub(super) const PAD: OpDef =
    OpDef::new(&[tensor("x"), attribute("pad"), option("mode"), option("constant_val")], pad_type, pad);

pub(super) const TILE: OpDef = OpDef::new(&[tensor("x"), attribute("reps")], tile_type, tile);

pub(super) const SLIDING_WINDOWS: OpDef = OpDef::new(
    &[tensor("x"), attribute("axis"), attribute("size"), option("stride")],
    |call| Ok(vec![call.ty("x")?.with_shape(windows(call)?.0)]),
    |call| {
        let (shape, strides) = windows(call)?;
        Ok(vec![call.tensor("x")?.strided(&shape, 0, &strides)])
    },
);

pub(super) const BAND_PART: OpDef =
    OpDef::new(&[tensor("x"), option("lower"), option("upper")], band_type, band);

pub(super) const REVERSE_SEQUENCE: OpDef = OpDef::new(
    &[tensor("x"), tensor("lengths"), option("seq_axis"), option("batch_axis")],
    |call| sequence_axes(call).and(Ok(vec![call.ty("x")?.clone()])),
    reverse_sequence,
);

pub(super) const SLICE_UPDATE: OpDef = OpDef::new(
    &[
        tensor("x"),
        tensor("update"),
        attribute("begin"),
        attribute("end"),
        option("stride"),
        option("begin_mask"),
        option("end_mask"),
        option("squeeze_mask"),
    ],
    update_type,
    update,
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PadMode {
    Constant,
    /// Mirrors the inside, without repeating the edge.
    Reflect,
    Replicate,
}

pub struct Pad {
    /// The elements added before and after, for every axis.
    pub margins: Vec<[usize; 2]>,
    pub mode: PadMode,
    /// What [`PadMode::Constant`] fills with.
    pub value: f64,
}

impl Pad {
    pub fn of(call: &Call) -> Result<Self> {
        let shape = &call.ty("x")?.shape;
        let listed = call.integers("pad")?;
        ensure!(
            listed.len().is_multiple_of(2)
                && listed.len() <= 2 * shape.len()
                && listed.iter().all(|&margin| margin >= 0),
            "`pad` must hold two counts, not negative, for each of the last axes of {shape:?}, but is {listed:?}"
        );
        let mut margins = vec![[0, 0]; shape.len() - listed.len() / 2];
        margins.extend(listed.as_chunks::<2>().0.iter().map(|pair| pair.map(|margin| margin as usize)));
        let mode = match call.text_or("mode", "constant")? {
            "constant" => PadMode::Constant,
            "reflect" => PadMode::Reflect,
            "replicate" => PadMode::Replicate,
            other => bail!("the mode must be constant, reflect or replicate, not {other:?}"),
        };
        let has_source = |(margins, &extent): (&[usize; 2], &usize)| extent > 0 || *margins == [0, 0];
        ensure!(
            mode == PadMode::Constant || margins.iter().zip(shape).all(has_source),
            "an empty axis of {shape:?} has nothing to pad with"
        );
        Ok(Self { margins, mode, value: call.number_or("constant_val", 0.0)? })
    }

    /// For each position of a padded axis, the position that it copies, or `None` for the constant.
    pub fn sources(&self, axis: usize, extent: usize) -> impl Iterator<Item = Option<usize>> {
        let [before, after] = self.margins[axis].map(|margin| margin as i64);
        let extent = extent as i64;
        let mode = self.mode;
        (-before..extent + after).map(move |at| match mode {
            PadMode::Constant => (0..extent).contains(&at).then_some(at as usize),
            PadMode::Replicate => Some(at.clamp(0, extent - 1) as usize),
            PadMode::Reflect => Some(reflect(at, extent)),
        })
    }
}

/// Mirrors a position into `0..extent` about the first and last elements.
pub(super) fn reflect(at: i64, extent: i64) -> usize {
    let period = (2 * extent - 2).max(1);
    let phase = at.rem_euclid(period);
    phase.min(period - phase) as usize
}

fn pad_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    let padded =
        x.shape.iter().zip(Pad::of(call)?.margins).map(|(extent, [before, after])| before + extent + after);
    Ok(vec![x.with_shape(padded.collect::<Vec<_>>())])
}

fn pad(call: &Call) -> Result<Vec<Tensor>> {
    let pad = Pad::of(call)?;
    let mut x = call.tensor("x")?.clone();
    let filler = if call.has("constant_val") {
        call.tensor("constant_val")?.cast(x.dtype()).reshape([])
    } else {
        Tensor::zeros(x.ty().with_shape([]))
    };
    for (axis, &margins) in pad.margins.iter().enumerate().filter(|(_, margins)| **margins != [0, 0]) {
        let (outer, extent, run) = shape::around(x.shape(), axis);
        let with_extent = |extent| [&x.shape()[..axis], &[extent], &x.shape()[axis + 1..]].concat();
        x = if pad.mode == PadMode::Constant {
            let [before, after] = margins.map(|margin| filler.broadcast_to(&with_extent(margin)));
            Tensor::concat(&[before, x.clone(), after], axis)
        } else {
            let rows: Vec<_> = pad.sources(axis, extent).flatten().collect();
            let starts =
                (0..outer).flat_map(|outer| rows.iter().map(move |row| (outer * extent + row) * run));
            x.take_runs(&with_extent(rows.len()), starts, run)
        };
    }
    Ok(vec![x])
}

/// How often `tile` repeats each axis.
pub fn repeats(call: &Call) -> Result<Vec<usize>> {
    let reps = call.integers_or("reps", vec![1; call.ty("x")?.rank()])?;
    ensure!(reps.iter().all(|&count| count >= 0), "`reps` cannot be negative, but is {reps:?}");
    Ok(reps.into_iter().map(|count| count as usize).collect())
}

fn tile_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    Ok(vec![x.with_shape(
        x.shape.iter().zip(repeats(call)?).map(|(extent, count)| extent * count).collect::<Vec<_>>(),
    )])
}

fn tile(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?;
    let extents: Vec<_> =
        repeats(call)?.into_iter().zip(x.shape()).flat_map(|(count, &extent)| [count, extent]).collect();
    let strides: Vec<_> = shape::strides(x.shape()).into_iter().flat_map(|stride| [0, stride]).collect();
    Ok(vec![x.strided(&extents, 0, &strides).reshape(call.result_type().shape.clone())])
}

/// The result of `sliding_windows` as a view of `x`.
fn windows(call: &Call) -> Result<(Vec<usize>, Vec<isize>)> {
    let mut shape = call.ty("x")?.shape.clone();
    let axis = call.axis_or("axis", 0, "x")?;
    let size = call.positive_or("size", 1)?;
    let step = call.positive_or("stride", 1)?;
    ensure!(size <= shape[axis], "a window of {size} does not fit axis {axis} of {shape:?}");
    let mut strides = shape::strides(&shape);
    strides.insert(axis, strides[axis] * step as isize);
    shape.splice(axis..=axis, [(shape[axis] - size) / step + 1, size]);
    Ok((shape, strides))
}

fn band_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    ensure!(x.rank() >= 2, "`x` needs at least 2 axes, but is {:?}", x.shape);
    Ok(vec![x.clone()])
}

fn band(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?;
    let lower = call.integer_or("lower", -1)?;
    let upper = call.integer_or("upper", -1)?;
    let rows = x.shape()[x.ty().rank() - 2];
    let columns = x.ty().width();
    let source = |at: usize| {
        let below = (at / columns % rows) as i64 - (at % columns) as i64;
        if (lower < 0 || below <= lower) && (upper < 0 || -below <= upper) { at } else { x.count() }
    };
    Ok(vec![
        Tensor::end_to_end(x, &Tensor::zeros(x.ty().with_shape([])))
            .take(x.shape(), (0..x.count()).map(source)),
    ])
}

fn sequence_axes(call: &Call) -> Result<(usize, usize)> {
    let sequence = call.axis_or("seq_axis", 0, "x")?;
    let batch = call.axis_or("batch_axis", 0, "x")?;
    ensure!(sequence != batch, "`seq_axis` and `batch_axis` are both {batch}");
    let lengths = call.ty("lengths")?;
    let count = call.ty("x")?.shape[batch];
    ensure!(
        lengths.dtype.is_integer() && lengths.shape == [count],
        "`lengths` must be {count} integers, not {lengths}"
    );
    Ok((sequence, batch))
}

fn reverse_sequence(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?;
    let lengths = call.integers("lengths")?;
    let (sequence, batch) = sequence_axes(call)?;
    let (_, steps, step) = shape::around(x.shape(), sequence);
    let (_, items, item) = shape::around(x.shape(), batch);
    ensure!(
        lengths.iter().all(|length| (0..=steps as i64).contains(length)),
        "`lengths` must be from 0 to {steps}"
    );
    let source = |at: usize| {
        let position = at / step % steps;
        let length = lengths[at / item % items] as usize;
        if position < length { at - position * step + (length - 1 - position) * step } else { at }
    };
    Ok(vec![x.take(x.shape(), (0..x.count()).map(source))])
}

fn update_type(call: &Call) -> Result<Vec<TensorType>> {
    let slice = layout::slice_type(call)?.remove(0);
    let update = call.ty("update")?;
    ensure!(slice == *update, "the slice is {slice}, but `update` is {update}");
    Ok(vec![call.ty("x")?.clone()])
}

fn update(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?;
    let update = call.tensor("update")?;
    let (lengths, start, steps) = Span::view(&layout::spans(call)?, x.shape());
    let mut sources: Vec<_> = (0..x.count()).collect();
    for at in 0..update.count() {
        sources[start.wrapping_add_signed(shape::offset(at, &lengths, &steps))] = x.count() + at;
    }
    Ok(vec![Tensor::end_to_end(x, update).take(x.shape(), sources)])
}

//! Layout ops that are decomposed into reshapes, transposes, slices and joins.

use super::decomposition::Decomposer;
use super::{OpDef, Role, attribute, option, param, reduction, tensor};
use crate::{OpKind, Result, ValueId, args, bail, ensure, shape};

/// The most results that a `split` may have.
const MAX_PARTS: usize = 1 << 16;

pub(super) const SPLIT: OpDef =
    OpDef::composite(&[tensor("x"), option("num_splits"), option("split_sizes"), attribute("axis")], split);

pub(super) const STACK: OpDef =
    OpDef::composite(&[param("values", Role::Variadic), attribute("axis")], stack);

pub(super) const REVERSE: OpDef = OpDef::composite(&[tensor("x"), option("axes")], reverse);

pub(super) const FLATTEN2D: OpDef = OpDef::composite(&[tensor("x"), option("axis")], |s| {
    let x = s.get("x")?;
    let axis = s.call.integer_or("axis", 1)?;
    let dims = s.shape(x);
    let axis = if axis == dims.len() as i64 { dims.len() } else { shape::axis(axis, dims.len())? };
    Ok(vec![s.reshape(x, &[dims[..axis].iter().product(), dims[axis..].iter().product()])?])
});

pub(super) const RESHAPE_LIKE: OpDef = OpDef::composite(
    &[
        tensor("x"),
        param("ref_tensors", Role::Variadic),
        param("begins", Role::Variadic),
        param("ends", Role::Variadic),
        param("end_masks", Role::Variadic),
    ],
    reshape_like,
);

pub(super) const PIXEL_SHUFFLE: OpDef =
    OpDef::composite(&[tensor("x"), attribute("upscale_factor")], |s| spread(s, "upscale_factor", false));

pub(super) const DEPTH_TO_SPACE: OpDef =
    OpDef::composite(&[tensor("x"), attribute("block_size")], |s| spread(s, "block_size", true));

pub(super) const PIXEL_UNSHUFFLE: OpDef =
    OpDef::composite(&[tensor("x"), attribute("downscale_factor")], |s| {
        gather_blocks(s, "downscale_factor", false)
    });

pub(super) const SPACE_TO_DEPTH: OpDef =
    OpDef::composite(&[tensor("x"), attribute("block_size")], |s| gather_blocks(s, "block_size", true));

pub(super) const SPACE_TO_BATCH: OpDef =
    OpDef::composite(&[tensor("x"), attribute("block_shape"), attribute("paddings")], space_to_batch);

pub(super) const BATCH_TO_SPACE: OpDef =
    OpDef::composite(&[tensor("x"), attribute("block_shape"), attribute("crops")], batch_to_space);

fn split(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let x = s.get("x")?;
    let axis = s.call.axis_or("axis", 0, "x")?;
    let extent = s.shape(x)[axis];
    ensure!(call.has("num_splits") || call.has("split_sizes"), "needs `num_splits` or `split_sizes`");
    let listed = call.has("split_sizes").then(|| call.integers("split_sizes")).transpose()?;
    let count = call.positive_or("num_splits", listed.as_ref().map_or(1, Vec::len))?;
    ensure!(count <= MAX_PARTS, "cannot split into {count} parts; the limit is {MAX_PARTS}");
    let sizes = listed.unwrap_or_else(|| vec![(extent / count) as i64; count]);
    ensure!(
        sizes.len() == count
            && sizes.iter().all(|&size| size >= 0)
            && sizes.iter().sum::<i64>() == extent as i64,
        "cannot split the {extent} elements of axis {axis} into these {count} parts: {:?}",
        &sizes[..sizes.len().min(16)]
    );
    let mut end = 0;
    let mut part = |size: usize| {
        end += size;
        s.narrow(x, axis, end - size, size)
    };
    sizes.into_iter().map(|size| part(size as usize)).collect()
}

fn stack(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let first = s.call.ty("values")?;
    let parts = s.list("values")?;
    let axis = shape::axis(s.call.integer_or("axis", 0)?, first.rank() + 1)?;
    let widen = |part| {
        ensure!(s.shape(part) == first.shape, "cannot stack {:?} and {:?}", first.shape, s.shape(part));
        s.op(OpKind::ExpandDims, args![x = part, axes = [axis]])
    };
    let parts = parts.into_iter().map(widen).collect::<Result<_>>()?;
    Ok(vec![s.concat(parts, axis)?])
}

fn reverse(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let x = s.get("x")?;
    let axes = reduction::axes(&s.call)?;
    let per_axis = |reversed: i32, kept: i32| -> Vec<i32> {
        (0..s.shape(x).len()).map(|axis| if axes.contains(&axis) { reversed } else { kept }).collect()
    };
    let begin = per_axis(-1, 0);
    let end = per_axis(i32::MIN, i32::MAX);
    let stride = per_axis(-1, 1);
    Ok(vec![
        s.op(OpKind::SliceByIndex, args![x = x, begin = &begin[..], end = &end[..], stride = &stride[..]])?,
    ])
}

fn reshape_like(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let mut wanted = Vec::new();
    for (index, &reference) in call.op.list("ref_tensors").iter().enumerate() {
        let entry = |name| match call.op.list(name).get(index).map(|&id| call.value(id)).transpose()? {
            Some(number) if number.count() == 1 => Ok(number.to_f64()[0] as i64),
            _ => bail!("`{name}` needs one number for each of `ref_tensors`"),
        };
        let dims = &call.function.ty(reference).shape;
        let rank = dims.len() as i64;
        let position = |at: i64| if at < 0 { at.saturating_add(rank) } else { at }.clamp(0, rank) as usize;
        let end: Result<i64> = if entry("end_masks")? != 0 { Ok(rank) } else { entry("ends") };
        wanted.extend(dims.get(position(entry("begins")?)..position(end?)).unwrap_or_default());
    }
    let x = s.get("x")?;
    Ok(vec![s.reshape(x, &wanted)?])
}

fn image(s: &mut Decomposer) -> Result<(ValueId, [usize; 4])> {
    let x = s.get("x")?;
    match s.shape(x).try_into() {
        Ok(shape) => Ok((x, shape)),
        Err(shape) => bail!("`x` must be [batch, channels, height, width], not {shape:?}"),
    }
}

/// Moves channels into square blocks of pixels. Every step has at most five axes, as the engine needs.
fn spread(s: &mut Decomposer, name: &str, blocks_outermost: bool) -> Result<Vec<ValueId>> {
    let (mut x, shape @ [batch, all, height, width]) = image(s)?;
    let side = s.call.positive_or(name, 1)?;
    let channels = all / (side * side);
    ensure!(
        channels * side * side == all,
        "the {all} channels of {shape:?} do not make blocks of {side} by {side}"
    );
    if blocks_outermost {
        x = s.shuffle(x, &[batch, side * side, channels, height * width], &[0, 2, 1, 3], &shape)?;
    }
    let result = [batch, channels, height * side, width * side];
    Ok(vec![s.shuffle(x, &[batch * channels, side, side, height, width], &[0, 3, 1, 4, 2], &result)?])
}

/// The inverse of [`spread`].
fn gather_blocks(s: &mut Decomposer, name: &str, blocks_outermost: bool) -> Result<Vec<ValueId>> {
    let (x, shape @ [batch, channels, ..]) = image(s)?;
    let side = s.call.positive_or(name, 1)?;
    let height = shape[2] / side;
    let width = shape[3] / side;
    ensure!(
        shape[2..] == [height * side, width * side],
        "{shape:?} does not divide into blocks of {side} by {side}"
    );
    let result = [batch, shape::checked_count(&[channels, side, side])?, height, width];
    let mut x = s.shuffle(x, &[batch * channels, height, side, width, side], &[0, 2, 4, 1, 3], &result)?;
    if blocks_outermost {
        x = s.shuffle(x, &[batch, channels, side * side, height * width], &[0, 2, 1, 3], &result)?;
    }
    Ok(vec![x])
}

fn block_shape(s: &Decomposer) -> Result<[usize; 2]> {
    match s.call.integers("block_shape")?[..] {
        [down @ 1..=0xFFFF, across @ 1..=0xFFFF] => Ok([down as usize, across as usize]),
        ref other => bail!("`block_shape` must be two positive counts, not {other:?}"),
    }
}

fn space_to_batch(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let (x, [batch, channels, ..]) = image(s)?;
    let [down, across] = block_shape(s)?;
    s.call.integers_or("paddings", vec![0; 4])?;
    let margins = s.call.tensor("paddings")?.reshape([4]);
    let padded = s.op(OpKind::Pad, args![x = x, pad = margins])?;
    let shape = s.shape(padded);
    let height = shape[2] / down;
    let width = shape[3] / across;
    ensure!(
        shape[2..] == [height * down, width * across],
        "{shape:?} does not divide into blocks of {down} by {across}"
    );
    let result = [down * across * batch, channels, height, width];
    Ok(vec![s.shuffle(
        padded,
        &[batch * channels, height, down, width, across],
        &[2, 4, 0, 1, 3],
        &result,
    )?])
}

fn batch_to_space(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let (x, [all, channels, height, width]) = image(s)?;
    let [down, across] = block_shape(s)?;
    let batch = all / (down * across);
    ensure!(batch * down * across == all, "a batch of {all} does not make blocks of {down} by {across}");
    let result = [batch, channels, height * down, width * across];
    let whole = s.shuffle(x, &[down, across, batch * channels, height, width], &[2, 3, 0, 4, 1], &result)?;
    let crops: Vec<_> =
        s.call.integers_or("crops", vec![0; 4])?.into_iter().map(|crop| crop as i32).collect();
    Ok(vec![s.op(OpKind::Crop, args![x = whole, crop_height = &crops[..2], crop_width = &crops[2..]])?])
}

/// A slice whose position is only known at run time, as gathers. Its shape must not depend on that position.
pub(super) fn moving_slice(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let mut x = s.get("x")?;
    let begin = s.get("begin")?;
    let rank = s.shape(x).len();
    ensure!(s.dtype(begin).is_integer() && s.shape(begin) == [rank], "`begin` must be {rank} integers");
    let sizes = call.integers_or("size", vec![0; rank])?;
    for (axis, size) in sizes.into_iter().enumerate() {
        let extent = s.shape(x)[axis];
        ensure!(
            (0..=extent as i64).contains(&size),
            "`size` must be from 0 to {extent} on axis {axis}, not {size}, when `begin` is not a constant"
        );
        if size as usize == extent {
            continue;
        }
        let [zero, one, count] = [0, 1, size].map(|number| s.scalar(s.dtype(begin), number as f64));
        let start = s.narrow(begin, 0, axis, 1)?;
        let offsets = s.op(OpKind::Range1d, args![start = zero, end = count, step = one])?;
        let indices = s.binary(OpKind::Add, offsets, start)?;
        x = s.op(OpKind::Gather, args![x = x, indices = indices, axis = axis])?;
    }
    Ok(vec![x])
}

//! Ops that move elements without changing them.

use super::{Call, OpDef, Role, attribute, decomposition, option, param, rearranging, tensor};
use crate::{DType, OpKind, Result, Tensor, TensorType, ensure, shape};

pub(super) const RESHAPE: OpDef = OpDef::new(&[tensor("x"), attribute("shape")], reshape_type, reshape);
pub(super) const EXPAND_DIMS: OpDef = OpDef::new(&[tensor("x"), attribute("axes")], expand_type, reshape);
pub(super) const SQUEEZE: OpDef = OpDef::new(&[tensor("x"), option("axes")], squeeze_type, reshape);

pub(super) const TRANSPOSE: OpDef = OpDef::new(&[tensor("x"), attribute("perm")], transpose_type, |call| {
    Ok(vec![call.tensor("x")?.permute(&permutation(call)?)])
});

pub(super) const SLICE_BY_SIZE: OpDef = OpDef::new(
    &[tensor("x"), tensor("begin"), attribute("size")],
    |call| if is_moving(call) { decomposition::types(call) } else { slice_type(call) },
    slice,
)
.decomposed_when(is_moving, rearranging::moving_slice);

pub(super) const SLICE_BY_INDEX: OpDef = OpDef::new(
    &[
        tensor("x"),
        attribute("begin"),
        attribute("end"),
        option("stride"),
        option("begin_mask"),
        option("end_mask"),
        option("squeeze_mask"),
    ],
    slice_type,
    slice,
);

pub(super) const CROP: OpDef =
    OpDef::new(&[tensor("x"), attribute("crop_height"), attribute("crop_width")], slice_type, slice);

pub(super) const CONCAT: OpDef = OpDef::new(
    &[param("values", Role::Variadic), attribute("axis"), option("interleave")],
    concat_type,
    concat,
);

fn is_moving(call: &Call) -> bool {
    call.op.arg("begin").is_some_and(|begin| call.function.constant(begin).is_none())
}

fn reshape(call: &Call) -> Result<Vec<Tensor>> {
    Ok(vec![call.tensor("x")?.reshape(call.result_type().shape.clone())])
}

fn reshape_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    let wanted = call.integers("shape")?;
    let mismatch =
        || crate::invalid!("cannot reshape {:?}, which has {} elements, to {wanted:?}", x.shape, x.count());
    // A 0 copies the dimension that is as far from the end, unless only a real 0 can keep `x` empty.
    let copied = |axis: usize| (axis + x.rank()).checked_sub(wanted.len()).map_or(1, |axis| x.shape[axis]);
    let stays_empty =
        (0..wanted.len()).any(|axis| wanted[axis] == -1 || wanted[axis] == 0 && copied(axis) == 0);
    let extent = |(axis, &dim): (usize, &i64)| match dim {
        0 if x.count() == 0 && !stays_empty => Ok(0),
        0 => Ok(copied(axis)),
        -1 => Ok(1),
        1.. => Ok(dim as usize),
        _ => Err(mismatch()),
    };
    let mut shape = wanted.iter().enumerate().map(extent).collect::<Result<Vec<_>>>()?;
    let known = shape::checked_count(&shape)?;
    match (0..wanted.len()).filter(|&axis| wanted[axis] == -1).collect::<Vec<_>>()[..] {
        [] => {}
        [free] if known > 0 => shape[free] = x.count() / known,
        _ => return Err(mismatch()),
    }
    if shape.iter().product::<usize>() == x.count() { Ok(vec![x.with_shape(shape)]) } else { Err(mismatch()) }
}

fn expand_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    let axes = call.integers("axes")?;
    ensure!(axes.len() <= shape::MAX_RANK, "too many axes");
    let mut axes = shape::axes(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    let mut shape = x.shape.clone();
    for axis in axes.into_iter() {
        shape.insert(axis, 1);
    }
    Ok(vec![x.with_shape(shape)])
}

fn squeeze_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    let axes = super::reduction::axes(call)?;
    let kept = (0..x.rank()).filter(|axis| x.shape[*axis] != 1 || !axes.contains(axis));
    Ok(vec![x.with_shape(kept.map(|axis| x.shape[axis]).collect::<Vec<_>>())])
}

pub fn permutation(call: &Call) -> Result<Vec<usize>> {
    let rank = call.ty("x")?.rank();
    shape::axes(&call.integers_or("perm", vec![0; rank])?, rank)
}

fn transpose_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    Ok(vec![x.with_shape(permutation(call)?.iter().map(|&axis| x.shape[axis]).collect::<Vec<_>>())])
}

/// What a slice keeps of one axis.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: usize,
    pub length: usize,
    pub step: isize,
    /// The axis is dropped from the result.
    pub squeezed: bool,
}

impl Span {
    /// A slice of a tensor of `shape` as a view: its extents, its first element and its strides.
    pub fn view(spans: &[Self], shape: &[usize]) -> (Vec<usize>, usize, Vec<isize>) {
        let strides = shape::strides(shape);
        let start = spans.iter().zip(&strides).map(|(span, &stride)| span.start * stride as usize).sum();
        let (lengths, steps) =
            spans.iter().zip(&strides).map(|(span, stride)| (span.length, span.step * stride)).unzip();
        (lengths, start, steps)
    }
}

/// The meaning of any of the slicing ops, axis by axis.
pub fn spans(call: &Call) -> Result<Vec<Span>> {
    let shape = &call.ty("x")?.shape;
    let rank = shape.len();
    let per_axis = |name, default| call.integers_or(name, vec![default; rank]);
    let window = |axis: usize, start: i64, length: i64| {
        let extent = shape[axis] as i64;
        ensure!(
            start >= 0 && length >= 0 && start + length <= extent,
            "cannot take {length} elements from position {start} on axis {axis} of {shape:?}"
        );
        Ok(Span { start: start as usize, length: length as usize, step: 1, squeezed: false })
    };
    let from_end = |axis: usize, index: i64| if index < 0 { index + shape[axis] as i64 } else { index };
    match call.op.kind {
        OpKind::SliceBySize => {
            let begin = per_axis("begin", 0)?;
            let size = per_axis("size", 0)?;
            let span = |axis| {
                let start = from_end(axis, begin[axis]);
                window(axis, start, if size[axis] == -1 { shape[axis] as i64 - start } else { size[axis] })
            };
            (0..rank).map(span).collect()
        }
        OpKind::Crop => {
            ensure!(rank >= 3, "`x` needs at least 3 axes, but is {shape:?}");
            let mut margins = vec![vec![0, 0]; rank - 2];
            margins.extend([
                call.integers_or("crop_height", vec![0, 0])?,
                call.integers_or("crop_width", vec![0, 0])?,
            ]);
            (0..rank)
                .map(|axis| {
                    window(axis, margins[axis][0], shape[axis] as i64 - margins[axis][0] - margins[axis][1])
                })
                .collect()
        }
        _ => {
            let begin = per_axis("begin", 0)?;
            let end = per_axis("end", 0)?;
            let stride = per_axis("stride", 1)?;
            let open_begin = per_axis("begin_mask", 0)?;
            let open_end = per_axis("end_mask", 0)?;
            let squeeze = per_axis("squeeze_mask", 0)?;
            let span = |axis: usize| {
                let extent = shape[axis] as i64;
                let step = stride[axis];
                if squeeze[axis] != 0 {
                    let start = if open_begin[axis] != 0 { 0 } else { from_end(axis, begin[axis]) };
                    return Ok(Span { squeezed: true, ..window(axis, start, 1)? });
                }
                ensure!(step != 0, "a stride cannot be 0");
                // As in Python: bounds are clamped, and a backward slice ends before index 0.
                let (first, last) = if step > 0 { (0, extent) } else { (extent - 1, -1) };
                let clamp = |index| from_end(axis, index).clamp(first.min(last), first.max(last));
                let start = if open_begin[axis] != 0 { first } else { clamp(begin[axis]) };
                let stop = if open_end[axis] != 0 { last } else { clamp(end[axis]) };
                let length =
                    (((stop - start) * step.signum()).max(0) as usize).div_ceil(step.unsigned_abs() as usize);
                Ok(Span { start: start.max(0) as usize, length, step: step as isize, squeezed: false })
            };
            (0..rank).map(span).collect()
        }
    }
}

pub(super) fn slice_type(call: &Call) -> Result<Vec<TensorType>> {
    let kept = spans(call)?.into_iter().filter(|span| !span.squeezed);
    Ok(vec![call.ty("x")?.with_shape(kept.map(|span| span.length).collect::<Vec<_>>())])
}

fn slice(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?;
    let (lengths, start, steps) = Span::view(&spans(call)?, x.shape());
    Ok(vec![x.strided(&lengths, start, &steps).reshape(call.result_type().shape.clone())])
}

pub fn concat_axis(call: &Call) -> Result<usize> {
    shape::axis(call.integer_or("axis", 0)?, call.ty("values")?.rank().max(1))
}

fn concat_type(call: &Call) -> Result<Vec<TensorType>> {
    // Scalars are joined as if they were vectors of one element.
    let as_vector = |ty: &TensorType| ty.with_shape(shape::with_rank(&ty.shape, 1));
    let first = as_vector(call.ty("values")?);
    let axis = concat_axis(call)?;
    let mut result = first.clone();
    for part in call.op.list("values")[1..].iter().map(|&part| as_vector(call.function.ty(part))) {
        let agree = |other: usize| other == axis || part.shape[other] == first.shape[other];
        ensure!(
            part.dtype == first.dtype && part.rank() == first.rank() && (0..first.rank()).all(agree),
            "cannot join {first} and {part} along axis {axis}"
        );
        ensure!(
            part == first || !call.flag("interleave")?,
            "interleaving needs equal shapes, not {first} and {part}"
        );
        result.shape[axis] += part.shape[axis];
    }
    Ok(vec![result])
}

fn concat(call: &Call) -> Result<Vec<Tensor>> {
    let as_vector = |&part| call.value(part).map(|part| part.reshape(shape::with_rank(part.shape(), 1)));
    let mut parts = call.op.list("values").iter().map(as_vector).collect::<Result<Vec<_>>>()?;
    // A computed fp16 value arrives as fp32, beside constants that are still fp16.
    if parts.iter().any(|part| part.dtype() != parts[0].dtype()) {
        parts = parts.iter().map(|part| part.cast(DType::Fp32)).collect();
    }
    let mut axis = concat_axis(call)?;
    if call.flag("interleave")? {
        let (before, along, after) = shape::around(parts[0].shape(), axis);
        parts = parts.iter().map(|part| part.reshape([before * along, after])).collect();
        axis = 1;
    }
    Ok(vec![Tensor::concat(&parts, axis).reshape(call.result_type().shape.clone())])
}

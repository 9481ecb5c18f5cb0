//! Ops that move elements without changing them.

use anekit_mil::{DType, OpKind, Result, args, bail, ensure, invalid, shape};

use super::{ANY, Definition, Node, Value, op, several};
use crate::onnx::tensors::extents;
use crate::onnx::value::concat;

pub const OPS: &[Definition] = &[
    op("Reshape", 2, "allowzero", reshape),
    op("Flatten", 1, "axis", |node| {
        let x = node.input(0)?;
        let axis = node.int("axis", 1)?;
        let shape = x.shape();
        let axis = if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? };
        x.reshape(&[shape[..axis].iter().product(), shape[axis..].iter().product()])
    }),
    op("Squeeze", 2, "axes", squeeze),
    op("Unsqueeze", 2, "axes", |node| {
        let x = node.input(0)?;
        let axes = node.required_list("axes", 1)?;
        ensure!(
            axes.len() <= shape::MAX_RANK,
            "it adds {} axes; the limit is {}",
            axes.len(),
            shape::MAX_RANK
        );
        let mut axes = shape::axes(&axes, x.rank() + axes.len())?;
        let mut shape = x.shape();
        axes.sort_unstable();
        for axis in axes.into_iter() {
            shape.insert(axis, 1);
        }
        x.reshape(&shape)
    }),
    op("Transpose", 1, "perm", |node| {
        let x = node.input(0)?;
        x.permute(
            &node
                .ints("perm")?
                .map_or_else(|| Ok((0..x.rank()).rev().collect()), |order| shape::axes(&order, x.rank()))?,
        )
    }),
    op("Concat", ANY, "axis", |node| {
        concat(&node.all_inputs()?, node.input(0)?.axis(node.required_int("axis")?)?)
    }),
    several("Split", 2, "axis num_outputs split", split),
    op("Slice", 5, "axes ends starts", slice),
    op("Expand", 2, "", |node| node.input(0)?.expand(&extents(&node.input(1)?.known_integers()?)?)),
    op("Tile", 2, "", |node| node.input(0)?.tile(&extents(&node.input(1)?.known_integers()?)?)),
    op("Pad", 4, "mode pads value", pad),
    op("CenterCropPad", 2, "axes", center),
    op("DepthToSpace", 1, "blocksize mode", |node| {
        let x = node.input(0)?;
        let size = node.count("blocksize", None)?;
        let [batch, channels, height, width] = x.dims()?;
        let depth = channels / (size * size);
        let blocks = match node.choice("mode", &["DCR", "CRD"])? {
            "DCR" => x.reshape(&[batch, size, size, depth, height, width])?.permute(&[0, 3, 4, 1, 5, 2])?,
            _ if x.dtype().is_float() => return x.apply(OpKind::PixelShuffle, args![upscale_factor = size]),
            _ => x.reshape(&[batch, depth, size, size, height, width])?.permute(&[0, 1, 4, 2, 5, 3])?,
        };
        blocks.reshape(&[batch, depth, height * size, width * size])
    }),
    op("SpaceToDepth", 1, "blocksize mode", |node| {
        let x = node.input(0)?;
        let size = node.count("blocksize", None)?;
        let [batch, channels, height, width] = x.dims()?;
        let order = if node.choice("mode", &["DCR", "CRD"])? == "DCR" {
            [0, 3, 5, 1, 2, 4]
        } else {
            [0, 1, 3, 5, 2, 4]
        };
        let blocks =
            x.reshape(&[batch, channels, height / size, size, width / size, size])?.permute(&order)?;
        blocks.reshape(&[batch, channels * size * size, height / size, width / size])
    }),
    op("Trilu", 2, "upper", |node| {
        let x = node.input(0)?;
        let last = x.shape_from_rank(2)?.len() - 1;
        let above = x.positions(last, DType::Int64)?.sub(x.positions(last - 1, DType::Int64)?)?;
        let above = node.optional(1)?.map_or(Ok(above), |diagonal| above.sub(diagonal.reshape(&[])?))?;
        x.only_where(if node.flag("upper", true)? { above.at_least(0.0)? } else { above.at_most(0.0)? }, 0.0)
    }),
    several("Dropout", 3, "ratio seed", dropout).limited("Not in training mode, unless the ratio is 0"),
    op("anekit.Detach", 1, "", |node| node.emitter.detach(node.input(0)?)),
];

fn reshape(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let wanted = node.input(1)?.known_integers()?;
    let keeps_zero = node.flag("allowzero", false)?;
    let own = x.shape();
    let mismatch = || invalid!("cannot reshape {own:?}, which has {} elements, to {wanted:?}", x.count());
    let extent = |(axis, &extent): (usize, &i64)| match extent {
        0 if !keeps_zero => own.get(axis).copied(),
        -1 => Some(1),
        _ => usize::try_from(extent).ok(),
    };
    let mut shape: Vec<_> =
        wanted.iter().enumerate().map(extent).collect::<Option<_>>().ok_or_else(mismatch)?;
    let given = shape::checked_count(&shape)?;
    match (0..wanted.len()).filter(|&axis| wanted[axis] == -1).collect::<Vec<_>>()[..] {
        [] => {}
        [free] if given > 0 => shape[free] = x.count() / given,
        _ => return Err(mismatch()),
    }
    x.reshape(&shape).map_err(|_| mismatch())
}

fn squeeze(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let own = x.shape();
    let axes = x.distinct_axes(&node.list("axes", 1)?.unwrap_or_default())?;
    ensure!(axes.iter().all(|&axis| own[axis] == 1), "cannot drop the axes {axes:?} of {own:?}");
    let is_kept = |&axis: &usize| if axes.is_empty() { own[axis] != 1 } else { !axes.contains(&axis) };
    x.reshape(&(0..own.len()).filter(is_kept).map(|axis| own[axis]).collect::<Vec<_>>())
}

fn split(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", 0)?)?;
    let parts = node.count("num_outputs", Some(node.outputs.len()))?;
    ensure!(
        parts == node.outputs.len(),
        "`num_outputs` is {parts}, but it has {} outputs",
        node.outputs.len()
    );
    let extent = x.shape()[axis];
    let lengths = node.list("split", 1)?.unwrap_or_else(|| {
        let length = extent.div_ceil(parts);
        (0..parts).map(|part| length.min(extent.saturating_sub(part * length)) as i64).collect()
    });
    split_into(x, axis, &lengths)
}

pub fn split_into<'a>(x: Value<'a>, axis: usize, lengths: &[i64]) -> Result<Vec<Value<'a>>> {
    ensure!(
        lengths.iter().all(|&length| length >= 0) && lengths.iter().sum::<i64>() == x.shape()[axis] as i64,
        "cannot split axis {axis} of {:?} into {lengths:?}",
        x.shape()
    );
    let mut end = 0;
    let part = |&length: &i64| {
        end += length as usize;
        x.narrow(axis, end - length as usize, length as usize)
    };
    lengths.iter().map(part).collect()
}

/// The axes that a list names, or the first `count`.
pub fn axes_or_first(x: Value, axes: Option<Vec<i64>>, count: usize) -> Result<Vec<usize>> {
    let axes = shape::axes(&axes.unwrap_or_else(|| (0..count as i64).collect()), x.rank())?;
    ensure!(axes.len() == count, "it names {} axes, but has settings for {count}", axes.len());
    Ok(axes)
}

fn slice(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let starts = node.required_list("starts", 1)?;
    let ends = node.required_list("ends", 2)?;
    let axes = axes_or_first(x, node.list("axes", 3)?, starts.len())?;
    let steps = node.list("steps", 4)?.unwrap_or(vec![1; axes.len()]);
    ensure!(
        ends.len() == axes.len() && steps.len() == axes.len(),
        "its starts, ends and steps differ in length"
    );
    let own: Vec<_> = x.shape().into_iter().map(|extent| extent as i32).collect();
    let mut begin = vec![0; own.len()];
    let mut end = own.clone();
    let mut stride = vec![1; own.len()];
    for (index, &axis) in axes.iter().enumerate() {
        let extent = i64::from(own[axis]);
        let step = steps[index];
        let resolve = |position: i64| if position < 0 { position + extent } else { position };
        let start = resolve(starts[index]);
        let stop = resolve(ends[index]);
        let (start, stop) = match step {
            0 => bail!("a step cannot be 0"),
            1.. => (start.max(0).min(extent), stop.max(0).min(extent)),
            // An end before the first element can only be written by counting from the last.
            _ => (start.min(extent - 1).max(0), if stop < 0 { -extent - 1 } else { stop.min(extent - 1) }),
        };
        (begin[axis], end[axis], stride[axis]) = (start as i32, stop as i32, step as i32);
    }
    if end == own && begin.iter().all(|&start| start == 0) && stride.iter().all(|&step| step == 1) {
        return Ok(x);
    }
    x.apply(OpKind::SliceByIndex, args![begin = &begin[..], end = &end[..], stride = &stride[..]])
}

fn pad(node: Node) -> Result<Value> {
    let mut x = node.input(0)?;
    let pads = node.required_list("pads", 1)?;
    let mode = node.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let axes = node.list("axes", 3)?.unwrap_or_else(|| (0..x.rank() as i64).collect());
    ensure!(pads.len() == 2 * axes.len(), "{} axes need {} pads, not {pads:?}", axes.len(), 2 * axes.len());
    let mut margins = vec![[0; 2]; x.rank()];
    for (index, axis) in shape::axes(&axes, x.rank())?.into_iter().enumerate() {
        let sides = [pads[index], pads[axes.len() + index]];
        let [front, back] = sides.map(|side| (-side).max(0) as usize);
        let kept = x.shape()[axis].checked_sub(front + back);
        x = x.narrow(
            axis,
            front,
            kept.ok_or_else(|| invalid!("the pads {pads:?} remove more than {:?} has", x.shape()))?,
        )?;
        margins[axis] = sides.map(|side| side.max(0) as usize);
    }
    let fill = node.optional(2)?.filter(|fill| fill.count() > 0);
    padded(x, &margins, mode, fill.map_or_else(|| node.float("value", 0.0), Value::known_number)?)
}

/// Pads each axis by its margins, in one of the modes of ONNX's `Pad`.
pub fn padded<'a>(mut x: Value<'a>, margins: &[[usize; 2]], mode: &str, fill: f64) -> Result<Value<'a>> {
    let own = x.shape();
    let Some(first) = margins.iter().position(|&margin| margin != [0, 0]) else { return Ok(x) };
    let is_short = (first..own.len()).all(|axis| margins[axis].iter().all(|&side| side < own[axis]));
    let is_native = mode == "constant" || (mode != "wrap" && first + 2 >= own.len() && is_short);
    if is_native && x.dtype().is_float() && x.count() > 0 {
        let pad = margins[first..].as_flattened();
        let mode = if mode == "edge" { "replicate" } else { mode };
        return x.apply(OpKind::Pad, args![pad = pad, mode = mode, constant_val = fill as f32]);
    }
    for (axis, &[before, after]) in margins.iter().enumerate().filter(|(_, margin)| **margin != [0, 0]) {
        if mode == "constant" {
            x = x.extend(axis, [before, after], fill)?;
            continue;
        }
        let extent = own[axis] as i64;
        ensure!(extent > 0, "an empty axis has nothing to repeat");
        let source = |index: usize| {
            let position = index as i64 - before as i64;
            let period = (2 * extent - 2).max(1);
            (match mode {
                "edge" => position.clamp(0, extent - 1),
                "wrap" => position.rem_euclid(extent),
                _ => position.rem_euclid(period).min((-position).rem_euclid(period)),
            }) as f64
        };
        x = x.gather(axis, x.emitter.table(DType::Int32, &[before + own[axis] + after], source)?)?;
    }
    Ok(x)
}

fn center(node: Node) -> Result<Value> {
    let mut x = node.input(0)?;
    let wanted = extents(&node.input(1)?.known_integers()?)?;
    let mut margins = vec![[0; 2]; x.rank()];
    for (axis, wanted) in axes_or_first(x, node.ints("axes")?, wanted.len())?.into_iter().zip(wanted) {
        let extent = x.shape()[axis];
        let lacking = wanted.saturating_sub(extent);
        x = x.narrow(axis, extent.saturating_sub(wanted) / 2, extent.min(wanted))?;
        margins[axis] = [lacking / 2, lacking.div_ceil(2)];
    }
    padded(x, &margins, "constant", 0.0)
}

fn dropout(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let number = |input, default| node.optional(input)?.map_or(Ok(default), Value::known_number);
    // PyTorch leaves the mode out of an attention's dropout, and exports no dropout that is off.
    if node.emitter.is_training() && number(2, 1.0)? != 0.0 {
        let mask = node.emitter.noise(crate::onnx::Noise::Dropout(number(1, 0.5)? as f32), &x.shape())?;
        return Ok(vec![x.mul(mask.cast(x.dtype())?)?, mask.differs(0.0)?]);
    }
    ensure!(
        number(2, 0.0)? == 0.0 || number(1, 0.5)? == 0.0,
        "training mode is not supported; export the model in eval mode"
    );
    if !node.wants(1) {
        return Ok(vec![x]);
    }
    let kept =
        node.emitter.table(if node.opset < 10 { x.dtype() } else { DType::Bool }, &x.shape(), |_| 1.0)?;
    Ok(vec![x, kept])
}

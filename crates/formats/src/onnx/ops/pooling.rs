//! Pools. What MIL's own cannot express is done by gathering each window.

use anekit_mil::{DType, OpKind, Result, args, ensure, shape};

use super::indexing::scatter_along;
use super::reduction::first;
use super::window::{Slide, Window};
use super::{Definition, Node, Value, op, several};
use crate::onnx::node::missing;
use crate::onnx::tensors::extents;

pub const OPS: &[Definition] = &[
    several("MaxPool", 1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", largest),
    op("AveragePool", 1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", average)
        .limited("No `count_include_pad` where `ceil_mode` puts a dilated window past the end"),
    op("LpPool", 1, "auto_pad ceil_mode dilations kernel_shape p pads strides", |node| {
        let window = window(node)?;
        lp_norm(node, |powers| {
            mean_with_padding(node, powers, &window)?.mul(window.product(|slide| slide.size) as f64)
        })
    })
    .in_fp32(),
    op("GlobalAveragePool", 1, "", |node| global(node.input(0)?, OpKind::ReduceMean)),
    op("GlobalMaxPool", 1, "", |node| global(node.input(0)?, OpKind::ReduceMax)),
    op("GlobalLpPool", 1, "p", |node| lp_norm(node, |powers| global(powers, OpKind::ReduceSum))).in_fp32(),
    op("MaxUnpool", 3, "kernel_shape pads strides", unpool),
];

fn kernel(node: Node) -> Result<Vec<usize>> {
    extents(&node.ints("kernel_shape")?.ok_or_else(|| missing("kernel_shape"))?)
}

fn window(node: Node) -> Result<Window> {
    Window::of(node, &node.input(0)?.shape_from_rank(3)?[2..], &kernel(node)?)
}

fn global<'a>(x: Value<'a>, kind: OpKind) -> Result<Value<'a>> {
    x.reduce(kind, &(2..x.shape_from_rank(2)?.len()).collect::<Vec<_>>())
}

fn lp_norm<'a>(node: Node<'a>, sum: impl Fn(Value<'a>) -> Result<Value<'a>>) -> Result<Value<'a>> {
    let order = node.count("p", Some(2))? as f64;
    sum(node.input(0)?.abs()?.pow(order)?)?.pow(order.recip())
}

/// Whether MIL's pools can do it, if the overhang is taken as more padding.
fn is_native(x: Value, window: &Window) -> bool {
    let fits = |slide: &Slide| {
        slide.dilation == 1 && slide.pads[0].max(slide.pads[1] + slide.overhang()) < slide.size
    };
    x.dtype().is_float() && window.0.len() <= 3 && window.0.iter().all(fits)
}

fn native<'a>(
    x: Value<'a>,
    kind: OpKind,
    window: &Window,
    excludes_padding: Option<bool>,
) -> Result<Value<'a>> {
    let args = args![
        kernel_sizes = &window.each(|slide| slide.size)[..],
        strides = &window.each(|slide| slide.stride)[..],
        pad_type = "custom",
        pad = window.each(|slide| [slide.pads[0], slide.pads[1] + slide.overhang()]).as_flattened(),
        exclude_padding_from_average = excludes_padding,
    ];
    x.apply(kind, args)
}

/// `[batch, channels, positions, taps]`, with `fill` for the padding.
fn gathered<'a>(node: Node<'a>, x: Value<'a>, window: &Window, fill: f64) -> Result<Value<'a>> {
    let planes = x.reshape(&[x.shape()[0], x.shape()[1], window.product(|slide| slide.input)])?;
    planes.extend(2, [0, 1], fill)?.gather(2, window.places(node)?)
}

fn pooled_shape(x: Value, window: &Window) -> Vec<usize> {
    [&x.shape()[..2], &window.each(|slide| slide.output)].concat()
}

fn largest(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let window = window(node)?;
    if is_native(x, &window) && !node.wants(1) {
        return Ok(vec![native(x, OpKind::MaxPool, &window, None)?]);
    }
    let taps = gathered(node, x, &window, f64::NEG_INFINITY)?;
    let shape = pooled_shape(x, &window);
    let mut results = vec![taps.reduce(OpKind::ReduceMax, &[3])?.reshape(&shape)?];
    if node.wants(1) {
        // Each element's index is pooled beside it.
        let input = window.each(|slide| slide.input);
        let plane = window.product(|slide| slide.input);
        let mut strides = shape::strides(&input);
        if node.flag("storage_order", false)? {
            strides = shape::strides(&input.iter().rev().copied().collect::<Vec<_>>());
            strides.reverse();
        }
        let index =
            |at: usize| (at / plane * plane) as f64 + shape::offset(at % plane, &input, &strides) as f64;
        let indices = gathered(node, node.emitter.table(DType::Int64, &x.shape(), index)?, &window, -1.0)?;
        let is_largest = taps.equals(taps.reduce(OpKind::ReduceMax, &[3])?)?.and(indices.at_least(0.0)?)?;
        results.push(
            indices
                .gather_along(3, first(is_largest.cast(DType::Int32)?, OpKind::ReduceArgmax, 3)?)?
                .reshape(&shape)?,
        );
    }
    Ok(results)
}

/// The mean over all taps, with zeros for the padding and the overhang.
fn mean_with_padding<'a>(node: Node<'a>, x: Value<'a>, window: &Window) -> Result<Value<'a>> {
    if is_native(x, window) {
        native(x, OpKind::AvgPool, window, Some(false))
    } else {
        gathered(node, x, window, 0.0)?.reduce(OpKind::ReduceMean, &[3])?.reshape(&pooled_shape(x, window))
    }
}

fn average(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let window = window(node)?;
    let counts_padding = node.flag("count_include_pad", false)?;
    if is_native(x, &window) && (!counts_padding || window.0.iter().all(|slide| slide.overhang() == 0)) {
        return native(x, OpKind::AvgPool, &window, Some(!counts_padding));
    }
    // ONNX's own tests count the overhang of a dilated window, and ONNX Runtime does not.
    let is_disputed =
        counts_padding && window.0.iter().any(|slide| slide.dilation > 1 && slide.overhang() > 0);
    ensure!(
        !is_disputed,
        "`count_include_pad` is not supported for a dilated window that `ceil_mode` puts past the end"
    );
    let mean = mean_with_padding(node, x, &window)?;
    let correction = |mut position: usize| {
        let mut factor = 1.0;
        for slide in window.0.iter().rev() {
            let [before, after] = slide.pads.map(|pad| if counts_padding { pad as i64 } else { 0 });
            let is_counted = |&tap: &usize| {
                (-before..slide.input as i64 + after).contains(&slide.source(position % slide.output, tap))
            };
            factor *= slide.size as f64 / (0..slide.size).filter(is_counted).count().max(1) as f64;
            position /= slide.output;
        }
        factor
    };
    mean.mul(node.emitter.table(x.dtype(), &window.each(|slide| slide.output), correction)?)
}

fn unpool(node: Node) -> Result<Value> {
    let [x, indices] = node.inputs()?;
    let own = x.shape_from_rank(3)?;
    let window = Window::settings(node, &own[2..], &kernel(node)?)?;
    let extent = |slide: &Slide| {
        ((slide.input - 1) * slide.stride + slide.size).saturating_sub(slide.pads[0] + slide.pads[1])
    };
    let mut shape = [&own[..2], &window.each(extent)].concat();
    if let Some(wanted) = node.optional(2)? {
        shape = extents(&wanted.known_integers()?)?;
        ensure!(shape.len() == own.len(), "the output shape {shape:?} does not fit {own:?}");
    }
    let zeros = x.filled(&[shape::checked_count(&shape)?], 0.0)?;
    scatter_along(zeros, 0, indices.flatten()?, x.flatten()?, "update")?.reshape(&shape)
}

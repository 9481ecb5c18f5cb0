//! Convolutions.

use anekit_mil::{OpKind, Result, args, ensure};

use super::indexing::scatter_along;
use super::layout::padded;
use super::weight::{Use, Weight};
use super::window::{Window, auto_pad, halves};
use super::{Definition, Node, Value, op, several};
use crate::onnx::tensors::extents;
use crate::onnx::value::concat;

pub const ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";
const SPATIAL: &str = "Up to 3 spatial axes";

pub const OPS: &[Definition] = &[
    op("Conv", 3, ATTRIBUTES, |node| convolve(node, node.input(0)?, node.input(1)?, node.optional(2)?))
        .limited(SPATIAL),
    op(
        "ConvTranspose",
        3,
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        transposed,
    )
    .limited(SPATIAL),
    several("CausalConvWithState", 4, "activation dilation", causal),
    op("Col2Im", 3, "dilations pads strides", columns_to_image),
];

/// The spatial extents of the input and of the kernel.
fn spatial(node: Node, x: Value, weight: Value) -> Result<(Vec<usize>, Vec<usize>)> {
    let input = x.shape_from_rank(3)?.split_off(2);
    let kernel = weight.shape_from_rank(3)?.split_off(2);
    if let Some(declared) = node.ints("kernel_shape")? {
        ensure!(
            extents(&declared)? == kernel,
            "`kernel_shape` is {declared:?}, but the weight is {:?}",
            weight.shape()
        );
    }
    Ok((input, kernel))
}

pub fn convolve<'a>(
    node: Node<'a>,
    x: Value<'a>,
    weight: Value<'a>,
    bias: Option<Value<'a>>,
) -> Result<Value<'a>> {
    let (input, kernel) = spatial(node, x, weight)?;
    let window = Window::of(node, &input, &kernel)?;
    let groups = node.count("group", Some(1))?;
    let usage =
        Use { kind: OpKind::Conv, is_transposed: false, takes_offsets: x.is_rounded() && groups == 1 };
    Weight::new(node, weight, usage)?.apply(bias, 1, |weight, bias| {
        let args = args![
            weight = weight,
            bias = bias,
            strides = &window.each(|slide| slide.stride)[..],
            dilations = &window.each(|slide| slide.dilation)[..],
            pad_type = "custom",
            pad = window.each(|slide| slide.pads).as_flattened(),
            groups = groups,
        ];
        x.apply(OpKind::Conv, args)
    })
}

fn transposed(node: Node) -> Result<Value> {
    let [x, weight] = node.inputs()?;
    let (input, kernel) = spatial(node, x, weight)?;
    let window = Window::settings(node, &input, &kernel)?;
    let auto_pad = auto_pad(node)?;
    let extra = node.sizes("output_padding", input.len(), 0)?;
    let wanted = node
        .ints("output_shape")?
        .map(|shape| extents(&shape[shape.len().saturating_sub(input.len())..]))
        .transpose()?;
    ensure!(
        wanted.as_ref().is_none_or(|shape| shape.len() == input.len()),
        "`output_shape` must have {} entries",
        input.len()
    );
    // What is cut from each end of the full result, and the positions added that no tap reaches.
    let mut cuts = Vec::new();
    let mut margins = vec![[0; 2]; 2];
    for (axis, slide) in window.0.iter().enumerate() {
        let full = (slide.input - 1) * slide.stride + slide.reach() + extra[axis];
        let same = auto_pad.starts_with("SAME").then_some(slide.input * slide.stride);
        let (pads, lacking) = match wanted.as_ref().map(|shape| shape[axis]).or(same) {
            Some(extent) => (halves(full.saturating_sub(extent), auto_pad), extent.saturating_sub(full)),
            None if auto_pad == "VALID" => ([0, 0], 0),
            None => (slide.pads, 0),
        };
        cuts.extend([pads[0], pads[1].saturating_sub(extra[axis])]);
        margins.push([0, extra[axis].saturating_sub(pads[1]) + lacking]);
    }
    let bias = node.optional(2)?;
    let is_extended = margins.iter().any(|&margin| margin != [0, 0]);
    let args = args![
        weight = weight,
        bias = if is_extended { None } else { bias },
        strides = &window.each(|slide| slide.stride)[..],
        dilations = &window.each(|slide| slide.dilation)[..],
        pad_type = "custom",
        pad = &cuts[..],
        groups = node.count("group", Some(1))?,
    ];
    let result = padded(x.apply(OpKind::ConvTranspose, args)?, &margins, "constant", 0.0)?;
    match bias {
        Some(bias) if is_extended => result.add(bias.along(1, x.rank())?),
        _ => Ok(result),
    }
}

fn causal(node: Node) -> Result<Vec<Value>> {
    let [x, weight] = node.inputs()?;
    let [batch, channels, length] = x.dims()?;
    let [_, _, size] = weight.dims()?;
    let dilation = node.count("dilation", Some(1))?;
    let history = size.saturating_sub(1) * dilation;
    let past = node.optional(3)?.map_or_else(|| x.filled(&[batch, channels, history], 0.0), Ok)?;
    ensure!(
        past.shape() == [batch, channels, history],
        "the state must be {:?}, not {:?}",
        [batch, channels, history],
        past.shape()
    );
    if length == 0 {
        return Ok(vec![x, past]);
    }
    let whole = concat(&[past, x], 2)?;
    let mut result = whole.apply(
        OpKind::Conv,
        args![weight = weight, bias = node.optional(2)?, dilations = [dilation], groups = channels],
    )?;
    if node.choice("activation", &["none", "silu", "swish"])? != "none" {
        result = result.unary(OpKind::Silu)?;
    }
    Ok(vec![result, whole.narrow(2, length, history)?])
}

fn columns_to_image(node: Node) -> Result<Value> {
    let [x, image, block] = node.inputs()?;
    let [batch, rows, positions] = x.dims()?;
    let image = extents(&image.known_integers()?)?;
    let window = Window::of(node, &image, &extents(&block.known_integers()?)?)?;
    let taps = window.product(|slide| slide.size);
    let plane = window.product(|slide| slide.input);
    let places = window.places(node)?.permute(&[1, 0])?.reshape(&[1, 1, taps * positions])?;
    let columns = x.reshape(&[batch, rows / taps, taps * positions])?;
    let sums = scatter_along(x.filled(&[batch, rows / taps, plane + 1], 0.0)?, 2, places, columns, "add")?;
    sums.narrow(2, 0, plane)?.reshape(&[&[batch, rows / taps], &image[..]].concat())
}

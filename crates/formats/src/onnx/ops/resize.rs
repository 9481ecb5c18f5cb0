//! Resizing. Each axis is resampled alone, by a table of sources and weights.

use anekit_mil::{DType, OpKind, Result, args, bail, ensure, shape};

use super::layout::axes_or_first;
use super::{Definition, Node, Value, op};
use crate::onnx::emitter::made_count;
use crate::onnx::tensors::extents;

const ATTRIBUTES: &str = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
                          keep_aspect_ratio_policy mode nearest_mode";
const MAPPINGS: [&str; 7] = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

pub const OPS: &[Definition] =
    &[op("Resize", 4, ATTRIBUTES, resize).in_fp32(), op("Upsample", 2, "mode scales", resize).in_fp32()];

#[derive(Clone, Copy)]
struct Axis {
    index: usize,
    input: usize,
    output: usize,
    scale: f64,
    /// The part that `tf_crop_and_resize` keeps, as fractions.
    region: [f64; 2],
}

struct Method {
    mode: &'static str,
    mapping: &'static str,
    rounding: &'static str,
    sharpness: f64,
    antialias: bool,
    excludes_outside: bool,
}

/// The weight of a sample at a distance, in cubic interpolation.
fn cubic(distance: f64, sharpness: f64) -> f64 {
    match distance.abs() {
        x @ ..=1.0 => ((sharpness + 2.0) * x - (sharpness + 3.0)) * x * x + 1.0,
        x @ ..2.0 => sharpness * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}

impl Method {
    fn of(node: Node) -> Result<Self> {
        let is_old = node.opset < 11;
        Ok(Self {
            mode: node.choice("mode", &["nearest", "linear", "cubic"])?,
            mapping: if is_old {
                "asymmetric"
            } else {
                node.choice("coordinate_transformation_mode", &MAPPINGS)?
            },
            rounding: if is_old {
                "inward"
            } else {
                node.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?
            },
            sharpness: node.float("cubic_coeff_a", -0.75)?,
            antialias: node.flag("antialias", false)?,
            excludes_outside: node.flag("exclude_outside", false)?,
        })
    }

    /// Where an output position lies in the input.
    fn source(&self, axis: &Axis, position: usize) -> f64 {
        let position = position as f64;
        let input = axis.input as f64;
        let output = axis.output as f64;
        let centred = (position + 0.5) / axis.scale - 0.5;
        let [start, end] = axis.region;
        match self.mapping {
            "pytorch_half_pixel" | "align_corners" if axis.output == 1 => 0.0,
            "tf_crop_and_resize" if axis.output == 1 => (start + end) / 2.0 * (input - 1.0),
            "tf_crop_and_resize" => {
                start * (input - 1.0) + position * (end - start) * (input - 1.0) / (output - 1.0)
            }
            "half_pixel_symmetric" => centred + (input - output / axis.scale) / 2.0,
            "align_corners" => position * (input - 1.0) / (output - 1.0),
            "asymmetric" => position / axis.scale,
            "tf_half_pixel_for_nn" => centred + 0.5,
            _ => centred,
        }
    }

    fn nearest(&self, axis: &Axis, position: usize) -> f64 {
        // Rounded to fp32, as runtimes compute it, so that a position meant to be whole or half is so.
        let source = f64::from(self.source(axis, position) as f32);
        let rounded = match self.rounding {
            "round_prefer_floor" => (source - 0.5).ceil(),
            "round_prefer_ceil" => (source + 0.5).floor(),
            "ceil" => source.ceil(),
            "inward" if axis.scale < 1.0 => source.ceil(),
            _ => source.floor(),
        };
        rounded.max(0.0).min(axis.input as f64 - 1.0)
    }

    /// How much wider the filter is than usual.
    fn stretch(&self, axis: &Axis) -> f64 {
        if self.antialias { axis.scale.min(1.0).recip() } else { 1.0 }
    }

    fn taps(&self, axis: &Axis) -> usize {
        (2.0 * (if self.mode == "cubic" { 2.0 } else { 1.0 } * self.stretch(axis)).ceil()) as usize
    }

    /// The sources and weights of one output position.
    fn filter(&self, axis: &Axis, position: usize) -> Vec<(f64, f64)> {
        let source = self.source(axis, position);
        let taps = self.taps(axis);
        let last = axis.input as f64 - 1.0;
        let tap = |tap: usize| {
            let at = source.floor() + 1.0 - (taps / 2) as f64 + tap as f64;
            let distance = (at - source) / self.stretch(axis);
            let weight = if self.mode == "cubic" {
                cubic(distance, self.sharpness)
            } else {
                (1.0 - distance.abs()).max(0.0)
            };
            (
                at.max(0.0).min(last),
                if self.excludes_outside && !(0.0..=last).contains(&at) { 0.0 } else { weight },
            )
        };
        let filter: Vec<_> = (0..taps).map(tap).collect();
        let total: f64 = filter.iter().map(|(_, weight)| weight).sum();
        filter.into_iter().map(|(at, weight)| (at, if total == 0.0 { 0.0 } else { weight / total })).collect()
    }

    fn resample<'a>(&self, x: Value<'a>, axis: &Axis) -> Result<Value<'a>> {
        if self.mode == "nearest" {
            return x.gather(
                axis.index,
                x.emitter.table(DType::Int32, &[axis.output], |position| self.nearest(axis, position))?,
            );
        }
        let table = [axis.output, self.taps(axis)];
        made_count(&table)?;
        let filters: Vec<_> = (0..axis.output).flat_map(|position| self.filter(axis, position)).collect();
        let samples = x.gather(axis.index, x.emitter.table(DType::Int32, &table, |tap| filters[tap].0)?)?;
        let spread = [&table[..], &vec![1; x.rank() - axis.index - 1]].concat();
        let terms = samples.mul(x.emitter.table(x.dtype(), &spread, |tap| filters[tap].1)?)?;
        terms.reduce(OpKind::ReduceSum, &[axis.index + 1])?.pick(axis.index + 1, 0)
    }

    /// One of MIL's own ops, which the engine has, if it does just this to the last two axes.
    fn native<'a>(&self, x: Value<'a>, axes: &[Axis]) -> Result<Option<Value<'a>>> {
        if let [only] = axes
            && self.mode == "nearest"
            && only.index + 1 == x.rank()
        {
            // A signal is a picture one row high.
            let own = x.shape();
            let picture = x.reshape(&[1, own[..only.index].iter().product(), 1, only.input])?;
            let height = Axis { index: 2, input: 1, output: 1, scale: 1.0, region: only.region };
            let result = self.native(picture, &[height, Axis { index: 3, ..*only }])?;
            return result
                .map(|result| result.reshape(&[&own[..only.index], &[only.output]].concat()))
                .transpose();
        }
        let [height, width] = axes else { return Ok(None) };
        let is_whole =
            |axis: &Axis| axis.scale.fract() == 0.0 && axis.output == axis.input * axis.scale as usize;
        if x.rank() != 4
            || (height.index, width.index) != (2, 3)
            || !x.dtype().is_float()
            || !axes.iter().all(is_whole)
        {
            return Ok(None);
        }
        let repeats = |axis: &Axis| {
            (0..axis.output).all(|at| self.nearest(axis, at) == (at as f64 / axis.scale).floor())
        };
        let mut args =
            args![scale_factor_height = height.scale as usize, scale_factor_width = width.scale as usize];
        let kind = match (self.mode, self.mapping) {
            (_, "tf_crop_and_resize") => return Ok(None),
            ("nearest", _) if axes.iter().all(repeats) => OpKind::UpsampleNearestNeighbor,
            ("linear", "half_pixel" | "pytorch_half_pixel" | "align_corners") => {
                args.push(("align_corners", (self.mapping == "align_corners").into()));
                OpKind::UpsampleBilinear
            }
            _ => return Ok(None),
        };
        x.apply(kind, args).map(Some)
    }
}

/// The axes that change.
fn axes(node: Node, method: &Method) -> Result<Vec<Axis>> {
    let x = node.input(0)?;
    let given = |input| {
        node.optional(input)?
            .filter(|list| list.count() > 0)
            .map(|list| Ok(list.known()?.to_f64()))
            .transpose()
    };
    let scales: Result<_> = match node.floats("scales")? {
        Some(scales) => Ok(Some(scales.iter().map(|&scale| scale.into()).collect())),
        None => given(if node.opset < 11 { 1 } else { 2 }),
    };
    let (targets, are_sizes) = match (scales?, given(3)?) {
        (Some(scales), None) => (scales, false),
        (None, Some(sizes)) => (sizes, true),
        _ => bail!("it needs either scales or sizes"),
    };
    let count = if node.has("axes") { targets.len() } else { x.rank() };
    ensure!(
        targets.len() == count && targets.iter().all(|&target| target > 0.0),
        "cannot resize {:?} by {targets:?}",
        x.shape()
    );
    let indices = axes_or_first(x, node.ints("axes")?, count)?;
    let own = x.shape();
    let region = if method.mapping == "tf_crop_and_resize" { given(1)? } else { None };
    ensure!(
        region.as_ref().is_none_or(|region| region.len() == 2 * count),
        "`roi` must have {} entries",
        2 * count
    );
    let ratios = indices.iter().zip(&targets).map(|(&index, size)| size / own[index] as f64);
    let common = match node.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? {
        "not_larger" if are_sizes => ratios.reduce(f64::min),
        "not_smaller" if are_sizes => ratios.reduce(f64::max),
        _ => None,
    };
    let mut axes = Vec::new();
    for (place, (index, target)) in indices.into_iter().zip(targets).enumerate() {
        let input = own[index] as f64;
        let (scale, output) = match common {
            Some(scale) => (scale, (scale * input + 0.5).floor()),
            None if are_sizes => (target / input, target),
            // In fp32, where 10 times 0.7 is 7.
            None => (target, (target as f32 * input as f32).floor().into()),
        };
        let region = region.as_ref().map_or([0.0, 1.0], |region| [region[place], region[count + place]]);
        ensure!(own[index] > 0, "an empty axis cannot be resized");
        axes.push(Axis { index, input: own[index], output: extents(&[output as i64])?[0], scale, region });
    }
    shape::checked_count(&axes.iter().map(|axis| axis.output).collect::<Vec<_>>())?;
    axes.retain(|axis| axis.scale != 1.0 || axis.region != [0.0, 1.0]);
    Ok(axes)
}

fn resize(node: Node) -> Result<Value> {
    let given = node.input(0)?;
    let method = Method::of(node)?;
    let axes = axes(node, &method)?;
    if let Some(result) = method.native(given, &axes)? {
        return Ok(result);
    }
    ensure!(
        given.dtype().is_float() || method.mode == "nearest",
        "integers can be resized only in the mode nearest"
    );
    let mut x = axes.iter().try_fold(given, |x, axis| method.resample(x, axis))?;
    let cropped = if method.mapping == "tf_crop_and_resize" { &axes[..] } else { &[] };
    for axis in cropped {
        let is_inside =
            |position| (0.0..=axis.input as f64 - 1.0).contains(&method.source(axis, position)).into();
        let inside =
            node.emitter.table(DType::Bool, &[axis.output], is_inside)?.along(axis.index, x.rank())?;
        x = x.only_where(inside, node.float("extrapolation_value", 0.0)?)?;
    }
    Ok(x)
}

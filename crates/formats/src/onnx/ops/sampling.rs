//! Sampling a tensor at coordinates that are themselves a tensor.

use anekit_mil::{DType, OpKind, Result, ensure, shape};

use super::{Definition, Node, Value, op};
use crate::onnx::tensors::extents;
use crate::onnx::value::{Operand, stack};

/// The sharpness of cubic interpolation, which this op does not let a model choose.
const SHARPNESS: f64 = -0.75;

pub const OPS: &[Definition] = &[
    op("GridSample", 2, "align_corners mode padding_mode", sample).in_fp32(),
    op("AffineGrid", 2, "align_corners", affine_grid).in_fp32(),
];

/// One spatial axis of the tensor that is sampled.
struct Axis {
    extent: f64,
    aligns_corners: bool,
    padding: &'static str,
}

impl Axis {
    /// Brings a position outside the axis into it, as the padding mode says.
    fn padded<'a>(&self, position: Value<'a>) -> Result<Value<'a>> {
        let (start, span) = if self.aligns_corners { (0.0, self.extent - 1.0) } else { (-0.5, self.extent) };
        let position = match self.padding {
            "zeros" => return Ok(position),
            "reflection" if span > 0.0 => {
                position.sub(start)?.modulo(2.0 * span)?.sub(span)?.abs()?.taken_from(start + span)?
            }
            _ => position,
        };
        position.clamp(0.0, self.extent - 1.0)
    }

    /// The indices and weights that make up each sample, along a new last axis.
    fn taps<'a>(&self, coordinate: Value<'a>, mode: &str) -> Result<(Value<'a>, Value<'a>)> {
        let position = if self.aligns_corners {
            coordinate.add(1.0)?.mul((self.extent - 1.0) / 2.0)?
        } else {
            coordinate.add(1.0)?.mul(self.extent)?.sub(1.0)?.mul(0.5)?
        };
        let position = if mode.ends_with("cubic") { position } else { self.padded(position)? };
        let below = position.floor()?;
        let fraction = position.sub(position.floor()?)?;
        let near = |x: Value<'a>| x.mul(SHARPNESS + 2.0)?.sub(SHARPNESS + 3.0)?.mul(x.square()?)?.add(1.0);
        let far = |x: Value<'a>| x.sub(5.0)?.mul(x)?.add(8.0)?.mul(x)?.sub(4.0)?.mul(SHARPNESS);
        let (first, weights) = match mode {
            "nearest" => (position.round()?, vec![position.filled(&position.shape(), 1.0)?]),
            "linear" | "bilinear" => (below, vec![fraction.taken_from(1.0)?, fraction]),
            _ => {
                let weights = [
                    far(fraction.add(1.0)?),
                    near(fraction),
                    near(fraction.taken_from(1.0)?),
                    far(fraction.taken_from(2.0)?),
                ];
                (below.sub(1.0)?, weights.into_iter().collect::<Result<_>>()?)
            }
        };
        let weights = stack(&weights, position.rank())?;
        let indices = self.padded(
            first.insert_axis(position.rank())?.add(weights.positions(position.rank(), first.dtype())?)?,
        )?;
        let inside = indices.clamp(0.0, self.extent - 1.0)?;
        Ok((inside.cast(DType::Int32)?, weights.only_where(inside.equals(indices)?, 0.0)?))
    }
}

fn sample(node: Node) -> Result<Value> {
    let [x, grid] = node.inputs()?;
    let own = x.shape_from_rank(3)?;
    let points = grid.shape();
    let batch = own[0];
    let channels = own[1];
    let axes = own.len() - 2;
    let fits = points.len() == own.len() && points[0] == batch && points[axes + 1] == axes && x.count() > 0;
    ensure!(fits, "a grid of {points:?} does not fit a tensor of {own:?}");
    let mode = node.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let aligns_corners = node.flag("align_corners", false)?;
    let padding = node.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let count = points[1..=axes].iter().product();
    let grid = grid.reshape(&[batch, 1, count, axes])?;
    let mut places = 0f64.beside(grid).cast(DType::Int32)?.reshape(&[1; 4])?;
    let mut weights = 1f64.beside(grid).reshape(&[1; 4])?;
    for (index, &extent) in own[2..].iter().enumerate() {
        // The grid lists the last axis first.
        let (indices, factors) = Axis { extent: extent as f64, aligns_corners, padding }
            .taps(grid.pick(3, axes - 1 - index)?, mode)?;
        let combined = [batch, 1, count, places.ty().width() * indices.ty().width()];
        places =
            places.mul(extent as f64)?.insert_axis(4)?.add(indices.insert_axis(3)?)?.reshape(&combined)?;
        weights = weights.insert_axis(4)?.mul(factors.insert_axis(3)?)?.reshape(&combined)?;
    }
    let taps = places.ty().width();
    let planes = x.reshape(&[batch, channels, x.count() / batch / channels])?;
    let samples =
        planes.gather_along(2, places.reshape(&[batch, 1, count * taps])?.tile(&[1, channels, 1])?)?;
    let terms = samples.cast(weights.dtype())?.reshape(&[batch, channels, count, taps])?.mul(weights)?;
    terms.reduce(OpKind::ReduceSum, &[3])?.reshape(&[&own[..2], &points[1..=axes]].concat())?.cast(x.dtype())
}

fn affine_grid(node: Node) -> Result<Value> {
    let theta = node.input(0)?;
    let size = extents(&node.input(1)?.known_integers()?)?;
    let aligns_corners = node.flag("align_corners", false)?;
    let [batch, axes, _] = theta.dims()?;
    ensure!(size.len() == axes + 2, "matrices of {:?} do not fit a size of {size:?}", theta.shape());
    let spatial = &size[2..];
    let strides = shape::strides(&size[2..]);
    let points = node.emitter.table(theta.dtype(), &[1, spatial.iter().product(), axes + 1], |index| {
        // Each point is its coordinates, last axis first, and then 1.
        let Some(axis) = axes.checked_sub(1 + index % (axes + 1)) else { return 1.0 };
        let position = (index / (axes + 1) / strides[axis] as usize % spatial[axis]) as f64;
        let extent = spatial[axis] as f64;
        if aligns_corners {
            2.0 * position / (extent - 1.0).max(1.0) - 1.0
        } else {
            (2.0 * position + 1.0) / extent - 1.0
        }
    })?;
    points.matmul_transposed(theta)?.reshape(&[&[batch], spatial, &[axes]].concat())
}

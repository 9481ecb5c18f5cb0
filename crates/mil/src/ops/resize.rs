//! Resizing and resampling of images.

use super::decomposition::Decomposer;
use super::movement::reflect;
use super::{Call, OpDef, Param, attribute, option, tensor};
use crate::{DType, OpKind, Result, Tensor, TensorType, ValueId, args, bail, ensure, shape};

macro_rules! resize {
    ($($param:expr),+) => { OpDef::new(&[tensor("x"), $($param),+], resize_type, resize) };
}

macro_rules! sampling_params {
    ($($param:expr),+) => {{
        const PARAMS: &[Param] = &[
            tensor("x"), $($param,)+ attribute("sampling_mode"), attribute("padding_mode"),
            attribute("padding_value"), attribute("coordinates_mode"), attribute("align_corners"),
        ];
        PARAMS
    }};
}

pub(super) const UPSAMPLE_NEAREST_NEIGHBOR: OpDef =
    resize!(option("scale_factor_height"), option("scale_factor_width"));

pub(super) const UPSAMPLE_BILINEAR: OpDef = resize!(
    option("scale_factor_height"),
    option("scale_factor_width"),
    option("align_corners"),
    option("half_pixel_centers")
);

pub(super) const RESIZE_NEAREST_NEIGHBOR: OpDef =
    resize!(attribute("target_size_height"), attribute("target_size_width"));

pub(super) const RESIZE_BILINEAR: OpDef =
    resize!(option("target_size_height"), option("target_size_width"), option("sampling_mode"));

pub(super) const RESIZE: OpDef = resize!(
    attribute("shape"),
    attribute("resized_dims"),
    option("interpolation_mode"),
    option("sampling_mode")
);

pub(super) const RESAMPLE: OpDef =
    OpDef::new(sampling_params![tensor("coordinates")], resample_type, resample);

pub(super) const AFFINE: OpDef = OpDef::composite(
    sampling_params![tensor("transform_matrix"), attribute("output_height"), attribute("output_width")],
    affine,
);

/// One position of a resized axis: `x[low] * (1 - share) + x[high] * share`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tap {
    pub low: usize,
    pub high: usize,
    pub share: f64,
}

/// Where an output position lies on the input's axis.
#[derive(Clone, Copy)]
enum Grid {
    NearestBelow,
    NearestCentre,
    Origin,
    Centres,
    Corners,
    /// As `Corners`, but a single position is in the middle.
    CentredCorners,
    OffsetCorners,
}

impl Grid {
    fn of(call: &Call) -> Result<Self> {
        let linear = match call.text_or("sampling_mode", "DEFAULT")? {
            "DEFAULT" => Self::Origin,
            "UNALIGN_CORNERS" => Self::Centres,
            "STRICT_ALIGN_CORNERS" => Self::Corners,
            "ALIGN_CORNERS" => Self::CentredCorners,
            "OFFSET_CORNERS" => Self::OffsetCorners,
            other => bail!(
                "`sampling_mode` must be DEFAULT, ALIGN_CORNERS, STRICT_ALIGN_CORNERS, OFFSET_CORNERS or UNALIGN_CORNERS, not {other:?}"
            ),
        };
        Ok(match (call.op.kind, call.text_or("interpolation_mode", "LINEAR")?) {
            (OpKind::UpsampleNearestNeighbor, _) => Self::NearestBelow,
            (OpKind::ResizeNearestNeighbor, _) | (_, "NEAREST_NEIGHBOR") => Self::NearestCentre,
            (OpKind::UpsampleBilinear, _) => {
                let aligned = call.integer_or("align_corners", 1)? != 0;
                match (aligned, call.integer_or("half_pixel_centers", (!aligned).into())? != 0) {
                    (true, true) => bail!("`align_corners` and `half_pixel_centers` cannot both be true"),
                    (true, false) => Self::Corners,
                    (false, true) => Self::Centres,
                    (false, false) => Self::Origin,
                }
            }
            (_, "LINEAR") => linear,
            (_, other) => bail!("`interpolation_mode` must be LINEAR or NEAREST_NEIGHBOR, not {other:?}"),
        })
    }

    fn tap(self, at: usize, input: usize, output: usize) -> Tap {
        let position = at as f64;
        let from = input as f64;
        let to = output as f64;
        let place = match self {
            Self::NearestBelow => (at * input / output) as f64,
            Self::NearestCentre => ((2 * at + 1) * input / (2 * output)) as f64,
            Self::Origin => position * from / to,
            Self::Centres => (position + 0.5) * from / to - 0.5,
            Self::CentredCorners if output == 1 => (from - 1.0) / 2.0,
            Self::Corners | Self::CentredCorners => position * (from - 1.0) / (to - 1.0).max(1.0),
            Self::OffsetCorners => (position + 0.5) * (from - 1.0).max(1.0) / to,
        }
        .clamp(0.0, from - 1.0);
        Tap { low: place as usize, high: place.ceil() as usize, share: place.fract() }
    }
}

/// The new extents of the last axes.
fn extents(call: &Call) -> Result<Vec<usize>> {
    let shape = &call.ty("x")?.shape;
    let last = |count: usize| match shape.len().checked_sub(count) {
        Some(first) if !shape[first..].contains(&0) => Ok(&shape[first..]),
        _ => bail!("cannot resize the last {count} axes of {shape:?}"),
    };
    let extents: Vec<i64> = match call.op.kind {
        OpKind::Resize => {
            let count = call.positive_or("resized_dims", 1)?;
            let wanted = call.integers("shape")?;
            ensure!(count <= wanted.len(), "`shape` {wanted:?} has fewer than {count} entries");
            let pairs = wanted[wanted.len() - count..].iter().zip(last(count)?);
            pairs.map(|(&new, &old)| if new == 0 { old as i64 } else { new }).collect()
        }
        OpKind::UpsampleNearestNeighbor | OpKind::UpsampleBilinear => {
            // The product is taken in fp32, as the factors were chosen for.
            let scaled =
                |(name, &extent): (_, &usize)| Ok((call.number_or(name, 1.0)? as f32 * extent as f32) as i64);
            ["scale_factor_height", "scale_factor_width"]
                .into_iter()
                .zip(last(2)?)
                .map(scaled)
                .collect::<Result<_>>()?
        }
        _ => last(2).and(Ok(vec![
            call.integer_or("target_size_height", 1)?,
            call.integer_or("target_size_width", 1)?,
        ]))?,
    };
    ensure!(extents.iter().all(|&extent| extent > 0), "cannot resize {shape:?} to {extents:?}");
    Ok(extents.into_iter().map(|extent| extent as usize).collect())
}

/// Each resized axis, with a tap for each of its new positions.
pub fn taps(call: &Call) -> Result<Vec<(usize, Vec<Tap>)>> {
    let shape = &call.ty("x")?.shape;
    let extents = extents(call)?;
    let grid = Grid::of(call)?;
    let line = |(axis, output): (usize, usize)| {
        (axis, (0..output).map(|at| grid.tap(at, shape[axis], output)).collect())
    };
    Ok((shape.len() - extents.len()..).zip(extents).map(line).collect())
}

fn resize_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.float("x")?;
    let extents = Grid::of(call).and(extents(call))?;
    Ok(vec![x.with_shape([&x.shape[..x.rank() - extents.len()], &extents].concat())])
}

fn resize(call: &Call) -> Result<Vec<Tensor>> {
    let mut x = call.tensor("x")?.to_f32();
    let mut shape = call.ty("x")?.shape.clone();
    for (axis, taps) in taps(call)? {
        let (_, extent, run) = shape::around(&shape, axis);
        shape[axis] = taps.len();
        let mut resized = Vec::with_capacity(shape::checked_count(&shape)?);
        for block in x.chunks_exact(extent * run) {
            for tap in &taps {
                let low = &block[tap.low * run..][..run];
                let high = &block[tap.high * run..];
                let share = tap.share as f32;
                let blend =
                    |(&low, &high)| if share == 0.0 { low } else { low * (1.0 - share) + high * share };
                resized.extend(low.iter().zip(high).map(blend));
            }
        }
        x = resized.into();
    }
    Ok(vec![Tensor::new(shape, x.into_owned())])
}

fn resample_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.float("x")?;
    let coordinates = call.ty("coordinates")?;
    Sampler::of(call)?;
    match (&x.shape[..], &coordinates.shape[..]) {
        (&[batch, channels, (1..), (1..)], &[items, height, width, 2]) if items == batch => {
            Ok(vec![x.with_shape([batch, channels, height, width])])
        }
        _ => bail!(
            "`x` {:?} and `coordinates` {:?} must be [batch, channels, height, width] and [batch, rows, columns, 2]",
            x.shape,
            coordinates.shape
        ),
    }
}

struct Sampler<'a> {
    is_nearest: bool,
    padding: &'a str,
    coordinates: &'a str,
    is_aligned: bool,
}

impl<'a> Sampler<'a> {
    fn of(call: &Call<'a>) -> Result<Self> {
        let choice = |name, known: &[&str]| {
            let text = call.text_or(name, "")?;
            ensure!(known.contains(&text), "`{name}` must be one of {}, not {text:?}", known.join(", "));
            Ok(text)
        };
        Ok(Self {
            is_nearest: choice("sampling_mode", &["bilinear", "nearest"])? == "nearest",
            padding: choice("padding_mode", &["constant", "border", "reflection", "symmetric"])?,
            coordinates: choice(
                "coordinates_mode",
                &["unnormalized", "normalized_minus_one_to_one", "normalized_zero_to_one"],
            )?,
            is_aligned: call.flag("align_corners")?,
        })
    }

    /// The two pixels around a coordinate, with their weights. `None` is padding.
    fn pixels(&self, coordinate: f64, extent: usize) -> [(Option<usize>, f64); 2] {
        let scaled =
            |unit: f64| if self.is_aligned { unit * (extent - 1) as f64 } else { unit * extent as f64 - 0.5 };
        let place = match self.coordinates {
            "unnormalized" => coordinate,
            "normalized_zero_to_one" => scaled(coordinate),
            _ => scaled((coordinate + 1.0) / 2.0),
        };
        let place = if self.is_nearest { place.round_ties_even() } else { place };
        let extent = extent as i64;
        let pixel = |at: i64| match self.padding {
            "border" => Some(at.clamp(0, extent - 1) as usize),
            "reflection" if self.is_aligned || self.coordinates == "unnormalized" => {
                Some(reflect(at, extent))
            }
            // Unaligned corners put the mirror on the pixel's outer edge, as in PyTorch.
            "reflection" | "symmetric" => {
                let phase = at.rem_euclid(2 * extent);
                Some(phase.min(2 * extent - 1 - phase) as usize)
            }
            _ => (0..extent).contains(&at).then_some(at as usize),
        };
        let below = place.floor() as i64;
        let share = place - place.floor();
        [(pixel(below), 1.0 - share), (pixel(below.saturating_add(1)), share)]
    }
}

fn resample(call: &Call) -> Result<Vec<Tensor>> {
    let sampler = Sampler::of(call)?;
    let filler = call.number_or("padding_value", 0.0)?;
    let x = call.numbers("x")?;
    let coordinates = call.numbers("coordinates")?;
    let shape = &call.ty("x")?.shape;
    let channels = shape[1];
    let height = shape[2];
    let width = shape[3];
    let positions: usize = call.result_type().shape[2..].iter().product();
    call.result((0..call.result_type().count()).map(|at| {
        let plane = at / positions;
        let point = &coordinates[2 * (plane / channels * positions + at % positions)..];
        let rows = sampler.pixels(point[1], height);
        let columns = sampler.pixels(point[0], width);
        let mut sum = 0.0;
        for (row, down) in rows {
            for (column, across) in columns {
                let weight = down * across;
                // A corner that does not count may be infinite.
                if weight == 0.0 {
                    continue;
                }
                sum += weight
                    * match row.zip(column) {
                        Some((row, column)) => x[(plane * height + row) * width + column],
                        None => filler,
                    };
            }
        }
        sum
    }))
}

fn affine(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let x = s.get("x")?;
    let matrix = s.get("transform_matrix")?;
    ensure!(
        call.text_or("coordinates_mode", "")? == "normalized_minus_one_to_one"
            && call.flag("align_corners")?,
        "only normalized_minus_one_to_one coordinates with aligned corners are defined"
    );
    let height = call.positive_or("output_height", 1)?;
    let width = call.positive_or("output_width", 1)?;
    let shape = s.shape(x);
    let entries = s.shape(matrix);
    ensure!(
        shape.len() == 4 && (entries == [1, 6] || entries == [shape[0], 6]),
        "`transform_matrix` must be [1, 6] or [batch, 6] for `x` {shape:?}, not {entries:?}"
    );
    let matrix = s.cast(matrix, DType::Fp32)?;
    let matrix = s.reshape(matrix, &[entries[0], 1, 2, 3])?;
    let column = |s: &mut Decomposer, index| {
        let column = s.narrow(matrix, 3, index, 1)?;
        s.reshape(column, &[entries[0], 1, 1, 2])
    };
    let mut grid = column(s, 2)?;
    for (index, count, spread) in [(0, width, [1, 1, width, 1]), (1, height, [1, height, 1, 1])] {
        let positions = s.op(OpKind::Range1d, args![start = 0f32, end = count as f32, step = 1f32])?;
        let positions = s.with(OpKind::Mul, positions, 2.0 / (count - 1).max(1) as f64)?;
        let positions = s.with(OpKind::Sub, positions, if count > 1 { 1.0 } else { 0.0 })?;
        let positions = s.reshape(positions, &spread)?;
        let column = column(s, index)?;
        let term = s.binary(OpKind::Mul, positions, column)?;
        grid = s.binary(OpKind::Add, grid, term)?;
    }
    let mut operands = args![x = x, coordinates = s.broadcast(grid, &[shape[0], height, width, 2])?];
    for name in ["sampling_mode", "padding_mode", "padding_value", "coordinates_mode", "align_corners"] {
        operands.push((name, s.get(name)?.into()));
    }
    Ok(vec![s.op(OpKind::Resample, operands)?])
}

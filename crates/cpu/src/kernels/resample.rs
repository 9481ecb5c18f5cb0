//! Bilinear `resample` with constant or border padding, as in deformable attention and optical flow.

use anekit_mil::Result;
use anekit_mil::ops::Call;

use crate::buffers::Buffer;
use crate::gemm::Machine;

/// The four pixels around a point, with their weights. A place past the plane is padding.
type Corners = [(usize, f32); 4];

pub fn resample(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let padding = call.text_or("padding_mode", "")?;
    let is_common = call.text_or("sampling_mode", "")? == "bilinear"
        && call.text_or("coordinates_mode", "")? == "normalized_minus_one_to_one"
        && matches!(padding, "constant" | "border");
    let (&[_, channels, height, width], true) = (&call.ty("x")?.shape[..], is_common) else {
        return Ok(None);
    };
    let is_aligned = call.flag("align_corners")?;
    let neighbours = |coordinate: f32, extent: usize| {
        let unit = (f64::from(coordinate) + 1.0) / 2.0;
        let place = if is_aligned { unit * (extent - 1) as f64 } else { unit * extent as f64 - 0.5 };
        let below = place.floor();
        [(below, 1.0 - (place - below)), (below + 1.0, place - below)].map(|(at, weight)| {
            let within = at.clamp(0.0, (extent - 1) as f64);
            ((padding == "border" || within == at).then_some(within as usize), weight)
        })
    };
    let corners = |&[x, y]: &[f32; 2]| -> Corners {
        let rows = neighbours(y, height);
        let columns = neighbours(x, width);
        std::array::from_fn(|corner| {
            let (row, down) = rows[corner / 2];
            let (column, across) = columns[corner % 2];
            (row.zip(column).map_or(usize::MAX, |(row, column)| row * width + column), (down * across) as f32)
        })
    };
    let points: Vec<_> = call.tensor("coordinates")?.to_f32().as_chunks().0.iter().map(corners).collect();
    let positions = call.result_type().shape[2..].iter().product();
    let filler = call.number_or("padding_value", 0.0)? as f32;
    let x = call.tensor("x")?.to_f32();
    Ok(Some(machine.fill_rows(call, positions, |plane, results| {
        let pixels = &x[plane * height * width..][..height * width];
        for (result, corners) in results.iter_mut().zip(&points[plane / channels * positions..]) {
            // A corner that does not count may be infinite.
            let counted = corners.iter().filter(|&&(_, weight)| weight != 0.0);
            *result = counted.map(|&(place, weight)| weight * pixels.get(place).unwrap_or(&filler)).sum();
        }
    })))
}

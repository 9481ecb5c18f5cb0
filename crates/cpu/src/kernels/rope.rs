//! Rotary position embedding.

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::rotated_channels;

use crate::buffers::Buffer;
use crate::gemm::Machine;

pub fn rope(machine: &Machine, call: &Call) -> Result<Buffer> {
    let x = call.tensor("x")?.to_f32();
    let cos = call.tensor("cos")?.to_f32();
    let sin = call.tensor("sin")?.to_f32();
    let width = call.result_type().width();
    let size = call.ty("cos")?.width();
    let half = rotated_channels(call)? / 2;
    Ok(machine.fill_rows(call, width, |index, row| {
        // Every sequence of a batch has the same angles.
        let angles = index * size % cos.len();
        let (cos_low, cos_high) = cos[angles..][..size].split_at(half);
        let (sin_low, sin_high) = sin[angles..][..size].split_at(half);
        for (head, source) in row.chunks_exact_mut(size).zip(x[index * width..].chunks_exact(size)) {
            let (low, high) = head.split_at_mut(half);
            let (x_low, x_high) = source.split_at(half);
            for at in 0..half {
                low[at] = x_low[at] * cos_low[at] - x_high[at] * sin_low[at];
                high[at] = x_high[at] * cos_high[at] + x_low[at] * sin_high[at];
            }
            for at in half..size - half {
                high[at] = x_high[at] * cos_high[at];
            }
        }
    }))
}

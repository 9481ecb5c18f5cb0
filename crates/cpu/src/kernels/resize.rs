//! Nearest and linear resizing, one axis after another.

use anekit_mil::ops::resize::Tap;
use anekit_mil::{Tensor, shape};

use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::stages::Stage;

/// `axes` ascend. The last goes first, since its runs are the shortest and an image grows as a rule.
pub fn resize(machine: &Machine, x: &Tensor, axes: &[(usize, Vec<Tap>)], stages: &[Stage]) -> Buffer {
    let changes = |(axis, taps): &&(usize, Vec<Tap>)| {
        let is_kept = |(at, tap): (usize, &Tap)| tap.low == at && tap.share == 0.0;
        taps.len() != x.shape()[*axis] || !taps.iter().enumerate().all(is_kept)
    };
    let changed: Vec<_> = axes.iter().filter(changes).collect();
    let floats = x.to_f32();
    let mut shape = x.shape().to_vec();
    let mut resized: Option<Buffer> = None;
    for (index, (axis, taps)) in changed.into_iter().enumerate().rev() {
        let (_, extent, run) = shape::around(&shape, *axis);
        let source = resized.as_deref().unwrap_or(&floats);
        let stages = if index == 0 { stages } else { &[] };
        resized = Some(resize_axis(machine, source, extent, run, taps, stages));
        shape[*axis] = taps.len();
    }
    resized.unwrap_or_else(|| machine.fill(x.count(), 1, stages, |start, part| x.read_f32(start, part)))
}

/// Resizes the middle axis of `[blocks, extent, run]`.
fn resize_axis(
    machine: &Machine,
    x: &[f32],
    extent: usize,
    run: usize,
    taps: &[Tap],
    stages: &[Stage],
) -> Buffer {
    machine.fill(x.len() / extent * taps.len(), run, stages, |start, part| {
        machine.isa.vectorized(
            #[inline(always)]
            || {
                let mut block = &x[start / run / taps.len() * extent * run..];
                let mut position = start / run % taps.len();
                for target in part.chunks_exact_mut(run) {
                    let tap = taps[position];
                    blend(
                        &block[tap.low * run..][..run],
                        &block[tap.high * run..][..run],
                        tap.share as f32,
                        target,
                    );
                    position += 1;
                    if position == taps.len() {
                        position = 0;
                        block = &block[extent * run..];
                    }
                }
            },
        );
    })
}

/// Without a share, `high` does not count even if it is infinite.
#[inline(always)]
fn blend(low: &[f32], high: &[f32], share: f32, target: &mut [f32]) {
    let blend = |low: f32, high: f32| if share == 0.0 { low } else { low * (1.0 - share) + high * share };
    if let [only] = target {
        *only = blend(low[0], high[0]);
        return;
    }
    for ((y, &low), &high) in target.iter_mut().zip(low).zip(high) {
        *y = blend(low, high);
    }
}

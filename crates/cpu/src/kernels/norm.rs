//! Norms over axes that lie together.

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::reduction::Norm;

use super::optional_floats;
use super::reductions::{Fold, along_and_after, fold_columns, sum_of_row};
use crate::buffers::Buffer;
use crate::gemm::{Machine, Vector, VectorLoop};
use crate::pointwise::Binary;
use crate::stages::{self, Stage};
use crate::view::Operand;

pub fn norm(machine: &Machine, call: &Call, stages: &[Stage]) -> Result<Option<Buffer>> {
    let norm = Norm::of(call)?;
    let x = call.tensor("x")?;
    let Some((width, after)) = along_and_after(x.ty(), &norm.axes) else { return Ok(None) };
    if after > 1 {
        return of_columns(machine, call, &norm, [x.count() / (width * after), width, after], stages)
            .map(Some);
    }
    let gamma = optional_floats(call, "gamma")?;
    let beta = optional_floats(call, "beta")?;
    Ok(Some(machine.fill(x.count(), width, stages, |start, rows| {
        x.read_f32(start, rows);
        machine.isa.run(Rows { rows, width, norm: &norm, gamma: gamma.as_deref(), beta: beta.as_deref() });
    })))
}

/// Normalises rows in place.
struct Rows<'a> {
    rows: &'a mut [f32],
    width: usize,
    norm: &'a Norm,
    gamma: Option<&'a [f32]>,
    beta: Option<&'a [f32]>,
}

impl VectorLoop for Rows<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        /// Each pass goes through this many rows, so that none waits for its own sum.
        const TOGETHER: usize = 8;
        let width = self.width;
        // SAFETY: the caller has the instructions, and `gamma` and `beta` are as long as a row.
        unsafe {
            for rows in self.rows.chunks_mut(TOGETHER * width) {
                let mut means = [0.0; TOGETHER];
                let mut scales = [0.0; TOGETHER];
                if self.norm.centred {
                    for (mean, row) in means.iter_mut().zip(rows.chunks(width)) {
                        *mean = sum_of_row::<V>(row, None) / width as f32;
                    }
                }
                for ((scale, &mean), row) in scales.iter_mut().zip(&means).zip(rows.chunks(width)) {
                    *scale = (sum_of_row::<V>(row, Some(mean)) / width as f32 + self.norm.epsilon as f32)
                        .sqrt()
                        .recip();
                }
                for ((row, mean), scale) in rows.chunks_mut(width).zip(means).zip(scales) {
                    for (index, part) in row.chunks_mut(V::LANES).enumerate() {
                        let columns = index * V::LANES..index * V::LANES + part.len();
                        let mut y = V::load_some(part.as_ptr(), part.len())
                            .subtract(V::splat(mean))
                            .multiply(V::splat(scale));
                        if let Some(gamma) = self.gamma {
                            y = y.multiply(V::load_some(gamma[columns.clone()].as_ptr(), part.len()));
                        }
                        if let Some(beta) = self.beta {
                            y = y.add(V::load_some(beta[columns].as_ptr(), part.len()));
                        }
                        y.store_some(part.as_mut_ptr(), part.len());
                    }
                }
            }
        }
    }
}

/// A norm along the middle axis of `shape`, as an instance norm of channel-last images is.
fn of_columns(
    machine: &Machine,
    call: &Call,
    norm: &Norm,
    shape: [usize; 3],
    stages: &[Stage],
) -> Result<Buffer> {
    let [before, along, after] = shape;
    let x = call.tensor("x")?.to_f32();
    let mut means = vec![0.0; before * after];
    if norm.centred {
        means.copy_from_slice(&fold_columns(machine, &x, along, after, Fold::Sum));
        Binary::Div.apply(&mut means, &[along as f32]);
    }
    let mut scales = fold_columns(machine, &x, along, after, Fold::SquaresAbout(&means));
    for scale in scales.iter_mut() {
        *scale = (*scale / along as f32 + norm.epsilon as f32).sqrt().recip();
    }
    let mut own = Vec::new();
    for (operation, numbers) in [(Binary::Sub, &means[..]), (Binary::Mul, &scales)] {
        own.push(Stage::Combine(operation, Operand::new(numbers.into(), &[before, 1, after], &shape)));
    }
    for (operation, name) in [(Binary::Mul, "gamma"), (Binary::Add, "beta")] {
        if let Some(numbers) = optional_floats(call, name)? {
            own.push(Stage::Combine(operation, Operand::new(numbers, &[along, 1], &shape)));
        }
    }
    Ok(machine.fill(x.len(), 1, stages, |start, part| {
        part.copy_from_slice(&x[start..][..part.len()]);
        stages::apply(machine.isa, &own, start, part);
    }))
}

//! Reductions of floats.

use anekit_mil::ops::{Call, reduction};
use anekit_mil::{OpKind, Result, TensorType};

use super::TASK_ELEMENTS;
use super::softmax::exponentiate;
use crate::buffers::Buffer;
use crate::gemm::{Machine, Vector, VectorLoop};
use crate::pointwise::{Activation, Binary};

/// Rows are summed in runs of this many, those runs in pieces, and then the pieces, so that rounding errors grow slowly.
const RUN: usize = 16;
const LEAST_PIECE: usize = 8 * RUN;

/// The elements along and after some ascending axes, unless another axis comes between them.
pub fn along_and_after(ty: &TensorType, axes: &[usize]) -> Option<(usize, usize)> {
    let &first = axes.first()?;
    let &last = axes.last()?;
    let is_joined = (first..last).all(|axis| axes.contains(&axis) || ty.shape[axis] == 1);
    is_joined.then(|| (ty.shape[first..=last].iter().product(), ty.shape[last + 1..].iter().product()))
}

/// How a group of numbers becomes one.
#[derive(Clone, Copy)]
pub enum Fold<'a> {
    Sum,
    /// The sum of the squared distances from a centre, of which each result has its own.
    SquaresAbout(&'a [f32]),
    Max,
    Min,
}

pub fn has_kernel(kind: OpKind) -> bool {
    use OpKind::{ReduceL2Norm, ReduceLogSumExp, ReduceMax, ReduceMean, ReduceMin, ReduceSum};
    matches!(kind, ReduceSum | ReduceMean | ReduceMax | ReduceMin | ReduceL2Norm | ReduceLogSumExp)
}

pub fn reduce(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let ty = call.ty("x")?;
    if !ty.dtype.is_float() {
        return Ok(None);
    }
    let axes = reduction::axes(call)?;
    let along = ty.count() / call.result_type().count();
    let mut x = call.tensor("x")?.clone();
    let after = match along_and_after(ty, &axes) {
        Some((_, after)) if call.op.kind != OpKind::ReduceLogSumExp => after,
        // The axes are brought together, as the last ones.
        _ => {
            let kept = (0..ty.rank()).filter(|axis| !axes.contains(axis));
            x = machine.permute(&x, &kept.chain(axes.iter().copied()).collect::<Vec<_>>());
            1
        }
    };
    let x = x.to_f32();
    if call.op.kind == OpKind::ReduceLogSumExp {
        return Ok(log_sum_exp(machine, &x, along));
    }
    let origins;
    let fold = match call.op.kind {
        OpKind::ReduceMax => Fold::Max,
        OpKind::ReduceMin => Fold::Min,
        OpKind::ReduceL2Norm => {
            origins = vec![0.0; x.len() / along];
            Fold::SquaresAbout(&origins)
        }
        _ => Fold::Sum,
    };
    let mut result = if after == 1 {
        fold_rows(machine, &x, along, fold)
    } else {
        fold_columns(machine, &x, along, after, fold)
    };
    match call.op.kind {
        OpKind::ReduceMean => Binary::Div.apply(&mut result, &[along as f32]),
        OpKind::ReduceL2Norm => {
            // Squares leave fp32's range long before their root does.
            let is_out_of_range = |(index, sum): (usize, &f32)| {
                let mut group =
                    x[index / after * along * after + index % after..].iter().step_by(after).take(along);
                !(1e-30..=f32::MAX).contains(sum) && group.any(|&number| number != 0.0)
            };
            if result.iter().enumerate().any(is_out_of_range) {
                return Ok(None);
            }
            Activation::Sqrt.apply(machine.isa, &mut result);
        }
        _ => {}
    }
    Ok(Some(result))
}

/// Leaves rows without a finite answer to plain evaluation.
fn log_sum_exp(machine: &Machine, x: &[f32], width: usize) -> Option<Buffer> {
    let mut result = machine.buffers.take(x.len() / width);
    machine.threads.for_chunks(&mut result, TASK_ELEMENTS.div_ceil(width), |start, results| {
        let mut rows = machine.buffers.take(results.len() * width);
        rows.copy_from_slice(&x[start * width..][..results.len() * width]);
        machine.isa.run(LogSumExp { rows: &mut rows, results });
    });
    result.iter().all(|number| number.is_finite()).then_some(result)
}

struct LogSumExp<'a> {
    rows: &'a mut [f32],
    results: &'a mut [f32],
}

impl VectorLoop for LogSumExp<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let width = self.rows.len() / self.results.len();
        for (result, row) in self.results.iter_mut().zip(self.rows.chunks_mut(width)) {
            // SAFETY: the caller's promise is the same.
            let (largest, sum) = unsafe { exponentiate::<V>(row) };
            // Beside a term that dominates, fp32 would drop the others, of which a small log-probability consists.
            let sum = if sum < 2.0 { row.iter().map(|&term| f64::from(term)).sum() } else { f64::from(sum) };
            *result = largest + sum.ln() as f32;
        }
    }
}

/// The sum of a row, or of its squared distances from a centre.
///
/// # Safety
/// `V`'s instructions must be available.
#[inline(always)]
pub unsafe fn sum_of_row<V: Vector>(row: &[f32], centre: Option<f32>) -> f32 {
    const SUMS: usize = 4;
    let (whole, rest) = row.split_at(row.len() / V::LANES * V::LANES);
    let term = |x: f32| centre.map_or(x, |centre| (x - centre) * (x - centre));
    let mut total = f64::from(rest.iter().map(|&x| term(x)).sum::<f32>());
    for piece in whole.chunks(TASK_ELEMENTS) {
        // SAFETY: the caller has the instructions, and each part is a whole register.
        unsafe {
            let mut sums = [V::splat(0.0); SUMS];
            for part in piece.chunks_exact(V::LANES) {
                let x = V::load_f32(part.as_ptr());
                let [oldest, b, c, d] = sums;
                let sum = match centre {
                    Some(centre) => {
                        oldest.add_product(x.subtract(V::splat(centre)), x.subtract(V::splat(centre)))
                    }
                    None => oldest.add(x),
                };
                // Taking turns, no sum waits for the last.
                sums = [b, c, d, sum];
            }
            let [a, b, c, d] = sums;
            total += f64::from(a.add(b).add(c.add(d)).fold(|x, y| x + y));
        }
    }
    total as f32
}

/// Folds each row of `width` numbers. Squares are taken about zero.
fn fold_rows(machine: &Machine, x: &[f32], width: usize, fold: Fold) -> Buffer {
    let mut result = machine.buffers.take(x.len() / width);
    machine.threads.for_chunks(&mut result, TASK_ELEMENTS.div_ceil(width), |start, results| {
        machine.isa.run(Rows { rows: &x[start * width..], width, fold, results });
    });
    result
}

struct Rows<'a> {
    rows: &'a [f32],
    width: usize,
    fold: Fold<'a>,
    results: &'a mut [f32],
}

impl VectorLoop for Rows<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        for (result, row) in self.results.iter_mut().zip(self.rows.chunks(self.width)) {
            // SAFETY: the caller's promise is the same.
            *result = unsafe {
                match self.fold {
                    Fold::Sum => sum_of_row::<V>(row, None),
                    Fold::SquaresAbout(_) => sum_of_row::<V>(row, Some(0.0)),
                    Fold::Max => largest_multiple::<V>(row, 1.0),
                    Fold::Min => -largest_multiple::<V>(row, -1.0),
                }
            };
        }
    }
}

/// The largest of a row's numbers, each times `sign`. A NaN wins.
#[inline(always)]
unsafe fn largest_multiple<V: Vector>(row: &[f32], sign: f32) -> f32 {
    let larger = |x: f32, y: f32| if x > y || x.is_nan() { x } else { y };
    if row.len() < V::LANES {
        return row.iter().map(|x| sign * x).fold(f32::NEG_INFINITY, larger);
    }
    // SAFETY: the caller has the instructions, and each part is a whole register.
    unsafe {
        let mut largest = V::load_f32(row[row.len() - V::LANES..].as_ptr()).multiply(V::splat(sign));
        for part in row.chunks_exact(V::LANES) {
            largest = largest.max(V::load_f32(part.as_ptr()).multiply(V::splat(sign)));
        }
        largest.fold(larger)
    }
}

/// Folds the middle axis of `[groups, along, after]`.
pub fn fold_columns(machine: &Machine, x: &[f32], along: usize, after: usize, fold: Fold) -> Buffer {
    let piece = along.min(LEAST_PIECE.max(TASK_ELEMENTS / after));
    let pieces = along.div_ceil(piece);
    let mut result = machine.buffers.take(x.len() / along * pieces);
    let chunk = TASK_ELEMENTS.div_ceil(piece).next_multiple_of(after);
    machine.threads.for_chunks(&mut result, chunk, |start, targets| {
        for (index, target) in (start / after..).zip(targets.chunks_mut(after)) {
            let group = index / pieces;
            let first = index % pieces * piece;
            let rows = &x[(group * along + first) * after..][..piece.min(along - first) * after];
            let fold = match fold {
                Fold::SquaresAbout(centres) => Fold::SquaresAbout(&centres[group * after..][..after]),
                _ => fold,
            };
            machine.isa.run(Columns { rows, fold, target });
        }
    });
    match fold {
        _ if pieces == 1 => result,
        Fold::SquaresAbout(_) => fold_columns(machine, &result, pieces, after, Fold::Sum),
        _ => fold_columns(machine, &result, pieces, after, fold),
    }
}

/// Folds one or more rows, each as long as `target`.
struct Columns<'a> {
    rows: &'a [f32],
    fold: Fold<'a>,
    target: &'a mut [f32],
}

impl VectorLoop for Columns<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let width = self.target.len();
        let is_sum = matches!(self.fold, Fold::Sum | Fold::SquaresAbout(_));
        let start = if is_sum { -0.0 } else { f32::NEG_INFINITY };
        self.target.fill(start);
        for run in self.rows.chunks(RUN * width) {
            for column in (0..width).step_by(V::LANES) {
                let lanes = V::LANES.min(width - column);
                let rows = run.chunks_exact(width).map(|row| row[column..].as_ptr());
                let target = self.target[column..].as_mut_ptr();
                // SAFETY: the caller has the instructions, and each slice has `lanes` floats from `column` on.
                unsafe {
                    let minus = V::splat(-1.0);
                    let mut folded = V::splat(start);
                    match self.fold {
                        Fold::Sum => {
                            for row in rows {
                                folded = folded.add(V::load_some(row, lanes));
                            }
                        }
                        Fold::SquaresAbout(centres) => {
                            let centre = V::load_some(centres[column..][..lanes].as_ptr(), lanes);
                            for row in rows {
                                let distance = V::load_some(row, lanes).subtract(centre);
                                folded = folded.add_product(distance, distance);
                            }
                        }
                        Fold::Max => {
                            for row in rows {
                                folded = folded.max(V::load_some(row, lanes));
                            }
                        }
                        Fold::Min => {
                            for row in rows {
                                folded = folded.max(V::load_some(row, lanes).multiply(minus));
                            }
                        }
                    }
                    let earlier = V::load_some(target, lanes);
                    let both = if is_sum { earlier.add(folded) } else { earlier.max(folded) };
                    both.store_some(target, lanes);
                }
            }
        }
        if matches!(self.fold, Fold::Min) {
            Binary::Mul.apply(self.target, &[-1.0]);
        }
    }
}

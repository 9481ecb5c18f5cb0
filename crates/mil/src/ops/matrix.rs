//! Matrix products and determinants.

use super::{Call, OpDef, option, tensor};
use crate::{Result, Tensor, TensorType, bail, ensure, shape};

/// Unlike MIL's, this `linear` takes weights of any float type, so that they stay as they were stored.
pub(super) const LINEAR: OpDef =
    OpDef::new(&[tensor("x"), tensor("weight"), tensor("bias").optional()], linear_type, linear)
        .with_macs(|call| Ok(call.ty("x")?.rows() * call.ty("weight")?.count()));

pub(super) const MATMUL: OpDef = OpDef::new(
    &[tensor("x"), tensor("y"), option("transpose_x"), option("transpose_y")],
    matmul_type,
    matmul,
)
.with_macs(|call| Ok(call.result_type().count() * Matmul::of(call)?.depth))
.decomposed_when(|call| call.ty("x").is_ok_and(|x| x.dtype.is_integer()), super::contraction::integer_matmul);

/// Not MIL's: the determinant of each square matrix in the last two axes.
pub(super) const DET: OpDef = OpDef::new(&[tensor("x")], det_type, det)
    .with_macs(|call| Ok(call.ty("x")?.count() * call.ty("x")?.width() / 3));

fn det_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.float("x")?;
    match &x.shape[..] {
        [batch @ .., rows, columns] if rows == columns => Ok(vec![x.with_shape(batch)]),
        shape => bail!("the last two axes of `x` must hold square matrices, but its shape is {shape:?}"),
    }
}

fn det(call: &Call) -> Result<Vec<Tensor>> {
    let size = call.ty("x")?.width();
    let mut numbers = call.numbers("x")?;
    let matrices = 0..call.result_type().count();
    call.result(matrices.map(|index| eliminate(&mut numbers[index * size * size..][..size * size], size)))
}

/// Gives a matrix's determinant by Gaussian elimination, with the largest entry of each column as its pivot.
fn eliminate(matrix: &mut [f64], size: usize) -> f64 {
    let mut product = 1.0;
    for column in 0..size {
        let magnitude = |row: usize| matrix[row * size + column].abs();
        let largest = (column..size).max_by(|&a, &b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(column);
        if largest != column {
            for at in 0..size {
                matrix.swap(largest * size + at, column * size + at);
            }
            product = -product;
        }
        let pivot = matrix[column * size + column];
        if pivot == 0.0 {
            return 0.0;
        }
        product *= pivot;
        for row in column + 1..size {
            let factor = matrix[row * size + column] / pivot;
            for at in column..size {
                matrix[row * size + at] -= factor * matrix[column * size + at];
            }
        }
    }
    product
}

pub(super) fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn linear_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.float("x")?;
    let weight = call.float("weight")?;
    ensure!(
        x.rank() > 0 && weight.rank() == 2 && weight.width() == x.width(),
        "`x` is {:?}, so `weight` must be [outputs, {}], not {:?}",
        x.shape,
        x.width(),
        weight.shape
    );
    call.check_optional("bias", &weight.shape[..1])?;
    Ok(vec![x.with_shape([&x.shape[..x.rank() - 1], &weight.shape[..1]].concat())])
}

fn linear(call: &Call) -> Result<Vec<Tensor>> {
    let depth = call.ty("x")?.width();
    let result = call.result_type();
    let x = call.numbers("x")?;
    let weight = call.numbers("weight")?;
    let bias = call.numbers_or("bias", 0.0, result.width())?;
    call.result((0..result.count()).map(|index| {
        let row = index / result.width();
        let column = index % result.width();
        bias[column] + dot(&x[row * depth..][..depth], &weight[column * depth..][..depth])
    }))
}

/// A `matmul` as a batch of `[rows, depth]` by `[depth, columns]` products.
#[derive(Clone, Debug)]
pub struct Matmul {
    pub batch: Vec<usize>,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub transpose_x: bool,
    pub transpose_y: bool,
    /// The operands' shapes, with a vector seen as a matrix.
    pub x_shape: Vec<usize>,
    pub y_shape: Vec<usize>,
}

impl Matmul {
    pub fn of(call: &Call) -> Result<Self> {
        let x = call.ty("x")?;
        let y = call.ty("y")?;
        ensure!(x.dtype != crate::DType::Bool, "cannot multiply bools; cast them first");
        ensure!(x.dtype == y.dtype, "`x` is {x} and `y` is {y}; cast one to the other's type");
        ensure!(x.rank() > 0 && y.rank() > 0, "a scalar cannot be an operand; use mul");
        // A vector is a row on the left and, once transposed, a column on the right.
        let transpose_x = call.flag("transpose_x")? && x.rank() > 1;
        let transpose_y = call.flag("transpose_y")? || y.rank() == 1;
        let x_shape = shape::with_rank(&x.shape, 2);
        let y_shape = shape::with_rank(&y.shape, 2);
        let split = |shape: &[usize], transposed: bool| {
            let (batch, matrix) = shape.split_at(shape.len() - 2);
            (batch.to_vec(), matrix[usize::from(transposed)], matrix[usize::from(!transposed)])
        };
        let (x_batch, rows, depth) = split(&x_shape, transpose_x);
        let (y_batch, y_depth, columns) = split(&y_shape, transpose_y);
        ensure!(
            depth == y_depth,
            "cannot multiply {:?} by {:?}: the inner sizes are {depth} and {y_depth}",
            x.shape,
            y.shape
        );
        let batch = shape::broadcast(&x_batch, &y_batch)?;
        Ok(Self { batch, rows, depth, columns, transpose_x, transpose_y, x_shape, y_shape })
    }

    /// Both operands with the whole batch and the summed axis last: `[batch, rows or columns, depth]`.
    pub fn depth_last(&self, x: &Tensor, y: &Tensor) -> (Tensor, Tensor) {
        let arrange = |operand: Tensor, transpose: bool, extent: usize| {
            let operand = if transpose { operand.transpose() } else { operand };
            let whole = operand.broadcast_to(&[&self.batch[..], &[extent, self.depth]].concat());
            whole.reshape([self.batch.iter().product(), extent, self.depth])
        };
        (
            arrange(x.reshape(self.x_shape.clone()), self.transpose_x, self.rows),
            arrange(y.reshape(self.y_shape.clone()), !self.transpose_y, self.columns),
        )
    }
}

fn matmul_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    let y = call.ty("y")?;
    let product = Matmul::of(call)?;
    let mut shape = product.batch;
    shape.extend((x.rank() > 1).then_some(product.rows));
    shape.extend((y.rank() > 1).then_some(product.columns));
    Ok(vec![x.with_shape(shape)])
}

fn matmul(call: &Call) -> Result<Vec<Tensor>> {
    let product @ Matmul { rows, depth, columns, .. } = &Matmul::of(call)?;
    let (x, y) = product.depth_last(call.tensor("x")?, call.tensor("y")?);
    let x = x.to_f64();
    let y = y.to_f64();
    call.result((0..call.result_type().count()).map(|index| {
        let row = index / columns;
        let column = index / (rows * columns) * columns + index % columns;
        dot(&x[row * depth..][..*depth], &y[column * depth..][..*depth])
    }))
}

//! Arithmetic on shapes and strides. Tensors are row-major.

use crate::{Result, bail, ensure};

/// The most elements that one tensor may have.
pub const MAX_ELEMENTS: usize = 1 << 31;
/// The most axes that one tensor may have.
pub const MAX_RANK: usize = 16;

/// The number of elements in a shape, refusing shapes past the limits.
pub fn checked_count(shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, "a tensor has {} axes; the limit is {MAX_RANK}", shape.len());
    // An empty axis must not excuse the others, whose product is still taken for strides.
    let extent = shape.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim.max(1)));
    ensure!(
        extent.is_some_and(|count| count <= MAX_ELEMENTS),
        "the shape {shape:?} is too large: a tensor holds at most {MAX_ELEMENTS} elements"
    );
    Ok(shape.iter().product())
}

/// Refuses work that needs more memory than the system will promise. A failed allocation would abort.
pub fn check_memory(bytes: usize) -> Result<()> {
    const ALWAYS_THERE: usize = 1 << 28;
    // The pages are never touched, so asking costs next to nothing.
    let mut probe = Vec::<u8>::new();
    let is_granted = bytes <= ALWAYS_THERE || probe.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(&probe);
    ensure!(
        is_granted,
        "this needs about {:.1} GiB at once, which is more memory than this machine will give; use smaller shapes",
        bytes as f64 / f64::from(1 << 30)
    );
    Ok(())
}

pub fn strides(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// Resolves an axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&resolved), "axis {axis} does not exist in a tensor of rank {rank}");
    Ok(resolved as usize)
}

/// Resolves a list of distinct axes.
pub fn axes(list: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &entry in list {
        let entry = axis(entry, rank)?;
        ensure!(!resolved.contains(&entry), "the axes {list:?} name axis {entry} twice");
        resolved.push(entry);
    }
    Ok(resolved)
}

/// The elements before, along and after an axis.
pub fn around(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product())
}

/// The shape with ones in front, up to `rank` axes.
pub fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    std::iter::repeat_n(1, rank.saturating_sub(shape.len())).chain(shape.iter().copied()).collect()
}

/// The shape that two operands broadcast to, by numpy's rule.
pub fn broadcast(left: &[usize], right: &[usize]) -> Result<Vec<usize>> {
    let rank = left.len().max(right.len());
    let pairs = with_rank(left, rank).into_iter().zip(with_rank(right, rank));
    pairs
        .map(|pair| match pair {
            (1, extent) | (extent, 1) => Ok(extent),
            (extent, other) if extent == other => Ok(extent),
            _ => bail!("the shapes {left:?} and {right:?} do not broadcast"),
        })
        .collect()
}

/// Strides that read a tensor of `shape` as if it were repeated to fill `rank` axes.
pub fn broadcast_strides(shape: &[usize], rank: usize) -> Vec<isize> {
    let shape = with_rank(shape, rank);
    strides(&shape).into_iter().zip(shape).map(|(stride, dim)| if dim == 1 { 0 } else { stride }).collect()
}

/// The offset, under `strides`, of the element whose row-major position in `shape` is `index`.
pub fn offset(mut index: usize, shape: &[usize], strides: &[isize]) -> isize {
    let mut offset = 0;
    for (&dim, &stride) in shape.iter().zip(strides).rev() {
        offset += (index % dim) as isize * stride;
        index /= dim;
    }
    offset
}

/// Walks a broadcast result in rows, each as long as both operands allow: along a row an operand either
/// runs in step or repeats one element.
pub struct BroadcastRows {
    outer: Vec<usize>,
    width: usize,
    /// Each operand's strides over the outer axes, and its elements in a row.
    operands: [(Vec<isize>, usize); 2],
}

impl BroadcastRows {
    pub fn new(result: &[usize], operands: [&[usize]; 2]) -> Self {
        let rank = result.len();
        let operands = operands.map(|shape| with_rank(shape, rank));
        let is_row = |first: usize| {
            operands
                .iter()
                .all(|shape| shape[first..] == result[first..] || shape[first..].iter().all(|&dim| dim == 1))
        };
        let first = (0..rank).find(|&first| is_row(first)).unwrap_or(rank);
        let operands = operands.map(|shape| {
            (broadcast_strides(&shape, rank)[..first].to_vec(), shape[first..].iter().product())
        });
        Self { outer: result[..first].to_vec(), width: result[first..].iter().product(), operands }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// The elements of each operand that make up a row.
    pub fn sources(&self, row: usize) -> [std::ops::Range<usize>; 2] {
        self.operands.each_ref().map(|(strides, length)| {
            let start = offset(row, &self.outer, strides) as usize;
            start..start + length
        })
    }
}

//! The shapes that a call might be padded to, and the padding of its inputs.
//!
//! These are only guesses from the extents. [A proof](super::padded) decides whether one is used.

use anekit_compiler::LANES;
use anekit_compiler::padding::Places;
use anekit_mil::{Tensor, shape};

/// The engine works on [`LANES`] rows at a time, so fewer save nothing. In a batch, each item gets at least this many.
const SHORTEST: usize = 16;

/// Which kinds of axis are padded. The batch is the first axis, and any other is a length.
#[derive(Clone, Copy)]
pub struct Axes {
    batch: bool,
    lengths: bool,
}

/// In the order in which they are tried.
pub const CHOICES: [Axes; 3] = [
    Axes { batch: true, lengths: true },
    Axes { batch: true, lengths: false },
    Axes { batch: false, lengths: true },
];

#[derive(Clone, PartialEq)]
pub struct Bucket {
    pub shapes: Vec<Vec<usize>>,
    /// Where each input begins on each axis.
    starts: Vec<Vec<usize>>,
}

/// The lengths of a decoder's step. Its mask spans the past and the new tokens together.
struct Step {
    past: usize,
    new: usize,
}

impl Step {
    /// `lengths` has each flexible length, and whether its input holds floats, as a past does.
    fn of(lengths: &[(usize, bool)]) -> Option<Self> {
        let total = lengths.iter().map(|(length, _)| *length).max()?;
        let (past, _) = *lengths.iter().find(|(length, is_float)| *is_float && *length < total)?;
        let new = total - past;
        let is_known = |(length, _): &(usize, bool)| [past, new, total].contains(length);
        (past != new && lengths.iter().all(is_known)).then_some(Self { past, new })
    }

    /// The past is padded before, so that the new tokens follow it directly. Gives an axis's start and extent.
    fn pad(&self, length: usize, round: impl Fn(usize) -> usize) -> (usize, usize) {
        let new = if self.new == 1 { 1 } else { round(self.new) };
        let past = if self.past == 0 { 0 } else { round(self.past + new) - new };
        match length {
            _ if length == self.past => (past - self.past, past),
            _ if length == self.new => (0, new),
            _ => (past - self.past, past + new),
        }
    }
}

impl Bucket {
    /// `None` if the inputs need no padding on those axes.
    pub fn of(data: &[Tensor], flexible: &[Vec<usize>], axes: Axes) -> Option<Self> {
        let mut lengths = Vec::new();
        let mut rows = 1;
        for (tensor, flexible) in data.iter().zip(flexible) {
            for &axis in flexible {
                let extent = *tensor.shape().get(axis)?;
                if axis == 0 {
                    rows = rows.max(extent.next_power_of_two());
                } else {
                    lengths.push((extent, tensor.dtype().is_float()));
                }
            }
        }
        let round = |length: usize| length.next_power_of_two().max(LANES / rows).max(SHORTEST);
        let step = Step::of(&lengths);
        let mut bucket = Self {
            shapes: data.iter().map(|tensor| tensor.shape().to_vec()).collect(),
            starts: data.iter().map(|tensor| vec![0; tensor.ty().rank()]).collect(),
        };
        for (input, flexible) in flexible.iter().enumerate() {
            for &axis in flexible {
                let extent = bucket.shapes[input][axis];
                (bucket.starts[input][axis], bucket.shapes[input][axis]) = match &step {
                    _ if extent == 0 => (0, 0),
                    _ if axis == 0 && axes.batch => (0, extent.next_power_of_two()),
                    _ if axis == 0 || !axes.lengths => (0, extent),
                    Some(step) => step.pad(extent, round),
                    None => (0, round(extent)),
                };
            }
        }
        let is_padded = bucket.shapes.iter().zip(data).any(|(shape, tensor)| shape != tensor.shape());
        is_padded.then_some(bucket)
    }

    pub fn places(&self, data: &[Tensor]) -> Vec<Places> {
        let places =
            |input: usize| Places::of_box(data[input].shape(), &self.shapes[input], &self.starts[input]);
        (0..data.len()).map(places).collect()
    }

    /// An input with its padding. That repeats the nearest row, and so has no magnitudes of its own, unless a `filler`
    /// is given for the lengths.
    pub fn pad(&self, input: usize, tensor: &Tensor, filler: Option<f64>) -> Tensor {
        let mut tensor = tensor.clone();
        for (axis, (&extent, &start)) in self.shapes[input].iter().zip(&self.starts[input]).enumerate() {
            let (before, length, after) = shape::around(tensor.shape(), axis);
            if length == extent {
                continue;
            }
            let mut shape = tensor.shape().to_vec();
            if let Some(filler) = filler.filter(|_| axis > 0) {
                let mut margin = |rows: usize| {
                    shape[axis] = rows;
                    Tensor::from_numbers(
                        tensor.ty().with_shape(&shape[..]),
                        vec![filler; before * rows * after],
                    )
                };
                tensor =
                    Tensor::concat(&[margin(start), tensor.clone(), margin(extent - start - length)], axis);
                continue;
            }
            shape[axis] = extent;
            let nearest = move |outer: usize| {
                (0..extent)
                    .map(move |row| (outer * length + row.saturating_sub(start).min(length - 1)) * after)
            };
            tensor = tensor.take_runs(&shape, (0..before).flat_map(nearest), after);
        }
        tensor
    }
}

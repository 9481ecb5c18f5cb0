//! A parameter's gradient, put together from what the batches of a step return.

use std::collections::BTreeMap;

use anekit_cpu::{Floats, Threads};
use anekit_mil::{DType, Tensor, TensorType};

const CHUNK: usize = 1 << 14;

pub struct Gradient {
    ty: TensorType,
    content: Content,
    /// Kept from step to step, since fresh memory is slow. Empty until it is first needed.
    sums: Floats,
}

enum Content {
    Nothing,
    /// Most gradients come whole and once, and are used where they lie.
    Whole {
        tensor: Tensor,
        /// Copies of the few rows that a lookup has added to, by their first elements.
        patches: BTreeMap<usize, Vec<f32>>,
    },
    InSums,
}

impl Gradient {
    pub fn new(ty: TensorType) -> Self {
        Self { ty, content: Content::Nothing, sums: Floats::zeros(0) }
    }

    pub fn clear(&mut self) {
        self.content = Content::Nothing;
    }

    /// Adds to the elements from `first` on.
    pub fn add(&mut self, threads: &Threads, first: usize, term: Tensor) {
        if term.count() == self.ty.count() && matches!(self.content, Content::Nothing) {
            self.content = Content::Whole { tensor: term.cast(DType::Fp32), patches: BTreeMap::new() };
        } else if term.count() > 0 {
            let term = term.to_f32();
            let sums = &mut self.sums(threads)[first..][..term.len()];
            threads.for_chunks(sums, CHUNK, |start, sums| add_each(sums, &term[start..]));
        }
    }

    /// The indices have been looked up in the parameter, so each is within it. A negative one counts from the end.
    pub fn add_rows(&mut self, threads: &Threads, indices: &Tensor, rows: &Tensor) {
        let extent = self.ty.shape[0];
        let width = self.ty.count() / extent;
        for (position, row) in rows.to_f32().chunks_exact(width).enumerate() {
            let first = indices.integer(position).rem_euclid(extent as i128) as usize * width;
            let sums = match &mut self.content {
                Content::Whole { tensor, patches } => {
                    patches.entry(first).or_insert_with(|| floats(tensor)[first..][..width].to_vec())
                }
                _ => &mut self.sums(threads)[first..],
            };
            add_each(sums, row);
        }
    }

    /// All the elements, in runs, each with the place of its first.
    pub fn runs(&self) -> Vec<(usize, &[f32])> {
        match &self.content {
            Content::Nothing => Vec::new(),
            Content::InSums => vec![(0, &self.sums[..])],
            Content::Whole { tensor, patches } => runs(floats(tensor), patches),
        }
    }

    pub fn elements(&self) -> Vec<f32> {
        self.runs().into_iter().flat_map(|(_, run)| run).copied().collect()
    }

    fn sums(&mut self, threads: &Threads) -> &mut [f32] {
        if self.sums.is_empty() {
            self.sums = Floats::zeros(self.ty.count());
        }
        match std::mem::replace(&mut self.content, Content::InSums) {
            Content::Nothing => threads.for_chunks(&mut self.sums, CHUNK, |_, sums| sums.fill(0.0)),
            Content::Whole { tensor, patches } => {
                for (first, run) in runs(floats(&tensor), &patches) {
                    threads.for_chunks(&mut self.sums[first..][..run.len()], CHUNK, |start, sums| {
                        sums.copy_from_slice(&run[start..][..sums.len()]);
                    });
                }
            }
            Content::InSums => {}
        }
        &mut self.sums
    }
}

fn floats(tensor: &Tensor) -> &[f32] {
    tensor.as_slice().expect("it was cast to fp32")
}

fn runs<'a>(whole: &'a [f32], patches: &'a BTreeMap<usize, Vec<f32>>) -> Vec<(usize, &'a [f32])> {
    let mut runs = Vec::new();
    let mut next = 0;
    for (&first, patch) in patches {
        runs.extend([(next, &whole[next..first]), (first, &patch[..])]);
        next = first + patch.len();
    }
    runs.push((next, &whole[next..]));
    runs
}

fn add_each(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

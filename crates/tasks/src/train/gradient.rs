//! A parameter's gradient, put together from what the batches of a step return.

use anekit_cpu::{Floats, Threads};
use anekit_mil::{Tensor, TensorType};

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
    Whole(Tensor),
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
            self.content = Content::Whole(term);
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
        let sums = self.sums(threads);
        for (position, row) in rows.to_f32().chunks_exact(width).enumerate() {
            let index = indices.integer(position).rem_euclid(extent as i128) as usize;
            add_each(&mut sums[index * width..], row);
        }
    }

    pub fn elements(&self) -> std::borrow::Cow<'_, [f32]> {
        match &self.content {
            Content::Whole(whole) => whole.to_f32(),
            Content::InSums => self.sums[..].into(),
            Content::Nothing => vec![0.0; self.ty.count()].into(),
        }
    }

    fn sums(&mut self, threads: &Threads) -> &mut [f32] {
        if self.sums.is_empty() {
            self.sums = Floats::zeros(self.ty.count());
        }
        match std::mem::replace(&mut self.content, Content::InSums) {
            Content::Nothing => threads.for_chunks(&mut self.sums, CHUNK, |_, sums| sums.fill(0.0)),
            Content::Whole(whole) => {
                threads.for_chunks(&mut self.sums, CHUNK, |start, sums| whole.read_f32(start, sums))
            }
            Content::InSums => {}
        }
        &mut self.sums
    }
}

fn add_each(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

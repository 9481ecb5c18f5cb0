//! Groups texts into batches of few distinct shapes, since each shape is compiled once.

/// About how many tokens a full batch has: enough to repay reading the weights, and few enough for its
/// activations to stay on the chip.
const BATCH_TOKENS: usize = 512;
const SHORTEST: usize = 16;

/// The shapes that batches may have.
pub enum Shapes {
    /// A compiled folder's rows and length.
    Fixed([usize; 2]),
    /// One row or a full batch, of any of these lengths, which ascend.
    Buckets(Vec<usize>),
}

pub struct Batch {
    pub shape: [usize; 2],
    /// Which texts fill the first rows.
    pub texts: Vec<usize>,
}

impl Shapes {
    /// Lengths that double up to `longest`, and with `fine` those halfway too. They pad less but compile more.
    pub fn buckets(longest: usize, fine: bool) -> Self {
        let doubling = std::iter::successors(Some(SHORTEST), |length| length.checked_mul(2));
        let lengths =
            doubling.flat_map(|length| [length].into_iter().chain(fine.then_some(length + length / 2)));
        Self::Buckets(lengths.take_while(|&length| length < longest).chain([longest]).collect())
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Fixed(_) => 1,
            Self::Buckets(lengths) => 2 * lengths.len(),
        }
    }

    /// Batches for texts of these lengths, none of which is past the longest shape.
    pub fn group(&self, lengths: &[usize]) -> Vec<Batch> {
        let buckets = match self {
            Self::Fixed(shape) => {
                let texts: Vec<_> = (0..lengths.len()).collect();
                return texts
                    .chunks(shape[0])
                    .map(|texts| Batch { shape: *shape, texts: texts.into() })
                    .collect();
            }
            Self::Buckets(buckets) => buckets,
        };
        let mut members = vec![Vec::new(); buckets.len()];
        for (text, &length) in lengths.iter().enumerate() {
            members[buckets.partition_point(|&bucket| bucket < length)].push(text);
        }
        let mut batches = Vec::new();
        for (&length, texts) in buckets.iter().zip(members) {
            let full = (BATCH_TOKENS / length).max(1);
            for texts in texts.chunks(full) {
                // A batch that would be mostly padding costs more than its texts do alone.
                let rows = if 2 * texts.len() > full { full } else { 1 };
                batches.extend(
                    texts.chunks(rows).map(|texts| Batch { shape: [rows, length], texts: texts.into() }),
                );
            }
        }
        batches
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_text_gets_one_row_that_holds_it_in_a_bounded_set_of_shapes() {
        let lengths: Vec<_> = (0..3000).map(|text| 1 + text * text % 301).collect();
        for shapes in [Shapes::buckets(301, true), Shapes::buckets(301, false), Shapes::Fixed([7, 301])] {
            let batches = shapes.group(&lengths);
            let mut placed: Vec<_> = batches.iter().flat_map(|batch| batch.texts.clone()).collect();
            placed.sort_unstable();
            assert!(placed.into_iter().eq(0..lengths.len()));
            for Batch { shape: [rows, length], texts } in &batches {
                assert!(texts.len() <= *rows && texts.iter().all(|&text| lengths[text] <= *length));
            }
            assert!(batches.iter().map(|batch| batch.shape).collect::<HashSet<_>>().len() <= shapes.count());
        }
    }
}

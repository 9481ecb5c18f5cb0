//! AdamW in one pass over memory. Work is cut at fixed places, so results do not depend on the threads.

use rten_simd::SimdOp;
use rten_vecmath::SumSquare;

use crate::gemm::Isa;
use crate::threads::{Disjoint, Threads};

const CHUNK: usize = 1 << 14;

/// The settings of one step, as in PyTorch.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub learning_rate: f32,
    pub weight_decay: f32,
    /// How many updates there have been, this one included.
    pub update: u64,
    /// Every gradient is first multiplied by this, which undoes the loss scale and clips.
    pub gradient_factor: f32,
}

impl AdamW {
    const BETAS: [f32; 2] = [0.9, 0.999];
    const EPSILON: f32 = 1e-8;

    pub fn apply(self, threads: &Threads, weights: &mut [f32], moments: [&mut [f32]; 2], gradients: &[f32]) {
        let [first_bias, second_bias] =
            Self::BETAS.map(|beta| (1.0 - f64::from(beta).powf(self.update as f64)) as f32);
        let step = self.learning_rate / first_bias;
        let root_bias = second_bias.sqrt().recip();
        let kept = 1.0 - self.learning_rate * self.weight_decay;
        // A moment that decays into the subnormals would slow every later step, and can move nothing.
        let flush = |moment: f32| if moment.abs() < 1e-30 { 0.0 } else { moment };
        let moments = moments.map(Disjoint::new);
        let isa = Isa::available()[0];
        threads.for_chunks(weights, CHUNK, |start, weights| {
            // SAFETY: each task has its own range of both moments.
            let [means, squares] =
                moments.each_ref().map(|moment| unsafe { moment.part(start..start + weights.len()) });
            isa.vectorized(
                #[inline(always)]
                || {
                    for ((weight, gradient), (mean, square)) in
                        weights.iter_mut().zip(&gradients[start..]).zip(means.iter_mut().zip(squares))
                    {
                        let gradient = gradient * self.gradient_factor;
                        *mean = flush(*mean + (1.0 - Self::BETAS[0]) * (gradient - *mean));
                        *square = flush(*square + (1.0 - Self::BETAS[1]) * (gradient * gradient - *square));
                        *weight = *weight * kept - step * *mean / (square.sqrt() * root_bias + Self::EPSILON);
                    }
                },
            );
        });
    }
}

pub fn sum_of_squares(threads: &Threads, numbers: &[f32]) -> f64 {
    let mut sums = vec![0f64; numbers.len().div_ceil(CHUNK)];
    threads.for_chunks(&mut sums, 1, |index, sum| {
        sum[0] =
            SumSquare::new(&numbers[index * CHUNK..numbers.len().min((index + 1) * CHUNK)]).dispatch().into()
    });
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn follows_the_textbook_update() {
        let threads = Threads::new(2);
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let [mut weights, mut means, mut squares] = [1.0, 0.0, 0.0].map(|start| vec![start; 2 * CHUNK + 5]);
        let mut plain = vec![[1f64, 0.0, 0.0]; weights.len()];
        for update in 1..6 {
            let gradients: Vec<f32> = weights.iter().map(|_| random.random_range(-4.0..4.0)).collect();
            let step = AdamW { learning_rate: 0.1, weight_decay: 0.2, update, gradient_factor: 0.25 };
            step.apply(&threads, &mut weights, [&mut means, &mut squares], &gradients);
            for ([weight, mean, square], gradient) in
                plain.iter_mut().zip(gradients.iter().map(|&gradient| f64::from(gradient) / 4.0))
            {
                (*mean, *square) =
                    (0.9 * *mean + 0.1 * gradient, 0.999 * *square + 0.001 * gradient * gradient);
                let corrected = |moment: f64, beta: f64| moment / (1.0 - beta.powi(update as i32));
                *weight -=
                    0.1 * (0.2 * *weight + corrected(*mean, 0.9) / (corrected(*square, 0.999).sqrt() + 1e-8));
            }
            assert!(
                weights
                    .iter()
                    .zip(&plain)
                    .all(|(&weight, plain)| (f64::from(weight) - plain[0]).abs() < 1e-5)
            );
            let exact: f64 = gradients.iter().map(|&gradient| f64::from(gradient).powi(2)).sum();
            assert!((sum_of_squares(&threads, &gradients) / exact - 1.0).abs() < 1e-6);
        }
    }
}

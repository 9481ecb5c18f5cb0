//! Chooses tokens from logits, applying the settings in the order that transformers does.

use std::collections::{BTreeMap, HashMap, HashSet};

use anekit_mil::{Result, ensure};
use anekit_models::GenerationDefaults;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::GenerateOptions;
use super::logprobs::largest;
use crate::names::{LOGIT_BIAS, MIN_P, REPETITION_PENALTY, TEMPERATURE, TOP_P};

#[derive(Clone)]
pub struct Sampler {
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    repetition_penalty: f32,
    penalties: [f32; 2],
    picked: HashMap<u32, f32>,
    biases: BTreeMap<u32, f32>,
    suppressed: Vec<i64>,
    /// Emptied by the first pick.
    suppressed_first: Vec<i64>,
    random: ChaCha8Rng,
}

impl Sampler {
    pub fn new(options: &GenerateOptions, defaults: &GenerationDefaults, vocabulary: usize) -> Result<Self> {
        let temperature = options.temperature.unwrap_or(defaults.temperature);
        let top_p = options.top_p.unwrap_or(defaults.top_p);
        ensure!(
            (0.0..=f32::MAX).contains(&temperature),
            "{TEMPERATURE} must be 0 or more, not {temperature}"
        );
        ensure!((0.0..=1.0).contains(&top_p), "{TOP_P} must be from 0 to 1, not {top_p}");
        let min_p = options.min_p.unwrap_or(defaults.min_p);
        ensure!((0.0..=1.0).contains(&min_p), "{MIN_P} must be from 0 to 1, not {min_p}");
        let repetition_penalty = options.repetition_penalty.unwrap_or(defaults.repetition_penalty);
        ensure!(
            repetition_penalty > 0.0 && repetition_penalty.is_finite(),
            "{REPETITION_PENALTY} must be above 0, not {repetition_penalty}"
        );
        for (&token, &bias) in &options.logit_bias {
            ensure!(
                (token as usize) < vocabulary,
                "{LOGIT_BIAS} has the id {token}, but this model's ids are below {vocabulary}; use its own tokenizer"
            );
            ensure!(bias < f32::INFINITY, "{LOGIT_BIAS} must be a number, not {bias}");
        }
        ensure!(options.stop.iter().all(|stop| !stop.is_empty()), "a stop sequence cannot be empty");
        ensure!(
            options.penalties.iter().all(|penalty| penalty.is_finite()),
            "a penalty must be a finite number"
        );
        Ok(Self {
            penalties: options.penalties,
            picked: HashMap::new(),
            biases: options.logit_bias.clone(),
            suppressed: defaults.suppress_tokens.clone(),
            suppressed_first: defaults.begin_suppress_tokens.clone(),
            temperature,
            top_p,
            top_k: options.top_k.or(defaults.top_k).filter(|&count| count > 0).unwrap_or(usize::MAX),
            min_p,
            repetition_penalty,
            random: options.seed.map_or_else(ChaCha8Rng::from_os_rng, ChaCha8Rng::seed_from_u64),
        })
    }

    pub fn pick(&mut self, mut logits: Vec<f32>, earlier: &[u32]) -> u32 {
        self.biases.iter().for_each(|(&token, bias)| logits[token as usize] += bias);
        let [presence, frequency] = self.penalties;
        self.picked.iter().for_each(|(&token, times)| logits[token as usize] -= presence + frequency * times);
        for token in self.suppressed.iter().copied().chain(self.suppressed_first.drain(..)) {
            if let Some(logit) = usize::try_from(token).ok().and_then(|token| logits.get_mut(token)) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let token = self.draw(logits, earlier);
        if self.penalties != [0.0; 2] {
            *self.picked.entry(token).or_default() += 1.0;
        }
        token
    }

    fn draw(&mut self, mut logits: Vec<f32>, earlier: &[u32]) -> u32 {
        if self.repetition_penalty != 1.0 {
            for token in earlier.iter().collect::<HashSet<_>>() {
                let logit = &mut logits[*token as usize];
                *logit = if *logit < 0.0 {
                    *logit * self.repetition_penalty
                } else {
                    *logit / self.repetition_penalty
                };
            }
        }
        if self.temperature == 0.0 {
            return likeliest(&logits);
        }
        let top = largest(&logits);
        let mut candidates: Vec<_> = logits
            .iter()
            .map(|logit| f64::from(((logit - top) / self.temperature).exp()))
            .zip(0u32..)
            .collect();
        let likeliest_first = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let total = |candidates: &[(f64, u32)]| candidates.iter().map(|candidate| candidate.0).sum::<f64>();
        if self.top_k < candidates.len() {
            candidates.select_nth_unstable_by(self.top_k, likeliest_first);
            candidates.truncate(self.top_k);
            candidates.sort_unstable_by(likeliest_first);
        }
        if self.top_p < 1.0 {
            let whole = total(&candidates);
            let count = candidates.len() as f64;
            // Tokens below this cannot be in the nucleus, and dropping them first makes the sort short.
            let floor = (whole * (1.0 - f64::from(self.top_p)) / count).min(1.0);
            candidates.retain(|candidate| candidate.0 >= floor);
            candidates.sort_unstable_by(likeliest_first);
            candidates.truncate(reach(&candidates, whole * f64::from(self.top_p)) + 1);
        }
        candidates.retain(|candidate| candidate.0 >= self.min_p.min(1.0).into());
        let target = self.random.random::<f64>() * total(&candidates);
        candidates.get(reach(&candidates, target)).map_or(0, |candidate| candidate.1)
    }
}

/// The index at which the running total of weights reaches `target`.
fn reach(candidates: &[(f64, u32)], target: f64) -> usize {
    let mut total = 0.0;
    let reached = candidates.iter().position(|candidate| {
        total += candidate.0;
        total >= target
    });
    reached.unwrap_or(candidates.len().saturating_sub(1))
}

/// The first of any that tie.
pub fn likeliest(logits: &[f32]) -> u32 {
    let top = largest(logits);
    logits.iter().position(|&logit| logit == top).unwrap_or(0) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens of probabilities 0.1, 0.4, 0.2 and 0.3 is picked.
    fn frequencies(change: impl Fn(&mut Sampler)) -> [f64; 4] {
        let random = ChaCha8Rng::seed_from_u64(0);
        let mut sampler = Sampler {
            temperature: 1.0,
            top_p: 1.0,
            top_k: usize::MAX,
            min_p: 0.0,
            repetition_penalty: 1.0,
            penalties: [0.0; 2],
            picked: HashMap::new(),
            biases: BTreeMap::new(),
            suppressed: Vec::new(),
            suppressed_first: Vec::new(),
            random,
        };
        change(&mut sampler);
        let mut frequencies = [0.0; 4];
        (0..20_000).for_each(|_| {
            frequencies[sampler.pick([0.1f32, 0.4, 0.2, 0.3].map(f32::ln).to_vec(), &[1]) as usize] += 5e-5
        });
        frequencies
    }

    #[test]
    fn each_setting_gives_its_distribution() {
        let cases = [
            (frequencies(|_| {}), [0.1, 0.4, 0.2, 0.3]),
            (
                frequencies(|sampler| sampler.temperature = 0.5),
                [1.0, 16.0, 4.0, 9.0].map(|square| square / 30.0),
            ),
            (frequencies(|sampler| sampler.temperature = 0.0), [0.0, 1.0, 0.0, 0.0]),
            // Each pick lowers its own token, until all four are picked equally often.
            (frequencies(|sampler| sampler.penalties = [0.0, 0.1]), [0.25; 4]),
            (frequencies(|sampler| sampler.suppressed = vec![1, -1, 9]), [1.0 / 6.0, 0.0, 2.0 / 6.0, 0.5]),
            (
                frequencies(|sampler| sampler.biases = [(0, 4f32.ln()), (3, -100.0)].into()),
                [0.4, 0.4, 0.2, 0.0],
            ),
            (frequencies(|sampler| sampler.top_k = 2), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (frequencies(|sampler| sampler.top_p = 0.75), [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (frequencies(|sampler| sampler.top_p = 0.0), [0.0, 1.0, 0.0, 0.0]),
            (frequencies(|sampler| sampler.min_p = 0.6), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (
                frequencies(|sampler| sampler.repetition_penalty = 2.0),
                [0.1, 0.16, 0.2, 0.3].map(|weight| weight / 0.76),
            ),
        ];
        for (actual, expected) in cases {
            assert!(
                actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 0.012),
                "{actual:?} for {expected:?}"
            );
        }
    }
}

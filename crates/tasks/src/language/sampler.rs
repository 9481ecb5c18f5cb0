//! Chooses tokens from logits, applying the settings in the order that transformers does.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anekit_mil::{Result, ensure};
use anekit_models::GenerationDefaults;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::names::{TEMPERATURE, TOP_P};

/// Settings for one generation. Those left alone come from the model's `generation_config.json`.
#[derive(Clone, Debug)]
pub struct GenerateOptions {
    pub(super) max_tokens: usize,
    pub(super) ignore_eos: bool,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<usize>,
    seed: Option<u64>,
    pub(super) stop: Vec<String>,
    /// For presence, then for frequency.
    penalties: [f32; 2],
    cancel: Option<Arc<AtomicBool>>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 512,
            ignore_eos: false,
            temperature: None,
            top_p: None,
            top_k: None,
            seed: None,
            stop: Vec::new(),
            penalties: [0.0; 2],
            cancel: None,
        }
    }
}

impl GenerateOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most new tokens; 512 by default.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Goes on past the model's end token.
    pub fn ignore_eos(self, ignore_eos: bool) -> Self {
        Self { ignore_eos, ..self }
    }

    /// Divides the logits before sampling; 0 always takes the likeliest token.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Samples from the fewest likeliest tokens whose probabilities add up to this.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p: Some(top_p), ..self }
    }

    /// Samples from this many of the likeliest tokens; 0 for all.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self }
    }

    /// Makes sampling repeatable.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Ends the text just before `sequence`, which may spell a special token. Each call adds one.
    pub fn stop(mut self, sequence: impl Into<String>) -> Self {
        self.stop.push(sequence.into());
        self
    }

    /// Lowers a token's logit by `presence` once it has been generated, and by `frequency` for each time.
    pub fn penalties(self, presence: f32, frequency: f32) -> Self {
        Self { penalties: [presence, frequency], ..self }
    }

    /// Lets another thread end the generation, even within a long prompt, by setting `flag`.
    pub fn cancel_on(self, flag: Arc<AtomicBool>) -> Self {
        Self { cancel: Some(flag), ..self }
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}

#[derive(Clone)]
pub struct Sampler {
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    repetition_penalty: f32,
    penalties: [f32; 2],
    picked: HashMap<u32, f32>,
    suppressed: Vec<i64>,
    /// Emptied by the first pick.
    suppressed_first: Vec<i64>,
    random: ChaCha8Rng,
}

impl Sampler {
    pub fn new(options: &GenerateOptions, defaults: &GenerationDefaults) -> Result<Self> {
        let temperature = options.temperature.unwrap_or(defaults.temperature);
        let top_p = options.top_p.unwrap_or(defaults.top_p);
        ensure!(
            (0.0..=f32::MAX).contains(&temperature),
            "{TEMPERATURE} must be 0 or more, not {temperature}"
        );
        ensure!((0.0..=1.0).contains(&top_p), "{TOP_P} must be from 0 to 1, not {top_p}");
        ensure!(options.stop.iter().all(|stop| !stop.is_empty()), "a stop sequence cannot be empty");
        ensure!(
            options.penalties.iter().all(|penalty| penalty.is_finite()),
            "a penalty must be a finite number"
        );
        Ok(Self {
            penalties: options.penalties,
            picked: HashMap::new(),
            suppressed: defaults.suppress_tokens.clone(),
            suppressed_first: defaults.begin_suppress_tokens.clone(),
            temperature,
            top_p,
            top_k: options.top_k.or(defaults.top_k).filter(|&count| count > 0).unwrap_or(usize::MAX),
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
            random: options.seed.map_or_else(ChaCha8Rng::from_os_rng, ChaCha8Rng::seed_from_u64),
        })
    }

    pub fn pick(&mut self, mut logits: Vec<f32>, earlier: &[u32]) -> u32 {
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
        let top = largest(&logits);
        if self.temperature == 0.0 {
            return logits.iter().position(|&logit| logit == top).unwrap_or(0) as u32;
        }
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

fn largest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

pub fn log_probability(logits: &[f32], token: u32) -> f32 {
    let top = largest(logits);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
    logits[token as usize] - top - total.ln() as f32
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

//! Rotary position embeddings: the scalings that configs name, and the tables that they give.

use std::f64::consts::TAU;

use anekit_mil::{Context, Result, Tensor, bail, ensure, invalid};
use serde_json::Map;

use crate::json::{Keys, name_list};

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

pub struct Rope {
    /// Radians per position, for each pair of a head's channels.
    frequencies: Vec<f64>,
    /// Multiplies both tables.
    magnitude: f64,
}

impl Rope {
    pub fn configure(keys: &mut Keys, head_size: usize, max_positions: usize) -> Result<Self> {
        let theta = keys.positive("rope_theta")?.unwrap_or(10000.0);
        let original_length = keys.positive(ORIGINAL_LENGTH)?;
        // As in transformers, the older spelling wins where both are given.
        let newer: Map<_, _> = keys.take("rope_parameters")?.unwrap_or_default();
        let older: Map<_, _> = keys.take("rope_scaling")?.unwrap_or_default();
        let (key, map) = if older.is_empty() { ("rope_parameters", newer) } else { ("rope_scaling", older) };
        let mut scaling = Keys(map);
        scaling.0.extend(original_length.map(|length| (ORIGINAL_LENGTH.into(), length.into())));
        let rope =
            Self::scaled(&mut scaling, theta, head_size, max_positions as f64).at(|| format!("`{key}`"))?;
        // transformers warns of keys that the type does not have, so they join the config's unknown ones.
        let unknown = scaling.0.into_iter().filter(|(_, value)| !value.is_null());
        keys.0.extend(unknown.map(|(name, value)| (format!("{key}.{name}"), value)));
        Ok(rope)
    }

    fn scaled(keys: &mut Keys, theta: f64, head_size: usize, max_positions: f64) -> Result<Self> {
        let theta = keys.positive("rope_theta")?.unwrap_or(theta);
        ensure!(theta > 1.0, "`rope_theta` must be above 1, not {theta}");
        let original_length = keys.positive(ORIGINAL_LENGTH)?.unwrap_or(max_positions);
        let frequency = |pair: usize| theta.powf(-2.0 * pair as f64 / head_size as f64);
        let mut rope = Self { frequencies: (0..head_size / 2).map(frequency).collect(), magnitude: 1.0 };
        let kind = keys.take::<String>("rope_type")?.or(keys.take("type")?);
        match kind.as_deref().unwrap_or("default") {
            "default" => {}
            // It departs from the default only past `max_position_embeddings`, where the context ends.
            "dynamic" => drop(required(keys, "factor")?),
            "linear" => rope.slow_down(required(keys, "factor")?, |_, _| 1.0),
            "llama3" => rope.llama3(keys, original_length)?,
            "yarn" => rope.yarn(keys, theta, original_length, max_positions)?,
            other => {
                bail!("the type {other:?} is not supported; use default, linear, dynamic, llama3 or yarn")
            }
        }
        ensure!(
            !keys.departs_from("partial_rotary_factor", 1),
            "`partial_rotary_factor` is not supported; use a model where it is 1"
        );
        // Settings for each channel or each type of layer belong to another kind of rope altogether.
        let foreign = keys.0.iter().filter(|(_, value)| value.is_array() || value.is_object());
        let foreign: Vec<_> = foreign.map(|(key, _)| key).collect();
        ensure!(foreign.is_empty(), "{} cannot be used with this type of scaling", name_list(foreign));
        Ok(rope)
    }

    /// Moves each frequency toward itself over `factor`, by the share that its pair and value give.
    fn slow_down(&mut self, factor: f64, share: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair as f64, *frequency).clamp(0.0, 1.0);
            *frequency *= 1.0 - share + share / factor;
        }
    }

    /// Slows the pairs that made few turns over the length that the model was trained on.
    fn llama3(&mut self, keys: &mut Keys, original_length: f64) -> Result<()> {
        let few = required(keys, "low_freq_factor")?;
        let many = required(keys, "high_freq_factor")?;
        ensure!(few < many, "`high_freq_factor` ({many}) must be above `low_freq_factor` ({few})");
        let share = |_, frequency| (many - original_length * frequency / TAU) / (many - few);
        self.slow_down(required(keys, "factor")?, share);
        Ok(())
    }

    /// As `llama3`, but the share rises evenly from pair to pair, and attention is sharpened.
    fn yarn(&mut self, keys: &mut Keys, theta: f64, original_length: f64, max_positions: f64) -> Result<()> {
        let factor = keys.positive("factor")?.unwrap_or(max_positions / original_length);
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let default_magnitude = match (unless_zero(keys, "mscale")?, unless_zero(keys, "mscale_all_dim")?) {
            (Some(above), Some(below)) => gain(above) / gain(below),
            _ => gain(1.0),
        };
        self.magnitude = keys.positive("attention_factor")?.unwrap_or(default_magnitude);

        let pairs = self.frequencies.len() as f64;
        let pair_with = |turns: f64| pairs * (original_length / (turns * TAU)).log(theta);
        let mut first = pair_with(unless_zero(keys, "beta_fast")?.unwrap_or(32.0));
        let mut last = pair_with(unless_zero(keys, "beta_slow")?.unwrap_or(1.0));
        if keys.flag("truncate", true)? {
            (first, last) = (first.floor(), last.ceil());
        }
        let first = first.max(0.0);
        let last = last.min(2.0 * pairs - 1.0);
        let span = if first == last { 0.001 } else { last - first };
        self.slow_down(factor, |pair, _| (pair - first) / span);
        // Only the dynamic variant of YaRN reads this.
        keys.0.shift_remove("finetuned");
        Ok(())
    }

    /// `wave` of each position's angles, as fp32 `[positions, head size]`.
    pub fn table(&self, positions: usize, wave: fn(f64) -> f64) -> Tensor {
        let pairs = self.frequencies.len();
        let mut table = Vec::with_capacity(positions * 2 * pairs);
        for position in 0..positions {
            // Angles are rounded to fp32, because that is what the model saw in training.
            let angles = self.frequencies.iter().map(|&frequency| position as f32 * frequency as f32);
            table.extend(angles.map(|angle| (wave(angle.into()) * self.magnitude) as f32));
            table.extend_from_within(table.len() - pairs..);
        }
        Tensor::new([positions, 2 * pairs], table)
    }
}

fn required(keys: &mut Keys, key: &str) -> Result<f64> {
    keys.positive(key)?.ok_or_else(|| invalid!("this type of scaling needs `{key}`"))
}

/// A setting for which transformers takes 0 as "not given".
fn unless_zero(keys: &mut Keys, key: &str) -> Result<Option<f64>> {
    keys.0.retain(|name, value| name != key || value.as_f64() != Some(0.0));
    keys.positive(key)
}

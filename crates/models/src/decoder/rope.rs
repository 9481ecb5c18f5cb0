//! Rotary position embeddings: the scalings that configs name, and the tables that they give.

use std::f64::consts::TAU;
use std::ops::Range;

use anekit_mil::{Context, Result, Tensor, bail, ensure, invalid};
use serde_json::{Map, Value};

use crate::json::{Keys, name_list};

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

pub struct Rope {
    pub head_size: usize,
    /// Radians per position, for each pair of the channels that turn. Those are the first of a head.
    frequencies: Vec<f64>,
    /// A length, and the frequencies for all the tokens of a text that is longer.
    long: Option<(usize, Vec<f64>)>,
    /// Multiplies both tables.
    magnitude: f64,
}

impl Rope {
    pub fn configure(keys: &mut Keys, head_size: usize, max_positions: usize) -> Result<Self> {
        Self::read(keys, head_size, max_positions, None)
    }

    /// For a family that may turn only a share of each head, which is `usual` unless the config says otherwise.
    pub fn configure_partial(
        keys: &mut Keys,
        head_size: usize,
        max_positions: usize,
        usual: f64,
    ) -> Result<Self> {
        let share = keys.positive(SHARE)?.unwrap_or(usual);
        Self::read(keys, head_size, max_positions, Some(share))
    }

    /// The config's rope settings, in either spelling.
    pub fn settings(keys: &mut Keys) -> impl Iterator<Item = &mut Map<String, Value>> {
        let settings =
            keys.0.iter_mut().filter(|(key, _)| *key == "rope_parameters" || *key == "rope_scaling");
        settings.filter_map(|(_, value)| value.as_object_mut())
    }

    fn read(keys: &mut Keys, head_size: usize, max_positions: usize, share: Option<f64>) -> Result<Self> {
        let theta = keys.positive("rope_theta")?.unwrap_or(10000.0);
        let original_length = keys.positive(ORIGINAL_LENGTH)?;
        // As in transformers, the older spelling wins where both are given.
        let newer: Map<_, _> = keys.take("rope_parameters")?.unwrap_or_default();
        let older: Map<_, _> = keys.take("rope_scaling")?.unwrap_or_default();
        let (key, map) = if older.is_empty() { ("rope_parameters", newer) } else { ("rope_scaling", older) };
        let mut scaling = Keys(map);
        scaling.0.extend(original_length.map(|length| (ORIGINAL_LENGTH.into(), length.into())));
        let rope = Self::scaled(&mut scaling, theta, head_size, max_positions as f64, share)
            .at(|| format!("`{key}`"))?;
        // transformers warns of keys that the type does not have, so they join the config's unknown ones.
        let unknown = scaling.0.into_iter().filter(|(_, value)| !value.is_null());
        keys.0.extend(unknown.map(|(name, value)| (format!("{key}.{name}"), value)));
        Ok(rope)
    }

    fn scaled(
        keys: &mut Keys,
        theta: f64,
        head_size: usize,
        max_positions: f64,
        share: Option<f64>,
    ) -> Result<Self> {
        let theta = keys.positive("rope_theta")?.unwrap_or(theta);
        ensure!(theta > 1.0, "`rope_theta` must be above 1, not {theta}");
        let original_length = keys.positive(ORIGINAL_LENGTH)?.unwrap_or(max_positions);
        let kind = keys.take::<String>("rope_type")?.or(keys.take("type")?);
        let channels = match share {
            Some(usual) if kind.as_deref() != Some("proportional") => share_of(keys, head_size, usual)?,
            _ => head_size,
        };
        let frequency = |pair: usize| theta.powf(-2.0 * pair as f64 / channels as f64);
        let frequencies = (0..channels.div_ceil(2)).map(frequency).collect();
        let mut rope = Self { head_size, frequencies, long: None, magnitude: 1.0 };
        match kind.as_deref().unwrap_or("default") {
            "default" => {}
            // It departs from the default only past `max_position_embeddings`, where the context ends.
            "dynamic" => drop(required(keys, "factor")?),
            "linear" => rope.slow_down(required(keys, "factor")?, |_, _| 1.0),
            "llama3" => rope.llama3(keys, original_length)?,
            "yarn" => rope.yarn(keys, theta, original_length, max_positions)?,
            // The pairs span the whole head, but the slowest do not turn at all.
            "proportional" => {
                rope.frequencies[share_of(keys, head_size, share.unwrap_or(1.0))? / 2..].fill(0.0);
                rope.slow_down(keys.positive("factor")?.unwrap_or(1.0), |_, _| 1.0);
            }
            // No config has this. A GGUF file keeps only the result of `llama3`.
            "gguf" => rope.frequencies = rope.slowed(keys, "factors")?,
            "longrope" if share.is_some() => rope.longrope(keys, original_length, max_positions)?,
            other => bail!(
                "the type {other:?} is not supported for this `model_type`; use default, linear, dynamic, llama3, \
                 yarn or proportional"
            ),
        }
        ensure!(
            !keys.departs_from(SHARE, 1),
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

    /// Each frequency over its own factor in the list `key`.
    fn slowed(&self, keys: &mut Keys, key: &str) -> Result<Vec<f64>> {
        let factors: Vec<f64> = keys.take(key)?.unwrap_or_default();
        let pairs = self.frequencies.len();
        ensure!(
            factors.len() == pairs
                && factors.iter().all(|&factor| factor > 0.0 && (factor as f32).is_normal()),
            "`{key}` must have a number above 0 for each of {pairs} pairs of channels"
        );
        Ok(self.frequencies.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect())
    }

    /// Each pair has a factor for a text within the original length, and another for a longer one.
    fn longrope(&mut self, keys: &mut Keys, original_length: f64, max_positions: f64) -> Result<()> {
        ensure!(original_length >= 2.0, "`{ORIGINAL_LENGTH}` must be at least 2, not {original_length}");
        let (short, long) = (self.slowed(keys, "short_factor")?, self.slowed(keys, "long_factor")?);
        self.frequencies = short;
        self.long = Some((original_length as usize, long));
        let factor = keys.positive("factor")?.unwrap_or(max_positions / original_length);
        let default_magnitude = (1.0 + factor.max(1.0).log(original_length)).sqrt();
        self.magnitude = keys.positive("attention_factor")?.unwrap_or(default_magnitude);
        Ok(())
    }

    /// How many of a head's channels turn, if not all.
    pub fn partial_channels(&self) -> Option<usize> {
        Some(2 * self.frequencies.len()).filter(|&channels| channels < self.head_size)
    }

    /// The length past which a text has other angles, if that is below `positions`.
    pub fn short_length(&self, positions: usize) -> Option<usize> {
        self.long.as_ref().map(|&(length, _)| length).filter(|&length| length < positions)
    }

    /// `wave` of each position's angles in a text of so many `positions`, as fp32 `[positions, head size]`.
    pub fn table(&self, positions: usize, wave: fn(f64) -> f64) -> Tensor {
        self.rows(0..positions, positions, wave)
    }

    /// As [`table`](Self::table), for a text of up to so many `positions`. The rows within a
    /// [short length](Self::short_length) are for a short text, and those for a long one follow all the others.
    pub fn table_for_any_length(&self, positions: usize, wave: fn(f64) -> f64) -> Tensor {
        let Some(short) = self.short_length(positions) else { return self.table(positions, wave) };
        let parts = [(0..short, short), (short..positions, positions), (0..short, positions)];
        Tensor::concat(&parts.map(|(rows, length)| self.rows(rows, length, wave)), 0)
    }

    /// The rows of some `positions` in a text of this `length`.
    fn rows(&self, positions: Range<usize>, length: usize, wave: fn(f64) -> f64) -> Tensor {
        let frequencies = match &self.long {
            Some((short, long)) if length > *short => long,
            _ => &self.frequencies,
        };
        let pairs = frequencies.len();
        let mut table = Vec::with_capacity(positions.len() * self.head_size);
        for position in positions.clone() {
            // Angles are rounded to fp32, because that is what the model saw in training.
            let angles = frequencies.iter().map(|&frequency| position as f32 * frequency as f32);
            table.extend(angles.map(|angle| (wave(angle.into()) * self.magnitude) as f32));
            table.extend_from_within(table.len() - pairs..);
            table.extend(std::iter::repeat_n(wave(0.0) as f32, self.head_size - 2 * pairs));
        }
        Tensor::new([positions.len(), self.head_size], table)
    }
}

/// How many of a head's channels the settings pick.
fn share_of(keys: &mut Keys, head_size: usize, usual: f64) -> Result<usize> {
    let share = keys.positive(SHARE)?.unwrap_or(usual);
    let channels = (head_size as f64 * share) as usize;
    ensure!(
        share <= 1.0 && channels > 0,
        "`{SHARE}` must be at most 1 and leave some of a head's {head_size} channels, but is {share}"
    );
    Ok(channels)
}

fn required(keys: &mut Keys, key: &str) -> Result<f64> {
    keys.positive(key)?.ok_or_else(|| invalid!("this type of scaling needs `{key}`"))
}

/// A setting for which transformers takes 0 as "not given".
fn unless_zero(keys: &mut Keys, key: &str) -> Result<Option<f64>> {
    keys.0.retain(|name, value| name != key || value.as_f64() != Some(0.0));
    keys.positive(key)
}

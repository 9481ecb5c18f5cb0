//! An estimate as text, JSON and HTML.

use std::fmt;

use anekit_report::{Page, significant};

use super::{Estimate, LayerEstimate, StepEstimate};

const LISTED_STEPS: usize = 12;
const LISTED_LAYERS: usize = 8;

impl Estimate {
    /// One JSON object with every field, and `measured: false`.
    pub fn to_json(&self) -> String {
        #[derive(serde::Serialize)]
        struct Marked<'a> {
            measured: bool,
            #[serde(flatten)]
            estimate: &'a Estimate,
        }
        serde_json::to_string(&Marked { measured: false, estimate: self }).expect("all keys are strings")
    }

    /// A self-contained page: placement and time by layer, and a roofline.
    pub fn to_html(&self) -> String {
        super::add_estimate(Page::new("Estimate", &self.model), self).finish()
    }

    /// Tokens a second, for a language model.
    pub fn tokens_per_s(&self) -> Option<f64> {
        self.tokens.map(|tokens| tokens as f64 / self.ms * 1e3)
    }

    /// What the time is of, as in "a new token".
    pub(crate) fn subject(&self) -> String {
        let place = match self.position {
            Some(position @ 1..) => format!(" after {position} others"),
            _ => String::new(),
        };
        match (self.entry.as_str(), self.tokens) {
            ("decode", Some(1)) => match self.rows {
                Some(rows @ 2..) => format!("a new token{place}, in a pass with room for {rows}"),
                _ => format!("a new token{place}"),
            },
            ("prefill", Some(tokens)) => format!("{tokens} tokens of a prompt{place}"),
            _ if self.decode.is_some() => "encoding a window of sound".into(),
            (_, Some(tokens)) => format!("a training step of {tokens} tokens"),
            _ => "one call".into(),
        }
    }

    pub(crate) fn slowest_layers(&self) -> Vec<&LayerEstimate> {
        let mut layers: Vec<_> = self.layers.iter().filter(|layer| layer.ms > 0.0).collect();
        layers.sort_by(|left, right| right.ms.total_cmp(&left.ms));
        layers
    }

    fn summarise(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [ms, low, high] = [self.ms, self.ms_low, self.ms_high].map(significant);
        write!(f, "{}: {ms} ms ({low} to {high})", self.subject())?;
        if let Some(rate) = self.tokens_per_s() {
            write!(f, ", {} tokens/s", significant(rate))?;
        }
        writeln!(f, ", {} mJ on the engine's rail", significant(self.millijoules))?;
        let parts = self.breakdown.iter().filter(|(_, ms)| *ms > 0.0);
        let parts: Vec<_> = parts.map(|(bound, ms)| format!("{bound} {}", significant(ms))).collect();
        writeln!(f, "  bound: {} (ms: {})", self.bound, parts.join(", "))
    }
}

impl StepEstimate {
    pub(crate) fn name(&self) -> String {
        self.program.map_or("host".into(), |program| format!("program {program}"))
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} on an {}: estimated, not measured\n", self.model, self.chip)?;
        self.summarise(f)?;
        if self.weight_bytes > 0 {
            let megabytes = significant(self.weight_bytes as f64 / 1e6);
            let ms = significant(self.weight_stream_ms);
            writeln!(f, "  streaming its {megabytes} MB of weights once takes {ms} ms")?;
        }
        self.decode.iter().chain(&self.prefill).try_for_each(|call| call.summarise(f))?;
        self.caveat.iter().try_for_each(|caveat| writeln!(f, "{caveat}"))?;
        write!(f, "\n{:>9}  {:<17}  step", "ms", "bound")?;
        for step in self.steps.iter().take(LISTED_STEPS) {
            write!(f, "\n{:>9}  {:<17}  {}", significant(step.ms), step.bound, step.name())?;
        }
        if self.steps.len() > LISTED_STEPS {
            write!(f, "\n{:30}and {} more", "", self.steps.len() - LISTED_STEPS)?;
        }
        for (index, layer) in self.slowest_layers().iter().take(LISTED_LAYERS).enumerate() {
            if index == 0 {
                write!(f, "\n\n{:>9}  {:<17}  slowest layers, of {}", "ms", "bound", self.layers.len())?;
            }
            let name = layer.name.replace(char::is_control, "\u{fffd}");
            write!(f, "\n{:>9}  {:<17}  {name} ({})", significant(layer.ms), layer.bound, layer.op)?;
        }
        Ok(())
    }
}

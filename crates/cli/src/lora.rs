//! The flags that shape a new adapter, beside its rank.

use std::ops::RangeInclusive;

use anekit::TrainingRun;

use crate::settings::given;

#[derive(clap::Args)]
pub struct LoraFlags {
    /// The adapter's product is scaled by this over the rank [default: twice the rank]
    #[arg(long, value_name = "X")]
    lora_alpha: Option<f32>,
    /// The linear layers to adapt, such as q_proj,v_proj [default: all those in the blocks]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    lora_modules: Option<Vec<String>>,
    /// The blocks to adapt, numbered from 0, such as 0,20-29 [default: all]
    #[arg(long, value_name = "RANGES", value_delimiter = ',', value_parser = parse_range)]
    lora_layers: Option<Vec<RangeInclusive<usize>>>,
    /// Divide alpha by the square root of the rank, and not by the rank
    #[arg(long)]
    rslora: bool,
}

impl LoraFlags {
    pub fn apply(&self, mut run: TrainingRun) -> TrainingRun {
        run = given(run, self.lora_alpha, TrainingRun::lora_alpha);
        if let Some(modules) = &self.lora_modules {
            run = run.lora_modules(modules.iter().map(|name| name.trim()));
        }
        if let Some(ranges) = &self.lora_layers {
            run = run.lora_layers(ranges.iter().cloned().flatten());
        }
        run.rslora(self.rslora)
    }
}

fn parse_range(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("write the numbers of layers or rising ranges of them, as in 0,20-29"),
    }
}

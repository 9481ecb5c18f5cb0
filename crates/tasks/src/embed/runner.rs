//! Runs an encoder on rows of tokens, for one of its outputs. Embedding and reranking share this.

use std::path::Path;

use anekit_mil::{bail, ensure, invalid};
use anekit_models::encoder::{MASK, TOKEN_TYPES, TOKENS, TextSettings};
use anekit_models::{Tokenizer, Wanted};
use anekit_runtime::Target;

use super::batches::{Batch, Shapes};
use crate::names::{SAMPLES, SEED, SHAPE};
use crate::source::{GraphSource, Source};
use crate::{Device, Model, Options, Outputs, Result, Tensor};

/// An encoder that has been opened, and not yet compiled for anything.
pub struct Opened {
    source: GraphSource,
    target: Target,
    tokenizer: Tokenizer,
    settings: TextSettings,
}

pub struct Runner {
    pub tokenizer: Tokenizer,
    pub settings: TextSettings,
    pub model: Model,
    vocabulary: usize,
    shapes: Shapes,
    output: &'static str,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub ids: &'a [u32],
    /// Where it is shorter than the ids, their type is 0.
    pub types: &'a [u32],
}

/// One row's part of the output.
#[derive(Clone, Default)]
pub struct Answer {
    pub numbers: Vec<f32>,
    pub warnings: Vec<String>,
}

impl Opened {
    pub fn new(model: &Path, wanted: Wanted, options: &Options) -> Result<Self> {
        if let Some(setting) = options.given(&[SHAPE, SAMPLES]) {
            bail!("{setting} does not apply to embedding or reranking, where the texts decide the shapes");
        }
        ensure!(
            options.given(&[SEED]).is_none(),
            "{SEED} does not apply to an encoder, which draws no numbers"
        );
        let target = Target::choose(&options.settings)?;
        let refusal = || invalid!("{} is not a text encoder; {}", model.display(), wanted.advice());
        let Source::Graph(source) = Source::open(model, wanted, options)? else {
            return Err(refusal().into());
        };
        let settings = source.interface.text.clone().ok_or_else(refusal)?;
        let tokenizer = Tokenizer::load(source.text_folder.as_ref().ok_or_else(refusal)?)?;
        Ok(Self { source, target, tokenizer, settings })
    }

    /// How many numbers an output has for each row, if the model has that output.
    pub fn width(&self, output: &str) -> Option<usize> {
        let port = self.source.interface.outputs.iter().find(|port| port.name() == output)?;
        *port.shape()?.last()?
    }

    pub fn into_runner(self, output: &'static str) -> Result<Runner> {
        let Self { mut source, target, tokenizer, mut settings } = self;
        let shapes = match source.interface.inputs[source.interface.input(TOKENS)?].fixed_shape().as_deref() {
            Some(&[rows, length]) if rows * length > 0 => {
                settings.max_tokens = settings.max_tokens.min(length);
                Shapes::Fixed([rows, length])
            }
            _ => {
                // The other outputs would only be copied out and dropped.
                source.interface.outputs.retain(|port| port.name() == output);
                Shapes::buckets(settings.max_tokens, !target.capabilities().compiles_each_shape)
            }
        };
        let model = Model::for_shapes(source, target, shapes.count())?;
        Ok(Runner { vocabulary: tokenizer.vocabulary_size(), tokenizer, settings, model, shapes, output })
    }
}

impl Runner {
    pub fn device(&self) -> Device {
        self.model.device()
    }

    /// The answers are in the order of the rows.
    pub fn run(&mut self, rows: &[Row]) -> Result<Vec<Answer>> {
        rows.iter().try_for_each(|row| self.check(row.ids))?;
        let lengths: Vec<_> = rows.iter().map(|row| row.ids.len()).collect();
        let mut answers = vec![Answer::default(); rows.len()];
        for batch in self.shapes.group(&lengths) {
            let outputs = self.run_batch(&batch, rows)?;
            let numbers = outputs[self.output].to_f32();
            for (&text, numbers) in batch.texts.iter().zip(numbers.chunks(numbers.len() / batch.shape[0])) {
                answers[text] = Answer { numbers: numbers.into(), warnings: outputs.warnings().into() };
            }
        }
        Ok(answers)
    }

    fn check(&self, ids: &[u32]) -> Result<()> {
        let length = ids.len();
        let most = self.settings.max_tokens;
        ensure!((1..=most).contains(&length), "a text must have from 1 to {most} tokens, not {length}");
        if let Some(token) = ids.iter().find(|&&token| token as usize >= self.vocabulary) {
            bail!("there is no token {token} in the model's vocabulary of {}", self.vocabulary);
        }
        Ok(())
    }

    fn run_batch(&mut self, batch: &Batch, rows: &[Row]) -> Result<Outputs> {
        let [count, length] = batch.shape;
        let element = |name: &str, at: usize| {
            // Spare rows repeat the last text, so that no row is all padding.
            let row = rows[batch.texts[(at / length).min(batch.texts.len() - 1)]];
            let token = row.ids.get(at % length);
            match name {
                TOKENS => *token.unwrap_or(&self.settings.padding_token) as i32,
                MASK => token.is_some().into(),
                TOKEN_TYPES => *row.types.get(at % length).unwrap_or(&0) as i32,
                _ => 0,
            }
        };
        let names: Vec<String> = self.model.input_names().into_iter().map(String::from).collect();
        let mut inputs = Vec::new();
        for name in &names {
            let elements = (0..count * length).map(|at| element(name, at)).collect();
            inputs.push((name.as_str(), Tensor::from_i32(&batch.shape, elements)?));
        }
        self.model.run(&inputs)
    }
}

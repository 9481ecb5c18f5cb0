//! Which of the data's tokens are trained on and which are held out, and the batches drawn from each.

use std::ops::Range;

use anekit_mil::{self as mil, Result, ensure};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::epochs::{self, Epochs, Sequence};
use super::settings::{Loss, Recipe};
use super::tokens::{Entry, IGNORED, Span, Tokens};
use crate::names::SEQUENCE;
use crate::{Options, Tensor};

pub struct Corpus {
    tokens: Tokens,
    /// Without this, the held-out tokens are the last of `tokens`.
    validation_tokens: Option<Tokens>,
    order: Order,
    held_out: Vec<Sequence>,
    /// How much is trained on and how much is held out, in words.
    pub description: String,
}

enum Order {
    /// Sequences begin anywhere within so many tokens.
    Random {
        tokens: u64,
    },
    Epochs(Epochs),
}

pub struct Batch {
    pub inputs: Vec<(&'static str, Tensor)>,
    /// How many targets count. There is always one.
    pub targets: usize,
}

impl Corpus {
    pub fn new(
        tokens: Tokens,
        validation: Option<Tokens>,
        recipe: &Recipe,
        options: &Options,
    ) -> Result<Self> {
        match recipe.loss {
            Loss::All => Self::of_stream(tokens, validation, recipe),
            Loss::Answers => Self::of_conversations(tokens, validation, recipe, options),
        }
    }

    fn of_stream(tokens: Tokens, validation_tokens: Option<Tokens>, recipe: &Recipe) -> Result<Self> {
        let held = (tokens.length as f64 * f64::from(recipe.validation)) as u64;
        // One token alone predicts nothing.
        let split = if held < 2 { tokens.length } else { tokens.length - held };
        ensure!(
            split > recipe.sequence as u64,
            "{} is shorter than a sequence: it has {split} tokens to train on, and {SEQUENCE} {} needs {}; add data \
             or lower {SEQUENCE}",
            tokens.path.display(),
            recipe.sequence,
            recipe.sequence + 1
        );
        let order = if recipe.in_epochs {
            Order::Epochs(Epochs::new(windows(0..split, recipe.sequence), recipe))
        } else {
            Order::Random { tokens: split }
        };
        let held = validation_tokens.as_ref().map_or(split..tokens.length, |own| 0..own.length);
        let description = format!("{split} tokens, with {} held out", held.end - held.start);
        let held_out = windows(held, recipe.sequence).into_iter().map(|span| vec![span]).collect();
        Ok(Self { tokens, validation_tokens, order, held_out, description })
    }

    fn of_conversations(
        tokens: Tokens,
        validation_tokens: Option<Tokens>,
        recipe: &Recipe,
        options: &Options,
    ) -> Result<Self> {
        let fitting = usable(&tokens, recipe, options)?;
        // All the answers of a row stay on one side.
        let rows = by_row(&fitting);
        let held = (rows.len() as f32 * recipe.validation) as usize;
        let (trained, held) = rows.split_at((rows.len() - held).max(1));
        let own = validation_tokens.as_ref().map(|own| usable(own, recipe, options)).transpose()?;
        let held = own.as_deref().map_or(held.to_vec(), by_row);

        let spans = |rows: &[&[Entry]]| rows.concat().iter().map(|entry| entry.span).collect::<Vec<_>>();
        Ok(Self {
            order: Order::Epochs(Epochs::new(spans(trained), recipe)),
            held_out: epochs::pack(&spans(&held), recipe.sequence),
            description: format!(
                "the answers of {} conversations, with {} held out",
                trained.len(),
                held.len()
            ),
            tokens,
            validation_tokens,
        })
    }

    /// How many steps some epochs take, unless the data is drawn at random.
    pub fn steps_in(&self, recipe: &Recipe, count: usize) -> Option<usize> {
        match &self.order {
            Order::Random { .. } => None,
            Order::Epochs(epochs) => Some(epochs.steps(recipe, count)),
        }
    }

    /// A step's batches depend on the seed and the step alone, so a checkpoint needs no other position.
    pub fn training(&mut self, recipe: &Recipe, step: usize) -> Result<Vec<Batch>> {
        let sequences = match &mut self.order {
            Order::Epochs(epochs) => epochs.step(recipe, step),
            Order::Random { tokens } => {
                let mut random = ChaCha8Rng::seed_from_u64(recipe.seed);
                random.set_stream(step as u64);
                let choices = *tokens - recipe.sequence as u64;
                let draw = |_| vec![Span { start: random.next_u64() % choices, length: recipe.sequence + 1 }];
                (0..recipe.step_sequences()).map(draw).collect()
            }
        };
        sequences.chunks(recipe.batch).map(|sequences| batch(&self.tokens, recipe, sequences)).collect()
    }

    /// Always the same sequences, spread evenly over those that are held out.
    pub fn validation(&self, recipe: &Recipe) -> impl Iterator<Item = Result<Batch>> {
        let tokens = self.validation_tokens.as_ref().unwrap_or(&self.tokens);
        let available = self.held_out.len();
        let count = available.min(recipe.validation_batches * recipe.batch);
        (0..count).step_by(recipe.batch).map(move |first| {
            let sequence = |index: usize| self.held_out[index * available / count].clone();
            let sequences: Vec<Sequence> = (first..count).take(recipe.batch).map(sequence).collect();
            batch(tokens, recipe, &sequences)
        })
    }
}

/// Cuts a stream into sequences. Each begins with the token that the one before it predicts last.
fn windows(tokens: Range<u64>, sequence: usize) -> Vec<Span> {
    let window = |start| Span { start, length: (tokens.end - start).min(sequence as u64 + 1) as usize };
    (tokens.start..tokens.end.saturating_sub(1)).step_by(sequence).map(window).collect()
}

fn by_row(entries: &[Entry]) -> Vec<&[Entry]> {
    entries.chunk_by(|one, next| one.row == next.row).collect()
}

/// The conversations that fit a sequence, with notes on the rows that are left out. Half an answer would teach the
/// model never to end one, so none is cut.
fn usable(tokens: &Tokens, recipe: &Recipe, options: &Options) -> Result<Vec<Entry>> {
    let path = tokens.path.display();
    let sequence = recipe.sequence;
    let (fitting, long): (Vec<Entry>, Vec<Entry>) =
        tokens.entries.iter().partition(|entry| entry.span.width() <= sequence);
    if let Some(longest) = long.iter().map(|entry| entry.span.width()).max() {
        ensure!(
            !fitting.is_empty(),
            "every conversation of {path} is longer than a sequence of {sequence} tokens; shorten them, or use {}",
            SEQUENCE.to(longest)
        );
        options.note(format_args!(
            "conversations of {path} that are left out, as they are longer than a sequence of {sequence} tokens: {}, \
             from row {} on; {} holds them all",
            long.len(),
            long[0].row,
            SEQUENCE.to(longest)
        ));
    }
    if let Some(first) = tokens.unanswered.first() {
        let count = tokens.unanswered.len();
        options.note(format_args!(
            "rows of {path} that are left out, as they have no answer: {count}, from row {first} on"
        ));
    }
    Ok(fitting)
}

/// Whatever the spans leave of a batch is padding, whose targets are ignored.
fn batch(tokens: &Tokens, recipe: &Recipe, sequences: &[Sequence]) -> Result<Batch> {
    let size = recipe.batch * recipe.sequence;
    let mut ids = vec![0; size];
    let mut targets = vec![IGNORED; size];
    let mut positions = vec![0; size];
    for (row, spans) in sequences.iter().enumerate() {
        let mut at = row * recipe.sequence;
        for &span in spans {
            tokens.fill(span, &mut ids[at..], &mut targets[at..])?;
            for position in 0..span.width() {
                positions[at + position] = position as i32;
            }
            at += span.width();
        }
    }
    let counted = targets.iter().filter(|&&target| target != IGNORED).count();
    let tensor = |numbers: Vec<i32>| Tensor(mil::Tensor::new([1, size], numbers));
    let mut inputs = vec![("tokens", tensor(ids)), ("targets", tensor(targets))];
    if recipe.is_packed() {
        inputs.push(("positions", tensor(positions)));
    }
    Ok(Batch { inputs, targets: counted })
}

//! Several generations at once. A pass streams all the weights, whether it has one row or eight, so they share passes.

use std::ops::ControlFlow;

use anekit_mil as mil;
use anekit_runtime::Want;

use super::answer::Answer;
use super::conversations::Id;
use super::{Finish, GenerateOptions, Generation, LanguageModel, Piece, Prompt};
use crate::Result;

/// The answers that are under way wait for at most about this many tokens of prompts, or one chunk.
const LONGEST_PAUSE: usize = 32;

/// Generations that share the model's passes. Each gets the text that it would get alone, but for ties within rounding.
///
/// Up to [`LanguageModel::lanes`] run at once, as far as the context holds them all. The others wait their turn.
///
/// ```no_run
/// use std::ops::ControlFlow;
/// use anekit::{GenerateOptions, LanguageModel, Options, Prompt};
///
/// let mut model = LanguageModel::load(LanguageModel::DEFAULT, &Options::new())?;
/// let mut batch = model.batch();
/// for question in ["Why is the sky blue?", "Why is the sea salty?"] {
///     batch.add(&Prompt::user(question), &GenerateOptions::new())?;
/// }
/// while !batch.is_empty() {
///     for (number, generation) in batch.step(|_, _| ControlFlow::Continue(())) {
///         println!("{number}: {}", generation?.text);
///     }
/// }
/// # Ok::<(), anekit::Error>(())
/// ```
pub struct Batch<'a> {
    model: &'a mut LanguageModel,
    /// In the order in which they were added. Those that are running come first.
    members: Vec<Member>,
    added: usize,
    /// The tokens of prompts that have been read since the last pass of decoding.
    read_lately: usize,
}

struct Member {
    number: usize,
    answer: Answer,
    /// Present while it is running.
    conversation: Option<Id>,
    end: Option<mil::Result<Finish>>,
}

type OnPiece<'a> = &'a mut dyn FnMut(usize, &Piece) -> ControlFlow<()>;

impl<'a> Batch<'a> {
    pub(super) fn new(model: &'a mut LanguageModel) -> Self {
        model.decoder.settle();
        Self { model, members: Vec::new(), added: 0, read_lately: 0 }
    }

    /// The model, for its tokenizer and its limits.
    pub fn model(&self) -> &LanguageModel {
        self.model
    }

    /// Adds a generation, at any time, and gives its number. The numbers count from 0.
    pub fn add(&mut self, prompt: &Prompt, options: &GenerateOptions) -> Result<usize> {
        let answer = self.model.start(prompt, options)?;
        self.members.push(Member { number: self.added, answer, conversation: None, end: None });
        self.added += 1;
        Ok(self.added - 1)
    }

    /// Whether every generation has ended.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Makes one pass of the model, and returns the generations that have ended, with their numbers.
    ///
    /// `on_text` gets each new piece of text with its generation's number, and can stop that one with `Break`.
    pub fn step(
        &mut self,
        mut on_text: impl FnMut(usize, &str) -> ControlFlow<()>,
    ) -> Vec<(usize, Result<Generation>)> {
        self.step_pieces(|number, piece| match piece {
            Piece::Text(text) => on_text(number, text),
            _ => ControlFlow::Continue(()),
        })
    }

    /// As [`step`](Self::step), with the thoughts, calls and log-probabilities too.
    pub fn step_pieces(
        &mut self,
        mut on_piece: impl FnMut(usize, &Piece) -> ControlFlow<()>,
    ) -> Vec<(usize, Result<Generation>)> {
        for member in &mut self.members {
            member.end = member.answer.obstacle().map(Ok);
        }
        if self.members.iter().all(|member| member.end.is_none()) {
            self.admit();
            self.pass(&mut on_piece);
        }
        let mut ended = Vec::new();
        for mut member in self.members.extract_if(.., |member| member.end.is_some()) {
            member.leave(self.model);
            let Member { number, answer, end, .. } = member;
            let finish = end.expect("it has ended");
            let generation =
                finish.and_then(|finish| answer.finish(finish, &mut |piece| on_piece(number, piece)));
            ended.push((number, generation.map_err(Into::into)));
        }
        ended
    }

    fn running(&self) -> usize {
        self.members.iter().take_while(|member| member.conversation.is_some()).count()
    }

    /// How many of a running member's tokens the model has yet to read.
    fn unread(&self, index: usize) -> usize {
        let Member { answer, conversation, .. } = &self.members[index];
        answer.tokens.len() - conversation.map_or(0, |id| self.model.decoder.conversations.length(id))
    }

    /// Lets the next one in line start, and has the latest wait again if the caches cannot hold them all.
    fn admit(&mut self) {
        let running = self.running();
        for member in &self.members[..running] {
            self.model.decoder.conversations.expect(member.id(), member.answer.tokens.len());
        }
        // One prompt is read at a time, so that the next can share its start.
        let may_start = running < self.model.lanes() && (0..running).all(|index| self.unread(index) == 1);
        if let Some(member) = self.members.get_mut(running).filter(|_| may_start) {
            member.conversation = Some(self.model.decoder.conversations.open(member.answer.cacheable()));
        }
        while let running @ 2.. = self.running() {
            let mut growths: Vec<_> = (0..running).map(|index| self.unread(index)).collect();
            growths.push(self.model.lanes());
            if self.model.decoder.conversations.can_hold(&growths) {
                break;
            }
            self.members[running - 1].leave(self.model);
        }
        for index in 0..self.running() {
            let cached = self.members[index].answer.tokens.len() - self.unread(index);
            self.members[index].answer.begin(cached);
        }
    }

    /// Chunks of a prompt take turns with decoding, so that a long one does not halt the other answers.
    fn pass(&mut self, on_piece: OnPiece) {
        let (decoding, reading): (Vec<_>, Vec<_>) =
            (0..self.running()).partition(|&index| self.unread(index) == 1);
        let reader = reading.first().filter(|_| decoding.is_empty() || self.read_lately < LONGEST_PAUSE);
        self.read_lately = reader.map_or(0, |&reader| self.read_lately + self.unread(reader));
        let (served, outcome) = match reader {
            Some(&reader) => (vec![reader], self.read(reader, on_piece)),
            None if decoding.is_empty() => return,
            None => (decoding.clone(), self.decode(&decoding, on_piece)),
        };
        if let Err(error) = outcome {
            served.into_iter().for_each(|index| self.members[index].end = Some(Err(error.clone())));
        }
    }

    fn read(&mut self, index: usize, on_piece: OnPiece) -> mil::Result<()> {
        let member = &mut self.members[index];
        let decoder = &mut self.model.decoder;
        let logits = decoder.read(member.id(), &member.answer.tokens, member.answer.is_scoring())?;
        if logits.is_empty() {
            return Ok(());
        }
        member.answer.generation.decode_passes += usize::from(member.answer.has_begun_text());
        let rows = logits.chunks(decoder.vocabulary);
        let first = decoder.conversations.length(member.id()) - rows.len();
        for (position, logits) in (first..).zip(rows) {
            member.take(position, logits, on_piece);
            if member.end.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Each member has a row for its last token, and its share of the spare rows for a draft.
    fn decode(&mut self, indices: &[usize], on_piece: OnPiece) -> mil::Result<()> {
        let LanguageModel { decoder, drafter, .. } = &mut *self.model;
        let mut spare = decoder.lanes() - indices.len();
        let mut rows = Vec::new();
        for (done, &index) in indices.iter().enumerate() {
            let answer = &self.members[index].answer;
            let share = if answer.has_begun_text() { spare.div_ceil(indices.len() - done) } else { 0 };
            let room = decoder.conversations.room_after(answer.tokens.len()).min(answer.room() - 1);
            let draft = drafter.draft(decoder, answer, indices.len(), share.min(room))?;
            spare -= draft.len();
            rows.push([&answer.tokens[answer.tokens.len() - 1..], &draft].concat());
        }
        let additions: Vec<_> =
            indices.iter().zip(&rows).map(|(&index, rows)| (self.members[index].id(), &rows[..])).collect();
        let logits = decoder.pass(&additions, Want::All)?;

        let mut first_row = 0;
        for (&index, rows) in indices.iter().zip(&rows) {
            let member = &mut self.members[index];
            member.answer.generation.decode_passes += usize::from(member.answer.has_begun_text());
            for (row, logits) in
                logits.chunks(decoder.vocabulary).skip(first_row).take(rows.len()).enumerate()
            {
                member.take(member.answer.tokens.len() - 1, logits, on_piece);
                // The next row's logits hold only if its token is the one that was drawn.
                if member.end.is_some() || member.answer.tokens.last() != rows.get(row + 1) {
                    break;
                }
            }
            decoder.conversations.truncate(member.id(), member.answer.tokens.len() - 1);
            first_row += rows.len();
        }
        Ok(())
    }
}

impl Member {
    fn id(&self) -> Id {
        self.conversation.expect("it is running")
    }

    fn take(&mut self, position: usize, logits: &[f32], on_piece: OnPiece) {
        self.end = self.answer.take(position, logits, &mut |piece| on_piece(self.number, piece)).transpose();
    }

    fn leave(&mut self, model: &mut LanguageModel) {
        if let Some(id) = self.conversation.take() {
            model.decoder.conversations.add_warnings(id, &mut self.answer.generation.warnings);
            model.decoder.conversations.close(id);
        }
    }
}

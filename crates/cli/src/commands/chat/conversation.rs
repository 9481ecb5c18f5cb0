//! A conversation, and the part of it that fits the model's context.

use anekit::{LanguageModel, Message, Prompt};

use crate::console::say;

#[derive(Clone)]
pub struct Conversation {
    pub system: Option<Message>,
    turns: Vec<Message>,
    /// How many of the oldest turns the model no longer sees. They are still saved.
    forgotten: usize,
}

impl Conversation {
    pub fn of(mut messages: Vec<Message>) -> Self {
        let has_system = messages.first().is_some_and(|first| first.role == "system");
        let system = has_system.then(|| messages.remove(0));
        Self { system, turns: messages, forgotten: 0 }
    }

    pub fn messages(&self) -> Vec<Message> {
        self.without_oldest(0)
    }

    fn without_oldest(&self, count: usize) -> Vec<Message> {
        self.system.iter().chain(&self.turns[count..]).cloned().collect()
    }

    pub fn push(&mut self, message: Message) {
        self.turns.push(message);
    }

    /// The system message stays.
    pub fn reset(&mut self) {
        self.turns.clear();
        self.forgotten = 0;
    }

    /// Forgets the oldest exchanges until a quarter of the context is free for the answer.
    pub fn prompt(&mut self, model: &LanguageModel, prompt_of: impl Fn(Vec<Message>) -> Prompt) -> Prompt {
        let is_question = |&index: &usize| self.turns[index].role == "user";
        let later_starts = (self.forgotten + 1..self.turns.len()).filter(is_question);
        let starts: Vec<_> = [self.forgotten].into_iter().chain(later_starts).collect();
        let is_too_long = |&start: &usize| {
            // An error will come again, when the prompt is answered.
            let count = model.count_tokens(&prompt_of(self.without_oldest(start)));
            count.is_ok_and(|count| count.is_none_or(|count| count > model.context() * 3 / 4))
        };
        // A conversation that was loaded may be far too long, so this is a binary search.
        let start = starts[starts[..starts.len() - 1].partition_point(is_too_long)];
        if start > self.forgotten {
            let count = start - self.forgotten;
            say(format_args!(
                "note: forgot the {count} oldest messages to fit the context; --context sets it"
            ));
        }
        self.forgotten = start;
        prompt_of(self.without_oldest(start))
    }
}

//! The language model's thread, on which the requests that are being answered share each pass.

use std::collections::HashMap;
use std::io;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anekit::{Batch, LanguageModel, Piece, Prompt};
use tokio::sync::mpsc::UnboundedSender;

use super::{Echo, Request, Update};
use crate::reply::{ApiError, Reply};
use crate::worker::{Job, Queue, Worker};

/// A request, whose choices are generated one after another.
pub struct GenerationTask {
    request: Request,
    updates: UnboundedSender<Update>,
    /// How many of its choices have been started.
    started: usize,
}

/// By the number of their generation in the batch.
type Answering = HashMap<usize, Job<GenerationTask>>;

impl Worker<GenerationTask> {
    pub fn generating(name: &Path, mut model: LanguageModel, max_queue: usize) -> io::Result<Self> {
        Self::start(name, model.device(), max_queue, move |queue| {
            // A panic has been printed by the time it is caught, and the clients of that batch get a 500.
            while catch_unwind(AssertUnwindSafe(|| serve(model.batch(), &queue))).is_err() {}
        })
    }
}

fn serve(mut batch: Batch, queue: &Queue<GenerationTask>) {
    let mut answering = Answering::new();
    loop {
        while answering.len() < batch.model().lanes() {
            let job = if answering.is_empty() { queue.wait() } else { queue.poll() };
            match job {
                Some(job) => start_choice(job, &mut batch, &mut answering),
                None if answering.is_empty() => return,
                None => break,
            }
        }
        let ended =
            batch.step_pieces(|number, piece| answering[&number].task.send(Update::Piece(piece.clone())));
        for (number, generation) in ended {
            let job = answering.remove(&number).expect("each generation is a request's");
            match generation {
                Ok(generation) => {
                    if job.task.send(Update::Ended(generation.into())).is_continue() {
                        start_choice(job, &mut batch, &mut answering);
                    }
                }
                Err(error) => _ = job.task.send(Update::Failed(error.into())),
            }
        }
    }
}

fn start_choice(mut job: Job<GenerationTask>, batch: &mut Batch, answering: &mut Answering) {
    match job.task.next_choice(batch) {
        Ok(Some(number)) => _ = answering.insert(number, job),
        Ok(None) => {}
        Err(error) => _ = job.task.send(Update::Failed(error)),
    }
}

impl GenerationTask {
    pub(super) fn new(request: Request, updates: UnboundedSender<Update>) -> Self {
        Self { request, updates, started: 0 }
    }

    /// `Break` if the client has left.
    fn send(&self, update: Update) -> ControlFlow<()> {
        if self.updates.send(update).is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// Adds the next choice to the batch, if there is one.
    fn next_choice(&mut self, batch: &mut Batch) -> Reply<Option<usize>> {
        let request = &self.request;
        if self.started == 0 {
            // Whatever can be refused is refused before a stream has begun.
            for prompt in &request.prompts {
                check_length(batch.model(), prompt, request.field)?;
            }
        }
        let index = self.started / request.answers_each;
        let Some(prompt) = request.prompts.get(index) else { return Ok(None) };
        let echo = match request.echoes.get(index) {
            Some(Echo::Text(text)) => text.clone(),
            Some(Echo::Ids(ids)) => batch.model().detokenize(ids)?,
            None => String::new(),
        };
        let mut options = request.options.clone();
        if let Some(seed) = request.seed {
            options = options.seed(seed.wrapping_add((self.started % request.answers_each) as u64));
        }
        let number = batch.add(prompt, &options)?;
        if !echo.is_empty() {
            let _ = self.send(Update::Piece(Piece::Text(echo)));
        }
        self.started += 1;
        Ok(Some(number))
    }
}

fn check_length(model: &LanguageModel, prompt: &Prompt, field: &str) -> Reply<()> {
    let context = model.context();
    let count = match model.count_tokens(prompt)? {
        Some(tokens) if tokens <= context => return Ok(()),
        Some(tokens) => tokens.to_string(),
        None => "far too many".into(),
    };
    let problem = format!(
        "has {count} tokens, but the context holds {context}; shorten it, or raise the limit with \
         `anekit serve --context N`"
    );
    Err(ApiError::field(field, problem).code("context_length_exceeded"))
}

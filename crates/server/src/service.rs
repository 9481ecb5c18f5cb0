//! What the routes share.

use std::sync::Arc;

use anekit::{Embedder, Reranker, Transcriber};
use axum::extract::State;
use serde_json::Value;

use crate::generating::GenerationTask;
use crate::turns::Turn;
use crate::worker::Worker;

/// The models that are served, and what is asked of a request.
pub struct Service {
    pub language: Vec<Worker<GenerationTask>>,
    pub embedder: Option<Worker<Turn<Embedder>>>,
    pub reranker: Option<Worker<Turn<Reranker>>>,
    pub transcriber: Option<Worker<Turn<Transcriber>>>,
    /// Whether a language model thinks, unless a request says. `None` leaves it to the model.
    pub thinking: Option<bool>,
    pub api_key: Option<String>,
    /// In bytes.
    pub max_body: usize,
    /// In bytes too, for a request with a sound file.
    pub max_upload: usize,
}

pub(crate) type Shared = State<Arc<Service>>;

impl Service {
    pub(crate) fn models(&self) -> Vec<Value> {
        let mut models = Vec::new();
        models.extend(self.language.iter().map(Worker::describe));
        models.extend(self.embedder.as_ref().map(Worker::describe));
        models.extend(self.reranker.as_ref().map(Worker::describe));
        models.extend(self.transcriber.as_ref().map(Worker::describe));
        models
    }

    pub(crate) fn unfinished(&self) -> usize {
        let completions: usize = self.language.iter().map(Worker::unfinished).sum();
        let embeddings = self.embedder.as_ref().map_or(0, Worker::unfinished);
        let rankings = self.reranker.as_ref().map_or(0, Worker::unfinished);
        let transcriptions = self.transcriber.as_ref().map_or(0, Worker::unfinished);
        completions + embeddings + rankings + transcriptions
    }
}

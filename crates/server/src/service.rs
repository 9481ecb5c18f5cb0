//! What the routes share.

use std::sync::Arc;

use anekit::{Embedder, Reranker};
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
    /// Whether a language model thinks, unless a request says. `None` leaves it to the model.
    pub thinking: Option<bool>,
    pub api_key: Option<String>,
    /// In bytes.
    pub max_body: usize,
}

pub(crate) type Shared = State<Arc<Service>>;

impl Service {
    pub(crate) fn models(&self) -> Vec<Value> {
        let mut models = Vec::new();
        models.extend(self.language.iter().map(Worker::describe));
        models.extend(self.embedder.as_ref().map(Worker::describe));
        models.extend(self.reranker.as_ref().map(Worker::describe));
        models
    }

    pub(crate) fn unfinished(&self) -> usize {
        let completions: usize = self.language.iter().map(Worker::unfinished).sum();
        let embeddings = self.embedder.as_ref().map_or(0, Worker::unfinished);
        let rankings = self.reranker.as_ref().map_or(0, Worker::unfinished);
        completions + embeddings + rankings
    }
}

//! Sentence encoders and cross-encoders.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anekit::Tensor;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::array;
use crate::settings::options;
use crate::task::{Task, lock, wait};

/// Between so many texts, an encoder looks whether it was told to stop.
const CHUNK: usize = 64;

#[pyclass(frozen, module = "anekit._native")]
pub struct Embedder {
    model: Arc<Mutex<anekit::Embedder>>,
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    dimensions: usize,
}

#[pymethods]
impl Embedder {
    #[new]
    fn new(py: Python, model: PathBuf, keywords: &Bound<PyDict>) -> PyResult<Self> {
        let options = options(keywords)?;
        let model = wait(py, move || anekit::Embedder::load(model, &options))?;
        Ok(Self {
            device: model.device().to_string(),
            dimensions: model.dimensions(),
            model: Arc::new(model.into()),
        })
    }

    fn embed(&self, texts: Vec<String>) -> PyResult<Task> {
        let model = self.model.clone();
        let width = self.dimensions;
        Task::start(move |_, stop| {
            let mut numbers = Vec::new();
            let mut warnings = Vec::new();
            for texts in texts.chunks(CHUNK).take_while(|_| !stop.load(Ordering::Relaxed)) {
                for embedding in lock(&model).embed(texts)? {
                    numbers.extend(embedding.vector);
                    warnings.extend(embedding.warnings);
                }
            }
            let matrix = Tensor::from_f32(&[numbers.len() / width, width], numbers)?;
            Ok(Box::new(move |py| Ok((array(py, &matrix)?, warnings).into_pyobject(py)?.into_any())))
        })
    }
}

#[pyclass(frozen, module = "anekit._native")]
pub struct Reranker {
    model: Arc<Mutex<anekit::Reranker>>,
    #[pyo3(get)]
    device: String,
}

#[pymethods]
impl Reranker {
    #[new]
    fn new(py: Python, model: PathBuf, keywords: &Bound<PyDict>) -> PyResult<Self> {
        let options = options(keywords)?;
        let model = wait(py, move || anekit::Reranker::load(model, &options))?;
        Ok(Self { device: model.device().to_string(), model: Arc::new(model.into()) })
    }

    fn score(&self, query: String, texts: Vec<String>) -> PyResult<Task> {
        let model = self.model.clone();
        Task::start(move |_, stop| {
            let mut scores = Vec::new();
            let mut warnings = Vec::new();
            for texts in texts.chunks(CHUNK).take_while(|_| !stop.load(Ordering::Relaxed)) {
                for relevance in lock(&model).score(&query, texts)? {
                    scores.push(relevance.score);
                    warnings.extend(relevance.warnings);
                }
            }
            let scores = Tensor::from_f32(&[scores.len()], scores)?;
            Ok(Box::new(move |py| Ok((array(py, &scores)?, warnings).into_pyobject(py)?.into_any())))
        })
    }
}

//! `anekit._native`. It moves data and waits; `python/anekit` makes the interface out of it.

mod arrays;
mod encoders;
mod graph;
mod language;
mod model;
mod onnxruntime;
mod reports;
mod settings;
mod speech;
mod spelling;
mod task;
mod train_language;
mod training;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `anekit` command, and gives its exit code.
#[pyfunction]
fn command(py: Python, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| anekit_cli::run(launcher, arguments))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        command,
        encoders::{Embedder, Reranker},
        graph::{Graph, Value},
        language::LanguageModel,
        model::Model,
        onnxruntime::check_provider_option,
        reports::{check, compile, estimate, verify},
        speech::Transcriber,
        task::Task,
        train_language::{merge, train},
        training::{Evaluation, Trainer},
    };

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("PROVIDER_NAME", anekit_onnxruntime::NAME)?;
        module.add("DEFAULT_LANGUAGE_MODEL", anekit::LanguageModel::DEFAULT)?;
        module.add("DEFAULT_RERANKER", anekit::Reranker::DEFAULT)?;
        module.add("DEFAULT_TRANSCRIBER", anekit::Transcriber::DEFAULT)?;
        module.add("DEFAULT_EMBEDDER", anekit::Embedder::DEFAULT)
    }
}

//! Running a graph.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anekit::{Device, Outputs, Port};
use anekit_formats::onnx;
use anekit_formats::output::{File, Inputs};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{Named, arrays, borrowed, inputs_for, numpy_name};
use crate::graph::Source;
use crate::settings::{misfit, options};
use crate::task::{lock, log_notes, raise, wait};

/// A call this short is made on the caller's thread: Ctrl-C can wait for it, and a handover would show.
const BRIEF: Duration = Duration::from_millis(100);

type PortFields = (String, &'static str, Option<Vec<Option<usize>>>);

#[pyclass(frozen, module = "anekit._native")]
pub struct Model {
    state: Arc<Mutex<State>>,
    loaded_on: Device,
    #[pyo3(get)]
    inputs: Vec<PortFields>,
    #[pyo3(get)]
    outputs: Vec<PortFields>,
}

struct State {
    model: anekit::Model,
    /// The inputs' shapes in a recent call, if all since have been brief.
    brief: Option<Vec<Vec<usize>>>,
}

impl State {
    fn is_brief(&self, inputs: &Named) -> bool {
        let Some(last) = &self.brief else { return false };
        let shapes = inputs.iter().map(|(_, tensor)| tensor.shape());
        // An engine may compile for new shapes. The CPU is soon ready for them, so only their sizes matter.
        if self.model.device() != Device::Cpu {
            return last.iter().eq(shapes);
        }
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        last.iter().zip(shapes).all(|(last, shape)| count(shape) <= 2 * count(last))
    }

    fn run(&mut self, inputs: &Named) -> anekit::Result<Outputs> {
        let started = Instant::now();
        let outputs = self.model.run(&borrowed(inputs));
        if started.elapsed() > BRIEF || outputs.is_err() {
            self.brief = None;
        } else if !self.is_brief(inputs) {
            self.brief = Some(inputs.iter().map(|(_, tensor)| tensor.shape().to_vec()).collect());
        }
        outputs
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, source: Source, keywords: &Bound<PyDict>, seed: &Bound<PyAny>) -> PyResult<Self> {
        let seed: Option<u64> = seed.extract().map_err(|error| misfit("seed", error))?;
        let options = seed.into_iter().fold(options(keywords)?, anekit::Options::seed);
        let model = wait(py, move || {
            source.with(
                |path| anekit::Model::load(path, &options),
                |graph| anekit::Model::from_graph(graph, &options),
            )
        })?;
        let describe = |ports: &[Port]| {
            ports
                .iter()
                .map(|port| (port.name().into(), numpy_name(port.dtype()), port.shape().map(<[_]>::to_vec)))
                .collect()
        };
        Ok(Self {
            inputs: describe(model.inputs()),
            outputs: describe(model.outputs()),
            loaded_on: model.device(),
            state: Arc::new(Mutex::new(State { model, brief: None })),
        })
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: &Bound<PyDict>,
    ) -> PyResult<(Bound<'py, PyDict>, Vec<String>)> {
        let inputs = inputs_for(self.loaded_on, inputs)?;
        let run_if_brief = || {
            let mut state = self.state.try_lock().ok()?;
            if state.is_brief(&inputs) { Some(state.run(&inputs)) } else { None }
        };
        let outputs = match py.detach(run_if_brief) {
            Some(outputs) => log_notes(py).and(outputs.map_err(raise))?,
            None => {
                let state = self.state.clone();
                wait(py, move || lock(&state).run(&inputs))?
            }
        };
        Ok((arrays(py, outputs.iter())?, outputs.warnings().into()))
    }

    /// Copies an ONNX file, and brings any external data into it.
    #[staticmethod]
    fn copy_onnx(py: Python, source: PathBuf, path: PathBuf) -> PyResult<()> {
        wait(py, move || {
            let file = File::claim(&path, "`path`", Inputs::watch([&source]))?;
            Ok(file.write(&onnx::Model::open(&source)?.self_contained()?)?)
        })
    }

    fn reset(&self, py: Python) {
        py.detach(|| lock(&self.state).model.reset());
    }

    fn device(&self, py: Python) -> String {
        py.detach(|| lock(&self.state).model.device().to_string())
    }

    /// The dispatches, the engine's share of the multiply-adds, and each host op with its reason.
    fn plan(&self, py: Python) -> Option<crate::reports::Entry> {
        py.detach(|| crate::reports::entries(lock(&self.state).model.plan()?).into_iter().next())
    }
}

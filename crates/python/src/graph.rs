//! Building a graph.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anekit::Operand;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::arrays::{dtype, numpy_name, tensor};
use crate::task::{lock, raise};

#[pyclass(frozen, from_py_object, module = "anekit._native")]
#[derive(Clone, Default)]
pub struct Graph(pub Arc<Mutex<anekit::Graph>>);

#[pyclass(frozen, from_py_object, module = "anekit._native")]
#[derive(Clone, Copy)]
pub struct Value(pub anekit::Value);

/// Where a model comes from.
#[derive(FromPyObject)]
pub enum Source {
    Graph(Graph),
    Path(PathBuf),
}

impl Source {
    pub fn with<T>(&self, on_path: impl FnOnce(&Path) -> T, on_graph: impl FnOnce(&anekit::Graph) -> T) -> T {
        match self {
            Self::Path(path) => on_path(path),
            Self::Graph(graph) => on_graph(&lock(&graph.0)),
        }
    }
}

fn operand(name: &str, object: &Bound<PyAny>) -> PyResult<Operand> {
    let is_list = object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>();
    Ok(if let Ok(Value(value)) = object.extract() {
        value.into()
    } else if object.is_instance_of::<PyBool>() {
        object.extract::<bool>()?.into()
    } else if object.is_instance_of::<PyInt>() {
        object.extract::<i32>()?.into()
    } else if object.is_instance_of::<PyFloat>() {
        object.extract::<f32>()?.into()
    } else if object.is_instance_of::<PyString>() {
        object.extract::<String>()?.as_str().into()
    } else if is_list && let Ok(numbers) = object.extract::<Vec<i32>>() {
        numbers.into()
    } else if is_list && let Ok(values) = object.extract::<Vec<Value>>() {
        values.into_iter().map(|value| value.0).collect::<Vec<_>>().into()
    } else {
        tensor(name, object)?.into()
    })
}

impl Graph {
    /// Another thread may be compiling the graph, so the GIL is let go first.
    fn with<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&mut anekit::Graph) -> anekit::Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| call(&mut lock(&self.0))).map_err(raise)
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn input(&self, py: Python, name: &str, element: &str, shape: Vec<usize>) -> PyResult<Value> {
        let dtype = dtype(element)?;
        self.with(py, |graph| graph.input(name, dtype, &shape).map(Value))
    }

    fn constant(&self, py: Python, array: &Bound<PyAny>) -> PyResult<Value> {
        let tensor = tensor("constant", array)?;
        self.with(py, |graph| Ok(Value(graph.constant(&tensor))))
    }

    fn parameter(&self, py: Python, name: &str, array: &Bound<PyAny>) -> PyResult<Value> {
        let tensor = tensor(name, array)?;
        self.with(py, |graph| graph.parameter(name, &tensor).map(Value))
    }

    fn op(&self, py: Python, kind: &str, arguments: &Bound<PyDict>) -> PyResult<Value> {
        let names: Vec<String> = arguments.keys().extract()?;
        let operands = names
            .iter()
            .zip(arguments.values())
            .map(|(name, object)| Ok((name.as_str(), operand(name, &object)?)));
        let operands = operands.collect::<PyResult<Vec<_>>>()?;
        self.with(py, |graph| graph.op(kind, operands).map(Value))
    }

    fn dropout(&self, py: Python, x: Value, rate: f32) -> PyResult<Value> {
        self.with(py, |graph| graph.dropout(x.0, rate).map(Value))
    }

    fn output(&self, py: Python, name: &str, value: Value) -> PyResult<()> {
        self.with(py, |graph| graph.output(name, value.0))
    }

    fn type_of(&self, py: Python, value: Value) -> PyResult<(&'static str, Vec<usize>)> {
        self.with(py, |graph| Ok((numpy_name(graph.dtype(value.0)?), graph.shape(value.0)?.to_vec())))
    }

    fn to_mil(&self, py: Python) -> PyResult<String> {
        self.with(py, |graph| Ok(graph.to_mil()))
    }
}

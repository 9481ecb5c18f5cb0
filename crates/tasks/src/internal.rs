//! What `anekit-tools` and the front ends may see behind the public types. These are functions and traits, since a public
//! method would reach users too.

use anekit_formats::onnx;
use anekit_mil::{Builder, Bytes, Function, Program, Setting, TensorType, device};
use anekit_runtime::{Settings, Target};

pub use crate::by_name::{ByName, as_option, parse_shape};
use crate::engine::{self, Engine, Request};
use crate::graph::NamedParameter;
pub use crate::source::{GraphSource, Ladder, LanguageSource, SCORE, Source, SpeechSource, babble};
pub use crate::train::exported::{
    Evaluation, ModuleState, buffers_of, data_inputs_of, hand_over, trainer_of_export,
};
pub use crate::train_language::{StepJob, step_job};
use crate::{
    Audio, DType, Device, Embedder, Graph, Model, Options, Outputs, PlanSummary, Result, Tensor,
    TrainOptions, Trainer, Transcriber, Weights,
};

/// Copying fewer bytes than this costs less than lending them.
const WORTH_LENDING: usize = 32 << 10;

pub mod names {
    pub use crate::names::*;
}

/// Reads [`Options`], whose own methods only set them.
pub trait ReadOptions: Sized {
    fn settings(&self) -> &Settings;
    fn check(&self) -> anekit_mil::Result<()>;
    /// The first of `among` that is not at its default.
    fn first_given(&self, among: &[Setting]) -> Option<Setting>;
    fn is_as_is(&self) -> bool;
    fn chosen_context(&self) -> Option<usize>;
    fn chosen_function(&self) -> Option<&str>;
    fn chosen_weights(&self) -> Weights;
    fn without_chip(&self) -> Self;
    fn without_context(&self) -> Self;
    /// For the model as it is stored, which is opened a second time and so has nothing new to say.
    fn for_reference(&self) -> Self;
}

impl ReadOptions for Options {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn check(&self) -> anekit_mil::Result<()> {
        self.validate()
    }

    fn first_given(&self, among: &[Setting]) -> Option<Setting> {
        self.given(among)
    }

    fn is_as_is(&self) -> bool {
        self.as_is
    }

    fn chosen_context(&self) -> Option<usize> {
        self.context
    }

    fn chosen_function(&self) -> Option<&str> {
        self.function.as_deref()
    }

    fn chosen_weights(&self) -> Weights {
        self.weights
    }

    fn without_chip(&self) -> Self {
        let mut options = self.clone();
        options.settings.chip = None;
        options
    }

    fn without_context(&self) -> Self {
        Self { context: None, ..self.clone() }
    }

    fn for_reference(&self) -> Self {
        self.clone().weights(Weights::Stored).on_event(|_| {})
    }
}

/// The start of a sound, as much as a speech model hears at once.
pub fn first_window(audio: Audio) -> Result<Vec<f32>> {
    audio.first_window()
}

/// Hears a window, reads `tokens` one by one, and gives the logits after the last.
pub fn hear_and_read(
    model: &mut Transcriber,
    samples: &[f32],
    tokens: &[u32],
) -> anekit_mil::Result<Vec<f32>> {
    model.network.hear(model.network.features.of(samples))?;
    let mut logits = Vec::new();
    for (position, &token) in tokens.iter().enumerate() {
        logits = model.network.read(&[token], position)?;
    }
    Ok(logits)
}

/// An input for one run of a graph on `device`, from a caller's memory. Large arrays of floats are read where they lie,
/// which only the CPU allows. An output of that run may then lie there too.
pub fn input_over(
    memory: impl AsRef<[u8]> + Send + Sync + 'static,
    dtype: DType,
    shape: &[usize],
    device: Device,
) -> Result<Tensor> {
    if device != Device::Cpu || dtype != DType::Fp32 || memory.as_ref().len() < WORTH_LENDING {
        return Tensor::from_bytes(dtype, shape, memory.as_ref().to_vec());
    }
    let ty = TensorType::new(dtype.inner(), shape);
    Ok(Tensor(anekit_mil::Tensor::from_bytes(ty, Bytes::lent(memory))?))
}

/// The type that ONNX gives this number, unless only weights may have it.
pub fn dtype_of_onnx(code: i32) -> Option<DType> {
    DType::of(onnx::element_type(code.into()).ok()?)
}

pub fn onnx_code(dtype: DType) -> i32 {
    onnx::element_code(dtype.inner())
}

pub fn element_size(dtype: DType) -> usize {
    dtype.inner().bytes(1)
}

pub fn convert_faithfully(tensor: &Tensor, dtype: DType) -> anekit_mil::Result<Tensor> {
    anekit_runtime::convert_faithfully(&tensor.0, dtype.inner()).map(Tensor)
}

/// Models that are given clones of one target share its threads.
pub fn model_of_onnx(model: onnx::Model, options: &Options, target: Target) -> Result<Model> {
    Model::new(GraphSource::of_onnx(model, options)?, target)
}

/// Runs a model and delivers its outputs. If that fails, the states and the random ops are as they were before.
pub fn run_and_deliver<E: From<crate::Error>>(
    model: &mut Model,
    inputs: &[(&str, Tensor)],
    deliver: impl FnOnce(&Outputs) -> Result<(), E>,
) -> Result<Outputs, E> {
    let before = (model.session.clone(), model.calls);
    let outputs = model.run(inputs)?;
    if let Err(error) = deliver(&outputs) {
        (model.session, model.calls) = before;
        return Err(error);
    }
    Ok(outputs)
}

/// The plan of the last batch.
pub fn plan_of_embedder(embedder: &Embedder) -> Option<&PlanSummary> {
    embedder.runner.model.plan()
}

pub fn graph_of(builder: Builder) -> Graph {
    Graph::of_builder(builder)
}

pub fn program_of(graph: &Graph) -> Program {
    graph.program()
}

pub fn trainer_of(
    function: Function,
    parameters: Vec<NamedParameter>,
    options: &Options,
    settings: &TrainOptions,
) -> Result<Trainer> {
    Trainer::of_function(function, parameters, options, settings)
}

/// Loads a program without the first-run check, for a caller that checks the results itself.
pub fn load_unchecked(
    engine: &Engine,
    source: &device::Source,
    parsed: &Program,
) -> anekit_mil::Result<engine::Program> {
    engine.load_source(source, parsed, false)
}

/// Has a request's programs taken out of Apple's cache when they are unloaded.
pub fn purge_on_unload(request: &Request) {
    request.purge_on_unload();
}

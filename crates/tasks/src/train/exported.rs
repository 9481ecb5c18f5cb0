//! Training from the ONNX files that the Python package exports for a PyTorch module.
//!
//! A file has fixed shapes. Beside its data it takes `parameter:NAME` and `buffer:NAME`, each only if it reads that.
//! It gives the loss, and in training mode the next value of every buffer.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anekit_compiler::{autodiff, passes};
use anekit_formats::onnx::Trainable;
use anekit_mil::module::Purpose;
use anekit_mil::{self as mil, Function, Module, ValueId, invalid};
use anekit_runtime::{Executable, Session, Target, Want};

use super::extras::{Draws, Objective};
use super::{ENTRY, Trainer, overflow};
use crate::source::Interface;
use crate::{Options, Result, Tensor, TrainOptions};

/// What a module holds, by its own names.
pub struct ModuleState {
    pub parameters: Vec<(String, Tensor)>,
    /// Those that the forward pass changes.
    pub buffers: Vec<(String, Tensor)>,
    /// Tells this module's checkpoints from another's.
    pub fingerprint: u32,
}

/// The function's inputs that stand for the file's, by their names there.
fn inputs_by_name(file: &Trainable) -> HashMap<String, ValueId> {
    file.inputs.iter().map(|port| port.name.clone()).zip(file.function.body.inputs.iter().copied()).collect()
}

pub fn trainer_of_export(
    path: &Path,
    module: ModuleState,
    options: &Options,
    settings: &TrainOptions,
) -> Result<Trainer> {
    let file = Trainable::open(path)?;
    let inputs = inputs_by_name(&file);
    let mut function = file.function;
    let mut parameters = Vec::new();
    for (name, value) in module.parameters {
        let unused =
            || invalid!("the exported loss does not depend on `{name}`; set its `requires_grad` to False");
        let input = *inputs.get(&format!("parameter:{name}")).ok_or_else(unused)?;
        parameters.push((name, function[input].name.clone(), value.0));
    }
    let mut buffers = Vec::new();
    for (index, (name, value)) in module.buffers.into_iter().enumerate() {
        let input = match inputs.get(&format!("buffer:{name}")) {
            Some(&input) => input,
            None => function.add_value(format!("anekit_unread_{index}"), value.0.ty().clone().into(), None),
        };
        function.body.inputs.retain(|&other| other != input);
        function.body.inputs.push(input);
        buffers.push((name, value.0));
    }
    let objective =
        Objective { function, parameters, noise: file.noise, buffers, fingerprint: module.fingerprint };
    Trainer::of_objective(objective, options, settings)
}

/// Gives a trainer all that another of the same module has learnt, so that it can take a batch of other shapes.
pub fn hand_over(from: &Trainer, to: &mut Trainer) -> Result<()> {
    Ok(to.take_over(&from.tensors(), from.settings.seed)?)
}

pub fn buffers_of(trainer: &Trainer) -> Vec<(String, Tensor)> {
    trainer.buffers.iter().map(|(name, value)| (name.clone(), Tensor(value.clone()))).collect()
}

/// The names of the inputs that a batch must have.
pub fn data_inputs_of(trainer: &Trainer) -> Vec<String> {
    trainer.data.arguments().map(|input| trainer.data[input].name.clone()).collect()
}

/// The loss of a module in evaluation mode, which is another graph than the one that is trained.
pub struct Evaluation {
    executable: Executable,
    /// The names of the file's inputs.
    inputs: Vec<String>,
    data: Interface,
    draws: Draws,
    /// The last input of a differentiated function, which the loss does not read.
    loss_scale: mil::Tensor,
}

fn is_data(input: &str) -> bool {
    !input.contains(':')
}

impl Evaluation {
    pub fn new(path: &Path, options: &Options) -> Result<Self> {
        let file = Trainable::open(path)?;
        let inputs: Vec<_> = file.inputs.into_iter().map(|port| port.name).collect();
        let mut function: Function = passes::fix_shapes(&file.function, &[])?;
        // With respect to nothing, this only puts the products by run-time weights into the engine's forms.
        let forward = autodiff::differentiate(&function, &[])?;
        let loss_scale = mil::Tensor::zeros(forward.ty(forward.body.outputs[0]).clone());
        let module = Module::new(ENTRY, Arc::new(forward), Purpose::Training);
        let executable = Executable::new(module, None, Target::choose(&options.settings)?);

        let draws = Draws::split_off(&mut function, &file.noise);
        let named = function.body.inputs.iter().zip(&inputs);
        function.body.inputs = named.filter(|(_, name)| is_data(name)).map(|(&input, _)| input).collect();
        Ok(Self {
            executable,
            inputs,
            data: Interface::of_function(&function, Vec::new())?,
            draws,
            loss_scale,
        })
    }

    /// The names of the inputs that a batch must have.
    pub fn data_inputs(&self) -> Vec<String> {
        self.inputs.iter().filter(|name| is_data(name)).cloned().collect()
    }

    /// The loss on a batch, with the parameters and buffers that `trainer` has now.
    pub fn loss(&mut self, trainer: &Trainer, batch: &[(&str, Tensor)]) -> Result<f32> {
        let mut values: HashMap<_, _> = self.data_inputs().into_iter().zip(self.data.admit(batch)?).collect();
        for (kind, held) in [("parameter", trainer.parameters()), ("buffer", buffers_of(trainer))] {
            values.extend(held.into_iter().map(|(name, value)| (format!("{kind}:{name}"), value.0)));
        }
        let mut arguments = Vec::new();
        for name in &self.inputs {
            arguments.push(values.remove(name).ok_or_else(|| invalid!("the trainer has no `{name}`"))?);
        }
        arguments.extend(self.draws.for_evaluation(trainer.settings.seed, trainer.steps()));
        arguments.push(self.loss_scale.clone());
        let outcome = self.executable.call(&mut Session::default(), 0, &arguments, Want::All)?;
        if outcome.overflowed {
            return Err(overflow().into());
        }
        Ok(outcome.outputs[0].to_f32()[0])
    }
}

//! Training any graph. Parameters are inputs of the compiled passes, so no step compiles anything.

mod checkpoint;
pub mod exported;
mod extras;
mod gradient;
mod options;
mod parameter;
mod passes;
mod scaler;
mod state;
#[cfg(test)]
mod tests;

use anekit_cpu::{AdamW, sum_of_squares};
use anekit_mil::{self as mil, Function, bail, ensure, invalid};
use anekit_runtime::Target;
use extras::Draws;
pub use extras::Objective;
use gradient::Gradient;
pub use options::TrainOptions;
use parameter::Parameter;
use passes::{Backward, Passes};
pub use passes::{Cost, ENTRY, arrangement};
use scaler::Scaler;

use crate::graph::NamedParameter;
use crate::names::{ADAPTER, AS_IS, CONTEXT, DEVICE_CPU, DRAFT, FUNCTION, SAMPLES, SEED, SHAPE, WEIGHTS};
use crate::source::Interface;
use crate::{Device, Graph, Options, Result, Tensor, Value};

/// Trains the [parameters](Graph::parameter) of a graph. The forward pass and all gradients run on the device;
/// the fp32 weights and the optimiser stay on the host.
///
/// ```
/// use anekit::{DType, Device, Graph, Options, Tensor, TrainOptions, Trainer};
///
/// let mut graph = Graph::new();
/// let (x, labels) = (graph.input("x", DType::Fp32, &[2, 2])?, graph.input("labels", DType::Int32, &[2])?);
/// let weight = graph.parameter("weight", &Tensor::from_f32(&[2, 2], vec![0.0; 4])?)?;
/// let logits = graph.linear(x, weight, None)?;
/// let loss = graph.cross_entropy(logits, labels)?;
///
/// let options = Options::new().device(Device::Sim);
/// let mut trainer = Trainer::new(&graph, loss, &options, &TrainOptions::new().learning_rate(0.1))?;
/// let examples = Tensor::from_f32(&[2, 2], vec![1.0, 0.0, 0.0, 1.0])?;
/// let batch = [("x", examples), ("labels", Tensor::from_i32(&[2], vec![1, 0])?)];
/// for _ in 0..30 {
///     trainer.step(&batch)?;
/// }
/// assert!(trainer.loss(&batch)? < 0.05);
/// # Ok::<(), anekit::Error>(())
/// ```
pub struct Trainer {
    passes: Passes,
    /// The forward function's data inputs, to check batches against.
    data: Function,
    /// For each input of the forward function, its parameter's index if it is one.
    inputs: Vec<Option<usize>>,
    loss_shape: Vec<usize>,
    parameters: Vec<Parameter>,
    /// One for each parameter. Between steps they hold nothing.
    gradients: Vec<Gradient>,
    draws: Draws,
    /// What the forward pass changes itself, such as running statistics.
    buffers: Vec<(String, mil::Tensor)>,
    fingerprint: u32,
    settings: TrainOptions,
    scaler: Scaler,
    steps: usize,
    skipped_steps: usize,
}

/// What one step did.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The mean loss of its batches, before the update.
    pub loss: f32,
    /// The norm of all gradients together, before clipping; infinite if the step was skipped.
    pub gradient_norm: f32,
    /// The learning rate.
    pub learning_rate: f32,
    /// What gradients were multiplied by on the engine; 1 on the CPU.
    pub loss_scale: f32,
    /// The engine overflowed, so the parameters are unchanged and the loss scale is now lower.
    pub skipped: bool,
}

/// What some batches gave, beside the sums of their scaled gradients.
struct Totals {
    /// The mean.
    loss: f32,
    /// Turns a sum into the mean gradient.
    factor: f32,
    /// Not finite if anything overflowed.
    norm: f32,
    /// What the buffers hold after the last batch.
    buffers: Vec<mil::Tensor>,
}

impl Trainer {
    /// Differentiates `loss`, which must be one number, and compiles the result for the device.
    pub fn new(graph: &Graph, loss: Value, options: &Options, settings: &TrainOptions) -> Result<Self> {
        Self::of_objective(graph.objective(loss)?, options, settings)
    }

    pub(crate) fn of_function(
        function: Function,
        parameters: Vec<NamedParameter>,
        options: &Options,
        settings: &TrainOptions,
    ) -> Result<Self> {
        Self::of_objective(Objective::plain(function, parameters), options, settings)
    }

    fn of_objective(objective: Objective, options: &Options, settings: &TrainOptions) -> Result<Self> {
        let Objective { function, parameters, noise, buffers, fingerprint } = objective;
        settings.validate()?;
        ensure!(!parameters.is_empty(), "there is nothing to train; declare weights with Graph::parameter");
        check_options(options)?;
        let mut data = anekit_compiler::passes::fix_shapes(&function, &[])?;
        let names: Vec<_> = parameters.iter().map(|(_, input, _)| input.as_str()).collect();
        let target = Target::choose(&options.settings)?;
        let passes = Passes::new(&data, &names, buffers.len(), settings.batches, target)?;
        data.body.inputs.truncate(data.body.inputs.len() - buffers.len());
        let draws = Draws::split_off(&mut data, &noise);
        let inputs: Vec<_> =
            data.arguments().map(|input| names.iter().position(|name| *name == data[input].name)).collect();
        data.body.inputs = data
            .arguments()
            .zip(&inputs)
            .filter(|(_, parameter)| parameter.is_none())
            .map(|(input, _)| input)
            .collect();
        let parameters: Vec<_> =
            parameters.into_iter().map(|(name, _, value)| Parameter::new(name, &value)).collect();
        Ok(Self {
            passes,
            loss_shape: data.ty(data.body.outputs[0]).shape.clone(),
            data,
            inputs,
            gradients: parameters.iter().map(|parameter| Gradient::new(parameter.ty.clone())).collect(),
            parameters,
            draws,
            buffers,
            fingerprint,
            settings: settings.clone(),
            scaler: Scaler::START,
            steps: 0,
            skipped_steps: 0,
        })
    }

    /// Takes one step on a batch: a tensor for each of the graph's inputs.
    pub fn step(&mut self, batch: &[(&str, Tensor)]) -> Result<Step> {
        self.step_over(&[batch])
    }

    /// Takes one step on the mean gradient of several batches. On an error the parameters are unchanged.
    pub fn step_over(&mut self, batches: &[&[(&str, Tensor)]]) -> Result<Step> {
        self.step_weighted(batches, &vec![(batches.len() as f32).recip(); batches.len()])
    }

    /// `shares` says how much of the step's loss each batch makes up. They add up to 1.
    pub(crate) fn step_weighted(&mut self, batches: &[&[(&str, Tensor)]], shares: &[f32]) -> Result<Step> {
        let learning_rate = self.settings.rate(self.steps);
        let loss_scale = self.loss_scale();
        let Totals { loss, factor, norm, buffers } = self.accumulate(batches, shares)?;
        let skipped = !norm.is_finite();
        if skipped {
            self.lower_scale()?;
            self.skipped_steps += 1;
        } else {
            let clipped =
                if self.settings.clip > 0.0 { (self.settings.clip / (norm + 1e-6)).min(1.0) } else { 1.0 };
            let update = (self.steps - self.skipped_steps + 1) as u64;
            let step = AdamW {
                learning_rate,
                weight_decay: self.settings.weight_decay,
                update,
                gradient_factor: factor * clipped,
            };
            let threads = &self.passes.executable.target().threads;
            for (parameter, gradient) in self.parameters.iter_mut().zip(&self.gradients) {
                parameter.update(threads, step, gradient);
            }
            for ((_, value), next) in self.buffers.iter_mut().zip(buffers) {
                *value = next;
            }
            self.scaler = self.scaler.after_clean_step();
        }
        self.gradients.iter_mut().for_each(Gradient::clear);
        self.steps += 1;
        Ok(Step { loss, gradient_norm: norm, learning_rate, loss_scale, skipped })
    }

    /// The loss on a batch, without training and without dropout.
    pub fn loss(&mut self, batch: &[(&str, Tensor)]) -> Result<f32> {
        let noise = self.draws.for_evaluation(self.settings.seed, self.steps);
        let arguments = self.arguments(batch, [noise, self.buffer_values()].concat(), 1.0)?;
        Ok(self.passes.loss(&arguments)?.ok_or_else(overflow)?)
    }

    /// Each parameter's gradient on a batch, without training. The loss scale is lowered until nothing overflows.
    pub fn gradients(&mut self, batch: &[(&str, Tensor)]) -> Result<Vec<(String, Tensor)>> {
        loop {
            let Totals { factor, norm, .. } = self.accumulate(&[batch], &[1.0])?;
            if norm.is_finite() {
                let unscaled = |(parameter, sum): (&Parameter, &Gradient)| {
                    let elements = sum.elements().iter().map(|x| x * factor).collect();
                    (parameter.name.clone(), Tensor(mil::Tensor::new(parameter.ty.shape.clone(), elements)))
                };
                return Ok(self.parameters.iter().zip(&self.gradients).map(unscaled).collect());
            }
            self.lower_scale()?;
        }
    }

    /// The parameters as they are now. They share the trainer's memory, so keeping them makes the next step copy it.
    pub fn parameters(&self) -> Vec<(String, Tensor)> {
        self.parameters.iter().map(|parameter| (parameter.name.clone(), Tensor(parameter.value()))).collect()
    }

    /// How many steps have been taken, skipped ones included.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// How many steps were skipped because the engine overflowed.
    pub fn skipped_steps(&self) -> usize {
        self.skipped_steps
    }

    /// Where the passes run; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.passes.executable.target().device()
    }

    /// What one batch costs on the engine; `None` on the CPU.
    pub fn cost(&self) -> Option<Cost> {
        self.cost_of_step(1)
    }

    pub(crate) fn cost_of_step(&self, batches: usize) -> Option<Cost> {
        self.passes.cost(batches)
    }

    /// Whether gradients must be scaled to stay in range, and a step skipped when they do not.
    fn scales_loss(&self) -> bool {
        self.passes.executable.capabilities().computes_in_fp16
    }

    fn loss_scale(&self) -> f32 {
        if self.scales_loss() { self.scaler.scale } else { 1.0 }
    }

    fn lower_scale(&mut self) -> mil::Result<()> {
        self.scaler = self.scaler.after_overflow().ok_or_else(overflow)?;
        Ok(())
    }

    fn buffer_values(&self) -> Vec<mil::Tensor> {
        self.buffers.iter().map(|(_, value)| value.clone()).collect()
    }

    /// `extras` are the noise and then the buffers.
    fn arguments(
        &self,
        batch: &[(&str, Tensor)],
        extras: Vec<mil::Tensor>,
        loss_scale: f32,
    ) -> mil::Result<Vec<mil::Tensor>> {
        let mut data = Interface::of_function(&self.data, Vec::new())?.admit(batch)?.into_iter();
        let inputs = self.inputs.iter().filter_map(|parameter| {
            parameter.map_or_else(|| data.next(), |index| Some(self.parameters[index].value()))
        });
        let tiles =
            self.passes.tiles.iter().map(|tile| {
                self.parameters[tile.parameter].value().narrow(0, tile.rows.start, tile.rows.len())
            });
        let loss_scale = mil::Tensor::new(self.loss_shape.clone(), vec![loss_scale]);
        Ok(inputs.chain(extras).chain(tiles).chain([loss_scale]).collect())
    }

    fn accumulate(&mut self, batches: &[&[(&str, Tensor)]], shares: &[f32]) -> mil::Result<Totals> {
        ensure!(!batches.is_empty(), "a step needs at least one batch");
        let mut loss = 0.0;
        self.gradients.iter_mut().for_each(Gradient::clear);
        let mut overflowed = false;
        let largest_share = shares.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        let mut buffers = self.buffer_values();
        for (index, (batch, share)) in batches.iter().zip(shares).enumerate() {
            let extras = [self.draws.for_step(self.settings.seed, self.steps, index), buffers].concat();
            let arguments = self.arguments(batch, extras, self.loss_scale() * (share / largest_share))?;
            let Backward { loss: batch_loss, buffers: next, overflowed: batch_overflowed } =
                self.passes.backward(&arguments, [index, batches.len()], &mut self.gradients)?;
            buffers = next;
            loss += batch_loss * share;
            overflowed |= batch_overflowed;
        }
        // A variance can leave fp16 when no product does.
        overflowed |= self.scales_loss()
            && buffers.iter().any(|buffer| buffer.to_f32().iter().any(|x| x.is_infinite()));
        let factor = largest_share / self.loss_scale();
        let threads = &self.passes.executable.target().threads;
        let squares: f64 =
            self.gradients.iter().flat_map(Gradient::runs).map(|(_, run)| sum_of_squares(threads, run)).sum();
        let norm = if overflowed { f32::INFINITY } else { squares.sqrt() as f32 * factor };
        ensure!(
            loss.is_finite() && (norm.is_finite() || self.scales_loss()),
            "training diverged at step {}: the loss is {loss} and the gradient's norm {norm}; lower the learning rate",
            self.steps + 1
        );
        Ok(Totals { loss, factor, norm, buffers })
    }
}

/// Refuses the options that only apply to inference.
pub(crate) fn check_options(options: &Options) -> mil::Result<()> {
    if let Some(setting) =
        options.given(&[AS_IS, ADAPTER, SHAPE, FUNCTION, CONTEXT, WEIGHTS, SAMPLES, DRAFT, SEED])
    {
        bail!("{setting} does not apply to training");
    }
    Ok(())
}

fn overflow() -> mil::Error {
    invalid!(
        "the model's values overflow the engine's fp16 at any loss scale; if training diverged, \
         lower the learning rate, else use {DEVICE_CPU}"
    )
}

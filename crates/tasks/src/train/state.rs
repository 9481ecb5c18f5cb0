//! A trainer's whole state as named tensors. The names are part of the checkpoint format.

use anekit_mil::{DType, Result, Tensor, TensorType, ensure, invalid};

use super::Trainer;
use super::parameter::Parameter;
use super::scaler::Scaler;

/// Steps, skipped steps, and steps since the loss scale changed.
const COUNTERS: &str = "counters";
const LOSS_SCALE: &str = "loss_scale";
/// Only a run on an engine has these. Without them, or with those of another plan, the first batch finds them anew.
const MAGNITUDES: &str = "product_magnitudes";

impl Trainer {
    pub(crate) fn state(&self) -> Vec<(String, Tensor)> {
        let counters =
            Tensor::new([3], vec![self.steps as u64, self.skipped_steps as u64, self.scaler.clean_steps]);
        let mut state =
            vec![(COUNTERS.into(), counters), (LOSS_SCALE.into(), Tensor::new([1], vec![self.scaler.scale]))];
        let magnitudes = &self.passes.session.recent_magnitudes;
        if !magnitudes.is_empty() {
            state.push((MAGNITUDES.into(), Tensor::new([magnitudes.len()], magnitudes.clone())));
        }
        for parameter in &self.parameters {
            state.extend(
                Parameter::PARTS
                    .iter()
                    .enumerate()
                    .map(|(index, part)| (format!("{part}/{}", parameter.name), parameter.part(index))),
            );
        }
        state
    }

    /// The skipped steps of a state, for a caller that has no trainer to restore.
    pub(crate) fn skipped_steps_of(find: impl Fn(&str) -> Option<Tensor>) -> Option<usize> {
        find(COUNTERS)?.to_f64().get(1).map(|&count| count as usize)
    }

    /// Changes nothing unless `find` has every tensor of [`Self::state`], in its type.
    pub(crate) fn restore(&mut self, find: impl Fn(&str) -> Option<Tensor>) -> Result<()> {
        let get = |name: &str, ty: &TensorType| {
            find(name)
                .filter(|tensor| tensor.ty() == ty)
                .ok_or_else(|| invalid!("it has no `{name}` of type {ty}"))
        };
        let counters = get(COUNTERS, &TensorType::new(DType::UInt64, [3]))?;
        let [steps, skipped_steps, clean_steps] = [0, 1, 2].map(|index| counters.integer(index) as u64);
        let scaler =
            Scaler { scale: get(LOSS_SCALE, &TensorType::new(DType::Fp32, [1]))?.to_f32()[0], clean_steps };
        ensure!(
            scaler.is_valid() && skipped_steps.max(clean_steps) <= steps && steps <= u32::MAX.into(),
            "its counters or its loss scale are impossible"
        );
        let magnitudes = find(MAGNITUDES).map_or(Vec::new(), |tensor| tensor.to_f32().into_owned());
        ensure!(
            magnitudes.iter().all(|size| (0.0..=f32::MAX).contains(size)),
            "its `{MAGNITUDES}` are impossible"
        );
        let mut parts = Vec::new();
        for parameter in &self.parameters {
            parts.push(
                Parameter::PARTS
                    .iter()
                    .map(|part| get(&format!("{part}/{}", parameter.name), &parameter.ty))
                    .collect::<Result<Vec<_>>>()?,
            );
        }
        for (parameter, parts) in self.parameters.iter_mut().zip(parts) {
            parts.iter().enumerate().for_each(|(index, value)| parameter.set_part(index, value));
        }
        self.steps = steps as usize;
        self.skipped_steps = skipped_steps as usize;
        self.scaler = scaler;
        self.passes.session.recent_magnitudes = magnitudes;
        Ok(())
    }
}

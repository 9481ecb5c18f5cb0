//! Chains of activations and broadcasting arithmetic, and selection.

use anekit_mil::ops::Call;
use anekit_mil::{Result, Tensor, TensorType};

use super::casts;
use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::stages::Stage;
use crate::view::Operand;

/// Puts `source`, broadcast to `ty`, through the stages.
pub fn chain(machine: &Machine, source: &Tensor, ty: &TensorType, stages: &[Stage]) -> Buffer {
    if source.count() == ty.count() {
        return machine
            .fill(ty.count(), 1, stages, |start, part| casts::read(machine.isa, source, start, part));
    }
    let source = Operand::new(source.to_f32(), source.shape(), &ty.shape);
    machine.fill(ty.count(), 1, stages, |start, part| source.read(start, part))
}

pub fn select(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    const BLOCK: usize = 512;
    let ty = call.result_type();
    if !ty.dtype.is_float() {
        return Ok(None);
    }
    let floats =
        |name| call.tensor(name).map(|tensor| Operand::new(tensor.to_f32(), tensor.shape(), &ty.shape));
    let chosen = floats("a")?;
    let other = floats("b")?;
    let condition = call.tensor("cond")?;
    let condition = Operand::new(condition.bytes()[..].into(), condition.shape(), &ty.shape);
    Ok(Some(machine.fill(ty.count(), 1, &[], |start, part| {
        let mut flags = [0u8; BLOCK];
        let mut choices = [0.0; BLOCK];
        other.read(start, part);
        for (start, block) in (start..).step_by(BLOCK).zip(part.chunks_mut(BLOCK)) {
            condition.read(start, &mut flags[..block.len()]);
            chosen.read(start, &mut choices[..block.len()]);
            machine.isa.vectorized(
                #[inline(always)]
                || {
                    for ((y, &flag), &choice) in block.iter_mut().zip(&flags).zip(&choices) {
                        *y = if flag != 0 { choice } else { *y };
                    }
                },
            );
        }
    })))
}

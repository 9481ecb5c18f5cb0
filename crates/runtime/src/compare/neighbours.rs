//! More calls to check beside a given one, where one alone would pass by luck.
//!
//! A softmax of numbers in the thousands is exactly right until two of them are nearly equal, and then wholly wrong. So
//! is a sigmoid, until such a number is nearly 0. The same inputs in other orders bring such ties about.

use anekit_compiler::calibration::Calibration;
use anekit_compiler::estimate;
use anekit_mil::module::{Invocation, Trial};
use anekit_mil::{Function, OpKind, Tensor};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

const SATURATING: [OpKind; 4] = [OpKind::Softmax, OpKind::Sigmoid, OpKind::Tanh, OpKind::Erf];
/// Within the slack of a check, the rounding of numbers of this size can move a probability by a tenth.
const STEEP: f64 = 64.0;
const MOST_CALLS: usize = 128;
/// Of the host's estimated time, for all of them.
const MOST_MS: f64 = 50.0;

/// The neighbours of the last call of some trials, which saw values of these sizes. Most calls need none.
pub fn of_last(function: &Function, trials: &[Trial], seen: &Calibration) -> Vec<Trial> {
    let ops: Vec<_> = function.computations().collect();
    let operands = ops.iter().filter(|op| SATURATING.contains(&op.kind)).filter_map(|op| op.arg("x"));
    // A mask makes scores large too, but only downwards.
    let is_steep =
        operands.filter_map(|x| seen.get(&function[x].name)).any(|x| x.typical.min(x.highest) > STEEP);
    let Some(trial @ Trial { calls, .. }) = trials.last() else { return Vec::new() };
    let [call] = &calls[..] else { return Vec::new() };
    if !is_steep || call.rows.is_some() || !call.arguments.iter().any(|argument| argument.dtype().is_float())
    {
        return Vec::new();
    }
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let neighbour = |_| {
        let arguments = call.arguments.iter().map(|argument| shuffled(argument, &mut random)).collect();
        Trial::after(trial.caches.clone(), Invocation { arguments, ..call.clone() })
    };
    let affordable = MOST_MS / estimate::host_ms(function, &ops);
    (0..MOST_CALLS.min(affordable as usize)).map(neighbour).collect()
}

/// Integers stay as they are, since they may be indices or lengths.
fn shuffled(tensor: &Tensor, random: &mut ChaCha8Rng) -> Tensor {
    if !tensor.dtype().is_float() {
        return tensor.clone();
    }
    let mut numbers = tensor.to_f32().into_owned();
    numbers.shuffle(random);
    Tensor::new(tensor.shape(), numbers).cast(tensor.dtype())
}

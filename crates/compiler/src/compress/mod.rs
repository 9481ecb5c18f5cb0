//! Stores a graph's weights in fewer bits, in the forms that the chip streams.

mod expansion;
mod int4;
mod int8;
mod outline;
mod rewrite;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{
    Context, DType, Function, Op, OpKind, Result, Setting, Tensor, TensorType, ValueId, ensure, f16,
};
pub(crate) use expansion::Int8Op;
pub use int4::InputStatistics;
use rayon::ThreadPoolBuilder;
use rayon::iter::{ParallelBridge, ParallelIterator};

use crate::fp16::to_fp16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    Fp16,
    Int8,
    Int4,
}

/// A weight as it is known in every function that shares it: see [`Tensor::identity`].
pub type WeightKey = (usize, TensorType);

pub struct Settings {
    pub format: WeightFormat,
    pub threads: usize,
    /// The weights that give a function's outputs get at least 8 bits, as a language model's head needs.
    pub spares_outputs: bool,
    /// What the inputs of weights look like, where that is known.
    pub statistics: HashMap<WeightKey, InputStatistics>,
    /// The result is only to be costed: it has the right types and ops, but no weight is read or written.
    pub outline: bool,
}

/// What stands for `weight * x`: `output_factors * (weight * (input_factors * x)) + correction`.
#[derive(Clone)]
struct Replacement {
    weight: Stored,
    input_factors: Option<Vec<f32>>,
    output_factors: Option<Vec<f32>>,
    correction: Option<Vec<f32>>,
}

#[derive(Clone)]
enum Stored {
    Dense(Tensor),
    Compressed(Compressed),
}

impl From<Stored> for Replacement {
    fn from(weight: Stored) -> Self {
        Self { weight, input_factors: None, output_factors: None, correction: None }
    }
}

impl Stored {
    fn data(&self) -> &Tensor {
        let (Self::Dense(data) | Self::Compressed(Compressed { codes: data, .. })) = self;
        data
    }

    fn is_in(&self, format: WeightFormat) -> bool {
        match self {
            Self::Dense(tensor) => format == WeightFormat::Fp16 && tensor.dtype() == DType::Fp16,
            Self::Compressed(Compressed { coding: Coding::Scales(_), .. }) => format == WeightFormat::Int8,
            Self::Compressed(_) => format == WeightFormat::Int4,
        }
    }
}

/// The constant weight of an op, and the form that it is to take, unless it stays as it is.
fn wanted(
    function: &Function,
    op: &Op,
    compressed: &HashMap<ValueId, Compressed>,
    settings: &Settings,
) -> Option<(Stored, WeightFormat)> {
    if !matches!(op.kind, OpKind::Linear | OpKind::Conv | OpKind::ConvTranspose) {
        return None;
    }
    let id = op.arg("weight")?;
    let weight = compressed.get(&id).cloned().map(Stored::Compressed);
    let weight = weight.or_else(|| function.constant(id).cloned().map(Stored::Dense))?;
    let shape = weight.data().shape();
    // fp64 stands for exact integer arithmetic.
    if weight.data().count() == 0 || function[op.arg("x")?].ty.dims()?.0 == DType::Fp64 {
        return None;
    }
    // A depthwise kernel is hardly larger than its scale would be, and far more sensitive.
    let is_depthwise =
        op.kind == OpKind::Conv && shape[1] == 1 && function[op.arg("x")?].ty.dims()?.1[1] != Some(1);
    let format = match settings.format {
        WeightFormat::Fp16 => WeightFormat::Fp16,
        _ if is_depthwise || op.kind == OpKind::ConvTranspose => return None,
        WeightFormat::Int4 if settings.spares_outputs && function.body.outputs.contains(&op.results[0]) => {
            WeightFormat::Int8
        }
        format => format,
    };
    (!weight.is_in(format)).then_some((weight, format))
}

/// Changes the constant weights of `linear` and `conv` ops. Functions that shared a weight still do.
pub fn weights(functions: &mut [Function], settings: &Settings) -> Result<()> {
    let mut jobs = Vec::new();
    let mut seen = HashSet::new();
    let mut uses = Vec::new();
    for function in &*functions {
        let compressed = Compressed::all(function);
        let mut keys = HashMap::new();
        for (index, op) in function.body.ops.iter().enumerate() {
            let Some((weight, format)) = wanted(function, op, &compressed, settings) else { continue };
            // Equal codes may stand for different weights.
            let numbers = match &weight {
                Stored::Compressed(compressed) => compressed.coding.numbers().bytes().to_vec(),
                Stored::Dense(_) => Vec::new(),
            };
            let key = (weight.data().identity(), numbers, format as u8);
            if seen.insert(key.clone()) {
                jobs.push((key.clone(), weight, format, (function, op)));
            }
            keys.insert(index, key);
        }
        uses.push(keys);
    }
    // The largest go first, so that the threads finish together.
    jobs.sort_by_key(|(_, weight, ..)| Reverse(weight.data().count()));
    let done = in_parallel(jobs, settings.threads, |(key, weight, format, (function, op))| {
        let statistics = settings.statistics.get(&key.0);
        let replacement = if settings.outline {
            outline::replacement(weight.data().shape(), format, statistics.is_some())
        } else {
            convert(&weight, format, statistics).in_op(function, op)?
        };
        Ok((key, replacement))
    });
    let replacements = done.into_iter().collect::<Result<HashMap<_, _>>>()?;
    for (function, keys) in functions.iter_mut().zip(uses).filter(|(_, keys)| !keys.is_empty()) {
        *function = rewrite::replace(function, |index| keys.get(&index).map(|key| &replacements[key]));
    }
    Ok(())
}

fn convert(
    weight: &Stored,
    format: WeightFormat,
    statistics: Option<&InputStatistics>,
) -> Result<Replacement> {
    let dense = match weight {
        Stored::Dense(tensor) => tensor.clone(),
        Stored::Compressed(compressed) => compressed.dense(),
    };
    match format {
        WeightFormat::Fp16 => Ok(Stored::Dense(to_fp16(&dense)?).into()),
        WeightFormat::Int8 => Ok(Stored::Compressed(int8::quantise(&dense)?).into()),
        WeightFormat::Int4 => int4::quantise(&dense, statistics),
    }
}

/// Starts the jobs in order, and gives their results in that order.
fn in_parallel<J: Send, R: Send>(jobs: Vec<J>, threads: usize, work: impl Fn(J) -> R + Sync) -> Vec<R> {
    // A pool of its own keeps to the caller's count of threads. If the system refuses them, this one does the work.
    let Ok(pool) = ThreadPoolBuilder::new().num_threads(threads.min(jobs.len()).max(1)).build() else {
        return jobs.into_iter().map(work).collect();
    };
    let queue = jobs.into_iter().enumerate().par_bridge();
    let results: BTreeMap<_, _> = pool.install(|| queue.map(|(index, job)| (index, work(job))).collect());
    results.into_values().collect()
}

/// The largest magnitude in a row of weights.
fn largest(row: &[f32]) -> Result<f32> {
    // Magnitudes order as their bits do, with infinity and NaN above the rest.
    let largest =
        f32::from_bits(row.iter().fold(0, |largest, x| largest.max(x.abs().to_bits() as i32)) as u32);
    ensure!(
        largest.is_finite(),
        "a weight is {largest}, so the matrix cannot be quantised; drop {}",
        Setting::new("weights")
    );
    Ok(largest)
}

/// Scales or a table in fp16, as the engine wants them, unless that would lose them.
fn storable(numbers: Vec<f32>) -> Tensor {
    let largest = numbers.iter().fold(0f32, |largest, x| largest.max(x.abs()));
    let fits = largest == 0.0 || (f16::MIN_POSITIVE.to_f32() / 16.0..=f16::MAX.to_f32()).contains(&largest);
    Tensor::new([numbers.len()], numbers).cast(if fits { DType::Fp16 } else { DType::Fp32 })
}

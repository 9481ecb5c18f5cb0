//! Stores a graph's weights in fewer bits, in the forms that the chip streams.

mod expansion;
mod int4;
mod int8;
mod outline;
mod replacement;
mod rewrite;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError};

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::{
    Context, DType, Function, Op, OpKind, Result, Setting, Tensor, TensorType, ValueId, ensure, f16,
};
pub(crate) use expansion::Int8Op;
pub use int4::InputStatistics;
use rayon::ThreadPoolBuilder;
use rayon::iter::{ParallelBridge, ParallelIterator};

use self::replacement::{Replacement, Stored};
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
    let conversion = Conversion::new(functions, settings);
    let results = conversion.run(functions, &|_, _| {})?;
    conversion.apply(functions, &results);
    Ok(())
}

/// [`weights`] in steps, so that a caller can keep the results.
pub struct Conversion<'a> {
    settings: &'a Settings,
    jobs: Vec<Job>,
    /// For each function, the job of each op that has one, by the op's index.
    uses: Vec<HashMap<usize, usize>>,
}

/// One weight to convert.
struct Job {
    weight: Stored,
    format: WeightFormat,
    /// The indices of a function and of an op in it that reads the weight.
    function: usize,
    op: usize,
}

impl<'a> Conversion<'a> {
    pub fn new(functions: &[Function], settings: &'a Settings) -> Self {
        let mut jobs = Vec::new();
        let mut known = HashMap::new();
        let mut uses = vec![HashMap::new(); functions.len()];
        for (place, function) in functions.iter().enumerate() {
            let compressed = Compressed::all(function);
            for (index, op) in function.body.ops.iter().enumerate() {
                let Some((weight, format)) = wanted(function, op, &compressed, settings) else { continue };
                // Equal codes may stand for different weights.
                let [data, coding] = weight.tensors();
                let key = (data.identity(), coding.bytes().to_vec(), format as u8);
                let job = *known.entry(key).or_insert_with(|| {
                    jobs.push(Job { weight, format, function: place, op: index });
                    jobs.len() - 1
                });
                uses[place].insert(index, job);
            }
        }
        Self { settings, jobs, uses }
    }

    /// How many weights there are to convert.
    pub fn count(&self) -> usize {
        self.jobs.iter().map(|job| job.weight.data().count()).sum()
    }

    /// All that the results depend on.
    pub fn sources(&self) -> Vec<Tensor> {
        let mut sources = Vec::new();
        for job in &self.jobs {
            sources.extend(job.weight.tensors());
            sources.push(Tensor::scalar(job.format as i32));
            sources.extend(self.statistics(job).map(InputStatistics::to_tensor));
        }
        sources
    }

    fn statistics(&self, job: &Job) -> Option<&'a InputStatistics> {
        self.settings.statistics.get(&job.weight.data().identity())
    }

    /// Converts the weights of the functions that it was made for. `progress` hears how many of [all](Self::count)
    /// are done.
    pub fn run(
        &self,
        functions: &[Function],
        progress: &(dyn Fn(usize, usize) + Sync),
    ) -> Result<Vec<Tensor>> {
        let total = self.count();
        let done = Mutex::new(0);
        let advance = |count| {
            let mut done = done.lock().unwrap_or_else(PoisonError::into_inner);
            *done += count;
            progress(*done, total);
        };
        advance(0);
        // The largest go first, so that the threads finish together.
        let mut queue: Vec<_> = self.jobs.iter().enumerate().collect();
        queue.sort_by_key(|(_, job)| Reverse(job.weight.data().count()));
        let results = in_parallel(queue, self.settings.threads, |job| {
            let result = self.convert(job, &functions[job.function]);
            advance(job.weight.data().count());
            result
        });
        Ok(results.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// Leaves neither the weight nor its replacement in memory, if they are large.
    fn convert(&self, job: &Job, function: &Function) -> Result<[Tensor; 5]> {
        let Job { weight, format, op, .. } = job;
        let statistics = self.statistics(job);
        if self.settings.outline {
            return Ok(
                outline::replacement(weight.data().shape(), *format, statistics.is_some()).into_tensors()
            );
        }
        let replacement = convert(weight, *format, statistics).in_op(function, &function.body.ops[*op])?;
        weight.data().bytes().release();
        let mut tensors = replacement.into_tensors();
        tensors[0] = tensors[0].spooled()?;
        Ok(tensors)
    }

    /// Puts in the results of [`run`](Self::run), or of an earlier one with equal [sources](Self::sources).
    pub fn apply(&self, functions: &mut [Function], results: &[Tensor]) {
        // Results that were kept leave the weights as whoever opened the model touched them.
        self.jobs.iter().for_each(|job| job.weight.data().bytes().release());
        let replacements: Vec<_> = results.as_chunks().0.iter().map(Replacement::from_tensors).collect();
        for (function, jobs) in functions.iter_mut().zip(&self.uses).filter(|(_, jobs)| !jobs.is_empty()) {
            *function = rewrite::replace(function, |index| jobs.get(&index).map(|&job| &replacements[job]));
        }
    }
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

/// Starts the jobs in order, and gives their results in the order of their numbers.
fn in_parallel<J: Send, R: Send>(
    jobs: Vec<(usize, J)>,
    threads: usize,
    work: impl Fn(J) -> R + Sync,
) -> Vec<R> {
    // A pool of its own keeps to the caller's count of threads. If the system refuses them, this one does the work.
    let pool = ThreadPoolBuilder::new().num_threads(threads.min(jobs.len()).max(1)).build();
    let run = |(number, job)| (number, work(job));
    let results: BTreeMap<_, _> = match pool {
        Ok(pool) => pool.install(|| jobs.into_iter().par_bridge().map(run).collect()),
        Err(_) => jobs.into_iter().map(run).collect(),
    };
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

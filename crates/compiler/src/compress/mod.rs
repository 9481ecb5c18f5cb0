//! Stores a graph's weights in fewer bits, in the forms that the chip streams.

mod blocks;
mod expansion;
mod feedback;
mod int4;
mod int8;
mod needs;
mod outline;
mod replacement;
mod rewrite;
mod statistics;
mod table;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError};

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::{
    Context, DType, Function, Op, OpKind, Result, Setting, Tensor, TensorType, ValueId, ensure, f16,
};
pub use blocks::Loss;
pub(crate) use expansion::Int8Op;
use rayon::ThreadPoolBuilder;
use rayon::iter::{ParallelBridge, ParallelIterator};
pub use statistics::Inputs;

use self::needs::Needs;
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

/// What the weights were seen to multiply, where that is known.
pub type Samples = HashMap<WeightKey, Inputs>;

/// With int4, matrices get int8 until the model has this many bits a weight. The rest is for scales.
const MEAN_BITS: f64 = 4.92;

pub struct Settings {
    /// `None` changes only the weights that have scales by block, into the engine's nearest form.
    pub format: Option<WeightFormat>,
    /// The result is for an engine, and the weights may have scales by block. Not even a table keeps those.
    pub is_for_engine: bool,
    pub threads: usize,
    /// A function's last `linear` gets at least 8 bits, as a language model's head needs.
    pub spares_head: bool,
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
    if op.kind == OpKind::Gather && settings.is_for_engine {
        let table = function.constant(op.arg("x")?).filter(|table| table.dtype().is_blocks())?;
        return Some((Stored::Dense(table.clone()), WeightFormat::Fp16));
    }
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
    let format = match settings.format.or(weight.data().dtype().is_blocks().then_some(WeightFormat::Int8))? {
        WeightFormat::Fp16 => WeightFormat::Fp16,
        _ if is_depthwise || op.kind == OpKind::ConvTranspose => return None,
        WeightFormat::Int4 if settings.spares_head && is_last_product(function, op) => WeightFormat::Int8,
        format => format,
    };
    (!weight.is_in(format)).then_some((weight, format))
}

fn is_last_product(function: &Function, op: &Op) -> bool {
    // An adapter's products come after the one that they add to, and their weights are inputs.
    let is_product = |op: &&Op| {
        op.kind == OpKind::Linear
            && op.arg("weight").is_some_and(|weight| !function.body.inputs.contains(&weight))
    };
    function.body.ops.iter().rfind(is_product).is_some_and(|last| last.results == op.results)
}

/// Changes the constant weights of `linear` and `conv` ops. Functions that shared a weight still do.
pub fn weights(functions: &mut [Function], settings: &Settings) -> Result<()> {
    let conversion = Conversion::new(functions, settings);
    let results = conversion.run(functions, &Samples::new(), &|_, _| {})?;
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

impl Job {
    fn inputs<'a>(&self, samples: &'a Samples) -> Option<&'a Inputs> {
        samples.get(&self.weight.data().identity())
    }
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

    /// All that the results depend on, besides the samples.
    pub fn sources(&self) -> Vec<Tensor> {
        let mut sources = Vec::new();
        for job in &self.jobs {
            sources.extend(job.weight.tensors());
            sources.push(Tensor::scalar(job.format as i32));
        }
        sources
    }

    /// Each job's format. Of those that have samples, the ones that need it most for their size get int8.
    fn formats(&self, functions: &[Function], samples: &Samples) -> Vec<WeightFormat> {
        let mut formats: Vec<_> = self.jobs.iter().map(|job| job.format).collect();
        let count = |index: usize| self.jobs[index].weight.data().count();
        let by_function: Vec<_> = functions.iter().map(Needs::new).collect();
        let mut needs = Vec::new();
        for (index, job) in self.jobs.iter().enumerate().filter(|(_, job)| job.format == WeightFormat::Int4) {
            if let Some(inputs) = job.inputs(samples) {
                let need = by_function[job.function].of(&functions[job.function].body.ops[job.op], inputs);
                needs.push((index, need / count(index) as f64));
            }
        }
        needs.sort_by(|left, right| right.1.total_cmp(&left.1));

        let in_format =
            |format| (0..formats.len()).filter(|&index| formats[index] == format).map(count).sum::<usize>();
        let (narrow, wide) = (in_format(WeightFormat::Int4), in_format(WeightFormat::Int8));
        let mut spare = (((MEAN_BITS - 4.0) / 4.0 * (narrow + wide) as f64) as usize).saturating_sub(wide);
        for (index, _) in needs {
            if count(index) <= spare {
                spare -= count(index);
                formats[index] = WeightFormat::Int8;
            }
        }
        formats
    }

    /// Converts the weights of the functions that it was made for. `progress` hears how many of [all](Self::count)
    /// are done.
    pub fn run(
        &self,
        functions: &[Function],
        samples: &Samples,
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
        let mut queue: Vec<_> = self.jobs.iter().zip(self.formats(functions, samples)).enumerate().collect();
        queue.sort_by_key(|(_, (job, _))| Reverse(job.weight.data().count()));
        let results = in_parallel(queue, self.settings.threads, |(job, format)| {
            let result = self.convert(job, format, job.inputs(samples), &functions[job.function]);
            advance(job.weight.data().count());
            result
        });
        Ok(results.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// Leaves neither the weight nor its replacement in memory, if they are large.
    fn convert(
        &self,
        job: &Job,
        format: WeightFormat,
        inputs: Option<&Inputs>,
        function: &Function,
    ) -> Result<[Tensor; 5]> {
        let Job { weight, op, .. } = job;
        if self.settings.outline {
            return Ok(outline::replacement(weight.data().shape(), format, inputs.is_some()).into_tensors());
        }
        let replacement = convert(weight, format, inputs).in_op(function, &function.body.ops[*op])?;
        weight.data().bytes().release();
        let mut tensors = replacement.into_tensors();
        tensors[0] = tensors[0].spooled()?;
        Ok(tensors)
    }

    /// What these results have done to the matrices that had scales by block and now have int8, if there are any.
    pub fn loss(&self, results: &[Tensor]) -> Option<Loss> {
        let replacements = results.as_chunks().0.iter().map(Replacement::from_tensors);
        let pairs =
            self.jobs.iter().zip(replacements).filter_map(|(job, replacement)| match replacement.weight {
                Stored::Compressed(new) if job.weight.data().dtype().is_blocks() => {
                    Some((job.weight.data(), new))
                }
                _ => None,
            });
        Loss::of(pairs)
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

fn convert(weight: &Stored, format: WeightFormat, inputs: Option<&Inputs>) -> Result<Replacement> {
    let dense = weight.dense();
    match format {
        WeightFormat::Fp16 if dense.dtype().is_blocks() => Ok(Stored::Dense(blocks::to_fp16(&dense)?).into()),
        WeightFormat::Fp16 => Ok(Stored::Dense(to_fp16(&dense)?).into()),
        WeightFormat::Int8 => Ok(Stored::Compressed(int8::quantise(&dense)?).into()),
        WeightFormat::Int4 => int4::quantise(&dense, inputs),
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

//! Plans in the cache, keyed by the content of the model.

use std::fmt::Write;

use anekit_compiler::plan::{Entry, Trace};
use anekit_compiler::{Chip, Plan, passes};
use anekit_mil::module::Purpose;
use anekit_mil::{Bytes, Literal, Program, Result, Tensor, ValueId, blob, device, invalid, text};
use serde::{Deserialize, Serialize};

use super::Loader;
use crate::Job;
use crate::cache::pool::{self, Piece, Pool};
use crate::cache::{self, Cache, Key, is_weight};

/// The entry's first part is the host's text.
#[derive(Serialize, Deserialize)]
struct Stored {
    chip: Chip,
    /// Names the [`Pool`] that its weights are in.
    model: String,
    /// Each is named by its index.
    host_weights: Vec<Vec<Piece>>,
    programs: Vec<StoredProgram>,
    entries: Vec<Entry>,
    traces: Vec<Trace>,
}

#[derive(Serialize, Deserialize)]
struct StoredProgram {
    /// Which of the entry's parts holds the text.
    text: usize,
    weights: Vec<Piece>,
    weights_digest: String,
}

/// Where the guard keeps what it has learnt of a job.
pub struct Shelf {
    pub cache: Cache,
    /// Of the ranges in which it has been checked.
    pub ranges: Key,
    /// Of the sizes that the last new shape of its model was planned for.
    pub sizes: Option<Key>,
}

/// Takes the weights out of the host's steps. A large one gets a file of its own, which other plans can then share.
fn host_files(host: &mut Program) -> Result<Vec<Bytes>> {
    let large = |literal: &mut Literal| match literal {
        Literal::Tensor(tensor) if tensor.bytes().len() >= pool::LEAST_FILE => Some(tensor.clone()),
        _ => None,
    };
    let mut files = Vec::new();
    for large in blob::literals(host).into_iter().filter_map(large).collect::<Vec<_>>() {
        let file =
            blob::gather(host, &files.len().to_string(), |tensor| tensor.identity() == large.identity());
        if !file.is_empty() {
            files.push(file.spool()?);
        }
    }
    files.push(blob::gather(host, &files.len().to_string(), is_weight).spool()?);
    Ok(files)
}

/// Origins are not printed, but they decide where a plan is cut and what it calls its ops.
fn origins(program: &Program) -> String {
    let mut origins = String::new();
    for op in program.functions.iter().flat_map(|function| function.computations()) {
        let layer = op.origin.layer.map(|layer| layer.to_string()).unwrap_or_default();
        let _ = writeln!(origins, "{layer} {}", op.origin);
    }
    origins
}

impl Loader<'_> {
    /// The key of the plan that lowering a job would give. `digest` is the job's.
    pub(super) fn plan_key(&self, job: &Job, digest: &str) -> Option<Key> {
        let tuning = serde_json::to_string(&job.tuning).ok()?;
        let switches = format!("{} {}", job.is_guarded(self.settings), job.separate_programs);
        Some(Key::new("plan", &[digest, &tuning, &switches]))
    }

    pub(crate) fn shelf(&self, job: &Job) -> Option<Shelf> {
        let cache = self.cache.clone()?;
        let stored = job.stored.as_ref().and_then(|plan| self.programs_digest(plan)).unwrap_or_default();
        let ranges = Key::new("ranges", &[&self.job_digest(job)?, &stored]);
        Some(Shelf { cache, ranges, sizes: self.model_name(job).map(|model| Key::new("ranges", &[&model])) })
    }

    /// Names a graph on this machine whatever its shapes, by its largest weight. `None` for a model whose weights are too
    /// few to be worth sharing, or that has one plan for all its calls.
    fn model_name(&self, job: &Job) -> Option<String> {
        let function = job.functions.first().filter(|_| job.purpose == Purpose::Graph)?;
        let constants = (0..function.values.len()).filter_map(|index| function.constant(ValueId(index)));
        let weights: Vec<_> = constants.map(Tensor::bytes).collect();
        let is_large = weights.iter().map(|bytes| bytes.len()).sum::<usize>() >= pool::LEAST_FILE;
        let largest = weights.into_iter().max_by_key(|bytes| bytes.len()).filter(|_| is_large)?;
        Some(format!("{} {}", self.machine, largest.digest()))
    }

    /// Names a stored plan by its programs, if there is a cache.
    pub(super) fn programs_digest(&self, plan: &Plan) -> Option<String> {
        let weights: Vec<_> = plan.programs.iter().map(|source| &source.weights).collect();
        self.cache.as_ref()?.learn_digests(&weights, &self.threads, self.settings);
        Some(plan.programs.iter().map(device::Source::digest).collect())
    }

    /// Names a job's functions and how they are to be placed on this machine, if there is a cache.
    pub(super) fn job_digest(&self, job: &Job) -> Option<String> {
        let cache = self.cache.as_ref()?;
        let program = job.as_written.clone().unwrap_or_else(|| Program::new(job.functions.clone()));
        let treatment = match job.purpose {
            _ if job.as_written.is_some() => "as it is",
            Purpose::Graph => "graph",
            Purpose::Language => "language",
            Purpose::Speech => "speech",
            Purpose::Training => "training",
        };
        let placement = self.settings.placement.to_string();
        let layers = self.settings.layers_per_program.unwrap_or(0).to_string();
        let origins = origins(&program);
        let printed = cache.name_program(program, &self.threads, self.settings);
        Some(cache::digest(&[&self.machine, treatment, &placement, &layers, &printed, &origins]))
    }

    pub(super) fn cached_plan(&self, key: &Key) -> Option<Plan> {
        let cache = self.cache.as_ref()?;
        let (stored, parts): (Stored, _) = cache.get(key)?;
        let pool = Pool::open(cache, &stored.model);
        let text_of = |part: usize| str::from_utf8(parts.get(part)?).ok();
        let program = |program: &StoredProgram| {
            let weights = pool.file(&program.weights, &parts)?;
            weights.assume_digest(program.weights_digest.clone());
            Some(device::Source { text: text_of(program.text)?.into(), weights })
        };
        let programs = stored.programs.iter().map(program).collect::<Option<_>>()?;
        let mut host_functions = Vec::new();
        if !text_of(0)?.is_empty() {
            let mut host = text::parse(text_of(0)?).ok()?;
            let file = |name: &str| pool.file(stored.host_weights.get(name.parse::<usize>().ok()?)?, &parts);
            blob::load(&mut host, |name| file(name).ok_or_else(|| invalid!("the cache has lost it"))).ok()?;
            host_functions = host
                .functions
                .iter()
                .map(|function| passes::fix_shapes(function, &[]).ok())
                .collect::<Option<_>>()?;
        }
        let mut plan = Plan::new(stored.chip, programs, host_functions, stored.entries);
        plan.restore_traces(stored.traces);
        plan.validate().is_ok().then_some(plan)
    }

    pub(super) fn cache_plan(&self, key: &Key, job: &Job, plan: &Plan) {
        let Some(cache) = &self.cache else { return };
        let mut host = Program::new(plan.host_functions.clone());
        let host_files = match host_files(&mut host) {
            Ok(files) => files,
            Err(error) => return self.settings.note(format_args!("the plan is not cached: {error}")),
        };
        let host_text = if host.functions.is_empty() { String::new() } else { text::print(&host) };
        let mut parts = vec![Bytes::new(host_text)];
        let model = self.model_name(job);
        let mut pool = model.as_ref().map(|model| Pool::open(cache, model));
        let mut add = |file: &Bytes, parts: &mut Vec<Bytes>| match &mut pool {
            Some(pool) => pool.add(file, parts),
            None => vec![Piece::own(file.clone(), parts)],
        };
        let host_weights = host_files.iter().map(|file| add(file, &mut parts)).collect();
        let mut programs = Vec::new();
        for program in &plan.programs {
            let weights = add(&program.weights, &mut parts);
            programs.push(StoredProgram {
                text: parts.len(),
                weights,
                weights_digest: program.weights.digest(),
            });
            parts.push(Bytes::new(program.text.clone()));
        }
        if let Some(pool) = pool {
            pool.save(self.settings);
        }
        let names: Vec<_> = plan.entries.iter().map(|entry| entry.name.as_str()).collect();
        let description = format!("{} for {}; programs: {}", names.join(" and "), plan.chip, programs.len());
        let stored = Stored {
            chip: plan.chip,
            model: model.unwrap_or_default(),
            host_weights,
            programs,
            entries: plan.entries.clone(),
            traces: plan.traces().cloned().collect(),
        };
        cache.put(key, &description, &stored, &parts, self.settings);
    }
}

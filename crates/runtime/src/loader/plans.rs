//! Plans in the cache, keyed by the content of the model.

use std::fmt::Write;

use anekit_compiler::plan::{Entry, Trace};
use anekit_compiler::{Chip, Plan, passes};
use anekit_mil::module::Purpose;
use anekit_mil::{Bytes, Program, blob, device, text};
use serde::{Deserialize, Serialize};

use super::Loader;
use crate::Job;
use crate::cache::{self, Cache, Key, is_weight};

/// The entry's first two parts are the host's text and weights.
#[derive(Serialize, Deserialize)]
struct Stored {
    chip: Chip,
    programs: Vec<StoredProgram>,
    entries: Vec<Entry>,
    traces: Vec<Trace>,
}

#[derive(Serialize, Deserialize)]
struct StoredProgram {
    /// Which of the entry's parts holds the text.
    text: usize,
    /// Which holds the weights.
    weights: usize,
    weights_digest: String,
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

    /// The cache, and the key of the ranges in which a job has been checked.
    pub(crate) fn shelf(&self, job: &Job) -> Option<(Cache, Key)> {
        let cache = self.cache.clone()?;
        let stored = job.stored.as_ref().and_then(|plan| self.programs_digest(plan)).unwrap_or_default();
        Some((cache, Key::new("ranges", &[&self.job_digest(job)?, &stored])))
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
        let (stored, parts): (Stored, _) = self.cache.as_ref()?.get(key)?;
        let text_of = |part: usize| str::from_utf8(parts.get(part)?).ok();
        let program = |program: &StoredProgram| {
            let weights = parts.get(program.weights)?.clone();
            weights.assume_digest(program.weights_digest.clone());
            Some(device::Source { text: text_of(program.text)?.into(), weights })
        };
        let programs = stored.programs.iter().map(program).collect::<Option<_>>()?;
        let mut host_functions = Vec::new();
        if !text_of(0)?.is_empty() {
            let mut host = text::parse(text_of(0)?).ok()?;
            let weights = parts.get(1)?;
            blob::load(&mut host, |_| Ok(weights.clone())).ok()?;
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

    pub(super) fn cache_plan(&self, key: &Key, plan: &Plan) {
        let Some(cache) = &self.cache else { return };
        let mut host = Program::new(plan.host_functions.clone());
        let host_weights = match blob::gather(&mut host, "weights.bin", is_weight).spool() {
            Ok(weights) => weights,
            Err(error) => return self.settings.note(format_args!("the plan is not cached: {error}")),
        };
        let host_text = if host.functions.is_empty() { String::new() } else { text::print(&host) };
        let mut parts = vec![Bytes::new(host_text), host_weights];
        let mut programs = Vec::new();
        for program in &plan.programs {
            // Separate programs may share their weights.
            let [text, weights] = [Bytes::new(program.text.clone()), program.weights.clone()].map(|bytes| {
                parts.iter().position(|known| std::ptr::eq(&**known, &*bytes)).unwrap_or_else(|| {
                    parts.push(bytes);
                    parts.len() - 1
                })
            });
            programs.push(StoredProgram { text, weights, weights_digest: program.weights.digest() });
        }
        let names: Vec<_> = plan.entries.iter().map(|entry| entry.name.as_str()).collect();
        let description = format!("{} for {}; programs: {}", names.join(" and "), plan.chip, programs.len());
        let traces = plan.traces().cloned().collect();
        let stored = Stored { chip: plan.chip, programs, entries: plan.entries.clone(), traces };
        cache.put(key, &description, &stored, &parts, self.settings);
    }
}

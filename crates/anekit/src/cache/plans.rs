//! Plans in the cache, keyed by the content of the model.

use std::collections::HashSet;
use std::io::{BufWriter, Write};

use anekit_compiler::plan::Entry;
use anekit_compiler::{Chip, Plan, passes};
use anekit_cpu::Threads;
use anekit_mil::{Function, Literal, Program, Tensor, blob, device, text};
use serde::{Deserialize, Serialize};

use super::{Cache, Key};
use crate::Options;
use crate::job::Job;

/// The entry's first two parts are the host's text and weights.
#[derive(Serialize, Deserialize)]
struct Stored {
    chip: Chip,
    programs: Vec<StoredProgram>,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct StoredProgram {
    /// Which of the entry's parts holds the text.
    text: usize,
    /// Which holds the weights.
    weights: usize,
    weights_digest: String,
}

/// Every tensor that the functions hold, in order.
fn tensors(functions: &[Function]) -> Vec<&Tensor> {
    let literals = functions.iter().flat_map(|function| {
        let attributes = function.body.ops.iter().flat_map(|op| &op.attributes).map(|(_, literal)| literal);
        function.values.iter().filter_map(|value| value.constant.as_ref()).chain(attributes)
    });
    literals
        .filter_map(|literal| if let Literal::Tensor(tensor) = literal { Some(tensor) } else { None })
        .collect()
}

impl Cache {
    /// `machine` names the device, its chip and its OS build. A plan from a compiled folder needs no key.
    pub(crate) fn plan_key(
        &self,
        job: &Job,
        machine: &str,
        options: &Options,
        threads: &Threads,
    ) -> Option<Key> {
        let (functions, how) = match job {
            Job::Planned { .. } => return None,
            Job::AsIs { program, .. } => {
                (&program.functions, format!("{:?}", (program.dialect, &program.attributes)))
            }
            Job::Lowered { entries, purpose } => {
                (entries, format!("{:?}", (purpose, options.placement, options.layers_per_program)))
            }
        };
        let tensors = tensors(functions);
        let mut seen = HashSet::new();
        let distinct = tensors.iter().filter(|tensor| seen.insert(tensor.identity()));
        self.learn_digests(&distinct.map(|tensor| tensor.bytes()).collect::<Vec<_>>(), threads, options);

        let mut hasher = blake3::Hasher::new();
        // The debug form holds everything but the elements of tensors after their first 16.
        write!(BufWriter::new(&mut hasher), "{functions:?}").expect("a hasher takes any bytes");
        for tensor in tensors {
            hasher.update(tensor.bytes().digest().as_bytes());
        }
        Some(Key::new("plan", &[machine, &how, &hasher.finalize().to_hex()]))
    }

    pub(crate) fn plan(&self, key: &Key) -> Option<Plan> {
        let (stored, parts): (Stored, _) = self.get(key)?;
        let text_of = |part: usize| str::from_utf8(parts.get(part)?).ok();
        let program = |program: &StoredProgram| {
            let weights = parts.get(program.weights)?.clone();
            weights.assume_digest(program.weights_digest.clone());
            Some(device::Source { text: text_of(program.text)?.into(), weights })
        };
        let programs = stored.programs.iter().map(program).collect::<Option<_>>()?;
        let mut host_functions = Vec::new();
        if !text_of(0)?.is_empty() {
            let (mut host, weights) = (text::parse(text_of(0)?).ok()?, parts.get(1)?);
            blob::load(&mut host, |_| Ok(weights.clone())).ok()?;
            host_functions = host
                .functions
                .iter()
                .map(|function| passes::fix_shapes(function, &[]).ok())
                .collect::<Option<_>>()?;
        }
        let plan = Plan::new(stored.chip, programs, host_functions, stored.entries);
        plan.validate().is_ok().then_some(plan)
    }

    pub(crate) fn put_plan(&self, key: &Key, plan: &Plan, options: &Options) {
        let mut host = Program::new(plan.host_functions.clone());
        let host_weights = blob::store(&mut host, "weights.bin", |tensor| tensor.count() > 16);
        let host_text = if host.functions.is_empty() { String::new() } else { text::print(&host) };
        let mut parts = vec![host_text.as_bytes(), &host_weights];
        let mut programs = Vec::new();
        for program in &plan.programs {
            // Prefill and decode share their weights.
            let [text, weights] = [program.text.as_bytes(), &program.weights].map(|bytes| {
                parts.iter().position(|&known| std::ptr::eq(known, bytes)).unwrap_or_else(|| {
                    parts.push(bytes);
                    parts.len() - 1
                })
            });
            programs.push(StoredProgram { text, weights, weights_digest: program.weights.digest() });
        }
        let names: Vec<_> = plan.entries.iter().map(|entry| entry.name.as_str()).collect();
        let description = format!("{} for {}; programs: {}", names.join(" and "), plan.chip, programs.len());
        self.put(
            key,
            &description,
            &Stored { chip: plan.chip, programs, entries: plan.entries.clone() },
            &parts,
            options,
        );
    }
}

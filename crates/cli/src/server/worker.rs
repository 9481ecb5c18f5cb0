//! A model on a thread of its own, behind a bounded queue.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use anekit::Device;
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::reply::{Refusal, Reply, now};
use crate::failure::{Failure, Outcome};

type Job<M> = Box<dyn FnOnce(&mut M) + Send>;

pub struct Worker<M> {
    pub name: String,
    device: Device,
    started: u64,
    jobs: mpsc::SyncSender<(Job<M>, Arc<()>)>,
    /// Each unfinished job holds a clone.
    tickets: Arc<()>,
}

/// Held for as long as the client waits. Dropping it raises the flag that ends the work.
#[derive(Default)]
pub struct Interest(pub Arc<AtomicBool>);

impl Drop for Interest {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl<M: Send + 'static> Worker<M> {
    pub fn start(name: &Path, device: Device, mut model: M, queue: usize) -> Outcome<Self> {
        let (jobs, waiting) = mpsc::sync_channel::<(Job<M>, _)>(queue);
        // A panic has been printed by the time it is caught, and its client gets a 500.
        let work = move || {
            waiting.iter().for_each(|(job, _ticket)| _ = catch_unwind(AssertUnwindSafe(|| job(&mut model))))
        };
        let spawned = std::thread::Builder::new().name("anekit-model".into()).stack_size(8 << 20).spawn(work);
        spawned.map_err(|error| Failure::System(format!("cannot start a thread for the model: {error}")))?;
        Ok(Self {
            name: name.to_string_lossy().into(),
            device,
            started: now(),
            jobs,
            tickets: Arc::default(),
        })
    }

    /// The worker that a request's `model` field names: by its whole name, by its last part, or by default.
    pub fn named<'a>(worker: &'a Option<Self>, asked: Option<String>, flag: &str) -> Reply<&'a Self> {
        let Some(worker) = worker else {
            return Err(Refusal::no_model(
                &asked.unwrap_or_default(),
                &format!("for this route, start the server with {flag}"),
            ));
        };
        let is_known = |asked: &String| {
            *asked == worker.name || Path::new(&worker.name).file_name().is_some_and(|last| last == &**asked)
        };
        match asked.filter(|asked| !is_known(asked)) {
            Some(other) => Err(Refusal::no_model(&other, &format!("this route serves {:?}", worker.name))),
            None => Ok(worker),
        }
    }

    /// Queues a job, which is skipped if the client has left by its turn.
    pub fn submit(&self, interest: &Interest, job: impl FnOnce(&mut M) + Send + 'static) -> Reply<()> {
        let has_left = interest.0.clone();
        let job = move |model: &mut M| {
            if !has_left.load(Ordering::Relaxed) {
                job(model);
            }
        };
        self.jobs.try_send((Box::new(job), self.tickets.clone())).map_err(|_| {
            Refusal::new(
                StatusCode::TOO_MANY_REQUESTS,
                "the queue is full; try again soon, or raise --max-queue",
            )
            .code("rate_limit_exceeded")
        })
    }

    pub fn unfinished(&self) -> usize {
        Arc::strong_count(&self.tickets) - 1
    }

    pub fn describe(&self) -> Value {
        json!({"id": self.name, "object": "model", "created": self.started, "owned_by": "anekit", "device": self.device.to_string()})
    }
}

//! A model on a thread of its own, behind a bounded queue.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use anekit::Device;
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::reply::{ApiError, Reply, now};

/// As much as a main thread has.
const STACK: usize = 8 << 20;

pub(crate) struct Job<T> {
    pub task: T,
    is_cancelled: Arc<AtomicBool>,
    /// A clone of [`Worker::pending`], which counts the job until it is dropped.
    _pending: Arc<()>,
}

/// The model's end of the queue. It skips a job whose client has left.
pub(crate) struct Queue<T>(mpsc::Receiver<Job<T>>);

impl<T> Queue<T> {
    /// `None` once the server has stopped.
    pub fn wait(&self) -> Option<Job<T>> {
        self.0.iter().find(Job::is_wanted)
    }

    pub fn poll(&self) -> Option<Job<T>> {
        self.0.try_iter().find(Job::is_wanted)
    }
}

impl<T> Job<T> {
    fn is_wanted(&self) -> bool {
        !self.is_cancelled.load(Ordering::Relaxed)
    }
}

/// A model that does tasks of the type `T`.
pub struct Worker<T> {
    pub(crate) name: String,
    /// Another name that it answers to.
    pub alias: Option<PathBuf>,
    device: Device,
    started: u64,
    jobs: mpsc::Sender<Job<T>>,
    max_queue: usize,
    pending: Arc<()>,
}

/// Held for as long as the client waits. Dropping it raises the flag that ends the work.
#[derive(Default)]
pub(crate) struct CancelOnDrop(Arc<AtomicBool>);

impl CancelOnDrop {
    pub fn flag(&self) -> Arc<AtomicBool> {
        self.0.clone()
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl<T: Send + 'static> Worker<T> {
    /// Starts the model's thread. It takes on one request, and `max_queue` more.
    pub(crate) fn start(
        name: &Path,
        device: Device,
        max_queue: usize,
        serve: impl FnOnce(Queue<T>) + Send + 'static,
    ) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let work = move || serve(Queue(queue));
        std::thread::Builder::new().name("anekit-model".into()).stack_size(STACK).spawn(work)?;
        Ok(Self {
            name: name.to_string_lossy().into(),
            alias: None,
            device,
            started: now(),
            jobs,
            max_queue,
            pending: Arc::default(),
        })
    }

    /// The worker that a request's `model` field names, by a whole name or its last part. The first is the default.
    /// `command` is how to start a server that has such a worker.
    pub(crate) fn named<'a>(workers: &'a [Self], name: Option<String>, command: &str) -> Reply<&'a Self> {
        let Some(first) = workers.first() else {
            let way_out = format!("for this route, start the server as {command}");
            return Err(ApiError::no_model(&name.unwrap_or_default(), &way_out));
        };
        let Some(name) = name else { return Ok(first) };
        if let Some(worker) = workers.iter().find(|worker| worker.name == name) {
            return Ok(worker);
        }
        // A last part that two share names neither.
        if let [worker] = Vec::from_iter(workers.iter().filter(|worker| worker.answers_to(&name)))[..] {
            return Ok(worker);
        }
        let names: Vec<_> = workers.iter().map(|worker| format!("{:?}", worker.name)).collect();
        Err(ApiError::no_model(&name, &format!("this route serves {}", names.join(", "))))
    }

    fn answers_to(&self, name: &str) -> bool {
        let mut paths = [Path::new(&self.name)].into_iter().chain(self.alias.as_deref());
        paths.any(|path| path == Path::new(name) || path.file_name().is_some_and(|last| last == name))
    }

    pub(crate) fn submit(&self, cancel: &CancelOnDrop, task: T) -> Reply<()> {
        if self.unfinished() > self.max_queue {
            let message =
                "the queue is full; try again soon, or lengthen it with `anekit serve --max-queue N`";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded"));
        }
        let job = Job { task, is_cancelled: cancel.flag(), _pending: self.pending.clone() };
        self.jobs.send(job).map_err(|_| ApiError::lost())
    }

    pub(crate) fn unfinished(&self) -> usize {
        Arc::strong_count(&self.pending) - 1
    }

    pub(crate) fn describe(&self) -> Value {
        json!({
            "id": self.name,
            "object": "model",
            "created": self.started,
            "owned_by": "anekit",
            "device": self.device.to_string(),
        })
    }
}

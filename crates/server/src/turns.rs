//! Models whose requests take turns. Those of an encoder are each a list of texts.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::Ordering;

use anekit::Device;
use tokio::sync::oneshot;

use crate::reply::{ApiError, Reply};
use crate::worker::{CancelOnDrop, Worker};

/// The most texts in one request.
pub const MAX_TEXTS: usize = 2048;
/// Between so many texts, the model looks whether the client is still there.
const CHUNK: usize = 64;

/// One request's work with a model of the type `M`.
pub type Turn<M> = Box<dyn FnOnce(&mut M) + Send>;

impl<M: Send + 'static> Worker<Turn<M>> {
    pub fn taking_turns(name: &Path, device: Device, mut model: M, max_queue: usize) -> io::Result<Self> {
        Self::start(name, device, max_queue, move |queue| {
            while let Some(job) = queue.wait() {
                // A panic has been printed by the time it is caught, and its client gets a 500.
                let _ = catch_unwind(AssertUnwindSafe(|| (job.task)(&mut model)));
            }
        })
    }

    /// Waits for a turn, and gives `work` the texts a few at a time. It must give one result for each.
    pub(crate) async fn for_each_text<T: Send + 'static>(
        &self,
        texts: Vec<String>,
        work: impl Fn(&mut M, &[String]) -> anekit::Result<Vec<T>> + Send + 'static,
    ) -> Reply<Vec<T>> {
        let cancel = CancelOnDrop::default();
        let is_cancelled = cancel.flag();
        let until_cancelled = move |model: &mut M| -> anekit::Result<_> {
            let mut results = Vec::new();
            for chunk in texts.chunks(CHUNK).take_while(|_| !is_cancelled.load(Ordering::Relaxed)) {
                results.extend(work(model, chunk)?);
            }
            Ok(results)
        };
        let (sender, receiver) = oneshot::channel();
        self.submit(&cancel, Box::new(move |model| _ = sender.send(until_cancelled(model))))?;
        Ok(receiver.await.map_err(|_| ApiError::lost())??)
    }
}

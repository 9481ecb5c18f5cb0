//! A pool that spins between jobs.
//!
//! Decoding one token is some hundreds of jobs of tens of microseconds each, so waking a sleeping thread
//! would cost as much as the job. Each thread starts on its own run of tasks, which keeps its memory
//! stream sequential, and then helps the others, so a slow core never holds up a job for long.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long an idle worker spins before it sleeps.
const PATIENCE: Duration = Duration::from_micros(500);

#[derive(Clone)]
pub struct Threads(Arc<Pool>);

struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
}

/// A counter with a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

#[derive(Default)]
struct Shared {
    /// The current [`Job`], or null.
    job: AtomicPtr<()>,
    jobs_started: Counter,
    /// Workers that may be looking at the job.
    visitors: Counter,
    /// For each thread, how many tasks of its run have been claimed.
    claimed: Vec<Counter>,
    closing: AtomicBool,
}

struct Job<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

impl Threads {
    /// A pool of `count` threads, the caller's included; of fewer if the system refuses more.
    pub fn new(count: usize) -> Self {
        let claimed = (0..count.max(1)).map(|_| Counter::default()).collect();
        let shared = Arc::new(Shared { claimed, ..Shared::default() });
        let spawn = |index| {
            let shared = shared.clone();
            thread::Builder::new().name("anekit".into()).spawn(move || shared.serve(index)).ok()
        };
        let workers = (1..count).map_while(spawn).collect();
        Self(Arc::new(Pool { shared, workers, busy: AtomicBool::new(false) }))
    }

    pub fn count(&self) -> usize {
        self.0.workers.len() + 1
    }

    /// Runs `work` once for each task. While the pool has another job, the caller does it all.
    pub fn for_each(&self, tasks: usize, work: impl Fn(usize) + Sync) {
        let Pool { shared, workers, busy } = &*self.0;
        if tasks <= 1 || workers.is_empty() || busy.load(Relaxed) || busy.swap(true, SeqCst) {
            return (0..tasks).for_each(work);
        }
        let job = Job { tasks, work: &work, panic: Mutex::new(None) };
        shared.claimed.iter().for_each(|claimed| claimed.0.store(0, Relaxed));
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        shared.jobs_started.0.fetch_add(1, SeqCst);
        workers.iter().for_each(|worker| worker.thread().unpark());
        shared.take_part(&job, 0);
        shared.job.store(std::ptr::null_mut(), SeqCst);
        let mut spins = 0;
        while shared.visitors.0.load(SeqCst) > 0 {
            pause(&mut spins);
        }
        busy.store(false, SeqCst);
        if let Ok(Some(panic)) = job.panic.into_inner() {
            resume_unwind(panic);
        }
    }

    /// As [`for_each`](Self::for_each), for tasks that can share out their own work: if they are too few to
    /// keep the threads evenly busy, they take turns and each has the whole pool.
    pub(crate) fn for_batch(&self, tasks: usize, work: impl Fn(usize) + Sync) {
        let divides_evenly = tasks.is_multiple_of(self.count()) && tasks >= 4 * self.count();
        if divides_evenly || tasks >= 8 * self.count() {
            self.for_each(tasks, work);
        } else {
            (0..tasks).for_each(work);
        }
    }

    /// Runs `work` on each chunk of `data`, with the position of the chunk's first element.
    pub fn for_chunks<T: Send>(&self, data: &mut [T], chunk: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        chunked(data, chunk, work, |tasks, task| self.for_each(tasks, task));
    }

    /// Is to [`for_chunks`](Self::for_chunks) as [`for_batch`](Self::for_batch) is to `for_each`.
    pub(crate) fn for_batch_chunks<T: Send>(
        &self,
        data: &mut [T],
        chunk: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        chunked(data, chunk, work, |tasks, task| self.for_batch(tasks, task));
    }
}

/// `schedule` must run each of its tasks once.
fn chunked<T: Send>(
    data: &mut [T],
    chunk: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
    schedule: impl FnOnce(usize, &(dyn Fn(usize) + Sync)),
) {
    let length = data.len();
    let chunk = chunk.max(1);
    let data = Disjoint::new(data);
    schedule(length.div_ceil(chunk), &|task| {
        // SAFETY: each task runs once and takes its own chunk.
        work(task * chunk, unsafe { data.part(task * chunk..length.min((task + 1) * chunk)) });
    });
}

/// Waits a moment, now and then giving way to any thread that shares this core.
fn pause(spins: &mut u32) {
    *spins = spins.wrapping_add(1);
    if spins.is_multiple_of(512) { thread::yield_now() } else { std::hint::spin_loop() }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut seen = 0;
        loop {
            let idle_since = Instant::now();
            let mut spins = 0;
            while self.jobs_started.0.load(SeqCst) == seen {
                if self.closing.load(SeqCst) {
                    return;
                }
                pause(&mut spins);
                if spins.is_multiple_of(64) && idle_since.elapsed() > PATIENCE {
                    thread::park();
                }
            }
            seen = self.jobs_started.0.load(SeqCst);
            self.visitors.0.fetch_add(1, SeqCst);
            // SAFETY: a job's owner clears the pointer and then waits for all visitors before dropping the job.
            if let Some(job) = unsafe { self.job.load(SeqCst).cast::<Job>().as_ref() } {
                self.take_part(job, index);
            }
            self.visitors.0.fetch_sub(1, SeqCst);
        }
    }

    fn take_part(&self, job: &Job, index: usize) {
        let runs = self.claimed.len();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for run in (index..runs).chain(0..index) {
                let first = job.tasks * run / runs;
                let end = job.tasks * (run + 1) / runs;
                let claims = std::iter::repeat_with(|| first + self.claimed[run].0.fetch_add(1, Relaxed));
                claims.take_while(|&task| task < end).for_each(job.work);
            }
        }));
        if let (Err(panic), Ok(mut slot)) = (outcome, job.panic.lock()) {
            *slot = Some(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A task's panic was caught and handed to its caller, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

/// A slice that several tasks write at once, each to parts of its own.
#[derive(Clone, Copy)]
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is through `part`, whose callers keep their parts apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), borrow: PhantomData }
    }

    pub fn as_ptr(&self) -> *const T {
        self.start
    }

    /// # Safety
    /// No other part in use may overlap `range`.
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is in bounds, and the caller vouches that it is not shared.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_when_callers_share_the_pool() {
        let threads = Threads::new(3);
        let caller = || {
            for length in 0..300 {
                let mut visits = vec![0; length];
                threads.for_chunks(&mut visits, 7, |start, chunk| {
                    (start..).zip(chunk).for_each(|(at, visit)| *visit += at + 1)
                });
                assert!(visits.into_iter().eq(1..=length));
            }
        };
        thread::scope(|scope| drop([scope.spawn(caller), scope.spawn(caller)]));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_survives() {
        let threads = Threads::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| threads.for_each(8, |task| assert!(task != 5)))).is_err());
        let total = AtomicUsize::new(0);
        threads.for_each(8, |task| _ = total.fetch_add(task, SeqCst));
        assert_eq!(total.into_inner(), 28);
    }
}

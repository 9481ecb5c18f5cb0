//! A program's requests in flight.
//!
//! The queue holds each request until its end, so dropping a [`Pending`] frees nothing early. An engine with a
//! queue of its own reports back through [`Listener`]; for any other, and for sequences, workers make blocking
//! calls. A keeper thread frees abandoned requests, away from Apple's threads, and gives up on overdue ones.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use anekit_mil::device::{Engine, Listener};
use anekit_mil::{self as mil, Error};

use super::request::{Bound, Request};
use crate::Result;
use crate::names::RUNTIME_IN_MEMORY;

/// Two calls in flight hide the host's work, and more were measured to add nothing.
const WORKERS: usize = 2;

/// Its threads end when it is dropped.
pub(super) struct Queue(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    landed: Condvar,
    work: Condvar,
    chores: Condvar,
    depth: usize,
    timeout: Duration,
}

#[derive(Default)]
struct State {
    flights: Vec<Flight>,
    /// Flights that have no outcome yet.
    running: usize,
    tickets: u64,
    /// Futures that wait for room.
    queuers: Vec<Waker>,
    has_workers: bool,
    has_keeper: bool,
    is_closed: bool,
}

#[derive(Default)]
struct Flight {
    ticket: u64,
    /// Absent while the submitter or a worker has it.
    bound: Option<Box<Bound>>,
    needs_worker: bool,
    deadline: Option<Instant>,
    outcome: Option<mil::Result<()>>,
    waker: Option<Waker>,
    is_abandoned: bool,
}

impl Queue {
    pub fn new(depth: usize, timeout: Duration) -> Self {
        Self(Arc::new(Shared {
            state: Mutex::default(),
            landed: Condvar::new(),
            work: Condvar::new(),
            chores: Condvar::new(),
            depth,
            timeout,
        }))
    }

    pub fn depth(&self) -> usize {
        self.0.depth
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.work.notify_all();
        self.0.chores.notify_all();
    }
}

impl State {
    fn flight(&mut self, ticket: u64) -> Option<&mut Flight> {
        self.flights.iter_mut().find(|flight| flight.ticket == ticket)
    }

    fn board(&mut self) -> u64 {
        self.tickets += 1;
        self.running += 1;
        self.flights.push(Flight { ticket: self.tickets, ..Flight::default() });
        self.tickets
    }

    fn take_landed(&mut self, is_wanted: impl Fn(&Flight) -> bool) -> Option<Flight> {
        let index = self.flights.iter().position(|flight| flight.outcome.is_some() && is_wanted(flight))?;
        Some(self.flights.remove(index))
    }
}

fn wait<'a>(condition: &Condvar, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
    condition.wait(state).unwrap_or_else(PoisonError::into_inner)
}

impl Listener for Shared {
    fn finished(&self, ticket: u64, outcome: mil::Result<()>) {
        let mut state = self.lock();
        let Some(flight) = state.flight(ticket).filter(|flight| flight.outcome.is_none()) else { return };
        flight.outcome = Some(outcome);
        let waker = flight.waker.take();
        if flight.is_abandoned {
            self.chores.notify_one();
        }
        state.running -= 1;
        let queuers = std::mem::take(&mut state.queuers);
        drop(state);
        self.landed.notify_all();
        waker.into_iter().chain(queuers).for_each(Waker::wake);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn spawn(self: &Arc<Self>, job: fn(&Self)) -> mil::Result<()> {
        let shared = self.clone();
        let spawned = std::thread::Builder::new().name("anekit-queue".into()).spawn(move || job(&shared));
        spawned
            .map(drop)
            .map_err(|error| Error::system(format!("cannot start a thread for the queue: {error}")))
    }

    fn launch(self: Arc<Self>, ticket: u64, Request(mut bound): Request) -> Pending {
        let mut state = self.lock();
        let keeper = if state.has_keeper { Ok(()) } else { self.spawn(Self::keep) };
        state.has_keeper = keeper.is_ok();
        drop(state);
        let mut is_queued = keeper.and_then(|()| match &mut bound.steps[..] {
            [(request, program)] => program.shared.engine.submit(request, self.clone(), ticket),
            _ => Ok(false),
        });

        let mut state = self.lock();
        if matches!(is_queued, Ok(false)) && !state.has_workers {
            is_queued = (0..WORKERS).try_for_each(|_| self.spawn(Self::work)).and(is_queued);
            state.has_workers = is_queued.is_ok();
        }
        let flight = state.flight(ticket).expect("only its Pending removes a flight");
        flight.bound = Some(bound);
        flight.deadline = matches!(is_queued, Ok(true)).then(|| Instant::now() + self.timeout);
        flight.needs_worker = matches!(is_queued, Ok(false));
        drop(state);
        match is_queued {
            Ok(true) => {}
            Ok(false) => self.work.notify_one(),
            Err(error) => self.finished(ticket, Err(error)),
        }
        Pending { shared: self, ticket }
    }

    fn work(&self) {
        let mut state = self.lock();
        while !state.is_closed {
            let Some(flight) = state.flights.iter_mut().find(|flight| flight.needs_worker) else {
                state = wait(&self.work, state);
                continue;
            };
            flight.needs_worker = false;
            let ticket = flight.ticket;
            let mut bound = flight.bound.take().expect("a waiting flight has its request");
            drop(state);
            let outcome = catch_unwind(AssertUnwindSafe(|| bound.run()));
            self.lock().flight(ticket).expect("a flight stays until it has landed").bound = Some(bound);
            self.finished(ticket, outcome.unwrap_or_else(|_| Err(Error::system("the request panicked"))));
            state = self.lock();
        }
    }

    fn keep(&self) {
        let mut state = self.lock();
        while !state.is_closed {
            let running = state.flights.iter().filter(|flight| flight.outcome.is_none());
            let next = running.filter_map(|flight| Some((flight.deadline?, flight.ticket))).min();
            if let Some(abandoned) = state.take_landed(|flight| flight.is_abandoned) {
                // This may be the last of the program, whose queue then takes the lock to close.
                drop(state);
                drop(abandoned);
            } else if let Some((_, ticket)) = next.filter(|(deadline, _)| *deadline <= Instant::now()) {
                drop(state);
                let message = anekit_mil::message!(
                    "the Neural Engine did not answer within {:?}, so the request is given up; use \
                     {RUNTIME_IN_MEMORY}, or raise ANEKIT_TIMEOUT",
                    self.timeout
                );
                self.finished(ticket, Err(Error::system(message)));
            } else {
                // No deadline set from now on can come sooner than this, so a submission need not wake us.
                let nap = next
                    .map_or(self.timeout, |(deadline, _)| deadline.saturating_duration_since(Instant::now()));
                drop(self.chores.wait_timeout(state, nap.max(Duration::from_millis(1))));
            }
            state = self.lock();
        }
    }
}

/// A request in flight. [`wait`](Self::wait) for it, or `.await` it, to get the request back with its results.
///
/// Dropping it does not stop the engine, and does not wait: the request is freed once the engine is done.
#[must_use = "the results are only reached through wait or await"]
pub struct Pending {
    shared: Arc<Shared>,
    ticket: u64,
}

impl Pending {
    pub(super) fn start(request: Request) -> Self {
        let shared = request.0.steps[0].1.shared.queue.0.clone();
        let mut state = shared.lock();
        while state.running >= shared.depth {
            state = wait(&shared.landed, state);
        }
        let ticket = state.board();
        drop(state);
        shared.launch(ticket, request)
    }

    pub(super) async fn start_async(request: Request) -> Self {
        let shared = request.0.steps[0].1.shared.queue.0.clone();
        let room = poll_fn(|context| {
            let mut state = shared.lock();
            if state.running < shared.depth {
                return Poll::Ready(state.board());
            }
            if !state.queuers.iter().any(|waker| waker.will_wake(context.waker())) {
                state.queuers.push(context.waker().clone());
            }
            Poll::Pending
        });
        let ticket = room.await;
        shared.launch(ticket, request)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.shared.lock().flight(self.ticket).is_none_or(|flight| flight.outcome.is_some())
    }

    /// Blocks until the engine is done.
    pub fn wait(self) -> Result<Request> {
        let mut state = self.shared.lock();
        loop {
            if let Some(flight) = state.take_landed(|flight| flight.ticket == self.ticket) {
                drop(state);
                return flight.into_request();
            }
            mil::ensure!(state.flight(self.ticket).is_some(), "this request has been taken back already");
            state = wait(&self.shared.landed, state);
        }
    }
}

impl Flight {
    fn into_request(self) -> Result<Request> {
        self.outcome.expect("it has landed")?;
        Ok(Request(self.bound.expect("a landed flight has its request")))
    }
}

impl Future for Pending {
    type Output = Result<Request>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let mut state = self.shared.lock();
        if let Some(flight) = state.take_landed(|flight| flight.ticket == self.ticket) {
            drop(state);
            return Poll::Ready(flight.into_request());
        }
        state.flight(self.ticket).into_iter().for_each(|flight| flight.waker = Some(context.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        let landed = state.take_landed(|flight| flight.ticket == self.ticket);
        state.flight(self.ticket).into_iter().for_each(|flight| flight.is_abandoned = true);
        drop(state);
        drop(landed);
    }
}

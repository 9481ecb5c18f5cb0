//! Accepts connections, and sees to it that those which ask for nothing never keep out those that do.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// A connection is not closed for another until it has had this long to send a request.
const GRACE: Duration = Duration::from_millis(250);
/// How often a server that is full looks for room.
const RECHECK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Limits {
    pub max_connections: usize,
    /// The longest wait for the head of a request.
    pub idle_timeout: Duration,
}

/// Since when the server has been waiting for a client. It is `None` while the server owes an answer.
#[derive(Clone)]
struct IdleSince(Arc<Mutex<Option<Instant>>>);

impl IdleSince {
    fn lock(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Goes with a body, and marks its connection when the body has been dealt with.
struct BodyGuard {
    idle_since: IdleSince,
    /// True for a response. After a request's body, it is the server's turn.
    leaves_idle: bool,
}

/// A function that changes nothing and holds `guard`, for a body to own. Unlike a wrapping stream, it keeps the body's
/// length.
pub fn ending_with_body<E>(guard: impl Sized) -> impl FnMut(E) -> E {
    move |error| {
        let _owned = &guard;
        error
    }
}

impl Drop for BodyGuard {
    fn drop(&mut self) {
        *self.idle_since.lock() = self.leaves_idle.then(Instant::now);
    }
}

struct Connection {
    task: JoinHandle<()>,
    idle_since: IdleSince,
}

/// Serves until the sender of `stop` is dropped, and then until the accepted requests have their answers.
pub async fn serve(listener: TcpListener, router: Router, limits: Limits, stop: watch::Receiver<()>) {
    let mut open = Vec::new();
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    make_room(&mut open, limits.max_connections).await;
                    let idle_since = IdleSince(Arc::new(Some(Instant::now()).into()));
                    let serve_connection =
                        serve_connection(stream, router.clone(), limits, idle_since.clone(), stop.clone());
                    open.push(Connection { task: tokio::spawn(serve_connection), idle_since });
                }
                // The process may have fewer descriptors than the limit allows connections.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    close_longest_idle(&mut open).await;
                }
                Err(_) => tokio::time::sleep(RECHECK).await,
            }
        }
    };
    let mut stopped = stop.clone();
    tokio::select! { () = accept => {}, _ = stopped.changed() => {} }
    drop(listener);
    for connection in open {
        let _ = connection.task.await;
    }
}

async fn make_room(open: &mut Vec<Connection>, most: usize) {
    loop {
        open.retain(|connection| !connection.task.is_finished());
        if open.len() < most {
            return;
        }
        close_longest_idle(open).await;
    }
}

/// If no connection can be spared yet, this only waits a moment.
async fn close_longest_idle(open: &mut Vec<Connection>) {
    let idle = open
        .iter()
        .enumerate()
        .filter_map(|(index, connection)| Some(((*connection.idle_since.lock())?, index)));
    match idle.min() {
        Some((since, index)) if since.elapsed() >= GRACE => {
            let Connection { task, .. } = open.swap_remove(index);
            task.abort();
            let _ = task.await;
        }
        _ => tokio::time::sleep(RECHECK).await,
    }
}

async fn serve_connection(
    stream: TcpStream,
    router: Router,
    limits: Limits,
    idle_since: IdleSince,
    mut stop: watch::Receiver<()>,
) {
    // Tokens are small writes, which must not wait for each other.
    let _ = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    let answer = move |request: Request<Incoming>| {
        let guard = |leaves_idle| BodyGuard { idle_since: idle_since.clone(), leaves_idle };
        let response = router.call(request.map(|body| body.map_err(ending_with_body(guard(false)))));
        let answered = guard(true);
        async move { response.await.map(|response| response.map(|body| body.map_err(ending_with_body(answered)))) }
    };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits.idle_timeout);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service_fn(answer)));
    // A connection that fails is its client's concern alone.
    tokio::select! { _ = &mut connection => return, _ = stop.changed() => {} }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}

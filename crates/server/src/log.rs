//! One line for each request. It has counts and names that the server chose, and never the text of a request or a reply.
//!
//! A thread of its own writes the lines, so that a pipe which nobody reads cannot halt the server.

use std::fmt::{Display, Write};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;

use crate::connections::ending_with_body;

/// Lines beyond these are counted and dropped.
const MAX_WAITING: usize = 1024;
/// Of the method and the path, which the client chose.
const MAX_CHARACTERS: usize = 100;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Log {
    lines: SyncSender<String>,
    waiting: Arc<AtomicUsize>,
    dropped: Arc<AtomicUsize>,
}

impl Log {
    pub fn start(write: impl Fn(&str) + Send + 'static) -> io::Result<Self> {
        let (lines, received) = sync_channel::<String>(MAX_WAITING);
        let log = Self { lines, waiting: Arc::default(), dropped: Arc::default() };
        let Self { waiting, dropped, .. } = log.clone();
        std::thread::Builder::new().name("anekit-log".into()).spawn(move || {
            for line in received {
                write(&line);
                if let count @ 1.. = dropped.swap(0, Ordering::Relaxed) {
                    write(&format!("note: left {count} lines out of the log, since it was not being read"));
                }
                waiting.fetch_sub(1, Ordering::Relaxed);
            }
        })?;
        Ok(log)
    }

    pub fn write(&self, line: String) {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        if self.lines.try_send(line).is_err() {
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn flush(&self) {
        let start = Instant::now();
        while self.waiting.load(Ordering::Relaxed) > 0 && start.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// A request's line. It is written when the last clone is dropped, and so also if the client leaves.
#[derive(Clone)]
pub struct Entry(Arc<Mutex<Line>>);

struct Line {
    log: Log,
    start: Instant,
    route: String,
    status: Option<StatusCode>,
    details: Vec<(&'static str, String)>,
}

impl Entry {
    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self, name: &'static str, value: impl Display) {
        let details = &mut self.line().details;
        details.retain(|(other, _)| *other != name);
        details.push((name, value.to_string()));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let status = self.status.as_ref().map_or("-", StatusCode::as_str);
        let time = jiff::Timestamp::now();
        let mut line = format!("{time:.0} {} {status} {}ms", self.route, self.start.elapsed().as_millis());
        for (name, value) in &self.details {
            let _ = write!(line, " {name}={value}");
        }
        self.log.write(line);
    }
}

pub async fn record(State(log): State<Log>, mut request: Request, next: Next) -> Response {
    let route =
        format!("{} {}", request.method(), request.uri().path()).chars().take(MAX_CHARACTERS).collect();
    let line = Line { log, start: Instant::now(), route, status: None, details: Vec::new() };
    let entry = Entry(Arc::new(line.into()));
    request.extensions_mut().insert(entry.clone());
    let response = next.run(request).await;
    entry.line().status = Some(response.status());
    response.map(|body| Body::new(body.map_err(ending_with_body(entry))))
}

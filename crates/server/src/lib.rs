//! Internal to `anekit`: nothing here is a stable interface, though the routes are.
//!
//! OpenAI's HTTP API over the models that were named at the start. No request can load another. One thread
//! serves HTTP. Each model has a thread of its own, and takes requests from a bounded queue.

#![forbid(unsafe_code)]

mod audio;
mod auth;
mod body;
mod browser;
mod completions;
mod connections;
mod embeddings;
mod fields;
mod generating;
mod log;
mod reply;
mod rerank;
mod responses;
mod routes;
mod service;
mod spelling;
mod turns;
mod worker;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use browser::{Browsers, Host, Origin};
pub use connections::Limits;
use log::Log;
pub use service::Service;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
pub use worker::Worker;

/// Once the work is done, how long a client that has stopped reading may hold up the exit.
const LINGER: Duration = Duration::from_secs(3);

/// A server that is ready to run. SIGTERM and SIGINT no longer end the process once one has been made, so its
/// address can be announced.
pub struct Server {
    service: Arc<Service>,
    listener: TcpListener,
    limits: Limits,
    browsers: Arc<Browsers>,
    log: Log,
    signals: StopSignals,
    runtime: Runtime,
}

impl Server {
    /// `write_log` gets each line of the log, and may block.
    pub fn new(
        service: Service,
        listener: std::net::TcpListener,
        limits: Limits,
        browsers: Browsers,
        write_log: impl Fn(&str) + Send + 'static,
    ) -> io::Result<Self> {
        // With one thread to parse them, requests keep their order.
        let runtime =
            tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).enable_all().build()?;
        let _context = runtime.enter();
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let signals = StopSignals::listen()?;
        let log = Log::start(write_log)?;
        Ok(Self {
            service: service.into(),
            listener,
            limits,
            browsers: browsers.into(),
            log,
            signals,
            runtime,
        })
    }

    /// Serves until a signal, and then finishes the requests that it has. A second signal ends it at once.
    pub fn run(self) {
        let Self { service, listener, limits, browsers, log, mut signals, runtime } = self;
        runtime.block_on(async {
            let (stop, stopped) = tokio::sync::watch::channel(());
            let router = routes::router(service.clone(), browsers, log.clone());
            let serving = tokio::spawn(connections::serve(listener, router, limits, stopped));

            signals.next().await;
            log.write(format!("note: finishing {} requests before stopping", service.unfinished()));
            drop(stop);
            tokio::select! {
                _ = serving => {}
                () = linger_after_work(&service) => {}
                () = signals.next() => {}
            }
        });
        // The requests that are left write their lines as they are dropped.
        drop(runtime);
        log.flush();
    }
}

async fn linger_after_work(service: &Service) {
    loop {
        tokio::time::sleep(LINGER).await;
        if service.unfinished() == 0 {
            break;
        }
    }
    tokio::time::sleep(LINGER).await;
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn listen() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

//! What the signals that would end a command do instead.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

/// With a handler, a limit on file sizes is a failed write and not a sudden death.
pub fn survive_file_limits() {
    // Without one, the limit only ends the command less gently.
    let _ = flag::register(SIGXFSZ, Arc::default());
}

/// Turns Ctrl-C, SIGTERM and the loss of the terminal into a request to stop, once there is a step to lose.
pub struct Stop {
    is_idle: Arc<AtomicBool>,
    is_asked: Arc<AtomicBool>,
}

impl Stop {
    pub fn listen() -> io::Result<Self> {
        let stop = Self { is_idle: Arc::new(true.into()), is_asked: Arc::default() };
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, stop.is_idle.clone())?;
            // A second one ends the process.
            flag::register_conditional_default(signal, stop.is_asked.clone())?;
            flag::register(signal, stop.is_asked.clone())?;
        }
        // Under nohup the run is meant to go on. A closing terminal may send two, so a second changes nothing.
        if !is_ignored(SIGHUP) {
            flag::register_conditional_default(SIGHUP, stop.is_idle.clone())?;
            flag::register(SIGHUP, stop.is_asked.clone())?;
        }
        Ok(stop)
    }

    /// To be called after each step.
    pub fn is_asked(&self) -> bool {
        self.is_idle.store(false, Ordering::SeqCst);
        self.is_asked.load(Ordering::SeqCst)
    }
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills in the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}

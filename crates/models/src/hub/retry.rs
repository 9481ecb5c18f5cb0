//! When to try a request again, with the counts and pauses of `huggingface_hub`.

use std::time::Duration;

use anekit_mil::{Error, Result};

use super::Event;
use super::client::Client;

/// How many times in a row a request is tried again.
pub const RETRIES: u32 = 5;
/// The pause doubles this many times.
const DOUBLINGS: u32 = 3;
/// Twice the hub's window for rate limits. A server that asks for more is not worth a silent terminal.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub enum Failure {
    /// Another try may work.
    Passing {
        error: Error,
        asked_wait: Option<Duration>,
    },
    Lasting(Error),
}

impl Failure {
    pub fn passing(error: Error) -> Self {
        Self::Passing { error, asked_wait: None }
    }
}

impl Client<'_> {
    /// Waits until it is time for another try, or gives the error if there is to be none.
    pub fn wait_after(&self, failure: Failure, earlier_failures: u32) -> Result<()> {
        let (error, asked_wait) = match failure {
            Failure::Passing { error, asked_wait } if earlier_failures < self.retries => (error, asked_wait),
            Failure::Passing { error, .. } | Failure::Lasting(error) => return Err(error),
        };
        let first_pause = self.settings.retry_pause;
        let wait = match asked_wait {
            Some(asked) if asked > LONGEST_WAIT => {
                return Err(Error::system(format!("{error}: it asks for a wait of {} s", asked.as_secs())));
            }
            // The server counts in whole seconds, so its own time would be a little early.
            Some(asked) => asked + first_pause,
            None => first_pause * (1 << earlier_failures.min(DOUBLINGS)),
        };
        let error = error.to_string();
        // What follows the last semicolon is advice for someone who has to try again by hand.
        let cause = error.rsplit_once("; ").map_or(&error[..], |(cause, _)| cause);
        (self.on_event)(Event::Note(&format!("{cause}; trying again in {} s", wait.as_secs())));
        std::thread::sleep(wait);
        Ok(())
    }
}

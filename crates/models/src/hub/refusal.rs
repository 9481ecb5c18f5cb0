//! What an answer other than success means, and whether another try may help.

use std::time::Duration;

use anekit_mil::{Error, invalid};
use ureq::Body;
use ureq::http::Response;

use super::client::{Client, header};
use super::retry::Failure;

/// The hub's words for a token that it does not accept.
const BAD_TOKEN: &str = "Invalid credentials in Authorization header";

impl Client<'_> {
    /// `host` is who answered: the hub, or wherever it redirects to.
    pub(super) fn refusal(&self, response: &Response<Body>, host: &str, file: &str) -> Failure {
        let id = self.id;
        let status = response.status().as_u16();
        let code = header(response, "x-error-code");
        let message = header(response, "x-error-message");
        let reason = message.map(|message| format!(" ({message})")).unwrap_or_default();
        let answer = format!("{host} answered HTTP {status}{reason} for {file} of {id}");
        let has_token = self.token_source.is_some() && host == self.origin;
        // The hub also answers 401 for a name that it does not know, so as not to reveal private ones.
        let rejects_token = has_token && status == 401 && (code.is_none() || message == Some(BAD_TOKEN));

        Failure::Lasting(match (status, code) {
            _ if rejects_token => invalid!(
                "{answer}, so it rejects the token in {}; replace that with a valid one, or remove it",
                self.token_source.as_deref().unwrap_or_default()
            ),
            (_, Some("GatedRepo")) => invalid!(
                "{id} is gated; accept its terms at {}/{}, and {}",
                self.origin,
                id.repository,
                self.token_advice()
            ),
            (_, Some("RevisionNotFound")) => {
                invalid!("{} has no revision {:?}; check what follows `@`", id.repository, id.revision)
            }
            (_, Some("RepoNotFound")) => self.unknown_model(),
            (_, Some("EgressLimitReached")) => {
                Error::system(format!("{answer}, since the limit on downloads is reached; try again later"))
            }
            (408 | 429 | 500.., _) => {
                let error = Error::system(format!("{answer}; try again later"));
                return Failure::Passing { error, asked_wait: asked_wait(response) };
            }
            _ if host != self.origin => Error::system(format!(
                "{answer}; that is the storage host to which the hub redirects, so check that no proxy or \
                 firewall blocks it, and try again"
            )),
            (403, _) => {
                invalid!("{answer}, so access is forbidden; check the name, and {}", self.token_advice())
            }
            (401 | 404, _) => self.unknown_model(),
            _ => Error::system(format!("{answer}; check HF_ENDPOINT and any proxy")),
        })
    }

    pub fn unknown_model(&self) -> Error {
        let model = if self.id.tag.is_some() { "a model" } else { "a model with a config.json" };
        invalid!(
            "{} is neither a folder nor {model} on {}; check the name, or if the model is \
             private or gated, {}",
            self.id,
            self.origin,
            self.token_advice()
        )
    }

    fn token_advice(&self) -> String {
        match &self.token_source {
            Some(source) => format!("check that the token in {source} may read it"),
            None if self.settings.sends_token => "set HF_TOKEN to a token that may read it".into(),
            None => "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps HF_TOKEN from being sent".into(),
        }
    }
}

/// How long the server asks us to wait. The hub says so as `RateLimit: "resolvers";r=0;t=55`.
fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let limit = |name: &str| {
        let fields =
            header(response, "ratelimit")?.split([';', ',']).filter_map(|field| field.split_once('='));
        fields.filter(|(key, _)| key.trim() == name).find_map(|(_, value)| value.trim().parse::<u64>().ok())
    };
    let seconds = match (limit("r"), limit("t")) {
        (Some(0), Some(seconds)) => seconds,
        _ => header(response, "retry-after")?.trim().parse().ok()?,
    };
    Some(Duration::from_secs(seconds))
}

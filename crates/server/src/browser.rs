//! Which web pages may use the server.
//!
//! Any page can have a browser send a request to the loopback address. The browser then names the page in `Origin`.
//! A page can also point its own name at that address, and the browser then gives that name as `Host`.

use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::reply::{ApiError, Reply};

const PREFLIGHT_LIFE: Duration = Duration::from_secs(600);
const ANY: &str = "*";

/// A name under which the server may be reached, or `*` for all.
#[derive(Clone)]
pub struct Host(String);

/// A site whose pages may use the server, or `*` for all.
#[derive(Clone)]
pub struct Origin(String);

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == ANY {
            return Ok(Self(ANY.into()));
        }
        host_of(text).map(Self).ok_or("write a host's name, such as chat.example.com, or * for all")
    }
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let origin = text.strip_suffix('/').unwrap_or(text).to_ascii_lowercase();
        // A page that was opened from a file has the origin `null`.
        if origin != ANY && origin != "null" && host_of_origin(&origin).is_none() {
            return Err(
                "write a scheme and a host with no path, such as https://chat.example.com, or * for all",
            );
        }
        // A browser leaves out the scheme's own port.
        let usual_port = if origin.starts_with("https:") { ":443" } else { ":80" };
        Ok(Self(origin.strip_suffix(usual_port).unwrap_or(&origin).into()))
    }
}

/// The name without its port, in lower case.
fn host_of(authority: &str) -> Option<String> {
    if authority.contains(['@', '*']) {
        return None;
    }
    Some(Authority::from_str(authority).ok()?.host().trim_end_matches('.').to_ascii_lowercase())
}

fn host_of_origin(origin: &str) -> Option<String> {
    host_of(origin.split_once("://")?.1)
}

fn is_local(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost"
        || host.ends_with(".localhost")
        || address.is_ok_and(|ip| ip.to_canonical().is_loopback())
}

pub struct Browsers {
    /// Besides the local ones.
    pub hosts: Vec<Host>,
    pub origins: Vec<Origin>,
    /// Whether other requests are refused. If not, the browser only keeps the replies from their page.
    pub refuses_others: bool,
}

impl Browsers {
    fn allows_host(&self, value: &HeaderValue) -> bool {
        let Some(host) = value.to_str().ok().and_then(host_of) else { return false };
        is_local(&host) || self.hosts.iter().any(|Host(allowed)| allowed == ANY || *allowed == host)
    }

    fn allows_origin(&self, value: &HeaderValue) -> bool {
        let Ok(origin) = value.to_str() else { return false };
        let is_listed = |Origin(allowed): &Origin| allowed == ANY || allowed.eq_ignore_ascii_case(origin);
        host_of_origin(origin).is_some_and(|host| is_local(&host)) || self.origins.iter().any(is_listed)
    }

    pub(crate) fn cors(self: Arc<Self>) -> CorsLayer {
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| self.allows_origin(origin)))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .allow_private_network(true)
            .expose_headers([header::RETRY_AFTER])
            .max_age(PREFLIGHT_LIFE)
    }
}

pub(crate) async fn refuse_others(
    State(browsers): State<Arc<Browsers>>,
    request: Request,
    next: Next,
) -> Reply {
    if browsers.refuses_others {
        let values = |name| request.headers().get_all(name).iter();
        if let Some(host) = values(header::HOST).find(|host| !browsers.allows_host(host)) {
            let message = format!(
                "the Host {host:?} is not this machine; if that name is meant, start the server as \
                 `anekit serve --allow-host NAME`"
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, message).code("host_not_allowed"));
        }
        if let Some(origin) = values(header::ORIGIN).find(|origin| !browsers.allows_origin(origin)) {
            let message = format!(
                "pages with the Origin {origin:?} may not use this server; to let them, start it as \
                 `anekit serve --allow-origin ORIGIN`"
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, message).code("origin_not_allowed"));
        }
    }
    Ok(next.run(request).await)
}

//! Requests to the hub. We follow redirects ourselves: they carry metadata, and must not carry the token.

use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
use std::path::Path;
use std::time::Duration;

use anekit_mil::{Error, Result, ensure, invalid};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{HeaderValue, Response, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Event;
use super::id::{ModelId, is_commit, is_name};
use super::retry::{Failure, RETRIES};
use super::settings::Settings;
use crate::files;

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 32 << 20;
/// The wait for a file's metadata doubles with each retry, up to this.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// Bounds the wait for a connection whatever the other timeouts are, so that no network is told promptly.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// What the hub says about a file.
pub struct Metadata {
    pub commit: String,
    pub etag: String,
    pub size: u64,
}

/// The files of a revision.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub enum Answer {
    Found(Metadata),
    /// The hub itself says that the commit lacks the file, which will never change.
    Absent,
    /// A plain 404, as a mirror or a proxy may give for a file that it has yet to fetch.
    NotFound,
}

pub struct Client<'a> {
    agent: Agent,
    pub settings: &'a Settings,
    pub id: &'a ModelId,
    pub on_event: &'a dyn Fn(Event),
    pub retries: u32,
    /// The only scheme, host and port that is sent the token.
    pub origin: String,
    authorization: Option<HeaderValue>,
    /// The variable or the file that the token is from.
    pub token_source: Option<String>,
}

/// A response, and the scheme, host and port that gave it.
type Reply = (Response<Body>, String);

impl<'a> Client<'a> {
    pub fn new(id: &'a ModelId, settings: &'a Settings, on_event: &'a dyn Fn(Event)) -> Result<Self> {
        let origin = origin(&settings.endpoint).ok_or_else(|| {
            invalid!("HF_ENDPOINT must be an http:// or https:// address, not {:?}", settings.endpoint)
        })?;
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("anekit/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .proxy(settings.proxy.clone())
            .tls_config(tls(settings.certificates.as_deref())?)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .build();
        let (authorization, token_source) = authorization(settings)?.unzip();
        Ok(Self {
            agent: config.into(),
            settings,
            id,
            on_event,
            retries: RETRIES,
            origin,
            authorization,
            token_source,
        })
    }

    pub fn metadata(&self, revision: &str, file: &str) -> Result<Answer> {
        self.patiently(|timeout| self.try_metadata(revision, file, timeout))
    }

    pub fn listing(&self, revision: &str) -> Result<Listing> {
        self.patiently(|timeout| self.try_listing(revision, timeout))
    }

    fn patiently<T>(&self, ask: impl Fn(Duration) -> Result<T, Failure>) -> Result<T> {
        let mut timeout = self.settings.metadata_timeout;
        let mut failures = 0;
        loop {
            match ask(timeout) {
                Ok(answer) => return Ok(answer),
                Err(failure) => self.wait_after(failure, failures)?,
            }
            failures += 1;
            timeout = timeout.max(RETRY_TIMEOUT.min(2 * timeout));
        }
    }

    fn try_listing(&self, revision: &str, timeout: Duration) -> Result<Listing, Failure> {
        const WHAT: &str = "the list of files";
        let repository = &self.id.repository;
        let url = format!("{}/api/models/{repository}/revision/{}", self.settings.endpoint, escape(revision));
        let (response, host) = self.follow(url, WHAT, Some(0), timeout, |_| false)?;
        if response.status() != 200 {
            return Err(self.refusal(&response, &host, WHAT));
        }
        let body = response.into_body().into_with_config().limit(MAX_LISTING_BYTES).reader();
        let model: serde_json::Value =
            serde_json::from_reader(std::io::BufReader::new(body)).unwrap_or_default();
        let (Some(commit), Some(files)) =
            (model["sha"].as_str().filter(|sha| is_commit(sha)), model["siblings"].as_array())
        else {
            let message = format!(
                "{} gave no valid list of the files of {repository}; check HF_ENDPOINT and any proxy",
                self.origin
            );
            return Err(Failure::Lasting(Error::system(message)));
        };
        // They become paths in the cache.
        let is_safe = |file: &&str| {
            file.split('/').all(|part| !matches!(part, "" | "." | "..")) && !file.contains(char::is_control)
        };
        let files = files.iter().filter_map(|file| file["rfilename"].as_str()).filter(is_safe);
        Ok(Listing { commit: commit.into(), files: files.map(String::from).collect() })
    }

    fn try_metadata(&self, revision: &str, file: &str, timeout: Duration) -> Result<Answer, Failure> {
        let mut commit = None;
        let mut etag = None;
        let mut size = None;
        // A redirect to storage describes the file itself, and storage's own etag is not the hub's.
        let (response, host) = self.request(revision, file, None, timeout, |response| {
            let found = |name| header(response, name).map(String::from);
            commit = commit.take().or(found("x-repo-commit"));
            etag = etag.take().or(found("x-linked-etag"));
            size = size.take().or(found("x-linked-size"));
            commit.is_some() && etag.is_some() && size.is_some()
        })?;
        match (response.status().as_u16(), header(&response, "x-error-code")) {
            (200..400, _) => {}
            (404, Some("EntryNotFound")) => return Ok(Answer::Absent),
            // Once the hub has named a commit that has the file, a 404 is the fault of its storage.
            (404, None) if host == self.origin || commit.is_none() => return Ok(Answer::NotFound),
            _ => return Err(self.refusal(&response, &host, file)),
        }
        let lacks = |what| {
            Failure::Lasting(Error::system(format!(
                "{} gave no valid {what} for {file}, so it may not be a model hub; check HF_ENDPOINT \
                 and any proxy",
                self.origin
            )))
        };
        let etag = etag.as_deref().or(header(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        let size = size.as_deref().or(header(&response, "content-length"));
        Ok(Answer::Found(Metadata {
            commit: commit.filter(|commit| is_commit(commit)).ok_or_else(|| lacks("commit"))?,
            etag: is_name(etag).then(|| etag.into()).ok_or_else(|| lacks("etag"))?,
            size: size.and_then(|size| size.parse().ok()).ok_or_else(|| lacks("size"))?,
        }))
    }

    /// Asks for a file from `offset` on. Also gives where the body starts, as a server may send it all.
    pub fn content(&self, commit: &str, file: &str, offset: u64) -> Result<(u64, Body), Failure> {
        let timeout = self.settings.download_timeout;
        let (response, host) = self.request(commit, file, Some(offset), timeout, |_| false)?;
        let range = header(&response, "content-range");
        match response.status().as_u16() {
            200 => Ok((0, response.into_body())),
            206 if range.is_some_and(|range| range.starts_with(&format!("bytes {offset}-"))) => {
                Ok((offset, response.into_body()))
            }
            206 | 416 if offset > 0 => self.content(commit, file, 0),
            _ => Err(self.refusal(&response, &host, file)),
        }
    }

    /// A GET from `offset`, or else a HEAD. Redirects are followed until a response `suffices`.
    fn request(
        &self,
        revision: &str,
        file: &str,
        offset: Option<u64>,
        timeout: Duration,
        suffices: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Reply, Failure> {
        let revision = escape(revision);
        let path = file.split('/').map(escape).collect::<Vec<_>>().join("/");
        let url = format!("{}/{}/resolve/{revision}/{path}", self.settings.endpoint, self.id.repository);
        self.follow(url, file, offset, timeout, suffices)
    }

    fn follow(
        &self,
        mut url: String,
        file: &str,
        offset: Option<u64>,
        timeout: Duration,
        mut suffices: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Reply, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            let (response, host) = self.send(&url, offset, timeout)?;
            match (suffices(&response), header(&response, "location")) {
                (false, Some(location)) if response.status().is_redirection() => url = join(&url, location),
                _ => return Ok((response, host)),
            }
        }
        let message =
            format!("{} redirects {file} without end; check HF_ENDPOINT and any proxy", self.origin);
        Err(Failure::Lasting(Error::system(message)))
    }

    fn send(&self, url: &str, offset: Option<u64>, timeout: Duration) -> Result<Reply, Failure> {
        let mut request = match offset {
            None => self.agent.head(url),
            Some(0) => self.agent.get(url),
            Some(offset) => self.agent.get(url).header("range", format!("bytes={offset}-")),
        };
        let host = origin(url).unwrap_or_else(|| "the address that the hub redirects to".into());
        if host == self.origin
            && let Some(authorization) = &self.authorization
        {
            request = request.header("authorization", authorization);
        }
        let request =
            request.config().timeout_per_read(Some(timeout)).timeout_per_write(Some(timeout)).build();
        let response = request.call().map_err(|error| {
            use ureq::Timeout::{Connect, Resolve};
            let was_slow =
                matches!(&error, ureq::Error::Timeout(stage) if !matches!(stage, Resolve | Connect));
            let was_cut = matches!(&error, ureq::Error::Io(error)
                if matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof));
            let error = Error::system(format!(
                "cannot reach {host} to download {} ({error}); check the network and any proxy, or name a \
                 local folder",
                self.id
            ));
            // Once a download is due, the network has worked, so it is worth waiting for.
            if was_slow || was_cut || (offset.is_some() && !url.contains("/api/models/")) {
                Failure::passing(error)
            } else {
                Failure::Lasting(error)
            }
        })?;
        Ok((response, host))
    }
}

/// The header that carries the token, and where the token is from.
fn authorization(settings: &Settings) -> Result<Option<(HeaderValue, String)>> {
    let (token, source) = match (&settings.token, &settings.token_file) {
        _ if !settings.sends_token => return Ok(None),
        (Some(token), _) => (token.clone(), "HF_TOKEN".into()),
        (None, Some(path)) if path.exists() => (files::read_text(path)?, path.display().to_string()),
        _ => return Ok(None),
    };
    if token.trim().is_empty() {
        return Ok(None);
    }
    let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| invalid!("the hub token has control characters; correct {source}"))?;
    value.set_sensitive(true);
    Ok(Some((value, source)))
}

fn tls(certificates: Option<&Path>) -> Result<TlsConfig> {
    let roots = certificates.map_or(Ok(RootCerts::PlatformVerifier), read_certificates)?;
    let builder = TlsConfig::builder().root_certs(roots);
    #[cfg(target_os = "macos")]
    let builder = builder.provider(ureq::tls::TlsProvider::NativeTls);
    #[cfg(not(target_os = "macos"))]
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    let builder = builder.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    Ok(builder.build())
}

fn read_certificates(path: &Path) -> Result<RootCerts> {
    let unusable =
        |reason: String| invalid!("SSL_CERT_FILE is {}: {reason}; correct or unset it", path.display());
    let pem = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(&pem) {
        if let PemItem::Certificate(certificate) = item.map_err(|error| unusable(error.to_string()))? {
            certificates.push(certificate);
        }
    }
    ensure!(!certificates.is_empty(), "{}", unusable("it holds no certificate".into()));
    Ok(RootCerts::new_with_certs(&certificates))
}

pub fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port of a web address.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    Some(format!("{scheme}://{}{port}", uri.host()?.to_ascii_lowercase()))
}

/// The address that a `Location` header means when it comes from `base`.
fn join(base: &str, location: &str) -> String {
    let base = base.split('?').next().unwrap_or(base);
    if location.starts_with("//") {
        format!("{}:{location}", base.split(':').next().unwrap_or_default())
    } else if location.starts_with('/') {
        format!("{}{location}", origin(base).unwrap_or_default())
    } else if origin(location).is_some() {
        location.into()
    } else {
        format!("{}/{location}", base.rsplit_once('/').map_or(base, |(folder, _)| folder))
    }
}

fn escape(segment: &str) -> String {
    /// All but the unreserved characters of RFC 3986.
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(segment, ESCAPED).to_string()
}

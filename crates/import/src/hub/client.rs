//! Requests to the hub. We follow redirects ourselves: they carry metadata, and must not carry the token.

use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
use std::path::Path;
use std::time::Duration;

use anekit_mil::{Error, Result, ensure, invalid};
use ureq::http::{HeaderValue, Response, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::id::{ModelId, is_commit, is_name};
use super::settings::Settings;
use crate::files;

const MAX_REDIRECTS: usize = 10;
/// How many times in a row a request may fail for a reason that can pass.
pub const ATTEMPTS: u32 = 4;
/// Bounds the wait for a connection whatever the other timeouts are, so that no network is told promptly.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// What the hub says about a file.
pub struct Metadata {
    pub commit: String,
    pub etag: String,
    pub size: u64,
}

pub enum Failure {
    /// Another try may work.
    Passing(Error),
    Lasting(Error),
}

pub struct Client<'a> {
    agent: Agent,
    pub settings: &'a Settings,
    id: &'a ModelId,
    /// The only scheme, host and port that is sent the token.
    origin: String,
    authorization: Option<HeaderValue>,
}

impl<'a> Client<'a> {
    pub fn new(id: &'a ModelId, settings: &'a Settings) -> Result<Self> {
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
        Ok(Self { agent: config.into(), settings, id, origin, authorization: authorization(settings)? })
    }

    /// `None` if there is no such file.
    pub fn metadata(&self, revision: &str, file: &str) -> Result<Option<Metadata>> {
        let mut failures = 0;
        loop {
            match self.try_metadata(revision, file) {
                Ok(metadata) => return Ok(metadata),
                Err(Failure::Passing(_)) if failures + 1 < ATTEMPTS => self.pause(failures),
                Err(Failure::Passing(error) | Failure::Lasting(error)) => return Err(error),
            }
            failures += 1;
        }
    }

    fn try_metadata(&self, revision: &str, file: &str) -> Result<Option<Metadata>, Failure> {
        let (mut commit, mut etag, mut size) = (None, None, None);
        // A redirect to storage describes the file itself, and storage's own etag is not the hub's.
        let response = self.request(revision, file, None, |response| {
            let found = |name| header(response, name).map(String::from);
            commit = commit.take().or(found("x-repo-commit"));
            etag = etag.take().or(found("x-linked-etag"));
            size = size.take().or(found("x-linked-size"));
            commit.is_some() && etag.is_some() && size.is_some()
        })?;
        match response.status().as_u16() {
            200..400 => {}
            404 if matches!(header(&response, "x-error-code"), None | Some("EntryNotFound")) => {
                return Ok(None);
            }
            _ => return Err(self.refusal(&response, file)),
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
        Ok(Some(Metadata {
            commit: commit.filter(|commit| is_commit(commit)).ok_or_else(|| lacks("commit"))?,
            etag: is_name(etag).then(|| etag.into()).ok_or_else(|| lacks("etag"))?,
            size: size.and_then(|size| size.parse().ok()).ok_or_else(|| lacks("size"))?,
        }))
    }

    /// Asks for a file from `offset` on. Also gives where the body starts, as a server may send it all.
    pub fn content(&self, commit: &str, file: &str, offset: u64) -> Result<(u64, Body), Failure> {
        let response = self.request(commit, file, Some(offset), |_| false)?;
        let range = header(&response, "content-range");
        match response.status().as_u16() {
            200 => Ok((0, response.into_body())),
            206 if range.is_some_and(|range| range.starts_with(&format!("bytes {offset}-"))) => {
                Ok((offset, response.into_body()))
            }
            206 | 416 if offset > 0 => self.content(commit, file, 0),
            _ => Err(self.refusal(&response, file)),
        }
    }

    /// A GET from `offset`, or else a HEAD. Redirects are followed until a response `suffices`.
    fn request(
        &self,
        revision: &str,
        file: &str,
        offset: Option<u64>,
        mut suffices: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let (revision, path) = (escape(revision), file.split('/').map(escape).collect::<Vec<_>>().join("/"));
        let mut url = format!("{}/{}/resolve/{revision}/{path}", self.settings.endpoint, self.id.repository);
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&url, offset)?;
            match (suffices(&response), header(&response, "location")) {
                (false, Some(location)) if response.status().is_redirection() => url = join(&url, location),
                _ => return Ok(response),
            }
        }
        let message =
            format!("{} redirects {file} without end; check HF_ENDPOINT and any proxy", self.origin);
        Err(Failure::Lasting(Error::system(message)))
    }

    fn send(&self, url: &str, offset: Option<u64>) -> Result<Response<Body>, Failure> {
        let (mut request, timeout) = match offset {
            None => (self.agent.head(url), self.settings.metadata_timeout),
            Some(0) => (self.agent.get(url), self.settings.download_timeout),
            Some(offset) => (
                self.agent.get(url).header("range", format!("bytes={offset}-")),
                self.settings.download_timeout,
            ),
        };
        let host = origin(url).unwrap_or_else(|| "the address that the hub redirects to".into());
        if let Some(authorization) = self.authorization.as_ref().filter(|_| host == self.origin) {
            request = request.header("authorization", authorization);
        }
        let request =
            request.config().timeout_per_read(Some(timeout)).timeout_per_write(Some(timeout)).build();
        request.call().map_err(|error| {
            let was_cut = matches!(&error, ureq::Error::Io(error)
                if matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof));
            let error = Error::system(format!(
                "cannot reach {host} to download {} ({error}); check the network and any proxy, or name a \
                 local folder",
                self.id
            ));
            // Once a download is due, the network has worked, so it is worth waiting for.
            if was_cut || offset.is_some() { Failure::Passing(error) } else { Failure::Lasting(error) }
        })
    }

    fn refusal(&self, response: &Response<Body>, file: &str) -> Failure {
        let (id, status) = (self.id, response.status().as_u16());
        let failed =
            |advice| Error::system(format!("the hub answered HTTP {status} for {file} of {id}; {advice}"));
        Failure::Lasting(match (status, header(response, "x-error-code")) {
            (401 | 403, Some("GatedRepo")) => invalid!(
                "{id} is gated; accept its terms at {}/{}, and set HF_TOKEN to that account's token",
                self.origin,
                id.repository
            ),
            (404, Some("RevisionNotFound")) => {
                invalid!("{} has no revision {:?}; check what follows `@`", id.repository, id.revision)
            }
            (401 | 403 | 404, _) => self.unknown_model(),
            (408 | 429 | 500.., _) => return Failure::Passing(failed("try again later")),
            _ => failed("check HF_ENDPOINT and any proxy"),
        })
    }

    pub fn unknown_model(&self) -> Error {
        let token =
            if self.authorization.is_some() { "check that HF_TOKEN may read it" } else { "set HF_TOKEN" };
        invalid!(
            "{} is neither a folder nor a model with a config.json on {}; check the name, or if the model is \
             private or gated, {token}",
            self.id,
            self.origin
        )
    }

    pub fn pause(&self, earlier_failures: u32) {
        std::thread::sleep(self.settings.retry_pause * (1 << earlier_failures));
    }
}

fn authorization(settings: &Settings) -> Result<Option<HeaderValue>> {
    let token = match (&settings.token, &settings.token_file) {
        (Some(token), _) => token.clone(),
        (None, Some(path)) if path.exists() => files::read_text(path)?,
        _ => String::new(),
    };
    if token.trim().is_empty() {
        return Ok(None);
    }
    let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| invalid!("the hub token has control characters; correct HF_TOKEN or the token file"))?;
    value.set_sensitive(true);
    Ok(Some(value))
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

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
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
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    segment.bytes().map(escape).collect()
}

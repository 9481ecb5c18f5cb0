//! The environment variables of `huggingface_hub`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anekit_mil::{Result, bail, invalid};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// People write huge timeouts to mean none, and those would overflow the clock.
const LONGEST_TIMEOUT_SECONDS: f64 = 86400.0;

pub struct Settings {
    pub cache: PathBuf,
    /// Without a final slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub token_file: Option<PathBuf>,
    pub sends_token: bool,
    pub offline: bool,
    pub progress: bool,
    pub metadata_timeout: Duration,
    /// The longest silence during a download.
    pub download_timeout: Duration,
    /// The pause before a first retry.
    pub retry_pause: Duration,
    pub certificates: Option<PathBuf>,
    pub proxy: Option<ureq::Proxy>,
}

impl Settings {
    pub fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().trim().to_string());
        let flag = |name| {
            text(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
        };
        let user = variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        let path = |name| {
            let path = PathBuf::from(variable(name)?);
            Some(match (path.strip_prefix("~"), &user) {
                (Ok(rest), Some(user)) => user.join(rest),
                _ => path,
            })
        };
        let timeout = |name| match text(name).map(|value| (value.parse::<f64>(), value)) {
            None => Ok(DEFAULT_TIMEOUT),
            Some((Ok(seconds), _)) if seconds > 0.0 => {
                Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT_SECONDS)))
            }
            Some((_, value)) => Err(invalid!("{name} must be a number of seconds above 0, not {value:?}")),
        };

        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let Some(cache) = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"))
        else {
            bail!("there is no home folder to keep models in; set HF_HOME");
        };
        Ok(Self {
            cache,
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').into(),
            token: text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")),
            token_file: path("HF_TOKEN_PATH").or(in_home("token")),
            sends_token: !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            retry_pause: Duration::from_secs(1),
            certificates: path("SSL_CERT_FILE"),
            proxy: ureq::Proxy::try_from_env(),
        })
    }
}

//! `anekit serve`.

mod models;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anekit::{Embedder, LanguageModel, Options, Reranker, Transcriber};
use anekit_server::{Browsers, Host, Limits, Origin, Server, Service, Worker};
use models::{ModelFlags, Served};
use serde_json::json;

use super::{DecodingFlags, SpecialTokensFlag, ThinkingFlag};
use crate::console::{print_line, say};
use crate::failure::{Failure, Outcome};
use crate::settings::{Settings, given};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    models: ModelFlags,
    /// A sentence encoder for /v1/embeddings
    #[arg(long, value_name = "MODEL")]
    embed: Option<PathBuf>,
    /// A LoRA adapter for the sentence encoder
    #[arg(long, value_name = "DIR", requires = "embed")]
    embed_adapter: Option<PathBuf>,
    /// A cross-encoder for /v1/rerank
    #[arg(long, value_name = "MODEL")]
    rerank: Option<PathBuf>,
    /// A LoRA adapter for the cross-encoder
    #[arg(long, value_name = "DIR", requires = "rerank")]
    rerank_adapter: Option<PathBuf>,
    /// A Whisper model for /v1/audio/transcriptions and /v1/audio/translations
    #[arg(long, value_name = "MODEL")]
    transcribe: Option<PathBuf>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes any free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Require this key as a bearer token
    #[arg(long, value_name = "KEY", env = "ANEKIT_API_KEY", hide_env_values = true)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let this site's pages use the server, as local pages may, or * for all; repeatable
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<Origin>,
    /// Answer to this name too, such as a proxy's, or * for all; repeatable
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<Host>,
    /// The largest request body in JSON
    #[arg(long, value_name = "BYTES", default_value = "1048576")]
    max_body: NonZeroUsize,
    /// The largest request with a sound file
    #[arg(long, value_name = "BYTES", default_value = "26214400")]
    max_upload: NonZeroUsize,
    /// How many requests each model takes on beyond the first. The language model answers up to 8 at once
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    max_queue: u16,
    /// How many connections may be open. For one more, the one that has been idle longest is closed
    #[arg(long, value_name = "N", default_value = "200")]
    max_connections: NonZeroUsize,
    /// How long a connection may go without a request before it is closed
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    idle_timeout: u32,
    #[command(flatten)]
    special_tokens: SpecialTokensFlag,
    #[command(flatten)]
    decoding: DecodingFlags,
    #[command(flatten)]
    thinking: ThinkingFlag,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    // A port that is taken should show before the models have loaded.
    let (listener, address) = listen(&arguments.host, arguments.port)?;
    let service = load(&arguments, settings)?;
    if !address.ip().is_loopback() && arguments.api_key.is_none() {
        say("note: anyone who can reach this address can use the server; --api-key requires a key");
    }
    let limits = Limits {
        max_connections: arguments.max_connections.get(),
        idle_timeout: Duration::from_secs(arguments.idle_timeout.into()),
    };
    let browsers = Browsers {
        hosts: arguments.allow_host.into_iter().chain(arguments.host.parse()).collect(),
        origins: arguments.allow_origin,
        // No page has the key, and a server that others can reach has names that we cannot know.
        refuses_others: address.ip().is_loopback() && arguments.api_key.is_none(),
    };
    let server = Server::new(service, listener, limits, browsers, |line| say(line))
        .map_err(|error| Failure::System(format!("the server failed: {error}")))?;

    say(format_args!("listening on http://{address}"));
    if settings.json {
        print_line(json!({"url": format!("http://{address}")}))?;
    }
    server.run();
    Ok(())
}

fn listen(host: &str, port: u16) -> Outcome<(TcpListener, SocketAddr)> {
    let addresses = (host, port)
        .to_socket_addrs()
        .map_err(|error| Failure::Input(format!("--host {host} is not an address: {error}")))?;
    let unusable = |error| {
        Failure::System(format!(
            "cannot listen on {host} port {port}: {error}; choose another --port or --host"
        ))
    };
    let listener = TcpListener::bind(addresses.as_slice()).map_err(unusable)?;
    let address = listener.local_addr().map_err(unusable)?;
    Ok((listener, address))
}

fn load(arguments: &Arguments, settings: &Settings) -> Outcome<Service> {
    let max_queue = arguments.max_queue.into();
    let no_thread = |error| Failure::System(format!("cannot start a thread for the model: {error}"));

    let mut language = Vec::new();
    let has_encoder =
        arguments.embed.is_some() || arguments.rerank.is_some() || arguments.transcribe.is_some();
    let only_encodes = has_encoder && arguments.models.is_empty();
    if !only_encodes {
        for Served { name, alias, model, adapter } in arguments.models.served()? {
            let options = arguments.special_tokens.options(arguments.decoding.options(settings.options()));
            let model = LanguageModel::load(model, &given(options, adapter, Options::adapter))?;
            let mut worker = Worker::generating(&name, model, max_queue).map_err(no_thread)?;
            worker.alias = alias;
            language.push(worker);
        }
    }
    // Beside a language model, --context is meant for that one.
    let encoder_options = if only_encodes {
        arguments.decoding.options(settings.options())
    } else {
        settings.options_without_context()
    };
    let with_adapter =
        |adapter: &Option<PathBuf>| given(encoder_options.clone(), adapter.as_ref(), Options::adapter);
    let mut embedder = None;
    if let Some(name) = &arguments.embed {
        let model = Embedder::load(name, &with_adapter(&arguments.embed_adapter))?;
        embedder = Some(Worker::taking_turns(name, model.device(), model, max_queue).map_err(no_thread)?);
    }
    let mut reranker = None;
    if let Some(name) = &arguments.rerank {
        let model = Reranker::load(name, &with_adapter(&arguments.rerank_adapter))?;
        reranker = Some(Worker::taking_turns(name, model.device(), model, max_queue).map_err(no_thread)?);
    }
    let mut transcriber = None;
    if let Some(name) = &arguments.transcribe {
        let model = Transcriber::load(name, &encoder_options)?;
        transcriber = Some(Worker::taking_turns(name, model.device(), model, max_queue).map_err(no_thread)?);
    }
    let api_key = arguments.api_key.clone();
    let thinking = arguments.thinking.is_on();
    Ok(Service {
        language,
        embedder,
        reranker,
        transcriber,
        thinking,
        api_key,
        max_body: arguments.max_body.get(),
        max_upload: arguments.max_upload.get(),
    })
}

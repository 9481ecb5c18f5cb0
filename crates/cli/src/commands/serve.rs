//! `anekit serve`.

use std::net::{TcpListener, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anekit::{Embedder, LanguageModel, Options};
use serde_json::json;

use super::SpecialTokensFlag;
use crate::console::{print_line, say};
use crate::failure::{Failure, Outcome};
use crate::server::{self, Limits, Server, Worker};
use crate::settings::{Settings, given};

#[derive(clap::Args)]
pub struct Arguments {
    /// The language model: a Hugging Face id or folder, or a compiled folder [default: SmolLM2-135M-Instruct,
    /// unless only --embed is given]
    #[arg(long, short)]
    model: Option<PathBuf>,
    /// A LoRA adapter for it
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// A sentence encoder for /v1/embeddings
    #[arg(long, value_name = "MODEL")]
    embed: Option<PathBuf>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes any free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Require this key as a bearer token
    #[arg(long, value_name = "KEY", env = "ANEKIT_API_KEY", hide_env_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// The largest request body
    #[arg(long, value_name = "BYTES", default_value = "1048576")]
    max_body: NonZeroUsize,
    /// How many requests may wait for each model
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
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let Arguments { model, adapter, embed, host, port, api_key, max_body, max_queue, special_tokens, .. } =
        arguments;
    let limits = Limits {
        most_connections: arguments.max_connections.get(),
        idle_timeout: Duration::from_secs(arguments.idle_timeout.into()),
    };
    // A port that is taken should show before the models have loaded.
    let addresses = (host.as_str(), port)
        .to_socket_addrs()
        .map_err(|error| Failure::Input(format!("--host {host} is not an address: {error}")))?;
    let unusable = |error| {
        Failure::System(format!(
            "cannot listen on {host} port {port}: {error}; choose another --port or --host"
        ))
    };
    let listener = TcpListener::bind(addresses.as_slice()).map_err(unusable)?;
    let address = listener.local_addr().map_err(unusable)?;

    let model =
        model.or_else(|| (embed.is_none() || adapter.is_some()).then(|| LanguageModel::DEFAULT.into()));
    let embed_options = if model.is_some() { settings.options_without_context() } else { settings.options() };
    let language = model.map(|model| {
        let options = given(special_tokens.options(settings.options()), adapter, Options::adapter);
        let loaded = LanguageModel::load(&model, &options)?;
        Worker::start(&model, loaded.device(), loaded, max_queue.into())
    });
    let embedder = embed.map(|model| {
        let loaded = Embedder::load(&model, &embed_options)?;
        Worker::start(&model, loaded.device(), loaded, max_queue.into())
    });
    if !address.ip().is_loopback() && api_key.is_none() {
        say("note: anyone who can reach this address can use the server; --api-key requires a key");
    }
    let server = Server {
        language: language.transpose()?,
        embedder: embedder.transpose()?,
        api_key,
        max_body: max_body.get(),
    };
    server::serve(server, listener, limits, || {
        say(format_args!("listening on http://{address}"));
        if settings.json { print_line(json!({"url": format!("http://{address}")})) } else { Ok(()) }
    })
}

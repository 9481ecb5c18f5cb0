//! Models that cannot be found or loaded.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;

use tempfile::TempDir;

use crate::support::{Anekit, Fixture, anekit};

fn generate() -> Anekit {
    anekit("generate Hello --device cpu")
}

/// Asks a hub on this machine, with no cache, token or proxy.
fn download(hub: SocketAddr, home: &TempDir) -> Anekit {
    let command = generate().model("nobody/nothing").without_inherited_env();
    command.env("HF_HOME", home.path()).env("HF_ENDPOINT", format!("http://{hub}"))
}

/// A hub that knows no model. Like the real one, it answers 401 so as not to reveal private names.
fn empty_hub() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty);
            let headers = "x-error-code: RepoNotFound\r\ncontent-length: 0\r\nconnection: close";
            write!(stream, "HTTP/1.1 401 Unauthorized\r\n{headers}\r\n\r\n").unwrap();
        }
    });
    address
}

fn llama_with_changed(file: &str, change: impl FnOnce(Vec<u8>) -> Vec<u8>) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(Fixture::named("llama").folder).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let path = copy.path().join(file);
    fs::write(&path, change(fs::read(&path).unwrap())).unwrap();
    copy
}

#[test]
fn an_unknown_id_is_bad_input() {
    download(empty_hub(), &tempfile::tempdir().unwrap()).fails(2, &["nobody/nothing", "check the name"]);
}

#[test]
fn no_network_is_a_system_failure() {
    // The connection keeps the port ours after the listener has gone, so nothing else can answer on it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = listener.local_addr().unwrap();
    let _connection = (std::net::TcpStream::connect(closed).unwrap(), listener.accept().unwrap());
    drop(listener);
    download(closed, &tempfile::tempdir().unwrap()).fails(3, &["cannot reach", "check the network"]);
}

#[test]
fn a_truncated_weight_file_is_named() {
    for kept in [0, 100, 20_000] {
        let copy = llama_with_changed("model.safetensors", |bytes| bytes[..kept].to_vec());
        generate().model(copy.path()).fails(2, &["model.safetensors", "truncated", "download it again"]);
    }
}

#[test]
fn an_unsupported_architecture_is_named_beside_the_supported_ones() {
    let copy = llama_with_changed("config.json", |bytes| {
        String::from_utf8(bytes).unwrap().replace("llama", "mamba").replace("Llama", "Mamba").into()
    });
    generate().model(copy.path()).fails(2, &["\"mamba\" is not supported", "llama", "gpt2"]);
}

#[test]
fn an_unknown_family_gets_the_advice_of_its_command() {
    let copy = llama_with_changed("config.json", |_| br#"{"model_type": "vit"}"#.into());
    let advice = |words| anekit(words).arg(copy.path()).words("--device cpu").exits(2).stderr;
    for (words, expected) in [
        ("generate Hello --model", [true, false, false]),
        ("embed Hello --model", [false, true, false]),
        ("run", [false, true, true]),
        ("check", [true, true, true]),
    ] {
        let advice = advice(words);
        assert_eq!(["`llama`", "`bert`", "ONNX"].map(|word| advice.contains(word)), expected, "{advice}");
    }
}

#[test]
fn special_tokens_in_a_prompt_are_text_unless_asked_otherwise() {
    let ends = |words| {
        let command = anekit("generate a<|end|>b --max-tokens 1 --device cpu").words(words);
        let result = command.model(Fixture::named("llama").folder).json();
        result["prompt_tokens"].as_array().unwrap().iter().filter(|&token| token == 258).count()
    };
    // The template ends the user's turn with one.
    assert_eq!(["", "--parse-special-tokens", "--raw"].map(ends), [1, 2, 1]);
}

#[test]
fn a_stop_string_may_be_a_special_token() {
    // Only the token that begins a turn is left to pick.
    let others: Vec<_> = (0..259).collect();
    let settings = serde_json::json!({"suppress_tokens": others, "eos_token_id": 258, "num_beams": 4});
    let copy = llama_with_changed("generation_config.json", |_| settings.to_string().into());
    let generate = || generate().model(copy.path()).words("--max-tokens 3 --json");
    let printed = generate().exits(0);
    assert_eq!(printed.json()["tokens"], serde_json::json!([259, 259, 259]));
    assert!(
        printed.stderr.starts_with("note: ") && printed.stderr.contains("num_beams"),
        "{}",
        printed.stderr
    );
    let stopped = generate().words("--stop <|start|>").exits(0).json();
    assert_eq!((&stopped["tokens"], &stopped["finish"]), (&serde_json::json!([259]), &"stop".into()));
}

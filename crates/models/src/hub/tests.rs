use std::cell::RefCell;
use std::fs;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anekit_mil::ErrorKind::{self, Input, System};
use tempfile::TempDir;

use super::mock::{COMMIT, Fault, Hub, Mishap, REPOSITORY, Request, etag};
use super::*;

const WEIGHTS: &str = "model.safetensors";

struct Setup {
    hub: Hub,
    home: TempDir,
    settings: Settings,
    notes: RefCell<Vec<String>>,
    progress: RefCell<Vec<(String, u64, u64)>>,
}

fn settings(variables: &[(&str, &str)]) -> Result<Settings> {
    Settings::from_variables(|name| {
        variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
    })
}

impl Setup {
    fn new(fixture: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models").join(fixture);
        let read =
            |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        let hub = Hub::start(
            folder.read_dir().unwrap().flatten().filter(|entry| entry.path().is_file()).map(read).collect(),
        );
        let home = TempDir::new().unwrap();
        let variables = [
            ("HF_HOME", home.path().to_str().unwrap()),
            ("HF_ENDPOINT", &hub.endpoint),
            ("HF_HUB_ETAG_TIMEOUT", "1e30"),
        ];
        let settings = Settings { proxy: None, retry_pause: Duration::ZERO, ..settings(&variables).unwrap() };
        Self { hub, home, settings, notes: RefCell::default(), progress: RefCell::default() }
    }

    fn obtain(&self, id: &str) -> Result<PathBuf> {
        snapshot::obtain(&ModelId::parse(id)?, Wanted::Any, &self.settings, &|event| match event {
            Event::Note(note) => self.notes.borrow_mut().push(note.into()),
            Event::Download { file, done, total } => {
                self.progress.borrow_mut().push((file.into(), done, total))
            }
        })
    }

    #[track_caller]
    fn assert_weights_arrive(&self) {
        let weights = fs::read(self.obtain(REPOSITORY).unwrap().join(WEIGHTS)).unwrap();
        assert!(weights == self.hub.state().files[WEIGHTS]);
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny").join(path)
    }

    fn weights_blob(&self) -> PathBuf {
        self.cached("blobs").join(etag(WEIGHTS, &self.hub.state().files[WEIGHTS]))
    }

    fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.hub.state().requests)
    }

    fn take_storage_offsets(&self) -> Vec<Option<usize>> {
        self.take_requests()
            .iter()
            .filter(|request| request.to_storage)
            .map(|request| request.offset)
            .collect()
    }

    /// Points at a port that we have just closed.
    fn unplug(&mut self) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        self.settings.endpoint = format!("http://{}", listener.local_addr().unwrap());
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, text: &str) {
    let error = result.err().expect("it should fail");
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    assert_eq!(error.to_string().lines().count(), 1);
}

#[test]
fn fills_the_standard_cache_and_then_needs_no_network() {
    let setup = Setup::new("llama");
    let folder = setup.obtain(REPOSITORY).unwrap();
    assert_eq!(folder, setup.cached("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(setup.cached("refs/main")).unwrap(), COMMIT);
    for name in [WEIGHTS, "config.json", "tokenizer.json", "chat_template.jinja"] {
        let content = setup.hub.state().files[name].clone();
        let target = Path::new("../../blobs").join(etag(name, &content));
        assert_eq!(fs::read_link(folder.join(name)).unwrap(), target);
        assert!(fs::read(folder.join(name)).unwrap() == content);
        assert!(setup.progress.borrow().contains(&(name.into(), content.len() as u64, content.len() as u64)));
    }
    assert!(setup.cached(".no_exist").join(COMMIT).join("special_tokens_map.json").is_file());
    assert!(setup.take_requests().iter().all(|request| !request.path.contains("expected.json")));

    assert_eq!(setup.obtain(REPOSITORY).unwrap(), folder);
    assert_eq!(setup.obtain(&format!("{REPOSITORY}@{COMMIT}")).unwrap(), folder);
    assert!(setup.take_requests().is_empty() && setup.notes.borrow().is_empty());
}

#[test]
fn fetches_shards_and_replaces_one_that_was_deleted() {
    let mut setup = Setup::new("llama-sharded");
    setup.settings.progress = false;
    let folder = setup.obtain(REPOSITORY).unwrap();
    let shards = setup.hub.state().files.keys().filter(|name| name.ends_with(".safetensors")).count();
    assert_eq!(setup.take_storage_offsets().len(), shards);
    setup.obtain(REPOSITORY).unwrap();
    assert!(setup.take_requests().is_empty() && setup.progress.borrow().is_empty());

    let shard = folder.join(format!("model-00001-of-{shards:05}.safetensors"));
    fs::remove_file(shard.canonicalize().unwrap()).unwrap();
    setup.obtain(REPOSITORY).unwrap();
    assert_eq!(setup.take_storage_offsets(), [None]);
    assert_eq!(crate::Decoder::load(&folder, None).unwrap().vocabulary, 260);
}

#[test]
fn follows_a_renamed_repository_and_a_revision_with_slashes() {
    let setup = Setup::new("llama");
    assert!(setup.obtain("tiny").unwrap().ends_with(format!("models--tiny/snapshots/{COMMIT}")));
    setup.obtain("owner/tiny@refs/pr/1").unwrap();
    assert_eq!(fs::read_to_string(setup.cached("refs/refs/pr/1")).unwrap(), COMMIT);
}

#[test]
fn resumes_after_cuts_stalls_and_outages() {
    let mut setup = Setup::new("llama");
    setup.settings.download_timeout = Duration::from_secs(2);
    let faults = [Fault::CutAfter(1000), Fault::Unavailable, Fault::StallAfter(500), Fault::CutAfter(1)];
    setup.hub.state().faults = faults.into();
    setup.assert_weights_arrive();
    assert_eq!(setup.take_storage_offsets(), [None, Some(1000), Some(1000), Some(1500), Some(1501)]);
}

#[test]
fn gives_up_without_progress_and_resumes_in_the_next_run() {
    let setup = Setup::new("llama");
    setup.hub.state().faults = [1000, 0, 0, 0, 0, 0].map(Fault::CutAfter).into();
    assert_fails(setup.obtain(REPOSITORY), System, "stopped at 1000 of");
    setup.take_requests();
    setup.assert_weights_arrive();
    assert_eq!(setup.take_storage_offsets(), [Some(1000)]);
}

#[test]
fn starts_again_if_the_range_is_ignored_or_the_leftover_is_wrong() {
    let setup = Setup::new("llama");
    setup.hub.state().faults = [Fault::CutAfter(1000), Fault::IgnoreRange].into();
    setup.assert_weights_arrive();
    for length in [1000, 1 << 20] {
        fs::remove_file(setup.weights_blob()).unwrap();
        fs::write(setup.weights_blob().with_extension("incomplete"), vec![7; length]).unwrap();
        setup.assert_weights_arrive();
    }
}

#[test]
fn keeps_nothing_of_a_damaged_download() {
    let setup = Setup::new("llama");
    setup.hub.state().faults = [Fault::FlipByte].into();
    assert_fails(setup.obtain(REPOSITORY), System, "model.safetensors arrived damaged");
    assert!(!setup.weights_blob().exists() && !setup.weights_blob().with_extension("incomplete").exists());
}

#[test]
fn simultaneous_users_download_once() {
    let setup = Setup::new("llama");
    let id = ModelId::parse(REPOSITORY).unwrap();
    let settings = &setup.settings;
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| snapshot::obtain(&id, Wanted::Any, settings, &|_| {}).unwrap());
        }
    });
    setup.assert_weights_arrive();
    assert_eq!(setup.take_storage_offsets(), [None]);
}

#[test]
fn sends_the_token_to_the_hub_alone() {
    let setup = Setup::new("llama");
    setup.hub.state().gated = true;
    assert_fails(setup.obtain(REPOSITORY), Input, "owner/tiny is gated");
    setup.take_requests();
    fs::write(setup.home.path().join("token"), "secret\n").unwrap();
    setup.assert_weights_arrive();
    let requests = setup.take_requests();
    assert!(requests.iter().any(|request| request.to_storage));
    assert!(requests.iter().all(|request| request.authorization.is_some() != request.to_storage));
}

#[test]
fn keeps_the_token_back_when_told_to() {
    let mut setup = Setup::new("llama");
    let variables = [("HF_HOME", "/c"), ("HF_TOKEN", "secret"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")];
    let Settings { token, sends_token, .. } = settings(&variables).unwrap();
    setup.settings = Settings { token, sends_token, ..setup.settings };
    setup.hub.state().gated = true;
    assert_fails(setup.obtain(REPOSITORY), Input, "unset HF_HUB_DISABLE_IMPLICIT_TOKEN");
    setup.hub.state().gated = false;
    setup.assert_weights_arrive();
    assert!(setup.take_requests().iter().all(|request| request.authorization.is_none()));
}

#[test]
fn waits_for_as_long_as_the_hub_asks() {
    for head in
        ["429 Slow\r\nretry-after: 1", "429 Slow\r\nratelimit: \"resolvers\";r=0;t=1\r\nretry-after: 9999"]
    {
        let setup = Setup::new("llama");
        setup.hub.state().mishaps.push(("config.json", Mishap::Answer(head)));
        let started = Instant::now();
        setup.assert_weights_arrive();
        assert!(started.elapsed() >= Duration::from_secs(1));
        assert!(
            setup.notes.take()[0].ends_with("HTTP 429 for config.json of owner/tiny; trying again in 1 s")
        );
    }
    let setup = Setup::new("llama");
    setup.hub.state().mishaps.push(("config.json", Mishap::Answer("429 Slow\r\nretry-after: 86400")));
    assert_fails(setup.obtain(REPOSITORY), System, "a wait of 86400 s");
}

#[test]
fn asks_again_after_a_slow_answer() {
    let mut setup = Setup::new("llama");
    setup.settings.metadata_timeout = Duration::from_millis(500);
    setup.hub.state().mishaps.push(("tokenizer.json", Mishap::Silence));
    setup.assert_weights_arrive();
    assert!(setup.notes.take().iter().any(|note| note.contains("timeout")));
}

#[test]
fn takes_only_the_hubs_own_word_that_a_file_is_absent() {
    const TEMPLATE: &str = "chat_template.jinja";
    let setup = Setup::new("llama");
    setup.hub.state().mishaps.push((TEMPLATE, Mishap::Answer("404 Not Found")));
    let folder = setup.obtain(REPOSITORY).unwrap();
    assert!(
        !folder.join(TEMPLATE).exists() && !setup.cached(".no_exist").join(COMMIT).join(TEMPLATE).exists()
    );
    setup.obtain(REPOSITORY).unwrap();
    assert!(folder.join(TEMPLATE).is_file());
}

#[test]
fn gives_the_real_reason_for_a_refusal() {
    let mut setup = Setup::new("llama");
    setup.settings.token = Some("stale".into());
    for (head, kind, reason) in [
        (
            "401 No\r\nx-error-message: Invalid credentials in Authorization header",
            Input,
            "rejects the token in HF_TOKEN",
        ),
        ("401 No\r\nx-error-message: The token has expired", Input, "(The token has expired)"),
        ("403 No\r\nx-error-message: Access to this resource is disabled.", Input, "resource is disabled"),
        ("429 No\r\nx-error-code: EgressLimitReached", System, "limit on downloads"),
    ] {
        setup.hub.state().mishaps.push(("config.json", Mishap::Answer(head)));
        assert_fails(setup.obtain(REPOSITORY), kind, reason);
    }
    setup.hub.state().faults = [Fault::Forbidden].into();
    assert_fails(
        setup.obtain(REPOSITORY),
        System,
        "HTTP 403 for model.safetensors of owner/tiny; that is the storage host",
    );
}

#[test]
fn fetches_an_encoders_settings_under_an_older_name() {
    let setup = Setup::new("../encoders/bert");
    let settings = setup.hub.state().files.remove("sentence_bert_config.json").unwrap();
    setup.hub.state().files.insert("sentence_roberta_config.json".into(), settings);
    assert!(setup.obtain(REPOSITORY).unwrap().join("sentence_roberta_config.json").is_file());
}

#[test]
fn refuses_what_cannot_run_before_fetching_weights() {
    let index = r#"{"weight_map": {"a": "../../escape.safetensors"}}"#;
    for (removed, added, message) in [
        ("config.json", Some(("config.json", r#"{"model_type": "t5"}"#)), "\"t5\" is not supported"),
        ("config.json", None, "with a config.json"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        (WEIGHTS, None, "has no safetensors weights"),
        (WEIGHTS, Some(("model.safetensors.index.json", index)), "outside the model's folder"),
    ] {
        let setup = Setup::new("llama");
        setup.hub.state().files.remove(removed);
        setup.hub.state().files.extend(added.map(|(name, content)| (name.into(), content.into())));
        assert_fails(setup.obtain(REPOSITORY), Input, message);
        assert!(setup.take_storage_offsets().is_empty());
    }
}

#[test]
fn tells_unknown_models_from_network_faults() {
    let mut setup = Setup::new("llama");
    assert_fails(setup.obtain("owner/other"), Input, "owner/other is neither a folder nor a model");
    assert_fails(setup.obtain("owner/tiny@v9"), Input, "no revision \"v9\"");
    setup.hub.state().etag = Some("../escape".into());
    assert_fails(setup.obtain(REPOSITORY), System, "no valid etag");
    setup.unplug();
    assert_fails(setup.obtain(REPOSITORY), System, "cannot reach");
    setup.settings.offline = true;
    assert_fails(setup.obtain(REPOSITORY), System, "HF_HUB_OFFLINE is set");
    assert!(!setup.cached("").exists());
}

#[test]
fn uses_a_cache_that_knows_nothing_of_optional_files() {
    let mut setup = Setup::new("llama");
    let folder = setup.obtain(REPOSITORY).unwrap();
    fs::remove_dir_all(setup.cached(".no_exist")).unwrap();
    setup.unplug();
    for offline in [false, true] {
        setup.settings.offline = offline;
        assert_eq!(setup.obtain(REPOSITORY).unwrap(), folder);
        assert!(setup.notes.take()[0].contains("without `special_tokens_map.json`"));
    }
    let listing = r#"{"format_version": 1, "files": {"config.json": {}}}"#;
    fs::create_dir(setup.cached("trees")).unwrap();
    fs::write(setup.cached(&format!("trees/{COMMIT}.json")), listing).unwrap();
    assert_eq!(setup.obtain(REPOSITORY).unwrap(), folder);
    assert!(setup.notes.take().is_empty());
}

#[test]
fn tells_folders_from_ids() {
    let here = env!("CARGO_MANIFEST_DIR");
    assert_eq!(resolve(here.as_ref(), Wanted::Any, &|_| {}).unwrap(), Path::new(here));
    assert_fails(resolve(&Path::new(here).join("Cargo.toml"), Wanted::Any, &|_| {}), Input, "is a file");
    for path in ["./model", "/no/such", "~/model", "a/b/c", "model/", "../model"] {
        assert_fails(ModelId::parse(path), Input, "there is no folder");
    }
    for id in ["", "a b", "a/..", "a--b", "a\nb"] {
        assert_fails(ModelId::parse(id), Input, "neither a folder nor a hub id");
    }
    for id in ["a/b@", "a/b@../c", "a/b@/c"] {
        assert_fails(ModelId::parse(id), Input, "not a revision");
    }
}

#[test]
fn reads_the_variables_in_order_of_precedence() {
    let cases = [
        (("HF_HUB_CACHE", "~/a"), "/user/a"),
        (("HUGGINGFACE_HUB_CACHE", "/b"), "/b"),
        (("HF_HOME", "/c"), "/c/hub"),
        (("XDG_CACHE_HOME", "/d"), "/d/huggingface/hub"),
        (("HOME", "/user"), "/user/.cache/huggingface/hub"),
    ];
    for (first, (_, cache)) in cases.iter().enumerate() {
        let variables: Vec<_> = cases[first..].iter().map(|(variable, _)| *variable).collect();
        assert_eq!(settings(&variables).unwrap().cache, Path::new(cache));
    }
    let set =
        settings(&[("HF_HOME", "/c"), ("HF_HUB_OFFLINE", "yes"), ("HF_HUB_DISABLE_PROGRESS_BARS", "0")]);
    assert!(set.is_ok_and(|set| set.offline && set.progress));
    let timeout = settings(&[("HF_HOME", "/c"), ("HF_HUB_ETAG_TIMEOUT", "soon")]);
    assert_fails(timeout, Input, "HF_HUB_ETAG_TIMEOUT must be a number");
}

#[test]
fn a_tag_fetches_the_parts_of_one_gguf_file_and_then_needs_no_request() {
    let setup = Setup::new("llama");
    let names = [
        "tiny-Q4_K_M.gguf",
        "tiny-BF16.gguf",
        "tiny.f16.gguf",
        "mmproj-F16.gguf",
        "Q8_0/tiny-Q8_0-00001-of-00002.gguf",
        "Q8_0/tiny-Q8_0-00002-of-00002.gguf",
        "tiny-Q2_K.gguf",
        "tiny-UD-Q2_K.gguf",
        "../tiny-Q3_K.gguf",
    ];
    setup.hub.state().files = names.iter().map(|&name| (name.into(), name.into())).collect();
    let content = |id: &str| fs::read_to_string(setup.obtain(id).unwrap()).unwrap();
    let chosen = [("q4_k_m", 0), ("F16", 2), ("Q8_0", 4), ("UD-Q2_K", 7), ("tiny-BF16.gguf", 1)];
    for _ in 0..2 {
        setup.take_requests();
        for (tag, index) in chosen {
            assert_eq!(content(&format!("hf.co/{REPOSITORY}:{tag}")), names[index]);
        }
    }
    assert!(setup.take_requests().is_empty());
    assert_eq!(setup.cached("blobs").read_dir().unwrap().count(), 6);

    fs::remove_file(setup.cached(&format!("snapshots/{COMMIT}/{}", names[5]))).unwrap();
    assert!(
        setup.obtain("owner/tiny:Q8_0").unwrap().with_file_name("tiny-Q8_0-00002-of-00002.gguf").exists()
    );

    fs::remove_dir_all(setup.cached("")).unwrap();
    for (id, phrase) in [
        ("owner/tiny", "owner/tiny:TAG, where TAG is one of BF16, F16, Q2_K, Q4_K_M, Q8_0"),
        ("owner/tiny:Q3_K", "no GGUF file that ends in Q3_K"),
        ("owner/tiny:Q2_K", "several files"),
        ("owner/tiny:../x", "is not a tag"),
        ("owner/other:Q8_0", "is neither a folder nor a model on"),
        ("llama3.2:3b", "Ollama's own library"),
    ] {
        let error = setup.obtain(id).unwrap_err();
        assert!(error.kind() == Input && error.to_string().contains(phrase), "{id}: {error}");
    }
}

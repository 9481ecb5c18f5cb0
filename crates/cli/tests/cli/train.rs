use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Anekit, Fixture, anekit, copy_folder};

const CHECKPOINT: &str = "checkpoint.safetensors";
const WEIGHTS: &str = "model.safetensors";

fn fixture(name: &str) -> PathBuf {
    crate::support::fixture("checkpoints").join(name)
}

/// A run of a very small model, in a scratch folder.
pub struct Run {
    pub scratch: TempDir,
    pub model: PathBuf,
    pub data: PathBuf,
}

impl Run {
    pub fn new() -> Self {
        Self {
            scratch: tempfile::tempdir().unwrap(),
            model: fixture("config.json"),
            data: fixture("data.txt"),
        }
    }

    pub fn with_data(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        let data = self.scratch.path().join(name);
        fs::write(&data, content).unwrap();
        Self { data, ..self }
    }

    pub fn out(&self) -> PathBuf {
        self.scratch.path().join("run")
    }

    pub fn on(&self, device: &str, flags: &str) -> Anekit {
        let command = anekit("train --device").arg(device).words(flags).model(&self.model);
        command.arg("--data").arg(&self.data).arg("--out").arg(self.out())
    }

    pub fn train(&self, flags: &str) -> Anekit {
        self.on("cpu", flags)
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let read =
            |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        fs::read_dir(self.out()).unwrap().flatten().map(read).collect()
    }

    pub fn metrics(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.out().join("metrics.jsonl")).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    pub fn losses(&self) -> Vec<(u64, f64)> {
        self.metrics().iter().map(|line| (line["step"].as_u64().unwrap(), number(&line["loss"]))).collect()
    }

    /// Starts the run, and returns when it has reached a step or ended.
    pub fn reach(&self, flags: &str, step: usize) -> Child {
        self.reach_with(self.train(flags), step)
    }

    fn reach_with(&self, command: Anekit, step: usize) -> Child {
        let mut child = command.spawn();
        while self.metrics().len() < step && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        child
    }

    #[track_caller]
    fn assert_equals(&self, unbroken: &Self) {
        let ours = self.files();
        let theirs = unbroken.files();
        assert_eq!(ours.keys().collect::<Vec<_>>(), theirs.keys().collect::<Vec<_>>());
        assert_eq!(self.losses(), unbroken.losses());
        assert!(ours[WEIGHTS] == theirs[WEIGHTS], "the weights differ");
    }
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn signal(child: &Child, name: &str) {
    let kill = Command::new("sh").arg("-c").arg(format!("kill -{name} {}", child.id())).status();
    assert!(kill.unwrap().success());
}

fn finished(flags: &str) -> Run {
    let run = Run::new();
    run.train(flags).exits(0);
    run
}

#[test]
fn a_new_model_learns_and_can_be_loaded() {
    let run = Run::new();
    let result = run.train("--steps 60 --seq 16 --batch 4 --accumulate 2 --lr 0.02 --validation 0.2").json();
    assert_eq!((&result["steps"], &result["tokens_per_step"]), (&60.into(), &128.into()));
    assert!((number(&result["first_loss"]) - 260f64.ln()).abs() < 0.1, "{result}");
    assert!(number(&result["last_loss"]) < 3.0 && number(&result["validation_loss"]) < 3.0, "{result}");
    let metrics = run.metrics();
    assert_eq!(metrics.len(), 60);
    assert!((number(&metrics[59]["validation_loss"]) - number(&result["validation_loss"])).abs() < 1e-6);
    assert!(number(&metrics[0]["learning_rate"]) < number(&metrics[6]["learning_rate"]));
    assert!(String::from_utf8_lossy(&run.files()["loss.svg"]).contains("<polyline"));
    let score = anekit("perplexity --device cpu").arg(&run.data).model(run.out()).json();
    assert!(number(&score["perplexity"]).ln() < 3.0);
}

#[test]
fn the_validation_loss_is_the_perplexity_of_the_held_out_text() {
    let llama = Fixture::named("llama").folder;
    let run = Run { model: llama.clone(), ..Run::new() }
        .with_data("data.txt", "a".repeat(60) + "THE HELD-OUT QUARTER");
    let result = run.train("--steps 1 --seq 32 --batch 2 --validation 0.25").json();
    let score =
        anekit("perplexity /dev/stdin --device cpu").model(llama).stdin("THE HELD-OUT QUARTER").json();
    assert!((number(&result["first_validation_loss"]) - number(&score["perplexity"]).ln()).abs() < 1e-3);
}

#[test]
fn lora_learns_conversations_and_resumes() {
    let line =
        r#"{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]}"#;
    let start = || {
        Run { model: Fixture::named("llama").folder, ..Run::new() }
            .with_data("a.jsonl", format!("{line}\n").repeat(30))
    };
    let run = start();
    let result = run.train("--lora 4 --steps 20 --seq 32 --lr 0.01").json();
    assert!(number(&result["validation_loss"]) < number(&result["first_validation_loss"]) - 0.1, "{result}");
    let files = run.files();
    assert!(!files.contains_key(WEIGHTS));
    fs::remove_file(run.out().join("adapter_model.safetensors")).unwrap();
    run.train("--resume").exits(0);
    assert!(run.files() == files);
}

#[test]
fn sim_follows_cpu() {
    let flags = "--steps 5 --seq 32 --batch 1 --placement engine";
    let run = Run::new();
    let result = run.on("sim", flags).json();
    assert!(
        result["compiles"].as_u64().unwrap() > 0 && number(&result["engine_mac_fraction"]) > 0.5,
        "{result}"
    );
    for (sim, cpu) in run.losses().iter().zip(finished(flags).losses()) {
        assert!((sim.1 - cpu.1).abs() < 0.02, "{sim:?} on sim, {cpu:?} on cpu");
    }
}

#[test]
fn a_dry_run_needs_no_data_and_writes_nothing() {
    let run = Run::new();
    let dry = |flags| anekit("train --model tiny --dry-run --device sim --placement engine").words(flags);
    let result = dry("--out run").within(&run.scratch).json();
    assert_eq!((&result["steps"], &result["first_loss"]), (&0.into(), &Value::Null));
    assert!(number(&result["dispatches_per_step"]) > 0.0);
    assert_eq!(
        number(&dry("--accumulate 3").json()["dispatches_per_step"]),
        3.0 * number(&result["dispatches_per_step"])
    );
    assert!(!run.out().exists());

    let flags = "--steps 1 --seq 32 --batch 1 --placement engine";
    let [planned, done] = ["--dry-run", ""].map(|dry_run| run.on("sim", flags).words(dry_run).json());
    for field in
        ["compiles", "dispatches_per_step", "host_bytes_per_step", "engine_mac_fraction", "parameters"]
    {
        assert_eq!(planned[field], done[field], "{field}");
    }
}

#[test]
fn killed_runs_resume_to_the_same_bits() {
    let flags = "--steps 40 --save-every 3 --resume";
    let run = Run::new();
    // A step's line is written just before its checkpoint, and the last one before the model.
    for step in [0, 1, 3, 9, 14, 27, 40] {
        let mut child = run.reach(flags, step);
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    fs::write(run.out().join(".anekit-partial"), "half a checkpoint").unwrap();
    let metrics = run.out().join("metrics.jsonl");
    fs::write(&metrics, fs::read_to_string(&metrics).unwrap() + "{\"step\":4").unwrap();
    run.train(flags).words("--threads 1").exits(0);
    run.assert_equals(&finished("--steps 40"));
}

#[test]
fn ctrl_c_saves_and_a_second_process_is_kept_out() {
    let run = Run::new();
    let mut child = run.reach("--steps 1000000 --save-every 1000000", 2);
    let second = std::panic::catch_unwind(|| run.train("--overwrite").fails(2, &["another process"]));
    signal(&child, "INT");
    assert_eq!(child.wait().unwrap().code(), Some(130));
    second.unwrap();
    let before = run.losses();
    let printed = run.train(&format!("--resume --steps {}", before.len() + 1)).exits(0);
    assert!(printed.stderr.contains(&format!("resuming after step {}", before.len())), "{}", printed.stderr);
    assert_eq!(run.losses()[..before.len()], before);
}

#[test]
fn a_lost_terminal_saves_unless_the_run_is_under_nohup() {
    let flags = "--steps 1000000 --save-every 1000000";
    let run = Run::new();
    let mut child = run.reach_with(run.train(flags).hearing_hangups(), 2);
    signal(&child, "HUP");
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(run.files().contains_key(CHECKPOINT));

    let run = Run::new();
    let mut child = run.reach_with(run.train(flags).after("trap '' HUP"), 2);
    signal(&child, "HUP");
    let later = run.metrics().len() + 5;
    while run.metrics().len() < later {
        assert!(child.try_wait().unwrap().is_none());
    }
    child.kill().and_then(|()| child.wait()).unwrap();
}

#[test]
fn a_failed_write_leaves_the_last_checkpoint() {
    let run = finished("--steps 2");
    let before = run.files();
    let printed = run.train("--resume --steps 4").with_file_limit(16).exits(3);
    assert!(printed.stderr.contains(CHECKPOINT) && printed.stderr.contains("--resume"), "{}", printed.stderr);
    assert!(run.files()[CHECKPOINT] == before[CHECKPOINT] && run.files().len() == before.len());
    assert_eq!(run.train("--resume --steps 4").json()["steps"], 4);
    assert_eq!(run.metrics().len(), 4);
}

#[test]
fn a_version_1_checkpoint_resumes() {
    let run = Run::new();
    fs::create_dir(run.out()).unwrap();
    fs::copy(fixture("v1").join(CHECKPOINT), run.out().join(CHECKPOINT)).unwrap();
    run.train("--resume --steps 25").exits(0);
    let expected: Vec<f64> =
        serde_json::from_slice(&fs::read(fixture("v1/next_losses.json")).unwrap()).unwrap();
    assert_eq!(run.losses().iter().map(|line| line.0).collect::<Vec<_>>(), [21, 22, 23, 24, 25]);
    for ((_, loss), expected) in run.losses().into_iter().zip(expected) {
        assert!((loss - expected).abs() < 1e-3, "{loss}, not {expected}");
    }
}

/// The fixture's data has CR for LF, which its run read as it was.
#[test]
fn a_run_that_tokenized_otherwise_resumes_on_its_own_tokens() {
    let text = fs::read_to_string(fixture("data.txt")).unwrap();
    let run = Run::new().with_data("data.txt", &text);
    copy_folder(&fixture("v1-older-tokens"), &run.out());
    run.train("--resume").fails(2, &["other data"]);
    let run = run.with_data("data.txt", text.replace('\n', "\r"));
    for steps in [4, 5] {
        run.train(&format!("--resume --steps {steps}")).exits(0);
        assert_eq!(run.metrics().len(), steps);
    }
}

#[test]
fn a_strangers_folder_is_never_taken_for_a_run() {
    let theirs = ["{\"step\": 1, \"loss\": 2.0, \"ms\": 3.0}\n", ""];
    for (marker, content) in
        [("metrics.jsonl", theirs[0]), ("metrics.jsonl", theirs[1]), (CHECKPOINT, theirs[0])]
    {
        let run = Run::new();
        fs::create_dir(run.out()).unwrap();
        for (name, content) in [(marker, content), ("config.json", "{}"), (WEIGHTS, "theirs")] {
            fs::write(run.out().join(name), content).unwrap();
        }
        let before = run.files();
        for flag in ["--resume", "--overwrite", ""] {
            run.train(flag).fails(2, &["not a training run"]);
        }
        assert!(run.files() == before);
    }
}

#[test]
fn a_run_is_known_by_a_version_1_manifest_or_without_any() {
    for manifest in [Some(fs::read(fixture("v1/anekit-run.json")).unwrap()), None] {
        let run = finished("--steps 3");
        fs::remove_file(run.out().join("anekit-run.json")).unwrap();
        manifest.inspect(|manifest| fs::write(run.out().join("anekit-run.json"), manifest).unwrap());
        run.train("--steps 2").fails(2, &["already holds a run"]);
        run.train("--steps 2 --overwrite").exits(0);
        run.assert_equals(&finished("--steps 2"));
    }
}

#[test]
fn an_overwritten_run_stays_until_its_successor_has_saved() {
    let run = finished("--steps 3");
    let before = run.files();
    let printed = run.train("--overwrite --steps 50 --warmup 1 --lr 1000").exits(2);
    assert!(
        printed.stderr.contains("diverged") && printed.stderr.contains("as it was"),
        "{}",
        printed.stderr
    );
    run.train("--overwrite --steps 2").with_file_limit(16).exits(3);
    assert!(run.files() == before);

    // An adapter has no use for the model's files, and a config of the user's is not in its way.
    let run = Run { model: Fixture::named("llama").folder, ..run };
    run.train("--overwrite --steps 1 --seq 8 --lora 2").exits(0);
    assert!(!run.files().contains_key(WEIGHTS) && run.metrics().len() == 1);
    fs::write(run.out().join("config.json"), "mine").unwrap();
    run.train("--overwrite --steps 1 --seq 8 --lora 2").exits(0);
    run.train("--overwrite --steps 1 --seq 8").fails(2, &["config.json", "did not write"]);
    assert_eq!(run.files()["config.json"], b"mine");
}

#[test]
fn a_folder_may_have_the_name_of_its_preset() {
    let run = Run::new();
    for _ in 0..2 {
        let command =
            anekit("train --model tiny --out tiny --resume --steps 1 --seq 8 --batch 1 --device cpu");
        command.arg("--data").arg(&run.data).within(&run.scratch).exits(0);
    }
}

#[test]
fn a_run_is_only_replaced_when_asked() {
    let run = finished("--steps 3");
    fs::write(run.out().join("notes.txt"), "mine").unwrap();
    let before = run.files();
    run.train("--steps 2").fails(2, &["--resume", "--overwrite"]);
    run.train("--overwrite --seq 65").fails(2, &["at most 64"]);
    let onto_itself = Run { model: run.out(), ..run };
    onto_itself.train("--overwrite").fails(2, &["another --out"]);
    let run = Run { model: fixture("config.json"), ..onto_itself };
    assert!(run.files() == before);
    run.train("--steps 2 --overwrite").exits(0);
    assert_eq!((run.metrics().len(), &run.files()["notes.txt"][..]), (2, &b"mine"[..]));

    fs::remove_file(run.out().join(CHECKPOINT)).unwrap();
    run.train("--resume").fails(2, &["holds a model but no"]);
    fs::remove_file(run.out().join("metrics.jsonl")).unwrap();
    run.train("--overwrite").fails(2, &["not a training run"]);
}

#[test]
fn resuming_with_anything_else_is_refused() {
    let run = finished("--steps 3 --lr 0.01");
    let before = run.files();
    run.train("--resume --lr 0.02").fails(2, &["--lr 0.01, not 0.02"]);
    run.train("--resume --seed 1").fails(2, &["--seed 0, not 1"]);
    run.train("--resume --steps 2").fails(2, &["already done 3 steps"]);
    let run = run.with_data("other.txt", "other text ".repeat(20));
    run.train("--resume").fails(2, &["other data"]);
    let run = Run { model: "tiny".into(), ..run };
    run.train("--resume").fails(2, &["another model"]);
    assert!(run.files() == before);

    let mut flipped = before[CHECKPOINT].clone();
    *flipped.last_mut().unwrap() ^= 1;
    let version = before[CHECKPOINT].windows(13).position(|bytes| bytes == br#""version":"2""#).unwrap();
    let mut newer = before[CHECKPOINT].clone();
    newer[version + 11] = b'9';
    for (bytes, phrase) in
        [(&flipped[..], "checksum"), (&flipped[..999], "damaged"), (&newer, "upgrade anekit")]
    {
        fs::write(run.out().join(CHECKPOINT), bytes).unwrap();
        run.train("--resume").fails(2, &[CHECKPOINT, phrase]);
    }
}

#[test]
fn a_diverging_run_saves_nothing_of_it() {
    let run = Run::new();
    let printed = run.train("--steps 50 --warmup 50 --lr 20 --save-every 1").exits(2);
    assert!(printed.stderr.contains("diverged") && printed.stderr.contains("--lr"), "{}", printed.stderr);
    let kept = run.train(&format!("--resume --steps {}", run.metrics().len())).json();
    assert!(number(&kept["validation_loss"]) < 3.0 * number(&kept["first_loss"]).max(260f64.ln()), "{kept}");
}

#[test]
fn bad_data_is_refused_before_anything_is_written() {
    let cases: [(&str, &[u8], &str); 12] = [
        ("a.txt", b"", "is empty"),
        ("a.jsonl", b"\xEF\xBB\xBF\r\n", "is empty"),
        ("a.txt", b"short", "shorter than a sequence"),
        ("a.txt", b"one\ncaf\xe9\n", "line 2 is not valid UTF-8"),
        ("a.jsonl", b"{\"text\": \"a\"}\n\n{\"text\": \n", "line 3: not valid JSON"),
        ("a.txt", b"one\nt\0w\0o\0", "line 2 holds a NUL"),
        ("a.json", b"[{\"text\": \"a\"}, 7]", "row 2: write an object"),
        ("a.json", b"[{\"text\": \"a\"},\n{", "line 2 column 1"),
        ("a.json", b"[]", "is empty"),
        ("a.jsonl", b"{\"prompt\": \"a\"}", "line 1: write an object"),
        ("a.jsonl", b"{\"messages\": [{\"role\": \"user\"}]}", "`content`"),
        (
            "a.jsonl",
            b"{\"messages\": [{\"role\": \"a\", \"content\": \"\", \"tool_calls\": 7}]}",
            "tool_calls",
        ),
    ];
    for (name, content, phrase) in cases {
        let run = Run::new().with_data(name, content);
        run.train("").fails(2, &[name, phrase]);
        assert!(!run.out().exists());
    }
}

#[test]
fn bad_settings_are_refused() {
    let run = Run::new();
    for flags in [
        "--steps 0",
        "--batch 0",
        "--lr nan",
        "--lr -1",
        "--validation 1",
        "--lora 4",
        "--context 8",
        "--weights fp16",
    ] {
        run.train(flags).fails(2, &[flags.split(' ').next().unwrap()]);
    }
    let config = fs::read_to_string(&run.model).unwrap().replace("260", "100");
    let narrow = Run { model: run.scratch.path().join("config.json"), ..Run::new() };
    fs::write(&narrow.model, config).unwrap();
    narrow.train("").fails(2, &["vocabulary is 100", "--tokenizer"]);
}

//! Training on conversations: their files, epochs, and resuming. Conformance tests compare the losses with PEFT's.

use std::fs;

use serde_json::{Value, json};

use crate::support::{copy_folder, fixture};
use crate::train::{Run, number};

const ADAPTER: &str = "adapter_model.safetensors";
/// Every setting that version 2 of the checkpoint added.
const NEWER_FLAGS: &str = "--lora 2 --lora-alpha 3 --rslora --lora-modules q_proj,down_proj --lora-layers 1 \
                           --weights int8 --seq 64 --batch 1 --accumulate 2 --lr 0.01";

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

/// Rows whose prompts have 1 to 9 letters.
fn prompts(count: usize) -> String {
    lines((0..count).map(|row| json!({"prompt": "a".repeat(1 + row % 9), "completion": row.to_string()})))
}

fn chat(question: &str, answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

fn on_llama(rows: impl AsRef<[u8]>) -> Run {
    Run { model: fixture("models/llama"), ..Run::new() }.with_data("rows.jsonl", rows)
}

#[track_caller]
fn assert_notes(run: &Run, flags: &str, phrases: &[&str]) {
    let notes = run.train("--lora 1 --steps 1 --overwrite").words(flags).exits(0).stderr;
    assert!(phrases.iter().all(|phrase| notes.contains(phrase)), "{notes}");
}

#[test]
fn the_loss_on_answers_is_recommended_until_a_loss_is_chosen() {
    let run = on_llama(lines(vec![chat("Hello", "Hi"); 4]));
    assert_notes(&run, "--seq 32", &["--loss answers"]);
    let notes = run.train("--lora 1 --steps 1 --seq 32 --overwrite --loss all").exits(0).stderr;
    assert!(!notes.contains("--loss"), "{notes}");
    assert_notes(&on_llama(prompts(40)), "--seq 32", &["the answers of 38 conversations, with 2 held out"]);
}

#[test]
fn rows_that_cannot_be_learnt_are_named() {
    let unanswered = json!({"messages": [{"role": "user", "content": "Hello"}]});
    let run = on_llama(lines([chat("a", "b"), chat(&"a".repeat(50), "b"), unanswered.clone()]));
    // The second row has 51 letters and 20 tokens of the template, of which the last is only a target.
    let phrases = ["no answer: 1, from row 3", "32 tokens: 1, from row 2", "--seq 70", "answers of 1 conv"];
    assert_notes(&run, "--loss answers --seq 32", &phrases);
    assert_notes(&run, "--loss answers --seq 70", &["answers of 2 conv"]);
    run.train("--loss answers --seq 8 --overwrite").fails(2, &["every conversation", "--seq 70"]);
    on_llama(lines([unanswered])).train("--loss answers").fails(2, &["no row", "--loss all"]);
}

#[test]
fn bad_chat_data_is_refused_before_anything_is_written() {
    let answer = |fields: Value| json!({"prompt": "a", "completion": [fields]});
    let call = json!([{"function": {"name": "f", "arguments": "{"}}]);
    let cases = [
        (vec![json!({"prompt": "a", "completion": 7})], "line 1: `completion` must be a string"),
        (vec![json!({"prompt": "a", "completion": "b", "tools": ["f"]})], "a tool must have"),
        (vec![answer(json!({"role": "assistant", "tool_calls": call}))], "must be a JSON object"),
        (vec![answer(json!({"role": "assistant", "content": "b", "weight": 2}))], "0 or 1"),
        (vec![answer(json!({"role": "assistant", "content": "b", "audio": 1}))], "\"audio\""),
        (vec![chat("a", "b"), json!({"prompt": "a", "completion": "b"})], "line 2: this row has a `prompt`"),
        (vec![json!({"prompt": "a", "completion": "b"}), json!({"text": "a"})], "line 2: a row of `text`"),
    ];
    for (rows, phrase) in cases {
        let run = on_llama(lines(rows));
        run.train("").fails(2, &[phrase]);
        assert!(!run.out().exists());
    }
    Run::new().train("--loss answers").fails(2, &["plain text", "--loss all"]);
}

#[test]
fn a_folder_holds_the_training_and_the_validation_rows() {
    let run = Run::new();
    let folder = run.scratch.path().to_path_buf();
    let run = Run { model: fixture("models/llama"), data: folder.clone(), ..run };
    run.train("").fails(2, &["without a train.jsonl"]);
    fs::write(folder.join("train.jsonl"), prompts(30)).unwrap();
    fs::write(folder.join("valid.jsonl"), prompts(3)).unwrap();
    assert_notes(&run, "--seq 32", &["30 conversations, with 3 held out"]);
    run.train("--overwrite --validation 0.1").fails(2, &["valid.jsonl", "drop --validation"]);
    fs::write(folder.join("valid.jsonl"), prompts(4)).unwrap();
    run.train("--resume").fails(2, &["other held-out data"]);
}

#[test]
fn epochs_decide_the_last_step_unless_the_steps_end_first() {
    // Each of the ten conversations takes more than half of a sequence, so an epoch has steps of 4, 4 and 2.
    let run = on_llama(prompts(10));
    let steps = |run: &Run, flags: &str| {
        run.train("--seq 32 --batch 2 --validation 0").words(flags).json()["steps"].clone()
    };
    assert_eq!(steps(&run, "--lora 1 --accumulate 2 --epochs 2"), 6);
    assert_eq!(steps(&run, "--resume --epochs 3"), 9);
    assert_eq!(steps(&run, "--resume --epochs 9 --steps 10"), 10);
    assert_eq!(steps(&run, "--resume --epochs 4 --steps 100"), 12);

    // The 199 tokens that follow another make seven sequences.
    let text = Run::new().with_data("data.txt", "ab".repeat(100));
    assert_eq!(steps(&text, "--epochs 2"), 8);
    assert_eq!(steps(&text, "--overwrite --steps 1"), 1);
    text.train("--resume --epochs 2").fails(2, &["started without --epochs"]);
}

#[test]
fn a_killed_run_on_answers_resumes_to_the_same_bits() {
    let flags = format!("{NEWER_FLAGS} --epochs 4 --save-every 3 --resume");
    let run = on_llama(prompts(21));
    for step in [1, 4, 10] {
        let mut child = run.reach(&flags, step);
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    for (other, phrase) in [
        ("--loss all", "--loss answers, not all"),
        ("--lora-alpha 4", "--lora-alpha 3, not 4"),
        ("--lora-layers 0-1", "--lora-layers 1, not 0,1"),
        ("--lora-modules q_proj", "down_proj,q_proj, not q_proj"),
        ("--weights int4", "--weights int8, not int4"),
    ] {
        run.train("--resume").words(other).fails(2, &[phrase]);
    }
    run.train("--resume --threads 1").exits(0);
    let unbroken = on_llama(prompts(21));
    unbroken.train(&flags).exits(0);
    assert_eq!(run.losses(), unbroken.losses());
    assert!(run.files()[ADAPTER] == unbroken.files()[ADAPTER]);
}

#[test]
fn a_template_that_writes_the_time_does_not_keep_a_run_from_resuming() {
    let run = on_llama(prompts(4));
    let run = Run { model: run.scratch.path().join("model"), ..run };
    copy_folder(&fixture("models/llama"), &run.model);
    let template = run.model.join("chat_template.jinja");
    fs::write(
        &template,
        format!("{{{{ strftime_now('%S.%f') }}}}{}", fs::read_to_string(&template).unwrap()),
    )
    .unwrap();
    run.train("--lora 1 --seq 64 --steps 1").exits(0);
    assert_eq!(run.train("--resume --steps 2").json()["steps"], 2);
}

/// Version 1's run ignored the tools in its rows, and must go on doing so. Each fixture has the losses with which the
/// release that wrote it went on.
#[test]
fn stored_runs_on_conversations_resume() {
    for name in ["v1-chat", "v2-answers"] {
        let run = on_llama(fs::read(fixture("checkpoints/chats.jsonl")).unwrap());
        copy_folder(&fixture("checkpoints").join(name), &run.out());
        run.train("--resume --steps 8").exits(0);
        let expected: Vec<f64> = serde_json::from_slice(&run.files()["next_losses.json"]).unwrap();
        assert_eq!(run.losses().len(), expected.len());
        for ((_, loss), expected) in run.losses().into_iter().zip(expected) {
            assert!((loss - expected).abs() < 1e-3, "{name}: {loss}, not {expected}");
        }
    }
}

#[test]
fn sim_follows_cpu_on_packed_conversations() {
    let flags = "--lora 4 --steps 6 --seq 64 --batch 2 --lr 0.01 --placement engine";
    let on_cpu = on_llama(prompts(30));
    on_cpu.train(flags).exits(0);
    let on_sim = on_llama(prompts(30));
    let result = on_sim.on("sim", flags).json();
    assert_eq!(number(&result["engine_mac_fraction"]), 1.0);
    for ((_, ours), (_, exact)) in on_sim.losses().into_iter().zip(on_cpu.losses()) {
        assert!((ours / exact - 1.0).abs() < 0.01, "{ours}, not {exact}");
    }
}

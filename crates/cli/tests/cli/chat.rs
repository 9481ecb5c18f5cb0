use serde_json::{Value, json};

use crate::support::{Anekit, Fixture, anekit};

fn llama(command: &str) -> Anekit {
    anekit(command).words("--device cpu --temperature 0 --max-tokens 6").model(Fixture::named("llama").folder)
}

/// What a fresh process answers to a conversation that is spelt out in the fixture's template.
fn answer(turns: &[(&str, &str)]) -> String {
    let history: String =
        turns.iter().map(|(role, text)| format!("<|start|>{role}\n{text}<|end|>\n")).collect();
    let result = llama("generate --raw").arg(history + "<|start|>assistant\n").json();
    result["text"].as_str().unwrap().into()
}

fn transcript(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

#[test]
fn each_answer_sees_the_conversation_so_far() {
    let first = answer(&[("user", "Hello")]);
    let mut turns = vec![("user", "Hello"), ("assistant", &first), ("user", "Why?")];
    let second = answer(&turns);
    assert_ne!(second, answer(&[("user", "Why?")]), "the history must matter for this test to show anything");
    turns.push(("assistant", &second));

    let result = llama("chat").stdin("\u{feff}Hello\r\n\r\nWhy?\r\n").json();
    assert_eq!(result, json!({"messages": transcript(&turns), "device": "cpu"}));
}

#[test]
fn reset_forgets_and_exit_ends() {
    let printed = llama("chat").stdin("Hello\n/reset\nWhy?\n/exit\nUnread\n").exits(0);
    assert_eq!(
        printed.stdout,
        format!("{}\n{}\n", answer(&[("user", "Hello")]), answer(&[("user", "Why?")]))
    );
}

#[test]
fn the_commands_of_a_terminal_are_messages_in_a_pipe() {
    let said = llama("chat").stdin("/save the whales\n").json();
    assert_eq!(said["messages"][0], json!({"role": "user", "content": "/save the whales"}));
}

#[test]
fn a_long_conversation_drops_its_oldest_messages() {
    let printed = llama("chat --context 64 --json").stdin(&"Hello\n".repeat(5)).exits(0);
    assert!(printed.stderr.contains("oldest messages"), "{}", printed.stderr);
    assert_eq!(printed.json()["messages"].as_array().unwrap().len(), 10);
}

#[test]
fn the_model_may_be_the_first_argument() {
    let folder = Fixture::named("llama").folder;
    let by_place = anekit("chat").arg(&folder).words("--device cpu --temperature 0 --max-tokens 6");
    assert_eq!(by_place.stdin("Hello\n").json(), llama("chat").stdin("Hello\n").json());
    for command in ["chat", "serve"] {
        anekit(command).arg(&folder).model(&folder).fails(2, &["[MODEL]", "cannot be used with", "--model"]);
    }
}

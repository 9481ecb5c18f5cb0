use std::fs;

use crate::support::{Anekit, Fixture, anekit};

fn with_schema(command: &str, content: &[u8]) -> (Anekit, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("schema.json");
    fs::write(&file, content).unwrap();
    (anekit(command).words("--device cpu --schema").arg(file).model(Fixture::named("llama").folder), folder)
}

#[test]
fn the_answer_obeys_a_schema_however_its_file_was_saved() {
    let schema = "\u{feff}{\r\n\"const\": \"café\"}\r\n";
    let utf_16: Vec<_> = schema.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [schema.as_bytes(), &utf_16] {
        let (command, _folder) = with_schema("generate Hello", content);
        assert_eq!(command.exits(0).stdout.trim(), "\"café\"");
    }
    let (chat, _folder) = with_schema("chat", schema.as_bytes());
    assert_eq!(chat.stdin("One\nTwo\n").exits(0).stdout.matches("\"café\"").count(), 2);
}

#[test]
fn a_bad_schema_is_named_and_an_answer_that_is_cut_short_has_a_note() {
    let (command, _folder) = with_schema("generate Hello", br#"{"if": {}}"#);
    command.fails(2, &["schema.json", "cannot be enforced", "if"]);
    let (command, _folder) = with_schema("generate Hello --max-tokens 3", br#"{"const": "a long text"}"#);
    assert!(command.exits(0).stderr.contains("stopped after 3 tokens"));
}

use std::fs;

use serde_json::json;

use crate::support::{Fixture, anekit};

#[test]
fn texts_come_from_arguments_or_from_the_lines_of_a_file() {
    let fixture = Fixture::named("../encoders/bert");
    let folder = tempfile::tempdir().unwrap();
    let embed = |words| anekit("embed --device cpu").words(words).model(&fixture.folder).within(&folder);
    let texts: Vec<_> =
        fixture.expected["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
    fs::write(folder.path().join("texts.txt"), format!("\u{feff}{}\r\n", texts.join("\r\n"))).unwrap();

    let printed = embed("--file texts.txt --json").exits(0);
    assert!(printed.stderr.contains("limit of 40 tokens: 1"), "{}", printed.stderr);
    assert_eq!(printed.json()["tokens"], fixture.expected["tokens"]);
    let first = |result: &serde_json::Value| result["embeddings"][0][0].as_f64().unwrap();
    assert!((first(&printed.json()) - first(&fixture.expected)).abs() < 1e-4);

    let line = embed("").arg(texts[0]).exits(0).stdout;
    let numbers: Vec<f64> = line.split_whitespace().map(|number| number.parse().unwrap()).collect();
    assert!(numbers.len() == 16 && (numbers[0] - first(&fixture.expected)).abs() < 1e-4, "{line}");

    assert_eq!(embed("a b --output out.npz").json()["tokens"], json!([3, 3]));
    assert!(folder.path().join("out.npz").is_file());
    fs::write(folder.path().join("texts.txt"), "").unwrap();
    embed("--file texts.txt").fails(2, &["texts.txt is empty"]);
}

#[test]
fn lines_may_end_in_any_way_but_may_not_hold_nuls() {
    let embed = |text| {
        anekit("embed --device cpu --file /dev/stdin")
            .model(crate::support::fixture("encoders/bert"))
            .stdin(text)
    };
    let expected = embed("the cat\na dog\n").json();
    assert_eq!(expected["tokens"].as_array().unwrap().len(), 2);
    for text in ["the cat\ra dog\r", "the cat\r\na dog"] {
        assert_eq!(embed(text).json(), expected);
    }
    assert!(embed("the cat\n \n\n").exits(0).stderr.contains("rows match lines: 2"));
    embed("t\0h\0e\0").fails(2, &["line 1 holds a NUL", "UTF-16"]);
}

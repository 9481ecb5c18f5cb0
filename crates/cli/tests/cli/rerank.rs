use crate::support::{Anekit, Fixture, anekit};

fn cross_encoder() -> Fixture {
    Fixture::named("../encoders/cross-encoder")
}

fn rerank() -> Anekit {
    let fixture = cross_encoder();
    anekit("rerank --device cpu").model(&fixture.folder).arg(fixture.string("query"))
}

#[test]
fn json_keeps_the_order_given_and_lines_are_ranked() {
    let expected = cross_encoder().expected;
    let texts: Vec<String> = serde_json::from_value(expected["texts"].clone()).unwrap();
    let scores: Vec<f32> = serde_json::from_value(expected["scores"].clone()).unwrap();

    let printed = texts.iter().fold(rerank(), Anekit::arg).words("--json").exits(0);
    assert_eq!(printed.stderr, "note: pairs cut at the model's limit of 40 tokens: 2\n");
    assert_eq!(printed.json()["tokens"], expected["tokens"]);
    let found: Vec<f32> = serde_json::from_value(printed.json()["scores"].clone()).unwrap();
    assert!(found.iter().zip(&scores).all(|(x, y)| (x - y).abs() < 1e-4), "{found:?}");

    let mut ranking: Vec<_> = scores.iter().zip(&texts).collect();
    ranking.sort_by(|one, other| other.0.total_cmp(one.0));
    let lines = rerank().words("--file /dev/stdin").stdin(&texts.join("\n")).exits(0).stdout;
    let ranked: Vec<_> = lines.lines().map(|line| line.split_once('\t').unwrap().1).collect();
    assert_eq!(ranked, ranking.iter().map(|(_, text)| *text).collect::<Vec<_>>());
}

#[test]
fn a_text_stays_on_its_line_and_steers_no_terminal() {
    let printed = rerank().arg("a\n\u{1b}[2Jb").exits(0).stdout;
    assert!(printed.ends_with("\ta\\u000a\\u001b[2Jb\n"), "{printed:?}");
}

#[test]
fn embed_says_when_it_drops_a_head() {
    let notes = |name| anekit("embed hello --device cpu").model(Fixture::named(name).folder).exits(0).stderr;
    let note = notes("../encoders/cross-encoder");
    assert!(note.contains("scoring head") && note.contains("rerank"), "{note}");
    assert_eq!(notes("../encoders/bert"), "");
}

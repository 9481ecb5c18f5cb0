use crate::support::{Anekit, Fixture, anekit};

fn generate(words: &str) -> Anekit {
    anekit("generate Hello").words(words).model(Fixture::named("llama").folder)
}

#[test]
fn a_bad_flag_is_named_with_what_it_takes() {
    generate("--device gpu").fails(2, &["--device", "auto, ane, sim, cpu"]);
    for (words, advice) in [
        ("--chip m9", "m1 to m6"),
        ("--threads 0", "from 1"),
        ("--context 0", "at least 1"),
        ("--layers-per-program 0", "at least 1"),
        ("--temperature -1", "0 or more"),
        ("--top-p 2", "from 0 to 1"),
        ("--max-tokens many", "invalid value"),
        ("--shape x", "tokens=1x128"),
        ("--shape x=1x2", "does not apply to a language model"),
        ("--raw --system Hush", "cannot be used with"),
        ("--colour", "unexpected argument"),
    ] {
        let flag = words.split(' ').next().unwrap();
        generate(words).words("--device cpu").fails(2, &[flag, advice]);
    }
}

#[test]
#[cfg(all(target_os = "linux", not(ane_standin)))]
fn without_an_engine_ane_fails_and_auto_uses_the_cpu() {
    generate("--device ane").fails(3, &["needs an Apple silicon Mac", "--device cpu"]);
    let printed = generate("--max-tokens 1 --json").exits(0);
    assert!(printed.stderr.starts_with("note: using cpu: the Neural Engine needs"), "{}", printed.stderr);
    assert_eq!(printed.json()["device"], "cpu");
}

#![cfg(ane_standin)]
//! The whole `ane` path: the real binding on the stand-in framework. `scripts/check-standin` runs it.

#[expect(dead_code, reason = "the other test binary uses the rest")]
mod support;

use std::collections::BTreeSet;

use support::{Anekit, Fixture, anekit};

/// Each fault that leaves no way to use the engine, and what a message about it must say.
const FAULTS: [(&[(&str, &str)], &str); 20] = [
    (&[(FAULT, "no-engine")], "virtual machine"),
    (&[(FAULT, "no-runtime")], "class _ANEInMemoryModel is missing"),
    (&[(FAULT, "code-22")], "code 22"),
    (&[(FAULT, "no-resources")], "code 54"),
    (&[(FAULT, "no-resources"), MACOS_15], "too many or too large programs"),
    (&[(FAULT, "no-memory")], "no memory left"),
    (&[(FAULT, "compiler-crash")], "compiler crashed"),
    (&[(FAULT, "hung-compile"), ("ANEKIT_TIMEOUT", "2")], "did not answer within"),
    (&[(FAULT, "hung-evaluate"), ("ANEKIT_TIMEOUT", "2")], "did not answer within"),
    (&[(FAULT, "evaluate-fails")], "status=0x1d"),
    (&[(FAULT, "silent-failure")], "without giving an error"),
    (&[(FAULT, "exception")], "raised an exception"),
    (&[(FAULT, "reject-compile")], "caused by: InvalidMILProgram"),
    (&[("TMPDIR", "/missing/folder")], "writable temporary folder"),
    (&[(FAULT, "wrong-result")], "failed its self-check"),
    (&[(FAULT, "swapped-ports")], "failed its self-check"),
    (&[(FAULT, "skewed-rows")], "failed its self-check"),
    (&[(FAULT, "wrong-result"), PAST_THE_SELF_CHECK], "first-run check"),
    (&[(FAULT, "swapped-ports"), PAST_THE_SELF_CHECK], "first-run check"),
    (&[(FAULT, "skewed-rows"), PAST_THE_SELF_CHECK], "first-run check"),
];
const FAULT: &str = "STANDIN_FAULT";
const MACOS_15: (&str, &str) = ("STANDIN_MACOS", "15");
const PAST_THE_SELF_CHECK: (&str, &str) = ("STANDIN_SPARE", "1");

/// A Mac of its own: with Apple's cache, ours, and a temporary folder.
struct Mac(tempfile::TempDir);

impl Mac {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn run(&self, command: Anekit, variables: &[(&str, &str)]) -> Anekit {
        let command = ["STANDIN_STATE", "ANEKIT_CACHE_DIR", "TMPDIR"]
            .iter()
            .fold(command, |command, name| command.env(name, self.0.path()));
        variables.iter().fold(command, |command, (name, value)| command.env(name, value))
    }

    fn generate(&self, variables: &[(&str, &str)]) -> Anekit {
        self.run(greedy(&Fixture::named("llama")), variables)
    }

    /// The time of each compile that ended this way.
    fn compiles(&self, outcome: &str) -> Vec<f64> {
        let log = std::fs::read_to_string(self.0.path().join("compiles")).unwrap();
        log.lines().filter_map(|line| line.strip_prefix(outcome)?.trim().parse().ok()).collect()
    }

    /// The text of each program in Apple's cache, sorted.
    fn compiled_programs(&self) -> Vec<String> {
        let files = std::fs::read_dir(self.0.path()).unwrap().flatten();
        let texts = files.filter_map(|file| std::fs::read_to_string(file.path()).ok());
        let mut programs: Vec<_> = texts.filter(|text| text.starts_with("program(")).collect();
        programs.sort();
        programs
    }

    /// How many entries of a kind our cache holds.
    fn cached(&self, kind: &str) -> usize {
        let listing = self.run(anekit("cache list"), &[]).json();
        listing["entries"].as_array().unwrap().iter().filter(|entry| entry["kind"] == kind).count()
    }

    fn staged(&self) -> usize {
        let list = |folder| std::fs::read_dir(self.0.path().join(folder)).into_iter().flatten().flatten();
        list("standin").count()
            + list("").filter(|entry| entry.file_name().to_string_lossy().starts_with("anekit-")).count()
    }
}

fn greedy(fixture: &Fixture) -> Anekit {
    fixture.greedy().model(&fixture.folder).words("--placement engine")
}

/// Expects the right tokens from `device`, and returns the notes.
#[track_caller]
fn assert_runs_on(device: &str, command: Anekit) -> String {
    let printed = command.arg("--json").exits(0);
    assert_eq!(printed.json()["device"], device, "{}", printed.stderr);
    assert_eq!(printed.json()["tokens"], Fixture::named("llama").expected["greedy"]);
    printed.stderr
}

#[test]
fn ane_equals_sim_across_prefill_chunks_and_programs() {
    for name in ["llama", "mistral", "gpt2"] {
        let fixture = Fixture::named(name);
        let on = |device, command| {
            anekit(command)
                .words("--placement engine --layers-per-program 1 --chip m4 --device")
                .arg(device)
                .model(&fixture.folder)
                .stdin(fixture.string("text"))
                .json()
        };
        let generate = "generate --raw --temperature 0 --ignore-eos --max-tokens 16";
        let ane = on("ane", generate);
        let sim = on("sim", generate);
        assert!(ane["prompt_tokens"].as_array().unwrap().len() > 64, "one chunk would hold the prompt");
        assert_eq!(ane["tokens"].as_array().unwrap().len(), 16);
        assert_eq!(ane["tokens"], sim["tokens"], "{name}");

        // The stand-in evaluates through the simulator, so any difference at all is the binding's.
        let score = "perplexity /dev/stdin";
        assert_eq!(on("ane", score)["logprobs"], on("sim", score)["logprobs"], "{name}");
    }
}

#[test]
fn a_chip_with_the_published_errors_passes_its_first_run() {
    for name in ["llama", "gpt2", "qwen3"] {
        let printed = Mac::new().run(greedy(&Fixture::named(name)), &[(FAULT, "noisy")]).exits(0);
        assert!(
            printed.stderr.contains("using ane") && !printed.stderr.contains("cpu"),
            "{}",
            printed.stderr
        );
    }
}

#[test]
fn auto_says_why_it_leaves_a_faulty_engine_and_a_named_one_fails() {
    for (variables, reason) in FAULTS {
        let mac = Mac::new();
        let notes = assert_runs_on("cpu", mac.generate(variables));
        assert!(notes.contains("using cpu") && notes.contains(reason), "{notes}");
        // A note about trying separate programs may come first.
        let printed = mac.generate(variables).words("--device ane").exits(3);
        let (before, error) = printed.stderr.split_once("error: ").unwrap();
        assert!(before.is_empty() || before.starts_with("note: using separate programs"), "{before}");
        assert!(!error.contains("error: "), "{error}");
        assert!(error.contains(reason) && error.contains("--device cpu"), "{error}");
        assert_eq!(printed.stdout, "");
    }
}

#[test]
fn the_self_check_holds_only_convolution_and_addition() {
    let mac = Mac::new();
    assert_eq!(mac.run(anekit("doctor --classes"), &[]).json()["ane_available"], true);
    let [text] = &mac.compiled_programs()[..] else { panic!("one program was expected") };
    let calls = text.lines().filter(|line| line.ends_with(';'));
    let kinds = calls.filter_map(|line| line.split_once(" = ")?.1.split('(').next());
    assert_eq!(BTreeSet::from_iter(kinds), ["add", "const", "conv"].into(), "{text}");
    assert!(text.contains("BLOBFILE"), "{text}");
}

#[test]
fn a_verdict_lasts_as_long_as_the_os_build() {
    let mac = Mac::new();
    assert_runs_on("cpu", mac.generate(&[(FAULT, "skewed-rows"), PAST_THE_SELF_CHECK]));
    assert!(assert_runs_on("cpu", mac.generate(&[])).contains("in an earlier run"));
    assert_runs_on("ane", mac.generate(&[("STANDIN_BUILD", "25A1")]));
}

#[test]
fn a_first_run_must_fail_twice_to_be_stored() {
    let glitches = |times| [(FAULT, "glitch"), PAST_THE_SELF_CHECK, ("STANDIN_TIMES", times)];
    let mac = Mac::new();
    assert!(assert_runs_on("ane", mac.generate(&glitches("1"))).contains("once and then passed"));
    let verdicts = mac.cached("verdict");
    assert_runs_on("ane", mac.generate(&[]));
    assert_eq!(mac.cached("verdict"), verdicts + 1, "the doubtful program is checked again");

    let mac = Mac::new();
    assert!(assert_runs_on("ane", mac.generate(&glitches("2"))).contains("using separate programs"));
    assert!(assert_runs_on("ane", mac.generate(&[])).contains("in an earlier run"));

    // The separate programs fail twice too.
    let mac = Mac::new();
    assert_runs_on("cpu", mac.generate(&glitches("4")));
    assert!(assert_runs_on("cpu", mac.generate(&[])).contains("in an earlier run"));
}

#[test]
fn a_plan_that_fails_its_first_run_is_purged_and_not_compiled_again() {
    for runtime in ["in-memory", "client"] {
        let mac = Mac::new();
        // The plan's first program passes.
        let variables = [(FAULT, "wrong-result"), ("STANDIN_SPARE", "2")];
        for _ in 0..2 {
            assert_runs_on("cpu", mac.generate(&variables).arg("--runtime").arg(runtime));
            assert_eq!(mac.compiles("compiled").len(), 4, "the self-check, two shared and one separate");
            assert_eq!(mac.compiled_programs().len(), 1, "the self-check");
        }
    }
}

#[test]
fn a_search_leaves_only_the_programs_of_its_last_plan() {
    for (runtime, variables) in [
        ("in-memory", &[("STANDIN_REJECT", "= conv("), ("STANDIN_TOLERATE", "4")][..]),
        ("client", &[("STANDIN_REJECT", "= conv("), ("STANDIN_TOLERATE", "4")]),
        ("in-memory", &[("STANDIN_REJECT", "= softmax("), ("STANDIN_TOLERATE", "1"), (FAULT, "unloadable")]),
    ] {
        let mac = Mac::new();
        let start = || mac.generate(variables).arg("--runtime").arg(runtime);
        assert_runs_on("ane", start());
        let left = mac.compiled_programs();
        assert!(mac.compiles("compiled").len() > left.len(), "nothing was abandoned");
        // Our cache has the last plan, so with Apple's emptied, a start compiles just what is needed.
        let needed = Mac::new();
        assert_runs_on("ane", start().env("STANDIN_STATE", needed.0.path()));
        assert_eq!(left, needed.compiled_programs());
    }
}

#[test]
fn the_compile_benchmark_leaves_no_program_behind() {
    let mac = Mac::new();
    mac.run(anekit("bench compile --quick --device ane"), &[]).exits(0);
    assert_eq!(mac.compiled_programs().len(), 1, "the self-check");
}

#[test]
fn the_client_takes_over_from_a_changed_or_refused_in_memory_route() {
    for (fault, reason) in
        [("missing-class", "is missing"), ("changed-type", "type code 'q'"), ("code-10", "code 10")]
    {
        let notes = assert_runs_on("ane", Mac::new().generate(&[(FAULT, fault)]));
        assert!(notes.contains("using the client runtime") && notes.contains(reason), "{notes}");
        Mac::new().generate(&[(FAULT, fault)]).words("--device ane --runtime in-memory").fails(3, &[reason]);
    }
}

#[test]
fn two_starts_at_once_succeed_and_a_later_one_compiles_nothing() {
    for runtime in ["in-memory", "client"] {
        let mac = Mac::new();
        let start = || assert_runs_on("ane", mac.generate(&[]).arg("--runtime").arg(runtime));
        std::thread::scope(|scope| drop([scope.spawn(start), scope.spawn(start)]));
        let compiles = mac.compiles("compiled").len();
        start();
        assert_eq!((mac.compiles("compiled").len(), mac.staged()), (compiles, 0));
    }
}

#[test]
fn the_next_start_cleans_up_after_a_kill() {
    for runtime in ["in-memory", "client"] {
        let mac = Mac::new();
        let start = |variables| mac.generate(variables).arg("--runtime").arg(runtime);
        // The self-check is cached first, so that what is left behind is a program that never loads again.
        assert_runs_on("ane", start(&[]));
        for context in ["100", "200", "256"] {
            assert!(
                !start(&[(FAULT, "killed")])
                    .arg("--context")
                    .arg(context)
                    .words("--layers-per-program 1")
                    .spawn()
                    .wait()
                    .unwrap()
                    .success()
            );
            assert_eq!(mac.staged(), 2, "a folder and its lock");
        }
        assert_runs_on("ane", start(&[]));
        assert_eq!(mac.staged(), 0);
    }
}

#[test]
fn a_rejected_op_is_found_kept_on_the_host_and_remembered() {
    let mac = Mac::new();
    // Only the weight of each layer's last product has this shape.
    let variables = [("STANDIN_REJECT", "[32, 48, 1, 1]"), ("ANEKIT_COMPILE_BACKOFF", "0.1")];
    let notes = assert_runs_on("ane", mac.generate(&variables).words("--context 128"));
    assert!(
        notes.contains("layers; trying 1")
            && notes.contains("rejects model.layers.0.mlp")
            && notes.contains("every linear("),
        "{notes}"
    );
    assert!(!notes.contains("layers.1"), "{notes}");
    let rejections = mac.compiles("rejected");
    assert!(rejections.windows(2).all(|pair| pair[1] - pair[0] > 0.099), "{rejections:?}");
    // Another context is another plan. This one has the same widths, and so the same form of op.
    assert_runs_on("ane", mac.generate(&variables).words("--context 200"));
    assert_eq!(mac.compiles("rejected"), rejections);
}

#[test]
fn a_full_engine_starts_no_search_and_leaves_no_veto() {
    for macos in ["15", "26", "27"] {
        for runtime in ["in-memory", "client"] {
            let mac = Mac::new();
            let start = |variables| mac.generate(variables).arg("--runtime").arg(runtime);
            let full = [("STANDIN_MACOS", macos), (FAULT, "no-resources"), PAST_THE_SELF_CHECK];
            let notes = assert_runs_on("cpu", start(&full));
            assert!(notes.contains("too many or too large programs") && !notes.contains("trying"), "{notes}");
            assert_eq!(mac.compiles("compiled").len(), 2, "the self-check and one program");
            assert_eq!(mac.cached("rejections"), 0);
            assert_runs_on("ane", start(&[]));
        }
    }
}

#[test]
fn a_crash_or_a_failed_load_may_split_a_program_but_vetoes_no_op() {
    let crashing = [(FAULT, "compiler-crash"), PAST_THE_SELF_CHECK];
    let unloadable = [(FAULT, "unloadable"), ("STANDIN_REJECT", "= softmax(")];
    for (variables, note) in [(crashing, "crashed on a program"), (unloadable, "refused a program")] {
        let mac = Mac::new();
        let notes = assert_runs_on("cpu", mac.generate(&variables));
        assert!(notes.contains(note) && !notes.contains("on the host"), "{notes}");
        assert_eq!(mac.cached("rejections"), 0);
    }
    let only_large_ones = [&unloadable[..], &[("STANDIN_TOLERATE", "1")]].concat();
    assert_runs_on("ane", Mac::new().generate(&only_large_ones));
}

#[test]
fn programs_that_are_too_large_are_split() {
    for (text, most, note) in
        [("= softmax(", "1", "layers; trying 1"), ("= conv(", "4", "no single op is at fault")]
    {
        let notes = assert_runs_on(
            "ane",
            Mac::new().generate(&[("STANDIN_REJECT", text), ("STANDIN_TOLERATE", most)]),
        );
        assert!(notes.contains(note) && !notes.contains("on the host"), "{notes}");
    }
}

#[test]
fn the_doctor_reports_a_crash_and_a_changed_selector() {
    let mac = Mac::new();
    mac.run(anekit("doctor --classes"), &[]).exits(0);
    let report = mac.run(anekit("doctor --only several-blobs"), &[(FAULT, "killed")]).exits(1).stdout;
    assert!(report.contains("crashed several-blobs: it ended with signal: 9"), "{report}");
    let report = mac.run(anekit("doctor --classes"), &[(FAULT, "changed-type")]).exits(1).stdout;
    assert!(report.contains("failed  -[_ANEInMemoryModel compiledModelExists]: expected"), "{report}");
    let report = mac.run(anekit("doctor --only power-channels"), &[(FAULT, "no-energy")]).exits(0).stdout;
    assert!(report.contains("light load: unavailable"), "{report}");
    let report = mac.run(anekit("doctor"), &[(FAULT, "no-engine")]).json();
    assert!(
        report["ane_available"] == false && report["reason"].as_str().unwrap().contains("virtual machine")
    );
}

/// The status and the detail of one experiment, as one line.
fn finding(experiment: &str, variables: &[(&str, &str)]) -> String {
    let report = Mac::new().run(anekit("doctor --only").arg(experiment), variables).json();
    let check = report["checks"].as_array().unwrap().last().unwrap();
    format!("{} {}", check["status"].as_str().unwrap(), check["detail"].as_str().unwrap())
}

const NO_BACKOFF: (&str, &str) = ("ANEKIT_COMPILE_BACKOFF", "0");

#[test]
fn the_doctor_tries_every_form_in_few_programs_and_names_those_that_fail() {
    let forms = |status, variables: &[(&str, &str)]| {
        let mac = Mac::new();
        let report = mac.run(anekit("doctor --only forms"), variables).exits(status).stdout;
        (report.lines().find(|line| line.contains("forms: ")).unwrap().to_string(), mac)
    };
    let (line, mac) = forms(0, &[]);
    assert!(line.starts_with("passed") && mac.compiles("compiled").len() < 20, "{line}");
    let (line, _) = forms(1, &[("STANDIN_REJECT", "= erf("), NO_BACKOFF]);
    assert!(line.contains("; erf(x) fails") && line.matches(" fails").count() == 1, "{line}");
    let (line, _) = forms(0, &[("STANDIN_REJECT", "[8, 4096, 3, 3]"), NO_BACKOFF]);
    assert!(line.starts_with("noted") && line.contains("above 28800, which was in doubt, fails"), "{line}");
    let (line, _) = forms(1, &[(FAULT, "wrong-result"), ("STANDIN_SPARE", "3")]);
    assert!(line.contains("is off by"), "{line}");
    let (line, mac) = forms(1, &[("ANEKIT_MAX_COMPILES", "3")]);
    assert!(line.contains("ran out before settling") && mac.compiles("compiled").len() <= 4, "{line}");
}

#[test]
fn a_compiled_folder_that_this_mac_rejects_is_lowered_again() {
    let fixture = Fixture::named("mistral");
    let mac = Mac::new();
    let folder = fixture.folder.join("../../plans/v1-language");
    // That release wrote every norm with `pow`.
    let variables = [("STANDIN_REJECT", "= pow("), NO_BACKOFF];
    let printed = mac.run(fixture.greedy().model(&folder).words("--device ane --json"), &variables).exits(0);
    assert!(printed.stderr.contains("again from its graph"), "{}", printed.stderr);
    assert_eq!(printed.json()["tokens"], fixture.expected["greedy"]);
}

#[test]
fn the_newest_chips_generate_and_a_later_one_gets_the_newest_rules() {
    for (chip, is_known) in [("m6", true), ("a18 Pro", true), ("m12 Max", false)] {
        let notes = assert_runs_on("ane", Mac::new().generate(&[("STANDIN_CHIP", chip)]));
        assert_eq!(notes.contains("gets the rules of the m6"), !is_known, "{notes}");
    }
}

#[test]
fn int8_weights_are_right_on_a_chip_that_scales_after_the_sum() {
    let fixture = Fixture::named("llama");
    let score = |device: &str| {
        let command = anekit("perplexity /dev/stdin --weights int8 --placement engine --device").arg(device);
        let command = command.model(&fixture.folder).stdin(fixture.string("text"));
        Mac::new().run(command, &[(FAULT, "scale-after-sum")]).json()["perplexity"].as_f64().unwrap()
    };
    let on_engine = score("ane");
    let on_cpu = score("cpu");
    assert!((on_engine / on_cpu - 1.0).abs() < 0.005, "{on_engine} for {on_cpu}");
}

#[test]
fn the_doctor_tells_when_a_weights_scale_applies() {
    for (variables, order) in
        [(&[][..], "before the sum"), (&[(FAULT, "scale-after-sum")], "after the sum, which")]
    {
        let found = finding("weight-scale", variables);
        assert!(found.contains(&format!("affine_dequantize: {order}")), "{found}");
        assert!(found.contains(&format!("blockwise_shift_scale: {order}")), "{found}");
        assert!(found.contains("lut_to_dense: before the sum"), "{found}");
    }
    let found = finding("weight-scale", &[("STANDIN_REJECT", "blockwise")]);
    assert!(found.contains("shift_scale: no answer") && found.contains("dequantize: before"), "{found}");
}

#[test]
fn the_doctor_tells_whether_an_output_that_is_read_is_right() {
    let found = finding("read-output", &[]);
    assert!(found.starts_with("passed") && found.contains("reads is right"), "{found}");
    let found = finding("read-output", &[(FAULT, "read-outputs")]);
    assert!(found.contains("reads is wrong") && found.ends_with("identity it is right"), "{found}");
}

#[test]
fn the_doctor_tells_whether_functions_share_their_weights() {
    for (variables, answer) in [
        (&[][..], "one copy: with 32 MB of weights, one function wires 32 MB and 4 wire 32 MB"),
        (&[(FAULT, "weights-per-function")], "several copies"),
        (&[(FAULT, "no-wiring")], "do not show in wired memory"),
    ] {
        let found = finding("shared-weights", variables);
        assert!(found.contains(answer), "{found}");
    }
}

/// Each fault delays one of the two ways by many times the whole of the work.
#[test]
fn the_doctor_tells_whether_shared_surfaces_are_slower() {
    for (fault, answer) in [("slow-sharing", "sharing is slower"), ("slow-locks", "sharing is no slower")] {
        let found = finding("shared-surfaces", &[(FAULT, fault)]);
        assert!(found.contains(answer), "{found}");
    }
}

#[test]
fn ane_trains_to_the_weights_of_sim() {
    let fixture = Fixture::named("llama");
    let on = |device| {
        let scratch = tempfile::tempdir().unwrap();
        let result =
            anekit("train --data /dev/stdin --steps 2 --seq 32 --batch 1 --lr 0.001 --placement engine")
                .words("--accumulate 3 --chip m4 --device")
                .arg(device)
                .model(&fixture.folder)
                .arg("--out")
                .arg(scratch.path())
                .stdin(fixture.string("text"))
                .json();
        assert_eq!(result["device"], device);
        assert_eq!(result["skipped_steps"], 0);
        assert!(result["dispatches_per_step"].as_u64().unwrap() > 0);
        (result["last_loss"].clone(), std::fs::read(scratch.path().join("model.safetensors")).unwrap())
    };
    assert!(on("ane") == on("sim"));
}

fn results_of<'a>(
    printed: &'a serde_json::Value,
    suite: &'a str,
) -> impl Iterator<Item = &'a serde_json::Value> {
    printed["results"].as_array().unwrap().iter().filter(move |result| result["suite"] == suite)
}

#[test]
fn bench_runs_every_suite_on_the_engine() {
    let printed = anekit("bench --quick --trace --device ane").json();
    let counts = [
        ("dispatch", 9),
        ("matmul", 8),
        ("peak", 4),
        ("sram", 12),
        ("compile", 4),
        ("power", 3),
        ("coreml", 6),
        ("models", 6),
    ];
    for (suite, count) in counts {
        let sampled =
            results_of(&printed, suite).filter(|result| result["samples"] != 0 && result["measured"] == true);
        assert_eq!(sampled.count(), count, "{suite}: {printed}");
    }
    let samples = |name: &str| {
        let is_named = |result: &&serde_json::Value| result["name"].as_str().unwrap().contains(name);
        results_of(&printed, "coreml").find(is_named).unwrap()["samples"].as_u64().unwrap()
    };
    assert_eq!([samples(" compileModel:"), samples(" loadModel:"), samples(" unloadModel:")], [1; 3]);
    assert!(samples(" evaluateWithModel:") > samples("through Core ML"));
}

#[test]
fn bench_gives_no_figure_for_a_program_that_fails() {
    // The spare programs let the engine pass its self-check.
    let printed = anekit("bench dispatch peak --quick --device ane --json")
        .env("STANDIN_FAULT", "wrong-result")
        .env("STANDIN_SPARE", "2")
        .exits(3);
    assert!(printed.stderr.contains("error: failed benchmarks"), "{}", printed.stderr);
    let printed = printed.json();
    assert!(
        results_of(&printed, "peak").all(|result| result["error"].is_string() && result["median"].is_null())
    );
}

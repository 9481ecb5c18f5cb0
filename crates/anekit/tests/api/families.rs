//! What is particular to some families: recurrent states, shared caches, a large residual stream and longrope.

use std::path::Path;

use anekit::{Draft, LanguageModel, Options, Prompt};

use crate::language::{Expected, RECURRENT, expected, greedy, mean_distance, with_positions};
use crate::{cpu, fixture, sim};

fn load(folder: impl AsRef<Path>, options: &Options) -> LanguageModel {
    LanguageModel::load(folder, options).unwrap()
}

fn host_ops(model: &LanguageModel) -> Vec<&str> {
    let entries = &model.plan().unwrap().entries;
    entries.iter().flat_map(|entry| &entry.host_ops).map(|op| op.op.as_str()).collect()
}

#[test]
fn a_prefix_is_reused_from_wherever_a_prompt_parts() {
    for name in ["smollm3", "granite", "gemma3", "gemma4", "lfm2", "qwen3_5"] {
        let Expected { prompt, greedy: answer, .. } = expected(name);
        for options in [cpu(), sim("m4")] {
            let mut model = load(fixture("models").join(name), &options);
            let mut generate =
                |text: &str, count| model.generate(&Prompt::raw(text), &greedy(count)).unwrap();
            // The two prompts have nine tokens in common.
            generate(&format!("{} grass green?", &prompt[..10]), 8);
            let parted = generate(&prompt, 32);
            let again = generate(&prompt, 32);
            assert_eq!([&parted.tokens, &again.tokens], [&answer; 2], "{name}, {options:?}");
            assert_eq!([parted.cached_tokens, again.cached_tokens], [9, again.prompt_tokens.len() - 1]);
        }
    }
}

#[test]
fn a_compiled_folder_of_each_kind_gives_transformers_answers() -> anekit::Result<()> {
    for name in ["phi3", "gemma3-overflow", "gemma4", "lfm2", "qwen3_5"] {
        let expected = expected(name);
        let compiled = tempfile::tempdir().unwrap();
        anekit::compile(fixture("models").join(name), &compiled, &sim("m4"))?;
        for (options, tolerance) in [(cpu(), 1e-4), (sim("m4"), 0.03)] {
            let mut model = load(&compiled, &options);
            let score = model.score(&expected.text, None)?;
            let distance = mean_distance(&score.logprobs, &expected.logprobs);
            assert!(distance < tolerance && score.warnings.is_empty(), "{name}, {options:?}: {distance}");
            assert_eq!(model.generate(&Prompt::raw(&expected.prompt), &greedy(32))?.tokens, expected.greedy);
            assert!(
                model
                    .plan()
                    .iter()
                    .flat_map(|plan| &plan.entries)
                    .all(|entry| entry.engine_mac_fraction > 0.95)
            );
        }
    }
    Ok(())
}

#[test]
fn recurrent_states_and_shared_caches_outlast_a_change_of_rung() {
    let text = "0123456789 876 54 3".repeat(32);
    for name in RECURRENT.into_iter().chain(["gemma4"]) {
        let folder = with_positions(name, 1024);
        let right = load(&folder, &cpu()).score(&text, None).unwrap().logprobs;
        let mut model = load(&folder, &sim("m4"));
        let actual = model.score(&text, None).unwrap().logprobs;
        assert_eq!(model.plan().unwrap().entries.len(), 4);
        for rows in [0..512, 512..528, 528..right.len()] {
            let distance = mean_distance(&actual[rows.clone()], &right[rows.clone()]);
            assert!(distance < 0.03, "{name}, {rows:?}: {distance}");
        }
    }
}

#[test]
fn a_residual_stream_past_fp16_stays_on_the_engine() {
    let Expected { text, logprobs, .. } = expected("gemma3-overflow");
    let folder = fixture("models/gemma3-overflow");
    let mut model = load(&folder, &sim("m4"));
    let score = model.score(&text, None).unwrap();
    assert!(mean_distance(&score.logprobs, &logprobs) < 0.03 && score.warnings.is_empty());
    let on_host = host_ops(&model);
    assert!(on_host.iter().all(|op| ["gather", "cast"].contains(op)), "{on_host:?}");
}

#[test]
fn shared_caches_are_right_wherever_the_programs_are_cut() {
    let expected = expected("gemma4");
    for layers in 1..=5 {
        let mut model = load(fixture("models/gemma4"), &sim("m4").layers_per_program(layers));
        let distance =
            mean_distance(&model.score(&expected.text, None).unwrap().logprobs, &expected.logprobs);
        assert!(distance < 0.03, "{layers}: {distance}");
        assert_eq!(
            model.generate(&Prompt::raw(&expected.prompt), &greedy(32)).unwrap().tokens,
            expected.greedy
        );
        assert!(!host_ops(&model).contains(&"attention"));
    }
}

#[test]
fn shared_caches_too_long_for_the_engine_move_to_the_host_together() {
    const CONTEXT: usize = 20_000;
    let expected = expected("gemma4");
    let mut model =
        load(with_positions("gemma4", CONTEXT), &sim("m1").context(CONTEXT).layers_per_program(2));
    assert!(mean_distance(&model.score(&expected.text, None).unwrap().logprobs, &expected.logprobs) < 0.03);
    assert!(host_ops(&model).contains(&"attention"));
}

#[test]
fn a_text_is_read_again_when_it_outgrows_the_short_rotary_angles() {
    let Expected { prompt, greedy: answer, text, .. } = expected("phi3");
    let folder = fixture("models/phi3");
    // A model that drafts for itself would run past the border, if it were let.
    for draft in [Draft::Off, Draft::Model(folder.clone())] {
        let mut model = load(&folder, &cpu().draft(draft));
        // This one begins as the prompt does, but is long from the start.
        let long = model.generate(&Prompt::raw(format!("{prompt}{text}")), &greedy(1)).unwrap();
        assert!(long.prompt_tokens.len() > 36);
        let short = model.generate(&Prompt::raw(&prompt), &greedy(32)).unwrap();
        assert_eq!((short.cached_tokens, &short.tokens), (0, &answer));
    }
}

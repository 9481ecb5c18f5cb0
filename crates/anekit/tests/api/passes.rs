//! Drafts, batches and the ladder of contexts, none of which may change a text.

use std::ops::ControlFlow;
use std::path::Path;

use anekit::{Draft, Finish, GenerateOptions, Generation, LanguageModel, Options, Prompt};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::language::{expected, greedy, mean_distance, with_positions};
use crate::{cpu, fixture, message, sim};

fn load(folder: impl AsRef<Path>, options: &Options) -> LanguageModel {
    LanguageModel::load(folder, options).unwrap()
}

/// Each digit is a token.
fn digits(random: &mut ChaCha8Rng, count: usize) -> String {
    (0..count).map(|_| char::from(random.random_range(b'0'..=b'9'))).collect()
}

/// Adds a request after every `gap` passes, and gives the generations in order, with the number of passes.
fn together(
    model: &mut LanguageModel,
    requests: &[(Prompt, GenerateOptions)],
    gap: usize,
) -> (Vec<Generation>, usize) {
    let mut batch = model.batch();
    let mut texts = vec![String::new(); requests.len()];
    let mut ended = Vec::new();
    let mut added = 0;
    let mut passes = 0;
    while ended.len() < requests.len() {
        while added < requests.len() && added * gap <= passes {
            assert_eq!(batch.add(&requests[added].0, &requests[added].1).unwrap(), added);
            added += 1;
        }
        ended.extend(batch.step(|number, text| {
            texts[number] += text;
            ControlFlow::Continue(())
        }));
        passes += 1;
    }
    ended.sort_by_key(|&(number, _)| number);
    let generations: Vec<_> = ended.into_iter().map(|(_, generation)| generation.unwrap()).collect();
    assert!(generations.iter().map(|generation| &generation.text).eq(&texts));
    (generations, passes)
}

#[test]
fn drafts_save_passes_and_leave_the_text_as_transformers_has_it() {
    for (name, other) in [("llama", "mistral"), ("qwen2", "gpt2"), ("qwen3_5", "lfm2"), ("lfm2", "llama")] {
        let folder = fixture("models").join(name);
        let expected = expected(name);
        for options in [cpu(), sim("m4")] {
            let passes = |draft: Draft| {
                let mut model = load(&folder, &options.clone().draft(draft.clone()));
                let generation = model.generate(&Prompt::raw(&expected.prompt), &greedy(32)).unwrap();
                assert_eq!(generation.tokens, expected.greedy, "{name}, {draft:?}, {options:?}");
                generation.decode_passes
            };
            assert_eq!(passes(Draft::Off), 31);
            assert!(passes(Draft::Lookup) <= 31 && passes(Draft::Model(fixture("models").join(other))) <= 31);
            // A model that drafts for itself is always right.
            assert!(passes(Draft::Model(folder.clone())) <= 16, "{name}, {options:?}");
        }
    }
}

#[test]
fn a_seed_gives_the_same_sample_with_any_draft() {
    let folder = fixture("models/gpt2");
    let drafts = [Draft::Off, Draft::Lookup, Draft::Model(folder.clone())];
    let mut models = drafts.map(|draft| load(&folder, &cpu().draft(draft)));
    let mut passes = [0; 3];
    for seed in 0..20 {
        let settings = greedy(60).temperature(0.05 * seed as f32).penalties(0.0, 0.01).seed(seed);
        let samples = models.each_mut().map(|model| model.generate(&Prompt::raw("abab"), &settings).unwrap());
        assert!(samples.iter().all(|sample| sample.tokens == samples[0].tokens), "seed {seed}");
        passes = std::array::from_fn(|draft| passes[draft] + samples[draft].decode_passes);
    }
    assert!(passes[1] < passes[0] && 2 * passes[2] < passes[0], "{passes:?}");
}

#[test]
fn a_draft_that_will_not_do_is_refused() {
    let refusal = |model: &str, draft: &str| {
        message(LanguageModel::load(fixture(model), &cpu().draft(Draft::Model(fixture(draft)))))
    };
    assert!(refusal("models/llama", "encoders/bert").contains("is not a language model"));
    assert!(refusal("models/llama", "models/absent").contains("`draft`"));
    assert!(
        message(anekit::Model::load(fixture("plans/graph.mil"), &cpu().draft(Draft::Off)))
            .contains("`draft`")
    );
}

/// The contexts are small enough for answers to wait, to be interrupted and to be shelved, and the largest is past what
/// a windowed layer keeps.
#[test]
fn each_answer_of_a_batch_is_the_one_that_it_gets_alone() {
    let folders = ["llama", "mistral", "qwen2"].map(|name| with_positions(name, 1024));
    assert_batches_change_nothing(&folders, 18, 5000);
}

/// Two of these have recurrent states, and the other's rotary angles change as a text grows.
#[test]
fn so_it_is_where_a_conversation_cannot_go_back_to_any_token() {
    let folders = ["qwen3_5", "lfm2", "phi3"].map(|name| with_positions(name, 1024));
    assert_batches_change_nothing(&folders, 9, 2500);
}

fn assert_batches_change_nothing(folders: &[tempfile::TempDir; 3], seeds: u64, least_reused: usize) {
    let mut reused = 0;
    for seed in 0..seeds {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let folder = &folders[seed as usize % 3];
        let context = [40, 200, 900][seed as usize / 3 % 3];
        let openings = [digits(random, context / 4), digits(random, context * 2 / 3), String::new()];
        let request = |number| {
            let own = random.random_range(1..context / 4);
            let prompt = openings[random.random_range(0..3)].clone() + &digits(random, own);
            (Prompt::raw(prompt), greedy(random.random_range(0..48)).temperature(0.5).seed(number))
        };
        let requests: Vec<_> = (0..12).map(request).collect();
        let options = cpu().context(context);
        let (generations, _) = together(&mut load(folder, &options), &requests, random.random_range(0..12));
        for ((prompt, settings), generation) in requests.iter().zip(generations) {
            let alone = load(folder, &options.clone().draft(Draft::Off)).generate(prompt, settings).unwrap();
            assert_eq!((&generation.tokens, generation.finish), (&alone.tokens, alone.finish), "seed {seed}");
            reused += generation.cached_tokens;
        }
    }
    assert!(reused > least_reused, "{reused}");
}

#[test]
fn answers_share_their_passes_and_their_common_start() {
    let expected = expected("qwen2");
    let requests = [8, 32, 32, 20].map(|count| (Prompt::raw(&expected.prompt), greedy(count)));
    for options in [cpu(), sim("m1"), sim("m4").layers_per_program(1)] {
        let mut model = load(fixture("models/qwen2"), &options.draft(Draft::Off));
        let (generations, passes) = together(&mut model, &requests, 0);
        assert!(passes <= 36, "{passes}");
        for (number, generation) in generations.iter().enumerate() {
            assert_eq!(generation.tokens, expected.greedy[..generation.tokens.len()]);
            assert_eq!(
                generation.cached_tokens,
                if number == 0 { 0 } else { generation.prompt_tokens.len() - 1 }
            );
        }
    }
}

#[test]
fn one_answer_can_be_stopped_and_a_batch_dropped_without_harm_to_the_rest() {
    let expected = expected("llama");
    let prompt = Prompt::raw(&expected.prompt);
    let mut model = load(fixture("models/llama"), &cpu());
    let mut batch = model.batch();
    for count in [32, 32, 200] {
        batch.add(&prompt, &greedy(count)).unwrap();
    }
    assert!(message(batch.add(&Prompt::raw(""), &greedy(1))).contains("empty"));
    let mut ended = Vec::new();
    while ended.len() < 2 {
        ended.extend(
            batch.step(
                |number, _| if number == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) },
            ),
        );
    }
    assert!(!batch.is_empty());
    assert_eq!(ended[0].1.as_ref().unwrap().finish, Finish::Stopped);
    assert_eq!(ended[1].1.as_ref().unwrap().tokens, expected.greedy);
    assert_eq!(model.generate(&prompt, &greedy(32)).unwrap().tokens, expected.greedy);
}

/// On the engine the two do not fit the lowest rung together, so each is shelved during the other's turn.
#[test]
fn conversations_that_take_turns_both_reuse_their_start() {
    let expected = expected("mistral");
    let folder = with_positions("mistral", 2048);
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    // This model looks back so little that a text's end decides what follows, if its keys are in the right slots.
    for options in [cpu(), sim("m4")] {
        let mut model = load(&folder, &options);
        let starts = ["a", "b"].map(|first| format!("{first}{}", digits(random, 300)));
        for turn in 0..3 {
            for start in &starts {
                let prompt = Prompt::raw(format!("{start}{}", expected.prompt));
                let generation = model.generate(&prompt, &greedy(32)).unwrap();
                assert_eq!(generation.tokens, expected.greedy, "{options:?}");
                assert_eq!(
                    generation.cached_tokens,
                    if turn == 0 { 0 } else { generation.prompt_tokens.len() - 1 }
                );
            }
        }
    }
}

#[test]
fn a_text_climbs_the_ladder_over_one_copy_of_the_weights() -> anekit::Result<()> {
    // One of its layers has a window, and one has none.
    let folder = with_positions("qwen2", 4096);
    let compiled = tempfile::tempdir().unwrap();
    let plan = anekit::compile(&folder, &compiled, &sim("m4").context(4096))?;
    let names: Vec<_> = plan.entries.iter().map(|entry| entry.name.as_str()).collect();
    assert_eq!(names, ["prefill", "decode", "prefill_2048", "decode_2048", "prefill_4096", "decode_4096"]);
    let short = anekit::compile(&folder, tempfile::tempdir().unwrap(), &sim("m4").context(256))?;
    assert_eq!((plan.programs.len(), plan.resident_weight_bytes), (2, short.resident_weight_bytes));

    let manifest = std::fs::read(compiled.path().join("plan.json")).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    let ports = manifest["entries"][5]["steps"][1]["inputs"].as_array().unwrap();
    let caches = ports.iter().filter(|port| port["view"]["kind"] == "cache");
    let slots: Vec<_> = caches.map(|port| port["port"]["shape"][3].as_u64().unwrap()).collect();
    assert_eq!(slots, [4096, 4096, 512, 512]);

    let text = digits(&mut ChaCha8Rng::seed_from_u64(0), 2313);
    let right = load(&folder, &cpu().context(4096)).score(&text, None)?.logprobs;
    let actual = load(&compiled, &sim("m4")).score(&text, None)?.logprobs;
    for rung in [0..512, 512..2048, 2048..2304, 2304..2312] {
        let distance = mean_distance(&actual[rung.clone()], &right[rung.clone()]);
        assert!(distance < 0.03, "{rung:?}: {distance}");
    }
    Ok(())
}

#[test]
fn a_ceiling_on_the_context_yields_to_the_model_and_to_a_compiled_folder() {
    let context = |model: &Path, options: Options| load(model, &options.context_up_to(8192)).context();
    assert_eq!(context(with_positions("llama", 1 << 16).path(), cpu()), 8192);
    assert_eq!(context(&fixture("models/llama"), cpu()), 256);
    assert_eq!(context(&fixture("models/llama"), cpu().context(40)), 40);
    let compiled = fixture("plans/v1-language");
    assert_eq!(context(&compiled, cpu()), load(&compiled, &cpu()).context());
}

//! Log-probabilities of prompts and of answers, against transformers'.

use anekit::{GenerateOptions, LanguageModel, Logprob, Prompt};

use crate::language::{RECURRENT, expected, greedy};
use crate::{cpu, fixture, message, sim};

fn assert_close(actual: &[Logprob], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual.logprob - expected).abs() < tolerance, "{actual:?} for {expected}");
    }
}

#[test]
fn a_prompt_s_are_those_of_transformers_even_if_it_is_cached() {
    let cases = ["llama", "gemma3", RECURRENT[0]].map(|name| (name, cpu(), 1e-3));
    for (name, options, tolerance) in cases.into_iter().chain([("llama", sim("m4"), 0.1)]) {
        let expected = expected(name);
        let mut model = LanguageModel::load(fixture("models").join(name), &options).unwrap();
        let prompt = Prompt::raw(&expected.text);
        model.generate(&prompt, &greedy(1)).unwrap();
        for new_tokens in [0, 2] {
            let generation = model.generate(&prompt, &greedy(new_tokens).prompt_logprobs(1)).unwrap();
            assert!(generation.prompt_logprobs[0].logprob.is_nan());
            assert_close(&generation.prompt_logprobs[1..], &expected.logprobs, tolerance);
            assert_eq!((generation.tokens.len(), generation.logprobs.len()), (new_tokens, 0));
        }
    }
}

#[test]
fn an_answer_s_are_the_model_s_own_whatever_the_sampler_does() {
    let mut model = LanguageModel::load(fixture("models/llama"), &cpu()).unwrap();
    let options = greedy(24).temperature(1.5).seed(3).repetition_penalty(1.3).logit_bias(97, 4.0).logprobs(3);
    let answer = model.generate(&Prompt::raw("the cat"), &options).unwrap();
    assert!(answer.logprobs.iter().map(|one| &one.token).eq(&answer.tokens));

    let whole = Prompt::ids([answer.prompt_tokens.clone(), answer.tokens].concat());
    let scored = model.generate(&whole, &greedy(0).prompt_logprobs(260)).unwrap().prompt_logprobs;
    let scored = &scored[answer.prompt_tokens.len()..];
    assert_close(&answer.logprobs, &Vec::from_iter(scored.iter().map(|one| one.logprob)), 1e-4);
    for (ours, all) in answer.logprobs.iter().zip(scored) {
        assert!(all.top.is_sorted_by(|one, next| one.logprob >= next.logprob));
        assert!((all.top.iter().map(|one| one.logprob.exp()).sum::<f32>() - 1.0).abs() < 1e-4);
        assert_close(&ours.top, &Vec::from_iter(all.top[..3].iter().map(|one| one.logprob)), 1e-4);
    }
}

#[test]
fn bytes_add_up_to_the_text() {
    let mut model = LanguageModel::load(fixture("models/llama"), &cpu()).unwrap();
    let text = "the é 🌍<|end|>";
    let scored = model.generate(&Prompt::raw(text), &greedy(0).prompt_logprobs(0)).unwrap().prompt_logprobs;
    assert_eq!(Vec::from_iter(scored.into_iter().flat_map(|one| one.bytes)), text.as_bytes());
}

#[test]
fn an_id_that_the_model_lacks_is_refused() {
    let mut model = LanguageModel::load(fixture("models/llama"), &cpu()).unwrap();
    let refusal = message(model.generate(&Prompt::ids([1, 260]), &GenerateOptions::new()));
    assert!(refusal.contains("has the id 260"), "{refusal}");
    let refusal = message(model.generate(&Prompt::ids([1]), &GenerateOptions::new().logit_bias(260, 1.0)));
    assert!(refusal.contains("`logit_bias` has the id 260"), "{refusal}");
}

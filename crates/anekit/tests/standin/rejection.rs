//! A language model on a Mac whose compiler will not take its attention.

use anekit::{Device, GenerateOptions, LanguageModel, Options, Placement, Prompt};

use crate::process::isolated;

#[test]
fn a_rejected_attention_leaves_the_rest_of_the_model_on_the_engine() {
    // Of a decoder's ops, only attention is lowered to a softmax.
    isolated(&[("STANDIN_REJECT", "= softmax(")], || {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models/llama");
        let expected = std::fs::read_to_string(format!("{folder}/expected.json")).unwrap();
        let expected: serde_json::Value = serde_json::from_str(&expected).unwrap();
        let options = Options::new().device(Device::Ane).placement(Placement::Engine).cache(false);
        let mut model = LanguageModel::load(folder, &options).unwrap();

        for entry in &model.plan().unwrap().entries {
            let on_host: Vec<_> = entry.host_ops.iter().map(|op| op.op.as_str()).collect();
            assert!(on_host.contains(&"attention"), "{}: {on_host:?}", entry.name);
            assert!(!on_host.contains(&"linear") && entry.dispatches > 1, "{}: {on_host:?}", entry.name);
        }
        let greedy: Vec<u32> = serde_json::from_value(expected["greedy"].clone()).unwrap();
        let settings = GenerateOptions::new().temperature(0.0).ignore_eos(true).max_tokens(greedy.len());
        let generation =
            model.generate(&Prompt::raw(expected["prompt"].as_str().unwrap()), &settings).unwrap();
        assert_eq!(generation.tokens, greedy);
    });
}

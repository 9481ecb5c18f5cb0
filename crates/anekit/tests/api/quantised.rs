//! GGUF files and MLX folders, against what transformers, llama.cpp and mlx-lm computed for them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anekit::{Content, Event, LanguageModel, Options, Prompt, Weights};

use crate::language::{greedy, mean_distance};
use crate::{cpu, fixture, message, sim};

#[derive(serde::Deserialize)]
struct Scored {
    text: String,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

fn scored(path: &str) -> Scored {
    serde_json::from_slice(&std::fs::read(fixture(path)).unwrap()).unwrap()
}

/// Each quantised model, with its own tool's answers.
fn quantised() -> [(PathBuf, Scored); 2] {
    [
        (fixture("gguf/wide-Q4_K_M.gguf"), scored("gguf/wide-Q4_K_M.json")),
        (fixture("mlx/llama"), scored("mlx/llama/expected.json")),
    ]
}

fn distance(model: &Path, expected: &Scored, options: &Options) -> f32 {
    let score = LanguageModel::load(model, options).unwrap().score(&expected.text, None).unwrap();
    assert_eq!(score.tokens, expected.tokens);
    mean_distance(&score.logprobs, &expected.logprobs)
}

fn noting(options: Options) -> (Options, Arc<Mutex<String>>) {
    let notes = Arc::new(Mutex::new(String::new()));
    let shared = notes.clone();
    let options = options.on_event(move |event| {
        if let Event::Note(note) = event {
            shared.lock().unwrap().push_str(note);
        }
    });
    (options, notes)
}

/// A copy of a fixture in which the bytes after `marker` are replaced.
fn patched(name: &str, marker: &[u8], replacement: &[u8]) -> tempfile::NamedTempFile {
    let mut bytes = std::fs::read(fixture("gguf").join(name)).unwrap();
    let at = bytes.windows(marker.len()).position(|window| window == marker).unwrap() + marker.len();
    bytes[at..at + replacement.len()].copy_from_slice(replacement);
    // Like Ollama's, the name has no extension.
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

#[test]
fn each_family_as_gguf_matches_transformers() {
    for name in [
        "llama-sharded",
        "qwen2",
        "qwen3",
        "phi3",
        "smollm3",
        "granite",
        "granite4",
        "gemma3",
        "gemma4",
        "lfm2",
        "qwen3_5",
    ] {
        let (options, notes) = noting(cpu());
        let expected = scored(&format!("gguf/{name}.json"));
        let distance = distance(&fixture(&format!("gguf/{name}.gguf")), &expected, &options);
        assert!(distance < 1e-4, "{name}: {distance}");
        assert_eq!(*notes.lock().unwrap(), "", "{name}");
    }
}

#[test]
fn a_gguf_file_chats_with_its_own_template_and_end_token() {
    let answer = |path: &str| {
        let mut model = LanguageModel::load(fixture(path), &cpu()).unwrap();
        let answer = model.generate(&Prompt::user("Hi <|end|>"), &greedy(200).ignore_eos(false)).unwrap();
        (answer.prompt_tokens, answer.text, answer.finish)
    };
    assert_eq!(answer("gguf/llama-sharded.gguf"), answer("models/llama-sharded"));
}

#[test]
fn quantised_models_match_the_tools_that_made_them() {
    for (model, expected) in quantised() {
        let (on_cpu, notes) = noting(cpu());
        let on_cpu = distance(&model, &expected, &on_cpu);
        assert!(on_cpu < 0.02 && notes.lock().unwrap().is_empty(), "{model:?}: {on_cpu}, {notes:?}");

        let (engine, notes) = noting(sim("m4"));
        let on_sim = distance(&model, &expected, &engine);
        assert!(on_sim < 0.03, "{model:?}: {on_sim}");
        assert!(notes.lock().unwrap().contains("as int8 with a scale for each row"), "{notes:?}");
        assert!(
            LanguageModel::load(&model, &engine).unwrap().plan().unwrap().entries[0].engine_mac_fraction
                > 0.99
        );

        let four_bits = distance(&model, &expected, &cpu().weights(Weights::Int4));
        assert!(on_cpu < four_bits && four_bits < 0.3, "{model:?}: {four_bits}");
    }
}

#[test]
fn mlx_weights_are_read_exactly() {
    // mlx-lm changes Qwen3.5's gains and kernels as it converts.
    for folder in ["mlx/llama", "mlx/qwen3_5"] {
        let expected = scored(&format!("{folder}/expected.json"));
        let distance = distance(&fixture(folder), &expected, &cpu().weights(Weights::Fp16));
        assert!(distance < 1e-3, "{folder}: {distance}");
    }
}

#[test]
fn a_compiled_folder_needs_its_quantised_model_no_more() {
    for (model, expected) in quantised() {
        let folder = tempfile::tempdir().unwrap();
        anekit::compile(&model, folder.path(), &sim("m1")).unwrap();
        for options in [cpu(), sim("m1")] {
            assert!(distance(folder.path(), &expected, &options) < 0.03, "{model:?}");
        }
    }
}

#[test]
fn both_are_inspected_with_their_true_sizes() {
    let [gguf, mlx] = quantised().map(|(model, _)| anekit::inspect(model).unwrap());
    assert_eq!([gguf.format, mlx.format], ["gguf", "mlx"]);
    let (Content::Checkpoint(gguf), Content::Checkpoint(mlx)) = (gguf.content, mlx.content) else { panic!() };
    // The table, two blocks of attention, a feed-forward layer and two gains, and the last gain.
    let parameters = 260 * 64 + 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64 + 2 * 64) + 64;
    assert_eq!([gguf.parameters, mlx.parameters], [parameters; 2]);
    assert!(gguf.problems.is_empty() && mlx.problems.is_empty());
    assert_eq!(gguf.metadata["tokenizer.ggml.tokens"], "a list of 260");
    let keys = mlx.tensors.iter().find(|tensor| tensor.name.ends_with("0.self_attn.k_proj.weight")).unwrap();
    assert_eq!(
        (keys.dtype.as_str(), &keys.shape[..], keys.bytes),
        ("3 bits in groups of 64", &[32, 64][..], Some(32 * 28))
    );
}

#[test]
fn what_cannot_be_run_is_refused_by_name_and_can_still_be_inspected() {
    let one_axis = b"output_norm.weight\x01\0\0\0\x20\0\0\0\0\0\0\0";
    let cases = [
        (patched("qwen3.gguf", one_axis, &[16]), "`output_norm.weight` is stored as IQ2_XXS"),
        (patched("qwen3.gguf", one_axis, &[200]), "the unknown type 200"),
        (
            patched("qwen3.gguf", b"general.architecture\x08\0\0\0\x05\0\0\0\0\0\0\0", b"mamba"),
            "\"mamba\" is not supported",
        ),
        (
            patched("qwen3.gguf", b"tokenizer.ggml.pre\x08\0\0\0\x05\0\0\0\0\0\0\0", b"other"),
            "pre-tokenizer \"other\"",
        ),
        (
            patched("qwen3.gguf", b"qwen3.attention.head_count\x04\0\0\0", &[0]),
            "`attention.head_count` must be",
        ),
    ];
    for (file, phrase) in cases {
        let refusal = message(LanguageModel::load(&file, &cpu()));
        assert!(refusal.contains(phrase), "{refusal}");
        let Content::Checkpoint(described) = anekit::inspect(&file).unwrap().content else { panic!() };
        assert!(described.problems[0].contains(phrase), "{:?}", described.problems);
    }
}

#[test]
fn a_damaged_or_missing_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let mut bytes = std::fs::read(&quantised()[0].0).unwrap();
    let refusal = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        message(LanguageModel::load(&path, &cpu()))
    };
    assert!(refusal(&bytes[..bytes.len() - 100]).contains("truncated"));
    assert!(refusal(&[]).contains("truncated"));
    let length = bytes.len();
    bytes[length - 500..].fill(0xff);
    assert!(refusal(&bytes).contains("NaN"));
    assert!(
        message(LanguageModel::load(folder.path().join("absent.gguf"), &cpu())).contains("there is no file")
    );
}

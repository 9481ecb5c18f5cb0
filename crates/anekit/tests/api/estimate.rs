//! Estimates, against published timings and against what must hold of any cost.

use std::path::Path;

use anekit::{
    Bound, DType, Estimate, EstimateOptions, Graph, Options, Route, Tensor, TrainingRun, estimate,
    estimate_graph, estimate_training,
};

use crate::language::with_positions;
use crate::{fixture, message, sim};

/// `depth` products of `[rows, width]` with square weights.
fn chain(rows: usize, width: usize, depth: usize) -> Graph {
    let mut graph = Graph::new();
    let mut x = graph.input("x", DType::Fp16, &[rows, width]).unwrap();
    for _ in 0..depth {
        let weight = Tensor::from_bytes(DType::Fp16, &[width, width], vec![0x1c; 2 * width * width]).unwrap();
        let weight = graph.constant(&weight);
        x = graph.linear(x, weight, None).unwrap();
    }
    graph.output("y", x).unwrap();
    graph
}

fn on(chip: &str, graph: &Graph, settings: EstimateOptions) -> Estimate {
    estimate_graph(graph, &sim(chip), &settings).unwrap()
}

fn assert_adds_up(estimate: &Estimate) {
    let is_close = |left: f64, right: f64| (left / right - 1.0).abs() < 1e-9;
    assert!(estimate.ms_low < estimate.ms && estimate.ms < estimate.ms_high && estimate.millijoules > 0.0);
    assert!(is_close(estimate.steps.iter().map(|step| step.ms).sum(), estimate.ms));
    assert!(is_close(estimate.breakdown.iter().map(|(_, ms)| ms).sum(), estimate.ms));
    let layers: f64 = estimate.layers.iter().map(|layer| layer.ms).sum();
    assert!(layers + estimate.breakdown.ms(Bound::Dispatch) <= estimate.ms * (1.0 + 1e-9));
    assert!(estimate.weight_stream_ms < estimate.ms);
}

#[test]
fn products_land_near_their_published_times_for_the_right_reason() {
    let settings = EstimateOptions::new().route(Route::E5rt).host_copy(true);
    for (chip, graph, published_ms, bound) in [
        ("m5-pro", chain(1, 256, 1), 0.0756, Bound::Dispatch),
        ("m5-pro", chain(1, 4096, 1), 0.2931, Bound::WeightStream),
        ("m1-max", chain(1024, 1024, 8), 2.1096, Bound::Arithmetic),
    ] {
        // Lowering would add the scaling that the published programs did without.
        let (options, settings) = (sim(chip).as_is(true), settings.host_copy(chip != "m1-max"));
        let estimate = estimate_graph(&graph, &options, &settings).unwrap();
        assert!((estimate.ms / published_ms).ln().abs() < 0.3, "{estimate}");
        assert_eq!(estimate.bound, bound, "{estimate}");
        assert_adds_up(&estimate);
    }
}

#[test]
fn copies_count_only_when_asked_for_and_an_older_chip_is_slower() {
    let (graph, plain) = (chain(256, 256, 2), EstimateOptions::new());
    let (bare, copied) = (on("m4", &graph, plain), on("m4", &graph, plain.host_copy(true)));
    assert_eq!(bare.breakdown.ms(Bound::Host), 0.0);
    assert!(copied.ms > bare.ms && (copied.ms - copied.breakdown.ms(Bound::Host) - bare.ms).abs() < 1e-9);
    assert_eq!(bare.weight_bytes / 1024, 2 * 256 * 256 * 2 / 1024);
    assert!(on("m1", &graph, plain).ms > 1.5 * bare.ms);
}

#[test]
fn a_language_model_has_a_token_and_a_prompt_under_the_users_layer_names() {
    let at = |context| {
        estimate(fixture("models/llama"), &sim("m4").context(context), &EstimateOptions::new()).unwrap()
    };
    let decode = at(64);
    let prefill = decode.prefill.as_deref().unwrap();
    assert_eq!((decode.entry.as_str(), decode.tokens), ("decode", Some(1)));
    assert!(prefill.tokens_per_s().unwrap() > 10.0 * decode.tokens_per_s().unwrap());
    assert!(decode.layers.iter().any(|layer| layer.name == "model.layers.1.mlp.down_proj" && layer.macs > 0));
    assert!(decode.layers[0].host_reason.is_some() && decode.steps[0].program.is_none());
    assert!(at(128).ms > decode.ms);
    [&decode, prefill].into_iter().for_each(assert_adds_up);
}

#[test]
fn a_token_costs_the_rung_that_its_position_needs_and_a_config_is_enough() {
    let folder = with_positions("llama", 8192);
    let options = sim("m4").context(8192);
    let at = |model: &Path, position| estimate(model, &options, &EstimateOptions::new().position(position));
    let config = folder.path().join("config.json");
    let costs = [0, 504, 505, 8191].map(|position| at(&config, position).unwrap());
    assert_eq!(costs.each_ref().map(|cost| cost.slots.unwrap()), [512, 512, 2048, 8192]);
    assert!(costs[0].ms == costs[1].ms && costs[1].ms < costs[2].ms && costs[2].ms < costs[3].ms);
    assert_eq!((costs[2].entry.as_str(), costs[2].rows), ("decode", Some(8)));

    let compiled = tempfile::tempdir().unwrap();
    anekit::compile(&folder, &compiled, &options).unwrap();
    let whole = at(compiled.path(), 505).unwrap();
    assert_eq!(whole.weight_bytes / 1000, costs[2].weight_bytes / 1000);
    assert!((whole.ms / costs[2].ms - 1.0).abs() < 0.05, "{whole}\n{}", costs[2]);
    std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    assert_eq!(at(folder.path(), 505).unwrap().ms, costs[2].ms);

    assert!(message(at(&config, 8192)).contains("`position` is 8192, but the context holds 8192"));
    let on_graph = estimate_graph(&chain(1, 8, 1), &sim("m4"), &EstimateOptions::new().position(1));
    assert!(message(on_graph).contains("`position` only applies to a language model"));
}

#[test]
fn a_training_step_repeats_its_batches_and_updates_once() {
    let run = TrainingRun::new("tiny").sequence(64).batch(1);
    let step =
        |run: &TrainingRun, options: &Options| estimate_training(run, options, &EstimateOptions::new());
    let (one, four) =
        (step(&run, &sim("m4")).unwrap(), step(&run.clone().accumulate(4), &sim("m4")).unwrap());
    assert_eq!((four.tokens, four.dispatches), (Some(256), 4 * one.dispatches));
    // The engine also adds up the gradients, and the host copies the weights only once.
    let [one_host, four_host] = [&one, &four].map(|step| step.breakdown.ms(Bound::Host));
    let on_engine = (four.ms - four_host) / (one.ms - one_host);
    assert!((4.0..5.0).contains(&on_engine), "{on_engine}");
    assert!(four_host > one_host && four_host < 2.0 * one_host, "{one_host} and {four_host}");
    assert_eq!(four.layers.last().unwrap().name, "optimizer");
    assert_adds_up(&four);
    assert!(message(step(&run, &sim("m4").as_is(true))).contains("`as_is` does not apply to training"));
}

#[test]
fn a_report_keeps_users_text_as_text() {
    let mut estimate = on("m4", &chain(64, 64, 2), EstimateOptions::new());
    let hostile = "</title></svg><script>\"é\" & 'x'";
    estimate.model = hostile.into();
    (estimate.layers[0].name, estimate.layers[0].host_reason) = (hostile.into(), Some(hostile.into()));
    let html = estimate.to_html();
    assert!(
        html.contains("&lt;&#x2f;title&gt;&lt;&#x2f;svg&gt;&lt;script&gt;&quot;é&quot; &amp; &#x27;x&#x27;")
    );
    for absent in ["<script", "http", "NaN", "inf"] {
        assert!(!html.contains(absent), "{absent}");
    }
    assert_eq!(html.matches("<svg").count(), html.matches("</svg>").count());
    let json: serde_json::Value = serde_json::from_str(&estimate.to_json()).unwrap();
    assert_eq!((&json["model"], &json["measured"]), (&hostile.into(), &false.into()));
}

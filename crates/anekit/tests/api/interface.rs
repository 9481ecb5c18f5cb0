//! States, and shapes that are flexible or that an input decides, in MIL.

use anekit::{Model, Options, Setting, Tensor};

use crate::samples::assert_reset_clears_caches;
use crate::{cpu, message, sim};

const COUNTER: &str = r#"program(1.3) [] {
    func main<ios18>(state<tensor<fp16, [1, 2]>> total, tensor<fp16, [1, 2]> x) {
        tensor<fp16, [1, 2]> before = read_state(input = total);
        tensor<fp16, [1, 2]> y = add(x = before, y = x);
        write_state(data = y, input = total);
    } -> (y);
}"#;

const RANGED: &str = r#"program(1.3) [] {
    func main<ios18>(tensor<fp16, [?]> x)
    [FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>, tuple<string, dict<string, list<tensor<int32, [2]>, ?>>>>((("DefaultShapes", {{"x", [3]}}), ("RangeDims", {{"x", [[2, 4]]}})))] {
        tensor<fp16, [?]> y = relu(x = x);
    } -> (y);
}"#;

const FOLDING: &str = r#"program(1.3) [] {
    func main<ios18>(tensor<int32, [2]> shape, tensor<fp16, [6]> x) {
        tensor<fp16, [?, ?]> y = reshape(shape = shape, x = x);
    } -> (y);
}"#;

fn ones(shape: &[usize]) -> Tensor {
    Tensor::from_f32(shape, vec![1.0; shape.iter().product()]).unwrap()
}

/// A folder with `model.mil`, compiled into `plan`.
fn compiled(text: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("model.mil"), text).unwrap();
    anekit::compile(folder.path().join("model.mil"), folder.path().join("plan"), &sim("m4")).unwrap();
    folder
}

#[test]
fn states_last_from_run_to_run_until_a_reset() {
    let folder = compiled(COUNTER);
    for (name, options) in
        [("model.mil", cpu()), ("model.mil", sim("m4")), ("plan", cpu()), ("plan", sim("m4"))]
    {
        let mut model = Model::load(folder.path().join(name), &options).unwrap();
        assert_eq!((model.input_names(), model.outputs().len()), (vec!["x"], 1));
        let count = |model: &mut Model| model.run(&[("x", ones(&[1, 2]))]).unwrap()["y"].to_f32()[0];
        assert_eq!([count(&mut model), count(&mut model), count(&mut model)], [1.0, 2.0, 3.0]);
        model.reset();
        assert_eq!(count(&mut model), 1.0);
    }
}

#[test]
fn a_reset_clears_the_caches_of_attention_too() {
    let folder = compiled(crate::samples::CACHED_ATTENTION);
    for name in ["model.mil", "plan"] {
        for options in [cpu(), sim("m4")] {
            assert_reset_clears_caches(&mut Model::load(folder.path().join(name), &options).unwrap());
        }
    }
}

#[test]
fn an_error_gives_its_rule_and_its_place_as_fields() {
    let misspelt = COUNTER.replace("add(", "addd(");
    let error = Model::from_mil(&misspelt, &cpu()).err().unwrap();
    assert_eq!((error.op(), error.name(), error.line()), (Some("addd"), Some("y"), Some(4)));

    let too_wide = r#"program(1.3) [] {
        func main<ios18>(tensor<fp16, [1, 1, 1, 70000]> x) {
            tensor<fp16, [1, 1, 1, 70000]> y = relu(x = x);
        } -> (y);
    }"#;
    let error = Model::from_mil(too_wide, &sim("m1").as_is(true)).err().unwrap();
    assert_eq!(error.rule(), Some("R-DIM"), "{error}");
}

#[test]
fn an_error_names_the_callers_setting_and_no_flag() {
    let error = Model::from_mil(RANGED, &cpu().context(64)).err().unwrap();
    assert_eq!(error.to_string(), "`context` only applies to a language model");
    assert_eq!(error.settings().map(Setting::name).collect::<Vec<_>>(), ["context"]);
    let as_variable = |setting: &Setting| format!("${}", setting.name().to_uppercase());
    assert_eq!(error.spelt(as_variable), "$CONTEXT only applies to a language model");

    let notes = std::sync::Arc::new(std::sync::Mutex::new(String::new()));
    let heard = notes.clone();
    let options = Options::new().spell_settings(as_variable).on_event(move |event| {
        if let anekit::Event::Note(note) = event {
            heard.lock().unwrap().push_str(note);
        }
    });
    let folder = compiled(RANGED);
    anekit::compile(folder.path().join("model.mil"), folder.path().join("again"), &options).unwrap();
    assert!(notes.lock().unwrap().contains("using x=3, which $SHAPE changes"));
}

#[test]
fn a_flexible_input_keeps_to_its_range_and_compiles_at_its_default() {
    let folder = compiled(RANGED);
    assert_eq!(Model::load(folder.path().join("plan"), &cpu()).unwrap().inputs()[0].to_string(), "fp16 [3]");
    let mut model = Model::load(folder.path().join("model.mil"), &cpu()).unwrap();
    assert_eq!(model.run(&[("x", ones(&[4]))]).unwrap()["y"].shape(), [4]);
    assert!(message(model.run(&[("x", ones(&[5]))])).contains("[2 to 4]"));
}

#[test]
fn a_small_input_may_decide_a_shape() {
    let mut model = Model::from_mil(FOLDING, &cpu()).unwrap();
    for shape in [[2, 3], [6, 1]] {
        let outputs = model
            .run(&[("x", ones(&[6])), ("shape", Tensor::from_i32(&[2], shape.into()).unwrap())])
            .unwrap();
        assert_eq!(outputs["y"].shape(), shape.map(|extent| extent as usize));
    }
}

//! Graphs whose shapes vary, against the budget of compiles.

use anekit::engine::Usage;
use anekit::{Device, Model, Options, Placement, Tensor};

use crate::process::isolated;

/// Padding would change its answer.
const MEAN: &str = "program(1.3) { func main<ios18>(tensor<fp32, [1, ?]> x) {
    tensor<fp32, [1, 1]> y = reduce_mean(x = x, axes = tensor<int32, [1]>([1]), keep_dims = bool(true));
} -> (y); }";

fn on_ane() -> Options {
    Options::new().device(Device::Ane).placement(Placement::Engine).threads(1)
}

#[test]
fn lengths_never_spend_the_budget_even_if_each_recurs() {
    isolated(&[("ANEKIT_MAX_COMPILES", "16")], || {
        let mut model = Model::from_mil(MEAN, &on_ane()).unwrap();
        let mut on_engine = 0;
        for length in (10..60).flat_map(|length| [length; 3]) {
            let outputs =
                model.run(&[("x", Tensor::from_f32(&[1, length], vec![1.0; length]).unwrap())]).unwrap();
            assert!((outputs["y"].to_f32()[0] - 1.0).abs() < 0.01);
            on_engine += usize::from(outputs.engine_mac_fraction() > 0.0);
        }
        // The self-check is one compile. Four lengths have three calls on the engine, and three have their last.
        assert_eq!((Usage::current().compiles, on_engine), (8, 15));
    });
}

#[test]
fn a_folder_of_several_shapes_runs_though_its_program_of_several_functions_is_refused() {
    isolated(&[("STANDIN_REJECT", "func procedure001<")], || {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/plans/v5-shapes");
        let mut model = Model::load(folder, &on_ane()).unwrap();
        for rows in [3, 1] {
            let outputs =
                model.run(&[("x", Tensor::from_f32(&[rows, 2], vec![1.0; 2 * rows]).unwrap())]).unwrap();
            assert_eq!(
                (outputs["y"].to_f32(), outputs.engine_mac_fraction()),
                ([4.0, 6.0].repeat(rows), 1.0)
            );
        }
    });
}

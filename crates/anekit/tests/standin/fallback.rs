//! What `auto` does with a call that the engine gets wrong and that no new plan can mend.

use anekit::{DType, Device, Graph, Model, Options, Placement, Tensor};

use crate::process::isolated;

#[test]
fn auto_gives_the_cpus_answer_where_a_named_device_warns() {
    isolated(&[], || {
        let mut graph = Graph::new();
        let [x, offset] = ["x", "offset"].map(|name| graph.input(name, DType::Fp32, &[64]).unwrap());
        let sum = graph.add(x, offset).unwrap();
        let y = graph.op("sub", [("x", sum.into()), ("y", offset.into())]).unwrap();
        graph.output("y", y).unwrap();
        let inputs = |offset| {
            [("x", 3.0), ("offset", offset)]
                .map(|(name, number)| (name, Tensor::from_f32(&[64], vec![number; 64]).unwrap()))
        };
        let load = |device| {
            Model::from_graph(
                &graph,
                &Options::new().device(device).placement(Placement::Engine).cache(false),
            )
            .unwrap()
        };

        let mut model = load(Device::Auto);
        for (offset, share) in [(1.0, 1.0), (30000.0, 0.0), (30000.0, 0.0), (1.0, 1.0)] {
            let outputs = model.run(&inputs(offset)).unwrap();
            assert_eq!((outputs["y"].to_f32()[0], outputs.engine_mac_fraction()), (3.0, share));
            assert!(outputs.warnings().is_empty() && model.device() == Device::Ane);
        }
        let outputs = load(Device::Ane).run(&inputs(30000.0)).unwrap();
        assert_eq!(outputs["y"].to_f32()[0], 0.0);
        assert!(outputs.warnings()[0].contains("goes wrong at sub `y`"), "{outputs:?}");
    });
}

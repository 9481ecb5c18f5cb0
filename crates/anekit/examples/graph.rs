//! Builds a two-layer network and runs it on the CPU and on a simulated M1.

use anekit::{DType, Device, Graph, Model, Options, Tensor};

fn wave(shape: &[usize], pitch: f32) -> anekit::Result<Tensor> {
    Tensor::from_f32(shape, (0..shape.iter().product()).map(|at| (at as f32 * pitch).sin() / 4.0).collect())
}

fn main() -> anekit::Result<()> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::Fp32, &[1, 64])?;
    let (first, second) = (graph.constant(&wave(&[128, 64], 0.7)?), graph.constant(&wave(&[4, 128], 1.3)?));
    let hidden = graph.linear(x, first, None)?;
    let hidden = graph.op("gelu", [("x", hidden.into())])?;
    let logits = graph.linear(hidden, second, None)?;
    let probabilities = graph.softmax(logits)?;
    graph.output("probabilities", probabilities)?;

    for device in [Device::Cpu, Device::Sim] {
        let mut model = Model::from_graph(&graph, &Options::new().device(device).chip("m1".parse()?))?;
        let outputs = model.run(&[("x", wave(&[1, 64], 0.7)?)])?;
        println!("{device}: {:?}", outputs["probabilities"].to_f32());
    }
    Ok(())
}

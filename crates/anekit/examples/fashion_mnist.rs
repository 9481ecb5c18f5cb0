//! Trains a small CNN on Fashion-MNIST (Zalando Research, MIT licence).
//!
//! Usage: `fashion_mnist [FOLDER [DEVICE]]`. The folder holds the four `.gz` files; by default it is where
//! Debian's `dataset-fashion-mnist` puts them. It fails unless the test accuracy reaches 88%.

use std::error::Error;
use std::io::Read;
use std::path::Path;

use anekit::{DType, Graph, Model, Options, Tensor, TrainOptions, Trainer, Value};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

const BATCH: usize = 50;
const EPOCHS: usize = 2;
const SIDE: usize = 28;
const CLASSES: usize = 10;

struct Examples {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl Examples {
    fn read(folder: &Path, split: &str) -> Result<Self, Box<dyn Error>> {
        let read = |name: &str, header: usize| -> Result<Vec<u8>, Box<dyn Error>> {
            let path = folder.join(format!("{split}-{name}-ubyte.gz"));
            let file = std::fs::File::open(&path).map_err(|error| format!("{}: {error}", path.display()))?;
            let mut bytes = Vec::new();
            flate2::read::GzDecoder::new(file).read_to_end(&mut bytes)?;
            Ok(bytes.split_off(header.min(bytes.len())))
        };
        Ok(Self { pixels: read("images-idx3", 16)?, labels: read("labels-idx1", 8)? })
    }

    fn batch(&self, indices: &[usize]) -> anekit::Result<[(&'static str, Tensor); 2]> {
        let pixels = indices.iter().flat_map(|index| &self.pixels[index * SIDE * SIDE..][..SIDE * SIDE]);
        let images = Tensor::from_f32(
            &[BATCH, 1, SIDE, SIDE],
            pixels.map(|&pixel| f32::from(pixel) / 90.0 - 0.8).collect(),
        )?;
        let labels =
            Tensor::from_i32(&[BATCH], indices.iter().map(|&index| self.labels[index].into()).collect())?;
        Ok([("images", images), ("labels", labels)])
    }
}

/// Two stages of convolution and pooling, then a linear layer. `value` supplies each parameter.
fn network(
    graph: &mut Graph,
    mut value: impl FnMut(&str, &[usize]) -> anekit::Result<Tensor>,
) -> anekit::Result<Value> {
    let mut x = graph.input("images", DType::Fp32, &[BATCH, 1, SIDE, SIDE])?;
    let mut layer = |graph: &mut Graph, name: &str, shape: &[usize]| -> anekit::Result<_> {
        let bias = format!("{name}_bias");
        Ok((
            graph.parameter(name, &value(name, shape)?)?,
            graph.parameter(&bias, &value(&bias, &shape[..1])?)?,
        ))
    };
    for (name, inputs, outputs) in [("first", 1, 16), ("second", 16, 32)] {
        let (weight, bias) = layer(graph, name, &[outputs, inputs, 3, 3])?;
        x = graph.op("conv", [("x", x.into()), ("weight", weight.into()), ("bias", bias.into())])?;
        x = graph.op(
            "max_pool",
            [("x", x.into()), ("kernel_sizes", vec![2, 2].into()), ("strides", vec![2, 2].into())],
        )?;
        x = graph.relu(x)?;
    }
    let flat = graph.op("reshape", [("x", x.into()), ("shape", vec![BATCH as i32, -1].into())])?;
    let (weight, bias) = layer(graph, "head", &[CLASSES, graph.shape(flat)?[1]])?;
    graph.linear(flat, weight, Some(bias))
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().nth(1).unwrap_or("/usr/share/datasets/fashion-mnist".into());
    let options = Options::new().device(std::env::args().nth(2).as_deref().unwrap_or("auto").parse()?);
    let (train, test) = (Examples::read(folder.as_ref(), "train")?, Examples::read(folder.as_ref(), "t10k")?);
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);

    let mut graph = Graph::new();
    let logits = network(&mut graph, |_, shape| {
        let reach =
            if shape.len() == 1 { 0.0 } else { (3.0 / shape[1..].iter().product::<usize>() as f32).sqrt() };
        Tensor::from_f32(
            shape,
            (0..shape.iter().product()).map(|_| random.random_range(-reach..=reach)).collect(),
        )
    })?;
    let labels = graph.input("labels", DType::Int32, &[BATCH])?;
    let loss = graph.cross_entropy(logits, labels)?;
    let mut order: Vec<_> = (0..train.labels.len()).collect();
    let settings =
        TrainOptions::new().learning_rate(0.006).warmup(50).decay_steps(EPOCHS * order.len() / BATCH);
    let mut trainer = Trainer::new(&graph, loss, &options, &settings)?;
    for epoch in 1..=EPOCHS {
        order.shuffle(&mut random);
        let losses = order.chunks_exact(BATCH).map(|indices| Ok(trainer.step(&train.batch(indices)?)?.loss));
        let total = losses.sum::<anekit::Result<f32>>()?;
        println!("epoch {epoch} on {}: loss {:.3}", trainer.device(), total / (order.len() / BATCH) as f32);
    }

    let trained: std::collections::HashMap<_, _> = trainer.parameters().into_iter().collect();
    let mut graph = Graph::new();
    let logits = network(&mut graph, |name, _| Ok(trained[name].clone()))?;
    graph.output("logits", logits)?;
    let (mut model, mut right) = (Model::from_graph(&graph, &options)?, 0);
    for indices in (0..test.labels.len()).collect::<Vec<_>>().chunks_exact(BATCH) {
        let logits = model.run(&test.batch(indices)?[..1])?["logits"].to_f32();
        let is_right = |&(row, &index): &(&[f32], &usize)| {
            row.iter().all(|logit| *logit <= row[usize::from(test.labels[index])])
        };
        right += logits.chunks(CLASSES).zip(indices).filter(is_right).count();
    }
    let accuracy = 100.0 * right as f32 / test.labels.len() as f32;
    println!("test accuracy {accuracy:.1}%");
    if accuracy >= 88.0 { Ok(()) } else { Err("the network did not learn well enough".into()) }
}

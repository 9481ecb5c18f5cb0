//! Tries one node alone, for a caller that must say which nodes it takes before it has seen any data.

use anekit_mil::{Error, Function, Result, bail};

use super::{Dim, File, Model, Port, Translation, ops, schema};

/// What a flexible axis is tried with. A list of sizes needs the rank of its tensor, and a window needs room.
const EXTENTS: [usize; 6] = [1, 2, 3, 4, 5, 16];
const MOST_RANK: usize = 5;

pub enum Trial {
    /// The node's inputs have fixed shapes, and this is its translation.
    Translated(Function),
    /// Nothing speaks against the node, but its translation waits for shapes or values.
    Open,
}

/// Whether the op multiplies matrices. ONNX and Microsoft's domain name all of those after a few.
pub fn has_product(node: &schema::Node) -> bool {
    let kinds = ["Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"];
    kinds.iter().any(|kind| node.op_type.contains(kind))
}

/// Whether the op is always a stage of its own, on the host.
pub fn is_for_host(node: &schema::Node) -> bool {
    ops::is_random(node) || ops::sized_by_data(node).is_some()
}

/// The error says why the one node of `graph` cannot be translated.
///
/// Flexible shapes have to be guessed, and a guess may be at fault itself. So then an error only counts if no guess
/// passes, and most have that very error.
pub fn try_node(graph: schema::Graph, opsets: &[schema::Opset]) -> Result<Trial> {
    if let Err(fault) = ops::lookup(&graph.node[0]) {
        bail!("{fault} is not supported");
    }
    let is_dropout = graph.node[0].op_type == "Dropout";
    let model = Model::new(File::of_graph(graph, opsets))?;
    let guesses = guesses(&model.inputs);
    let mut errors = Vec::new();
    for shapes in &guesses {
        match model.whole.translate(shapes, &[]) {
            Ok(Translation::Done { function, .. }) if guesses.len() == 1 => {
                return Ok(Trial::Translated(function));
            }
            Ok(Translation::NeedsData(_)) if is_dropout => bail!("an input may put it in training mode"),
            Ok(_) => return Ok(Trial::Open),
            Err(error) => errors.push(error),
        }
    }
    let texts: Vec<_> = errors.iter().map(Error::to_string).collect();
    let is_of_most = |text: &String| 2 * texts.iter().filter(|other| *other == text).count() > texts.len();
    match texts.iter().position(is_of_most) {
        Some(index) => Err(errors.swap_remove(index)),
        None => Ok(Trial::Open),
    }
}

/// Different sets of shapes that the inputs might have.
fn guesses(inputs: &[Port]) -> Vec<Vec<Vec<usize>>> {
    let mut guesses = Vec::new();
    for extent in EXTENTS {
        for rank in 0..=MOST_RANK {
            let shapes: Vec<_> = inputs.iter().map(|input| guess(input, rank, extent)).collect();
            if !guesses.contains(&shapes) {
                guesses.push(shapes);
            }
        }
    }
    guesses
}

fn guess(input: &Port, rank: usize, extent: usize) -> Vec<usize> {
    let Some(dims) = &input.dims else { return vec![extent; rank] };
    dims.iter().map(|dim| if let Dim::Fixed(fixed) = dim { *fixed } else { extent }).collect()
}

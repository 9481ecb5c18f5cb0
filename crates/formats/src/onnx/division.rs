//! Sets apart the nodes that a change of shape reaches, so that the others need not be translated again.
//!
//! In a decoder whose past grows, those are the attention of each layer. Its layers are alike, so they share one stage,
//! and a new length costs the translation of a few dozen nodes. Any split gives the same answers, so which nodes are set
//! apart is only a matter of speed, and is found by comparing two translations.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use anekit_mil::{Tensor, TensorType};
use prost::Message;

use super::flow::{self, Dependence, Flow, Source};
use super::part::{At, Kind, NodeAt, Part, Translation};
use super::schema;
use super::split::{Layout, Split};

/// An initializer of more elements is a weight, which is no other layer's.
const MOST_COMPARED: usize = 64;

/// The types of each node's results, by the node's address.
pub type Types = HashMap<usize, Vec<Option<TensorType>>>;

pub fn address(node: &schema::Node) -> usize {
    std::ptr::from_ref(node).addr()
}

impl Part {
    /// Stages of which few have other shapes for `data` than for the `earlier` shapes, if there are such. They hold only
    /// while the inputs that are listed beside them keep their values.
    pub fn divide(&self, earlier: &[Vec<usize>], data: &[Tensor]) -> Option<(Split, Vec<usize>)> {
        let shapes: Vec<_> = data.iter().map(|tensor| tensor.shape().to_vec()).collect();
        let (now, deciding) = self.types(&shapes, data)?;
        if deciding.iter().any(|&input| earlier[input] != shapes[input]) {
            return None;
        }
        let (before, _) = self.types(earlier, data)?;
        let (part, deciding) = self.with_branch_taken(&now).unwrap_or_else(|| (self.clone(), Vec::new()));
        let flow = Flow::of(&part)?;

        // Whether a node's result is an integer that may differ, or anything of another shape.
        let types = |types: &'_ Types, node: usize, output: usize| {
            types.get(&address(flow.nodes[node]))?.get(output)?.clone()
        };
        let mut is_reached: Vec<bool> = Vec::new();
        for reads in &flow.reads {
            let varies = |read: &Source| match *read {
                Source::Input(input) => earlier[input] != shapes[input],
                Source::Stored(_) => false,
                Source::Made(node, output) => {
                    let ty = types(&now, node, output);
                    let is_same_float =
                        ty == types(&before, node, output) && ty.is_some_and(|ty| ty.dtype.is_float());
                    is_reached[node] && !is_same_float
                }
            };
            is_reached.push(reads.iter().any(varies));
        }
        let is_float = |node: usize| types(&now, node, 0).is_none_or(|ty| ty.dtype.is_float());
        let dependences: Vec<Dependence> = flow.dependences(&part, |node| is_reached[node] && is_float(node));
        let mut layout = Layout::new(&part, &flow, &dependences, is_reached);
        layout.delay();
        let mut split = layout.split(Kind::Varying);
        share_alike(&mut split)?;
        let varying =
            split.parts.iter().filter(|part| part.kind == Kind::Varying).map(|part| part.nodes.len());
        (3 * varying.sum::<usize>() <= 2 * part.nodes.len()).then_some((split, deciding))
    }

    /// Also gives the inputs that decided a shape. `data` is only read for those.
    fn types(&self, shapes: &[Vec<usize>], data: &[Tensor]) -> Option<(Types, Vec<usize>)> {
        let fitting = |(tensor, shape): (&Tensor, &Vec<usize>)| {
            if tensor.shape() == shape {
                tensor.clone()
            } else {
                Tensor::placeholder(tensor.ty().with_shape(&shape[..]))
            }
        };
        let data: Vec<_> = data.iter().zip(shapes).map(fitting).collect();
        let emitter = self.emitter();
        emitter.record_types();
        self.walk(&emitter, shapes, &data, &Cell::new(0)).ok()?;
        let types = emitter.recorded_types();
        let Translation::Done { deciding, .. } = emitter.finish() else { return None };
        Some((types, deciding))
    }

    /// Exporters merge a decoder's first step and its later ones into one `If` on an input. Gives the part with the
    /// nodes of the branch that ran in its place, and that input.
    fn with_branch_taken(&self, types: &Types) -> Option<(Self, Vec<usize>)> {
        let position = self.all_nodes().position(|node| node.op_type == "If")?;
        let NodeAt::InFile(At { branch: None, index }) = self.nodes[position] else { return None };
        let node = &self.file.graph.node[index];
        let condition = self.inputs.iter().position(|input| Some(&input.name) == node.input.first())?;
        let has_run = |attribute: &schema::Attribute| {
            attribute.g.iter().flat_map(|graph| &graph.node).any(|node| types.contains_key(&address(node)))
        };
        let branch = Some((index, node.attribute.iter().position(has_run)?));
        let graph = self.file.graph_at(branch);
        let mut nodes: Vec<_> =
            (0..graph.node.len()).map(|index| NodeAt::InFile(At { branch, index })).collect();
        for (result, name) in
            graph.output.iter().zip(&node.output).filter(|(result, name)| result.name != **name)
        {
            let (input, output) = (vec![result.name.clone()], vec![name.clone()]);
            nodes.push(NodeAt::Added(Arc::new(schema::Node {
                input,
                output,
                op_type: "Identity".into(),
                ..Default::default()
            })));
        }
        let mut part = self.clone();
        part.nodes.splice(position..=position, nodes);
        part.stored.extend((0..graph.initializer.len()).map(|index| At { branch, index }));
        Some((part, vec![condition]))
    }

    /// Equal for parts that do the same to their inputs.
    fn structure(&self) -> Option<Vec<Vec<u8>>> {
        let flow = Flow::of(self)?;
        let spell = |source: &Source| match *source {
            Source::Input(input) => format!("input {input} {}", self.inputs[input].is_extent),
            Source::Made(node, output) => format!("made {node} {output}"),
            Source::Stored(index) => {
                let stored = self.file.stored(self.stored[index]);
                let small =
                    self.file.store.tensor(stored).ok().filter(|tensor| tensor.count() <= MOST_COMPARED);
                small.map_or(format!("stored {}", stored.name), |small| {
                    format!("{} {:?}", small.ty(), &**small.bytes())
                })
            }
        };
        let mut items = vec![flow.outputs.iter().map(spell).collect::<Vec<_>>().join(", ").into_bytes()];
        for (node, reads) in flow.nodes.iter().zip(&flow.reads) {
            // An inner graph reads values by their names.
            if flow::graphs(node).next().is_some() {
                items.push(address(node).to_le_bytes().into());
            }
            let given = [&node.input, &node.output]
                .map(|names| names.iter().map(String::is_empty).collect::<Vec<_>>());
            let reads: Vec<_> = reads.iter().map(spell).collect();
            items.push(
                format!("{:?} {given:?} {reads:?}", (&node.domain, &node.op_type, &node.overload))
                    .into_bytes(),
            );
            items.extend(node.attribute.iter().map(Message::encode_to_vec));
        }
        Some(items)
    }
}

/// Lets the steps whose stages vary, and are alike, call the first of those.
fn share_alike(split: &mut Split) -> Option<()> {
    let mut known = HashMap::new();
    let parts = std::mem::take(&mut split.parts);
    for (step, part) in split.steps.iter_mut().zip(parts) {
        step.stage = split.parts.len();
        if part.kind == Kind::Varying {
            step.stage = *known.entry(part.structure()?).or_insert(step.stage);
        }
        if step.stage == split.parts.len() {
            split.parts.push(part);
        }
    }
    Some(())
}

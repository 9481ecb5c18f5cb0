//! Some of a graph's nodes, with the values that they take and give. It is the whole graph, or a stage of one.

use std::cell::Cell;
use std::sync::Arc;

use anekit_mil::{DType, Function, Result, Tensor, TensorType, invalid};

use super::emitter::Emitter;
use super::ports::Names;
use super::split::Split;
use super::{File, Port, schema, split, walk};

/// The name of the last input of a graph that draws random numbers. It holds the seed and the number of the call.
pub const DRAW: &str = "anekit.draw";

pub enum Translation {
    Done {
        function: Function,
        /// The inputs whose values went into the function, so that it holds for those values only.
        deciding: Vec<usize>,
    },
    /// A shape depends on the values of an input, and there was no data. The error says which.
    NeedsData(anekit_mil::Error),
    /// A size depends on what the graph computes, or it draws random numbers.
    InStages(Split),
}

#[derive(Clone)]
pub struct Part {
    pub(super) file: Arc<File>,
    pub(super) nodes: Vec<NodeAt>,
    pub(super) stored: Vec<At>,
    pub(super) inputs: Vec<Crossing>,
    pub(super) outputs: Vec<Crossing>,
    pub(super) names: Names,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Whole,
    Stage,
    /// A stage that a change of shape reaches.
    Varying,
    /// Its nodes are worked out as they are translated, from any of the data.
    Worked,
}

/// A node or an initializer, by its index in the main graph or in a branch.
#[derive(Clone, Copy)]
pub(super) struct At {
    /// The index of an `If` in the main graph, and of its attribute.
    pub branch: Option<(usize, usize)>,
    pub index: usize,
}

#[derive(Clone)]
pub(super) enum NodeAt {
    InFile(At),
    /// Hands on a branch's result under the name of its `If`'s.
    Added(Arc<schema::Node>),
}

/// A value that enters or leaves a part.
#[derive(Clone)]
pub struct Crossing {
    pub name: String,
    pub identifier: String,
    /// Present if it is a port of the model.
    pub port: Option<Port>,
    pub flexible_axes: Vec<usize>,
    /// It follows from shapes alone, and so is a constant of each translation.
    pub is_extent: bool,
}

impl Crossing {
    pub fn of_port(port: &Port) -> Self {
        Self {
            name: port.name.clone(),
            identifier: port.identifier.clone(),
            port: Some(port.clone()),
            flexible_axes: port.flexible_axes(),
            is_extent: false,
        }
    }
}

impl File {
    pub(super) fn graph_at(&self, branch: Option<(usize, usize)>) -> &schema::Graph {
        let Some((node, attribute)) = branch else { return &self.graph };
        self.graph.node[node].attribute[attribute].g.as_ref().expect("a branch is a graph")
    }

    pub(super) fn node<'a>(&'a self, at: &'a NodeAt) -> &'a schema::Node {
        match at {
            NodeAt::InFile(at) => &self.graph_at(at.branch).node[at.index],
            NodeAt::Added(node) => node,
        }
    }

    pub(super) fn stored(&self, at: At) -> &schema::Tensor {
        &self.graph_at(at.branch).initializer[at.index]
    }
}

impl Part {
    pub(super) fn whole(file: File, inputs: &[Port], outputs: &[Port], mut names: Names) -> Self {
        let all = |count: usize| (0..count).map(|index| At { branch: None, index });
        let mut inputs: Vec<_> = inputs.iter().map(Crossing::of_port).collect();
        if file.draws {
            let identifier = names.claim(DRAW);
            inputs.push(Crossing {
                name: DRAW.into(),
                identifier,
                port: None,
                flexible_axes: Vec::new(),
                is_extent: false,
            });
        }
        Self {
            nodes: all(file.graph.node.len()).map(NodeAt::InFile).collect(),
            stored: all(file.graph.initializer.len()).collect(),
            file: file.into(),
            inputs,
            outputs: outputs.iter().map(Crossing::of_port).collect(),
            names,
            kind: Kind::Whole,
        }
    }

    /// Whether it is translated for each call's data, which leaves little or nothing to run.
    pub fn is_worked_out(&self) -> bool {
        self.kind == Kind::Worked
    }

    /// For each input, the axes that may have any extent.
    pub fn flexible_axes(&self) -> Vec<Vec<usize>> {
        self.inputs.iter().map(|input| input.flexible_axes.clone()).collect()
    }

    pub(super) fn all_nodes(&self) -> impl Iterator<Item = &schema::Node> {
        self.nodes.iter().map(|at| self.file.node(at))
    }

    /// Translates for a shape of each input. `data` is empty or holds every input; it is read only where a
    /// shape or a branch depends on it.
    pub fn translate(&self, shapes: &[Vec<usize>], data: &[Tensor]) -> Result<Translation> {
        if self.kind == Kind::Whole
            && let Some(split) = split::at_sizes(self, None)
        {
            return Ok(Translation::InStages(split));
        }
        if data.is_empty() && self.inputs.iter().any(|input| input.port.is_none()) {
            return Ok(Translation::NeedsData(invalid!("a stage takes what an earlier one gives")));
        }
        let emitter = self.emitter();
        let position = Cell::new(0);
        match self.walk(&emitter, shapes, data, &position) {
            Ok(()) => Ok(emitter.finish()),
            Err(error) if emitter.needs_stages() => {
                split::at_sizes(self, Some(position.get())).map(Translation::InStages).ok_or(error)
            }
            Err(error) if emitter.lacked_data() => Ok(Translation::NeedsData(error)),
            Err(error) => Err(error),
        }
    }

    pub(super) fn emitter(&self) -> Emitter {
        let first = self.nodes.iter().find_map(|at| match at {
            NodeAt::InFile(at) if self.file.graph_at(at.branch).node[at.index].op_type != "Constant" => {
                Some(at.index)
            }
            _ => None,
        });
        let stage = first.filter(|_| self.kind != Kind::Whole);
        Emitter::new(self.names.clone(), stage, self.is_worked_out())
    }

    /// `position` is left at the node that was met last.
    pub(super) fn walk(
        &self,
        emitter: &Emitter,
        shapes: &[Vec<usize>],
        data: &[Tensor],
        position: &Cell<usize>,
    ) -> Result<()> {
        let mut inputs = Vec::new();
        for (index, (input, shape)) in self.inputs.iter().zip(shapes).enumerate() {
            // Steps that share a stage may give it other types than the first did.
            let dtype = data.get(index).map(Tensor::dtype).or(input.port.as_ref().map(|port| port.dtype));
            let dtype = dtype.expect("only ports do without data");
            inputs.push((
                input.name.as_str(),
                emitter.input(input, TensorType::new(dtype, &shape[..]), data.get(index)),
            ));
        }
        for (input, (_, id)) in self.inputs.iter().zip(&mut inputs) {
            if input.is_extent {
                *id = emitter.tensor(emitter.deciding_input(*id)).id;
            }
        }
        let stored = self.stored.iter().map(|&at| self.file.stored(at));
        let nodes =
            self.all_nodes().enumerate().inspect(|(index, _)| position.set(*index)).map(|(_, node)| node);
        let names = self.outputs.iter().map(|output| &output.name);
        let results = walk::part(&self.file, emitter, stored, inputs, nodes, names)?;
        self.outputs.iter().zip(results).try_for_each(|(output, result)| emitter.output(output, result))
    }
}

/// The last input of a graph that draws random numbers, for one call.
pub fn draw(seed: u64, call: u64) -> Tensor {
    Tensor::from_integers(TensorType::new(DType::UInt64, [2]), [seed, call].map(i128::from))
}

//! Parts a graph into stages.
//!
//! Some nodes are set *apart*, and each node gets a phase: an odd one if it is apart, and else an even one. The nodes of
//! a phase make a stage. Constants and shape arithmetic get no phase, but are copied into each stage that reads them.

use std::collections::{BTreeSet, HashMap};

use anekit_mil::stages::Step;

use super::flow::{Dependence, Flow, Source};
use super::ops;
use super::part::{Crossing, Kind, Part};
use super::ports::Names;

pub struct Split {
    pub parts: Vec<Part>,
    pub steps: Vec<Step>,
    pub outputs: Vec<usize>,
}

/// Sets apart the nodes whose results have sizes that depend on data, and those that draw random numbers.
///
/// `blocked` is a node that needs the values of its inputs to be translated. `None` if there is nothing to part.
pub(super) fn at_sizes(part: &Part, blocked: Option<usize>) -> Option<Split> {
    let is_suspect = |node| ops::sized_by_data(node).is_some() || part.file.is_random(node);
    if blocked.is_none() && !part.all_nodes().any(is_suspect) {
        return None;
    }
    let flow = Flow::of(part)?;
    let dependences = flow.dependences(part, |_| false);
    let is_apart = |node: usize| dependences[node] == Dependence::Data && is_suspect(flow.nodes[node]);
    let mut layout = Layout::new(part, &flow, &dependences, (0..flow.nodes.len()).map(is_apart).collect());
    match blocked {
        Some(node) if layout.phases[node].is_some() => layout.unblock(node),
        // An output does not need it, so it is left out.
        Some(_) => {}
        None if layout.phases.iter().flatten().all(|phase| phase % 2 == 0) && !part.file.draws => {
            return None;
        }
        None => {}
    }
    Some(layout.split(Kind::Worked))
}

pub(super) struct Layout<'a> {
    part: &'a Part,
    flow: &'a Flow<'a>,
    dependences: &'a [Dependence],
    is_apart: Vec<bool>,
    is_copied: Vec<bool>,
    /// For a node that is copied, the first phase in which it could be. `None` for one that no output needs.
    phases: Vec<Option<usize>>,
}

impl<'a> Layout<'a> {
    /// Puts each node in the first phase that it can have.
    pub fn new(
        part: &'a Part,
        flow: &'a Flow<'a>,
        dependences: &'a [Dependence],
        is_apart: Vec<bool>,
    ) -> Self {
        let outputs: BTreeSet<_> = flow.outputs.iter().filter_map(|output| output.node()).collect();
        let is_copied = |node: usize| {
            let reads_data =
                flow.reads[node].iter().any(|read| read.dependence(part, dependences) == Dependence::Data);
            // Only tensors can pass between stages.
            let is_copyable = !reads_data || ops::makes_sequence(flow.nodes[node]);
            is_copyable && !is_apart[node] && !outputs.contains(&node)
        };
        let is_copied = (0..flow.nodes.len()).map(is_copied).collect();
        let phases = flow.live().into_iter().map(|is_live| is_live.then_some(0)).collect();
        let mut layout = Self { part, flow, dependences, is_apart, is_copied, phases };
        layout.settle();
        layout
    }

    /// Moves nodes on until each has a phase of its kind, and none comes before what it reads.
    fn settle(&mut self) {
        for node in 0..self.phases.len() {
            let Some(own) = self.phases[node] else { continue };
            let first = self.flow.makers(node).filter_map(|maker| self.phases[maker]).fold(own, usize::max);
            let is_wrong_kind = !self.is_copied[node] && (first % 2 == 1) != self.is_apart[node];
            self.phases[node] = Some(first + usize::from(is_wrong_kind));
        }
    }

    /// Makes inputs of all that a node reads. If they are inputs already, it is set apart.
    fn unblock(&mut self, node: usize) {
        let mut pending = vec![node];
        let mut waits = false;
        let mut seen = BTreeSet::new();
        while let Some(reader) = pending.pop() {
            for maker in self.flow.makers(reader).filter(|&maker| seen.insert(maker)) {
                if self.is_copied[maker] {
                    pending.push(maker);
                } else {
                    waits = true;
                }
            }
        }
        self.is_copied[node] = false;
        self.is_apart[node] = !waits;
        self.phases[node] = self.phases[node].map(|phase| phase + usize::from(waits));
        self.settle();
    }

    /// Moves each node to the last phase before its results are read, so that it can be fused with what reads them. One
    /// that only takes a steady value's shape stays beside that value.
    pub fn delay(&mut self) {
        let mut last = vec![None; self.phases.len()];
        for node in (0..self.phases.len()).rev() {
            let Some(mut phase) = self.phases[node] else { continue };
            match last[node] {
                Some(last) if self.is_copied[node] => phase = last,
                Some(last) if self.is_apart[node] => phase = last - usize::from(last % 2 == 0),
                Some(last) if self.dependences[node] == Dependence::Data => phase = last - last % 2,
                _ => {}
            }
            self.phases[node] = Some(phase);
            for maker in self.flow.makers(node) {
                last[maker] = Some(last[maker].map_or(phase, |known: usize| known.min(phase)));
            }
        }
    }

    /// The stages of the nodes that are apart are of the given kind.
    pub fn split(&self, kind: Kind) -> Split {
        let mut phases: Vec<Vec<usize>> = vec![Vec::new()];
        for (node, phase) in self.phases.iter().enumerate().filter(|(node, _)| !self.is_copied[*node]) {
            if let &Some(phase) = phase {
                phases.resize(phases.len().max(phase + 1), Vec::new());
                phases[phase].push(node);
            }
        }
        let mut drafts: Vec<_> = phases.iter().map(|nodes| self.draft(nodes)).collect();
        let wanted: Vec<_> =
            drafts.iter().flat_map(|draft| &draft.inputs).chain(&self.flow.outputs).copied().collect();
        for source in wanted {
            let phase = match source {
                Source::Input(_) => continue,
                Source::Stored(index) => {
                    drafts[0].stored.insert(index);
                    0
                }
                Source::Made(node, _) => self.phases[node].expect("it is needed"),
            };
            if !drafts[phase].outputs.contains(&source) {
                drafts[phase].outputs.push(source);
            }
        }

        let mut names = self.part.names.clone();
        let inputs = self.part.inputs.iter().cloned().enumerate();
        let mut values: HashMap<_, _> =
            inputs.map(|(index, input)| (Source::Input(index), (index, input))).collect();
        let mut split = Split { parts: Vec::new(), steps: Vec::new(), outputs: Vec::new() };
        for (phase, draft) in drafts.into_iter().enumerate().filter(|(_, draft)| !draft.outputs.is_empty()) {
            for &output in &draft.outputs {
                values.insert(output, (values.len(), self.crossing(output, &mut names)));
            }
            let inputs = draft.inputs.iter().map(|input| values[input].0).collect();
            split.steps.push(Step { stage: split.parts.len(), inputs });
            let [inputs, outputs] = [&draft.inputs, &draft.outputs]
                .map(|sources| sources.iter().map(|source| values[source].1.clone()).collect::<Vec<_>>());
            split.parts.push(Part {
                file: self.part.file.clone(),
                nodes: draft.nodes.iter().map(|&node| self.part.nodes[node].clone()).collect(),
                stored: draft.stored.iter().map(|&index| self.part.stored[index]).collect(),
                names: Names::taking(inputs.iter().chain(&outputs).map(|value| value.identifier.as_str())),
                inputs,
                outputs,
                kind: if phase % 2 == 1 { kind } else { Kind::Stage },
            });
        }
        split.outputs = self.flow.outputs.iter().map(|output| values[output].0).collect();
        split
    }

    /// The nodes of one phase, with copies of those that they need.
    fn draft(&self, own: &[usize]) -> Draft {
        let mut draft = Draft { nodes: own.iter().copied().collect(), ..Draft::default() };
        let mut pending = own.to_vec();
        while let Some(node) = pending.pop() {
            pending.extend(
                self.flow.makers(node).filter(|&maker| self.is_copied[maker] && draft.nodes.insert(maker)),
            );
        }
        for &source in draft.nodes.iter().flat_map(|&node| &self.flow.reads[node]) {
            match source {
                Source::Stored(index) => _ = draft.stored.insert(index),
                Source::Made(maker, _) if draft.nodes.contains(&maker) => {}
                _ if draft.inputs.contains(&source) => {}
                _ => draft.inputs.push(source),
            }
        }
        draft
    }

    fn crossing(&self, source: Source, names: &mut Names) -> Crossing {
        let is_extent = source.dependence(self.part, self.dependences) == Dependence::Shapes;
        let maker = source.node().map(|node| self.flow.nodes[node]);
        let flexible_axes = maker.and_then(ops::sized_by_data).unwrap_or_default().into();
        if let Some(output) = self.flow.outputs.iter().position(|&output| output == source) {
            return Crossing { is_extent, flexible_axes, ..self.part.outputs[output].clone() };
        }
        let Source::Made(node, output) = source else {
            unreachable!("any other value is at hand in every stage")
        };
        let name = self.flow.nodes[node].output[output].clone();
        Crossing { identifier: names.claim(&name), name, port: None, flexible_axes, is_extent }
    }
}

#[derive(Default)]
struct Draft {
    nodes: BTreeSet<usize>,
    stored: BTreeSet<usize>,
    inputs: Vec<Source>,
    outputs: Vec<Source>,
}

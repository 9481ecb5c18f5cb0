//! Groups the nodes that we can run into parts, each of which ONNX Runtime can replace by one node.
//!
//! No path may leave a part and come back to it. So each node gets a *phase*, which is even if it is ours and odd if not,
//! and is never before that of a node that it reads. The nodes of an even phase make a part.

use std::collections::BTreeMap;

pub struct Node {
    pub is_ours: bool,
    /// The earlier nodes whose results it reads.
    pub makers: Vec<usize>,
    /// It reads only constants and what follows from them, as the dequantising of a weight does.
    pub is_constant: bool,
}

/// The nodes of one part that are connected within it, in order.
pub type Piece = Vec<usize>;

/// The parts, in an order in which they can run. Any of a part's pieces may be left out of it.
pub fn parts(nodes: &[Node]) -> Vec<Vec<Piece>> {
    let phases = phases(nodes);
    let mut roots: Vec<_> = (0..nodes.len()).collect();
    for (index, node) in nodes.iter().enumerate() {
        for &maker in node.makers.iter().filter(|&&maker| phases[maker] == phases[index]) {
            let joined = root(&mut roots, index);
            roots[joined] = root(&mut roots, maker);
        }
    }
    let mut parts: BTreeMap<usize, BTreeMap<usize, Piece>> = BTreeMap::new();
    for index in (0..nodes.len()).filter(|&index| nodes[index].is_ours) {
        parts.entry(phases[index]).or_default().entry(root(&mut roots, index)).or_default().push(index);
    }
    parts.into_values().map(|pieces| pieces.into_values().collect()).collect()
}

fn phases(nodes: &[Node]) -> Vec<usize> {
    let mut phases: Vec<usize> = Vec::new();
    for node in nodes {
        let first = node.makers.iter().map(|&maker| phases[maker]).max().unwrap_or(0);
        let is_wrong_kind = first.is_multiple_of(2) != node.is_ours;
        phases.push(first + usize::from(is_wrong_kind));
    }
    // A weight must be a constant of the part that reads it, so what makes one waits for its first reader.
    let mut first_readers: Vec<Option<usize>> = vec![None; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        if node.is_ours
            && node.is_constant
            && let Some(reader) = first_readers[index]
        {
            phases[index] = reader - reader % 2;
        }
        for &maker in &node.makers {
            first_readers[maker] =
                Some(first_readers[maker].map_or(phases[index], |known| known.min(phases[index])));
        }
    }
    phases
}

fn root(roots: &mut [usize], mut node: usize) -> usize {
    while roots[node] != node {
        roots[node] = roots[roots[node]];
        node = roots[node];
    }
    node
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    fn node(is_ours: bool, makers: &[usize]) -> Node {
        Node { is_ours, makers: makers.into(), is_constant: false }
    }

    #[test]
    fn a_weight_goes_with_its_reader_and_a_side_branch_is_a_piece_of_its_own() {
        let weight = Node { is_constant: true, ..node(true, &[]) };
        let nodes = [weight, node(true, &[]), node(false, &[1]), node(true, &[0, 1, 2]), node(true, &[2])];
        assert_eq!(parts(&nodes), [vec![vec![1]], vec![vec![0, 3], vec![4]]]);
    }

    /// Whether the graph can be put in order once the nodes of each group are one.
    fn has_an_order(nodes: &[Node], groups: &[Vec<usize>]) -> bool {
        let is_alone = |index: &usize| groups.iter().all(|group| !group.contains(index));
        let mut waiting: Vec<_> = (0..nodes.len()).filter(is_alone).map(|index| vec![index]).collect();
        waiting.extend_from_slice(groups);
        let mut done = Vec::new();
        while let Some(next) = waiting.iter().position(|group| {
            let mut makers = group.iter().flat_map(|&index| &nodes[index].makers);
            makers.all(|maker| group.contains(maker) || done.contains(maker))
        }) {
            done.extend(waiting.remove(next));
        }
        waiting.is_empty()
    }

    #[test]
    fn any_choice_of_pieces_leaves_a_graph_that_can_run() {
        let chain = [node(true, &[]), node(false, &[0]), node(true, &[1])];
        assert!(!has_an_order(&chain, &[vec![0, 2]]));

        let mut random = ChaCha8Rng::seed_from_u64(0);
        for _ in 0..500 {
            let mut nodes: Vec<Node> = Vec::new();
            for index in 0..20 {
                let makers: Vec<_> =
                    (0..index).filter(|_| random.random_bool(1.2 / index.max(2) as f64)).collect();
                let is_constant =
                    makers.iter().all(|&maker| nodes[maker].is_constant) && random.random_bool(0.7);
                nodes.push(Node { is_ours: random.random_bool(0.7), makers, is_constant });
            }
            let parts = parts(&nodes);
            let mut all = parts.concat().concat();
            all.sort();
            assert!(all.into_iter().eq((0..20).filter(|&index| nodes[index].is_ours)));
            let mut chosen =
                |part: Vec<Piece>| part.into_iter().filter(|_| random.random_bool(0.8)).flatten().collect();
            let groups: Vec<_> = parts.into_iter().map(&mut chosen).collect();
            assert!(has_an_order(&nodes, &groups));
        }
    }
}

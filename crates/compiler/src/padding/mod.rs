//! Proves that a function for larger shapes gives the answers of one for smaller shapes, when its inputs are padded.
//!
//! The two functions are followed op by op. For each value we know where the elements of the smaller function's lie in
//! the larger one's, and each op must carry that on to its result. Nothing is assumed of what padding holds, but where
//! an op sums over it. There the proof rests on a [condition](Conditions) on a mask, which is checked for each call.

mod conditions;
mod movement;
mod places;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use anekit_mil::ops::Call;
use anekit_mil::{Function, ValueId};
pub use conditions::Conditions;
use conditions::Probe;
use places::Line;
pub use places::Places;

pub struct Proof {
    /// Where each of the smaller function's outputs lies in the larger one's.
    pub outputs: Vec<Places>,
    pub conditions: Conditions,
}

/// `inputs` says where each argument of `small` lies in that of `large`. `None` if padding might change an output.
pub fn prove(small: &Function, large: &Function, inputs: &[Places]) -> Option<Proof> {
    let are_alike = small.computations().map(|op| op.kind).eq(large.computations().map(|op| op.kind));
    if !are_alike || small.body.inputs.len() != inputs.len() {
        return None;
    }
    let mut prover = Prover { small, large, inputs, places: HashMap::new(), probe: Probe::new(large) };
    for (value, places) in pairs(&small.body.inputs, &large.body.inputs)?.into_iter().zip(inputs) {
        prover.places.insert(value, places.clone());
    }
    for (small_op, large_op) in small.computations().zip(large.computations()) {
        let op = Ops { small: Call::new(small, small_op), large: Call::new(large, large_op) };
        let places = prover.follow(op)?;
        for result in pairs(&small_op.results, &large_op.results)? {
            let places = places.clone().unwrap_or_else(|| prover.guess(result));
            if !places.joins(&small.ty(result.small).shape, &large.ty(result.large).shape) {
                return None;
            }
            prover.places.insert(result, places);
        }
    }
    let outputs = pairs(&small.body.outputs, &large.body.outputs)?;
    let outputs = outputs.into_iter().map(|output| prover.places_of(output)).collect::<Option<_>>()?;
    Some(Proof { outputs, conditions: prover.probe.finish() })
}

/// The same thing in the two functions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Pair<T> {
    small: T,
    large: T,
}

type Values = Pair<ValueId>;
type Ops<'a> = Pair<Call<'a>>;

fn pairs(small: &[ValueId], large: &[ValueId]) -> Option<Vec<Values>> {
    let pairs = small.iter().zip(large).map(|(&small, &large)| Pair { small, large });
    (small.len() == large.len()).then(|| pairs.collect())
}

impl Ops<'_> {
    fn operand(&self, name: &str) -> Option<Values> {
        Some(Pair { small: self.small.op.arg(name)?, large: self.large.op.arg(name)? })
    }

    fn result(&self) -> Values {
        Pair { small: self.small.op.results[0], large: self.large.op.results[0] }
    }
}

struct Prover<'a> {
    small: &'a Function,
    large: &'a Function,
    inputs: &'a [Places],
    /// Of the values that are computed.
    places: HashMap<Values, Places>,
    probe: Probe<'a>,
}

impl Prover<'_> {
    /// The extents of one axis of a value.
    fn extents(&self, value: Values, axis: usize) -> Pair<usize> {
        Pair { small: self.small.ty(value.small).shape[axis], large: self.large.ty(value.large).shape[axis] }
    }

    fn rank(&self, value: Values) -> Option<usize> {
        let rank = self.small.ty(value.small).rank();
        (rank == self.large.ty(value.large).rank()).then_some(rank)
    }

    /// For an axis that no computed value decides. Any guess is sound, since constants are then compared.
    fn guess_line(&self, extents: Pair<usize>) -> Line {
        let mut given = self.inputs.iter().flat_map(|places| &places.0);
        let alike = given.find(|line| line.len() == extents.small && line.extent == extents.large);
        alike.cloned().unwrap_or_else(|| Line::run(0, extents.small, extents.large))
    }

    fn guess(&self, value: Values) -> Places {
        let shapes = self.small.ty(value.small).shape.iter().zip(&self.large.ty(value.large).shape);
        Places(shapes.map(|(&small, &large)| self.guess_line(Pair { small, large })).collect())
    }

    fn places_of(&self, value: Values) -> Option<Places> {
        let places = self.places.get(&value).cloned().unwrap_or_else(|| self.guess(value));
        self.lies_at(value, &places).then_some(places)
    }

    fn lies_at(&self, value: Values, places: &Places) -> bool {
        if let Some(known) = self.places.get(&value) {
            return known == places;
        }
        let Some((small, large)) = self.small.constant(value.small).zip(self.large.constant(value.large))
        else {
            return false;
        };
        places.joins(small.shape(), large.shape())
            && (small.identity() == large.identity() || *small == places.take(large))
    }

    /// Whether a value has no padding, and so is equal in the two functions.
    fn is_same(&self, value: Values) -> bool {
        if let Some(known) = self.places.get(&value) {
            return known.0.iter().all(Line::is_whole);
        }
        if let Some((small, large)) = self.small.constant(value.small).zip(self.large.constant(value.large)) {
            return small.identity() == large.identity() || small == large;
        }
        let literal = &self.small[value.small].constant;
        literal.is_some() && *literal == self.large[value.large].constant
    }

    /// Whether all of an op's operands are the same in the two functions, but for those that a rule has dealt with.
    fn is_rest_same(&self, op: Ops, dealt_with: &[&str]) -> bool {
        let (small, large) = (&op.small.op.args, &op.large.op.args);
        let is_same = |((name, small), (other, large)): (&(String, Vec<_>), &(String, Vec<_>))| {
            let are_same = |values: Vec<Values>| values.into_iter().all(|value| self.is_same(value));
            name == other
                && (dealt_with.contains(&name.as_str()) || pairs(small, large).is_some_and(are_same))
        };
        small.len() == large.len() && small.iter().zip(large).all(is_same)
    }

    /// The places of an op's results, of which the inner `None` says that they have no padding.
    fn follow(&mut self, op: Ops) -> Option<Option<Places>> {
        if !op.small.op.blocks.is_empty() {
            return None;
        }
        if self.is_rest_same(op, &[]) {
            return Some(None);
        }
        self.by_rule(op).map(Some)
    }
}

//! Constants that are worked out from other constants, such as a weight with a norm folded into it.
//!
//! A model is translated and simplified again for each set of shapes. So that all of those share their weights, such a
//! constant is made once, and found again for as long as anything holds it.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

use crate::ops::Call;
use crate::{DType, Literal, Result, Tensor, TensorType};

/// A source of this many bytes or fewer may be made afresh for each shape, so it is known by its content.
const SMALL: usize = 16 << 10;

/// Lives as long as any tensor that it gave.
pub(crate) struct Derivation {
    results: Vec<Tensor>,
    /// Keeps the addresses by which they are known from being reused.
    _sources: Vec<Tensor>,
}

#[derive(PartialEq, Eq, Hash)]
enum Source {
    Content(TensorType, Vec<u8>),
    Identity((usize, TensorType)),
}

type Derivations = HashMap<(String, Vec<Source>), Weak<Derivation>>;

fn derivations() -> MutexGuard<'static, Derivations> {
    static ALL: LazyLock<Mutex<Derivations>> = LazyLock::new(Mutex::default);
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_small(tensor: &Tensor) -> bool {
    tensor.bytes().len() <= SMALL
}

/// What `make` gives, which must follow from the `recipe` and the `sources` alone.
pub fn tensors(
    recipe: &str,
    sources: &[&Tensor],
    make: impl FnOnce() -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let name = |tensor: &&Tensor| {
        if is_small(tensor) {
            Source::Content(tensor.ty().clone(), tensor.bytes().to_vec())
        } else {
            Source::Identity(tensor.identity())
        }
    };
    let key = (recipe.to_string(), sources.iter().map(name).collect());
    let known = derivations().get(&key).and_then(Weak::upgrade);
    let derivation = match known {
        Some(derivation) => derivation,
        None => {
            let _sources = sources.iter().copied().cloned().collect();
            let derivation = Arc::new(Derivation { results: make()?, _sources });
            let mut all = derivations();
            if all.len() == all.capacity() {
                all.retain(|_, derivation| derivation.strong_count() > 0);
            }
            all.insert(key, Arc::downgrade(&derivation));
            derivation
        }
    };
    let shared =
        |result: &Tensor| Tensor::from_bytes(result.ty().clone(), result.bytes().holding(&derivation));
    derivation.results.iter().map(shared).collect()
}

/// As [`tensors`], for one that cannot fail.
pub fn tensor(recipe: &str, sources: &[&Tensor], make: impl FnOnce() -> Tensor) -> Tensor {
    tensors(recipe, sources, || Ok(vec![make()])).expect("nothing in it fails").remove(0)
}

/// The results of an op on constants, in their declared types.
pub fn fold(call: &Call) -> Result<Vec<Tensor>> {
    let Call { function, op, .. } = *call;
    let evaluate = || {
        let declared = op.results.iter().map(|&result| function.ty(result).dtype);
        Ok(call.evaluate()?.iter().zip(declared).map(|(tensor, dtype)| tensor.cast(dtype)).collect())
    };
    let sources: Vec<_> = op.operands().filter_map(|operand| function.constant(operand)).collect();
    let is_weight = |source: &&Tensor| !is_small(source) && source.dtype() != DType::Bool;
    if !sources.iter().any(is_weight) || !op.blocks.is_empty() {
        return evaluate();
    }
    let mut recipe = op.kind.to_string();
    for (name, operands) in &op.args {
        let _ = write!(recipe, " {name} {}", operands.len());
        if let Some(Literal::Text(text)) =
            operands.first().and_then(|&first| function[first].constant.as_ref())
        {
            recipe += text;
        }
    }
    tensors(&recipe, &sources, evaluate)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_constant_is_made_again_only_for_other_sources_or_once_nothing_holds_it() {
        let weight = Tensor::new([SMALL], vec![1f32; SMALL]);
        let made = Cell::new(0);
        let scaled = |weight: &Tensor, factor: f32| {
            tensor("scaled in a test", &[weight, &Tensor::scalar(factor)], || {
                made.set(made.get() + 1);
                Tensor::new([SMALL], weight.to_f32().iter().map(|number| number * factor).collect())
            })
        };
        let part = scaled(&weight, 2.0).narrow(0, 0, 1);
        assert_eq!(scaled(&weight, 2.0).identity().0, part.identity().0);
        assert_eq!(made.get(), 1);

        assert_eq!(scaled(&weight, 3.0).to_f32()[0], 3.0);
        assert_eq!(scaled(&Tensor::new([SMALL], vec![5f32; SMALL]), 2.0).to_f32()[0], 10.0);
        drop(part);
        scaled(&weight, 2.0);
        assert_eq!(made.get(), 4);
    }
}

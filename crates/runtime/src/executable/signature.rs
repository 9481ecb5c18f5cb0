//! What a call must have in common with an earlier one to use the same function.

use anekit_mil::Tensor;

use crate::Want;

/// A call, or as much as is known of one to come.
pub struct Request<'a> {
    pub entry: usize,
    pub shapes: Vec<&'a [usize]>,
    /// Empty if only the shapes are known.
    pub data: &'a [Tensor],
    pub want: Want,
}

impl<'a> Request<'a> {
    pub fn new(entry: usize, data: &'a [Tensor], want: Want) -> Self {
        Self { entry, shapes: data.iter().map(Tensor::shape).collect(), data, want }
    }

    pub fn owned_shapes(&self) -> Vec<Vec<usize>> {
        self.shapes.iter().map(|shape| shape.to_vec()).collect()
    }
}

#[derive(Clone, PartialEq)]
pub struct Signature {
    entry: usize,
    shapes: Vec<Vec<usize>>,
    /// The inputs whose values went into the function, with those values.
    deciding: Vec<(usize, Tensor)>,
}

impl Signature {
    pub fn new(request: &Request, deciding: &[usize]) -> Self {
        Self {
            entry: request.entry,
            shapes: request.owned_shapes(),
            deciding: deciding.iter().map(|&input| (input, request.data[input].kept())).collect(),
        }
    }

    pub fn fits(&self, request: &Request) -> bool {
        self.entry == request.entry
            && self.shapes == request.shapes
            && self.deciding.iter().all(|(input, value)| request.data.get(*input) == Some(value))
    }
}

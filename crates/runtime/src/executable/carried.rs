//! Hands a session's carried states to a function as arguments, and takes them back from its outputs.

use std::borrow::Cow;

use anekit_mil::module::CarriedState;
use anekit_mil::{Function, Tensor, TensorType};

use crate::Session;

pub struct Carried {
    /// In the order of the function's last outputs.
    names: Vec<String>,
    /// In the order of its arguments.
    inputs: Vec<Input>,
}

struct Input {
    position: usize,
    name: String,
    ty: TensorType,
}

impl Carried {
    pub fn new(function: &Function, states: &[CarriedState]) -> Self {
        let names: Vec<_> = states.iter().map(|state| state.input.clone()).collect();
        let mut inputs = Vec::new();
        for (position, argument) in function.arguments().enumerate() {
            let name = &function[argument].name;
            if names.contains(name) {
                inputs.push(Input { position, name: name.clone(), ty: function.ty(argument).clone() });
            }
        }
        Self { names, inputs }
    }

    pub fn arguments<'a>(&self, data: &'a [Tensor], session: &Session) -> Cow<'a, [Tensor]> {
        let mut arguments = Cow::Borrowed(data);
        for Input { position, name, ty } in &self.inputs {
            arguments.to_mut().insert(*position, session.carried(name, ty));
        }
        arguments
    }

    pub fn keep(&self, outputs: &mut Vec<Tensor>, session: &mut Session) {
        let contents = outputs.split_off(outputs.len() - self.names.len());
        for (name, content) in self.names.iter().zip(contents) {
            session.carry(name, content.kept());
        }
    }
}

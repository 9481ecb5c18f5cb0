//! A checkpoint's tensors in the form that the graph takes. Each is made once, so functions share it.

use std::collections::HashMap;

use anekit_mil::{DType, Result, Tensor, ensure};

use super::adapter::LowRank;
use super::config::Config;
use super::families::{HEAD, Names};
use super::slot::Slot;
use super::transpose::transpose;
use crate::checkpoint::Checkpoint;
use crate::json::name_list;

/// One of `count` equal shares of a stored tensor's outputs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Part {
    pub index: usize,
    pub count: usize,
}

impl Part {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    /// A gain or a bias, widened to fp32.
    Vector { length: usize },
    /// `[outputs, inputs]` in its stored type. If `transposed`, it is stored the other way round.
    Matrix { outputs: usize, inputs: usize, transposed: bool },
}

impl Form {
    /// The shape of the whole tensor in a file, of which this is the form of one part.
    pub fn stored_shape(self, Part { count, .. }: Part) -> Vec<usize> {
        match self {
            Self::Vector { length } => vec![count * length],
            Self::Matrix { outputs, inputs, transposed: false } => vec![count * outputs, inputs],
            Self::Matrix { outputs, inputs, transposed: true } => vec![inputs, count * outputs],
        }
    }
}

pub struct Parameters {
    /// The checkpoint's tensors enter the graph as inputs, not as constants.
    pub are_inputs: bool,
    pub low_rank: Option<LowRank>,
    checkpoint: Checkpoint,
    names: &'static Names,
    /// A tied tensor, and the one that stands for it.
    tie: Option<(String, String)>,
    made: HashMap<(String, Form, Part), Tensor>,
}

impl Parameters {
    pub fn new(checkpoint: Checkpoint, config: &Config, notes: &mut Vec<String>) -> Result<Self> {
        let mut parameters = Self {
            are_inputs: false,
            low_rank: None,
            checkpoint,
            names: config.names,
            tie: None,
            made: HashMap::new(),
        };
        if config.tied_head {
            parameters.tie_head([config.vocabulary, config.hidden], notes)?;
        }
        Ok(parameters)
    }

    /// Follows transformers: either tensor stands for both, but two that differ stay apart.
    fn tie_head(&mut self, shape: [usize; 2], notes: &mut Vec<String>) -> Result<()> {
        let head = format!("{HEAD}.weight");
        let embedding = self.stored_name(&format!("{}.weight", self.names.embedding));
        let has_head = self.checkpoint.contains(&head);
        if has_head && !self.checkpoint.contains(&embedding) {
            self.tie = Some((embedding, head));
        } else if has_head
            && *self.checkpoint.get(&head, &shape)?.1 != *self.checkpoint.get(&embedding, &shape)?.1
        {
            notes.push(format!(
                "`tie_word_embeddings` is set, but `{head}` has its own values, which are used"
            ));
        } else {
            self.tie = Some((head, embedding));
        }
        Ok(())
    }

    pub fn is_tied(&self) -> bool {
        self.tie.is_some()
    }

    /// The name that transformers would save a tensor under: a tied head is the embedding.
    pub fn saved_name(&self, name: String) -> String {
        match self.is_tied() && name == format!("{HEAD}.weight") {
            true => format!("{}.weight", self.names.embedding),
            false => name,
        }
    }

    fn stored_name(&self, name: &str) -> String {
        let bare = name.strip_prefix(self.names.prefix);
        let stored = bare.filter(|bare| self.checkpoint.contains(bare) && !self.checkpoint.contains(name));
        let stored = stored.unwrap_or(name);
        match &self.tie {
            Some((tied, source)) if tied == stored => source.clone(),
            _ => stored.into(),
        }
    }

    /// A part of the tensor `name`. The sizes in `form` are the part's.
    pub fn get(&mut self, name: &str, form: Form, part: Part) -> Result<Tensor> {
        let key = (self.stored_name(name), form, part);
        if !self.made.contains_key(&key) {
            let tensor = read(&mut self.checkpoint, &key.0, form, part)?;
            self.made.insert(key.clone(), tensor);
        }
        Ok(self.made[&key].clone())
    }

    /// Has [`get`](Self::get) give `tensor` for the whole of `name`, and for any tensor that is tied to it.
    pub fn substitute(&mut self, name: &str, form: Form, tensor: Tensor) {
        self.made.insert((self.stored_name(name), form, Part::WHOLE), tensor);
    }

    /// An input's value in the checkpoint. No copy is kept.
    pub fn read(&mut self, slot: &Slot) -> Result<Tensor> {
        let name = self.stored_name(&slot.tensor);
        read(&mut self.checkpoint, &name, slot.form, slot.part)
    }

    /// Checks that the checkpoint has an input's value, without reading it.
    pub fn require(&mut self, slot: &Slot) -> Result<()> {
        let name = self.stored_name(&slot.tensor);
        self.checkpoint.get(&name, &slot.form.stored_shape(slot.part)).map(drop)
    }

    /// A table that follows from the config rather than from the checkpoint.
    pub fn derived(&mut self, name: &str, shape: [usize; 2], make: impl FnOnce() -> Tensor) -> Tensor {
        let form = Form::Matrix { outputs: shape[0], inputs: shape[1], transposed: false };
        self.made.entry((name.into(), form, Part::WHOLE)).or_insert_with(make).clone()
    }

    pub fn refuse_unused(&self) -> Result<()> {
        let is_inert = |name: &str| self.names.inert.iter().any(|ending| name.ends_with(ending));
        let unused: Vec<_> = self.checkpoint.unused().filter(|name| !is_inert(name)).collect();
        ensure!(
            unused.is_empty(),
            "the weights have tensors that this architecture does not use: {}; check that config.json \
             belongs to them",
            name_list(unused)
        );
        Ok(())
    }
}

pub fn read(checkpoint: &mut Checkpoint, name: &str, form: Form, part: Part) -> Result<Tensor> {
    let ((ty, bytes), index) = (checkpoint.get(name, &form.stored_shape(part))?, part.index);
    match form {
        Form::Vector { length } => {
            Ok(Tensor::from_bytes(ty, bytes)?.narrow(0, index * length, length).cast(DType::Fp32))
        }
        Form::Matrix { outputs, transposed: false, .. } => {
            Ok(Tensor::from_bytes(ty, bytes)?.narrow(0, index * outputs, outputs))
        }
        Form::Matrix { outputs, inputs, transposed: true } => {
            let transpose = if ty.dtype == DType::Fp32 { transpose::<u32> } else { transpose::<u16> };
            let turned = transpose(&bytes, ty.width(), index * outputs..(index + 1) * outputs);
            Tensor::from_bytes(ty.with_shape([outputs, inputs]), turned)
        }
    }
}

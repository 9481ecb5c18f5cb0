//! A checkpoint's tensors in the form that a graph takes. Each is made once, so functions share it.

use std::collections::HashMap;

use anekit_mil::{DType, Result, Tensor, TensorType, shape};

use super::input::{ParameterInput, Part, Shape};
use super::lora::LowRank;
use super::transpose::transpose;
use crate::checkpoint::Checkpoint;

/// The first BERT checkpoints kept TensorFlow's names for a norm's tensors.
const OLDER_ENDINGS: [(&str, &str); 2] = [(".weight", ".gamma"), (".bias", ".beta")];

pub struct Parameters {
    /// The checkpoint's tensors enter the graph as inputs, not as constants.
    pub are_inputs: bool,
    pub low_rank: Option<LowRank>,
    /// For some starts of names, what a checkpoint may have in their place.
    pub spellings: &'static [(&'static str, &'static str)],
    checkpoint: Checkpoint,
    /// A model with a head has this before the names of all its other tensors. A checkpoint may be of either kind.
    prefix: &'static str,
    tie: Option<Tie>,
    made: HashMap<(String, Shape, Part), Tensor>,
}

/// An output head that is the embedding table.
struct Tie {
    head: String,
    embedding: String,
    /// The name in the checkpoint that both are read from.
    stored: String,
}

impl Parameters {
    pub fn new(checkpoint: Checkpoint, prefix: &'static str) -> Self {
        Self {
            are_inputs: false,
            low_rank: None,
            spellings: &[],
            checkpoint,
            prefix,
            tie: None,
            made: HashMap::new(),
        }
    }

    /// Follows transformers: the weight of either layer stands for both, but two that differ stay apart.
    pub fn tie(
        &mut self,
        head: &str,
        embedding: &str,
        shape: [usize; 2],
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let head = format!("{head}.weight");
        let embedding = format!("{embedding}.weight");
        let mut stored = self.stored_name(&embedding);
        let stored_head = self.stored_name(&head);
        if self.checkpoint.contains(&stored_head) {
            if !self.checkpoint.contains(&stored) {
                stored = stored_head;
            } else if *self.checkpoint.get(&stored_head, &shape)?.1
                != *self.checkpoint.get(&stored, &shape)?.1
            {
                notes.push(format!(
                    "`tie_word_embeddings` is set, but `{head}` has its own values, which are used"
                ));
                return Ok(());
            }
        }
        self.tie = Some(Tie { head, embedding, stored });
        Ok(())
    }

    pub fn is_tied(&self) -> bool {
        self.tie.is_some()
    }

    /// Gives the head a tensor of its own in the checkpoint, if it is the embedding table.
    pub fn untie(&mut self) -> Result<()> {
        let Some(Tie { head, embedding, stored }) = self.tie.take() else { return Ok(()) };
        let table = self.checkpoint.tensor(&stored)?;
        for name in [head, embedding] {
            self.checkpoint.replace(&self.stored_name(&name), &table);
        }
        Ok(())
    }

    /// Changes the checkpoint's tensor for `name`, and any copy that is tied to it.
    pub fn replace(&mut self, name: &str, tensor: &Tensor) {
        let tied = self.tie.as_ref().filter(|tie| name == tie.head || name == tie.embedding);
        let names = tied.map_or(vec![name], |tie| vec![&tie.head, &tie.embedding]);
        for name in names {
            let stored = self.own_name(name);
            if self.checkpoint.contains(&stored) {
                self.checkpoint.replace(&stored, tensor);
            }
        }
    }

    /// The checkpoint's name for the weight of a layer, whose path an adapter may spell in any of the known ways.
    pub fn weight_of(&self, layer: &str) -> Option<String> {
        let respelt = |(start, other): &(&str, &str)| Some(format!("{start}{}", layer.strip_prefix(other)?));
        let paths = std::iter::once(layer.to_string()).chain(self.spellings.iter().filter_map(respelt));
        paths
            .map(|path| self.stored_name(&format!("{path}.weight")))
            .find(|name| self.checkpoint.contains(name))
    }

    pub fn into_checkpoint(self) -> Checkpoint {
        self.checkpoint
    }

    /// The name that transformers would save a tensor under: a tied head is the embedding.
    pub fn saved_name(&self, name: String) -> String {
        match &self.tie {
            Some(tie) if tie.head == name => tie.embedding.clone(),
            _ => name,
        }
    }

    pub(super) fn other_spellings(&self, name: &str) -> impl Iterator<Item = String> {
        self.spellings
            .iter()
            .filter_map(|(start, other)| Some(format!("{other}{}", name.strip_prefix(start)?)))
    }

    /// The name that the checkpoint has for a tensor. If it has none, the name that was asked for.
    fn stored_name(&self, name: &str) -> String {
        if let Some(tie) = &self.tie
            && (name == tie.head || name == tie.embedding)
        {
            return tie.stored.clone();
        }
        self.own_name(name)
    }

    /// The same, as if nothing were tied.
    fn own_name(&self, name: &str) -> String {
        let other_kind = match name.strip_prefix(self.prefix) {
            Some(bare) => bare.to_string(),
            None => format!("{}{name}", self.prefix),
        };
        let mut candidates = vec![name.to_string(), other_kind];
        candidates.extend(self.other_spellings(name));
        for candidate in candidates.clone() {
            for (ending, older) in OLDER_ENDINGS {
                candidates.extend(candidate.strip_suffix(ending).map(|path| format!("{path}{older}")));
            }
        }
        candidates
            .into_iter()
            .find(|candidate| self.checkpoint.contains(candidate))
            .unwrap_or_else(|| name.into())
    }

    /// A part of the tensor `name`. The sizes in `shape` are the part's.
    pub fn get(&mut self, name: &str, shape: Shape, part: Part) -> Result<Tensor> {
        let key = (self.stored_name(name), shape, part);
        if !self.made.contains_key(&key) {
            let tensor = read(&mut self.checkpoint, &key.0, shape, part)?;
            self.made.insert(key.clone(), tensor);
        }
        Ok(self.made[&key].clone())
    }

    /// The vector `name`, with 1 added to each of its numbers.
    pub fn plus_one(&mut self, name: &str, shape: Shape) -> Result<Tensor> {
        let stored = self.get(name, shape, Part::WHOLE)?;
        let make =
            || Tensor::new(stored.shape(), stored.to_f32().iter().map(|number| number + 1.0).collect());
        Ok(self.made.entry((format!("1 + {name}"), shape, Part::WHOLE)).or_insert_with(make).clone())
    }

    /// Has [`get`](Self::get) give `tensor` for the whole of `name`, and for any tensor that is tied to it.
    pub fn substitute(&mut self, name: &str, shape: Shape, tensor: Tensor) {
        self.made.insert((self.stored_name(name), shape, Part::WHOLE), tensor);
    }

    /// An input's value in the checkpoint. No copy is kept.
    pub fn read(&mut self, input: &ParameterInput) -> Result<Tensor> {
        let name = self.stored_name(&input.tensor);
        read(&mut self.checkpoint, &name, input.shape, input.part)
    }

    /// Checks that the checkpoint has an input's value, without reading it.
    pub fn require(&mut self, input: &ParameterInput) -> Result<()> {
        let name = self.stored_name(&input.tensor);
        self.checkpoint.get(&name, &input.shape.stored(input.part)).map(drop)
    }

    /// A table that follows from the config rather than from the checkpoint.
    pub fn derived(
        &mut self,
        name: &str,
        [rows, width]: [usize; 2],
        make: impl FnOnce() -> Tensor,
    ) -> Tensor {
        self.made.entry((name.into(), Shape::matrix(rows, width), Part::WHOLE)).or_insert_with(make).clone()
    }

    /// The checkpoint's tensors that no layer has asked for.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.checkpoint.unused()
    }
}

pub fn read(checkpoint: &mut Checkpoint, name: &str, shape: Shape, part: Part) -> Result<Tensor> {
    if checkpoint.is_blank {
        return blank(shape);
    }
    let (ty, bytes) = checkpoint.get(name, &shape.stored(part))?;
    match shape {
        Shape::Vector { length } => {
            Ok(Tensor::from_bytes(ty, bytes)?.narrow(0, part.index * length, length).cast(DType::Fp32))
        }
        // The whole may be too large for a tensor, so the part is cut from its bytes.
        Shape::Matrix { outputs, inputs, transposed: false } => {
            let length = bytes.len() / part.count;
            let rows = bytes.window(part.index * length, length).expect("the part lies within the whole");
            Tensor::from_bytes(ty.with_shape([outputs, inputs]), rows)
        }
        Shape::Matrix { outputs, inputs, transposed: true } => {
            let transpose = if ty.dtype == DType::Fp32 { transpose::<u32> } else { transpose::<u16> };
            let columns = part.index * outputs..(part.index + 1) * outputs;
            Tensor::from_bytes(ty.with_shape([outputs, inputs]), transpose(&bytes, ty.width(), columns))
        }
        Shape::Taps { taps, channels } => {
            let kernels = Tensor::from_bytes(ty, bytes)?.narrow(0, part.index * channels, channels);
            Ok(kernels.cast(DType::Fp32).reshape([channels, taps]).transpose())
        }
        Shape::Kernel { outputs, .. } => {
            Ok(Tensor::from_bytes(ty, bytes)?.narrow(0, part.index * outputs, outputs))
        }
    }
}

fn blank(shape: Shape) -> Result<Tensor> {
    let ty = match shape {
        Shape::Vector { length } => TensorType::new(DType::Fp32, [length]),
        Shape::Matrix { outputs, inputs, .. } => TensorType::new(DType::Bf16, [outputs, inputs]),
        Shape::Taps { taps, channels } => TensorType::new(DType::Fp32, [taps, channels]),
        Shape::Kernel { outputs, inputs, taps } => TensorType::new(DType::Bf16, [outputs, inputs, taps]),
    };
    shape::check_memory(ty.dtype.bytes(shape::checked_count(&ty.shape)?))?;
    Ok(Tensor::placeholder(ty))
}

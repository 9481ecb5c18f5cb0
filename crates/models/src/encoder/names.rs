//! What a family calls its layers in a checkpoint.

use crate::layers::Part;

/// Layer paths. Those from `attention` on are relative to a block.
pub struct Names {
    /// Starts every path in a checkpoint that has a head.
    pub prefix: &'static str,
    pub words: &'static str,
    pub embedding_norm: Option<&'static str>,
    pub final_norm: Option<&'static str>,
    pub blocks: &'static str,
    pub attention: &'static str,
    pub query_key_value: [Projection; 3],
    /// The norms of each head's queries and keys.
    pub head_norms: Option<[&'static str; 2]>,
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub gate: Option<Projection>,
    pub up: Projection,
    pub down: &'static str,
    pub mlp_norm: &'static str,
}

/// A linear layer, or a share of the outputs of one that is several side by side.
#[derive(Clone, Copy)]
pub struct Projection {
    pub path: &'static str,
    pub part: Part,
}

pub const fn whole(path: &'static str) -> Projection {
    Projection { path, part: Part::WHOLE }
}

pub const fn share(path: &'static str, index: usize, count: usize) -> Projection {
    Projection { path, part: Part { index, count } }
}

pub const fn thirds(path: &'static str) -> [Projection; 3] {
    [share(path, 0, 3), share(path, 1, 3), share(path, 2, 3)]
}

impl Names {
    /// Whether a path without the prefix is within the encoder, and not in a head or a pooler after it.
    pub fn is_in_encoder(&self, path: &str) -> bool {
        let parts = [Some(self.words), self.embedding_norm, self.final_norm, Some(self.blocks)];
        parts.into_iter().flatten().any(|part| part.split('.').next() == path.split('.').next())
    }
}

//! The memory that a decoder will take, known before its weights are read.

use anekit_mil::ops::transformer::recurrence;

use super::Config;
use super::config::{Block, Mixer};

/// What a model's config says of the memory that it will take.
pub struct Sizes {
    /// Of its matrices.
    pub parameters: usize,
    pub max_context: usize,
    /// For each layer that has caches, its window and the keys and values of one token.
    caches: Vec<(Option<usize>, usize)>,
    /// All the slots of the recurrent states, which do not grow with the context.
    state_elements: usize,
}

impl Sizes {
    pub(super) fn of(config: &Config) -> Self {
        let Config { hidden, vocabulary, .. } = *config;
        let tables = 2 - usize::from(config.tied_head);
        let rows: usize = config.blocks.iter().map(|block| matrix_rows(config, block)).sum();
        let mut parameters = hidden.saturating_mul(rows + tables * vocabulary);
        if let Some(embeddings) = config.extras.layer_embeddings {
            let width = config.blocks.len() * embeddings.width;
            parameters = parameters.saturating_add(width * (embeddings.vocabulary + 3 * hidden));
        }
        let mut caches = Vec::new();
        let mut one_slot = 0;
        for block in &config.blocks {
            let elements: usize = block.mixer.states(hidden, 1).iter().map(|(_, [_, width])| width).sum();
            match block.mixer {
                Mixer::Attention(attention) => caches.push((attention.window, elements)),
                _ => one_slot += elements,
            }
        }
        let state_elements = one_slot * recurrence::slots_for(one_slot);
        Self { parameters, max_context: config.max_context, caches, state_elements }
    }

    pub fn cache_elements(&self, context: usize) -> usize {
        let of_layer = |&(window, elements): &(Option<usize>, usize)| {
            window.map_or(context, |window| window.min(context)).saturating_mul(elements)
        };
        self.caches.iter().map(of_layer).fold(self.state_elements, usize::saturating_add)
    }
}

/// Each matrix of a block has the model's width on one side. This is the sum of their other sides.
fn matrix_rows(config: &Config, block: &Block) -> usize {
    let mixer = match block.mixer {
        Mixer::Attention(attention) => {
            let of_queries = (2 + usize::from(config.extras.gates_attention)) * config.heads;
            let of_keys = (2 - usize::from(attention.values_are_keys)) * attention.key_heads;
            (of_queries + if attention.cache_of.is_some() { 0 } else { of_keys }) * attention.head_size
        }
        Mixer::ShortConv { .. } => 4 * config.hidden,
        Mixer::DeltaNet(net) => net.convolved_width() + 2 * (net.value_width() + net.heads),
    };
    mixer + (2 + usize::from(config.names.gate.is_some())) * block.intermediate
}

//! The memory that a decoder will take, known before its weights are read.

use super::Config;

/// What a model's config says of the memory that it will take.
pub struct Sizes {
    /// Of its matrices.
    pub parameters: usize,
    pub max_context: usize,
    /// The keys and values of one token in one layer.
    token_elements: usize,
    windows: Vec<Option<usize>>,
}

impl Sizes {
    pub(super) fn of(config: &Config) -> Self {
        let Config { hidden, heads, key_heads, head_size, intermediate, vocabulary, .. } = *config;
        let widenings = 2 + usize::from(config.names.gate.is_some());
        let layer = 2 * (heads + key_heads) * head_size + widenings * intermediate;
        let tables = 2 - usize::from(config.tied_head);
        Self {
            parameters: hidden.saturating_mul(config.blocks.len() * layer + tables * vocabulary),
            max_context: config.max_context,
            token_elements: 2 * key_heads * head_size,
            windows: config.blocks.iter().map(|block| block.window).collect(),
        }
    }

    pub fn cache_elements(&self, context: usize) -> usize {
        let tokens: usize =
            self.windows.iter().map(|window| window.map_or(context, |window| window.min(context))).sum();
        tokens.saturating_mul(self.token_elements)
    }
}

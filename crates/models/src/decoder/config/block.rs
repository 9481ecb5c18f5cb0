//! What may differ from one block of a decoder to the next.

#[derive(Clone, Copy)]
pub struct Block {
    pub mixer: Mixer,
    /// The width of its MLP.
    pub intermediate: usize,
}

/// The part of a block through which a token learns of the earlier ones.
#[derive(Clone, Copy)]
pub enum Mixer {
    Attention(SelfAttention),
    ShortConv { taps: usize, bias: bool },
    DeltaNet(DeltaNet),
}

#[derive(Clone, Copy)]
pub struct SelfAttention {
    pub key_heads: usize,
    pub head_size: usize,
    pub scale: f32,
    pub window: Option<usize>,
    /// Which of the config's ropes turns its queries and keys, if any.
    pub rope: Option<usize>,
    /// The earlier block whose keys and values it reads, if it has none of its own.
    pub cache_of: Option<usize>,
    /// One projection gives both.
    pub values_are_keys: bool,
}

#[derive(Clone, Copy)]
pub struct DeltaNet {
    pub heads: usize,
    pub key_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Of the convolution that its queries, keys and values go through.
    pub taps: usize,
}

impl Mixer {
    /// The name, the slots and the width of each of its states, in a model of this width.
    pub fn states(&self, hidden: usize, context: usize) -> Vec<(&'static str, [usize; 2])> {
        match *self {
            Self::Attention(SelfAttention { cache_of: Some(_), .. }) => Vec::new(),
            Self::Attention(SelfAttention { key_heads, head_size, .. }) => {
                ["key_cache", "value_cache"].map(|name| (name, [context, key_heads * head_size])).into()
            }
            Self::ShortConv { taps, .. } => vec![("conv_state", [1, (taps - 1) * hidden])],
            Self::DeltaNet(net) => vec![
                ("conv_state", [1, (net.taps - 1) * net.convolved_width()]),
                ("delta_state", [1, net.key_size * net.value_width()]),
            ],
        }
    }
}

impl SelfAttention {
    /// As in Llama.
    pub fn new(key_heads: usize, head_size: usize) -> Self {
        let scale = (head_size as f64).sqrt().recip() as f32;
        Self {
            key_heads,
            head_size,
            scale,
            window: None,
            rope: Some(0),
            cache_of: None,
            values_are_keys: false,
        }
    }
}

impl DeltaNet {
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn value_width(&self) -> usize {
        self.heads * self.value_size
    }

    /// The queries, the keys and the values side by side.
    pub fn convolved_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

//! The bytes that each token stands for. A token may hold part of a character, so they need not be text.

use anekit_mil::{Result, invalid};
use serde_json::json;

use super::tokenizer::contained;
use super::{Tokenizer, one_line, setup};

impl Tokenizer {
    /// By id. A special token has the bytes of its spelling.
    pub fn token_bytes(&self) -> Result<&[Vec<u8>]> {
        self.token_bytes.get_or_init(|| self.find_token_bytes()).as_deref().map_err(Clone::clone)
    }

    fn find_token_bytes(&self) -> Result<Vec<Vec<u8>>> {
        // These are the two ways to spell bytes. llguidance knows each only by this plainest of its decoders.
        let decoder = if setup::is_byte_level(&self.inner) {
            json!({"type": "ByteLevel"})
        } else {
            let spaces = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
            json!({"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]})
        };
        let mut added = Vec::new();
        for (id, token) in self.inner.get_added_tokens_decoder() {
            added.push(json!({"id": id, "content": token.content, "special": false}));
        }
        let model = json!({"vocab": self.inner.get_vocab(false)});
        let file = json!({"decoder": decoder, "added_tokens": added, "model": model});
        contained(|| Ok(llguidance::token_bytes_from_tokenizer_json(&file)?))
            .map_err(|error| invalid!("the tokenizer's tokens cannot be read as bytes: {}", one_line(error)))
    }
}

//! Any bytes must give a model or an error: through the container, its config, its tensors and its vocabulary.

#![no_main]

use anekit_models::{Decoder, Listing};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = std::env::temp_dir().join(format!("anekit-fuzz-{}.gguf", std::process::id()));
    std::fs::write(&path, bytes).expect("the temporary folder is writable");
    if Listing::of(&path).is_ok() {
        _ = Decoder::load(&path, Some(8));
    }
    _ = std::fs::remove_file(&path);
});

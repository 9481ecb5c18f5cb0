//! Tells the linker how the library is found and loaded.

fn main() {
    let argument = match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("macos") => "-Wl,-install_name,@rpath/libanekit_onnxruntime.dylib",
        // Idle threads and thread-local values outlive the last session, so their code must stay when ONNX Runtime
        // closes the library. macOS keeps such a library by itself.
        _ => "-Wl,-z,nodelete",
    };
    // `rustc-cdylib-link-arg` would reach the Python package's library too.
    println!("cargo::rustc-link-arg={argument}");
}

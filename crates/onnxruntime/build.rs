//! Tells the linker how the library is found and loaded, as for `libanekit`, whose build script has the reasons.

fn main() {
    let arguments = match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("macos") => "-install_name,@rpath/libanekit_onnxruntime.dylib",
        _ => "-z,nodelete,--exclude-libs,ALL",
    };
    // `rustc-cdylib-link-arg` would reach the Python package's library too, and hide the provider there.
    println!("cargo::rustc-link-arg=-Wl,{arguments}");
}

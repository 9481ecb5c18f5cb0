//! Tells the linker how the library is found and loaded, as for `libanekit`, whose build script has the reasons.

const ON_MACOS: &[&str] = &["-install_name", "@rpath/libanekit_onnxruntime.dylib"];
const ON_LINUX: &[&str] = &["-Wl,-z,nodelete", "-Wl,--exclude-libs,ALL"];

fn main() {
    let is_macos = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos");
    for argument in if is_macos { ON_MACOS } else { ON_LINUX } {
        // `rustc-cdylib-link-arg` would reach the Python package's library too, and hide the provider there.
        println!("cargo::rustc-link-arg={argument}");
    }
}

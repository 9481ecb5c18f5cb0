//! Tells the linker how the shared library is found and loaded.

fn main() {
    let arguments = match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("macos") => "-Wl,-install_name,@rpath/libanekit.dylib",
        // The interface only grows, so the name needs no version. Thread-local values outlive the last model, so
        // their code must stay after a `dlclose`, as it does on macOS.
        _ => "-Wl,-soname,libanekit.so,-z,nodelete",
    };
    println!("cargo::rustc-cdylib-link-arg={arguments}");
}

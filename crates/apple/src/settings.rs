//! How the engine is reached.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// `_ANEInMemoryModel`.
    InMemory,
    /// `_ANEClient`.
    Client,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// By default in-memory, and the client where that is missing or macOS refuses its files.
    pub route: Option<Route>,
    /// Ask for the hardware's own timing, which only the client is known to give.
    pub hardware_time: bool,
    /// Take each program out of Apple's cache as it is unloaded.
    pub purge: bool,
    /// For experiments: let an output share its surface with an input.
    pub allow_aliasing: bool,
    /// For experiments: use completion handlers on the in-memory route too.
    pub always_use_handlers: bool,
    /// For experiments: give the client this key in place of the content's digest.
    pub fixed_key: Option<String>,
}

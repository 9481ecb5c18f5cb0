//! What can be learnt of a Mac. Whatever it does not tell is `None`, never zero.

#[derive(Clone, Debug, Default)]
pub struct Mac {
    /// Such as "Apple M4 Pro".
    pub chip: Option<String>,
    pub os_version: Option<String>,
    pub os_build: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceInfo {
    pub architecture: Option<String>,
    pub cores: Option<u32>,
    pub engines: Option<u32>,
    pub is_virtual_machine: Option<bool>,
}

/// One method that the binding sends, against the running system.
#[derive(Clone, Debug)]
pub struct SelectorCheck {
    /// Such as `-[_ANEClient loadModel:options:qos:error:]`.
    pub method: String,
    /// Type encodings: the result, then the arguments.
    pub expected: String,
    pub is_optional: bool,
    pub difference: Option<String>,
}

/// One of the framework's classes, as the Objective-C runtime lists it.
#[derive(Clone, Debug)]
pub struct ClassListing {
    pub name: String,
    /// Each method, with its sign, and its type encodings.
    pub methods: Vec<(String, String)>,
}

/// What one IOReport channel of the engine counted over an interval.
#[derive(Clone, Debug, PartialEq)]
pub enum Channel {
    Energy {
        name: String,
        joules: f64,
    },
    /// The ticks spent in each state.
    Residency {
        name: String,
        states: Vec<(String, u64)>,
    },
}

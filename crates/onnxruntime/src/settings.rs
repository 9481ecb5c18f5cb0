//! The provider's options.

use anekit_formats::onnx;
use anekit_mil::{bail, ensure};
use anekit_runtime::Result;
use anekit_tasks::Options;
use anekit_tasks::internal::{ByName, ReadOptions, as_option};

/// ONNX Runtime keeps a provider's options among the session's, under its name.
const PREFIX: &str = "ep.anekitexecutionprovider.";
pub const EXCLUDE_OPS: &str = "exclude_ops";

pub struct Settings {
    pub(crate) options: Options,
    /// The ops that ONNX Runtime is to keep, by their full names.
    pub(crate) excluded_ops: Vec<String>,
}

impl Settings {
    pub(crate) fn of_session(entries: &[(String, String)]) -> Result<Self> {
        let mut settings = Self::default();
        for (key, value) in entries {
            ensure!(
                !(key == "ep.context_enable" && value == "1"),
                "it writes no EPContext model, since its own cache keeps what it compiles; drop `ep.context_enable`"
            );
            if let Some(name) = key.strip_prefix(PREFIX) {
                settings = settings.set(name, value)?;
            }
        }
        Ok(settings)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self { options: Options::new().spell_settings(as_option), excluded_ops: Vec::new() }
    }
}

impl ByName for Settings {
    const NAMES: &[&str] = &[
        "device",
        "runtime",
        "chip",
        "placement",
        "guard",
        "weights",
        "threads",
        "layers_per_program",
        "cache",
        EXCLUDE_OPS,
    ];

    fn set(self, name: &str, value: &str) -> Result<Self> {
        if !Self::NAMES.contains(&name) {
            bail!(
                "the provider has no option `{}`; use one of {}",
                name.escape_debug(),
                Self::NAMES.join(", ")
            );
        }
        if name == EXCLUDE_OPS {
            let ops = value.split(',').map(str::trim).filter(|op| !op.is_empty());
            let excluded_ops: Vec<_> = ops.map(String::from).collect();
            if let Some(op) = excluded_ops.iter().find(|op| !onnx::is_supported(op)) {
                bail!(
                    "`{EXCLUDE_OPS}` names `{}`, which anekit never takes; spell it as docs/onnx.md does, or drop it",
                    op.escape_debug()
                );
            }
            return Ok(Self { excluded_ops, ..self });
        }
        let options = self.options.set(name, value)?;
        options.check()?;
        Ok(Self { options, ..self })
    }
}

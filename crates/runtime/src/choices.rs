//! The public types that name a device, a chip or a way of using them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A public type that hides an internal one. `anekit` does not export this trait, so only our crates can look inside.
pub trait Wrapper {
    type Inner;

    fn wrap(inner: Self::Inner) -> Self;
    fn inner(&self) -> &Self::Inner;
}

/// Declares an enum that parses from, and displays as, the words of the command line.
#[macro_export]
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident, $what:literal { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(word: &str) -> $crate::Result<Self> {
                match word.to_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(anekit_mil::invalid!("unknown {} {word:?}; use one of {}", $what, [$($word),+].join(", ")).into()),
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)+ })
            }
        }
    };
}

choice! {
    /// Where a model runs. Only [`Device::Auto`] ever falls back to another.
    Device, "device" {
        /// The Neural Engine where it works, else the CPU. An [`Event::Note`](crate::Event::Note) says which, and why.
        #[default]
        Auto = "auto",
        /// The Neural Engine of an Apple silicon Mac.
        Ane = "ane",
        /// The programs that the Neural Engine would get, simulated with its arithmetic.
        Sim = "sim",
        /// The CPU engine, in fp32.
        Cpu = "cpu",
    }
}

choice! {
    /// Which of the ops that the engine can run are given to it.
    Placement, "placement" {
        /// Work too small to repay a dispatch stays on the host.
        #[default]
        Auto = "auto",
        /// All of them.
        Engine = "engine",
    }
}

choice! {
    /// Whether the engine's answers are compared with the CPU's.
    Guard, "guard" {
        /// A call whose magnitudes are new also runs on the CPU, and the plan is fitted to it.
        #[default]
        On = "on",
        /// Nothing is compared or watched, and a plan allows for any input that fp16 holds.
        Off = "off",
    }
}

choice! {
    /// Which of Apple's two private interfaces reaches the Neural Engine.
    Runtime, "runtime" {
        /// The in-memory one, and the client where that is missing or refuses a program's files.
        #[default]
        Auto = "auto",
        /// `_ANEInMemoryModel`, which the most projects have run.
        InMemory = "in-memory",
        /// `_ANEClient`, which Core ML itself calls.
        Client = "client",
    }
}

/// An Apple chip, parsed from a name such as `m4`, `m2-max`, `M4 Pro` or `h16g`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chip(anekit_compiler::Chip);

#[doc(hidden)]
impl Wrapper for Chip {
    type Inner = anekit_compiler::Chip;

    fn wrap(inner: Self::Inner) -> Self {
        Self(inner)
    }

    fn inner(&self) -> &Self::Inner {
        &self.0
    }
}

impl FromStr for Chip {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(Self(name.parse()?))
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

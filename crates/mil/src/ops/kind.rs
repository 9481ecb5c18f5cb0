//! What the columns of the [op table](super::table) mean, and the macro that turns its rows into [`OpKind`].

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::{LazyLock, Mutex, PoisonError};

use super::{OpDef, OpKind};

/// The sort of work that an op does. A pass that treats many ops alike asks for this, never for a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Each element of the result depends on one element of each operand.
    Elementwise,
    /// Sums of products: matrix products, convolutions and attention.
    Product,
    Pooling,
    /// Interpolates on a fixed grid.
    Resize,
    /// Interpolates at coordinates that are operands.
    Resampling,
    /// Removes axes, or leaves one element on each.
    Reduction,
    /// Divides by a statistic of a group of elements, going over the data this many times.
    Normalization {
        passes: u8,
    },
    /// Sorts or accumulates along an axis.
    Ordering,
    /// Keeps every element, in the same order.
    Reshape,
    /// Keeps a box of elements.
    Slice,
    /// Reorders, repeats or joins elements, in a way that is fixed before the run.
    Movement,
    /// Reads only some elements of its operand.
    Gather,
    Scatter,
    /// Makes a tensor from a shape or from a few numbers.
    Creation,
    /// Expands a compressed weight. All its operands are constants.
    Weight,
    /// Branches, loops and states.
    Control,
    /// Several steps of different classes that are kept whole, such as a loss.
    Fused,
}

/// How the size of an op's result follows the size of its operands. Keeping values in fp16's range needs this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Magnitude {
    /// Multiplying all these operands by one positive factor multiplies the result by that factor.
    Proportional(&'static [&'static str]),
    /// Proportional to `x`, and no element of the result is larger than the largest of `x`.
    Bounded,
    /// Nothing is promised, which is always safe: the op is given its operands unscaled.
    Other,
}

/// One row of the table, but for the name.
pub(super) struct Row {
    pub definition: &'static OpDef,
    pub class: Class,
    pub magnitude: Magnitude,
}

/// The name of an op that is not in the table. Each is stored once for the process, so that a kind is `Copy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct UnknownName(pub(super) &'static str);

impl UnknownName {
    fn intern(name: &str) -> Self {
        static NAMES: LazyLock<Mutex<HashSet<&str>>> = LazyLock::new(Mutex::default);
        let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = names.get(name) {
            return Self(known);
        }
        let stored = String::from(name).leak();
        names.insert(stored);
        Self(stored)
    }
}

macro_rules! op_table {
    (
        undefined { $($undefined:ident = $undefined_name:literal;)+ }
        $($heading:literal {
            $(primitive {
                $($primitive:ident = $primitive_name:literal, $primitive_definition:path,
                    $primitive_class:expr, $magnitude:expr;)+
            })?
            $(composite {
                $($composite:ident = $composite_name:literal, $composite_definition:path, $composite_class:expr;)+
            })?
        })+
    ) => {
        /// Which op an [`Op`](crate::Op) is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum OpKind {
            $($undefined,)+
            $($($($primitive,)+)? $($($composite,)+)?)+
            /// An op of a file that is not in the table. It survives parsing and printing, but cannot run.
            Unknown(UnknownName),
        }

        /// The ops that have a definition, under their headings in the manual.
        pub const FAMILIES: &[(&str, &[OpKind])] =
            &[$(($heading, &[$($(OpKind::$primitive,)+)? $($(OpKind::$composite,)+)?])),+];

        pub(super) const UNDEFINED: &[OpKind] = &[$(OpKind::$undefined),+];

        /// A pattern for every op but the primitives: the composites, and those with no definition.
        #[macro_export]
        macro_rules! not_primitive {
            () => {
                $crate::OpKind::Unknown(_) $(| $crate::OpKind::$undefined)+ $($($(| $crate::OpKind::$composite)+)?)+
            };
        }

        const _: () = {
            $($($(assert!(!$primitive_definition.is_composite, concat!($primitive_name, " is a composite"));)+)?)+
            $($($(assert!($composite_definition.is_composite, concat!($composite_name, " is a primitive"));)+)?)+
        };

        impl OpKind {
            /// The op's name in MIL.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$undefined => $undefined_name,)+
                    $($($(Self::$primitive => $primitive_name,)+)? $($(Self::$composite => $composite_name,)+)?)+
                    Self::Unknown(name) => name.0,
                }
            }

            pub(super) fn row(self) -> Option<Row> {
                use Class::*;
                use Magnitude::*;
                match self {
                    $(
                        $($(Self::$primitive => Some(Row {
                            definition: &$primitive_definition,
                            class: $primitive_class,
                            magnitude: $magnitude,
                        }),)+)?
                        $($(Self::$composite => Some(Row {
                            definition: &$composite_definition,
                            class: $composite_class,
                            magnitude: Other,
                        }),)+)?
                    )+
                    Self::Unknown(_) $(| Self::$undefined)+ => None,
                }
            }
        }
    };
}

pub(super) use op_table;

impl OpKind {
    /// Every op that has a definition.
    pub fn all() -> impl Iterator<Item = Self> {
        super::FAMILIES.iter().flat_map(|(_, kinds)| kinds.iter().copied())
    }

    /// The op that a file or a user names. Our own code writes the variant, so that a misspelling does not compile.
    pub fn from_name(name: &str) -> Self {
        static BY_NAME: LazyLock<HashMap<&str, OpKind>> = LazyLock::new(|| {
            let kinds = OpKind::all().chain(super::table::UNDEFINED.iter().copied());
            kinds.map(|kind| (kind.name(), kind)).collect()
        });
        match BY_NAME.get(name) {
            Some(&kind) => kind,
            None => Self::Unknown(UnknownName::intern(name)),
        }
    }

    pub fn definition(self) -> Option<&'static OpDef> {
        self.row().map(|row| row.definition)
    }

    pub fn class(self) -> Option<Class> {
        self.row().map(|row| row.class)
    }

    pub fn is(self, class: Class) -> bool {
        self.class() == Some(class)
    }

    pub fn magnitude(self) -> Magnitude {
        self.row().map_or(Magnitude::Other, |row| row.magnitude)
    }
}

impl fmt::Display for OpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

//! How long a model should take on a chip.

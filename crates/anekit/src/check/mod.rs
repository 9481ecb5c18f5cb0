//! Whether a chip will take a model.

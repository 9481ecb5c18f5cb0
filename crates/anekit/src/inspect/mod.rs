//! Describes model files.

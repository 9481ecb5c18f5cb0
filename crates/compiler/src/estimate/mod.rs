//! Predicts how long a program takes on the engine.

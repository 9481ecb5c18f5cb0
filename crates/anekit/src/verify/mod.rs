//! Where the engine's numbers part from the CPU's.

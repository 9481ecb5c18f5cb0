//! Gradients on the engine against the CPU, and the optimiser against PyTorch.

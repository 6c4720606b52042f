//! Emits CUDA source for a Sinter plan.

//! Compiles and runs CUDA text on a GPU or on the host.

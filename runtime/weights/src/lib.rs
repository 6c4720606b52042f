//! Binds a checkpoint's tensors to a graph's weights.

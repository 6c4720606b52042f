//! Runs a Sinter graph on CPU cores.

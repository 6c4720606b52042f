//! Sinter's built-in model, scheme and dialect definitions.

//! The sinter and ir-check commands.

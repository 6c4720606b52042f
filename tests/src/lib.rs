//! Tests that span Sinter's crates.

//! Tests that span Sinter's crates.

mod attention;
mod block_types;
mod broken_kernel;
mod check;
mod cpu;
mod element_types;
mod families;
mod filetests;
mod fixtures;
mod general_ops;
mod heavy_fusions;
mod images;
mod integer_formats;
mod interpreter;
mod kernels;
mod layer_split;
mod lowering;
mod many_rows;
mod models;
mod offload;
mod own_definitions;
mod persistent;
mod ragged;
mod random_graphs;
mod scheduling;
mod speculation;
mod tied_tables;

/// Notes that a test could not run, or fails if `SINTER_REQUIRE` names what it lacked.
fn skip(need: &str, why: impl std::fmt::Display) {
    let required = std::env::var("SINTER_REQUIRE").unwrap_or_default();
    assert!(!required.split(',').any(|name| name == need), "{need} is required: {why}");
    eprintln!("skipped for want of {need}: {why}");
}
